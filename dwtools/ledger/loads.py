"""The record of each table's loads and verifications."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Literal

import sqlalchemy as sa

from dwtools.core import lock_names
from dwtools.core.notes import Note
from dwtools.ledger import old_messages
from dwtools.ledger.ledger import Ledger, now, user_name
from dwtools.ledger.schema import EVENTS, IN_FULL, LOADS, VERIFY

Status = Literal["running", "loaded", "verified", "halted", "failed", "killed"]


@dataclass(frozen=True)
class LoadEntry:
    """A row of `dw_loads`."""

    load_id: int
    run_id: str | None
    table_name: str
    source_name: str
    status: Status
    started_at: datetime
    ended_at: datetime | None = None
    load_mode: str | None = None
    rows_read: int | None = None
    rows_inserted: int | None = None
    rows_updated: int | None = None
    rows_deleted: int | None = None
    rows_unchanged: int | None = None
    rows_superseded: int | None = None
    rows_suspended: int | None = None
    rows_held: int | None = None
    rows_reprocessed: int | None = None
    rows_rejected: int | None = None
    target_rows: int | None = None
    watermark: str | None = None
    notes: tuple[Note, ...] = ()  # of a failure, just the one that says why
    unchecked: str | None = None
    checked: str | None = None
    user_name: str | None = None
    read_at: datetime | None = None  # when its source had been read, typed and screened
    planned_at: datetime | None = None  # when its changes were known, and writing began

    @property
    def message(self) -> str | None:
        """Its notes, one to a line."""
        return "\n".join(self.notes) or None

    def to_row(self) -> dict[str, Any]:
        """Return its values by column."""
        notes = [{"code": note.code, "text": note.text} for note in self.notes]
        return vars(self) | {"message": self.message, "notes": json.dumps(notes) if notes else None}

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> "LoadEntry":
        """Return the entry that a row holds, or some of its columns."""
        values = dict(row)
        message = values.pop("message", None)
        if stored := values.pop("notes", None):
            notes = tuple(Note(note["text"], note["code"]) for note in json.loads(stored))
        else:
            notes = old_messages.notes_in(message, values["status"]) if message else ()
        return cls(**values, notes=notes)

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "LoadEntry":
        """Return the entry of a row that was written as JSON, with its times as text."""
        times: dict[str, Any] = {
            name: value and datetime.fromisoformat(value) for name, value in values.items() if name.endswith("_at")
        }
        return cls.from_row(values | times)

    @property
    def seconds(self) -> float:
        return ((self.ended_at or self.started_at) - self.started_at).total_seconds()


def next_load_id(ledger: Ledger) -> int:
    return int(ledger.session.scalar(sa.select(sa.func.max(ledger.table(LOADS).c.load_id))) or 0) + 1


def begin_load(ledger: Ledger, entry: LoadEntry) -> LoadEntry:
    """Number a load and record its start. The caller holds the table's lock, so any earlier one is dead."""
    with ledger.session.lock(lock_names.LEDGER), ledger.session.transaction():
        ledger.update(LOADS, {"status": "killed"}, table_name=entry.table_name, status="running")
        entry = replace(entry, load_id=next_load_id(ledger), user_name=user_name())
        ledger.insert(LOADS, **entry.to_row())
    return entry


def end_load(ledger: Ledger, entry: LoadEntry) -> None:
    ledger.update(LOADS, entry.to_row(), load_id=entry.load_id)


def fail_load(ledger: Ledger, entry: LoadEntry) -> None:
    """Record a failure, unless the load did commit: an error after that cannot undo it."""
    with ledger.session.transaction():
        row = entry.to_row()
        values = {"status": entry.status, "message": row["message"], "notes": row["notes"], "ended_at": now()}
        if ledger.update(LOADS, values, load_id=entry.load_id, status="running"):
            ledger.insert(
                EVENTS, load_id=entry.load_id, table_name=entry.table_name, kind=entry.status, message=entry.message
            )


def loads_since(ledger: Ledger, load_id: int, **where: Any) -> list[LoadEntry]:
    rows = ledger.rows(LOADS, ledger.table(LOADS).c.load_id >= load_id, **where)
    return sorted((LoadEntry.from_row(row) for row in rows), key=lambda entry: entry.load_id)


def last_of_run(ledger: Ledger, table: str, run_id: str) -> LoadEntry | None:
    return next(reversed(loads_since(ledger, 0, table_name=table, run_id=run_id)), None)


def cut_off(ledger: Ledger, run_id: str) -> None:
    """Mark as killed the loads that a run left open."""
    ledger.update(LOADS, {"status": "killed"}, run_id=run_id, status="running")


def last_verified(ledger: Ledger, table: str) -> datetime | None:
    """Return when the table was last found, or made, equal to its source in every row and column."""
    loads = ledger.table(LOADS)
    where = [loads.c.table_name == table, loads.c.status == "verified", loads.c.checked == IN_FULL]
    found: datetime | None = ledger.session.scalar(sa.select(sa.func.max(loads.c.ended_at)).where(*where))
    return found


def recent_loads(ledger: Ledger, table: str, up_to: int, count: int) -> list[LoadEntry]:
    """Return a table's last loads, oldest first."""
    loads = ledger.table(LOADS)
    is_load = sa.func.coalesce(loads.c.load_mode, "none") != VERIFY
    select = sa.select(loads).where(loads.c.table_name == table, loads.c.load_id <= up_to, is_load)
    rows = ledger.session.fetch(select.order_by(loads.c.load_id.desc()).limit(count))
    return [LoadEntry.from_row(dict(zip(loads.c.keys(), row, strict=True))) for row in reversed(rows)]
