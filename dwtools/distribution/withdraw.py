"""Taking rows out of a workspace because they are not its client's. No guard applies, and no later halt undoes it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core import journal, types
from dwtools.core.names import AUDIT_KEY, ROW_ID, find, plural
from dwtools.core.notes import Note
from dwtools.core.stored_json import to_json
from dwtools.core.types import Column
from dwtools.dialects import Condition, Rows, Session, Workspace, as_map, from_text, workspace_for
from dwtools.distribution.bindings import Bound
from dwtools.distribution.dataset import Dataset
from dwtools.distribution.owners import HASH, key_hash
from dwtools.distribution.planner import forget_held
from dwtools.distribution.recipients import Recipient
from dwtools.ledger.ledger import Ledger, now
from dwtools.ledger.loads import LoadEntry
from dwtools.ledger.positions import move_position, read_position
from dwtools.ledger.schema import COUNTS, EVENTS, SUSPENDED, WATERMARKS
from dwtools.loading.attempt import Attempt, begin_attempt
from dwtools.loading.changeset import Change
from dwtools.loading.steps.commit import commit_changes
from dwtools.loading.target import Target
from dwtools.tables.database import locate
from dwtools.tables.staged import REASON

MODE = "withdrawal"  # its `load_mode` in the ledger


def withdraw_moved(session: Session, recipient: Recipient, dataset: Dataset, bound: Bound, dry_run: bool) -> int:
    """Remove the stored and held rows that have changed client, and say how many were stored."""

    def stored(changes: Sequence[Change]) -> int:
        return sum(change.expected or 0 for change in changes if change.table != SUSPENDED.name)

    client = str(recipient.client)
    with workspace_for(session) as workspace, workspace.sweeping():  # a first look, which leaves no record
        target = Target.open(session, *locate(session, recipient.name_of(dataset.name)))
        if not (changes := _moved(workspace, target, dataset, bound, client)) or dry_run:
            return stored(changes)
    with _attempt(recipient, bound, dataset.label) as (attempt, workspace):
        target = attempt.target()
        count = stored(changes := _moved(workspace, target, dataset, bound, client))

        def record() -> LoadEntry:
            if position := read_position(attempt.ledger, bound.table):
                state = replace(position.state, rows=position.state.rows - count)
                after = replace(position, state=state, load_id=attempt.entry.load_id)
                move_position(attempt.ledger, bound.table, position, after)
            return _entry(attempt, target.rows, count, f"{plural(count, 'row')} that changed client")

        commit_changes(workspace, attempt, changes, record)
    return count


def _moved(workspace: Workspace, target: Target, dataset: Dataset, bound: Bound, client: str) -> list[Change]:
    key = [find(name, target.columns) for name in bound.position.owner.key or [ROW_ID]]
    if dataset.owners is None or AUDIT_KEY not in target.columns or None in key:
        return []
    identity = [target.columns.get(target.spelling(name), Column(name, types.TEXT)) for name in dataset.identity]
    found_by = [target.columns[name] for name in key if name]
    stored = target.snapshot(workspace, list(dict.fromkeys([*identity, *found_by])), None)
    hashed = key_hash((column, stored.c[column.name], None) for column in identity)
    rows = sa.select(*(stored.c[c.name].label(f"k{i}") for i, c in enumerate(found_by)), hashed)
    if not bound.position.owner.key:  # rows that were added by hand have no number
        rows = rows.where(stored.c[found_by[0].name].is_not(None))
    readable: sa.FromClause = workspace.view(rows.where(stored.c[REASON].is_(None)))
    parts = [(target.name, found_by, readable)]
    if bound.binding.held:
        parts.append(
            (SUSPENDED.name, list(SUSPENDED.pick("table_name", "fingerprint")), _held(workspace, target, identity))
        )
    moved = dataset.owners.moved(client, workspace, sa.union_all(*(sa.select(rows.c[HASH]) for *_, rows in parts)))
    if moved is None:
        return []
    changes = []
    for table, columns, some in parts:
        named = (some.c[f"k{i}"].label(column.name) for i, column in enumerate(columns))
        kept = workspace.keep(sa.select(*named).where(some.c[HASH].in_(sa.select(moved.c[HASH]))))
        if count := workspace.count(kept):
            given = Rows(workspace, sa.select(kept).distinct(), tuple(columns))
            changes.append(Change("delete", table, given, tuple(column.name for column in columns), count))
    return changes


def _held(workspace: Workspace, target: Target, identity: Sequence[Column]) -> sa.FromClause:
    columns = SUSPENDED.pick("table_name", "fingerprint", "typed_values", "row_values")
    ledger = Target(target.session, SUSPENDED.name, {column.name: column for column in columns}, rows=1)
    held = ledger.snapshot(workspace, columns, Condition(lambda rows: rows.c.table_name == str(target.name)))
    typed = as_map(held.c.typed_values)
    raw = as_map(held.c.row_values)
    hashed = key_hash(
        (
            c,
            getattr(func, "try")(from_text(func.map_extract_value(typed, c.name), c.type)),
            func.map_extract_value(raw, c.name),
        )
        for c in identity
    )
    return workspace.view(sa.select(held.c.table_name.label("k0"), held.c.fingerprint.label("k1"), hashed))


def withdraw_all(recipient: Recipient, bound: Bound, label: str, why: str, dry_run: bool) -> int:
    """Empty a table, and forget its held rows, its error events and its watermark. Gives how many rows it had."""
    with _attempt(recipient, bound, label, writes=not dry_run) as (attempt, workspace):
        target = attempt.target()
        ledger = attempt.ledger
        if AUDIT_KEY not in target.columns:  # the table that was delivered has been dropped
            target = replace(target, rows=0)
        changes = [Change.clear(workspace, target.name)] if target.rows else []

        def record() -> LoadEntry:
            forget_held(ledger, bound.table)
            for rows in map(ledger.table, (EVENTS, WATERMARKS)):
                target.session.execute(sa.delete(rows).where(rows.c.table_name == bound.table))
            return _entry(attempt, target.rows, target.rows, f"all rows: {why}")

        if not dry_run:
            commit_changes(workspace, attempt, changes, record)
    return target.rows


def rebind(recipient: Recipient, bound: Bound) -> None:
    """A table that every client may have stays, as the new client's."""
    binding = replace(bound.binding, workspace=recipient.name, client=recipient.client)
    state = replace(bound.position.state, planner_state=to_json(binding))
    with recipient.database.session(write=True) as session:
        move_position(Ledger(session), bound.table, bound.position, replace(bound.position, state=state))


@contextmanager
def _attempt(
    recipient: Recipient, bound: Bound, label: str, writes: bool = True
) -> Iterator[tuple[Attempt, Workspace]]:
    table = recipient.table(bound.binding.dataset)
    with (
        begin_attempt(table, label, journal.run_id(), writes=writes, mode=MODE, settles=False) as attempt,
        workspace_for(attempt.ledger.session) as workspace,
    ):
        yield attempt, workspace


def _entry(attempt: Attempt, before: int, deleted: int, what: str) -> LoadEntry:
    """Return the ledger entry of a withdrawal that has ended."""
    counts: dict[str, Any] = {f"rows_{count}": 0 for count in COUNTS}
    counts |= {"rows_deleted": deleted, "target_rows": before - deleted}
    return replace(attempt.entry, status="loaded", ended_at=now(), notes=(Note(f"Withdrew {what}."),), **counts)
