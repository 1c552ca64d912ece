"""Pairing the rows of two sides, and keeping those that differ."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core.types import Column
from dwtools.dialects import Expression, Workspace, same
from dwtools.diffing.alignment import Pair, Sides
from dwtools.tables.slicing import keep_by_ranges
from dwtools.tables.staged import LINE

CHANGE = "dw_change"
_SLOT = "dw__slot"
_COPY = "dw__copy"
_SIDES = ("old", "new")


@dataclass(frozen=True)
class Matches:
    """`rows` has CHANGE and LINE, and per pair old_X and new_X of its shown and compared values, and differs_X."""

    rows: sa.FromClause
    repeated: sa.FromClause | None  # keys that occur more than once on a side
    repeated_by_side: Sequence[sa.FromClause | None] = (None, None)

    def old(self, name: str) -> Expression:
        return self.rows.c[f"old_{name}"]

    def new(self, name: str) -> Expression:
        return self.rows.c[f"new_{name}"]

    def differs(self, pair: Pair) -> Expression:
        return self.rows.c[f"differs_{pair.shown}"]


def match(workspace: Workspace, sides: Sides) -> Matches:
    key = [pair.compared for pair in sides.key]
    parts = [Column(pair.compared, pair.common) for pair in sides.key]
    by_side = [workspace.repeated(side, parts) if key else None for side in (sides.old, sides.new)]
    selects = [sa.select(*(keys.c[name] for name in key)) for keys in by_side if keys is not None]
    repeated = workspace.keep(sa.union(*selects)) if selects else None
    if not key or repeated is not None:
        old, new = _pair_off(workspace, sides, repeated)
        on = same(old, new, key) & (old.c[_SLOT] == new.c[_SLOT])
        return Matches(workspace.keep(_differing(sides, old, new, on)), repeated, by_side)

    def differing(*both: sa.FromClause) -> sa.Select[Any]:
        old, new = (
            sa.select(side, sa.literal(0).label(_SLOT)).subquery(n) for side, n in zip(both, _SIDES, strict=True)
        )
        return _differing(sides, old, new, same(old, new, key))

    return Matches(
        keep_by_ranges(workspace, differing, [sides.old, sides.new], parts[0], workspace.count(sides.old)), None
    )


def _differing(sides: Sides, old: sa.Subquery, new: sa.Subquery, on: Expression) -> sa.Select[Any]:
    is_paired = old.c[_SLOT].is_not(None) & new.c[_SLOT].is_not(None)
    differs = {pair: ~pair.equal(old.c[pair.compared], new.c[pair.compared]) for pair in sides.others}
    change = sa.case((old.c[_SLOT].is_(None), "added"), (new.c[_SLOT].is_(None), "removed"), else_="changed")
    values = [
        side.c[name].label(f"{side.name}_{name}")
        for pair in (*sides.key, *sides.others)
        for name in dict.fromkeys((pair.shown, pair.compared))
        for side in (old, new)
    ]
    flags = [(is_paired & test).label(f"differs_{pair.shown}") for pair, test in differs.items()]
    select = sa.select(change.label(CHANGE), func.coalesce(new.c[LINE], old.c[LINE]).label(LINE), *values, *flags)
    differing = sa.or_(~is_paired, *differs.values())
    return select.select_from(old.join(new, on, full=True)).where(differing)


def _pair_off(workspace: Workspace, sides: Sides, repeated: sa.FromClause | None) -> Sequence[sa.Subquery]:
    """Among rows that their key does not tell apart, identical copies cancel out.

    If one is left on each side, it has changed. Other leftovers get a slot that nothing matches.
    """
    key = [pair.compared for pair in sides.key]
    every = [*key, *(pair.compared for pair in sides.others)]

    def is_repeated(side: sa.FromClause) -> Expression:
        return sa.true() if repeated is None else sa.exists().where(same(side, repeated, key))

    numbered = []
    for side in (sides.old, sides.new):
        copy = func.row_number().over(partition_by=[side.c[name] for name in every], order_by=side.c[LINE])
        numbered.append(workspace.keep(sa.select(side, copy.label(_COPY)).where(is_repeated(side))))
    results = []
    for side, name, this, other, sign in zip(
        (sides.old, sides.new), _SIDES, numbered, numbered[::-1], (1, -1), strict=True
    ):
        is_alone = func.count().over(partition_by=[this.c[n] for n in key]) == 1 if key else sa.false()
        slot = sa.case((is_alone, 0), else_=sign * func.row_number().over())
        left = sa.select(*(this.c[c.name] for c in side.c), slot.label(_SLOT)).where(
            ~sa.exists().where(same(this, other, [*every, _COPY]))
        )
        results.append(sa.union_all(left, sa.select(side, sa.literal(0)).where(~is_repeated(side))).subquery(name))
    return results
