"""Which held rows a batch replaces, and which are carried on beside it, each as its own file had it."""

from dataclasses import dataclass, replace
from datetime import datetime

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.capture.window import POINT
from dwtools.core import types
from dwtools.dialects import Expression, cast, filled_keys
from dwtools.ledger.schema import SUSPENDED
from dwtools.loading.batch import Batch
from dwtools.loading.suspense.ledger_rows import RowTest, key_pairs, raw_values
from dwtools.loading.suspense.state import Carried, Reviewed
from dwtools.tables.staged import BAD_KEY, NUMBER, Staged


@dataclass(frozen=True)
class Coverage:
    """How much a batch says of the rows that are held."""

    is_read_again: RowTest  # the row would be in the batch if its source still had it
    is_beyond: RowTest  # the batch says nothing of the row
    instant: datetime | None  # the batch is a snapshot of this
    is_dated: bool  # that is a date of its own, and not just now
    delivery: int | None  # the load that brings the batch, if all of its rows are new ones
    is_partial: bool  # a row may give only some of its key's values
    may_be_late: bool  # it is an incremental file, so a row without a cursor value may be older than a held one
    releases_past: bool  # rows from earlier snapshots may be released, although history then lacks them


def carry(reviewed: Reviewed, staged: Staged, batch: Batch, coverage: Coverage) -> Carried:
    """Return the held rows that live on beside a batch of fresh ones.

    A held row goes if it came again, if its key did, or if its source no longer has it. It stays in any case if it is
    beyond the batch, or from an earlier dated snapshot, since history would lack that. Any other row from an earlier
    instant gets a last try.
    """
    carried = Carried(reviewed, coverage.is_dated, coverage.delivery)
    if not reviewed.count:
        return carried
    workspace = reviewed.workspace
    held = reviewed.rows
    is_same_row = staged.raw.table.c.rowid == batch.rows.c[NUMBER]
    is_unchanged = sa.exists().where(is_same_row, raw_values(staged) == held.c.row_values)
    is_superseded: Expression = is_unchanged
    if batch.identity:
        is_superseded |= _key_came_again(held, batch, coverage)

    is_earlier = cast(held.c.observed_at, types.TIMESTAMP) < cast(coverage.instant, types.TIMESTAMP)
    keeps_past = coverage.instant is not None and not coverage.releases_past
    stays = coverage.is_beyond(held)
    if keeps_past:
        stays |= func.coalesce(is_earlier & carried.was_dated(held), False)

    unsuperseded = workspace.keep(sa.select(held.c.fingerprint).where(~is_superseded | stays))
    is_left = held.c.fingerprint.in_(sa.select(unsuperseded.c.fingerprint))
    alive = is_left & (stays | ~coverage.is_read_again(held))
    select = sa.select(*(held.c[c.name] for c in SUSPENDED.columns), held.c.changes, alive.label("alive"))
    if coverage.instant:
        select = select.add_columns(is_unchanged.label("is_unchanged"))
    rows = workspace.keep(select.where(alive | is_earlier), numbered=True)
    return replace(carried, rows=rows, unsuperseded=unsuperseded, correctable=rows if keeps_past else None)


def _key_came_again(held: sa.FromClause, batch: Batch, coverage: Coverage) -> Expression:
    """Return whether a fresh row has a held row's key, and no earlier cursor value.

    If rows are partial, the fresh one must also have a value in each column in which the held one has.
    """
    rows = batch.rows
    pairs = key_pairs(held, rows, batch.identity)
    is_later = getattr(func, "try")(func.cast_to_type(held.c.cursor_value, rows.c[POINT]) > rows.c[POINT])
    if coverage.may_be_late and not coverage.is_partial:
        is_later |= held.c.cursor_value.is_not(None) & rows.c[POINT].is_(None)
    has_its_key = (ours.is_not_distinct_from(theirs) for ours, theirs in pairs)
    arrived = sa.exists().where(*has_its_key, ~rows.c[BAD_KEY], ~func.coalesce(is_later, False))
    if coverage.is_partial:
        given = func.list_value(*(sa.case((rows.c[c.name].is_not(None), c.name)) for c in batch.columns))
        arrived = arrived.where(func.list_has_all(given, filled_keys(held.c.row_values)))
    is_key_known = held.c.row_key.is_not(None) | sa.and_(*(ours.is_not(None) for ours, _ in pairs))
    return arrived & is_key_known


def came_again(carried: Carried, staged: Staged) -> sa.FromClause:
    """Return the NUMBER of each fresh row that takes the place of a held one. Any further copy was not held."""
    workspace = carried.workspace
    raw = staged.raw.table
    if carried.unsuperseded is None:
        return workspace.keep(sa.select(raw.c.rowid.label(NUMBER)).where(sa.false()))
    held = carried.reviewed.rows
    is_superseded = held.c.fingerprint.not_in(sa.select(carried.unsuperseded.c.fingerprint))
    alike = sa.select(held.c.row_values, func.count().label("copies")).group_by(held.c.row_values)
    counted = alike.where(is_superseded).subquery()
    from_last = func.row_number().over(partition_by=counted.c.row_values, order_by=raw.c.rowid.desc())
    select = sa.select(raw.c.rowid.label(NUMBER), (from_last <= counted.c.copies).label("was_held"))
    twins = select.where(raw_values(staged) == counted.c.row_values).subquery()
    return workspace.keep(sa.select(twins.c[NUMBER]).where(twins.c.was_held))
