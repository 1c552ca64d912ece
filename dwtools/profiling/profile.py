"""`dw.profile`: describing a table's columns and keys, or those of a whole database."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, overload

import sqlalchemy as sa

from dwtools.core.errors import ConfigError
from dwtools.core.names import is_ours, plural, resolve
from dwtools.core.sensitive import Sensitive
from dwtools.core.types import Column, Kind
from dwtools.dialects import TableName, Workspace
from dwtools.ledger.schema import RESERVED
from dwtools.profiling.alerts import alerts_for
from dwtools.profiling.columns import count_values, describe
from dwtools.profiling.keys import Studied, candidate_keys, foreign_keys, likely_cursors
from dwtools.profiling.result import Alert, ColumnProfile, DatabaseProfile, ForeignKey, Profile
from dwtools.tables import Database, Table, as_table
from dwtools.tables.conversion.rows import Typed
from dwtools.tables.pushdown import look_at
from dwtools.tables.sensitive import naming, refuse_unknown, sensitive_of
from dwtools.tables.table import Reading, check_names


@overload
def profile(source: Database, *, schema: str | None = None, sensitive: str | Sequence[str] = ()) -> DatabaseProfile: ...
@overload
def profile(
    source: Any, *, columns: str | Sequence[str] | None = None, sensitive: str | Sequence[str] = ()
) -> Profile: ...


def profile(
    source: Any,
    *,
    columns: str | Sequence[str] | None = None,
    schema: str | None = None,
    sensitive: str | Sequence[str] = (),
) -> Profile | DatabaseProfile:
    """Describe a table, query, file or frame, or just some `columns` of it; or every table in a database's `schema`.

    Of a `sensitive` column, only counts are given.
    """
    given = [sensitive] if isinstance(sensitive, str) else list(sensitive or ())
    misplaced = columns if isinstance(source, Database) else schema
    if misplaced:
        raise ConfigError(
            "columns= applies to one table, and schema= to a whole database. Leave it out.",
            option=("columns", "schema"),
        )
    if not isinstance(source, Database):
        table = as_table(source)
        wanted = [columns] if isinstance(columns, str) else columns
        with naming([table], given):
            return look_at([table], lambda workspace: _study(workspace, table, wanted, given).profile)
    return _profile_database(source, schema, given)


def _profile_database(source: Database, schema: str | None, given: Sequence[str]) -> DatabaseProfile:
    source.must_exist()
    with source.session() as session:
        names = [name for name in session.tables(schema, views=False) if name not in RESERVED]
        if given:
            columns = [column.name for name in names for column in session.describe(TableName(name, schema)).columns]
            refuse_unknown(given, [], list({name.casefold(): name for name in columns}.values()), source.label)
    studied, references = study_together({name: source.table(name, schema=schema or "") for name in names}, given)
    return DatabaseProfile(source.label, {s.name: s.profile for s in studied}, references)


def study_together(tables: Mapping[str, Table], given: Sequence[str] = ()) -> tuple[list[Studied], list[ForeignKey]]:
    """Return some tables' profiles, by these names, and the foreign keys between them."""

    def study(workspace: Workspace) -> tuple[list[Studied], list[ForeignKey]]:
        studied = [
            replace(_study(workspace, table, None, given, among_others=True), name=name)
            for name, table in tables.items()
        ]
        return studied, list(foreign_keys(workspace, studied))

    every = list(tables.values())
    return look_at(every[:1], study, every[1:])


def _study(
    workspace: Workspace, table: Table, wanted: Sequence[str] | None, given: Sequence[str], among_others: bool = False
) -> Studied:
    """Profile one table. `among_others` also keeps what is needed to find its foreign keys.

    `wanted` are the columns to describe, and `given` those that the caller names as sensitive.
    """
    with workspace.sweeping() as spare:
        with table.open(workspace, in_place=True) as reading:
            check_names(table.label, reading.names)
            names = _columns_to_profile(table, reading, wanted)
            refuse_unknown(() if among_others else given, [reading], reading.names, table.label)
            sensitive = sensitive_of(table, reading, given)
            staged = reading.stage({name: name for name in names})
            name = table.label
            references = []
            if among_others and reading.remote and isinstance(relation := reading.remote[1], TableName):
                name = relation.name
                references = reading.remote[0].references(relation)
        typed = table.examine(staged)
        whole = {column.name: typed.whole(workspace, column) for column in typed.columns}
        columns = [Column(name, type) for name, (_, type) in whole.items()]
        rows = workspace.by_column(
            sa.select(*(value.label(name) for name, (value, _) in whole.items())).select_from(typed.rows)
        )
        count = workspace.count(rows)

        found = {}
        alerts = []
        kept = {}
        for column, declared in zip(columns, typed.columns, strict=True):
            with workspace.sweeping() as spare_column:
                counts = count_values(workspace, rows, column)
                found[column.name] = describe(workspace, counts, rows.c[column.name], column, count)
                if column.type != declared.type:
                    alerts.append(_misfit_alert(workspace, typed, declared))
                alerts += _column_alerts(workspace, counts, column, found[column.name], count, sensitive)
                if among_others and _may_be_foreign_key(column):
                    kept[column.name] = spare(spare_column(counts))

        keys, notes = candidate_keys(workspace, rows, count, columns, found)
        duplicates = 0 if keys else count - _count_distinct_rows(workspace, rows, columns)
    notes += workspace.notes
    if duplicates:
        verb = "repeats" if duplicates == 1 else "repeat"
        alerts.insert(0, Alert(None, f"{plural(duplicates, 'row')} {verb} another row exactly."))
    if not count:
        alerts.append(Alert(None, "There are no rows."))
    found = {name: column.masked() if name in sensitive else column for name, column in found.items()}
    result = Profile(table.label, count, found, keys, duplicates, likely_cursors(typed.columns), alerts, notes)
    return Studied(name, result, kept, reading.primary_key, references)


def _columns_to_profile(table: Table, reading: Reading, wanted: Sequence[str] | None) -> list[str]:
    """Return the columns that were asked for, or else those that dwtools did not add, if there are any."""
    if wanted:
        return [resolve(name, reading.names, "columns", table.label) for name in wanted]
    return [name for name in reading.names if not is_ours(name)] or list(reading.names)


def _misfit_alert(workspace: Workspace, typed: Typed, declared: Column) -> Alert:
    misfits = workspace.count(typed.rows, typed.misfits[declared.name].is_not(None))
    return Alert(declared.name, f"is {declared.type}, but not in {plural(misfits, 'row')}. It is described as text.")


def _column_alerts(
    workspace: Workspace, counts: sa.FromClause, column: Column, found: ColumnProfile, rows: int, sensitive: Sensitive
) -> list[Alert]:
    """Return a column's alerts. Those of a sensitive one are made from its masked profile, and have no examples."""
    if column.name in sensitive:
        return [replace(alert, examples=()) for alert in alerts_for(workspace, counts, column, found.masked(), rows)]
    return list(alerts_for(workspace, counts, column, found, rows))


def _may_be_foreign_key(column: Column) -> bool:
    """Return whether a column's type suits either end of a foreign key."""
    return column.type.kind in (Kind.INTEGER, Kind.TEXT, Kind.DECIMAL) and not column.type.scale


def _count_distinct_rows(workspace: Workspace, rows: sa.FromClause, columns: Sequence[Column]) -> int:
    return workspace.count(sa.select(*(rows.c[column.name] for column in columns)).distinct().subquery())
