"""YAML's values that remember how they were written, since only the option that takes one knows what it means."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime
from typing import Any

TRUTHS = dict.fromkeys(["true", "yes", "on"], True) | dict.fromkeys(["false", "no", "off"], False)


class Spelled:
    text: str

    def __str__(self) -> str:
        return self.text


class _Float(Spelled, float):
    """A number that prints as it was written. 1.10 may be a code, and a decimal may have more digits than a float."""

    def __repr__(self) -> str:
        return self.text


class Listed(Spelled, str):
    """Text with commas and no quotes. Where names are wanted, it is a list of them."""


class _Dated(Spelled, str):
    """A date that stays text. 2024-01-01 may name a sheet or a column, and an option that wants a date reads text."""


def as_cell(given: Any) -> Any:
    """Return the value of a row's cell, which no option gives a type to. An unquoted date becomes a date."""
    with suppress(ValueError):
        if isinstance(given, _Dated):
            return (datetime if ":" in given else date).fromisoformat(given)
    return given


def spelled(text: str) -> Any:
    """Return an unquoted number with a point, date or text with commas, as a value that remembers its text."""
    value: Spelled
    if "," in text:
        value = Listed(text)
    elif re.match(r"\d{4}-", text):
        value = _Dated(text)
    else:
        value = _Float(text)
    value.text = text
    return value


def names_in(given: Any) -> Any:
    """Return an option's value as a list of names. One name, or none, will do for a list."""
    if given is None:
        return []
    if isinstance(given, Listed):
        return [name for part in given.split(",") if (name := part.strip())]
    if isinstance(given, Iterable) and not isinstance(given, str):
        return given
    return [given]
