"""What becomes of the stored rows that a source lacks. Each source table answers only for its own."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from dwtools.core.errors import HaltError
from dwtools.core.names import find, plural
from dwtools.core.types import INTEGER, Column
from dwtools.dialects import Expression, Rows, Workspace, same
from dwtools.loading.batch import REJECTED, Batch
from dwtools.loading.changeset import Change, ChangeSet, guard
from dwtools.loading.target import Target
from dwtools.mapping.mapped import MappedTable
from dwtools.mapping.model import IDENTITY, KEY_TEXT, OWN_KEY, SOURCE, TABLE, TargetTable
from dwtools.mapping.options import ConsolidateOptions
from dwtools.mapping.references import record_column
from dwtools.tables.database import locate, table_name
from dwtools.tables.staged import BAD_KEY, REASON

Counts = dict[tuple[str, str], int]  # by source and table


class SourceDeletes:
    """The deletes of one load. Its planner calls `survey`, then `add_deletes`, and then `guard`."""

    def __init__(self, workspace: Workspace, source: MappedTable, options: ConsolidateOptions) -> None:
        self.workspace = workspace
        self.source = source
        self.options = options

    def policy(self, name: str | None) -> str:
        """Return what becomes of the rows that a source lacks: "delete", "keep", or "ask", which halts."""
        sources = self.source.stage.sources
        source = sources.get(find(name or "", sources) or "")
        if source is None:  # it is read no more
            return "keep" if find(name or "", self.options.retired) else "delete"
        if stated := source.missing or self.options.missing:
            return stated
        # A database's table is complete, but a file may be incremental.
        return "ask" if isinstance(source.home, Path) else "delete"

    def survey(self, batch: Batch, target: Target) -> None:
        """Count the stored rows of each source table, and note which source tables may delete theirs.

        One that has a row whose key cannot be read deletes nothing, since that may be any row.
        """
        self._batch = batch
        self._target = target
        rows = batch.rows
        self.stored = self._counted(target.snapshot(self.workspace, [SOURCE, TABLE], None))
        unsure = self._counted(rows, batch.is_suspended, rows.c[BAD_KEY], ~rows.c.get(REJECTED, sa.false()))
        self._complete = [each for each in self.stored if self.policy(each[0]) == "delete" and each not in unsure]
        self._unsure = [each for each in unsure if self.policy(each[0]) != "keep"]

    def _counted(self, rows: sa.FromClause, *where: Expression) -> Counts:
        parts = rows.c[SOURCE.name], rows.c[TABLE.name]
        counted = sa.select(*parts, sa.func.count()).where(*where).group_by(*parts).order_by(*parts)
        return {(source, table): count for source, table, count in self.workspace.fetch(counted)}

    def _is_complete(self, rows: sa.FromClause) -> Expression:
        source = rows.c[SOURCE.name]
        table = rows.c[TABLE.name]
        tests = (source.is_not_distinct_from(name) & table.is_not_distinct_from(own) for name, own in self._complete)
        return sa.or_(sa.false(), *tests)

    def stays(self, stored: sa.FromClause) -> Expression:
        """Return whether a stored row stays: the batch has it, or its source table deletes nothing."""
        return ~self._is_complete(stored) | sa.exists().where(same(self._batch.rows, stored, IDENTITY))

    def add_deletes(self, planned: ChangeSet, target: Target) -> ChangeSet:
        """Return a change set, which has deleted no absent row so far, with the deletes of those that are to go."""
        self._lost: Counts = {}
        self._asked: Counts = {}
        if planned.lacking is None or not planned.absent:
            return planned
        lacking = self.workspace.keep(planned.lacking)
        counts = self._counted(lacking)
        self._gone = self.workspace.keep(sa.select(lacking).where(self._is_complete(lacking)))
        for source_table, count in counts.items():
            if source_table in self._complete:
                self._lost[source_table] = count
            if self.policy(source_table[0]) == "ask" and source_table not in self._unsure:
                self._asked[source_table] = count

        changes = planned.changes
        lost = sum(self._lost.values())
        if lost:
            keys = Rows(self.workspace, sa.select(*(self._gone.c[c.name] for c in IDENTITY)).distinct(), IDENTITY)
            changes = (Change("delete", target.name, keys, tuple(c.name for c in IDENTITY), lost), *changes)
        absent = sum(counts.get(source_table, 0) for source_table in self._unsure or self._asked)
        keeping = [name for name, _ in counts if self.policy(name) == "keep"]
        is_kept = lacking.c[SOURCE.name].in_(keeping or [""])
        shown = sa.select(lacking).where(~sa.func.coalesce(is_kept, False))
        return replace(planned, changes=changes, deleted=planned.deleted + lost, absent=absent, lacking=shown)

    def guard(self) -> None:
        """Apply the delete guard to each source table, since one that came empty may be a small share of all."""
        given = self._counted(self._batch.good) if self._lost else {}
        for source_table, lost in (self._asked | self._lost).items():
            self._guard_one(
                self._target,
                source_table,
                self.stored[source_table],
                given.get(source_table, 0),
                lost,
                self.options.max_delete,
            )
        if self._lost:
            self._halt_if_orphaning(self._target)

    def _guard_one(
        self, table: Target, source_table: tuple[str, str], before: int, given: int, lost: int, limit: float
    ) -> None:
        name = ":".join(source_table) if all(source_table) else "elsewhere"
        if lost and self.policy(source_table[0]) == "ask":
            raise HaltError(
                f"{table.name} was not changed: {':'.join(source_table)} lacks {plural(lost, 'row')}. If its files are "
                'complete, set missing="delete" to delete them. If they hold only new rows, set missing="keep".',
                option="missing",
            )
        label: Any = f"{table.name}, as it is filled from {name},"
        guard(label, before, given, lost, limit)

    def _halt_if_orphaning(self, target: Target) -> None:
        """Halt if other tables refer to the rows that are to go.

        That is allowed only if those tables are loaded in the same run, and will pass their own guards.
        """
        source = self.source
        own = source.target_table.name
        keys = sa.select(self._gone.c[target.spelling(source.key_of(own).name)])
        for referring in source.stage.mapping.target_tables.values():
            if own not in referring.parents:
                continue
            child = Target.open(target.session, *locate(target.session, table_name(source.table_of(referring.name))))
            for field in referring.references_to([own]):
                name = child.spelling(record_column(field).name if own in source.deduplicated else field.name)
                rows = child.snapshot(self.workspace, [Column(name, INTEGER)], None)
                count = self.workspace.count(rows, rows.c[name].in_(keys))
                if not count:
                    continue
                left = f"{plural(count, 'row')} of {child.name}"
                said = f"{target.name} was not changed: that would leave {left} referring to nothing."
                if not source.stage.is_shared_by(referring):
                    raise HaltError(f"{said} Load the mapping's tables together.")
                try:
                    self._guard_ahead(referring, child)
                except HaltError as error:
                    raise error.reword(f"{said} {error}") from None

    def _guard_ahead(self, target_table: TargetTable, table: Target) -> None:
        """Halt now if the delete guard would halt another of the mapping's tables later."""
        workspace = self.workspace
        stage = self.source.stage
        limit = stage.max_delete[target_table.name]
        stored = workspace.keep(sa.select(table.snapshot(workspace, IDENTITY, None)))
        before = self._counted(stored)
        for part in stage.rows(target_table, self.source.last_format):
            fresh = workspace.receive(part.rows.schema, part.rows.batches())
            source_table = part.source_table.identity
            if self.policy(source_table[0]) != "keep" and not workspace.any(fresh, fresh.c[REASON].is_not(None)):
                is_given = sa.exists().where(fresh.c[KEY_TEXT].is_not_distinct_from(stored.c[OWN_KEY.name]))
                lost = self._counted(stored, ~is_given).get(source_table, 0)
                self._guard_one(table, source_table, before.get(source_table, 0), part.rows.count(), lost, limit)
