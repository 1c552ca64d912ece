"""Making one row for each key out of rows that each give only some values, and out of what is stored."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.capture.window import EARLY, POINT, Window
from dwtools.core.types import Column
from dwtools.dialects import Expression, Rows, Workspace, same
from dwtools.loading.batch import GONE, SUPERSEDED, Batch, holding
from dwtools.loading.target import Target
from dwtools.tables.staged import BAD_KEY, NUMBER

PATTERN = "dw__pattern"  # which values a row gives. Only rows that give the same ones are copies.
_CONFLICT = "Rows with this key differ in {!r}, and no cursor value tells which is the latest. Correct the source."


def with_pattern(workspace: Workspace, rows: sa.FromClause, columns: Sequence[Column]) -> sa.FromClause:
    given = (sa.case((rows.c[column.name].is_(None), "0"), else_="1") for column in columns)
    return workspace.view(sa.select(rows, func.concat(*given).label(PATTERN)))


def fill_in(
    batch: Batch, lacking: Sequence[Column], target: Target, window: Window, cursor: Column | None, is_whole: bool
) -> Batch:
    """A source that `is_whole` has the last word, NULLs included, in the columns that it has."""
    batch = _joined_up(batch)
    workspace, rows, key, good = batch.workspace, batch.rows, batch.key, batch.good
    columns = (*batch.columns, *lacking)
    near = Rows(workspace, sa.select(*(good.c[column.name] for column in key)), key)
    snapshot = target.snapshot(workspace, columns, None if is_whole else near)
    one_each = sa.dialects.postgresql.distinct_on(*(snapshot.c[column.name] for column in key))
    held = workspace.keep(sa.select(*(rows.c[c.name] for c in key)).where(batch.is_suspended, ~rows.c[BAD_KEY]))
    is_wanted = sa.exists().where(same(held if is_whole and not lacking else good, snapshot, key))
    stored = workspace.keep(sa.select(snapshot).where(is_wanted).ext(one_each))

    is_stale = func.coalesce(window.is_stale(workspace, rows, stored, cursor), False)
    fills: Expression = sa.exists().where(same(held, rows, key)) if is_whole else sa.true()
    values: dict[str, Any] = {column.name: stored.c[column.name] for column in lacking}
    for name in (column.name for column in batch.columns if column not in key):
        new, old = rows.c[name], stored.c[name]
        values[name] = sa.case((is_stale, func.coalesce(old, new)), (fills, func.coalesce(new, old)), else_=new)
    values[GONE] = rows.c[GONE] & ~is_stale
    # A held row is kept as it came.
    values |= {
        c.name: sa.case((batch.is_suspended, rows.c[c.name]), else_=values[c.name])
        for c in batch.columns
        if c not in key
    }
    select = sa.select(*(c for c in rows.c if c.name not in values), *(value.label(n) for n, value in values.items()))
    filled = workspace.keep(select.select_from(rows.outerjoin(stored, same(rows, stored, key))))
    return replace(batch, rows=filled, columns=columns)


def _joined_up(batch: Batch) -> Batch:
    """A key's last row takes each column's latest value, and supersedes the others. Rows that disagree are held."""
    workspace, key, good = batch.workspace, batch.key, batch.good
    if (several := workspace.repeated(good, key)) is None:
        return batch
    parts, names = [good.c[c.name] for c in key], [c.name for c in batch.columns if c not in key]
    turn = func.dense_rank().over(partition_by=parts, order_by=good.c[POINT].nulls_first()).label("dw__turn")
    own = workspace.keep(sa.select(good, turn).where(sa.exists().where(same(several, good, key))))

    def ends(name: str) -> tuple[Expression, Expression]:
        """The greatest and the least of a column's latest values."""
        value, is_given = own.c[name], own.c[name].is_not(None)
        return (
            func.arg_max(value, func.row(own.c.dw__turn, value)).filter(is_given),
            func.arg_min(value, func.row(-own.c.dw__turn, value)).filter(is_given),
        )

    conflicts = [(ends(name)[0].is_distinct_from(ends(name)[1]), _CONFLICT.format(name)) for name in (*names, GONE)]
    merged = workspace.keep(
        sa.select(
            *(own.c[column.name] for column in key),
            *(ends(name)[0].label(name) for name in (*names, GONE)),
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
        name: sa.case((is_last, merged.c[name]), else_=rows.c[name]) for name in (*names, GONE, EARLY)
    }
    values[SUPERSEDED] = rows.c[SUPERSEDED] | (is_joined & ~is_last)
    marked = holding(rows, sa.case((is_part, merged.c.dw__conflict)))
    select = sa.select(*(values.get(column.name, column).label(column.name) for column in marked.selected_columns))
    return replace(batch, rows=workspace.keep(select.select_from(rows.outerjoin(merged, same(rows, merged, key)))))
