"""Rebuilding some keys' history: read their observations, add the incoming ones, and write whatever then differs."""

from dataclasses import replace
from datetime import datetime

import sqlalchemy as sa

from dwtools.dialects import Workspace, same
from dwtools.dimensions.context import ScdLoad
from dwtools.dimensions.history import History, Ties, build_history, combine
from dwtools.dimensions.layout import FROM, KEY, MINI, TO, covers
from dwtools.dimensions.mini import MiniChanges, plan_mini
from dwtools.dimensions.observation_store import compact_observations
from dwtools.dimensions.observations import AT, CORRECTION, ID, KIND, MOVED_TO, UPDATE, is_live
from dwtools.dimensions.reinstated import reinstate_late_rows
from dwtools.dimensions.scope import Scope
from dwtools.dimensions.stored_history import StoredHistory, read_history
from dwtools.dimensions.tables import SEEN, SEEN_AT, DimensionTables
from dwtools.dimensions.version_changes import (
    HistoryChanges,
    assign_keys,
    diff_versions,
    is_spliced,
    touched_rows,
    with_action,
)
from dwtools.ledger.dimensions import Dimension
from dwtools.loading.batch import replacing
from dwtools.loading.changeset import ACTION, Change, Need, rewrite


def rebuild_history(
    load: ScdLoad,
    tables: DimensionTables,
    scope: Scope,
    keys: sa.FromClause,
    incoming: sa.FromClause,
    inferred: sa.FromClause | None,
    after: Dimension,
) -> HistoryChanges:
    """Return the changes that give some keys the versions which all their observations come to.

    Args:
        load: The load.
        tables: The dimension's tables.
        scope: Has the stored observations that move, change or go.
        keys: The keys to rebuild, each with an ID.
        incoming: This load's observations of those keys.
        inferred: The dimension's inferred members, if it has any.
        after: The ledger's record of the dimension, as this load leaves it so far.
    """
    workspace = tables.workspace
    now = after.settled_at
    assert now is not None
    ties = _ties(load)

    stored = read_history(tables, keys, incoming, after.snapshots)
    earlier = _without_withdrawn(tables, keys, stored.earlier, scope.withdrawn)
    earlier = _demote_corrections(tables, keys, earlier, scope.demoted)
    earlier, periods = _apply_moves(tables, keys, earlier, stored.versions, scope.moves)
    if ties.one_row_an_instant:
        earlier = _without_replaced(workspace, earlier, stored.incoming)
    combined = workspace.keep(combine(earlier, stored.incoming))
    observations = reinstate_late_rows(tables, stored.earlier, combined, load.reinstated_at, ties)
    history = build_history(workspace, tables.layout, observations, now, ties)

    versions, mini = _with_mini_keys(tables, history, keys, stored)
    versions = assign_keys(tables, versions, periods, keys, inferred, after.last_key, now)
    difference = diff_versions(tables, versions, stored.versions, load.load_id)
    changed = workspace.keep(sa.union(difference.changed, *mini.changed))
    observation_changes, observation_needs = _store_observations(tables, history, versions, keys, stored, after)

    touched = touched_rows(history, stored.versions, changed)
    restated = difference.overwrites or is_spliced(history, changed)
    last_key = max(after.last_key, workspace.scalar(sa.select(sa.func.max(versions.c[KEY.name]))) or 0)
    instant = load.counted_at(tables.layout)
    return HistoryChanges(
        dimension=replace(after, last_key=last_key, version=after.version + int(restated)),
        changes=[*difference.changes, *observation_changes, *mini.changes],
        needs=[*observation_needs, *mini.needs],
        touched=[with_action(touched, touched.c[ACTION])],
        gained=_count_live_only_in(workspace, versions, stored.versions, instant),
        lost=_count_live_only_in(workspace, stored.versions, versions, instant),
        restated=restated,
    )


def _ties(load: ScdLoad) -> Ties:
    return Ties(
        new_is_final=load.is_whole and load.conformed.extract.is_complete,
        order_is_final=load.is_unordered,
        one_row_an_instant=not load.is_dated,
    )


def _with_ids(tables: DimensionTables, rows: sa.FromClause, keys: sa.FromClause) -> sa.FromClause:
    return tables.workspace.keep(sa.select(rows, keys.c[ID]).where(same(rows, keys, tables.layout.key)))


def _without_withdrawn(
    tables: DimensionTables, keys: sa.FromClause, earlier: sa.FromClause, withdrawn: sa.FromClause | None
) -> sa.FromClause:
    if withdrawn is None:
        return earlier
    gone = _with_ids(tables, withdrawn, keys)
    return tables.workspace.view(sa.select(earlier).where(~sa.exists().where(same(gone, earlier, (ID, AT)))))


def _demote_corrections(
    tables: DimensionTables, keys: sa.FromClause, earlier: sa.FromClause, demoted: sa.FromClause | None
) -> sa.FromClause:
    if demoted is None:
        return earlier
    is_demoted = sa.exists().where(same(_with_ids(tables, demoted, keys), earlier, (ID, AT)))
    kind = sa.case(((earlier.c[KIND] == CORRECTION) & is_demoted, UPDATE), else_=earlier.c[KIND])
    return tables.workspace.view(replacing(earlier, KIND, kind))


def _apply_moves(
    tables: DimensionTables,
    keys: sa.FromClause,
    earlier: sa.FromClause,
    versions: sa.FromClause,
    moves: sa.FromClause | None,
) -> tuple[sa.FromClause, sa.FromClause]:
    """Return the earlier observations and the stored versions, with the dates to which they are moved."""
    if moves is None:
        return earlier, versions
    workspace = tables.workspace
    moves = _with_ids(tables, moves, keys)
    earlier = _redated(workspace, earlier, AT, moves)
    versions = _redated(workspace, versions, FROM.name, moves)
    return earlier, _redated(workspace, versions, TO.name, moves)


def _redated(workspace: Workspace, rows: sa.FromClause, time: str, moves: sa.FromClause) -> sa.FromClause:
    is_moved = (moves.c[ID] == rows.c[ID]) & (moves.c[AT] == rows.c[time])
    select = replacing(rows, time, sa.func.coalesce(moves.c[MOVED_TO], rows.c[time]))
    return workspace.view(select.select_from(rows.outerjoin(moves, is_moved)))


def _without_replaced(workspace: Workspace, earlier: sa.FromClause, incoming: sa.FromClause) -> sa.FromClause:
    """Leave out each earlier update that an incoming correction of its instant replaces, and the other way round."""
    is_other_kind = (incoming.c[KIND] == CORRECTION) != (earlier.c[KIND] == CORRECTION)
    is_replaced = sa.exists().where(same(incoming, earlier, (ID, AT)), is_live(incoming.c[KIND]), is_other_kind)
    return workspace.view(sa.select(earlier).where(~is_replaced))


def _with_mini_keys(
    tables: DimensionTables, history: History, keys: sa.FromClause, stored: StoredHistory
) -> tuple[sa.FromClause, MiniChanges]:
    """Return a history's versions, with the key of their mini-dimension if there is one, and the changes to that."""
    versions = history.versions()
    if not tables.layout.of("type4"):
        return versions, MiniChanges()
    present, mini = plan_mini(tables, history, keys, stored.near)
    joined = versions.outerjoin(present, present.c[ID] == versions.c[ID])
    return tables.workspace.view(sa.select(versions, present.c[MINI.name]).select_from(joined)), mini


def _store_observations(
    tables: DimensionTables,
    history: History,
    versions: sa.FromClause,
    keys: sa.FromClause,
    stored: StoredHistory,
    after: Dimension,
) -> tuple[list[Change], list[Need]]:
    """Return the changes that make the table of observations hold those which the new versions do not imply."""
    workspace = tables.workspace
    key = tables.layout.key
    table = tables.observation_table
    compact = compact_observations(tables, history, versions, after.snapshots, after.masks)
    select = sa.select(*(keys.c[column.name] for column in key), *(compact.c[column.name] for column in SEEN))
    rows = workspace.view(select.where(keys.c[ID] == compact.c[ID]))
    identifying = len(key) + 2  # the key, the instant and the kind
    changes = rewrite(workspace, table.name, stored.observation_rows, rows, [*key, *SEEN], identifying)
    if not changes:
        return [], []
    return changes, [Need(table, [*key, *SEEN], rows, [[*key, SEEN_AT]])]


def _count_live_only_in(workspace: Workspace, versions: sa.FromClause, others: sa.FromClause, instant: datetime) -> int:
    """Return how many keys are live at an instant by some versions, and not by the others."""
    is_in_both = sa.exists().where(others.c[ID] == versions.c[ID], covers(others, instant))
    return workspace.count(versions, covers(versions, instant), ~is_in_both)
