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
    """1.10 may be a code, and a decimal may have more digits than a float."""

    def __repr__(self) -> str:
        return self.text


class Listed(Spelled, str):
    """Text with commas and no quotes. Where names are wanted, it is a list of them."""


class _Dated(Spelled, str):
    """2024-01-01 may be a sheet's or a column's name. An option that wants a date reads text."""


def as_cell(given: Any) -> Any:
    """A value that no option gives a type to."""
    with suppress(ValueError):
        if isinstance(given, _Dated):
            return (datetime if ":" in given else date).fromisoformat(given)
    return given


def spelled(text: str) -> Any:
    """A number with a point, a date, or text with commas, that stood without quotes."""
    value: Any = (Listed if "," in text else _Dated if re.match(r"\d{4}-", text) else _Float)(text)
    value.text = text
    return value


def names_in(given: Any) -> Any:
    """One name, or none, will do for a list."""
    if isinstance(given, Listed):
        return [name for part in given.split(",") if (name := part.strip())]
    return [] if given is None else given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
