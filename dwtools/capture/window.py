"""The part of a source that one load reads, and how the watermark moves."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from decimal import Decimal
from itertools import pairwise
from typing import Any, Literal

import sqlalchemy as sa

from dwtools.capture.cursor import literal, points, to_point
from dwtools.core.errors import ConfigError
from dwtools.core.types import Column
from dwtools.dialects import Expression, Point, Range, Workspace
from dwtools.tables.staged import NUMBER, REASON

Mode = Literal["full", "incremental", "interval"]

POINT = "dw__point"  # the row's cursor value
EARLY = "dw__early"  # the row is before the window: it is looked at again, and counts only if it changes something
FUTURE = timedelta(days=1)  # the most by which a time zone or a fast clock can put a stamp ahead
_LEAP = 1000  # a number leaps if it is more than this above the one before it, and over twice that one
_FOLLOWERS = 10  # a leap is believed once this many distinct numbers are at or above it


@dataclass(frozen=True)
class Window:
    """The cursor values that a load reads: from `floor` up to, but not including, `end`."""

    mode: Mode
    start: Point | None = None
    end: Point | None = None
    floor: Point | None = None  # at or before `start`: where reading really begins. None is the very beginning.
    # Set where the source may hold only changed rows: a stored row is then kept if it is later than the one read.
    settled: Point | None = None
    instant: datetime | None = None  # that a dimension's snapshot shows

    def for_incremental_file(self, watermark: Point | None, now: datetime) -> "Window":
        """Return the window for a source that may hold only changed rows, such as an incremental file.

        A stored time far in the future is not settled: it is a mistyped year, which a later file may correct.
        """
        return replace(self, settled=now + FUTURE if isinstance(watermark, datetime) else watermark)

    def range(self, cursor: Column | None) -> Range | None:
        """Return the filter to send to the source, or None if all of it must be read."""
        return Range(cursor, self.floor, self.end) if cursor and self.floor is not None else None

    def is_stale(
        self, workspace: Workspace, read: sa.FromClause, stored: sa.FromClause, cursor: Column | None
    ) -> Expression:
        """Return the condition that a row which was read is older than the stored one, and must not overwrite it."""
        like = self.settled if self.start is None else self.start
        if cursor is None or like is None:
            return sa.false()
        point = points(workspace, stored, cursor, like, "the target")
        is_doubtful: Expression = read.c[EARLY]
        if self.mode == "interval" or isinstance(self.settled, Decimal):
            is_doubtful = sa.true()
        elif self.settled is not None:
            is_doubtful = is_doubtful | (point <= self.settled)
        return (read.c[POINT] < point) & is_doubtful

    def select(self, workspace: Workspace, rows: sa.FromClause, cursor: Column | None, owner: str) -> sa.TableClause:
        """Return the rows in the window, with the working columns POINT and EARLY. Retried rows are always in."""
        retried: Expression = rows.c[NUMBER] < 0
        if cursor is None:
            return workspace.view(sa.select(rows, sa.cast(sa.null(), sa.Integer).label(POINT), retried.label(EARLY)))
        point = points(workspace, rows, cursor, self.start, owner)
        early = retried
        inside = sa.true()
        if self.mode == "incremental" and self.start is not None:
            early = retried | sa.func.coalesce(point < literal(self.start, cursor), False)
        if self.floor is not None:
            within = point >= literal(self.floor, cursor)
            if self.end is not None:
                within &= point < literal(self.end, cursor)
            undated = sa.true() if self.mode == "incremental" else rows.c[REASON].is_not(None)
            inside = retried | sa.func.coalesce(within, undated)  # type: ignore[assignment]
        return workspace.view(sa.select(rows, point.label(POINT), early.label(EARLY)).where(inside))


def from_watermark(
    watermark: Point,
    lookback: timedelta | Decimal | None,
    last_read: datetime,
    again: Sequence[Point | None],
    owner: str,
) -> Window:
    """Return the window of an incremental load. `again` are the cursor values of rows that must be read once more."""
    start = _look_back(watermark, lookback, owner)
    floors = [start, *again]
    if isinstance(watermark, datetime):
        # A stamp some hours ahead moves the watermark, but must not hide the rows that are written before that hour.
        floors.append(_look_back(last_read, lookback, owner))
    known = [point for point in floors if point is not None and type(point) is type(watermark)]
    if len(known) < len(floors):  # a row that must be read again could be anywhere
        return Window("incremental", start)
    return Window("incremental", start, floor=min(known))


def _look_back(point: Point, lookback: timedelta | Decimal | None, owner: str) -> Point:
    """Return the point less the lookback, so that a row which was committed after later ones is still read."""
    if not lookback:
        return point
    if isinstance(point, datetime) and isinstance(lookback, timedelta):
        return point - min(lookback, point - datetime.min)
    if isinstance(point, Decimal) and isinstance(lookback, Decimal):
        return point - lookback
    wanted = "a duration such as '15 minutes'" if isinstance(point, datetime) else "a number"
    raise ConfigError(f"For the cursor of {owner}, lookback= must be {wanted}.", option="lookback")


def advance(
    workspace: Workspace, loaded: sa.FromClause, window: Window, watermark: Point | None, now: datetime
) -> tuple[Point | None, int]:
    """Return the watermark after these rows have loaded, and how many of them were too far ahead to move it."""
    if window.mode == "interval":
        return watermark, 0
    latest, in_future = _latest_not_in_future(workspace, loaded, now)
    previous = watermark if window.mode == "incremental" else None
    moved = max((to_point(value) for value in (latest, previous) if value is not None), default=None)
    if isinstance(moved, Decimal) and moved != previous:
        return _stop_before_leap(workspace, loaded, previous, moved)
    return moved, in_future


def _latest_not_in_future(workspace: Workspace, loaded: sa.FromClause, now: datetime) -> tuple[Any, int]:
    """Return the highest cursor value that is not far in the future, and the number of rows that are.

    A mistyped year would otherwise move the watermark past every row that is written until then.
    """
    point = loaded.c[POINT]
    limit = now + FUTURE
    latest = workspace.scalar(sa.select(sa.func.max(point)))
    if not isinstance(latest, datetime) or latest <= limit:
        return latest, 0
    in_future = workspace.count(loaded, point > limit)
    return workspace.scalar(sa.select(sa.func.max(point)).where(point <= limit)), in_future


def _stop_before_leap(
    workspace: Workspace, loaded: sa.FromClause, previous: Point | None, highest: Decimal
) -> tuple[Point, int]:
    """Return the highest number before a leap, or else `highest`, and the number of rows that are past it.

    A few numbers far above the rest may be mistyped, or stand for "none", and a watermark there would hide all later
    rows. They count once enough have followed.
    """
    point = loaded.c[POINT]
    top = sa.select(point).where(point.is_not(None)).distinct().order_by(point.desc()).limit(_FOLLOWERS)
    values = {to_point(value): value for (value,) in workspace.fetch(top)}
    numbers: list[Any] = list(values)
    if previous is not None:
        numbers = [previous, *(number for number in numbers if number > previous)]
    for low, high in pairwise(sorted(numbers)[-_FOLLOWERS:]):
        if high - low > max(abs(low), _LEAP):
            return low, workspace.count(loaded, point >= values[high])
    return highest, 0
