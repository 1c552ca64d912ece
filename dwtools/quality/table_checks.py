"""The expectations of a whole table: its columns, its number of rows and its aggregates."""

from collections.abc import Callable
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core import types
from dwtools.core.errors import ConfigError
from dwtools.core.names import find, is_ours, plural
from dwtools.core.types import NUMBERS, Kind
from dwtools.dialects import Expression, Query, cast
from dwtools.quality.arguments import plain
from dwtools.quality.checks import TableCheck
from dwtools.quality.outcomes import Outcome
from dwtools.quality.screens import Screen
from dwtools.quality.subject import Subject, Value, holds

SHAPES = ("exists", "columns", "column_order", "column_count")


def table_check(subject: Subject, screen: Screen, where: Expression) -> TableCheck:
    name = screen.form.name
    count = func.count().filter(where)
    if name in SHAPES:
        return _columns_check(subject, screen)
    if name == "query":
        return _query_check(subject, screen, where)
    if name == "row_count":
        is_good = Value("The number of rows", count, types.INTEGER).is_within(screen.arguments)
        return TableCheck([count, is_good], lambda rows, ok: verdict(screen, ok, rows, rows))
    value = subject.value(screen.columns[0])
    if "value_set" in screen.arguments:
        return _distinct_values_check(screen, value, where)
    measure = _aggregate(name, value, where)

    def judge(rows: int, observed: Any, ok: bool | None) -> Outcome:
        if not rows or (name == "sum" and observed is None):
            return Outcome(screen, "no rows")
        return verdict(screen, ok and observed is not None, rows, observed)

    return TableCheck([count, measure.sql, measure.is_within(screen.arguments)], judge)


def verdict(screen: Screen, ok: bool | None, rows: int, observed: Any) -> Outcome:
    observed = observed.hex() if isinstance(observed, bytes) else plain(observed)
    return Outcome(screen, "passed" if ok else "failed", rows, observed=observed)


def _aggregate(name: str, value: Value, where: Expression) -> Value:
    """Return the aggregate that a screen bounds, such as the mean, over the rows that meet `where`."""

    def of(aggregate: Callable[..., Any], sql: Expression = value.sql) -> Any:
        return aggregate(sql).filter(where)

    def share(part: Expression, whole: Expression) -> Expression:
        return func.coalesce(cast(part, types.FLOAT).op("/")(func.nullif(whole, 0)), 0)

    label = f"The {name.replace('_', ' ')} of {value.name}"
    distinct = of(func.count, value.sql.distinct())
    match name:
        case "min" | "max":
            return Value(value.name, of(getattr(func, name)), value.type)
        case "distinct_count":
            return Value(label, distinct, types.INTEGER)
        case "distinct_share":
            return Value(label, share(distinct, of(func.count)), types.FLOAT)
        case "filled_share":
            return Value(label, share(of(func.count), func.count().filter(where)), types.FLOAT)
    if value.type.kind not in (*NUMBERS, Kind.BOOLEAN, Kind.UNKNOWN):
        raise ConfigError(
            f"{value.name} is {value.type}, so it has no {name}. Declare its type with types=.", option="types"
        )
    is_exact = value.type.kind in (Kind.INTEGER, Kind.DECIMAL)
    number = value.sql if is_exact and name in ("sum", "mean") else cast(value.sql, types.FLOAT)
    if name == "sum" and is_exact:
        return Value(label, of(func.sum, number), value.type)
    if name == "sum":
        return Value(label, of(func.fsum, number), types.FLOAT)
    aggregate = {"mean": func.avg if is_exact else func.favg, "median": func.median, "stdev": func.stddev_samp}[name]
    return Value(label, of(aggregate, number), types.FLOAT)


def _distinct_values_check(screen: Screen, value: Value, where: Expression) -> TableCheck:
    """Check a column's distinct values against a set.

    As in GX, NULL is never one of them, so a set that lists it is never contained.
    """
    name = screen.form.name
    given = screen.arguments["value_set"]
    is_listed = holds(value.is_in(given))
    distinct = func.count(value.sql.distinct())

    def judge(rows: int, listed: int, others: int) -> Outcome:
        missing = 0 if name == "distinct_in_set" else len(set(given)) - listed
        extra = 0 if name == "distinct_contain_set" else others
        if not rows or not (missing or listed or others):
            return Outcome(screen, "no rows")
        return verdict(screen, not missing and not extra, rows, f"{plural(extra, 'other value')}, {missing:,} missing")

    measures = [func.count().filter(where), distinct.filter(where & is_listed), distinct.filter(where & ~is_listed)]
    return TableCheck(measures, judge)


def _columns_check(subject: Subject, screen: Screen) -> TableCheck:
    """Check which columns there are. Those that dwtools added count only where the screen names them."""
    name = screen.form.name
    arguments = screen.arguments
    every = [column.name for column in subject.columns]
    given = arguments.get("column_set") or arguments.get("column_list") or screen.columns
    wanted = [find(each, every) or each for each in given]
    names = [each for each in every if each in wanted or not is_ours(each)]
    if name == "column_count":
        is_good = Value("The number of columns", sa.literal(len(names)), types.INTEGER).is_within(arguments)
        return TableCheck([func.count(), is_good], lambda rows, ok: verdict(screen, ok, rows, len(names)))
    faults = _column_faults(screen, names, wanted)
    return TableCheck([func.count()], lambda rows: verdict(screen, not faults, rows, ", ".join(faults) or None))


def _column_faults(screen: Screen, names: list[str], wanted: list[str]) -> list[str]:
    """Return how the columns differ from those wanted. Their order is judged only if nothing else is wrong."""
    name = screen.form.name
    faults = [f"no {each}" for each in wanted if each not in names]
    if name == "column_order" or (name == "columns" and screen.arguments.get("exact_match", True)):
        faults += [f"also {each}" for each in names if each not in wanted]
    if faults:
        return faults
    if name == "column_order":
        is_in_order = names == wanted
    else:
        index = screen.arguments.get("column_index")
        is_in_order = index is None or names[index : index + 1] == wanted
    return [] if is_in_order else ["another order"]


def _query_check(subject: Subject, screen: Screen, where: Expression) -> TableCheck:
    """Check that a user's query finds no rows. GX runs this only on SQL sources, of which DuckDB is not one."""
    workspace = subject.workspace
    rows = subject.rows
    batch = workspace.view(sa.select(*(rows.c[column.name] for column in subject.columns)).where(where))
    query = Query(screen.arguments["unexpected_rows_query"].strip().rstrip(";").replace("{batch}", batch.name))
    workspace.describe(query)
    found = sa.select(func.count()).select_from(workspace.clause(query)).scalar_subquery()

    def judge(count: int, unexpected: int) -> Outcome:
        if not count and not unexpected:
            return Outcome(screen, "no rows")
        return verdict(screen, not unexpected, count, unexpected)

    return TableCheck([func.count().filter(where), found], judge)
