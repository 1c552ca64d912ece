"""A connection to a SQLite file, whose statements outlast other connections' locks and crashes."""

import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Self

from dwtools.dialects.encodings import decoded
from dwtools.dialects.waiting import BusyError, patiently


class Connection(sqlite3.Connection):
    """A connection that repeats a statement while the file is busy.

    SQLite's own busy handler would wait in silence, and be deaf to an interrupt. Repeating is safe because a statement
    takes its locks before it reads or writes. A transaction that writes begins with BEGIN IMMEDIATE, after which only
    its COMMIT can find the file busy, and a COMMIT may be repeated.
    """

    path: Path
    label: str
    wait: float

    @classmethod
    def open(cls, path: Path, label: str, *, write: bool, wait: float) -> Self:
        """Open a file. One that is only to be read and does not exist is an empty database."""
        if write:
            uri = f"{path.as_uri()}?mode=rwc"
        elif path.exists():
            uri = f"{path.as_uri()}?mode=ro"
        else:
            uri = ":memory:"
        connection = cls(uri, uri=True, timeout=0, isolation_level=None, check_same_thread=False)
        connection.text_factory = decoded
        connection.path = path
        connection.label = label
        connection.wait = wait
        return connection

    def cursor(self, factory: Any = None) -> Any:
        return super().cursor(_Cursor)

    def commit(self) -> None:
        """Commit, or else roll back. A COMMIT that fails leaves its transaction open, for the next one to commit."""
        try:
            self.persist(super().commit)
        except BaseException:
            self.rollback()
            raise

    def persist(self, statement: Callable[[], object]) -> None:
        """Run a statement as soon as the file allows it."""

        def attempt() -> bool:
            try:
                statement()
            except sqlite3.OperationalError as error:
                code = getattr(error, "sqlite_errorcode", 0)
                if code in (sqlite3.SQLITE_READONLY_ROLLBACK, sqlite3.SQLITE_READONLY_RECOVERY):
                    self._recover()
                elif code & 0xFF != sqlite3.SQLITE_BUSY or code == sqlite3.SQLITE_BUSY_SNAPSHOT:
                    raise
                return False
            return True

        what = f"a lock on {self.label}, which another connection holds or left unfinished"
        patiently(attempt, what, self.wait, BusyError)

    def _recover(self) -> None:
        """Roll back the journal that a dead writer left, which a read-only connection cannot do.

        Any read can meet one. SQLite also takes a live writer's journal for one if it vanishes while being examined
        (`hasHotJournal` in pager.c), and then there is nothing to do but to read again.
        """
        uri = f"{self.path.as_uri()}?mode=rw"
        with suppress(sqlite3.OperationalError), closing(sqlite3.connect(uri, uri=True, timeout=0)) as writer:
            writer.execute("PRAGMA schema_version")


class _Cursor(sqlite3.Cursor):
    def execute(self, sql: str, parameters: Any = (), /) -> Self:
        connection: Any = self.connection
        execute = super().execute
        connection.persist(lambda: execute(sql, parameters))
        return self

    def executemany(self, sql: str, parameters: Any, /) -> Self:
        """Take the write lock and then run the statement, which could not be repeated once some rows were in."""
        if not self.connection.in_transaction:
            self.execute("BEGIN IMMEDIATE")
        return super().executemany(sql, parameters)
