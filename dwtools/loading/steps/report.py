"""Step 9: report. Say what a plan comes to, as a load's result."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from dwtools.capture.cursor import from_point
from dwtools.capture.ranges import Split
from dwtools.capture.window import advance
from dwtools.core.names import find, plural
from dwtools.core.notes import Note, attention_note
from dwtools.core.task import task
from dwtools.dialects import Point
from dwtools.loading import schema_evolution
from dwtools.loading.auditing import is_stamped
from dwtools.loading.batch import FAILED, Batch
from dwtools.loading.context import LoadPlan
from dwtools.loading.result import LoadResult
from dwtools.loading.suspense.corrections import CORRECTED
from dwtools.loading.suspense.counts import count_dropped, count_past_states, count_reprocessed
from dwtools.loading.suspense.held_row import SHOWN_HELD, HeldRow
from dwtools.loading.vanished import vanished_notes
from dwtools.tables import Snapshot
from dwtools.tables.frame import Frame
from dwtools.tables.staged import NUMBER

_SUSPENSE = {  # the columns of a result's `suspense`
    "source_name": pa.string(),
    "line": pa.int64(),
    "row_key": pa.string(),
    "reason": pa.string(),
    "row_values": pa.string(),
}


def load_result(plan: LoadPlan) -> LoadResult:
    """Return a plan's counts, watermark and notes. Call it before the plan is committed."""
    load = plan.load
    extract = plan.extract
    conformed = plan.conformed
    watermark, far_ahead = _watermark(plan)
    last_types = extract.last.columns if extract.last else None
    schema_changes = schema_evolution.report(load.target, plan.target_alterations, plan.source_types, last_types)
    loaded = LoadResult(
        table=load.name,
        source=load.attempt.entry.source_name,
        mode=extract.window.mode,
        watermark=watermark,
        **plan.counts._asdict(),
        rows=load.target.rows + plan.changeset.growth(load.target.name),
        schema_changes=tuple(schema_changes),
        notes=tuple(_notes(plan, far_ahead)),
        reprocessed=count_reprocessed(plan.carried.reviewed, conformed.staged, _unfolded(plan)),
        tagged=_tagged(plan),
        screens=conformed.checks,
        dry_run=load.options.dry_run,
        seconds=0.0,
        **_held_rows(plan),
    )
    result = load.planner.result(loaded.masked(conformed.sensitive, extract.cursor), plan.changeset)
    return result.as_planned() if result.dry_run else result


def _watermark(plan: LoadPlan) -> tuple[Any, int]:
    """Return the watermark after the load, and how many rows were too far ahead to move it."""
    load = plan.load
    extract = plan.extract
    cursor = plan.conformed.cursor
    if cursor is None:
        return None, 0
    point = extract.watermark
    far_ahead = 0
    if not (load.verification and extract.last):
        point, far_ahead = advance(load.workspace, _as_read(plan), extract.window, point, load.attempt.entry.started_at)
        point = _capped(plan, point)
    return None if point is None else from_point(point, cursor), far_ahead


def _tagged(plan: LoadPlan) -> int:
    """Return how many rows are written although they failed a screen."""
    rows = plan.batch.rows
    if FAILED not in rows.c:
        return 0
    return plan.load.workspace.count(rows, rows.c[FAILED].is_not(None), is_stamped(rows, plan.changeset))


def _notes(plan: LoadPlan, far_ahead: int) -> Iterator[Note]:
    yield from _rows_left_alone(plan, far_ahead)
    yield from _work_on_rows(plan)
    if plan.conformed.events:
        yield from plan.conformed.events.notes
    yield from plan.changeset.notes
    yield from plan.added_notes
    yield from _vanished(plan)
    yield from _abandoned_slot(plan)
    if isinstance(plan.load.source, Split):
        yield from plan.load.source.notes
    yield from plan.load.workspace.notes
    yield from task().notes


def _rows_left_alone(plan: LoadPlan, far_ahead: int) -> Iterator[Note]:
    """Give a note for each kind of row that the load did not act on as one would expect."""
    if plan.may_hold_absent and plan.changeset.absent:
        yield Note(
            f"The source seems to lack {plural(plan.changeset.absent, 'row')} that the table has. None was deleted, "
            "because a held row's key could not be read and it may be one of them."
        )
    if past_rows := count_past_states(plan.carried, plan.held, plan.extract.window.instant):
        yield attention_note(
            f"History lacks {plural(past_rows, 'row')} held from earlier states of the source. Correct them, load "
            "their snapshots again, or give them up: load once with full=True."
        )
    if unmatched := plan.conformed.corrections.unmatched:
        yield Note(f"Passed over {plural(unmatched, 'row')} of the corrected workbook: not held any more.")
    if far_ahead:
        yield Note(f"The cursor is far ahead in {plural(far_ahead, 'row')}, which did not move the watermark.")


def _work_on_rows(plan: LoadPlan) -> Iterator[Note]:
    """Give a note for the rows that were released, that had zero dates, or that are rejected."""
    if released := count_dropped(plan.carried, plan.held, plan.batch):
        what = f"{plural(released, 'row')} from suspense without loading: the source now lacks them."
        kept = " They remain in dw_suspended." if plan.load.planner.keeps_released_rows else ""
        yield Note(f"Released {what}{kept}", planned=f"It would release {what}")
    if plan.zero_dates:
        rows = plural(plan.load.workspace.count(plan.zero_dates.select.subquery()), "row")
        yield Note(
            f"Zero dates in {rows} were loaded as NULL. See dw_error_events.",
            planned=f"Zero dates in {rows} would be loaded as NULL.",
        )
    if plan.rejected:
        rows = plural(plan.rejected, "row")
        yield Note(
            f"Rejected, and so not in the table as the source has it: {rows}. See dw_suspended.",
            planned=f"It would leave {rows} rejected, and so not in the table as the source has it.",
        )


def _unfolded(plan: LoadPlan) -> Batch:
    """Return the batch with each event on its own, but for those that the planner has held."""
    if not plan.batch.is_events:
        return plan.batch
    rows = plan.conformed.batch.rows
    held = sa.select(plan.batch.rows.c[NUMBER]).where(plan.batch.is_suspended).correlate(None)
    return replace(
        plan.conformed.batch, rows=plan.load.workspace.view(sa.select(rows).where(rows.c[NUMBER].not_in(held)))
    )


def _capped(plan: LoadPlan, point: Point | None) -> Point | None:
    """Return the watermark, kept down to a split read's ceiling.

    A row of an early range may have changed before a later range was read.
    """
    source = plan.load.source
    extract = plan.extract
    if not isinstance(source, Split) or source.is_of_one_instant or point is None:
        return point
    before: Point | None = extract.watermark if extract.window.mode != "full" else None
    ceiling: Any = source.ceiling
    if type(ceiling) is not type(point):
        return before
    capped: Point = min(point, ceiling)
    return capped if before is None else max(capped, before)


def _as_read(plan: LoadPlan) -> sa.FromClause:
    """Return the good rows that are as their source has them. A corrected cursor value says nothing of the source."""
    good = plan.batch.good
    raw = plan.conformed.corrected.raw.table
    if not plan.conformed.corrections.known:
        return good
    is_corrected = sa.exists().where(raw.c.rowid == good.c[NUMBER], raw.c.get(CORRECTED, sa.false()))
    return sa.select(good).where(good.c[NUMBER] >= 0, ~is_corrected).subquery()


def _vanished(plan: LoadPlan) -> list[Note]:
    """Return a note for each stale column. One that is only copied from a stale one is for its origin to fix."""
    vanished = plan.source_columns.vanished
    copied = [new for old, new in plan.extract.names.items() if find(old, plan.extract.stale)]
    own = {name: state for name, state in vanished.items() if name not in copied}
    notes = vanished_notes(own, plan.conformed.staged.label, plan.load.options)
    for name in copied:
        if vanished.get(name, "gone") != "gone":
            notes.append(
                attention_note(f"Column {name!r} is copied from a stale one. Fix {plan.conformed.staged.label}.")
            )
    return notes


def _abandoned_slot(plan: LoadPlan) -> list[Note]:
    if not plan.load.position or plan.load.position.owner.capture != "log" or plan.load.options.capture == "log":
        return []
    return [Note("Its log slot is no longer read, and will fill the source's disk. Drop it: see dwtools status.")]


def _held_rows(plan: LoadPlan) -> dict[str, Any]:
    """Return the fields of a result that describe the held rows."""
    label = f"rows held from {plan.load.name}"
    if plan.held is None:
        nothing = Frame(pa.schema(_SUSPENSE).empty_table(), label)
        return {"held": 0, "rejected": 0, "suspense": nothing, "first_held": ()}
    rejected_by = plan.held.c.rejected_by
    waiting = sa.select(*(plan.held.c[name] for name in _SUSPENSE)).where(rejected_by.is_(None))
    if plan.load.workspace.is_remote:  # where a table has no order of its own
        waiting = waiting.order_by(plan.held.c.source_name, plan.held.c.line, plan.held.c.row_key)
    snapshot = Snapshot.take(plan.load.workspace, waiting, label)
    return {
        "rejected": plan.load.workspace.count(plan.held, rejected_by == plan.load.attempt.entry.load_id),
        "held": snapshot.count(),
        "suspense": snapshot,
        "first_held": tuple(map(HeldRow.of, snapshot.head(SHOWN_HELD))),
    }
