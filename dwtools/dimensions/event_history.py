"""Completing change events from what a dimension knows of the events that it has had."""

from dataclasses import dataclass, replace

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.capture.feed import CHANGED_AT, SEQUENCE
from dwtools.core import types
from dwtools.dialects import Expression, Rows, cast, latest, same
from dwtools.dimensions.context import ScdLoad
from dwtools.dimensions.layout import FROM, TO, covers
from dwtools.dimensions.observations import AT, ID, KIND, MASK, ORDER, SILENT, is_live
from dwtools.dimensions.stored_history import numbered_keys, read_history
from dwtools.dimensions.tables import DimensionTables
from dwtools.loading.batch import Batch
from dwtools.loading.cdc.events import hold_without_earlier_row, spell_out
from dwtools.loading.cdc.key_changes import IS_LIVE, LAST, Moved, follow_key_changes, given_by


def resolve_events(load: ScdLoad, tables: DimensionTables, batch: Batch) -> Moved:
    """Give the events that change a key their values, and hold those that build on a row which is not known."""
    if not batch.is_events:
        return Moved(batch, [], [])
    extract = load.conformed.extract
    past = DimensionPast(tables, batch)
    starts_afresh = extract.last is None or not extract.continues
    moved = follow_key_changes(batch, tables.target, past, not load.is_unordered, starts_afresh)
    return replace(moved, batch=hold_without_earlier_row(moved.batch, past))


def expand_truncations(load: ScdLoad, tables: DimensionTables, batch: Batch) -> sa.FromClause:
    """Return a batch's good events, with a delete for each key that a truncation ends."""
    conformed = load.conformed

    def last_versions() -> sa.FromClause:
        """Read the versions that a truncation may end, which can come late."""
        versions = tables.versions(None)
        earliest = min([tables.open_end, *(time for _, time in conformed.truncations)])
        return tables.workspace.view(sa.select(versions).where(versions.c[TO.name] >= earliest))

    return spell_out(batch, conformed.truncations, conformed.extract.truncations, last_versions)


@dataclass(frozen=True)
class DimensionPast:
    """Tells the steps that complete change events what a dimension has stored. It is their `Past`."""

    tables: DimensionTables
    batch: Batch

    def _observations(self, near: Rows) -> sa.FromClause:
        """Return the earlier observations, each with its key."""
        tables = self.tables
        keys = numbered_keys(tables, [near.select.subquery()])
        parts = [keys.c[column.name] for column in self.batch.key]
        no_incoming = sa.select(*parts, cast(sa.null(), types.TIMESTAMP).label(AT)).where(sa.false()).subquery()
        earlier = read_history(tables, keys, no_incoming, tables.dimension.snapshots).earlier
        select = sa.select(*parts, earlier).where(keys.c[ID] == earlier.c[ID], earlier.c[KIND] != SILENT)
        return tables.workspace.keep(select)

    def rows(self, near: Rows) -> sa.FromClause:
        """Return the latest state of each key `near`, with the sequence number of the event that gave each value."""
        seen = self._observations(near)
        parts = [seen.c[column.name] for column in self.batch.key]
        select = sa.select(
            *parts, func.max(seen.c[ORDER]).label(LAST), is_live(latest(seen.c[KIND], seen.c[AT])).label(IS_LIVE)
        )
        values = [column for column in self.batch.columns if column not in self.batch.key]
        for index, column in enumerate(values):
            carries = self.tables.layout.carries(seen.c[MASK], column)
            select = select.add_columns(
                latest(seen.c[column.name], seen.c[AT], carries).label(column.name),
                func.max(seen.c[ORDER]).filter(carries).label(given_by(index)),
            )
        return self.tables.workspace.keep(select.group_by(*parts))

    def has_applied(self, near: Rows, events: sa.FromClause) -> Expression:
        """Return whether an event is stored, or a later one has taken its place at the same instant."""
        seen = self._observations(near)
        is_in_its_place = (seen.c[ORDER] >= events.c[SEQUENCE.name]) & (seen.c[AT] <= events.c[CHANGED_AT.name])
        return sa.exists().where(same(seen, events, self.batch.key), is_in_its_place)

    def knows(self, near: Rows, events: sa.FromClause) -> Expression:
        """Return whether a stored version was valid up to an event's time."""
        versions = self.tables.versions(near)
        time = events.c[CHANGED_AT.name]
        has_begun = versions.c[FROM.name] <= time
        if SEQUENCE.name in versions.c:  # a snapshot's clock may be ahead
            has_begun |= versions.c[SEQUENCE.name] <= events.c[SEQUENCE.name]
        return sa.exists().where(same(versions, events, self.batch.key), has_begun, versions.c[TO.name] >= time)

    def has_ended(self, near: Rows, events: sa.FromClause) -> Expression:
        """Return whether a stored version covers an event's time.

        Only events that no version covers are doubted, so the versions from this one on ended in a delete.
        """
        versions = self.tables.versions(near)
        return sa.exists().where(same(versions, events, self.batch.key), covers(versions, events.c[CHANGED_AT.name]))
