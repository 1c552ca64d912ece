"""Verifying a table against its source, and repairing it."""
