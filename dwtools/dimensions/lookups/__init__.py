"""From natural keys to surrogate keys, for a fact's load and for a dimension's alike."""
