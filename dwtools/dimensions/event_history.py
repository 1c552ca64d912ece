"""What a dimension knows from the events that it has had."""

from dataclasses import dataclass

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.capture.feed import CHANGED_AT, SEQUENCE
from dwtools.core import types
from dwtools.dialects import Expression, Rows, cast, latest, same
from dwtools.dimensions.layout import FROM, TO, covers
from dwtools.dimensions.observations import AT, ID, KIND, MASK, ORDER, SILENT, is_live
from dwtools.dimensions.recall import numbered_keys, recall_keys
from dwtools.dimensions.tables import DimensionTables
from dwtools.loading.batch import Batch
from dwtools.loading.cdc.key_changes import IS_LIVE, LAST, given_by


@dataclass(frozen=True)
class DimensionPast:
    store: DimensionTables
    batch: Batch

    def _observations(self, near: Rows) -> sa.FromClause:
        """Return the earlier observations, each with its key."""
        store = self.store
        keys = numbered_keys(store, [near.select.subquery()])
        parts = [keys.c[column.name] for column in self.batch.key]
        no_news = sa.select(*parts, cast(sa.null(), types.TIMESTAMP).label(AT)).where(sa.false()).subquery()
        earlier = recall_keys(store, keys, no_news, store.dimension.snapshots).earlier
        select = sa.select(*parts, earlier).where(keys.c[ID] == earlier.c[ID], earlier.c[KIND] != SILENT)
        return store.workspace.keep(select)

    def rows(self, near: Rows) -> sa.FromClause:
        seen = self._observations(near)
        parts = [seen.c[column.name] for column in self.batch.key]
        select = sa.select(
            *parts, func.max(seen.c[ORDER]).label(LAST), is_live(latest(seen.c[KIND], seen.c[AT])).label(IS_LIVE)
        )
        values = [column for column in self.batch.columns if column not in self.batch.key]
        for index, column in enumerate(values):
            carries = self.store.layout.carries(seen.c[MASK], column)
            select = select.add_columns(
                latest(seen.c[column.name], seen.c[AT], carries).label(column.name),
                func.max(seen.c[ORDER]).filter(carries).label(given_by(index)),
            )
        return self.store.workspace.keep(select.group_by(*parts))

    def has_applied(self, near: Rows, events: sa.FromClause) -> Expression:
        """The event is stored, or a later one has taken its place at the same instant."""
        seen = self._observations(near)
        is_in_its_place = (seen.c[ORDER] >= events.c[SEQUENCE.name]) & (seen.c[AT] <= events.c[CHANGED_AT.name])
        return sa.exists().where(same(seen, events, self.batch.key), is_in_its_place)

    def knows(self, near: Rows, events: sa.FromClause) -> Expression:
        versions = self.store.versions(near)
        time = events.c[CHANGED_AT.name]
        has_begun = versions.c[FROM.name] <= time
        if SEQUENCE.name in versions.c:  # a snapshot's clock may be ahead
            has_begun |= versions.c[SEQUENCE.name] <= events.c[SEQUENCE.name]
        return sa.exists().where(same(versions, events, self.batch.key), has_begun, versions.c[TO.name] >= time)

    def has_ended(self, near: Rows, events: sa.FromClause) -> Expression:
        """Only events that no version covers are doubted, so the versions from this one on ended in a delete."""
        versions = self.store.versions(near)
        return sa.exists().where(same(versions, events, self.batch.key), covers(versions, events.c[CHANGED_AT.name]))
