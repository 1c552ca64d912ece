"""Keys whose date has gone backwards in a source of dated rows.

A key's latest row is *overtaken* if the dimension has a later observation of that key. The row is then either a late
change or the key's present state.
"""

from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core import types
from dwtools.dialects import cast, same
from dwtools.dimensions.comparison import Differences, StoredRows, compare
from dwtools.dimensions.context import ObservedBatch
from dwtools.dimensions.layout import PASSIVE
from dwtools.dimensions.observations import AT, DELETE, KIND, ORDER, UPDATE, observed_again
from dwtools.dimensions.redating import SetBack, find_clocks_set_back
from dwtools.tables.staged import NUMBER


def make_overtaken_current(observed: ObservedBatch, stored: StoredRows) -> tuple[sa.Select[Any], SetBack | None]:
    """Return what makes a whole source's rows current again.

    That is an observation at the instant of this read or, where the clocks were set back, a move of the stored ones.
    """
    overtaken = _find_overtaken(observed, stored).observations
    times = stored.times()
    past = sa.select(times).where(times.c[AT] <= observed.load.at).subquery()
    set_back = find_clocks_set_back(observed, overtaken, past)
    select = sa.select(overtaken)
    if set_back is not None:
        select = select.where(overtaken.c[NUMBER].not_in(sa.select(set_back.rows.c[NUMBER])))
    return select, set_back


def count_overtaken(observed: ObservedBatch, stored: StoredRows) -> int:
    """Return how many keys' latest rows history has gone past, and left with other values than those rows have."""
    layout = observed.tables.layout
    overtaken = _find_overtaken(observed, stored)
    rows = overtaken.observations
    assert overtaken.before is not None
    ignored = (*layout.key, *layout.of(PASSIVE, "type0"))
    compared = [column for column in observed.batch.columns if column not in ignored]
    says_same = sa.exists().where(same(rows, overtaken.before, [NUMBER, *compared]))
    return observed.tables.workspace.count(rows, (rows.c[KIND] == DELETE) | ~says_same)


def _find_overtaken(observed: ObservedBatch, stored: StoredRows) -> Differences:
    """Return each overtaken row as if it were observed now, where that differs from what is stored for now."""
    batch = observed.batch
    key = batch.key
    rows = observed.observations
    at = observed.load.at
    place = func.row_number().over(
        partition_by=[rows.c[column.name] for column in key],
        order_by=[rows.c[AT].desc(), rows.c[KIND] == UPDATE, rows.c[ORDER].desc()],
    )
    latest = sa.select(rows, place.label("dw__place")).where(rows.c[AT] <= at).subquery()

    times = stored.times()
    is_overtaken = sa.exists().where(same(times, latest, key), times.c[AT] > latest.c[AT], times.c[AT] <= at)
    has_held_row = sa.exists().where(same(batch.rows, latest, key), batch.is_suspended)
    select = observed_again(latest, rows, cast(at, types.TIMESTAMP))
    overtaken = observed.tables.workspace.view(select.where(latest.c.dw__place == 1, is_overtaken, ~has_held_row))
    return compare(observed, stored, overtaken, skips_repeats=True, skips_void_deletes=True)
