"""An attempt to load or verify a table: its lock, and the ledger entry that records whatever happens."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from dwtools.config.source_location import cited
from dwtools.core import journal, lock_names
from dwtools.core.errors import ConfigError, Error, HaltError, needing_room
from dwtools.core.names import find
from dwtools.core.notes import Note
from dwtools.dialects import TableName
from dwtools.ledger.chain import log_loads
from dwtools.ledger.ledger import Ledger, now
from dwtools.ledger.loads import LoadEntry, begin_load, fail_load, last_verified, recent_loads
from dwtools.ledger.positions import Position, read_position
from dwtools.ledger.runs import settle_flag
from dwtools.ledger.schema import VERIFY
from dwtools.ledger.screenings import read_screenings
from dwtools.loading.suspense.held_row import HeldRow
from dwtools.loading.target import Target
from dwtools.tables import Database, DatabaseTable, Table
from dwtools.tables.database import locate
from dwtools.tables.log import Log

RECENT = 14  # how many of a table's loads a run's report shows


@dataclass
class Attempt:
    """One try at a table, from `begin_attempt` to its end. `entry` is replaced as the work goes on."""

    ledger: Ledger
    name: TableName
    exists: bool
    entry: LoadEntry
    locks: ExitStack | None  # None if the attempt only reads
    held: tuple[HeldRow, ...] = ()  # the first rows that its load left held, for the run's journal
    verified: dict[str, Any] | None = None  # if its load is a verification too, what that one's entry says
    _locked: set[str] = field(default_factory=set)

    def hold(self, what: Literal["members", "rows"], *tables: TableName | str) -> None:
        """Lock, until the attempt ends, what other tables' loads may write too. Take members before rows."""
        names = {lock_names.part_of_table(what, table) for table in tables} - self._locked
        for name in sorted(names):
            if self.locks is not None:
                self.locks.enter_context(self.ledger.session.lock(name))
        self._locked |= names

    def target(self) -> Target:
        """Return the table as it is now."""
        return Target.open(self.ledger.session, self.name, self.exists)


def begin_attempt(
    target: Table, source: str, run_id: str | None, *, writes: bool, mode: str | None = None, settles: bool = True
) -> AbstractContextManager[Attempt]:
    """Lock a table, and begin a ledger entry. An attempt that only reads takes no lock and leaves no record.

    One that `settles` may move the completion flag.
    """
    if not isinstance(target, DatabaseTable) or not isinstance(target.relation, TableName):
        raise ConfigError(
            'The target must be a database table, such as dw.connect("warehouse.duckdb").table("visits").'
        )
    entry = LoadEntry(0, run_id, str(target.relation), source, "running", now(), load_mode=mode)
    if writes:
        return _writing_attempt(target.database, target.relation, entry, settles)
    return _reading_attempt(target.database, target.relation, entry)


@contextmanager
def begin_load_attempt(
    target: Table, source: str, run_id: str | None, dry_run: bool, settles: bool
) -> Iterator[Attempt]:
    """Begin an attempt that may make its table, and that table's schema."""
    with (
        begin_attempt(target, source, run_id, writes=not dry_run, settles=settles) as attempt,
        needing_room(target.label),
    ):
        _lock_new_schema(attempt)
        yield attempt


def last_position(target: Table, source: str, run_id: str | None) -> Position | None:
    """Return where a table's last load left off, without locking it. None if there is no such table."""
    with begin_attempt(target, source, run_id, writes=False) as attempt:
        return read_position(attempt.ledger, attempt.entry.table_name) if attempt.exists else None


@contextmanager
def recording(target: Table, source: str, run_id: str | None, *, writes: bool = True) -> Iterator[None]:
    """Record an error that is raised outside any attempt in the ledger, as the table's failure."""
    try:
        yield
    except Error:
        with begin_attempt(target, source, run_id, writes=writes):
            raise


def _lock_new_schema(attempt: Attempt) -> None:
    """Lock the table's schema if it is still to be made, since two transactions that each make it would clash."""
    session = attempt.ledger.session
    schema = attempt.name.schema
    if attempt.locks is None or attempt.exists or not schema or find(schema, session.schemas()):
        return
    with ExitStack() as held:
        held.enter_context(session.lock(lock_names.schema(schema)))
        if not find(schema, session.schemas()):
            attempt.locks.enter_context(held.pop_all())


@contextmanager
def _reading_attempt(database: Database, table: TableName, entry: LoadEntry) -> Iterator[Attempt]:
    with database.session() as session:
        ledger = Ledger.open(session)
        name, exists = locate(session, table)
        yield Attempt(ledger, name, exists, replace(entry, table_name=str(name), started_at=now()), locks=None)


@contextmanager
def _writing_attempt(database: Database, table: TableName, entry: LoadEntry, settles: bool) -> Iterator[Attempt]:
    """Lock the table and begin its entry. However the attempt ends, the ledger and the run's journal are told."""
    attempt = None
    check = None
    for_journal: dict[str, Any] = {}
    try:
        with database.session(write=True) as session, session.lock(lock_names.table(table.name)), ExitStack() as locks:
            ledger = Ledger.open(session)
            Log.open(session)  # refuses one that this release could not add to
            name, exists = locate(session, table)
            entry = replace(entry, table_name=str(name), started_at=now())
            attempt = Attempt(ledger, name, exists, begin_load(ledger, entry), locks)
            for_journal |= _earlier_loads(attempt)
            try:
                yield attempt
            except BaseException as error:
                with suppress(Error):  # the warehouse may be what failed
                    _record_failure(attempt, error, is_verification=entry.load_mode == VERIFY)
                    for_journal |= _screenings(attempt)
                raise
            if attempt.verified and attempt.entry.status == "loaded":
                check = begin_load(ledger, _as_verification(attempt.entry, attempt.verified))
            log_loads(ledger, attempt.entry.load_id)
            for_journal |= _screenings(attempt)
            if settles or check:
                settle_flag(ledger)
            entry = attempt.entry
    except BaseException as error:
        entry = attempt.entry if attempt else entry
        if entry.status == "running":
            entry = _failed(entry, error)
        raise
    finally:
        held = [asdict(row) for row in attempt.held] if attempt else []
        journal.write("load", warehouse=database.label, entry=entry.to_row(), held=held, **for_journal)
        if check:
            journal.write("load", warehouse=database.label, entry=check.to_row(), held=[])


def _record_failure(attempt: Attempt, error: BaseException, is_verification: bool) -> None:
    fail_load(attempt.ledger, _failed(attempt.entry, error))
    log_loads(attempt.ledger)
    if is_verification and isinstance(error, HaltError):
        settle_flag(attempt.ledger)


def _earlier_loads(attempt: Attempt) -> dict[str, Any]:
    """Return what a run's report needs of the table's past, if this is part of such a run."""
    entry = attempt.entry
    if not journal.run_id() or entry.load_mode == VERIFY:
        return {}
    earlier = recent_loads(attempt.ledger, entry.table_name, entry.load_id - 1, RECENT - 1)
    return {"earlier": [each.to_row() for each in earlier], "verified": last_verified(attempt.ledger, entry.table_name)}


def _as_verification(load: LoadEntry, said: dict[str, Any]) -> LoadEntry:
    """Return the entry of the verification that a load has also been."""
    times: dict[str, Any] = {"started_at": now(), "ended_at": now(), "read_at": None, "planned_at": None}
    return replace(load, load_mode=VERIFY, status="verified", **times, **said)


def _screenings(attempt: Attempt) -> dict[str, Any]:
    """Return what a run's report needs of the attempt's screens, if this is part of such a run."""
    if not journal.run_id():
        return {}
    load_id = attempt.entry.load_id
    return {"screens": list(map(asdict, read_screenings(attempt.ledger, attempt.entry.table_name, load_id, load_id)))}


def _failed(entry: LoadEntry, error: BaseException) -> LoadEntry:
    # Only our own messages are known to be free of passwords and cell values.
    if isinstance(error, Error):
        note = cited(error).as_note()
    else:
        note = Note(f"The load stopped with {type(error).__name__}.", "failure")
    return replace(entry, status="halted" if isinstance(error, HaltError) else "failed", notes=(note,), ended_at=now())
