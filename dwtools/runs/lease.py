"""A lock that is held for long, and taken again if a server's restart drops it."""

import threading
from contextlib import ExitStack, suppress

from dwtools.core.errors import EngineError, Error
from dwtools.dialects import Session
from dwtools.tables import Database

_EVERY = 2.0  # seconds between renewals


class Lease:
    """A named lock in a database. It dies with the process, and holds no database file open."""

    def __init__(self, database: Database, name: str, is_single_use: bool) -> None:
        self._address = database.address
        self._wait = database.wait
        self._name = name
        self._is_single_use = is_single_use  # its name is never locked again, so any lock file is removed
        self._held = ExitStack()
        self._mutex = threading.RLock()
        self._closed = threading.Event()
        self._session: Session | None = None

    @classmethod
    def take(cls, database: Database, name: str, is_single_use: bool = False) -> "Lease":
        """Wait for the lock, and keep it until the lease is closed."""
        lease = cls(database, name, is_single_use)
        lease.renew()
        if lease._session and lease._session.server_locks:
            threading.Thread(target=lease._keep, daemon=True).start()
        return lease

    def renew(self, waits: bool = True) -> None:
        """Take the lock again, if its session has been lost."""
        with self._mutex:
            try:
                if self._session and self._session.server_locks:
                    self._session.ping()
            except EngineError:
                self._drop()
            if self._session is None and not self._closed.is_set():
                self._lock(self._wait if waits else 0)

    def _lock(self, wait: float) -> None:
        with ExitStack() as held:
            session = held.enter_context(Database(self._address, wait).session(write=True))
            held.enter_context(session.lock(self._name))
            self._session = session
            self._held = held.pop_all()

    def _keep(self) -> None:
        while not self._closed.wait(_EVERY):
            with suppress(Error):
                self.renew(waits=False)

    def _drop(self) -> None:
        self._session = None
        with suppress(Error):  # a database that has gone took its lock with it
            self._held.close()

    def close(self) -> None:
        self._closed.set()
        with self._mutex:
            session = self._session
            self._drop()
            if session and self._is_single_use:
                session.forget_lock(self._name)
