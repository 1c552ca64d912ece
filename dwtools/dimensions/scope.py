"""The scope of a load: every key whose history it may change, whether or not its batch has a row for that key."""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from dwtools.dialects import same
from dwtools.dimensions.change_detection import DetectedChanges
from dwtools.dimensions.comparison import StoredRows
from dwtools.dimensions.context import ObservedBatch
from dwtools.dimensions.observations import AT, MOVED_TO
from dwtools.dimensions.reclassified import Reclassified, find_reclassified
from dwtools.dimensions.redating import move_before_late_commits
from dwtools.dimensions.retracted import find_new_first_rows, find_retracted
from dwtools.dimensions.tables import DimensionTables
from dwtools.dimensions.text_conversion import keys_to_respell
from dwtools.dimensions.version_changes import with_action
from dwtools.ledger.dimensions import SnapshotEntry
from dwtools.tables.staged import NUMBER


@dataclass(frozen=True)
class Scope:
    incoming: sa.FromClause  # the observations to take in
    rebuilt_keys: list[sa.FromClause]  # keys whose history must be rebuilt, with or without such an observation
    is_every_key: bool  # those are all of the dimension's keys
    moves: sa.FromClause | None  # stored observations that get another date
    withdrawn: sa.FromClause | None  # stored observations that go
    demoted: sa.FromClause | None  # stored corrections that become updates
    touched: list[sa.Select[Any, Any, str]]  # what the result counts for all this, beside the incoming observations


def find_scope(observed: ObservedBatch, changes: DetectedChanges, present: datetime, is_redesigned: bool) -> Scope:
    """Return all that can change the dimension's history in this load."""
    tables = observed.tables
    keys = keys_to_respell(tables, changes.incoming)
    touched = _touched_without_observation(changes)

    reclassified = Reclassified()
    if changes.stored is not None and observed.load.options.effective and not observed.batch.is_events:
        reclassified = find_reclassified(changes.compared, changes.stored)

    moves = _find_moves(observed, changes, reclassified)
    keys += [rows for rows in (moves, reclassified.demoted) if rows is not None]

    withdrawn = _find_withdrawn(changes, present, reclassified)
    damaged = tables.find_damaged_keys() if observed.load.verification else None
    for found, action in ((withdrawn, "delete"), (damaged, "update")):
        if found is not None and tables.workspace.any(found):
            keys.append(found)
            touched.append(sa.select(sa.null(), sa.true(), sa.literal(action)).select_from(found))

    keys += tables.find_keys_come_due(present)
    is_every_key = is_redesigned or _carries_more_columns(tables, changes.snapshot)
    if is_every_key:
        keys = [tables.versions(None), tables.observations(None)]
    scope = Scope(changes.incoming, keys, is_every_key, moves, withdrawn, reclassified.demoted, touched)
    return _with_first_rows_again(observed, scope)


def _with_first_rows_again(observed: ObservedBatch, scope: Scope) -> Scope:
    """Take in afresh each row that has become its key's first, since its type 0 values were never stored."""
    if scope.withdrawn is None or not observed.tables.layout.of("type0"):
        return scope
    workspace = observed.tables.workspace
    first = find_new_first_rows(observed, scope.withdrawn)
    if not workspace.any(first):
        return scope
    again = sa.select(first).where(~sa.exists().where(scope.incoming.c[NUMBER] == first.c[NUMBER]))
    dates = sa.select(*(first.c[column.name] for column in scope.withdrawn.c))
    return replace(
        scope,
        incoming=workspace.view(sa.union_all(sa.select(scope.incoming), again)),
        withdrawn=workspace.view(sa.union(sa.select(scope.withdrawn), dates)),
    )


def _touched_without_observation(changes: DetectedChanges) -> list[sa.Select[Any, Any, str]]:
    """Return the rows that are stale, and those that become current only because stored observations move."""
    incoming = changes.incoming
    if changes.stale is None:
        touched = [with_action(incoming, "").where(sa.false())]  # no rows, so that the list is never empty
    else:
        touched = [with_action(changes.stale, "stale")]
    if changes.set_back:
        rows = changes.set_back.rows
        is_incoming = sa.exists().where(incoming.c[NUMBER] == rows.c[NUMBER])
        touched.append(with_action(rows, "update").where(~is_incoming))
    return touched


def _find_moves(observed: ObservedBatch, changes: DetectedChanges, reclassified: Reclassified) -> sa.FromClause | None:
    """Return the stored observations whose dates this load shows to be too late, if there are any."""
    load = observed.load
    moves = [changes.set_back.moves] if changes.set_back else []
    if load.conformed.events and not load.is_unordered:
        repairs = move_before_late_commits(observed.tables, observed.observations, load.conformed.events)
        if repairs is not None:
            moves.append(repairs)
    if reclassified.moves is not None:
        moves.append(reclassified.moves)
    if not moves:
        return None
    every = sa.union_all(*map(sa.select, moves)).subquery()
    which = [column for column in every.c if column.name != MOVED_TO]
    earliest = sa.func.min(every.c[MOVED_TO]).label(MOVED_TO)
    return observed.tables.workspace.keep(sa.select(*which, earliest).group_by(*which))


def _find_withdrawn(changes: DetectedChanges, present: datetime, reclassified: Reclassified) -> sa.FromClause | None:
    """Return the key and date of each stored change that the source no longer has."""
    load = changes.compared.load
    batch = changes.compared.batch
    found = [] if reclassified.withdrawn is None else [sa.select(reclassified.withdrawn)]
    if changes.stored is not None and load.is_dated and load.has_every_row and not batch.is_events:
        if load.options.withdraws and load.conformed.extract.is_complete and not batch.has_unread_keys():
            found.append(find_retracted(changes.compared, changes.stored))
        if load.deletes:
            found.append(_find_postdated(changes.compared, changes.stored, present))
    return changes.compared.tables.workspace.keep(sa.union(*found)) if found else None


def _find_postdated(observed: ObservedBatch, stored: StoredRows, present: datetime) -> sa.Select[Any]:
    """Select the key and date of each postdated change that the batch lacks."""
    batch = observed.batch
    times = stored.times()
    is_postdated = sa.and_(times.c[AT] > max(observed.load.at, present), times.c[AT] < observed.tables.open_end)
    is_in_source = sa.exists().where(same(batch.rows, times, [*batch.key, AT]))
    return sa.select(times).where(is_postdated, ~is_in_source).distinct()


def _carries_more_columns(tables: DimensionTables, snapshot: SnapshotEntry | None) -> bool:
    """Return whether a late snapshot has a column that was not known at its date.

    It may show that column to have been NULL then, which changes history although no row differs.
    """
    dimension = tables.dimension
    if snapshot is None or dimension.latest is None or snapshot.taken_at > dimension.latest:
        return False
    known = tables.always_carried
    earlier = [taken for taken in dimension.snapshots if taken.taken_at <= snapshot.taken_at]
    if earlier and earlier[-1].is_complete:
        known = known | tables.layout.carried(earlier[-1].carried)
    return not tables.layout.carried(snapshot.carried) <= known
