"""`dw.promotion`: what a plan would do in another environment, found by running it on a private copy."""

import json
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from dwtools.config.connections import in_environment, refuse_shared
from dwtools.config.project import DEFAULT_PLAN, project_of, shown, within
from dwtools.core.errors import ConfigError, EngineError, Error, HaltError, OwnershipError
from dwtools.core.names import find, is_ours
from dwtools.core.notes import Note
from dwtools.dialects import Query
from dwtools.environments.dry_run import DryRun, rehearsal_of
from dwtools.environments.forecast import Forecast, Promotion, Status, differences
from dwtools.ledger.runs import FILE, RunEntry
from dwtools.loading.drop_folder.folder import DropFolder
from dwtools.loading.result import LoadResult
from dwtools.plans.environment_check import last_run, refuse_other_environment
from dwtools.plans.order import tables_in
from dwtools.plans.plan import Plan, read_plan
from dwtools.plans.plan_table import PlanTable
from dwtools.tables.database import Database, locate


def promotion(plan: Plan | str | os.PathLike[str] = DEFAULT_PLAN, *, to: str) -> Promotion:
    """What running a plan in the environment `to` would change. It writes nothing there, nor in any source."""
    if isinstance(plan, Plan):
        with within(plan.project):
            return _promotion(plan, to)
    project = project_of(plan)
    with within(project.folder):
        return _promotion(shown(project.plan), to)


def _promotion(plan: Plan | str, to: str) -> Promotion:
    with in_environment(to):
        plan = _read_again(plan) if isinstance(plan, Plan) else read_plan(plan)
        for site in plan.sites:
            refuse_shared(site.spelled)
        with rehearsal_of(plan) as rehearsal:
            last, problems, done = _prepare(plan, rehearsal)
            done |= {name: Forecast(name, "disabled") for name in plan.left_out}
            for table in (table for table in plan.tables if table.name not in done):
                done[table.name] = _forecast(table, rehearsal, done)
    before = json.loads(last.plan or "") if last else {"tables": {}}
    after = dict(plan.document)
    before.pop(FILE, None)
    old = before.pop("tables")
    new = after.pop("tables")
    forecasts = (replace(done[t.name], entry=_entry_changes(t.name, old, new) if last else ()) for t in plan.tables)
    return Promotion(
        to,
        tuple(forecasts),
        tuple(name for name in old if not find(name, new)),
        tuple(differences(before, after)) if last else (),
        f"run {last.run_id}" + f", at commit {last.git_commit}" * bool(last.git_commit) if last else None,
        tuple(problems),
        _notes(plan, rehearsal),
    )


def _read_again(plan: Plan) -> Plan:
    """Its connections are those of the environment that it was read in."""
    if plan.rerun is None:
        raise ConfigError("Only a plan in a file can be promoted. Write it to one, and give its path.")
    given = dict(zip(plan.rerun[::2], plan.rerun[1::2], strict=True))
    return read_plan(given.get("plan", DEFAULT_PLAN), warehouse=given.get("warehouse"))


def _prepare(plan: Plan, rehearsal: DryRun) -> tuple[RunEntry | None, list[str], dict[str, Forecast]]:
    """Copy each database. Gives the last run, why this one would be refused, and the tables of unreachable marts."""
    last = None
    problems = []
    failed = dict[str, Forecast]()
    for site in plan.sites:
        if (path := site.database.address.path) and not path.exists():
            rehearsal.copy(site, None)
            continue
        try:
            with site.ledger() as ledger:
                rehearsal.copy(site, ledger)
                last = last if site.is_mart else last_run(ledger, plan.file) or last_run(ledger)
                try:
                    refuse_other_environment(ledger)
                except ConfigError as error:
                    problems.append(str(error))
        except Error as error:
            if not site.is_mart:
                raise
            failed |= {n: Forecast(n, "fails", notes=(f"Its mart could not be read. {error}",)) for n in site.tables}
    return last, problems, failed


def _forecast(table: PlanTable, rehearsal: DryRun, done: dict[str, Forecast]) -> Forecast:
    needed = [done[name] for name in table.after]
    if causes := [other.name for other in needed if other.is_stopped and other.status != "unknown"]:
        return Forecast(table.name, "skipped", notes=(f"{', '.join(causes)} would not load.",))
    if causes := [other.name for other in needed if other.is_stopped]:
        return Forecast(table.name, "unknown", notes=(f"It needs {', '.join(causes)}, which could not be tried.",))
    origin = table.origin
    if origin and isinstance(origin.relation, Query) and origin.database.address.place in rehearsal.foreign:
        found = _of_query(table, origin.database, origin.relation, rehearsal)
    else:
        found = _try(table, rehearsal.table(table), rehearsal)
    if causes := [other.name for other in needed if other.approximate]:
        return _approximate(found, f"Its counts are approximate, like those of {', '.join(causes)}.")
    return found


def _of_query(table: PlanTable, database: Database, query: Query, rehearsal: DryRun) -> Forecast:
    """Its engine is not the copy's, and the two differ in what they accept and in what they compute."""
    try:
        is_real = rehearsal.is_as_copied(database, query)
        is_checked = is_real or rehearsal.check_sql(database, query)
    except Error as error:
        return Forecast(table.name, "fails", notes=(str(error),))
    found = _try(table, rehearsal.table(table, is_real), rehearsal, is_translated=not is_real)
    if not is_real and found.status != "unknown":
        found = _approximate(found, "Its counts are approximate: its inputs would change, so it ran in another engine.")
    unchecked = (f"Its SQL was not checked by {database.label}, which lacks some of its inputs.",) * (not is_checked)
    return replace(found, notes=(*found.notes, *unchecked))


def _approximate(forecast: Forecast, note: str) -> Forecast:
    return forecast if forecast.approximate else replace(forecast, approximate=True, notes=(*forecast.notes, note))


def _try(table: PlanTable, tried: PlanTable, rehearsal: DryRun, is_translated: bool = False) -> Forecast:
    try:
        return _run(tried, _views_read(table, rehearsal))
    except Error as error:
        status: Status = "halts" if isinstance(error, HaltError) else "fails"
        failed = Forecast(table.name, status, notes=(str(error),))
        if isinstance(error, OwnershipError):
            return _dry(tried, replace(failed, status="needs adopt"), "The counts are with adopt.", adopt=True)
        if isinstance(error, EngineError) and is_translated:  # the copy's engine may be what is at fault
            said = "Its query did not run on the copy. The counts are against today's inputs, and without a repair."
            return _dry(table, Forecast(table.name, "unknown"), said)
        return failed


def _run(table: PlanTable, notes: list[str]) -> Forecast:
    is_new = _columns(table) is None
    result = table.try_load(None)  # which writes no log file
    counts = _counts(result)
    own_notes = [note for note in result.notes if note.code == "restated" or not isinstance(table.source, DropFolder)]
    said = _as_planned(own_notes)
    result = result.as_planned()
    said += [screen.finding for screen in result.screens if screen.status in ("failed", "could not run")]
    attention = list(result.attention)
    attention += [note for note in result.notes if note.code == "review"]
    if any(screen.status == "could not run" for screen in result.screens):
        attention.append("A screen could not run.")
    status: Status | None = None
    try:
        # A drop folder's files are verified one by one, as they load.
        if (check := table.try_verify(None) if table.verifies else None) and check.repaired:
            found = {"inserted": check.found.added, "updated": check.found.changed, "deleted": check.found.removed}
            counts |= {name: counts[name] + count for name, count in found.items()}
            said += [f"Its verification would repair {check.repaired:,} of these.", *_as_planned(check.notes)]
        counts["held"] = max(counts["held"], check.held if check else 0)
        attention += check.attention if check else []
    except Error as error:
        said.append(f"It would load, but its verification would stop. {error}")
        status = "unrepaired"
    columns = [str(change) for change in result.schema_changes if change.change in ("added", "widened")]
    said += [str(change) for change in result.schema_changes if change.change not in ("added", "widened")]
    columns = [f"Columns: {', '.join(made)}"] if is_new and (made := _columns(table)) else columns
    is_changed = columns or counts["inserted"] or counts["updated"] or counts["deleted"]
    status = status or ("new" if is_new else "changed" if is_changed else "unchanged")
    return Forecast(
        table.name,
        status,
        **counts,
        columns=tuple(columns),
        notes=tuple(dict.fromkeys(said + notes)),
        attention=tuple(dict.fromkeys(attention)),
    )


def _as_planned(notes: Iterable[Note]) -> list[str]:
    """Return what a load would note, apart from what would need attention."""
    return [note.as_planned() for note in notes if note.code not in ("attention", "review")]


def _dry(table: PlanTable, forecast: Forecast, note: str, **options: Any) -> Forecast:
    """With the counts of a dry run, if that gives any."""
    try:
        result = replace(table, options=table.options.model_copy(update={"dry_run": True, **options})).try_load(None)
    except Error as error:
        return replace(forecast, notes=(*forecast.notes, f"A dry run gave no counts. {error}"))
    columns = tuple(map(str, result.schema_changes))
    return replace(forecast, **_counts(result), columns=columns, notes=(*forecast.notes, note))


def _counts(result: LoadResult) -> dict[str, Any]:
    counts = {name: getattr(result, name) for name in ("inserted", "updated", "deleted")}
    return counts | {"held": result.held + result.rejected}


def _columns(table: PlanTable) -> list[str] | None:
    """None if the table does not exist."""
    with table.target.database.session() as session:
        assert not isinstance(table.target.relation, Query)
        name, exists = locate(session, table.target.relation)
        return [f"{c.name} {c.type}" for c in session.describe(name).columns if not is_ours(c.name)] if exists else None


def _views_read(table: PlanTable, rehearsal: DryRun) -> list[str]:
    if not table.origin or not (views := rehearsal.views.get(table.origin.database.address.place)):
        return []
    relation = table.origin.relation
    read = tables_in(relation.sql, table.origin.database) if isinstance(relation, Query) else [relation]
    stale = (name for name in read if name and name.name.casefold() in views)
    return [f"The counts are against the view {name} as it is today." for name in stale]


def _entry_changes(name: str, old: dict[str, Any], new: dict[str, Any]) -> tuple[str, ...]:
    if name not in new:  # a replica, whose original's entry says so
        return ()
    known = find(name, old)
    return tuple(differences(old[known], new[name])) if known else ("It is new to the plan.",)


def _notes(plan: Plan, rehearsal: DryRun) -> tuple[str, ...]:
    notes = [
        f"{site.spelled} was tried as a copy in another engine, so its own constraints and limits were not."
        for site in plan.sites
        if site.database.address.place in rehearsal.foreign
    ]
    folders = dict.fromkeys(table.source.label for table in plan.tables if isinstance(table.source, DropFolder))
    return (*notes, *(f"Whichever environment runs first in this project takes the files of {f}." for f in folders))
