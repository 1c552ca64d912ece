"""`dw.promotion`: what a plan would do in another environment, found by running it on a private copy."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from dwtools.config.connections import in_environment, refuse_shared
from dwtools.config.project import DEFAULT_PLAN, project_of, shown, within
from dwtools.core.errors import ConfigError, EngineError, Error, HaltError, OwnershipError
from dwtools.core.names import find, is_ours
from dwtools.core.notes import Note
from dwtools.dialects import Query
from dwtools.environments.dry_run import DryRun, dry_run_of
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
    """Return what running a plan in the environment `to` would change. It writes nothing there, nor in any source."""
    if isinstance(plan, Plan):
        with within(plan.project):
            return _promotion(plan, to)
    project = project_of(plan)
    with within(project.folder):
        return _promotion(shown(project.plan), to)


def _promotion(plan: Plan | str, to: str) -> Promotion:
    with in_environment(to):
        plan = _read_again(plan) if isinstance(plan, Plan) else read_plan(plan)
        for database in plan.databases:
            refuse_shared(database.spelled)
        with dry_run_of(plan) as dry_run:
            last, problems, forecasts = _copy_databases(plan, dry_run)
            forecasts |= {name: Forecast(name, "disabled") for name in plan.left_out}
            for table in plan.tables:
                if table.name not in forecasts:
                    forecasts[table.name] = _forecast(table, dry_run, forecasts)
    found = Promotion(
        environment=to,
        forecasts=tuple(forecasts[table.name] for table in plan.tables),
        dropped=(),
        settings=(),
        last_run=None,
        problems=tuple(problems),
        notes=_notes(plan, dry_run),
    )
    return _compared_with_last_run(found, plan, last) if last else found


def _compared_with_last_run(found: Promotion, plan: Plan, last: RunEntry) -> Promotion:
    """Add how the plan differs from the one that last ran in the environment."""
    old_settings = json.loads(last.plan or "")
    old_settings.pop(FILE, None)
    old_entries = old_settings.pop("tables")
    new_settings = dict(plan.document)
    new_entries = new_settings.pop("tables")
    forecasts = [replace(each, entry=_entry_changes(each.name, old_entries, new_entries)) for each in found.forecasts]
    commit = f", at commit {last.git_commit}" if last.git_commit else ""
    return replace(
        found,
        forecasts=tuple(forecasts),
        dropped=tuple(name for name in old_entries if not find(name, new_entries)),
        settings=tuple(differences(old_settings, new_settings)),
        last_run=f"run {last.run_id}{commit}",
    )


def _read_again(plan: Plan) -> Plan:
    """Read a plan's file again, since a `Plan` has the connections of the environment that it was read in."""
    if plan.rerun is None:
        raise ConfigError("Only a plan in a file can be promoted. Write it to one, and give its path.")
    given = dict(zip(plan.rerun[::2], plan.rerun[1::2], strict=True))
    return read_plan(given.get("plan", DEFAULT_PLAN), warehouse=given.get("warehouse"))


def _copy_databases(plan: Plan, dry_run: DryRun) -> tuple[RunEntry | None, list[str], dict[str, Forecast]]:
    """Copy each database. Return the last run, why this one would be refused, and the tables of unreachable marts."""
    last = None
    problems = []
    failed: dict[str, Forecast] = {}
    for database in plan.databases:
        path = database.database.address.path
        if path and not path.exists():
            dry_run.copy(database, None)
            continue
        try:
            with database.ledger() as ledger:
                dry_run.copy(database, ledger)
                if not database.is_mart:
                    last = last_run(ledger, plan.file) or last_run(ledger)
                try:
                    refuse_other_environment(ledger)
                except ConfigError as error:
                    problems.append(str(error))
        except Error as error:
            if not database.is_mart:
                raise
            note = f"Its mart could not be read. {error}"
            failed |= {name: Forecast(name, "fails", notes=(note,)) for name in database.tables}
    return last, problems, failed


def _forecast(table: PlanTable, dry_run: DryRun, earlier: dict[str, Forecast]) -> Forecast:
    """Return what would become of a table, given the forecasts of those before it."""
    needed = [earlier[name] for name in table.after]
    if causes := [other.name for other in needed if other.is_stopped and other.status != "unknown"]:
        return Forecast(table.name, "skipped", notes=(f"{', '.join(causes)} would not load.",))
    if causes := [other.name for other in needed if other.is_stopped]:
        return Forecast(table.name, "unknown", notes=(f"It needs {', '.join(causes)}, which could not be tried.",))
    origin = table.origin
    if origin and isinstance(origin.relation, Query) and origin.database.address.place in dry_run.foreign:
        found = _forecast_query(table, origin.database, origin.relation, dry_run)
    else:
        found = _try_on_copy(table, dry_run.table(table), dry_run)
    if causes := [other.name for other in needed if other.approximate]:
        return _approximate(found, f"Its counts are approximate, like those of {', '.join(causes)}.")
    return found


def _forecast_query(table: PlanTable, database: Database, query: Query, dry_run: DryRun) -> Forecast:
    """Forecast a query whose engine is not the copy's. The two differ in what they accept and in what they compute."""
    try:
        is_real = dry_run.is_as_copied(database, query)
        is_checked = is_real or dry_run.check_sql(database, query)
    except Error as error:
        return Forecast(table.name, "fails", notes=(str(error),))
    found = _try_on_copy(table, dry_run.table(table, real_source=is_real), dry_run, is_translated=not is_real)
    if not is_real and found.status != "unknown":
        found = _approximate(found, "Its counts are approximate: its inputs would change, so it ran in another engine.")
    if not is_checked:
        note = f"Its SQL was not checked by {database.label}, which lacks some of its inputs."
        found = replace(found, notes=(*found.notes, note))
    return found


def _approximate(forecast: Forecast, note: str) -> Forecast:
    if forecast.approximate:
        return forecast
    return replace(forecast, approximate=True, notes=(*forecast.notes, note))


def _try_on_copy(table: PlanTable, on_copy: PlanTable, dry_run: DryRun, is_translated: bool = False) -> Forecast:
    """Load and verify a table on the copy, and return a forecast whether that works or not."""
    try:
        return _load_and_verify(on_copy, _notes_on_views(table, dry_run))
    except Error as error:
        notes = (str(error),)
        if isinstance(error, OwnershipError):
            refused = Forecast(table.name, "needs adopt", notes=notes)
            return _with_dry_run_counts(on_copy, refused, "The counts are with adopt.", adopt=True)
        if isinstance(error, EngineError) and is_translated:  # the copy's engine may be what is at fault
            note = "Its query did not run on the copy. The counts are against today's inputs, and without a repair."
            return _with_dry_run_counts(table, Forecast(table.name, "unknown"), note)
        return Forecast(table.name, "halts" if isinstance(error, HaltError) else "fails", notes=notes)


@dataclass
class _Findings:
    """What a load and its verification did on the copy."""

    counts: dict[str, Any]
    notes: list[str]
    attention: list[str]
    is_unrepaired: bool = False


def _load_and_verify(table: PlanTable, notes_on_views: list[str]) -> Forecast:
    is_new = _columns(table) is None
    result = table.try_load(None)  # which writes no log file
    findings = _findings_of_load(table, result)
    if table.verifies:
        _add_verification(findings, table)

    changes = result.as_planned().schema_changes
    columns = [str(change) for change in changes if change.change in ("added", "widened")]
    other_changes = [str(change) for change in changes if change.change not in ("added", "widened")]
    if is_new and (made := _columns(table)):
        columns = [f"Columns: {', '.join(made)}"]

    return Forecast(
        table.name,
        _status(findings, is_new, columns),
        **findings.counts,
        columns=tuple(columns),
        notes=tuple(dict.fromkeys([*findings.notes, *other_changes, *notes_on_views])),
        attention=tuple(dict.fromkeys(findings.attention)),
    )


def _findings_of_load(table: PlanTable, result: LoadResult) -> _Findings:
    is_drop_folder = isinstance(table.source, DropFolder)
    notes = _as_planned(note for note in result.notes if note.code == "restated" or not is_drop_folder)
    planned = result.as_planned()
    notes += [screen.finding for screen in planned.screens if screen.status in ("failed", "could not run")]
    attention = list(planned.attention)
    attention += [note for note in planned.notes if note.code == "review"]
    if any(screen.status == "could not run" for screen in planned.screens):
        attention.append("A screen could not run.")
    return _Findings(_counts(result), notes, attention)


def _add_verification(findings: _Findings, table: PlanTable) -> None:
    """Verify the table, and add what that repairs. A drop folder's files were verified one by one, as they loaded."""
    try:
        check = table.try_verify(None)
    except Error as error:
        findings.notes.append(f"It would load, but its verification would stop. {error}")
        findings.is_unrepaired = True
        return
    if not check:
        return
    if check.repaired:
        findings.counts["inserted"] += check.found.added
        findings.counts["updated"] += check.found.changed
        findings.counts["deleted"] += check.found.removed
        findings.notes.append(f"Its verification would repair {check.repaired:,} of these.")
        findings.notes += _as_planned(check.notes)
    findings.counts["held"] = max(findings.counts["held"], check.held)
    findings.attention += check.attention


def _status(findings: _Findings, is_new: bool, changed_columns: list[str]) -> Status:
    if findings.is_unrepaired:
        return "unrepaired"
    if is_new:
        return "new"
    if changed_columns or any(findings.counts[name] for name in ("inserted", "updated", "deleted")):
        return "changed"
    return "unchanged"


def _as_planned(notes: Iterable[Note]) -> list[str]:
    """Return what a load would note, apart from what would need attention."""
    return [note.as_planned() for note in notes if note.code not in ("attention", "review")]


def _with_dry_run_counts(table: PlanTable, forecast: Forecast, note: str, **options: Any) -> Forecast:
    """Return a forecast with the counts of a load that writes nothing, if that gives any."""
    table = replace(table, options=table.options.model_copy(update={"dry_run": True, **options}))
    try:
        result = table.try_load(None)
    except Error as error:
        return replace(forecast, notes=(*forecast.notes, f"A dry run gave no counts. {error}"))
    columns = tuple(map(str, result.schema_changes))
    return replace(forecast, **_counts(result), columns=columns, notes=(*forecast.notes, note))


def _counts(result: LoadResult) -> dict[str, Any]:
    counts = {name: getattr(result, name) for name in ("inserted", "updated", "deleted")}
    return counts | {"held": result.held + result.rejected}


def _columns(table: PlanTable) -> list[str] | None:
    """Return the target's own columns with their types, or None if it does not exist."""
    with table.target.database.session() as session:
        assert not isinstance(table.target.relation, Query)
        name, exists = locate(session, table.target.relation)
        if not exists:
            return None
        return [f"{column.name} {column.type}" for column in session.describe(name).columns if not is_ours(column.name)]


def _notes_on_views(table: PlanTable, dry_run: DryRun) -> list[str]:
    """Return a note for each view that a table reads, if the copy has just the rows that it gave."""
    views = dry_run.views.get(table.origin.database.address.place) if table.origin else None
    if not table.origin or not views:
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


def _notes(plan: Plan, dry_run: DryRun) -> tuple[str, ...]:
    notes = [
        f"{database.spelled} was tried as a copy in another engine, so its own constraints and limits were not."
        for database in plan.databases
        if database.database.address.place in dry_run.foreign
    ]
    folders = dict.fromkeys(table.source.label for table in plan.tables if isinstance(table.source, DropFolder))
    notes += [f"Whichever environment runs first in this project takes the files of {folder}." for folder in folders]
    return tuple(notes)
