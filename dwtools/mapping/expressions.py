"""A mapping's SQL expressions. Each sees one row of its own table, and nothing else."""

import json
import re
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from dwtools.core.errors import ConfigError, EngineError
from dwtools.core.types import TEXT
from dwtools.dialects import Expression, Workspace, cast

_BEYOND_A_ROW = {"SUBQUERY": "a subquery", "WINDOW": "a window function", "STAR": "*", "PARAMETER": "a parameter"}
_EXTREMES = ("greatest", "least")


def inputs_of(workspace: Workspace, text: str) -> list[str]:
    """Return the names in an expression. It is parsed alone, so that it cannot reach out of its brackets."""
    found = [_parsed(workspace, sql) for sql in (f"SELECT {text}\n", f"SELECT (\n{text}\n)")]
    if any(parsed["error"] or len(parsed["statements"]) != 1 for parsed in found):
        reason = f" ({found[0]['error_message']})" if found[0].get("error_type") == "parser" else ""
        raise ConfigError(f"Its expression is not one SQL expression{reason}.")
    nodes = list(_nodes(found[1]))
    if beyond := next((_BEYOND_A_ROW[node["class"]] for node in nodes if node["class"] in _BEYOND_A_ROW), None):
        raise ConfigError(f"An expression sees one row, so it cannot have {beyond}. Make a view in the source.")
    return list(dict.fromkeys(node["column_names"][0] for node in nodes if node["class"] == "COLUMN_REF"))


def ordered_in(workspace: Workspace, text: str) -> set[str]:
    """Return, in lower case, the names that an expression compares by order, just as they are."""
    found = set()
    for node in _nodes(_parsed(workspace, f"SELECT (\n{text}\n)")):
        if re.search("LESSTHAN|GREATERTHAN|BETWEEN", node["type"]) or node.get("function_name") in _EXTREMES:
            found |= {own["column_names"][0].lower() for own in _operands(node) if own["class"] == "COLUMN_REF"}
    return found


def _operands(tree: Any, is_top: bool = True) -> Iterator[dict[str, Any]]:
    """Yield the expressions that are directly beneath a node of DuckDB's parse tree."""
    if isinstance(tree, dict) and "class" in tree and not is_top:
        yield tree
    elif isinstance(tree, dict | list):
        for part in tree.values() if isinstance(tree, dict) else tree:
            yield from _operands(part, is_top=False)


def _parsed(workspace: Workspace, sql: str) -> Any:
    return json.loads(workspace.scalar(sa.select(cast(sa.func.json_serialize_sql(sql), TEXT))))


def _nodes(tree: Any) -> Iterator[dict[str, Any]]:
    for node in _operands(tree):
        yield node
        yield from _nodes(node)


def binding_error(workspace: Workspace, rows: sa.FromClause, text: str) -> str | None:
    """Return why an expression cannot be worked out for such rows, if it cannot."""
    try:
        workspace.schema(sa.select(sa.literal_column("1")).select_from(rows).where(try_expression(text).is_(None)))
    except EngineError as error:
        return re.sub(r"^.*?(Binder|Catalog) Error: ", "", str(error))
    return None


def try_expression(text: str) -> Expression:
    """Return a list of the expression's one value, or NULL in a row where it fails."""
    return sa.Function("try", sa.func.list_value(sa.literal_column(f"(\n{text}\n)")))
