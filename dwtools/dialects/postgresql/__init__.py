"""PostgreSQL. Each of `connection`, `catalog`, `reading` and `session` builds on the one before it."""
