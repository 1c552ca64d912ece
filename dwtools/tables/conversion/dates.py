"""Reading text as dates and times. Every spelling is first rewritten as ISO 8601, which is then cast."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core import types
from dwtools.core.errors import DataError
from dwtools.core.types import Kind, Type
from dwtools.dialects import Expression, cast, in_range, try_cast
from dwtools.tables.conversion.text import Spelling, Text, contains, matches

_SECONDS = r":[0-5]\d(?:\.\d{1,6}0*)?"  # a seventh digit would be cut
_CLOCK = rf"(?:[01]?\d|2[0-3]):[0-5]\d(?:{_SECONDS})?"
_OFFSET = r"Z|[-+](?:0\d|1[0-5])(?::?[0-5]\d)?"
_ISO = rf"\d{{4}}-\d\d-\d\d(?:[ T](?:[01]\d|2[0-3]):[0-5]\d(?:{_SECONDS})?(?:{_OFFSET})?)?"
_NUMERIC = r"\d\d?[-/.]\d\d?[-/.]\d{4}"
_DAY = (
    rf"\d{{4}}[-/]\d\d?[-/]\d\d?|\d{{4}}\.\d\d\.\d\d|{_NUMERIC}"
    r"|\d\d?[- ][A-Za-z]{3,9}\.?,?[- ]\d{4}|[A-Za-z]{3,9}\.? \d\d?,? \d{4}|\d\d[A-Za-z]{3}\d{4}"
)
_ANY = rf"({_DAY})(?:(?:T|:|,? +)({_CLOCK}) ?([AaPp][Mm])? ?({_OFFSET}|UTC)?)?"
_FORMATS = ["%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d%b%Y"]
_ORDERS = {"dmy": "%d %m %Y", "mdy": "%m %d %Y"}
# Why some of a file's values are not read as dates.
CAUSES = {
    r"\d\d?[-/. ]\w{1,9}[-/. ]\d\d( .*)?": "Its year has two digits. Set date_format= with %y, and first_year=.",
    r"\d{5}([.,]\d+)?": "It looks like a spreadsheet's number for a date. Format those cells as dates, and save again.",
    r"\d{8}": "If it is a date without separators, set date_format=, such as '%Y%m%d'.",
}


class _Shape(NamedTuple):
    has_time: bool
    has_zone: bool
    is_past_midnight: bool


def looks_like_date(value: str, spelling: Spelling) -> bool:
    for spelled in spelling.date_formats:
        with suppress(ValueError):
            return bool(datetime.strptime(value, spelled))
    return bool(re.fullmatch(_ANY, value, re.ASCII))


def looks_like_time(value: str) -> bool:
    """Return whether a value is a time with seconds. Without them, 12:30 could be minutes and seconds, or a ratio."""
    return bool(re.fullmatch(_CLOCK, value, re.ASCII)) and value.count(":") == 2


def read_times(text: Text) -> Expression:
    pattern = rf"(?:[01]?\d|2[0-3]):[0-5]\d{_SECONDS}" if text.inferred else _CLOCK
    return sa.case((matches(text.trimmed, pattern), try_cast(text.trimmed, types.TIME)))


def _as_iso(text: Text, spelled: str) -> Expression:
    """Return in ISO 8601 the values that are in a format of the user's, and NULL for others."""
    value: Expression = func.try_strptime(text.trimmed, spelled)
    if "%y" in spelled and (first := text.spelling.first_year):
        year = func.year(value)
        moved = value.op("+")(func.to_years(first - year + ((year - first) % 100 + 100) % 100))
        value = sa.case((func.day(moved) == func.day(value), moved))  # 1900 has no 29 February
    elif "%Y" in spelled:  # which would take 24 for the year 24
        value = sa.case((func.contains(text.value, func.printf("%04d", func.year(value)), type_=sa.Boolean), value))
    is_precise = any(code in spelled for code in ("%H", "%I", "%T", "%z"))
    return cast(value if is_precise else cast(value, types.DATE), types.TEXT)


def _form(text: Text) -> Expression:
    """Return the name of the form that each value is written in. It is `styled` if the order does not matter."""
    value = text.trimmed
    first, second = (try_cast(func.regexp_extract(value, r"^(\d+)\D(\d+)", n), types.INTEGER) for n in (1, 2))
    order = sa.case(
        ((first > 12) & (second > 12), "other"),
        (first > 12, "dmy"),
        (second > 12, "mdy"),
        (first == second, "styled"),
        else_="ambiguous",
    )
    return sa.case(
        (~matches(value, _ANY), "other"),
        (contains(value, f"^{_NUMERIC}"), order if text.spelling.typed_by_people else "other"),
        else_="styled",
    )


def _rewritten(text: Text, order: str) -> Expression:
    """Return the values that match `_ANY` in ISO 8601."""
    day, clock, half, zone = (func.regexp_extract(text.trimmed, f"^{_ANY}$", n) for n in (1, 2, 3, 4))
    words = func.regexp_replace(func.regexp_replace(day, r"[-/.,\s]+", " ", "g"), r"(?i)\bSept\b", "Sep")
    numeric = func.try_strptime(words, _ORDERS[order]) if text.spelling.typed_by_people else None
    date = sa.case((matches(day, _NUMERIC), numeric), else_=func.try_strptime(words, func.list_value(*_FORMATS)))

    written = try_cast(func.split_part(clock, ":", 1), types.INTEGER)
    afternoon = sa.case((func.upper(half) == "PM", 12), else_=0)
    hour = sa.case((half == "", written), (written.between(1, 12), written % 12 + afternoon))
    time = func.printf(" %02d%s%s", hour, func.regexp_extract(clock, ":.*"), func.replace(zone, "UTC", "Z"))
    return cast(cast(date, types.DATE), types.TEXT).op("||")(sa.case((clock == "", ""), else_=time))


@dataclass(frozen=True)
class Dates:
    """One column's text as dates or timestamps."""

    text: Text
    custom: list[Expression]  # the values in ISO 8601, as each of the user's formats reads them
    forms: dict[str, int]  # how many values are written in each form

    @classmethod
    def survey(cls, text: Text) -> "Dates":
        """Count the forms in which a column's values are written."""
        custom = [_as_iso(text, spelled) for spelled in text.spelling.date_formats]
        plain: list[tuple[Expression, str]] = [(value.is_not(None), "custom") for value in custom]
        plain.append((matches(text.value, _ISO), "iso"))
        return cls(text, custom, text.forms(plain, lambda: _form(text)))

    @property
    def _may_be_dates(self) -> bool:
        if not self.text.inferred:
            return True
        has_both_orders = "dmy" in self.forms and "mdy" in self.forms
        return "other" not in self.forms and not has_both_orders

    @property
    def shown_orders(self) -> set[str]:
        """The orders of day and month that its unambiguous values have."""
        return set(self.forms) & set(_ORDERS) if self._may_be_dates else set()

    def _order(self, file_orders: set[str], remembered: str | None) -> str:
        """Return the order of day and month, given those that the file's other columns and earlier files showed."""
        if given := self.text.spelling.given.date_order:
            return given
        shown = self.shown_orders or file_orders
        if "ambiguous" not in self.forms:
            if remembered and len(shown) != 1:
                return remembered
            return min(shown, default="dmy")
        if remembered:
            if shown and remembered not in shown:
                raise self._ambiguity("this file's other dates and earlier files disagree")
            return remembered
        if len(shown) != 1:
            raise self._ambiguity("the file does not show which")
        return min(shown)

    def _ambiguity(self, why: str) -> DataError:
        return DataError(
            f"{self.text.where_first(_form(self.text) == 'ambiguous')}: a date like 01/02/2024 may have the day or "
            f"the month first, and {why}. Set date_order='dmy' or date_order='mdy'.",
            option="date_order",
        )

    def read(self, file_orders: set[str], remembered: str | None) -> tuple[Type, Expression] | None:
        """Return the type and the values, NULL where they do not fit. Return None if the column is not of dates."""
        if not self._may_be_dates:
            return None
        iso = self._iso(self._order(file_orders, remembered))
        has_zone = contains(iso, r"^.{11}.*[-+Z]")
        past_midnight = contains(iso, r"^.{11}.*[1-9]")
        tally = self.text.tally(func.length(iso) > 10, has_zone, past_midnight)
        type = self._type([_Shape._make(shape) for shape in tally if shape[0] is not None])
        fits = {Kind.DATE: ~past_midnight & ~has_zone, Kind.TIMESTAMP: ~has_zone, Kind.TIMESTAMPTZ: has_zone}[type.kind]
        if type == types.TIMESTAMP and self.text.declared:
            fits |= contains(iso, r"^.{11}.*(Z|\+00(:?00)?)$")
        value = try_cast(iso, type)
        return type, sa.case((fits & in_range(value, type.kind), value))

    def _type(self, shapes: list[_Shape]) -> Type:
        """Return the type that the values show, or else the goal. A date widens to keep a time of day."""
        if self.text.inferred:
            if any(shape.has_zone for shape in shapes):
                return types.TIMESTAMPTZ
            return types.TIMESTAMP if any(shape.has_time for shape in shapes) else types.DATE
        needs_time = any(shape.is_past_midnight and not shape.has_zone for shape in shapes)
        if self.text.goal == types.DATE and self.text.widens and needs_time:
            return types.TIMESTAMP
        return self.text.goal

    def _iso(self, order: str) -> Expression:
        """Return the values in ISO 8601, and NULL where they are not dates."""
        text = self.text
        if set(self.forms) == {"iso"}:
            return text.value
        branches: list[tuple[Expression, Expression]] = [(value.is_not(None), value) for value in self.custom]
        branches.append((matches(text.value, _ISO), text.value))
        if set(self.forms) - {"iso", "custom", "other"}:
            branches.append((matches(text.trimmed, _ANY), _rewritten(text, order)))
        return sa.case(*branches)
