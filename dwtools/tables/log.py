"""The entries of `dw_log`, each hashed with the one before. This is a stored format, which `docs/trail.md` defines.

It lies below the ledger because any table's export is logged. `ledger/chain.py` logs loads and runs.
"""

import getpass
import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from dwtools.core import lock_names
from dwtools.core.errors import ConfigError
from dwtools.core.types import INTEGER, TEXT, TIMESTAMP, Column
from dwtools.dialects import Session, TableName

FORMAT = 1
NAME = TableName("dw_log")
TYPES = {
    "entry_id": INTEGER,
    "happened_at": TIMESTAMP,
    "user_name": TEXT,
    "action": TEXT,
    "table_name": TEXT,
    "load_id": INTEGER,
    "run_id": TEXT,
    "detail": TEXT,
    "content_hash": TEXT,
    "last_load_id": INTEGER,
    "open_loads": TEXT,
    "format": INTEGER,
    "entry_hash": TEXT,
}


@dataclass(frozen=True)
class Entry:
    """A row of `dw_log`."""

    entry_id: int = 0
    happened_at: datetime | None = None
    user_name: str | None = None
    action: str | None = None
    table_name: str | None = None
    load_id: int | None = None
    run_id: str | None = None
    detail: str | None = None  # as JSON
    content_hash: str | None = None  # of the ledger's rows that it vouches for
    last_load_id: int | None = None  # every load up to this one is logged,
    open_loads: str | None = None  # but for these, which were running
    format: int = FORMAT
    entry_hash: str | None = None

    @property
    def head(self) -> str | None:
        return f"{self.entry_id}:{self.entry_hash}" if self.entry_id else None

    def hash_after(self, before: "Entry") -> str:
        return digest(canonical(vars(self) | {"entry_hash": None, "previous": before.entry_hash}))

    def check_format(self, label: str) -> None:
        if (self.format or 0) > FORMAT:
            raise ConfigError(
                f"The log in {label} has format {self.format}, and this dwtools knows format {FORMAT}. Upgrade dwtools."
            )


def now() -> datetime:
    """Return the time in UTC, without a zone, as the ledger stores it."""
    return datetime.now(UTC).replace(tzinfo=None)


def user_name() -> str:
    """Return the account that this process runs under."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return f"uid {os.getuid()}"


def _spelled(value: object) -> str:
    return value.isoformat(" ", "microseconds") if isinstance(value, datetime) else str(value)


_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"), default=_spelled)


def canonical(row: Mapping[str, Any]) -> str:
    """Return a row as the JSON that is hashed. NULLs are left out, so that a new column changes no hash."""
    return _ENCODER.encode({name: value for name, value in row.items() if value is not None})


def digest(*lines: str) -> str:
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def has_log(session: Session) -> bool:
    return NAME.name in session.tables(None, views=False)


class Log:
    """The log's end. To append, take the ledger's lock and then begin a transaction, or the end may be stale."""

    def __init__(self, session: Session, table: Any, last: Entry) -> None:
        self.session = session
        self.table = table
        self.last = last

    @classmethod
    def open(cls, session: Session) -> "Log":
        """Read the last entry. Refuse a log in a later format."""
        table = session.clause(NAME, [Column(name, type) for name, type in TYPES.items()])
        numbers = table.c.entry_id
        found = session.fetch(sa.select(table).where(numbers.is_not(None)).order_by(numbers.desc()).limit(1))
        last = Entry(*found[0]) if found else Entry()
        last.check_format(session.address.label)
        return cls(session, table, last)

    def append(self, entry: Entry) -> None:
        entry = replace(entry, entry_id=self.last.entry_id + 1)
        self.last = replace(entry, entry_hash=entry.hash_after(self.last))
        self.session.execute(sa.insert(self.table).values(asdict(self.last)))


def event(action: str, table: str | None = None, **detail: Any) -> Entry:
    """Return the entry of something that this process has just done."""
    return Entry(0, now(), user_name(), action, table, detail=canonical(detail))


def record(session: Session, entry: Entry) -> None:
    with session.lock(lock_names.LEDGER), session.transaction():
        log = Log.open(session)
        log.append(replace(entry, last_load_id=log.last.last_load_id, open_loads=log.last.open_loads))
