"""Writing rows to PostgreSQL, which arrive through COPY."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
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
        stored = self._refuse_respelling(table, rows)
        self._copy(self._quote(table.schema, table.name), rows, stored, table)

    def _refuse_respelling(self, table: TableName, rows: Rows) -> list[int]:
        """A type such as jsonb keeps text in a spelling of its own. Gives the object ids of the columns' types."""
        fields = self._fields(sa.select(self.clause(table, rows.columns)))
        for i, field in enumerate(fields):
            if (column := column_of(*field, nullable=True)).type != types.TEXT or not column.native:
                continue
            twice = (column, Column("dw__given", types.TEXT))
            value = rows.select.subquery().c[i]
            pairs = sa.select(value.label("kept"), value.label("given")).distinct().where(value.is_not(None))
            select = f"SELECT {self._quote(column.name)}, text '' AS dw__given"
            with self._temporary(f"{select} FROM {self._quote(table.schema, table.name)}"):
                self._copy(_GIVEN, Rows(rows.workspace, pairs, twice), [field[1], TEXT_OID], table, "Checking")
                both = self.clause(TableName("dw_given", "pg_temp"), twice)
                changed = self.count(both, self._readable(both.c[0], column).collate("C") != both.c.dw__given)
            if changed:
                raise RespellingError(
                    f"{table}.{column.name} has a type that would spell {plural(changed, 'value')} in another way. "
                    "Give values as PostgreSQL spells them, or alter the column to text.",
                    column.name,
                )
        return [oid for _, oid, _ in fields]

    @contextmanager
    def _temporary(self, select: str) -> Iterator[None]:
        """An empty table with a query's columns. After an error, it goes with the transaction."""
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
        if (first := next(batches, None)) is None:
            return
        is_binary = len(first) >= _COPY_ROWS and all(map(takes_binary, oids, first.schema.types))
        statement = f"COPY {into} ({names}) FROM STDIN (FORMAT {'binary' if is_binary else 'csv'})"
        with self._using() as connection:
            driver: Any = connection.connection.driver_connection
            with driver.cursor() as cursor, cursor.copy(statement) as copy:
                copy.write(BINARY_START * is_binary)
                for batch in chain([first], batches):
                    for start in range(0, len(batch), _COPY_ROWS):
                        copy.write((as_binary if is_binary else as_csv)(batch.slice(start, _COPY_ROWS)))
                copy.write(BINARY_END * is_binary)

    def update(self, table: TableName, rows: Rows, match: Match) -> int:
        names = [self._quote(c.name) for c in rows.columns if c.name not in match.equal]
        assignments = ", ".join(f"{name} = given.{name}" for name in names)
        return self._joined(table, rows, match, lambda target: f"UPDATE {target} AS stored SET {assignments} FROM")

    def delete(self, table: TableName, rows: Rows, match: Match) -> int:
        return self._joined(table, rows, match, lambda target: f"DELETE FROM {target} AS stored USING")

    def _joined(self, table: TableName, rows: Rows, match: Match, verb: Callable[[str], str]) -> int:
        target = self._quote(table.schema, table.name)
        names = ", ".join(self._quote(c.name) for c in rows.columns)
        on = [f"stored.{name} = given.{name}" for name in map(self._quote, match.equal)]
        on += [f"stored.{name} IS NULL" for name in map(self._quote, match.null)]
        matched = ", ".join(self._quote(c.name) for c in rows.columns if c.name in match.equal)
        stored = self._refuse_respelling(table, rows)
        with self._temporary(f"SELECT {names} FROM {target}"):
            self._copy(_GIVEN, rows, stored, table)
            self.execute(Verbatim(f"ANALYZE {_GIVEN}" + (f" ({matched})" if matched else "")))
            return self.execute(Verbatim(f"{verb(target)} {_GIVEN} AS given WHERE {' AND '.join(on)}"))
