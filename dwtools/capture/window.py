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
_FOLLOWERS = 10


@dataclass(frozen=True)
class Window:
    mode: Mode
    start: Point | None = None
    end: Point | None = None
    floor: Point | None = None  # at or before `start`: where reading really begins. None is the very beginning.
    # Set where the source may hold only the news: a stored row is then kept if it is later than the one read.
    settled: Point | None = None
    instant: datetime | None = None  # that a dimension's snapshot shows

    def for_news(self, watermark: Point | None, now: datetime) -> "Window":
        """A stored time far in the future is not settled: it is a mistyped year, which a later file may correct."""
        return replace(self, settled=now + FUTURE if isinstance(watermark, datetime) else watermark)

    def range(self, cursor: Column | None) -> Range | None:
        return Range(cursor, self.floor, self.end) if cursor and self.floor is not None else None

    def is_stale(
        self, workspace: Workspace, read: sa.FromClause, stored: sa.FromClause, cursor: Column | None
    ) -> Expression:
        """Whether a row that was read must not overwrite the stored one, because that is later."""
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
        """The rows in the window, with the working columns POINT and EARLY. Held rows being retried are always in."""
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
    """The window of an incremental load. `again` are the cursor values of rows that must be read once more."""

    def before(point: Point) -> Point:
        if not lookback:
            return point
        if isinstance(point, datetime) and isinstance(lookback, timedelta):
            return point - min(lookback, point - datetime.min)
        if isinstance(point, Decimal) and isinstance(lookback, Decimal):
            return point - lookback
        wanted = "a duration such as '15 minutes'" if isinstance(point, datetime) else "a number"
        raise ConfigError(f"For the cursor of {owner}, lookback= must be {wanted}.", option="lookback")

    # A stamp some hours ahead moves the watermark, but must not hide the rows that are written before that hour comes.
    floors = [before(watermark), *([before(last_read)] if isinstance(watermark, datetime) else []), *again]
    known = [point for point in floors if point is not None and type(point) is type(watermark)]
    return Window("incremental", floors[0], None, min(known) if len(known) == len(floors) else None)


def advance(
    workspace: Workspace, loaded: sa.FromClause, window: Window, watermark: Point | None, now: datetime
) -> tuple[Point | None, int]:
    """The watermark after these rows have loaded, and how many of them were too far ahead to move it."""
    if window.mode == "interval":
        return watermark, 0
    point = loaded.c[POINT]
    latest = workspace.scalar(sa.select(sa.func.max(point)))
    ahead = 0
    if isinstance(latest, datetime) and latest > now + FUTURE:
        ahead = workspace.count(loaded, point > now + FUTURE)
        latest = workspace.scalar(sa.select(sa.func.max(point)).where(point <= now + FUTURE))
    before = watermark if window.mode == "incremental" else None
    moved = max((to_point(p) for p in (latest, before) if p is not None), default=None)
    if not isinstance(moved, Decimal) or moved == before:
        return moved, ahead

    # A few numbers far above the rest may be mistyped, or stand for "none". They count once enough have followed.
    top = sa.select(point).where(point.is_not(None)).distinct().order_by(point.desc()).limit(_FOLLOWERS)
    found = {to_point(value): value for (value,) in workspace.fetch(top)}
    rising: list[Any] = sorted(found if before is None else {before, *(p for p in found if p > before)})  # type: ignore[operator]
    for low, high in pairwise(rising[-_FOLLOWERS:]):
        if high - low > max(abs(low), _LEAP):
            return low, workspace.count(loaded, point >= found[high])
    return moved, 0
