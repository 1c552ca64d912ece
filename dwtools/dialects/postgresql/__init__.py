"""PostgreSQL. Its session is in four parts, each built on the last: `connection`, `catalog`, `reading`, `session`."""
