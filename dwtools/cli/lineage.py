"""`dwtools lineage` and `dwtools trace`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dwtools.cli.shared import outputs, plan_option, show

if TYPE_CHECKING:
    from dwtools.governance.trace import Trace


@click.command()
@click.argument("name", required=False)
@click.option("--downstream", is_flag=True, help="Show what NAME feeds instead.")
@click.option("--no-influences", is_flag=True, help="Leave out the columns that only filter, join or group.")
@plan_option
@outputs
def lineage(
    name: str | None, downstream: bool, no_influences: bool, plan: str, html: Path | None, as_json: bool
) -> None:
    """Show where the tables, a table or table.column come from."""
    from dwtools.governance.lineage.build import lineage

    if not name and (downstream or no_influences):
        raise click.UsageError("Name a table or a column to start from.")
    found = lineage(plan)
    if name:
        follow = found.downstream if downstream else found.upstream
        found = follow(name, influences=not no_influences)
    show(found, found.lines(), as_json, html)


@click.command()
@click.argument("table")
@click.argument("value", metavar="[KEY]", required=False)
@click.option("-k", "--key", "parts", nargs=2, multiple=True, metavar="COLUMN VALUE", help="One part of the key.")
@click.option("--null", "nulls", multiple=True, metavar="COLUMN", help="A part of the key that is NULL.")
@plan_option
@outputs
def trace(
    table: str, value: str | None, parts: Any, nulls: tuple[str, ...], plan: str, html: Path | None, as_json: bool
) -> None:
    """Show which load, run, source and plan wrote a row.

    TABLE is in the warehouse, or is connection:table.
    """
    from dwtools.governance.trace import trace
    from dwtools.plans.locations import Locations, refuse_login
    from dwtools.plans.plan import databases_despite_faults
    from dwtools.tables import Table

    has_value = value is not None
    has_parts = bool(parts or nulls)
    if has_value == has_parts:
        raise click.UsageError("Give the key's value, or else -k COLUMN VALUE for each of its parts.")
    refuse_login(table)
    rows = Locations().named(table)
    if not isinstance(rows, Table):
        warehouse = databases_despite_faults(plan, None, None)[0].database
        rows = warehouse.table(table)
    key = value if has_value else dict(parts) | dict.fromkeys(nulls)
    found = trace(rows, key)
    show(found, _lines(found), as_json, html)


def _lines(found: "Trace") -> Iterator[str]:
    for row in found.rows:
        if row.version:
            yield row.version
        facts = row.load.facts if row.load else {"Load": "none wrote it"}
        yield from (f"  {name + ':':16}{value}" for name, value in facts.items())
    yield from map(str, (*found.mendings, *found.notes))
