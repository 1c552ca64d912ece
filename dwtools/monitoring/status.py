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
from dwtools.monitoring.ledger_records import Records, read_records
from dwtools.monitoring.result import Status
from dwtools.monitoring.table_status import TableStatus, standing_of
from dwtools.monitoring.timeline import steps_of
from dwtools.plans.advice import advised, in_plan
from dwtools.plans.databases import PlanDatabase
from dwtools.plans.pending_tables import waiting_in
from dwtools.plans.plan import Plan, as_plan
from dwtools.plans.plan_table import PlanTable
from dwtools.tables import Database
from dwtools.verdict import commands
from dwtools.verdict.outcome import Mart
from dwtools.verdict.wording import about_other_plan

_WAIT = 5.0  # seconds, for a file that another process has open


def status(plan: Plan | str | os.PathLike[str] = DEFAULT_PLAN, runs: int = 30) -> Status:
    """Each table's freshness and last `runs` runs, the last run's timeline, and what is unusual. Nothing is written."""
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
    (home, *others) = plan.sites
    read: dict[PlanDatabase, Records] = {}
    down: dict[PlanDatabase, str] = {}
    for site in plan.sites:
        try:
            read[site] = _read(site, runs, at)
        except Error as error:
            if _is_being_loaded(site):
                down[site] = f"A run has {site.database.label} open, and no other process can read it until that ends"
            elif site.is_mart:
                down[site] = site.unreachable_message(error)
            else:
                raise
    records = {name: own for own in read.values() for name in own.tables}
    run = read[home].run if home in read else None
    entries = {name: own.tables[name].entries for name, own in records.items()}
    found, problems = _slots(plan, {site.database.address.place for site in down})
    waiting = waiting_in(list(read), plan.tables, plan.disabled)

    def standing(table: PlanTable) -> TableStatus:
        is_enabled = plan.left_out.get(table.name) != DISABLED
        own = records.get(table.name)
        if own is None:
            return TableStatus(table.name)
        found = standing_of(table, is_enabled, own, runs, at)
        if table.name in waiting.tables and not found.troubles:
            found = replace(found, troubles=("waits for a resume",))
        return advised(found, in_plan) if table.location.file else found

    return Status(
        warehouse=plan.warehouse.label,
        at=at,
        flag=read[home].flag if home in read else None,
        run=run,
        tables=tuple(map(standing, plan.tables)),
        timeline=steps_of(entries, run.run_id, at) if run else (),
        slots=tuple(found),
        problems=(*([down[home]] if home in down else []), *problems),
        marts=tuple(
            Mart(s.spelled, read[s].flag if s in read else None, down.get(s, ""), tuple(s.tables)) for s in others
        ),
        other_plans=tuple(
            about_other_plan(other, commands.retire(other, plan.rerun, environment())) for other in waiting.other_plans
        ),
    )


def _read(site: PlanDatabase, runs: int, at: datetime) -> Records:
    with Database(site.database.address, _WAIT).session() as session:
        return read_records(session, site, runs, at)


def _is_being_loaded(site: PlanDatabase) -> bool:
    """A file's locks can be asked without opening it."""
    if not site.database.address.path:
        return False
    with site.database.session() as session:
        locks = [lock_names.NIGHTLY_RUN, *(lock_names.table(table.name) for table in site.tables.values())]
        return any(map(session.is_locked, locks))


def _slots(plan: Plan, down: set[str]) -> tuple[list[tuple[str, Slot]], list[str]]:
    found = []
    problems = []
    for label, database in {t.database.label: t.database for t in plan.tables if t.database}.items():
        try:
            found += [(label, slot) for slot in slots(database)] if database.address.place not in down else []
        except Error as error:
            problems.append(f"Slots could not be listed. {error}")
    return found, problems
