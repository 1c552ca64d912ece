"""From some keys' histories to the changes that make the dimension hold them."""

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
from dwtools.dimensions.layout import CURRENT, DURABLE, FROM, KEY, TO, covers
from dwtools.dimensions.observations import AT, DELETE, ID, KIND, NEW, ORDER
from dwtools.dimensions.tables import DimensionTables
from dwtools.loading.batch import STAMP
from dwtools.loading.changeset import ACTION, Change
from dwtools.loading.merge import AUDIT
from dwtools.tables.staged import NUMBER, REASON

_WAS = "dw__was"


def write(
    store: DimensionTables,
    load_id: int,
    action: Literal["insert", "update", "delete"],
    rows: sa.FromClause,
    columns: list[Column],
    *where: Expression,
) -> list[Change]:
    """A change to the versions that meet `where`, unless there are none."""
    audit: Any = load_id
    stamps, is_stamped = store.stamps, action != "delete" and FROM in columns  # a version that only ends keeps its own
    if stamps is not None and is_stamped:
        last = sa.select(func.arg_max(stamps.c[STAMP], stamps.c[AT]))
        last = last.where(same(stamps, rows, store.layout.key), stamps.c[AT] < rows.c[TO.name]).correlate(rows)
        audit = func.coalesce(last.scalar_subquery(), load_id)
    stamp = [cast(audit, types.INTEGER).label(AUDIT.name)] * is_stamped
    select = sa.select(*(rows.c[column.name] for column in columns), *stamp).where(*where)
    given = Rows(
        store.workspace, select.distinct() if action == "delete" else select, (*columns, *[AUDIT] * len(stamp))
    )
    count = store.workspace.count(rows, *where)
    return [Change(action, store.target.name, given, (KEY.name,), count)] if count else []


def with_keys(
    store: DimensionTables,
    versions: sa.FromClause,
    stored: sa.FromClause,
    keys: sa.FromClause,
    last_key: int,
    now: datetime,
) -> sa.FromClause:
    """The versions as rows of the table. Each takes the `dw_key` of the first stored one that falls to it, if any."""
    workspace = store.workspace
    layout = store.layout
    on = (stored.c[ID] == versions.c[ID]) & (stored.c[FROM.name] < versions.c[TO.name])
    heirs = (
        sa.select(versions.c[ID], versions.c[RUN], func.arg_min(stored.c[KEY.name], stored.c[FROM.name]).label(_WAS))
        .select_from(AsOf(stored, versions, on))
        .where(versions.c[FROM.name] < stored.c[TO.name])
        .group_by(versions.c[ID], versions.c[RUN])
        .subquery()
    )
    if (inferred := store.inferred) is not None:
        first = sa.select(versions.c[ID], func.min(versions.c[RUN]), func.min(inferred.c[KEY.name])).where(
            keys.c[ID] == versions.c[ID],
            same(keys, inferred, layout.key),
            versions.c[ID].not_in(sa.select(stored.c[ID])),
        )
        heirs = sa.union_all(sa.select(heirs), first.group_by(versions.c[ID])).subquery()
    order = [heirs.c[_WAS].is_not(None), versions.c[FROM.name], versions.c[ID]]
    given: dict[str, Expression] = {column.name: keys.c[column.name] for column in layout.key}
    given[KEY.name] = func.coalesce(heirs.c[_WAS], last_key + func.row_number().over(order_by=order))
    given[CURRENT.name] = covers(versions, now)
    rows = sa.select(
        versions.c[ID],
        versions.c[RUN],
        *(
            cast(given.get(c.name, versions.c.get(c.name, sa.null())), c.type).label(c.name)
            for c in dict.fromkeys([*layout.columns, *layout.values])
        ),
    ).select_from(versions.join(keys, keys.c[ID] == versions.c[ID]).outerjoin(heirs, same(heirs, versions, (ID, RUN))))
    if not layout.type7:
        return workspace.keep(rows)
    keyed = rows.subquery()
    had = sa.select(func.min(stored.c[DURABLE.name])).where(stored.c[ID] == keyed.c[ID]).scalar_subquery()
    durable = func.coalesce(had, func.min(keyed.c[KEY.name]).over(partition_by=keyed.c[ID]))
    return workspace.keep(sa.select(*(durable.label(c.name) if c.name == DURABLE.name else c for c in keyed.c)))


@dataclass(frozen=True)
class Revision:
    changes: list[Change]
    changed: sa.Select[tuple[int]]  # the IDs whose history changes
    overwrites: bool  # some stored version now says something else, or is gone


def revise(store: DimensionTables, new: sa.FromClause, stored: sa.FromClause, load_id: int) -> Revision:
    workspace = store.workspace
    layout = store.layout
    period = [TO, CURRENT]
    every = stored
    if (twice := workspace.repeated(stored, [KEY])) is not None:  # copies of a version make way for one
        stored = workspace.view(sa.select(stored).where(~sa.exists().where(same(twice, stored, [KEY]))))
    says_same = same(new, stored, [FROM, *layout.attributes])
    action = sa.case(
        (stored.c[KEY.name].is_(None), "insert"),
        (~says_same, "overwrite"),
        (~same(new, stored, [c for c in layout.columns if c not in period]) | stored.c[REASON].is_not(None), "update"),
        (~same(new, stored, [TO]), "close"),
        (~same(new, stored, [CURRENT]), "flag"),
    )
    rows = workspace.keep(
        sa.select(new.c[ID], *(new.c[c.name] for c in layout.columns), action.label(ACTION))
        .select_from(new.outerjoin(stored, new.c[KEY.name] == stored.c[KEY.name]))
        .where(action.is_not(None))
    )
    stays: Expression = sa.exists().where(new.c[KEY.name] == every.c[KEY.name])
    if twice is not None:
        stays &= ~sa.exists().where(same(twice, every, [KEY]))
    merged = workspace.keep(sa.select(every.c[ID], every.c[KEY.name]).where(every.c[KEY.name].is_not(None), ~stays))
    does = rows.c[ACTION]
    deleting = write(store, load_id, "delete", merged, [KEY])
    changes = [
        *deleting,
        *write(store, load_id, "update", rows, [KEY, *period], does.in_(["close", "flag"])),
        *write(store, load_id, "update", rows, layout.columns, does.in_(["overwrite", "update"])),
        *write(store, load_id, "insert", rows, layout.columns, does == "insert"),
    ]
    changed = sa.union_all(sa.select(rows.c[ID]).where(does != "flag"), sa.select(merged.c[ID])).subquery()
    return Revision(changes, sa.select(changed), bool(deleting) or workspace.any(rows, does == "overwrite"))


def fates(history: History, stored: sa.FromClause, changed: sa.FromClause) -> sa.FromClause:
    """NUMBER, EARLY and ACTION of each new observation that changed its key's history, or gave way to another."""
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
    """Whether a key's history changed by an observation that is not later than all the earlier ones."""
    rows = history.observations
    first_new = func.min(rows.c[AT]).filter(rows.c[NEW])
    last_old = func.max(rows.c[AT]).filter(~rows.c[NEW])
    late = sa.select(rows.c[ID]).where(rows.c[ID].in_(sa.select(changed.c[ID]))).group_by(rows.c[ID])
    return history.workspace.any(late.having(first_new <= last_old).subquery())
