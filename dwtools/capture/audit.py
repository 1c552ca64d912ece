"""A table's changes, read from its audit layer."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import product
from typing import Any, NamedTuple

import pyarrow as pa
import sqlalchemy as sa

from dwtools.capture.audit_layer import fault_in, layer_of
from dwtools.capture.feed import DELETE, EVENT_COLUMNS, Bookmark, Events, Request, TableFeed
from dwtools.core import types
from dwtools.core.errors import ConfigError, HaltError
from dwtools.core.names import find
from dwtools.core.types import Column
from dwtools.dialects import Condition, Expression, Session, TableName, Workspace, cast
from dwtools.dialects.sql import Verbatim
from dwtools.dialects.triggers import EVENT, SEQUENCE, START, Layer, State
from dwtools.tables.staged import Staged
from dwtools.tables.table import Reading

_PATIENCE = timedelta(days=7)  # the longest that a source transaction is waited for
_RANGES = 200  # in one query
_MANY_GAPS = 10_000
_NUMBER = Column(SEQUENCE, types.INTEGER)
_START = Column(START, types.TIMESTAMP)


class Gap(NamedTuple):
    """Sequence numbers that were handed out but not seen: rolled back, purged, or still to be committed."""

    low: int
    high: int
    since: str


@dataclass(frozen=True)
class _Place:
    high: int = 0  # the highest sequence number read
    stamp: str = ""  # that row's start, by which a number that was handed out again is known
    gaps: Sequence[Gap] = ()


class AuditFeed(TableFeed):
    def __init__(self, source: Any) -> None:
        super().__init__(source, "audit")

    def read(self, workspace: Workspace, reading: Reading, request: Request) -> Events:
        assert reading.remote is not None
        session, table = reading.remote
        assert isinstance(table, TableName)
        layer = layer_of(session, table, reading.columns)
        if fault := fault_in(session, layer):
            raise self._needs_installing(fault)
        if layer.hides_rows(session):
            raise HaltError(
                f"{self.label} has row security for this login, which its audit layer would bypass. "
                'Use a login that bypasses it, or load the table without capture= and with row_security="accept".',
                option=("capture", "row_security"),
            )
        key = [field.name for field in layer.key]
        if set(request.key) != set(key):
            raise ConfigError(
                f"The audit layer of {self.label} follows its primary key ({', '.join(key)}), but the load's key is "
                f"({', '.join(request.key)}). Leave key= out.",
                option="key",
            )
        state = layer.read_state(session)  # before the rows, so that a purge in between is noticed next time
        assert state is not None
        place = _resumed(session, layer, state, request.bookmark)
        if place is None and _is_out_of_step(session, layer):
            raise self._needs_installing("has other rows than the current ones of its audit table")

        own = (Column(EVENT, types.TEXT), _NUMBER, _START, Column(layer.flag_name, types.TEXT))
        wanted = None if place is None else Condition(lambda rows: _at_least_unread(rows.c[SEQUENCE], place))
        former = _former_columns(session, layer, reading, request)
        raw = session.stage(workspace, layer.audit_table, (*reading.columns, *own, *former.values()), wanted)
        places = {index: place for place, index in enumerate(former, len(reading.columns) + len(own))}
        rows = _named(Staged(workspace, self.label, raw), len(reading.columns), places)
        if place is not None:
            rows = _unread(workspace, rows, place)
        reached = _advanced(place or _Place(), _runs(workspace, rows), state)
        unread = None
        gap = None
        if place is None:
            if earlier := _place_at(session, layer, state, request.earlier):
                unread = sa.select(_unread(workspace, rows, earlier).c.number)
            if request.bookmark:
                gap = _gap_after(earlier, state)
            rows = _without_orphans(workspace, rows, [reading.names.index(name) for name in key])
        events = replace(
            raw, table=_events(workspace, rows, len(reading.columns)), columns=(*reading.columns, *EVENT_COLUMNS)
        )
        staged = Staged(workspace, self.label, events)
        return Events(staged, _bookmark(reached, state), is_whole=place is None, unread=unread, gap=gap)

    def _needs_installing(self, fault: str) -> ConfigError:
        return ConfigError(
            f"{self.label} {fault}. Install it again, which also catches up with what it missed: "
            f"dwtools audit install CONNECTION {self.table.relation}"
        )


# The source


def _bookmark(place: _Place, state: State) -> Bookmark:
    return {
        "created": state.created,
        "purged": state.purged_rows,
        "high": place.high,
        "stamp": place.stamp,
        "gaps": [list(gap) for gap in place.gaps],
    }


def _resumed(session: Session, layer: Layer, state: State, bookmark: Bookmark | None) -> _Place | None:
    """Where to go on from, or None if the audit table may no longer have all that came after the bookmark."""
    place = _place_at(session, layer, state, bookmark)
    if bookmark is None or place is None:
        return None
    first_unread = place.gaps[0].low if place.gaps else place.high + 1
    may_be_purged = state.purged_rows != bookmark["purged"] and state.purged_through >= first_unread
    return None if may_be_purged else place


def _place_at(session: Session, layer: Layer, state: State, bookmark: Bookmark | None) -> _Place | None:
    """Return a bookmark's place, or None if the audit table's numbers are no longer the ones that it counted."""
    if bookmark is None or bookmark.get("created") != state.created:
        return None
    place = _Place(bookmark["high"], bookmark["stamp"], [Gap(*gap) for gap in bookmark["gaps"]])
    # A database restored from a backup, or an audit table that was truncated, hands numbers out again.
    audit = session.clause(layer.audit_table, [_NUMBER, _START])
    stamp = session.scalar(sa.select(audit.c[START]).where(audit.c[SEQUENCE] == place.high))
    is_intact = place.high <= state.purged_through if stamp is None else stamp.isoformat() == place.stamp
    return place if is_intact else None


def _gap_after(place: _Place | None, state: State) -> str | None:
    """Return why the audit table may lack events that no load has read, if it may."""
    if place is None:
        return "its audit table was made again, emptied or restored"
    if state.purged_through > place.high:
        return "rows were purged from its audit table before they were loaded"
    return None


def _former_columns(session: Session, layer: Layer, reading: Reading, request: Request) -> dict[int, Column]:
    """Return, by the index of each renamed column, the audit table's column that has its values from before that."""
    found = {}
    for index, column in enumerate(reading.columns):
        stored_name = request.stored_names.get(column.name, column.name)
        if find(stored_name, reading.names):
            continue
        recorded = {each.name: each for each in session.describe(layer.audit_table).columns}
        name = find(stored_name, recorded)
        if name and recorded[name].type == column.type:
            found[index] = recorded[name]
    return found


def _is_out_of_step(session: Session, layer: Layer) -> bool:
    """Return whether a whole read would give other rows than the table has, and so undo a repair."""
    return bool(session.scalar(Verbatim(layer.differs())))


def _at_least_unread(number: Expression, place: _Place) -> Expression:
    """Past a limit, the gaps that are closest together are asked for as one range."""
    gaps = place.gaps
    widest = sorted(range(1, len(gaps)), key=lambda i: gaps[i - 1].high - gaps[i].low)[: _RANGES - 1]
    starts = [0, *sorted(widest)] if gaps else []
    ranges = (
        number.between(gaps[i].low, gaps[j - 1].high) for i, j in zip(starts, [*starts[1:], len(gaps)], strict=False)
    )
    return sa.or_(number > place.high, *ranges)


# The workspace


def _named(staged: Staged, width: int, former: Mapping[int, int]) -> sa.FromClause:
    """The parts of the source's columns, then the layer's own columns, typed.

    `former` gives, for each renamed column, the place of the one that has its earlier values.
    """
    theirs = []
    for index, name in product(range(width), "vt"):
        places = [index, former[index]] if index in former else [index]
        parts = [part for place in places if (part := staged.part(f"{name}{place}")) is not None]
        if parts:
            value = sa.func.coalesce(*parts) if len(parts) > 1 else parts[0]
            theirs.append(value.label(f"{name}{index}"))

    def own(name: str, index: int) -> Expression:
        type = staged.raw.columns[index].type
        parts = (staged.part(f"{part}{index}") for part in "vt")
        return sa.func.coalesce(*(cast(part, type) for part in parts if part is not None)).label(name)

    ours = (own(name, i) for i, name in enumerate(("event", "number", "start", "flag"), width))
    return staged.workspace.view(sa.select(*theirs, *ours))


def _unread(workspace: Workspace, rows: sa.FromClause, place: _Place) -> sa.FromClause:
    select = sa.select(rows).where(rows.c.number > place.high)
    if not place.gaps:
        return workspace.view(select)
    bounds = pa.table({"low": [gap.low for gap in place.gaps], "high": [gap.high for gap in place.gaps]})
    gaps = workspace.receive(bounds.schema, bounds.to_batches())
    late = sa.select(rows).join(gaps, (rows.c.number >= gaps.c.low) & (rows.c.number <= gaps.c.high))
    return workspace.view(sa.union_all(select, late))


def _without_orphans(workspace: Workspace, rows: sa.FromClause, key: Sequence[int]) -> sa.FromClause:
    """A closed version whose tombstone was purged would bring its row back to life."""
    parts = [rows.c[name] for i in key for name in (f"v{i}", f"t{i}") if name in rows.c]
    is_final = (rows.c.flag == "Y") | (rows.c.event == DELETE)
    final = sa.select(*parts, sa.func.max(rows.c.number).label("last")).where(is_final).group_by(*parts).subquery()
    same_key = (part.is_not_distinct_from(final.c[part.name]) for part in parts)
    return workspace.view(sa.select(rows).join(final, sa.and_(*same_key, rows.c.number <= final.c.last)))


def _events(workspace: Workspace, rows: sa.FromClause, width: int) -> sa.FromClause:
    values = (rows.c.event, rows.c.number, rows.c.start, sa.null())
    ours = (cast(v, c.type).label(f"v{i}") for i, (v, c) in enumerate(zip(values, EVENT_COLUMNS, strict=True), width))
    theirs = (part for part in rows.c if part.name[0] in "vt")
    return workspace.keep(sa.select(*theirs, *ours).order_by(rows.c.number), numbered=True)


class _Run(NamedTuple):
    """Consecutive sequence numbers that were read, with the starts of the first and the last."""

    low: int
    high: int
    first: datetime
    last: datetime


def _runs(workspace: Workspace, rows: sa.FromClause) -> list[_Run]:
    offset = rows.c.number - sa.func.row_number().over(order_by=rows.c.number)
    numbered = sa.select(rows.c.number, rows.c.start, offset.label("run")).subquery()
    number = numbered.c.number
    start = numbered.c.start
    ends = (sa.func.min(number), sa.func.max(number), sa.func.arg_min(start, number), sa.func.arg_max(start, number))
    return [_Run(*run) for run in workspace.fetch(sa.select(*ends).group_by(numbered.c.run).order_by(ends[0]))]


# The bookmark


def _advanced(place: _Place, runs: Sequence[_Run], state: State) -> _Place:
    gaps = list(_unfilled(place.gaps, runs))
    high = place.high
    stamp = place.stamp
    for run in runs:
        if run.low > high + 1:  # the gap is no younger than the row after it, however late it is first seen
            gaps.append(Gap(high + 1, run.low - 1, min(run.first, state.now).isoformat(timespec="seconds")))
        if run.high > high:
            high = run.high
            stamp = run.last.isoformat()
    oldest = (state.now - _PATIENCE).isoformat(timespec="seconds")
    gaps = [gap for gap in gaps if gap.since >= oldest]
    if len(gaps) > _MANY_GAPS:  # a purge of recent rows leaves one beside every row that it spares
        gaps = [gap for gap in gaps if gap.high > state.purged_through]
    return _Place(high, stamp, gaps)


def _unfilled(gaps: Sequence[Gap], runs: Sequence[_Run]) -> Iterator[Gap]:
    """What is left of the gaps. Both lists are in order, and a run that starts in a gap ends in it."""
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
