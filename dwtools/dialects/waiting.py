"""Waiting for what another session holds: logging the wait, and giving up at the limit."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import copy_context

from dwtools.core.errors import EngineError, TransientError
from dwtools.core.progress import say
from dwtools.core.task import task

_QUIET_SECONDS = 2.0  # a shorter wait is not worth a line in the log
_SLOW_SECONDS = 30.0
_LONGEST_PAUSE = 0.05


class LockTimeoutError(EngineError):
    """A call waited for as long as its connection's `wait` allows."""

    @classmethod
    def after(cls, seconds: float, what: str) -> "LockTimeoutError":
        return cls(f"Waited {seconds:g} seconds for {what}. Let it end or close it, then try again.")


class BusyError(LockTimeoutError, TransientError):
    """A SQLite file stayed busy. A plan tries such work again."""


def _quiet_seconds(wait: float) -> float:
    return min(_QUIET_SECONDS, max(wait / 4, 0.25))


def patiently(
    attempt: Callable[[], bool], what: str, wait: float, error: type[LockTimeoutError] = LockTimeoutError
) -> None:
    """Repeat an attempt until it succeeds, for up to `wait` seconds."""
    started = time.monotonic()
    has_told = False
    pause = 0.002
    while not attempt():
        task().heed()
        waited = time.monotonic() - started
        if waited >= wait:
            raise error.after(wait, what)
        if waited > _quiet_seconds(wait) and not has_told:
            say(f"Waiting for {what}")
            has_told = True
        time.sleep(pause)
        pause = min(pause * 2, _LONGEST_PAUSE)


class _Statement:
    """A statement that has been sent to a server, and what has been found out about it."""

    def __init__(self) -> None:
        self.started = time.monotonic()
        self.context = copy_context()  # so that lines reach the log of its table
        self.looked_after = 0.0  # seconds
        self.lock: str | None = None
        self.is_told_slow = False

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started


class Watch:
    """Logs what a session's statement is waiting for, from a thread of its own, while the driver blocks."""

    def __init__(self, label: str, wait: float, find_lock: Callable[[], str | None]) -> None:
        """`find_lock` asks the server, over another connection, which lock is in the session's way."""
        self._label = label
        self._quiet = _quiet_seconds(wait)
        self._find_lock = find_lock
        self._running: _Statement | None = None
        self.latest = _Statement()
        self._closed = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._watch, daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    @contextmanager
    def statement(self) -> Iterator[None]:
        outer = self._running
        self.latest = _Statement()
        self._running = self.latest
        try:
            yield
        finally:
            self._running = outer

    def _watch(self) -> None:
        while not self._closed.wait(self._quiet / 2):
            statement = self._running
            if statement is None or statement.lock:
                continue
            # Each look takes a connection, so a statement that is only slow is looked at ever more rarely.
            if statement.seconds >= max(self._quiet, 2 * statement.looked_after):
                statement.looked_after = statement.seconds
                self._look(statement)

    def _look(self, statement: _Statement) -> None:
        lock = self._find_lock()
        if statement is not self._running:
            return
        if lock:
            statement.lock = lock
            statement.context.run(say, f"Waiting for {lock}")
        elif statement.seconds >= _SLOW_SECONDS and not statement.is_told_slow:
            statement.is_told_slow = True
            statement.context.run(say, f"Waiting for {self._label} to finish a statement")
