"""The snapshot of a source, shared by a run's workers."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from datetime import datetime

from dwtools.core.errors import EngineError, Error
from dwtools.core.task import task, task_with
from dwtools.dialects import Session
from dwtools.tables import Database


class _Within(Database):
    def __init__(self, source: Database, session: Session, instant: datetime | None) -> None:
        super().__init__(source.address, source.wait)
        self._session, self.instant = session, instant

    def session(self, *, write: bool = False) -> AbstractContextManager[Session]:
        return nullcontext(self._session)


class Instant:
    """It is taken at its first use, and again if its connection is lost."""

    def __init__(self, source: Database, is_later: bool) -> None:
        """`is_later` if some of the source's tables were read at an earlier one."""
        self._source, self._is_later = source, is_later
        self._held, self._turn = ExitStack(), threading.Lock()
        self._frozen: Database | None = None

    @contextmanager
    def shared(self) -> Iterator[Database]:
        """Where the engine cannot let another session join, workers take turns at the one."""
        held = ExitStack()
        try:
            with ExitStack() as turn:
                turn.enter_context(self._turn)
                frozen = self._alive()
                session = held.enter_context(frozen.session())
                if joined := session.join():
                    session = held.enter_context(joined)
                else:
                    held.enter_context(turn.pop_all())
            note = f"It was read from a later snapshot of {frozen.label} than the run began with."
            with task_with(notes=(*task().notes, *[note] * self._is_later)):
                yield _Within(self._source, session, frozen.instant)
        finally:
            with suppress(Error):  # a load that has committed stands, whatever became of its source
                held.close()

    def _alive(self) -> Database:
        if self._frozen:
            try:
                with self._frozen.session() as session:
                    session.ping()
                return self._frozen
            except EngineError:
                self._is_later = True
                self._drop()
        self._frozen = self._held.enter_context(self._source.snapshot())
        return self._frozen

    def _drop(self) -> None:
        self._frozen = None
        with suppress(Error):
            self._held.close()

    def close(self) -> None:
        if self._turn.acquire(timeout=1):  # after an interrupt, a worker may be stuck in it
            self._drop()
            self._turn.release()
