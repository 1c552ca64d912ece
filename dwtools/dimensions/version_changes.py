"""From some keys' histories to the changes that make the dimension hold them."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.capture.window import EARLY
from dwtools.core import types
from dwtools.core.types import Column
from dwtools.dialects import AsOf, Expression, Rows, cast, same
from dwtools.dimensions.history import AFTER_LIVE, DIFFERENT, PLACE, RUN, History
from dwtools.dimensions.layout import CURRENT, DURABLE, FROM, KEY, TO, Layout, covers
from dwtools.dimensions.observations import AT, DELETE, ID, KIND, NEW, ORDER
from dwtools.dimensions.tables import DimensionTables
from dwtools.ledger.dimensions import Dimension
from dwtools.loading.batch import STAMP
from dwtools.loading.changeset import ACTION, Change, Need
from dwtools.loading.merge import AUDIT
from dwtools.tables.staged import NUMBER, REASON

_WAS = "dw__was"  # the `dw_key` that a version inherits


@dataclass(frozen=True)
class HistoryChanges:
    """Changes to a dimension's tables, and what they come to."""

    dimension: Dimension  # the ledger's record, once they are made
    changes: Sequence[Change] = ()
    needs: Sequence[Need] = ()
    touched: Sequence[sa.Select[Any, Any, str]] = ()  # NUMBER, EARLY and ACTION of the rows that cause them
    gained: int = 0  # keys that become live
    lost: int = 0  # keys that cease to be live
    strays: int = 0  # rows that are deleted because they have no `dw_key`
    restated: bool = False

    def then(self, later: "HistoryChanges") -> "HistoryChanges":
        """Return these changes followed by some later ones."""
        return HistoryChanges(
            dimension=later.dimension,
            changes=[*self.changes, *later.changes],
            needs=[*self.needs, *later.needs],
            touched=[*self.touched, *later.touched],
            gained=self.gained + later.gained,
            lost=self.lost + later.lost,
            strays=self.strays + later.strays,
            restated=self.restated or later.restated,
        )


def with_action(rows: sa.FromClause, action: Expression | str) -> sa.Select[Any, Any, str]:
    """Select the NUMBER and EARLY of some rows, with the ACTION that the load's result counts them under."""
    return sa.select(rows.c[NUMBER], rows.c[EARLY], sa.type_coerce(action, sa.Text).label(ACTION))


def write_versions(
    tables: DimensionTables,
    load_id: int,
    action: Literal["insert", "update", "delete"],
    rows: sa.FromClause,
    columns: list[Column],
    *where: Expression,
) -> list[Change]:
    """Return the change to the versions that meet `where`, or none if there are no such versions."""
    select = sa.select(*(rows.c[column.name] for column in columns)).where(*where)
    if action == "delete":
        select = select.distinct()
    elif FROM in columns:  # a version that only ends keeps its audit key
        select = select.add_columns(_audit_key(tables, rows, load_id))
        columns = [*columns, AUDIT]
    count = tables.workspace.count(rows, *where)
    if not count:
        return []
    return [Change(action, tables.target.name, Rows(tables.workspace, select, tuple(columns)), (KEY.name,), count)]


def _audit_key(tables: DimensionTables, versions: sa.FromClause, load_id: int) -> Expression:
    """Return a version's audit key: that of its last row if its key failed a screen, and otherwise the load's."""
    audit_key: Any = load_id
    stamps = tables.stamps
    if stamps is not None:
        last = sa.select(func.arg_max(stamps.c[STAMP], stamps.c[AT]))
        last = last.where(same(stamps, versions, tables.layout.key), stamps.c[AT] < versions.c[TO.name])
        audit_key = func.coalesce(last.correlate(versions).scalar_subquery(), load_id)
    return cast(audit_key, types.INTEGER).label(AUDIT.name)


def assign_keys(
    tables: DimensionTables,
    versions: sa.FromClause,
    stored: sa.FromClause,
    keys: sa.FromClause,
    inferred: sa.FromClause | None,
    last_key: int,
    now: datetime,
) -> sa.FromClause:
    """Return the versions as rows of the table. Each inherits a `dw_key` if it can, and otherwise gets a new one."""
    layout = tables.layout
    heirs = _inherited_keys(layout, versions, stored, keys, inferred)
    order = [heirs.c[_WAS].is_not(None), versions.c[FROM.name], versions.c[ID]]
    given: dict[str, Expression] = {column.name: keys.c[column.name] for column in layout.key}
    given[KEY.name] = func.coalesce(heirs.c[_WAS], last_key + func.row_number().over(order_by=order))
    given[CURRENT.name] = covers(versions, now)
    values = (
        cast(given.get(column.name, versions.c.get(column.name, sa.null())), column.type).label(column.name)
        for column in dict.fromkeys([*layout.columns, *layout.values])
    )
    joined = versions.join(keys, keys.c[ID] == versions.c[ID]).outerjoin(heirs, same(heirs, versions, (ID, RUN)))
    select = sa.select(versions.c[ID], versions.c[RUN], *values).select_from(joined)
    if layout.type7:
        select = _with_durable_keys(select.subquery(), stored)
    return tables.workspace.keep(select)


def _inherited_keys(
    layout: Layout, versions: sa.FromClause, stored: sa.FromClause, keys: sa.FromClause, inferred: sa.FromClause | None
) -> sa.FromClause:
    """Return the ID and RUN of each version that inherits a `dw_key`, with that key.

    A version inherits from the first stored one that falls to it. A new key's first inherits from an inferred member.
    """
    on = (stored.c[ID] == versions.c[ID]) & (stored.c[FROM.name] < versions.c[TO.name])
    heirs = (
        sa.select(versions.c[ID], versions.c[RUN], func.arg_min(stored.c[KEY.name], stored.c[FROM.name]).label(_WAS))
        .select_from(AsOf(stored, versions, on))
        .where(versions.c[FROM.name] < stored.c[TO.name])
        .group_by(versions.c[ID], versions.c[RUN])
        .subquery()
    )
    if inferred is None:
        return heirs
    first = sa.select(versions.c[ID], func.min(versions.c[RUN]), func.min(inferred.c[KEY.name])).where(
        keys.c[ID] == versions.c[ID],
        same(keys, inferred, layout.key),
        versions.c[ID].not_in(sa.select(stored.c[ID])),
    )
    return sa.union_all(sa.select(heirs), first.group_by(versions.c[ID])).subquery()


def _with_durable_keys(versions: sa.FromClause, stored: sa.FromClause) -> sa.Select[Any]:
    """Select the versions with the durable key that their key has had, or else with its least `dw_key`."""
    had = sa.select(func.min(stored.c[DURABLE.name])).where(stored.c[ID] == versions.c[ID]).scalar_subquery()
    durable = func.coalesce(had, func.min(versions.c[KEY.name]).over(partition_by=versions.c[ID]))
    return sa.select(*(durable.label(c.name) if c.name == DURABLE.name else c for c in versions.c))


@dataclass(frozen=True)
class VersionDifference:
    changes: list[Change]
    changed: sa.Select[tuple[int]]  # the IDs whose history changes
    overwrites: bool  # some stored version now says something else, or is gone


def diff_versions(
    tables: DimensionTables, new: sa.FromClause, stored: sa.FromClause, load_id: int
) -> VersionDifference:
    """Return the changes that turn some keys' `stored` versions into their `new` ones."""
    workspace = tables.workspace
    layout = tables.layout
    period = [TO, CURRENT]
    every = stored
    if (twice := workspace.repeated(stored, [KEY])) is not None:  # copies of a version make way for one
        stored = workspace.view(sa.select(stored).where(~sa.exists().where(same(twice, stored, [KEY]))))
    says_same = same(new, stored, [FROM, *layout.attributes])
    needed = sa.case(
        (stored.c[KEY.name].is_(None), "insert"),
        (~says_same, "overwrite"),
        (~same(new, stored, [c for c in layout.columns if c not in period]) | stored.c[REASON].is_not(None), "update"),
        (~same(new, stored, [TO]), "close"),
        (~same(new, stored, [CURRENT]), "flag"),
    )
    rows = workspace.keep(
        sa.select(new.c[ID], *(new.c[c.name] for c in layout.columns), needed.label(ACTION))
        .select_from(new.outerjoin(stored, new.c[KEY.name] == stored.c[KEY.name]))
        .where(needed.is_not(None))
    )
    stays: Expression = sa.exists().where(new.c[KEY.name] == every.c[KEY.name])
    if twice is not None:
        stays &= ~sa.exists().where(same(twice, every, [KEY]))
    merged = workspace.keep(sa.select(every.c[ID], every.c[KEY.name]).where(every.c[KEY.name].is_not(None), ~stays))
    action = rows.c[ACTION]
    deleting = write_versions(tables, load_id, "delete", merged, [KEY])
    changes = [
        *deleting,
        *write_versions(tables, load_id, "update", rows, [KEY, *period], action.in_(["close", "flag"])),
        *write_versions(tables, load_id, "update", rows, layout.columns, action.in_(["overwrite", "update"])),
        *write_versions(tables, load_id, "insert", rows, layout.columns, action == "insert"),
    ]
    changed = sa.union_all(sa.select(rows.c[ID]).where(action != "flag"), sa.select(merged.c[ID])).subquery()
    return VersionDifference(changes, sa.select(changed), bool(deleting) or workspace.any(rows, action == "overwrite"))


def touched_rows(history: History, stored: sa.FromClause, changed: sa.FromClause) -> sa.FromClause:
    """Return NUMBER, EARLY and ACTION of each incoming observation that changed history, or gave way to another."""
    states = history.states
    rows = history.observations
    on = (states.c[ID] == stored.c[ID]) & (states.c[AT] >= stored.c[FROM.name])
    was_live = states.c[AFTER_LIVE] | func.coalesce(states.c[AT] < stored.c[TO.name], False)
    action = sa.case(
        (states.c[KIND] == DELETE, sa.case((was_live & states.c[DIFFERENT], "delete"))),
        (~was_live, "insert"),
        (states.c[DIFFERENT], "update"),
    )
    counted = (
        sa.select(states.c[NUMBER], states.c[EARLY], action.label(ACTION))
        .select_from(AsOf(states, stored, on))
        .where(states.c[NEW], states.c[ID].in_(sa.select(changed.c[ID])), action.is_not(None))
    )
    gave_way = sa.select(rows.c[NUMBER], rows.c[EARLY], sa.literal("stale")).where(
        rows.c[NEW],
        rows.c[NUMBER].is_not(None),
        rows.c[ORDER].is_not(None),
        ~sa.exists().where(same(states, rows, (ID, PLACE))),
    )
    both = sa.union_all(counted, gave_way).subquery()
    # One row can make two observations: at its own date, and now.
    first = func.row_number().over(partition_by=both.c[NUMBER], order_by=both.c[ACTION])
    ranked = sa.select(both, first.label(PLACE)).subquery()
    once = sa.select(*(ranked.c[name] for name in (NUMBER, EARLY, ACTION)))
    return history.workspace.keep(once.where((ranked.c[PLACE] == 1) | ranked.c[NUMBER].is_(None)))


def is_spliced(history: History, changed: sa.FromClause) -> bool:
    """Return whether a key's history changed by an observation that is not later than all the earlier ones."""
    rows = history.observations
    first_new = func.min(rows.c[AT]).filter(rows.c[NEW])
    last_old = func.max(rows.c[AT]).filter(~rows.c[NEW])
    late = sa.select(rows.c[ID]).where(rows.c[ID].in_(sa.select(changed.c[ID]))).group_by(rows.c[ID])
    return history.workspace.any(late.having(first_new <= last_old).subquery())
