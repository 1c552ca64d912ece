"""How far an audit table has been read, and whether a load can go on from there.

A trigger takes its sequence number before its transaction commits, so a low number can appear after a higher one was
read. An offset is therefore the highest number read, together with the gaps below it, which each load asks for again.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

import sqlalchemy as sa

from dwtools.capture.feed import Bookmark
from dwtools.core import types
from dwtools.core.types import Column
from dwtools.dialects import Expression, Session
from dwtools.dialects.triggers import SEQUENCE, START, Layer, State

SEQUENCE_COLUMN = Column(SEQUENCE, types.INTEGER)
START_COLUMN = Column(START, types.TIMESTAMP)

_LONGEST_TRANSACTION = timedelta(days=7)  # how long a gap is waited for
_MAX_RANGES = 200  # in one query
_MANY_GAPS = 10_000


class Gap(NamedTuple):
    """Sequence numbers that were handed out but not seen: rolled back, purged, or still to be committed."""

    low: int
    high: int
    since: str


class Run(NamedTuple):
    """Consecutive sequence numbers that were read, with the start times of the first and the last."""

    low: int
    high: int
    first_start: datetime
    last_start: datetime


@dataclass(frozen=True)
class Offset:
    high: int = 0  # the highest sequence number read
    stamp: str = ""  # that row's start time, which shows whether the number was handed out again
    gaps: Sequence[Gap] = ()

    def to_bookmark(self, state: State) -> Bookmark:
        return {
            "created": state.created,
            "purged": state.purged_rows,
            "high": self.high,
            "stamp": self.stamp,
            "gaps": [list(gap) for gap in self.gaps],
        }


# Before a read


def offset_to_resume(session: Session, layer: Layer, state: State, bookmark: Bookmark | None) -> Offset | None:
    """Return the offset to go on from, or None if the audit table may no longer have all that came after it."""
    offset = offset_of(session, layer, state, bookmark)
    if bookmark is None or offset is None:
        return None
    first_unread = offset.gaps[0].low if offset.gaps else offset.high + 1
    may_be_purged = state.purged_rows != bookmark["purged"] and state.purged_through >= first_unread
    return None if may_be_purged else offset


def offset_of(session: Session, layer: Layer, state: State, bookmark: Bookmark | None) -> Offset | None:
    """Return a bookmark's offset, or None if the audit table's numbers are no longer the ones that it counted."""
    if bookmark is None or bookmark.get("created") != state.created:
        return None
    offset = Offset(bookmark["high"], bookmark["stamp"], [Gap(*gap) for gap in bookmark["gaps"]])
    return offset if _has_same_numbering(session, layer, state, offset) else None


def _has_same_numbering(session: Session, layer: Layer, state: State, offset: Offset) -> bool:
    """Return whether the last row that was read still has its number, or was purged.

    A database that was restored from a backup, or an audit table that was truncated, hands numbers out again.
    """
    audit = session.clause(layer.audit_table, [SEQUENCE_COLUMN, START_COLUMN])
    stamp = session.scalar(sa.select(audit.c[START]).where(audit.c[SEQUENCE] == offset.high))
    if stamp is None:
        return offset.high <= state.purged_through
    return bool(stamp.isoformat() == offset.stamp)


def why_events_are_lost(offset: Offset | None, state: State) -> str | None:
    """Return why the audit table may lack events that no load has read, if it may."""
    if offset is None:
        return "its audit table was made again, emptied or restored"
    if state.purged_through > offset.high:
        return "rows were purged from its audit table before they were loaded"
    return None


def may_be_unread(number: Expression, offset: Offset) -> Expression:
    """Return a condition that every unread sequence number meets.

    To keep the query short, the gaps that are closest together are asked for as one range. So it may also be met by
    numbers that were read.
    """
    gaps = offset.gaps
    if not gaps:
        return number > offset.high
    furthest_first = sorted(range(1, len(gaps)), key=lambda i: gaps[i].low - gaps[i - 1].high, reverse=True)
    breaks = sorted(furthest_first[: _MAX_RANGES - 1])
    starts = [0, *breaks]
    ends = [*breaks, len(gaps)]
    ranges = [number.between(gaps[start].low, gaps[end - 1].high) for start, end in zip(starts, ends, strict=True)]
    return sa.or_(number > offset.high, *ranges)


# After a read


def advance_offset(offset: Offset, runs: Sequence[Run], state: State) -> Offset:
    """Return the offset once these runs have been read. Any number that they skip becomes a gap."""
    gaps = list(_unfilled_gaps(offset.gaps, runs))
    high = offset.high
    stamp = offset.stamp
    for run in runs:
        if run.low > high + 1:
            since = min(run.first_start, state.now)  # no younger than the row after it, however late it is first seen
            gaps.append(Gap(high + 1, run.low - 1, since.isoformat(timespec="seconds")))
        if run.high > high:
            high = run.high
            stamp = run.last_start.isoformat()
    return Offset(high, stamp, _gaps_to_wait_for(gaps, state))


def _unfilled_gaps(gaps: Sequence[Gap], runs: Sequence[Run]) -> Iterator[Gap]:
    """Yield what the runs leave of the gaps. Both lists are in order, and a run that starts in a gap ends in it."""
    waiting = list(reversed(runs))
    for gap in gaps:
        low = gap.low
        while waiting and waiting[-1].low <= gap.high:
            run = waiting.pop()
            if run.low > low:
                yield gap._replace(low=low, high=run.low - 1)
            low = run.high + 1
        if low <= gap.high:
            yield gap._replace(low=low)


def _gaps_to_wait_for(gaps: Sequence[Gap], state: State) -> list[Gap]:
    """Return the gaps that a slow transaction may still fill.

    If there are very many, those that a purge reached are given up too: a purge of recent rows leaves a gap beside
    every row that it spares.
    """
    oldest = (state.now - _LONGEST_TRANSACTION).isoformat(timespec="seconds")
    recent = [gap for gap in gaps if gap.since >= oldest]
    if len(recent) > _MANY_GAPS:
        return [gap for gap in recent if gap.high > state.purged_through]
    return recent
