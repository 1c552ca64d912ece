"""Rows into a database, as one statement with many sets of values."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa

from dwtools.core import types
from dwtools.core.progress import track
from dwtools.core.types import Column
from dwtools.dialects.generic.catalog import Catalog
from dwtools.dialects.rows import Match, Rows
from dwtools.dialects.session import TableName
from dwtools.dialects.sql import Expression


class Writing(Catalog):
    def _write_prefixes(self, table: TableName) -> tuple[str, ...]:
        """Return the words that follow INSERT and UPDATE."""
        return ()

    def _equal(self, stored: Expression, given: Expression, column: Column) -> Expression:
        """Return the test that a stored value is exactly the given one."""
        return stored == given

    def _bound(self, table: TableName, rows: Rows, match: Match) -> tuple[Any, dict[str, Any], list[Expression]]:
        """Return the table to write to, the parameters to set by column, and the conditions that find a row."""
        names = {column.name for column in rows.columns}
        target = self.clause(table, [*rows.columns, *(Column(n, types.UNKNOWN) for n in match.null if n not in names)])
        given = {c.name: sa.bindparam(f"dw__{i}", type_=self.bind_type(c)) for i, c in enumerate(rows.columns)}
        where = [self._equal(target.c[c.name], given.pop(c.name), c) for c in rows.columns if c.name in match.equal]
        return target, given, [*where, *(target.c[name].is_(None) for name in match.null)]

    def _for_each(self, statement: Any, table: TableName, rows: Rows) -> int | None:
        """Run a statement for each of the rows. Return how many it touched, if the driver can tell."""
        names = [f"dw__{i}" for i in range(len(rows.columns))]
        counts = []
        with self._using() as connection:
            # Some drivers, such as pyodbc, count the rows only of a statement that is sent by itself.
            sends_batches = statement.is_insert or connection.dialect.supports_sane_multi_rowcount
            for batch in track(rows.batches(), f"Writing {table}"):
                given = batch.rename_columns(names).to_pylist()
                if sends_batches:
                    counts.append(connection.execute(statement, given).rowcount)
                else:
                    counts += [connection.execute(statement, row).rowcount for row in given]
        return None if -1 in counts else sum(counts)

    def insert(self, table: TableName, rows: Rows) -> None:
        target, given, _ = self._bound(table, rows, Match(()))
        self._for_each(sa.insert(target).prefix_with(*self._write_prefixes(table)).values(given), table, rows)

    def update(self, table: TableName, rows: Rows, match: Match) -> int | None:
        target, given, where = self._bound(table, rows, match)
        update = sa.update(target).prefix_with(*self._write_prefixes(table))
        return self._for_each(update.where(*where).values(given), table, rows)

    def delete(self, table: TableName, rows: Rows, match: Match) -> int | None:
        target, _, where = self._bound(table, rows, match)
        return self._for_each(sa.delete(target).where(*where), table, rows)
