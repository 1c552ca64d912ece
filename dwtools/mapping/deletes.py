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
from dwtools.mapping.mapped import Mapped
from dwtools.mapping.model import IDENTITY, OWN_KEY, SOURCE, TABLE, Goal
from dwtools.mapping.options import ConsolidateOptions
from dwtools.mapping.references import record_column
from dwtools.tables.database import locate, table_name
from dwtools.tables.staged import BAD_KEY, REASON

Counts = dict[tuple[str, str], int]  # by source and table


class Absences:
    def __init__(self, workspace: Workspace, source: Mapped, options: ConsolidateOptions) -> None:
        self.workspace = workspace
        self.source = source
        self.options = options

    def policy(self, name: str | None) -> str:
        """A database's table is complete, but a file may hold only the news."""
        sources = self.source.stage.sources
        if (source := sources.get(find(name or "", sources) or "")) is None:
            return "keep" if find(name or "", self.options.retired) else "delete"
        return source.missing or self.options.missing or ("ask" if isinstance(source.home, Path) else "delete")

    def survey(self, batch: Batch, target: Target) -> None:
        """A source table with a row whose key cannot be read deletes nothing, since that may be any row."""
        self._batch = batch
        self._target = target
        rows = batch.rows
        self.stored = self._counted(target.snapshot(self.workspace, [SOURCE, TABLE], None))
        unsure = self._counted(rows, batch.is_suspended, rows.c[BAD_KEY], ~rows.c.get(REJECTED, sa.false()))
        self._complete = [feed for feed in self.stored if self.policy(feed[0]) == "delete" and feed not in unsure]
        self._unsure = [feed for feed in unsure if self.policy(feed[0]) != "keep"]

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
        return ~self._is_complete(stored) | sa.exists().where(same(self._batch.rows, stored, IDENTITY))

    def deleting(self, planned: ChangeSet, target: Target) -> ChangeSet:
        """A change set that deleted no absent row, with those that are to go."""
        self._lost: Counts = {}
        self._asked: Counts = {}
        if planned.lacking is None or not planned.absent:
            return planned
        lacking = self.workspace.keep(planned.lacking)
        counts = self._counted(lacking)
        self._gone = self.workspace.keep(sa.select(lacking).where(self._is_complete(lacking)))
        self._lost = {feed: count for feed, count in counts.items() if feed in self._complete}
        self._asked = {f: n for f, n in counts.items() if self.policy(f[0]) == "ask" and f not in self._unsure}
        keys = Rows(self.workspace, sa.select(*(self._gone.c[c.name] for c in IDENTITY)).distinct(), IDENTITY)
        lost = sum(self._lost.values())
        deletes = [Change("delete", target.name, keys, tuple(c.name for c in IDENTITY), lost)] * bool(lost)
        absent = sum(counts.get(feed, 0) for feed in self._unsure or self._asked)
        is_kept = lacking.c[SOURCE.name].in_([name for name, _ in counts if self.policy(name) == "keep"] or [""])
        shown = sa.select(lacking).where(~sa.func.coalesce(is_kept, False))
        changes = (*deletes, *planned.changes)
        return replace(planned, changes=changes, deleted=planned.deleted + lost, absent=absent, lacking=shown)

    def guard(self) -> None:
        """One source that came empty may be a small share of all."""
        given = self._counted(self._batch.good) if self._lost else {}
        for feed, lost in (self._asked | self._lost).items():
            self._judge(self._target, feed, self.stored[feed], given.get(feed, 0), lost, self.options.max_delete)
        if self._lost:
            self._keep_parents(self._target)

    def _judge(self, table: Target, feed: tuple[str, str], before: int, given: int, lost: int, limit: float) -> None:
        if lost and self.policy(feed[0]) == "ask":
            raise HaltError(
                f"{table.name} was not changed: {':'.join(feed)} lacks {plural(lost, 'row')}. If its files are "
                'complete, set missing="delete" to delete them. If they hold only the news, set missing="keep".',
                option="missing",
            )
        label: Any = f"{table.name}, as it is filled from {':'.join(feed) if all(feed) else 'elsewhere'},"
        guard(label, before, given, lost, limit)

    def _keep_parents(self, target: Target) -> None:
        """Rows that others refer to go only if those are loaded in the same run, and will pass their own guard."""
        source = self.source
        own = self.source.goal.name
        keys = sa.select(self._gone.c[target.spelling(source.key_of(own).name)])
        for goal in (goal for goal in source.stage.mapping.goals.values() if own in goal.parents):
            child = Target.open(target.session, *locate(target.session, table_name(source.table_of(goal.name))))
            for field in (field for field in goal.references if field.parent == own):
                name = child.spelling(record_column(field).name if own in source.merged else field.name)
                rows = child.snapshot(self.workspace, [Column(name, INTEGER)], None)
                if not (count := self.workspace.count(rows, rows.c[name].in_(keys))):
                    continue
                left = f"{plural(count, 'row')} of {child.name}"
                said = f"{target.name} was not changed: that would leave {left} referring to nothing."
                if not source.stage.is_shared_by(goal):
                    raise HaltError(f"{said} Load the mapping's tables together.")
                try:
                    self._guard_ahead(goal, child)
                except HaltError as error:
                    raise error.reword(f"{said} {error}") from None

    def _guard_ahead(self, goal: Goal, table: Target) -> None:
        workspace = self.workspace
        stage = self.source.stage
        stored = workspace.keep(sa.select(table.snapshot(workspace, IDENTITY, None)))
        before = self._counted(stored)
        for part in stage.rows(goal, self.source.recall):
            fresh = workspace.receive(part.rows.schema, part.rows.batches())
            feed = part.feed.identity
            if self.policy(feed[0]) != "keep" and not workspace.any(fresh, fresh.c[REASON].is_not(None)):
                is_given = sa.exists().where(fresh.c.t2.is_not_distinct_from(stored.c[OWN_KEY.name]))
                lost = self._counted(stored, ~is_given).get(feed, 0)
                self._judge(table, feed, before.get(feed, 0), part.rows.count(), lost, stage.max_delete[goal.name])
