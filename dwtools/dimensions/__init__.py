"""Slowly changing dimensions. A key's versions are a function of its observations, in whatever order they came."""
