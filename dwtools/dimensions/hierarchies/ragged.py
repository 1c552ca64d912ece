"""A ragged hierarchy, flattened: each node with its ancestor at every level."""

import re
from dataclasses import replace

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core.types import BOOLEAN, INTEGER, TEXT, UNKNOWN, Column, Type, widen
from dwtools.dialects import Expression, as_text, cast
from dwtools.dimensions.hierarchies.closure import Closure
from dwtools.dimensions.hierarchies.tree import descend, faults, link
from dwtools.ledger.ledger import Ledger
from dwtools.loading.batch import Batch, holding
from dwtools.loading.target import Target
from dwtools.tables.staged import NUMBER, REASON

_LEVEL = "dw_level_"


def flatten(
    ledger: Ledger, batch: Batch, target: Target, parent: Column, label: Column, deletes: bool, hides: bool
) -> tuple[Batch, Closure, sa.FromClause]:
    """Return the batch with the hierarchy's columns, its closure, and its placed nodes. Rows without a root are held.

    If it `hides` keys, the reasons of the held rows name none.
    """
    workspace = batch.workspace
    nodes = link(batch, parent, batch.good.c[label.name])
    placed = descend(workspace, nodes)
    if (lost := faults(batch, parent, nodes, placed, hides)) is not None:
        joined = batch.rows.outerjoin(lost, lost.c[NUMBER] == batch.rows.c[NUMBER])
        batch = replace(batch, rows=workspace.view(holding(batch.rows, lost.c[REASON]).select_from(joined)))
    closure = Closure.read(ledger, target, batch, deletes)
    children = placed.alias("children")
    is_parent = sa.exists().where(func.list_extract(children.c.path, -2) == placed.c.key)
    placed = workspace.keep(sa.select(placed, (~is_parent & ~closure.keeps_child_of(placed.c.key)).label("is_leaf")))
    return _with_levels(batch, target, placed, label), closure, placed


def _with_levels(batch: Batch, target: Target, placed: sa.FromClause, label: Column) -> Batch:
    """Add each node's depth, root and ancestors. There are never fewer levels than the table has already."""
    workspace = batch.workspace
    (key,) = batch.key
    stored = (int(found[1]) for name in target.columns if (found := re.fullmatch(rf"{_LEVEL}(\d\d?|100)", name)))
    levels = max(workspace.scalar(sa.select(func.max(placed.c.depth))) or 1, *stored, 1)
    added: dict[str, tuple[Expression, Type]] = {
        "dw_depth": (cast(placed.c.depth, INTEGER), INTEGER),
        "dw_is_leaf": (placed.c.is_leaf, BOOLEAN),
        "dw_root": _fitted(func.list_extract(placed.c.path, 1), key.type, target, "dw_root"),
    }
    for level in range(1, levels + 1):
        ancestor = func.list_extract(placed.c.labels, func.least(placed.c.depth, level))
        added[f"{_LEVEL}{level}"] = _fitted(ancestor, label.type, target, f"{_LEVEL}1")
    rows = sa.select(batch.rows, *(value.label(name) for name, (value, _) in added.items()))
    rows = rows.select_from(batch.rows.outerjoin(placed, placed.c[NUMBER] == batch.rows.c[NUMBER]))
    columns = (*batch.columns, *(Column(name, type) for name, (_, type) in added.items()))
    return replace(batch, rows=workspace.keep(rows), columns=columns)


def _fitted(value: Expression, own: Type, target: Target, name: str) -> tuple[Expression, Type]:
    """Return a value under a type that also holds what a stored column has, which may have come from another label."""
    stored = target.columns[name].type if target.rows and name in target.columns else UNKNOWN
    wide = own
    if stored != target.session.stored_as(own):
        wide = widen(stored, own) or TEXT
    if wide == TEXT:
        return as_text(value, own), wide
    return cast(value, wide), wide
