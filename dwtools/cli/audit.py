"""`dwtools audit`: the triggers that keep a source table's history."""

from typing import TYPE_CHECKING, Any

import click

from dwtools.core.text import printable

if TYPE_CHECKING:
    from dwtools.tables import DatabaseTable


@click.group()
def audit() -> None:
    """Keep a source table's history, with triggers."""


def _arguments(command: Any) -> Any:
    command = click.argument("names", nargs=-1, required=True, metavar="TABLE...")(command)
    return click.argument("connection")(command)


def _tables(connection: str, names: tuple[str, ...]) -> list["DatabaseTable"]:
    from dwtools.tables import connect

    database = connect(connection)
    return [database.table(name) for name in dict.fromkeys(names)]


@audit.command()
@_arguments
def install(connection: str, names: tuple[str, ...]) -> None:
    """Install the audit layer, or bring it up to date."""
    from dwtools.capture.audit_layer import install_audit

    tables = _tables(connection, names)
    changed = install_audit(tables)
    for table in tables:
        name = str(table.relation)
        outcome = "installed" if name in changed else "up to date"
        click.echo(f"{printable(name)}: {outcome}")


@audit.command()
@_arguments
@click.option("--drop", is_flag=True, help="Drop the audit table too, with its history.")
def remove(connection: str, names: tuple[str, ...], drop: bool) -> None:
    """Drop the triggers and the view, and keep the history."""
    from dwtools.capture.audit_layer import remove_audit

    history = "dropped" if drop else "kept"
    for table in _tables(connection, names):
        was_installed = remove_audit(table, drop)
        outcome = f"removed, history {history}" if was_installed else "nothing to remove"
        click.echo(f"{printable(str(table.relation))}: {outcome}")


@audit.command()
@_arguments
def sql(connection: str, names: tuple[str, ...]) -> None:
    """Print the script that installs the audit layer, and change nothing."""
    from dwtools.capture.audit_layer import audit_sql

    click.echo("\n".join(map(audit_sql, _tables(connection, names))), nl=False)
