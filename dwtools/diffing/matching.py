"""Pairing the rows of two sides, and keeping those that differ."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core.types import Column
from dwtools.dialects import Expression, Workspace, same
from dwtools.diffing.alignment import Pair, Sides
from dwtools.tables.slicing import slices
from dwtools.tables.staged import LINE

CHANGE = "dw_change"
_SLOT, _COPY = "dw__slot", "dw__copy"


@dataclass(frozen=True)
class Matches:
    """`rows` has CHANGE and LINE, and per pair old_X and new_X of its shown and compared values, and differs_X."""

    rows: sa.FromClause
    repeated: sa.FromClause | None  # keys that occur more than once on a side

    def old(self, name: str) -> Expression:
        return self.rows.c[f"old_{name}"]

    def new(self, name: str) -> Expression:
        return self.rows.c[f"new_{name}"]

    def differs(self, pair: Pair) -> Expression:
        return self.rows.c[f"differs_{pair.shown}"]


def match(workspace: Workspace, sides: Sides) -> Matches:
    key = [pair.compared for pair in sides.key]
    repeated = _repeated(workspace, sides) if key else None
    if not key or repeated is not None:
        old, new = _pair_off(workspace, sides, repeated)
        on = same(old, new, key) & (old.c[_SLOT] == new.c[_SLOT])
        return Matches(workspace.keep(_differing(sides, old, new, on)), repeated)

    first, parts = Column(key[0], sides.key[0].common), []
    for test in slices(workspace, [sides.old, sides.new], first, workspace.count(sides.old)):
        old, new = (sa.select(s, sa.literal(0).label(_SLOT)).where(test(s)).subquery(n) for s, n in _named(sides))
        parts.append(workspace.keep(_differing(sides, old, new, same(old, new, key))))
    return Matches(workspace.view(sa.union_all(*map(sa.select, parts))) if parts[1:] else parts[0], None)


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


def _named(sides: Sides) -> list[tuple[sa.FromClause, str]]:
    return [(sides.old, "old"), (sides.new, "new")]


def _repeated(workspace: Workspace, sides: Sides) -> sa.FromClause | None:
    key = [Column(pair.compared, pair.common) for pair in sides.key]
    found = [keys for side in (sides.old, sides.new) if (keys := workspace.repeated(side, key)) is not None]
    selects = [sa.select(*(keys.c[column.name] for column in key)) for keys in found]
    return workspace.keep(sa.union(*selects)) if found else None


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
    for (side, name), this, other, sign in zip(_named(sides), numbered, numbered[::-1], (1, -1), strict=True):
        is_alone = func.count().over(partition_by=[this.c[n] for n in key]) == 1 if key else sa.false()
        slot = sa.case((is_alone, 0), else_=sign * func.row_number().over())
        left = sa.select(*(this.c[c.name] for c in side.c), slot.label(_SLOT)).where(
            ~sa.exists().where(same(this, other, [*every, _COPY]))
        )
        results.append(sa.union_all(left, sa.select(side, sa.literal(0)).where(~is_repeated(side))).subquery(name))
    return results
