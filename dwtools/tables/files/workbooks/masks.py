"""A workbook's number formats that make a number a code, such as 00000 for a postcode or "MR"000000."""

import operator
import re
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from typing import Any

_COMPARE = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "=": operator.eq}
_SECTION = re.compile(r"(?:\[(<=?|>=?|=)(\d+)\])?(?:\[\$-\w+\])?(.*)", re.DOTALL)
_TOKEN = re.compile(r'"([^"]*)"|\\(.)|([-() /])|([0#.])')
_DIGIT = None  # a place for one, among a section's texts


@dataclass(frozen=True)
class _Section:
    """The part of a format for the numbers that meet its condition."""

    comparison: str | None
    limit: int
    places: tuple[str | None, ...]  # before the point
    least_digits: int
    scale: int


def is_mask(code: str) -> bool:
    return bool(_sections(code))


def masked(cell: Any, code: str) -> Any:
    """Return a number as a spreadsheet shows it in a format. Any other cell, or one that it would round, is kept."""
    if not isinstance(cell, float) or cell < 0:
        return cell
    for section in _sections(code):
        if section.comparison is None or _COMPARE[section.comparison](cell, section.limit):
            return _shown(cell, section)
    return cell


def _shown(cell: float, section: _Section) -> str | float:
    whole, _, fraction = format(Decimal(repr(cell)), "f").partition(".")
    fraction = fraction.rstrip("0")
    if len(fraction) > section.scale:
        return cell
    digits = list(whole.lstrip("0").zfill(section.least_digits))
    first_digit = section.places.index(_DIGIT)
    shown = []
    for index, place in reversed(list(enumerate(section.places))):
        if index == first_digit:  # which takes all the digits that have no place
            shown.append("".join(digits))
        elif place is not _DIGIT:
            shown.append(place)
        elif digits:
            shown.append(digits.pop())
    point = f".{fraction.ljust(section.scale, '0')}" if section.scale else ""
    return "".join(reversed(shown)) + point


@lru_cache(maxsize=256)
def _sections(code: str) -> tuple[_Section, ...]:
    """Return a format's sections for numbers that are not negative, or none if it is not one for codes."""
    sections = []
    for part in code.split(";"):
        section = _section(part)
        if section is None:
            return ()
        sections.append(section)
        if section.comparison is None:
            break
    return tuple(sections)


def _section(part: str) -> _Section | None:
    """Return a section that pads a number with zeros or has dashes among its digits, and None for any other."""
    parsed = _SECTION.fullmatch(part)
    assert parsed
    comparison, limit, body = parsed.groups()
    if _TOKEN.sub("", body):  # it has thousands separators, a percent sign, a date or the like
        return None
    tokens = [(quoted + escaped + plain, symbol) for quoted, escaped, plain, symbol in _TOKEN.findall(body)]
    outline = "".join(symbol or ("-" if "-" in text else "x") for text, symbol in tokens)
    whole, _, fraction = outline.partition(".")
    is_padded = whole.count("0") > 1
    is_dashed = re.search(r"[0#]x*-x*[0#]", whole)
    has_currency = any(re.search("[$€£¥]", text) for text, _ in tokens)
    if not (is_padded or is_dashed) or has_currency or fraction.strip("0"):
        return None
    places = tuple(_DIGIT if symbol else text for text, symbol in tokens[: len(whole)])
    least_digits = len(re.sub("[x-]", "", whole).lstrip("#"))
    return _Section(comparison, int(limit or 0), places, least_digits, len(fraction))
