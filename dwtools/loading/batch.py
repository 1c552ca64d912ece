"""Sorting the rows that were read into those that load, those that a later copy supersedes, and those held back."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.capture.window import EARLY, POINT
from dwtools.core.types import Column, Kind
from dwtools.dialects import Expression, Workspace, same
from dwtools.loading.target import Target
from dwtools.tables.staged import BAD_KEY, NUMBER, REASON

SUPERSEDED = "dw__superseded"
_CONFLICT = "Rows with this key differ, and no cursor value tells which is the latest. Correct the source, or the key."


@dataclass(frozen=True)
class Batch:
    """Typed rows, each with its fate."""

    workspace: Workspace
    rows: sa.FromClause
    columns: tuple[Column, ...]
    key: tuple[Column, ...]

    @cached_property
    def good(self) -> sa.FromClause:
        """The rows to load. No two have the same key."""
        return self.workspace.view(sa.select(self.rows).where(self.rows.c[REASON].is_(None), ~self.rows.c[SUPERSEDED]))

    @property
    def is_suspended(self) -> Expression:
        return self.rows.c[REASON].is_not(None) & ~self.rows.c[SUPERSEDED]


def _replacing(rows: sa.FromClause, name: str, value: Expression) -> sa.Select[tuple[object, ...]]:
    return sa.select(*(column for column in rows.c if column.name != name), value.label(name))


def screen(
    workspace: Workspace, rows: sa.FromClause, columns: Sequence[Column], key: Sequence[Column], target: Target
) -> sa.FromClause:
    """Hold back rows with a value that the target's engine, or its column, would refuse or change."""
    refusals = [
        refusal for column in columns for refusal in _refusals(rows.c[column.name], column, column in key, target)
    ]
    if not refusals:
        return rows
    refused = workspace.keep(
        sa.select(rows.c[NUMBER], sa.case(*refusals).label(REASON)).where(sa.case(*refusals).is_not(None))
    )
    if not workspace.any(refused):
        return rows
    marked = _replacing(rows, REASON, func.coalesce(rows.c[REASON], refused.c[REASON]))
    return workspace.view(marked.select_from(rows.outerjoin(refused, rows.c[NUMBER] == refused.c[NUMBER])))


def _refusals(value: Expression, column: Column, is_key: bool, target: Target) -> Iterator[tuple[Expression, str]]:
    session, kind = target.session, column.type.kind
    holds = f"Column {column.name!r} holds"
    cannot = f"which {session.address.label} cannot store. Correct it"
    as_text = f", or declare types={{{column.name!r}: 'text'}}."
    if kind is Kind.FLOAT and not session.holds_nan:
        yield func.isnan(value), f"{holds} NaN, {cannot}{as_text}"
    if kind is Kind.FLOAT and not session.holds_infinity:
        yield func.isinf(value), f"{holds} infinity, {cannot}{as_text}"
    if kind is Kind.TEXT and not session.holds_nul:
        yield func.contains(value, "\0"), f"{holds} a NUL character, {cannot}: no choice of types= can keep it."
    if kind is Kind.TEXT and not session.holds_empty_text:
        yield value == "", f"{holds} empty text, {cannot}."
    if is_key and session.max_key_bytes and kind in (Kind.TEXT, Kind.BINARY):
        size = func.strlen(value) if kind is Kind.TEXT else func.octet_length(value)
        yield size > session.max_key_bytes, f"{holds} a key of over {session.max_key_bytes:,} bytes, {cannot}."
    if column.name in target.columns and not target.columns[column.name].nullable:
        yield value.is_(None), f"{holds} no value, and {target.name} requires one. Correct it, or allow NULL there."


def sort_out(workspace: Workspace, rows: sa.FromClause, columns: Sequence[Column], key: Sequence[Column]) -> Batch:
    """Settle the copies of each key: identical ones collapse, the latest wins, and otherwise all are held back."""
    parts = [rows.c[column.name] for column in key]
    repeated = workspace.repeated(rows, key, ~rows.c[BAD_KEY]) if key else None
    if repeated is None:
        return Batch(
            workspace, workspace.view(sa.select(rows, sa.false().label(SUPERSEDED))), tuple(columns), tuple(key)
        )

    # A copy is out of the running if a usable one is dated later.
    usable = rows.c[REASON].is_(None)
    latest = func.max(sa.case((usable, rows.c[POINT]))).over(partition_by=parts)
    dated = (
        sa.select(
            rows,
            func.coalesce(rows.c[POINT] < latest, False).label("dw__older"),
            func.coalesce(rows.c[POINT] > latest, False).label("dw__newer"),
        )
        .select_from(rows.join(repeated, same(rows, repeated, key)))
        .where(~rows.c[BAD_KEY])
        .subquery("dated")
    )
    # The rest, but for later unusable ones, must agree.
    running = ~dated.c.dw__older & ~dated.c.dw__newer
    rivals = [*(dated.c[column.name] for column in key), running]
    twins = [*(dated.c[column.name] for column in columns), dated.c[REASON], running]
    disputed = running & (func.count().over(partition_by=rivals) > func.count().over(partition_by=twins))
    is_copy = func.row_number().over(partition_by=twins, order_by=[dated.c[EARLY], dated.c[NUMBER]]) > 1
    fates = workspace.keep(
        sa.select(
            dated.c[NUMBER],
            sa.case((disputed, _CONFLICT)).label(REASON),
            (dated.c.dw__older | (is_copy & ~disputed & dated.c[REASON].is_(None))).label(SUPERSEDED),
        )
    )
    settled = _replacing(rows, REASON, func.coalesce(rows.c[REASON], fates.c[REASON]))
    settled = settled.add_columns(func.coalesce(fates.c[SUPERSEDED], False).label(SUPERSEDED))
    joined = rows.outerjoin(fates, rows.c[NUMBER] == fates.c[NUMBER])
    return Batch(workspace, workspace.keep(settled.select_from(joined)), tuple(columns), tuple(key))
