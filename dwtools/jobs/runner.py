"""`dwtools run`: check, execute, judge by the ledger, and report."""

from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import nbformat

from dwtools.config.options import folded
from dwtools.config.project import DEFAULT_PLAN, in_project, is_there, project_root, shown
from dwtools.config.reading import read_yaml
from dwtools.config.spots import Spot, citing
from dwtools.core.errors import ConfigError, Error
from dwtools.core.files import private_folder
from dwtools.dimensions.options import ScdOptions
from dwtools.jobs import parameters, report
from dwtools.jobs.execution import INTERRUPTED, execute, keys_log
from dwtools.jobs.finding import find_notebook
from dwtools.jobs.injection import INJECTED, inject
from dwtools.jobs.judging import judge
from dwtools.jobs.logs import logs_of
from dwtools.jobs.masking import refuse_misspelt
from dwtools.jobs.nightly import Run, resumed
from dwtools.jobs.plan import Plan, plan_table, read_plan, sites_despite_faults
from dwtools.jobs.retrying import ONCE
from dwtools.jobs.summary import RunSummary
from dwtools.ledger.book import now
from dwtools.ledger.runs import new_run_id


def run_notebook(
    name: str, file: Path | None = None, given: Mapping[str, str] = {}, **typed: Any
) -> tuple[RunSummary, Path]:
    """Run a notebook with its parameter file, `-p` values and `typed` ones. Gives the verdict and the report's path."""
    root, name = project_root(), name.removesuffix(".ipynb")
    notebook = _read(find_notebook(root, name))
    cell = next((c.source for c in notebook.cells if "parameters" in c.metadata.get("tags", ())), "")
    declared, usual = parameters.declared_in(cell), root / "params" / f"{name}.yml"
    parameters.refuse_unknown([*given, *typed], declared)
    typed = {key: parameters.from_command_line(key, text, declared[key]) for key, text in given.items()} | typed
    parameters.refuse_passwords(typed)
    kind, values, spot = notebook.metadata.get("dwtools", {}).get("kind"), typed, Spot(None)
    try:
        if file or is_there(usual):
            spot = Spot((file or usual).absolute(), replaced=frozenset(typed))
            values = parameters.from_file(spot, declared) | typed
        with parameters.given_from(spot), citing(lambda error: parameters.cite(spot, str(error))):
            plan = _check(kind, declared | values)
    except ConfigError as error:
        if kind == "nightly" and not any((declared | values).get(part) for part in ("select", "skip", "resume")):
            _lower_flags(declared | values)  # it was to be a new night
            if (root / "reports").is_dir():
                report.refused(root / "reports", name, error)
        raise
    if resumes := plan and resumed(plan, (declared | values).get("resume")):
        values["resume"] = resumes  # by the time the kernel looks, the latest run is this one
    inject(notebook, values)

    pending = RunSummary(new_run_id(), now(), 0, (), problem="The run is still going, or was killed.")
    pending = replace(pending, notebook=name, rerun=plan.rerun) if plan else pending
    page = private_folder(root / "reports") / f"{Path(name).name}-{pending.run_id}.html"
    report.write(page, name, pending, None)
    events: list[dict[str, Any]] = []
    with ExitStack() as alive:
        try:
            if plan:  # so that the flag falls even if the kernel never starts
                run = alive.enter_context(closing(Run(plan, pending.run_id, resumes or None)))
                run.begin()
                events.append({"event": "run", **run.event})
        except (Error, KeyboardInterrupt) as error:
            problem, executed = str(error) or INTERRUPTED, None
        else:
            with parameters.given_from(spot):
                problem, more = execute(notebook, page.with_suffix(".ipynb"), root, pending.run_id)
            events, executed = events + more, nbformat.read(page.with_suffix(".ipynb"), 4)
        # After a problem, the retries have been spent or nobody wants to wait.
        summary = judge(replace(pending, problem=problem), events, plan.retries if plan and not problem else ONCE)
    summary = replace(summary, logs=logs_of(page).name if logs_of(page).exists() else None)
    summary = replace(summary, keys_log=keys_log(page).name if keys_log(page).exists() else None)
    report.write(page, name, summary, executed)
    return summary, page


def _read(path: Path) -> Any:
    try:
        notebook = nbformat.v4.upgrade(nbformat.read(path, 4))
    except (OSError, ValueError, AttributeError, nbformat.ValidationError):
        raise ConfigError(f"{path} is not a readable notebook. Open and save it in JupyterLab.") from None
    # Outputs saved from a session at the keyboard may show values, and would pass for this run's.
    notebook.cells = [c for c in notebook.cells if INJECTED not in c.metadata.get("tags", ())]
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs, cell.execution_count = [], None
    return notebook


def _lower_flags(values: dict[str, Any]) -> None:
    """After a refusal. The plan may not even name a warehouse."""
    with suppress(Error, OSError):
        file = "" if values.get("tables") else shown(in_project(str(values["plan"])))
        for site in sites_despite_faults(str(values["plan"]), values.get("warehouse"), values.get("tables")):
            site.lower_flag(file)


def _check_masks(values: dict[str, Any]) -> None:
    """One table's load may be the plan's first. It goes on though another entry is faulty."""
    file = in_project(str(values.get("plan") or DEFAULT_PLAN))
    try:
        whole = read_plan(file, warehouse=values.get("warehouse")) if folded(read_yaml(file)).get("sensitive") else None
    except ConfigError:
        return
    if whole:
        refuse_misspelt(whole)


def _check(kind: str | None, values: dict[str, Any]) -> Plan | None:
    """Do what the notebook's first step will, so that a mistake in the plan stops it before it starts."""
    if kind == "nightly":
        plan = read_plan(values["plan"], warehouse=values.get("warehouse"), tables=values.get("tables"))
        return plan.part(values.get("select"), values.get("skip"))
    if kind == "distribute" and not values.get("workspaces"):
        raise ConfigError("Name the workspaces, each with its client id, in params/distribute.yml.")
    if kind in ("load", "reconcile"):
        names = {"table", "source", "warehouse", "plan", "verify", *ScdOptions.model_fields} & values.keys()
        _check_masks(values)
        plan_table(**{name: values[name] for name in names}, **values.get("file_options") or {})
    return None
