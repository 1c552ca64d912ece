"""`dw.diff`: reading both sides into one workspace, and running the steps that compare them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any, Literal

import sqlalchemy as sa

from dwtools.core.errors import ConfigError
from dwtools.core.types import UNKNOWN
from dwtools.dialects import Workspace
from dwtools.dialects.sql import Verbatim
from dwtools.diffing.alignment import Sides, align, type_together
from dwtools.diffing.checksum import Fetched, differing_buckets
from dwtools.diffing.columns import DiffColumns, NameMap, choose_columns
from dwtools.diffing.comparing import compare
from dwtools.diffing.options import DiffOptions
from dwtools.diffing.result import Diff, SchemaDiff
from dwtools.hashing.copies import are_mismatched, hashed_names, tally
from dwtools.tables import Table, as_table
from dwtools.tables.conversion.rows import Typed
from dwtools.tables.known_fields import KnownFields
from dwtools.tables.pushdown import look_at
from dwtools.tables.sensitive import naming
from dwtools.tables.staged import NUMBER
from dwtools.tables.table import Reading


def diff(
    old: Any,
    new: Any,
    *,
    key: str | Sequence[str] | None = None,
    columns: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] = (),
    where: str | None = None,
    rename: Mapping[str, str] | None = None,
    tolerance: Mapping[str, Any] | float | timedelta | str | None = None,
    ignore_case: bool | str | Sequence[str] = False,
    ignore_whitespace: bool | str | Sequence[str] = False,
    method: Literal["rows", "checksum"] = "rows",
    sensitive: str | Sequence[str] = (),
) -> Diff:
    """Compare two tables, queries, files or frames, value for value.

    Args:
        key: The columns that identify a row. By default those named `cp__...`, else a primary key. `[]` for none.
        columns: Compare only these.
        exclude: Compare all but these.
        where: A SQL condition that picks the rows of both sides, as in "year(started) = 2025".
        rename: Old names to new ones. Every other option uses the old names.
        tolerance: How far values may differ: {"amount": 0.01, "seen": "1 second"}, or one for all that it suits.
        ignore_case: True, or the text columns in which letter case is no difference.
        ignore_whitespace: Likewise for whitespace at the ends of text, and the length of its runs inside.
        method: "checksum" compares sums on the servers, and fetches only the rows near a difference.
        sensitive: Columns whose values are masked wherever the result is shown.
    """
    given: dict[str, Any] = {
        "key": key,
        "columns": columns,
        "exclude": exclude,
        "where": where,
        "rename": rename,
        "method": method,
        "sensitive": sensitive,
        "tolerance": tolerance,
        "ignore_case": ignore_case,
        "ignore_whitespace": ignore_whitespace,
    }
    options = DiffOptions.check("The diff", {name: value for name, value in given.items() if value is not None})
    if options.method == "checksum" and options.where:
        raise ConfigError(
            "where= is applied here, after reading. With method='checksum', filter each side in a query.",
            option=("where", "method"),
        )
    known = KnownFields(key=options.key or ())
    tables = [table.knowing(known) for table in map(as_table, (old, new))]
    return look_at(tables, lambda workspace: _diff(workspace, tables, options))


def _diff(workspace: Workspace, tables: Sequence[Table], options: DiffOptions) -> Diff:
    by_checksum = options.method == "checksum" and not workspace.is_remote  # there, no row has to be fetched anyway
    with naming(tables, options.sensitive):
        with tables[0].open(workspace, not by_checksum) as old, tables[1].open(workspace, not by_checksum) as new:
            readings = [old.real(), new.real()]
            columns = choose_columns(tables, readings, options)
            hashed = [_hashed(reading, names, columns) for reading, names in zip(readings, columns.names, strict=True)]
            fetched, equal = _fetch(workspace, tables, readings, columns, options, by_checksum)
        typed = type_together(tables, [staged for staged, _ in fetched], columns.key)
        _refuse_one_hashed(workspace, tables, typed, hashed)
        typed = [
            _filtered(workspace, side, numbers, options.where)
            for side, (_, numbers) in zip(typed, fetched, strict=True)
        ]
        sides = align(workspace, typed, columns.key, columns.others, options)
        schema = [*columns.one_sided, *_retyped(sides)]
        found = compare(workspace, sides, [table.label for table in tables], schema, equal, columns.sensitive)
        found.rows.taken_from(*tables)
        return replace(found, notes=(*found.notes, *_not_compared(options, sides, columns), *workspace.notes))


def _hashed(reading: Reading, names: NameMap, columns: DiffColumns) -> list[str]:
    """Return a side's compared columns that may hold hashes, since its warehouse hashes columns of that name."""
    known = hashed_names(reading.remote[0] if reading.remote else None)
    return [name for own, name in names.items() if own.casefold() in known and columns.is_compared(name)]


def _fetch(
    workspace: Workspace,
    tables: Sequence[Table],
    readings: Sequence[Reading],
    columns: DiffColumns,
    options: DiffOptions,
    by_checksum: bool,
) -> tuple[list[Fetched], int]:
    """Return each side's rows, and the number of rows that were not fetched because checksums show them equal."""
    needed = columns.names  # a condition may use any column
    if not options.where:
        needed = [{own: name for own, name in side.items() if columns.is_compared(name)} for side in columns.names]
    if by_checksum:
        return differing_buckets(workspace, tables, readings, needed, columns.key)
    return [(reading.stage(side), None) for reading, side in zip(readings, needed, strict=True)], 0


def _refuse_one_hashed(
    workspace: Workspace, tables: Sequence[Table], typed: Sequence[Typed], hashed: Sequence[Sequence[str]]
) -> None:
    """Refuse a column that only one side has as hashes. No hash equals a clear value, so every row would differ."""
    for this, other in ((0, 1), (1, 0)):
        for name in hashed[this]:
            counts = []
            for side in typed:
                values = [side.whole(workspace, column) for column in side.columns if column.name == name]
                counts.append(tally(workspace, side.rows, values)[0])
            if are_mismatched(counts[this], counts[other]):
                raise ConfigError(
                    f"{tables[this].label} has {name!r} as hashes, and {tables[other].label} has it in the clear. "
                    "Compare them with dw.reconcile, which hashes the source, or leave the column out.",
                    value=name,
                )


def _filtered(workspace: Workspace, side: Typed, numbers: sa.FromClause | None, where: str | None) -> Typed:
    """Return the side with only the rows that have one of these NUMBERs and meet the user's condition."""
    if numbers is None and not where:
        return side
    select = sa.select(side.rows)
    if numbers is not None:
        select = select.where(side.rows.c[NUMBER].in_(sa.select(numbers.c[NUMBER])))
    if where:
        select = _meeting_condition(workspace, side, select, where)
    view = workspace.view(select)
    return replace(side, rows=view, misfits={name: view.c[misfit.name] for name, misfit in side.misfits.items()})


def _meeting_condition(workspace: Workspace, side: Typed, select: sa.Select[Any], where: str) -> sa.Select[Any]:
    """Return the selected rows that meet a condition. It sees every value, also one that does not fit its type."""
    rows = side.rows
    own = {column.name: f"dw__own_{i}" for i, column in enumerate(rows.c)}
    whole = [side.whole(workspace, column)[0].label(column.name) for column in side.columns]
    seen = select.with_only_columns(*whole, *(rows.c[name].label(label) for name, label in own.items())).subquery()
    # The outer names would hide those that the condition uses.
    picked = sa.select(*(seen.c[label] for label in own.values())).where(Verbatim(f"(\n{where}\n)")).subquery()
    return sa.select(*(picked.c[label].label(name) for name, label in own.items()))


def _retyped(sides: Sides) -> list[SchemaDiff]:
    """Return the compared columns that have another kind of type on each side."""
    found = []
    for pair in (*sides.key, *sides.others):
        old, new = pair.types
        if old.kind is not new.kind and UNKNOWN not in pair.types:
            found.append(SchemaDiff(pair.name, str(old), str(new)))
    return found


def _not_compared(options: DiffOptions, sides: Sides, columns: DiffColumns) -> list[str]:
    """Return a note of what the options left out, so that a saved result claims no more than was compared."""
    parts = []
    if options.where:  # it is not quoted, since it may hold values
        parts.append("rows that the condition leaves out")
    if left_out := ", ".join(columns.left_out()):
        parts.append(left_out)
    for what, given in (("letter case", options.ignore_case), ("whitespace", options.ignore_whitespace)):
        if given is True:
            parts.append(what)
        elif given:
            parts.append(f"{what} in {', '.join(given)}")
    parts += [f"{pair.name} within {pair.tolerance}" for pair in sides.others if pair.tolerance is not None]
    return [f"Not compared: {'; '.join(parts)}."] if parts else []
