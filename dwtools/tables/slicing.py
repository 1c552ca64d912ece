"""Comparing two big tables a range of their key at a time, so that memory stays flat."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import sqlalchemy as sa

from dwtools.core.types import INTEGER, Column
from dwtools.dialects import Expression, Workspace

_ROWS, _MOST = 1_000_000, 64


def slices(
    workspace: Workspace, sides: Sequence[sa.FromClause], part: Column, rows: int, finer: int = 1
) -> list[Callable[[sa.FromClause], Expression]]:
    """Tests of a key's `part`, of which every row meets one.

    There are several only if the sides start in its order, for then each range is read without the rest.
    """
    count = min(rows * finer // _ROWS, _MOST)
    if count < 2 or part.type != INTEGER or workspace.is_remote:
        return [lambda _: sa.true()]

    def ends(side: sa.FromClause, limit: int | None) -> tuple[int, int]:
        (value,) = sa.select(side.c[part.name]).limit(limit).subquery().c
        ((low, high),) = workspace.fetch(sa.select(sa.func.min(value), sa.func.max(value)))
        return low or 0, high or 0

    low, high = ends(sides[0], None)
    if any((last - first) * count > high - low for first, last in (ends(side, _ROWS // 10) for side in sides)):
        return [lambda _: sa.true()]

    def within(start: int | None, end: int | None, side: sa.FromClause) -> Expression:
        value = side.c[part.name]
        if start is None:
            return value.is_(None) | (value < end)
        return (value >= start) & (sa.true() if end is None else value < end)

    edges = [low + (high - low) * n // count for n in range(1, count)]
    return [partial(within, *bounds) for bounds in pairwise([None, *edges, None])]
