"""Checking a screen's arguments, and making them plain data."""

import math
import re
from collections.abc import Callable, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any

from dwtools.config.options import to_span
from dwtools.config.scalars import Spelled
from dwtools.core.errors import ConfigError
from dwtools.core.names import suggest
from dwtools.quality.catalog import Form

_IGNORE_PAIR_IF = ("both_values_are_missing", "either_value_is_missing", "neither")
_IGNORE_LIST_IF = ("all_values_are_missing", "any_value_is_missing", "never")


def plain(value: Any) -> Any:
    """Return a value as JSON can hold it. Dates, and numbers that a float would change, become text."""
    match value:
        case Enum():
            return plain(value.value)
        case Spelled():
            return plain(Decimal(str(value))) if isinstance(value, float) else str(value)
        case None | bool() | int() | str():
            return value
        case float():
            if math.isnan(value):
                return None
            return float(value) if math.isfinite(value) else str(value)
        case Decimal():
            return float(value) if value.is_finite() and Decimal(repr(float(value))) == value else str(value)
        case date() | time():
            return value.isoformat()
        case timedelta():
            return f"{value / timedelta(hours=1):f}".rstrip("0").rstrip(".") + " hours"
        case re.Pattern() if value.flags == re.UNICODE:
            return value.pattern
        case Mapping():
            return {str(name): plain(item) for name, item in value.items()}
        case set() | frozenset():
            return sorted(map(plain, value), key=repr)
        case list() | tuple() | range():
            return list(map(plain, value))
    for method in ("tolist", "dict"):  # NumPy's values, and GX's conditions
        if callable(getattr(value, method, None)):
            return plain(getattr(value, method)())
    raise ConfigError(f"a {type(value).__name__} cannot be an argument. Use text, numbers, dates and lists.")


def as_spelled(members: Any) -> Any:
    """Return a set's members with YAML's numbers as the text that was written.

    250.00 or 1.10 may be a code. A column of numbers reads the text as a number all the same.
    """
    if isinstance(members, list):
        return list(map(as_spelled, members))
    return str(members) if isinstance(members, Spelled) else members


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, list | dict)


def _list_of(test: Callable[[Any], bool], least: int = 0) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and len(value) >= least and all(map(test, value))


def _is_duration(value: Any) -> bool:
    try:
        return isinstance(to_span(value), timedelta)
    except ValueError:
        return False


# The names of some arguments, the test of their values, and what an error says they should be.
_RULES: list[tuple[str, Callable[[Any], bool], str]] = [
    ("column_A column_B to regex like_pattern condition unexpected_rows_query", _is_text, "text"),
    ("column_list column_set columns regex_list like_pattern_list", _list_of(_is_text, 1), "a list of texts"),
    ("value_set", _list_of(_is_scalar), "a list of values"),
    ("value_pairs_set", _list_of(lambda pair: _list_of(_is_scalar)(pair) and len(pair) == 2), "a list of pairs"),
    ("min_value max_value", _is_scalar, "one value"),
    ("strict_min strict_max or_equal exact_match optional", lambda value: isinstance(value, bool), "true or false"),
    ("mostly", lambda value: _is_number(value) and 0 <= value <= 1, "a fraction from 0 to 1"),
    ("value tolerance", lambda value: _is_number(value) and value >= 0, "a number, 0 or more"),
    ("column_index", lambda value: type(value) is int and value >= 0, "a whole number, 0 or more"),
    ("loads", lambda value: type(value) is int and value > 0, "a whole number, 1 or more"),
    ("escape", lambda value: _is_text(value) and len(value) == 1, "one character"),
    ("match_on", lambda value: value in ("any", "all"), "any or all"),
    ("max_age", _is_duration, "a duration such as '2 days'"),
]


def check_arguments(type: str, form: Form, arguments: Mapping[str, Any], fields: tuple[str, ...]) -> None:
    """Refuse what a compiled screen could not mean. `fields` are the other names that may stand beside them."""
    known = (*form.required, *form.optional)
    for name in arguments:
        if name not in known:
            raise ConfigError(f"there is no argument {name!r}. {suggest(name, (*known, *fields))}", value=name)
    if missing := [name for name in form.required if name not in arguments]:
        raise ConfigError(f"{' and '.join(missing)} must be given.")
    _check_values(type, known, arguments)
    _check_bounds(form, known, arguments)


def _check_values(type: str, known: tuple[str, ...], arguments: Mapping[str, Any]) -> None:
    ignoring = _IGNORE_PAIR_IF if "column_A" in known else _IGNORE_LIST_IF
    rules = [
        *_RULES,
        ("ignore_row_if", lambda value: value in ignoring, " or ".join(ignoring)),
        ("column", _list_of(_is_text, 1), "names") if type == "reference" else ("column", _is_text, "one name"),
    ]
    for names, test, wanted in rules:
        for name in names.split():
            if name in arguments and not test(arguments[name]):
                raise ConfigError(f"{name}= is wrong: it should be {wanted}.", option=name)


def _check_bounds(form: Form, known: tuple[str, ...], arguments: Mapping[str, Any]) -> None:
    low = arguments.get("min_value")
    high = arguments.get("max_value")
    if form.is_per_row and "min_value" in known and low is None and high is None:
        raise ConfigError("min_value or max_value must be given.")
    if isinstance(low, int | float) and isinstance(high, int | float) and low > high:
        raise ConfigError("min_value is above max_value. Swap them.")
