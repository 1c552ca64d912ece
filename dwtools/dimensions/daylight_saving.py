"""The hours that a time zone's clocks skip in spring and repeat in autumn."""

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core import types
from dwtools.core.types import Column
from dwtools.dialects import Expression, cast, try_cast
from dwtools.dimensions.layout import Layout
from dwtools.loading.batch import Batch
from dwtools.tables.conversion.text import contains
from dwtools.tables.staged import NUMBER

_DAY = 24 * 60 * 60 * 10**6  # in microseconds


def is_local(value: Expression, column: Column) -> Expression:
    """Return whether a value is a reading of the local clocks, and has no UTC offset of its own."""
    if column.type in (types.TEXT, types.UNKNOWN):
        return ~contains(value, r"^.{11}.*[-+Z]")
    return sa.false() if column.type == types.TIMESTAMPTZ else sa.true()


def rows_in_local_time(layout: Layout, batch: Batch) -> tuple[str, sa.Select[int]] | None:
    """Return the zone and the NUMBERs of the changes that are dated by its clocks, or None if none can be."""
    name, zone = layout.dating or (None, None)
    column = next((column for column in batch.columns if column.name == name), None)
    if column is None or zone is None or column.type in (types.DATE, types.TIMESTAMPTZ):
        return None
    return zone, sa.select(batch.rows.c[NUMBER]).where(is_local(batch.rows.c[column.name], column))


def was_skipped(value: Expression, column: Column, instant: Expression, zone: str) -> Expression:
    """Return whether the clocks never showed a local time, which has been read as `instant`.

    The time from which they jumped is not counted, since in some zones that is a date's midnight.
    """
    shown_just_before = _shown(func.epoch_us(instant) - 1, zone)
    return is_local(value, column) & (shown_just_before >= func.epoch_us(try_cast(value, types.TIMESTAMP)))


def in_one_repeated_hour(first: Expression, second: Expression, zone: str) -> Expression:
    """Return whether two instants are in the second pass of one hour that the clocks repeated."""
    is_near = func.abs(func.epoch_us(second) - func.epoch_us(first)) < _DAY
    return is_near & _is_repeated(func.epoch_us(first), zone) & _is_repeated(func.epoch_us(second), zone)


def in_first_pass(instant: Expression, zone: str) -> Expression:
    """Return when the clocks first showed the time that they show again at an instant."""
    microseconds = func.epoch_us(instant)
    return func.make_timestamp(microseconds - _set_back(microseconds, zone))


def _is_repeated(microseconds: Expression, zone: str) -> Expression:
    set_back = _set_back(microseconds, zone)
    return (set_back > 0) & (_shown(microseconds - set_back, zone) == _shown(microseconds, zone))


def _set_back(microseconds: Expression, zone: str) -> Expression:
    """Return by how many microseconds the clocks were set back in the day before an instant."""
    return _shown(microseconds - _DAY, zone) + _DAY - _shown(microseconds, zone)


def _shown(microseconds: Expression, zone: str) -> Expression:
    """Return what the clocks showed at an instant. Both are in microseconds since 1970."""
    instant = cast(func.make_timestamp(microseconds), types.TIMESTAMPTZ)
    return func.epoch_us(func.timezone(zone, instant))
