"""Which run a resume continues, and which of its loads are kept."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from dwtools.core.errors import ConfigError, Error
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.loads import loads_since
from dwtools.ledger.parts import KEPT, UNSELECTED, Passed, read_passed
from dwtools.ledger.runs import (
    INCOMPLETE,
    RunEntry,
    Terms,
    is_alive,
    is_complete,
    lacking,
    open_runs,
    read_flag,
    read_run,
    settle_flag,
)
from dwtools.loading.drop_folder.folder import DropFolder
from dwtools.plans.databases import PlanDatabase
from dwtools.plans.entries import Settings
from dwtools.plans.pending_tables import stale_tables
from dwtools.plans.plan import Plan
from dwtools.plans.plan_table import PlanTable
from dwtools.plans.source_groups import not_of_one_instant
from dwtools.verdict.outcome import TableOutcome, outcomes_in, outcomes_of

NOTHING = "There is nothing to resume"
_HOW = ("group", "enabled", "split", "marts")  # fields that do not bear on a table's rows


class NothingToResumeError(Error):
    """The latest run, if there is one, left nothing undone."""


def run_to_resume(plan: Plan) -> str:
    """Return the plan's latest whole run if it is unfinished or needs attention, or else a later run of some tables.

    A plan that has never run under its name, as after a rename, continues the latest run of its tables.
    """
    with plan.sites[0].ledger() as ledger:
        names = plan.sites[0].recorded_names(ledger.session).values()
        tables = {name.casefold() for name in names}
        runs = open_runs(ledger, tables, plan.sites[0].terms) or open_runs(ledger, tables)
        if going := next((run for run in runs if is_alive(ledger, run)), None):
            raise ConfigError(f"The run {going.run_id} is still going. Let it end, or stop it, before you resume it.")
    for run in runs:
        if any(_is_undone(site, run.run_id) for site in plan.sites):
            return run.run_id
    if runs and stale_tables(plan.sites, plan.tables, plan.disabled):
        return runs[0].run_id
    if runs and any(_is_unsettled(site, runs[0].run_id, plan.disabled) for site in plan.sites):
        return runs[0].run_id
    for site in plan.sites if runs else ():
        _raise_flag(site)
    raise NothingToResumeError(NOTHING)


def _raise_flag(site: PlanDatabase) -> None:
    """Settle a flag that was lowered for tables which have since been loaded by hand."""
    with site.ledger() as ledger:
        is_down = read_flag(ledger) == INCOMPLETE
    if is_down:
        with site.ledger(write=True) as ledger:
            settle_flag(ledger)


def _is_undone(site: PlanDatabase, run_id: str) -> bool:
    try:
        with site.ledger() as ledger:
            if (run := read_run(ledger, run_id)) is None:
                return True
            return bool(lacking(ledger, run)) if Terms.of(run).is_part else not is_complete(ledger, run)
    except Error:
        if site.is_mart:
            return True
        raise


def _is_unsettled(site: PlanDatabase, run_id: str, disabled: Collection[str]) -> bool:
    """Return whether a table has needed attention in a run or since, or has been added or enabled after it."""
    with site.ledger() as ledger:
        if (run := read_run(ledger, run_id)) is None:
            return True
        names = site.recorded_names(ledger.session)
        planned = {stored.casefold() for name, stored in names.items() if name not in disabled}
        outcomes = {table.name.casefold(): table for table in outcomes_in(ledger, run)}
        since = outcomes_of(loads_since(ledger, run.first_load_id))
    if not Terms.of(run).is_part and planned - outcomes.keys():
        return True
    return any(found[name].needs_attention for found in (outcomes, since) for name in planned & found.keys())


def passed_on(plan: Plan, run_id: str) -> dict[str, Passed]:
    """The tables that the run loaded and verified, as the plan still has them, and those that it did not select."""
    found: dict[str, Passed] = {}
    for site in plan.sites:
        with suppress(*[Error] * site.is_mart), site.ledger() as ledger:  # the run will tell of a mart that is down
            if run := read_run(ledger, run_id):
                names = {name: stored.casefold() for name, stored in site.recorded_names(ledger.session).items()}
                found |= _passed_at(ledger, run, names, plan)
            elif not site.is_mart:
                raise ConfigError(f"{site.database.label} has no run {run_id!r} to resume. Set resume to true.")
    _drop_dependants(plan, found)
    while mixed := not_of_one_instant(plan, [name for name in found if found[name].reason == KEPT], found):
        found = {name: passed for name, passed in found.items() if name not in mixed}
        _drop_dependants(plan, found)
    return found


def _drop_dependants(plan: Plan, found: dict[str, Passed]) -> None:
    """Keep no table that comes after one that will load."""
    again: set[str] = set()
    stale = stale_tables(plan.sites, plan.tables, plan.disabled)
    for table in plan.tables:
        is_kept = table.name in found and found[table.name].reason == KEPT
        if is_kept and (table.name in stale or again.intersection((*table.after, *table.behind))):
            del found[table.name]
        if table.name not in found and table.name not in plan.left_out:
            again.add(table.name)


def _passed_at(ledger: Ledger, run: RunEntry, names: Mapping[str, str], plan: Plan) -> dict[str, Passed]:
    unselected = read_passed(ledger, run.run_id, UNSELECTED) if Terms.of(run).is_part else {}
    before = json.loads(run.plan or "{}")
    lacked = lacking(ledger, run)
    outcomes = {table.name.casefold(): table for table in outcomes_in(ledger, run)}
    since = outcomes_of(loads_since(ledger, run.first_load_id))
    found = {}
    for table in (table for table in plan.tables if table.name in names):
        outcome = outcomes.get(stored := names[table.name])
        if stored in unselected:
            found[table.name] = unselected[stored]
        elif outcome and _is_done(table, outcome, run) and not since.get(stored, outcome).needs_attention:  # noqa: SIM102
            if stored not in lacked and _entry(before, table) == _entry(plan.document, table):
                found[table.name] = Passed(KEPT, outcome.kept_from or run.run_id)
    return found


def _is_done(table: PlanTable, outcome: TableOutcome, run: RunEntry) -> bool:
    if outcome.needs_attention:  # its source may have been mended too
        return False
    if isinstance(table.source, DropFolder):  # one that was cut off between two files looks done
        return bool(outcome.kept_from or run.status == "finished")
    return outcome.check is not None or not table.verifies


def _entry(document: Mapping[str, Any], table: PlanTable) -> Any:
    fields = document.get("tables", {}).get(table.master or table.name)
    own = fields and {name: value for name, value in fields.items() if name not in _HOW}
    return own, [document.get(name) for name in Settings.model_fields]
