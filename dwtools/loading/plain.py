"""The plain load, whose table holds just what its source does."""

from dataclasses import replace

from dwtools.loading.auditing import stored_outcomes
from dwtools.loading.batch import Batch
from dwtools.loading.changes import ChangeSet
from dwtools.loading.folding import fold
from dwtools.loading.intake import Intake
from dwtools.loading.mirror import Mirror
from dwtools.loading.planner import Planner
from dwtools.loading.repeats import are_new
from dwtools.loading.target import Target
from dwtools.loading.turning import Respelling


class Plain(Planner):
    def plan(self, intake: Intake, batch: Batch, target: Target, deletes: bool) -> ChangeSet:
        if not batch.is_events:
            return self.mirror(intake, batch, target, deletes)
        folded = fold(intake, batch, target, not self.is_unordered)
        planned = self.mirror(intake, folded.batch, target, deletes)
        return planned.then(folded.changes, folded.needs)

    def mirror(self, intake: Intake, batch: Batch, target: Target, deletes: bool) -> ChangeSet:
        """Plan for a batch that has one row for each key. A kind of load may first add columns of its own."""
        capture, entry = intake.capture, self.turn.entry
        known = (capture.last.columns if capture.last else target.columns) if capture.is_complete else ()
        only = self.verification.keys if self.verification else None
        outcomes = stored_outcomes(self.workspace, self.turn.ledger, entry.table_name) if intake.is_whole else None
        tags = (intake.is_whole, outcomes)
        mirror = Mirror(batch, target, capture.window, intake.cursor, deletes, known, entry.load_id, only, *tags)
        if not batch.key:
            mirror = replace(mirror, respelling=Respelling.of(intake, target))
        if self.options.repeats == "new":
            mirror = replace(mirror, was_held=intake.was_held)
        planned = mirror.plan()
        return replace(mirror, pairs=False).plan() if are_new(intake, planned, self.options.repeats) else planned
