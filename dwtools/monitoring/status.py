"""`dwtools status`: how a plan's tables stand and have fared, and what its sources are keeping for it."""

import os
from dataclasses import replace
from datetime import datetime

from dwtools.capture.log import slots
from dwtools.config.connections import environment
from dwtools.config.project import DEFAULT_PLAN, within
from dwtools.core import lock_names
from dwtools.core.errors import ConfigError, Error
from dwtools.dialects.logs import Slot
from dwtools.ledger.ledger import now
from dwtools.ledger.parts import DISABLED
from dwtools.monitoring.ledger_records import LedgerRecords, read_records
from dwtools.monitoring.result import Status
from dwtools.monitoring.table_status import TableStatus, status_of
from dwtools.monitoring.timeline import steps_of
from dwtools.plans.advice import advised, in_plan
from dwtools.plans.databases import PlanDatabase
from dwtools.plans.pending_tables import Waiting, waiting_in
from dwtools.plans.plan import Plan, as_plan
from dwtools.plans.plan_table import PlanTable
from dwtools.tables import Database
from dwtools.verdict import commands
from dwtools.verdict.outcome import Mart
from dwtools.verdict.wording import about_other_plan

_WAIT = 5.0  # seconds, for a file that another process has open


def status(plan: Plan | str | os.PathLike[str] = DEFAULT_PLAN, runs: int = 30) -> Status:
    """Return each table's freshness and last `runs` runs, the last run's timeline, and what is unusual.

    Nothing is written.
    """
    if isinstance(runs, bool) or not isinstance(runs, int) or runs < 1:
        raise ConfigError(
            f"runs= is how many runs to show, and cannot be {runs!r}. Give a whole number from 1.",
            option="runs",
            value=runs,
        )
    plan = as_plan(plan)
    with within(plan.project):
        return _status(plan, runs)


def _status(plan: Plan, runs: int) -> Status:
    at = now()
    warehouse, *marts = plan.databases
    read, unreadable = _read_ledgers(plan, runs, at)
    slots_found, problems = _slots(plan, {database.place for database in unreadable})
    if warehouse in unreadable:
        problems.insert(0, unreadable[warehouse])
    waiting = waiting_in(list(read), plan.tables, plan.disabled)

    ledger_of = {name: records for records in read.values() for name in records.tables}
    tables = [_table_status(plan, table, ledger_of.get(table.name), waiting, runs, at) for table in plan.tables]
    entries = {name: records.tables[name].entries for name, records in ledger_of.items()}
    flags = {database: records.flag for database, records in read.items()}
    run = read[warehouse].run if warehouse in read else None
    return Status(
        warehouse=plan.warehouse.label,
        at=at,
        flag=flags.get(warehouse),
        run=run,
        tables=tuple(tables),
        timeline=steps_of(entries, run.run_id, at) if run else (),
        slots=tuple(slots_found),
        problems=tuple(problems),
        marts=tuple(
            Mart(mart.spelled, flags.get(mart), unreadable.get(mart, ""), tuple(mart.tables)) for mart in marts
        ),
        other_plans=tuple(
            about_other_plan(other, commands.retire(other, plan.rerun, environment())) for other in waiting.other_plans
        ),
    )


def _read_ledgers(
    plan: Plan, runs: int, at: datetime
) -> tuple[dict[PlanDatabase, LedgerRecords], dict[PlanDatabase, str]]:
    """Return the records of each database that can be read, and the reason for each that cannot.

    A warehouse that cannot be read is an error, unless a run has its file open.
    """
    read = {}
    unreadable = {}
    for database in plan.databases:
        try:
            read[database] = _read_ledger(database, runs, at)
        except Error as error:
            if _is_being_loaded(database):
                label = database.database.label
                unreadable[database] = f"A run has {label} open, and no other process can read it until that ends"
            elif database.is_mart:
                unreadable[database] = database.unreachable_message(error)
            else:
                raise
    return read, unreadable


def _read_ledger(plan_database: PlanDatabase, runs: int, at: datetime) -> LedgerRecords:
    with Database(plan_database.database.address, _WAIT).session() as session:
        return read_records(session, plan_database, runs, at)


def _is_being_loaded(plan_database: PlanDatabase) -> bool:
    """Return whether a run or a load holds a database file. A file's locks can be asked without opening it."""
    if not plan_database.database.address.path:
        return False
    with plan_database.database.session() as session:
        locks = [lock_names.NIGHTLY_RUN, *(lock_names.table(table.name) for table in plan_database.tables.values())]
        return any(map(session.is_locked, locks))


def _table_status(
    plan: Plan, table: PlanTable, records: LedgerRecords | None, waiting: Waiting, runs: int, at: datetime
) -> TableStatus:
    if records is None:  # its ledger could not be read
        return TableStatus(table.name)
    is_enabled = plan.left_out.get(table.name) != DISABLED
    found = status_of(table, is_enabled, records, runs, at)
    if table.name in waiting.tables and not found.troubles:
        found = replace(found, troubles=("waits for a resume",))
    return advised(found, in_plan) if table.location.file else found


def _slots(plan: Plan, unreadable_places: set[str]) -> tuple[list[tuple[str, Slot]], list[str]]:
    """Return the sources' replication slots, each with its source's label, and a problem for each source that fails."""
    found = []
    problems = []
    sources = {table.database.label: table.database for table in plan.tables if table.database}
    for label, source in sources.items():
        if source.address.place in unreadable_places:
            continue
        try:
            found += [(label, slot) for slot in slots(source)]
        except Error as error:
            problems.append(f"Slots could not be listed. {error}")
    return found, problems
