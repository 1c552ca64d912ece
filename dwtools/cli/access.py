"""`dwtools access`."""

from pathlib import Path

import click

from dwtools.cli.shared import outputs, plan_option, show


@click.command()
@click.argument("connection", required=False)
@plan_option
@outputs
def access(connection: str | None, plan: str, html: Path | None, as_json: bool) -> None:
    """List who can read or change each table.

    CONNECTION is a PostgreSQL database, by default the plan's warehouse.
    """
    from dwtools.governance.access import access
    from dwtools.plans.plan import read_plan
    from dwtools.tables import connect

    found = access(connect(connection) if connection else read_plan(plan).warehouse)
    lines = [f"! {problem}" for problem in found.problems]
    for table in found.tables.values():
        lines.append(f"{table.name} ({table.mark})" if table.mark else table.name)
        for action in ("read", "change"):
            roles = ", ".join(f"{role} ({how})" for role, how in table.ways(action).items())
            lines.append(f"  {action}: {roles}")
    show(found, lines, as_json, html)
