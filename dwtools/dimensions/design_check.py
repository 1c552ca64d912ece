"""Checking that a load fits the dimension that it finds, and what the ledger will know of it afterwards."""

from dataclasses import replace
from datetime import datetime

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core.errors import ConfigError, DataError, OwnershipError
from dwtools.dialects import TableName
from dwtools.dimensions.context import ObservedBatch, ScdLoad
from dwtools.dimensions.layout import FROM, KEY, PASSIVE, Layout, lay_out
from dwtools.dimensions.mini import PERIODS, PROFILES
from dwtools.dimensions.observations import AT, KIND, MASK, is_live
from dwtools.dimensions.tables import OBSERVED, DimensionTables
from dwtools.ledger.dimensions import Dimension, SnapshotEntry
from dwtools.loading.batch import Batch
from dwtools.loading.target import Target
from dwtools.tables.database import locate

VIEW = "{}_current"


def as_found(known: Dimension, target: Target) -> Dimension:
    """Return a dimension's record. If its table was dropped or emptied, only its numbers and names go on."""
    if known.design and (KEY.name not in target.columns or (known.rows and not target.rows)):
        return Dimension(known.version + 1, known.last_key, beside=known.beside)
    return known


def open_tables(load: ScdLoad, batch: Batch, target: Target, known: Dimension) -> tuple[DimensionTables, bool]:
    """Return the dimension's tables, and whether its design has so changed that every key's history must be rebuilt."""
    dimension = as_found(known, target)
    layout = lay_out(batch, load.conformed.extract, target, dimension, load.options, load.is_unordered)
    key = sorted(column.name.casefold() for column in layout.key)
    if dimension.design and dimension.key != key:
        raise ConfigError(f"{target.name} has history by the key ({', '.join(dimension.key)}). Load into a new table.")
    is_redesigned, change = _compare_designs(layout, dimension)
    if change and target.rows and not load.options.adopt:
        raise OwnershipError(
            f"{target.name} {change}. To go on under the new options, which may merge or add versions for "
            "good, pass adopt=True (dry_run=True shows what that would change).",
            option="adopt",
        )
    dimension = replace(dimension, key=key, beside=_claim_names(target, layout, dimension))
    tables = DimensionTables(batch.workspace, target, target.beside(OBSERVED), layout, dimension)
    if tables.is_adopting:
        return _adopt(tables), True
    return tables, is_redesigned


def _compare_designs(layout: Layout, dimension: Dimension) -> tuple[bool, str | None]:
    """Return whether every key's history must be rebuilt and, if the new design could lose history, what changed."""
    old = dimension.design
    if not old:
        return False, None
    new = layout.design
    for name in old["columns"]:
        was = old["types"].get(name, "type2")
        now = new["types"].get(name, "type2")
        if was != now:
            return True, f"has {name} as {_describe_type(was)}, not as {_describe_type(now)}"
        if old["bands"].get(name) != new["bands"].get(name):
            return True, f"has other bands for {name}"
    if old["dating"] not in (None, new["dating"]):
        column, zone = old["dating"]
        return False, f"has its changes dated by {column} in {zone or 'UTC'}, and those dates stay"
    if old["open_end"] != new["open_end"]:
        return True, f"has the open end {old['open_end'].removesuffix('T00:00:00')}"
    return (old["type5"], old["type7"]) != (new["type5"], new["type7"]), None


def _describe_type(scd_type: str) -> str:
    return "a cursor, date, flag or reason" if scd_type == PASSIVE else scd_type


def _claim_names(target: Target, layout: Layout, dimension: Dimension) -> list[str]:
    """Return the name patterns of the tables and views that go with a dimension. A new one must not be taken."""
    patterns = set()
    if layout.of("type4"):
        patterns |= {PROFILES, PERIODS}
    if layout.type7:
        patterns.add(VIEW)
    for pattern in sorted(patterns - set(dimension.beside)):
        name, exists = locate(target.session, TableName(pattern.format(target.name.name), target.name.schema))
        if exists:
            raise ConfigError(f"{target.name} needs the name {name}, which is taken. Rename that, or the dimension.")
    return sorted({*patterns, *dimension.beside})


def _adopt(tables: DimensionTables) -> DimensionTables:
    """Return the tables with a record that describes the rows which the table has already."""
    stored = tables.versions(None)
    layout = tables.layout
    if tables.workspace.repeated(stored, [*layout.key, FROM]) is not None:
        raise DataError(f"{tables.target.name} holds a key twice, so it cannot become a dimension. Remove the copies.")
    ((highest, latest),) = tables.workspace.fetch(
        sa.select(func.max(stored.c[KEY.name]), func.max(stored.c[FROM.name]))
    )
    mask = layout.mask(tables.target.columns)
    last_key = max(tables.dimension.last_key, highest or 0)
    adopted = replace(tables.dimension, last_key=last_key, latest=latest, masks=[(0, mask)], always=mask)
    return replace(tables, dimension=adopted)


def record_after_load(observed: ObservedBatch, snapshot: SnapshotEntry | None, present: datetime) -> Dimension:
    """Return what the ledger will know of the dimension, but for the numbers that the changes themselves decide."""
    load = observed.load
    layout = observed.tables.layout
    before = observed.tables.dimension
    rows = observed.observations
    groups = [rows.c[MASK], is_live(rows.c[KIND])]
    found = observed.tables.workspace.fetch(sa.select(*groups, func.max(rows.c[AT])).group_by(*groups))

    masks = [mask for mask, live, _ in found if live]
    if before.always is not None:
        masks.append(before.always)
    times = [*(time for _, _, time in found), before.latest]
    if snapshot:
        times.append(snapshot.taken_at)
    return replace(
        before,
        design=layout.design,
        masks=_with_mask(before, observed.mask),
        always=layout.mask(set.intersection(*map(layout.carried, masks))) if masks else None,
        latest=max(filter(None, times), default=None),
        settled_at=present,
        swept_at=load.at.isoformat() if load.is_dated and load.deletes else before.swept_at,
        snapshots=_with_snapshot(layout, before, snapshot),
    )


def _with_mask(before: Dimension, mask: str) -> list[tuple[int, str]]:
    """Return the masks of the columns that loads carried, each with the first `dw_key` that it applies to."""
    masks = [(first_key, carried) for first_key, carried in before.masks if first_key <= before.last_key]
    if masks and masks[-1][1] == mask:
        return masks
    return [*masks, (before.last_key + 1, mask)]


def _with_snapshot(layout: Layout, before: Dimension, snapshot: SnapshotEntry | None) -> list[SnapshotEntry]:
    """Return the recorded snapshots in date order. Two of one instant count as one, which says all that either did."""
    snapshots = {taken.taken_at: taken for taken in before.snapshots}
    if snapshot:
        old = snapshots.get(snapshot.taken_at, snapshot)
        carried = layout.mask(layout.carried(old.carried) | layout.carried(snapshot.carried))
        is_complete = old.is_complete or snapshot.is_complete
        snapshots[snapshot.taken_at] = SnapshotEntry(snapshot.taken_at, carried, is_complete)
    return [snapshots[time] for time in sorted(snapshots)]
