"""The middle of the write path: from a batch to a change set that has passed the guards."""

from dataclasses import replace
from functools import cached_property

import sqlalchemy as sa

from dwtools.capture.feed import TableFeed
from dwtools.core.errors import HaltError
from dwtools.core.names import plural
from dwtools.dialects import Rows
from dwtools.ledger.book import now
from dwtools.ledger.loads import read_position
from dwtools.loading import schema
from dwtools.loading.auditing import Audit, is_stamped
from dwtools.loading.batch import OUTCOME, Batch
from dwtools.loading.changes import ChangeSet, apply, guard
from dwtools.loading.counting import Counts, count_fates
from dwtools.loading.intake import take_in
from dwtools.loading.planner import Planner
from dwtools.loading.screening import ScreenResult
from dwtools.loading.suspense import Suspense
from dwtools.loading.target import Target
from dwtools.tables.staged import LINE, NUMBER


class Trial:
    """Making one reads the source. It writes nothing but the record of a halt."""

    def __init__(self, planner: Planner) -> None:
        self.planner, self.workspace, self.turn = planner, planner.workspace, planner.turn
        self.options, self.verification = planner.options, planner.verification
        self.target, self.name = planner.target(), self.turn.entry.table_name
        self.position = read_position(self.turn.ledger, self.name)
        self.suspense = Suspense(self.workspace, self.turn.ledger, self.turn.entry)
        self.intake = take_in(planner, self.target, self.position, self.suspense)
        self.capture = self.intake.capture
        self.turn.entry = replace(self.turn.entry, read_at=now())

    @cached_property
    def unsure(self) -> bool:
        """Whether a stored row that seems absent may be one of those held. Without a key, any may be."""
        return self.capture.absent != "keep" and self.intake.batch.has_unread_keys

    def plan(self, batch: Batch, target: Target) -> ChangeSet:
        return self.planner.plan(self.intake, batch, target, self.capture.absent == "delete" and not self.unsure)

    @cached_property
    def planned(self) -> ChangeSet:
        return self.plan(self.intake.batch, self.target)

    @property
    def batch(self) -> Batch:
        return self.planned.batch

    @cached_property
    def counts(self) -> Counts:
        return count_fates(self.planned)

    @cached_property
    def alterations(self) -> list[list[schema.Alteration]]:
        return [schema.alterations(self.workspace, need, self.intake.untyped) for need in self.planned.needs]

    def guard(self) -> None:
        """Halt if a screen says so, or rather than remove rows without leave."""
        self._halt_for_screens()
        name, absent = self.target.name, self.planned.absent
        before, gained, lost = self.planned.members or (self.target.rows, self.counts.inserted, self.counts.deleted)
        if absent and self.capture.absent == "ask" and not self.unsure:
            raise HaltError(
                f"{name} was not changed: {self.intake.staged.label} lacks {absent:,} of its "
                f'{plural(before, "row")}. If the source is complete, set missing="delete" to delete them. '
                'If it holds only the news, set missing="keep".'
            )
        guard(name, before, gained, lost, self.options.max_delete)
        self.planner.guard(self.planned)

    def _is_news(self, check: ScreenResult) -> bool:
        """A share of the few rows that are only read or tried again says nothing, and would halt every quiet night."""
        if self.intake.is_whole or not check.is_share or check.status != "failed":
            return True
        rows = self.batch.rows
        failed = sa.func.list_contains(sa.func.json_transform(rows.c[OUTCOME], '["VARCHAR"]'), check.screen)
        return self.workspace.any(rows, failed, rows.c[NUMBER] >= 0, is_stamped(rows, self.planned))

    def _halt_for_screens(self) -> None:
        """The failures are recorded all the same."""
        if not (halting := [check for check in self.intake.checks if check.halts and self._is_news(check)]):
            return
        audit, session = (
            Audit(self.turn.ledger, self.turn.entry, self.intake.batch, self.intake.checks),
            self.target.session,
        )
        if not self.options.dry_run:
            with session.transaction():
                apply(session, audit.events(sa.true()))
                audit.record_checks()
        said = " ".join(check.finding for check in halting)
        raise HaltError(f"{self.target.name} was not changed. {said} Correct the source, or the screen.")

    @cached_property
    def held(self) -> sa.FromClause | None:
        return self.suspense.now_held(self.intake.staged, self.batch, self.target.kept, self._is_resent())

    def _is_resent(self) -> bool:
        """Whether a file is an earlier one again: mostly stored already, and new only on lines that were held."""
        lines = {row["line"] for row in self.suspense.held if row["source_name"] == self.intake.staged.label}
        if not lines or self.capture.is_complete or self.verification:
            return False
        good, workspace = self.batch.good, self.workspace
        is_fresh, is_new = good.c[NUMBER] >= 0, good.c[NUMBER].in_(sa.select(self.planned.touched.c[NUMBER]))
        changed = workspace.fetch(sa.select(good.c[LINE]).where(is_fresh, is_new).limit(len(lines) + 1))
        return (
            bool(changed)
            and {line for (line,) in changed} <= lines
            and workspace.count(good, is_fresh, ~is_new) >= len(lines)
        )

    @cached_property
    def zero_dates(self) -> Rows | None:
        if not self.intake.staged.raw.zero_dates:
            return None
        events = self.suspense.zero_dates(self.batch, self.planned, self.turn.entry.load_id)
        return events if self.workspace.any(events.select.subquery()) else None

    @cached_property
    def kept_out(self) -> int:
        """Rows that were rejected, by this load or before it."""
        return 0 if self.held is None else self.workspace.count(self.held, self.held.c.rejected_by.is_not(None))

    @property
    def source_types(self) -> dict[str, str]:
        """A batch of events may show only some of its table's columns."""
        last = self.capture.last
        is_partial = last and self.intake.events and not isinstance(self.planner.source, TableFeed)
        return (last.columns if last and is_partial else {}) | self.capture.source_types
