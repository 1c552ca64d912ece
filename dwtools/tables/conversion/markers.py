"""Noticing the null markers, such as NA, that keep a file's numbers or dates as text."""

import re
from collections.abc import Mapping, Sequence

import sqlalchemy as sa

from dwtools.tables.conversion import dates, numbers
from dwtools.tables.conversion.text import Text, matches

NULL_MARKER = r"(?i:#?n/?a|n\.a\.|nan|nat|null|\(null\)|none|nil)|<NA>|\\N|[-.?]|--|\.[.A-Za-z_]"


def markers_among_values(text: Text, first_values: Sequence[str]) -> list[str]:
    """Return the markers in a file's column, if its first other values are numbers or dates."""
    if not text.spelling.typed_by_people or text.is_key:
        return []
    others = [value for value in first_values if not re.fullmatch(NULL_MARKER, value)]
    if not others:
        return []
    are_numbers = all(numbers.LOOKS_LIKE.fullmatch(value) and not re.match(r"0\d", value) for value in others)
    if not are_numbers and not all(dates.looks_like_date(value, text.spelling) for value in others):
        return []
    return text.scalar(sa.func.list(sa.distinct(text.trimmed)), matches(text.trimmed, NULL_MARKER)) or []


def advice_on(label: str, markers: Mapping[str, Sequence[str]]) -> str:
    """Return a sentence that offers `nulls=`, given each column's markers, or "" if there are none."""
    if not markers:
        return ""
    found = sorted({marker for own in markers.values() for marker in own})
    return (
        f"{label} has {' and '.join(map(repr, found))} among the numbers or dates of "
        f"{', '.join(map(repr, markers))}, which therefore stay text. If that stands for no value, set nulls={found}, "
        "which applies to every column, or give it by column."
    )
