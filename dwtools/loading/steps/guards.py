"""The middle of the write path: from a batch to a change set that has passed the guards."""

from dataclasses import replace
from functools import cached_property

import sqlalchemy as sa

from dwtools.capture.feed import TableFeed
from dwtools.core.errors import HaltError
from dwtools.core.names import AUDIT_KEY, find, plural
from dwtools.core.notes import Note
from dwtools.core.types import TEXT
from dwtools.dialects import Expression, Rows, key_of
from dwtools.ledger.book import now
from dwtools.ledger.positions import read_position
from dwtools.loading import schema_evolution
from dwtools.loading.auditing import Audit, is_stamped, zero_date_events
from dwtools.loading.batch import OUTCOME, Batch
from dwtools.loading.changeset import Change, ChangeSet, apply, guard
from dwtools.loading.counting import Counts, count_fates
from dwtools.loading.planner import Planner
from dwtools.loading.refusals import RefusedRows, without_deletes
from dwtools.loading.source_columns import Outcome, after_load
from dwtools.loading.steps.conform import take_in
from dwtools.loading.steps.screen import ScreenResult
from dwtools.loading.suspense.carrying import Suspense
from dwtools.loading.suspense.held_row import HeldRow
from dwtools.loading.suspense.holding import Holding
from dwtools.loading.target import Target
from dwtools.loading.turning import halt_for_turned_key
from dwtools.loading.vanished import SourceColumns, read_source_columns, renaming_halt
from dwtools.tables.staged import BAD_KEY, LINE, NUMBER

_EXAMPLES = 5


def _fails(rows: sa.FromClause, check: ScreenResult) -> Expression:
    return sa.func.list_contains(sa.func.json_transform(rows.c[OUTCOME], '["VARCHAR"]'), check.screen)


class Trial:
    """Making one reads the source. It writes nothing but the record of a halt."""

    def __init__(self, planner: Planner) -> None:
        self.planner, self.workspace, self.turn = planner, planner.workspace, planner.turn
        self.options, self.verification = planner.options, planner.verification
        self.target, self.name = planner.target(), self.turn.entry.table_name
        self.position = read_position(self.turn.ledger, self.name)
        self.suspense = Suspense(self.workspace, self.turn.ledger, self.turn.entry)
        self.conformed = take_in(planner, self.target, self.position, self.suspense)
        self.extract, self._holding = self.conformed.extract, Holding(self.suspense, self.turn.ledger, self.turn.entry)
        self.turn.entry = replace(self.turn.entry, read_at=now())
        self.setbacks = 0  # how often it has left out rows that the engine refused
        self.staying: list[RefusedRows] = []  # absent rows that the engine will not delete
        self._altered: list[schema_evolution.Alteration] = []  # by a commit that was then refused

    def plan_again(self, batch: Batch) -> None:
        """Forget all that was worked out from the rows, and go on with these."""
        for name in list(vars(self)):
            if isinstance(getattr(type(self), name, None), cached_property):
                delattr(self, name)
        self.conformed = replace(self.conformed, batch=batch)
        self.target = self.planner.target()

    def note_alterations(self) -> None:
        """A commit that fails has altered its tables all the same, so the next must not."""
        if any(self.alterations):
            self._altered = self.target_alterations
            self.plan_again(self.conformed.batch)

    @property
    def target_alterations(self) -> list[schema_evolution.Alteration]:
        return [*self._altered, *self.alterations[0]]

    @cached_property
    def unsure(self) -> bool:
        """Whether a stored row that seems absent may be one of those held. Without a key, any may be."""
        return self.extract.absent != "keep" and self.conformed.batch.has_unread_keys

    def plan(self, batch: Batch, target: Target) -> ChangeSet:
        planned = self.planner.plan(self.conformed, batch, target, self.extract.absent == "delete" and not self.unsure)
        for rows in self.staying:
            planned = without_deletes(planned, rows)
        return planned

    @cached_property
    def planned(self) -> ChangeSet:
        planned, staged = self.plan(self.conformed.batch, self.target), self.conformed.staged
        left_out = staged.facts.get("not data")
        return planned.then([], notes=[Note(f"Left out of {staged.label}: {left_out}.")]) if left_out else planned

    @property
    def batch(self) -> Batch:
        return self.planned.batch

    @cached_property
    def counts(self) -> Counts:
        return count_fates(self.planned)

    @cached_property
    def alterations(self) -> list[list[schema_evolution.Alteration]]:
        return [
            schema_evolution.alterations(self.workspace, need, self.conformed.untyped) for need in self.planned.needs
        ]

    def guard(self) -> None:
        """Halt if a screen says so, or rather than remove rows without leave."""
        self._halt_for_screens()
        self._halt_for_renamed_column()
        self._halt_for_turned_key()
        self._halt_for_cascade()
        name, absent = self.target.name, self.planned.absent
        before, gained, lost = self.planned.members or (self.target.rows, self.counts.inserted, self.counts.deleted)
        if absent and self.extract.absent != "keep":
            self._halt_for_rows_left_out()
        if absent and self.extract.absent == "ask" and not self.unsure:
            raise HaltError(
                f"{name} was not changed: {self.conformed.staged.label} lacks {absent:,} of its "
                f'{plural(before, "row")}. If the source is complete, set missing="delete" to delete them. '
                'If it holds only the news, set missing="keep".',
                option="missing",
            )
        guard(name, before, gained, lost, self.options.max_delete)
        self.planner.guard(self.planned)

    def _halt_for_renamed_column(self) -> None:
        """Halt a dimension whose source has a new column and lacks another, since the two may be one."""
        has_new_column = not self.source_types.keys() <= self.target.kept.keys()
        if not self.planner.capabilities.has_history or not has_new_column or not self.target.columns:
            return
        label = self.conformed.staged.label
        for name, state in self.extract.stale.items():
            if state != "gone":
                raise HaltError(f"{self.name} was not changed: its column {name!r} is stale in {label}. Mend that.")
        columns = self.source_columns
        lacked = [name for name, state in columns.vanished.items() if state == "missing"]
        if self.planner.is_backfill:
            unsent = [name for name in columns.filled if name not in self.source_types]
            lacked = [name for name in unsent if name not in columns.vanished and not find(name, self.options.gone)]
        if lacked:
            raise renaming_halt(self.name, label, lacked[0], self.options)

    @property
    def _can_replace(self) -> bool:
        """Whether a stored row may give way to another, since neither history nor facts depend on it."""
        return not self.planner.capabilities.has_history and not self.planner.capabilities.has_members

    @property
    def replaces_all(self) -> bool:
        """Whether the table will hold just the rows of this batch."""
        is_whole = self.extract.absent == "delete" and not (self.verification and self.verification.keys)
        return self._can_replace and is_whole and not self.unsure

    def _halt_for_turned_key(self) -> None:
        if self.conformed.batch.key and not self.replaces_all and not self.planned.made:
            halt_for_turned_key(self.conformed, self.target, self._can_replace)

    def _halt_for_cascade(self) -> None:
        """Without a key, an edit is a delete and an insert, and a foreign key may pass that delete on."""
        actions = {change.action for change in self.planned.changes if change.table == self.target.name}
        if self.batch.key or not {"delete", "insert"} <= actions:
            return
        if children := self.target.session.tables_that_follow_deletes(self.target.name):
            raise HaltError(
                f"{self.name} was not changed: without a key, an edited row is deleted and inserted again, and a "
                f"foreign key would pass that delete on to {children[0]}. Name key=, and load once with adopt=True.",
                option=("key", "adopt"),
            )

    def _halt_for_rows_left_out(self) -> None:
        """A stored row must not go because it has moved to where a file has its totals or notes."""
        staged, lacking = self.conformed.staged, self.planned.lacking
        if not staged.left_out or lacking is None:
            return
        rows = lacking.subquery()
        texts = (rows.c[c.name] for c in self.batch.columns if c.type == TEXT and c.name in rows.c)
        if self.workspace.any(rows, sa.or_(sa.false(), *(sa.func.trim(text).in_(staged.left_out) for text in texts))):
            raise HaltError(
                f"{self.target.name} was not changed: it has a row like one that was left out of {staged.label}, as "
                f"{staged.facts['not data']}. Set footer=0 if that is data, or else take it out of the file.",
                option="footer",
            )

    def _is_news(self, check: ScreenResult) -> bool:
        """A share of the few rows that are only read or tried again says nothing, and would halt every quiet night."""
        if self.conformed.is_whole or not check.is_share or check.status != "failed":
            return True
        rows = self.batch.rows
        return self.workspace.any(rows, _fails(rows, check), rows.c[NUMBER] >= 0, is_stamped(rows, self.planned))

    def _halt_for_screens(self) -> None:
        """The failures are recorded all the same."""
        if not (halting := [check for check in self.conformed.checks if check.halts and self._is_news(check)]):
            return
        audit, session = (
            Audit(self.turn.ledger, self.turn.entry, self.conformed.batch, self.conformed.checks),
            self.target.session,
        )
        if not self.options.dry_run:
            with session.transaction():
                apply(session, audit.events(sa.true()))
                audit.record_checks()
        said = " ".join(check.finding + self._examples(check) for check in halting)
        message = f"{self.target.name} was not changed. {said} Correct the source, or the screen."
        unrun = {check.screen for check in halting if check.status == "could not run"}
        for number, screen in enumerate(self.options.screens):
            if screen.id in unrun:
                raise HaltError(message, option=("screens", "suite", number))
        raise HaltError(message)

    def _examples(self, check: ScreenResult) -> str:
        """Where to find the first rows that failed."""
        batch, rows = self.conformed.batch, self.conformed.batch.rows
        if OUTCOME not in rows.c:
            return ""
        select = sa.select(rows.c[LINE], sa.case((~rows.c[BAD_KEY], key_of(rows, batch.key))))
        first = self.workspace.fetch(select.where(_fails(rows, check)).order_by(rows.c[NUMBER]).limit(_EXAMPLES))
        label, hide = self.conformed.staged.label, self.conformed.sensitive.key
        places = [HeldRow(line, hide(key), "", label).place for line, key in first if line or batch.key]
        return f" See {'; '.join(places)}." if places else ""

    @cached_property
    def held(self) -> sa.FromClause | None:
        return self._holding.after(self.conformed.staged, self.batch, self.target.kept)

    @cached_property
    def held_changes(self) -> list[Change]:
        return self._holding.changes(self.held, self.conformed.hidden)

    @cached_property
    def zero_dates(self) -> Rows | None:
        if not self.conformed.staged.raw.zero_dates:
            return None
        events = zero_date_events(self.turn.entry, self.planned, self.conformed.hidden)
        return events if self.workspace.any(events.select.subquery()) else None

    @cached_property
    def kept_out(self) -> int:
        """Rows that were rejected, by this load or before it."""
        return 0 if self.held is None else self.workspace.count(self.held, self.held.c.rejected_by.is_not(None))

    @cached_property
    def source_columns(self) -> SourceColumns:
        """The columns that the source has filled, and those that have vanished from it, once this load is done."""
        position = self.position if AUDIT_KEY in self.target.columns else None  # or else the table was dropped
        before = read_source_columns(self.turn.ledger, self.name, position)
        counts = self.counts
        dates_rows = "effective" in self.extract.roles and bool(self.planned.changes)
        deletes = self.extract.absent == "delete" and not self.unsure
        outcome = Outcome(
            changes_rows=bool(counts.inserted or counts.updated or counts.suspended) or dates_rows,
            keeps_unread=bool(self.planned.absent) and not deletes,
        )
        return after_load(
            self.planner, self.conformed, before, list(self.target.kept), list(self.source_types), outcome
        )

    @property
    def source_types(self) -> dict[str, str]:
        """A batch of events may show only some of its table's columns."""
        last = self.extract.last
        is_partial = last and self.conformed.events and not isinstance(self.planner.source, TableFeed)
        return (last.columns if last and is_partial else {}) | self.extract.source_types
