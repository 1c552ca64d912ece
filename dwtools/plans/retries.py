"""Trying work again after a transient error."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_attempt, wait_fixed

from dwtools.core.errors import TransientError, needing_room
from dwtools.core.notes import Note
from dwtools.core.progress import say
from dwtools.core.task import pause, task, task_with

Done = TypeVar("Done")


@dataclass(frozen=True)
class Retries:
    count: int = 0
    seconds: float = 0
    waiting: Callable[[], AbstractContextManager[None]] = nullcontext  # around each wait

    def __call__(self, subject: str, work: Callable[[], Done]) -> Done:
        """Do the work, and try it again after a transient error. What a later try commits has a note of the error."""
        notes: list[Note] = []

        def attempt() -> Done:
            with task_with(notes=(*task().notes, *notes)), needing_room(subject):
                return work()

        def announce_retry(state: RetryCallState) -> None:
            error = str(state.outcome and state.outcome.exception()).rstrip(". ")
            number = state.attempt_number
            notes[:] = [Note(f"It took {number + 1} tries. The last error was: {error}.")]
            say(f"{subject}: try {number} of {self.count + 1} failed, and the next is in {self.seconds:g} s. {error}.")

        return Retrying(
            retry=retry_if_exception_type(TransientError),
            stop=stop_after_attempt(self.count + 1),
            wait=wait_fixed(self.seconds),
            sleep=self._wait,
            before_sleep=announce_retry,
            reraise=True,
        )(attempt)

    def _wait(self, seconds: float) -> None:
        with self.waiting():
            pause(seconds)
        task().heed()


ONCE = Retries()
