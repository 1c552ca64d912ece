"""The work on one table that this thread is part of: its log, its earlier tries, and whether it should stop."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypedDict

from dwtools.core.notes import Note


class PlanId(TypedDict):
    """What tells one plan from another. It is stored in the positions of that plan's tables."""

    file: str
    project: str  # its folder
    machine: str  # which has that folder
    environment: str


@dataclass(frozen=True)
class Task:
    plan: PlanId | None = None  # that has an entry for the table
    log: Path | None = None
    runs: tuple[str, ...] = ()  # whose staged ranges it may use: its own, and then the one that it resumes
    mixes_instants: bool = False  # it may use ranges that were staged from an earlier snapshot
    notes: tuple[Note, ...] = ()  # for its entry in the ledger
    unchecked: tuple[str, ...] = ()  # what neither its load nor its verification can check
    stops: tuple[threading.Event, ...] = ()
    heeded: threading.Event = field(default_factory=threading.Event)

    @property
    def is_stopped(self) -> bool:
        return any(stop.is_set() for stop in self.stops)

    def heed(self) -> None:
        """Raise `KeyboardInterrupt` if the work has been told to stop, since only the main thread hears that.

        It is raised only once, so that the work can still tidy up.
        """
        if self.is_stopped and not self.heeded.is_set():
            self.heeded.set()
            raise KeyboardInterrupt


_current = ContextVar("task", default=Task())  # noqa: B039 (it is frozen)


def task() -> Task:
    return _current.get()


@contextmanager
def task_with(**changes: Any) -> Iterator[None]:
    token = _current.set(replace(task(), **changes))
    try:
        yield
    finally:
        _current.reset(token)


def pause(seconds: float) -> None:
    """Sleep, but stop as soon as the task is told to."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        task().heed()
        time.sleep(min(left, 0.1))
