"""Making and changing tables, views and indexes."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any, ClassVar

import sqlalchemy as sa

from dwtools.core import types
from dwtools.core.errors import ConfigError
from dwtools.core.types import Column, Kind, Limit, Type
from dwtools.dialects.generic.catalog import LOB, Catalog
from dwtools.dialects.session import TableName
from dwtools.dialects.sql import Verbatim


class Altering(Catalog):
    retypes_text: ClassVar[bool] = False  # `widen_sql` can turn a column into text, or from it, with values unchanged
    replaces_views: ClassVar[bool] = False  # in place, so that their grants stay
    add_sql: ClassVar[str] = "ALTER TABLE {table} ADD {column} {type}"
    widen_sql: ClassVar[str] = "ALTER TABLE {table} ALTER COLUMN {column} SET DATA TYPE {type}"

    def create(self, table: TableName, columns: Sequence[Column], key: Sequence[str] = ()) -> None:
        with self._using() as connection:
            if table.schema and not sa.inspect(connection).has_schema(table.schema):
                connection.execute(sa.schema.CreateSchema(table.schema))
            connection.execute(sa.schema.CreateTable(self._definition(table, columns, key)))

    def _definition(self, table: TableName, columns: Sequence[Column], key: Sequence[str]) -> sa.Table:
        defined = [sa.Column(c.name, self.sql_type(c.type, c.name in key), nullable=True) for c in columns]
        return sa.Table(table.name, sa.MetaData(), *defined, schema=table.schema)

    def _alter(
        self, template: str, table: TableName, column: str, type: Type, kept: str = "", short: bool = False
    ) -> None:
        """Run an ALTER TABLE from a template. `kept` restates what the column must not lose, such as NOT NULL."""
        sql = template.format(
            table=self._quote(table.schema, table.name),
            column=self._quote(column),
            type=self.sql_type(type, short).compile(self._connection.dialect),
            kept=kept,
        )
        self.execute(Verbatim(sql))

    def add_column(self, table: TableName, column: Column) -> None:
        self._alter(self.add_sql, table, column.name, column.type)

    def rename(self, table: TableName, new: TableName) -> None:
        self.execute(Verbatim(f"ALTER TABLE {self._quote(table.schema, table.name)} RENAME TO {self._quote(new.name)}"))

    def widen(self, table: TableName, stored: Column, type: Type) -> None:
        if stored.type == types.DECIMAL and type.kind is Kind.DECIMAL:
            raise ConfigError(
                f"{table}.{stored.name} has a type that could round what a load writes. Alter it to a decimal of "
                f"up to {types.MAX_DIGITS} digits with no negative scale, or declare it as text with types=.",
                option="types",
            )
        leaves_text = stored.type == types.TEXT and type != types.TEXT  # asked only of a column without values
        if leaves_text and not self.retypes_text:
            self._alter("ALTER TABLE {table} DROP COLUMN {column}", table, stored.name, type)
            self.add_column(table, Column(stored.name, type))
            return
        if type == types.TEXT and not self.retypes_text and not _casts_to_same_text(stored):
            rows = self.clause(table, [stored])
            if self.any(rows, rows.c[stored.name].is_not(None)):
                raise ConfigError(
                    f"{table}.{stored.name} must become plain text, and {self.address.label} might change its values "
                    "on the way. Alter the column yourself, or load into a new table."
                )
        self._retype(table, stored, type)

    def _retype(self, table: TableName, stored: Column, type: Type) -> None:
        """Change a column's type, once `widen` has found that safe."""
        self._alter(self.widen_sql, table, stored.name, type, self._kept_on_widening(table, stored))

    def _kept_on_widening(self, table: TableName, stored: Column) -> str:
        """Return what `widen_sql` must restate of a column, or else lose."""
        return "NULL" if stored.nullable else "NOT NULL"

    def define_view(self, view: TableName, select: sa.Select[Any] | None) -> None:
        if (select is None or not self.replaces_views) and view.name in self.tables(view.schema):
            self.execute(Verbatim(f"DROP VIEW {self._quote(view.schema, view.name)}"))
        if select is not None:
            self.execute(sa.schema.CreateView(select, view.name, schema=view.schema, or_replace=self.replaces_views))

    def index(self, table: TableName, key: Sequence[Column]) -> None:
        names = {column.name for column in key}
        if names in self._indexed(table):
            return
        if any(column.native == LOB for column in self.describe(table).columns if column.name in names):
            return
        parts = ", ".join(self._index_part(column, len(key)) for column in key)
        self.execute(Verbatim(self._index_sql(self._index_name(table, key), table, parts)))

    def _index_name(self, table: TableName, key: Sequence[Column]) -> str:
        return "dw_index_" + hashlib.sha256(repr([table.name, *(c.name for c in key)]).encode()).hexdigest()[:16]

    def _index_sql(self, name: str, table: TableName, parts: str) -> str:
        return f"CREATE INDEX {name} ON {self._quote(table.schema, table.name)} ({parts})"

    def _index_part(self, column: Column, parts: int) -> str:
        """Return a column as CREATE INDEX lists it, in an index of so many parts."""
        return self._quote(column.name)

    def _indexes(self, table: TableName) -> dict[str, set[str | None]]:
        """Return the columns of each of a table's indexes, by its name."""
        with self._using() as connection:
            found = sa.inspect(connection).get_indexes(table.name, table.schema)
        return {index["name"] or "": set(index["column_names"]) for index in found}

    def _indexed(self, table: TableName) -> list[set[str | None]]:
        """Return each set of columns that an index or the primary key covers."""
        return [set(self._primary_key(table)), *self._indexes(table).values()]

    def analyze(self, table: TableName) -> None:
        """Do nothing, since there is no portable statement for this."""


def _casts_to_same_text(stored: Column) -> bool:
    """Return whether every engine casts this column to the text that a load would write.

    SQL Server, for one, keeps six digits of a float, and the padding of a CHAR.
    """
    is_plain = stored.limit is None or (stored.limit != Limit() and not stored.limit.padded)
    return stored.type == types.INTEGER or (stored.type == types.TEXT and is_plain)
