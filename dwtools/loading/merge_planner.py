"""The plain load, whose table holds just what its source does."""

from collections.abc import Collection
from dataclasses import replace

from dwtools.loading.auditing import stored_outcomes
from dwtools.loading.batch import Batch
from dwtools.loading.cdc.compaction import fold
from dwtools.loading.changeset import ChangeSet
from dwtools.loading.conformed import Conformed
from dwtools.loading.extract_plan import ExtractPlan
from dwtools.loading.merge import Merge
from dwtools.loading.planner import Planner
from dwtools.loading.repeats import are_new
from dwtools.loading.target import Target
from dwtools.loading.text_conversion import Respelling


class MergePlanner(Planner):
    def plan(self, conformed: Conformed, batch: Batch, target: Target, deletes: bool) -> ChangeSet:
        """Return the change set for a batch. One of events is first folded into one row for each key."""
        if not batch.is_events:
            return self.merge(conformed, batch, target, deletes)
        folded = fold(conformed, batch, target, not self.is_unordered)
        planned = self.merge(conformed, folded.batch, target, deletes)
        return planned.then(folded.changes, folded.needs)

    def merge(self, conformed: Conformed, batch: Batch, target: Target, deletes: bool) -> ChangeSet:
        """Plan for a batch that has one row for each key. A kind of load may first add columns of its own."""
        entry = self.attempt.entry
        outcomes = None
        if conformed.is_whole:
            outcomes = stored_outcomes(self.workspace, self.attempt.ledger, entry.table_name)
        merge = Merge(
            batch=batch,
            target=target,
            window=conformed.extract.window,
            cursor=conformed.cursor,
            deletes=deletes,
            known=_known_columns(conformed.extract, target),
            audit_key=entry.load_id,
            only=self.verification.keys if self.verification else None,
            retags=conformed.is_whole,
            outcomes=outcomes,
            was_held=conformed.was_held if self.options.repeats == "new" else None,
            respelling=None if batch.key else Respelling.of(conformed, target),
        )
        planned = merge.plan()
        if are_new(conformed, planned, self.options.repeats):
            return replace(merge, pairs=False).plan()
        return planned


def _known_columns(extract: ExtractPlan, target: Target) -> Collection[str]:
    """Return the columns by which a row without a key is known again: those that a complete source had before."""
    if not extract.is_complete:
        return ()
    return extract.last.columns if extract.last else target.columns
