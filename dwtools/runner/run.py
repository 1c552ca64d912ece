"""`dwtools run`: check, execute, judge by the ledger, and report."""

from collections.abc import Mapping
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import nbformat

from dwtools.config.options import folded
from dwtools.config.project import DEFAULT_PLAN, in_project, is_there, shown, within
from dwtools.config.source_location import SourceLocation, citing
from dwtools.config.yaml_file import read_yaml
from dwtools.core.errors import ConfigError, Error
from dwtools.core.files import private_folder
from dwtools.dimensions.options import ScdOptions
from dwtools.execution import report
from dwtools.execution.execute import INTERRUPTED, execute, keys_log
from dwtools.execution.injection import inject
from dwtools.execution.notebook_files import find_notebook, parameters_of, read_notebook
from dwtools.execution.run_location import Located, locate
from dwtools.ledger.ledger import now
from dwtools.ledger.runs import new_run_id
from dwtools.mail.history import plan_label
from dwtools.plans import parameters
from dwtools.plans.advice import Syntax, advised, advising, in_parameters, in_plan
from dwtools.plans.plan import Plan, plan_table, read_plan, sites_despite_faults
from dwtools.plans.retries import ONCE
from dwtools.plans.sensitive_names import refuse_misspelt
from dwtools.plans.table_logs import logs_of
from dwtools.runner.notebook_verdict import judge
from dwtools.runs.conclude import with_plan, with_waiting
from dwtools.runs.nightly import Run, resumed
from dwtools.verdict.summary import RunSummary

_OF_ONE_TABLE = ("load", "reconcile")


def run_notebook(
    name: str, file: Path | None = None, given: Mapping[str, str] = {}, **typed: Any
) -> tuple[RunSummary, Path]:
    """Run a notebook with its parameter file, `-p` values and `typed` ones. Gives the verdict and the report's path."""
    name = name.removesuffix(".ipynb")
    file = file.absolute() if file else None
    located = locate(name, file, {**given, **typed})
    notebook = read_notebook(find_notebook(located.home, name))
    with within(located.folder):
        return _run(name, notebook, located, file, given, typed)


def _run(
    name: str, notebook: Any, located: Located, file: Path | None, given: Mapping[str, str], typed: dict[str, Any]
) -> tuple[RunSummary, Path]:
    root = located.folder
    declared = parameters_of(notebook)
    usual = located.home / "params" / f"{name}.yml"
    parameters.refuse_unknown([*given, *typed], declared)
    typed = {key: parameters.from_command_line(key, text, declared[key]) for key, text in given.items()} | typed
    parameters.refuse_passwords(typed)
    kind = notebook.metadata.get("dwtools", {}).get("kind")
    values = typed
    location = SourceLocation(None)
    if located.plan_file and "plan" in typed:  # it may have been relative to another folder
        typed["plan"] = shown(located.plan_file)
    try:
        if file or is_there(usual):
            location = SourceLocation((file or usual).absolute(), replaced=frozenset(typed))
            values = parameters.from_file(location, declared) | typed
        if located.plan_file and located.home != root:
            values["plan"] = shown(located.plan_file)
        syntax = _syntax(kind, declared | values, location)
        with (
            parameters.given_from(location),
            advising(syntax) if syntax else nullcontext(),
            citing(lambda error: parameters.cite(location, error)),
        ):
            plan = _check(kind, declared | values)
    except ConfigError as error:
        if kind == "nightly" and not any((declared | values).get(part) for part in ("select", "skip", "resume")):
            with parameters.given_from(location):
                _lower_flags(declared | values)  # it was to be a new night
            if (root / "reports").is_dir():
                report.refused(root / "reports", name, error, plan_label(name, located))
        raise
    if resumes := plan and resumed(plan, (declared | values).get("resume")):
        values["resume"] = resumes  # by the time the kernel looks, the latest run is this one
    inject(notebook, values)

    pending = RunSummary(new_run_id(), now(), 0, (), problem="The run is still going, or was killed.")
    pending = replace(pending, plan=plan_label(name, located))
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
            problem = str(error) or INTERRUPTED
            executed = None
        else:
            with parameters.given_from(location):
                problem, more = execute(notebook, page.with_suffix(".ipynb"), root, pending.run_id)
            events = events + more
            executed = nbformat.read(page.with_suffix(".ipynb"), 4)
        # After a problem, the retries have been spent or nobody wants to wait.
        summary = judge(replace(pending, problem=problem), events, plan.retries if plan and not problem else ONCE)
    if plan:
        summary = with_plan(summary, plan)
    elif syntax:
        summary = advised(summary, syntax)
    if kind in _OF_ONE_TABLE:
        summary = _with_rest_of_plan(summary, declared | values)
    summary = replace(summary, logs=logs_of(page).name if logs_of(page).exists() else None)
    summary = replace(summary, keys_log=keys_log(page).name if keys_log(page).exists() else None)
    report.write(page, name, summary, executed)
    return summary, page


def _lower_flags(values: dict[str, Any]) -> None:
    """After a refusal. The plan may not even name a warehouse."""
    with suppress(Error, OSError):
        for site in sites_despite_faults(str(values["plan"]), values.get("warehouse"), values.get("tables")):
            site.lower_flag()


def _syntax(kind: str | None, values: Mapping[str, Any], location: SourceLocation) -> Syntax | None:
    """Return how to spell advice for a notebook. None for a user's own, whose calls are Python."""
    if kind is None:
        return None
    if kind in ("nightly", "monitor") or (kind in _OF_ONE_TABLE and not values.get("source")):
        return in_plan
    return in_parameters(values, is_file=location.file is not None and "source" not in location.replaced)


def _with_rest_of_plan(summary: RunSummary, values: Mapping[str, Any]) -> RunSummary:
    """Add what still waits after work on one table. That goes on though the plan is faulty or missing."""
    path = str(values.get("plan") or DEFAULT_PLAN)
    warehouse = values.get("warehouse")
    try:
        plan = read_plan(path, warehouse=warehouse)
    except ConfigError:
        with suppress(ConfigError):
            return with_waiting(summary, sites_despite_faults(path, warehouse, None))
        return summary
    summary = with_waiting(summary, plan.sites, plan.tables, plan.disabled)
    if (summary.waiting or summary.other_plans) and not values.get("source"):
        return replace(summary, rerun=plan.rerun)
    return summary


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
    if kind in _OF_ONE_TABLE:
        names = {"table", "source", "warehouse", "plan", "verify", *ScdOptions.model_fields} & values.keys()
        _check_masks(values)
        plan_table(**{name: values[name] for name in names}, **values.get("file_options") or {})
    return None
