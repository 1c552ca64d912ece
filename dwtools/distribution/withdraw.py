"""Taking rows out of a workspace because they are not its client's. No guard applies, and no later halt undoes it.

A withdrawal reads no source, so it has no load plan. It is committed as every load is, by `commit_changes`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core import journal, types
from dwtools.core.names import AUDIT_KEY, ROW_ID, find, plural
from dwtools.core.notes import Note
from dwtools.core.stored_json import to_json
from dwtools.core.types import Column
from dwtools.dialects import Condition, Rows, Session, TableName, Workspace, as_map, from_text, workspace_for
from dwtools.distribution.bindings import DeliveredTable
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


@dataclass(frozen=True)
class _Candidates:
    """The rows of a table that may have moved. `rows` has their HASH, and their `key` as k0, k1 and so on."""

    table: TableName
    key: Sequence[Column]
    rows: sa.FromClause


def withdraw_moved(
    session: Session, recipient: Recipient, dataset: Dataset, delivered: DeliveredTable, dry_run: bool
) -> int:
    """Delete the stored and held rows that have changed client. Return how many were stored."""
    client = str(recipient.client)
    with workspace_for(session) as workspace, workspace.sweeping():  # a first look, which leaves no record
        target = Target.open(session, *locate(session, recipient.name_of(dataset.name)))
        changes = _plan_deletes(workspace, target, dataset, delivered, client)
        if dry_run or not changes:
            return _count_stored(changes)
    with _attempt(recipient, delivered, dataset.label) as (attempt, workspace):
        target = attempt.target()
        changes = _plan_deletes(workspace, target, dataset, delivered, client)
        count = _count_stored(changes)

        def record() -> LoadEntry:
            if position := read_position(attempt.ledger, delivered.table):
                state = replace(position.state, rows=position.state.rows - count)
                after = replace(position, state=state, load_id=attempt.entry.load_id)
                move_position(attempt.ledger, delivered.table, position, after)
            return _entry(attempt, target.rows, count, f"{plural(count, 'row')} that changed client")

        commit_changes(workspace, attempt, changes, record)
    return count


def _count_stored(changes: Sequence[Change]) -> int:
    return sum(change.expected or 0 for change in changes if change.table != SUSPENDED.name)


def _plan_deletes(
    workspace: Workspace, target: Target, dataset: Dataset, delivered: DeliveredTable, client: str
) -> list[Change]:
    """Return the changes that delete the rows which have moved, from the table and from `dw_suspended`."""
    key_names = [find(name, target.columns) for name in delivered.position.owner.key or [ROW_ID]]
    if dataset.owners is None or AUDIT_KEY not in target.columns or None in key_names:
        return []
    identity = [target.columns.get(target.spelling(name), Column(name, types.TEXT)) for name in dataset.identity]
    key = [target.columns[name] for name in key_names if name]
    candidates = [_stored_rows(workspace, target, identity, key, has_key=bool(delivered.position.owner.key))]
    if delivered.binding.held:
        candidates.append(_held_rows(workspace, target, identity))
    hashes = sa.union_all(*(sa.select(each.rows.c[HASH]) for each in candidates))
    moved = dataset.owners.moved(client, workspace, hashes)
    if moved is None:
        return []
    changes = [_delete(workspace, each, moved) for each in candidates]
    return [change for change in changes if change.expected]


def _stored_rows(
    workspace: Workspace, target: Target, identity: Sequence[Column], key: Sequence[Column], has_key: bool
) -> _Candidates:
    stored = target.snapshot(workspace, list(dict.fromkeys([*identity, *key])), None)
    hashed = key_hash((column, stored.c[column.name], None) for column in identity)
    rows = sa.select(*(stored.c[column.name].label(f"k{i}") for i, column in enumerate(key)), hashed)
    if not has_key:  # rows are then found by their number, and those that were added by hand have none
        rows = rows.where(stored.c[key[0].name].is_not(None))
    return _Candidates(target.name, key, workspace.view(rows.where(stored.c[REASON].is_(None))))


def _held_rows(workspace: Workspace, target: Target, identity: Sequence[Column]) -> _Candidates:
    columns = SUSPENDED.pick("table_name", "fingerprint", "typed_values", "row_values")
    ledger = Target(target.session, SUSPENDED.name, {column.name: column for column in columns}, rows=1)
    held = ledger.snapshot(workspace, columns, Condition(lambda rows: rows.c.table_name == str(target.name)))
    typed = as_map(held.c.typed_values)
    raw = as_map(held.c.row_values)
    parts = []
    for column in identity:
        value = getattr(func, "try")(from_text(func.map_extract_value(typed, column.name), column.type))
        parts.append((column, value, func.map_extract_value(raw, column.name)))
    rows = workspace.view(sa.select(held.c.table_name.label("k0"), held.c.fingerprint.label("k1"), key_hash(parts)))
    return _Candidates(SUSPENDED.name, SUSPENDED.pick("table_name", "fingerprint"), rows)


def _delete(workspace: Workspace, candidates: _Candidates, moved: sa.FromClause) -> Change:
    """Return the change that deletes those of the candidates whose hashes have `moved`."""
    rows = candidates.rows
    key = tuple(candidates.key)
    named = (rows.c[f"k{i}"].label(column.name) for i, column in enumerate(key))
    kept = workspace.keep(sa.select(*named).where(rows.c[HASH].in_(sa.select(moved.c[HASH]))))
    given = Rows(workspace, sa.select(kept).distinct(), key)
    return Change("delete", candidates.table, given, tuple(column.name for column in key), workspace.count(kept))


def withdraw_all(recipient: Recipient, delivered: DeliveredTable, label: str, why: str, dry_run: bool) -> int:
    """Empty a table, and forget its held rows, its error events and its watermark. Return how many rows it had."""
    with _attempt(recipient, delivered, label, writes=not dry_run) as (attempt, workspace):
        target = attempt.target()
        ledger = attempt.ledger
        if AUDIT_KEY not in target.columns:  # the table that was delivered has been dropped
            target = replace(target, rows=0)
        changes = [Change.clear(workspace, target.name)] if target.rows else []

        def record() -> LoadEntry:
            forget_held(ledger, delivered.table)
            for rows in map(ledger.table, (EVENTS, WATERMARKS)):
                target.session.execute(sa.delete(rows).where(rows.c.table_name == delivered.table))
            return _entry(attempt, target.rows, target.rows, f"all rows: {why}")

        if not dry_run:
            commit_changes(workspace, attempt, changes, record)
    return target.rows


def rebind(recipient: Recipient, delivered: DeliveredTable) -> None:
    """Record a shared table as the new client's. Its rows stay, since every client may have them."""
    binding = replace(delivered.binding, workspace=recipient.name, client=recipient.client)
    state = replace(delivered.position.state, planner_state=to_json(binding))
    with recipient.database.session(write=True) as session:
        move_position(
            Ledger.open(session), delivered.table, delivered.position, replace(delivered.position, state=state)
        )


@contextmanager
def _attempt(
    recipient: Recipient, delivered: DeliveredTable, label: str, writes: bool = True
) -> Iterator[tuple[Attempt, Workspace]]:
    table = recipient.table(delivered.binding.dataset)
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
