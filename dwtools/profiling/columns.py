"""One column's profile. Rows are grouped by value once, and most else is worked out from those counts."""

import math
from dataclasses import replace
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core import types
from dwtools.core.errors import DataError
from dwtools.core.types import DATES, NUMBERS, Column, Kind
from dwtools.dialects import Expression, NotPortableError, Raw, Workspace, cast
from dwtools.profiling.result import ColumnProfile
from dwtools.tables.conversion import dates, numbers
from dwtools.tables.conversion.rows import convert
from dwtools.tables.conversion.text import Spelling
from dwtools.tables.staged import Staged

QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
MANY = 50_000  # distinct values, past which text is described from a sample
_SAMPLE = 10_000
_TOP = 10
_PATTERNS = 5
_BINS = 24


def count_values(workspace: Workspace, rows: sa.FromClause, column: Column) -> sa.FromClause:
    """Return a table of each `value` but NULL, and its number of rows `n`."""
    value = rows.c[column.name]
    filled = sa.select(value.label("value")).where(value.is_not(None))
    if workspace.is_plainly_unique(rows, [column], value.is_not(None)):
        return workspace.keep(filled.add_columns(sa.literal(1).label("n")))
    return workspace.keep(filled.add_columns(func.count().label("n")).group_by(sa.literal_column("1")))


def describe(
    workspace: Workspace, counts: sa.FromClause, each_value: Expression, column: Column, rows: int
) -> ColumnProfile:
    """Return a column's profile. `each_value` is the column itself, and `counts` is what `count_values` gave."""
    value = counts.c.value
    n = counts.c.n
    kind = column.type.kind
    ends: list[Any] = [func.min(value), func.max(value)]
    if kind is Kind.FLOAT:
        ends = [end.filter(~func.isnan(value)) for end in ends]
    ((filled, distinct, most, low, high),) = workspace.values(
        sa.select(cast(func.sum(n), types.INTEGER), func.count(), func.max(n), *ends)
    )
    found = ColumnProfile(column.name, str(column.type), rows - (filled or 0), distinct, low, high)
    if not distinct:
        return found
    if most > 1 or distinct <= _TOP:
        more_than = 1 if distinct > _TOP else 0  # among many values, one that occurs once is not worth listing
        commonest = sa.select(value, n).where(n > more_than).order_by(n.desc(), value).limit(_TOP)
        found = replace(found, top=tuple(workspace.values(commonest)))
    if kind is Kind.TEXT:
        return _with_text_details(workspace, counts, found, filled)
    if kind in {*NUMBERS, *DATES, Kind.TIME}:
        return _with_distribution(workspace, counts, found, column, each_value)
    return found


def _with_distribution(
    workspace: Workspace, counts: sa.FromClause, found: ColumnProfile, column: Column, each_value: Expression
) -> ColumnProfile:
    """Return the profile of numbers, dates or times with its mean, quantiles and histogram."""
    value = counts.c.value
    n = counts.c.n
    finite = _is_finite(value, column)
    is_number = column.type.kind in NUMBERS
    number = cast(value if is_number else func.epoch_us(value), types.FLOAT)
    ((total, low, high),) = workspace.fetch(sa.select(func.sum(n), func.min(number), func.max(number)).where(finite))
    if not total:
        return found
    # Sorting the few counts is quicker than selecting among the rows, which a cluster can do only roughly.
    if found.distinct * 4 < total or workspace.is_remote:
        quantiles = _quantiles_from_counts(workspace, counts, finite, total)
    else:
        select = sa.select(func.quantile_disc(each_value, func.list_value(*QUANTILES)))
        ((quantiles,),) = workspace.values(select.where(_is_finite(each_value, column)))
    bins = min(_BINS, int(high - low) + 1) if column.type == types.INTEGER else _BINS
    span = high / 2 - low / 2  # halves, since the whole could overflow
    place = func.floor((number * 0.5 - low / 2).op("/", precedence=100)(span or 1.0) * float(bins))
    binned = (
        sa.select(
            func.least(cast(place, types.INTEGER), bins - 1).label("bin"),
            n,
            (number * n.op("/", precedence=100)(float(total))).label("part"),
        )
        .where(finite)
        .subquery()
    )
    sums = workspace.fetch(
        sa.select(binned.c.bin, func.sum(binned.c.n), func.sum(binned.c.part)).group_by(binned.c.bin)
    )
    heights = {bin: int(count) for bin, count, _ in sums}
    return replace(
        found,
        mean=math.fsum(part for *_, part in sums) if is_number else None,
        quantiles=dict(zip(QUANTILES, quantiles, strict=True)),
        histogram=tuple(heights.get(bin, 0) for bin in range(bins)) if span else (),
    )


def _is_finite(value: Expression, column: Column) -> Expression:
    return func.isfinite(value) if column.type.kind is Kind.FLOAT else sa.true()


def _quantiles_from_counts(workspace: Workspace, counts: sa.FromClause, finite: Expression, total: int) -> Any:
    """Return, for each of QUANTILES, the least value that has at least that share of the values at or below it."""
    value = counts.c.value
    running = sa.select(value, func.sum(counts.c.n).over(order_by=value).label("upto")).where(finite).subquery()
    reached = (running.c.upto * 100 >= round(share * 100) * total for share in QUANTILES)
    return workspace.values(sa.select(*(func.min(running.c.value).filter(test) for test in reached)))[0]


def sample_of(workspace: Workspace, counts: sa.FromClause, distinct: int) -> sa.FromClause:
    """Return all the values or, if they are many, some that their hashes pick, and so the same ones each time."""
    if distinct <= MANY:
        return counts
    return workspace.keep(
        sa.select(counts.c.value, counts.c.n).where(func.hash(counts.c.value) % (distinct // _SAMPLE) == 0)
    )


def shape_of(value: Expression) -> Expression:
    """Return a text's pattern. Digits become 9 and a word A, so 02139-1234 is 99999-9999, and St. Louis is A. A."""
    return func.regexp_replace(func.regexp_replace(func.left(value, 40), r"[\pL\pM]+", "A", "g"), r"\pN", "9", "g")


def _with_text_details(workspace: Workspace, counts: sa.FromClause, found: ColumnProfile, filled: int) -> ColumnProfile:
    """Return the profile of text with its blanks, lengths and patterns, and any type that all its values have."""
    value = counts.c.value
    n = counts.c.n
    length = func.length(value)
    may_be_blank = (value < "!") | (value >= "\u00a0")
    is_blank = sa.case((may_be_blank, func.regexp_full_match(value, r"[\s\p{Z}]*")))
    ((shortest, letters, longest, blanks),) = workspace.fetch(
        sa.select(func.min(length), func.sum(length * n), func.max(length), func.sum(n).filter(is_blank))
    )
    some = sample_of(workspace, counts, found.distinct)
    shapes = (
        sa.select(shape_of(some.c.value).label("shape"), func.sum(some.c.n).label("n"))
        .group_by(sa.literal_column("1"))
        .subquery()
    )
    share = shapes.c.n.op("/", precedence=100)(func.sum(shapes.c.n).over()).label("share")
    patterns = workspace.fetch(
        sa.select(shapes.c.shape, share).order_by(shapes.c.n.desc(), shapes.c.shape).limit(_PATTERNS)
    )
    sampled = "Patterns and variants"
    try:
        holds = _inferred_type(workspace, counts, found.name) if _may_be_typed(found.max) else None
    except NotPortableError:  # such as dates with the month's name
        holds = _inferred_type(workspace.local, workspace.fetched(some), found.name)
        sampled = "Patterns, variants and its type"
    return replace(
        found,
        blanks=int(blanks or 0),
        lengths=(shortest, letters / filled, longest),
        patterns=tuple(patterns),
        holds=holds,
        approximate=f"{sampled} are from about {_SAMPLE:,} of its values." if found.distinct > MANY else None,
    )


def _may_be_typed(value: str) -> bool:
    """Return whether a text could be of another type. One value rules most columns out, at less cost than a query."""
    value = value.strip()
    is_time = dates.looks_like_date(value, Spelling()) or dates.looks_like_time(value)
    return is_time or value.lower() in ("", "true", "false") or bool(numbers.LOOKS_LIKE.fullmatch(value))


def _inferred_type(workspace: Workspace, counts: sa.FromClause, name: str) -> str | None:
    """Return the type that a file with these values would be given, or None if that is text."""
    table = sa.select(counts.c.value.label("t0")).subquery()
    staged = Staged(workspace, name, Raw(table, (Column(name, types.UNKNOWN),)), Spelling(True, quotes_everything=True))
    try:
        (column,) = convert(staged).columns
    except DataError as error:
        if "date_order" in error.options:
            return "date, in either order of day and month"
        return "decimal, with either mark"
    return None if column.type in (types.TEXT, types.UNKNOWN) else str(column.type)
