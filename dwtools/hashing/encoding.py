"""The row encoding, as SQL. Users store its hashes, so any change is a new version. `docs/hashing.md` defines it."""

from collections.abc import Iterable, Sequence

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core.types import NUMBERS, TEXT, Column, Kind
from dwtools.dialects import Expression, Session, long_number

VERSION = 1
Field = tuple[Column, Expression, Expression | None]  # a column, its value, and the text of a value that did not fit

_TAGS = {
    **dict.fromkeys(NUMBERS, "n"),
    Kind.BOOLEAN: "b",
    Kind.BINARY: "x",
    Kind.DATE: "d",
    Kind.TIMESTAMP: "d",
    Kind.TIMESTAMPTZ: "i",
    Kind.TIME: "t",
}


def fields_of(rows: sa.FromClause, columns: Iterable[Column]) -> list[Field]:
    return [(column, rows.c[column.name], None) for column in columns]


def encode(session: Session, fields: Sequence[Field]) -> Expression:
    """Return the text that a row is hashed as."""

    def joined(*parts: object) -> Expression:
        """Return the parts as one text, which is NULL if any of them is."""
        first, *rest = (sa.type_coerce(part, sa.Text) for part in parts)
        return sum(rest, first)

    def spelled(name: str, value: Expression, column: Column) -> Expression:
        text = session.canonical(value, column)
        if tag := _TAGS.get(column.type.kind):
            return joined(f"{len(name)}:{name}{tag}", text, ";")
        return joined(f"{len(name)}:{name}s", sa.cast(func.char_length(text), sa.Text), ":", text)

    parts = []
    for column, value, misfit in sorted(fields, key=lambda field: field[0].name.lower()):
        name = column.name.lower()
        part = spelled(name, value, column)
        if misfit is not None:
            number = joined(f"{len(name)}:{name}n", long_number(misfit), ";") if column.type.kind in NUMBERS else None
            part = func.coalesce(number, spelled(name, misfit, Column(name, TEXT)), part)
        parts.append(part)
    while len(parts) > 50:  # PostgreSQL's functions take at most 100 arguments
        parts = [func.concat_ws("", *parts[i : i + 50]) for i in range(0, len(parts), 50)]
    return func.concat_ws("", *parts or [sa.literal("")])
