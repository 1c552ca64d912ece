"""Any database that SQLAlchemy can reach, through nothing but portable statements."""

from dwtools.dialects.generic.altering import Altering
from dwtools.dialects.generic.catalog import LOB, SQLType
from dwtools.dialects.generic.reading import Batches, Reading
from dwtools.dialects.generic.writing import Writing

__all__ = ["LOB", "Batches", "GenericSession", "SQLType"]


class GenericSession(Reading, Writing, Altering):
    """The session for any engine. An engine's own subclass overrides the facts and primitives in which it differs.

    Its parts are `connection`, `catalog`, `reading`, `writing` and `altering`. Each has small private methods that are
    there to be overridden.
    """
