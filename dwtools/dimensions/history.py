"""The function from a key's observations, in date order, to its versions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.capture.feed import SEQUENCE
from dwtools.capture.window import EARLY
from dwtools.core.types import Column
from dwtools.dialects import Expression, Workspace, latest
from dwtools.dimensions.layout import FROM, PASSIVE, TO, Layout, current_of, previous_of
from dwtools.dimensions.observations import AT, CORRECTION, DELETE, ID, KIND, MASK, NEW, ORDER, SILENT, is_live
from dwtools.tables.staged import NUMBER

PLACE = "dw__place"  # among the observations of its key
STARTS = "dw__starts"  # it opens a version
RUN = "dw__run"  # numbers the key's versions, and the gaps between them
AFTER_LIVE = "dw__after_live"  # the key was live just before
DIFFERENT = "dw__different"  # from the observation before, which may be the one whose place it took
_NEXT = "dw__next"  # the instant of the key's next state
_DUE = "dw__due"
_KNOWN = "dw__known{}"  # by a column's position. It is there only if some observation lacks that column.
_KEPT = "dw__kept"


def is_known(states: sa.FromClause, layout: Layout, column: Column) -> Expression:
    """Return whether an observation, or an earlier one of its key, carried a column."""
    return states.c.get(_KNOWN.format(layout.values.index(column)), sa.true())


def _over_key(rows: sa.FromClause, value: Any) -> Expression:
    """Return a window function over a key's observations, in order."""
    found: Expression = value.over(partition_by=rows.c[ID], order_by=rows.c[PLACE])
    return found


def _columns_except(rows: sa.FromClause, *but: str) -> list[Expression]:
    return [column for column in rows.c if column.name not in but]


@dataclass(frozen=True)
class Ties:
    """How to settle observations of one instant. Usually the later in ORDER counts, and failing that the incoming."""

    new_is_final: bool  # the incoming one counts, whatever their ORDER
    order_is_final: bool  # so an observation is dated no later than those that follow it
    one_row_an_instant: bool  # so a correction and an update cannot both stand


@dataclass(frozen=True)
class History:
    """Some keys' observations in order, from which their versions follow. `build_history` makes one."""

    workspace: Workspace
    layout: Layout
    observations: sa.FromClause  # with PLACE, and before any took another's place
    states: sa.FromClause  # one for each observation that counts, with the last known value of each column
    silent: sa.FromClause  # the ID and AT of each snapshot that lacked a key, without saying that it was gone

    @property
    def is_due(self) -> Expression:
        """Whether a state is past, or else the first: a key must have some values."""
        return self.states.c[_DUE]

    @property
    def ends(self) -> Expression:
        """Whether a state is a delete that ends a version."""
        return (self.states.c[KIND] == DELETE) & self.states.c[AFTER_LIVE]

    def versions(self) -> sa.FromClause:
        """Return each version's ID, RUN, period and attributes, but for the mini-dimension's key."""
        layout = self.layout
        states = self.states
        values = {c.name: latest(states.c[c.name], states.c[PLACE]) for c in layout.of("type2", "type6")}
        values |= {
            c.name: latest(states.c[c.name], -states.c[PLACE], is_known(states, layout, c)) for c in layout.of(PASSIVE)
        }
        values[SEQUENCE.name] = latest(states.c[ORDER], -states.c[PLACE])
        runs = periods(states, values, layout.open_end).subquery()
        select = sa.select(runs)
        joined = runs
        for rows in (*self._first_values(), *self._present_values()):
            select = select.add_columns(*_columns_except(rows, ID))
            joined = joined.outerjoin(rows, rows.c[ID] == runs.c[ID])  # type: ignore[assignment]
        return self.workspace.keep(select.select_from(joined))

    def _first_values(self) -> list[sa.FromClause]:
        """Return each ID's type 0 values, if there are such columns.

        A row that is read again does not change them, unless its cursor shows it to be another row.
        """
        rows = self.observations
        columns = self.layout.of("type0")
        order = [rows.c[AT], rows.c[KIND] == CORRECTION, rows.c[ORDER].desc().nulls_last(), rows.c[NEW]]
        rank = func.row_number().over(partition_by=rows.c[ID], order_by=order)
        seen = sa.select(rows, rank.label("dw__rank")).subquery()
        first = (
            latest(seen.c[c.name], -seen.c.dw__rank, self.layout.carries(seen.c[MASK], c)).label(c.name)
            for c in columns
        )
        return [sa.select(seen.c[ID], *first).group_by(seen.c[ID]).subquery()] if columns else []

    def _present_values(self) -> list[sa.FromClause]:
        """Return each ID's values of types 1, 3 and 6, if there are such columns. All its versions share them."""
        layout = self.layout
        states = self.states
        if not layout.of("type1", "type3", "type6"):
            return []
        due = sa.select(states).where(is_live(states.c[KIND]), states.c[_DUE]).subquery()
        was_previous = []
        for i, column in enumerate(layout.of("type3")):
            # A value was once the present one if a true update, and not a correction, changed it.
            value = due.c[column.name]
            is_changed = _over_key(due, func.lead(value)).is_distinct_from(value)
            is_present = latest(value, due.c[PLACE]).over(partition_by=due.c[ID]).is_not_distinct_from(value)
            by_update = _over_key(due, func.lead(due.c[KIND])) != CORRECTION
            was_previous.append(
                (is_changed & by_update & ~is_present & is_known(due, layout, column)).label(f"{_KEPT}{i}")
            )
        rows = sa.select(due, *was_previous).subquery()

        def last(column: Column, *where: Expression) -> Any:
            return latest(rows.c[column.name], rows.c[PLACE], *where)

        present = sa.select(
            rows.c[ID],
            *(last(c).label(c.name) for c in layout.of("type1", "type3")),
            *(last(c).label(current_of(c).name) for c in layout.of("type6")),
            *(last(c, rows.c[f"{_KEPT}{i}"]).label(previous_of(c).name) for i, c in enumerate(layout.of("type3"))),
        )
        return [present.group_by(rows.c[ID]).subquery()]


def build_history(workspace: Workspace, layout: Layout, rows: sa.FromClause, now: datetime, ties: Ties) -> History:
    """Return the history that some keys' observations come to. What is dated after `now` is postdated."""
    silent = _silences(workspace, rows)
    ordered = in_order(workspace, rows, ties)
    filled = _fill_in_lacked_values(workspace, layout, ordered)
    states = _states(workspace, _last_of_each_instant(layout, filled, now), now)
    tracked = {column.name: is_known(states, layout, column) for column in layout.of("type2", "type6")}
    return History(workspace, layout, ordered, number_runs(workspace, states, tracked), silent)


def _silences(workspace: Workspace, rows: sa.FromClause) -> sa.FromClause:
    """Return the ID and AT of the SILENT observations, unless another of that instant says something."""
    others = rows.alias()
    is_said = sa.exists().where(others.c[ID] == rows.c[ID], others.c[AT] == rows.c[AT], others.c[KIND] != SILENT)
    return workspace.view(sa.select(rows.c[ID], rows.c[AT]).where(rows.c[KIND] == SILENT, ~is_said).distinct())


def in_order(workspace: Workspace, rows: sa.FromClause, ties: Ties) -> sa.FromClause:
    """Return the observations that say something, each with its PLACE."""
    at: Expression = rows.c[AT]
    if ties.order_is_final:
        no_later = func.min(at).over(partition_by=rows.c[ID], order_by=rows.c[ORDER].desc().nulls_last())
        at = sa.case((rows.c[ORDER].is_(None), at), else_=no_later)
    rows = workspace.view(sa.select(*_columns_except(rows, AT), at.label(AT)).where(rows.c[KIND] != SILENT))

    tie_breakers = [rows.c[ORDER].nulls_first(), rows.c[NEW]]
    if ties.new_is_final:
        tie_breakers.reverse()
    order = [rows.c[AT], rows.c[KIND] == CORRECTION, *tie_breakers]
    place = func.row_number().over(partition_by=rows.c[ID], order_by=order)
    return workspace.keep(sa.select(rows, place.label(PLACE)))


def _fill_in_lacked_values(workspace: Workspace, layout: Layout, rows: sa.FromClause) -> sa.FromClause:
    """Give each observation the last known value of every column that it did not carry."""
    masks = workspace.fetch(sa.select(rows.c[MASK]).where(is_live(rows.c[KIND])).distinct())
    carried = [layout.carried(mask) for (mask,) in masks]
    lacked = [column for column in layout.values if any(column.name not in names for names in carried)]
    if not lacked:
        return sa.select(*rows.c).subquery()

    carries = {column.name: layout.carries(rows.c[MASK], column) for column in lacked}
    filled = {name: _over_key(rows, latest(rows.c[name], rows.c[PLACE], test)) for name, test in carries.items()}
    for column in lacked:
        filled[_KNOWN.format(layout.values.index(column))] = _over_key(rows, func.bool_or(carries[column.name]))

    # Only the last observation of an instant is kept, so it stands for all that they carried.
    instant = [rows.c[ID], rows.c[AT], rows.c[KIND] == CORRECTION]
    carried_then = {name: func.bool_or(test).over(partition_by=instant) for name, test in carries.items()}
    mask = layout.mask_of({column.name: carried_then.get(column.name, sa.true()) for column in layout.values})
    filled[MASK] = sa.case((is_live(rows.c[KIND]), mask), else_="")
    return sa.select(*_columns_except(rows, *filled), *(value.label(name) for name, value in filled.items())).subquery()


def _last_of_each_instant(layout: Layout, rows: sa.FromClause, now: datetime) -> sa.FromClause:
    """Return the last update or delete, and the last correction, of each key and instant. Each gets DIFFERENT."""
    live = is_live(rows.c[KIND])

    def shares_instant_with(neighbour: Any) -> Expression:
        parts = (rows.c[AT], rows.c[KIND] == CORRECTION)
        return sa.and_(*(_over_key(rows, neighbour(part)).is_not_distinct_from(part) for part in parts))

    def differs(*values: Expression) -> Expression:
        return sa.or_(sa.false(), *(_over_key(rows, func.lag(value)).is_distinct_from(value) for value in values))

    different = differs(live, *(rows.c[column.name] for column in layout.of("type2", "type3", "type4", "type6")))
    # Only the present value of a type 1 column is stored, from which an old row that is read again may differ.
    is_latest = func.coalesce(_over_key(rows, func.lead(rows.c[AT])) > now, True)
    type1_differs = differs(*(rows.c[column.name] for column in layout.of("type1")))
    different |= type1_differs & (is_latest | ~shares_instant_with(func.lag))
    different = sa.case((live, different), else_=differs(is_live(rows.c[KIND])))

    is_last = ~shares_instant_with(func.lead)
    judged = sa.select(rows, different.label(DIFFERENT), is_last.label(_KEPT)).subquery()
    return sa.select(*_columns_except(judged, _KEPT)).where(judged.c[_KEPT]).subquery()


def _states(workspace: Workspace, rows: sa.FromClause, now: datetime) -> sa.FromClause:
    """Return the observations that count, each with AFTER_LIVE, the instant of the next, and whether it is due."""
    live = is_live(rows.c[KIND])
    is_first = _over_key(rows, func.count().filter(live)) == 1
    return workspace.keep(
        sa.select(
            rows,
            func.coalesce(_over_key(rows, func.lag(live)), False).label(AFTER_LIVE),
            _over_key(rows, func.lead(rows.c[AT])).label(_NEXT),
            ((rows.c[AT] <= now) | is_first).label(_DUE),
        )
    )


def number_runs(workspace: Workspace, states: sa.FromClause, tracked: Mapping[str, Expression]) -> sa.FromClause:
    """Add STARTS and RUN. `tracked` names the columns that make a version, each with the test of its being known."""
    flags = [f"dw__tracked{i}" for i in range(len(tracked))]
    tests = (test.label(flag) for flag, test in zip(flags, tracked.values(), strict=True))
    rows: sa.FromClause = workspace.view(sa.select(*_columns_except(states, STARTS, RUN), *tests))
    rows = _numbered(workspace, rows, list(zip(tracked, flags, strict=True)), rows.c[KIND] != CORRECTION)
    if workspace.any(rows, rows.c[KIND] == CORRECTION):
        # A correction may leave its version just like a neighbour. So versions are compared again, as they ended up.
        run = [rows.c[ID], rows.c[RUN]]
        ended = {f"dw__ended{i}": name for i, name in enumerate([*tracked, *flags])}
        settled = (latest(rows.c[old], rows.c[PLACE]).over(partition_by=run).label(new) for new, old in ended.items())
        rows = workspace.view(sa.select(*_columns_except(rows, STARTS, RUN), *settled))
        names = list(ended)
        flags = [*flags, *ended]
        rows = _numbered(workspace, rows, list(zip(names, names[len(tracked) :], strict=False)), sa.true())
    return workspace.view(sa.select(*_columns_except(rows, *flags)))


def _numbered(
    workspace: Workspace, rows: sa.FromClause, tracked: Sequence[tuple[str, str]], may_start: Expression
) -> sa.FromClause:
    """Add STARTS and RUN. `tracked` pairs each column that makes a version with the flag of its being known."""
    changes = (
        _over_key(rows, func.lag(rows.c[flag])) & _over_key(rows, func.lag(rows.c[name])).is_distinct_from(rows.c[name])
        for name, flag in tracked
    )
    starts = is_live(rows.c[KIND]) & (~rows.c[AFTER_LIVE] | (may_start & sa.or_(sa.false(), *changes)))
    marked = sa.select(rows, starts.label(STARTS)).subquery()
    run = _over_key(marked, func.count().filter(marked.c[STARTS] | (marked.c[KIND] == DELETE)))
    return workspace.keep(sa.select(marked, run.label(RUN)))


def periods(runs: sa.FromClause, aggregates: Mapping[str, Any], open_end: datetime) -> sa.Select[Any]:
    """Select a row for each live run, with its period and some `aggregates` of its states."""
    return (
        sa.select(
            runs.c[ID],
            runs.c[RUN],
            func.min(runs.c[AT]).label(FROM.name),
            func.max(func.coalesce(runs.c[_NEXT], open_end)).label(TO.name),
            *(value.label(name) for name, value in aggregates.items()),
        )
        .where(is_live(runs.c[KIND]))
        .group_by(runs.c[ID], runs.c[RUN])
    )


def combine(earlier: sa.FromClause, incoming: sa.FromClause) -> sa.CompoundSelect[Any]:
    """Select the earlier and the incoming observations as one table, in which NEW marks the incoming."""
    names = [column.name for column in earlier.c]
    return sa.union_all(
        sa.select(*(incoming.c[name] for name in (*names, NUMBER, EARLY)), sa.true().label(NEW)),
        sa.select(earlier, sa.null(), sa.null(), sa.false()),
    )
