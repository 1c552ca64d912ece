"""What keeps a plan's databases from being complete, beyond the tables that a run worked on."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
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
from dwtools.plans.databases import PlanDatabase, briefly
from dwtools.plans.orphans import behind_their_relatives
from dwtools.plans.plan_table import PlanTable
from dwtools.tables import Database
from dwtools.verdict.outcome import OtherPlan


@dataclass(frozen=True)
class Waiting:
    tables: tuple[str, ...]  # the plan's own that its latest whole run lacks, or that are older than what they read
    other_plans: tuple[OtherPlan, ...]  # those that are incomplete
    run_id: str | None = None  # of the plan's latest whole run
    to_load: frozenset[str] = frozenset()  # those that wait even if no table before them in their database changes


@dataclass
class _LedgerFindings:
    """What the ledgers of a plan's databases show."""

    lacking: set[str] = field(default_factory=set)  # the plan's tables that its latest whole run lacks
    other_plans: dict[str, OtherPlan] = field(default_factory=dict)  # the incomplete ones, by their run's id
    latest: RunEntry | None = None  # the plan's latest whole run in the warehouse


def waiting_in(
    databases: Sequence[PlanDatabase],
    tables: Sequence[PlanTable],
    disabled: Collection[str] = (),
    just_loaded: Mapping[str, bool] = {},
) -> Waiting:
    """Return the tables and the other plans that the databases wait for. While a whole run is going, there are none.

    `just_loaded` says of each table that the caller has worked on whether it changed. In a database that cannot be
    read, a table is taken to wait if what it reads has changed just now, or since the latest whole run.
    """
    findings = _read_ledgers(databases)
    if findings is None:
        return Waiting((), ())
    latest = findings.latest
    behind = set(findings.lacking)
    if latest:
        behind |= stale_tables(databases, tables, disabled, just_loaded, latest.ended_at or latest.started_at)
    waiting, to_load = _with_dependents(behind - set(disabled), tables, disabled)

    names = [table.name for table in tables]
    names += [name for database in databases for name in database.tables]
    return Waiting(
        tables=tuple(name for name in dict.fromkeys(names) if name in waiting),
        other_plans=tuple(findings.other_plans.values()),
        run_id=latest.run_id if latest else None,
        to_load=frozenset(to_load),
    )


def _read_ledgers(databases: Sequence[PlanDatabase]) -> _LedgerFindings | None:
    """Return what those ledgers show that can be read, or None if a whole run of the plan is going."""
    findings = _LedgerFindings()
    for database in databases:
        with suppress(Error), _ledger(database) as ledger:
            names = _stored_names(ledger, database)
            own = standing_run(ledger, database.terms, names.values())
            if own and is_alive(ledger, own):
                return None
            for run in standing_runs(ledger):
                if run != own and not is_alive(ledger, run) and not is_complete(ledger, run):
                    findings.other_plans[run.run_id] = OtherPlan(plan_of(run), run.run_id)
            lacked = lacking(ledger, own) if own else set()
            findings.lacking |= {name for name, stored in names.items() if stored in lacked}
            if not database.is_mart:
                findings.latest = own
            elif findings.latest:
                findings.lacking |= _missed_by_mart(ledger, database, findings.latest)
    return findings


def _missed_by_mart(ledger: Ledger, mart: PlanDatabase, run: RunEntry) -> set[str]:
    """Return a mart's tables that have not loaded since a run began, if that run could not reach the mart."""
    if read_run(ledger, run.run_id) is not None:
        return set()
    loaded = _last_loads(ledger, mart)
    return {name for name in mart.tables if loaded.get(name, datetime.min) < run.started_at}


def _with_dependents(
    behind: set[str], tables: Sequence[PlanTable], disabled: Collection[str]
) -> tuple[set[str], set[str]]:
    """Return the tables that are behind or need one that is, and those of them that are `Waiting.to_load`."""
    waiting = set(behind)
    to_load = set(behind)
    database_of = {table.name: table.target.database for table in tables}
    for table in tables:  # each comes after those that it needs
        causes = waiting.intersection(table.after)
        if causes and table.name not in disabled:
            waiting.add(table.name)
            if any(database_of[name] != table.target.database for name in causes):
                to_load.add(table.name)
    return waiting, to_load


def lower_flag(database: PlanDatabase, to_load: Collection[str]) -> bool:
    """Keep a database's flag down until some tables have loaded. Return whether it was up.

    Its own ledger shows no orphan, and no other database, so another plan's run would raise it again.
    """
    with database.ledger() as ledger:
        was_up = read_flag(ledger) == COMPLETE
        names = _stored_names(ledger, database)
        run = standing_run(ledger, database.terms, names.values())
        if run is None:
            return False
        unrecorded = {names[name] for name in to_load if name in names} - lacking(ledger, run)
    if unrecorded or was_up:
        with database.ledger(write=True) as ledger:
            withhold_flag(ledger, run, sorted(unrecorded))
    return was_up


def stale_tables(
    databases: Sequence[PlanDatabase],
    tables: Sequence[PlanTable],
    disabled: Collection[str],
    just_loaded: Mapping[str, bool] = {},
    last_run: datetime = datetime.max,
) -> set[str]:
    """Return the tables that have loaded, and yet must load again, for a reason that their own ledger does not show."""
    enabled = [table for table in tables if table.name not in disabled]
    stale = _stale_across(databases, tables, just_loaded, last_run)
    stale |= behind_their_relatives(enabled)
    return stale.difference(disabled)


def _stale_across(
    databases: Sequence[PlanDatabase], tables: Sequence[PlanTable], just_loaded: Mapping[str, bool], last_run: datetime
) -> set[str]:
    """Return the tables that read one in another database, which has changed since. No one ledger can tell that."""
    database_of = {name: database for database in databases for name in database.tables}
    pairs = []
    for table in tables:
        pairs += [(table.name, read) for read in _reads(table) if database_of.get(read) != database_of.get(table.name)]
    if not pairs:
        return set()
    loaded: dict[str, datetime] = {}
    changed: dict[str, datetime] = {}
    readable: set[str] = set()
    for database in databases:
        with suppress(Error), _ledger(database) as ledger:
            loaded |= _last_loads(ledger, database)
            changed |= _last_changes(ledger, database)
            readable.update(database.tables)
    has_changed = {name.casefold(): is_changed for name, is_changed in just_loaded.items()}

    def is_stale(name: str, read: str) -> bool:
        if not {name, read} <= readable:
            is_changed = has_changed.get(read.casefold(), False) or changed.get(read, datetime.min) > last_run
            return is_changed and name.casefold() not in has_changed
        return name in loaded and read in changed and loaded[name] < changed[read]

    return {name for name, read in pairs if is_stale(name, read)}


def _reads(table: PlanTable) -> tuple[str, ...]:
    """Return the tables that it needs, and those that a view which it reads in another database may be made from."""
    if not table.unplanned:
        return table.after
    read = {source.database for source in table.inputs if table.planned.has(source.database)}
    others = (database for database in read if database.address.place != table.identity[0])
    if any(_may_read_a_view(table, database) for database in others):
        return (*table.after, *table.behind)
    return table.after


def _may_read_a_view(table: PlanTable, database: Database) -> bool:
    with suppress(Error), briefly(database).session() as session:
        return table.reads_a_view(session)
    return True


@contextmanager
def _ledger(loaded: PlanDatabase) -> Iterator[Ledger]:
    """Open a ledger to read it, without waiting long for a mart."""
    database = briefly(loaded.database) if loaded.is_mart else loaded.database
    with database.session() as session:
        yield Ledger.open(session)


def _stored_names(ledger: Ledger, database: PlanDatabase) -> dict[str, str]:
    return {name: stored.casefold() for name, stored in database.recorded_names(ledger.session).items()}


def _last_loads(ledger: Ledger, database: PlanDatabase) -> dict[str, datetime]:
    """Return when each table last set out to read its source, with success."""
    loads = ledger.table(LOADS)
    return _latest(ledger, database, loads.c.started_at, loads.c.status == "loaded", loads.c.load_mode != "interval")


def _last_changes(ledger: Ledger, database: PlanDatabase) -> dict[str, datetime]:
    """Return when a load or a repair last wrote to each table."""
    loads = ledger.table(LOADS)
    wrote = sa.or_(loads.c.rows_inserted > 0, loads.c.rows_updated > 0, loads.c.rows_deleted > 0)
    return _latest(ledger, database, loads.c.ended_at, loads.c.status.in_(["loaded", "verified"]), wrote)


def _latest(
    ledger: Ledger, database: PlanDatabase, instant: sa.ColumnElement[datetime], *conditions: sa.ColumnElement[bool]
) -> dict[str, datetime]:
    if not ledger.exists:
        return {}
    table_name = ledger.table(LOADS).c.table_name
    select = sa.select(table_name, sa.func.max(instant)).where(*conditions).group_by(table_name)
    in_time = sorted(ledger.session.fetch(select), key=lambda row: row[1])
    found = {name.casefold(): at for name, at in in_time}
    return {name: found[stored] for name, stored in _stored_names(ledger, database).items() if stored in found}
