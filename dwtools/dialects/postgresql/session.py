"""Writing rows to PostgreSQL, which arrive through COPY."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any

import sqlalchemy as sa

from dwtools.core import types
from dwtools.core.names import plural
from dwtools.core.progress import track
from dwtools.core.types import Column
from dwtools.dialects.duckdb.compiler import as_text
from dwtools.dialects.encodings import escaped_rows
from dwtools.dialects.postgresql.catalog import TEXT_OID, column_of
from dwtools.dialects.postgresql.copy import BINARY_END, BINARY_START, as_binary, as_csv, takes_binary
from dwtools.dialects.postgresql.reading import PostgresReader
from dwtools.dialects.refusal import RespellingError
from dwtools.dialects.rows import Match, Rows
from dwtools.dialects.session import TableName
from dwtools.dialects.sql import Verbatim

_GIVEN = "pg_temp.dw_given"
_COPY_ROWS = 4096  # they fit in the socket, so the server parses them while the next are spelled
# The ledger must keep a row that was held for the database's encoding. It has the values as JSON, which can be escaped.
_QUOTING_HELD_ROWS = ("dw_suspended", "dw_error_events", "dw_corrections")


class PostgresSession(PostgresReader):
    def insert(self, table: TableName, rows: Rows) -> None:
        oids = self._check_columns(table, rows)
        self._copy(self._quote(table.schema, table.name), rows, oids, table)

    def _check_columns(self, table: TableName, rows: Rows) -> list[int]:
        """Refuse text that its column would reformat, as jsonb does. Return the object ids of the columns' types."""
        fields = self._fields(sa.select(self.clause(table, rows.columns)))
        for place, (name, oid, modifier) in enumerate(fields):
            column = column_of(name, oid, modifier, nullable=True)
            if column.type != types.TEXT or not column.native:
                continue
            if changed := self._count_reformatted(table, rows, place, column, oid):
                raise RespellingError(
                    f"{table}.{column.name} has a type that would spell {plural(changed, 'value')} in another way. "
                    "Give values as PostgreSQL spells them, or alter the column to text.",
                    column.name,
                )
        return [oid for _, oid, _ in fields]

    def _count_reformatted(self, table: TableName, rows: Rows, place: int, column: Column, oid: int) -> int:
        """Store each distinct value both in its column's type and as text, and count those that then differ."""
        twice = (column, Column("dw__given", types.TEXT))
        value = rows.select.subquery().c[place]
        pairs = sa.select(value.label("kept"), value.label("given")).distinct().where(value.is_not(None))
        select = f"SELECT {self._quote(column.name)}, text '' AS dw__given"
        with self._temporary(f"{select} FROM {self._quote(table.schema, table.name)}"):
            self._copy(_GIVEN, Rows(rows.workspace, pairs, twice), [oid, TEXT_OID], table, "Checking")
            both = self.clause(TableName("dw_given", "pg_temp"), twice)
            return self.count(both, self._readable(both.c[0], column).collate("C") != both.c.dw__given)

    @contextmanager
    def _temporary(self, select: str) -> Iterator[None]:
        """Make an empty table with a query's columns, for this block. After an error, it goes with the transaction."""
        with nullcontext() if self._in_transaction else self.transaction():
            self.execute(Verbatim(f"CREATE TEMPORARY TABLE {_GIVEN} AS {select} WITH NO DATA"))
            yield
            self.execute(Verbatim(f"DROP TABLE {_GIVEN}"))

    def _copy(self, into: str, rows: Rows, oids: Sequence[int], table: TableName, doing: str = "Writing") -> None:
        """Copy rows that are meant for `table` into it, or into a temporary table."""
        given = rows.select.subquery()
        values = [
            as_text(v, c.type) if c.type == types.BINARY else v for v, c in zip(given.c, rows.columns, strict=True)
        ]
        names = ", ".join(self._quote(c.name) for c in rows.columns)
        batches = iter(track(rows.workspace.batches(sa.select(*values)), f"{doing} {table}"))
        if table.name in _QUOTING_HELD_ROWS and (lacked := self.lacked_characters()):
            batches = (escaped_rows(batch, lacked) for batch in batches)
        first = next(batches, None)
        if first is None:
            return
        is_binary = len(first) >= _COPY_ROWS and all(map(takes_binary, oids, first.schema.types))
        statement = f"COPY {into} ({names}) FROM STDIN (FORMAT {'binary' if is_binary else 'csv'})"
        encode = as_binary if is_binary else as_csv
        with self._using() as connection:
            driver: Any = connection.connection.driver_connection
            with driver.cursor() as cursor, cursor.copy(statement) as copy:
                copy.write(BINARY_START if is_binary else b"")
                for batch in chain([first], batches):
                    for start in range(0, len(batch), _COPY_ROWS):
                        copy.write(encode(batch.slice(start, _COPY_ROWS)))
                copy.write(BINARY_END if is_binary else b"")

    def update(self, table: TableName, rows: Rows, match: Match) -> int:
        target = self._quote(table.schema, table.name)
        names = [self._quote(c.name) for c in rows.columns if c.name not in match.equal]
        assignments = ", ".join(f"{name} = given.{name}" for name in names)
        return self._joined(table, rows, match, f"UPDATE {target} AS stored SET {assignments} FROM")

    def delete(self, table: TableName, rows: Rows, match: Match) -> int:
        target = self._quote(table.schema, table.name)
        return self._joined(table, rows, match, f"DELETE FROM {target} AS stored USING")

    def _joined(self, table: TableName, rows: Rows, match: Match, start: str) -> int:
        """Copy the rows to a temporary table, and run the UPDATE or DELETE that begins with `start` joined to it."""
        target = self._quote(table.schema, table.name)
        names = ", ".join(self._quote(c.name) for c in rows.columns)
        on = [f"stored.{name} = given.{name}" for name in map(self._quote, match.equal)]
        on += [f"stored.{name} IS NULL" for name in map(self._quote, match.null)]
        matched = ", ".join(self._quote(c.name) for c in rows.columns if c.name in match.equal)
        oids = self._check_columns(table, rows)
        with self._temporary(f"SELECT {names} FROM {target}"):
            self._copy(_GIVEN, rows, oids, table)
            self.execute(Verbatim(f"ANALYZE {_GIVEN}" + (f" ({matched})" if matched else "")))
            return self.execute(Verbatim(f"{start} {_GIVEN} AS given WHERE {' AND '.join(on)}"))
