"""`dwtools init`, `schema` and `demo`."""

import shlex
import sys
from pathlib import Path

import click

from dwtools.cli.run import print_summary
from dwtools.cli.shared import plan_option
from dwtools.core.text import printable


@click.command()
@click.argument("folder", type=Path, default=".", metavar="[DIR]")
@click.option("--from", "source", metavar="URL", help="A database, by URL or path, whose tables the plan should load.")
@click.option("--schema", help="Its schema, if not the default one.")
@click.option("--history", is_flag=True, help="Keep every version of the rows of each table that has a key.")
def init(folder: Path, source: str | None, schema: str | None, history: bool) -> None:
    """Start a project, and draft its plan."""
    from dwtools.runner.init_project import draft

    for line in draft(folder, source, schema, history):
        click.echo(printable(line))
    click.echo(f"Then, in {folder.absolute()}, run: dwtools run nightly")
    _offer_tour(folder)


@click.command()
@plan_option
def schema(plan: str) -> None:
    """Write the schema by which editors check a plan. Run it again after an upgrade."""
    from dwtools.runner.plan_schema import refresh

    for line in refresh(plan):
        click.echo(line)


@click.command()
@click.argument("folder", type=Path, default="demo", metavar="[DIR]")
@click.option("--warehouse", metavar="URL", help="An empty database to load, instead of a DuckDB file.")
def demo(folder: Path, warehouse: str | None) -> None:
    """Play three nights at a made-up clinic."""
    from dwtools.demo import HISTORY, play

    runs = []
    for step in play(folder, warehouse):
        if isinstance(step, str):
            click.secho(step, bold=True)
        else:
            runs.append(step)
            print_summary(step[0])
            click.echo()
    night, page = runs[-2]
    delivery, delivered = runs[-1]
    click.echo(f"Last night's report: {page}\nAll three nights: {page.with_name('index.html')}")
    click.echo(f"One patient's history: {page.with_name(HISTORY)}\nWhat the clinics got: {delivered}")
    _offer_tour(folder)
    sys.exit(max(night.exit_status, delivery.exit_status))


def _offer_tour(folder: Path) -> None:
    tour = shlex.quote(str(folder.absolute() / "notebooks" / "tour.ipynb"))
    click.echo(f"New to dwtools? Take the ten-minute tour: jupyter lab {tour}")
