"""Describing what a table, or a whole database, holds."""
