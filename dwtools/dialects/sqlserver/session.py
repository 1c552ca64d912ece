"""SQL Server, from 2016. It follows Microsoft's documentation, and has not been run against a server."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar

import sqlalchemy as sa
from sqlalchemy.dialects import mssql

from dwtools.core import types
from dwtools.core.errors import ConfigError
from dwtools.core.types import Column, Kind, Limit, Type, integer_limit
from dwtools.dialects.generic import LOB, GenericSession, SQLType
from dwtools.dialects.reads import tables_read
from dwtools.dialects.row_security import refuse_filtered
from dwtools.dialects.rows import Range, Raw, Wanted
from dwtools.dialects.session import Query, Relation, TableName
from dwtools.dialects.sql import Declared, Expression, Verbatim
from dwtools.dialects.values import to_text
from dwtools.dialects.workspace import Workspace

_EXACT = "Latin1_General_100_BIN2"
_LOCK_TIMEOUT = 1222
_CLR = 240  # the system type of geography, hierarchyid and the like
_VERSIONING = Verbatim(
    "SELECT is_read_committed_snapshot_on, snapshot_isolation_state FROM sys.databases WHERE name = DB_NAME()"
)
_POLICIES = Verbatim(
    """SELECT OBJECT_SCHEMA_NAME(target_object_id), OBJECT_NAME(target_object_id)
    FROM sys.security_predicates AS predicates
    JOIN sys.security_policies AS policies ON policies.object_id = predicates.object_id
    WHERE predicate_type = 0 AND is_enabled = 1 AND OBJECT_NAME(target_object_id) IS NOT NULL"""
)
_PLAIN: dict[str, tuple[Type, Limit | None]] = {
    "bit": (types.BOOLEAN, None),
    "tinyint": (types.INTEGER, integer_limit(8, unsigned=True)),
    "smallint": (types.INTEGER, integer_limit(16)),
    "int": (types.INTEGER, integer_limit(32)),
    "bigint": (types.INTEGER, None),
    "real": (types.REAL, None),
    "float": (types.FLOAT, None),
    "date": (types.DATE, None),
    "smalldatetime": (types.TIMESTAMP, Limit()),  # whole minutes
    "timestamp": (types.BINARY, None),  # a row version, not a time
}
_TIMES = {"time": types.TIME, "datetime2": types.TIMESTAMP, "datetimeoffset": types.TIMESTAMPTZ}
# A deadlock, a lock wait, an outdated snapshot, a full file or log, and an Azure database that is busy or moving.
_TRANSIENT = {1205, 1222, 3961, 1105, 9002, 40197, 40501, 40613, 49918}
# Errors that quote only names: the driver's own, and those of syntax, objects, rights, logins and dependencies.
_WITHOUT_VALUES = {0, 102, 156, 207, 208, 229, 230, 262, 1033, 4060, 4922, 5074, 8155, 18456}


class _SentAsText(Declared):
    """A time that is sent as text, since some drivers would cut it to milliseconds, or to seconds."""

    cache_ok = True

    def bind_processor(self, dialect: object) -> Callable[[Any], Any]:
        return to_text

    def bind_expression(self, bindvalue: Any) -> Expression:
        return sa.cast(bindvalue, Declared(self.spelling))


class SQLServerSession(GenericSession):
    widen_sql = "ALTER TABLE {table} ALTER COLUMN {column} {type} {kept}"
    sql_types: ClassVar[dict[Kind, SQLType]] = GenericSession.sql_types | {
        Kind.TEXT: mssql.NVARCHAR(None, collation=_EXACT),
        Kind.BINARY: mssql.VARBINARY("max"),
        Kind.DATE: _SentAsText("DATE"),
        Kind.TIME: _SentAsText("TIME(6)"),
        Kind.TIMESTAMP: _SentAsText("DATETIME2(6)"),
        Kind.TIMESTAMPTZ: _SentAsText("DATETIMEOFFSET(6)"),
    }
    key_types: ClassVar[dict[Kind, SQLType]] = {
        Kind.TEXT: mssql.NVARCHAR(GenericSession.max_key_bytes, collation=_EXACT),
        Kind.BINARY: mssql.VARBINARY(GenericSession.max_key_bytes),
    }

    def _settings(self) -> list[str]:
        """Override the defaults of a server or driver that hide row counts, or cut values on their way in or out."""
        return [
            "SET NOCOUNT OFF",
            "SET ANSI_WARNINGS, ANSI_PADDING ON",
            "SET TEXTSIZE 2147483647",
            f"SET LOCK_TIMEOUT {math.ceil(min(self.wait * 1000, 2**31 - 1))}",  # by default it waits for ever
        ]

    def _is_lock_timeout(self, error: BaseException) -> bool:
        return _numbered(error)[0] == _LOCK_TIMEOUT

    def _prepare(self, connection: sa.Connection) -> None:
        """Choose a reader's isolation. By default a scan can miss a row that is updated, which would seem deleted."""
        if self.write:
            return
        has_versions, snapshots = connection.execute(_VERSIONING).one()
        connection.commit()  # a transaction that has read anything cannot become a snapshot
        if has_versions:
            level = "READ COMMITTED"
        elif snapshots == 1:
            level = "SNAPSHOT"
        else:
            level = "SERIALIZABLE"
        connection.execute(Verbatim(f"SET TRANSACTION ISOLATION LEVEL {level}"))
        connection.execute(Verbatim("SET DEADLOCK_PRIORITY LOW"))

    def has_free_snapshots(self) -> bool:
        return bool(self.fetch(_VERSIONING)[0][1] == 1)

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        if not self.has_free_snapshots():
            raise ConfigError(
                f"dwtools cannot hold a snapshot of {self.address.label}. Have its ALLOW_SNAPSHOT_ISOLATION set ON, "
                "or read its tables one by one."
            )
        self.execute(Verbatim("SET TRANSACTION ISOLATION LEVEL SNAPSHOT"))
        with self.transaction():
            yield

    def _message(self, error: BaseException) -> str:
        number, text = _numbered(error)
        return f"Error {number}: {text}" if number else text

    def _is_transient(self, error: BaseException) -> bool:
        return _numbered(error)[0] in _TRANSIENT or error.args[:1] == ("HYT00",) or super()._is_transient(error)

    def _quotes_values(self, error: BaseException) -> bool:
        is_missing_name = getattr(error, "driver_error", None) in ("Base table or view not found", "Column not found")
        return _numbered(error)[0] not in _WITHOUT_VALUES and not is_missing_name

    def bind_type(self, column: Column) -> SQLType:
        """Bind with unbounded types. Text that is declared short cannot be sent once it is over 4,000 characters."""
        return self.sql_types.get(column.type.kind, sa.types.NullType())

    def rename(self, table: TableName, new: TableName) -> None:
        statement = sa.text("EXEC sp_rename :table, :new")
        self.execute(statement.bindparams(table=self._quote(table.schema, table.name), new=new.name))

    def _described(self, relation: Relation) -> tuple[Column, ...]:
        """Have the server describe a query, without running it. SQLAlchemy's reflection would drop a time's digits."""
        if isinstance(relation, TableName):
            relation = Query(f"SELECT * FROM {self._quote(relation.schema, relation.name)}")
        ask = sa.text("EXEC sys.sp_describe_first_result_set :sql")
        with self._using() as connection:
            fields = connection.execute(ask.bindparams(sa.bindparam("sql", relation.sql, sa.Unicode()))).all()
        if not (fields and all(field.name for field in fields)):
            raise ConfigError(f"A query on {self.address.label} must be a SELECT that names each column, as with AS.")
        return tuple(map(_column, fields))

    def stage(self, workspace: Workspace, relation: Relation, columns: Sequence[Column], wanted: Wanted = None) -> Raw:
        refuse_filtered(self, _POLICIES, tables_read(self, [relation]))
        return super().stage(workspace, relation, columns, wanted)

    def _readable(self, value: Expression, column: Column) -> Expression:
        if column.native in _TIMES:  # drivers drop a seventh digit
            if column.type != types.TIMESTAMPTZ:
                return _time_as_text(value)
            text = _time_as_text(sa.func.switchoffset(value, sa.literal_column("'+00:00'")))
            return sa.func.replace(text, sa.literal_column("' +'"), sa.literal_column("'+'"))
        if column.native == "uniqueidentifier":  # drivers differ in its letter case
            return sa.func.lower(sa.cast(value, Declared("CHAR(36)")))
        if column.native == "clr":
            return sa.cast(value, Declared("VARBINARY(MAX)"))
        return value

    def within(self, column: Expression, wanted: Range) -> Expression:
        """Return the condition for a range, in which a DATETIME is compared as it is read.

        One that is read as .007 would be compared as .00666…, which is before a window that starts with it.
        """
        if wanted.column.native == "datetime":
            column = sa.type_coerce(sa.cast(column, Declared("DATETIME2(3)")), column.type)
        return super().within(column, wanted)

    def _equal(self, stored: Expression, given: Expression, column: Column) -> Expression:
        """Return `=`, which can use an index, and an exact test too.

        `=` ignores trailing spaces or zero bytes, and perhaps letter case.
        """
        if column.type == types.BINARY:
            return (stored == given) & (sa.func.datalength(stored) == sa.func.datalength(given))
        if column.type != types.TEXT:
            return stored == given
        left, right = (
            sa.func.concat(sa.cast(side, Declared("NVARCHAR(MAX)")), sa.literal_column("'.'"), type_=sa.Unicode())
            for side in (stored, given)
        )
        return (stored == given) & (left.collate(_EXACT) == right)

    def _retype(self, table: TableName, stored: Column, type: Type) -> None:
        """Change a column's type, after dropping our indexes on it, which forbid that. They are made again later."""
        ours = [name for name, parts in self._indexes(table).items() if stored.name in parts and "dw_index_" in name]
        for index in ours:
            self.execute(Verbatim(f"DROP INDEX {self._quote(index)} ON {self._quote(table.schema, table.name)}"))
        kept = self._kept_on_widening(table, stored)
        if stored.native == "datetime":  # or else .003 would become .003333
            self._alter(self.widen_sql.replace("{type}", "DATETIME2(3)"), table, stored.name, type, kept)
        self._alter(self.widen_sql, table, stored.name, type, kept, short=bool(ours))


def _time_as_text(value: Expression) -> Expression:
    """Return a time in style 121, which is ISO 8601 with a space."""
    return sa.func.convert(sa.literal_column("VARCHAR(40)"), value, sa.literal_column("121"))


def _numbered(error: BaseException) -> tuple[int | None, str]:
    """Return the server's number for an error, and its words. ODBC has the number last, and FreeTDS first.

    The number is 0 for an error of the ODBC driver itself, and None if it is not known.
    """
    if words := getattr(error, "ddbc_error", None):  # mssql-python, whose older releases give no number
        return getattr(error, "native_error", None), re.sub(r"^(\[[^]]*\] ?)*", "", words)
    code, text = error.args if len(error.args) == 2 else (None, error)
    if isinstance(code, int) and isinstance(text, bytes):
        return code, text.decode(errors="replace").partition("DB-Lib error")[0]
    if isinstance(code, int):
        return code, str(text)
    found = re.fullmatch(r"(?s)(?:\[[^]]*\] ?)*(.*?) \((\d+)\) \(SQL\w+\).*", str(text))
    return (int(found[2]), found[1]) if found else (None, str(text))


def _column(field: Any) -> Column:
    """Return the column that a row of sp_describe_first_result_set describes."""
    base, _, size = (field.system_type_name or "").removesuffix(")").partition("(")
    column = Column(field.name, types.TEXT, bool(field.is_nullable), native=base)
    if field.system_type_id == _CLR:
        return replace(column, type=types.BINARY, native="clr")
    if base in _PLAIN:
        type, limit = _PLAIN[base]
        return Column(field.name, type, column.nullable, limit)
    if base in ("decimal", "numeric", "money", "smallmoney"):
        return Column(field.name, types.decimal(field.precision, field.scale), column.nullable)
    if base == "datetime":  # in steps of 1/300 second
        return replace(column, type=types.TIMESTAMP, limit=Limit(second_digits=2))
    if base in _TIMES:
        limit = Limit(second_digits=field.scale) if field.scale < 6 else None
        return replace(column, type=_TIMES[base], limit=limit, native=base if field.scale > 6 else "")
    if not re.fullmatch("n?(var)?char|n?text|(var)?binary|image", base):
        return replace(column, limit=Limit())
    return _string_column(column, base, size, field.collation_name or "")


def _string_column(column: Column, base: str, size: str, collation: str) -> Column:
    """Give a column of text or bytes its type and limit."""
    length = int(size) if size.isdigit() else None
    # A character that a column's code page lacks would be stored as a question mark.
    charset = "latin1" if re.match("Latin1_General|SQL_Latin1_General_(Pref_)?CP1_", collation) else "ascii"
    is_narrow = base in ("char", "varchar", "text") and not collation.endswith("_UTF8")
    limit = Limit(length=length, padded=base in ("char", "nchar", "binary"), charset=charset if is_narrow else None)
    type = types.BINARY if base in ("binary", "varbinary", "image") else types.TEXT
    return replace(column, type=type, limit=None if limit == Limit() else limit, native="" if length else LOB)
