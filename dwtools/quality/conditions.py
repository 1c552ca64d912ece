"""GX's row conditions, and users' conditions in SQL."""

import json
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from dwtools.core import types
from dwtools.core.errors import ConfigError
from dwtools.dialects import Expression, cast
from dwtools.quality.subject import OPERATORS, NotCompiledError, Subject, holds

_LEGACY = re.compile(
    r"""\s*col\("(?P<column>[^"]+)"\)\s*(?:(?i:\.notnull\(\))|(?P<operator>[<>]=?|[=!]=)\s*(?:
    (?P<number>[+-]?\d+(?:\.\d*)?(?:[eE][+-]?\d+)?)|(?:date\()?(?P<quote>["'])(?P<text>[^"']*)(?P=quote)\)?))\s*""",
    re.VERBOSE,
)


def read_condition(given: Any, parser: str | None = None) -> dict[str, Any]:
    """Return a row condition in the form that GX saves today, given that form or the older text."""
    if isinstance(given, str):
        return _from_text(given, parser)
    match given:
        case {"column": str(name)}:
            return read_condition(given | {"column": {"name": name}})
        case {"other_column": str(name)}:
            return read_condition(given | {"other_column": {"name": name}})
        case {"type": "and" | "or", "conditions": [_, *_] as parts}:
            return {"type": given["type"], "conditions": list(map(read_condition, parts))}
        case (
            {"type": "nullity", "column": {"name": str()}, "is_null": bool()}
            | {"type": "comparison", "column": {"name": str()}, "operator": "IN" | "NOT_IN", "parameter": list()}
            | {"type": "pass_through", "pass_through_filter": str()}
        ):
            return dict(given)
        case {"type": "comparison", "column": {"name": str()}, "parameter": str() | int() | float()}:
            if str(given.get("operator")) in OPERATORS:
                return dict(given)
        case {"type": "column_comparison", "column": {"name": str()}, "other_column": {"name": str()}}:
            if str(given.get("operator")) in OPERATORS:
                return dict(given)
    raise ConfigError(
        """row_condition= is wrong: it should be a condition as GX saves it, or like col("age") > 18.""",
        option="row_condition",
    )


def _from_text(text: str, parser: str | None) -> dict[str, Any]:
    """Read a condition such as col("age") > 18. Any other text is passed through to GX, for pandas to read."""
    found = _LEGACY.fullmatch(text)
    if not found and str(parser).startswith("great_expectations"):
        raise ConfigError(
            """row_condition= cannot be read. Write it like col("age") > 18 or col("age").notnull().""",
            option="row_condition",
        )
    if not found:
        return {"type": "pass_through", "pass_through_filter": text}
    column = {"name": found["column"]}
    if not found["operator"]:
        return {"type": "nullity", "column": column, "is_null": False}
    value = found["text"] if found["number"] is None else _to_number(found["number"])
    return {"type": "comparison", "column": column, "operator": found["operator"], "parameter": value}


def _to_number(text: str) -> int | float:
    return int(text) if text.lstrip("+-").isdigit() else float(text)


def leaves(condition: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """Yield the simple conditions that a condition joins with `and` and `or`."""
    if not condition:
        return
    if "conditions" not in condition:
        yield condition
        return
    for part in condition["conditions"]:
        yield from leaves(part)


def applies(subject: Subject, condition: dict[str, Any] | None) -> Expression:
    """Return SQL for whether a row meets a row condition. As in GX on pandas, NULL differs from every given value."""
    if condition is None:
        return sa.true()
    type = condition["type"]
    operator = condition.get("operator", "")
    if type == "pass_through":
        raise NotCompiledError
    if type in ("and", "or"):
        parts = [applies(subject, part) for part in condition["conditions"]]
        return sa.and_(*parts) if type == "and" else sa.or_(*parts)
    value = subject.value(condition["column"]["name"])
    if type == "nullity":
        return value.sql.is_(None) if condition["is_null"] else value.sql.is_not(None)
    if type == "column_comparison":
        return holds(value.compare_with(operator, subject.value(condition["other_column"]["name"])))
    given = condition["parameter"]
    if operator in ("<", "<=", ">", ">="):
        return holds(value.compare(operator, given))
    is_among = holds(value.is_in(given if isinstance(given, list) else [given]))
    return is_among if operator in ("==", "IN") else ~is_among


def sql_condition(subject: Subject, text: str) -> Expression:
    """Return a user's condition as SQL. It is parsed alone first, so that it cannot reach out of its brackets."""
    workspace = subject.workspace
    serialised = sa.func.json_serialize_sql(f"SELECT {text}\n")
    parsed = json.loads(workspace.local.scalar(sa.select(cast(serialised, types.TEXT))))
    if parsed["error"] or len(parsed["statements"]) != 1:
        reason = f" ({parsed['error_message']})" if parsed.get("error_type") == "parser" else ""
        raise ConfigError(f"The condition is not one SQL expression{reason}. Write it as in a WHERE clause.")
    condition: Expression = sa.literal_column(f"(\n{text}\n)")
    bound = workspace.schema(sa.select(condition).select_from(subject.rows).where(condition.is_not(None)))
    if bound.types != [pa.bool_()]:
        raise ConfigError("The condition is neither true nor false. Write it as in a WHERE clause.")
    return condition
