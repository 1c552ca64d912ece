"""`dwtools run`: check, execute, judge by the ledger, and report."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

import nbformat

from dwtools.config.project import project_root, read_yaml
from dwtools.core.errors import ConfigError, Error
from dwtools.dimensions.options import ScdOptions
from dwtools.jobs import parameters, report
from dwtools.jobs.execution import execute, keys_log
from dwtools.jobs.nightly import Run
from dwtools.jobs.plan import Plan, plan_table, read_plan, warehouse_of
from dwtools.jobs.project import find_notebook
from dwtools.jobs.summary import Outcome, RunSummary, add_to, summarise
from dwtools.ledger.book import Ledger, now
from dwtools.ledger.loads import LoadEntry
from dwtools.ledger.runs import begin_run, end_run, new_run_id, read_flag, read_run
from dwtools.ledger.schema import IN_FULL, VERIFY
from dwtools.ledger.screenings import Screening
from dwtools.loading.held import HeldRow
from dwtools.tables import connect


def run_notebook(name: str, file: Path | None = None, given: Mapping[str, str] = {}) -> tuple[RunSummary, Path]:
    """Run a notebook with its parameter file and `-p` values. Returns the verdict and the report's path."""
    root, name = project_root(), name.removesuffix(".ipynb")
    notebook = _read(find_notebook(root, name))
    cell = next((c.source for c in notebook.cells if "parameters" in c.metadata.get("tags", ())), "")
    declared, usual = parameters.declared_in(cell), root / "params" / f"{name}.yml"
    values = read_yaml(file or usual) if file or usual.exists() else {}
    parameters.refuse_unknown([*values, *given], declared)
    values |= {key: parameters.from_command_line(key, text, declared[key]) for key, text in given.items()}
    values = json.loads(json.dumps(values, default=str))  # papermill knows no dates
    parameters.refuse_passwords(values)
    plan = _check(notebook.metadata.get("dwtools", {}).get("kind"), declared | values)

    pending = RunSummary(new_run_id(), now(), 0, (), problem="The run is still going, or was killed.")
    page = root / "reports" / f"{Path(name).name}-{pending.run_id}.html"
    report.write(page, name, pending, None)
    events: list[dict[str, Any]] = []
    try:
        if plan:  # so that the flag falls even if the kernel never starts
            with Run(plan, pending.run_id).turn():
                events.append({"event": "run", "warehouse": plan.spelled, "rerun": plan.rerun})
    except Error as error:
        problem, executed = str(error), None
    else:
        problem, more = execute(notebook, page.with_suffix(".ipynb"), values, root, pending.run_id)
        events, executed = events + more, nbformat.read(page.with_suffix(".ipynb"), 4)
    summary = _judge(replace(pending, problem=problem), events, root)
    summary = replace(summary, keys_log=keys_log(page).name if keys_log(page).exists() else None)
    report.write(page, name, summary, executed)
    return summary, page


def _read(path: Path) -> Any:
    try:
        notebook = nbformat.v4.upgrade(nbformat.read(path, 4))
    except (OSError, ValueError, AttributeError, nbformat.ValidationError):
        raise ConfigError(f"{path} is not a readable notebook. Open and save it in JupyterLab.") from None
    # Outputs saved from a session at the keyboard may show values, and would pass for this run's.
    notebook.cells = [c for c in notebook.cells if "injected-parameters" not in c.metadata.get("tags", ())]
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs, cell.execution_count = [], None
    return notebook


def _check(kind: str | None, values: dict[str, Any]) -> Plan | None:
    """Do what the notebook's first step will, so that a mistake in the plan stops it before it starts."""
    if kind == "nightly":
        try:
            return read_plan(values["plan"], warehouse=values.get("warehouse"), tables=values.get("tables"))
        except ConfigError:
            _lower_flag(values)
            raise
    if kind in ("load", "reconcile"):
        names = {"table", "source", "warehouse", "plan", "verify", *ScdOptions.model_fields} & values.keys()
        plan_table(**{name: values[name] for name in names}, **values.get("file_options") or {})
    return None


def _lower_flag(values: dict[str, Any]) -> None:
    """A night that cannot start must not leave last night's `1` for downstream jobs to find."""
    with suppress(Error):  # the plan may not even name a warehouse
        warehouse, tables = warehouse_of(values["plan"], values.get("warehouse"))
        with warehouse.session() as session:
            has_flag = read_flag(Ledger(session)) is not None
        if has_flag:
            with warehouse.session(write=True) as session:
                ledger, run_id = Ledger(session), new_run_id()
                begin_run(ledger, run_id, tables)
                end_run(ledger, run_id, "stopped")


def _judge(summary: RunSummary, events: list[dict[str, Any]], root: Path) -> RunSummary:
    """A plan's tables are judged by the ledger, and other loads by the ledger entries that they journalled."""
    outcomes: dict[tuple[str, str], Outcome] = {}
    totals: dict[tuple[Any, bool], LoadEntry] = {}
    for event in (event for event in events if event["event"] == "load"):
        entry = LoadEntry.from_json(event["entry"])
        place, held = (event["warehouse"], entry.table_name.casefold()), tuple(HeldRow(**row) for row in event["held"])
        entry = add_to(totals, place, entry)
        if entry.load_mode == VERIFY:
            table = replace(outcomes.get(place, Outcome(entry.table_name, None)), check=entry, first_held=held)
            outcomes[place] = (
                replace(table, verified=entry.ended_at) if table.loaded and entry.checked == IN_FULL else table
            )
        else:
            earlier, verified = tuple(map(LoadEntry.from_json, event.get("earlier", ()))), event.get("verified")
            earlier = outcomes[place].earlier if place in outcomes and outcomes[place].entry else earlier
            outcomes[place] = Outcome(
                entry.table_name, entry, earlier, held, None, verified and datetime.fromisoformat(verified)
            )
        if screens := tuple(map(Screening.from_json, event.get("screens", ()))):
            outcomes[place] = replace(outcomes[place], screens=screens)
    # What the ledger has recorded is in the tables' rows already.
    checks = [
        e
        for e in events
        if e["event"] == "check"
        and e["kind"] != "summary"
        and not (outcomes and e["kind"] in ("load", "reconciliation"))
    ]
    summary = replace(summary, findings=tuple((event["ok"], event["text"]) for event in checks))
    for spelled, rerun in {e["warehouse"]: e["rerun"] for e in events if e["event"] == "run"}.items():
        recorded, problem = None, "The run's start was never recorded."
        try:
            warehouse = connect(spelled, folder=root)
            with warehouse.session(write=True) as session:
                ledger = Ledger(session)
                if (run := read_run(ledger, summary.run_id)) and run.status == "running":
                    end_run(ledger, summary.run_id, "stopped")
                recorded = summarise(ledger, summary.run_id, None if rerun is None else tuple(rerun))
        except Error as error:
            problem = f"The ledger could not be read. {error}"
        if recorded:
            problem, summary = recorded.problem, replace(summary, flag=recorded.flag, rerun=recorded.rerun)
            for table in recorded.tables:
                if table.last or (warehouse.label, table.name.casefold()) not in outcomes:
                    outcomes[warehouse.label, table.name.casefold()] = table
        summary = replace(summary, problem=summary.problem or problem)
    return replace(summary, tables=tuple(outcomes.values()), seconds=(now() - summary.started_at).total_seconds())
