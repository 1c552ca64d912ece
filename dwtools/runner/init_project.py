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
from dwtools.tables import connect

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
    """Start a project, with a plan for every table of `source`. Returns what to tell the user."""
    if source is None:
        create(folder, "warehouse: warehouse.duckdb\n", "warehouse: warehouse\ntables:\n" + _EXAMPLE)
        return ["Name your sources in params/connections.yml and your tables in params/plan.yml."]
    database = connect(source)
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
    tables = CommentedMap()
    targets = distinct([re.sub("[.:]", "_", name.name) for name in shapes])
    for target, (name, shape) in zip(targets, shapes.items(), strict=True):
        kind = {"kind": "scd"} if history and "key" in _guess(shape) else {}
        tables[target] = entry = CommentedMap(
            kind | {"from": DoubleQuotedScalarString(f"source:{name}")} | _guess(shape)
        )
        entry.fa.set_flow_style()
        if "key" not in entry:
            tables.yaml_add_eol_comment(
                "no primary key, so whole rows are compared" + ", and no history is kept" * history, target, column=0
            )
    spelled, variables = (source, []) if "${" in source else _without_secrets(database.address, folder)
    create(
        folder,
        _yaml({"source": spelled, "warehouse": "warehouse.duckdb"}),
        _yaml({"warehouse": "warehouse", "tables": tables}),
    )
    return [
        f"Drafted params/plan.yml with {plural(len(tables), 'table')} of {schema or 'the default schema'}. "
        "Check its keys and cursors.",
        *[f"It leaves out views and partitions: {', '.join(views[:10])}{', ...' * (len(views) > 10)}."] * bool(views),
        *(f"The password was not saved. Put it in the environment variable {variable}." for variable in variables),
    ]


def _with_login_hint(address: Address, error: Error) -> Error:
    """Say how to give a password, if the server asked for one and the URL has none."""
    if address.url.password or "password" not in str(error).lower():
        return error
    hint = f" Write the URL in single quotes, as '{address.url.drivername}://USER:${{PASSWORD}}@...', and set PASSWORD."
    return error.reword(f"{error}{hint}")


def _guess(shape: Shape) -> dict[str, Any]:
    key = [c.name for c in shape.columns if c.name.lower().startswith(KEY_PREFIX)] or list(shape.primary_key)
    # Without a key, a cursor would keep every version of a row.
    cursors = [name for name in likely_cursors(shape.columns) if key or name.lower() == CURSOR_NAME]
    return ({"key": key[0] if len(key) == 1 else key} if key else {}) | ({"cursor": cursors[0]} if cursors else {})


def _without_secrets(address: Address, folder: Path) -> tuple[str, list[str]]:
    if address.path:
        inside = address.path.is_relative_to(folder.resolve())
        path = Path(os.path.relpath(address.path, folder.resolve())) if inside else address.path
        return f"{address.url.drivername}:///{path.as_posix()}", []
    secret = {
        option: f"SOURCE_{re.sub('[^A-Z]', '_', option.upper())}"
        for option in address.url.query
        if SECRET_OPTION.search(option)
    }
    url = address.url.update_query_dict(secret)
    variables = [*secret.values(), *(["SOURCE_PASSWORD"] if url.password else [])]
    spelled = (url.set(password="SOURCE_PASSWORD") if url.password else url).render_as_string(hide_password=False)
    return re.sub(r"SOURCE_[A-Z_]+", lambda m: f"${{{m[0]}}}" if m[0] in variables else m[0], spelled), variables


def _yaml(content: dict[str, Any]) -> str:
    writer = YAML()
    text = io.StringIO()
    writer.width = 4096
    writer.dump(content, text)
    return text.getvalue()
