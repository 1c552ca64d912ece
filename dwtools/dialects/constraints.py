"""A table's constraints, which only its engine can check: why it refused a row, and how to try rows without harm."""

import sqlite3
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import duckdb

from dwtools.core.errors import EngineError, Error, TransientError
from dwtools.core.types import Column
from dwtools.dialects.duckdb import constraints as duckdb_constraints
from dwtools.dialects.duckdb.session import DuckDBSession
from dwtools.dialects.generic import constraints as generic_constraints
from dwtools.dialects.generic.connection import Connected
from dwtools.dialects.mysql import constraints as mysql_constraints
from dwtools.dialects.refusal import Refusal, RespellingError
from dwtools.dialects.session import Session, TableName
from dwtools.dialects.sql import Expression, Verbatim
from dwtools.dialects.sqlite import constraints as sqlite_constraints

__all__ = [
    "Attempts",
    "ForeignKey",
    "Refusal",
    "enforcing_foreign_keys",
    "foreign_keys",
    "is_not_kept",
    "refusal_in",
    "unique_rules",
]

_SAVEPOINT = "dw_attempt"


@dataclass(frozen=True)
class ForeignKey:
    table: str
    columns: tuple[str, ...]
    parent: str
    parent_columns: tuple[str, ...]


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
        return duckdb_constraints.parse_refusal(cause, columns)
    if isinstance(cause, sqlite3.Error):
        return sqlite_constraints.parse_refusal(cause)
    if type(cause).__module__.startswith("pymysql"):
        return mysql_constraints.parse_refusal(cause, columns)
    return generic_constraints.parse_refusal(cause, columns)


def is_not_kept(session: Session, text: Expression, stored: Column) -> Expression | None:
    """Return the test for text that a column would refuse or change, or None if the workspace cannot tell."""
    return duckdb_constraints.is_not_kept(text, stored) if isinstance(session, DuckDBSession) else None


def foreign_keys(session: Session, table: TableName) -> list[ForeignKey]:
    """Return a table's foreign keys, and on engines whose errors do not name them, those that point to it too."""
    found = []
    if isinstance(session, DuckDBSession):
        for child, columns, parent, parent_columns in duckdb_constraints.foreign_keys(session, table.schema):
            found.append(ForeignKey(child, tuple(columns), parent, tuple(parent_columns)))
    else:
        children = session.tables(None, views=False) if session.backend == "sqlite" else [table.name]
        for child in children:
            for key in session.references(TableName(child, table.schema)):
                found.append(ForeignKey(child, key.columns, key.parent, key.parent_columns))
    return [key for key in found if table.name.casefold() in (key.table.casefold(), key.parent.casefold())]


def unique_rules(session: Session, table: TableName) -> list[str]:
    """Return a table's unique indexes and constraints if it is DuckDB's. Other engines' errors name them."""
    return duckdb_constraints.unique_rules(session, table) if isinstance(session, DuckDBSession) else []


def enforcing_foreign_keys(session: Session, tables: Collection[TableName]) -> AbstractContextManager[None]:
    """Return a block in which these tables' foreign keys are checked. Only SQLite has to be asked."""
    if session.backend == "sqlite":
        return sqlite_constraints.enforcing_foreign_keys(session, tables)
    return nullcontext()


class Attempts:
    """Writes within one transaction, each of which is checked at once and can be undone by itself."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.is_lost = False  # a failure has ended the whole transaction
        self._deferring: list[str] = []  # SQLite's tables whose foreign keys are checked only at the commit
        self._orphans = 0  # their rows that broke a key before any attempt

    def stop_deferring(self, tables: Collection[TableName]) -> None:
        """Have deferred constraints checked at each attempt, and not only at the commit."""
        session = self.session
        if isinstance(session, Connected) and session._engine.dialect.name == "postgresql":
            session.execute(Verbatim("SET CONSTRAINTS ALL IMMEDIATE"))
        if session.backend == "sqlite" and sqlite_constraints.is_enforcing_foreign_keys(session):
            related = {key.table for table in tables for key in foreign_keys(session, table)}
            deferring = sqlite_constraints.tables_with_deferred_keys(session)
            self._deferring = [name for name in deferring if name in related]
            self._orphans = sqlite_constraints.count_orphans(session, self._deferring)

    def breaks_deferred_key(self) -> bool:
        return sqlite_constraints.count_orphans(self.session, self._deferring) > self._orphans

    def begin(self) -> None:
        if isinstance(self.session, Connected):
            self._savepoint("do_savepoint")

    def keep(self) -> None:
        if isinstance(self.session, Connected):
            self._savepoint("do_release_savepoint")

    def undo(self) -> None:
        """Undo the attempt, or set `is_lost` if the whole transaction has gone with it.

        DuckDB has no savepoints, and on SQLite a trigger or a constraint can ask for a ROLLBACK.
        """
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
