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
_OLDER = Column(
    "dw_older", TEXT
)  # as JSON, the cursor of each value that an earlier row gave. This is a stored format.
_CONFLICT = "Rows with this key differ in {!r}, and no cursor value tells which is the latest. Correct the source."


def with_pattern(workspace: Workspace, rows: sa.FromClause, columns: Sequence[Column]) -> sa.FromClause:
    given = (sa.case((rows.c[column.name].is_(None), "0"), else_="1") for column in columns)
    return workspace.view(sa.select(rows, func.concat(*given).label(PATTERN)))


def fill_in(
    batch: Batch, lacking: Sequence[Column], target: Target, window: Window, cursor: Column | None, is_whole: bool
) -> Batch:
    """A source that `is_whole` has the last word, NULLs included, in the columns that it has."""
    names = [column.name for column in batch.columns if column not in batch.key]
    times = (batch.rows.c[POINT].label(_time_of(i)) for i in range(len(names)))
    batch = _joined_up(replace(batch, rows=batch.workspace.view(sa.select(batch.rows, *times))))
    workspace = batch.workspace
    rows = batch.rows
    key = batch.key
    good = batch.good
    columns = (*batch.columns, *lacking, *[_OLDER] * bool(cursor))
    near = Rows(workspace, sa.select(*(good.c[column.name] for column in key)), key)
    snapshot = target.snapshot(workspace, columns, None if is_whole else near)
    one_each = sa.dialects.postgresql.distinct_on(*(snapshot.c[column.name] for column in key))
    held = workspace.keep(sa.select(*(rows.c[c.name] for c in key)).where(batch.is_suspended, ~rows.c[BAD_KEY]))
    is_wanted = sa.exists().where(same(held if is_whole and not lacking else good, snapshot, key))
    stored = workspace.keep(sa.select(snapshot).where(is_wanted).ext(one_each))

    fills: Expression = sa.exists().where(same(held, rows, key)) if is_whole else sa.true()
    was = _stored_point(workspace, rows, stored, cursor, window)
    older = as_map(cast(stored.c.get(_OLDER.name, sa.null()), TEXT))
    values: dict[str, Any] = {GONE: rows.c[GONE] & ~func.coalesce(fills & (rows.c[POINT] < was), False)}
    since: dict[str, Expression] = {}
    given = {name: (rows.c[name], rows.c[_time_of(i)]) for i, name in enumerate(names)}
    for name in (*names, *(column.name for column in lacking)):
        noted = getattr(func, "try")(func.cast_to_type(func.map_extract_value(older, name), rows.c[POINT]))
        old = stored.c[name]
        had = sa.case((func.map_contains(older, name), noted), else_=was)
        values[name], since[name] = old, sa.case((old.is_not(None), had))
        if name in given:
            new, at = given[name]
            stays = fills & old.is_not(None) & (new.is_(None) | func.coalesce(at < had, False))
            values[name] = sa.case((stays & ~batch.is_suspended, old), else_=new)
            since[name] = sa.case((stays, had), (new.is_not(None), at))
    if cursor:
        latest = since.get(cursor.name, rows.c[POINT])
        values[_OLDER.name] = json_of({name: (since[name] < latest, cast(since[name], TEXT)) for name in sorted(since)})
    select = sa.select(*(c for c in rows.c if c.name not in values), *(value.label(n) for n, value in values.items()))
    filled = workspace.keep(select.select_from(rows.outerjoin(stored, same(rows, stored, key))))
    return replace(batch, rows=filled, columns=columns)


def _time_of(index: int) -> str:
    """The working column with the cursor value of the row that gave a column its value."""
    return f"dw__given{index}"


def _stored_point(
    workspace: Workspace, rows: sa.FromClause, stored: sa.FromClause, cursor: Column | None, window: Window
) -> Expression:
    """A time far in the future is a mistyped year, and gives way to any other."""
    like = workspace.scalar(sa.select(func.max(rows.c[POINT]))) if cursor else None
    if cursor is None or like is None:
        return func.cast_to_type(sa.null(), rows.c[POINT])
    point = points(workspace, stored, cursor, to_point(like), "the target")
    return sa.case((point <= window.settled, point)) if isinstance(window.settled, datetime) else point


def _joined_up(batch: Batch) -> Batch:
    """A key's last row takes each column's latest value, and supersedes the others. Rows that disagree are held."""
    workspace = batch.workspace
    key = batch.key
    good = batch.good
    if (several := workspace.repeated(good, key)) is None:
        return batch
    parts = [good.c[c.name] for c in key]
    names = [c.name for c in batch.columns if c not in key]
    attempt = func.dense_rank().over(partition_by=parts, order_by=good.c[POINT].nulls_first()).label("dw__turn")
    own = workspace.keep(sa.select(good, attempt).where(sa.exists().where(same(several, good, key))))

    def ends(name: str) -> tuple[Expression, Expression]:
        """The greatest and the least of a column's latest values."""
        value = own.c[name]
        is_given = own.c[name].is_not(None)
        return (
            func.arg_max(value, func.row(own.c.dw__turn, value)).filter(is_given),
            func.arg_min(value, func.row(-own.c.dw__turn, value)).filter(is_given),
        )

    conflicts = [(ends(name)[0].is_distinct_from(ends(name)[1]), _CONFLICT.format(name)) for name in (*names, GONE)]
    merged = workspace.keep(
        sa.select(
            *(own.c[column.name] for column in key),
            *(ends(name)[0].label(name) for name in (*names, GONE)),
            *(func.max(own.c[POINT]).filter(own.c[n].is_not(None)).label(_time_of(i)) for i, n in enumerate(names)),
            func.bool_and(own.c[EARLY]).label(EARLY),
            func.arg_max(own.c[NUMBER], func.row(own.c.dw__turn, own.c[NUMBER])).label(NUMBER),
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
