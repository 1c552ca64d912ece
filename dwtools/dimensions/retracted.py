"""Changes that a source of dated rows no longer has, because their rows were deleted or given another date.

Only the user knows whether a source holds every change, so history is never rewritten unless `retracted` says so. With
"withdraw", a change from before a key's first row stays, since old rows are purged. With "withdraw_all" it goes too.
"""

from datetime import datetime

import sqlalchemy as sa

from dwtools.dialects import Expression, same
from dwtools.dimensions.comparison import StoredRows
from dwtools.dimensions.context import ObservedBatch
from dwtools.dimensions.layout import FROM, TO
from dwtools.dimensions.observations import AT

_FIRST = "dw__first"
_LAST = "dw__last"


def find_retracted(observed: ObservedBatch, stored: StoredRows) -> sa.Select[tuple[object, ...]]:
    """Select the key and date of each stored change that a source of every change lacks."""
    times = stored.times()
    spans = _spans(observed, sa.true())
    is_covered = same(spans, times, stored.key)
    if observed.load.options.retracted == "withdraw":
        is_covered &= spans.c[_FIRST] < times.c[AT]
    return _lacked(observed, times).where(sa.exists().where(is_covered), times.c[AT] < observed.tables.open_end)


def has_histories(observed: ObservedBatch) -> bool:
    """Return whether a batch has rows of several dates for one key, and so is no list of each key's present row."""
    good = observed.batch.good
    key = [good.c[column.name] for column in observed.batch.key]
    several = sa.select(*key).group_by(*key).having(sa.func.min(good.c[AT]) < sa.func.max(good.c[AT]))
    return observed.tables.workspace.any(several.subquery())


def count_gaps(observed: ObservedBatch, stored: StoredRows, present: datetime) -> int:
    """Return how often a version starts or ends before its key's last row, at a date that the source lacks.

    A later version is a date that has gone backwards, which `overtaken.py` deals with. A version from a snapshot never
    was a row of the source.
    """
    versions = stored.versions
    key = [versions.c[column.name] for column in stored.key]
    ends = (FROM,) if observed.load.deletes else (FROM, TO)  # a key's absence may have ended a version
    times = sa.union_all(*(sa.select(*key, versions.c[end.name].label(AT)) for end in ends)).subquery()
    spans = _spans(observed, observed.batch.rows.c[AT] <= present)
    is_before_last = sa.exists().where(same(spans, times, stored.key), times.c[AT] < spans.c[_LAST])
    gaps = _lacked(observed, times).where(is_before_last)
    if snapshots := [snapshot.taken_at for snapshot in observed.tables.dimension.snapshots]:
        gaps = gaps.where(~times.c[AT].between(min(snapshots), max(snapshots)))
    return observed.tables.workspace.count(gaps.subquery())


def _spans(observed: ObservedBatch, where: Expression) -> sa.FromClause:
    """Return each key with the first and last date of its rows."""
    rows = observed.batch.rows
    key = [rows.c[column.name] for column in observed.batch.key]
    dates = (sa.func.min(rows.c[AT]).label(_FIRST), sa.func.max(rows.c[AT]).label(_LAST))
    return sa.select(*key, *dates).where(where).group_by(*key).subquery()


def _lacked(observed: ObservedBatch, times: sa.FromClause) -> sa.Select[tuple[object, ...]]:
    """Select the keys and dates that the batch has no row for. A key with a held row may have any."""
    batch = observed.batch
    is_in_source = sa.exists().where(same(batch.rows, times, [*batch.key, AT]))
    has_held_row = sa.exists().where(same(batch.rows, times, batch.key), batch.is_suspended)
    return sa.select(times).where(~is_in_source, ~has_held_row).distinct()
