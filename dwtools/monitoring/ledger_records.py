"""Reading a ledger's recent past, in a few queries however many tables it has."""

import json
from collections import defaultdict
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

import sqlalchemy as sa

from dwtools.core import lock_names
from dwtools.core.sensitive import Sensitive
from dwtools.dialects import Expression, Session, TableName
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.loads import LoadEntry
from dwtools.ledger.positions import read_positions
from dwtools.ledger.runs import RunEntry, is_alive, lacking, open_runs, read_flag, read_run
from dwtools.ledger.schema import IN_FULL, LOADS, RUNS, SCREENINGS, VERIFY
from dwtools.plans.databases import PlanDatabase
from dwtools.tables.sensitive import sensitive_at

# A table is judged by its last nine weeks of nights or, if it loads more often, by three weeks of up to 600 runs.
_JUDGED = 64
_WEEKS = timedelta(days=22)
_MOST = 600
_UNREAD = {"watermark", "checked", "unchecked", "user_name", "rows_unchanged", "rows_superseded"}


@dataclass
class Past:
    """What the ledger has on one table."""

    entries: list[LoadEntry] = field(default_factory=list)  # oldest first
    loaded_at: datetime | None = None
    verified_at: datetime | None = None
    watermark: str | None = None
    cursor: str | None = None
    is_unreached: bool = False  # a run that is over was to load it, and left no word of it


@dataclass(frozen=True)
class Records:
    flag: str | None
    run: RunEntry | None  # the last that was to load any of these tables
    tables: dict[str, Past]  # by their names in the plan
    sensitive: Sensitive = field(default_factory=Sensitive)
    screens: dict[tuple[int, str], int] = field(default_factory=dict)  # how many of a load's had each bad status


def read_records(session: Session, site: PlanDatabase, runs: int, now: datetime) -> Records:
    path = session.address.path
    if (path and not path.exists()) or not (ledger := Ledger(session)).exists:
        return Records(None, None, {name: Past() for name in site.tables})
    default = (session.default_schema() or "").casefold()
    keys = {
        name: (table.name if (table.schema or "").casefold() == default else str(table)).casefold()
        for name, table in site.tables.items()
    }
    # Locks are asked before rows are read, so that work which ends meanwhile is not taken for dead.
    run = _last_run(ledger, set(keys.values()))
    killed = _killed(ledger, {keys[name]: table for name, table in site.tables.items()}, run)
    pasts: dict[str, Past] = defaultdict(Past)
    # Most tables have had enough runs lately, which spares the engine ranking all the years before.
    count = max(runs, _JUDGED)
    loads = ledger.table(LOADS)
    since = now - timedelta(days=min(count + 7, _MOST))
    had = _add_times(ledger, pasts, since)
    rare = [name for name in had if had[name] <= count and name.casefold() in keys.values()]
    entries = _recent(ledger, count, now, (loads.c.started_at >= since) | loads.c.table_name.in_(rare or [""]))
    for entry in entries:
        is_killed = entry.status == "running" and entry.load_id in killed
        pasts[entry.table_name.casefold()].entries.append(replace(entry, status="killed") if is_killed else entry)
    _add_positions(ledger, pasts)
    for each in open_runs(ledger, keys.values()):  # a later run of some tables must not hide the rest
        if each.status != "finished" and not is_alive(ledger, each):
            for name in lacking(ledger, each):
                pasts[name].is_unreached |= _is_cut_short(pasts[name], each)
    screens = _screens(ledger, entries[0].load_id) if entries else {}
    return Records(
        read_flag(ledger), run, {name: pasts[key] for name, key in keys.items()}, sensitive_at(session), screens
    )


def _last_run(ledger: Ledger, keys: set[str]) -> RunEntry | None:
    """Other plans may load into the same database."""
    runs = ledger.table(RUNS)
    latest = sa.select(runs.c.run_id, runs.c.table_names).order_by(runs.c.started_at.desc()).limit(_MOST)
    for run_id, names in ledger.session.fetch(latest):
        planned = {name.casefold() for name in json.loads(names)}
        if planned & keys or not (planned or keys):
            run = read_run(ledger, run_id)
            if run and run.status == "running" and not is_alive(ledger, run):
                run = read_run(ledger, run_id)
                return replace(run, status="dead") if run and run.status == "running" else run
            return run
    return None


def _killed(ledger: Ledger, tables: dict[str, TableName], run: RunEntry | None) -> set[int]:
    """The loads that read `running`, though their run is dead or nobody holds their table."""
    loads = ledger.table(LOADS)
    dead = {run.run_id} if run and run.status == "dead" else set()
    running = sa.select(loads.c.load_id, loads.c.run_id, loads.c.table_name).where(loads.c.status == "running")
    return {
        load_id
        for load_id, run_id, name in ledger.session.fetch(running)
        if (table := tables.get(name.casefold()))
        and (run_id in dead or not ledger.session.is_locked(lock_names.table(table.name)))
    }


def _recent(ledger: Ledger, count: int, now: datetime, among: Expression) -> list[LoadEntry]:
    """The entries of each table's last runs. A load by hand counts as a run."""
    loads = ledger.table(LOADS)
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
        .where((runs.c.back <= count) | ((runs.c.back <= _MOST) & (runs.c.started_at >= now - _WEEKS)))
        .group_by(runs.c.table_name)
    )
    if not (firsts := dict(ledger.session.fetch(starts))):
        return []
    names = [column.name for column in loads.c if column.name not in _UNREAD]
    is_recent = loads.c.load_id >= sa.case(firsts, value=name)  # as a join, some engines rank again for each table
    rows = ledger.session.fetch(sa.select(*(loads.c[n] for n in names)).where(among, is_recent))
    entries = [LoadEntry.from_row(dict(zip(names, row, strict=True))) for row in rows]
    return sorted(entries, key=lambda entry: entry.load_id)


def _add_times(ledger: Ledger, pasts: dict[str, Past], since: datetime) -> dict[str, int]:
    """These may be older than any recent entry. Gives how many runs each table has had `since`."""
    loads = ledger.table(LOADS)
    is_load = (loads.c.status == "loaded") & loads.c.load_mode.not_in([VERIFY, "interval"])
    is_check = (loads.c.status == "verified") & (loads.c.checked == IN_FULL)
    times = (sa.func.max(sa.case((is_it, loads.c.ended_at))) for is_it in (is_load, is_check))
    runs = sa.func.count(sa.case((loads.c.started_at >= since, loads.c.run_id)).distinct())
    rows = ledger.session.fetch(sa.select(loads.c.table_name, *times, runs).group_by(loads.c.table_name))
    for name, loaded, verified, _ in rows:
        past = pasts[name.casefold()]
        past.loaded_at = max(filter(None, [past.loaded_at, loaded]), default=None)
        past.verified_at = max(filter(None, [past.verified_at, verified]), default=None)
    return {name: count for name, *_, count in rows}


def _add_positions(ledger: Ledger, pasts: dict[str, Past]) -> None:
    for table, position in read_positions(ledger).items():
        past = pasts[table.casefold()]
        past.watermark = position.watermark
        past.cursor = position.owner.cursor


def _is_cut_short(past: Past, run: RunEntry) -> bool:
    """Whether the run never got to the table, or to its verification. Any failure speaks for itself."""
    return all(entry.status == "loaded" for entry in past.entries if entry.load_id >= run.first_load_id)


def _screens(ledger: Ledger, since: int) -> dict[tuple[int, str], int]:
    found = ledger.table(SCREENINGS)
    select = sa.select(found.c.load_id, found.c.status, sa.func.count()).group_by(found.c.load_id, found.c.status)
    rows = ledger.session.fetch(select.where(found.c.load_id >= since, found.c.status.in_(["failed", "could not run"])))
    return {(load_id, status): count for load_id, status, count in rows}
