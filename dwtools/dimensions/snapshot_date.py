"""The date of a snapshot: the one in its file's name, or else the moment at which it was read."""

import re
from contextlib import suppress
from datetime import datetime

from dwtools.capture.feed import TableFeed
from dwtools.capture.window import FUTURE
from dwtools.core.errors import ConfigError
from dwtools.dimensions.options import TICK, ScdOptions
from dwtools.ledger.dimensions import Dimension
from dwtools.ledger.ledger import now
from dwtools.tables import Table

_YEAR = r"(?<!\d)(?P<year>(?:19|20)\d\d)"
_TIME = r"(?:[T_ -]?(?P<hour>[01]\d|2[0-3])[-_.:]?(?P<minute>[0-5]\d)(?:[-_.:]?(?P<second>[0-5]\d))?)?"
_DAY = re.compile(rf"{_YEAR}(?P<gap>[-_.]?)(?P<month>\d\d)(?P=gap)(?P<day>\d\d){_TIME}(?!\d)")
_ROUGH = re.compile(rf"{_YEAR}(?:[-_.]?(?P<month>0[1-9]|1[0-2]))?(?!\d)")
_MONTHS = (
    "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?"
    "|sep(t|tember)?|oct(ober)?|nov(ember)?|dec(ember)?"
)
_OTHER = re.compile(rf"(?i)(?<!\d)\d\d?[-_.]\d\d?[-_.]\d{{4}}(?!\d)|(?<![a-z])(q[1-4](?!\d)|({_MONTHS})(?![a-z]))")


def date_in(name: str, roughly: bool = False) -> datetime | None:
    """Return the date in a name, written as 2026-03-01, 20260301 or 20260301T183000.

    `roughly` also takes a month or a year, as its first day.
    """
    found = set()
    if not _DAY.search(name) and re.search(r"(19|20)\d\d", name) and _OTHER.search(name):
        raise ConfigError(f"The name {name} has its date in a form that is not read. Write it as 2026-03-01.")
    matches = list(_DAY.finditer(name))
    if roughly and not matches:
        matches = list(_ROUGH.finditer(name))
    for match in matches:
        parts = {part: int(text) for part, text in match.groupdict().items() if text and part != "gap"}
        with suppress(ValueError):  # some other number
            found.add(datetime(**{"month": 1, "day": 1} | parts, tzinfo=None))
    if len(found) > 1:
        raise ConfigError(
            f"The name {name} holds {len(found)} dates. Rename it, or load it by its path with as_of=.", option="as_of"
        )
    return found.pop() if found else None


def dropped_date(name: str, options: ScdOptions, roughly: bool = False) -> datetime | None:
    """Return the date of a file in a drop folder.

    `as_of` dates only the files whose names do not. Otherwise a folder's snapshots would replace each other.
    """
    return date_in(name, roughly) or options.as_of


def seen_at(source: Table, options: ScdOptions, known: Dimension, load_start: datetime) -> datetime:
    """Return the date of what a load sees without a date of its own: a snapshot's rows, and the absence of keys."""
    if options.instant:
        return options.instant
    if options.capture in ("audit", "log"):
        return _among_events(source, known, source.instant or load_start)
    if known.settled_at is None:
        return source.instant or load_start
    after_last_load = known.settled_at + TICK
    if source.instant and now() >= after_last_load:  # or else our clock has been set back
        return source.instant
    return max(load_start, after_last_load)


def _among_events(source: Table, known: Dimension, read_at: datetime) -> datetime:
    """Return a date after the events that have been loaded, and before those to come, which the source will date."""
    if isinstance(source, TableFeed):
        read_at += source.clock_offset()
    if known.latest and read_at <= known.latest < read_at + FUTURE:
        return known.latest + TICK
    return read_at
