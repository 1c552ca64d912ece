"""The options that several commands have, and how each prints a result and exits."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import click

from dwtools.config.project import DEFAULT_PLAN, project_of, shown, within
from dwtools.core.text import printable

if TYPE_CHECKING:
    from dwtools.display import Result

Pairs = tuple[tuple[str, str], ...]
ENVIRONMENT = "dwtools.environment"  # where click's context keeps the value of --env


def check_environment() -> None:
    """Refuse an `--env` that the project lacks. Call it once the project is known."""
    if (name := click.get_current_context().meta.get(ENVIRONMENT)) is not None:
        from dwtools.config.connections import connections_file

        connections_file(name)


def _enter_project(context: click.Context, option: click.Parameter, plan: str) -> str:
    """Make the whole command work in the plan's project, and return the plan's path within that."""
    project = project_of(plan)
    context.with_resource(within(project.folder))
    check_environment()
    return shown(project.plan)


plan_option = click.option(
    "--plan", default=DEFAULT_PLAN, metavar="FILE", callback=_enter_project, help=f"By default {DEFAULT_PLAN}."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a summary.")


def outputs(command: Any) -> Any:
    """Add the options `--html` and `--json`."""
    html_option = click.option("--html", type=Path, metavar="FILE", help="Also write the result as a page.")
    return html_option(json_option(command))


def show(result: "Result", details: Iterable[str], as_json: bool, html: Path | None = None) -> NoReturn:
    """Print a result and exit. Control characters are escaped, since a name or a value may hold them."""
    if html:
        result.to_html(html)
    if as_json:
        click.echo(json.dumps(result.to_dict(), indent=2))
    else:
        for line in (str(result), *details):
            click.echo(printable(line))
    sys.exit(0 if result.ok else 1)
