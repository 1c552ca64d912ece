"""Log-based CDC: a table's changes from its database's log, after a first read of all its rows."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from dwtools.capture.feed import DELETE, EVENT_COLUMNS, MOVE, PATCH, PUT, SEQUENCE, Bookmark, Events, Request, TableFeed
from dwtools.capture.snapshots import live
from dwtools.core.errors import ConfigError, HaltError, TransientError
from dwtools.core.notes import Note
from dwtools.dialects import Raw, TableName, Workspace, cast
from dwtools.dialects.logs import (
    UNSENT,
    GapError,
    Log,
    LogPosition,
    RowChange,
    Slot,
    TextRow,
    has_log,
    log_of,
    receive_texts,
    slots_of,
)
from dwtools.tables import Database, DatabaseTable
from dwtools.tables.staged import Staged
from dwtools.tables.table import Reading

_TICK = timedelta(microseconds=1)
_NUMBERS_PER_TICK = 10**12


class LogFeed(TableFeed):
    def __init__(self, source: Any) -> None:
        super().__init__(source, "log")
        self.passed_over: tuple[Note, ...] = ()  # notes on waiting changes that a whole read will not load
        self._live = live(self.table.database)

    @classmethod
    def of(cls, source: Any) -> "LogFeed":
        """Return the feed of a table's log. Refuse a table that is in a snapshot, or whose engine has no log."""
        feed = cls(source)
        if feed._live.instant:
            raise ConfigError(
                f'{feed.label} is in a snapshot, but capture="log" reads up to the present. '
                "Take the table from the database itself.",
                option="capture",
            )
        with feed._live.session() as session:
            slots_of(session)
        return feed

    def read(self, workspace: Workspace, reading: Reading, request: Request) -> Events:
        """Return the changes since the bookmark. Without one, or if the log has a gap, return the whole table."""
        log = _log_for(reading, request)
        gap = None
        if request.bookmark:
            try:
                return self._read_changes(workspace, reading, request, log)
            except GapError as error:
                gap = str(error)
        elif self.instant and request.earlier:
            # If no change is waiting, the slot can go on from the run's snapshot, so the table can be read as of that.
            position = _position_if_unchanged(log, request.earlier)
            if position:
                staged = reading.stage({name: name for name in reading.names})
                return _as_events(staged, position, self.instant + self.clock_offset(), request.earlier)

        read_all = self._ahead if self.instant else self._whole
        notes = (Note(f"All of {self.label} was read again, since {gap}."),) if gap else self.passed_over
        return replace(read_all(workspace, reading, request), notes=notes, gap=gap)

    def _read_changes(self, workspace: Workspace, reading: Reading, request: Request, log: Log) -> Events:
        """Return the log's changes since the bookmark as events. It raises GapError if the log may lack some."""
        assert reading.remote and request.bookmark
        start = request.bookmark["position"]
        changes, end = log.since(start, in_snapshot=bool(self.instant))
        if request.writes:  # in case the last load ended between its commit and its confirmation
            slots_of(reading.remote[0]).advance(start)
        with closing(changes):
            numbering = _EventNumbering(reading.names, request)
            raw = receive_texts(workspace, self.label, (*reading.columns, *EVENT_COLUMNS), numbering.events(changes))
        bookmark = _bookmark(end, numbering.number, numbering.time)
        return Events(Staged(workspace, self.label, raw), bookmark, truncations=tuple(numbering.truncations))

    def _ahead(self, workspace: Workspace, reading: Reading, request: Request) -> Events:
        """Read the whole table as it is now. A new slot cannot tell what has happened since the run's snapshot."""
        self.is_read_ahead = True
        self.instant = None
        with DatabaseTable(self._live, self.table.relation).open(workspace) as present:
            if present.columns != reading.columns:
                raise TransientError(f"The columns of {self.label} changed while it was read. Run again.")
            return self._whole(workspace, present, request)

    def _whole(self, workspace: Workspace, reading: Reading, request: Request) -> Events:
        """Read the whole table in a snapshot whose position in the log is known, and go on from there next time."""
        log = _log_for(reading, request)
        with self._live.session(write=True) if request.writes else nullcontext() as writer:
            log.prepare(writer)
        with log.snapshot() as (position, time):
            staged = reading.stage({name: name for name in reading.names})
        return _as_events(staged, position, time, request.bookmark)

    def confirm(self, bookmark: Bookmark) -> None:
        with self._live.session() as session:
            slots_of(session).advance(bookmark["position"])


class WaitingChanges(LogFeed):
    """The changes from the last load up to a snapshot, even for a load that asks to start afresh."""

    def read(self, workspace: Workspace, reading: Reading, request: Request) -> Events:
        return super().read(workspace, reading, replace(request, bookmark=request.earlier))

    def _ahead(self, workspace: Workspace, reading: Reading, request: Request) -> Events:
        """Halt, since to read on would take the table past the snapshot at which the whole read is to follow."""
        raise HaltError(f"The log of {self.label} was interrupted.")


def _position_if_unchanged(log: Log, bookmark: Bookmark) -> LogPosition | None:
    """Return the position of the session's snapshot, if the log has no change between the bookmark and that."""
    with suppress(GapError):
        changes, position = log.since(bookmark["position"], in_snapshot=True)
        with closing(changes):
            if next(changes, None) is None:
                return position
    return None


def _as_events(staged: Staged, position: LogPosition, time: datetime, earlier: Bookmark | None) -> Events:
    """Return a whole table's rows as events of one time, which follow any earlier ones."""
    workspace = staged.workspace
    # Numbers start from the clock, so that they pass those of earlier loads even where no bookmark is left.
    first = (time - datetime.min) // _TICK * _NUMBERS_PER_TICK
    if earlier:
        last_number, last_time = _last_number_and_time(earlier)
        first = max(first, last_number + 1)
        time = max(time, last_time + _TICK)
    rows = staged.raw.table
    width = len(staged.names)
    number = cast(str(first), SEQUENCE.type) + rows.c.rowid
    values = (PUT, number, time, sa.null())
    added = (cast(values[i], column.type).label(f"v{width + i}") for i, column in enumerate(EVENT_COLUMNS))
    raw = Raw(workspace.view(sa.select(*rows.c, *added)), (*staged.raw.columns, *EVENT_COLUMNS))
    bookmark = _bookmark(position, first + workspace.count(rows), time)
    return Events(replace(staged, raw=raw), bookmark, is_whole=True)


def _log_for(reading: Reading, request: Request) -> Log:
    assert reading.remote
    session, table = reading.remote
    assert isinstance(table, TableName)
    return log_of(session, table, reading.columns, request.key, request.reader)


class _EventNumbering:
    """Turns changes into events, whose numbers and times go on from a bookmark's."""

    def __init__(self, names: Sequence[str], request: Request) -> None:
        assert request.bookmark
        self.names = names
        self.key = [names.index(name) for name in request.key]
        self.number, self.time = _last_number_and_time(request.bookmark)
        self.truncations: list[tuple[int, datetime]] = []

    def events(self, changes: Iterable[RowChange]) -> Iterator[TextRow]:
        """Yield each change's events. A change of key is a DELETE and then a MOVE. Truncations are only listed."""
        earliest = self.time + _TICK
        time_text = ""
        for committed, old, new in changes:
            # Commit times can be out of order: each is taken before its commit is logged, and clocks are set back.
            time = max(committed, earliest)
            if time > self.time:
                self.time = time
                time_text = time.isoformat()
            if new is None:
                if old is None:
                    self.number += 1
                    self.truncations.append((self.number, self.time))
                else:
                    yield self._delete(old, time_text)
            elif any(new[i] is UNSENT for i in self.key):
                raise GapError("its log left out a row's key")
            elif old is not None and any(old[i] != new[i] for i in self.key):
                yield self._delete(old, time_text)
                yield self._event(MOVE, new, time_text)
            else:
                yield self._event(PUT, new, time_text)

    def _delete(self, old: Sequence[Any], time: str) -> TextRow:
        return self._event(DELETE, [value if i in self.key else None for i, value in enumerate(old)], time)

    def _event(self, event: str, values: list[Any], time: str) -> TextRow:
        """Return the next event. A PUT that lacks values, which the log left out as unchanged, is a PATCH."""
        self.number += 1
        lacks = None
        if UNSENT in values:
            lacks = json.dumps([name for name, value in zip(self.names, values, strict=True) if value is UNSENT])
            values = [None if value is UNSENT else value for value in values]
            event = PATCH if event == PUT else event
        return ([*values, event, str(self.number), time, lacks],)


def _bookmark(position: LogPosition, number: int, time: datetime) -> Bookmark:
    return {"position": position, "number": str(number), "time": time.isoformat()}


def _last_number_and_time(bookmark: Bookmark) -> tuple[int, datetime]:
    return int(bookmark["number"]), datetime.fromisoformat(bookmark["time"])


def slots(database: Database) -> list[Slot]:
    """Return the replication slots that dwtools has in a database, for any warehouse."""
    with database.session() as session:
        return slots_of(session).all() if has_log(session) else []


def drop_slot(database: Database, name: str) -> None:
    """Stop keeping the log for a table that is no longer loaded. Another load would start with the whole table."""
    with database.session(write=True) as session:
        slots_of(session).drop(name)
