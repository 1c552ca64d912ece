"""The steps of a load. Start with `loading/pipeline.py`, which calls them in order. None imports another."""
