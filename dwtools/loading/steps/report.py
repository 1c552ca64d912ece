"""What a trial comes to, as a load's result."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from dwtools.capture.points import from_point
from dwtools.capture.ranges import Split
from dwtools.capture.window import advance
from dwtools.core.names import find, plural
from dwtools.core.notes import Note, attention_note
from dwtools.core.task import task
from dwtools.dialects import Point
from dwtools.loading import schema_evolution
from dwtools.loading.auditing import is_stamped
from dwtools.loading.batch import FAILED, Batch
from dwtools.loading.result import LoadResult
from dwtools.loading.steps.guards import Trial
from dwtools.loading.suspense.corrections import CORRECTED
from dwtools.loading.suspense.held_row import SHOWN_HELD, HeldRow
from dwtools.loading.vanished import vanished_notes
from dwtools.tables import Snapshot
from dwtools.tables.frame import Frame
from dwtools.tables.staged import NUMBER

_SUSPENSE = {"source_name": pa.string(), "line": pa.int64()} | dict.fromkeys(
    ("row_key", "reason", "row_values"), pa.string()
)


def result_of(trial: Trial) -> LoadResult:
    extract, cursor, workspace, entry = trial.extract, trial.conformed.cursor, trial.workspace, trial.turn.entry
    point, ahead = extract.watermark, 0
    if cursor and not (trial.verification and extract.last):
        point, ahead = advance(workspace, _as_read(trial), extract.window, extract.watermark, entry.started_at)
        point = _capped(trial, point)
    before, rows = extract.last.columns if extract.last else None, trial.batch.rows
    changed = schema_evolution.report(trial.target, trial.target_alterations, trial.source_types, before)
    loaded = LoadResult(
        table=trial.name,
        source=entry.source_name,
        mode=extract.window.mode,
        watermark=from_point(point, cursor) if cursor and point is not None else None,
        **trial.counts._asdict(),
        rows=trial.target.rows + trial.planned.growth(trial.target.name),
        schema_changes=tuple(changed),
        notes=(
            *_rows_left_alone(trial, ahead),
            *_work_on_rows(trial),
            *(trial.conformed.events.notes if trial.conformed.events else ()),
            *trial.planned.notes,
            *_vanished(trial),
            *_abandoned_slot(trial),
            *(source.notes if isinstance(source := trial.planner.source, Split) else ()),
            *workspace.notes,
            *task().notes,
        ),
        reprocessed=trial.suspense.reprocessed(trial.conformed.staged, _unfolded(trial)),
        tagged=workspace.count(rows, rows.c[FAILED].is_not(None), is_stamped(rows, trial.planned))
        if FAILED in rows.c
        else 0,
        screens=trial.conformed.checks,
        dry_run=trial.options.dry_run,
        seconds=0.0,
        **_held_rows(trial),
    )
    result = trial.planner.result(loaded.masked(trial.conformed.sensitive, extract.cursor), trial.planned)
    return result.as_planned() if result.dry_run else result


def _rows_left_alone(trial: Trial, far_ahead: int) -> Iterator[Note]:
    """Give a note for each kind of row that the load did not act on as one would expect."""
    if trial.unsure and trial.planned.absent:
        yield Note(
            f"The source seems to lack {plural(trial.planned.absent, 'row')} that the table has. None was deleted, "
            "because a held row's key could not be read and it may be one of them."
        )
    if past_rows := trial.suspense.from_earlier(trial.held, trial.extract.window.instant):
        yield attention_note(
            f"History lacks {plural(past_rows, 'row')} held from earlier states of the source. Correct them, load "
            "their snapshots again, or give them up: load once with full=True."
        )
    if unmatched := trial.conformed.corrections.unmatched:
        yield Note(f"Passed over {plural(unmatched, 'row')} of the corrected workbook: not held any more.")
    if far_ahead:
        yield Note(f"The cursor is far ahead in {plural(far_ahead, 'row')}, which did not move the watermark.")


def _work_on_rows(trial: Trial) -> Iterator[Note]:
    if released := trial.suspense.dropped(trial.held, trial.batch):
        what = f"{plural(released, 'row')} from suspense without loading: the source now lacks them."
        kept = " They remain in dw_suspended." if trial.planner.keeps_released_rows else ""
        yield Note(f"Released {what}{kept}", planned=f"It would release {what}")
    if trial.zero_dates:
        rows = plural(trial.workspace.count(trial.zero_dates.select.subquery()), "row")
        yield Note(
            f"Zero dates in {rows} were loaded as NULL. See dw_error_events.",
            planned=f"Zero dates in {rows} would be loaded as NULL.",
        )
    if trial.kept_out:
        rows = plural(trial.kept_out, "row")
        yield Note(
            f"Rejected, and so not in the table as the source has it: {rows}. See dw_suspended.",
            planned=f"It would leave {rows} rejected, and so not in the table as the source has it.",
        )


def _unfolded(trial: Trial) -> Batch:
    """Return the batch with each event on its own, but for those that the planner has held."""
    if not trial.batch.is_events:
        return trial.batch
    rows = trial.conformed.batch.rows
    held = sa.select(trial.batch.rows.c[NUMBER]).where(trial.batch.is_suspended).correlate(None)
    return replace(trial.conformed.batch, rows=trial.workspace.view(sa.select(rows).where(rows.c[NUMBER].not_in(held))))


def _capped(trial: Trial, point: Point | None) -> Point | None:
    """A row of an early range may have changed before a later range was read."""
    source, extract = trial.planner.source, trial.extract
    if not isinstance(source, Split) or source.is_of_one_instant or point is None:
        return point
    before: Any = extract.watermark if extract.window.mode != "full" else None
    ceiling: Any = source.ceiling
    if type(ceiling) is not type(point):
        return extract.watermark if extract.window.mode != "full" else None
    capped: Point = min(point, ceiling) if before is None else max(min(point, ceiling), before)
    return capped


def _as_read(trial: Trial) -> sa.FromClause:
    """The good rows that are as their source has them. A corrected cursor value says nothing of the source."""
    good, raw = trial.batch.good, trial.conformed.mended.raw.table
    if not trial.conformed.corrections.known:
        return good
    is_corrected = sa.exists().where(raw.c.rowid == good.c[NUMBER], raw.c.get(CORRECTED, sa.false()))
    return sa.select(good).where(good.c[NUMBER] >= 0, ~is_corrected).subquery()


def _vanished(trial: Trial) -> list[Note]:
    """A column that is only copied from a stale one is its origin's to deal with."""
    vanished = trial.source_columns.vanished
    copied = [new for old, new in trial.extract.names.items() if find(old, trial.extract.stale)]
    own = {name: state for name, state in vanished.items() if name not in copied}
    notes = vanished_notes(own, trial.conformed.staged.label, trial.options)
    for name in copied:
        if vanished.get(name, "gone") != "gone":
            notes.append(
                attention_note(f"Column {name!r} is copied from a stale one. Mend {trial.conformed.staged.label}.")
            )
    return notes


def _abandoned_slot(trial: Trial) -> list[Note]:
    if not trial.position or trial.position.owner.capture != "log" or trial.options.capture == "log":
        return []
    return [Note("Its log slot is no longer read, and will fill the source's disk. Drop it: see dwtools status.")]


def _held_rows(trial: Trial) -> dict[str, Any]:
    label = f"rows held from {trial.name}"
    if trial.held is None:
        nothing = Frame(pa.schema(_SUSPENSE).empty_table(), label)
        return {"held": 0, "rejected": 0, "suspense": nothing, "first_held": ()}
    rejected_by = trial.held.c.rejected_by
    waiting = sa.select(*(trial.held.c[name] for name in _SUSPENSE)).where(rejected_by.is_(None))
    if trial.workspace.is_remote:  # where a table has no order of its own
        waiting = waiting.order_by(trial.held.c.source_name, trial.held.c.line, trial.held.c.row_key)
    snapshot = Snapshot(trial.workspace, waiting, label)
    return {
        "rejected": trial.workspace.count(trial.held, rejected_by == trial.turn.entry.load_id),
        "held": snapshot.count(),
        "suspense": snapshot,
        "first_held": tuple(map(HeldRow.of, snapshot.head(SHOWN_HELD))),
    }
