"""The quick way to change history, for an observation that follows all others of its key.

It opens a version, closes one, or both. That needs only the key's open version, and none of its earlier observations.
"""

from dataclasses import replace
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.capture.feed import SEQUENCE
from dwtools.capture.window import EARLY
from dwtools.dialects import Expression, Rows, cast, same
from dwtools.dimensions.layout import CURRENT, DURABLE, FROM, KEY, PASSIVE, TO, Layout, current_of
from dwtools.dimensions.observations import AT, DELETE, KIND, MASK, ORDER, UPDATE
from dwtools.dimensions.tables import DimensionTables
from dwtools.dimensions.version_changes import HistoryChanges, with_action, write_versions
from dwtools.ledger.dimensions import Dimension
from dwtools.loading.changeset import ACTION, Change
from dwtools.tables.staged import NUMBER, REASON

_CLOSES = "dw__closes"  # the `dw_key` of the version that ends
_NEW = "dw__new{}"  # a column of the version that starts, by its position


def can_append(tables: DimensionTables, after: Dimension) -> bool:
    """Return whether any of this load's observations may simply be appended.

    None may if an observation can wait for its date or give way to another, or if a new version needs a value that
    only the table of observations has.
    """
    before = tables.dimension
    layout = tables.layout
    if before.latest is not None:
        has_postdated = before.settled_at is None or before.latest > before.settled_at
        if has_postdated or layout.keeps_sequence:
            return False
    if layout.of("type4"):
        return False
    return {column.name for column in layout.of(PASSIVE)} <= layout.carried(_batch_mask(after))


def append_versions(
    tables: DimensionTables, incoming: sa.FromClause, after: Dimension, load_id: int, excluded: list[sa.FromClause]
) -> tuple[HistoryChanges, sa.FromClause]:
    """Return the changes for the observations that can be appended, and the other observations.

    `excluded` have the keys whose history is rebuilt anyway.
    """
    workspace = tables.workspace
    rows = _decide_actions(tables, incoming, after, excluded)
    action = rows.c[ACTION]
    counts = dict(workspace.fetch(sa.select(action, func.count()).group_by(action)))
    inserted = counts.get("insert", 0)
    opened = inserted + counts.get("update", 0)

    changes = _write(tables, rows, after.last_key, load_id)
    touched = workspace.view(sa.select(rows.c[NUMBER], rows.c[EARLY], action).where(action.is_not(None)))
    others = workspace.keep(sa.select(*(rows.c[column.name] for column in incoming.c)).where(action.is_(None)))
    appended = HistoryChanges(
        dimension=replace(after, last_key=after.last_key + opened),
        changes=changes,
        touched=[with_action(touched, touched.c[ACTION])],
        gained=inserted,
        lost=counts.get("delete", 0),
    )
    return appended, others


def _batch_mask(after: Dimension) -> str:
    """Return the mask of the columns that this load's batch has."""
    _, mask = after.masks[-1]
    return mask


def _decide_actions(
    tables: DimensionTables, incoming: sa.FromClause, after: Dimension, excluded: list[sa.FromClause]
) -> sa.FromClause:
    """Return each observation with the version that it opens, the one that it closes, and its ACTION if it has one."""
    workspace = tables.workspace
    is_last = _is_last_of_its_key(tables, incoming, after, excluded)
    is_update = (incoming.c[KIND] == UPDATE) & (incoming.c[MASK] == _batch_mask(after))
    values = _first_version(tables.layout, incoming, is_update)
    joined = incoming
    if tables.target.rows:
        joined, differing = _next_version(tables, incoming, after, is_update, values)
        values |= differing
    select = sa.select(
        *(cast(values.get(c.name), c.type).label(_NEW.format(i)) for i, c in enumerate(tables.layout.columns)),
        incoming,
        values[_CLOSES].label(_CLOSES),
        sa.case((is_last, values[ACTION])).label(ACTION),
    ).select_from(joined)
    return workspace.keep(select) if tables.target.rows else workspace.view(select)  # a first load copies nothing


def _is_last_of_its_key(
    tables: DimensionTables, incoming: sa.FromClause, after: Dimension, excluded: list[sa.FromClause]
) -> Expression:
    """Return whether an observation is its key's only one in this load, is due, and follows all that is stored."""
    key = tables.layout.key
    twice = tables.workspace.repeated(incoming, key)
    if twice is not None:
        excluded = [*excluded, twice]
    tests = [incoming.c[AT] <= after.settled_at]
    tests += [~sa.exists().where(same(rows, incoming, key)) for rows in excluded]
    if tables.dimension.latest:
        tests.append(incoming.c[AT] > tables.dimension.latest)
    return sa.and_(*tests)


def _first_version(layout: Layout, incoming: sa.FromClause, is_update: Expression) -> dict[str, Any]:
    """Return the columns of the version that an observation opens if its key is new, with ACTION and _CLOSES."""
    values: dict[str, Any] = dict(incoming.c.items())
    values |= {current_of(column).name: incoming.c[column.name] for column in layout.of("type6")}
    return values | {
        FROM.name: incoming.c[AT],
        TO.name: layout.open_end,
        CURRENT.name: True,
        SEQUENCE.name: incoming.c[ORDER],
        ACTION: sa.case((is_update, "insert")),
        _CLOSES: sa.null(),
    }


def _next_version(
    tables: DimensionTables, incoming: sa.FromClause, after: Dimension, is_update: Expression, first: dict[str, Any]
) -> tuple[sa.FromClause, dict[str, Any]]:
    """Return the observations joined to their keys' open versions, and what then differs from a `first` version."""
    layout = tables.layout
    key = layout.key
    stored, old = _read_open_versions(tables, incoming)
    changes_only_type2 = _changes_only_type2(layout, incoming, old, after)
    is_open = old.c[KEY.name].is_not(None)
    action = sa.case(
        (is_update & ~sa.exists().where(same(stored, incoming, key)), "insert"),
        (is_open & is_update & changes_only_type2, "update"),
        (is_open & (incoming.c[KIND] == DELETE), "delete"),
    )

    carried = layout.carried(_batch_mask(after))
    given = [column for column in layout.of("type2", PASSIVE) if column.name in carried]
    inherited = [column.name for column in layout.attributes if column not in given]
    if layout.type7:
        inherited.append(DURABLE.name)
    values = {name: sa.case((is_open, old.c[name]), else_=first.get(name)) for name in inherited}
    return incoming.outerjoin(old, same(incoming, old, key)), values | {ACTION: action, _CLOSES: old.c[KEY.name]}


def _read_open_versions(tables: DimensionTables, incoming: sa.FromClause) -> tuple[sa.FromClause, sa.FromClause]:
    """Return all versions of the incoming keys, and the open version of each key that has just one, and can read it."""
    workspace = tables.workspace
    key = tables.layout.key
    found = tables.versions(Rows(workspace, sa.select(*(incoming.c[column.name] for column in key)), key))
    stored = workspace.keep(sa.select(found).where(sa.exists().where(same(found, incoming, key))))
    is_open = stored.c[TO.name] == tables.layout.open_end
    open_versions = workspace.view(sa.select(stored).where(is_open, stored.c[REASON].is_(None)))
    twice = workspace.repeated(open_versions, key)
    if twice is not None:
        is_repeated = sa.exists().where(same(twice, open_versions, key))
        open_versions = workspace.view(sa.select(open_versions).where(~is_repeated))
    return stored, open_versions


def _changes_only_type2(layout: Layout, incoming: sa.FromClause, old: sa.FromClause, after: Dimension) -> Expression:
    """Return whether an observation starts a version, and changes no column that all versions share."""
    carried = layout.carried(_batch_mask(after))
    always = layout.carried(after.always or "")
    # A column that some observation lacked may be NULL only because it is unknown.
    versioned = [column for column in layout.of("type2") if column.name in always]
    shared = layout.of("type1", "type3", "type6")
    shared += [column for column in layout.of("type0") if column.name not in always]
    return ~same(incoming, old, versioned) & same(incoming, old, [c for c in shared if c.name in carried])


def _write(tables: DimensionTables, rows: sa.FromClause, last_key: int, load_id: int) -> list[Change]:
    """Return the changes that close the old versions and open the new ones."""
    columns = tables.layout.columns
    action = rows.c[ACTION]
    closing = sa.select(
        rows.c[_CLOSES].label(KEY.name), rows.c[AT].label(TO.name), sa.false().label(CURRENT.name)
    ).where(action.in_(["update", "delete"]))

    issued = last_key + func.row_number().over()
    new: dict[str, Expression] = {column.name: rows.c[_NEW.format(i)] for i, column in enumerate(columns)}
    new[KEY.name] = issued
    new[DURABLE.name] = func.coalesce(new.get(DURABLE.name), issued)
    opening = sa.select(*(value.label(name) for name, value in new.items())).where(action.in_(["insert", "update"]))
    return [
        *write_versions(tables, load_id, "update", closing.subquery(), [KEY, TO, CURRENT]),
        *write_versions(tables, load_id, "insert", opening.subquery(), columns),
    ]
