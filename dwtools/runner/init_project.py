"""Drafting a new project."""

import io
import os
import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from dwtools.capture.feed import SEQUENCE
from dwtools.config.project import DEFAULT_PLAN
from dwtools.config.source_location import citing
from dwtools.core.address import SECRET_OPTION, Address
from dwtools.core.errors import ConfigError, Error
from dwtools.core.files import private_folder
from dwtools.core.names import CURSOR_NAME, KEY_PREFIX, distinct, is_ours, plural
from dwtools.dialects import Shape, TableName
from dwtools.execution.notebook_files import PACKAGED
from dwtools.ledger.schema import RESERVED
from dwtools.profiling.keys import likely_cursors
from dwtools.runner.plan_schema import LINE, write_schema
from dwtools.tables import Database, connect

_VIEWS_NAMED = 10
_HEADING = """# The tables to load. Add kind: scd to an entry to keep its history.
# If it is loaded already, then run once: dwtools load TABLE -p adopt true
"""
_EXAMPLE = """  # visits: {from: "ehr:visits", key: id, cursor: updated_at}
  # payers: {from: incoming/payers.csv, key: id, missing: delete}
"""


def create(folder: Path, connections: str, plan: str) -> None:
    """Lay out a project. No file that exists is changed."""
    if existing := [name for name in ("connections.yml", "plan.yml") if (folder / "params" / name).exists()]:
        raise ConfigError(f"{folder / 'params' / existing[0]} exists already. Start the project in another folder.")
    files = {
        "params/connections.yml": "# A name, then a URL or a database file. Write passwords as ${A_VARIABLE}.\n"
        + connections,
        "params/plan.yml": LINE + _HEADING + plan,
        "params/nightly.yml": "# Parameters of notebooks/nightly.ipynb.\nplan: params/plan.yml\n",
        "reports/.gitignore": "*\n!.gitignore\n",
        ".gitignore": "reports/\n.dwtools/\n*.duckdb\n*.duckdb.wal\n.*.locks/\n.*.lock\n.ipynb_checkpoints/\n",
        **{f"notebooks/{path.name}": path.read_text(encoding="utf-8") for path in PACKAGED.glob("*.ipynb")},
    }
    private_folder(folder / "reports")
    for name, text in files.items():
        if not (path := folder / name).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
    write_schema(folder / DEFAULT_PLAN)


def draft(folder: Path, source: str | None, schema: str | None = None, history: bool = False) -> list[str]:
    """Start a project, with a plan for every table of `source`. Return what to tell the user."""
    if source is None:
        create(folder, "warehouse: warehouse.duckdb\n", "warehouse: warehouse\ntables:\n" + _EXAMPLE)
        return ["Name your sources in params/connections.yml and your tables in params/plan.yml."]
    database = connect(source)
    shapes, views = _read_source(database, schema)
    tables = _plan_entries(shapes, history)
    variables: list[str] = []
    if "${" not in source:  # or else its secrets are in variables already
        source, variables = _without_secrets(database.address, folder)
    connections = _yaml({"source": source, "warehouse": "warehouse.duckdb"})
    create(folder, connections, _yaml({"warehouse": "warehouse", "tables": tables}))

    lines = [
        f"Drafted params/plan.yml with {plural(len(tables), 'table')} of {schema or 'the default schema'}. "
        "Check its keys and cursors."
    ]
    if views:
        more = ", ..." if len(views) > _VIEWS_NAMED else ""
        lines.append(f"It leaves out views and partitions: {', '.join(views[:_VIEWS_NAMED])}{more}.")
    for variable in variables:
        lines.append(f"The password was not saved. Put it in the environment variable {variable}.")
    return lines


def _read_source(database: Database, schema: str | None) -> tuple[dict[TableName, Shape], list[str]]:
    """Return the shape of each table to load, and the names of the views and partitions, which are left out."""
    database.must_exist()
    with citing(lambda error: _with_login_hint(database.address, error)), database.session() as session:
        names = [name for name in session.tables(schema, views=False) if name not in RESERVED and not is_ours(name)]
        shapes = {TableName(name, schema): session.describe(TableName(name, schema)) for name in names}
        views = sorted({*session.tables(schema)} - {*session.tables(schema, views=False)})
    shapes = {name: shape for name, shape in shapes.items() if shape.primary_key != (SEQUENCE.name,)}  # audit tables
    if not shapes:
        raise ConfigError(
            f"{database.label} has no tables in {schema or 'its default schema'}. Name another with --schema."
        )
    return shapes, views


def _plan_entries(shapes: dict[TableName, Shape], history: bool) -> CommentedMap:
    """Return a one-line entry for each table. With `history`, those that have a key are dimensions."""
    tables = CommentedMap()
    targets = distinct([re.sub("[.:]", "_", name.name) for name in shapes])
    for target, (name, shape) in zip(targets, shapes.items(), strict=True):
        guessed = _guess_key_and_cursor(shape)
        has_key = "key" in guessed
        kind = {"kind": "scd"} if history and has_key else {}
        entry = CommentedMap(kind | {"from": DoubleQuotedScalarString(f"source:{name}")} | guessed)
        entry.fa.set_flow_style()
        tables[target] = entry
        if not has_key:
            comment = "no primary key, so whole rows are compared"
            if history:
                comment += ", and no history is kept"
            tables.yaml_add_eol_comment(comment, target, column=0)
    return tables


def _with_login_hint(address: Address, error: Error) -> Error:
    """Say how to give a password, if the server asked for one and the URL has none."""
    if address.url.password or "password" not in str(error).lower():
        return error
    hint = f" Write the URL in single quotes, as '{address.url.drivername}://USER:${{PASSWORD}}@...', and set PASSWORD."
    return error.reword(f"{error}{hint}")


def _guess_key_and_cursor(shape: Shape) -> dict[str, Any]:
    key = [column.name for column in shape.columns if column.name.lower().startswith(KEY_PREFIX)]
    key = key or list(shape.primary_key)
    # Without a key, a cursor would keep every version of a row.
    cursors = [name for name in likely_cursors(shape.columns) if key or name.lower() == CURSOR_NAME]
    fields: dict[str, Any] = {}
    if key:
        fields["key"] = key[0] if len(key) == 1 else key
    if cursors:
        fields["cursor"] = cursors[0]
    return fields


def _without_secrets(address: Address, folder: Path) -> tuple[str, list[str]]:
    """Return a URL to save in the project, with a ${VARIABLE} for each secret, and the names of those variables."""
    if address.path:
        inside = address.path.is_relative_to(folder.resolve())
        path = Path(os.path.relpath(address.path, folder.resolve())) if inside else address.path
        return f"{address.url.drivername}:///{path.as_posix()}", []
    secret_options = {
        option: f"SOURCE_{re.sub('[^A-Z]', '_', option.upper())}"
        for option in address.url.query
        if SECRET_OPTION.search(option)
    }
    variables = list(secret_options.values())
    url = address.url.update_query_dict(secret_options)
    if url.password:
        url = url.set(password="SOURCE_PASSWORD")
        variables.append("SOURCE_PASSWORD")

    def as_variable(match: re.Match[str]) -> str:
        return "${" + match[0] + "}" if match[0] in variables else match[0]

    # The braces are added last, since rendering the URL would escape them.
    return re.sub(r"SOURCE_[A-Z_]+", as_variable, url.render_as_string(hide_password=False)), variables


def _yaml(content: dict[str, Any]) -> str:
    writer = YAML()
    text = io.StringIO()
    writer.width = 4096
    writer.dump(content, text)
    return text.getvalue()
