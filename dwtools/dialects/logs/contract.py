"""What an engine's log must offer."""

from collections.abc import Generator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple, Protocol

from dwtools.dialects.session import Session

LogPosition = dict[str, Any]  # a place in the log, as JSON that only the engine interprets. "slot" names the slot.
UNSENT: Any = object()  # stands for a value that the log does not hold


class GapError(Exception):
    """The log does not tell all that happened since a position. The message says why, as a clause."""


class RowChange(NamedTuple):
    """A row before and after, as text for `receive_texts`. With neither, the table was emptied."""

    committed: datetime  # in UTC
    old: list[Any] | None  # holds at least the key. None for an insert, and perhaps for an update that kept its key.
    new: list[Any] | None


@dataclass(frozen=True)
class Slot:
    """A reader's place in a database's log, from which on the server keeps the log."""

    name: str
    table: str | None  # None if it has been dropped
    backlog: int  # bytes of log, of the whole server, written since the reader's last load
    retained: int  # bytes of log that the server keeps for it. This trails the backlog by a load or so.
    is_lost: bool  # the server has given up keeping them, so the next load reads the whole table


class Slots(Protocol):
    def all(self) -> list[Slot]: ...

    def advance(self, position: LogPosition) -> None:
        """Let the server forget what came before a position."""

    def drop(self, name: str) -> None: ...


class Log(Protocol):
    def prepare(self, writer: Session | None) -> None:
        """Have the server keep the table's changes from now on. Without a `writer`, only check that it could."""

    def snapshot(self) -> AbstractContextManager[tuple[LogPosition, datetime]]:
        """Return a block in which the session reads as of one instant.

        It gives the position of the changes that the snapshot misses, and the time.
        """

    def since(
        self, position: LogPosition, in_snapshot: bool = False
    ) -> tuple[Generator[RowChange, None, None], LogPosition]:
        """Return what was committed from a position until now, and the position after. Either may raise GapError.

        With `in_snapshot`, that is only what the session's snapshot sees. The position is then final once all the
        changes have been taken.
        """
