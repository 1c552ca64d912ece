"""Refusing a file in which another table follows the first."""

from bisect import bisect_left
from collections.abc import Sequence

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core.errors import DataError
from dwtools.dialects import Expression
from dwtools.tables.conversion.text import matches
from dwtools.tables.files.grid import Layout, Record, filled
from dwtools.tables.files.layout import evidence
from dwtools.tables.files.layout.file_rows import FileRows
from dwtools.tables.staged import LINE

_MOST_STARTS = 50  # at each end of the file
_EARLIER = 30  # lines that show what the first table is like
_GLANCE = 10  # lines from where a table may start


def refuse_second_table(label: str, rows: FileRows, layout: Layout, is_empty: Expression | None) -> None:
    """Refuse a file that has more column names, after a blank line or in another order than its header's."""
    if len(rows.fields) < 2:
        return
    set_off = [] if is_empty is None else _lines_after_gaps(rows, is_empty)
    starts = sorted({*set_off, *_lines_with_names(rows, layout)})
    if not starts:
        return
    above = rows.records(*rows.where, rows.line < layout.first_row + _EARLIER)
    above = [row for row in above if len(filled(row)) > 1 and row.line not in layout.more_header_lines]
    near = rows.records(_is_near(rows, starts))
    lines = [row.line for row in near]
    for start in starts:
        block = [row for row in near[bisect_left(lines, start) : bisect_left(lines, start + _GLANCE)] if filled(row)]
        earlier = [row for row in above if row.line < start]
        header = _header_in(block, earlier, layout, is_set_off=start in set_off)
        if header:
            raise DataError(
                f"{label} seems to hold two tables, of which the second starts on line {start}. Set "
                f"footer={rows.count(rows.line >= start)} to read the first, header={header.line} to read the second, "
                "or footer=0 if they are one.",
                option=("footer", "header"),
            )


def _is_near(rows: FileRows, starts: Sequence[int]) -> Expression:
    start = func.unnest(func.list_value(*starts)).label("start")
    given = sa.select(start).subquery()
    return rows.line.in_(sa.select(func.unnest(func.range(given.c.start, given.c.start + _GLANCE))))


def _first_and_last(rows: FileRows, select: sa.Select[int]) -> list[int]:
    lines = rows.workspace.arrow(select.order_by(LINE))[LINE]
    return [*lines[:_MOST_STARTS].to_pylist(), *lines[-_MOST_STARTS:].to_pylist()]


def _lines_after_gaps(rows: FileRows, is_empty: Expression) -> list[int]:
    """Return the lines of words or titles that follow more empty rows than others do."""
    has_number = sa.or_(*(matches(field, r"\s*-?(\d{1,3}|\d{5}|\d{7,}|\d+[-.,/:]\d.*)\s*") for field in rows.fields))
    every = sa.select(
        rows.line,
        is_empty.label("is_empty"),
        func.row_number().over(order_by=rows.line).label("number"),
        sa.and_(*rows.where, ~func.coalesce(has_number, False)).label("may_start"),
    ).subquery()
    gap = every.c.number - func.lag(every.c.number, 1, 0).over(order_by=every.c[LINE]) - 1
    gaps = sa.select(every.c[LINE], every.c.may_start, gap.label("gap")).where(~every.c.is_empty)
    kept = rows.workspace.keep(gaps)
    usual = rows.workspace.scalar(sa.select(func.min(kept.c.gap))) or 0  # some files have one after every row
    return _first_and_last(rows, sa.select(kept.c[LINE]).where(kept.c.may_start, kept.c.gap > usual))


def _lines_with_names(rows: FileRows, layout: Layout) -> list[int]:
    """Return the lines whose first field is the name of a column."""
    if not layout.header_line:
        return []
    is_name = func.lower(rows.fields[0]).in_([name.lower() for name in layout.names])
    return _first_and_last(rows, sa.select(rows.line).where(*rows.where, is_name)) if rows.any(is_name) else []


def _header_in(block: Sequence[Record], earlier: Sequence[Record], layout: Layout, is_set_off: bool) -> Record | None:
    """Return the header of the table that starts with some rows, or None if they go on from the `earlier` ones."""
    wide = [row for row in block if len(filled(row)) > 1]
    if len(wide) < 2:
        return None
    header, *below = wide
    cells = [cell.lower() for cell in filled(header)]
    names = [name.lower() for name in layout.names if name]
    if cells == names or any(cells == [cell.lower() for cell in filled(row)] for row in layout.heading):
        return header if header != block[0] else None  # without a title of its own, it is more of the same table
    if not evidence.may_be_names(header):
        return None
    if len(set(cells) & set(names)) > max(len(cells) / 2, 1):
        return header
    if not is_set_off:
        return None
    share = evidence.share_of_usual_names(header)
    has_usual_names = share > 0.5 and all(evidence.share_of_usual_names(row) < 0.5 for row in earlier)
    if has_usual_names or any(_starts_figures(header, below, earlier, column) for column in evidence.cells_of(header)):
        return header
    return header if evidence.heads_figures(header, earlier or below) else None


def _starts_figures(header: Record, below: Sequence[Record], earlier: Sequence[Record], column: int) -> bool:
    """Return whether a column of text goes on as one of numbers or dates."""
    was_text = len(earlier) > 1 and evidence.kind_of_column(earlier, column) == "text"
    has_values = evidence.is_column_of_values(below, column)
    has_several = len(evidence.values_in(below, column)) > 1
    return was_text and has_values and has_several and evidence.heads_figures(header, below)
