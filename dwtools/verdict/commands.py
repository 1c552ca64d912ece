"""The commands that a report suggests. Each names the run's own environment, plan and warehouse.

A run whose plan is in no file has no command that could find it again, and gets None.
"""

from dwtools.config.connections import DEFAULT_ENVIRONMENT
from dwtools.core.text import command_line
from dwtools.verdict.outcome import OtherPlan, TableOutcome
from dwtools.verdict.record import Rerun, RunRecord, parameters_in
from dwtools.verdict.rules import left_work_undone


def load_again(run: RunRecord, table: TableOutcome, *options: str) -> str | None:
    if table.name.startswith("-"):  # `dwtools load` would take it for an option
        return _command(run, "run", "load", "-p", "table", table.name, *options)
    return _command(run, "load", table.name, *options)


def allow_deletes(run: RunRecord, table: TableOutcome) -> str | None:
    """Return the command that takes a table past the delete guard once, if that halted it.

    Written in the plan, the option would leave the guard off.
    """
    if not table.failed_with("delete_guard"):
        return None
    return load_again(run, table, "-p", "max_delete", "1.0")


def adopt(run: RunRecord, table: TableOutcome) -> str | None:
    """Return the command that adopts a table, if its load was refused for want of that."""
    if not table.failed_with("needs_adopt"):
        return None
    return load_again(run, table, "-p", "adopt", "true")


def resume(run: RunRecord) -> str | None:
    """Return the command that loads all that the run left undone, if it left anything."""
    if run.waiting:
        return _command(run, "run", run.notebook or "nightly", "--resume")
    if run.notebook and left_work_undone(run):
        return _command(run, "run", run.notebook, "--resume")
    return None


def retire(other: OtherPlan, rerun: Rerun | None, environment: str) -> str:
    """Return the command that retires another plan, given the parameters that lead to a plan that stays."""
    words = [*_dwtools(environment), "retire", other.run_id]
    for name, value in parameters_in(rerun).items():
        words += [f"--{name}", value]
    return command_line(words)


def _command(run: RunRecord, *arguments: str) -> str | None:
    if run.rerun is None:
        return None
    words = [*_dwtools(run.environment), *arguments]
    for name, value in parameters_in(run.rerun).items():
        words += ["-p", name, value]
    return command_line(words)


def _dwtools(environment: str) -> list[str]:
    if environment == DEFAULT_ENVIRONMENT:
        return ["dwtools"]
    return ["dwtools", "--env", environment]
