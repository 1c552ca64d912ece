"""What keeps a plan's databases from being complete, beyond the tables that a run worked on."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from dwtools.core.errors import Error
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.runs import (
    COMPLETE,
    RunEntry,
    is_alive,
    is_complete,
    lacking,
    plan_of,
    read_flag,
    read_run,
    standing_run,
    standing_runs,
    withhold_flag,
)
from dwtools.ledger.schema import LOADS
from dwtools.plans.databases import PlanDatabase
from dwtools.plans.orphans import behind_their_relatives
from dwtools.plans.plan_table import PlanTable
from dwtools.tables import Database
from dwtools.verdict.outcome import OtherPlan

_WAIT = 5.0  # seconds, for a file that another process has open


@dataclass(frozen=True)
class Waiting:
    tables: tuple[str, ...]  # the plan's own that its latest whole run lacks, or that are older than what they read
    other_plans: tuple[OtherPlan, ...]  # those that are incomplete
    run_id: str | None = None  # of the plan's latest whole run
    to_load: frozenset[str] = frozenset()  # those that wait even if no table before them in their database changes


def waiting_in(
    sites: Sequence[PlanDatabase],
    tables: Sequence[PlanTable],
    disabled: Collection[str] = (),
    just_loaded: Mapping[str, bool] = {},
) -> Waiting:
    """Find what waits. While a whole run is going, nothing does.

    `just_loaded` says of each table that the caller has worked on whether it changed. In a database that cannot be
    read, a table is taken to wait if what it reads has changed just now, or since the latest whole run.
    """
    found: set[str] = set()
    others: dict[str, OtherPlan] = {}
    latest: RunEntry | None = None  # in the warehouse
    for site in sites:
        with suppress(Error), _ledger(site) as ledger:
            names = _stored_names(ledger, site)
            own = standing_run(ledger, site.terms, names.values())
            if own and is_alive(ledger, own):
                return Waiting((), ())
            for run in standing_runs(ledger):
                if run != own and not is_alive(ledger, run) and not is_complete(ledger, run):
                    others[run.run_id] = OtherPlan(plan_of(run), run.run_id)
            lacked = lacking(ledger, own) if own else set()
            found |= {name for name, stored in names.items() if stored in lacked}
            if not site.is_mart:
                latest = own
            elif latest and read_run(ledger, latest.run_id) is None:  # the mart could not be reached that night
                loaded = _last_loads(ledger, site)
                found |= {name for name in names if loaded.get(name, datetime.min) < latest.started_at}
    if latest:
        found |= stale_tables(sites, tables, disabled, just_loaded, latest.ended_at or latest.started_at)
    found -= set(disabled)
    to_load = set(found)
    databases = {table.name: table.target.database for table in tables}
    for table in tables:  # each comes after those that it needs
        if (causes := found.intersection(table.after)) and table.name not in disabled:
            found.add(table.name)
            if any(databases[name] != table.target.database for name in causes):
                to_load.add(table.name)
    in_order = dict.fromkeys([*(table.name for table in tables), *(name for site in sites for name in site.tables)])
    waiting = tuple(name for name in in_order if name in found)
    return Waiting(waiting, tuple(others.values()), latest.run_id if latest else None, frozenset(to_load))


def lower_flag(site: PlanDatabase, to_load: Collection[str]) -> bool:
    """Keep a database's flag down until some tables have loaded. Return whether it was up.

    Its own ledger shows no orphan, and no other database, so another plan's run would raise it again.
    """
    with site.ledger() as ledger:
        was_up = read_flag(ledger) == COMPLETE
        names = _stored_names(ledger, site)
        run = standing_run(ledger, site.terms, names.values())
        if run is None:
            return False
        unrecorded = {names[name] for name in to_load if name in names} - lacking(ledger, run)
    if unrecorded or was_up:
        with site.ledger(write=True) as ledger:
            withhold_flag(ledger, run, sorted(unrecorded))
    return was_up


def stale_tables(
    sites: Sequence[PlanDatabase],
    tables: Sequence[PlanTable],
    disabled: Collection[str],
    just_loaded: Mapping[str, bool] = {},
    last_run: datetime = datetime.max,
) -> set[str]:
    """Return the tables that have loaded, and yet must load again, for a reason that their own ledger does not show."""
    enabled = [table for table in tables if table.name not in disabled]
    return (_stale_across(sites, tables, just_loaded, last_run) | behind_their_relatives(enabled)).difference(disabled)


def _stale_across(
    sites: Sequence[PlanDatabase], tables: Sequence[PlanTable], just_loaded: Mapping[str, bool], last_run: datetime
) -> set[str]:
    """Return the tables that read one in another database, which has changed since. No one ledger can tell that."""
    home = {name: site for site in sites for name in site.tables}
    pairs = [(table.name, read) for table in tables for read in _reads(table) if home.get(read) != home.get(table.name)]
    loaded: dict[str, datetime] = {}
    changed: dict[str, datetime] = {}
    readable: set[str] = set()
    for site in sites if pairs else ():
        with suppress(Error), _ledger(site) as ledger:
            loaded |= _last_loads(ledger, site)
            changed |= _last_changes(ledger, site)
            readable.update(site.tables)
    has_changed = {name.casefold(): is_changed for name, is_changed in just_loaded.items()}

    def is_stale(name: str, read: str) -> bool:
        if not {name, read} <= readable:
            is_changed = has_changed.get(read.casefold(), False) or changed.get(read, datetime.min) > last_run
            return is_changed and name.casefold() not in has_changed
        return name in loaded and read in changed and loaded[name] < changed[read]

    return {name for name, read in pairs if is_stale(name, read)}


def _reads(table: PlanTable) -> tuple[str, ...]:
    """Return the tables that it needs, and those that a view which it reads in another database may be made from."""
    if not (table.unplanned and table.database) or table.reads_its_own_database:
        return table.after
    with suppress(Error), Database(table.database.address, _WAIT).session() as session:
        if not table.reads_a_view(session):
            return table.after
    return (*table.after, *table.behind)


@contextmanager
def _ledger(site: PlanDatabase) -> Iterator[Ledger]:
    database = Database(site.database.address, _WAIT) if site.is_mart else site.database
    with database.session() as session:
        yield Ledger(session)


def _stored_names(ledger: Ledger, site: PlanDatabase) -> dict[str, str]:
    return {name: stored.casefold() for name, stored in site.recorded_names(ledger.session).items()}


def _last_loads(ledger: Ledger, site: PlanDatabase) -> dict[str, datetime]:
    """Return when each table last set out to read its source, with success."""
    loads = ledger.table(LOADS)
    return _latest(ledger, site, loads.c.started_at, loads.c.status == "loaded", loads.c.load_mode != "interval")


def _last_changes(ledger: Ledger, site: PlanDatabase) -> dict[str, datetime]:
    """Return when a load or a repair last wrote to each table."""
    loads = ledger.table(LOADS)
    wrote = sa.or_(loads.c.rows_inserted > 0, loads.c.rows_updated > 0, loads.c.rows_deleted > 0)
    return _latest(ledger, site, loads.c.ended_at, loads.c.status.in_(["loaded", "verified"]), wrote)


def _latest(
    ledger: Ledger, site: PlanDatabase, instant: sa.ColumnElement[datetime], *conditions: sa.ColumnElement[bool]
) -> dict[str, datetime]:
    if not ledger.exists:
        return {}
    table_name = ledger.table(LOADS).c.table_name
    select = sa.select(table_name, sa.func.max(instant)).where(*conditions).group_by(table_name)
    in_time = sorted(ledger.session.fetch(select), key=lambda row: row[1])
    found = {name.casefold(): at for name, at in in_time}
    return {name: found[stored] for name, stored in _stored_names(ledger, site).items() if stored in found}
