"""From memberships to groups: who is in each owner's at each time, with what share, and which groups are alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func
from sqlalchemy.dialects.postgresql import aggregate_order_by

from dwtools.core import types
from dwtools.core.types import Column
from dwtools.dialects import AsOf, Expression, Workspace, cast, key_of, same
from dwtools.dimensions.layout import FROM, KEY, TO
from dwtools.dimensions.lookups.members import NOT_AVAILABLE

GROUP = Column("dw_group_key", types.INTEGER)
SHARE = Column("dw_weight", types.decimal(20, 12))  # with 18 digits, products would overflow
WEIGHT = "dw__weight"
FIRST = cast(datetime.min, types.TIMESTAMP)
LAST = cast(datetime.max, types.TIMESTAMP)
_SIGNATURE = "dw__signature"
_PLACE = "dw__place"


@dataclass(frozen=True)
class Grouping:
    workspace: Workspace
    owner: tuple[Column, ...]
    member: tuple[Column, ...]

    @property
    def columns(self) -> list[Column]:
        """The columns that describe a member of a group."""
        return [GROUP, *self.member, SHARE]

    def edges(self, memberships: sa.FromClause) -> sa.FromClause:
        """Return when each owner's group may change. `memberships` have an owner, a member, FROM, TO and WEIGHT."""
        owner = [memberships.c[column.name] for column in self.owner]
        ends = sa.select(*owner, memberships.c[TO.name]).where(memberships.c[TO.name] < LAST)
        times = sa.union(sa.select(*owner, memberships.c[FROM.name]), ends, sa.select(*owner, FIRST)).subquery()
        return self.workspace.keep(sa.select(times, func.row_number().over(order_by=list(times.c)).label(_PLACE)))

    def shares(self, memberships: sa.FromClause, edges: sa.FromClause, is_weighted: bool) -> sa.FromClause:
        """Return each member's SHARE from each edge on. It is NULL where all the weights are zero."""
        first = edges.alias()
        last = edges.alias()
        since = memberships.c[FROM.name]
        until = memberships.c[TO.name]
        ends: sa.FromClause = AsOf(memberships, last, same(memberships, last, self.owner) & (until > last.c[FROM.name]))
        ends = ends.join(first, same(memberships, first, [*self.owner, FROM]))
        place = func.unnest(func.generate_series(first.c[_PLACE], last.c[_PLACE])).label(_PLACE)
        own = (memberships.c[name] for name in (*(column.name for column in self.member), WEIGHT))
        covered = sa.select(*own, place).select_from(ends).where(since < until).subquery()
        weight = covered.c[WEIGHT]
        parts = [*self._period(edges), *(covered.c[c.name] for c in self.member)]
        total = func.sum(aggregate_order_by(weight, weight)) if is_weighted else func.min(weight)
        is_in = covered.c[_PLACE] == edges.c[_PLACE]
        return self._normalised(sa.select(*parts, total.label(WEIGHT)).where(is_in).group_by(*parts).subquery())

    def _normalised(self, rows: sa.FromClause) -> sa.FromClause:
        """Turn weights into shares that sum to exactly one. The largest takes what rounding leaves over.

        Weights are first scaled to whole numbers, whose sum no order of adding can change.
        """
        unit = 10**SHARE.type.scale
        scaled = rows.c[WEIGHT].op("/")(func.nullif(func.max(rows.c[WEIGHT]).over(partition_by=self._period(rows)), 0))
        rows = self._with_weight(rows, cast(func.round(scaled * unit * 1000), types.INTEGER))
        whole = func.sum(rows.c[WEIGHT]).over(partition_by=self._period(rows))
        rows = self._with_weight(
            rows, cast(func.round(cast(rows.c[WEIGHT], types.FLOAT).op("/")(whole) * unit), types.INTEGER)
        )
        order = [rows.c[WEIGHT].desc(), *(rows.c[column.name] for column in self.member)]
        is_largest = func.row_number().over(partition_by=self._period(rows), order_by=order) == 1
        rest = sa.case((is_largest, unit - func.sum(rows.c[WEIGHT]).over(partition_by=self._period(rows))), else_=0)
        share = cast(rows.c[WEIGHT] + rest, types.decimal(18, 0)) * Decimal(1).scaleb(-SHARE.type.scale)
        return self.workspace.keep(sa.select(*self._without_weight(rows), cast(share, SHARE.type).label(SHARE.name)))

    def _period(self, rows: sa.FromClause) -> list[Any]:
        return [rows.c[column.name] for column in (*self.owner, FROM)]

    def _without_weight(self, rows: sa.FromClause) -> list[Expression]:
        return [column for column in rows.c if column.name != WEIGHT]

    def _with_weight(self, rows: sa.FromClause, weight: Expression) -> sa.FromClause:
        return sa.select(*self._without_weight(rows), weight.label(WEIGHT)).subquery()

    def _signatures(self, rows: sa.FromClause, by: Sequence[Column]) -> sa.FromClause:
        """Return, for each group, a text that another has only if it has the same members with the same shares."""
        parts = [rows.c[column.name] for column in by]
        signature = func.array_to_string(func.list_sort(func.list(key_of(rows, [*self.member, SHARE]))), "")
        return self.workspace.keep(sa.select(*parts, signature.label(_SIGNATURE)).group_by(*parts))

    def assign(
        self, edges: sa.FromClause, shares: sa.FromClause, stored: sa.FromClause, last_key: int
    ) -> tuple[sa.Select[Any], sa.Select[Any]]:
        """Select each owner's periods with their groups' KEY, and the rows of the groups that are not `stored` yet."""
        groups = self._group_keys(shares, stored, last_key)
        new = sa.select(groups.c[GROUP.name], *(shares.c[c.name] for c in (*self.member, SHARE))).where(
            same(groups, shares, (*self.owner, FROM)), groups.c[GROUP.name] > last_key
        )
        return self._owner_periods(edges, groups), new.distinct()

    def _group_keys(self, shares: sa.FromClause, stored: sa.FromClause, last_key: int) -> sa.FromClause:
        """Return the GROUP of each owner from each edge on: a stored one that is just the same, or else a new one."""
        workspace = self.workspace
        wanted = self._signatures(shares, (*self.owner, FROM))
        known = self._signatures(stored, [GROUP])
        signature = wanted.c[_SIGNATURE]
        had = sa.select(known.c[_SIGNATURE], func.min(known.c[GROUP.name]).label(GROUP.name))
        had = had.where(known.c[GROUP.name] >= 0).group_by(known.c[_SIGNATURE])
        lacking = (
            sa.select(signature).where(signature.not_in(sa.select(had.subquery().c[_SIGNATURE]))).distinct().subquery()
        )
        issued = workspace.keep(
            sa.select(lacking, (last_key + func.row_number().over(order_by=lacking.c[0])).label(GROUP.name))
        )
        keys = sa.union_all(had, sa.select(issued)).subquery()
        return workspace.keep(sa.select(wanted, keys.c[GROUP.name]).where(signature == keys.c[_SIGNATURE]))

    def _owner_periods(self, edges: sa.FromClause, groups: sa.FromClause) -> sa.Select[Any]:
        """Select the periods in which each owner has one group. An edge at which that stays the same starts none."""
        period = (*self.owner, FROM)
        group = func.coalesce(groups.c[GROUP.name], NOT_AVAILABLE)
        window: Any = {"partition_by": [edges.c[c.name] for c in self.owner], "order_by": edges.c[FROM.name]}
        select = sa.select(edges, group.label(KEY.name), func.lag(group).over(**window).label("dw__before"))
        rows = select.select_from(edges.outerjoin(groups, same(edges, groups, period))).subquery()
        window = {"partition_by": [rows.c[c.name] for c in self.owner], "order_by": rows.c[FROM.name]}
        until = func.coalesce(func.lead(rows.c[FROM.name]).over(**window), LAST).label(TO.name)
        periods = sa.select(*(rows.c[c.name] for c in (*period, KEY)), until)
        return periods.where(rows.c[KEY.name].is_distinct_from(rows.c.dw__before))
