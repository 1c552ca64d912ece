"""Which run a resume continues, and which of its loads are kept."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from dwtools.core.errors import ConfigError, Error
from dwtools.ledger.ledger import Ledger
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
from dwtools.verdict.from_ledger import outcomes_of_run, outcomes_since
from dwtools.verdict.outcome import TableOutcome

NOTHING = "There is nothing to resume"
_NOT_ABOUT_ROWS = ("group", "enabled", "split", "marts")  # fields of an entry


class NothingToResumeError(Error):
    """The latest run, if there is one, left nothing undone."""


def run_to_resume(plan: Plan) -> str:
    """Return the plan's latest whole run if it is unfinished or needs attention, or else a later run of some tables."""
    runs = _open_runs(plan)
    if not runs:
        raise NothingToResumeError(NOTHING)
    for run in runs:
        if any(_is_undone(database, run.run_id) for database in plan.databases):
            return run.run_id
    whole_run = runs[0].run_id
    if stale_tables(plan.databases, plan.tables, plan.disabled):
        return whole_run
    if any(_is_unsettled(database, whole_run, plan.disabled) for database in plan.databases):
        return whole_run
    for database in plan.databases:
        _raise_flag(database)
    raise NothingToResumeError(NOTHING)


def _open_runs(plan: Plan) -> Sequence[RunEntry]:
    """Return the plan's latest whole run, and then any later runs of some tables. Refuse if one is still going.

    A plan that has never run under its name, as after a rename, continues the latest run of its tables.
    """
    warehouse = plan.databases[0]
    with warehouse.ledger() as ledger:
        tables = set(warehouse.folded_names(ledger.session).values())
        runs = open_runs(ledger, tables, warehouse.terms) or open_runs(ledger, tables)
        for run in runs:
            if is_alive(ledger, run):
                raise ConfigError(f"The run {run.run_id} is still going. Let it end, or stop it, before you resume it.")
    return runs


def _raise_flag(database: PlanDatabase) -> None:
    """Settle a flag that was lowered for tables which have since been loaded by hand."""
    with database.ledger() as ledger:
        is_down = read_flag(ledger) == INCOMPLETE
    if is_down:
        with database.ledger(write=True) as ledger:
            settle_flag(ledger)


def _is_undone(database: PlanDatabase, run_id: str) -> bool:
    """Return whether a run left work undone in a database. In a mart that cannot be read, it is taken to have."""
    try:
        with database.ledger() as ledger:
            run = read_run(ledger, run_id)
            if run is None:
                return True
            if Terms.of(run).is_part:
                return bool(lacking(ledger, run))
            return not is_complete(ledger, run)
    except Error:
        if database.is_mart:
            return True
        raise


def _is_unsettled(database: PlanDatabase, run_id: str, disabled: Collection[str]) -> bool:
    """Return whether a table has needed attention in a run or since, or has been added or enabled after it."""
    with database.ledger() as ledger:
        run = read_run(ledger, run_id)
        if run is None:
            return True
        names = database.folded_names(ledger.session)
        in_run = _outcomes_by_name(ledger, run)
        since = outcomes_since(ledger, run)
    planned = {stored for name, stored in names.items() if name not in disabled}
    if not Terms.of(run).is_part and planned - in_run.keys():
        return True
    return any(outcomes[name].needs_attention for outcomes in (in_run, since) for name in planned & outcomes.keys())


def _outcomes_by_name(ledger: Ledger, run: RunEntry) -> dict[str, TableOutcome]:
    return {table.name.casefold(): table for table in outcomes_of_run(ledger, run)}


def passed_on(plan: Plan, run_id: str) -> dict[str, Passed]:
    """Return the tables that a resume of this run does not load.

    Those are the ones that it loaded and verified, as the plan still has them, and the ones that it did not select.
    """
    passed: dict[str, Passed] = {}
    for database in plan.databases:
        try:
            passed |= _passed_in(database, run_id, plan)
        except Error:
            if not database.is_mart:  # the run will tell of a mart that is down
                raise
    while True:
        passed = _without_dependants(plan, passed)
        kept = [name for name in passed if passed[name].reason == KEPT]
        mixed = not_of_one_instant(plan, kept, passed)
        if not mixed:
            return passed
        passed = {name: each for name, each in passed.items() if name not in mixed}


def _without_dependants(plan: Plan, passed: Mapping[str, Passed]) -> dict[str, Passed]:
    """Keep no table that is stale, or that comes after one that will load."""
    remaining = dict(passed)
    will_load: set[str] = set()
    stale = stale_tables(plan.databases, plan.tables, plan.disabled)
    for table in plan.tables:
        is_kept = table.name in remaining and remaining[table.name].reason == KEPT
        if is_kept and (table.name in stale or will_load.intersection((*table.after, *table.behind))):
            del remaining[table.name]
        if table.name not in remaining and table.name not in plan.left_out:
            will_load.add(table.name)
    return remaining


def _passed_in(database: PlanDatabase, run_id: str, plan: Plan) -> dict[str, Passed]:
    """Return the tables of one database that the run finished with, or did not select."""
    with database.ledger() as ledger:
        run = read_run(ledger, run_id)
        if run is None and database.is_mart:
            return {}
        if run is None:
            raise ConfigError(f"{database.database.label} has no run {run_id!r} to resume. Set resume to true.")
        names = database.folded_names(ledger.session)
        unselected = read_passed(ledger, run.run_id, UNSELECTED) if Terms.of(run).is_part else {}
        lacked = lacking(ledger, run)
        in_run = _outcomes_by_name(ledger, run)
        since = outcomes_since(ledger, run)
    plan_then = json.loads(run.plan or "{}")
    passed = {}
    for table in plan.tables:
        if table.name not in names:
            continue
        stored = names[table.name]
        if stored in unselected:
            passed[table.name] = unselected[stored]
            continue
        outcome = in_run.get(stored)
        if outcome is None or not _is_done(table, outcome, run):
            continue
        if since.get(stored, outcome).needs_attention or stored in lacked:
            continue
        if _definition(plan_then, table) == _definition(plan.document, table):
            passed[table.name] = Passed(KEPT, outcome.kept_from or run.run_id)
    return passed


def _is_done(table: PlanTable, outcome: TableOutcome, run: RunEntry) -> bool:
    if outcome.needs_attention:  # its source may have been fixed too
        return False
    if isinstance(table.source, DropFolder):  # one that was cut off between two files looks done
        return bool(outcome.kept_from or run.status == "finished")
    return outcome.check is not None or not table.verifies


def _definition(document: Mapping[str, Any], table: PlanTable) -> Any:
    """Return all that a plan says which bears on a table's rows: the fields of its entry, and the plan's settings."""
    fields = document.get("tables", {}).get(table.master or table.name)
    if fields:
        fields = {name: value for name, value in fields.items() if name not in _NOT_ABOUT_ROWS}
    return fields, [document.get(name) for name in Settings.model_fields]
