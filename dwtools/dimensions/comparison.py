"""Comparing a batch's observations with what is stored, value by value."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.capture.feed import SEQUENCE
from dwtools.core.types import Column
from dwtools.dialects import AsOf, Condition, Expression, Rows, same
from dwtools.dimensions.context import ObservedBatch
from dwtools.dimensions.layout import FROM, KEY, TO, covers
from dwtools.dimensions.observations import AT, DELETE, KIND, MASK, ORDER, UPDATE
from dwtools.dimensions.tables import CARRIED, DIFFERS, SEEN_AT, SEEN_KIND, Near, observed_value, with_parsed_values
from dwtools.tables.slicing import keep_by_ranges
from dwtools.tables.staged import NUMBER, REASON

_FOUND = "dw__found"  # a stored version covers the observation's instant
_WAS = "dw__was{}"  # a column's value in the key's previous observation, by the column's position


@dataclass(frozen=True)
class StoredRows:
    """The rows of a dimension's two tables that a batch may concern."""

    key: tuple[Column, ...]
    versions: sa.FromClause
    observations: sa.FromClause

    def times(self) -> sa.FromClause:
        """Return the key and AT of each instant at which a key was observed."""
        starts = self.dated(self.versions, FROM)
        ends = self.dated(self.versions, TO)
        return sa.union_all(starts, ends, self.dated(self.observations, SEEN_AT)).subquery()

    def dated(self, rows: sa.FromClause, time: Column) -> sa.Select[Any]:
        """Select the key of some stored rows, and one of their times as AT."""
        return sa.select(*(rows.c[column.name] for column in self.key), rows.c[time.name].label(AT))


@dataclass(frozen=True)
class Differences:
    observations: sa.FromClause  # those that say something which is not stored
    before: sa.FromClause | None = None  # by NUMBER: what was stored for the key at that instant, where anything was
    unmatched: sa.FromClause | None = None  # the live versions that have no good row in a whole snapshot


def read_stored_rows(observed: ObservedBatch) -> StoredRows:
    """Read what is stored for a batch's keys, or for all keys if the batch is the whole source."""
    load = observed.load
    tables = observed.tables
    key = observed.batch.key
    near: Near = load.only_keys
    if not load.is_whole:
        near = Rows(tables.workspace, sa.select(*(observed.observations.c[column.name] for column in key)), key)

    near_versions = near
    if near is None and not load.is_dated:
        near_versions = Condition(lambda rows: covers(rows, load.at))
    versions = tables.versions(near_versions)
    return StoredRows(key, versions, with_parsed_values(tables.workspace, tables.observations(near)))


def compare(
    observed: ObservedBatch, stored: StoredRows, rows: sa.FromClause, *, skips_repeats: bool, skips_void_deletes: bool
) -> Differences:
    """Return those of some observations that are not stored already.

    Args:
        observed: The batch that they come from.
        stored: What to compare them with.
        rows: The observations.
        skips_repeats: Also leave out one that says the same as its key's previous one, at a later instant.
        skips_void_deletes: Also leave out the delete of a key that is not live.
    """
    load = observed.load
    workspace = observed.tables.workspace
    key = observed.batch.key
    versions = stored.versions
    if not load.is_dated:
        versions = workspace.view(sa.select(versions).where(covers(versions, load.at)))
    select = partial(_select_differing, observed, stored.observations, skips_repeats, skips_void_deletes)
    size = observed.tables.target.rows if load.is_whole else 0
    found = keep_by_ranges(workspace, select, [rows, versions], key[0], size, 3)

    was = [found.c[_WAS.format(i)].label(column.name) for i, column in enumerate((*key, *_values(observed)))]
    is_in_batch = found.c[KIND].is_not(None)
    differing = workspace.view(sa.select(*(found.c[column.name] for column in rows.c)).where(is_in_batch))
    before = workspace.view(sa.select(found.c[NUMBER], *was).where(is_in_batch, found.c[_FOUND]))
    if load.is_dated or not load.is_whole:
        return Differences(differing, before)
    return Differences(differing, before, workspace.view(sa.select(*was).where(~is_in_batch)))


def _values(observed: ObservedBatch) -> list[Column]:
    return [column for column in observed.batch.columns if column not in observed.batch.key]


def _select_differing(
    observed: ObservedBatch,
    seen: sa.FromClause,
    skips_repeats: bool,
    skips_void_deletes: bool,
    rows: sa.FromClause,
    versions: sa.FromClause,
) -> sa.Select[Any]:
    """Select the `rows` that differ, each with its key's previous values. `seen` are the stored observations."""
    key = observed.batch.key
    on = same(rows, versions, key)
    if observed.load.is_dated:
        joined: sa.FromClause = AsOf(rows, versions, on & (rows.c[AT] >= versions.c[FROM.name]))
        is_found: Expression = func.coalesce(covers(versions, rows.c[AT]), False)
    else:
        joined = rows.outerjoin(versions, on, full=observed.load.is_whole)
        is_found = versions.c[FROM.name].is_not(None)

    previous = _opening_observation(observed, versions)
    if observed.tables.workspace.any(seen):
        joined = AsOf(joined, seen, same(rows, seen, key) & (rows.c[AT] >= seen.c[SEEN_AT.name]))
        previous = _latest_observation(observed, rows, versions, seen, previous)

    is_same = sa.and_(
        is_found & versions.c[REASON].is_(None) & (previous[KIND] == rows.c[KIND]),
        *_has_same_values(observed, rows, previous),
        sa.true() if skips_repeats else _is_same_observation(observed, rows, previous),
    )
    if skips_void_deletes:
        is_same |= ~is_found & (rows.c[KIND] == DELETE)
    was = (previous[column.name].label(_WAS.format(i)) for i, column in enumerate((*key, *_values(observed))))
    return sa.select(rows, is_found.label(_FOUND), *was).select_from(joined).where(~func.coalesce(is_same, False))


def _opening_observation(observed: ObservedBatch, versions: sa.FromClause) -> dict[str, Expression]:
    """Return the columns of the observation that opened a version."""
    opening: dict[str, Expression] = {column.name: versions.c[column.name] for column in observed.batch.columns}
    opening[AT] = versions.c[FROM.name]
    opening[KIND] = sa.literal(UPDATE)
    opening[MASK] = observed.tables.usual_mask(versions.c[KEY.name])
    opening[ORDER] = versions.c.get(SEQUENCE.name, sa.null())
    return opening


def _latest_observation(
    observed: ObservedBatch,
    rows: sa.FromClause,
    versions: sa.FromClause,
    seen: sa.FromClause,
    opening: dict[str, Expression],
) -> dict[str, Expression]:
    """Return the columns of a version's `opening` observation, or those of a later one if that is stored."""
    key = observed.batch.key
    later = {column.name: observed_value(column, versions, seen.c[DIFFERS.name]) for column in _values(observed)}
    later[AT] = seen.c[SEEN_AT.name]
    later[KIND] = seen.c[SEEN_KIND.name]
    later[MASK] = seen.c[CARRIED.name]
    later[ORDER] = seen.c[SEQUENCE.name]
    is_later = seen.c[SEEN_AT.name] >= versions.c[FROM.name]
    latest = opening | {name: sa.case((is_later, value), else_=opening[name]) for name, value in later.items()}

    # Of two observations at one instant, the join finds either. Such a key gets no KIND, and so counts as differing.
    twice = observed.tables.workspace.repeated(seen, [*key, SEEN_AT])
    if twice is not None:
        latest[KIND] = sa.case((~sa.exists().where(same(twice, rows, key)), latest[KIND]))
    return latest


def _has_same_values(observed: ObservedBatch, rows: sa.FromClause, previous: dict[str, Expression]) -> list[Expression]:
    """Return a test for each column. A type 0 column that has always been carried cannot change, and has none."""
    type0 = observed.tables.layout.of("type0")
    always = observed.tables.always_carried
    compared = [column for column in _values(observed) if column not in type0 or column.name not in always]
    return [rows.c[column.name].is_not_distinct_from(previous[column.name]) for column in compared]


def _is_same_observation(observed: ObservedBatch, rows: sa.FromClause, previous: dict[str, Expression]) -> Expression:
    """Return whether the previous observation has a row's instant and order, and carried all of its columns."""
    layout = observed.tables.layout
    always = observed.tables.always_carried
    tests = [previous[AT] == rows.c[AT]]
    tests += [layout.carries(previous[MASK], column) for column in _values(observed) if column.name not in always]
    if layout.keeps_sequence:
        tests.append(previous[ORDER].is_not_distinct_from(rows.c[ORDER]))
    return sa.and_(*tests)
