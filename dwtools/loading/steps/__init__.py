"""The steps of a load. `loading/pipeline.py` calls them in order, and none imports another."""
