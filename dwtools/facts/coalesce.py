"""Making one row for each key out of rows that each give only some values, and out of what is stored."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.capture.cursor import points, to_point
from dwtools.capture.window import EARLY, POINT, Window
from dwtools.core.types import TEXT, Column
from dwtools.dialects import Expression, Rows, Workspace, as_map, cast, json_of, same
from dwtools.loading.batch import GONE, SUPERSEDED, Batch, holding
from dwtools.loading.target import Target
from dwtools.tables.staged import BAD_KEY, NUMBER

PATTERN = "dw__pattern"  # which values a row gives. Only rows that give the same ones are copies.
# As JSON, the cursor of each value that an earlier row gave. This is a stored format.
_OLDER = Column("dw_older", TEXT)
_CONFLICT = "Rows with this key differ in {!r}, and no cursor value tells which is the latest. Correct the source."


def with_pattern(workspace: Workspace, rows: sa.FromClause, columns: Sequence[Column]) -> sa.FromClause:
    given = (sa.case((rows.c[column.name].is_(None), "0"), else_="1") for column in columns)
    return workspace.view(sa.select(rows, func.concat(*given).label(PATTERN)))


def fill_in(
    batch: Batch, lacking: Sequence[Column], target: Target, window: Window, cursor: Column | None, is_whole: bool
) -> Batch:
    """Return a batch with one row for each key, which has each column's latest value from the batch or the table.

    `lacking` are the columns that the batch does not have. A source that `is_whole` has the last word, NULLs included,
    in the columns that it has.
    """
    workspace = batch.workspace
    key = batch.key
    names = [column.name for column in batch.columns if column not in key]
    times = (batch.rows.c[POINT].label(_time_of(i)) for i in range(len(names)))
    batch = _combine_rows(replace(batch, rows=workspace.view(sa.select(batch.rows, *times))))
    rows = batch.rows
    columns = (*batch.columns, *lacking)
    if cursor:
        columns = (*columns, _OLDER)
    stored, may_fill = _read_stored(batch, target, columns, is_whole, bool(lacking))

    stored_at = _stored_point(workspace, rows, stored, cursor, window)
    values: dict[str, Any] = {GONE: rows.c[GONE] & ~func.coalesce(may_fill & (rows.c[POINT] < stored_at), False)}
    since: dict[str, Expression] = {}  # the cursor value of the row that gave each column its value
    for i, name in enumerate(names):
        old = stored.c[name]
        old_at = _stored_point_of(name, rows, stored, stored_at)
        new = rows.c[name]
        new_at = rows.c[_time_of(i)]
        stays = may_fill & old.is_not(None) & (new.is_(None) | func.coalesce(new_at < old_at, False))
        values[name] = sa.case((stays & ~batch.is_suspended, old), else_=new)
        since[name] = sa.case((stays, old_at), (new.is_not(None), new_at))
    for column in lacking:
        old = stored.c[column.name]
        values[column.name] = old
        since[column.name] = sa.case((old.is_not(None), _stored_point_of(column.name, rows, stored, stored_at)))
    if cursor:
        latest = since.get(cursor.name, rows.c[POINT])
        values[_OLDER.name] = json_of({name: (since[name] < latest, cast(since[name], TEXT)) for name in sorted(since)})

    select = sa.select(*(c for c in rows.c if c.name not in values), *(value.label(n) for n, value in values.items()))
    filled = workspace.keep(select.select_from(rows.outerjoin(stored, same(rows, stored, key))))
    return replace(batch, rows=filled, columns=columns)


def _read_stored(
    batch: Batch, target: Target, columns: Sequence[Column], is_whole: bool, lacks_columns: bool
) -> tuple[sa.FromClause, Expression]:
    """Return the stored row of each key that may need it, and the test of whether a row may take values from that.

    In a whole source, only the keys that have a held row may.
    """
    workspace = batch.workspace
    rows = batch.rows
    key = batch.key
    good = batch.good
    near = Rows(workspace, sa.select(*(good.c[column.name] for column in key)), key)
    snapshot = target.snapshot(workspace, columns, None if is_whole else near)
    held = workspace.keep(sa.select(*(rows.c[c.name] for c in key)).where(batch.is_suspended, ~rows.c[BAD_KEY]))
    wanted = held if is_whole and not lacks_columns else good
    one_each = sa.dialects.postgresql.distinct_on(*(snapshot.c[column.name] for column in key))
    stored = workspace.keep(sa.select(snapshot).where(sa.exists().where(same(wanted, snapshot, key))).ext(one_each))
    return stored, sa.exists().where(same(held, rows, key)) if is_whole else sa.true()


def _stored_point_of(name: str, rows: sa.FromClause, stored: sa.FromClause, stored_at: Expression) -> Expression:
    """Return the cursor value of the row that gave a stored value: the one in `dw_older`, or else the stored row's."""
    older = as_map(cast(stored.c.get(_OLDER.name, sa.null()), TEXT))
    noted = getattr(func, "try")(func.cast_to_type(func.map_extract_value(older, name), rows.c[POINT]))
    return sa.case((func.map_contains(older, name), noted), else_=stored_at)


def _time_of(index: int) -> str:
    """Return the name of the working column with the cursor value of the row that gave a column its value."""
    return f"dw__given{index}"


def _stored_point(
    workspace: Workspace, rows: sa.FromClause, stored: sa.FromClause, cursor: Column | None, window: Window
) -> Expression:
    """Return a stored row's cursor value. A time far in the future is a mistyped year, and gives way to any other."""
    like = workspace.scalar(sa.select(func.max(rows.c[POINT]))) if cursor else None
    if cursor is None or like is None:
        return func.cast_to_type(sa.null(), rows.c[POINT])
    point = points(workspace, stored, cursor, to_point(like), "the target")
    return sa.case((point <= window.settled, point)) if isinstance(window.settled, datetime) else point


def _combine_rows(batch: Batch) -> Batch:
    """Give each key's last row each column's latest value, and supersede its other rows. Hold rows that disagree."""
    workspace = batch.workspace
    key = batch.key
    good = batch.good
    if (several := workspace.repeated(good, key)) is None:
        return batch
    parts = [good.c[c.name] for c in key]
    names = [c.name for c in batch.columns if c not in key]
    rank = func.dense_rank().over(partition_by=parts, order_by=good.c[POINT].nulls_first()).label("dw__rank")
    own = workspace.keep(sa.select(good, rank).where(sa.exists().where(same(several, good, key))))

    def extremes(name: str) -> tuple[Expression, Expression]:
        """Return the greatest and the least of a column's latest values."""
        value = own.c[name]
        is_given = own.c[name].is_not(None)
        return (
            func.arg_max(value, func.row(own.c.dw__rank, value)).filter(is_given),
            func.arg_min(value, func.row(-own.c.dw__rank, value)).filter(is_given),
        )

    latest = {name: extremes(name) for name in (*names, GONE)}
    conflicts = [(high.is_distinct_from(low), _CONFLICT.format(name)) for name, (high, low) in latest.items()]
    merged = workspace.keep(
        sa.select(
            *(own.c[column.name] for column in key),
            *(high.label(name) for name, (high, _) in latest.items()),
            *(func.max(own.c[POINT]).filter(own.c[n].is_not(None)).label(_time_of(i)) for i, n in enumerate(names)),
            func.bool_and(own.c[EARLY]).label(EARLY),
            func.arg_max(own.c[NUMBER], func.row(own.c.dw__rank, own.c[NUMBER])).label(NUMBER),
            sa.case(*conflicts).label("dw__conflict"),
        ).group_by(*(own.c[column.name] for column in key))
    )
    rows = batch.rows
    is_part = rows.c[NUMBER].in_(sa.select(own.c[NUMBER]))
    is_joined = is_part & merged.c.dw__conflict.is_(None)
    is_last = is_joined & (rows.c[NUMBER] == merged.c[NUMBER])
    values: dict[str, Any] = {
        name: sa.case((is_last, merged.c[name]), else_=rows.c[name])
        for name in (*names, *map(_time_of, range(len(names))), GONE, EARLY)
    }
    values[SUPERSEDED] = rows.c[SUPERSEDED] | (is_joined & ~is_last)
    marked = holding(rows, sa.case((is_part, merged.c.dw__conflict)))
    select = sa.select(*(values.get(column.name, column).label(column.name) for column in marked.selected_columns))
    return replace(batch, rows=workspace.keep(select.select_from(rows.outerjoin(merged, same(rows, merged, key)))))
