"""Cursor values. Whatever a cursor's type, its values are compared as points: numbers, or instants in UTC."""

from datetime import UTC, date, datetime
from decimal import Decimal, InvalidOperation
from typing import Any

import sqlalchemy as sa

from dwtools.core import types
from dwtools.core.errors import ConfigError
from dwtools.core.types import DATES, NUMBERS, Column, Kind
from dwtools.dialects import Expression, Point, Workspace, cast, in_range, try_cast
from dwtools.tables.conversion.text import matches


def to_point(value: Any) -> Point:
    """Return a number, a date, a timestamp or the text of one as a point. A time without a zone is left as it is."""
    if isinstance(value, str):
        try:
            value = Decimal(value)
        except InvalidOperation:
            value = datetime.fromisoformat(value.strip())
    if isinstance(value, datetime):
        moment = value.astimezone(UTC) if value.tzinfo else value
        return datetime.combine(moment.date(), moment.time())
    if isinstance(value, date):
        return datetime(value.year, value.month, value.day)
    try:
        if (number := Decimal(str(value))).is_finite():
            return number
    except InvalidOperation:
        pass
    raise ValueError("it should be a number, a date or a timestamp")


def from_point(point: Point, column: Column) -> Any:
    """Return a point as a value of the cursor's own type."""
    kind = column.type.kind
    if isinstance(point, datetime):
        if kind is Kind.DATE:
            return point.date()
        return point.replace(tzinfo=UTC) if kind is Kind.TIMESTAMPTZ else point
    if kind is Kind.FLOAT:
        return float(point)
    return point if kind is Kind.DECIMAL else int(point)


def literal(point: Point, column: Column) -> Expression:
    """Return a point as SQL that can be compared with the cursor's points."""
    return sa.literal(float(point) if isinstance(point, Decimal) and column.type.kind is Kind.FLOAT else point)


def points(workspace: Workspace, rows: sa.FromClause, column: Column, like: Point | None, owner: str) -> Expression:
    """Return each row's cursor value as a point, or NULL. `like` is a point that they will be compared with."""
    value = rows.c[column.name]
    kind = column.type.kind
    if kind in (Kind.TEXT, Kind.UNKNOWN):
        parsed = _points_in_text(workspace, rows, value, like)
        if parsed is not None:
            return parsed
    _refuse_wrong_type(column, like, owner)
    if kind is Kind.FLOAT:
        return sa.case((sa.func.isfinite(value), value))
    return cast(value, types.TIMESTAMP) if kind in DATES else value


def _points_in_text(
    workspace: Workspace, rows: sa.FromClause, text: Expression, like: Point | None
) -> Expression | None:
    """Return a text cursor as instants or as numbers, or None if it has values and none of them is either."""
    number = sa.case((matches(text, r"-?\d{1,38}"), try_cast(text, types.decimal(38, 0))))
    parsed = cast(try_cast(text, types.TIMESTAMPTZ), types.TIMESTAMP)
    instant = sa.case((matches(text, r"\d{4}-\d\d-\d\d.*") & in_range(parsed, Kind.TIMESTAMP), parsed))
    if like is not None:
        return number if isinstance(like, Decimal) else instant
    for candidate in (instant, number):
        if workspace.any(rows, candidate.is_not(None)):
            return candidate
    return None if workspace.any(rows, text.is_not(None)) else instant


def _refuse_wrong_type(column: Column, like: Point | None, owner: str) -> None:
    """Refuse a cursor that holds neither dates nor numbers, or that cannot be compared with `like`."""
    kind = column.type.kind
    if kind not in DATES | NUMBERS:
        raise ConfigError(
            f"The cursor {column.name!r} of {owner} holds {column.type} values that are not dates, timestamps or "
            "numbers. Choose another column, or declare this one's type with types=.",
            option="types",
            value=column.name,
        )
    if like is not None and (kind in DATES) != isinstance(like, datetime):
        wanted = "dates or timestamps" if kind in DATES else "numbers"
        raise ConfigError(
            f"The cursor {column.name!r} of {owner} holds {wanted}, so interval= must too.",
            option="interval",
            value=column.name,
        )
