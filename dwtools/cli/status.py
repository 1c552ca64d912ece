"""`dwtools status`."""

from pathlib import Path

import click


@click.command()
@click.option("--plan", default="params/plan.yml", metavar="FILE", help="By default params/plan.yml.")
@click.option("--runs", type=click.IntRange(1), default=30, metavar="N", help="How many runs to show. By default 30.")
@click.option("--html", type=Path, metavar="FILE", help="Also write the result as a page.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a summary.")
def status(plan: str, runs: int, as_json: bool, html: Path | None) -> None:
    """Show freshness, recent runs, the last run's timeline, and what is unusual."""
    from dwtools.cli.terminal import present
    from dwtools.jobs.plan import read_plan
    from dwtools.jobs.status import status

    present(status(read_plan(plan), runs), as_json, html)
