"""The rows of `dw_suspended`: the names that are stored in them, and SQL expressions over them."""

from collections.abc import Callable, Sequence
from datetime import datetime
from math import ceil
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.capture.feed import EVENT
from dwtools.capture.window import Window
from dwtools.core import types
from dwtools.core.types import Column, Kind
from dwtools.dialects import Expression, as_map, as_text, cast, try_cast
from dwtools.tables.conversion.text import matches
from dwtools.tables.staged import Staged

IDENTITY = ("row_values", "unreadable")  # the columns by which a held or corrected row is known
FAULT = ("reason", "screens", "retries")  # what is wrong with a row
STANDING = (*FAULT, "held_since", "rejected_by")  # what can change while a row is held

BY_CONSTRAINT = '{"dw_constraint":null}'  # the `screens` of a row that the table's own constraints hold
AS_OF = "dw__as_of"  # a name in the `typed_values` of a row whose snapshot had a date of its own
PAST = "dw__past"  # a name in the `typed_values` of a row that its source has moved on from
TIME_PATTERN = r"\d{4}-\d\d-\d\d.*"  # of a `cursor_value` that is no number

RowTest = Callable[[sa.FromClause], Expression]  # of held rows. It never gives NULL.


def raw_values(staged: Staged) -> Expression:
    """Return a staged row as the JSON of its source's texts, which is what `row_values` holds."""
    names_and_texts = (part for i, name in enumerate(staged.names) for part in (name, staged.text(i)))
    return cast(func.json_object(*names_and_texts), types.TEXT)


def in_order(held: sa.FromClause) -> sa.Select[Any]:
    """Select a workspace's rows of `dw_suspended` as a load lists them, and then the rejected ones."""
    places = [held.c.source_name, held.c.line, held.c.row_key, held.c.fingerprint]
    return sa.select(held).order_by(held.c.rejected_by.is_not(None), *(place.nulls_last() for place in places))


def is_event(held: sa.FromClause) -> Expression:
    return func.map_contains(as_map(held.c.row_values), EVENT.name, type_=sa.Boolean)


def is_in_interval(held: sa.FromClause, window: Window) -> Expression:
    """Return whether an interval reads a held row. It reads the bad rows that have no cursor value."""
    value = held.c.cursor_value
    start = window.start
    end = window.end
    is_inside: Expression
    if isinstance(start, datetime):
        time = cast(sa.case((matches(value, TIME_PATTERN), value)), types.TIMESTAMP)
        is_inside = (time >= start) & (time < end)
    else:
        assert start is not None and end is not None and not isinstance(end, datetime)
        whole = try_cast(sa.case((matches(value, r"-?\d+"), value)), types.decimal(38, 0))
        number = try_cast(sa.case((~matches(value, TIME_PATTERN), value)), types.FLOAT)
        is_inside = func.coalesce(
            (whole >= ceil(start)) & (whole < ceil(end)), (number >= float(start)) & (number < float(end))
        )
    return value.is_(None) | func.coalesce(is_inside, False)


def was_past(held: sa.FromClause) -> Expression:
    """Return whether an earlier load marked a row as a past state, which history lacks."""
    return func.map_contains(as_map(held.c.typed_values), PAST, type_=sa.Boolean)


def marked_as_past(held: sa.FromClause) -> Expression:
    """Return a row's `typed_values` with PAST as its first name."""
    return func.concat(f'{{"{PAST}":null,', func.substr(held.c.typed_values, 2, func.length(held.c.typed_values)))


def key_pairs(held: sa.FromClause, rows: sa.FromClause, key: Sequence[Column]) -> list[tuple[Expression, Expression]]:
    """Return each part of a held row's key and of a fresh row's, spelled alike."""
    spelled = as_map(func.coalesce(held.c.row_key, held.c.row_values))
    return [_comparable(func.map_extract_value(spelled, c.name), rows.c[c.name], c) for c in key]


def _comparable(held: Expression, fresh: Expression, column: Column) -> tuple[Expression, Expression]:
    """Return a held key part and a fresh value as texts. The key's type may have widened since, as from 1 to 1.0."""
    if column.type.kind not in (Kind.DECIMAL, Kind.TIMESTAMP):
        return held, as_text(fresh, column.type)
    return func.coalesce(as_text(try_cast(held, column.type), column.type), held), as_text(fresh, column.type)
