"""`dwtools run`, `load`, `retire` and `schedule`."""

import signal
import sys
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dwtools.cli.shared import Pairs, check_environment, plan_option
from dwtools.config.project import project_root, within
from dwtools.core.text import printable

if TYPE_CHECKING:
    from dwtools.verdict.summary import RunSummary

_parameters = click.option(
    "-p", "--parameter", "given", nargs=2, multiple=True, metavar="KEY VALUE", help="Set one parameter."
)


@click.command()
@click.argument("name")
@click.option(
    "-f", "--file", type=Path, metavar="FILE", help="Parameters in YAML. By default params/NAME.yml, if there is one."
)
@_parameters
@click.option("--select", multiple=True, metavar="NAME", help="Load only this table or group. It can be repeated.")
@click.option("--skip", multiple=True, metavar="NAME", help="Leave out this table or group. It can be repeated.")
@click.option("--resume", is_flag=True, help="Continue the latest run, if it failed or was killed.")
def run(name: str, file: Path | None, given: Pairs, **options: Any) -> None:
    """Run notebooks/NAME.ipynb, and write its report."""
    _run(name, file, given, options)


@click.command()
@click.argument("table")
@click.option("--full", is_flag=True, help="Compare every row, whatever the watermark.")
@click.option("--interval", nargs=2, metavar="START END", help="Read only cursor values from START up to END.")
@click.option("--dry-run", is_flag=True, help="Say what would change, and write nothing.")
@_parameters
def load(given: Pairs, **options: Any) -> None:
    """Load one TABLE of the plan, as dwtools run load does."""
    _run("load", None, given, options)


@click.command()
@click.argument("run_id", metavar="RUN")
@plan_option
@click.option("--warehouse", metavar="CONNECTION", help="A database to use instead of the plan's warehouse.")
def retire(run_id: str, plan: str, warehouse: str | None) -> None:
    """Take a plan that will not run again out of the completion flag.

    RUN is its latest run, which reports and dwtools status name. --plan is a plan that stays.
    """
    from dwtools.runs.retire import retire

    for line in retire(run_id, plan, warehouse):
        click.echo(printable(line))


@click.command()
@click.argument("name", default="nightly")
@click.option("--at", default="02:00", metavar="HH:MM", help="When, by this machine's clock. By default 02:00.")
@click.option("--systemd", is_flag=True, help="Print services and timers instead.")
@click.option("--env-file", type=Path, metavar="FILE", help="The secrets. By default ~/.config/dwtools/PROJECT.env.")
def schedule(name: str, at: str, systemd: bool, env_file: Path | None) -> None:
    """Print crontab lines for a daily run. NAME is nightly by default."""
    from dwtools.runner.schedule import Schedule

    daily = Schedule.of(name, at, env_file, date.today())
    click.echo(daily.systemd() if systemd else daily.crontab(date.today()))
    for warning in daily.check_secrets():
        click.echo(warning, err=True)


def _run(name: str, file: Path | None, given: Pairs, options: dict[str, Any]) -> None:
    """Run a notebook, send its mail, print its verdict, and exit with its status."""
    from dwtools.execution.run_location import locate
    from dwtools.mail.history import plan_label
    from dwtools.mail.notify import run_and_notify
    from dwtools.runner.run import run_notebook
    from dwtools.runs.resume import NothingToResumeError
    from dwtools.verdict.summary import ATTENTION

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's time-out still leaves a report
    chosen = {key: value for key, value in options.items() if value}
    chosen |= {key: list(value) for key, value in chosen.items() if isinstance(value, tuple)}
    name = name.removesuffix(".ipynb")
    located = locate(name, file, {**dict(given), **chosen})
    here = project_root()

    def run() -> tuple["RunSummary", Path]:
        with within(here):  # where the paths of the command line start
            return run_notebook(name, file, dict(given), **chosen)

    try:
        with within(located.folder):
            check_environment()
            summary, page, unsent = run_and_notify(name, plan_label(name, located), run)
    except NothingToResumeError as nothing:
        click.echo(f"{nothing}.")
        return
    print_summary(summary)
    click.echo(f"Report: {page}")
    # Mail that was not sent may be all that tells of a later night's failure, and only the scheduler can be told.
    sys.exit(max(summary.exit_status, ATTENTION) if unsent else summary.exit_status)


def print_summary(summary: "RunSummary") -> None:
    click.secho(printable(f"{summary}."), fg=("green", "yellow", "red")[summary.exit_status])
    for line in summary.still_incomplete:
        click.echo(printable(line))
    if summary.restated:
        click.echo(printable(f"Restated: {', '.join(summary.restated)}."))
    for problem in filter(None, [summary.problem, *(mart.problem for mart in summary.marts), *summary.failures]):
        click.echo(printable(problem, keep="\n"), err=True)
