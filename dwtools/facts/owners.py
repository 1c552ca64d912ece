"""The table beside a bridge, which says what group each owner has at each time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa

from dwtools.capture.window import Window
from dwtools.core.names import plural
from dwtools.core.notes import Note
from dwtools.core.types import Column
from dwtools.dialects import Expression, Rows, cast, same
from dwtools.dimensions.layout import FROM, KEY, MARK, TO
from dwtools.dimensions.lookups.dependents import rekey_dependents
from dwtools.dimensions.lookups.members import Members
from dwtools.ledger.dimensions import Dimension
from dwtools.ledger.lookups import read_references
from dwtools.loading.attempt import Attempt
from dwtools.loading.batch import Batch
from dwtools.loading.changeset import ChangeSet
from dwtools.loading.merge import Merge
from dwtools.loading.target import Target


@dataclass(frozen=True)
class Owners:
    """A bridge's table of owners, before and after a load. `read` makes one."""

    table: Target
    batch: Batch
    key: Sequence[Column]
    deletes: bool
    made: Batch  # the periods of the owners whose rows in the batch are good
    before: sa.FromClause
    after: sa.FromClause
    is_absent: Expression  # of a row of `before`: the batch lacks its owner
    is_replaced: Expression  # likewise: it gives way to those `made`, or is deleted

    @classmethod
    def read(
        cls, table: Target, batch: Batch, key: Sequence[Column], periods: sa.Select[Any], deletes: bool
    ) -> "Owners":
        workspace = batch.workspace
        made = Batch.of(workspace, periods, [*key, KEY, FROM, TO], [*key, FROM])
        before = workspace.view(sa.select(table.snapshot(workspace, made.columns, None)))
        is_absent = ~sa.exists().where(same(batch.rows, before, key))
        is_replaced = sa.exists().where(same(made.rows, before, key)) | (is_absent & sa.literal(deletes))
        after = _union(before, ~is_replaced, made, made.columns)
        return cls(table, batch, key, deletes, made, before, after, is_absent, is_replaced)

    def _count(self, rows: sa.FromClause, *where: Expression) -> int:
        owners = sa.select(*(rows.c[column.name] for column in self.key)).where(*where).distinct()
        return self.batch.workspace.count(owners.subquery())

    def plan(self, load_id: int) -> ChangeSet:
        """Return the changes to the table, with counts of owners, and not of rows, for the delete guard."""
        made = self.made
        before = self.before
        only = Rows(made.workspace, sa.select(_union(before, self.is_replaced, made, made.key)), made.key)
        planned = Merge(made, self.table, Window("full"), None, True, (), load_id, only).plan()
        absent = self._count(before, self.is_absent)
        gained = self._count(made.rows, ~sa.exists().where(same(before, made.rows, self.key))) if absent else 0
        members = (self._count(before), gained, absent if self.deletes else 0)
        return replace(planned, batch=self.batch, made=made, absent=absent, members=members)

    def rekey_facts(self, planned: ChangeSet, attempt: Attempt, bridge: Dimension) -> ChangeSet:
        """Add to a change set the changes to the facts whose owners have other groups now."""
        workspace = self.batch.workspace
        name = attempt.entry.table_name
        references = read_references(attempt.ledger, dimension=name)
        if not references:
            return planned
        members = Members(workspace, name, self.table, bridge, self.key)
        members.expected = sa.select(self.after, cast(None, MARK.type).label(MARK.name)).subquery()
        keys = None
        if self.table.rows:
            keys = workspace.keep(
                sa.union(self._only_in(self.before, self.after), self._only_in(self.after, self.before))
            )
        changes, counts = rekey_dependents(attempt, members, references, keys)
        rows = ", ".join(f"{plural(count, 'row')} of {table}" for table, count in counts.items())
        note = Note(f"{rows} got another group.", "restated", planned=f"It would give {rows} another group.")
        return planned.then(changes, notes=[note] if rows else [])

    def _only_in(self, periods: sa.FromClause, others: sa.FromClause) -> sa.Select[Any]:
        """Select the owners that get a group at some time in some periods, and not in the others."""
        is_in_both = sa.exists().where(same(periods, others, [*self.key, KEY, FROM]))
        return sa.select(*(periods.c[column.name] for column in self.key)).where(~is_in_both)


def _union(stored: sa.FromClause, test: Expression, made: Batch, columns: Sequence[Column]) -> sa.FromClause:
    """Return some columns of the stored rows that meet a test, and of the rows that are made."""
    old = sa.select(*(stored.c[column.name] for column in columns)).where(test)
    new = sa.select(*(made.rows.c[column.name] for column in columns))
    return made.workspace.keep(sa.union(old, new))
