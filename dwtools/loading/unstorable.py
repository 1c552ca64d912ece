"""The values that a target table cannot store as they are."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core.types import Column, Kind
from dwtools.dialects import Expression, Session, Workspace
from dwtools.dialects.constraints import is_not_kept
from dwtools.loading.batch import carries, holding
from dwtools.loading.target import Target
from dwtools.tables.staged import NUMBER, REASON


def refuse_misfits(
    workspace: Workspace, rows: sa.FromClause, columns: Sequence[Column], key: Sequence[Column], target: Target
) -> sa.FromClause:
    """Hold back rows with a value that the target's engine, or its column, would refuse or change."""
    refusals = [
        (misfit.test, misfit.reason) for column in columns for misfit in misfits_of(rows, column, column in key, target)
    ]
    if not refusals:
        return rows
    refused = workspace.keep(
        sa.select(rows.c[NUMBER], sa.case(*refusals).label(REASON)).where(sa.case(*refusals).is_not(None))
    )
    if not workspace.any(refused):
        return rows
    marked = holding(rows, refused.c[REASON])
    return workspace.view(marked.select_from(rows.outerjoin(refused, rows.c[NUMBER] == refused.c[NUMBER])))


def has_refused_key(rows: sa.FromClause, key: Sequence[Column], target: Target) -> Expression:
    """Return whether a row's key is one that the target cannot store."""
    tests = (misfit.test for column in key for misfit in misfits_of(rows, column, True, target))
    return func.coalesce(sa.or_(sa.false(), *tests), False)


class Misfit(NamedTuple):
    """A kind of value that a table cannot store."""

    test: Expression
    cause: str
    advice: str

    @property
    def reason(self) -> str:
        """Why its row is held."""
        return f"{self.cause}. {self.advice}"


def misfits_of(rows: sa.FromClause, column: Column, is_key: bool, target: Target) -> Iterator[Misfit]:
    """Give each kind of a column's values that the target's engine, or its column, would refuse or change."""
    yield from _for_engine(rows, column, is_key, target.session)
    yield from _for_stored_column(rows, column, target)


def _for_engine(rows: sa.FromClause, column: Column, is_key: bool, session: Session) -> Iterator[Misfit]:
    value = rows.c[column.name]
    kind = column.type.kind
    holds = f"Column {column.name!r} holds"
    cannot = f"which {session.address.label} cannot store"
    correct = "Correct it."
    as_text = f"Correct it, or declare types={{{column.name!r}: 'text'}}."
    if kind is Kind.FLOAT and not session.holds_nan:
        yield Misfit(func.isnan(value), f"{holds} NaN, {cannot}", as_text)
    if kind is Kind.FLOAT and not session.holds_infinity:
        yield Misfit(func.isinf(value), f"{holds} infinity, {cannot}", as_text)
    if kind is Kind.TEXT and not session.holds_nul:
        advice = "Correct it: no choice of types= can keep it."
        yield Misfit(func.contains(value, "\0"), f"{holds} a NUL character, {cannot}", advice)
    if kind is Kind.TEXT and (lacked := session.lacked_characters()):
        cause = f"{holds} a character outside the warehouse's encoding, {cannot}"
        yield Misfit(func.regexp_matches(value, lacked), cause, correct)
    if kind is Kind.TEXT and not session.holds_empty_text:
        yield Misfit(value == "", f"{holds} empty text, {cannot}", correct)
    if kind is Kind.BINARY and not session.holds_empty_text:
        yield Misfit(func.octet_length(value) == 0, f"{holds} no bytes, {cannot}", correct)
    if is_key and session.max_key_bytes and kind in (Kind.TEXT, Kind.BINARY):
        size = func.strlen(value) if kind is Kind.TEXT else func.octet_length(value)
        cause = f"{holds} a key of over {session.max_key_bytes:,} bytes, {cannot}"
        yield Misfit(size > session.max_key_bytes, cause, correct)


def _for_stored_column(rows: sa.FromClause, column: Column, target: Target) -> Iterator[Misfit]:
    stored = target.columns.get(column.name)
    if stored is None:
        return
    value = rows.c[column.name]
    holds = f"Column {column.name!r} holds"
    if column.type.kind is Kind.TEXT and (is_changed := is_not_kept(target.session, value, stored)) is not None:
        yield Misfit(
            is_changed & carries(rows, column.name),
            f"{holds} a value that its type in {target.name} would refuse, or spell in another way",
            "Correct it, or alter the column to text.",
        )
    if not stored.nullable:
        yield Misfit(
            value.is_(None) & carries(rows, column.name),
            f"{holds} no value, and {target.name} requires one",
            "Correct it, or allow NULL there.",
        )
