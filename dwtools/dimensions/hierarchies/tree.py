"""Finding each node's way to its root, or why it has none."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core.sensitive import MASK
from dwtools.core.types import DATES, NUMBERS, TEXT, Column, Kind
from dwtools.dialects import Expression, Workspace, as_text, canonical, cast, long_number
from dwtools.loading.batch import Batch
from dwtools.tables.staged import BAD_KEY, NUMBER, REASON

MAX_DEPTH = 100
_NAMED = 10  # keys of a cycle


def link(batch: Batch, parent: Column, label: Expression) -> sa.FromClause:
    """Return the good rows, with an `id` in the order of their keys, and in `up` that of a parent that is good too.

    `name` and `parent` are the keys as text. A root has no `parent`.
    """
    good = batch.good
    (key,) = batch.key
    name = _spelled(good, key, parent)
    above = _spelled(good, parent, key)
    if key.type.kind in NUMBERS and parent.type == TEXT:
        above = func.coalesce(long_number(above), above)
    is_blank = func.isnan(good.c[parent.name]) if parent.type.kind is Kind.FLOAT else func.trim(above) == ""
    nodes = sa.select(
        good.c[NUMBER],
        func.row_number().over(order_by=good.c[key.name]).label("id"),
        good.c[key.name].label("key"),
        label.label("label"),
        name.label("name"),
        sa.case((~is_blank, func.nullif(above, name))).label("parent"),
    )
    own = batch.workspace.keep(nodes)
    ups = own.alias("ups")
    joined = own.outerjoin(ups, own.c.parent == ups.c.name)
    return batch.workspace.keep(sa.select(own, ups.c.id.label("up")).select_from(joined))


def _spelled(rows: sa.FromClause, column: Column, other: Column) -> Expression:
    """Return text that is equal where values of the two columns are. 7 is 7.0 and '7', but not '007'."""
    value = rows.c[column.name]
    kinds = {column.type.kind, other.type.kind}
    if column.type.kind in NUMBERS or kinds <= DATES:
        return canonical(value, column.type)
    return as_text(value, column.type)


def descend(workspace: Workspace, nodes: sa.FromClause) -> sa.FromClause:
    """Return the nodes that have a root, with their `depth`, and the `path` of keys and `labels` from the root down."""
    paths = sa.select(
        nodes.c[NUMBER],
        nodes.c.id,
        nodes.c.key,
        sa.literal(1).label("depth"),
        func.list_value(nodes.c.key).label("path"),
        func.list_value(nodes.c.label).label("labels"),
    )
    above = paths.where(nodes.c.parent.is_(None)).cte("above", recursive=True)
    longer = func.list_append(above.c.path, nodes.c.key), func.list_append(above.c.labels, nodes.c.label)
    below = sa.select(nodes.c[NUMBER], nodes.c.id, nodes.c.key, above.c.depth + 1, *longer)
    return workspace.keep(sa.select(above.union_all(below.where(nodes.c.up == above.c.id, above.c.depth < MAX_DEPTH))))


def faults(
    batch: Batch, parent: Column, nodes: sa.FromClause, placed: sa.FromClause, hides: bool
) -> sa.FromClause | None:
    """Return the NUMBER and REASON of each node that is not `placed`, or None if all are.

    If it `hides` keys, the reasons show a mask in their place.
    """
    workspace = batch.workspace
    lost = workspace.keep(sa.select(nodes).where(~sa.exists().where(placed.c.id == nodes.c.id)))
    if not (count := workspace.count(lost)):
        return None
    ends = _ends(workspace, lost, count)
    cycles = _cycles(workspace, lost, ends)
    top = lost.alias("top")
    held = sa.select(_spelled(batch.rows, batch.key[0], parent)).where(batch.is_suspended, ~batch.rows.c[BAD_KEY])

    def within(is_itself: Expression, itself: str, *beneath: Any) -> Expression:
        return sa.case((is_itself, itself), else_=func.concat(*beneath))

    name, above, said = (MASK if hides else key for key in (top.c.name, top.c.parent, cycles.c.said))
    in_cycle = within(lost.c.id.in_(sa.select(ends.c.end)), "This row is in", "This row is beneath")
    orphan = within(lost.c.id == top.c.id, "This row's", "This row is beneath ", name, ", whose")
    reason = sa.case(
        (cycles.c.id.is_not(None), func.concat(in_cycle, " a cycle: ", said, ". Correct one of the parents.")),
        (top.c.up.is_not(None), f"This row is over {MAX_DEPTH} levels deep, which is the limit. Check its ancestors."),
        (top.c.parent.in_(held), func.concat("This row is beneath ", above, ", which is held. Correct that.")),
        else_=func.concat(orphan, " parent, ", above, ", is not in the source. Add it, or correct the parent."),
    )
    joined = lost.join(ends, ends.c.id == lost.c.id).join(top, top.c.id == ends.c.top)
    joined = joined.outerjoin(cycles, cycles.c.id == top.c.id)
    return workspace.keep(sa.select(lost.c[NUMBER], reason.label(REASON)).select_from(joined))


def _ends(workspace: Workspace, lost: sa.FromClause, count: int) -> sa.FromClause:
    """Return where the way up from each lost node ends: at the highest that is lost too, or somewhere in a cycle.

    Each round doubles the stride, so a million nodes take twenty. `top` is that highest, or the cycle's first.
    """
    step = sa.case((lost.c.up.in_(sa.select(lost.c.id)), lost.c.up), else_=lost.c.id)
    ends = workspace.keep(sa.select(lost.c.id, step.label("end"), lost.c.id.label("least")))
    with workspace.sweeping() as spare:
        for _ in range(count.bit_length()):
            far = ends.alias("far")
            least = func.least(ends.c.least, far.c.least).label("least")
            ends = workspace.keep(sa.select(ends.c.id, far.c.end, least).where(ends.c.end == far.c.id))
        far = ends.alias("far")
        found = sa.select(ends.c.id, ends.c.end, far.c.least.label("top")).where(ends.c.end == far.c.id)
        return spare(workspace.keep(found))  # type: ignore[no-any-return]


def _cycles(workspace: Workspace, lost: sa.FromClause, ends: sa.FromClause) -> sa.FromClause:
    """Return the `id` of each cycle's first node, and its keys in words, each followed by its parent."""
    length = func.count(sa.distinct(ends.c.end))
    rings = sa.select(ends.c.top, length.label("size")).group_by(ends.c.top).having(length > 1).subquery("rings")
    first = sa.select(lost.c.id, rings.c.size, lost.c.up, sa.literal(0).label("steps"), lost.c.name.label("said"))
    walk = first.where(lost.c.id == rings.c.top).cte("walk", recursive=True)
    further = sa.select(
        walk.c.id, walk.c.size, lost.c.up, walk.c.steps + 1, func.concat(walk.c.said, " -> ", lost.c.name)
    ).where(lost.c.id == walk.c.up, walk.c.steps < func.least(walk.c.size, _NAMED))
    walk = walk.union_all(further)
    rest = sa.case((walk.c.size > _NAMED, func.format(" -> ... ({:,} rows)", walk.c.size)))
    said = cast(func.concat(walk.c.said, rest), TEXT).label("said")
    return workspace.keep(sa.select(walk.c.id, said).where(walk.c.steps == func.least(walk.c.size, _NAMED)))
