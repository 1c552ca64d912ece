"""The planner of a fact: a plain load, whose rows also get their dimensions' keys."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import sqlalchemy as sa

from dwtools.core.names import plural
from dwtools.core.notes import Note
from dwtools.core.types import Column
from dwtools.dimensions.lookups.key_lookup import Misses
from dwtools.dimensions.lookups.members import CALENDARS
from dwtools.dimensions.lookups.rekeying import rekey
from dwtools.facts.key_pipeline import KeyPipeline
from dwtools.facts.lookup import KeyedOptions
from dwtools.facts.result import FactResult, notes_on
from dwtools.ledger.lookups import Reference
from dwtools.ledger.schema import LOOKUPS, LedgerTable
from dwtools.loading.batch import GONE, SUPERSEDED, Batch
from dwtools.loading.changeset import ChangeSet
from dwtools.loading.conformed import Conformed
from dwtools.loading.extract_plan import Capabilities, ExtractPlan
from dwtools.loading.merge import Merge
from dwtools.loading.merge_planner import MergePlanner
from dwtools.loading.result import LoadResult
from dwtools.loading.target import Target
from dwtools.tables.staged import REASON


class FactOptions(KeyedOptions):
    function = "fact"
    supports = ("split", "repeats", "reload_rows")

    at: str | None = None


@dataclass(frozen=True)
class FactChangeSet(ChangeSet):
    references: Sequence[Reference] = ()
    misses: dict[str, Misses] = field(default_factory=dict)


class FactPlanner(MergePlanner):
    ledger_tables: Sequence[LedgerTable] = (LOOKUPS,)
    options: FactOptions

    pipeline: KeyPipeline  # set by `open`

    def time_of_lookups(self) -> str | None:
        """Return the column whose time picks the versions, if any does."""
        return self.options.at

    @property
    def capabilities(self) -> Capabilities:
        return replace(super().capabilities, roles=self.pipeline.needed, texts=self.pipeline.texts)

    @property
    def made_from(self) -> dict[str, tuple[str, ...]]:
        """The columns that it works out, with the keys to calendars and clocks, which spell their date or time."""
        dated = [name for name, members in self.pipeline.members.items() if members.dimension.form in CALENDARS]
        return super().made_from | {name: tuple(self.pipeline.on[name]) for name in dated}

    def links(self, extract: ExtractPlan) -> dict[str, tuple[str, str]]:
        return {
            column: (members.name, part.name)
            for name, members in self.pipeline.members.items()
            for column, part in zip(self.pipeline.on[name], members.key, strict=True)
        }

    def refresh(self) -> None:
        self.pipeline.read_dimensions()

    def open(self) -> None:
        """Lock and read the dimensions."""
        self.pipeline = KeyPipeline.open(self.workspace, self.attempt, self.options, self.time_of_lookups())

    def mark(
        self, rows: sa.FromClause, columns: Sequence[Column], extract: ExtractPlan
    ) -> tuple[sa.FromClause, list[str]]:
        return self.pipeline.hold(rows, columns), []

    def merge(self, conformed: Conformed, batch: Batch, target: Target, deletes: bool) -> ChangeSet:
        keyed, references, misses = self.with_keys(batch)
        if target.rows or self.verification:
            planned = super().merge(conformed, keyed, target, deletes)
        else:
            merge = Merge(batch, target, conformed.extract.window, None, False, (), self.attempt.entry.load_id)
            planned = merge.fill(keyed)
        is_all_read = deletes and conformed.is_whole and not self.workspace.any(batch.rows, batch.is_suspended)
        return self.finish_plan(planned, target, references, misses, is_all_read)

    def with_keys(self, batch: Batch) -> tuple[Batch, list[Reference], dict[str, Misses]]:
        """Return the batch with a column of keys for each lookup, the lookups' references, and their misses."""
        rows = batch.rows
        references = self.pipeline.references(batch.columns, batch.key)
        is_written = rows.c[REASON].is_(None), ~rows.c[SUPERSEDED], ~rows.c[GONE]
        joined, misses = self.pipeline.join(references, rows, batch.columns, *is_written)
        return replace(batch, rows=joined, columns=(*batch.columns, *self.pipeline.columns)), references, misses

    def finish_plan(
        self,
        planned: ChangeSet,
        target: Target,
        references: Sequence[Reference],
        misses: dict[str, Misses],
        is_all_read: bool,
    ) -> FactChangeSet:
        """Add the dimensions' placeholders and, unless `is_all_read`, new keys for the stored rows that need them."""
        planned = planned.then([], notes=list(notes_on(misses)))
        if not is_all_read:
            planned = self._rekey_stored_rows(planned, target, references)
        for leftover in self.pipeline.leftovers:
            note = Note(f"{leftover.column_name} is still looked up. To stop that, drop the column.")
            planned = planned.then([], notes=[note])
        for members in self.pipeline.dimensions.values():
            added = members.changes(self.attempt.entry.load_id)  # first, in case there is a foreign key
            planned = replace(planned, changes=(*added, *planned.changes)).then([], members.needs())
        fields: dict[str, Any] = vars(planned)
        return FactChangeSet(**fields, references=references, misses=misses)

    def _rekey_stored_rows(self, planned: ChangeSet, target: Target, references: Sequence[Reference]) -> ChangeSet:
        """Re-key the stored rows for each lookup that is new or has changed, or in a whole verification for all."""
        verification = self.verification
        checks_all = verification is not None and verification.columns is None and not verification.keys
        changes = []
        for reference in references:
            if checks_all or reference not in self.pipeline.registered:
                changes += rekey(self.pipeline.members[reference.column_name], reference, target, None)
        planned = replace(planned, changes=(*changes, *planned.changes))

        rekeyed = sum(change.expected or 0 for change in changes)
        if not rekeyed:
            return planned
        if checks_all and not self.workspace.any(planned.touched):
            planned = planned.counting_updates(rekeyed)
        keys = f"{plural(rekeyed, 'key')} in rows that were stored already."
        return planned.then([], notes=[Note(f"Set {keys}", planned=f"It would set {keys}")])

    def record(self, planned: ChangeSet) -> None:
        assert isinstance(planned, FactChangeSet)
        self.pipeline.record(planned.references)

    def result(self, loaded: LoadResult, planned: ChangeSet) -> LoadResult:
        assert isinstance(planned, FactChangeSet)
        return FactResult(**vars(loaded), lookups=planned.misses)
