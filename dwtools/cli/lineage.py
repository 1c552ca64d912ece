"""`dwtools lineage` and `dwtools trace`."""

import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from dwtools.display import Result
    from dwtools.governance.trace import Trace


def of_plan(command: Any) -> Any:
    for option in (
        click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a summary."),
        click.option("--html", type=Path, metavar="FILE", help="Also write the result as a page."),
        click.option("--plan", default="params/plan.yml", metavar="FILE", help="By default params/plan.yml."),
    ):
        command = option(command)
    return command


def show(result: "Result", details: Iterable[str], as_json: bool, html: Path | None) -> None:
    if html:
        result.to_html(html)
    lines = ("".join(c if c.isprintable() else repr(c)[1:-1] for c in line) for line in (str(result), *details))
    click.echo(json.dumps(result.to_dict(), indent=2) if as_json else "\n".join(lines))
    sys.exit(0 if result.ok else 1)


@click.command()
@click.argument("name", required=False)
@click.option("--downstream", is_flag=True, help="Show what NAME feeds instead.")
@click.option("--no-influences", is_flag=True, help="Leave out the columns that only filter, join or group.")
@of_plan
def lineage(
    name: str | None, downstream: bool, no_influences: bool, plan: str, html: Path | None, as_json: bool
) -> None:
    """Show where the plan's tables come from, or NAME: a table or table.column."""
    from dwtools.jobs.lineage.build import lineage

    if not name and (downstream or no_influences):
        raise click.UsageError("Name a table or a column to start from.")
    found = lineage(plan)
    if name:
        found = (found.downstream if downstream else found.upstream)(name, influences=not no_influences)
    show(found, found.lines(), as_json, html)


@click.command()
@click.argument("table")
@click.argument("value", metavar="[KEY]", required=False)
@click.option("-k", "--key", "parts", nargs=2, multiple=True, metavar="COLUMN VALUE", help="One part of the key.")
@click.option("--null", "nulls", multiple=True, metavar="COLUMN", help="A part of the key that is NULL.")
@of_plan
def trace(
    table: str, value: str | None, parts: Any, nulls: tuple[str, ...], plan: str, html: Path | None, as_json: bool
) -> None:
    """Show which load, run, source and plan wrote a row of TABLE, which is in the warehouse or connection:table."""
    from dwtools.governance.trace import trace
    from dwtools.jobs.places import Places, refuse_login
    from dwtools.jobs.plan import sites_despite_faults
    from dwtools.tables import Table

    if (value is None) != bool(parts or nulls):
        raise click.UsageError("Give the key's value, or else -k COLUMN VALUE for each of its parts.")
    refuse_login(table)
    named = Places().named(table)
    rows = named if isinstance(named, Table) else sites_despite_faults(plan, None, None)[0].database.table(table)
    found = trace(rows, dict(parts) | dict.fromkeys(nulls) if value is None else value)
    show(found, _lines(found), as_json, html)


def _lines(found: "Trace") -> Iterator[str]:
    for row in found.rows:
        yield from [row.version] * bool(row.version)
        facts = row.load.facts if row.load else {"Load": "none wrote it"}
        yield from (f"  {name + ':':16}{value}" for name, value in facts.items())
    yield from map(str, (*found.mendings, *found.notes))
