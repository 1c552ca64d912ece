"""Change detection: picking out the observations that say something new. Only their keys' histories can change."""

from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.capture.window import EARLY
from dwtools.dialects import Expression, same
from dwtools.dimensions.comparison import Differences, StoredRows, compare, read_stored_rows
from dwtools.dimensions.context import ObservedBatch
from dwtools.dimensions.layout import FROM, covers
from dwtools.dimensions.observations import AT, DELETE, SILENT, without_values
from dwtools.dimensions.overtaken import make_overtaken_current
from dwtools.dimensions.redating import SetBack
from dwtools.dimensions.tables import SEEN_AT, SEEN_KIND
from dwtools.ledger.dimensions import SnapshotEntry
from dwtools.loading.unstorable import has_refused_key
from dwtools.tables.staged import BAD_KEY, NUMBER


@dataclass(frozen=True)
class DetectedChanges:
    """What a batch says that the dimension does not know yet."""

    compared: ObservedBatch  # the batch, without the rows that were held from other snapshots
    stored: StoredRows | None  # what it was compared with, if anything
    observations: sa.FromClause  # the new ones among those compared, and those that its missing keys give
    incoming: sa.FromClause  # the same, with the rows that were held from other snapshots
    before: sa.FromClause | None  # by NUMBER: what was stored for the key at that instant, where anything was
    stale: sa.FromClause | None  # rows of the batch that are older than what is stored
    absent: sa.FromClause | None  # the live versions whose keys a whole source lacks
    snapshot: SnapshotEntry | None  # to be recorded, since it implies the observations that are left out
    set_back: SetBack | None
    reinstates: bool  # some key's latest row becomes current again, as of this read


def detect_changes(observed: ObservedBatch) -> DetectedChanges:
    """Compare a batch with the dimension, and return the observations that history has to take in."""
    compared, retried = _split_off_retried(observed)
    snapshot = _snapshot_to_record(compared)
    stored, differences = _find_differences(compared, snapshot)
    changed, stale = _drop_stale(compared, differences)
    absent = _find_absent(compared, stored, differences)
    of_missing_keys = _observe_missing_keys(compared, stored, changed, absent, snapshot)
    of_overtaken_keys, set_back = _observe_overtaken_keys(compared, stored)

    workspace = observed.tables.workspace
    reinstates = any(workspace.any(select.subquery()) for select in of_overtaken_keys)
    observations = workspace.view(sa.union_all(sa.select(changed), *of_missing_keys, *of_overtaken_keys))
    incoming = workspace.view(sa.union_all(sa.select(observations), retried))
    return DetectedChanges(
        compared, stored, observations, incoming, differences.before, stale, absent, snapshot, set_back, reinstates
    )


def _split_off_retried(observed: ObservedBatch) -> tuple[ObservedBatch, sa.Select[Any]]:
    """Return a snapshot's own rows, and the observations that were held from other snapshots and are no part of it."""
    rows = observed.observations
    if observed.load.is_dated:
        return observed, sa.select(rows).where(sa.false())
    workspace = observed.tables.workspace
    batch = observed.batch
    at = observed.load.at
    own_batch = replace(batch, rows=workspace.view(sa.select(batch.rows).where(batch.rows.c[AT] == at)))
    own = workspace.view(sa.select(rows).where(rows.c[AT] == at))
    return replace(observed, batch=own_batch, observations=own), sa.select(rows).where(rows.c[AT] != at)


def _snapshot_to_record(observed: ObservedBatch) -> SnapshotEntry | None:
    """Return the batch as a snapshot, if it covers most keys. That is recorded once, and any other batch row by row."""
    load = observed.load
    conformed = load.conformed
    tables = observed.tables
    if load.is_dated or not load.is_whole:
        return None
    if load.verification:
        # Where loads go by a cursor, only a verification can tell when the key of a held row has left the source.
        has_cursor = conformed.cursor and not load.options.as_of
        if not (has_cursor and load.deletes and conformed.holds_past_rows and not load.only_keys):
            return None

    count = tables.workspace.count(observed.batch.rows)
    is_complete = load.deletes and (count or conformed.extract.window.instant)
    if is_complete or count * 2 > tables.count_live(load.at):
        return SnapshotEntry(load.at, observed.mask, load.deletes)
    return None


def _find_differences(observed: ObservedBatch, snapshot: SnapshotEntry | None) -> tuple[StoredRows | None, Differences]:
    """Return the stored rows, if any step needs them, and the observations that differ from those."""
    load = observed.load
    everything = Differences(observed.observations)
    if not observed.tables.target.rows:
        return None, everything
    if not _can_be_judged_alone(observed):
        return (read_stored_rows(observed) if load.deletes else None), everything

    # A row that is only read again is no new observation.
    is_routine = load.verification is not None or not load.is_whole
    skips_repeats = observed.batch.is_events or (not load.is_dated and (is_routine or snapshot is not None))
    # The delete of a key that is not live matters if a held row may yet bring that key.
    may_end_held_key = load.conformed.holds_past_rows and not load.verification
    skips_void_deletes = skips_repeats and (load.deletes or (is_routine and not may_end_held_key))

    stored = read_stored_rows(observed)
    rows = observed.observations
    return stored, compare(observed, stored, rows, skips_repeats=skips_repeats, skips_void_deletes=skips_void_deletes)


def _can_be_judged_alone(observed: ObservedBatch) -> bool:
    """Return whether each observation can be compared by itself. A feed's events of one instant settle each other."""
    if not observed.batch.is_events:
        return True
    workspace = observed.tables.workspace
    return observed.load.is_whole and workspace.repeated(observed.observations, observed.batch.key) is None


def _drop_stale(observed: ObservedBatch, differences: Differences) -> tuple[sa.FromClause, sa.FromClause | None]:
    """Return the differing observations without those whose cursor is older than the stored row's, and those."""
    load = observed.load
    workspace = observed.tables.workspace
    rows = differences.observations
    before = differences.before
    cursor = load.conformed.cursor
    if before is None or not cursor or load.options.as_of or load.is_dated:
        return rows, None
    is_stale = load.conformed.extract.window.is_stale(workspace, rows, before, cursor)
    stale = workspace.keep(sa.select(rows.c[NUMBER], rows.c[EARLY]).where(rows.c[NUMBER] == before.c[NUMBER], is_stale))
    return workspace.view(sa.select(rows).where(rows.c[NUMBER].not_in(sa.select(stale.c[NUMBER])))), stale


def _find_absent(observed: ObservedBatch, stored: StoredRows | None, differences: Differences) -> sa.FromClause | None:
    """Return the live versions whose keys a whole source lacks, or None if absence means nothing in this load."""
    load = observed.load
    batch = observed.batch
    if stored is None or not load.is_whole or (load.is_dated and not load.deletes):
        return None

    versions = stored.versions
    is_live: Expression = covers(versions, load.at)
    may_match: Expression = sa.true()
    if differences.unmatched is not None:  # these are live and have no good row, so only a held row can have their key
        versions = differences.unmatched
        is_live = sa.true()
        may_match = batch.is_suspended
    has_row = sa.exists().where(same(batch.rows, versions, batch.key), ~batch.rows.c[BAD_KEY], may_match)

    shown = batch.columns if load.verification else batch.key
    select = sa.select(*(versions.c[column.name] for column in shown)).where(is_live, ~has_row)
    if load.only_keys:
        select = select.where(sa.exists().where(same(load.only_keys.select.subquery(), versions, batch.key)))
    return observed.tables.workspace.keep(select)


def _observe_missing_keys(
    observed: ObservedBatch,
    stored: StoredRows | None,
    like: sa.FromClause,
    absent: sa.FromClause | None,
    snapshot: SnapshotEntry | None,
) -> list[sa.Select[Any]]:
    """Return observations, in the columns of `like`, for the keys that are absent or whose rows are held.

    Without them, a recorded snapshot would imply that those keys were seen unchanged.
    """
    load = observed.load
    batch = observed.batch
    layout = observed.tables.layout
    found: list[sa.Select[Any]] = []
    if absent is not None and load.deletes:
        found.append(without_values(absent, like, layout, load.at, DELETE))
    elif absent is not None and snapshot:
        assert stored is not None
        was_silent = _was_silent(observed, stored, absent)
        found.append(without_values(absent, like, layout, load.at, SILENT).where(~was_silent))
    if snapshot:
        has_good_key = ~batch.rows.c[BAD_KEY] & ~has_refused_key(batch.rows, batch.key, observed.tables.target)
        found.append(without_values(batch.rows, like, layout, load.at, SILENT).where(batch.is_suspended, has_good_key))
    return found


def _was_silent(observed: ObservedBatch, stored: StoredRows, keys: sa.FromClause) -> Expression:
    """Return whether the last observation of a live key was that a snapshot lacked it."""
    seen = stored.observations
    versions = stored.versions
    key = observed.batch.key
    at = observed.load.at
    parts = [seen.c[column.name] for column in key]
    silent = (
        sa.select(*parts)
        .where(same(seen, versions, key), covers(versions, at))
        .where(seen.c[SEEN_AT.name].between(versions.c[FROM.name], at))
        .group_by(*parts)
        .having(func.arg_max(seen.c[SEEN_KIND.name], seen.c[SEEN_AT.name]) == SILENT)
        .subquery()
    )
    return sa.exists().where(same(silent, keys, key))


def _observe_overtaken_keys(
    observed: ObservedBatch, stored: StoredRows | None
) -> tuple[list[sa.Select[Any]], SetBack | None]:
    """Return what gives a complete source of dated rows the last word, even where its dates have gone backwards."""
    if stored is None or not (observed.load.is_dated and observed.load.deletes):
        return [], None
    if observed.load.options.withdraws:  # the later changes go instead
        return [], None
    observations, set_back = make_overtaken_current(observed, stored)
    return [observations], set_back
