"""The command line. Exit status: 0 clean, 1 the data needs attention, 2 it could not run or a table failed."""

import sys
import traceback
from pathlib import Path
from typing import Any

import click

from dwtools import __version__
from dwtools.cli.access import access
from dwtools.cli.audit import audit
from dwtools.cli.backup import backup, restore, trail, verify
from dwtools.cli.lineage import lineage, trace
from dwtools.cli.mail import mail, watch
from dwtools.cli.promote import environment_option, promote
from dwtools.cli.run import Pairs, load, run, tell
from dwtools.cli.schedule import schedule
from dwtools.cli.status import status
from dwtools.core.errors import Error

_COULD_NOT_RUN = 2


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="dwtools")
@environment_option
def commands() -> None:
    """Keep a data warehouse provably equal to its sources.

    Exit status: 0 clean, 1 the data needs attention, 2 it could not run or a table failed.
    """


def _outputs(command: Any) -> Any:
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
        click.option("--html", type=Path, metavar="FILE", help="Also write the result as a page."),
        click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a summary."),
    ):
        command = option(command)
    return command


@commands.command()
@click.argument("source")
@_outputs
def profile(source: str, as_json: bool, html: Path | None, file_options: Pairs, sensitive: tuple[str, ...]) -> None:
    """Describe SOURCE: a file, connection:table, or a whole database."""
    from dwtools.cli.terminal import open_source, present
    from dwtools.profiling.profile import profile

    present(profile(open_source(source, file_options), sensitive=sensitive), as_json, html)


@commands.command()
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
@click.option("--export", type=Path, metavar="FILE", help="Write all differing rows to a .csv, .parquet or .xlsx file.")
@_outputs
def diff(
    old: str, new: str, as_json: bool, html: Path | None, file_options: Pairs, export: Path | None, **given: Any
) -> None:
    """Compare OLD with NEW, each a file or connection:table."""
    from dwtools.cli.terminal import open_source, present
    from dwtools.diffing.diff import diff

    for option in ("key", "columns", "exclude", "sensitive"):
        given[option] = [name for names in given[option] for name in names.split(",")] or None
    given |= {"rename": dict(given["rename"]), "tolerance": dict(given["tolerance"])}
    method: Any = "checksum" if given.pop("checksum") else "rows"
    found = diff(open_source(old, file_options), open_source(new, file_options), method=method, **given)
    if export:
        found.export(export)
    present(found, as_json, html)


commands.add_command(access)
commands.add_command(audit)
commands.add_command(backup)
commands.add_command(restore)
commands.add_command(trail)
commands.add_command(verify)
commands.add_command(mail)
commands.add_command(load)
commands.add_command(lineage)
commands.add_command(promote)
commands.add_command(run)
commands.add_command(schedule)
commands.add_command(status)
commands.add_command(trace)
commands.add_command(watch)


@commands.command()
@click.argument("folder", type=Path, default=".", metavar="[DIR]")
@click.option("--from", "source", metavar="URL", help="A database, by URL or path, whose tables the plan should load.")
@click.option("--schema", help="Its schema, if not the default one.")
def init(folder: Path, source: str | None, schema: str | None) -> None:
    """Start a project, and draft its plan."""
    from dwtools.jobs.project import draft

    for line in draft(folder, source, schema):
        click.echo(line)
    click.echo(f"Then, in {folder.absolute()}, run: dwtools run nightly")


@commands.command()
@click.argument("folder", type=Path, default="demo", metavar="[DIR]")
@click.option("--warehouse", metavar="URL", help="An empty database to load, instead of a DuckDB file.")
def demo(folder: Path, warehouse: str | None) -> None:
    """Play three nights at a made-up clinic, and distribute to its three sites."""
    from dwtools.jobs.demo import HISTORY, play

    runs = []
    for step in play(folder, warehouse):
        if isinstance(step, str):
            click.secho(step, bold=True)
        else:
            runs.append(step)
            tell(step[0])
            click.echo()
    (night, page), (delivery, delivered) = runs[-2:]
    click.echo(f"Last night's report: {page}\nAll three nights: {page.with_name('index.html')}")
    click.echo(f"One patient's history: {page.with_name(HISTORY)}\nWhat the clinics got: {delivered}")
    sys.exit(max(night.exit_status, delivery.exit_status))


def main() -> None:
    # jsonschema imports this if it can, which takes over a second, for a format that no notebook has.
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
    try:
        commands(standalone_mode=False, prog_name="dwtools")
        return
    except click.ClickException as error:
        from dwtools.core.address import hide_passwords

        click.echo(hide_passwords(f"{error.format_message()}\nFor help: dwtools --help"), err=True)
    except (Error, OSError) as error:
        click.echo(f"Error: {error}", err=True)
    except click.Abort:
        click.echo("Stopped.", err=True)
    except Exception:  # Python would exit with 1, which means something milder here
        traceback.print_exc()
    sys.exit(_COULD_NOT_RUN)
