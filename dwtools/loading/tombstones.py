"""Tombstones: the cursor value of each soft delete that came in a file, so that a late file cannot undo it.

A stored row's cursor value keeps an older row from overwriting it. A deleted row has none, so a table beside the target
keeps that value instead. A database source needs no tombstones, since it shows only each row's present state.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import sqlalchemy as sa

from dwtools.capture.cursor import literal, points
from dwtools.capture.window import POINT
from dwtools.core.types import Column
from dwtools.dialects import Expression, Rows, same
from dwtools.loading.batch import GONE, SUPERSEDED, Batch, replacing, with_held
from dwtools.loading.changeset import ACTION, Change, ChangeSet, Need, rewrite
from dwtools.loading.conformed import Conformed
from dwtools.loading.planner import Planner
from dwtools.loading.target import Target
from dwtools.tables.staged import BAD_KEY, NUMBER

TOMBSTONES = "dw_deleted_{}"
_MAY_BE_OLDER = (
    "An earlier batch deleted this key, and no cursor value shows that this row is later than the delete. "
    "To bring the row back, give it a later cursor value, or load it with the option full."
)


@dataclass(frozen=True)
class Tombstones:
    """The tombstones of a batch's keys."""

    conformed: Conformed
    cursor: Column
    table: Target
    rows: sa.FromClause  # the key and the cursor
    starts_afresh: bool  # all that are stored are void
    void: sa.FromClause | None  # otherwise, those that a full load overrules

    @classmethod
    def read(cls, planner: Planner, target: Target, conformed: Conformed) -> "Tombstones | None":
        """Return the tombstones that bear on a load, or None if it is of a sort that has none."""
        batch = conformed.batch
        extract = conformed.extract
        cursor = conformed.cursor
        is_of_file = not extract.owner.places and not batch.is_events
        is_dated = "effective" in extract.roles or planner.capabilities.reads_all
        if not (is_of_file and "deleted" in extract.roles and cursor and batch.key) or is_dated or cursor in batch.key:
            return None

        is_complete = extract.absent == "delete" and not planner.verification
        starts_afresh = extract.last is None or not extract.continues or is_complete
        table = target.beside(TOMBSTONES)
        columns = (*batch.key, cursor)
        keyed = _keyed_rows(batch)
        keys = Rows(batch.workspace, sa.select(*(keyed.c[column.name] for column in batch.key)), batch.key)
        stored = replace(table, rows=0 if starts_afresh else table.rows).snapshot(batch.workspace, columns, keys)
        in_batch = sa.exists().where(same(keyed, stored, batch.key))
        rows = batch.workspace.keep(sa.select(*(stored.c[column.name] for column in columns)).where(in_batch))
        if starts_afresh or not planner.options.full:
            return cls(conformed, cursor, table, rows, starts_afresh, void=None)
        is_sent = sa.exists().where(same(batch.good, rows, batch.key), batch.good.c[NUMBER] >= 0)  # and not retried
        standing = batch.workspace.keep(sa.select(rows).where(~is_sent))
        void = batch.workspace.keep(sa.select(rows).where(is_sent))
        return cls(conformed, cursor, table, standing, starts_afresh, void)

    def plan(self, plan: Callable[[Batch], ChangeSet], batch: Batch) -> ChangeSet:
        """Return what `plan` makes of a batch, without the rows that would undo a delete, and with new tombstones."""
        batch = self._supersede_older(batch)
        planned = plan(batch)
        with_doubtful_held = self._hold_doubtful(batch, planned)
        if with_doubtful_held is not None:
            planned = plan(with_doubtful_held)
        return self._record(planned)

    def _supersede_older(self, batch: Batch) -> Batch:
        """Return the batch with each row superseded that is older than the delete of its key."""
        workspace = batch.workspace
        if not workspace.any(self.rows):
            return batch
        good = batch.good
        is_older = self.conformed.extract.window.is_stale(workspace, good, self.rows, self.cursor)
        if self.void is not None:  # a full load gives up the held rows that it lacks
            is_older |= self._is_in_doubt(good)
        older = workspace.keep(sa.select(good.c[NUMBER]).where(same(good, self.rows, batch.key), is_older))
        is_superseded = batch.rows.c[SUPERSEDED] | batch.rows.c[NUMBER].in_(sa.select(older.c[NUMBER]))
        return replace(batch, rows=workspace.view(replacing(batch.rows, SUPERSEDED, is_superseded)))

    def _hold_doubtful(self, batch: Batch, planned: ChangeSet) -> Batch | None:
        """Return the batch with each row held that would undo a delete which may be later. None if there is no such."""
        workspace = batch.workspace
        if not workspace.any(self.rows):
            return None
        good = batch.good
        touched = planned.touched
        inserts = sa.select(touched.c[NUMBER]).where(touched.c[ACTION] == "insert")
        inserted = sa.select(good).where(good.c[NUMBER].in_(inserts)).subquery()
        # A dimension can have two rows of a key, one of them retried, and counts only the first as inserted.
        is_coming_back = sa.exists().where(same(inserted, self.rows, batch.key))
        select = sa.select(good.c[NUMBER]).where(same(good, self.rows, batch.key))
        doubtful = workspace.keep(select.where(is_coming_back, self._is_in_doubt(good)))
        if not workspace.any(doubtful):
            return None
        return with_held(batch, doubtful, _MAY_BE_OLDER)

    def _is_in_doubt(self, rows: sa.FromClause) -> Expression:
        """Return whether no cursor value orders a row and its key's tombstone.

        A delete without a value is taken to be later than every row that has loaded, and so than the watermark. It
        may also be later than a row that was held.
        """
        point = rows.c[POINT]
        deleted_at = self._points()
        watermark = self.conformed.extract.watermark
        is_new: Expression = sa.true() if watermark is None else point > literal(watermark, self.cursor)
        is_new &= rows.c[NUMBER] >= 0
        return point.is_(None) | sa.case((deleted_at.is_(None), ~is_new), else_=point == deleted_at)

    def _points(self) -> Expression:
        return points(self.conformed.batch.workspace, self.rows, self.cursor, None, str(self.table.name))

    def _record(self, planned: ChangeSet) -> ChangeSet:
        """Return the change set with a tombstone for each of the batch's deletes that may be the latest of its key.

        A delete that is held gets one too, so that no older row loads while it waits.
        """
        batch = self.conformed.batch
        workspace = batch.workspace
        deletes = _last_deletes(batch)
        columns = (*batch.key, self.cursor)
        if self.starts_afresh and self.table.rows:
            planned = planned.then([Change.clear(workspace, self.table.name)])

        select = sa.select(*(deletes.c[column.name] for column in columns))
        if workspace.any(self.rows):
            deleted_at = self._points()
            is_known = sa.case((deleted_at.is_(None), self._is_in_doubt(deletes)), else_=deleted_at >= deletes.c[POINT])
            select = select.where(~sa.exists().where(same(self.rows, deletes, batch.key), is_known))
        new = workspace.keep(select)
        is_any_void = self.void is not None and workspace.any(self.void)
        if not (is_any_void or workspace.any(new)):
            return planned
        replaced = [sa.select(self.rows).where(sa.exists().where(same(new, self.rows, batch.key)))]
        if self.void is not None:
            replaced.append(sa.select(self.void))
        old = workspace.view(sa.union_all(*replaced))
        changes = rewrite(workspace, self.table.name, old, new, columns, len(batch.key))
        return planned.then(changes, [Need(self.table, columns, new, [batch.key])])


def _keyed_rows(batch: Batch) -> sa.FromClause:
    """Return the rows that are good or held, and whose keys can be read."""
    return sa.select(batch.rows).where(~batch.rows.c[BAD_KEY], ~batch.rows.c[SUPERSEDED]).subquery()


def _last_deletes(batch: Batch) -> sa.FromClause:
    """Return one delete for each key that has any: one without a cursor value, or else the latest."""
    rows = _keyed_rows(batch)
    key = [rows.c[column.name] for column in batch.key]
    place = sa.func.row_number().over(partition_by=key, order_by=rows.c[POINT].desc().nulls_first())
    ranked = sa.select(rows, place.label("dw__place")).where(rows.c[GONE]).subquery()
    return sa.select(ranked).where(ranked.c.dw__place == 1).subquery()
