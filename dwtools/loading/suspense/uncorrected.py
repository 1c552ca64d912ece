"""A dimension's held rows from earlier reads of a source that shows only its present state.

If the source now gives the key a good row, that is the held one's correction. If it has dropped the key, or has other
bad rows for it, the held row is a past state that history lacks, and it stays held.
"""

from dataclasses import replace

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.dialects import Expression, as_map, key_of
from dwtools.loading.batch import GONE, Batch, replacing
from dwtools.loading.suspense.ledger_rows import key_pairs, raw_values, was_past
from dwtools.loading.suspense.state import Carried, Uncorrected
from dwtools.tables.staged import BAD_KEY, NUMBER, Staged


def keep_uncorrected(carried: Carried, staged: Staged, batch: Batch) -> Carried:
    """Return the carried rows, of which those from earlier reads that this batch does not correct stay held.

    A load asks again after each planning, since a row that the planner or the engine refuses corrects nothing.
    """
    workspace = carried.workspace
    rows = carried.correctable
    if rows is None or not workspace.any(rows, ~rows.c.alive):
        return carried
    is_bad = staged.raw.table.c.rowid.in_(sa.select(batch.rows.c[NUMBER]).where(batch.is_suspended))
    bad = workspace.keep(sa.select(raw_values(staged).label("row_values")).where(is_bad))
    uncorrected = _find_uncorrected(rows, batch, sa.select(bad.c.row_values))
    alive = rows.c.alive | uncorrected.is_past(rows)
    return replace(carried, rows=workspace.view(replacing(rows, "alive", alive)), uncorrected=uncorrected)


def _find_uncorrected(carried: sa.FromClause, batch: Batch, bad_values: sa.Select[str]) -> Uncorrected:
    """Sort out the carried rows that are not `alive`. Those that the batch brings again are marked `is_unchanged`.

    `bad_values` selects the `row_values` of the batch's own rows that are suspended.
    """
    workspace = batch.workspace
    good = batch.good
    has_its_key = (ours.is_not_distinct_from(theirs) for ours, theirs in key_pairs(carried, good, batch.key))
    is_corrected: Expression = sa.exists().where(*has_its_key, good.c[NUMBER] >= 0, ~good.c[GONE])
    # A row with a column that the batch lacks cannot have its last try.
    names = func.list_value(*(column.name for column in batch.columns))
    is_corrected &= func.list_has_all(names, func.map_keys(as_map(carried.c.row_values)))
    is_corrected |= carried.c.is_unchanged & carried.c.changes.is_not(None) & ~was_past(carried)  # by a steward
    is_waiting = [~carried.c.alive, carried.c.row_key.is_not(None), carried.c.rejected_by.is_(None)]
    waiting = workspace.keep(sa.select(carried).where(*is_waiting, ~is_corrected))

    is_continued = ~was_past(waiting) & waiting.c.row_key.in_(_unchanged_keys(waiting, batch, bad_values))
    since = func.min(waiting.c.observed_at).label("observed_at")
    return Uncorrected(
        past=workspace.keep(sa.select(waiting.c.fingerprint).where(~is_continued, ~_has_rival(waiting))),
        continued=workspace.keep(
            sa.select(waiting.c.row_values, since).where(is_continued).group_by(waiting.c.row_values)
        ),
    )


def _has_rival(held: sa.FromClause) -> Expression:
    """Return whether a row has a copy that disagrees. Such copies show no one state, which history could lack."""
    others = held.alias()
    is_copy = (others.c.row_key == held.c.row_key) & (others.c.observed_at == held.c.observed_at)
    return sa.exists().where(is_copy, others.c.typed_values != held.c.typed_values)


def _unchanged_keys(waiting: sa.FromClause, batch: Batch, bad_values: sa.Select[str]) -> sa.Select[str]:
    """Select the keys whose bad rows are all as they were last seen."""
    rows = batch.rows
    is_fresh = [batch.is_suspended, rows.c[NUMBER] >= 0, ~rows.c[BAD_KEY]]
    fresh = sa.select(key_of(rows, batch.identity).label("row_key")).where(*is_fresh).subquery()
    now = sa.select(fresh.c.row_key, func.count().label("copies")).group_by(fresh.c.row_key).subquery()
    last_seen = sa.select(waiting.c.row_key, func.count().label("copies")).where(~was_past(waiting))
    is_held_again = waiting.c.row_values.in_(bad_values)  # and not superseded by another copy
    before = last_seen.group_by(waiting.c.row_key).having(func.bool_and(is_held_again)).subquery()
    return sa.select(now.c.row_key).where(now.c.row_key == before.c.row_key, now.c.copies == before.c.copies)
