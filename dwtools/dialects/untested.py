"""SQL Server and Oracle: the generic path with their own types. Neither has been run against a server."""

from dataclasses import replace
from typing import ClassVar

import sqlalchemy as sa
from sqlalchemy.dialects import mssql, oracle

from dwtools.core import types
from dwtools.core.types import Column, Kind, Limit, integer_limit
from dwtools.dialects.generic import GenericSession, SQLType
from dwtools.dialects.sql import Expression

_EXACT = "Latin1_General_100_BIN2"


class SQLServerSession(GenericSession):
    widen_sql = "ALTER TABLE {table} ALTER COLUMN {column} {type} {kept}"
    sql_types: ClassVar[dict[Kind, SQLType]] = GenericSession.sql_types | {
        Kind.TEXT: mssql.NVARCHAR(None, collation=_EXACT),
        Kind.BINARY: mssql.VARBINARY("max"),
        Kind.DATE: mssql.DATE(),
        Kind.TIME: mssql.TIME(precision=6),
        Kind.TIMESTAMP: mssql.DATETIME2(precision=6),  # DATETIME rounds to 1/300 second
        Kind.TIMESTAMPTZ: mssql.DATETIMEOFFSET(precision=6),
    }

    def _short_text(self) -> SQLType:
        return mssql.NVARCHAR(self.max_key_bytes, collation=_EXACT)

    def _column(self, name: str, sql: SQLType, nullable: bool) -> Column:
        column = super()._column(name, sql, nullable)
        if isinstance(sql, mssql.DATETIMEOFFSET):
            return replace(column, type=types.TIMESTAMPTZ)
        if isinstance(sql, sa.DATETIME):
            return replace(column, limit=Limit(second_digits=2))
        if isinstance(sql, mssql.SMALLDATETIME):
            return replace(column, limit=Limit())
        if isinstance(sql, mssql.TINYINT):
            return replace(column, limit=integer_limit(8, unsigned=True))
        if isinstance(sql, mssql.MONEY | mssql.SMALLMONEY):
            return Column(name, types.decimal(19, 4), nullable)
        if isinstance(sql, mssql.TIMESTAMP):  # a row version, not a time
            return Column(name, types.BINARY, nullable)
        return column


class OracleSession(GenericSession):
    holds_nan = holds_infinity = True
    holds_empty_text = False  # it is stored as NULL
    widen_sql = "ALTER TABLE {table} MODIFY ({column} {type})"
    sql_types: ClassVar[dict[Kind, SQLType]] = {
        kind: type for kind, type in GenericSession.sql_types.items() if kind is not Kind.TIME
    } | {
        Kind.FLOAT: oracle.BINARY_DOUBLE(),
        Kind.TIMESTAMP: oracle.TIMESTAMP(),  # DATE has no fractions of a second
        Kind.TIMESTAMPTZ: oracle.TIMESTAMP(timezone=True),
    }

    def _settings(self) -> list[str]:
        return ["ALTER SESSION SET TIME_ZONE = '+00:00'"]

    def _column(self, name: str, sql: SQLType, nullable: bool) -> Column:
        if isinstance(sql, oracle.DATE):
            return Column(name, types.TIMESTAMP, nullable, Limit(second_digits=0))
        if isinstance(sql, sa.Integer) and not isinstance(sql, sa.Numeric):  # NUMBER(38)
            return Column(name, types.decimal(38, 0), nullable)
        return super()._column(name, sql, nullable)

    def _readable(self, value: Expression, column: Column) -> Expression:
        # The driver drops a value's time zone, and gives a NUMBER with a fraction as a float.
        if column.type == types.TIMESTAMPTZ:
            return sa.func.sys_extract_utc(value)
        if column.type.kind is Kind.DECIMAL:
            return sa.func.to_char(value, "TM9", "NLS_NUMERIC_CHARACTERS='.,'")
        return super()._readable(value, column)
