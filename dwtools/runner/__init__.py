"""`dwtools run`, and setting a project up for it."""
