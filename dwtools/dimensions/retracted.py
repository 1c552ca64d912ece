"""Past changes that a source of dated rows no longer has, because their rows were deleted or given another date."""

from datetime import datetime

import sqlalchemy as sa

from dwtools.dialects import same
from dwtools.dimensions.comparison import StoredRows
from dwtools.dimensions.context import ObservedBatch
from dwtools.dimensions.observations import AT


def find_retracted(observed: ObservedBatch, stored: StoredRows, present: datetime) -> sa.Select[tuple[object, ...]]:
    """Select the key and date of each stored change that a whole source lacks, between two that it has.

    An earlier change may only have been purged. A later one is a date that has gone backwards: see `overtaken.py`.
    """
    batch = observed.batch
    rows = batch.rows
    key = [rows.c[column.name] for column in batch.key]
    first = sa.func.min(rows.c[AT])
    last = sa.func.max(rows.c[AT])
    past = sa.select(*key, first.label("dw__first"), last.label("dw__last")).where(rows.c[AT] <= present)
    spans = past.group_by(*key).having(first < last).subquery()

    times = stored.times()
    is_between = sa.exists().where(
        same(spans, times, batch.key), spans.c.dw__first < times.c[AT], times.c[AT] < spans.c.dw__last
    )
    is_in_source = sa.exists().where(same(rows, times, [*batch.key, AT]))
    has_held_row = sa.exists().where(same(rows, times, batch.key), batch.is_suspended)
    return sa.select(times).where(is_between, ~is_in_source, ~has_held_row).distinct()
