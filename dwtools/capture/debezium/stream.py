"""What a table remembers of its stream of events, and the number that this gives each event."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Annotated, Any, NamedTuple

from dwtools.capture.feed import Bookmark
from dwtools.core.errors import DataError
from dwtools.core.notes import Note, attention_note
from dwtools.core.stored_json import Key, from_json, to_json

# The steps at one place. A change of key is a delete and a create there, and so gets numbers in a row.
READ, LEAVE, ARRIVE = _STEPS = range(3)
_PAST_ALL_TIMES = 10**18  # so that a snapshot's row that has only a time never hides a change that has a position
_PAST_ALL_POSITIONS = 2**122  # likewise for the numbers that go by commits


class Place(NamedTuple):
    """Where an event stands. Times are in microseconds."""

    time: int  # by the database's clock
    sent: int  # by the connector's clock
    position: int | None  # where the change was written in the log
    commit: tuple[int, int] | None  # where it stands among the commits, and what orders it there
    snapshot: str | None  # "whole" or "incremental"


@dataclass
class Stream:
    """What is known of a table's events so far. It is stored as the feed's bookmark."""

    # Events up to this time are numbered by position, as they are in a table that was loaded under format 1.
    by_position_until: Annotated[int | None, Key("by_position_until")] = None
    furthest: Annotated[int, Key("furthest")] = 0  # among the commits, of any change
    latest: Annotated[int, Key("latest")] = 0  # the time of any change
    last_sent: Annotated[int, Key("last_sent")] = 0
    # When the last snapshot was sent, and where it stands among the commits.
    snapshot: Annotated[list[int], Key("snapshot")] = field(default_factory=lambda: [0, 0])
    # The columns of the last row that had a schema.
    columns: Annotated[list[str], Key("columns")] = field(default_factory=list)
    columns_at: Annotated[int, Key("columns_at")] = 0  # that row's sequence number
    # The added columns in which older rows may have a value.
    unfilled: Annotated[list[str], Key("unfilled")] = field(default_factory=list)

    @classmethod
    def at(cls, bookmark: Bookmark | None) -> "Stream":
        """Return the stream as the last load left it."""
        if bookmark is None:
            return cls()
        if not bookmark:  # as format 1 stored it. No event that it has numbered is later than now.
            return cls(by_position_until=int(datetime.now(UTC).timestamp() * 10**6))
        return from_json(cls, bookmark)

    @property
    def bookmark(self) -> dict[str, Any]:
        return to_json(self)

    def number(self, place: Place, step: int, label: str) -> int:
        """Return an event's sequence number: by its commit if that is known, or else its position, or else its time."""
        is_by_position = self.by_position_until is not None and place.time <= self.by_position_until
        if place.commit is not None and not is_by_position:
            base = _PAST_ALL_POSITIONS + self._among_commits(place, *place.commit, label)
        elif place.position is not None:
            base = _PAST_ALL_TIMES + place.position
        else:
            base = place.time
        return len(_STEPS) * base + step

    def _among_commits(self, place: Place, commit: int, within: int, label: str) -> int:
        """Return an event's place in the order of commits, and note how far the stream has come."""
        self._refuse_renumbered_log(place, commit, label)
        if place.snapshot == "whole":
            self.snapshot = max(self.snapshot, [place.sent, commit])
        elif place.snapshot is None:
            self.furthest = max(self.furthest, commit)
            self.latest = max(self.latest, place.time)
            self.last_sent = max(self.last_sent, place.sent)
            # A change that was written before a snapshot, and committed after it, is sent after it.
            snapshot_sent, snapshot_commit = self.snapshot
            if place.sent > snapshot_sent:
                commit = max(commit, snapshot_commit)
        return commit + within

    def _refuse_renumbered_log(self, place: Place, commit: int, label: str) -> None:
        """Refuse an event that is the newest by both clocks, yet early in the log. It would lose to older ones."""
        is_newest = place.time > self.latest and place.sent > self.last_sent
        if is_newest and commit < self.furthest and place.snapshot != "incremental":
            raise DataError(
                f"Nothing was loaded from {label}: it has an event that is later than those before it, yet earlier in "
                "the log. The log has been numbered afresh, as by a failover or a reset, so its events cannot be put "
                "in order. Load a new snapshot into a new table."
            )

    def see_columns(self, number: int, columns: list[str], filled: list[str], is_snapshot: bool) -> None:
        """Note the columns of a row. `filled` are those that have a default or are NOT NULL.

        Adding such a column gives every row a value, and makes no event.
        """
        if is_snapshot and self.unfilled:
            self.unfilled = [name for name in self.unfilled if name not in columns]
        if number < self.columns_at:
            return
        if self.columns and columns != self.columns and not is_snapshot:
            self.unfilled = [name for name in self.unfilled if name in columns]
            may_be_renamed = any(name not in columns for name in self.columns)  # which the load reports
            if not may_be_renamed:
                self.unfilled += [name for name in filled if name not in self.columns]
        self.columns = columns
        self.columns_at = number

    @property
    def notes(self) -> tuple[Note, ...]:
        return tuple(
            attention_note(
                f"Column {name!r} was added with a default, which makes no event, so it is NULL in the rows that have "
                "not changed since. Have the connector take a snapshot of the table."
            )
            for name in self.unfilled
        )
