"""The plain load, whose table holds just what its source does."""

from dataclasses import replace

from dwtools.loading.auditing import stored_outcomes
from dwtools.loading.batch import Batch
from dwtools.loading.cdc.compaction import fold
from dwtools.loading.changeset import ChangeSet
from dwtools.loading.conformed import Conformed
from dwtools.loading.merge import Merge
from dwtools.loading.planner import Planner
from dwtools.loading.repeats import are_new
from dwtools.loading.target import Target
from dwtools.loading.text_conversion import Respelling


class MergePlanner(Planner):
    def plan(self, conformed: Conformed, batch: Batch, target: Target, deletes: bool) -> ChangeSet:
        if not batch.is_events:
            return self.merge(conformed, batch, target, deletes)
        folded = fold(conformed, batch, target, not self.is_unordered)
        planned = self.merge(conformed, folded.batch, target, deletes)
        return planned.then(folded.changes, folded.needs)

    def merge(self, conformed: Conformed, batch: Batch, target: Target, deletes: bool) -> ChangeSet:
        """Plan for a batch that has one row for each key. A kind of load may first add columns of its own."""
        extract = conformed.extract
        entry = self.attempt.entry
        known = (extract.last.columns if extract.last else target.columns) if extract.is_complete else ()
        only = self.verification.keys if self.verification else None
        outcomes = (
            stored_outcomes(self.workspace, self.attempt.ledger, entry.table_name) if conformed.is_whole else None
        )
        tags = (conformed.is_whole, outcomes)
        merge = Merge(batch, target, extract.window, conformed.cursor, deletes, known, entry.load_id, only, *tags)
        if not batch.key:
            merge = replace(merge, respelling=Respelling.of(conformed, target))
        if self.options.repeats == "new":
            merge = replace(merge, was_held=conformed.was_held)
        planned = merge.plan()
        return replace(merge, pairs=False).plan() if are_new(conformed, planned, self.options.repeats) else planned
