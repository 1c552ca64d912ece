"""Step 11: commit. One transaction holds a load's rows, its held rows, its position and its ledger entry."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from dwtools.capture.feed import Feed
from dwtools.capture.window import Mode
from dwtools.core.errors import DataError, EngineError
from dwtools.core.names import AUDIT_KEY
from dwtools.core.notes import Note
from dwtools.core.task import task
from dwtools.dialects import Rows, Workspace, cast
from dwtools.dialects.constraints import enforcing_foreign_keys
from dwtools.dialects.values import to_text
from dwtools.ledger.ledger import now
from dwtools.ledger.loads import LoadEntry, end_load
from dwtools.ledger.positions import LoadState, Position, move_position
from dwtools.ledger.schema import AUDITS, CORRECTIONS, COUNTS, EVENTS
from dwtools.loading import row_hashes, schema_evolution
from dwtools.loading.attempt import Attempt
from dwtools.loading.auditing import Audit, is_stamped
from dwtools.loading.changeset import Change, Need, apply, is_users
from dwtools.loading.context import LoadPlan
from dwtools.loading.merge import AUDIT
from dwtools.loading.result import LoadResult
from dwtools.loading.schema_evolution import Alteration
from dwtools.loading.stale_groups import watch

_BULK_ROWS = 10_000  # a load that changes more, and a tenth of its table, has that analyzed
_TableChanges = Sequence[tuple[Need, Sequence[Alteration]]]


def commit_changes(
    workspace: Workspace,
    attempt: Attempt,
    changes: Sequence[Change],
    record: Callable[[], LoadEntry],
    order: Sequence[Change] | None = None,
    new_tables: _TableChanges = (),
) -> None:
    """Commit some changes, and end the attempt's ledger entry. Every write to a loaded table goes through here.

    Args:
        workspace: The one in which the changes' rows wait.
        attempt: The attempt at the table.
        changes: What to write. The aggregates that are built on it are told.
        record: Writes anything else to the ledger, within the transaction, and returns the entry as it is to end.
        order: The same changes in other steps, if the engine takes them only so.
        new_tables: Tables to make first.
    """
    session = attempt.ledger.session
    watches = watch(workspace, attempt, changes)
    with session.transaction():
        for need, alterations in new_tables:
            schema_evolution.create(need, alterations)
        apply(session, changes if order is None else order)
        for watched in watches:
            watched.record()
        entry = record()
        end_load(attempt.ledger, entry)
    attempt.entry = entry


def commit_plan(
    plan: LoadPlan, result: LoadResult, position: Position, order: Sequence[Change], recorded: Mapping[str, Any]
) -> None:
    """Alter the tables, and then commit a plan. `order` has its change set, and `recorded` goes into its entry."""
    load = plan.load
    attempt = load.attempt
    audit = Audit(attempt.ledger, attempt.entry, plan.batch, plan.conformed.checks)
    adopted = _stamp_adopted_rows(plan)
    bookkeeping = [*adopted, *_bookkeeping(plan, audit, position.state)]
    outcomes = audit.outcomes(plan.changeset, plan.extract, not load.verification or bool(adopted))

    def record() -> LoadEntry:
        staged = plan.conformed.staged
        if not staged.is_unchanged():
            raise DataError(f"{load.target.name} was not changed: {staged.label} changed while it was read. Run again.")
        load.planner.record(plan.changeset)
        audit.record_checks()
        for outcome in outcomes:
            attempt.ledger.insert(AUDITS, **outcome)
        for correction in plan.conformed.corrections.new.values():
            attempt.ledger.insert(CORRECTIONS, **correction, load_id=attempt.entry.load_id)
        move_position(attempt.ledger, load.name, load.position, position)
        return replace(_entry(plan, result), **recorded)

    attempt.entry = replace(attempt.entry, planned_at=now())
    for table in load.planner.ledger_tables:
        attempt.ledger.provide(table)
    new_tables = _alter_tables(plan)
    changes = [*plan.changeset.changes, *bookkeeping]
    with enforcing_foreign_keys(load.target.session, {change.table for change in order if is_users(change.table)}):
        commit_changes(load.workspace, attempt, changes, record, [*order, *bookkeeping], new_tables)
    attempt.held = result.first_held
    _after_commit(plan, result, new_tables)


def _stamp_adopted_rows(plan: LoadPlan) -> list[Change]:
    """Return the change that gives an audit key to the rows of a table that this load takes over."""
    load = plan.load
    if plan.extract.last or not load.target.rows:
        return []
    stamp = Rows(load.workspace, sa.select(cast(load.attempt.entry.load_id, AUDIT.type).label(AUDIT_KEY)), (AUDIT,))
    return [Change("update", load.target.name, stamp, only_null=(AUDIT_KEY,))]


def _bookkeeping(plan: LoadPlan, audit: Audit, state: LoadState) -> list[Change]:
    """Return the changes to the ledger's tables: held rows, error events and row hashes."""
    changes = [*plan.held_changes, *plan.added_changes]
    changes += audit.events(is_stamped(plan.batch.rows, plan.changeset))
    if state.hashes:
        hashed = state.hashes["columns"]
        own = [change for change in plan.changeset.changes if change.table == plan.load.target.name]
        changes += row_hashes.following([change for change in own if _changes_hash(change, hashed)], hashed)
    if plan.zero_dates:
        changes.append(Change("insert", EVENTS.name, plan.zero_dates))
    return changes


def _changes_hash(change: Change, hashed: Sequence[str]) -> bool:
    return change.action == "delete" or set(hashed) <= {column.name for column in change.rows.columns}


def _alter_tables(plan: LoadPlan) -> _TableChanges:
    """Add and widen the columns of the tables that exist. Return the others, which the transaction makes."""
    new_tables = []
    for need, alterations in zip(plan.changeset.needs, plan.alterations, strict=True):
        if need.table.columns:
            schema_evolution.alter(need, alterations)
        else:
            new_tables.append((need, alterations))
    return new_tables


def _after_commit(plan: LoadPlan, result: LoadResult, new_tables: _TableChanges) -> None:
    """Confirm a feed's events, and index and analyze tables. The load stands even if that fails."""
    source = plan.load.source
    target = plan.load.target
    with suppress(EngineError):
        if isinstance(source, Feed) and plan.conformed.events:
            source.confirm(plan.conformed.events.bookmark)
    with suppress(EngineError):
        for need, alterations in new_tables:
            schema_evolution.index(need, alterations)
        if result.inserted + result.updated + result.deleted > max(_BULK_ROWS, target.rows // 10):
            target.session.analyze(target.name)


def _entry(plan: LoadPlan, result: LoadResult) -> LoadEntry:
    """Return the load's ledger entry as it is to end."""
    is_first = result.mode != "interval" and plan.extract.last is None
    return replace(
        plan.load.attempt.entry,
        status="loaded",
        load_mode="initial" if is_first else result.mode,
        ended_at=now(),
        **{f"rows_{count}": getattr(result, count) for count in COUNTS},
        target_rows=result.rows,
        watermark=to_text(result.shown_watermark),
        notes=(*(Note(str(change)) for change in result.schema_changes), *result.notes),
        unchecked=" ".join(filter(None, [_unchecked(plan, result.mode), *task().unchecked])) or None,
    )


def _unchecked(plan: LoadPlan, mode: Mode) -> str | None:
    """Return what a load of this mode cannot have seen."""
    if mode == "full":
        return "Rows that the source lacks, which are kept." if plan.extract.absent == "keep" else None
    if mode == "interval":
        return "Rows outside the interval, and deletes at the source."
    if plan.conformed.events:
        return "Changes that made no event."
    if plan.extract.cursor:
        return "Deletes at the source, and changes that did not move the cursor."
    return "Edits that no load made."
