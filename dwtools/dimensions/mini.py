"""Type 4: a table of the combinations of some columns' values, and a table of when each key had which."""

from dataclasses import dataclass
from decimal import Decimal
from itertools import pairwise

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core import types
from dwtools.core.types import Column
from dwtools.dialects import Expression, Rows, as_text, cast, latest, same
from dwtools.dimensions.history import PLACE, History, known, number_runs, periods
from dwtools.dimensions.layout import FROM, KEY, MINI, TO
from dwtools.dimensions.observations import ID, KIND, is_live
from dwtools.dimensions.tables import DimensionTables, Near
from dwtools.loading.changeset import Change, Need, rewrite

PROFILES = "{}_mini"
PERIODS = "{}_mini_history"


@dataclass(frozen=True)
class Mini:
    changes: list[Change]
    needs: list[Need]
    present: sa.FromClause  # ID, and the key of its present combination
    changed: sa.Select[tuple[int]]  # the IDs whose periods change


def band(value: Expression, edges: tuple[Decimal, ...]) -> Expression:
    """A band has its lower edge, and not its upper."""
    spelled = [format(edge, "f") for edge in edges]
    labels = [f"< {spelled[0]}", *(f"{low} to < {high}" for low, high in pairwise(spelled))]
    bands = ((value < edge, label) for edge, label in zip(edges, labels, strict=True))
    is_number = cast(value, types.TEXT) != "nan"
    return sa.case(*bands, (is_number, f">= {spelled[-1]}"))


def plan_mini(store: DimensionTables, history: History, keys: sa.FromClause, near: Near) -> Mini:
    workspace = store.workspace
    layout = store.layout
    states = history.states
    profiles = store.target.beside(PROFILES)
    link = store.target.beside(PERIODS)
    columns = []
    values = {}
    is_fresh = not store.dimension.design
    for column in layout.of("type4"):
        value = states.c[column.name]
        stored = profiles.columns.get(column.name)
        is_text = stored is not None and stored.type == types.TEXT and profiles.has_values(stored.name)
        if (edges := layout.bands[column.name]) or is_text:
            banded = cast(value, types.FLOAT) if column.type == types.UNKNOWN else value
            values[column.name] = band(banded, edges) if edges else as_text(value, column.type)
            column = Column(column.name, types.TEXT)
        columns.append(column)
    rows = workspace.view(sa.select(*(values.get(c.name, c).label(c.name) for c in states.c)))
    tracked = {column.name: known(rows, layout, column) for column in layout.of("type4")}
    runs = number_runs(workspace, rows, tracked)
    spans = workspace.keep(periods(runs, {n: latest(runs.c[n], runs.c[PLACE]) for n in tracked}, layout.open_end))
    present = workspace.keep(
        sa.select(runs.c[ID], *(latest(runs.c[n], runs.c[PLACE]).label(n) for n in tracked))
        .where(is_live(runs.c[KIND]), runs.c[history.is_due.name])
        .group_by(runs.c[ID])
    )

    stored_rows = profiles.snapshot(workspace, [KEY, *columns], None)
    parts = [stored_rows.c[name] for name in tracked]
    old = workspace.keep(sa.select(func.min(stored_rows.c[KEY.name]).label(KEY.name), *parts).group_by(*parts))
    used = sa.union(*(sa.select(*(table.c[name] for name in tracked)) for table in (spans, present))).subquery()
    last = int(workspace.scalar(sa.select(func.max(stored_rows.c[KEY.name]))) or 0)
    issued = (last + func.row_number().over(order_by=list(used.c))).label(KEY.name)
    added = workspace.keep(sa.select(issued, *used.c).where(~sa.exists().where(same(old, used, tracked))))
    both = workspace.view(sa.union_all(*(sa.select(t.c[KEY.name], *(t.c[n] for n in tracked)) for t in (old, added))))

    linked = (*layout.key, FROM, TO, MINI)
    mini_key = both.c[KEY.name].label(MINI.name)
    new = workspace.keep(
        sa.select(
            keys.c[ID], *(keys.c[c.name] for c in layout.key), spans.c[FROM.name], spans.c[TO.name], mini_key
        ).where(keys.c[ID] == spans.c[ID], same(spans, both, tracked))
    )
    before = link.snapshot(workspace, linked, near)
    was = workspace.keep(
        sa.select(keys.c[ID], *(before.c[c.name] for c in linked)).where(
            same(keys, before, layout.key), sa.literal(not is_fresh)
        )
    )
    changes = [Change.clear(workspace, link.name)] if is_fresh and link.rows else []
    if count := workspace.count(added):
        select = sa.select(*(added.c[c.name] for c in (KEY, *columns)))
        changes.append(Change("insert", profiles.name, Rows(workspace, select, (KEY, *columns)), expected=count))
    changes += rewrite(workspace, link.name, was, new, linked, len(layout.key) + 1)
    differing = sa.union_all(
        *(sa.select(a.c[ID]).where(~sa.exists().where(same(a, b, linked))) for a, b in ((was, new), (new, was)))
    )
    return Mini(
        changes,
        [Need(profiles, (KEY, *columns), added, [[KEY]]), Need(link, linked, new, [layout.key])],
        workspace.view(sa.select(present.c[ID], mini_key).where(same(present, both, tracked))),
        sa.select(differing.subquery()),
    )
