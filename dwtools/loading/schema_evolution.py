"""Changes to a target's columns. They only add and widen, and can be repeated."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from dwtools.core import types
from dwtools.core.errors import ConfigError, EngineError
from dwtools.core.names import is_ours
from dwtools.core.types import Column, Kind, Limit, Type
from dwtools.dialects import Expression, Workspace, cast
from dwtools.loading.changeset import Need
from dwtools.loading.schema_change import SchemaChange
from dwtools.loading.target import Target


@dataclass(frozen=True)
class Alteration:
    """A column to add, or a stored one to widen."""

    column: Column  # as it will be
    stored: Column | None = None

    @property
    def change(self) -> SchemaChange:
        if self.stored is None:
            return SchemaChange(self.column.name, "added", None, str(self.column.type))
        before = f"a narrower {self.stored.type}" if self.stored.type == self.column.type else str(self.stored.type)
        return SchemaChange(self.column.name, "widened", before, str(self.column.type))


def alterations(workspace: Workspace, need: Need, untyped: Collection[str]) -> list[Alteration]:
    """Return the columns to add or widen. `untyped` columns were made as text for want of any value."""
    _refuse_long_names(need)
    target = need.table
    needed = []
    for column in need.columns:
        stored = target.columns.get(column.name)
        wanted = Column(column.name, target.session.stored_as(column.type))
        if stored is None:
            needed.append(Alteration(wanted))
        elif not _holds_type(stored, wanted.type):
            if column.name in untyped and target.has_values(column.name):
                raise ConfigError(
                    f"{target.name}.{column.name} was given text by hand. Declare it as text with types=.",
                    option="types",
                )
            needed.append(Alteration(wanted, stored))
        elif _is_too_narrow(workspace, need.rows, stored, wanted):
            needed.append(Alteration(wanted, stored))
    return needed


def _refuse_long_names(need: Need) -> None:
    session = need.table.session
    names = [need.table.name.name]
    if need.view:
        names.append(need.view[0].name)
    names += [column.name for column in need.columns]
    for name in names:
        if session.max_name_bytes and len(name.encode()) > session.max_name_bytes:
            raise ConfigError(
                f"{session.address.label} would cut the name {name!r} to {session.max_name_bytes} bytes. Shorten it.",
                value=name,
            )


def _holds_type(stored: Column, type: Type) -> bool:
    return type in (stored.type, types.UNKNOWN) or (stored.type == types.DECIMAL and type.kind is Kind.DECIMAL)


def _is_too_narrow(workspace: Workspace, rows: sa.FromClause, stored: Column, wanted: Column) -> bool:
    """Return whether some value is beyond a stored column's limit, such as its length."""
    if not stored.limit or wanted.name not in rows.c:
        return False
    return workspace.any(rows, _beyond(rows.c[wanted.name], wanted.type, stored.limit))


def _beyond(value: Expression, type: Type, limit: Limit) -> Expression:
    if limit.values:
        return ~value.between(*limit.values)
    if limit.second_digits is not None:
        return sa.func.regexp_matches(cast(value, types.TEXT), rf"\.\d{{{limit.second_digits + 1}}}")
    tests: list[Expression] = []
    if limit.charset:
        lacks = {"latin1": r"[^\x00-\x7f\xa0-\xff]", "utf8mb3": r"[^\x00-\x{ffff}]"}.get(limit.charset, r"[^\x00-\x7f]")
        tests.append(sa.func.regexp_matches(value, lacks))
    if limit.length:
        tests.append((sa.func.octet_length if type == types.BINARY else sa.func.length)(value) > limit.length)
    if limit.padded:
        is_bytes = type == types.BINARY
        tests.append(sa.func.octet_length(value) != limit.length if is_bytes else sa.func.ends_with(value, " "))
    return sa.or_(*tests) if tests else value.is_not(None)


def create(need: Need, needed: Sequence[Alteration]) -> None:
    """Make a table, and its view if it has one."""
    indexed = [column.name for key in need.indexes for column in key]
    need.table.session.create(need.table.name, [a.column for a in needed], indexed)
    _define_view(need, needed)


def index(need: Need, needed: Sequence[Alteration]) -> None:
    columns = need.table.columns | {a.column.name: a.column for a in needed}
    for key in need.indexes:
        need.table.session.index(need.table.name, [columns[column.name] for column in key])


def _define_view(need: Need, needed: Sequence[Alteration]) -> None:
    session = need.table.session
    if need.view and (needed or need.view[0].name not in session.tables(need.view[0].schema)):
        name, condition = need.view
        rows = session.clause(need.table.name, session.describe(need.table.name).columns)
        session.define_view(name, sa.select(rows).where(condition(rows)))


def alter(need: Need, needed: Sequence[Alteration]) -> None:
    """Add and widen the columns of a table that exists, and bring its indexes and its view up to date."""
    target = need.table
    if need.view and any(alteration.stored for alteration in needed):  # a column that a view shows may refuse to widen
        target.session.define_view(need.view[0], None)
    for alteration in needed:
        if alteration.stored is None:
            target.session.add_column(target.name, alteration.column)
            continue
        try:
            target.session.widen(target.name, alteration.stored, alteration.column.type)
        except EngineError as error:
            raise EngineError(
                f"{target.name}.{alteration.column.name} must widen to {alteration.column.type}, and could not. "
                f"{error}. Alter the column yourself, with any view or index that uses it."
            ) from None
    index(need, needed)
    _define_view(need, needed)


def report(
    target: Target, needed: Sequence[Alteration], now: Mapping[str, str], last: Mapping[str, str] | None
) -> list[SchemaChange]:
    """Return every difference from the last load, given the source's column types `now` and `last` time."""
    if not target.columns:
        return []
    changes = [a.change for a in needed if a.column.name in now]
    altered = {change.column for change in changes}
    for name in target.columns if last is None else last:
        if name not in target.columns:
            continue
        if name not in now:
            if not is_ours(name):
                changes.append(SchemaChange(name, "vanished"))
        elif last and name not in altered and _has_new_type(last[name], now[name]):
            changes.append(SchemaChange(name, "kept", str(target.columns[name].type), now[name]))
    return changes


def _has_new_type(before: str, now: str) -> bool:
    return now != before and "unknown" not in (now, before)
