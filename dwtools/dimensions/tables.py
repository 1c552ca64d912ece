"""A dimension's two tables: its versions, and the observations that they do not imply."""

from dataclasses import dataclass, replace
from datetime import datetime

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.capture.feed import SEQUENCE
from dwtools.core import types
from dwtools.core.errors import DataError
from dwtools.core.types import Column
from dwtools.dialects import Condition, Expression, Rows, Workspace, as_map, cast, from_text, same
from dwtools.dimensions.layout import CURRENT, DAWN, FROM, KEY, MARK, TO, Layout, covers
from dwtools.ledger.dimensions import Dimension
from dwtools.loading.target import Target
from dwtools.tables.staged import REASON

OBSERVED = "dw_observed_{}"
# The columns of the table of observations, after the key. This is a stored format.
SEEN_AT = Column("dw_observed_at", types.TIMESTAMP)
SEEN_KIND = Column("dw_kind", types.TEXT)
CARRIED = Column("dw_carried", types.TEXT)  # a mask
DIFFERS = Column("dw_differs", types.TEXT)  # as JSON, the values that are not those of the version valid then
SEEN = (SEEN_AT, SEEN_KIND, CARRIED, DIFFERS, SEQUENCE)

Near = Rows | Condition | None  # which rows to read: those of some keys, those that meet a test, or all


@dataclass(frozen=True)
class Spellings:
    """How a batch spells the values of a column that was turned to text, and how that column spelled them."""

    column: str
    last_key: int  # of the versions that were stored before it was turned
    texts: sa.FromClause


@dataclass(frozen=True)
class DimensionTables:
    workspace: Workspace
    target: Target  # the table of versions
    observation_table: Target
    layout: Layout
    dimension: Dimension  # the ledger's record, from before this load
    stamps: sa.FromClause | None = None  # key, AT and STAMP of the batch's rows, for keys that failed a screen
    spellings: tuple[Spellings, ...] = ()

    @property
    def is_adopting(self) -> bool:
        """Whether the table has rows, and is becoming a dimension with this load."""
        return bool(self.target.rows) and not self.dimension.design

    @property
    def always_carried(self) -> set[str]:
        """The columns that every earlier observation carried."""
        return self.layout.carried(self.dimension.always or "")

    @property
    def open_end(self) -> datetime:
        """The open end as it is stored, which this load may be changing."""
        stored = self.dimension.design.get("open_end")
        return datetime.fromisoformat(stored) if stored else self.layout.open_end

    def versions(self, near: Near) -> sa.FromClause:
        """Read at least the versions `near`, with NULL for the values that are kept elsewhere.

        The rows of a table that is being adopted count as versions that have always been valid.
        """
        columns = list(dict.fromkeys([*self.layout.columns, *self.layout.values]))
        rows = self.target.snapshot(self.workspace, columns, None if self.is_adopting else near)
        if not self.is_adopting:
            return self.workspace.view(sa.select(rows).where(~is_stray(rows)))
        if self.workspace.any(rows, rows.c[REASON].is_not(None)):
            raise DataError(f"{self.target.name} holds values that dwtools cannot carry. Load into a new table.")
        period = {FROM.name: DAWN, TO.name: self.open_end}
        return self.workspace.view(
            sa.select(*(func.coalesce(c, period[c.name]).label(c.name) if c.name in period else c for c in rows.c))
        )

    def observations(self, near: Near) -> sa.FromClause:
        """Read at least the stored observations `near`."""
        table = self.observation_table
        if not self.dimension.design:  # any rows are those of an earlier table of this name
            table = replace(table, rows=0)
        return self.workspace.view(sa.select(table.snapshot(self.workspace, [*self.layout.key, *SEEN], near)))

    def usual_mask(self, key: Expression, masks: list[tuple[int, str]] | None = None) -> Expression:
        """Return what the observation that opened a version is taken to have carried, by when its `key` was issued."""
        steps = self.dimension.masks if masks is None else masks
        first = steps[0][1] if steps else self.layout.mask(self.target.columns)
        later = [(key >= since, mask) for since, mask in reversed(steps[1:])]
        return sa.case(*later, else_=first) if later else sa.literal(first)

    def count_live(self, instant: datetime) -> int:
        """Return how many keys are live at an instant."""
        if not self.target.rows or self.is_adopting:
            return self.target.rows
        table = self.target.session.clause(self.target.name, [FROM, TO, MARK])
        is_real = [table.c[MARK.name].is_(None)] if self.target.hidden else []
        return self.target.session.count(table, covers(table, instant), *is_real)

    def read_inferred_members(self) -> sa.FromClause | None:
        """Read the natural key and `dw_key` of each inferred member. Its first version takes that `dw_key` over."""
        if not self.target.hidden:
            return None
        near = Condition(lambda rows: rows.c[MARK.name].is_not(None))
        rows = replace(self.target, hidden=None, rows=1).snapshot(self.workspace, [*self.layout.key, KEY, MARK], near)
        parts = [rows.c[column.name] for column in self.layout.key]
        own = rows.c[KEY.name]
        return self.workspace.keep(sa.select(*parts, func.min(own).label(KEY.name)).where(own >= 0).group_by(*parts))

    def find_keys_come_due(self, now: datetime) -> list[sa.FromClause]:
        """Return the keys whose postdated changes have come due since the last load."""
        key = self.layout.key
        since = self.dimension.settled_at
        latest = self.dimension.latest
        if since is None or latest is None or latest <= since:
            return []

        def passed(*times: Column) -> Condition:
            return Condition(
                lambda rows: sa.or_(*((rows.c[t.name] > since) & (rows.c[t.name] <= now) for t in times)), True
            )

        return [
            self.target.snapshot(self.workspace, [*key, FROM, TO], passed(FROM, TO)),
            self.observation_table.snapshot(self.workspace, [*key, SEEN_AT], passed(SEEN_AT)),
        ]

    def find_damaged_keys(self) -> sa.FromClause:
        """Return the keys with versions that overlap or are flagged wrongly, which only an edit by hand leaves."""
        key = self.layout.key
        rows = self.target.snapshot(self.workspace, [*key, KEY, FROM, TO, CURRENT], None)
        rows = self.workspace.view(sa.select(rows).where(~is_stray(rows), sa.literal(bool(self.dimension.design))))
        parts = [rows.c[column.name] for column in key]
        should_be_current = covers(rows, self.dimension.settled_at or DAWN)
        found = [sa.select(*parts).where(rows.c[CURRENT.name].is_distinct_from(should_be_current))]
        if (several := self.workspace.repeated(rows, key)) is not None:
            next_start = func.lead(rows.c[FROM.name]).over(partition_by=parts, order_by=rows.c[FROM.name])
            overlaps = (next_start < rows.c[TO.name]).label("dw__overlaps")
            judged = sa.select(*parts, overlaps).where(sa.exists().where(same(several, rows, key))).subquery()
            found.append(sa.select(*(judged.c[column.name] for column in key)).where(judged.c.dw__overlaps))
        return self.workspace.keep(sa.select(sa.union_all(*found).subquery()).distinct())

    def find_stray_keys(self) -> sa.FromClause:
        """Return the keys of the rows that something else wrote, which have no `dw_key`."""
        near = Condition(is_stray, is_few=True) if KEY.name in self.target.columns else None
        rows = self.target.snapshot(self.workspace, [*self.layout.key, KEY], near)
        return self.workspace.keep(sa.select(*(rows.c[column.name] for column in self.layout.key)))


def is_stray(rows: sa.FromClause) -> Expression:
    return rows.c[KEY.name].is_(None)


def observed_value(column: Column, version: sa.FromClause, differs: Expression) -> Expression:
    """Return a stored observation's value: its own if that differs, and else the version's. `differs` is a map."""
    own = from_text(func.map_extract_value(differs, column.name), column.type)
    return sa.case((func.map_contains(differs, column.name), own), else_=version.c[column.name])


def with_parsed_values(workspace: Workspace, seen: sa.FromClause) -> sa.FromClause:
    """Return stored observations with DIFFERS parsed from JSON into a map."""
    differs = as_map(cast(seen.c[DIFFERS.name], types.TEXT)).label(DIFFERS.name)
    return workspace.keep(sa.select(*(c for c in seen.c if c.name != DIFFERS.name), differs))
