"""`dw.diff`: which columns to compare, and getting both sides into one workspace."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any, Literal

import sqlalchemy as sa

from dwtools.core.errors import ConfigError
from dwtools.core.names import find, is_ours, resolve
from dwtools.core.sensitive import Sensitive
from dwtools.core.types import UNKNOWN
from dwtools.dialects import Workspace
from dwtools.dialects.sql import Verbatim
from dwtools.diffing.alignment import Sides, align, type_together
from dwtools.diffing.checksum import Fetched, differing_buckets
from dwtools.diffing.comparing import compare
from dwtools.diffing.options import DiffOptions
from dwtools.diffing.result import Diff, SchemaDiff
from dwtools.hashing.copies import are_mismatched, hashed_names, tally
from dwtools.hashing.rows import HASH
from dwtools.tables import Table, as_table
from dwtools.tables.conversion.rows import Typed
from dwtools.tables.pushdown import look_at
from dwtools.tables.sensitive import naming, refuse_unknown, sensitive_of
from dwtools.tables.staged import NUMBER
from dwtools.tables.table import Reading, check_names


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
    }
    given |= {"tolerance": tolerance, "ignore_case": ignore_case, "ignore_whitespace": ignore_whitespace}
    options = DiffOptions.check("The diff", {name: value for name, value in given.items() if value is not None})
    if options.method == "checksum" and options.where:
        raise ConfigError(
            "where= is applied here, after reading. With method='checksum', filter each side in a query.",
            option=("where", "method"),
        )
    tables = [as_table(old), as_table(new)]
    return look_at(tables, lambda workspace: _diff(workspace, tables, options))


def _diff(workspace: Workspace, tables: Sequence[Table], options: DiffOptions) -> Diff:
    by_sums = options.method == "checksum" and not workspace.is_remote  # there, no row would be spared a journey
    with naming(tables, options.sensitive):
        with tables[0].open(workspace, not by_sums) as first, tables[1].open(workspace, not by_sums) as second:
            readings = [first.real(), second.real()]
            names = _shared_names(tables, readings, options)
            hidden = _sensitive(tables, readings, names, options)
            keys, others, unmatched = _choose(tables, readings, names, options)
            hashed = [
                [side[own] for own in side if own.casefold() in known and side[own] in (*keys, *others)]
                for side, known in zip(
                    names, (hashed_names(r.remote[0] if r.remote else None) for r in readings), strict=True
                )
            ]
            needed = [
                {own: name for own, name in side.items() if options.where or name in (*keys, *others)} for side in names
            ]
            fetched: list[Fetched]
            if by_sums:
                fetched, equal = differing_buckets(workspace, tables, readings, needed, keys)
            else:
                fetched = [(reading.stage(side), None) for reading, side in zip(readings, needed, strict=True)]
                equal = 0
        typed = type_together(tables, [staged for staged, _ in fetched], keys)
        _refuse_mismatches(workspace, tables, typed, hashed)
        typed = [
            _filtered(workspace, side, numbers, options.where)
            for side, (_, numbers) in zip(typed, fetched, strict=True)
        ]
        sides = align(workspace, typed, keys, others, options)
        retyped = [
            SchemaDiff(pair.name, *map(str, pair.types))
            for pair in (*sides.key, *sides.others)
            if pair.types[0].kind is not pair.types[1].kind and UNKNOWN not in pair.types
        ]
        found = compare(workspace, sides, [table.label for table in tables], [*unmatched, *retyped], equal, hidden)
        shared = (name for name in names[0].values() if name in names[1].values() and not is_ours(name))
        aside = _set_aside(options, sides, [name for name in shared if name not in (*keys, *others)])
        found.rows.taken_from(*tables)
        return replace(found, notes=(*found.notes, *aside, *workspace.notes))


def _set_aside(options: DiffOptions, sides: Sides, left_out: Sequence[str]) -> list[str]:
    """So that a saved result claims no more than was compared. A condition is not quoted, since it may hold values."""
    parts = ["rows that the condition leaves out" * bool(options.where), ", ".join(left_out)]
    for what, given in (("letter case", options.ignore_case), ("whitespace", options.ignore_whitespace)):
        parts.append(what * given if isinstance(given, bool) else f"{what} in {', '.join(given)}" * bool(given))
    parts += (f"{pair.name} within {pair.tolerance}" for pair in sides.others if pair.tolerance is not None)
    return [f"Not compared: {'; '.join(filter(None, parts))}."] if any(parts) else []


def _shared_names(tables: Sequence[Table], readings: Sequence[Reading], options: DiffOptions) -> list[dict[str, str]]:
    """For each side, its own column names to the names that the diff uses, which are old's."""
    for table, reading in zip(tables, readings, strict=True):
        check_names(table.label, reading.names)
    old, new = (reading.names for reading in readings)
    renamed = {
        resolve(after, new, "rename", tables[1].label): resolve(before, old, "rename", tables[0].label)
        for before, after in options.rename.items()
    }
    free = [name for name in old if name not in renamed.values()]
    taken = {name.lower() for name in renamed.values()}
    mapped = {
        name: renamed.get(name) or find(name, free) or (f"{name} (new)" if name.lower() in taken else name)
        for name in new
    }
    return [{name: name for name in old}, mapped]


def _sensitive(
    tables: Sequence[Table], readings: Sequence[Reading], names: Sequence[Mapping[str, str]], options: DiffOptions
) -> Sensitive:
    """A column that is renamed is sensitive if it is under either name."""
    columns = list({name.casefold(): name for side in names for name in side}.values())
    refuse_unknown(options.sensitive, readings, columns, "The diff")
    found = Sensitive()
    for table, reading in zip(tables, readings, strict=True):
        found |= sensitive_of(table, reading, options.sensitive)
    return found | [shared for side in names for own, shared in side.items() if own in found]


def _choose(
    tables: Sequence[Table], readings: Sequence[Reading], names: Sequence[Mapping[str, str]], options: DiffOptions
) -> tuple[list[str], list[str], list[SchemaDiff]]:
    """The key, the other columns to compare, and those that only one side has."""
    old, new = (list(side.values()) for side in names)

    def on_both(given: Sequence[str], option: str) -> list[str]:
        found = [resolve(name, old, option, tables[0].label) for name in given]
        return list(dict.fromkeys(resolve(name, new, option, tables[1].label) for name in found))

    usual = ([side[name] for name in reading.usual_key] for side, reading in zip(names, readings, strict=True))
    key = (
        next((k for k in usual if k and {*k} <= {*old} & {*new}), [])
        if options.key is None
        else on_both(options.key, "key")
    )
    excluded = {resolve(name, dict.fromkeys([*old, *new]), "exclude", "The diff") for name in options.exclude}
    wanted = [name for name in dict.fromkeys([*old, *new]) if not is_ours(name)]
    wanted += [name for name in old if name.lower() == HASH and name in new]  # it stands for the row's values
    if options.columns is not None:
        wanted = on_both(options.columns, "columns")
    wanted = [name for name in wanted if name not in key and name not in excluded]
    others = [name for name in wanted if name in old and name in new]
    if not key and not others:
        raise ConfigError(
            f"{tables[0].label} and {tables[1].label} share no column to compare. Pair them with rename=.",
            option="rename",
        )
    if not key and options.tolerance != {}:
        raise ConfigError(
            "A tolerance needs a key, to tell which rows should be close. Name one with key=.", option="key"
        )
    declared = [
        {side[c.name]: "text" if c.type == UNKNOWN else str(c.type) for c in reading.columns}
        for side, reading in zip(names, readings, strict=True)
    ]
    return key, others, [SchemaDiff(n, declared[0].get(n), declared[1].get(n)) for n in wanted if n not in others]


def _refuse_mismatches(
    workspace: Workspace, tables: Sequence[Table], typed: Sequence[Typed], hashed: Sequence[Sequence[str]]
) -> None:
    """`hashed` are each side's columns that may be. No hash equals a clear value, so every row would differ."""
    for i, name in ((i, name) for i, names in enumerate(hashed) for name in names):
        counts = [
            tally(workspace, side.rows, [side.whole(workspace, c) for c in side.columns if c.name == name])[0]
            for side in typed
        ]
        if are_mismatched(counts[i], counts[1 - i]):
            raise ConfigError(
                f"{tables[i].label} has {name!r} as hashes, and {tables[1 - i].label} has it in the clear. "
                "Compare them with dw.reconcile, which hashes the source, or leave the column out.",
                value=name,
            )


def _filtered(workspace: Workspace, side: Typed, numbers: sa.FromClause | None, where: str | None) -> Typed:
    if numbers is None and not where:
        return side
    rows: sa.FromClause = side.rows
    select = sa.select(rows).where(*([] if numbers is None else [rows.c[NUMBER].in_(sa.select(numbers.c[NUMBER]))]))
    if where:  # it sees every value, also those that do not fit their column's type
        own = {column.name: f"dw__own_{i}" for i, column in enumerate(rows.c)}
        whole = (side.whole(workspace, column)[0].label(column.name) for column in side.columns)
        seen = select.with_only_columns(*whole, *(rows.c[name].label(label) for name, label in own.items())).subquery()
        # The outer names would hide those that the condition uses.
        picked = sa.select(*(seen.c[label] for label in own.values())).where(Verbatim(f"(\n{where}\n)")).subquery()
        select = sa.select(*(picked.c[label].label(name) for name, label in own.items()))
    view = workspace.view(select)
    return replace(side, rows=view, misfits={name: view.c[misfit.name] for name, misfit in side.misfits.items()})
