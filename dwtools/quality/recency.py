"""Screens of freshness and volume, which look back at earlier loads."""

import statistics
from datetime import UTC, datetime, timedelta
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.config.options import to_span
from dwtools.core import types
from dwtools.core.errors import ConfigError
from dwtools.core.names import find, plural
from dwtools.core.types import DATES, Kind
from dwtools.dialects import Expression, cast
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.schema import LOADS
from dwtools.quality.checks import TableCheck
from dwtools.quality.outcomes import Context, Outcome
from dwtools.quality.references import stored_columns
from dwtools.quality.screens import Screen
from dwtools.quality.subject import Subject, Value
from dwtools.quality.table_checks import verdict
from dwtools.tables.database import locate, table_name

_FEWEST_LOADS = 3
_CLOCK_SKEW = timedelta(days=1)  # as for a watermark: a value further ahead is a mistake


def freshness_check(subject: Subject, screen: Screen, context: Context) -> TableCheck:
    """Check the age of a column's newest value or, without a column, of the last load that changed the table."""
    now = context.now.astimezone(UTC).replace(tzinfo=None) if context.now.tzinfo else context.now
    max_age = to_span(screen.arguments["max_age"])
    assert isinstance(max_age, timedelta)

    def by_ledger(rows: int) -> Outcome:
        ledger, loads, where = _earlier_loads(context)
        changed = loads.c.rows_inserted + loads.c.rows_updated + loads.c.rows_deleted > 0
        last = ledger.session.scalar(sa.select(func.max(loads.c.ended_at)).where(*where, changed))
        if last is None:
            return Outcome(screen, "not checked", problem="No earlier load has changed the table.")
        return verdict(screen, now - last <= max_age, rows, last)

    def by_column(rows: int, newest: datetime | None) -> Outcome:
        if not context.is_whole and (newest is None or now - newest > max_age):
            stored = _newest_stored(subject, screen.columns[0], context, now)  # the batch may lack the newest row
            newest = max(filter(None, [newest, stored]), default=None)
        if newest is None and not rows:
            return Outcome(screen, "no rows")
        return verdict(screen, newest is not None and now - newest <= max_age, rows, newest)

    if not screen.columns:
        return TableCheck([func.count()], by_ledger)
    return TableCheck([func.count(), _newest(subject.value(screen.columns[0]), now)], by_column)


def _newest(value: Value, now: datetime) -> Expression:
    if value.type.kind not in (*DATES, Kind.UNKNOWN):
        raise ConfigError(f"{value.name} is {value.type}, so it has no age. Name a column of dates or timestamps.")
    moment = cast(value.sql, types.TIMESTAMP)
    return func.max(moment).filter(moment <= sa.literal(now + _CLOCK_SKEW))


def _newest_stored(subject: Subject, name: str, context: Context, now: datetime) -> Any:
    session = context.session
    if session is None or context.table is None:
        return None
    table, exists = locate(session, table_name(context.table))
    if not exists or not find(name, (column.name for column in session.describe(table).columns)):
        return None
    (value,) = stored_columns(subject.workspace, session, table, [name])
    return subject.workspace.scalar(sa.select(_newest(value, now)))


def volume_check(screen: Screen, context: Context) -> TableCheck:
    """Check the number of rows against the median of recent loads.

    Whole reads are compared with whole reads, and batches with batches.
    """
    count = screen.arguments.get("loads", 7)
    tolerance = screen.arguments.get("tolerance", 0.5)

    def judge(rows: int) -> Outcome:
        ledger, loads, where = _earlier_loads(context)
        size = loads.c.rows_read if context.is_load else loads.c.target_rows
        modes = ["initial", "full"] if context.is_whole else ["incremental"]
        alike = [loads.c.load_mode.in_(modes)] if context.is_load else []
        select = sa.select(size).where(*where, *alike, loads.c.status == "loaded", size.is_not(None))
        sizes = [found for (found,) in ledger.session.fetch(select.order_by(loads.c.load_id.desc()).limit(count))]
        fewest = min(count, _FEWEST_LOADS)
        if len(sizes) < fewest:
            problem = f"It needs {plural(fewest, 'earlier load')} like this one, and has {len(sizes)}."
            return Outcome(screen, "not checked", problem=problem)
        usual = statistics.median(sizes)
        observed = f"{plural(rows, 'row')}, against a usual {usual:,.0f}"
        return verdict(screen, abs(rows - usual) <= tolerance * usual, rows, observed)

    return TableCheck([func.count()], judge)


def _earlier_loads(context: Context) -> tuple[Ledger, Any, list[Expression]]:
    """Return the ledger, its table of loads, and the conditions that pick this table's earlier ones."""
    if context.session is None or context.table is None or not (ledger := Ledger.open(context.session)).exists:
        if context.is_load and context.session is not None:  # a dry run, before the first load
            raise NoHistoryError
        raise ConfigError("There is no ledger to look back at. Use this screen in a load, or on a loaded table.")
    loads = ledger.table(LOADS)
    where = [loads.c.table_name == context.table, loads.c.status.in_(["loaded", "verified"])]
    if context.load_id is not None:
        where.append(loads.c.load_id < context.load_id)
    return ledger, loads, where


class NoHistoryError(Exception):
    """The warehouse has had no load yet."""
