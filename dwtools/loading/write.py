"""The second half of the write path: from a batch to one transaction that holds its rows, watermark and record."""

from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from dwtools.capture.points import from_point
from dwtools.capture.window import EARLY, advance
from dwtools.core import types
from dwtools.core.errors import EngineError, HaltError
from dwtools.core.names import AUDIT_KEY, plural
from dwtools.dialects import Rows, Session, TableName, Workspace, cast, workspace_for
from dwtools.dialects.values import to_text
from dwtools.ledger.book import Ledger, now
from dwtools.ledger.loads import LoadEntry, Position, end_load, move_position, read_position
from dwtools.ledger.schema import COUNTS, EVENTS
from dwtools.loading import schema
from dwtools.loading.batch import SUPERSEDED, Batch
from dwtools.loading.changes import ACTION, Change, ChangeSet, apply, guard
from dwtools.loading.intake import Intake, take_in
from dwtools.loading.mirror import AUDIT, ROW, Mirror
from dwtools.loading.options import LoadOptions
from dwtools.loading.result import LoadResult
from dwtools.loading.suspense import HeldRow, Suspense
from dwtools.loading.target import Target
from dwtools.tables import Snapshot, Table
from dwtools.tables.frame import Frame
from dwtools.tables.staged import BAD_KEY, NUMBER

SHOWN_HELD = 10
_BULK_ROWS = 10_000
_SUSPENSE = {"source_name": pa.string(), "line": pa.int64()} | dict.fromkeys(
    ("row_key", "reason", "row_values"), pa.string()
)


def write(
    source: Table, ledger: Ledger, target: Target, options: LoadOptions, entry: LoadEntry
) -> tuple[LoadResult, LoadEntry]:
    """Load a table whose lock is held. A dry run stops before the last step."""
    session, name = target.session, str(target.name)
    with workspace_for(session) as workspace:
        position, suspense = read_position(ledger, name), Suspense(workspace, ledger, name)
        intake = take_in(workspace, source, target, position, suspense, options, entry.started_at)
        batch = intake.batch
        columns = [*batch.columns, AUDIT, *([] if batch.key else [ROW])]
        needed = schema.alterations(
            workspace, target, columns, batch.good, intake.capture.last.untyped if intake.capture.last else ()
        )
        planned, counts, notes = _plan(intake, target, options, entry.load_id)
        if target.columns and not options.dry_run:
            schema.alter(target, needed)
            if any(a.stored and a.column.type == types.TEXT != a.stored.type for a in needed):
                # The engine has spelled the stored values its own way, which the plan could not foresee.
                planned, counts, notes = _plan(intake, Target.open(session, target.name, True), options, entry.load_id)
            _index(session, target.name, batch, target, needed)

        changes = [*planned.changes, *_stamp_adopted(workspace, target, intake, entry.load_id)]
        if intake.staged.raw.zero_dates:
            events = suspense.zero_dates(batch, planned.touched, entry.load_id)
            if zeroed := workspace.count(events.select.subquery()):
                changes.append(Change("insert", EVENTS.name, events))
                notes.append(f"Zero dates in {plural(zeroed, 'row')} were loaded as NULL. See dw_error_events.")
        held = suspense.now_held(intake.staged, batch)
        changes += suspense.changes(held, entry.load_id)
        point, ahead = None, 0
        if intake.cursor:
            point, ahead = advance(
                workspace, batch.good, intake.capture.window, intake.capture.watermark, entry.started_at
            )
        if ahead:
            notes.append(f"The cursor is over a day ahead in {plural(ahead, 'row')}, which did not move the watermark.")

        result = LoadResult(
            table=name,
            source=source.label,
            mode=intake.capture.window.mode,
            watermark=from_point(point, intake.cursor) if intake.cursor and point is not None else None,
            **counts,
            rows=target.rows + counts["inserted"] - counts["deleted"],
            schema_changes=tuple(
                schema.report(
                    target,
                    needed,
                    intake.capture.source_types,
                    intake.capture.last.columns if intake.capture.last else None,
                )
            ),
            notes=tuple(notes),
            dry_run=options.dry_run,
            seconds=0.0,
            **_held(workspace, held, name),
        )
        if not options.dry_run:
            with session.transaction():
                if not target.columns:
                    session.create(target.name, [a.column for a in needed], [c.name for c in batch.key])
                apply(session, changes)
                after = Position(
                    entry.load_id, to_text(result.watermark), intake.capture.description, asdict(intake.memory)
                )
                move_position(ledger, name, position, after)
                entry = _loaded(entry, result, intake)
                end_load(ledger, entry)
            with suppress(EngineError):  # the load stands whatever happens now, and the next one tries again
                if not target.columns:
                    _index(session, target.name, batch, target, needed)
                if result.inserted + result.updated + result.deleted > max(_BULK_ROWS, target.rows // 10):
                    session.analyze(target.name)
    return replace(result, seconds=(now() - entry.started_at).total_seconds()), entry


def _plan(
    intake: Intake, target: Target, options: LoadOptions, load_id: int
) -> tuple[ChangeSet, dict[str, Any], list[str]]:
    batch, workspace = intake.batch, intake.batch.workspace
    # Without a key, any held row may be the new form of a stored one.
    unread_key = batch.is_suspended & batch.rows.c[BAD_KEY] if batch.key else batch.is_suspended
    unsure = bool(target.rows) and intake.capture.absent != "keep" and workspace.any(batch.rows, unread_key)
    known = intake.capture.last.columns if intake.capture.last else target.columns
    deletes = intake.capture.absent == "delete" and not unsure
    planned = Mirror(batch, target, intake.capture.window, intake.cursor, deletes, known, load_id).plan()
    notes = []
    if planned.absent and unsure:
        notes.append(
            f"The source seems to lack {plural(planned.absent, 'stored row')}, but none was deleted, "
            "because a held row's key could not be read and it may be one of them."
        )
    elif planned.absent and intake.capture.absent == "ask":
        raise HaltError(
            f"{target.name} was not loaded: {intake.staged.label} lacks {planned.absent:,} of its "
            f'{plural(target.rows, "row")}. If the source is complete, set missing="delete" to delete them. '
            'If it holds only the news, set missing="keep".'
        )
    counts = _count(batch, planned)
    guard(target.name, target.rows, counts["inserted"], counts["deleted"], options.max_delete)
    return planned, counts, notes


def _count(batch: Batch, planned: ChangeSet) -> dict[str, int]:
    """Every row's fate. One that was only looked at again, and changed nothing, is not counted as read."""
    rows, touched, count = batch.rows, planned.touched, sa.func.count()
    fresh, action = ~rows.c[EARLY], touched.c[ACTION]
    ((suspended, superseded, good),) = batch.workspace.fetch(
        sa.select(
            count.filter(batch.is_suspended, rows.c[NUMBER] >= 0),
            count.filter(fresh, rows.c[SUPERSEDED]),
            count.filter(fresh, ~rows.c[SUPERSEDED], ~batch.is_suspended),
        )
    )
    ((inserted, updated, stale, differing),) = batch.workspace.fetch(
        sa.select(
            count.filter(action == "insert"),
            count.filter(action == "update"),
            count.filter(action == "stale", ~touched.c[EARLY]),
            count.filter(~touched.c[EARLY]),
        )
    )
    fates = {
        "inserted": inserted,
        "updated": updated,
        "unchanged": good - differing,
        "superseded": superseded + stale,
        "suspended": suspended,
    }
    return fates | {"read": sum(fates.values()), "deleted": planned.deleted}


def _index(session: Session, name: TableName, batch: Batch, target: Target, needed: list[schema.Alteration]) -> None:
    columns = target.columns | {a.column.name: a.column for a in needed}
    session.index(name, [columns[c.name] for c in batch.key or [ROW]])


def _stamp_adopted(workspace: Workspace, target: Target, intake: Intake, load_id: int) -> list[Change]:
    if intake.capture.last or not target.rows:
        return []
    stamp = Rows(workspace, sa.select(cast(load_id, AUDIT.type).label(AUDIT_KEY)), (AUDIT,))
    return [Change("update", target.name, stamp, only_null=(AUDIT_KEY,))]


def _held(workspace: Workspace, held: sa.FromClause | None, table: str) -> dict[str, Any]:
    label = f"rows held from {table}"
    if held is None:
        return {"held": 0, "suspense": Frame(pa.schema(_SUSPENSE).empty_table(), label), "first_held": ()}
    snapshot = Snapshot(workspace, sa.select(*(held.c[name] for name in _SUSPENSE)), label)
    return {
        "held": snapshot.count(),
        "suspense": snapshot,
        "first_held": tuple(map(HeldRow.of, snapshot.head(SHOWN_HELD))),
    }


def _loaded(entry: LoadEntry, result: LoadResult, intake: Intake) -> LoadEntry:
    unchecked = {
        "incremental": "Deletes at the source, and changes that did not move the cursor.",
        "interval": "Rows outside the interval, and deletes at the source.",
        "full": "Rows that the source lacks, which are kept." if intake.capture.absent == "keep" else None,
    }
    return replace(
        entry,
        status="loaded",
        load_mode="initial" if result.mode == "full" and intake.capture.last is None else result.mode,
        ended_at=now(),
        **{f"rows_{count}": getattr(result, count) for count in COUNTS},
        target_rows=result.rows,
        watermark=to_text(result.watermark),
        message="\n".join(map(str, [*result.schema_changes, *result.notes])) or None,
        unchecked=unchecked[result.mode],
    )
