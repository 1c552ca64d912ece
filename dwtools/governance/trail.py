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
        unproven = "No head from elsewhere was given, so a log that was cut short or rewritten whole would not show."
        waiting = f"Not logged yet, and so not checked: {plural(self.waiting, 'row')} of dw_loads or dw_runs."
        return [unproven] * (self.ok and not self.checked_head) + [waiting] * bool(self.waiting)

    @staticmethod
    def what(entry: Entry) -> str:
        detail = entry.detail or ""
        with suppress(ValueError, AttributeError):  # it may have been edited
            shown = {n: v for n, v in json.loads(detail).items() if n not in ("table_names", "ended_at")}
            words = [shown.pop("status")] if "status" in shown else []
            detail = ", ".join(map(str, [*words, *(f"{n.removeprefix('rows_')} {v}" for n, v in shown.items())]))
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
        ledger = Ledger(session)
        if not ledger.exists and not (has_log(session) and Log(session).last.entry_id):
            raise ConfigError(f"{database.label} has no ledger, so nothing was loaded there. Name a warehouse.")
        kept = None if head is None else _kept_head(head, session)
        if not ledger.exists:
            return Trail(database.label, 0, (), None, kept, 0, None, "The row of dw_ledger is gone.")
        if lost := [table.name.name for table in (LOG, LOADS, RUNS, CORRECTIONS, AUDITS) if not ledger.has(table)]:
            return Trail(database.label, 0, (), None, kept, 0, None, f"The table {lost[0]} is gone.")
        check = _Check(ledger, kept, last)
        faults = list(check.faults())
    broken, problem = min(faults, key=lambda fault: (fault[0] is None, fault[0] or 0), default=(None, None))
    found = (check.count, tuple(check.shown), check.log.last.head, kept, check.waiting)
    return Trail(database.label, *found, broken, problem)


def _kept_head(head: str | os.PathLike[str], session: Session) -> str:
    if re.fullmatch(r"[1-9]\d*:[0-9a-f]{64}", spelled := os.fspath(head).strip()):
        return spelled
    if not os.path.exists(spelled):  # noqa: PTH110 (never raises)
        raise ConfigError("head= takes a head, such as 17:9f2c... in full, or the path of a backup's manifest.")
    saved = read_manifest(Path(spelled)).databases
    known = [each for each in saved if each.place == session.address.place]
    known = known or [each for each in saved if len(saved) == 1 or _continues(session, each)]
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
    if not saved.log_head or not has_log(session):
        return False
    log = Log(session).table
    return session.any(log, log.c.entry_hash == saved.log_head.partition(":")[2])


class _Check:
    def __init__(self, ledger: Ledger, kept: str | None, last: int) -> None:
        self.ledger = ledger
        self.kept = kept
        self.log = Log(ledger.session)
        self.shown: deque[Entry] = deque(maxlen=max(last, 0))
        self.count = self.waiting = 0
        self._loads: set[int | None] = set()
        self._runs: list[Entry] = []
        self._doubts: dict[int, _Fault] = {}  # loads that were logged as killed, and may yet have ended

    def faults(self) -> Iterator[_Fault]:
        before = Entry()
        is_whole = True
        number = int(self.kept.partition(":")[0]) if self.kept else 0
        for page in self._pages():
            for entry in page:
                if is_whole and (fault := self._link(before, entry, number)):
                    is_whole = False
                    yield fault
                before = entry
            self.count += len(page)
            self.shown += page
            self._runs += [entry for entry in page if entry.action == RUN]
            yield from self._vouched_loads([e for e in page if e.content_hash and e.load_id is not None])
        if number > before.entry_id:
            cut = f"It ends at entry {before.entry_id}, and the head that was kept is entry {number}."
            yield before.entry_id + 1, cut
        if self.ledger.session.any(self.log.table, sa.func.coalesce(self.log.table.c.entry_id, 0) < 1):
            yield None, "It has an entry that dwtools did not number."
        yield from self._doubts.values()
        yield from self._vouched_runs()
        yield from self._added_rows()

    def _pages(self) -> Iterator[list[Entry]]:
        """Up to the end that was found first, so that loads may go on meanwhile."""
        session = self.ledger.session
        numbers = self.log.table.c.entry_id
        end = self.log.last.entry_id
        low = 1
        while (low := session.scalar(sa.select(sa.func.min(numbers)).where(numbers.between(low, end)))) is not None:
            high = min(low + _PAGE - 1, end)
            select = sa.select(self.log.table).where(numbers.between(low, high)).order_by(numbers)
            yield [Entry(*row) for row in session.fetch(select)]
            if (low := high + 1) > end:
                return

    def _link(self, before: Entry, entry: Entry, kept: int) -> _Fault | None:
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

    def _vouched_loads(self, entries: Sequence[Entry]) -> Iterator[_Fault]:
        if not (numbers := [entry.load_id or 0 for entry in entries]):
            return
        self._loads.update(numbers)
        loads, corrections, audits = (
            by_load(
                self.ledger.rows_as_stored(
                    table, self.ledger.table(table).c.load_id.between(min(numbers), max(numbers))
                )
            )
            for table in (LOADS, CORRECTIONS, AUDITS)
        )
        for entry, n in zip(entries, numbers, strict=True):
            self._doubts.pop(n, None)
            if entry.content_hash != load_hash(loads[n], corrections[n], audits[n]):
                how = "or its audit rows or corrections were edited" if loads[n] else "was deleted"
                fault = entry.entry_id, f"Entry {entry.entry_id} vouches for load {n}, whose row in dw_loads {how}."
                if is_killed(entry.detail):
                    self._doubts[n] = fault
                else:
                    yield fault

    def _vouched_runs(self) -> Iterator[_Fault]:
        rows = self.ledger.rows_as_stored(RUNS)
        latest = {entry.run_id: entry for entry in self._runs}
        found: dict[str | None, list[tuple[str, str]]] = {}
        for row in rows:
            found.setdefault(row["run_id"], []).append((run_hash(row), run_state(row)))
        # In an encoding such as LATIN1, 0.2.0 hashed a run's row with its JSON escapes read as characters.
        unescaped = {row["run_id"]: run_hash(row) for row in self.ledger.rows(RUNS)}
        self.waiting += len(found.keys() - latest.keys())
        for entry in self._runs:
            own = found.get(entry.run_id, [])
            is_sound = len(own) == 1 and entry.content_hash in (own[0][0], unescaped.get(entry.run_id))
            if is_sound and entry is latest[entry.run_id] and (state := own[0][1]) != entry.detail:
                is_sound = is_running(entry.detail) or (
                    is_running(state) and self._is_alive(entry)
                )  # ended, or resumed
                self.waiting += is_sound
            if not is_sound:
                row_was = f"whose row in dw_runs was {'edited' if own else 'deleted'}"
                yield entry.entry_id, f"Entry {entry.entry_id} vouches for run {entry.run_id}, {row_was}."

    def _is_alive(self, run: Entry) -> bool:
        return self.ledger.session.is_locked(lock_names.live_run(run.run_id or ""))

    def _added_rows(self) -> Iterator[_Fault]:
        session = self.ledger.session
        loads = self.ledger.table(LOADS)
        end = self.log.last
        owners = {t: session.fetch(sa.select(self.ledger.table(t).c.load_id).distinct()) for t in (CORRECTIONS, AUDITS)}
        statuses = dict(session.fetch(sa.select(loads.c.load_id, loads.c.status)))
        running = open_loads(end)
        for number in statuses.keys() - self._loads:
            if number is None or (number <= (end.last_load_id or 0) and number not in running):
                yield None, f"Load {number} was added to dw_loads, and has no entry."
            else:
                self.waiting += statuses[number] != "running"
        for number in set(running) - statuses.keys():
            yield None, f"Load {number} was deleted from dw_loads before it was logged."
        for table, numbers in owners.items():
            if any(number not in statuses for (number,) in numbers):
                yield None, f"A row that belongs to no load was added to {table.name}."
