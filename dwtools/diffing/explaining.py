"""Saying in words what the differences in a column have in common."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core import types
from dwtools.core.errors import EngineError
from dwtools.core.names import plural
from dwtools.core.types import DATES, NUMBERS, Kind, Type
from dwtools.dialects import Expression, Workspace, canonical, cast, try_cast
from dwtools.diffing.alignment import Pair
from dwtools.diffing.matching import Matches

_LEAST_SHARE = 0.8
_WIDE = Type(Kind.DECIMAL, 38, 18)
_SAMPLE = 1000
_HOUR = 3600 * 10**6  # microseconds
Guess = tuple[Expression, str]  # a test of a differing row, and the words for it


@dataclass(frozen=True)
class Pattern:
    words: str
    exception: Expression | None = None  # true of the matched rows that differ in some other way, if any do


def explain(workspace: Workspace, matches: Matches, pair: Pair, count: int) -> Pattern | None:
    """Return a pattern that all, or at least four fifths, of the column's `count` differences follow, or None."""
    is_number = all(type.kind in NUMBERS for type in pair.types)
    name = pair.shown if is_number else pair.compared
    differs = matches.differs(pair)
    try:
        guesses = list(_guesses(workspace, matches.old(name), matches.new(name), differs, pair, is_number, count))
        (hits,) = workspace.fetch(sa.select(*(func.count().filter(test) for test, _ in guesses)).where(differs))
    except EngineError:  # arithmetic on extreme values overflowed. The difference stands without an explanation.
        return None
    best = max(hits)
    if best < count * _LEAST_SHARE:
        return None
    test, words = guesses[hits.index(best)]
    if best == count:
        return Pattern(words)
    words = f"{words.removeprefix('every ').replace('value is', 'values are')} (in {best:,} of {count:,})"
    return Pattern(words, sa.case((differs, ~func.coalesce(test, False, type_=sa.Boolean)), else_=False))


def _guesses(
    workspace: Workspace, old: Expression, new: Expression, differs: Expression, pair: Pair, is_number: bool, count: int
) -> Iterator[Guess]:
    """Yield the patterns to try. Of those that fit equally many rows, the first is reported."""
    sample = sa.select(old.label("old"), new.label("new")).where(differs).limit(_SAMPLE).subquery()

    def commonest(of: Any) -> Any:
        """Return the commonest result of a function of the old and the new value."""
        return workspace.scalar(sa.select(func.mode(of(sample.c.old, sample.c.new))))

    is_text = pair.common == types.TEXT and not is_number
    if is_text:
        yield old.is_(None) & (new == ""), "NULL became empty"
        yield (old == "") & new.is_(None), "empty became NULL"
        yield new == "", "values became empty"
        yield func.lower(old) == func.lower(new), "only letter case differs"
        yield _without_whitespace(old) == _without_whitespace(new), "only whitespace differs"
        yield func.ltrim(old, "0") == new, "leading zeros are lost"
        yield func.ltrim(new, "0") == old, "leading zeros are added"
        yield try_cast(old, _WIDE) == try_cast(new, _WIDE), "the same numbers, written differently in a column of text"
    if is_number:
        yield old.is_(None) & (new == 0), "NULL became 0"
    yield new.is_(None), "values became NULL"
    yield old.is_(None), "NULL was filled in"
    if count < 2:  # one difference fits any amount
        return
    if is_text:
        yield from _truncation_guesses(old, new, commonest)
    elif is_number:
        yield from _number_guesses(old, new, commonest, pair)
    elif pair.common.kind in {*DATES, Kind.TIME}:
        distinct_months = sa.select(func.count(sa.distinct(func.month(old)))).where(differs)
        months = 0 if pair.common == types.TIME else workspace.scalar(distinct_months)
        yield from _time_guesses(old, new, commonest, pair.common, months)


def _without_whitespace(text: Expression) -> Expression:
    return func.regexp_replace(text, r"[\s\p{Z}]", "", "g")


def _truncation_guesses(old: Expression, new: Expression, commonest: Any) -> Iterator[Guess]:
    length = commonest(lambda a, b: func.least(func.length(a), func.length(b))) or 0
    yield func.rtrim(func.left(old, length)) == func.rtrim(new), f"cut at {plural(length, 'character')}"
    yield (
        func.rtrim(func.left(new, length)) == func.rtrim(old),
        f"the old values are cut at {plural(length, 'character')}",
    )


def _number_guesses(old: Expression, new: Expression, commonest: Any, pair: Pair) -> Iterator[Guess]:
    def exact(value: Expression) -> Expression:
        is_tiny = func.abs(cast(value, types.FLOAT)).between(1e-300, 1e-9)  # it would round to nothing
        return sa.case((~is_tiny, try_cast(cast(value, types.TEXT), _WIDE)))

    def places(value: Expression, type: Type) -> Expression:
        return func.length(func.split_part(canonical(value, type), ".", 2))

    a = exact(old)
    b = exact(new)
    for short, long, side, whose in ((b, a, 1, ""), (a, b, 0, "the old values are ")):
        usual_digits = commonest(lambda *values, side=side: places(values[side], pair.types[side])) or 0
        for digits in (usual_digits, usual_digits + 1):  # the commonest may have ended in a zero
            if digits < 18:
                unit = Decimal(1).scaleb(-digits)
                fits = func.round(short, digits) == short
                size = plural(digits, "place") if digits else "whole numbers"
                yield fits & (func.abs(short - long) <= unit / 2), f"{whose}rounded to {size}"
                yield func.trunc(long, digits) == short, f"{whose}cut to {size}"
    yield a == -b, "every value is of the opposite sign"
    if step := commonest(lambda x, y: exact(y) - exact(x)):
        yield b - a == step, f"every value is {abs(step).normalize():f} {'more' if step > 0 else 'less'}"

    def ratio(x: Expression, y: Expression) -> Expression:
        return func.printf("%.9g", cast(y, types.FLOAT).op("/", precedence=100)(func.nullif(cast(x, types.FLOAT), 0)))

    if (factor := commonest(ratio)) and math.isfinite(float(factor)):
        yield ratio(old, new) == factor, f"every value is multiplied by {factor}"


def _time_guesses(old: Expression, new: Expression, commonest: Any, type: Type, months: int) -> Iterator[Guess]:
    def shift(a: Expression, b: Expression) -> Expression:
        return func.epoch_us(b) - func.epoch_us(a)

    if type != types.TIME:
        swapped = (
            (func.day(old) == func.month(new)) & (func.month(old) == func.day(new)) & (func.year(old) == func.year(new))
        )
        yield swapped & (func.day(old) != func.month(old)), "day and month are swapped"
    if step := commonest(shift):
        amount = f"{_duration(abs(step))} {'later' if step > 0 else 'earlier'}"
        yield shift(old, new) == step, f"every value is {amount}"
        is_zone_offset = _HOUR <= abs(step) <= 15 * _HOUR and abs(step) % (_HOUR // 4) == 0
        if is_zone_offset and type.kind in DATES - {Kind.DATE} and months > 1:
            near = (shift(old, new) - step).in_([-_HOUR, 0, _HOUR]) & (shift(old, new) * step > 0)
            yield near, f"every value is about {amount}, as in a zone with summer time"
    for short, long, whose in ((new, old, ""), (old, new, "the old values are ")):
        for unit, microseconds in (("day", 24 * _HOUR), ("second", 10**6), ("millisecond", 1000)):
            is_cut = (func.epoch_us(short) % microseconds == 0) & (func.abs(shift(long, short)) < microseconds)
            if type != types.DATE:
                yield is_cut, f"{whose}kept only to the {unit}"


def _duration(microseconds: int) -> str:
    """Return a duration in the largest unit of which it is a whole number."""
    for unit in ("day", "hour", "minute", "second", "millisecond"):
        count, rest = divmod(timedelta(microseconds=microseconds), timedelta(**{f"{unit}s": 1}))
        if not rest:
            return f"one {unit}" if count == 1 else plural(count, unit)
    return plural(microseconds, "microsecond")
