"""`dwtools profile`, `diff` and `status`, which only read."""

from pathlib import Path
from typing import Any

import click

from dwtools.cli.shared import Pairs, outputs, plan_option


def _source_options(command: Any) -> Any:
    """Add the options that `profile` and `diff` share."""
    for option in (
        click.option("--sensitive", multiple=True, metavar="COLUMN", help="A column whose values are masked."),
        click.option(
            "-o",
            "--file-option",
            "file_options",
            nargs=2,
            multiple=True,
            metavar="KEY VALUE",
            help="How to read files, as in -o date_order dmy.",
        ),
        outputs,
    ):
        command = option(command)
    return command


@click.command()
@click.argument("source")
@_source_options
def profile(source: str, as_json: bool, html: Path | None, file_options: Pairs, sensitive: tuple[str, ...]) -> None:
    """Describe a file, connection:table, or a whole database."""
    from dwtools.cli.terminal import open_source, present
    from dwtools.plans.advice import advised, advising, in_command
    from dwtools.profiling.profile import profile

    with advising(in_command):
        found = profile(open_source(source, file_options), sensitive=sensitive)
    present(advised(found, in_command), as_json, html)


@click.command()
@click.argument("old")
@click.argument("new")
@click.option(
    "-k", "--key", multiple=True, help="A column that identifies a row. Repeat it, or use commas, for several."
)
@click.option("--columns", multiple=True, help="Compare only these.")
@click.option("--exclude", multiple=True, help="Compare all but these.")
@click.option("--where", metavar="SQL", help="Compare only the rows that meet this condition.")
@click.option("--rename", nargs=2, multiple=True, metavar="OLD NEW", help="A column that has another name in NEW.")
@click.option("--tolerance", nargs=2, multiple=True, metavar="COLUMN AMOUNT", help="How far its values may differ.")
@click.option("--ignore-case", is_flag=True, help="Letter case is no difference.")
@click.option("--ignore-whitespace", is_flag=True, help="Extra whitespace is no difference.")
@click.option("--checksum", is_flag=True, help="Compare sums on the servers, and fetch only rows near a difference.")
@click.option("--export", metavar="FILE", help="Write all differing rows to a .csv, .parquet or .xlsx file.")
@_source_options
def diff(
    old: str, new: str, as_json: bool, html: Path | None, file_options: Pairs, export: str | None, **given: Any
) -> None:
    """Compare OLD with NEW, each a file or connection:table."""
    from dwtools.cli.terminal import open_source, present
    from dwtools.diffing.diff import diff
    from dwtools.plans.advice import advised, advising, in_command

    for option in ("key", "columns", "exclude", "sensitive"):
        given[option] = [name for names in given[option] for name in names.split(",")] or None
    given |= {"rename": dict(given["rename"]), "tolerance": dict(given["tolerance"])}
    method: Any = "checksum" if given.pop("checksum") else "rows"
    with advising(in_command):
        found = diff(open_source(old, file_options), open_source(new, file_options), method=method, **given)
    if export:
        found.export(export)
    present(advised(found, in_command), as_json, html)


@click.command()
@plan_option
@click.option("--runs", type=click.IntRange(1), default=30, metavar="N", help="How many runs to show. By default 30.")
@outputs
def status(plan: str, runs: int, as_json: bool, html: Path | None) -> None:
    """Show freshness, recent runs, and what is unusual."""
    from dwtools.cli.terminal import present
    from dwtools.monitoring.status import status

    present(status(plan, runs=runs), as_json, html)
