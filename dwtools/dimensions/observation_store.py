"""How observations are stored: compacted on the way in, and expanded on the way out.

Most are implied, and so take no room. A version's start implies the observation that opened it, and its end a delete.
A recorded snapshot implies that each key was as last observed: the same row again, or else absent. Only the rest are
stored, each with just the values in which it differs from the version valid at the time.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import pyarrow as pa
import sqlalchemy as sa
from sqlalchemy import func

from dwtools.capture.feed import SEQUENCE
from dwtools.core import types
from dwtools.core.types import Column, Kind
from dwtools.dialects import AsOf, Expression, Workspace, as_text, cast, json_of
from dwtools.dimensions.history import RUN, STARTS, History, is_known
from dwtools.dimensions.layout import FROM, KEY, TO
from dwtools.dimensions.observations import AT, CORRECTION, DELETE, ID, KIND, MASK, ORDER, SILENT, UPDATE, is_live
from dwtools.dimensions.tables import (
    CARRIED,
    DIFFERS,
    SEEN_AT,
    SEEN_KIND,
    DimensionTables,
    observed_value,
    with_parsed_values,
)
from dwtools.ledger.dimensions import SnapshotEntry

_COMPLETE = "dw__complete"
_UNLIKE_LAST = "dw__turns"  # a snapshot has other columns, or says otherwise of absent keys, than the one before
_IS_EDGE = "dw__edge"  # an observation starts or ends a version, and carried the columns that are usual for that


def _snapshot_table(workspace: Workspace, snapshots: Sequence[SnapshotEntry]) -> sa.FromClause:
    """Return some recorded snapshots as a table."""
    schema = pa.schema({AT: pa.timestamp("us"), MASK: pa.string(), _COMPLETE: pa.bool_(), _UNLIKE_LAST: pa.bool_()})
    rows = []
    last = None
    for snapshot in snapshots:
        shape = (snapshot.carried, snapshot.is_complete)
        rows.append(dict(zip(schema.names, (snapshot.taken_at, *shape, last not in (None, shape)), strict=True)))
        last = shape
    return workspace.receive(schema, pa.Table.from_pylist(rows, schema).to_batches())


def expand_observations(
    tables: DimensionTables,
    versions: sa.FromClause,
    stored: sa.FromClause,
    incoming: sa.FromClause,
    snapshots: Sequence[SnapshotEntry],
) -> sa.FromClause:
    """Return the earlier observations of some keys: the `stored` ones, and those that versions and snapshots imply.

    `snapshots` are as this load will leave them. One that it adds implies nothing of the `incoming` keys.
    """
    workspace = tables.workspace
    stored = with_parsed_values(workspace, stored)
    observations = workspace.keep(
        sa.union_all(_with_all_values(tables, versions, stored), *_implied_by_versions(tables, versions, stored))
    )
    if not snapshots:
        return observations
    implied = _implied_by_snapshots(tables, observations, incoming, snapshots)
    return workspace.view(sa.union_all(sa.select(observations), implied))


def _select(id: Expression, at: Expression, kind: Expression, mask: Expression, order: Expression) -> sa.Select[Any]:
    """Select the working columns of an observation."""
    named = {ID: id, AT: at, KIND: kind, MASK: mask, ORDER: cast(order, SEQUENCE.type)}
    return sa.select(*(value.label(name) for name, value in named.items()))


def _with_all_values(tables: DimensionTables, versions: sa.FromClause, stored: sa.FromClause) -> sa.Select[Any]:
    """Select the stored observations, with the values that they share with their versions filled in."""
    at = stored.c[SEEN_AT.name]
    kind = stored.c[SEEN_KIND.name]
    values = (observed_value(c, versions, stored.c[DIFFERS.name]).label(c.name) for c in tables.layout.values)
    return (
        _select(stored.c[ID], at, kind, stored.c[CARRIED.name], stored.c[SEQUENCE.name])
        .add_columns(*values)
        .select_from(AsOf(stored, versions, (stored.c[ID] == versions.c[ID]) & (at >= versions.c[FROM.name])))
        .where(~is_live(kind) | (at < versions.c[TO.name]))  # its version may have been deleted by hand
    )


def _implied_by_versions(
    tables: DimensionTables, versions: sa.FromClause, stored: sa.FromClause
) -> list[sa.Select[Any]]:
    """Select the update that opened each version, and the delete that ended it if no version follows at once."""
    id = versions.c[ID]
    start = versions.c[FROM.name]
    end = versions.c[TO.name]
    values = [versions.c[column.name] for column in tables.layout.values]

    def is_not_stored(time: Expression) -> Expression:
        return ~sa.exists().where(stored.c[ID] == id, stored.c[SEEN_AT.name] == time)

    mask = tables.usual_mask(versions.c[KEY.name])
    order = versions.c.get(SEQUENCE.name, sa.null())
    updates = _select(id, start, sa.literal(UPDATE), mask, order).add_columns(*values).where(is_not_stored(start))
    others = versions.alias()
    deletes = (
        _select(id, end, sa.literal(DELETE), sa.literal(""), sa.null())
        .add_columns(*values)
        .select_from(AsOf(versions, others, (others.c[ID] == id) & (end >= others.c[FROM.name])))
        .where(end < tables.open_end, is_not_stored(end), others.c[TO.name] <= end)
    )
    return [updates, deletes]


def _implied_by_snapshots(
    tables: DimensionTables, observations: sa.FromClause, incoming: sa.FromClause, snapshots: Sequence[SnapshotEntry]
) -> sa.Select[Any]:
    """Select what the snapshots imply of keys that have no observation of their own then: that each was as before."""
    workspace = tables.workspace
    recorded = {snapshot.taken_at: snapshot for snapshot in tables.dimension.snapshots}
    added = [snapshot.taken_at for snapshot in snapshots if snapshot.taken_at not in recorded]
    taken = _snapshot_table(workspace, [recorded.get(snapshot.taken_at, snapshot) for snapshot in snapshots])
    needed = _snapshots_that_matter(workspace, taken, observations, incoming, added)

    # Of an update and a correction at one instant, the correction is the last.
    twin = observations.alias()
    is_corrected = sa.exists().where(
        twin.c[ID] == observations.c[ID], twin.c[AT] == observations.c[AT], twin.c[KIND] == CORRECTION
    )
    last = workspace.view(sa.select(observations).where((observations.c[KIND] == CORRECTION) | ~is_corrected))
    was_live = func.coalesce(is_live(last.c[KIND]), False)
    kind = sa.case((was_live, last.c[KIND]), (taken.c[_COMPLETE], DELETE), else_=SILENT)
    mask = sa.case((was_live, taken.c[MASK]), else_="")
    on = (last.c[ID] == needed.c[ID]) & (needed.c[AT] > last.c[AT])
    return (
        _select(needed.c[ID], needed.c[AT], kind, mask, sa.null())
        .add_columns(*(last.c[column.name] for column in tables.layout.values))
        .select_from(AsOf(needed.join(taken, needed.c[AT] == taken.c[AT]), last, on))
    )


def _snapshots_that_matter(
    workspace: Workspace,
    taken: sa.FromClause,
    observations: sa.FromClause,
    incoming: sa.FromClause,
    added: list[datetime],
) -> sa.FromClause:
    """Return the ID and AT of each implied observation that can affect history.

    Of a run of snapshots that all imply the same, the first stands for all. `added` are the dates of this load's own.
    """
    times = workspace.view(sa.union(*(sa.select(rows.c[ID], rows.c[AT]) for rows in (observations, incoming))))
    wanted = sa.union(
        sa.select(times.c[ID], taken.c[AT]).select_from(AsOf(times, taken, times.c[AT] < taken.c[AT])),
        sa.select(times.c[ID], taken.c[AT]).where(times.c[AT] == taken.c[AT]),
        sa.select(times.c[ID], taken.c[AT]).where(taken.c[_UNLIKE_LAST], times.c[AT] < taken.c[AT]),
    ).subquery()
    observed = [
        sa.select(observations.c[ID], observations.c[AT]),
        sa.select(incoming.c[ID], incoming.c[AT]).where(incoming.c[AT].in_(added or [None])),
    ]
    return workspace.keep(sa.except_(sa.select(wanted).where(wanted.c[AT].is_not(None)), *observed))


def compact_observations(
    tables: DimensionTables,
    history: History,
    versions: sa.FromClause,
    snapshots: Sequence[SnapshotEntry],
    masks: list[tuple[int, str]],
) -> sa.FromClause:
    """Return the observations that neither the new `versions` nor the `snapshots` imply, by ID, as they are stored."""
    workspace = tables.workspace
    rows = _relative_to_versions(tables, history, versions, masks)
    taken = _snapshot_table(workspace, snapshots)
    stored_names = {
        ID: ID,
        AT: SEEN_AT.name,
        KIND: SEEN_KIND.name,
        MASK: CARRIED.name,
        DIFFERS.name: DIFFERS.name,
        ORDER: SEQUENCE.name,
    }
    columns = (rows.c[name].label(stored_name) for name, stored_name in stored_names.items())
    judged = (
        sa.select(*columns, _is_implied(rows, taken).label("dw__implied"))
        .select_from(rows.outerjoin(taken, rows.c[AT] == taken.c[AT]))
        .subquery()
    )
    select = sa.select(*(judged.c[name] for name in stored_names.values()))
    return workspace.keep(select.where(~func.coalesce(judged.c.dw__implied, False)))


def _relative_to_versions(
    tables: DimensionTables, history: History, versions: sa.FromClause, masks: list[tuple[int, str]]
) -> sa.FromClause:
    """Return all of a history's observations, each with only the values in which it differs from its version."""
    states = history.states
    silent = history.silent
    live = is_live(states.c[KIND])
    order = states.c[ORDER] if tables.layout.keeps_sequence else sa.null()
    has_usual_mask = states.c[MASK] == tables.usual_mask(versions.c[KEY.name], masks)
    of_rows = sa.select(
        *(states.c[name] for name in (ID, AT, KIND, MASK, STARTS)),
        cast(order, SEQUENCE.type).label(ORDER),
        sa.case((live, _differing_values(history, versions))).label(DIFFERS.name),
        sa.case((live, states.c[STARTS] & has_usual_mask), else_=history.ends).label(_IS_EDGE),
    ).select_from(states.outerjoin(versions, (states.c[ID] == versions.c[ID]) & (states.c[RUN] == versions.c[RUN])))
    of_silences = sa.select(silent.c[ID], silent.c[AT], *map(sa.literal, (SILENT, "", False, None, None, False)))
    return tables.workspace.view(sa.union_all(of_rows, of_silences))


def _differing_values(history: History, versions: sa.FromClause) -> Expression:
    """Return as JSON the values of a state that are not its version's.

    What type 0 and type 1 overwrite is forgotten, but a postdated type 1 value must wait somewhere.
    """
    layout = history.layout
    states = history.states
    values = {}
    for column in layout.values:
        if column in layout.of("type0"):
            continue
        value = states.c[column.name]
        is_kept = is_known(states, layout, column) & value.is_distinct_from(versions.c[column.name])
        if column in layout.of("type1"):
            is_kept &= ~history.is_due
        values[column.name] = (is_kept, _as_stored_text(value, column))
    return json_of(values)


def _is_implied(rows: sa.FromClause, taken: sa.FromClause) -> Expression:
    """Return whether an observation follows from a version, or from the snapshot that was `taken` at its instant."""
    kind = rows.c[KIND]
    differs = rows.c[DIFFERS.name]

    def previous(value: Expression) -> Expression:
        return func.lag(value).over(partition_by=rows.c[ID], order_by=[rows.c[AT], kind == CORRECTION])

    is_repeat = (
        (kind == previous(kind)) & differs.is_not_distinct_from(previous(differs)) & (rows.c[MASK] == taken.c[MASK])
    )
    by_snapshot = sa.case(
        (taken.c[AT].is_(None), kind == SILENT),
        (is_live(previous(kind)), is_repeat & ~rows.c[STARTS]),
        else_=kind == sa.case((taken.c[_COMPLETE], DELETE), else_=SILENT),
    )
    by_version = rows.c[_IS_EDGE] & sa.case(
        (kind == UPDATE, differs.is_(None)), else_=(kind == DELETE) & rows.c[ORDER].is_(None)
    )
    is_alone = func.count().over(partition_by=[rows.c[ID], rows.c[AT]]) == 1
    return is_alone & (by_version | (by_snapshot & rows.c[ORDER].is_(None)))


def _as_stored_text(value: Expression, column: Column) -> Expression:
    """Return a value as text. A short float is written as a long one, which its column may yet become."""
    if column.type.kind is Kind.FLOAT:
        return as_text(cast(value, types.FLOAT), types.FLOAT)
    return as_text(value, column.type)
