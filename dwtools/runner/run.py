"""`dwtools run`: check a notebook's parameters, execute it, reach the verdict, and write the report."""

from collections.abc import Mapping
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import nbformat

from dwtools.config.options import folded
from dwtools.config.project import DEFAULT_PLAN, in_project, is_there, shown, within
from dwtools.config.source_location import SourceLocation, citing
from dwtools.config.yaml_file import read_yaml
from dwtools.core.errors import ConfigError, Error
from dwtools.core.files import private_folder
from dwtools.core.journal import Event
from dwtools.dimensions.options import ScdOptions
from dwtools.execution import report
from dwtools.execution.execute import INTERRUPTED, execute, keys_log
from dwtools.execution.injection import inject
from dwtools.execution.notebook_files import find_notebook, parameters_of, read_notebook
from dwtools.execution.run_location import RunLocation, locate
from dwtools.ledger.runs import new_run_id
from dwtools.mail.history import plan_label
from dwtools.plans import parameters
from dwtools.plans.advice import Syntax, advising, in_parameters, in_plan
from dwtools.plans.plan import Plan, databases_despite_faults, plan_table, read_plan
from dwtools.plans.retries import ONCE
from dwtools.plans.sensitive_names import refuse_misspelt
from dwtools.plans.table_logs import logs_of
from dwtools.runner.notebook_verdict import judge
from dwtools.runs.conclude import Scope
from dwtools.runs.nightly import Run, resumed
from dwtools.verdict.summary import RunSummary

_OF_ONE_TABLE = ("load", "reconcile")  # kinds of notebook


@dataclass(frozen=True)
class _Job:
    """A notebook with its parameters."""

    name: str
    notebook: Any
    run_location: RunLocation
    defaults: Mapping[str, Any]  # the parameters that the notebook declares
    given: Mapping[str, Any]  # those to inject
    file_location: SourceLocation  # the parameters file, if there is one

    @property
    def kind(self) -> str | None:
        """Which of the packaged notebooks this is, or is a copy of. None for a user's own."""
        kind: str | None = self.notebook.metadata.get("dwtools", {}).get("kind")
        return kind

    @property
    def values(self) -> dict[str, Any]:
        return {**self.defaults, **self.given}

    @property
    def reports(self) -> Path:
        return self.run_location.folder / "reports"


@dataclass(frozen=True)
class _Execution:
    """How a notebook's execution went."""

    problem: str  # why it stopped early, if it did
    events: list[Event]
    notebook: Any = None  # with its outputs. None if it never started.


def run_notebook(
    name: str, file: Path | None = None, given: Mapping[str, str] = {}, **typed: Any
) -> tuple[RunSummary, Path]:
    """Run a notebook with its parameter file, `-p` values and `typed` ones. Return its summary and its report."""
    name = name.removesuffix(".ipynb")
    file = file.absolute() if file else None
    run_location = locate(name, file, {**given, **typed})
    notebook = read_notebook(find_notebook(run_location.home, name))
    with within(run_location.folder):
        job = _with_command_line(name, notebook, run_location, given, typed)
        try:
            job = _with_file_found(job, file)
            job = _with_parameters_file(job)
            plan = _check(job)
        except ConfigError as error:
            _record_refusal(job, error)
            raise
        return _run(job, plan)


def _run(job: _Job, plan: Plan | None) -> tuple[RunSummary, Path]:
    """Run a job that has passed its checks. `plan` is that of a nightly notebook."""
    plan = plan and plan.with_available_dependencies()
    resumes = resumed(plan, job.values.get("resume")) if plan else None
    if resumes:  # by the time the kernel looks, the latest run is this one
        job = replace(job, given={**job.given, "resume": resumes})
    inject(job.notebook, job.given)

    pending = _pending_summary(job, plan)
    page = private_folder(job.reports) / report.page_name(job.name, pending.run_id)
    report.write(page, job.name, pending, None)

    with ExitStack() as alive:
        execution = _execute(job, plan, resumes, pending.run_id, page, alive)
        # After a problem, the retries have been spent or nobody wants to wait.
        retries = plan.retries if plan and not execution.problem else ONCE
        summary = judge(replace(pending, problem=execution.problem), execution.events, retries, _scope(job, plan))

    summary = replace(summary, logs=_name_if_there(logs_of(page)), keys_log=_name_if_there(keys_log(page)))
    report.write(page, job.name, summary, execution.notebook)
    return summary, page


def _with_command_line(
    name: str, notebook: Any, run_location: RunLocation, texts: Mapping[str, str], typed: Mapping[str, Any]
) -> _Job:
    """Return a job that has the command line's parameters."""
    defaults = parameters_of(notebook)
    parameters.refuse_unknown([*texts, *typed], defaults)
    given = {key: parameters.from_command_line(key, text, defaults[key]) for key, text in texts.items()}
    given |= typed
    parameters.refuse_passwords(given)
    if run_location.plan_file and "plan" in given:  # it may have been relative to another folder
        given["plan"] = shown(run_location.plan_file)
    return _Job(name, notebook, run_location, defaults, given, SourceLocation(None))


def _with_file_found(job: _Job, file: Path | None) -> _Job:
    """Note which file has the other parameters: the one that was named, or else the notebook's own, if it has one."""
    if file is None:
        file = job.run_location.home / "params" / f"{job.name}.yml"
        if not is_there(file):
            return job
    return replace(job, file_location=SourceLocation(file.absolute(), replaced=frozenset(job.given)))


def _with_parameters_file(job: _Job) -> _Job:
    """Add the file's parameters, below those of the command line."""
    given = dict(job.given)
    if job.file_location.file:
        given = parameters.from_file(job.file_location, job.defaults) | given
    run_location = job.run_location
    if run_location.plan_file and run_location.home != run_location.folder:
        given["plan"] = shown(run_location.plan_file)
    return replace(job, given=given)


def _check(job: _Job) -> Plan | None:
    """Do what the notebook's first step will, so that a mistake stops it before it starts. Return a nightly's plan."""
    values = job.values
    syntax = _syntax(job)
    with (
        parameters.given_from(job.file_location),
        advising(syntax) if syntax else nullcontext(),
        citing(lambda error: parameters.cite(job.file_location, error)),
    ):
        if job.kind == "nightly":
            plan = read_plan(values["plan"], warehouse=values.get("warehouse"), tables=values.get("tables"))
            return plan.part(values.get("select"), values.get("skip"))
        if job.kind == "distribute" and not values.get("workspaces"):
            raise ConfigError("Name the workspaces, each with its client id, in params/distribute.yml.")
        if job.kind in _OF_ONE_TABLE:
            _check_sensitive_names(values)
            _check_one_table(values)
    return None


def _check_sensitive_names(values: Mapping[str, Any]) -> None:
    """Refuse a misspelt name under the plan's `sensitive`, since one table's load may be the plan's first.

    The load goes on though another entry is faulty.
    """
    file = in_project(str(values.get("plan") or DEFAULT_PLAN))
    try:
        if not folded(read_yaml(file)).get("sensitive"):
            return
        plan = read_plan(file, warehouse=values.get("warehouse"))
    except ConfigError:
        return
    refuse_misspelt(plan)


def _check_one_table(values: Mapping[str, Any]) -> None:
    names = {"table", "source", "warehouse", "plan", "verify", *ScdOptions.model_fields} & values.keys()
    file_options = values.get("file_options") or {}
    plan_table(**{name: values[name] for name in names}, **file_options)


def _record_refusal(job: _Job, error: ConfigError) -> None:
    """Lower the flags and write a page, if the run that was refused was to be a new night."""
    values = job.values
    if job.kind != "nightly" or any(values.get(name) for name in ("select", "skip", "resume")):
        return
    with parameters.given_from(job.file_location), suppress(Error, OSError):  # the plan may not even name a warehouse
        for database in databases_despite_faults(str(values["plan"]), values.get("warehouse"), values.get("tables")):
            database.record_stopped_run()
    if job.reports.is_dir():
        report.refused(job.reports, job.name, error, plan_label(job.name, job.run_location))


def _pending_summary(job: _Job, plan: Plan | None) -> RunSummary:
    """Return what the page says until the run has ended."""
    label = plan_label(job.name, job.run_location)
    pending = RunSummary.blank(new_run_id(), problem="The run is still going, or was killed.", plan=label)
    return replace(pending, notebook=job.name, rerun=plan.rerun) if plan else pending


def _execute(
    job: _Job, plan: Plan | None, resumes: str | None, run_id: str, page: Path, alive: ExitStack
) -> _Execution:
    """Execute the notebook. A nightly run is begun first, so that the flag falls even if the kernel never starts.

    That run counts as alive until `alive` is closed.
    """
    events: list[Event] = []
    if plan:
        try:
            run = alive.enter_context(closing(Run.prepare(plan, run_id, resumes)))
            run.begin()
        except (Error, KeyboardInterrupt) as error:
            return _Execution(str(error) or INTERRUPTED, events)
        events.append({"event": "run", **run.event})
    output = page.with_suffix(".ipynb")
    with parameters.given_from(job.file_location):
        problem, kernel_events = execute(job.notebook, output, job.run_location.folder, run_id)
    return _Execution(problem, events + kernel_events, nbformat.read(output, 4))


def _scope(job: _Job, plan: Plan | None) -> Scope:
    if plan:
        return Scope.of(plan)
    scope = _scope_of_one_table(job.values) if job.kind in _OF_ONE_TABLE else Scope()
    return replace(scope, syntax=_syntax(job))


def _scope_of_one_table(values: Mapping[str, Any]) -> Scope:
    """Return the plan whose other tables may still wait. Work on one table goes on though that is faulty or missing."""
    path = str(values.get("plan") or DEFAULT_PLAN)
    warehouse = values.get("warehouse")
    try:
        plan = read_plan(path, warehouse=warehouse).with_available_dependencies()
    except ConfigError:
        with suppress(ConfigError):
            return Scope(databases_despite_faults(path, warehouse, None))
        return Scope()
    if values.get("source"):
        return Scope.of(plan)
    return replace(Scope.of(plan), rerun=plan.rerun)


def _syntax(job: _Job) -> Syntax | None:
    """Return how to write advice for a notebook. None for a user's own, whose calls are Python."""
    if job.kind is None:
        return None
    if job.kind in ("nightly", "monitor"):
        return in_plan
    if job.kind in _OF_ONE_TABLE and not job.values.get("source"):
        return in_plan
    location = job.file_location
    return in_parameters(job.values, is_file=location.file is not None and "source" not in location.replaced)


def _name_if_there(path: Path) -> str | None:
    return path.name if path.exists() else None
