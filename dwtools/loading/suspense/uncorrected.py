"""A dimension's held rows from earlier reads of a source that shows only its present state.

If the source now gives the key a good row, that is the held one's correction. If it has dropped the key, or has other
bad rows for it, the held row is a past state that history lacks, and it stays held.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core.types import Column, Kind
from dwtools.dialects import Expression, as_map, as_text, key_of, try_cast
from dwtools.loading.batch import GONE, Batch
from dwtools.tables.staged import BAD_KEY, NUMBER

PAST = "dw__past"  # a name in the `typed_values` of a row that its source has moved on from


@dataclass(frozen=True)
class Uncorrected:
    past: sa.FromClause  # the `fingerprint` of each row that stays held at its own date
    continued: sa.FromClause  # the `row_values` that the source has had all along, and since what `observed_at`

    def is_past(self, held: sa.FromClause) -> Expression:
        return held.c.fingerprint.in_(sa.select(self.past.c.fingerprint))


def find_uncorrected(carried: sa.FromClause, batch: Batch, bad_values: sa.Select[str]) -> Uncorrected:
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
    """Copies of a key that disagree show no one state, which history could lack."""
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


def was_past(held: sa.FromClause) -> Expression:
    return func.map_contains(as_map(held.c.typed_values), PAST, type_=sa.Boolean)


def marked_as_past(held: sa.FromClause) -> Expression:
    """Return a row's `typed_values` with PAST as its first name."""
    return func.concat(f'{{"{PAST}":null,', func.substr(held.c.typed_values, 2, func.length(held.c.typed_values)))


def key_pairs(held: sa.FromClause, rows: sa.FromClause, key: Sequence[Column]) -> list[tuple[Expression, Expression]]:
    """Return each part of a held row's key and of a fresh row's, spelled alike."""
    spelled = as_map(func.coalesce(held.c.row_key, held.c.row_values))
    return [_comparable(func.map_extract_value(spelled, c.name), rows.c[c.name], c) for c in key]


def _comparable(held: Expression, fresh: Expression, column: Column) -> tuple[Expression, Expression]:
    """A held key part's text and a fresh value. The key's type may have widened since, as from 1 to 1.0."""
    if column.type.kind not in (Kind.DECIMAL, Kind.TIMESTAMP):
        return held, as_text(fresh, column.type)
    return func.coalesce(as_text(try_cast(held, column.type), column.type), held), as_text(fresh, column.type)
