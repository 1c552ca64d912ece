"""The expectations of single rows, in SQL."""

import re
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core import types
from dwtools.core.errors import ConfigError, EngineError
from dwtools.core.types import Column, Kind
from dwtools.dialects import Expression, as_text, same
from dwtools.quality.checks import RowCheck
from dwtools.quality.conditions import sql_condition
from dwtools.quality.patterns import for_re2
from dwtools.quality.screens import Screen
from dwtools.quality.subject import NotCompiledError, Subject, Value, holds
from dwtools.tables.staged import NUMBER

_SPELLED_AS_IN_PYTHON = (Kind.TEXT, Kind.UNKNOWN, Kind.INTEGER, Kind.DECIMAL, Kind.DATE)


def row_check(subject: Subject, screen: Screen, where: Expression) -> RowCheck:
    name = screen.form.name
    arguments = screen.arguments
    if name == "sql":
        return RowCheck(where, holds(sa.not_(sql_condition(subject, arguments["condition"]))))
    values = [subject.value(column) for column in screen.columns]
    present = [value.sql.is_not(None) for value in values]
    if name in ("null", "not_null"):
        return RowCheck(where, present[0] if name == "null" else ~present[0])
    checked = _rows_to_check(where, present, arguments.get("ignore_row_if"))
    if name == "unique":
        return RowCheck(checked, find=lambda: _repeated_rows(subject, values, checked))
    if len(values) == 2:
        return RowCheck(checked, ~holds(_pair_passes(name, arguments, *values)))
    return RowCheck(checked, ~holds(_value_passes(subject, name, arguments, *values)))


def _rows_to_check(where: Expression, present: Sequence[Expression], ignore_row_if: str | None) -> Expression:
    """Return the condition for a row to be checked. By default one is left out if all its screened values are NULL."""
    match ignore_row_if:
        case "neither" | "never":
            return where
        case "either_value_is_missing" | "any_value_is_missing":
            return sa.and_(where, *present)
        case _:
            return where & sa.or_(*present)


def _value_passes(subject: Subject, name: str, arguments: dict[str, Any], value: Value) -> Expression:
    if name == "between":
        return value.is_within(arguments)
    if name == "length":
        return Value(f"The length of {value.name}", func.length(_text(value)), types.INTEGER).is_within(arguments)
    if "value_set" in arguments:
        tests = [value.is_in(arguments["value_set"])]
    elif "like" in name:
        patterns = arguments.get("like_pattern_list") or [arguments["like_pattern"]]
        text = as_text(value.sql, value.type) if value.written is None else value.written
        tests = [text.like(pattern, escape=arguments.get("escape")) for pattern in patterns]
    else:
        patterns = arguments.get("regex_list") or [arguments["regex"]]
        tests = [_matches(subject, _text(value), pattern) for pattern in patterns]
    found = sa.and_(*tests) if arguments.get("match_on") == "all" else sa.or_(*tests)
    return ~found if name.startswith("not_") else found


def _pair_passes(name: str, arguments: dict[str, Any], a: Value, b: Value) -> Expression:
    if name == "equal":
        return a.compare_with("==", b)
    if name != "in_set":
        return a.compare_with(">=" if arguments.get("or_equal") else ">", b)
    partners: dict[Any, list[Any]] = {}
    for first, second in arguments["value_pairs_set"]:
        partners.setdefault(first, []).append(second)
    return sa.or_(sa.false(), *(_is_among(a, [first]) & _is_among(b, seconds) for first, seconds in partners.items()))


def _is_among(value: Value, given: Sequence[Any]) -> Expression:
    if None in given:
        return value.is_in(given) | value.sql.is_(None)
    return value.is_in(given)


def _text(value: Value) -> Expression:
    """Return a value as the text that GX would see. If SQL would write it differently, GX must run the screen."""
    if value.written is not None:
        return value.written
    if value.type.kind not in _SPELLED_AS_IN_PYTHON:
        raise NotCompiledError
    return as_text(value.sql, value.type)


def _matches(subject: Subject, text: Expression, pattern: str) -> Expression:
    """Return SQL for whether text matches a Python pattern. If RE2 cannot run that, GX must run the screen."""
    if (translated := for_re2(pattern)) is None:
        raise NotCompiledError
    try:
        subject.workspace.fetch(sa.select(func.regexp_matches("", translated)))
    except EngineError:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ConfigError(f"The pattern is not a regular expression: {error.msg}. Correct it.") from None
        raise NotCompiledError from None  # such as a lookahead, which only Python has
    return func.regexp_matches(text, translated, type_=sa.Boolean)


def _repeated_rows(subject: Subject, values: Sequence[Value], checked: Expression) -> sa.Select[Any] | None:
    """Return the NUMBER of every row whose value occurs more than once, the first too. None if there is none."""
    key = [Column(f"k{i}", value.type) for i, value in enumerate(values)]
    parts = (value.sql.label(column.name) for value, column in zip(values, key, strict=True))
    rows = sa.select(subject.rows.c[NUMBER], *parts).where(checked).subquery()
    twins = subject.workspace.repeated(rows, key)
    return None if twins is None else sa.select(rows.c[NUMBER]).join_from(rows, twins, same(rows, twins, key))
