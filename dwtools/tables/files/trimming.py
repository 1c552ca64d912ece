"""Telling a table's rows from what people put among and beneath them: blanks, repeated headers, totals and notes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core import types
from dwtools.core.names import distinct, plural
from dwtools.core.types import Column
from dwtools.dialects import Expression, Raw, Workspace
from dwtools.tables.conversion.text import SPACES, contains
from dwtools.tables.files.footer import FileRows, find_footer
from dwtools.tables.files.grid import Layout, Record, filled
from dwtools.tables.files.options import FileOptions
from dwtools.tables.staged import LINE, REASON, RECORD, Staged

_TAIL_ROWS = 60
_FOOTER = "The file seems to end in {}. Set footer={} to leave that out, or footer=0 if it is data."
_SUBTOTAL = "The row seems to hold totals of others. Take such rows out, or set footer=0 if they are data."
_UNITS = "The first row seems to hold units. Set first_row={} to leave it out, or first_row={} if it is data."


@dataclass
class _Findings:
    """What the steps of `trim` have found so far."""

    where: list[Expression] = field(default_factory=list)  # the tests that a row must meet to be kept
    doubts: list[tuple[Expression, str]] = field(default_factory=list)  # tests of the rows to hold, with reasons
    empty_rows: int = 0
    not_data: list[str] = field(default_factory=list)  # in words, what else is left out
    first_cells: list[str] = field(default_factory=list)  # of those rows

    @property
    def facts(self) -> dict[str, str]:
        facts = {}
        if self.empty_rows:
            facts["left out"] = plural(self.empty_rows, "empty row")
        if self.not_data:
            facts["not data"] = ", ".join(self.not_data)
        return facts


def trim(
    workspace: Workspace,
    label: str,
    table: sa.FromClause,
    layout: Layout,
    options: FileOptions,
    natives: Sequence[str] = (),
) -> Staged:
    """Leave out the rows and unnamed columns that are surely no data, and mark the rows that may be none."""
    rows = FileRows(workspace, table, [table.c[f"t{i}"] for i in range(len(layout.names))])
    found = _Findings()
    _drop_blanks_and_repeated_headers(found, rows, layout, options)
    if layout.underlining:
        found.not_data.append(f"the dashes on line {layout.underlining.line}")
        found.first_cells += filled(layout.underlining)[:1]
    _drop_footer(found, rows, options)
    if units := layout.units_line:
        found.doubts.append((rows.line == units, _UNITS.format(units + 1, units)))
    raw = _kept(found, rows, layout, natives)
    return Staged(workspace, label, raw, facts=layout.facts | found.facts, left_out=tuple(found.first_cells))


def _is_filled(rows: FileRows, column: int) -> Expression:
    """Return the test of whether a field has a value.

    In a file of one column, "" is a value. In others, a row of them is an empty row with quotes.
    """
    pattern = f"[^{SPACES}]|^$" if len(rows.fields) == 1 else f"[^{SPACES}]"
    return func.coalesce(contains(rows.fields[column], pattern), False)


def _drop_blanks_and_repeated_headers(found: _Findings, rows: FileRows, layout: Layout, options: FileOptions) -> None:
    may_repeat_header = layout.header_line and len(rows.fields) > 1 and options.footer != 0
    may_be_either: Expression = ~_is_filled(rows, 0)  # a quick test, which reads only one column
    if may_repeat_header:
        may_be_either |= func.contains(rows.fields[0], layout.names[0], type_=sa.Boolean)
    if not rows.workspace.any(rows.table, may_be_either):
        return

    tests = [rows.table.c[REASON].is_not(None), *(_is_filled(rows, i) for i in range(len(rows.fields)))]
    is_empty = ~sa.case(*((test, True) for test in tests), else_=False)
    found.empty_rows = rows.workspace.count(rows.table, is_empty)
    if found.empty_rows:
        found.where.append(~is_empty)

    if may_repeat_header:
        cells = [func.coalesce(func.trim(value, SPACES + '"\ufeff'), "") for value in rows.fields]
        is_header = sa.and_(*(cell == name for cell, name in zip(cells, layout.names, strict=True)))
        if count := rows.workspace.count(rows.table, is_header):
            found.where.append(~is_header)
            found.not_data.append(plural(count, "repeated header"))
            found.first_cells.append(layout.names[0])


def _drop_footer(found: _Findings, rows: FileRows, options: FileOptions) -> None:
    """Leave out the rows that `footer=` counts. Without that, leave out a sure footer and hold a doubtful one."""
    line = rows.line
    select = sa.select(line).where(*found.where).order_by(line.desc()).limit(options.footer or _TAIL_ROWS)
    last_lines = [number for (number,) in rows.workspace.fetch(select)]
    if options.footer and last_lines:
        found.where.append(line < last_lines[-1])
    if options.footer is not None or len(last_lines) < 3 or len(rows.fields) < 2:
        return

    select = sa.select(line, *rows.fields).where(*found.where, line >= last_lines[-1]).order_by(line)
    tail = [Record(number, cells) for number, *cells in rows.workspace.fetch(select)]
    footer = find_footer(replace(rows, where=tuple(found.where)), tail)
    if footer is None:
        return
    start = footer.rows[0].line
    if footer.is_sure:
        found.where.append(line < start)
        found.not_data.append(f"{footer.description} from line {start}")
        found.first_cells += [filled(row)[0] for row in footer.rows]
        return
    if footer.has_subtotals:
        found.doubts.append((rows.has_total_label, _SUBTOTAL))
    found.doubts.append((line >= start, _FOOTER.format(footer.description, len(footer.rows))))


def _kept(found: _Findings, rows: FileRows, layout: Layout, natives: Sequence[str]) -> Raw:
    """Return the rows that are kept, in the columns that have a name or a value."""
    table = rows.table
    reason: Expression = table.c[REASON]
    kept = [
        i
        for i, name in enumerate(layout.names)
        if name or rows.workspace.any(table, _is_filled(rows, i), reason.is_(None))
    ]
    if found.doubts:
        reason = sa.case(*found.doubts, else_=reason)
    values = [rows.fields[old].label(f"t{new}") for new, old in enumerate(kept)]
    select = sa.select(*values, table.c[LINE], reason.label(REASON), table.c[RECORD], rows.line.label("rowid"))

    names = distinct([layout.names[i] or f"column_{i + 1}" for i in kept])
    native = dict(enumerate(natives))
    columns = (Column(name, types.UNKNOWN, native=native.get(i, "")) for i, name in zip(kept, names, strict=True))
    return Raw(rows.workspace.by_column(select.where(*found.where)), tuple(columns))
