"""Reading a source once, and choosing from it the file's columns and the order of its rows."""

import re
from collections.abc import Sequence
from dataclasses import replace

import sqlalchemy as sa

from dwtools.core.errors import DataError
from dwtools.core.names import AUDIT_KEY, distinct, find, resolve
from dwtools.core.types import DATES, INTEGER, NUMBERS, TEXT, UNKNOWN, Column, Kind, Type, parse_type
from dwtools.dialects import Expression, Query, Workspace, cast
from dwtools.propagation.options import NARROW, ColumnOptions, Layout
from dwtools.propagation.rows import Field, Rows
from dwtools.tables import DatabaseTable, File, Table
from dwtools.tables.conversion.rows import convert
from dwtools.tables.staged import LINE, NUMBER, UNSPLIT, ZEROED, Staged
from dwtools.tables.table import check_names, problem_in

_Use = tuple[str, Type | None]  # a source's column, and the type that it is wanted in
_DATE = r"\s*(\d{4}[-./]\d\d?[-./]\d\d?|\d\d?[-./]\d\d?[-./]\d{4})([ T]\d.*)?\s*"
_FRACTION = r"\s*[-+]?[\d,]*\.\d+\s*"


def read_rows(workspace: Workspace, table: Table, layout: Layout, file: str) -> Rows:
    with table.open(workspace) as reading:
        names = reading.names
        check_names(table.label, names)
        columns = layout.columns or {name: ColumnOptions() for name in names if name != AUDIT_KEY}
        uses = {
            name: _use(reading.columns, resolve(options.source or name, names, "columns", table.label), options, layout)
            for name, options in columns.items()
            if not options.is_constant
        }
        order = [_direction(text, names, table.label) for text in layout.order]
        # A column that is sorted by has the type that it is written in, if that is not just text.
        sorting = {
            name: next((u for u in uses.values() if u[0] == name and u[1] != TEXT), (name, None)) for name, _ in order
        }
        wanted = list(dict.fromkeys([*uses.values(), *sorting.values()]))
        # A file's other columns may show its date order and its decimal mark.
        others = names if isinstance(table, File) or not wanted else []
        wanted += [(name, None) for name in others if name not in dict(wanted)]
        staged, called = _copies(reading.stage({name: name for name, _ in wanted}), wanted)
    typed = convert(staged, declared=staged.declared)
    if problem := problem_in(workspace, table.label, typed.rows, typed.rows.c[UNSPLIT]):
        raise DataError(f"{file} was not written. {problem}")
    types, arrived = ({c.name: c.type for c in each} for each in (typed.columns, staged.raw.columns))

    fields = []
    for name, options in columns.items():
        if use := uses.get(name):
            fields.append(Field(name, options, sa.column(called[use]), types[called[use]], use[0]))
        else:
            fields.append(Field(name, options, cast(sa.null() if options.value is None else options.value, TEXT), TEXT))
    keys: list[Expression] = [
        (sa.desc if is_falling else sa.asc)(sa.column(called[sorting[name]])) for name, is_falling in order
    ]
    ties: list[Expression] = [each.value for each in fields if each.source] if keys or _is_unordered(table) else []
    sort = [*(key.nulls_last() for key in keys), *ties] or [sa.column(NUMBER)]
    rows = Rows(workspace, typed.rows, file, fields, sort)
    rows.line = (table.label, sa.column(LINE)) if isinstance(table, File) else None

    for each in (each for each in fields if each.source):
        name = called[uses[each.name]]
        advice = "Correct it, or declare another type."
        if name in typed.misfits:
            misfit = sa.column(typed.misfits[name].name).is_not(None)
            rows.refuse(each, misfit, f"the value cannot be kept as {each.type}. {advice}")
        if each.type == TEXT and arrived[name] not in (TEXT, UNKNOWN) and name not in staged.declared:  # none fitted
            rows.refuse(each, each.value.is_not(None), f"the value cannot be kept as {arrived[name]}. {advice}")
        if each.type == TEXT and name not in staged.declared:
            _check_formats_reach(rows, each, layout, is_inferred=arrived[name] == UNKNOWN)
        if staged.raw.zero_dates and each.type.kind in DATES:
            is_zero = sa.func.contains(sa.func.concat(", ", sa.column(ZEROED), ", "), f", {name}, ")
            rows.refuse(each, is_zero, f"the value is a zero date, which is neither a date nor NULL. {advice}")
    return rows


def _check_formats_reach(rows: Rows, field: Field, layout: Layout, *, is_inferred: bool) -> None:
    """The file's formats would pass by dates that are stored as text, or a column that one stray word made text."""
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
    """Beside a format, the type text says what is written, and not what is read."""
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
    """A column to sort by, and whether it falls."""
    parts = None if find(text, names) else re.fullmatch(r"(?is)(.+?) +(asc|desc)", text)
    return resolve(parts[1] if parts else text, names, "order", owner), bool(parts and parts[2].lower() == "desc")


def _is_unordered(table: Table) -> bool:
    """Whether the same rows could come in another order next time."""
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
    """A column for each use, since one may be wanted in two types, and what each is called."""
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
