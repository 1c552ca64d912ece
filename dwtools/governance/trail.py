"""`dw.trail`: the ledger's log, checked."""

import json
import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from dwtools.core import lock_names
from dwtools.core.errors import ConfigError
from dwtools.core.names import plural
from dwtools.dialects import Session
from dwtools.display import Result
from dwtools.governance.backup.manifest import SavedDatabase, read_manifest
from dwtools.ledger.chain import RUN, by_load, is_killed, is_running, load_hash, open_loads, run_hash, run_state
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.schema import AUDITS, CORRECTIONS, LOADS, LOG, RUNS
from dwtools.tables import Database
from dwtools.tables.database import as_database
from dwtools.tables.log import Entry, Log, has_log

_PAGE = 20_000
_Fault = tuple[int | None, str]  # the entry, if it is one entry's, and what is wrong


@dataclass(frozen=True, repr=False)
class Trail(Result):
    template = "trail"

    warehouse: str
    count: int
    entries: tuple[Entry, ...]  # the last ones, oldest first
    head: str | None  # to be kept elsewhere
    checked_head: str | None
    waiting: int  # loads and runs that have ended or begun, and that the next will log
    broken: int | None  # the first entry that is wrong
    problem: str | None

    @property
    def ok(self) -> bool:
        return self.problem is None

    @property
    def notes(self) -> list[str]:
        notes = []
        if self.ok and not self.checked_head:
            notes.append(
                "No head from elsewhere was given, so a log that was cut short or rewritten whole would not show."
            )
        if self.waiting:
            notes.append(f"Not logged yet, and so not checked: {plural(self.waiting, 'row')} of dw_loads or dw_runs.")
        return notes

    @staticmethod
    def what(entry: Entry) -> str:
        """Return an entry's detail in words, or as it is if that is not the JSON that dwtools writes."""
        detail = entry.detail or ""
        with suppress(ValueError, AttributeError):  # it may have been edited
            fields = json.loads(detail).items()
            words = [str(value) for name, value in fields if name == "status"]
            for name, value in fields:
                if name not in ("status", "table_names", "ended_at"):
                    words.append(f"{name.removeprefix('rows_')} {value}")
            detail = ", ".join(words)
        return detail

    def to_dict(self) -> dict[str, Any]:
        entries = [asdict(entry) | {"happened_at": str(entry.happened_at)} for entry in self.entries]
        return vars(self) | {"ok": self.ok, "entries": entries, "notes": self.notes}

    def __str__(self) -> str:
        if self.problem:
            return f"{self.warehouse}: the log is broken. {self.problem}"
        reaches = f", and holds entry {self.checked_head.partition(':')[0]} as it was kept" if self.checked_head else ""
        entries = "1 entry" if self.count == 1 else f"{self.count:,} entries"
        return f"{self.warehouse}: the log of {entries} is unbroken{reaches}"


def trail(
    warehouse: Database | str | os.PathLike[str], *, head: str | os.PathLike[str] | None = None, last: int = 20
) -> Trail:
    """Check the whole log of who ran, loaded, corrected or exported what, and show its end. It only reads.

    Args:
        warehouse: A database or a connection's name.
        head: An earlier result's `head`, or a backup's manifest, that was kept elsewhere.
        last: How many entries to show.
    """
    database = as_database(warehouse)
    database.must_exist()
    with database.session() as session:
        ledger = Ledger.open(session)
        if not ledger.exists and not (has_log(session) and Log.open(session).last.entry_id):
            raise ConfigError(f"{database.label} has no ledger, so nothing was loaded there. Name a warehouse.")
        kept = None if head is None else _kept_head(head, session)
        if not ledger.exists:
            return _unreadable(database, kept, "The row of dw_ledger is gone.")
        if lost := [table.name.name for table in (LOG, LOADS, RUNS, CORRECTIONS, AUDITS) if not ledger.has(table)]:
            return _unreadable(database, kept, f"The table {lost[0]} is gone.")
        check = _Check(ledger, Log.open(session), kept, last)
        faults = list(check.faults())
    # The fault of the earliest entry is told, or else one that is no entry's.
    broken, problem = min(faults, key=lambda fault: (fault[0] is None, fault[0] or 0), default=(None, None))
    return Trail(
        warehouse=database.label,
        count=check.count,
        entries=tuple(check.shown),
        head=check.log.last.head,
        checked_head=kept,
        waiting=check.waiting,
        broken=broken,
        problem=problem,
    )


def _unreadable(database: Database, kept: str | None, problem: str) -> Trail:
    """Return the trail of a database whose log cannot be checked at all."""
    return Trail(
        database.label, count=0, entries=(), head=None, checked_head=kept, waiting=0, broken=None, problem=problem
    )


def _kept_head(head: str | os.PathLike[str], session: Session) -> str:
    """Return the head to check against: the one given, or this database's in a backup's manifest."""
    spelled = os.fspath(head).strip()
    if re.fullmatch(r"[1-9]\d*:[0-9a-f]{64}", spelled):
        return spelled
    if not os.path.exists(spelled):  # noqa: PTH110 (never raises)
        raise ConfigError("head= takes a head, such as 17:9f2c... in full, or the path of a backup's manifest.")
    saved = read_manifest(Path(spelled)).databases
    known = [each for each in saved if each.place == session.address.place]
    if not known:  # it was restored to another place
        known = [each for each in saved if len(saved) == 1 or _continues(session, each)]
    if not known:
        raise ConfigError(
            f"The log of {session.address.label} holds none of the heads in {spelled}: it was restored from another "
            "backup, or was cut short or rewritten. To check it, give its own log_head from the manifest."
        )
    own = known[0]
    if own.log_head is None:
        raise ConfigError(f"The backup of {own.name} has no log. Name another manifest.")
    return own.log_head


def _continues(session: Session, saved: SavedDatabase) -> bool:
    """Return whether a database's log holds the head that a backup recorded."""
    if not saved.log_head or not has_log(session):
        return False
    log = Log.open(session).table
    return session.any(log, log.c.entry_hash == saved.log_head.partition(":")[2])


class _Check:
    """One pass over a log, which also counts its entries and keeps the last ones."""

    def __init__(self, ledger: Ledger, log: Log, kept: str | None, last: int) -> None:
        self.ledger = ledger
        self.log = log
        self.kept = kept
        self.shown: deque[Entry] = deque(maxlen=max(last, 0))
        self.count = 0
        self.waiting = 0
        self._loads: set[int | None] = set()
        self._runs: list[Entry] = []
        self._killed: dict[int, _Fault] = {}  # loads that were logged as killed, and may yet have ended

    def faults(self) -> Iterator[_Fault]:
        """Yield the first broken link of the chain, and each row of the ledger that differs from what was logged."""
        before = Entry()
        is_whole = True
        kept_number = int(self.kept.partition(":")[0]) if self.kept else 0
        for page in self._pages():
            for entry in page:
                if is_whole and (fault := self._link_fault(before, entry, kept_number)):
                    is_whole = False
                    yield fault
                before = entry
            self.count += len(page)
            self.shown += page
            self._runs += [entry for entry in page if entry.action == RUN]
            yield from self._load_faults([entry for entry in page if entry.content_hash and entry.load_id is not None])
        if kept_number > before.entry_id:
            cut = f"It ends at entry {before.entry_id}, and the head that was kept is entry {kept_number}."
            yield before.entry_id + 1, cut
        if self.ledger.session.any(self.log.table, sa.func.coalesce(self.log.table.c.entry_id, 0) < 1):
            yield None, "It has an entry that dwtools did not number."
        yield from self._killed.values()
        yield from self._run_faults()
        yield from self._unlogged_row_faults()

    def _pages(self) -> Iterator[list[Entry]]:
        """Yield the entries, a page at a time, up to the end that was found first. Loads may go on meanwhile."""
        session = self.ledger.session
        numbers = self.log.table.c.entry_id
        end = self.log.last.entry_id
        start = 1
        while True:
            low = session.scalar(sa.select(sa.func.min(numbers)).where(numbers.between(start, end)))
            if low is None:
                return
            high = min(low + _PAGE - 1, end)
            select = sa.select(self.log.table).where(numbers.between(low, high)).order_by(numbers)
            yield [Entry(*row) for row in session.fetch(select)]
            if high == end:
                return
            start = high + 1

    def _link_fault(self, before: Entry, entry: Entry, kept: int) -> _Fault | None:
        number = entry.entry_id
        if number == before.entry_id:
            return number, f"Entry {number} is there twice."
        if number != before.entry_id + 1:
            return before.entry_id + 1, f"Entry {before.entry_id + 1} was deleted."
        if entry.entry_hash != entry.hash_after(before):
            return number, f"Entry {number} does not match its hash: it was edited, or the one before was replaced."
        if number == kept and entry.head != self.kept:
            return number, f"Entry {number} is not the head that was kept: the log was rewritten at or before it."
        return None

    def _load_faults(self, entries: Sequence[Entry]) -> Iterator[_Fault]:
        """Yield a fault for each entry whose load's rows no longer have the hash that it recorded."""
        numbers = [entry.load_id or 0 for entry in entries]
        if not numbers:
            return
        self._loads.update(numbers)
        stored = {}
        for table in (LOADS, CORRECTIONS, AUDITS):
            in_range = self.ledger.table(table).c.load_id.between(min(numbers), max(numbers))
            stored[table] = by_load(self.ledger.rows_as_stored(table, in_range))
        for entry, number in zip(entries, numbers, strict=True):
            self._killed.pop(number, None)
            load_rows = stored[LOADS][number]
            if entry.content_hash == load_hash(load_rows, stored[CORRECTIONS][number], stored[AUDITS][number]):
                continue
            how = "or its audit rows or corrections were edited" if load_rows else "was deleted"
            fault = entry.entry_id, f"Entry {entry.entry_id} vouches for load {number}, whose row in dw_loads {how}."
            if is_killed(entry.detail):
                self._killed[number] = fault
            else:
                yield fault

    def _run_faults(self) -> Iterator[_Fault]:
        """Yield a fault for each entry whose run's row is no longer the one that it recorded."""
        stored: dict[str | None, list[dict[str, Any]]] = {}
        for row in self.ledger.rows_as_stored(RUNS):
            stored.setdefault(row["run_id"], []).append(row)
        # In an encoding such as LATIN1, 0.2.0 hashed a run's row with its JSON escapes read as characters.
        unescaped = {row["run_id"]: run_hash(row) for row in self.ledger.rows(RUNS)}
        latest = {entry.run_id: entry for entry in self._runs}
        self.waiting += len(stored.keys() - latest.keys())

        for entry in self._runs:
            rows = stored.get(entry.run_id, [])
            is_sound = len(rows) == 1 and entry.content_hash in (run_hash(rows[0]), unescaped.get(entry.run_id))
            if is_sound and entry is latest[entry.run_id] and run_state(rows[0]) != entry.detail:
                is_sound = self._has_moved_on(entry, run_state(rows[0]))
                if is_sound:
                    self.waiting += 1
            if not is_sound:
                row_was = f"whose row in dw_runs was {'edited' if rows else 'deleted'}"
                yield entry.entry_id, f"Entry {entry.entry_id} vouches for run {entry.run_id}, {row_was}."

    def _has_moved_on(self, entry: Entry, state: str) -> bool:
        """Return whether a run may rightly be in another state than was logged: it has ended, or is being resumed."""
        return is_running(entry.detail) or (is_running(state) and self._is_alive(entry))

    def _is_alive(self, run: Entry) -> bool:
        return self.ledger.session.is_locked(lock_names.live_run(run.run_id or ""))

    def _unlogged_row_faults(self) -> Iterator[_Fault]:
        """Yield a fault for each row that was added or deleted without an entry. Count those yet to get one."""
        session = self.ledger.session
        loads = self.ledger.table(LOADS)
        end = self.log.last
        owners = {
            table: session.fetch(sa.select(self.ledger.table(table).c.load_id).distinct())
            for table in (CORRECTIONS, AUDITS)
        }
        statuses = dict(session.fetch(sa.select(loads.c.load_id, loads.c.status)))
        running = open_loads(end)
        for number in statuses.keys() - self._loads:
            if number is None or (number <= (end.last_load_id or 0) and number not in running):
                yield None, f"Load {number} was added to dw_loads, and has no entry."
            elif statuses[number] != "running":
                self.waiting += 1
        for number in set(running) - statuses.keys():
            yield None, f"Load {number} was deleted from dw_loads before it was logged."
        for table, numbers in owners.items():
            if any(number not in statuses for (number,) in numbers):
                yield None, f"A row that belongs to no load was added to {table.name}."
