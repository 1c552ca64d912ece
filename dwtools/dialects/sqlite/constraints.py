"""SQLite's constraints: reading its errors, and having it check foreign keys."""

import sqlite3
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import sqlalchemy as sa

from dwtools.core.errors import EngineError
from dwtools.dialects.refusal import Refusal, Rule, first_group
from dwtools.dialects.session import Session, TableName
from dwtools.dialects.sql import Verbatim, quote

_CODES: dict[int, Rule] = {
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


def parse_refusal(error: sqlite3.Error) -> Refusal | None:
    code = getattr(error, "sqlite_errorcode", 0)
    rule = _CODES.get(code)
    if rule is None:
        return Refusal("other") if code & 0xFF == sqlite3.SQLITE_CONSTRAINT else None
    if rule in ("trigger", "type"):
        return Refusal(rule)
    return Refusal(rule, first_group(r"constraint failed: (.*)", str(error)))


@contextmanager
def enforcing_foreign_keys(session: Session, tables: Collection[TableName]) -> Iterator[None]:
    """Have these tables' foreign keys checked, which SQLite does only if it is asked to before a transaction."""
    declares_any = "SELECT 1 FROM sqlite_master, pragma_foreign_key_list(name) WHERE type = 'table' LIMIT 1"
    if not session.fetch(Verbatim(declares_any)):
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
    """Return whether the tables' foreign keys can be checked.

    SQLite accepts a foreign key to a missing table, or to columns with no unique index, but cannot check one.
    """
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


def is_enforcing_foreign_keys(session: Session) -> bool:
    return bool(session.scalar(Verbatim("PRAGMA foreign_keys")))


def tables_with_deferred_keys(session: Session) -> list[str]:
    """Return the tables that may have a foreign key which is checked only at the commit."""
    sql = "SELECT name FROM sqlite_master WHERE type = 'table' AND sql LIKE '%DEFERRED%'"
    return [name for (name,) in session.fetch(Verbatim(sql))]


def count_orphans(session: Session, tables: Collection[str]) -> int:
    """Count the rows that break a foreign key. SQLite cannot check a deferred key early, but it can list these."""
    count = sa.text("SELECT count(*) FROM pragma_foreign_key_check(:name)")
    return sum(session.scalar(count.bindparams(name=name)) for name in tables)
