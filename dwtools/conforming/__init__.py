"""Making many sources into one: mappings, and matching the rows that stand for one entity."""
