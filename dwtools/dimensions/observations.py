"""Observations: what was seen of a key, and when. A batch's rows become observations here."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.capture.feed import CHANGED_AT, LACKS, SEQUENCE
from dwtools.capture.window import EARLY, POINT
from dwtools.core import types
from dwtools.core.errors import ConfigError
from dwtools.core.types import Column, Kind
from dwtools.dialects import Expression, Workspace, canonical, cast, in_range, try_cast
from dwtools.dimensions.daylight_saving import is_local, was_skipped
from dwtools.dimensions.layout import Layout
from dwtools.dimensions.options import ScdOptions
from dwtools.loading.batch import EFFECTIVE, GONE, OBSERVED, Batch, carries, holding
from dwtools.loading.extract_plan import ExtractPlan
from dwtools.tables.conversion.text import contains, matches
from dwtools.tables.staged import NUMBER

ID = "dw__id"  # stands for the key
AT = "dw__at"
KIND = "dw__kind"  # one of the four below
MASK = "dw__mask"  # the columns that it carried, as `Layout.mask` gives them
ORDER = "dw__order"  # of a key's observations at one instant, if anything gives one
MOVED_TO = "dw__moved_to"  # the AT that a stored observation is to have instead
NEW = "dw__new"  # it comes with this load
_CORRECTS = "dw__corrects"

# A snapshot is SILENT on a key that it lacks without saying that the key is gone.
UPDATE = "update"
CORRECTION = "correction"
DELETE = "delete"
SILENT = "silent"


def is_live(kind: Expression) -> Expression:
    return kind.in_([UPDATE, CORRECTION])


def date_rows(
    workspace: Workspace, rows: sa.FromClause, columns: Sequence[Column], extract: ExtractPlan, options: ScdOptions
) -> tuple[sa.FromClause, list[str]]:
    """Give each row its own date, if it has one, and mark the corrections. Hold a row whose date cannot be used.

    Also return the working columns in which two rows of a key must agree to be copies.
    """
    by_name = {column.name: column for column in columns}
    corrects: Expression = sa.false()
    if name := extract.roles.get("reason"):
        said = func.lower(func.trim(canonical(rows.c[name], by_name[name].type)))
        corrects = func.coalesce(said.in_([word.lower() for word in options.corrections]), False) & ~rows.c[GONE]
    if not (name := extract.roles.get("effective")):
        dates = [rows.c[OBSERVED].label(AT)] if OBSERVED in rows.c else []  # an event has its own
        return workspace.view(sa.select(rows, *dates, corrects.label(_CORRECTS))), [AT]

    at = instant_of(rows.c[name], by_name[name], options.time_zone, "effective")
    reasons: list[tuple[Expression, str]] = [
        (rows.c[name].is_(None), f"Column {name!r} gives no date for the change. Correct it."),
        (at.is_(None), no_date(name)),
        (at >= options.open_end, f"Column {name!r} is not before the dimension's open end. Correct it."),
    ]
    if zone := options.time_zone:
        skipped = f"Column {name!r} holds a time that the clocks of {zone} skipped. Correct it, or the time zone."
        reasons.append((was_skipped(rows.c[name], by_name[name], at, zone), skipped))
    dated = holding(rows, sa.case(*reasons))
    return workspace.view(dated.add_columns(at.label(AT), corrects.label(_CORRECTS))), [AT, _CORRECTS]


def no_date(name: str) -> str:
    """Return the reason for holding a row whose date cannot be read.

    One stray word leaves a file's column as text, in which only the form that the reason shows is read.
    """
    return f"Column {name!r} holds no date such as 2026-03-01. Correct it, or declare types={{{name!r}: 'date'}}."


def instant_of(value: Expression, column: Column, zone: str | None, option: str) -> Expression:
    """Return a value as an instant in UTC, or NULL if it is no time."""

    def local(time: Expression) -> Expression:
        return func.timezone(zone, time) if zone else time

    if column.type.kind in (Kind.TEXT, Kind.UNKNOWN):
        # Times with and without offsets in one file leave its column as text.
        is_zoned = ~is_local(value, column)
        zoneless = cast(local(try_cast(value, types.TIMESTAMP)), types.TIMESTAMPTZ)
        parsed = sa.case((is_zoned, try_cast(value, types.TIMESTAMPTZ)), else_=zoneless)
        time: Expression = sa.case(
            (matches(value, r"\d{4}-\d\d-\d\d.*") & ~contains(value, r"\.\d{6}\d*[1-9]"), parsed)
        )
    elif column.type.kind in types.DATES:
        if not zone:  # it is in range already
            return cast(value, types.TIMESTAMP)
        time = value if column.type == types.TIMESTAMPTZ else local(cast(value, types.TIMESTAMP))
    else:
        raise ConfigError(
            f"{option}= names {column.name!r}, which holds {column.type} values and not dates. Declare its type with "
            "types=, and for a file its spelling with date_format=.",
            option=(option, "types", "date_format"),
            value=column.name,
        )
    time = cast(time, types.TIMESTAMP)
    return sa.case((in_range(time, Kind.TIMESTAMP), time))


def local_time(value: Expression, column: Column, zone: str | None, option: str) -> Expression:
    """Return what the clocks of a zone showed at the time that a value gives."""
    if column.type in (types.DATE, types.TIMESTAMP):
        return value
    return func.timezone(zone or "UTC", cast(instant_of(value, column, zone, option), types.TIMESTAMPTZ))


def observe(batch: Batch, rows: sa.FromClause, layout: Layout, cursor: Column | None) -> sa.FromClause:
    """Return a batch's good `rows`, or a feed's events, as observations."""
    names = [column.name for column in batch.columns]
    mask: Expression = sa.literal(layout.mask(names))
    order: Expression = sa.null()
    if batch.is_events:
        lacking = layout.mask_of({name: carries(rows, name) for name in names})
        mask = sa.case((rows.c[LACKS.name].is_(None), mask), else_=lacking)
        order = rows.c[SEQUENCE.name]
    elif EFFECTIVE in rows.c and layout.keeps_sequence and cursor:
        point = cast(rows.c[POINT], types.TEXT)
        number = getattr(func, "try")(try_cast(point, types.decimal(38, 6)) * 10**6)
        order = func.coalesce(number, func.epoch_us(try_cast(point, types.TIMESTAMP)))
    kind = sa.case((rows.c[GONE], DELETE), (rows.c[_CORRECTS], CORRECTION), else_=UPDATE)
    return batch.workspace.view(
        sa.select(
            *(rows.c[column.name] for column in layout.key),
            *(rows.c[c.name] if c.name in names else cast(sa.null(), c.type).label(c.name) for c in layout.values),
            cast(rows.c[CHANGED_AT.name if batch.is_events else AT], types.TIMESTAMP).label(AT),
            kind.label(KIND),
            sa.case((rows.c[GONE], ""), else_=mask).label(MASK),
            cast(order, SEQUENCE.type).label(ORDER),
            *(rows.c[name] for name in (NUMBER, EARLY, POINT)),
        )
    )


def without_values(
    keys: sa.FromClause, like: sa.FromClause, layout: Layout, at: datetime, kind: str
) -> sa.Select[tuple[object]]:
    """Select an observation without values for each of some keys, in the columns of `like`."""
    given: dict[str, object] = {column.name: keys.c[column.name] for column in layout.key}
    given |= {AT: at, KIND: kind, MASK: "", EARLY: True}
    return sa.select(*(sa.type_coerce(given.get(c.name), c.type).label(c.name) for c in like.c))


def observed_again(rows: sa.FromClause, like: sa.FromClause, at: Expression) -> sa.Select[Any]:
    """Select some observations as if they were made at another instant, in the columns of `like`."""
    given = {
        AT: at,
        ORDER: cast(sa.null(), SEQUENCE.type),
        KIND: sa.case((rows.c[KIND] == DELETE, DELETE), else_=UPDATE),
    }
    return sa.select(*(given.get(c.name, rows.c[c.name]).label(c.name) for c in like.c))


def shifted(time: Expression, microseconds: Expression | int) -> Expression:
    """Return a time that is some microseconds later, or earlier if they are negative."""
    return func.make_timestamp(func.epoch_us(time) + microseconds)
