"""Screens that look for each row's parent in another table."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from dwtools.core.errors import ConfigError, DataError, EngineError, TransientError
from dwtools.core.names import resolve, suggest
from dwtools.core.types import Kind
from dwtools.dialects import Expression, Session, TableName, Workspace, canonical
from dwtools.hashing.copies import are_mismatched, hashed_names, tally
from dwtools.quality.checks import RowCheck
from dwtools.quality.outcomes import Context
from dwtools.quality.screens import Screen
from dwtools.quality.subject import Subject, Value, are_comparable
from dwtools.tables.conversion.rows import Typed, convert
from dwtools.tables.database import locate, read_real, table_name
from dwtools.tables.staged import NUMBER


def reference_check(subject: Subject, screen: Screen, where: Expression, context: Context) -> RowCheck:
    """Check that each row has a parent. A reference with a NULL part points nowhere, and is not checked."""
    values = [subject.value(name) for name in screen.columns]
    checked = sa.and_(where, *(value.sql.is_not(None) for value in values))
    try:
        parents = _parents(subject, screen, context)
    except EngineError as error:
        if isinstance(error, TransientError) and subject.workspace.is_remote:
            raise
        raise DataError(f"{screen.arguments['to']} could not be read. Open it by itself to see why.") from None
    if hashed := hashed_names(context.session):
        for parent in parents:
            for ours, theirs in zip(values, parent, strict=False):
                _refuse_one_hashed(subject, hashed, ours, theirs)

    def find() -> sa.Select[Any]:
        lacks = (~sa.exists().where(*map(_equal, values, parent)).correlate(subject.rows) for parent in parents)
        return sa.select(subject.rows.c[NUMBER]).where(checked, *lacks)

    return RowCheck(checked, find=find)


def _refuse_one_hashed(subject: Subject, hashed: set[str], child: Value, parent: Value) -> None:
    """Refuse a reference of which only one side holds hashes. `hashed` names the hashed columns, in lower case."""
    child_is_hashed = child.name.casefold() in hashed
    parent_is_hashed = parent.name.casefold() in hashed
    if not child_is_hashed and not parent_is_hashed:
        return
    ours = _tally(subject.workspace, child)
    theirs = _tally(subject.workspace, parent)
    if (child_is_hashed and are_mismatched(ours, theirs)) or (parent_is_hashed and are_mismatched(theirs, ours)):
        raise ConfigError(
            f"Only one of {child.name!r} and its parent's {parent.name!r} is hashed, so nothing would match. "
            "Load both with hashed=.",
            option="hashed",
            value=child.name,
        )


def _tally(workspace: Workspace, value: Value) -> tuple[int, int]:
    rows = sa.select(value.sql.label("value")).subquery()
    return tally(workspace, rows, [(rows.c.value, value.type)])[0]


def stored_columns(workspace: Workspace, session: Session, table: TableName, names: Sequence[str]) -> list[Value]:
    """Copy some columns of a table that exists into the workspace, and return them."""
    columns = session.describe(table).columns
    names = [resolve(name, (column.name for column in columns), "the screen's columns", str(table)) for name in names]
    staged = read_real(workspace, session, table, {name: name for name in names})
    return _values(workspace, convert(staged, key=names), names)


def _values(workspace: Workspace, typed: Typed, names: Sequence[str]) -> list[Value]:
    by_name = {column.name: column for column in typed.columns}
    return [Value(name, *typed.whole(workspace, by_name[name])) for name in names]


def _parents(subject: Subject, screen: Screen, context: Context) -> list[list[Value]]:
    """Return the parent's columns, for each place where a parent row may be: its table, and the batch itself."""
    workspace = subject.workspace
    session = context.session
    names = screen.arguments["columns"]
    if screen.parent is not None:
        with screen.parent.open(workspace, in_place=True) as reading:
            names = [resolve(name, reading.names, "columns", screen.parent.label) for name in names]
            staged = reading.real().stage({name: name for name in names})
        return [_values(workspace, screen.parent.examine(staged, key=names), names)]
    if session is None:
        raise ConfigError(
            f"The rows are in no database, so there is no table {screen.arguments['to']!r}. "
            "Give the table itself, as in 'to': warehouse.table(name).",
            value=screen.arguments["to"],
        )
    table, exists = locate(session, table_name(screen.arguments["to"]))
    if not exists and not context.is_load:
        hint = suggest(table.name, session.tables(table.schema))
        raise ConfigError(f"{session.address.label} has no table {str(table)!r}. {hint}", value=str(table))
    found = [stored_columns(workspace, session, table, names)] if exists else []
    if context.is_load and str(table).casefold() == (context.table or "").casefold():  # it may arrive with its child
        batch = Subject(workspace, subject.rows.alias(), subject.columns)
        found.append([batch.value(name) for name in names])
    return found


def _equal(child: Value, parent: Value) -> Expression:
    """Return SQL for whether two values are equal. Those whose types cannot be compared are compared as text."""
    if are_comparable(child.type, parent.type) and parent.type.kind is not Kind.UNKNOWN:
        return child.sql == parent.sql
    return canonical(child.sql, child.type) == canonical(parent.sql, parent.type)
