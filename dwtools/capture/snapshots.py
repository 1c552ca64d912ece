"""A snapshot of a source that several loads read, each for as short a time as it can."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from dwtools.core.errors import EngineError, Error, TransientError
from dwtools.core.task import task
from dwtools.dialects import Session
from dwtools.tables import Database
from dwtools.tables.database import whole_tables

_POLL = 0.1  # seconds between a waiting worker's looks at whether it should stop


class SharedSnapshot(Database):
    """A database as it was at one instant, which any thread may read.

    It locks a table only while that is being read, so that it does not hold up a change of the table's columns.
    """

    _session: Session  # the one that holds the snapshot

    def __init__(self, source: Database) -> None:
        super().__init__(source.address, source.wait)
        self.source = source
        self.is_lost = False  # it cannot show every table as it was, so later reads need a new snapshot
        self._session_lock = threading.RLock()
        self._held = ExitStack()

    @classmethod
    def take(cls, source: Database) -> "SharedSnapshot":
        """Begin a snapshot, which lasts until it is closed."""
        snapshot = cls(source)
        frozen = snapshot._held.enter_context(source.snapshot())
        snapshot._session = snapshot._held.enter_context(frozen.session())
        snapshot.instant = frozen.instant
        return snapshot

    def check(self) -> None:
        """Set `is_lost` if its connection is gone. One that another worker is using is taken to be there."""
        if self._session_lock.acquire(blocking=False):
            try:
                with suppress(EngineError), self._using_held_session():
                    self._session.ping()
            finally:
                self._session_lock.release()

    @contextmanager
    def session(self, *, write: bool = False) -> Iterator[Session]:
        """Give a session that sees the snapshot. Where the engine lets no other session join, readers take turns."""
        assert not write
        if joining := self._session.join():
            with ExitStack() as held:
                with self._using_held_session():
                    self._session.ping()
                    joined = held.enter_context(joining)
                with self._refusing_stale_rows(joined):
                    yield joined
            return
        with self._using_held_session():
            try:
                with whole_tables(self._session):
                    yield self._session
            finally:
                self._release_tables()

    @contextmanager
    def _using_held_session(self) -> Iterator[None]:
        """Wait for sole use of the session that holds the snapshot.

        A transient error may have ended its transaction, so the snapshot then counts as lost.
        """
        while not self._session_lock.acquire(timeout=_POLL):
            task().heed()
        try:
            yield
        except TransientError:
            self.is_lost = True
            raise
        finally:
            self._session_lock.release()

    def _release_tables(self) -> None:
        try:
            self._session.release_tables()
        except EngineError as error:
            raise TransientError(f"The snapshot of {self.label} has ended. {error}") from None

    @contextmanager
    def _refusing_stale_rows(self, session: Session) -> Iterator[None]:
        """Check after a read that the snapshot could still show the tables as they were.

        Only the check's own error means that the snapshot is lost. A reader's error is about its own connection.
        """
        has_read = False
        try:
            with whole_tables(session):
                yield
                has_read = True
        except TransientError:
            if has_read:
                self.is_lost = True
            raise

    def close(self) -> None:
        if self._session_lock.acquire(timeout=1):  # after an interrupt, a worker may be stuck in it
            with suppress(Error):  # a load that has committed stands, whatever became of its source
                self._held.close()
            self._session_lock.release()


def live(database: Database) -> Database:
    """Return the database itself, given that or a shared snapshot of it."""
    return database.source if isinstance(database, SharedSnapshot) else database


def has_free_snapshots(database: Database) -> bool:
    """Return whether a snapshot of the database can be held without making any of its writers wait."""
    with database.session() as session:
        return session.has_free_snapshots()
