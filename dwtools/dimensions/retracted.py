"""Changes that a source of dated rows no longer has, because their rows were deleted or given another date.

Only the user knows whether a source holds every change, so none is taken out of history unless `retracted` says so.
With "withdraw", a change from before a key's first row stays, since old rows are purged. With "withdraw_all" it goes.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from dwtools.dialects import AsOf, Expression, same
from dwtools.dimensions.comparison import StoredRows
from dwtools.dimensions.context import ObservedBatch
from dwtools.dimensions.layout import FROM, TO
from dwtools.dimensions.observations import AT, CORRECTION, KIND, UPDATE, is_live
from dwtools.dimensions.tables import SEEN_AT, SEEN_KIND

_FIRST = "dw__first"


def find_retracted(observed: ObservedBatch, stored: StoredRows) -> sa.Select[tuple[object, ...]]:
    """Select the key and date of each stored change that a source of every change lacks."""
    times = stored.times()
    spans = _spans(observed)
    is_covered = same(spans, times, stored.key)
    if observed.load.options.retracted == "withdraw":
        is_covered &= spans.c[_FIRST] < times.c[AT]
    return _lacked(observed, times).where(sa.exists().where(is_covered), times.c[AT] < observed.tables.open_end)


def has_histories(observed: ObservedBatch) -> bool:
    """Return whether a batch has rows of several dates for one key, and so is no list of each key's present row."""
    good = observed.batch.good
    key = [good.c[column.name] for column in observed.batch.key]
    several = sa.select(*key).group_by(*key).having(sa.func.min(good.c[AT]) < sa.func.max(good.c[AT]))
    return observed.tables.workspace.any(several.subquery())


def count_gaps(observed: ObservedBatch, stored: StoredRows, absences: Sequence[datetime]) -> int:
    """Return how many changes in the history of the source's keys have no row.

    What a snapshot showed never had one, and nor did the `absences`: the dates at which reads closed absent keys.
    """
    changes = sa.union_all(*_changes_from_rows(observed, stored)).subquery()
    has_rows = sa.exists().where(same(observed.batch.rows, changes, stored.key))
    gaps = _lacked(observed, changes).where(has_rows, changes.c[AT] < observed.tables.open_end)
    if absences:
        gaps = gaps.where(changes.c[AT].not_in(absences))
    if snapshots := [snapshot.taken_at for snapshot in observed.tables.dimension.snapshots]:
        gaps = gaps.where(~changes.c[AT].between(min(snapshots), max(snapshots)))
    return observed.tables.workspace.count(gaps.subquery())


def _changes_from_rows(observed: ObservedBatch, stored: StoredRows) -> list[sa.Select[Any]]:
    """Select the key and date of each stored change that may have come from a row, and that bears on history."""
    load = observed.load
    versions = stored.versions
    starts = stored.dated(versions, FROM)
    ends = stored.dated(versions, TO)
    within = _changes_within_versions(observed, stored)
    if not load.deletes:
        return [starts, ends, within]

    # A key's absence ends a version, and its return starts one. Both are dated by the read.
    returns = _returns(observed, stored)
    is_return = sa.exists().where(same(returns, versions, [*stored.key, FROM]))
    changes = [starts.where(~is_return), within]
    if "deleted" in load.conformed.extract.roles:  # then a row may have ended it
        changes.append(ends.where(~_is_reinstating(observed, versions.c[TO.name])))
    return [select.where(select.selected_columns[AT] <= load.at) for select in changes]  # a read withdraws the rest


def _changes_within_versions(observed: ObservedBatch, stored: StoredRows) -> sa.Select[Any]:
    """Select the key and date of each correction, and of each update that only a type 3 or 4 column may show."""
    seen = stored.observations
    versions = stored.versions
    kind = seen.c[SEEN_KIND.name]
    bears: Expression = kind == CORRECTION
    if observed.tables.layout.of("type3", "type4"):
        is_start = sa.exists().where(same(seen, versions, stored.key), seen.c[SEEN_AT.name] == versions.c[FROM.name])
        bears |= (kind == UPDATE) & ~is_start & ~_is_reinstating(observed, seen.c[SEEN_AT.name])
    return stored.dated(seen, SEEN_AT).where(bears)


def _is_reinstating(observed: ObservedBatch, time: Expression) -> Expression:
    """Return whether a time is that of a read which reinstated some row."""
    reads = observed.load.reinstated_at
    return time.in_(reads) if reads else sa.false()


def _returns(observed: ObservedBatch, stored: StoredRows) -> sa.FromClause:
    """Return the versions that follow a gap, and were reinstated or have the source's values for their start."""
    versions = stored.versions
    rows = observed.observations
    key = stored.key
    other = versions.alias()
    is_earlier = same(other, versions, key) & (other.c[FROM.name] < versions.c[FROM.name])
    is_adjacent = other.c[TO.name] == versions.c[FROM.name]
    select = sa.select(versions).where(sa.exists().where(is_earlier), ~sa.exists().where(is_earlier, is_adjacent))
    after_gap = observed.tables.workspace.keep(select)

    compared = [column for column in observed.tables.layout.of("type2", "type6") if column in observed.batch.columns]
    joined = AsOf(after_gap, rows, same(after_gap, rows, key) & (after_gap.c[FROM.name] >= rows.c[AT]))
    agrees = is_live(rows.c[KIND]) & same(after_gap, rows, [*key, *compared])
    select = sa.select(after_gap).select_from(joined)
    return select.where(agrees | _is_reinstating(observed, after_gap.c[FROM.name])).subquery()


def find_new_first_rows(observed: ObservedBatch, withdrawn: sa.FromClause) -> sa.FromClause:
    """Return the observations of each key's first date, where that key has an earlier change withdrawn."""
    rows = observed.observations
    key = observed.batch.key
    spans = _spans(observed)
    is_later = sa.exists().where(same(withdrawn, spans, key), withdrawn.c[AT] < spans.c[_FIRST])
    first = sa.select(spans).where(is_later).subquery()
    is_first = sa.exists().where(same(first, rows, key), first.c[_FIRST] == rows.c[AT])
    return observed.tables.workspace.keep(sa.select(rows).where(is_first))


def _spans(observed: ObservedBatch) -> sa.FromClause:
    """Return each key with the first date of its rows."""
    rows = observed.batch.rows
    key = [rows.c[column.name] for column in observed.batch.key]
    return sa.select(*key, sa.func.min(rows.c[AT]).label(_FIRST)).group_by(*key).subquery()


def _lacked(observed: ObservedBatch, times: sa.FromClause) -> sa.Select[tuple[object, ...]]:
    """Select the keys and dates that the batch has no row for. A key with a held row may have any."""
    batch = observed.batch
    is_in_source = sa.exists().where(same(batch.rows, times, [*batch.key, AT]))
    has_held_row = sa.exists().where(same(batch.rows, times, batch.key), batch.is_suspended)
    return sa.select(times).where(~is_in_source, ~has_held_row).distinct()
