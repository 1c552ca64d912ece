"""Finding the keys that differ while reading only some columns."""

from dataclasses import replace
from datetime import date
from typing import Any

import sqlalchemy as sa

from dwtools.core.errors import ConfigError
from dwtools.core.names import resolve
from dwtools.core.types import Column
from dwtools.dialects import Condition, Rows
from dwtools.hashing.encoding import VERSION
from dwtools.ledger.positions import move_position
from dwtools.ledger.schema import HASHES
from dwtools.loading.conformed import Conformed
from dwtools.loading.context import LoadContext, Refusals
from dwtools.loading.row_hashes import hashes_of
from dwtools.loading.steps.plan import plan_changeset
from dwtools.reconciling.options import DAYS, Narrowing
from dwtools.tables.staged import BAD_KEY, NUMBER


def suspects(load: LoadContext, conformed: Conformed, narrowing: Narrowing, today: date) -> Rows | None:
    """Return the keys of the rows that, in a narrow read, differ, cannot load, or are on one side only.

    None if only a full read will do: to hold a row whose key cannot be read, or because the planner asks for one.
    """
    batch = conformed.batch
    workspace = load.workspace
    target = load.target
    if not batch.key:
        raise ConfigError(
            f"{load.name} has no key, so its verification cannot be narrowed. Name a key, or leave verify: out."
        )
    if workspace.any(batch.rows, batch.is_suspended, batch.rows.c[BAD_KEY]):
        return None
    by_name = {column.name: column for column in batch.columns}
    transient = [by_name[resolve(name, by_name, "transient", load.name)] for name in narrowing.transient]
    plain = {resolve(name, by_name, "verify", load.name) for name in narrowing.columns}
    compared = tuple(
        c for c in batch.columns if c not in transient or c in batch.key or c.name in plain or c == conformed.cursor
    )
    planned = plan_changeset(load, conformed, Refusals(), replace(batch, columns=compared))
    if planned.needs_all_columns:
        return None
    good = batch.good

    differs: sa.ColumnElement[Any] = good.c[NUMBER].in_(planned.written)
    if transient and target.rows:
        stored = _snapshot(load, conformed, transient, narrowing, today)
        _, key_hash, row_hash = hashes_of(workspace, load.name, good, batch.key, transient).select.selected_columns
        differs |= ~sa.exists().where(stored.c.key_hash == key_hash, stored.c.row_hash == row_hash)
    selects = [sa.select(*(good.c[c.name] for c in batch.key)).where(differs)]
    selects.append(sa.select(*(batch.rows.c[c.name] for c in batch.key)).where(batch.is_suspended))
    if planned.lacking is not None and conformed.extract.absent != "keep":
        lacking = planned.lacking.subquery()
        selects.append(sa.select(*(lacking.c[c.name] for c in batch.key)))
    keys = workspace.keep(sa.union(*selects))
    return Rows(workspace, sa.select(*(keys.c[c.name] for c in batch.key)), batch.key)


def is_due(built: date, day: str, today: date) -> bool:
    """Return whether the snapshot's day has come since it was built, even if no run fell on that day."""
    return (today - built).days > (today.weekday() - DAYS.index(day)) % 7


def _snapshot(
    load: LoadContext, conformed: Conformed, transient: list[Column], narrowing: Narrowing, today: date
) -> sa.FromClause:
    """Return the stored hashes. They are first rebuilt from the table if they are due, or are of other columns."""
    workspace = load.workspace
    ledger = load.attempt.ledger
    position = load.position
    assert position is not None  # a plan verifies what it has just loaded
    session = ledger.session
    known = position.state.hashes or {}
    wanted = {"version": VERSION, "columns": sorted(column.name for column in transient)}
    is_of_these_columns = wanted.items() <= known.items()
    if is_of_these_columns and not is_due(date.fromisoformat(known["built"]), narrowing.snapshot_day, today):
        ours = Condition(lambda rows: rows.c.table_name == load.name)
        raw = session.stored(workspace, HASHES.name, HASHES.columns, ours).table
        return sa.select(raw.c.v1.label("key_hash"), raw.c.v2.label("row_hash")).subquery()

    rows = load.target.snapshot(workspace, list(dict.fromkeys([*conformed.batch.key, *transient])), None)
    built = workspace.keep(hashes_of(workspace, load.name, rows, conformed.batch.key, transient).select)
    with session.transaction():
        table = ledger.table(HASHES)
        session.execute(sa.delete(table).where(table.c.table_name == load.name))
        session.insert(
            HASHES.name, Rows(workspace, sa.select(*(built.c[c.name] for c in HASHES.columns)), HASHES.columns)
        )
        state = replace(position.state, hashes=wanted | {"built": today.isoformat()})
        move_position(ledger, load.name, position, replace(position, state=state))
    return built
