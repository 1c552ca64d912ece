"""Held rows of incremental files, whose dates have turned out not to be in the order of their cursor values.

Such a row is dated by the load that brought it, and is usually tried again at that date. But files can come late, so
an older row of its key may have loaded since, or a newer one before. It then counts as a row of the present load.
"""

from dataclasses import replace

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.capture.cursor import points
from dwtools.capture.window import POINT
from dwtools.core import types
from dwtools.core.types import Column
from dwtools.dialects import cast
from dwtools.dimensions.context import ScdLoad
from dwtools.dimensions.observations import AT, ID, KIND, SILENT, is_live, observe
from dwtools.dimensions.stored_history import numbered_keys, read_history
from dwtools.dimensions.tables import DimensionTables
from dwtools.loading.batch import SUPERSEDED, Batch, replacing
from dwtools.tables.staged import NUMBER


def redate_late_retries(load: ScdLoad, tables: DimensionTables, batch: Batch) -> Batch:
    """Return the batch with each such row dated now, where it is compared by its cursor value like a fresh one."""
    cursor = load.conformed.cursor
    is_incremental_file = load.conformed.extract.window.settled is not None
    if load.is_dated or load.options.as_of or not is_incremental_file or cursor is None or cursor in batch.key:
        return batch
    workspace = batch.workspace
    if not workspace.any(batch.good, batch.good.c[AT] < load.at):
        return batch
    late = _out_of_order(load, tables, batch, cursor)
    if not workspace.any(late):
        return batch
    rows = batch.rows
    is_late = rows.c[NUMBER].in_(sa.select(late.c[NUMBER]))
    at = sa.case((is_late, cast(load.at, types.TIMESTAMP)), else_=rows.c[AT])
    return _keep_latest(replace(batch, rows=workspace.view(replacing(rows, AT, at))))


def _out_of_order(load: ScdLoad, tables: DimensionTables, batch: Batch, cursor: Column) -> sa.FromClause:
    """Return the retried rows whose date and cursor value disagree on their place among their key's rows."""
    workspace = batch.workspace
    rows = observe(batch, batch.good, tables.layout, cursor)
    keys = numbered_keys(tables, [sa.select(rows).where(rows.c[AT] < load.at).subquery()])
    stored = read_history(tables, keys, rows, tables.dimension.snapshots)
    earlier = stored.earlier
    incoming = stored.incoming

    point = points(workspace, earlier, cursor, load.conformed.extract.window.settled, str(tables.target.name))
    of_stored = sa.select(earlier.c[ID], earlier.c[AT], sa.case((is_live(earlier.c[KIND]), point)).label(POINT))
    of_batch = sa.select(incoming.c[ID], incoming.c[AT], incoming.c[POINT])
    others = workspace.keep(sa.union_all(of_stored.where(earlier.c[KIND] != SILENT), of_batch))

    # A stored delete has no cursor value, but its tombstone has already superseded any older row.
    is_older = func.coalesce(others.c[POINT] < incoming.c[POINT], True)
    is_newer = others.c[POINT] > incoming.c[POINT]
    disagrees = ((others.c[AT] >= incoming.c[AT]) & is_older) | ((others.c[AT] <= incoming.c[AT]) & is_newer)
    retried = sa.select(incoming).where(incoming.c[AT] < load.at, incoming.c[POINT].is_not(None))
    is_of_its_key = others.c[ID] == incoming.c[ID]
    misplaced = workspace.keep(retried.where(sa.exists().where(is_of_its_key, disagrees)))

    # A key's newest row must not be left behind an older one that is dated now.
    is_newest = ~sa.exists().where(is_of_its_key, is_newer)
    newest = retried.where(incoming.c[ID].in_(sa.select(misplaced.c[ID])), is_newest)
    return workspace.keep(sa.union_all(sa.select(misplaced), newest))


def _keep_latest(batch: Batch) -> Batch:
    """Return the batch with all but the latest good row of each key and date superseded."""
    good = batch.good
    rows = batch.rows
    place = func.row_number().over(
        partition_by=[*(good.c[column.name] for column in batch.key), good.c[AT]],
        order_by=[good.c[POINT].desc().nulls_first(), good.c[NUMBER].desc()],
    )
    ranked = sa.select(good.c[NUMBER], place.label("dw__place")).subquery()
    older = batch.workspace.keep(sa.select(ranked.c[NUMBER]).where(ranked.c.dw__place > 1))
    is_superseded = rows.c[SUPERSEDED] | rows.c[NUMBER].in_(sa.select(older.c[NUMBER]))
    return replace(batch, rows=batch.workspace.view(replacing(rows, SUPERSEDED, is_superseded)))
