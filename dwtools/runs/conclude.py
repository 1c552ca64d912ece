"""What a run's verdict takes from its plan: what still waits, and the syntax of its advice."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from dwtools.core.errors import Error
from dwtools.ledger.parts import DISABLED
from dwtools.ledger.runs import INCOMPLETE
from dwtools.plans.advice import advised, in_plan
from dwtools.plans.databases import PlanDatabase
from dwtools.plans.pending_tables import lower_flag, waiting_in
from dwtools.plans.plan import Plan
from dwtools.plans.plan_table import PlanTable
from dwtools.verdict.summary import RunSummary


def with_plan(summary: RunSummary, plan: Plan) -> RunSummary:
    """Return the verdict on a run of a plan, or of a part of it."""
    written = {table.name for table in plan.tables if table.location.file}
    tables = tuple(advised(table, in_plan) if table.name in written else table for table in summary.tables)
    return with_waiting(replace(summary, tables=tables), plan.sites, plan.tables, plan.disabled)


def with_waiting(
    summary: RunSummary, sites: Sequence[PlanDatabase], tables: Sequence[PlanTable] = (), disabled: Collection[str] = ()
) -> RunSummary:
    """Return the verdict with the tables that wait, apart from those of which it says that they did not load."""
    if summary.problem:  # it is not green, and the warehouse may be down
        return summary
    unreachable = {mart.name for mart in summary.marts if mart.problem}
    just_loaded = {table.name: table.is_changed for table in summary.tables}
    found = waiting_in([site for site in sites if site.spelled not in unreachable], tables, disabled, just_loaded)
    is_whole_run = summary.flag and all(why == DISABLED for _, why in summary.left_out)
    if is_whole_run and found.run_id != summary.run_id:  # a later one has begun, and answers for the plan
        return replace(summary, other_plans=found.other_plans)
    told = {table.name.casefold() for table in summary.tables if not table.loaded}
    waiting = tuple(name for name in found.tables if name.casefold() not in told)
    for site in sites:
        if site.tables.keys() & set(waiting):
            summary = _without_flag(summary, site, found.to_load.intersection(waiting))
    return replace(summary, waiting=waiting, other_plans=found.other_plans)


def _without_flag(summary: RunSummary, site: PlanDatabase, to_load: Collection[str]) -> RunSummary:
    """Lower the flag of a database in which a table waits."""
    with suppress(Error):  # the verdict says that tables wait
        if not lower_flag(site, to_load):
            return summary
        if site.is_mart:
            marts = (replace(mart, flag=INCOMPLETE) if mart.name == site.spelled else mart for mart in summary.marts)
            return replace(summary, marts=tuple(marts))
        return replace(summary, flag=summary.flag and INCOMPLETE)
    return summary
