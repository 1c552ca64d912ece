"""PostgreSQL's advisory locks, on a connection of one's own and through a pooler."""

from contextlib import ExitStack, suppress
from typing import Protocol

import sqlalchemy as sa

from dwtools.core.errors import EngineError
from dwtools.dialects.session import Session
from dwtools.dialects.sql import Expression, Verbatim


class Locks(Protocol):
    def acquire(self, key: int) -> bool:
        """Take a lock if it is free."""

    def release(self, key: int) -> None: ...

    def check(self) -> None:
        """Raise an error if the locks may have been lost while the session's own connection lived on."""


class SessionLocks:
    """Locks that belong to the session's own server process."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def acquire(self, key: int) -> bool:
        return bool(self._session.scalar(sa.select(sa.func.pg_try_advisory_lock(_bigint(key)))))

    def release(self, key: int) -> None:
        with suppress(EngineError):  # a lost connection has released it
            self._session.scalar(sa.select(sa.func.pg_advisory_unlock(_bigint(key))))

    def check(self) -> None:
        """Do nothing, since they cannot go without the connection."""


class PooledLocks:
    """Locks that belong to a transaction, which a second session keeps open for as long as any is held.

    A pooler lends a server process only until the transaction ends. A lock of that process would pass to the next
    client. One of a transaction ends with it, or with a rollback to a savepoint before it. The two kinds exclude each
    other, so runs take turns whether or not they go through the pooler.
    """

    def __init__(self, holder: Session) -> None:
        self._holder = holder
        self._transaction = ExitStack()
        self._keys: list[int | None] = []  # one for each savepoint. None is released, but lies under a later lock.

    def acquire(self, key: int) -> bool:
        if not self._keys:
            self._transaction.enter_context(self._holder.transaction())
            self._holder.execute(Verbatim("SET LOCAL idle_in_transaction_session_timeout = 0"))
        self._holder.execute(Verbatim("SAVEPOINT dw_lock"))
        is_taken = bool(self._holder.scalar(sa.select(sa.func.pg_try_advisory_xact_lock(_bigint(key)))))
        self._keys.append(key)
        if not is_taken:
            self.release(key)
        return is_taken

    def release(self, key: int) -> None:
        latest = max(place for place, held in enumerate(self._keys) if held == key)
        self._keys[latest] = None
        while self._keys and self._keys[-1] is None:
            self._keys.pop()
            with suppress(EngineError):  # a lost connection has released it
                self._holder.execute(Verbatim("ROLLBACK TO dw_lock; RELEASE dw_lock"))
        if not self._keys:
            self.close()

    def check(self) -> None:
        if self._keys:
            self._holder.ping()

    def close(self) -> None:
        with suppress(EngineError):
            self._transaction.close()


def _bigint(key: int) -> Expression:
    return sa.literal(key, sa.BigInteger)
