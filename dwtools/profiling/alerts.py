"""What in a column deserves a second look, in plain words."""

import re
from collections.abc import Iterator
from datetime import date

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core import types
from dwtools.core.names import plural
from dwtools.core.types import DATES, Column, Kind
from dwtools.dialects import Workspace, cast
from dwtools.profiling.columns import sample_of
from dwtools.profiling.result import Alert, ColumnProfile

_PLACEHOLDER_DAYS = [
    date.fromisoformat(day)
    for day in (
        "0001-01-01",
        "1753-01-01",
        "1800-01-01",
        "1899-12-30",
        "1899-12-31",
        "1900-01-01",
        "2099-12-31",
        "2999-12-31",
        "9999-01-01",
        "9999-09-09",
        "9999-12-31",
    )
]
_EPOCH = date(1970, 1, 1)  # a real day too, so it is suspect only in many rows
_NULL_WORDS = ["null", "n/a", "na", "nan", "#n/a", "\\n", "?", "-"]
_EXAMPLES = 4


def alerts_for(
    workspace: Workspace, counts: sa.FromClause, column: Column, found: ColumnProfile, rows: int
) -> Iterator[Alert]:
    name = column.name
    filled = rows - found.nulls
    if rows > 1 and found.distinct <= 1 and (not filled or not found.nulls):
        yield Alert(name, "is the same in every row." if filled else "is always NULL.")
    if not filled:
        return
    if found.blanks:
        yield Alert(name, f"is blank, and not NULL, in {plural(found.blanks, 'row')}.")
    if found.holds:
        yield Alert(name, f"is text, but every value could be {found.holds}.")
    if column.type.kind in DATES:
        yield from _placeholder_dates(workspace, counts, name, filled)
    if column.type.kind is Kind.TEXT:
        yield from _mixed_patterns(found)
        yield from _spelling_variants(workspace, sample_of(workspace, counts, found.distinct), found)


def _placeholder_dates(workspace: Workspace, counts: sa.FromClause, name: str, filled: int) -> Iterator[Alert]:
    """Yield an alert if the column has dates, such as 1900-01-01, that systems use to mean "none"."""
    day = cast(counts.c.value, types.DATE)
    days = workspace.fetch(
        sa.select(day, func.sum(counts.c.n)).where(day.in_([*_PLACEHOLDER_DAYS, _EPOCH])).group_by(day).order_by(day)
    )
    days = [(day, n) for day, n in days if day != _EPOCH or n > max(filled // 100, 1)]
    if days:
        yield Alert(
            name,
            f"seems to have a placeholder date in {plural(sum(n for _, n in days), 'row')}.",
            tuple(day for day, _ in days),
        )


def _mixed_patterns(found: ColumnProfile) -> Iterator[Alert]:
    """Yield an alert if a column of codes has several patterns.

    Numbers that differ only in length are of one pattern, unless nearly all have the same length.
    """
    shapes = [(shape, share) for shape, share in found.patterns if shape.strip()]
    if len(shapes) < 2 or not _look_like_codes(shapes):
        return
    differ_beyond_length = len({re.sub("9+", "9", shape) for shape, _ in shapes}) > 1
    _, commonest_share = shapes[0]
    if differ_beyond_length or (commonest_share >= 0.9 and not found.holds):
        listed = ", ".join(
            f"{shape} ({share:.0%})" if share >= 0.01 else f"{shape} (under 1%)" for shape, share in shapes[:_EXAMPLES]
        )
        yield Alert(found.name, f"has mixed patterns: {listed}.")


def _look_like_codes(shapes: list[tuple[str, float]]) -> bool:
    """Return whether these are the few shapes of codes, phone numbers or dates. Names and prose have many."""
    commonest, _ = shapes[0]
    has_words = commonest.count("A") > 2 or "A A" in commonest
    return "9" in commonest and not has_words and sum(share for _, share in shapes) >= 0.9


def _spelling_variants(workspace: Workspace, counts: sa.FromClause, found: ColumnProfile) -> Iterator[Alert]:
    """Yield alerts for values that differ only in case or whitespace, and for words that may stand for NULL."""
    value = counts.c.value
    n = counts.c.n
    folded = func.lower(func.trim(func.regexp_replace(value, r"[\s\p{Z}]+", " ", "g")))
    groups = (
        sa.select(folded.label("folded"), func.list(value).label("spellings"), func.sum(n).label("n"))
        .group_by(sa.literal_column("1"))
        .subquery()
    )
    is_variant = (func.len(groups.c.spellings) > 1) & (groups.c.folded != "")
    is_null = groups.c.folded.in_(_NULL_WORDS)
    ((variants, commonest, nulls, words),) = workspace.fetch(
        sa.select(
            func.count().filter(is_variant),
            func.list_sort(func.arg_max(groups.c.spellings, groups.c.n).filter(is_variant)),
            func.sum(groups.c.n).filter(is_null),
            func.list_sort(func.flatten(func.list(groups.c.spellings).filter(is_null))),
        )
    )
    at_least = "at least " if found.approximate else ""
    if variants:
        yield Alert(
            found.name,
            f"spells {at_least}{plural(variants, 'value')} in several ways, by letter case or whitespace.",
            tuple(commonest[:_EXAMPLES]),
        )
    if nulls:
        yield Alert(
            found.name,
            f"has a word that may stand for NULL in {at_least}{plural(nulls, 'row')}.",
            tuple(words[:_EXAMPLES]),
        )
