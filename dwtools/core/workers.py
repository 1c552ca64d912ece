"""Doing named pieces of work on a few threads, each once those that it waits for have ended."""

import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import copy_context

from dwtools.core.task import task, task_with

_GRACE = 3.0  # seconds for stopped work to roll back. What is stuck in a driver stops at its next statement.
_POLL = 0.1


class Workers:
    """A pool of threads. They are daemons, unlike an executor's, so that a stuck one cannot keep the process."""

    def __init__(self, count: int) -> None:
        self._free = count
        self._running = 0
        self._returning = 0
        self._ended: set[str] = set()
        self._errors: list[BaseException] = []
        self._changed = threading.Condition()
        self._stop = threading.Event()

    def run(self, waits: Mapping[str, Collection[str]], work: Callable[[str], None]) -> None:
        """Do the work of each name, in the order given, once the names that it `waits` for have ended.

        After an error no more starts, and the error is raised when the rest has ended.
        """
        waiting = dict(waits)
        with self._changed:
            try:
                while self._running or (waiting and not self._errors):
                    task().heed()
                    name = self._next_to_start(waiting)
                    if name is not None:
                        del waiting[name]
                        self._free -= 1
                        self._running += 1
                        threading.Thread(target=copy_context().run, args=(self._do, work, name), daemon=True).start()
                    else:
                        self._changed.wait(_POLL)
            except BaseException:
                self._stop.set()
                self._changed.wait_for(lambda: not self._running, _GRACE)
                raise
        if self._errors:
            raise self._errors[0]

    def _next_to_start(self, waiting: Mapping[str, Collection[str]]) -> str | None:
        """Return the first work that may start now. Work that is back from `aside` gets a free worker before it."""
        if self._errors or self._free <= self._returning:
            return None
        return next((name for name, others in waiting.items() if self._ended.issuperset(others)), None)

    def _do(self, work: Callable[[str], None], name: str) -> None:
        try:
            with task_with(stops=(*task().stops, self._stop), heeded=threading.Event()):
                work(name)
        except BaseException as error:
            self._errors.append(error)
            if not isinstance(error, Exception):
                self._stop.set()
        finally:
            with self._changed:
                self._ended.add(name)
                self._free += 1
                self._running -= 1
                self._changed.notify_all()

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Let other work have this worker while it only waits."""
        with self._changed:
            self._free += 1
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._returning += 1
                self._changed.wait_for(lambda: self._free > 0 or self._stop.is_set())
                self._free -= 1
                self._returning -= 1
