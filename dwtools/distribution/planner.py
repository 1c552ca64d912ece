"""One dataset's load into one workspace."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from dwtools.capture.window import EARLY, Window
from dwtools.core import journal
from dwtools.core.names import is_ours
from dwtools.core.notes import Note
from dwtools.core.stored_json import from_json, to_json
from dwtools.core.types import Column
from dwtools.dialects import cast
from dwtools.distribution.bindings import Binding, Bound
from dwtools.distribution.dataset import Share
from dwtools.ledger.ledger import Ledger, now
from dwtools.ledger.positions import Position, read_position
from dwtools.ledger.schema import IN_FULL, SUSPENDED
from dwtools.loading.batch import Batch
from dwtools.loading.changeset import ACTION, ChangeSet
from dwtools.loading.conformed import Conformed
from dwtools.loading.context import LoadPlan
from dwtools.loading.extract_plan import ExtractPlan
from dwtools.loading.load import ready_to_load
from dwtools.loading.merge_planner import MergePlanner
from dwtools.loading.options import LoadOptions
from dwtools.loading.pipeline import commit_load, plan_load
from dwtools.loading.result import LoadResult
from dwtools.loading.steps.guards import check_guards
from dwtools.loading.steps.report import load_result
from dwtools.loading.target import Target
from dwtools.tables import DatabaseTable

_UNCHECKED = {
    "incremental": "Rows deleted or edited without a new x__timestamp, here or in the warehouse.",
    "interval": "Rows outside the interval, and rows deleted without x__deleted.",
}


class DeliveryPlanner(MergePlanner):
    """An upsert that, given all of its client's rows, also repairs what their timestamps do not show."""

    binding: Binding
    empties_vanished = True
    keeps_released_rows = False
    verifies = True
    leaving = 0  # the rows that would be gone by now, were this not a dry run
    repaired = 0
    before: Position | None = None  # as the last delivery left it, even under another key
    dropped: Sequence[Column] = ()  # the columns of that delivery which the dataset has lost

    def target(self) -> Target:
        target = super().target()
        return replace(target, rows=0) if self.leaving == target.rows else target

    def adjust_extract(self, extract: ExtractPlan, target: Target) -> ExtractPlan:
        extract, last = replace(extract, is_complete=True), extract.last
        self.before = read_position(self.attempt.ledger, self.attempt.entry.table_name)
        lost = self.before.state.columns.keys() - extract.source_types.keys() if self.before else set()
        self.dropped = [column for name, column in target.columns.items() if name in lost]
        if last and extract.window.mode == "interval":  # the next upsert goes on from the last one
            before = from_json(Binding, last.planner_state)
            self.binding = replace(self.binding, read_at=before.read_at, held=before.held)
        if not last or extract.window.mode != "incremental":
            return extract
        read = extract.source_types
        before = from_json(Binding, last.planner_state)
        is_alike = read.items() <= last.columns.items() and read.keys() <= target.kept.keys()
        if self.dropped or not (is_alike and set(before.origin) & set(self.binding.origin)):
            return replace(extract, window=Window("full"), absent="delete")
        position = self.before if not self.verifies and target.rows == last.rows else None
        if position and (window := Bound("", before, position).window(self.options.lookback)):
            return replace(extract, window=window)
        return replace(extract, absent="delete")  # its window has no floor

    def merge(self, conformed: Conformed, batch: Batch, target: Target, deletes: bool) -> ChangeSet:
        extract = conformed.extract
        whole = replace(extract, window=Window("full")) if extract.absent == "delete" else extract
        if self.dropped:  # their values would go stale, and may be what the client is no longer to see
            nulls = (cast(sa.null(), column.type).label(column.name) for column in self.dropped)
            rows = self.workspace.view(sa.select(batch.rows, *nulls))
            batch = replace(batch, rows=rows, columns=(*batch.columns, *self.dropped))
        planned = super().merge(replace(conformed, extract=whole), batch, target, deletes)
        if extract.window.mode == "incremental" and extract.absent == "delete":
            touched = planned.touched
            unshown = self.workspace.count(touched, touched.c[EARLY], touched.c[ACTION] != "retag")
            self.repaired = unshown + max(planned.absent * deletes - self.leaving, 0)
        if not target.rows:
            return planned
        deleted = lost = max(planned.deleted - self.leaving * deletes, 0)
        gained = planned.growth(target.name) + planned.deleted
        if not batch.key or (self.before and not extract.last):  # an edit, or a new key, replaces a row and loses none
            gained, lost = 0, max(lost - gained, 0)
        return replace(planned, deleted=deleted, members=(target.rows - self.leaving, gained, lost))

    @property
    def memory(self) -> dict[str, Any]:
        return to_json(self.binding)

    def record(self, planned: ChangeSet) -> None:
        """A row that was held is not kept once released, since it may become another client's."""
        ledger = self.attempt.ledger
        forget_held(ledger, self.attempt.entry.table_name, ledger.table(SUSPENDED).c.released_by.is_not(None))

    def result(self, loaded: LoadResult, planned: ChangeSet) -> LoadResult:
        self.binding = replace(self.binding, held=max(self.binding.held, loaded.held))
        loaded = loaded.as_planned() if loaded.dry_run else loaded
        notes = list(loaded.notes)
        verb = "would be" if loaded.dry_run else "is"
        for column in self.dropped:
            notes.append(Note(f"Column {column.name!r} is no longer in the dataset, and {verb} set to NULL."))
        changes = tuple(each for each in loaded.schema_changes if each.change != "vanished")
        return replace(loaded, notes=tuple(notes), schema_changes=changes)


def forget_held(ledger: Ledger, table: str, *where: Any) -> None:
    held = ledger.table(SUSPENDED)
    ledger.session.execute(sa.delete(held).where(held.c.table_name == table, *where))


def load_share(
    share: Share, target: DatabaseTable, options: LoadOptions, binding: Binding, verifies: bool, leaving: int
) -> tuple[LoadResult, int, str | None]:
    """The load's result, how many rows it repaired, and what it did not check."""
    with ready_to_load(target, share.label, journal.run_id(), options.dry_run, False) as (attempt, workspace):
        planner = DeliveryPlanner(workspace, attempt, share, options, None)
        planner.binding = binding
        planner.verifies = verifies
        planner.leaving = leaving
        plan = plan_load(planner)
        check_guards(plan)
        unchecked = _unchecked(plan)
        if options.dry_run:
            result = load_result(plan)
        else:
            _, result = commit_load(plan, checked=None if unchecked else IN_FULL, unchecked=unchecked)
        result = replace(result, seconds=(now() - attempt.entry.started_at).total_seconds())
        return result, planner.repaired, unchecked


def _unchecked(plan: LoadPlan) -> str | None:
    extract = plan.extract
    found = [] if extract.absent == "delete" else [_UNCHECKED[extract.window.mode]]
    if plan.may_hold_absent:
        found.append("Deletes, while a row whose key cannot be read is held.")
    target = plan.load.target
    written = {column.name for column in plan.batch.columns}
    if gone := [
        name for name in target.columns if name not in written and not is_ours(name) and target.has_values(name)
    ]:
        found.append(f"Columns that the dataset lacks: {', '.join(gone)}.")
    return " ".join(found) or None
