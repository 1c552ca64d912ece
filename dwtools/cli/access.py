"""`dwtools access`."""

import json
import sys
from pathlib import Path

import click


@click.command()
@click.argument("connection", required=False)
@click.option("--html", type=Path, metavar="FILE", help="Also write the result as a page.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a summary.")
def access(connection: str | None, html: Path | None, as_json: bool) -> None:
    """List which roles can read or change each table of a PostgreSQL database: by default, the plan's warehouse."""
    from dwtools.governance.access import access
    from dwtools.jobs.plan import read_plan
    from dwtools.tables import connect

    found = access(connect(connection) if connection else read_plan().warehouse)
    if html:
        found.to_html(html)
    lines = [str(found), *(f"! {problem}" for problem in found.problems)]
    for table in found.tables.values():
        lines.append(f"{table.name} ({table.mark})" if table.mark else table.name)
        for action in ("read", "change"):
            lines.append(f"  {action}: {', '.join(f'{role} ({how})' for role, how in table.ways(action).items())}")
    printable = ("".join(c if c.isprintable() else repr(c)[1:-1] for c in line) for line in lines)
    click.echo(json.dumps(found.to_dict(), indent=2) if as_json else "\n".join(printable))
    sys.exit(0 if found.ok else 1)
