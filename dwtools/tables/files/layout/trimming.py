"""Telling a table's rows from what people put among and beneath them: blanks, repeated headers, totals and notes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core import types
from dwtools.core.names import distinct, plural
from dwtools.core.types import Column
from dwtools.dialects import Expression, Raw, Workspace
from dwtools.tables.conversion.text import SPACES
from dwtools.tables.files.grid import Layout, Record, filled
from dwtools.tables.files.layout.evidence import cells_of
from dwtools.tables.files.layout.file_rows import FileRows
from dwtools.tables.files.layout.footer import find_footer
from dwtools.tables.files.layout.stacked import refuse_second_table
from dwtools.tables.files.layout.subtotals import find_subtotals
from dwtools.tables.files.layout.trailer import check_stated_count, find_trailer
from dwtools.tables.files.options import FileOptions
from dwtools.tables.staged import LINE, REASON, RECORD, Staged

_TAIL_ROWS = 60
_MOST_NOTES = 1000
_FOOTER = "The file seems to end in {}. Set footer={} to leave that out, or footer=0 if it is data."
_SUBTOTAL = "The row seems to hold totals of others. Set footer=0 if such rows are data, or else take them out."
_SECOND_HEADER = (
    "The header seems to have two rows or more, of which this one holds units or other names. Set first_row={after} to "
    "leave it out, first_row={first} if it is data, or header={first} if the line above it is a title."
)


@dataclass
class _Findings:
    """What the steps of `trim` have found so far."""

    where: list[Expression] = field(default_factory=list)  # the tests that a row must meet to be kept
    doubts: list[tuple[Expression, str]] = field(default_factory=list)  # tests of the rows to hold, with reasons
    empty_rows: int = 0
    not_data: list[str] = field(default_factory=list)  # in words, what else is left out
    first_cells: list[str] = field(default_factory=list)  # of those rows
    trailer: str = ""

    def leave_out(self, what: str, rows: Sequence[Record]) -> None:
        """Record that some rows are no data."""
        self.not_data.append(what)
        self.first_cells += [cell for row in rows for cell in filled(row)[:1]]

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
    found = _Findings()
    rows = FileRows(workspace, table, [table.c[f"t{i}"] for i in range(len(layout.names))], found.where)
    if details := layout.details:
        found.leave_out(f"{plural(len(details), 'row')} above the header, from line {details[0].line}", details)
    is_empty = _drop_blanks_and_repeated_headers(found, rows, layout, options)
    if layout.underlining:
        found.leave_out(f"the dashes on line {layout.underlining.line}", [layout.underlining])
    if more := layout.more_header_lines:
        found.doubts.append((rows.line.in_(more), _SECOND_HEADER.format(first=more[0], after=more[-1] + 1)))

    if options.footer:
        _drop_stated_footer(found, rows, label, layout, options.footer, bool(options.control_totals))
    if options.footer != 0:
        refuse_second_table(label, rows, layout, is_empty)
        _drop_subtotals(found, rows)
    if options.footer is None:
        tail = _drop_trailer(found, rows, label, layout)
        _drop_footer(found, rows, tail)
    raw = _kept(found, rows, layout, natives)
    return Staged(
        workspace,
        label,
        raw,
        facts=layout.facts | found.facts,
        left_out=tuple(found.first_cells),
        trailer=found.trailer,
    )


def _drop_blanks_and_repeated_headers(
    found: _Findings, rows: FileRows, layout: Layout, options: FileOptions
) -> Expression | None:
    """Leave those rows out. Return the test of whether a row is empty, or None if none is."""
    may_repeat_header = len(rows.fields) > 1 and options.footer != 0
    heading = layout.heading if may_repeat_header else ()
    may_be_either: Expression = ~rows.is_filled(0)  # a quick test, which reads only one column
    for row in heading:
        start = func.lower((row.fields[0] or "").strip())
        may_be_either |= func.contains(func.lower(rows.fields[0]), start, type_=sa.Boolean)
    if not rows.any(may_be_either):
        return None

    tests = [rows.table.c[REASON].is_not(None), *(rows.is_filled(i) for i in range(len(rows.fields)))]
    is_empty = ~sa.case(*((test, True) for test in tests), else_=False)
    found.empty_rows = rows.count(is_empty)
    if found.empty_rows:
        found.where.append(~is_empty)

    repeats = [_is_like(rows, row) for row in heading]
    if repeats and (count := rows.count(repeats[0])):
        found.where.append(~sa.or_(*repeats))
        found.leave_out(plural(count, "repeated header"), heading)
    return is_empty if found.empty_rows else None


def _is_like(rows: FileRows, row: Record) -> Expression:
    """Return the test of whether a row has just the same cells as another, in any letter case."""
    wanted = cells_of(row)
    cells = (func.coalesce(func.lower(func.trim(field, SPACES + '"\ufeff')), "") for field in rows.fields)
    is_like = sa.and_(*(cell == func.lower(wanted.get(column, "")) for column, cell in enumerate(cells)))
    return is_like & rows.table.c[REASON].is_(None) if len(row.fields) == len(rows.fields) else is_like


def _drop_stated_footer(
    found: _Findings, rows: FileRows, label: str, layout: Layout, count: int, has_totals: bool
) -> None:
    """Leave out the rows that `footer=` counts. If one of them states how many rows there are, check that."""
    start = rows.start_of_last(count)
    if start is None:
        return
    last = rows.last(min(count, 2))
    found.where.append(rows.line < start)
    if trailer := find_trailer([*rows.last(_TAIL_ROWS), *last]):
        check_stated_count(label, trailer, rows.count(), other_rows=layout.first_row - 1 + count)
        if trailer.is_sure or trailer.is_tagged or has_totals:
            found.trailer = rows.text_of(trailer.row)
    elif has_totals:
        found.trailer = " ".join(map(rows.text_of, last))


def _drop_trailer(found: _Findings, rows: FileRows, label: str, layout: Layout) -> list[Record]:
    """Leave out a last row that rightly states how many rows there are, and hold one that may be such a row.

    Return the last of the rows that are left.
    """
    tail = rows.last(_TAIL_ROWS)
    trailer = find_trailer(tail)
    if trailer is None:
        return tail
    line = trailer.row.line
    count = rows.count(rows.line < line, rows.line.not_in([0, *layout.more_header_lines]))
    check_stated_count(label, trailer, count)
    if trailer.is_sure and trailer.counts:
        found.where.append(rows.line < line)
        found.trailer = rows.text_of(trailer.row)
        found.leave_out(f"the trailer on line {line}, whose count of rows is right", [trailer.row])
        return [row for row in tail if row.line < line]
    if trailer.is_odd or count in trailer.counts:
        found.doubts.append((rows.line == line, _FOOTER.format("a trailer", 1)))
    return tail


def _drop_subtotals(found: _Findings, rows: FileRows) -> None:
    """Leave out the rows that surely are totals of others, or else hold those that may be."""
    subtotals = find_subtotals(rows) if len(rows.fields) > 1 else None
    if subtotals is None:
        return
    is_subtotal = rows.line.in_(sa.select(subtotals.rows.c[LINE]))
    if not subtotals.are_sure:
        found.doubts.append((is_subtotal, _SUBTOTAL))
        return
    labels = rows.workspace.fetch(sa.select(subtotals.rows.c.label).distinct())
    count = plural(rows.count(is_subtotal), "row")
    found.where.append(~is_subtotal)
    found.leave_out(f"{count} of totals that add up", [Record(0, cells) for cells in labels])


def _drop_footer(found: _Findings, rows: FileRows, tail: list[Record]) -> None:
    """Leave out the totals and notes at the file's end if they surely are that, and otherwise hold them."""
    if len(rows.fields) < 2:
        return
    if len(tail) >= _TAIL_ROWS - 1 and sum(len(filled(row)) > 1 for row in tail) < 3:  # the notes are longer
        tail = rows.last(_MOST_NOTES)
    footer = find_footer(rows, tail) if len(tail) > 2 else None
    if footer is None:
        return
    start = footer.rows[0].line
    if footer.is_sure:
        found.where.append(rows.line < start)
        found.leave_out(f"{footer.description} from line {start}", footer.rows)
    else:
        found.doubts.append((rows.line >= start, _FOOTER.format(footer.description, len(footer.rows))))


def _kept(found: _Findings, rows: FileRows, layout: Layout, natives: Sequence[str]) -> Raw:
    """Return the rows that are kept, in the columns that have a name or a value."""
    table = rows.table
    reason: Expression = table.c[REASON]
    kept = [i for i, name in enumerate(layout.names) if name or rows.any(rows.is_filled(i), reason.is_(None))]
    if found.doubts:
        reason = sa.case(*found.doubts, else_=reason)
    values = [rows.fields[old].label(f"t{new}") for new, old in enumerate(kept)]
    select = sa.select(*values, table.c[LINE], reason.label(REASON), table.c[RECORD], rows.line.label("rowid"))

    names = distinct([layout.names[i] or f"column_{i + 1}" for i in kept])
    native = dict(enumerate(natives))
    columns = (Column(name, types.UNKNOWN, native=native.get(i, "")) for i, name in zip(kept, names, strict=True))
    return Raw(rows.workspace.by_column(select.where(*found.where)), tuple(columns))
