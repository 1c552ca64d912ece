"""`dwtools run`."""

import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from dwtools.jobs.summary import RunSummary

Pairs = tuple[tuple[str, str], ...]


@click.command()
@click.argument("name")
@click.option(
    "-f", "--file", type=Path, metavar="FILE", help="Parameters in YAML. By default params/NAME.yml, if there is one."
)
@click.option("-p", "--parameter", "given", nargs=2, multiple=True, metavar="KEY VALUE", help="Set one parameter.")
def run(name: str, file: Path | None, given: Pairs) -> None:
    """Run notebooks/NAME.ipynb, and write its report under reports/."""
    from dwtools.jobs.runner import run_notebook

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's time-out still leaves a report
    summary, page = run_notebook(name, file, dict(given))
    tell(summary)
    click.echo(f"Report: {page}")
    sys.exit(summary.exit_status)


def tell(summary: "RunSummary") -> None:
    click.secho(f"{summary}.", fg=("green", "yellow", "red")[summary.exit_status])
    if summary.restated:
        click.echo(f"Restated: {', '.join(summary.restated)}.")
    for problem in filter(None, [summary.problem, *(mart.problem for mart in summary.marts)]):
        click.echo(problem, err=True)
