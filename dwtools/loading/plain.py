"""The plain load, whose table holds just what its source does."""

from dataclasses import replace

from dwtools.core.names import plural
from dwtools.loading.auditing import stored_outcomes
from dwtools.loading.batch import Batch
from dwtools.loading.changes import ChangeSet
from dwtools.loading.folding import fold
from dwtools.loading.intake import Intake
from dwtools.loading.mirror import Mirror
from dwtools.loading.planner import Planner
from dwtools.loading.target import Target


class Plain(Planner):
    def plan(self, intake: Intake, batch: Batch, target: Target, deletes: bool) -> ChangeSet:
        capture, folded = intake.capture, fold(intake, batch, target) if batch.is_events else None
        known = (capture.last.columns if capture.last else target.columns) if capture.is_complete else ()
        only = self.verification.keys if self.verification else None
        entry, rows = self.turn.entry, folded.batch if folded else batch
        outcomes = stored_outcomes(self.workspace, self.turn.ledger, entry.table_name) if intake.is_whole else None
        tags = (intake.is_whole, outcomes)
        planned = Mirror(rows, target, capture.window, intake.cursor, deletes, known, entry.load_id, only, *tags).plan()
        if folded is None:
            return planned
        note = f"No event has carried every column of {plural(folded.incomplete, 'new row')}. The rest are NULL."
        return replace(
            planned,
            changes=(*planned.changes, *folded.changes),
            needs=(*planned.needs, *folded.needs),
            notes=(note,) if folded.incomplete else (),
        )
