"""Counting what a load did to the held rows, for its result. `held` are the rows that are held afterwards."""

from datetime import datetime

import sqlalchemy as sa

from dwtools.core import types
from dwtools.dialects import cast
from dwtools.loading.batch import Batch
from dwtools.loading.suspense.ledger_rows import was_past
from dwtools.loading.suspense.review import find_twins
from dwtools.loading.suspense.state import Carried, Reviewed, retry_number
from dwtools.tables.staged import NUMBER, Staged


def count_reprocessed(reviewed: Reviewed, staged: Staged, batch: Batch) -> int:
    """Return how many rows that were held are good now."""
    if not reviewed.count:
        return 0
    good = batch.good
    twins = find_twins(reviewed, staged)
    was_held = (good.c[NUMBER] < 0) | good.c[NUMBER].in_(sa.select(twins.c[NUMBER]))
    return min(reviewed.workspace.count(good, was_held), reviewed.count)


def count_past_states(carried: Carried, held: sa.FromClause | None, instant: datetime | None) -> int:
    """Return how many rows wait to load at the date of a snapshot before this one."""
    if held is None or instant is None:
        return 0
    is_earlier = cast(held.c.observed_at, types.TIMESTAMP) < instant
    is_past = carried.was_dated(held) | was_past(held)
    if carried.uncorrected:
        is_past |= carried.uncorrected.is_past(held)
    return carried.workspace.count(held, is_earlier, is_past, held.c.rejected_by.is_(None))


def count_dropped(carried: Carried, held: sa.FromClause | None, batch: Batch) -> int:
    """Return how many rows are released although neither they nor their key arrived."""
    left = carried.unsuperseded
    retried = carried.rows
    if left is None or retried is None:
        return 0
    number = retry_number(retried)
    is_settled = number.in_(sa.select(batch.rows.c[NUMBER]).where(batch.rows.c[NUMBER] < 0, ~batch.is_suspended))
    is_good = number.in_(sa.select(batch.good.c[NUMBER]).where(batch.good.c[NUMBER] < 0))
    loaded = sa.select(retried.c.fingerprint).where(is_settled & (retried.c.alive | is_good))
    is_dropped = [left.c.fingerprint.not_in(loaded)]
    if held is not None:
        is_dropped.append(left.c.fingerprint.not_in(sa.select(held.c.fingerprint)))
    return carried.workspace.count(left, *is_dropped)
