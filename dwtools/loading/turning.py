"""Columns that are turned to text.

Their stored values are then spelled as dwtools spells them, such as 1.50 where a file has 1.5.
"""

from collections.abc import Sequence
from dataclasses import replace

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core import types
from dwtools.core.errors import HaltError
from dwtools.core.types import Column, Kind, Type
from dwtools.dialects import Expression, Raw, as_text, same
from dwtools.loading.intake import Intake
from dwtools.loading.target import Target
from dwtools.tables.conversion.rows import convert
from dwtools.tables.conversion.text import Habits
from dwtools.tables.staged import NUMBER, Staged

GIVEN = "dw__given"
STORED = "dw__stored"
_CURRENT = Column("dw_is_current", types.BOOLEAN)


def other_spellings(intake: Intake, text: Expression, type: Type, is_declared: bool = True) -> sa.FromClause:
    """Return each distinct text as GIVEN, beside its value's spelling as STORED in a type, where the two differ."""
    workspace = intake.batch.workspace
    texts = workspace.keep(sa.select(text.label("t0")).where(text.is_not(None)).distinct(), numbered=True)
    raw = Raw(workspace.view(sa.select(texts.c.t0, texts.c.rowid)), (Column(STORED, types.UNKNOWN),))
    # Values are read as earlier files' were. If none of those showed a habit, no stored value depends on it.
    habits = Habits(intake.habits.date_order or "dmy", intake.habits.decimal or ".")
    staged = Staged(workspace, intake.staged.label, raw, replace(intake.staged.spelling, given=habits))
    if is_declared:
        typed = convert(staged, declared={STORED: type}).rows
    else:
        typed = convert(staged, stored={STORED: type}, key=[STORED] if intake.batch.key else [], widens=False).rows
    stored = as_text(typed.c[STORED], type)
    select = sa.select(texts.c.t0.label(GIVEN), stored.label(STORED))
    return workspace.keep(select.where(typed.c[NUMBER] == texts.c.rowid, stored != texts.c.t0))


def halt_for_turned_key(intake: Intake, target: Target, can_replace: bool) -> None:
    """Halt if a column that identifies rows is turned to text, and a stored row might then not be known again.

    Without a key, every column identifies a row. The spelling cannot be guessed: 250.1 and 250.10 may be two codes.
    """
    batch = intake.batch
    workspace = batch.workspace
    identity = batch.key or batch.columns
    turned = [
        stored
        for column in identity
        if intake.capture.declared.get(column.name) == types.TEXT
        and (stored := target.columns.get(column.name))
        and stored.type not in (types.TEXT, types.UNKNOWN)
    ]
    if not turned or not target.rows:
        return
    stored_rows = _present_rows(intake, target, identity)
    unmet = workspace.keep(sa.select(stored_rows).where(~sa.exists().where(same(batch.rows, stored_rows, identity))))
    if not workspace.any(unmet):
        return
    # A later batch may bring any stored key, and only a whole number has one usual spelling.
    doubtful = [column for column in turned if batch.key and not _is_whole_number(column.type)]
    if doubtful or workspace.any(unmet, _is_spelled_otherwise(intake, unmet, identity, turned)):
        column = (doubtful or turned)[0]
        step = 'Load all of the source at once, with missing="delete", or else load' if can_replace else "Load"
        raise HaltError(
            f"{target.name} was not changed: {column.name!r} identifies its rows, and was stored as {column.type}. "
            f"As text, stored values may not be spelled as in {intake.staged.label}, so their rows would be taken for "
            f"others. {step} into a new table."
        )


def _present_rows(intake: Intake, target: Target, identity: Sequence[Column]) -> sa.FromClause:
    """Return the stored rows, or a dimension's current versions."""
    workspace = intake.batch.workspace
    if _CURRENT.name not in target.columns or _CURRENT.name in intake.capture.source_types:
        return target.snapshot(workspace, identity, None)
    versions = target.snapshot(workspace, [*identity, _CURRENT], None)
    return sa.select(versions).where(versions.c[_CURRENT.name]).subquery()


def _is_whole_number(type: Type) -> bool:
    return type.kind in (Kind.INTEGER, Kind.DECIMAL) and not type.scale


def _is_spelled_otherwise(
    intake: Intake, stored: sa.FromClause, identity: Sequence[Column], turned: Sequence[Column]
) -> Expression:
    """Return the test for a stored row that the batch would have matched before its columns were turned."""
    rows = intake.batch.rows
    last = intake.capture.last
    declared = last.options.get("types", {}) if last else {}
    values: dict[str, Expression] = {column.name: rows.c[column.name] for column in identity}
    joined = rows
    for column in turned:
        text = rows.c[column.name]
        spellings = other_spellings(intake, text, column.type, is_declared=column.name in declared)
        joined = joined.outerjoin(spellings, spellings.c[GIVEN] == text)
        values[column.name] = func.coalesce(spellings.c[STORED], text)
    select = sa.select(*(value.label(name) for name, value in values.items())).select_from(joined)
    return sa.exists().where(same(intake.batch.workspace.view(select), stored, identity))
