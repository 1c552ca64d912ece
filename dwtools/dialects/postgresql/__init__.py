"""PostgreSQL. Each of `connection`, `catalog`, `reading` and `session` builds on the one before it."""

from dwtools.dialects.postgresql.session import PostgresSession

__all__ = ["PostgresSession"]
