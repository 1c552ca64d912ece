"""Hierarchies: fixed levels, and ragged ones of parents and children."""
