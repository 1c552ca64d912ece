"""Reinstated rows: those that a read of a whole dated source has made current again, as of that read.

That happens to a key's latest row if the key has come back, or if its date has gone backwards. The observation only
repeats that row. So if a newer row then arrives which is dated before the read, it must repeat that one instead.
"""

from collections.abc import Sequence
from datetime import datetime

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.dialects import same
from dwtools.dimensions.history import PLACE, Ties, in_order
from dwtools.dimensions.observations import AT, ID, KIND, MASK, NEW, is_live, observed_again
from dwtools.dimensions.tables import DimensionTables

_READ_AT = "dw__read_at"
_ROW_AT = "dw__row_at"  # the date of the row that was reinstated


def reinstate_late_rows(
    tables: DimensionTables, stored: sa.FromClause, rows: sa.FromClause, reads: Sequence[datetime], ties: Ties
) -> sa.FromClause:
    """Return some keys' observations, in which each late row also takes the place of a reinstated one that it follows.

    Args:
        tables: The dimension's tables.
        stored: The observations of earlier loads, with any that this load moves or withdraws.
        rows: Those that stay, and the NEW ones.
        reads: The instants at which any row was reinstated.
        ties: How to order observations of one instant.
    """
    workspace = tables.workspace
    if not reads:
        return rows
    reinstated = _find_reinstated(tables, stored, reads)
    if not workspace.any(reinstated):
        return rows

    ordered = in_order(workspace, rows, ties)
    is_the_row = ordered.c[AT] == reinstated.c[_ROW_AT]
    is_late = ordered.c[NEW] & ordered.c[AT].between(reinstated.c[_ROW_AT], reinstated.c[_READ_AT])
    stays = sa.exists().where(rows.c[ID] == reinstated.c[ID], rows.c[AT] == reinstated.c[_READ_AT])
    last = (
        sa.select(reinstated.c[ID], reinstated.c[_READ_AT], func.max(ordered.c[PLACE]).label(PLACE))
        .where(ordered.c[ID] == reinstated.c[ID], is_the_row | is_late, stays)
        .group_by(reinstated.c[ID], reinstated.c[_READ_AT])
        .subquery()
    )
    again = observed_again(ordered, rows, last.c[_READ_AT])
    again = again.where(same(ordered, last, (ID, PLACE)), ordered.c[NEW], ordered.c[AT] < last.c[_READ_AT])
    return workspace.keep(sa.union_all(sa.select(rows), again))


def _find_reinstated(tables: DimensionTables, stored: sa.FromClause, reads: Sequence[datetime]) -> sa.FromClause:
    """Return the ID and both dates of each stored observation that is dated at a read, and repeats an earlier one."""
    layout = tables.layout
    live = sa.select(stored).where(is_live(stored.c[KIND]))
    repeat = live.where(stored.c[AT].in_(reads)).subquery()
    row = live.subquery()
    agrees = (
        repeat.c[column.name].is_not_distinct_from(row.c[column.name])
        | ~(layout.carries(repeat.c[MASK], column) & layout.carries(row.c[MASK], column))
        for column in layout.values
    )
    # A key may have been reinstated several times, and a row's own date may happen to be that of a read.
    own_date = func.coalesce(func.max(sa.case((row.c[AT].not_in(reads), row.c[AT]))), func.min(row.c[AT]))
    select = sa.select(repeat.c[ID], repeat.c[AT].label(_READ_AT), own_date.label(_ROW_AT))
    select = select.where(repeat.c[ID] == row.c[ID], row.c[AT] < repeat.c[AT], *agrees)
    return tables.workspace.keep(select.group_by(repeat.c[ID], repeat.c[AT]))
