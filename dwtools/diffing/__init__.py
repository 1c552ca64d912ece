"""Comparing two tables, wherever each is."""
