"""Deciding what to read from a source, and where the next read starts."""
