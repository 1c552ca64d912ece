"""Mapping logical types to an engine's own and back, and listing what a database holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import sqlalchemy as sa

from dwtools.core import types
from dwtools.core.errors import ConfigError
from dwtools.core.types import Column, Kind, Limit, Type, integer_limit
from dwtools.dialects.generic.connection import Connected
from dwtools.dialects.session import Query, Reference, Relation, Shape, TableName
from dwtools.dialects.sql import Verbatim
from dwtools.dialects.values import type_of

SQLType = sa.types.TypeEngine[Any]

LOB = "lob"  # the `native` of a column that is too large for its engine to index
_SAMPLE_ROWS = 1000


class Catalog(Connected):
    holds_nan = False
    holds_infinity = False
    max_key_bytes: ClassVar[int | None] = 400
    sql_types: ClassVar[dict[Kind, SQLType]] = {
        Kind.BOOLEAN: sa.Boolean(),
        Kind.INTEGER: sa.BigInteger(),
        Kind.FLOAT: sa.Double(),
        Kind.TEXT: sa.UnicodeText(),
        Kind.BINARY: sa.LargeBinary(),
        Kind.DATE: sa.Date(),
        Kind.TIME: sa.Time(),
        Kind.TIMESTAMP: sa.DateTime(),
        Kind.TIMESTAMPTZ: sa.DateTime(timezone=True),
    }
    # For columns that are compared, which some engines cannot do with unbounded values.
    key_types: ClassVar[dict[Kind, SQLType]] = {Kind.TEXT: sa.Unicode(max_key_bytes)}

    # Types

    def sql_type(self, type: Type, short: bool = False) -> SQLType:
        """Return the column type to create. A `short` one is for a key."""
        kind = Kind.TEXT if type.kind is Kind.UNKNOWN else type.kind
        if kind is Kind.DECIMAL:
            return sa.Numeric(type.precision or types.MAX_DIGITS, type.scale)
        if kind not in self.sql_types:
            raise ConfigError(
                f"{self.address.label} has no type for {type} values. Load them as text with types=.", option="types"
            )
        if short and kind in self.key_types:
            return self.key_types[kind]
        return self.sql_types[kind]

    def bind_type(self, column: Column) -> SQLType:
        return self.sql_type(column.type, short=True) if column.type.kind in self.sql_types else sa.types.NullType()

    def stored_as(self, type: Type) -> Type:
        return types.FLOAT if type == types.REAL else type

    def _column(self, name: str, sql: SQLType, nullable: bool) -> Column:
        """Return the column for a type that SQLAlchemy reflected. A type that is unknown here is read as text."""
        digits = getattr(sql, "precision", None)
        seconds = Limit(second_digits=digits) if digits is not None and digits < 6 else None
        if isinstance(sql, sa.Boolean):
            return Column(name, types.BOOLEAN, nullable)
        if isinstance(sql, sa.Float):
            return Column(name, types.REAL if isinstance(sql, sa.REAL) else types.FLOAT, nullable)
        if isinstance(sql, sa.Numeric):
            return Column(name, types.decimal(sql.precision, sql.scale), nullable)
        if isinstance(sql, sa.Integer):
            return Column(name, types.INTEGER, nullable, _integer_limit(sql))
        if isinstance(sql, sa.DateTime):
            return Column(name, types.TIMESTAMPTZ if sql.timezone else types.TIMESTAMP, nullable, seconds)
        if isinstance(sql, sa.Date):
            return Column(name, types.DATE, nullable)
        if isinstance(sql, sa.Time) and not sql.timezone:
            return Column(name, types.TIME, nullable, seconds)
        if isinstance(sql, sa.LargeBinary | sa.BINARY | sa.VARBINARY):
            return Column(name, types.BINARY, nullable, Limit(length=sql.length) if sql.length else None)
        if isinstance(sql, sa.String):
            padded = isinstance(sql, sa.CHAR | sa.NCHAR)
            return Column(name, types.TEXT, nullable, Limit(length=sql.length, padded=padded) if sql.length else None)
        return Column(name, types.TEXT, nullable, native=type(sql).__name__)

    # The catalog

    def default_schema(self) -> str | None:
        schema: str | None = self._connection.dialect.default_schema_name
        return schema

    def schemas(self) -> list[str]:
        with self._using() as connection:
            return sa.inspect(connection).get_schema_names()

    def tables(self, schema: str | None, *, views: bool = True) -> list[str]:
        with self._using() as connection:
            inspector = sa.inspect(connection)
            if schema and not inspector.has_schema(schema):
                return []
            return sorted([*inspector.get_table_names(schema), *(inspector.get_view_names(schema) if views else [])])

    def describe(self, relation: Relation) -> Shape:
        columns = self._described(relation)
        if isinstance(relation, Query):
            return Shape(columns)
        if relation.name not in self.tables(relation.schema, views=False):
            return Shape(columns, (), "a view")
        return Shape(columns, tuple(self._primary_key(relation)))

    def _described(self, relation: Relation) -> tuple[Column, ...]:
        """Return a relation's columns. A query's get their types from a sample of its rows."""
        with self._using() as connection:
            if isinstance(relation, TableName):
                columns = sa.inspect(connection).get_columns(relation.name, relation.schema)
                return tuple(self._column(c["name"], c["type"], c["nullable"]) for c in columns)
            with connection.execute(Verbatim(relation.sql)) as result:
                names = list(result.keys())
            if not self._in_transaction:
                connection.rollback()  # it may not have been a SELECT
        return self._sampled(relation, [Column(name, types.UNKNOWN) for name in names])

    def _primary_key(self, table: TableName) -> list[str]:
        with self._using() as connection:
            return sa.inspect(connection).get_pk_constraint(table.name, table.schema)["constrained_columns"]

    def references(self, table: TableName) -> list[Reference]:
        with self._using() as connection:
            keys = sa.inspect(connection).get_foreign_keys(table.name, table.schema)
        return [
            Reference(tuple(key["constrained_columns"]), key["referred_table"], tuple(key["referred_columns"]))
            for key in keys
        ]

    def tables_that_follow_deletes(self, table: TableName) -> list[str]:
        with self._using() as connection:
            keys = sa.inspect(connection).get_multi_foreign_keys(table.schema)
        found = []
        for (_, child), own in keys.items():
            for key in own:
                action = key.get("options", {}).get("ondelete", "").upper()
                if key["referred_table"].casefold() == table.name.casefold() and action.startswith(("CASCADE", "SET")):
                    found.append(child)
        return found

    def _sampled(self, relation: Relation, columns: Sequence[Column]) -> tuple[Column, ...]:
        """Give columns that declare no type the type of their first values. Others still arrive whole, as text."""

        def sampled(column: Column) -> Column:
            (values,) = self.clause(relation, [column]).c
            sample = self.fetch(sa.select(values).where(values.is_not(None)).limit(_SAMPLE_ROWS))
            return Column(column.name, type_of(value for (value,) in sample), column.nullable, column.limit)

        if len({c.name for c in columns}) < len(columns):
            return tuple(columns)  # the caller refuses these
        return tuple(sampled(c) if c.type == types.UNKNOWN else c for c in columns)


def _integer_limit(sql: sa.Integer) -> Limit | None:
    if isinstance(sql, sa.BigInteger):
        return None
    return integer_limit(16 if isinstance(sql, sa.SmallInteger) else 32)
