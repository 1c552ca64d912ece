"""Checking that a load fits the dimension that it finds, and what the ledger will know of it afterwards."""

from dataclasses import replace
from datetime import datetime

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core.errors import ConfigError, DataError, OwnershipError
from dwtools.dialects import TableName, Workspace
from dwtools.dimensions.layout import FROM, KEY, Layout, redesign
from dwtools.dimensions.mini import PERIODS, PROFILES
from dwtools.dimensions.observations import AT, KIND, MASK, is_live
from dwtools.dimensions.tables import OBSERVED, DimensionTables
from dwtools.ledger.dimensions import Dimension, SnapshotEntry
from dwtools.loading.target import Target
from dwtools.tables.database import locate

VIEW = "{}_current"


def as_found(known: Dimension, target: Target) -> Dimension:
    """If its table was dropped or emptied, only a dimension's numbers and names go on."""
    if known.design and (KEY.name not in target.columns or (known.rows and not target.rows)):
        return Dimension(known.version + 1, known.last_key, beside=known.beside)
    return known


def open_store(
    workspace: Workspace, target: Target, layout: Layout, dimension: Dimension, adopts: bool
) -> tuple[DimensionTables, bool]:
    """The dimension's tables, and whether every key's history must be worked out again."""
    key = sorted(column.name.casefold() for column in layout.key)
    if dimension.design and dimension.key != key:
        raise ConfigError(f"{target.name} has history by the key ({', '.join(dimension.key)}). Load into a new table.")
    rebuilds, change = redesign(layout, dimension)
    if change and target.rows and not adopts:
        raise OwnershipError(
            f"{target.name} {change}. To go on under the new options, which may merge or add versions for "
            "good, pass adopt=True (dry_run=True shows what that would change).",
            option="adopt",
        )
    patterns = {*[PROFILES, PERIODS] * bool(layout.of("type4")), *[VIEW] * layout.type7}
    for pattern in sorted(patterns - set(dimension.beside)):
        name, exists = locate(target.session, TableName(pattern.format(target.name.name), target.name.schema))
        if exists:
            raise ConfigError(f"{target.name} needs the name {name}, which is taken. Rename that, or the dimension.")
    dimension = replace(dimension, key=key, beside=sorted({*patterns, *dimension.beside}))
    store = DimensionTables(workspace, target, target.beside(OBSERVED), layout, dimension)
    return (_adopting(store), True) if store.is_adopting else (store, rebuilds)


def _adopting(store: DimensionTables) -> DimensionTables:
    stored = store.versions(None)
    layout = store.layout
    if store.workspace.repeated(stored, [*layout.key, FROM]) is not None:
        raise DataError(f"{store.target.name} holds a key twice, so it cannot become a dimension. Remove the copies.")
    found = store.workspace.fetch(sa.select(func.max(stored.c[KEY.name]), func.max(stored.c[FROM.name])))
    ((highest, latest),) = found
    mask = layout.mask(store.target.columns)
    last_key = max(store.dimension.last_key, highest or 0)
    adopted = replace(store.dimension, last_key=last_key, latest=latest, masks=[(0, mask)], always=mask)
    return replace(store, dimension=adopted)


def after_load(
    store: DimensionTables, observed: sa.FromClause, snapshot: SnapshotEntry | None, mask: str, now: datetime
) -> Dimension:
    """What the ledger will know of the dimension, but for what the changes themselves decide."""
    layout = store.layout
    before = store.dimension
    kinds = [observed.c[MASK], is_live(observed.c[KIND])]
    found = store.workspace.fetch(sa.select(*kinds, func.max(observed.c[AT])).group_by(*kinds))
    masks = [mask for mask, live, _ in found if live] + ([] if before.always is None else [before.always])
    times = [*(time for _, _, time in found), before.latest, snapshot.taken_at if snapshot else None]
    snapshots = {taken.taken_at: taken for taken in before.snapshots}
    if snapshot:
        old = snapshots.get(snapshot.taken_at, snapshot)
        carried = layout.mask(layout.carried(old.carried) | layout.carried(snapshot.carried))
        snapshots[snapshot.taken_at] = SnapshotEntry(
            snapshot.taken_at, carried, old.is_complete or snapshot.is_complete
        )
    steps = [step for step in before.masks if step[0] <= before.last_key]
    return replace(
        before,
        design=layout.design,
        masks=steps if steps and steps[-1][1] == mask else [*steps, (before.last_key + 1, mask)],
        always=layout.mask(set.intersection(*map(layout.carried, masks))) if masks else None,
        latest=max(filter(None, times), default=None),
        settled_at=now,
        snapshots=[snapshots[time] for time in sorted(snapshots)],
    )
