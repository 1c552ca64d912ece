"""The table that a load writes to."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import sqlalchemy as sa

from dwtools.core.errors import ConfigError
from dwtools.core.names import AUDIT_KEY, ROW_ID, find, is_ours
from dwtools.core.types import INTEGER, TEXT, UNKNOWN, Column
from dwtools.dialects import Expression, Range, Rows, Session, TableName, Wanted, Workspace, cast
from dwtools.ledger.schema import RESERVED
from dwtools.tables.conversion.rows import convert
from dwtools.tables.database import locate
from dwtools.tables.staged import NUMBER, REASON, Staged

BOOKKEEPING = (AUDIT_KEY, ROW_ID)
_NAME_BYTES = 63  # the least that an engine allows


@dataclass(frozen=True)
class Target:
    """A table's columns and its count of rows, as they were when it was opened."""

    session: Session
    name: TableName
    columns: dict[str, Column]  # none if the table is still to be made
    rows: int
    elsewhere: dict[str, Column] = field(default_factory=dict)  # source columns that its load keeps in another table
    hidden: tuple[Column, Callable[[Expression], Expression]] | None = None  # rows that are not its load's own

    @classmethod
    def open(cls, session: Session, name: TableName, exists: bool) -> "Target":
        """Look up a table, and refuse one that cannot be loaded."""
        if name.schema is None and name.name.lower() in RESERVED:
            raise ConfigError(f"{name} is part of the ledger, and cannot be loaded. Choose another name.")
        if not exists:
            return cls(session, name, {}, 0)
        shape = session.describe(name)
        if shape.unwritable:
            raise ConfigError(f"{name} in {session.address.label} is {shape.unwritable}. Load into another table.")
        columns = {column.name: column for column in shape.columns}
        return cls(session, name, columns, session.count(session.clause(name)))

    @property
    def kept(self) -> dict[str, Column]:
        """The columns that its load stores, in this table or elsewhere."""
        return self.elsewhere | self.columns

    def without(self, column: Column, test: Callable[[Expression], Expression]) -> "Target":
        """Return the table as if it lacked the rows whose `column` meets a test, which must not give NULL."""
        if column.name not in self.columns:
            return self
        table = self.session.clause(self.name, [column])
        count = self.session.count(table, test(table.c[column.name]))
        return replace(self, rows=self.rows - count, hidden=(column, test)) if count else self

    def beside(self, pattern: str) -> "Target":
        """Open a table that goes with this one. `pattern` makes its name from this one's."""
        spelled = pattern.format(self.name.name)
        if is_ours(pattern) and len(spelled.encode()) > _NAME_BYTES:
            digest = hashlib.sha256(self.name.name.lower().encode()).hexdigest()[:8]
            spelled = f"{spelled.encode()[: _NAME_BYTES - 9].decode(errors='ignore')}_{digest}"
        name, exists = locate(self.session, TableName(spelled, self.name.schema))
        return Target.open(self.session, name, exists)

    def has_values(self, name: str) -> bool:
        table = self.session.clause(self.name, [self.columns[name]])
        (values,) = table.c
        return self.session.any(table, values.is_not(None))

    def last_row_id(self) -> int:
        """Return the highest `dw_row`, which numbers the rows of a table without a key."""
        if ROW_ID not in self.columns:
            return 0
        table = self.session.clause(self.name, [self.columns[ROW_ID]])
        return int(self.session.scalar(sa.select(sa.func.max(table.c[ROW_ID]))) or 0)

    def spelling(self, name: str) -> str:
        """Return a source column's name as the table has it, which may be in another letter case."""
        return find(name, self.kept) or self.session.folded(name)

    def snapshot(self, workspace: Workspace, columns: Sequence[Column], near: Wanted) -> sa.FromClause:
        """Return stored rows under the types of `columns`, as if the table had them all already.

        `near` asks for only some rows, such as those of some keys, though more may come. None asks for all.
        REASON is set where a stored value does not fit, which makes that row differ from any other.
        """
        if not self.rows:
            nothing = (*columns, Column(REASON, TEXT), Column(NUMBER, INTEGER))
            return sa.select(*(cast(sa.null(), c.type).label(c.name) for c in nothing)).where(sa.false()).subquery()
        if self.hidden:
            column, test = self.hidden
            read = columns if column.name in (c.name for c in columns) else [*columns, column]
            every = replace(self, hidden=None).snapshot(workspace, read, near)
            shown = (every.c[name] for name in (*(c.name for c in columns), REASON, NUMBER))
            return sa.select(*shown).where(~test(every.c[column.name])).subquery("stored")
        present = [self.columns[c.name] for c in columns if c.name in self.columns]
        raw = self.session.stored(
            workspace, self.name, present or list(self.columns.values())[:1], self._findable(near)
        )
        staged = Staged(workspace, str(self.name), raw)
        goals = {c.name: c.type for c in columns if c.type != UNKNOWN}
        # A column on its way to text is read as its own type first, to be spelled as the widening will spell it.
        own = {c.name: c.type for c in present if goals.get(c.name) == TEXT and c.type not in (TEXT, UNKNOWN)}
        rows = convert(staged, declared=own, stored=goals, widens=False).rows
        values = (rows.c[c.name] if c.name in self.columns else cast(sa.null(), c.type).label(c.name) for c in columns)
        return sa.select(*values, rows.c[REASON], rows.c[NUMBER]).subquery("stored")

    def _findable(self, wanted: Wanted) -> Wanted:
        """Return the wanted rows in terms of the stored columns, or else None, which stands for all rows."""
        if isinstance(wanted, Range):
            stored = self.columns.get(wanted.column.name)
            return replace(wanted, column=stored) if stored else None
        if isinstance(wanted, Rows) and not all(column.name in self.columns for column in wanted.columns):
            return None
        return wanted
