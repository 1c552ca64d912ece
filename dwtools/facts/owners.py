"""The table beside a bridge, which says what group each owner has at each time."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from dwtools.capture.window import Window
from dwtools.core.names import plural
from dwtools.core.notes import Note
from dwtools.core.types import Column
from dwtools.dialects import Expression, Rows, cast, same
from dwtools.dimensions.layout import FROM, KEY, MARK, TO
from dwtools.dimensions.lookups.dependents import follow
from dwtools.dimensions.lookups.members import Members
from dwtools.ledger.dimensions import Dimension
from dwtools.ledger.lookups import read_references
from dwtools.loading.attempt import Attempt
from dwtools.loading.batch import Batch
from dwtools.loading.changeset import ChangeSet
from dwtools.loading.merge import Merge
from dwtools.loading.target import Target


class Owners:
    def __init__(
        self, table: Target, batch: Batch, key: Sequence[Column], periods: sa.Select[Any], deletes: bool
    ) -> None:
        """`periods` are those of the owners whose rows in the `batch` are good."""
        self.table = table
        self.batch = batch
        self.key = key
        self.workspace = batch.workspace
        self.deletes = deletes
        self.made = made = Batch.of(self.workspace, periods, [*key, KEY, FROM, TO], [*key, FROM])
        self.before = before = self.workspace.view(sa.select(table.snapshot(self.workspace, made.columns, None)))
        self._is_absent = ~sa.exists().where(same(batch.rows, before, key))
        self._is_redone = sa.exists().where(same(made.rows, before, key)) | (self._is_absent & sa.literal(deletes))
        self.after = self._with_made(made.columns, ~self._is_redone)

    def _with_made(self, columns: Sequence[Column], stored: Expression) -> sa.FromClause:
        old, new = (sa.select(*(rows.c[c.name] for c in columns)) for rows in (self.before, self.made.rows))
        return self.workspace.keep(sa.union(old.where(stored), new))

    def _count(self, rows: sa.FromClause, *where: Expression) -> int:
        return self.workspace.count(sa.select(*(rows.c[c.name] for c in self.key)).where(*where).distinct().subquery())

    def plan(self, load_id: int) -> ChangeSet:
        """The guard counts owners."""
        made = self.made
        before = self.before
        only = Rows(self.workspace, sa.select(self._with_made(made.key, self._is_redone)), made.key)
        planned = Merge(made, self.table, Window("full"), None, True, (), load_id, only).plan()
        absent = self._count(before, self._is_absent)
        gained = self._count(made.rows, ~sa.exists().where(same(before, made.rows, self.key))) if absent else 0
        members = (self._count(before), gained, absent * self.deletes)
        return replace(planned, batch=self.batch, made=made, absent=absent, members=members)

    def followed(self, planned: ChangeSet, attempt: Attempt, bridge: Dimension) -> ChangeSet:
        """With the changes to the facts whose owners have other groups now."""
        name = attempt.entry.table_name
        sides = (self.before, self.after)
        if not (references := read_references(attempt.ledger, dimension=name)):
            return planned
        moved = (
            sa.select(*(one.c[c.name] for c in self.key)).where(
                ~sa.exists().where(same(one, other, [*self.key, KEY, FROM]))
            )
            for one, other in (sides, sides[::-1])
        )
        members = Members(self.workspace, name, self.table, bridge, self.key)
        members.expected = sa.select(self.after, cast(None, MARK.type).label(MARK.name)).subquery()
        keys = self.workspace.keep(sa.union(*moved)) if self.table.rows else None
        changes, counts = follow(attempt, members, references, keys)
        said = ", ".join(f"{plural(count, 'row')} of {table}" for table, count in counts.items())
        note = Note(f"{said} got another group.", "restated", planned=f"It would give {said} another group.")
        return planned.then(changes, notes=[note] if said else [])
