"""The planner of a fact: a plain load, whose rows also get their dimensions' keys."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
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
    supports = ("split", "repeats")

    at: str | None = None


@dataclass(frozen=True)
class Keyed(ChangeSet):
    references: Sequence[Reference] = ()
    misses: dict[str, Misses] = field(default_factory=dict)


class FactPlanner(MergePlanner):
    ledger_tables: Sequence[LedgerTable] = (LOOKUPS,)
    options: FactOptions

    @cached_property
    def pipeline(self) -> KeyPipeline:
        return KeyPipeline(self.workspace, self.attempt, self.options, self.time_of_lookups())

    def time_of_lookups(self) -> str | None:
        return self.options.at

    @property
    def capabilities(self) -> Capabilities:
        return replace(super().capabilities, roles=self.pipeline.needed, texts=self.pipeline.texts)

    @property
    def made_from(self) -> dict[str, tuple[str, ...]]:
        """A calendar's key spells its date, and a clock's its time."""
        dated = [name for name, members in self.pipeline.members.items() if members.dimension.form in CALENDARS]
        return super().made_from | {name: tuple(self.pipeline.on[name]) for name in dated}

    def links(self, extract: ExtractPlan) -> dict[str, tuple[str, str]]:
        return {
            column: (members.name, part.name)
            for name, members in self.pipeline.members.items()
            for column, part in zip(self.pipeline.on[name], members.key, strict=True)
        }

    def target(self) -> Target:
        if "pipeline" in vars(self):  # a repair looks again
            self.pipeline.read()
        self.pipeline  # noqa: B018 (takes the locks)
        return super().target()

    def mark(
        self, rows: sa.FromClause, columns: Sequence[Column], extract: ExtractPlan
    ) -> tuple[sa.FromClause, list[str]]:
        return self.pipeline.hold(rows, columns), []

    def merge(self, conformed: Conformed, batch: Batch, target: Target, deletes: bool) -> ChangeSet:
        keyed, references, misses = self.with_keys(batch)
        if target.rows or self.verification:
            planned = super().merge(conformed, keyed, target, deletes)
        else:
            planned = Merge(batch, target, conformed.extract.window, None, False, (), self.attempt.entry.load_id).fill(
                keyed
            )
        is_all_read = deletes and conformed.is_whole and not self.workspace.any(batch.rows, batch.is_suspended)
        return self.settled(planned, target, references, misses, is_all_read)

    def with_keys(self, batch: Batch) -> tuple[Batch, list[Reference], dict[str, Misses]]:
        rows = batch.rows
        references = self.pipeline.references(batch.columns, batch.key)
        is_written = rows.c[REASON].is_(None), ~rows.c[SUPERSEDED], ~rows.c[GONE]
        joined, misses = self.pipeline.join(references, rows, batch.columns, *is_written)
        return replace(batch, rows=joined, columns=(*batch.columns, *self.pipeline.columns)), references, misses

    def settled(
        self,
        planned: ChangeSet,
        target: Target,
        references: Sequence[Reference],
        misses: dict[str, Misses],
        is_all_read: bool,
    ) -> Keyed:
        """With the dimensions' placeholders, and with the keys of the stored rows that were not read."""
        pipeline = self.pipeline
        notes = [*notes_on(misses)]
        is_checked = self.verification is not None and self.verification.columns is None and not self.verification.keys
        stale = [] if is_all_read else [r for r in references if is_checked or r not in pipeline.registered]
        first = [change for r in stale for change in rekey(pipeline.members[r.column_name], r, target, None)]
        rekeyed = sum(change.expected or 0 for change in first)
        if rekeyed:
            keys = f"{plural(rekeyed, 'key')} in rows that were stored already."
            notes.append(Note(f"Set {keys}", planned=f"It would set {keys}"))
        for leftover in pipeline.leftovers:
            notes.append(Note(f"{leftover.column_name} is still looked up. To stop that, drop the column."))
        planned = replace(planned, changes=(*first, *planned.changes))
        if is_checked and rekeyed and not self.workspace.any(planned.touched):
            planned = planned.differing(rekeyed)
        for members in pipeline.dimensions.values():
            added = members.changes(self.attempt.entry.load_id)  # first, in case there is a foreign key
            planned = replace(planned, changes=(*added, *planned.changes)).then([], members.needs())
        own: dict[str, Any] = vars(planned.then([], notes=notes))
        return Keyed(**own, references=references, misses=misses)

    def record(self, planned: ChangeSet) -> None:
        assert isinstance(planned, Keyed)
        self.pipeline.record(planned.references)

    def result(self, loaded: LoadResult, planned: ChangeSet) -> LoadResult:
        assert isinstance(planned, Keyed)
        return FactResult(**vars(loaded), lookups=planned.misses)
