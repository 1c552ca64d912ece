"""A country's holidays and weekends, from the `holidays` library."""

import difflib
import warnings
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any

import pyarrow as pa

from dwtools.core.errors import ConfigError
from dwtools.core.names import suggest

_DAYS = pa.schema({"day": pa.date32(), "holiday": pa.string(), "is_weekend": pa.bool_(), "is_working": pa.bool_()})


@dataclass(frozen=True)
class DaysOff:
    days: pa.Table  # those of the range that are in the library's years. `is_working` is NULL if it has doubts.
    weekends: tuple[list[int], list[int]]  # ISO days of the week, before those years and after them
    first_year: int


def place_of(code: str) -> Any:
    """Return the library's calendar for a code such as "US" or "US-MA", in English whatever the machine's language."""
    import holidays
    from holidays.registry import COUNTRIES

    given, _, part = code.strip().partition("-")
    codes = {name.casefold(): names[1] for names in COUNTRIES.values() for name in names}
    if (country := codes.get(given.casefold())) is None:
        named = difflib.get_close_matches(given.casefold().replace(" ", ""), codes, n=1)
        hint = f"Did you mean {codes[named[0]]!r}?" if named else "Give its ISO code, such as US or US-MA."
        raise ConfigError(
            f"holidays= names no country that is known: {given!r}. {hint}", option="holidays", value=given
        )
    whole = holidays.country_holidays(country)
    parts = {name: name for name in whole.subdivisions} | whole.subdivisions_aliases
    found = next((own for name, own in parts.items() if name.casefold() == part.casefold()), None)
    if part and found is None:
        raise ConfigError(
            f"holidays= names no part of {country} that is known: {part!r}. {suggest(part, parts)}",
            option="holidays",
            value=part,
        )
    language = whole.default_language if (whole.default_language or "").startswith("en") else "en_US"
    return holidays.country_holidays(country, subdiv=found, language=language)


def known_years(place: Any, start: date, end: date) -> list[int]:
    """Have the library work out the range's years, and return those that it has whole. It warns of the others."""
    years = []
    # A day can be worked in lieu of one in the year before or after.
    for year in range(max(start.year - 1, place.start_year), min(end.year + 1, place.end_year) + 1):
        with warnings.catch_warnings(record=True) as raised:
            warnings.simplefilter("always")
            place.get(date(year, 1, 1))
        if start.year <= year <= end.year and not any(warning.category is UserWarning for warning in raised):
            years.append(year)
    return years


def days_off(code: str, start: date, end: date) -> DaysOff:
    place = place_of(code)
    known = set(known_years(place, start, end))
    first = date(place.start_year, 1, 1)
    last = date(place.end_year, 12, 31)
    place.expand = False
    days = map(date.fromordinal, range(max(start, first).toordinal(), min(end, last).toordinal() + 1))
    rows = (
        (day, place.get(day), place.is_weekend(day), place.is_working_day(day))
        if day.year in known
        else (day, None, place.is_weekend(day), None)
        for day in days
    )

    def weekend(since: date) -> list[int]:
        return [day.isoweekday() for n in range(7) if place.is_weekend(day := since + timedelta(n))]

    table = pa.Table.from_pylist([dict(zip(_DAYS.names, row, strict=True)) for row in rows], _DAYS)
    return DaysOff(table, (weekend(first), weekend(last - timedelta(6))), first.year)
