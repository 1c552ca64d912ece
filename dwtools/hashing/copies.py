"""Telling the columns that hold keyed hashes from those that hold clear values."""

from collections.abc import Iterable
from contextlib import suppress
from functools import reduce

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core.errors import EngineError
from dwtools.core.types import TEXT, UNKNOWN, Type
from dwtools.dialects import Expression, Session
from dwtools.tables.sensitive import Declaration, declarations


def declared_in(session: Session | None) -> list[Declaration]:
    with suppress(EngineError):  # this login may not read them
        return declarations(session) if session else []
    return []


def hashed_names(session: Session | None) -> set[str]:
    """Return, in lower case, the columns that some table of a database has as hashes."""
    return {each.column_name.casefold() for each in declared_in(session) if each.stored_as != "clear"}


def tally(session: Session, rows: sa.FromClause, values: Iterable[tuple[Expression, Type]]) -> list[tuple[int, int]]:
    """Return how many values each column has, and how many of those are 64 hex digits in lower case."""
    counts = []
    for value, type in values:
        text: Expression = sa.cast(value, sa.Text)
        rest = reduce(lambda left, digit: func.replace(left, digit, ""), "0123456789abcdef", text)
        is_hash = sa.case((func.char_length(text) == 64, sa.case((func.char_length(rest) == 0, 1))))
        counts += [func.count(value), func.count(is_hash if type in (TEXT, UNKNOWN) else sa.null())]
    found = session.fetch(sa.select(*counts).select_from(rows))[0] if counts else ()
    return list(zip(found[::2], found[1::2], strict=True))


def are_mismatched(hashed: tuple[int, int], other: tuple[int, int]) -> bool:
    """Return whether, by their tallies, one column has hashes and the other has values but no hash."""
    return bool(hashed[1] and other[0] and not other[1])
