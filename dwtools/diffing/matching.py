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
_SLOT = "dw__slot"  # rows are paired if they have the same key and the same slot
_COPY = "dw__copy"  # numbers a side's identical rows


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
    """Pair the two sides' rows by their key, and return those that were added, removed or changed."""
    key = [pair.compared for pair in sides.key]
    parts = [Column(pair.compared, pair.common) for pair in sides.key]
    by_side = [workspace.repeated(side, parts) if key else None for side in (sides.old, sides.new)]
    selects = [sa.select(*(keys.c[name] for name in key)) for keys in by_side if keys is not None]
    repeated = workspace.keep(sa.union(*selects)) if selects else None
    if not key or repeated is not None:
        old, new = _with_slots(workspace, sides, repeated)
        on = same(old, new, key) & (old.c[_SLOT] == new.c[_SLOT])
        return Matches(workspace.keep(_differing(sides, old, new, on)), repeated, by_side)

    def differing(old_rows: sa.FromClause, new_rows: sa.FromClause) -> sa.Select[Any]:
        old = sa.select(old_rows, sa.literal(0).label(_SLOT)).subquery("old")
        new = sa.select(new_rows, sa.literal(0).label(_SLOT)).subquery("new")
        return _differing(sides, old, new, same(old, new, key))

    rows = keep_by_ranges(workspace, differing, [sides.old, sides.new], parts[0], workspace.count(sides.old))
    return Matches(rows, None)


def _differing(sides: Sides, old: sa.Subquery, new: sa.Subquery, on: Expression) -> sa.Select[Any]:
    """Return the rows of `Matches`, from a full join of the two sides."""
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


def _with_slots(workspace: Workspace, sides: Sides, repeated: sa.FromClause | None) -> Sequence[sa.Subquery]:
    """Return both sides with a slot for each row, for when the key does not tell all rows apart.

    Identical copies cancel out. If one row of a key is then left on each side, it has changed. Other leftovers get a
    slot that nothing matches.
    """
    key = [pair.compared for pair in sides.key]
    every = [*key, *(pair.compared for pair in sides.others)]

    def is_repeated(side: sa.FromClause) -> Expression:
        return sa.true() if repeated is None else sa.exists().where(same(side, repeated, key))

    def number_copies(side: sa.FromClause) -> sa.FromClause:
        copy = func.row_number().over(partition_by=[side.c[name] for name in every], order_by=side.c[LINE])
        return workspace.keep(sa.select(side, copy.label(_COPY)).where(is_repeated(side)))

    def slotted(
        side: sa.FromClause, copies: sa.FromClause, other_copies: sa.FromClause, sign: int
    ) -> sa.CompoundSelect[Any]:
        is_alone = func.count().over(partition_by=[copies.c[name] for name in key]) == 1 if key else sa.false()
        slot = sa.case((is_alone, 0), else_=sign * func.row_number().over())
        is_cancelled = sa.exists().where(same(copies, other_copies, [*every, _COPY]))
        leftovers = sa.select(*(copies.c[column.name] for column in side.c), slot.label(_SLOT)).where(~is_cancelled)
        return sa.union_all(leftovers, sa.select(side, sa.literal(0)).where(~is_repeated(side)))

    old_copies = number_copies(sides.old)
    new_copies = number_copies(sides.new)
    old = slotted(sides.old, old_copies, new_copies, sign=1)
    new = slotted(sides.new, new_copies, old_copies, sign=-1)
    return old.subquery("old"), new.subquery("new")
