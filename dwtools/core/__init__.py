"""Errors, logical types, names and progress: what every other package shares."""
