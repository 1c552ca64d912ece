"""Comparing two big tables a range of their key at a time, so that memory stays flat."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import sqlalchemy as sa

from dwtools.core.types import INTEGER, Column
from dwtools.dialects import Expression, Workspace

_ROWS = 1_000_000
_MOST_RANGES = 64


def keep_by_ranges(
    workspace: Workspace,
    compare: Callable[[sa.FromClause, sa.FromClause], sa.SelectBase],
    sides: Sequence[sa.FromClause],
    part: Column,
    rows: int,
    finer: int = 1,
) -> sa.FromClause:
    """Keep the result of a query that pairs two sides of so many `rows` by a key, of which `part` is the first."""
    tests = _ranges(workspace, sides, part, count=min(rows * finer // _ROWS, _MOST_RANGES))
    if not tests:
        return workspace.keep(compare(*sides))
    kept = []
    for is_in_range in tests:
        slices = [sa.select(side).where(is_in_range(side)).subquery() for side in sides]
        kept.append(workspace.keep(compare(*slices)))
    return workspace.view(sa.union_all(*map(sa.select, kept)))


def _ranges(
    workspace: Workspace, sides: Sequence[sa.FromClause], part: Column, count: int
) -> list[Callable[[sa.FromClause], Expression]]:
    """Return a test for each range of a key's `part`. Every row meets one of them.

    There are any only if the sides start in its order, for then each range is read without the rest.
    """
    if count < 2 or part.type != INTEGER or workspace.is_remote:
        return []

    def ends(side: sa.FromClause, limit: int | None) -> tuple[int, int]:
        (value,) = sa.select(side.c[part.name]).limit(limit).subquery().c
        ((low, high),) = workspace.fetch(sa.select(sa.func.min(value), sa.func.max(value)))
        return low or 0, high or 0

    low, high = ends(sides[0], None)
    for side in sides:
        first, last = ends(side, _ROWS // 10)
        if (last - first) * count > high - low:  # its first rows span more than a range, so it is not in order
            return []

    def within(start: int | None, end: int | None, side: sa.FromClause) -> Expression:
        value = side.c[part.name]
        if start is None:
            return value.is_(None) | (value < end)
        return (value >= start) & (sa.true() if end is None else value < end)

    edges = [low + (high - low) * n // count for n in range(1, count)]
    return [partial(within, *bounds) for bounds in pairwise([None, *edges, None])]
