"""Accounting for every row that was read."""

from typing import NamedTuple

import sqlalchemy as sa

from dwtools.capture.window import EARLY
from dwtools.loading.batch import SUPERSEDED
from dwtools.loading.changeset import ACTION, ChangeSet
from dwtools.tables.staged import NUMBER


class Counts(NamedTuple):
    read: int
    inserted: int
    updated: int
    deleted: int
    unchanged: int
    superseded: int
    suspended: int


def count_fates(planned: ChangeSet) -> Counts:
    """Count what becomes of a batch's rows. One that was only looked at again, and changed nothing, is not `read`."""
    batch = planned.made or planned.batch
    source = planned.batch
    rows = batch.rows
    touched = planned.touched
    count = sa.func.count()
    fresh = ~rows.c[EARLY]
    action = touched.c[ACTION]
    ((suspended, superseded, good),) = batch.workspace.fetch(
        sa.select(
            count.filter(batch.is_suspended, rows.c[NUMBER] >= 0),
            count.filter(fresh, rows.c[SUPERSEDED]),
            count.filter(fresh, ~rows.c[SUPERSEDED], ~batch.is_suspended),
        )
    )
    ((inserted, updated, deleting, stale, differing),) = batch.workspace.fetch(
        sa.select(
            count.filter(action == "insert"),
            count.filter(action == "update"),
            count.filter(action == "delete", touched.c[NUMBER].is_not(None)),
            count.filter(action == "stale", ~touched.c[EARLY]),
            count.filter(~touched.c[EARLY], action != "retag"),
        )
    )
    if planned.made:
        suspended = batch.workspace.count(source.rows, source.is_suspended, source.rows.c[NUMBER] >= 0)
    unchanged = good - differing
    superseded = superseded + stale
    read = inserted + updated + deleting + unchanged + superseded + suspended
    return Counts(read, inserted, updated, planned.deleted, unchanged, superseded, suspended)
