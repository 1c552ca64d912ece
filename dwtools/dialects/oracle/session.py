"""Oracle, from 12.2. It follows the documentation of Oracle and its driver, and has not been run against a server."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import sqlalchemy as sa
from sqlalchemy.dialects import oracle

from dwtools.core import types
from dwtools.core.errors import ConfigError
from dwtools.core.types import Column, Kind, Limit, Type
from dwtools.dialects.generic import LOB, GenericSession, SQLType
from dwtools.dialects.reads import tables_read
from dwtools.dialects.row_security import refuse_filtered
from dwtools.dialects.rows import Raw, Rows, Wanted
from dwtools.dialects.session import Relation, TableName
from dwtools.dialects.sql import Declared, Expression, Verbatim
from dwtools.dialects.workspace import Workspace

# DATE has a time of day, and BOOLEAN is new in 23, so a comment says what such a column of ours holds.
_MARKS = {types.DATE: "dwtools: date", types.BOOLEAN: "dwtools: boolean"}
_INTEGER_DIGITS = 19
_VARCHAR_LENGTH = 4000
_PLAIN = {"BOOLEAN": types.BOOLEAN, "BINARY_FLOAT": types.REAL, "BINARY_DOUBLE": types.FLOAT}
_TIMES = {"TIMESTAMP_TZ": types.TIMESTAMPTZ, "TIMESTAMP_LTZ": types.TIMESTAMPTZ}
_TIMES |= dict.fromkeys(("DATE", "TIMESTAMP"), types.TIMESTAMP)
_LONG = dict.fromkeys(("CLOB", "NCLOB", "LONG", "LONG_NVARCHAR"), types.TEXT)
_LONG |= dict.fromkeys(("BLOB", "LONG_RAW"), types.BINARY)
_UNREADABLE = ("OBJECT", "BFILE", "CURSOR", "VECTOR")  # the driver gives a handle, and not the value
# Those that SQLAlchemy does not quote. Unquoted, a column named sysdate or rownum would be read as something else.
_RESERVED = (
    "access add audit column file immediate increment initial maxextents mlslabel modify noaudit offline online "
    "privileges row rowid rownum rows session successful sysdate validate whenever"
)
# A lock wait, a deadlock, a lost race, an old snapshot, a full tablespace, a server that is starting, stopping or
# full, and a connection refused or lost.
_TRANSIENT = re.compile(
    r"ORA-(00054|00060|08177|01466|01555|0165[234]|0103[34]|01089|00018|00020|0311[34]|03135|12170|125(16|19|20|28|37|41))"
    r"|DPY-(4011|6005)"
)
_POLICIES = Verbatim(
    """SELECT object_owner, object_name FROM all_policies WHERE sel = 'YES' AND enable = 'YES'
    AND NOT EXISTS (SELECT 1 FROM session_privs WHERE privilege = 'EXEMPT ACCESS POLICY')"""
)
_LOCK_TIMEOUT = re.compile("ORA-00054|DPY-4024")
_LONGEST_WAIT = 1_000_000  # seconds, the most that DDL_LOCK_TIMEOUT takes
_BATCH_SECONDS = 60  # that a batch of rows may take, however short the `wait`
_WITHOUT_VALUES = re.compile(r"ORA-(009|010|01439|12|28)|DP[IY]-[1-36]")  # of syntax, rights, DDL and connections


class OracleSession(GenericSession):
    holds_nan = True
    holds_infinity = True
    holds_empty_text = False  # it is stored as NULL
    max_name_bytes = 128
    replaces_views = True
    widen_sql = "ALTER TABLE {table} MODIFY ({column} {type})"
    sql_types: ClassVar[dict[Kind, SQLType]] = {
        kind: type for kind, type in GenericSession.sql_types.items() if kind is not Kind.TIME
    } | {
        Kind.FLOAT: oracle.BINARY_DOUBLE(),
        Kind.TIMESTAMP: oracle.TIMESTAMP(),
        Kind.TIMESTAMPTZ: oracle.TIMESTAMP(timezone=True),
    }
    key_types: ClassVar[dict[Kind, SQLType]] = {  # in bytes, so that an index can hold many parts
        Kind.TEXT: Declared(f"VARCHAR2({GenericSession.max_key_bytes} BYTE)"),
        Kind.BINARY: oracle.RAW(GenericSession.max_key_bytes),
    }

    def _engine_options(self) -> dict[str, Any]:
        return {"exclude_tablespaces": ()}

    @cached_property
    def _engine(self) -> sa.Engine:
        engine = super()._engine
        preparer = engine.dialect.identifier_preparer
        preparer.reserved_words = preparer.reserved_words | set(_RESERVED.split())
        return engine

    def _settings(self) -> list[str]:
        """Set the time zone to UTC, among others. The driver sends no zone, so instants take the session's."""
        return [
            "ALTER SESSION SET TIME_ZONE = '+00:00' NLS_COMP = BINARY NLS_SORT = BINARY NLS_CALENDAR = GREGORIAN",
            f"ALTER SESSION SET DDL_LOCK_TIMEOUT = {math.ceil(min(self.wait, _LONGEST_WAIT))}",
        ]

    def _is_lock_timeout(self, error: BaseException) -> bool:
        return bool(_LOCK_TIMEOUT.match(str(error)))

    def _prepare(self, connection: sa.Connection) -> None:
        """Refuse to write to a database that cannot hold every character."""
        if not self.write:
            return
        sql = "SELECT value FROM nls_database_parameters WHERE parameter = 'NLS_CHARACTERSET'"
        charset = connection.scalar(Verbatim(sql))
        if charset != "AL32UTF8":
            raise ConfigError(
                f"{self.address.label} has the character set {charset}, and would replace the characters that it "
                "lacks. Load into a database in AL32UTF8."
            )

    def has_free_snapshots(self) -> bool:
        return True

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        with self.transaction():
            self.execute(Verbatim("SET TRANSACTION READ ONLY"))
            yield

    def _is_transient(self, error: BaseException) -> bool:
        return bool(_TRANSIENT.match(str(error)))

    def _quotes_values(self, error: BaseException) -> bool:
        return not _WITHOUT_VALUES.match(str(error))

    def stored_as(self, type: Type) -> Type:
        """Return the type that is read back. NUMBER(19) is our integer, and narrower whole numbers look like one."""
        if type.kind is Kind.DECIMAL and not type.scale and 0 < type.precision <= _INTEGER_DIGITS:
            return types.INTEGER if type.precision < _INTEGER_DIGITS else types.decimal(_INTEGER_DIGITS + 1, 0)
        return super().stored_as(type)

    def stage(self, workspace: Workspace, relation: Relation, columns: Sequence[Column], wanted: Wanted = None) -> Raw:
        refuse_filtered(self, _POLICIES, tables_read(self, [relation]))
        return super().stage(workspace, relation, columns, wanted)

    # The catalog

    def folded(self, name: str) -> str:
        """Return the name as SQLAlchemy has it: in lower case, if Oracle has it in capitals."""
        return str(self._engine.dialect.normalize_name(name)) if name.isupper() else name

    def tables(self, schema: str | None, *, views: bool = True) -> list[str]:
        with self._using() as connection:
            materialized = sa.inspect(connection).get_materialized_view_names(schema) if views else []
        return sorted([*super().tables(schema, views=views), *materialized])

    def _described(self, relation: Relation) -> tuple[Column, ...]:
        """Describe by an empty result, which serves queries too. SQLAlchemy's reflection would drop a time's digits."""
        nothing = sa.select(sa.text("*")).select_from(self.clause(relation)).where(sa.false())
        with self._using() as connection, connection.execute(nothing) as result:
            fields: Any = result.cursor.description
            columns = [_column(name, *field[1:]) for name, field in zip(result.keys(), fields, strict=True)]
        marked = self._marked(relation) if isinstance(relation, TableName) else {}
        return tuple(Column(c.name, marked[c.name], c.nullable) if c.name in marked else c for c in columns)

    def _marked(self, table: TableName) -> dict[str, Type]:
        """Return the logical types that our comments give a table's columns."""
        dialect = self._engine.dialect
        by_mark = {mark: type for type, mark in _MARKS.items()}
        sql = sa.text("SELECT column_name, comments FROM all_col_comments WHERE owner = :owner AND table_name = :name")
        owner, name = map(dialect.denormalize_name, (table.schema or self.default_schema() or "", table.name))
        rows = self.fetch(sql.bindparams(owner=owner, name=name))
        return {dialect.normalize_name(column): by_mark[comment] for column, comment in rows if comment in by_mark}

    def _mark(self, table: TableName, column: str, type: Type) -> None:
        name = self._quote(table.schema, table.name, column)
        self.execute(Verbatim(f"COMMENT ON COLUMN {name} IS '{_MARKS.get(type, '')}'"))

    def create(self, table: TableName, columns: Sequence[Column], key: Sequence[str] = ()) -> None:
        if table.schema and table.schema not in self.schemas():
            raise ConfigError(
                f"{self.address.label} has no schema {table.schema!r}. In Oracle it is a user: make it.",
                value=table.schema,
            )
        super().create(table, columns, key)
        for column in (column for column in columns if column.type in _MARKS):
            self._mark(table, column.name, column.type)

    def add_column(self, table: TableName, column: Column) -> None:
        super().add_column(table, column)
        if column.type in _MARKS:
            self._mark(table, column.name, column.type)

    def _retype(self, table: TableName, stored: Column, type: Type) -> None:
        if type == types.TEXT and stored.limit and 0 < (stored.limit.length or 0) < _VARCHAR_LENGTH:
            longest = f"VARCHAR2({_VARCHAR_LENGTH} CHAR)"  # no column can turn into a CLOB
            self._alter(self.widen_sql.replace("{type}", longest), table, stored.name, type)
            return
        if stored.type == types.DATE:  # first, since a DATE without its mark is read as a timestamp
            self._mark(table, stored.name, type)
        super()._retype(table, stored, type)

    def _index_sql(self, name: str, table: TableName, parts: str) -> str:
        return super()._index_sql(self._quote(table.schema, name), table, parts)

    # Rows in bulk

    def _for_each(self, statement: Any, table: TableName, rows: Rows) -> int | None:
        """Write rows under the driver's time limit, since no setting limits a wait for a row. Reads never wait."""
        driver: Any = self._connection.connection.driver_connection
        driver.call_timeout = math.ceil(min(max(self.wait, _BATCH_SECONDS), _LONGEST_WAIT) * 1000)
        try:
            return super()._for_each(statement, table, rows)
        finally:
            with suppress(self._engine.dialect.loaded_dbapi.Error):  # the connection may be lost
                driver.call_timeout = 0

    def _readable(self, value: Expression, column: Column) -> Expression:
        if column.native in _UNREADABLE:
            raise ConfigError(
                f"Column {column.name!r} in {self.address.label} is of the type {column.native}, which cannot be "
                "read. Leave it out, or read a query that turns it into text.",
                value=column.name,
            )
        if column.type == types.TIMESTAMPTZ:  # the driver drops a value's time zone
            value = sa.func.sys_extract_utc(value)
        if column.native in _TIMES:  # and any digit after the sixth
            zone = '"+00:00"' if column.type == types.TIMESTAMPTZ else ""
            return sa.func.ltrim(sa.func.to_char(value, sa.literal_column(f"'SYYYY-MM-DD HH24:MI:SS.FF9{zone}'")))
        if column.native == "NUMBER":  # SQLAlchemy would ask for it as a float
            return sa.cast(value, Declared("NUMBER"))
        if column.native == "JSON":
            return sa.func.json_serialize(value.op("RETURNING")(sa.literal_column("CLOB")))
        return sa.func.to_char(value) if column.native.startswith("INTERVAL") else value

    def greatest(self, value: Expression, column: Column, *where: Expression) -> Any:
        in_utc = sa.func.sys_extract_utc(value) if column.type == types.TIMESTAMPTZ else value
        return super().greatest(in_utc, column, *where)

    def _read_edge(self, value: Expression, column: Column) -> Expression:
        """Read a time as a time. Cut to microseconds it divides as well, and text could not be compared with it."""
        return super()._read_edge(value, replace(column, native="") if column.native in _TIMES else column)

    def _equal(self, stored: Expression, given: Expression, column: Column) -> Expression:
        """Compare a CHAR without its padding, which would count against a bound value, since that is a VARCHAR2."""
        return (sa.func.rtrim(stored) if column.native in ("CHAR", "NCHAR") else stored) == given


def _column(name: str, code: Any, size: int | None, _: Any, digits: int | None, scale: int | None, null: Any) -> Column:
    """Return the column that a cursor's description gives. A `native` one is never looked up by value."""
    base = code.name.removeprefix("DB_TYPE_")
    scale = scale or 0
    column = Column(name, types.TEXT, bool(null))
    if base in _PLAIN:
        return replace(column, type=_PLAIN[base])
    if base == "NUMBER":
        return _number_column(column, digits, scale)
    if base in _TIMES:
        limit = Limit(second_digits=scale) if scale < 6 else None
        return replace(column, type=_TIMES[base], limit=limit, native=base if scale > 6 else "")
    if base in ("CHAR", "NCHAR"):
        return replace(column, limit=Limit(length=size, padded=True), native=base)
    if base in ("VARCHAR", "NVARCHAR", "RAW"):
        return replace(column, type=types.BINARY if base == "RAW" else types.TEXT, limit=Limit(length=size))
    if base in _LONG:
        return replace(column, type=_LONG[base], native=LOB)
    return replace(column, limit=Limit(), native=base)


def _number_column(column: Column, digits: int | None, scale: int) -> Column:
    """Give a NUMBER its type and limit. A FLOAT is one too, of scale -127, and has up to 38 decimal digits."""
    if digits and not scale and digits <= _INTEGER_DIGITS:
        limit = Limit(values=(1 - 10**digits, 10**digits - 1)) if digits < _INTEGER_DIGITS else None
        return replace(column, type=types.INTEGER, limit=limit)
    type = types.decimal(digits, scale)
    if digits and not type.precision:  # it would round what a load writes
        return replace(column, type=type, limit=Limit(), native="NUMBER")
    return replace(column, type=type)
