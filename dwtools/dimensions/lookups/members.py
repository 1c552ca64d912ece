"""A dimension as facts see it, and the placeholders that they add to it."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core import types
from dwtools.core.errors import ConfigError
from dwtools.core.names import suggest
from dwtools.core.types import Column
from dwtools.dialects import Condition, Expression, Rows, TableName, Workspace, cast, same
from dwtools.dimensions.layout import CURRENT, DAWN, DURABLE, FROM, KEY, MARK, TO
from dwtools.dimensions.options import OPEN_END
from dwtools.ledger.dimensions import Dimension, read_dimension, write_dimension
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.lookups import Reference
from dwtools.loading.changeset import Change, Need
from dwtools.loading.merge import AUDIT
from dwtools.loading.target import Target
from dwtools.tables.database import locate

NOT_AVAILABLE = -1
UNKNOWN = -2
INFERRED = "inferred"
LABELS = {NOT_AVAILABLE: "not available", UNKNOWN: "unknown"}
BRIDGE = "bridge"
JUNK = "junk"
CALENDARS = ("date", "minute", "second")
OWNERS = "{}_owners"  # of a bridge: the group that each owner has


def own_rows(table: Target, is_copy: bool) -> Target:
    """Return a table without the rows that facts have added. A copy's own include those added to its original."""
    if is_copy:
        return table.without(KEY, lambda key: func.coalesce(key, 0) < 0)
    return table.without(MARK, lambda mark: mark.is_not(None))


def is_inferred(rows: sa.FromClause, is_copy: bool) -> Expression:
    """Return whether a row was inferred in this table, and not in its original."""
    return rows.c[KEY.name] < UNKNOWN if is_copy else rows.c[MARK.name] == INFERRED


def smart_key(value: Expression, form: str) -> Expression:
    """Return the key that spells a date or a time, such as 20260301 or 1830."""
    parts = {"date": ("year", "month", "day"), "minute": ("hour", "minute"), "second": ("hour", "minute", "second")}
    number: Any = 0
    for part in parts[form]:
        number = number * 100 + getattr(func, part)(value)
    return cast(number, types.INTEGER)


class Members:
    """One load's view of a dimension. It gathers the rows to add, which `changes` then gives."""

    def __init__(
        self, workspace: Workspace, name: str, table: Target, dimension: Dimension, key: Sequence[Column]
    ) -> None:
        self.workspace = workspace
        self.name = name
        self.table = table
        self.key = tuple(key)
        self.before = dimension
        self.dimension = dimension  # with the keys that this load issues
        self.columns = (*self.key, KEY, FROM, MARK)
        self.expected: sa.FromClause | None = None  # stands for the stored rows, while the dimension itself loads
        self._added: list[sa.FromClause] = []
        self._required: set[int] = set()

    @classmethod
    def open(cls, workspace: Workspace, ledger: Ledger, name: TableName) -> "Members":
        """Read the dimension of a name, or the table of owners if that is a bridge."""
        session = ledger.session
        name, exists = locate(session, name)
        if not exists:
            hint = suggest(name.name, (table for table in session.tables(name.schema) if not table.startswith("dw_")))
            raise ConfigError(
                f"{session.address.label} has no dimension {str(name)!r}. Load it first. {hint}", value=str(name)
            )
        table = Target.open(session, name, True)
        dimension = read_dimension(ledger, str(name))
        table = table.beside(OWNERS) if dimension.form == BRIDGE else table
        columns = [Column(column.name, column.type) for column in table.columns.values()]
        key = [column for part in dimension.parts for column in columns if column.name.casefold() == part]
        if not key and str(name).endswith(("_mini", "_mini_history")):
            raise ConfigError(
                f"{name} cannot be looked up. Join its _mini_history on time, or use type5=True.", option="type5"
            )
        if not key or len(key) < len(dimension.key) or KEY.name not in table.columns:
            raise ConfigError(
                f"{name} is no dimension, so it has no dw_key to look up. Load it with dw.scd or kind: scd, "
                "and adopt=True if it has rows.",
                option="adopt",
            )
        return cls(workspace, str(name), table, dimension, key)

    def columns_in(self, reference: Reference) -> list[str]:
        """Return the columns of a referring table that hold the parts of the key."""
        if reference.on.keys() != {column.name.casefold() for column in self.key}:
            raise ConfigError(
                f"{reference.table_name} points to {self.name} by the key ({', '.join(reference.on)}). Keep that key, "
                f"or first drop the column {reference.table_name}.{reference.column_name}."
            )
        return [reference.on[column.name.casefold()] for column in self.key]

    def versions(self, near: Rows | None) -> sa.FromClause:
        """Read at least the rows of the members `near`, inferred ones included."""
        rows = self.table.snapshot(self.workspace, self.columns, near) if self.expected is None else self.expected
        return self._chosen(rows, rows.c[KEY.name].not_in(LABELS) if self.dimension.form != BRIDGE else sa.true())

    def _chosen(self, rows: sa.FromClause, *where: Expression) -> sa.FromClause:
        return self.workspace.view(sa.select(*(rows.c[column.name] for column in self.columns)).where(*where))

    def with_other_members(self, keys: sa.FromClause, versions: sa.FromClause) -> sa.FromClause:
        """Return the `versions` of some natural `keys`, and the stored ones of all the others."""
        stored = self.versions(None)
        others = sa.select(stored).where(~sa.exists().where(same(keys, stored, self.key)))
        return self.workspace.keep(sa.union_all(sa.select(versions), others))

    def with_added(self, versions: sa.FromClause) -> sa.FromClause:
        """Return some versions, and the members that this load has inferred."""
        return self.workspace.view(sa.union_all(*map(sa.select, (versions, *self._added)))) if self._added else versions

    def infer(self, keys: sa.FromClause) -> int:
        """Add a member for each of some natural keys that the table lacks. Return how many were added."""
        dimension = self.dimension
        parts = [keys.c[column.name] for column in self.key]
        number: Expression = dimension.last_key + func.row_number().over(order_by=parts)
        if dimension.is_copy:
            number = UNKNOWN - number  # its original issues the positive ones
        elif dimension.form in CALENDARS:
            number = smart_key(parts[0], dimension.form)
        mark = None if dimension.form == JUNK and not dimension.is_copy else INFERRED  # its key is all there is to it
        ours = {KEY: number, FROM: DAWN, MARK: mark}
        select = sa.select(*parts, *(cast(value, column.type).label(column.name) for column, value in ours.items()))
        added = self.workspace.keep(select.where(*(~sa.exists().where(same(a, keys, self.key)) for a in self._added)))
        if count := self.workspace.count(added):
            self._added.append(added)
            self.dimension = replace(dimension, last_key=dimension.last_key + count)
        return count

    def require_placeholders(self, *keys: int) -> None:
        """Note that the dimension must have the rows with these keys: NOT_AVAILABLE, UNKNOWN or both."""
        if self.dimension.form != BRIDGE:  # which always has its one
            self._required |= set(keys)

    def _lacking(self) -> list[int]:
        """Return the keys of the required placeholders that the table lacks."""
        if not self._required or not self.table.rows:
            return sorted(self._required)
        near = Condition(lambda rows: rows.c[KEY.name].in_(LABELS), is_few=True)
        stored = self.table.snapshot(self.workspace, [KEY], near)
        return sorted(self._required - {key for (key,) in self.workspace.fetch(sa.select(stored.c[KEY.name]))})

    def changes(self, load_id: int, present: Sequence[str] = ()) -> list[Change]:
        """Return the inserts of the inferred members and placeholders.

        `present` are the table's columns, if this load changes them. The inserts expect no count, since these rows are
        not the load's own.
        """
        open_end = datetime.fromisoformat(self.dimension.design.get("open_end") or OPEN_END.isoformat())
        own = [c for c in (FROM, TO, CURRENT, DURABLE, MARK, AUDIT) if c.name in (present or self.table.columns)]
        constants = {FROM.name: DAWN, TO.name: open_end, CURRENT.name: True, AUDIT.name: load_id}
        changes = []
        batches: list[dict[str, Any]] = [dict(rows.c.items()) for rows in self._added]
        for given in (*batches, *({KEY.name: key, MARK.name: LABELS[key]} for key in self._lacking())):
            values = constants | given | {DURABLE.name: given[KEY.name]}
            columns = (KEY, *self.key, *own)
            select = sa.select(*(cast(values.get(c.name), c.type).label(c.name) for c in columns))
            changes.append(Change("insert", self.table.name, Rows(self.workspace, select, columns)))
        return changes

    def needs(self) -> list[Need]:
        """Return what the table must be to hold the inferred members. An adopted table's key may be too narrow."""
        is_limited = any(self.table.columns[column.name].limit for column in self.key)
        return [Need(self.table, self.key, added, []) for added in self._added if is_limited]

    def record(self, ledger: Ledger) -> None:
        if self.dimension != self.before:
            write_dimension(ledger, self.name, self.before, self.dimension)
