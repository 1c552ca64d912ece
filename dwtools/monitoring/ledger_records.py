"""Reading a ledger's recent past, in a few queries however many tables it has."""

import json
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

import sqlalchemy as sa

from dwtools.core import lock_names
from dwtools.core.sensitive import Sensitive
from dwtools.dialects import Session, TableName
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.loads import LoadEntry
from dwtools.ledger.positions import read_positions
from dwtools.ledger.runs import RunEntry, is_alive, lacking, open_runs, read_flag, read_run
from dwtools.ledger.schema import IN_FULL, LOADS, RUNS, SCREENINGS, VERIFY
from dwtools.plans.databases import PlanDatabase
from dwtools.tables.sensitive import sensitive_at

# A table is judged by its last nine weeks of nights or, if it loads more often, by three weeks of up to 600 runs.
_RUNS_JUDGED = 64
_PERIOD_JUDGED = timedelta(days=22)
_MOST_RUNS = 600
_UNREAD_COLUMNS = {"watermark", "checked", "unchecked", "user_name", "rows_unchanged", "rows_superseded"}


@dataclass
class TableRecord:
    """What the ledger has on one table."""

    entries: list[LoadEntry] = field(default_factory=list)  # oldest first
    loaded_at: datetime | None = None
    verified_at: datetime | None = None
    watermark: str | None = None
    cursor: str | None = None
    is_unreached: bool = False  # a run that is over was to load it, and left no word of it


@dataclass(frozen=True)
class LedgerRecords:
    """What one database's ledger has on a plan."""

    flag: str | None
    run: RunEntry | None  # the last that was to load any of these tables
    tables: dict[str, TableRecord]  # by their names in the plan
    sensitive: Sensitive = field(default_factory=Sensitive)
    screens: dict[tuple[int, str], int] = field(default_factory=dict)  # how many of a load's had each bad status


def read_records(session: Session, database: PlanDatabase, runs: int, now: datetime) -> LedgerRecords:
    """Read what one database's ledger has on the plan's tables, going back at least `runs` runs."""
    ledger = _existing_ledger(session)
    if ledger is None:
        return LedgerRecords(None, None, {name: TableRecord() for name in database.tables})
    keys = _ledger_keys(session, database)
    # Locks are asked before rows are read, so that work which ends meanwhile is not taken for dead.
    run = _last_run(ledger, set(keys.values()))
    killed = _killed(ledger, {keys[name]: table for name, table in database.tables.items()}, run)

    records: dict[str, TableRecord] = defaultdict(TableRecord)  # by key
    count = max(runs, _RUNS_JUDGED)
    since = now - timedelta(days=min(count + 7, _MOST_RUNS))
    runs_since = _add_times(ledger, records, since)
    # Most tables have had enough runs lately, which spares the engine ranking all the years before.
    rare = [name for name in runs_since if runs_since[name] <= count and name.casefold() in keys.values()]
    entries = _recent_entries(ledger, count, now, since, rare)
    _add_entries(records, entries, killed)
    _add_positions(ledger, records)
    _mark_unreached(ledger, records, keys.values())

    screens = _screens(ledger, entries[0].load_id) if entries else {}
    tables = {name: records[key] for name, key in keys.items()}
    return LedgerRecords(read_flag(ledger), run, tables, sensitive_at(session), screens)


def _existing_ledger(session: Session) -> Ledger | None:
    path = session.address.path
    if path and not path.exists():
        return None
    ledger = Ledger.open(session)
    return ledger if ledger.exists else None


def _ledger_keys(session: Session, database: PlanDatabase) -> dict[str, str]:
    """Return each table's name in the ledger, in lower case, by its name in the plan. No table is looked up."""
    default_schema = (session.default_schema() or "").casefold()
    keys = {}
    for name, table in database.tables.items():
        is_in_default = (table.schema or "").casefold() == default_schema
        keys[name] = (table.name if is_in_default else str(table)).casefold()
    return keys


def _last_run(ledger: Ledger, keys: set[str]) -> RunEntry | None:
    """Return the last run that was to load any of these tables. Other plans may load into the same database."""
    runs = ledger.table(RUNS)
    latest = sa.select(runs.c.run_id, runs.c.table_names).order_by(runs.c.started_at.desc()).limit(_MOST_RUNS)
    for run_id, names in ledger.session.fetch(latest):
        planned = {name.casefold() for name in json.loads(names)}
        if planned & keys or not (planned or keys):
            return _read_run_or_dead(ledger, run_id)
    return None


def _read_run_or_dead(ledger: Ledger, run_id: str) -> RunEntry | None:
    """Read a run. Its status is "dead" if its process has gone without recording an end."""
    run = read_run(ledger, run_id)
    if run is None or run.status != "running" or is_alive(ledger, run):
        return run
    run = read_run(ledger, run_id)  # it may have ended just before its lock was asked
    if run and run.status == "running":
        return replace(run, status="dead")
    return run


def _killed(ledger: Ledger, tables: dict[str, TableName], run: RunEntry | None) -> set[int]:
    """Return the ids of the loads that read `running`, though their run is dead or nobody holds their table."""
    loads = ledger.table(LOADS)
    dead = {run.run_id} if run and run.status == "dead" else set()
    running = sa.select(loads.c.load_id, loads.c.run_id, loads.c.table_name).where(loads.c.status == "running")
    killed = set()
    for load_id, run_id, name in ledger.session.fetch(running):
        table = tables.get(name.casefold())
        if table and (run_id in dead or not ledger.session.is_locked(lock_names.table(table.name))):
            killed.add(load_id)
    return killed


def _recent_entries(ledger: Ledger, count: int, now: datetime, since: datetime, rare: list[str]) -> list[LoadEntry]:
    """Return the entries of each table's last runs, oldest first. A load by hand counts as a run.

    Entries from before `since` are searched only for the `rare` tables.
    """
    loads = ledger.table(LOADS)
    among = (loads.c.started_at >= since) | loads.c.table_name.in_(rare or [""])
    name = loads.c.table_name
    first = sa.func.min(loads.c.load_id)
    runs = (
        sa.select(
            name,
            first.label("first_id"),
            sa.func.max(loads.c.started_at).label("started_at"),
            sa.func.row_number().over(partition_by=name, order_by=sa.func.max(loads.c.load_id).desc()).label("back"),
        )
        .where(among)
        .group_by(name, loads.c.run_id, sa.case((loads.c.run_id.is_(None), loads.c.load_id)))
        .subquery("runs")
    )
    starts = (
        sa.select(runs.c.table_name, sa.func.min(runs.c.first_id))
        .where((runs.c.back <= count) | ((runs.c.back <= _MOST_RUNS) & (runs.c.started_at >= now - _PERIOD_JUDGED)))
        .group_by(runs.c.table_name)
    )
    first_ids = dict(ledger.session.fetch(starts))
    if not first_ids:
        return []
    names = [column.name for column in loads.c if column.name not in _UNREAD_COLUMNS]
    is_recent = loads.c.load_id >= sa.case(first_ids, value=name)  # as a join, some engines rank again for each table
    rows = ledger.session.fetch(sa.select(*(loads.c[n] for n in names)).where(among, is_recent))
    entries = [LoadEntry.from_row(dict(zip(names, row, strict=True))) for row in rows]
    return sorted(entries, key=lambda entry: entry.load_id)


def _add_times(ledger: Ledger, records: dict[str, TableRecord], since: datetime) -> dict[str, int]:
    """Note when each table last loaded and was last verified in full, which may be before any recent entry.

    Return how many runs each table has had `since`, which the same query counts.
    """
    loads = ledger.table(LOADS)
    is_load = (loads.c.status == "loaded") & loads.c.load_mode.not_in([VERIFY, "interval"])
    is_check = (loads.c.status == "verified") & (loads.c.checked == IN_FULL)
    last_load = sa.func.max(sa.case((is_load, loads.c.ended_at)))
    last_check = sa.func.max(sa.case((is_check, loads.c.ended_at)))
    runs = sa.func.count(sa.case((loads.c.started_at >= since, loads.c.run_id)).distinct())
    select = sa.select(loads.c.table_name, last_load, last_check, runs).group_by(loads.c.table_name)
    counts = {}
    for name, loaded, verified, count in ledger.session.fetch(select):
        record = records[name.casefold()]
        record.loaded_at = max(filter(None, [record.loaded_at, loaded]), default=None)
        record.verified_at = max(filter(None, [record.verified_at, verified]), default=None)
        counts[name] = count
    return counts


def _add_entries(records: dict[str, TableRecord], entries: list[LoadEntry], killed: set[int]) -> None:
    for entry in entries:
        is_killed = entry.status == "running" and entry.load_id in killed
        records[entry.table_name.casefold()].entries.append(replace(entry, status="killed") if is_killed else entry)


def _add_positions(ledger: Ledger, records: dict[str, TableRecord]) -> None:
    for table, position in read_positions(ledger).items():
        record = records[table.casefold()]
        record.watermark = position.watermark
        record.cursor = position.owner.cursor


def _mark_unreached(ledger: Ledger, records: dict[str, TableRecord], keys: Collection[str]) -> None:
    """Mark the tables that a run which is over did not get to. A later run of some tables must not hide the rest."""
    for run in open_runs(ledger, keys):
        if run.status != "finished" and not is_alive(ledger, run):
            for key in lacking(ledger, run):
                records[key].is_unreached |= _is_cut_short(records[key], run)


def _is_cut_short(record: TableRecord, run: RunEntry) -> bool:
    """Return whether the run never got to the table, or to its verification. Any failure speaks for itself."""
    return all(entry.status == "loaded" for entry in record.entries if entry.load_id >= run.first_load_id)


def _screens(ledger: Ledger, since: int) -> dict[tuple[int, str], int]:
    """Count each load's screens that failed, and those that could not run, from the load with the id `since`."""
    found = ledger.table(SCREENINGS)
    select = sa.select(found.c.load_id, found.c.status, sa.func.count()).group_by(found.c.load_id, found.c.status)
    rows = ledger.session.fetch(select.where(found.c.load_id >= since, found.c.status.in_(["failed", "could not run"])))
    return {(load_id, status): count for load_id, status, count in rows}
