"""Reading a source once, and choosing from it the file's columns and the order of its rows."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import sqlalchemy as sa

from dwtools.core.errors import DataError
from dwtools.core.names import AUDIT_KEY, distinct, find, resolve
from dwtools.core.types import DATES, INTEGER, NUMBERS, TEXT, UNKNOWN, Column, Kind, Type, parse_type
from dwtools.dialects import Expression, Query, Workspace, cast
from dwtools.propagation.options import NARROW, ColumnOptions, Layout
from dwtools.propagation.rows import Field, Rows
from dwtools.tables import DatabaseTable, File, Table
from dwtools.tables.conversion.rows import Typed, convert
from dwtools.tables.staged import LINE, NUMBER, UNSPLIT, ZEROED, Staged
from dwtools.tables.table import Reading, check_names, problem_in

_Use = tuple[str, Type | None]  # a source's column, and the type that it is wanted in
_DATE = r"\s*(\d{4}[-./]\d\d?[-./]\d\d?|\d\d?[-./]\d\d?[-./]\d{4})([ T]\d.*)?\s*"
_FRACTION = r"\s*[-+]?[\d,]*\.\d+\s*"


def read_rows(workspace: Workspace, table: Table, layout: Layout, file: str) -> Rows:
    """Read and type a source, and return its rows with the file's columns, in the file's order."""
    with table.open(workspace) as reading:
        check_names(table.label, reading.names)
        columns = layout.columns or {name: ColumnOptions() for name in reading.names if name != AUDIT_KEY}
        uses = _column_uses(reading, columns, layout, table.label)
        order = _sort_uses(reading, uses, layout, table.label)
        wanted = _all_uses(table, reading, [*uses.values(), *(use for use, _ in order)])
        staged, staged_names = _copies(reading.stage({name: name for name, _ in wanted}), wanted)
    typed = convert(staged, declared=staged.declared)
    if problem := problem_in(staged, typed.rows, typed.rows.c[UNSPLIT]):
        raise DataError(f"{file} was not written. {problem}")

    fields = _fields(columns, uses, staged_names, typed)
    rows = Rows(workspace, typed.rows, file, fields, _sort_order(table, fields, order, staged_names))
    if isinstance(table, File):
        rows.line = (table.label, sa.column(LINE))
    for field in fields:
        if field.source:
            _check_conversion(rows, field, staged_names[uses[field.name]], staged, typed, layout)
    return rows


def _column_uses(reading: Reading, columns: Mapping[str, ColumnOptions], layout: Layout, owner: str) -> dict[str, _Use]:
    """Return what each column of the file is read from. A constant is read from nothing."""
    uses = {}
    for name, options in columns.items():
        if not options.is_constant:
            source = resolve(options.source or name, reading.names, "columns", owner)
            uses[name] = _use(reading.columns, source, options, layout)
    return uses


def _sort_uses(reading: Reading, uses: Mapping[str, _Use], layout: Layout, owner: str) -> list[tuple[_Use, bool]]:
    """Return the columns to sort by, and whether each descends.

    A column is sorted in the type that it is written in, unless that is just text.
    """
    order = []
    for text in layout.order:
        name, is_descending = _direction(text, reading.names, owner)
        as_written = ((source, type) for source, type in uses.values() if source == name and type != TEXT)
        order.append((next(as_written, (name, None)), is_descending))
    return order


def _all_uses(table: Table, reading: Reading, needed: Sequence[_Use]) -> list[_Use]:
    """Return all that is to be read. A file's other columns are too: they may show its date order and decimal mark."""
    wanted = list(dict.fromkeys(needed))
    if isinstance(table, File) or not wanted:
        used = {name for name, _ in wanted}
        wanted += [(name, None) for name in reading.names if name not in used]
    return wanted


def _fields(
    columns: Mapping[str, ColumnOptions], uses: Mapping[str, _Use], staged_names: Mapping[_Use, str], typed: Typed
) -> list[Field]:
    types = {column.name: column.type for column in typed.columns}
    fields = []
    for name, options in columns.items():
        if use := uses.get(name):
            staged_name = staged_names[use]
            fields.append(Field(name, options, sa.column(staged_name), types[staged_name], source=use[0]))
        else:
            constant = sa.null() if options.value is None else options.value
            fields.append(Field(name, options, cast(constant, TEXT), TEXT))
    return fields


def _sort_order(
    table: Table, fields: Sequence[Field], order: Sequence[tuple[_Use, bool]], staged_names: Mapping[_Use, str]
) -> list[Expression]:
    """Return an order that is the same each time: `order=` and then every value, or else the source's own."""
    keys: list[Expression] = []
    for use, is_descending in order:
        direction = sa.desc if is_descending else sa.asc
        keys.append(direction(sa.column(staged_names[use])).nulls_last())
    if keys or _is_unordered(table):
        keys += [field.value for field in fields if field.source]
    return keys or [sa.column(NUMBER)]


def _check_conversion(rows: Rows, field: Field, name: str, staged: Staged, typed: Typed, layout: Layout) -> None:
    """Refuse the values of a field that did not get its type. `name` is what the field is staged as."""
    advice = "Correct it, or declare another type."
    if name in typed.misfits:
        is_misfit = sa.column(typed.misfits[name].name).is_not(None)
        rows.refuse(field, is_misfit, f"the value cannot be kept as {field.type}. {advice}")
    if field.type == TEXT and name not in staged.declared:
        source_type = next(column.type for column in staged.raw.columns if column.name == name)
        if source_type not in (TEXT, UNKNOWN):  # it became text because no value fitted
            rows.refuse(field, field.value.is_not(None), f"the value cannot be kept as {source_type}. {advice}")
        _check_formats_reach(rows, field, layout, is_inferred=source_type == UNKNOWN)
    if staged.raw.zero_dates and field.type.kind in DATES:
        is_zero = sa.func.contains(sa.func.concat(", ", sa.column(ZEROED), ", "), f", {name}, ")
        rows.refuse(field, is_zero, f"the value is a zero date, which is neither a date nor NULL. {advice}")


def _check_formats_reach(rows: Rows, field: Field, layout: Layout, *, is_inferred: bool) -> None:
    """Refuse a text column that looks like dates or numbers, if the file has a format for those.

    The format would not reach dates that are stored as text, or a column that one stray word has made text.
    """
    formats = [
        (layout.date_format or layout.timestamp_format, _DATE, "dates", "date or timestamp"),
        (layout.decimal != "." and is_inferred, _FRACTION, "numbers", "such as decimal(9,2)"),
    ]
    for is_asked, pattern, what, types in formats:
        share = sa.func.avg(cast(sa.func.regexp_full_match(field.value, pattern), INTEGER))
        if is_asked and (rows.workspace.fetch(sa.select(share).select_from(rows.table))[0][0] or 0) >= 0.5:
            raise rows.mistake(
                field,
                f"is text that looks like {what}, which would not get the file's format. "
                f"Give it a type=, {types}, or text to write it as it is.",
            )


def _use(columns: Sequence[Column], name: str, options: ColumnOptions, layout: Layout) -> _Use:
    """Return a column with the type to read it in. Beside a format, "text" says what is written, not what is read."""
    kind = next(column.type.kind for column in columns if column.name == name)
    is_formatted = options.is_formatted or (
        (kind in DATES and (layout.date_format or layout.timestamp_format))
        or (kind in NUMBERS and layout.decimal != ".")
        or (kind is Kind.BOOLEAN and layout.booleans)
    )
    if options.type is None or (options.type == "text" and is_formatted):
        return name, None
    return name, NARROW.get(options.type) or parse_type(options.type)


def _direction(text: str, names: Sequence[str], owner: str) -> tuple[str, bool]:
    """Return the column that an entry of `order=` names, and whether it descends."""
    parts = None if find(text, names) else re.fullmatch(r"(?is)(.+?) +(asc|desc)", text)
    if parts is None:
        return resolve(text, names, "order", owner), False
    return resolve(parts[1], names, "order", owner), parts[2].lower() == "desc"


def _is_unordered(table: Table) -> bool:
    """Return whether the same rows could come in another order next time."""
    if not isinstance(table, DatabaseTable):
        return False
    if not isinstance(table.relation, Query):
        return True
    sql = re.sub(r"""(?s)'[^']*'|"[^"]*"|`[^`]*`|\$\$.*?\$\$|--[^\n]*|/\*.*?\*/""", " ", table.relation.sql).lower()
    # An ORDER BY counts in the query and in those that it selects from, and not in a window, a call or a condition.
    counts = [True]
    before = "("
    for word in re.findall(r"[()]|\border\s+by\b|\w+|\S", sql):
        if word == "(":
            counts.append(counts[-1] and before in ("(", "from", "as", "materialized", "union", "all"))
        elif word == ")":
            counts = counts[:-1] or counts
        elif word.split() == ["order", "by"] and counts[-1]:
            return False
        before = word
    return True


def _copies(staged: Staged, uses: Sequence[_Use]) -> tuple[Staged, dict[_Use, str]]:
    """Return the rows with a column for each use, since one may be wanted in two types, and what each is called."""
    raw = staged.raw
    called = distinct([name for name, _ in uses])
    places = [staged.names.index(name) for name, _ in uses]
    pairs = [(f"{part}{old}", f"{part}{new}") for new, old in enumerate(places) for part in "vt"]
    parts = [raw.table.c[old].label(new) for old, new in pairs if old in raw.table.c]
    table = staged.workspace.view(sa.select(*parts, *(c for c in raw.table.c if c.name[0] not in "vt")))
    columns = tuple(replace(raw.columns[i], name=name) for i, name in zip(places, called, strict=True))
    types = {new: type or staged.declared.get(old) for (old, type), new in zip(uses, called, strict=True)}
    declared = {name: type for name, type in types.items() if type}
    staged = replace(staged, raw=replace(raw, table=table, columns=columns), declared=declared)
    return staged, dict(zip(uses, called, strict=True))
