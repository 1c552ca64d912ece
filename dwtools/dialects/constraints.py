"""A table's own rules, which only its engine can judge: how it refuses a row, and how to try rows without harm."""

import re
import sqlite3
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import duckdb
import sqlalchemy as sa

from dwtools.core.errors import DataError, EngineError, Error, TransientError
from dwtools.core.types import TEXT, Column
from dwtools.dialects.duckdb.compiler import exactly, literal
from dwtools.dialects.duckdb.session import DuckDBSession
from dwtools.dialects.generic.connection import Connected
from dwtools.dialects.session import Session, TableName
from dwtools.dialects.sql import Declared, Expression, Verbatim, quote

Rule = Literal["CHECK", "NOT NULL", "UNIQUE", "FOREIGN KEY", "type", "spelling", "trigger", "other"]

_SAVEPOINT = "dw_attempt"
_SQLSTATES: dict[str, Rule] = {
    "23001": "FOREIGN KEY",  # ON DELETE RESTRICT
    "23502": "NOT NULL",
    "23503": "FOREIGN KEY",
    "23505": "UNIQUE",
    "23514": "CHECK",
    "54000": "type",  # a value is too long for an index
}
_SQLSTATE_CLASSES: dict[str, Rule] = {"22": "type", "23": "other", "45": "trigger", "P0": "trigger"}
_SQLITE_CODES: dict[int, Rule] = {
    sqlite3.SQLITE_CONSTRAINT_CHECK: "CHECK",
    sqlite3.SQLITE_CONSTRAINT_FOREIGNKEY: "FOREIGN KEY",
    sqlite3.SQLITE_CONSTRAINT_NOTNULL: "NOT NULL",
    sqlite3.SQLITE_CONSTRAINT_PRIMARYKEY: "UNIQUE",
    sqlite3.SQLITE_CONSTRAINT_ROWID: "UNIQUE",
    sqlite3.SQLITE_CONSTRAINT_UNIQUE: "UNIQUE",
    sqlite3.SQLITE_CONSTRAINT_TRIGGER: "trigger",
    sqlite3.SQLITE_MISMATCH: "type",
    3091: "type",  # SQLITE_CONSTRAINT_DATATYPE, of a STRICT table
}
# Each number has its rule, and a pattern for the name in its message. Of these, only 1062 and 1586 quote a value.
_MYSQL_CODES: dict[int, tuple[Rule, str]] = {
    **dict.fromkeys((1062, 1586), ("UNIQUE", r" for key '([^']*)'\Z")),
    **dict.fromkeys((1216, 1217, 1451, 1452), ("FOREIGN KEY", r"CONSTRAINT `([^`]*)`")),
    **dict.fromkeys((1048, 1364), ("NOT NULL", r"'([^']*)'")),
    **dict.fromkeys((3819, 4025), ("CHECK", r"[`']([^`']*)[`']")),
}
_MYSQL_SIGNAL = 1644
_MYSQL_BAD_VALUES = (1264, 1265, 1292, 1366, 1406, 3140)
# DuckDB has one class of error for all constraints, and no codes. A value comes only after these beginnings.
_DUCKDB_MESSAGES: dict[str, Rule] = {
    r"CHECK constraint failed on table .*? with expression CHECK\((.*)\)": "CHECK",
    r"NOT NULL constraint failed: (.*)": "NOT NULL",
    r'Duplicate key "([^:]*): ': "UNIQUE",
    r"PRIMARY KEY or UNIQUE constraint violation()": "UNIQUE",
    r"Violates foreign key constraint()": "FOREIGN KEY",
}


@dataclass(frozen=True)
class Refusal:
    """Why an engine would not take some rows."""

    rule: Rule
    name: str | None = None  # the constraint's, or else its columns or its condition. It never holds a cell's value.

    def __str__(self) -> str:
        if self.rule in ("type", "spelling"):
            column = f"column {self.name!r}" if self.name else "a column"
            effect = "would spell its value in another way" if self.rule == "spelling" else "has no such value"
            return f"the type of {column}, which {effect}"
        if self.rule == "trigger":
            return "a trigger or function that raised an error"
        kind = "a constraint" if self.rule == "other" else f"a {self.rule} constraint"
        return f"{kind} ({self.name})" if self.name else kind


@dataclass(frozen=True)
class ForeignKey:
    table: str
    columns: tuple[str, ...]
    parent: str
    parent_columns: tuple[str, ...]


class RespellingError(DataError):
    """A column's type would keep a value in another spelling."""

    def __init__(self, message: str, column: str) -> None:
        super().__init__(message)
        self.column = column


def refusal_in(error: BaseException, columns: Collection[str] = ()) -> Refusal | None:
    """Return the refusal of a row that caused one of our errors, or None if it had another cause.

    `columns` are those that were written. An engine's word for the one at fault is believed only if it is among them.
    """
    cause: BaseException | None = error
    while isinstance(cause, Error):
        if isinstance(cause, TransientError):
            return None
        if isinstance(cause, RespellingError):
            return Refusal("spelling", cause.column)
        cause = cause.__context__
    cause = getattr(cause, "orig", None) or cause
    if cause is None:
        return None
    if isinstance(cause, duckdb.Error):
        return _duckdb_refusal(cause, columns)
    if isinstance(cause, sqlite3.Error):
        return _sqlite_refusal(cause)
    if type(cause).__module__.startswith("pymysql"):
        return _mysql_refusal(cause, columns)
    return _standard_refusal(cause, columns)


def _found(pattern: str, message: str) -> str | None:
    match = re.search(pattern, message, re.DOTALL)
    return match[1] if match else None


def _bad_value(column: str | None, columns: Collection[str]) -> Refusal:
    return Refusal("type", column if column in columns else None)


def _duckdb_refusal(error: duckdb.Error, columns: Collection[str]) -> Refusal | None:
    message = str(error)
    if isinstance(error, duckdb.ConversionException):
        return _bad_value(_found(r'from source column "?([^"\n]*)', message), columns)
    if isinstance(error, duckdb.InvalidInputException):  # error(), in a trigger or a CHECK
        return Refusal("trigger")
    if not isinstance(error, duckdb.ConstraintException):
        return None
    for pattern, rule in _DUCKDB_MESSAGES.items():
        if match := re.match(f"Constraint Error: {pattern}", message):
            return Refusal(rule, match[1] or None)
    return Refusal("other")


def _sqlite_refusal(error: sqlite3.Error) -> Refusal | None:
    code = getattr(error, "sqlite_errorcode", 0)
    rule = _SQLITE_CODES.get(code)
    if rule is None:
        return Refusal("other") if code & 0xFF == sqlite3.SQLITE_CONSTRAINT else None
    if rule in ("trigger", "type"):
        return Refusal(rule)
    return Refusal(rule, _found(r"constraint failed: (.*)", str(error)))


def _mysql_refusal(error: BaseException, columns: Collection[str]) -> Refusal | None:
    if len(error.args) < 2:
        return None
    code = error.args[0]
    message = str(error.args[1])
    # A trigger may signal any number, but the server's own errors have none of these states.
    if code == _MYSQL_SIGNAL or str(getattr(error, "sqlstate", None)).startswith("45"):
        return Refusal("trigger")
    if code in _MYSQL_BAD_VALUES:
        return _bad_value(_found(r"[`']([^`']*)[`'] at row \d+\Z", message), columns)
    if code not in _MYSQL_CODES:
        return None
    rule, pattern = _MYSQL_CODES[code]
    return Refusal(rule, _found(pattern, message))


def _standard_refusal(error: BaseException, columns: Collection[str]) -> Refusal | None:
    """By the SQL standard's states, or else by the classes of Python's database API. Only PostgreSQL gives names."""
    details = getattr(error, "diag", None)
    if getattr(details, "source_function", None) == "exec_stmt_raise":  # which may give any state
        return Refusal("trigger")
    state = str(getattr(error, "sqlstate", None) or "")
    rule = _SQLSTATES.get(state) or _SQLSTATE_CLASSES.get(state[:2])
    if rule is None:
        classes = {kind.__name__ for kind in type(error).__mro__}
        if "IntegrityError" in classes:
            return Refusal("other")
        return Refusal("type") if "DataError" in classes else None
    if rule == "trigger":
        return Refusal(rule)
    if rule == "type":
        return _bad_value(_found(r", line \d+, column ([^:]*):", getattr(details, "context", None) or ""), columns)
    return Refusal(rule, getattr(details, "column_name" if rule == "NOT NULL" else "constraint_name", None))


def is_not_kept(session: Session, text: Expression, stored: Column) -> Expression | None:
    """Return the test for text that a column of DuckDB's, such as a UUID or a list, would refuse or change."""
    if not isinstance(session, DuckDBSession) or stored.type != TEXT or stored.native in ("", "VARCHAR"):
        return None
    return exactly(sa.try_cast(text, Declared(stored.native)), stored).is_distinct_from(text)


def foreign_keys(session: Session, table: TableName) -> list[ForeignKey]:
    """Return a table's foreign keys, and on engines whose errors do not name them, those that point to it too."""
    if isinstance(session, DuckDBSession):
        sql = f"""SELECT table_name, constraint_column_names, referenced_table, referenced_column_names
            FROM duckdb_constraints() WHERE constraint_type = 'FOREIGN KEY' AND database_name = current_database()
            AND schema_name = {literal(table.schema or "main")} ORDER BY ALL"""
        found = session.fetch(Verbatim(sql))
    else:
        names = session.tables(None, views=False) if _is_sqlite(session) else [table.name]
        found = [
            (name, key.columns, key.parent, key.parent_columns)
            for name in names
            for key in session.references(TableName(name, table.schema))
        ]
    return [
        ForeignKey(child, tuple(columns), parent, tuple(parent_columns))
        for child, columns, parent, parent_columns in found
        if table.name.casefold() in (child.casefold(), parent.casefold())
    ]


def unique_rules(session: Session, table: TableName) -> list[str]:
    """Return a DuckDB table's unique indexes, and its unique constraints' columns. Other engines' errors name them."""
    if not isinstance(session, DuckDBSession):
        return []
    where = f"""database_name = current_database() AND schema_name = {literal(table.schema or "main")}
        AND table_name = {literal(table.name)}"""
    sql = f"""SELECT array_to_string(constraint_column_names, ', ') FROM duckdb_constraints()
        WHERE constraint_type IN ('UNIQUE', 'PRIMARY KEY') AND {where}
        UNION SELECT index_name || ' on ' || CAST(expressions AS VARCHAR) FROM duckdb_indexes()
        WHERE is_unique AND {where} ORDER BY ALL"""
    return [rule for (rule,) in session.fetch(Verbatim(sql))]


def _is_sqlite(session: Session) -> bool:
    return session.address.url.get_backend_name() == "sqlite"


@contextmanager
def enforcing_foreign_keys(session: Session, tables: Collection[TableName]) -> Iterator[None]:
    """Have these tables' foreign keys checked, which SQLite does only if it is asked to before a transaction."""
    declares_any = "SELECT 1 FROM sqlite_master, pragma_foreign_key_list(name) WHERE type = 'table' LIMIT 1"
    if not _is_sqlite(session) or not session.fetch(Verbatim(declares_any)):
        yield
        return
    session.execute(Verbatim("PRAGMA foreign_keys = ON"))
    try:
        if not _can_enforce(session, tables):
            session.execute(Verbatim("PRAGMA foreign_keys = OFF"))
        yield
    finally:
        session.execute(Verbatim("PRAGMA foreign_keys = OFF"))  # a table is rebuilt to widen it


def _can_enforce(session: Session, tables: Collection[TableName]) -> bool:
    """SQLite accepts a foreign key to a missing table, or to columns with no unique index, but cannot check one."""
    existing = session.tables(None, views=False)
    try:
        for table in tables:
            if table.name in existing:
                session.fetch(Verbatim(f"EXPLAIN DELETE FROM {quote(table.name)}"))
    except EngineError as error:
        if getattr(getattr(error.__context__, "orig", None), "sqlite_errorcode", None) != sqlite3.SQLITE_ERROR:
            raise
        return False
    return True


class Attempts:
    """Within one transaction, has each attempt judged at once, and undone if the engine can go on without it."""

    def __init__(self, session: Session, tables: Collection[TableName]) -> None:
        self.session = session
        self.is_lost = False  # a failure has ended the whole transaction
        self._deferring: list[str] = []
        self._orphans = 0
        if isinstance(session, Connected) and session._engine.dialect.name == "postgresql":
            session.execute(Verbatim("SET CONSTRAINTS ALL IMMEDIATE"))
        if _is_sqlite(session) and session.scalar(Verbatim("PRAGMA foreign_keys")):
            deferring = "SELECT name FROM sqlite_master WHERE type = 'table' AND sql LIKE '%DEFERRED%'"
            related = {key.table for table in tables for key in foreign_keys(session, table)}
            self._deferring = [name for (name,) in session.fetch(Verbatim(deferring)) if name in related]
            self._orphans = self._count_orphans()

    def _count_orphans(self) -> int:
        """SQLite cannot be told to check a deferred key early, but it can list the rows that break one."""
        count = sa.text("SELECT count(*) FROM pragma_foreign_key_check(:name)")
        return sum(self.session.scalar(count.bindparams(name=name)) for name in self._deferring)

    def breaks_deferred_key(self) -> bool:
        return self._count_orphans() > self._orphans

    def begin(self) -> None:
        if isinstance(self.session, Connected):
            self._savepoint("do_savepoint")

    def keep(self) -> None:
        if isinstance(self.session, Connected):
            self._savepoint("do_release_savepoint")

    def undo(self) -> None:
        """DuckDB has no savepoints, and on SQLite a trigger or a constraint can ask for a ROLLBACK."""
        if not isinstance(self.session, Connected):
            self.is_lost = True
            return
        try:
            self._savepoint("do_rollback_to_savepoint")
            self._savepoint("do_release_savepoint")
        except EngineError:
            self.is_lost = True

    def _savepoint(self, verb: str) -> None:
        session: Any = self.session
        with session._using() as connection:
            getattr(connection.dialect, verb)(connection, _SAVEPOINT)
