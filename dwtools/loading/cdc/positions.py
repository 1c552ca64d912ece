"""What a plain table knows from the events that it has had.

A table beside it keeps each key's last sequence number, deleted or not, and for any column that the last event lacked,
the number of the event that gave its value.
"""

from dataclasses import dataclass

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.capture.feed import SEQUENCE
from dwtools.core import types
from dwtools.core.types import Column
from dwtools.dialects import Expression, Rows, as_map, cast, same
from dwtools.loading.batch import Batch, carries
from dwtools.loading.cdc.key_changes import IS_LIVE, LAST, given_by
from dwtools.loading.target import Target

POSITIONS = "dw_positions_{}"
DELETED = Column("dw_deleted", types.BOOLEAN)
OLDER = Column("dw_older", types.TEXT)


def given_at(positions: sa.FromClause, column: Column) -> Expression:
    """Return the sequence number of the event that gave a stored value."""
    older = func.map_extract_value(as_map(positions.c[OLDER.name]), column.name)
    return func.coalesce(cast(older, SEQUENCE.type), positions.c[SEQUENCE.name])


@dataclass(frozen=True)
class TablePast:
    """The `Past` of a plain table: its stored rows, and the positions beside it."""

    batch: Batch
    target: Target
    positions: Target

    def rows(self, near: Rows) -> sa.FromClause:
        workspace = self.batch.workspace
        key = self.batch.key
        keys = near.select.distinct().subquery()
        snapshot = self.target.snapshot(workspace, self.batch.columns, near)
        stored = sa.select(snapshot, sa.true().label(IS_LIVE)).subquery()
        positions = self.positions.snapshot(workspace, (*key, SEQUENCE, DELETED, OLDER), near)
        select = sa.select(
            keys,
            positions.c[SEQUENCE.name].label(LAST),
            func.coalesce(stored.c[IS_LIVE], False).label(IS_LIVE),
            *(stored.c[column.name] for column in self.batch.value_columns),
            *(given_at(positions, column).label(given_by(i)) for i, column in enumerate(self.batch.value_columns)),
        )
        joined = keys.outerjoin(stored, same(keys, stored, key)).outerjoin(positions, same(keys, positions, key))
        one_each = sa.dialects.postgresql.distinct_on(*keys.c)
        return workspace.keep(select.select_from(joined).ext(one_each))

    def has_applied(self, near: Rows, events: sa.FromClause) -> Expression:
        """Return whether a later event has given each value that this one lacks, or has deleted the row."""
        past = self.rows(near)
        sequence = events.c[SEQUENCE.name]
        values = self.batch.value_columns
        is_given = (carries(events, c.name) | (past.c[given_by(i)] >= sequence) for i, c in enumerate(values))
        return sa.exists().where(same(past, events, self.batch.key), past.c[LAST] >= sequence, *is_given)

    def knows(self, near: Rows, events: sa.FromClause) -> Expression:
        past = self.rows(near)
        is_past = past.c[LAST] >= events.c[SEQUENCE.name]
        return sa.exists().where(same(past, events, self.batch.key), past.c[IS_LIVE] | is_past)

    def has_ended(self, near: Rows, events: sa.FromClause) -> Expression:
        past = self.rows(near)
        is_later = past.c[LAST] > events.c[SEQUENCE.name]
        return sa.exists().where(same(past, events, self.batch.key), ~past.c[IS_LIVE], is_later)
