"""Held rows of incremental files, whose dates have turned out not to be in the order of their cursor values.

Such a row is dated by the load that brought it, and is usually tried again at that date. But files can come late. If a
newer row of its key came before it, it is superseded. If an older one has loaded since, it is dated just after that.
"""

from dataclasses import replace

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.capture.cursor import points
from dwtools.capture.window import POINT
from dwtools.core.types import Column
from dwtools.dialects import Workspace
from dwtools.dimensions.context import ScdLoad
from dwtools.dimensions.observations import AT, ID, KIND, SILENT, is_live, observe, shifted
from dwtools.dimensions.stored_history import numbered_keys, read_history
from dwtools.dimensions.tables import DimensionTables
from dwtools.loading.batch import SUPERSEDED, Batch, replacing
from dwtools.tables.staged import NUMBER

_DATED = "dw__dated"
_IS_RETRIED = "dw__is_retried"


def order_late_retries(load: ScdLoad, tables: DimensionTables, batch: Batch) -> Batch:
    """Return the batch with its retried rows superseded or dated as their cursor values call for."""
    cursor = load.conformed.cursor
    is_incremental_file = load.conformed.extract.window.settled is not None
    if load.is_dated or load.options.as_of or not is_incremental_file or cursor is None or cursor in batch.key:
        return batch
    workspace = batch.workspace
    if not workspace.any(batch.good, batch.good.c[AT] < load.at):
        return batch

    seen = _rows_of_retried_keys(load, tables, batch, cursor)
    stale = _find_stale(workspace, seen)
    dates = _new_dates(workspace, seen, stale)
    redated = replacing(seen, AT, func.coalesce(dates.c[_DATED], seen.c[AT]))
    redated = redated.select_from(seen.outerjoin(dates, dates.c[NUMBER] == seen.c[NUMBER]))
    # An earlier load may have put a newer row just after the same older one.
    stale = workspace.keep(sa.union(sa.select(stale), sa.select(_find_stale(workspace, workspace.keep(redated)))))
    if not (workspace.any(stale) or workspace.any(dates)):
        return batch

    rows = batch.rows
    marks = {
        AT: func.coalesce(dates.c[_DATED], rows.c[AT]),
        SUPERSEDED: rows.c[SUPERSEDED] | rows.c[NUMBER].in_(sa.select(stale.c[NUMBER])),
    }
    select = sa.select(*(marks.get(column.name, column).label(column.name) for column in rows.c))
    joined = rows.outerjoin(dates, dates.c[NUMBER] == rows.c[NUMBER])
    return replace(batch, rows=workspace.view(select.select_from(joined)))


def _rows_of_retried_keys(load: ScdLoad, tables: DimensionTables, batch: Batch, cursor: Column) -> sa.FromClause:
    """Return the ID, AT and POINT of those keys' good rows and stored observations. A stored one has no NUMBER."""
    workspace = batch.workspace
    rows = observe(batch, batch.good, tables.layout, cursor)
    keys = numbered_keys(tables, [sa.select(rows).where(rows.c[AT] < load.at).subquery()])
    stored = read_history(tables, keys, rows, tables.dimension.snapshots)
    earlier = stored.earlier
    incoming = stored.incoming

    is_retried = (incoming.c[AT] < load.at).label(_IS_RETRIED)
    of_batch = sa.select(*(incoming.c[name] for name in (ID, AT, POINT, NUMBER)), is_retried)
    point = points(workspace, earlier, cursor, load.conformed.extract.window.settled, str(tables.target.name))
    of_stored = sa.select(earlier.c[ID], earlier.c[AT], sa.case((is_live(earlier.c[KIND]), point)))
    of_stored = of_stored.add_columns(sa.null(), sa.false()).where(earlier.c[KIND] != SILENT)
    return workspace.keep(sa.union_all(of_batch, of_stored))


def _find_stale(workspace: Workspace, seen: sa.FromClause) -> sa.FromClause:
    """Return the NUMBER of each of the batch's rows that came after a newer row, where either of them is retried."""
    other = seen.alias()
    came_after_newer = sa.exists().where(
        other.c[ID] == seen.c[ID],
        other.c[AT] <= seen.c[AT],
        other.c[POINT] > seen.c[POINT],
        seen.c[_IS_RETRIED] | other.c[_IS_RETRIED],
    )
    return workspace.keep(sa.select(seen.c[NUMBER]).where(seen.c[NUMBER].is_not(None), came_after_newer))


def _new_dates(workspace: Workspace, seen: sa.FromClause, stale: sa.FromClause) -> sa.FromClause:
    """Return the NUMBER and the new date of each retried row that must follow an older row, which loaded after it."""
    place = func.row_number().over(partition_by=seen.c[ID], order_by=[seen.c[POINT], seen.c[AT]])
    retried = sa.select(seen, place.label("dw__place")).where(seen.c[_IS_RETRIED], seen.c[POINT].is_not(None))
    rows = workspace.keep(retried.where(seen.c[NUMBER].not_in(sa.select(stale.c[NUMBER]))))

    # A stored delete has no cursor value. But its tombstone supersedes an older row, and holds one that may be.
    is_older = func.coalesce(seen.c[POINT] < rows.c[POINT], True)
    just_after = shifted(func.max(seen.c[AT]), func.max(rows.c.dw__place))
    select = sa.select(rows.c[NUMBER], just_after.label(_DATED)).group_by(rows.c[NUMBER])
    is_stored = (seen.c[ID] == rows.c[ID]) & seen.c[NUMBER].is_(None)
    return workspace.keep(select.where(is_stored, seen.c[AT] >= rows.c[AT], is_older))
