"""Sources that report their own changes, as rows with four more columns that say what happened to each."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, ClassVar

import sqlalchemy as sa

from dwtools.capture.snapshots import live
from dwtools.core import types
from dwtools.core.errors import ConfigError
from dwtools.core.notes import Note
from dwtools.core.types import Column
from dwtools.dialects import Workspace
from dwtools.dialects.triggers import layer_for
from dwtools.tables import DatabaseTable, Table
from dwtools.tables.staged import Staged
from dwtools.tables.table import Reading

# They are ordinary columns until a change set is planned, so that a held event is kept, and retried, whole.
EVENT = Column("dw_event", types.TEXT)  # PUT, PATCH, DELETE or MOVE
SEQUENCE = Column("dw_sequence", types.decimal(38, 0))  # orders the events of a table, and names each
CHANGED_AT = Column("dw_changed_at", types.TIMESTAMP)  # in UTC
LACKS = Column("dw_lacks", types.TEXT)  # a JSON list of the columns that the event did not carry, or NULL
EVENT_COLUMNS = (EVENT, SEQUENCE, CHANGED_AT, LACKS)

# A key's change is a DELETE, then a MOVE with the next sequence number. That takes what it lacks from the deleted row.
PUT = "put"
DELETE = "delete"
MOVE = "move"
PATCH = "patch"  # an update that is right only on top of its key's earlier row, as when it lacks some of its values

Bookmark = dict[str, Any]  # where a feed's next read starts. It is stored as JSON, with the rows that were read.


@dataclass(frozen=True)
class Request:
    """What a load asks of a feed."""

    key: Sequence[str]  # as the source spells it
    bookmark: Bookmark | None  # None to start afresh
    reader: str  # differs between any two target tables, and is the same at each load of one
    writes: bool  # false in a dry run, which must leave the source as it is
    stored_names: Mapping[str, str] = field(default_factory=dict)  # of the columns, by the source's own
    earlier: Bookmark | None = None  # where the last load ended, even if this one starts afresh


@dataclass(frozen=True)
class Events:
    """What one read of a feed gave."""

    staged: Staged  # the source's columns, then EVENT_COLUMNS. A DELETE is NULL in all of the first but its key.
    bookmark: Bookmark
    is_whole: bool = False  # every row that the source has is among them, so a key that they lack is gone
    truncations: tuple[tuple[int, datetime], ...] = ()  # the sequence number and time of each emptying of the table
    notes: tuple[Note, ...] = ()
    # The columns that the source has now, if events may have others and their schemas tell.
    present: tuple[str, ...] = ()
    # Of a whole read, the sequence numbers that no earlier load has read, if that is known.
    unread: sa.Select[Any] | None = None
    gap: str | None = None  # why events since the last load are lost, if they may be


class Feed(Table):
    is_ordered: ClassVar[bool] = True  # no event comes before an earlier one of its key, or twice after a commit

    @abstractmethod
    def read(self, workspace: Workspace, reading: Reading, request: Request) -> Events:
        """Return the events since the request's bookmark. `reading` is what `open` gave, and is still open."""

    def expecting(self, columns: Sequence[str]) -> "Feed":
        """Return the feed with at least these columns, if it knows its columns only from the events at hand."""
        return self

    def confirm(self, bookmark: Bookmark) -> None:
        """Tell the source that what came before the bookmark is committed, so that it need keep it no longer."""


class TableFeed(Feed):
    """The changes to a database table. Opening it gives the table itself, which is what a verification reads."""

    is_rehearsed: ClassVar[bool] = False  # it is read for a preview, and leaves its source as it is

    def __init__(self, source: Any, capture: str) -> None:
        if not isinstance(source, DatabaseTable) or not source.is_named:
            raise ConfigError(
                f'capture="{capture}" follows a database table, not a query, a file or a frame.', option="capture"
            )
        self.table = source
        self.label = source.label
        self.instant = source.instant
        self.is_read_ahead = False  # it had to be read as it is, and not as of its snapshot

    def clock_offset(self) -> timedelta:
        """Return how far the source's clock, which dates its events, is ahead of ours."""
        with live(self.table.database).session() as session:
            theirs = layer_for(session).read_clock(session)
            return theirs - datetime.now(UTC).replace(tzinfo=None)

    def open(self, workspace: Workspace, in_place: bool = False) -> AbstractContextManager[Reading]:
        return self.table.open(workspace, in_place)
