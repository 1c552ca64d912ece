"""One dataset's load into one workspace. It takes the usual write path, `loading.pipeline`."""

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
from dwtools.distribution.bindings import Binding, DeliveredTable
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
    to_withdraw = 0  # the rows that would be gone by now, were this not a dry run
    repaired = 0
    before: Position | None = None  # as the last delivery left it, even under another key
    dropped: Sequence[Column] = ()  # the columns of that delivery which the dataset has lost

    def target(self) -> Target:
        target = super().target()
        return replace(target, rows=0) if self.to_withdraw == target.rows else target

    def adjust_extract(self, extract: ExtractPlan, target: Target) -> ExtractPlan:
        """Return how much of the dataset to read, given what the last delivery left."""
        extract = replace(extract, is_complete=True)
        self.before = read_position(self.attempt.ledger, self.attempt.entry.table_name)
        self.dropped = self._dropped_columns(extract, target)
        last = extract.last
        if not last or extract.window.mode not in ("interval", "incremental"):
            return extract
        last_binding = from_json(Binding, last.planner_state)
        if extract.window.mode == "interval":  # the next upsert goes on from the last one
            self.binding = replace(self.binding, read_at=last_binding.read_at, held=last_binding.held)
            return extract

        columns = extract.source_types
        has_same_columns = columns.items() <= last.columns.items() and columns.keys() <= target.kept.keys()
        if self.dropped or not has_same_columns or not last_binding.is_from(self.binding.origin):
            return replace(extract, window=Window("full"), absent="delete")
        if self.before and not self.verifies and target.rows == last.rows:
            window = DeliveredTable("", last_binding, self.before).window(self.options.lookback)
            if window:
                return replace(extract, window=window)
        return replace(extract, absent="delete")  # its window has no floor

    def _dropped_columns(self, extract: ExtractPlan, target: Target) -> list[Column]:
        if not self.before:
            return []
        lost = self.before.state.columns.keys() - extract.source_types.keys()
        return [column for name, column in target.columns.items() if name in lost]

    def merge(self, conformed: Conformed, batch: Batch, target: Target, deletes: bool) -> ChangeSet:
        extract = conformed.extract
        has_all_rows = extract.absent == "delete"
        if has_all_rows:
            conformed = replace(conformed, extract=replace(extract, window=Window("full")))
        batch = self._with_dropped_columns(batch)
        planned = super().merge(conformed, batch, target, deletes)
        if has_all_rows and extract.window.mode == "incremental":
            self.repaired = self._count_repairs(planned, deletes)
        if not target.rows:
            return planned
        # Without a key, or under a new one, a changed row is deleted and inserted. That is no loss.
        replaces_rows = not batch.key or bool(self.before and not extract.last)
        return self._with_guard_counts(planned, target, deletes, replaces_rows)

    def _with_dropped_columns(self, batch: Batch) -> Batch:
        """Return the batch with NULL in the columns that the dataset has lost.

        Their values would go stale, and may be what the client is no longer to see.
        """
        if not self.dropped:
            return batch
        nulls = (cast(sa.null(), column.type).label(column.name) for column in self.dropped)
        rows = self.workspace.view(sa.select(batch.rows, *nulls))
        return replace(batch, rows=rows, columns=(*batch.columns, *self.dropped))

    def _count_repairs(self, planned: ChangeSet, deletes: bool) -> int:
        """Return how many of the changes were not shown by a new x__timestamp."""
        touched = planned.touched
        edited = self.workspace.count(touched, touched.c[EARLY], touched.c[ACTION] != "retag")
        absent = planned.absent if deletes else 0
        return edited + max(absent - self.to_withdraw, 0)

    def _with_guard_counts(self, planned: ChangeSet, target: Target, deletes: bool, replaces_rows: bool) -> ChangeSet:
        """Return the change set with the counts for the delete guard, in which withdrawn rows have no part."""
        withdrawn = self.to_withdraw if deletes else 0
        deleted = max(planned.deleted - withdrawn, 0)
        gained = planned.growth(target.name) + planned.deleted
        lost = deleted
        if replaces_rows:
            lost = max(deleted - gained, 0)
            gained = 0
        return replace(planned, deleted=deleted, members=(target.rows - self.to_withdraw, gained, lost))

    @property
    def memory(self) -> dict[str, Any]:
        return to_json(self.binding)

    def record(self, planned: ChangeSet) -> None:
        """Delete the held rows that were released. They are not kept, since they may become another client's."""
        ledger = self.attempt.ledger
        forget_held(ledger, self.attempt.entry.table_name, ledger.table(SUSPENDED).c.released_by.is_not(None))

    def result(self, loaded: LoadResult, planned: ChangeSet) -> LoadResult:
        self.binding = replace(self.binding, held=max(self.binding.held, loaded.held))
        if loaded.dry_run:
            loaded = loaded.as_planned()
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
    share: Share, target: DatabaseTable, options: LoadOptions, binding: Binding, verifies: bool, to_withdraw: int
) -> tuple[LoadResult, int, str | None]:
    """Load a share into its table. Return the result, how many rows it repaired, and what it did not check."""
    with ready_to_load(target, share.label, journal.run_id(), options.dry_run, False) as (attempt, workspace):
        planner = DeliveryPlanner(workspace, attempt, share, options, None)
        planner.binding = binding
        planner.verifies = verifies
        planner.to_withdraw = to_withdraw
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
    """Return, in words, the differences between the table and its dataset that a delivery cannot have seen."""
    extract = plan.extract
    found = []
    if extract.absent != "delete":
        found.append(_UNCHECKED[extract.window.mode])
    if plan.may_hold_absent:
        found.append("Deletes, while a row whose key cannot be read is held.")
    target = plan.load.target
    written = {column.name for column in plan.batch.columns}
    gone = [name for name in target.columns if name not in written and not is_ours(name) and target.has_values(name)]
    if gone:
        found.append(f"Columns that the dataset lacks: {', '.join(gone)}.")
    return " ".join(found) or None
