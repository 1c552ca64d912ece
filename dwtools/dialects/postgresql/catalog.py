"""What PostgreSQL's catalog says of its tables, and the changes to them."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa

from dwtools.core import types
from dwtools.core.types import Column, Kind, Limit, Type, integer_limit
from dwtools.dialects import row_security
from dwtools.dialects.postgresql.connection import PostgresConnection
from dwtools.dialects.session import Query, Relation, Shape, TableName
from dwtools.dialects.sql import Verbatim

_TYPES: dict[int, tuple[Type, Limit | None]] = {  # by the built-in types' fixed object ids
    16: (types.BOOLEAN, None),
    17: (types.BINARY, None),
    20: (types.INTEGER, None),
    21: (types.INTEGER, integer_limit(16)),
    23: (types.INTEGER, integer_limit(32)),
    25: (types.TEXT, None),
    700: (types.REAL, None),
    701: (types.FLOAT, None),
    1082: (types.DATE, None),
}
_TIMES = {1083: types.TIME, 1114: types.TIMESTAMP, 1184: types.TIMESTAMPTZ}
TEXT_OID = 25
_MONEY = 790
_INET = 869
_CHAR = 1042
_VARCHAR = 1043
_NUMERIC = 1700
_HEADER = 4  # bytes that a type modifier counts beside the declared size


class PostgresCatalog(PostgresConnection):
    def tables(self, schema: str | None, *, views: bool = True) -> list[str]:
        sql = """SELECT relname FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
            WHERE nspname = :schema AND strpos(:kinds, relkind::text) > 0 AND (:views OR NOT relispartition)"""
        found = sa.text(sql).bindparams(
            schema=schema or self.default_schema() or "", kinds="rpvmf" if views else "rp", views=views
        )
        return sorted(name for (name,) in self.fetch(found))

    def _fields(self, select: sa.Select[Any]) -> list[tuple[str, int, int]]:
        """Return each column's name, and its type's object id and modifier."""
        with row_security.accepting_row_security(), self._using() as connection:  # no row is read
            result = connection.execute(select.limit(0))
            fields: Any = result.cursor.pgresult
            return [(name, fields.ftype(i), fields.fmod(i)) for i, name in enumerate(result.keys())]

    def tables_that_follow_deletes(self, table: TableName) -> list[str]:
        sql = """SELECT CAST(CAST(conrelid AS regclass) AS text) FROM pg_constraint
            WHERE confrelid = CAST(:name AS regclass) AND confdeltype IN ('c', 'n', 'd')"""
        return [child for (child,) in self.fetch(sa.text(sql).bindparams(name=self._quote(table.schema, table.name)))]

    def describe(self, relation: Relation) -> Shape:
        described = self._fields(sa.select(sa.text("*")).select_from(self.clause(relation)))
        if isinstance(relation, Query):
            return Shape(tuple(column_of(*field, nullable=True) for field in described))
        sql = """SELECT attname, attnotnull, array_position(CAST(indkey AS int2[]), attnum) < indnkeyatts, relkind
            FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
            LEFT JOIN pg_index ON indrelid = attrelid AND indisprimary
            WHERE attrelid = CAST(:name AS regclass) AND attnum > 0 AND NOT attisdropped ORDER BY attnum"""
        rows = self.fetch(sa.text(sql).bindparams(name=self._quote(relation.schema, relation.name)))
        # In a snapshot, these rows may be older than the fields, so the two are matched by name.
        required = {name for name, is_required, _, _ in rows if is_required}
        columns = tuple(column_of(name, oid, modifier, name not in required) for name, oid, modifier in described)
        primary_key = tuple(name for name, _, is_key, _ in rows if is_key)
        is_table = all(kind in "rp" for _, _, _, kind in rows)
        return Shape(columns, primary_key, "" if is_table else "a view")

    def widen(self, table: TableName, stored: Column, type: Type) -> None:
        if type == types.TEXT and stored.type.kind is Kind.FLOAT:  # a load spells 1.0 where the server spells 1
            using = r"regexp_replace(CAST({column} AS text), '^(-?\d+)$', '\1.0')"
            self._alter("ALTER TABLE {table} ALTER COLUMN {column} TYPE text USING " + using, table, stored.name, type)
        else:
            super().widen(table, stored, type)

    def _indexed(self, table: TableName) -> list[set[str | None]]:
        sql = """SELECT array_agg(CAST(attname AS text)) FROM pg_index
            JOIN pg_attribute ON attrelid = indrelid AND attnum = ANY (indkey)
            WHERE indrelid = CAST(:name AS regclass) AND indpred IS NULL GROUP BY indexrelid"""
        return [
            set(names) for (names,) in self.fetch(sa.text(sql).bindparams(name=self._quote(table.schema, table.name)))
        ]

    def analyze(self, table: TableName) -> None:
        self.execute(Verbatim(f"ANALYZE {self._quote(table.schema, table.name)}"))


def column_of(name: str, oid: int, modifier: int, nullable: bool) -> Column:
    """Return the column that has this type's object id and modifier."""
    size = modifier - _HEADER
    if oid in _TYPES:
        type, limit = _TYPES[oid]
        return Column(name, type, nullable, limit)
    if oid in _TIMES:
        return Column(name, _TIMES[oid], nullable, Limit(second_digits=modifier) if 0 <= modifier < 6 else None)
    if oid in (_CHAR, _VARCHAR):
        return Column(name, types.TEXT, nullable, Limit(length=size, padded=oid == _CHAR) if size > 0 else None)
    if oid == _NUMERIC:
        type = types.decimal(size >> 16, size & 0xFFFF) if size > 0 else types.DECIMAL
        return Column(name, type, nullable, Limit() if size > 0 and not type.precision else None)
    if oid == _MONEY:
        return Column(name, types.DECIMAL, nullable, Limit(), native="money")
    return Column(name, types.TEXT, nullable, native="inet" if oid == _INET else "other")
