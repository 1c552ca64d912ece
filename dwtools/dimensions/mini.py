"""Type 4: a mini-dimension of *profiles*, the combinations of some columns' values, and when each key had which."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import pairwise

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core import types
from dwtools.core.types import Column
from dwtools.dialects import Expression, Rows, Workspace, as_text, cast, latest, same
from dwtools.dimensions.history import PLACE, History, is_known, number_runs, periods
from dwtools.dimensions.layout import FROM, KEY, MINI, TO
from dwtools.dimensions.observations import ID, KIND, is_live
from dwtools.dimensions.tables import DimensionTables, Near
from dwtools.loading.changeset import Change, Need, rewrite
from dwtools.loading.target import Target

PROFILES = "{}_mini"
PERIODS = "{}_mini_history"


@dataclass(frozen=True)
class MiniChanges:
    changes: Sequence[Change] = ()
    needs: Sequence[Need] = ()
    changed: Sequence[sa.Select[tuple[int]]] = ()  # the IDs whose periods change


def band(value: Expression, edges: tuple[Decimal, ...]) -> Expression:
    """Return the label of a value's band. A band includes its lower edge, and not its upper."""
    spelled = [format(edge, "f") for edge in edges]
    labels = [f"< {spelled[0]}", *(f"{low} to < {high}" for low, high in pairwise(spelled))]
    bands = ((value < edge, label) for edge, label in zip(edges, labels, strict=True))
    is_number = cast(value, types.TEXT) != "nan"
    return sa.case(*bands, (is_number, f">= {spelled[-1]}"))


def plan_mini(
    tables: DimensionTables, history: History, keys: sa.FromClause, near: Near
) -> tuple[sa.FromClause, MiniChanges]:
    """Return each ID with the key of its present profile, and the changes to the mini-dimension's two tables."""
    workspace = tables.workspace
    layout = tables.layout
    names = [column.name for column in layout.of("type4")]
    profile_table = tables.target.beside(PROFILES)
    period_table = tables.target.beside(PERIODS)

    states, columns = _banded_states(tables, history, profile_table)
    spans, present = _profile_periods(history, states)
    profiles, added = _assign_profile_keys(workspace, profile_table, columns, [spans, present])
    mini_key = profiles.c[KEY.name].label(MINI.name)
    select = sa.select(
        keys.c[ID], *(keys.c[c.name] for c in layout.key), spans.c[FROM.name], spans.c[TO.name], mini_key
    )
    new = workspace.keep(select.where(keys.c[ID] == spans.c[ID], same(spans, profiles, names)))
    period_columns = (*layout.key, FROM, TO, MINI)
    old = _stored_periods(tables, period_table, period_columns, keys, near)

    changes = []
    if period_table.rows and not tables.dimension.design:  # an earlier table of this name left them
        changes.append(Change.clear(workspace, period_table.name))
    if count := workspace.count(added):
        rows = Rows(workspace, sa.select(*(added.c[c.name] for c in (KEY, *columns))), (KEY, *columns))
        changes.append(Change("insert", profile_table.name, rows, expected=count))
    changes += rewrite(workspace, period_table.name, old, new, period_columns, len(layout.key) + 1)
    needs = [
        Need(profile_table, (KEY, *columns), added, [[KEY]]),
        Need(period_table, period_columns, new, [layout.key]),
    ]
    changed = sa.union_all(_ids_only_in(old, new, period_columns), _ids_only_in(new, old, period_columns))
    present_keys = workspace.view(sa.select(present.c[ID], mini_key).where(same(present, profiles, names)))
    return present_keys, MiniChanges(changes, needs, [sa.select(changed.subquery())])


def _banded_states(tables: DimensionTables, history: History, profiles: Target) -> tuple[sa.FromClause, list[Column]]:
    """Return a history's states with their type 4 values as the mini-dimension stores them, and those columns."""
    layout = tables.layout
    states = history.states
    columns = []
    texts = {}
    for column in layout.of("type4"):
        value = states.c[column.name]
        stored = profiles.columns.get(column.name)
        is_stored_as_text = stored is not None and stored.type == types.TEXT and profiles.has_values(stored.name)
        if edges := layout.bands[column.name]:
            number = cast(value, types.FLOAT) if column.type == types.UNKNOWN else value
            texts[column.name] = band(number, edges)
        elif is_stored_as_text:
            texts[column.name] = as_text(value, column.type)
        columns.append(Column(column.name, types.TEXT) if column.name in texts else column)
    return tables.workspace.view(sa.select(*(texts.get(c.name, c).label(c.name) for c in states.c))), columns


def _profile_periods(history: History, states: sa.FromClause) -> tuple[sa.FromClause, sa.FromClause]:
    """Return the periods in which each ID had one profile, and each ID's present profile."""
    workspace = history.workspace
    layout = history.layout
    tracked = {column.name: is_known(states, layout, column) for column in layout.of("type4")}
    runs = number_runs(workspace, states, tracked)
    profile = {name: latest(runs.c[name], runs.c[PLACE]) for name in tracked}
    spans = workspace.keep(periods(runs, profile, layout.open_end))
    present = workspace.keep(
        sa.select(runs.c[ID], *(value.label(name) for name, value in profile.items()))
        .where(is_live(runs.c[KIND]), runs.c[history.is_due.name])
        .group_by(runs.c[ID])
    )
    return spans, present


def _assign_profile_keys(
    workspace: Workspace, table: Target, columns: list[Column], users: Sequence[sa.FromClause]
) -> tuple[sa.FromClause, sa.FromClause]:
    """Return every profile with its key, and those of them that the `users` have and the table lacks."""
    names = [column.name for column in columns]
    stored = table.snapshot(workspace, [KEY, *columns], None)
    parts = [stored.c[name] for name in names]
    old = workspace.keep(sa.select(func.min(stored.c[KEY.name]).label(KEY.name), *parts).group_by(*parts))
    used = sa.union(*(sa.select(*(rows.c[name] for name in names)) for rows in users)).subquery()
    last_key = int(workspace.scalar(sa.select(func.max(stored.c[KEY.name]))) or 0)
    issued = (last_key + func.row_number().over(order_by=list(used.c))).label(KEY.name)
    added = workspace.keep(sa.select(issued, *used.c).where(~sa.exists().where(same(old, used, names))))
    selects = (sa.select(*(rows.c[name] for name in (KEY.name, *names))) for rows in (old, added))
    return workspace.view(sa.union_all(*selects)), added


def _stored_periods(
    tables: DimensionTables, table: Target, columns: Sequence[Column], keys: sa.FromClause, near: Near
) -> sa.FromClause:
    """Read the stored periods of some numbered keys. Before the dimension's first load it has none."""
    stored = table.snapshot(tables.workspace, columns, near)
    is_ours = sa.literal(bool(tables.dimension.design))
    select = sa.select(keys.c[ID], *(stored.c[column.name] for column in columns))
    return tables.workspace.keep(select.where(same(keys, stored, tables.layout.key), is_ours))


def _ids_only_in(rows: sa.FromClause, others: sa.FromClause, columns: Sequence[Column]) -> sa.Select[int]:
    return sa.select(rows.c[ID]).where(~sa.exists().where(same(rows, others, columns)))
