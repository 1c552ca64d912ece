"""Fixed levels: a row for each path from the top to the bottom."""

from collections.abc import Sequence
from dataclasses import replace

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core.types import TEXT, Column
from dwtools.dialects import Expression, Workspace, as_text, cast
from dwtools.loading.batch import SUPERSEDED, Batch, holding
from dwtools.loading.target import Target
from dwtools.tables.staged import BAD_KEY, NUMBER, REASON


def hold_disputed(workspace: Workspace, rows: sa.FromClause, levels: Sequence[Column]) -> sa.FromClause:
    """Hold every path through a child that has two parents."""
    for depth, child in enumerate(levels[1:], 1):
        own = rows.c[child.name]
        # A level further up can decide only where those between are empty.
        reason = sa.case(*((_varies(rows.c[up.name]), _two_parents(child, up)) for up in reversed(levels[:depth])))
        found = sa.select(own, reason.label(REASON)).where(_is_named(rows, child), ~rows.c[BAD_KEY]).group_by(own)
        disputed = workspace.keep(found.having(reason.is_not(None)))
        if workspace.any(disputed):
            joined = rows.outerjoin(disputed, own == disputed.c[child.name])
            rows = workspace.view(holding(rows, disputed.c[REASON]).select_from(joined))
    return rows


def _varies(value: Expression) -> Expression:
    """Return whether a group has more than one value, where NULL counts as one."""
    return func.min(value).is_distinct_from(func.max(value)) | func.count(value).between(1, func.count() - 1)


def _two_parents(child: Column, parent: Column) -> str:
    return (
        f"This {child.name!r} is under more than one {parent.name!r}. "
        f"Correct the source or, if they only share a name, give each {child.name!r} a name of its own."
    )


def _is_named(rows: sa.FromClause, level: Column) -> Expression:
    return func.coalesce(func.trim(as_text(rows.c[level.name], level.type)), "") != ""


def settle_with_stored(batch: Batch, target: Target) -> tuple[Batch, Batch]:
    """Hold what contradicts the stored paths that stay. Return that batch, and the same with those paths added."""
    workspace = batch.workspace
    while (both := _with_former_paths(batch, target)) is not batch:
        rows = hold_disputed(workspace, both.rows, batch.key)
        stricter = replace(batch, rows=workspace.keep(sa.select(rows).where(rows.c[NUMBER].is_not(None))))
        if workspace.count(stricter.good) == workspace.count(batch.good):
            break
        batch = stricter
    return batch, both


def _with_former_paths(batch: Batch, target: Target) -> Batch:
    """Return the batch as if it also had the stored paths to its held members, which then do not count as absent."""
    workspace = batch.workspace
    rows = batch.rows
    levels = batch.key
    if not target.rows or not workspace.any(rows, batch.is_suspended):
        return batch
    stored = target.snapshot(workspace, levels, None)
    tests = []
    for depth, level in enumerate(levels, 1):
        own = stored.c[level.name]
        is_lowest = sa.and_(_is_named(stored, level), *(~_is_named(stored, below) for below in levels[depth:]))
        is_held = sa.exists().where(rows.c[level.name] == own, batch.is_suspended)
        tests.append(is_lowest & is_held & ~sa.exists().where(batch.good.c[level.name] == own))
    values: dict[str, Expression] = {level.name: stored.c[level.name] for level in levels}
    values |= {REASON: cast("held", TEXT), SUPERSEDED: sa.true(), BAD_KEY: sa.false()}
    former = sa.select(*(values.get(c.name, sa.null()).label(c.name) for c in rows.c)).where(sa.or_(*tests))
    return replace(batch, rows=workspace.keep(sa.union_all(sa.select(rows), former)))
