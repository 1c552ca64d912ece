"""Planning the writes to a dimension's tables: append versions where that is enough, and rebuild history elsewhere."""

from functools import cache

import sqlalchemy as sa

from dwtools.dialects import Rows
from dwtools.dimensions.appending import append_versions, can_append
from dwtools.dimensions.context import ScdLoad
from dwtools.dimensions.layout import KEY
from dwtools.dimensions.rebuild_history import rebuild_history
from dwtools.dimensions.scope import Scope
from dwtools.dimensions.stored_history import numbered_keys
from dwtools.dimensions.tables import DimensionTables
from dwtools.dimensions.version_changes import HistoryChanges
from dwtools.ledger.dimensions import Dimension
from dwtools.loading.changeset import Change


def plan_history(load: ScdLoad, tables: DimensionTables, scope: Scope, after: Dimension) -> HistoryChanges:
    """Return the changes that put a load's observations into history. `after` is the ledger's record so far."""
    workspace = tables.workspace
    read_inferred = cache(tables.read_inferred_members)  # both ways need them, but often there is nothing to do
    planned = _remove_leftovers(load, tables, after)

    incoming = scope.incoming
    if not scope.is_every_key and can_append(tables, after) and workspace.any(incoming):
        excluded = list(scope.rebuilt_keys)
        if (inferred := read_inferred()) is not None:
            excluded.append(inferred)
        appended, incoming = append_versions(tables, incoming, after, load.load_id, excluded)
        planned = planned.then(appended)

    keys = numbered_keys(tables, [incoming, *scope.rebuilt_keys])
    creates_mini_dimension = tables.layout.of("type4") and not tables.dimension.design
    if workspace.any(keys) or creates_mini_dimension:
        rebuilt = rebuild_history(load, tables, scope, keys, incoming, read_inferred(), planned.dimension)
        planned = planned.then(rebuilt)
    return planned


def _remove_leftovers(load: ScdLoad, tables: DimensionTables, after: Dimension) -> HistoryChanges:
    """Remove the observations that an earlier table of this name left, and the rows that have no `dw_key`."""
    workspace = tables.workspace
    key = tables.layout.key
    changes = []
    if tables.observation_table.rows and not tables.dimension.design:
        changes.append(Change.clear(workspace, tables.observation_table.name))

    if not tables.target.rows or not (load.has_every_row or tables.is_adopting):
        return HistoryChanges(after, changes)
    strays = tables.find_stray_keys()
    count = workspace.count(strays)
    if count:
        keys = Rows(workspace, sa.select(strays).distinct(), key)
        names = tuple(column.name for column in key)
        changes.append(Change("delete", tables.target.name, keys, names, count, (KEY.name,)))
    # An adopted row is written again, as a version, so it does not count as deleted.
    return HistoryChanges(after, changes, strays=0 if tables.is_adopting else count)
