"""The function from a key's observations, in date order, to its versions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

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
_NEXT = "dw__next"
_DUE = "dw__due"
_KEPT = "dw__kept"


def known(states: sa.FromClause, layout: Layout, column: Column) -> Expression:
    """Whether this observation, or an earlier one, carried the column."""
    return states.c.get(f"dw__known{layout.values.index(column)}", sa.true())


def _along(rows: sa.FromClause, value: Any) -> Expression:
    found: Expression = value.over(partition_by=rows.c[ID], order_by=rows.c[PLACE])
    return found


def _own(rows: sa.FromClause, *but: str) -> list[Expression]:
    return [column for column in rows.c if column.name not in but]


@dataclass(frozen=True)
class History:
    workspace: Workspace
    layout: Layout
    observations: sa.FromClause  # with PLACE, and before any took another's place
    states: sa.FromClause  # one for each observation that counts, with the last known value of each column
    silent: sa.FromClause

    @property
    def is_due(self) -> Expression:
        """Whether a state is past, or else the first: a key must have some values."""
        return self.states.c[_DUE]

    @property
    def ends(self) -> Expression:
        return (self.states.c[KIND] == DELETE) & self.states.c[AFTER_LIVE]

    class Ties(NamedTuple):
        """How to settle observations of one instant. Usually the later in ORDER counts, and failing that the new."""

        new_is_final: bool  # whatever their ORDER
        order_is_final: bool  # so an observation is dated no later than those that follow it
        one_row_an_instant: bool  # so a correction and an update cannot both stand

    @classmethod
    def of(cls, workspace: Workspace, layout: Layout, rows: sa.FromClause, now: datetime, ties: Ties) -> "History":
        said = rows.alias()
        is_said = sa.exists().where(said.c[ID] == rows.c[ID], said.c[AT] == rows.c[AT], said.c[KIND] != SILENT)
        silent = workspace.view(sa.select(rows.c[ID], rows.c[AT]).where(rows.c[KIND] == SILENT, ~is_said).distinct())
        at: Expression = rows.c[AT]
        if ties.order_is_final:
            later = func.min(at).over(partition_by=rows.c[ID], order_by=rows.c[ORDER].desc().nulls_last())
            at = sa.case((rows.c[ORDER].is_(None), at), else_=later)
        rows = workspace.view(sa.select(*_own(rows, AT), at.label(AT)).where(rows.c[KIND] != SILENT))
        turns = [rows.c[ORDER].nulls_first(), rows.c[NEW]]
        order = [rows.c[AT], rows.c[KIND] == CORRECTION, *(turns[::-1] if ties.new_is_final else turns)]
        place = func.row_number().over(partition_by=rows.c[ID], order_by=order)
        placed = workspace.keep(sa.select(rows, place.label(PLACE)))
        states = _states(workspace, layout, placed, now)
        tracked = {c.name: known(states, layout, c) for c in layout.of("type2", "type6")}
        return cls(workspace, layout, placed, number_runs(workspace, states, tracked), silent)

    def versions(self) -> sa.FromClause:
        """ID, RUN, the period and the attributes, but for the mini-dimension's key."""
        layout = self.layout
        states = self.states
        values = {c.name: latest(states.c[c.name], states.c[PLACE]) for c in layout.of("type2", "type6")}
        values |= {
            c.name: latest(states.c[c.name], -states.c[PLACE], known(states, layout, c)) for c in layout.of(PASSIVE)
        }
        values[SEQUENCE.name] = latest(states.c[ORDER], -states.c[PLACE])
        runs = periods(states, values, layout.open_end).subquery()
        select = sa.select(runs)
        joined = runs
        for rows in (*self._first_values(), *self._present_values()):
            select = select.add_columns(*_own(rows, ID))
            joined = joined.outerjoin(rows, rows.c[ID] == runs.c[ID])  # type: ignore[assignment]
        return self.workspace.keep(select.select_from(joined))

    def _first_values(self) -> list[sa.FromClause]:
        """Type 0. A row that is read again does not change it, unless its cursor shows it to be another row."""
        rows = self.observations
        columns = self.layout.of("type0")
        order = [rows.c[AT], rows.c[KIND] == CORRECTION, rows.c[ORDER].desc().nulls_last(), rows.c[NEW]]
        attempt = func.row_number().over(partition_by=rows.c[ID], order_by=order)
        seen = sa.select(rows, attempt.label("dw__turn")).subquery()
        first = (
            latest(seen.c[c.name], -seen.c.dw__turn, self.layout.carries(seen.c[MASK], c)).label(c.name)
            for c in columns
        )
        return [sa.select(seen.c[ID], *first).group_by(seen.c[ID]).subquery()] if columns else []

    def _present_values(self) -> list[sa.FromClause]:
        """Types 1, 3 and 6, which are the same in all of a key's versions."""
        layout = self.layout
        states = self.states
        if not layout.of("type1", "type3", "type6"):
            return []
        due = sa.select(states).where(is_live(states.c[KIND]), states.c[_DUE]).subquery()
        was_previous = []
        for i, column in enumerate(layout.of("type3")):
            # A value was once the present one if a true update, and not a correction, changed it.
            value = due.c[column.name]
            is_changed = _along(due, func.lead(value)).is_distinct_from(value)
            is_present = latest(value, due.c[PLACE]).over(partition_by=due.c[ID]).is_not_distinct_from(value)
            by_update = _along(due, func.lead(due.c[KIND])) != CORRECTION
            was_previous.append(
                (is_changed & by_update & ~is_present & known(due, layout, column)).label(f"{_KEPT}{i}")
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


def _states(workspace: Workspace, layout: Layout, rows: sa.FromClause, now: datetime) -> sa.FromClause:
    """Fill in what an observation did not carry, and keep the last of those that have one instant and kind."""
    masks = workspace.fetch(sa.select(rows.c[MASK]).where(is_live(rows.c[KIND])).distinct())
    carried = [layout.carried(mask) for (mask,) in masks]
    patchy = [column for column in layout.values if any(column.name not in names for names in carried)]
    slot = [rows.c[ID], rows.c[AT], rows.c[KIND] == CORRECTION]
    filled: dict[str, Expression] = {}
    if patchy:
        tests = {column.name: layout.carries(rows.c[MASK], column) for column in patchy}
        filled = {name: _along(rows, latest(rows.c[name], rows.c[PLACE], test)) for name, test in tests.items()}
        filled |= {f"dw__known{layout.values.index(c)}": _along(rows, func.bool_or(tests[c.name])) for c in patchy}
        in_slot = {name: func.bool_or(test).over(partition_by=slot) for name, test in tests.items()}
        mask = layout.mask_of({column.name: in_slot.get(column.name, sa.true()) for column in layout.values})
        filled[MASK] = sa.case((is_live(rows.c[KIND]), mask), else_="")
    whole = sa.select(*_own(rows, *filled), *(value.label(name) for name, value in filled.items())).subquery()

    def shares_slot(neighbour: Any) -> Expression:
        parts = (whole.c[AT], whole.c[KIND] == CORRECTION)
        return sa.and_(*(_along(whole, neighbour(part)).is_not_distinct_from(part) for part in parts))

    def differs(*values: Expression) -> Expression:
        return sa.or_(sa.false(), *(_along(whole, func.lag(value)).is_distinct_from(value) for value in values))

    # What is recalled of a type 1 column is its present value, from which an old row that is read again may differ.
    is_latest = func.coalesce(_along(whole, func.lead(whole.c[AT])) > now, True)
    different = differs(
        is_live(whole.c[KIND]), *(whole.c[c.name] for c in layout.of("type2", "type3", "type4", "type6"))
    )
    different |= differs(*(whole.c[c.name] for c in layout.of("type1"))) & (is_latest | ~shares_slot(func.lag))
    different = sa.case((is_live(whole.c[KIND]), different), else_=differs(is_live(whole.c[KIND])))
    judged = sa.select(whole, different.label(DIFFERENT), (~shares_slot(func.lead)).label(_KEPT)).subquery()
    kept = sa.select(*_own(judged, _KEPT)).where(judged.c[_KEPT]).subquery()
    live = is_live(kept.c[KIND])
    return workspace.keep(
        sa.select(
            kept,
            func.coalesce(_along(kept, func.lag(live)), False).label(AFTER_LIVE),
            _along(kept, func.lead(kept.c[AT])).label(_NEXT),
            ((kept.c[AT] <= now) | (_along(kept, func.count().filter(live)) == 1)).label(_DUE),
        )
    )


def number_runs(workspace: Workspace, states: sa.FromClause, tracked: Mapping[str, Expression]) -> sa.FromClause:
    """Add STARTS and RUN. `tracked` names the columns that make a version, each with the test of its being known."""
    flags = [f"dw__tracked{i}" for i in range(len(tracked))]
    tests = (test.label(flag) for flag, test in zip(flags, tracked.values(), strict=True))
    rows: sa.FromClause = workspace.view(sa.select(*_own(states, STARTS, RUN), *tests))
    rows = _numbered(workspace, rows, list(zip(tracked, flags, strict=True)), rows.c[KIND] != CORRECTION)
    if workspace.any(rows, rows.c[KIND] == CORRECTION):
        # A correction may leave its version just like a neighbour. So versions are compared again, as they ended up.
        run = [rows.c[ID], rows.c[RUN]]
        ended = {f"dw__ended{i}": name for i, name in enumerate([*tracked, *flags])}
        settled = (latest(rows.c[old], rows.c[PLACE]).over(partition_by=run).label(new) for new, old in ended.items())
        rows = workspace.view(sa.select(*_own(rows, STARTS, RUN), *settled))
        names = list(ended)
        flags = [*flags, *ended]
        rows = _numbered(workspace, rows, list(zip(names, names[len(tracked) :], strict=False)), sa.true())
    return workspace.view(sa.select(*_own(rows, *flags)))


def _numbered(
    workspace: Workspace, rows: sa.FromClause, tracked: Sequence[tuple[str, str]], may_start: Expression
) -> sa.FromClause:
    changes = (
        _along(rows, func.lag(rows.c[flag])) & _along(rows, func.lag(rows.c[name])).is_distinct_from(rows.c[name])
        for name, flag in tracked
    )
    starts = is_live(rows.c[KIND]) & (~rows.c[AFTER_LIVE] | (may_start & sa.or_(sa.false(), *changes)))
    marked = sa.select(rows, starts.label(STARTS)).subquery()
    run = _along(marked, func.count().filter(marked.c[STARTS] | (marked.c[KIND] == DELETE)))
    return workspace.keep(sa.select(marked, run.label(RUN)))


def periods(runs: sa.FromClause, aggregates: Mapping[str, Any], open_end: datetime) -> sa.Select[Any]:
    """A row for each live run."""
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


def together(earlier: sa.FromClause, news: sa.FromClause) -> sa.CompoundSelect[Any]:
    names = [column.name for column in earlier.c]
    return sa.union_all(
        sa.select(*(news.c[name] for name in (*names, NUMBER, EARLY)), sa.true().label(NEW)),
        sa.select(earlier, sa.null(), sa.null(), sa.false()),
    )
