"""What CSV files and spreadsheets share: finding the table among titles, blank rows and totals."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
import sqlalchemy as sa

from dwtools.core import types
from dwtools.core.errors import DataError
from dwtools.core.names import distinct, plural
from dwtools.core.progress import track
from dwtools.core.types import Column
from dwtools.dialects import Expression, Raw, Workspace
from dwtools.tables.conversion import dates, numbers
from dwtools.tables.conversion.text import SPACES, Habits, Spelling, contains, matches
from dwtools.tables.files.options import FileOptions
from dwtools.tables.staged import LINE, REASON, RECORD

SAMPLE_ROWS = 200
_BATCH_ROWS = 20_000
MAX_COLUMNS = 4096
_TOTAL = r"(?i)\s*(grand |sub)?(totals?|sum|summe|gesamt)\s*:?\s*"
_TOTALS_ROW = "The last row seems to hold totals. Set footer=1 to leave it out, or footer=0 if it is data."
_UNITS_ROW = "The first row seems to hold units. Set first_row={} to leave it out, or first_row={} if it is data."
_NO_VALUE = re.compile(r"(?i)n/?a|n\.a\.|nan|null|none|unknown|missing|tbd|#.*|[-.?*]*|\\N")


class Record(NamedTuple):
    line: int
    fields: Sequence[str | None]
    problem: str | None = None
    text: str | None = None  # as the file has it


@dataclass(frozen=True)
class Layout:
    names: tuple[str, ...]  # "" where the header is blank
    header_line: int
    first_row: int
    units_line: int | None = None

    @property
    def facts(self) -> dict[str, str]:
        return {"header": f"line {self.header_line}" if self.header_line else "none"}


def spelling_of(options: FileOptions, delimiter: str | None = None, quotes_everything: bool = False) -> Spelling:
    return Spelling(
        True, Habits(options.date_order, options.decimal), options.date_format, delimiter, quotes_everything
    )


def filled(record: Record) -> list[str]:
    return [field.strip() for field in record.fields if field and not field.isspace()]


def _span(record: Record) -> int:
    return max((i + 1 for i, field in enumerate(record.fields) if field and not field.isspace()), default=0)


def _is_value(field: str | None) -> bool:
    value = (field or "").strip()
    return bool(numbers.LOOKS_LIKE.fullmatch(value)) or dates.looks_like_date(value, Spelling())


def find_layout(label: str, sample: Sequence[Record], options: FileOptions) -> Layout:
    rows = [record for record in sample if filled(record) or record.problem]
    if not rows:
        raise DataError(f"{label} has no header and no rows, as a failed export would leave it. Export it again.")
    if options.header == 0:
        rows = [r for r in rows if r.line >= (options.first_row or 1)]
        width = Counter(len(r.fields) for r in rows).most_common(1)[0][0] if rows else 1
        return Layout(tuple(f"column_{i + 1}" for i in range(width)), 0, options.first_row or 1)
    header = next((r for r in rows if r.line == options.header), None) if options.header else _header(label, rows)
    if header is None:
        raise DataError(f"{label} has no column names on line {options.header}, where header= says they are.")
    if header.problem:
        raise DataError(f"{label}, line {header.line}: {header.problem}")
    below = [r for r in rows if r.line > header.line]
    width = len(header.fields)
    if width > MAX_COLUMNS:
        raise DataError(f"{label} has {width:,} columns, and dwtools reads up to {MAX_COLUMNS:,}. Check delimiter=.")
    # Some programs end every row but the header with a separator.
    if below and all(len(r.fields) == width + 1 and not r.fields[-1] for r in below) and len(below) > 1:
        width += 1
    names = tuple((field or "").strip() for field in [*header.fields, None][:width])
    units = below[0].line if options.first_row is None and _has_units_row(below) else None
    if (
        units
        and options.header is None
        and not all(names[: _span(below[0])])
        and len(filled(below[0])) == _span(below[0])
    ):
        raise DataError(
            f"{label} seems to have a header of two rows, lines {header.line} and {units}. "
            f"Set header={units} to take the column names from the second."
        )
    return Layout(names, header.line, options.first_row or header.line + 1, units)


def _header(label: str, rows: Sequence[Record]) -> Record:
    """The first row as wide as the table, if all above it are titles or are set off from it by a blank line."""
    if len(filled(rows[0])) >= max(_span(r) for r in rows) or len(rows) == 1:
        return rows[0]
    spans = Counter(_span(r) for r in rows)
    usual = max(spans, key=lambda span: (spans[span], span))
    at = next(i for i, r in enumerate(rows) if _span(r) >= usual and (len(filled(r)) > 1 or _span(r) <= 2))
    if at == 0:
        return rows[0]
    above, candidate = rows[:at], rows[at]
    set_off = candidate.line > above[-1].line + 1
    titles = all(len(filled(r)) == 1 for r in above)
    if not (set_off or titles):
        return rows[0]
    # The rows above may just as well be a header that is too short, unless the candidate plainly is the header.
    below = [r.fields for r in rows[at + 1 :]]
    heads_values = any(
        not _is_value(name)
        and (values := [row[i] for row in below if i < len(row) and row[i]])
        and all(map(_is_value, values))
        for i, name in enumerate(candidate.fields)
    )
    if not (heads_values or (titles and set_off)) or all(map(_is_value, filled(candidate))):
        raise DataError(
            f"{label}: line {rows[0].line} has fewer fields than line {candidate.line}, so it may be a title or the "
            "header. Give the header's line with header=, or the right separator with delimiter=."
        )
    return candidate


def _has_units_row(below: Sequence[Record]) -> bool:
    """Whether the first row has words in, or leaves blank, every column that otherwise holds numbers or dates."""
    if len(below) < 3:
        return False
    first, *rest = (r.fields for r in below)
    typed = [
        (first[i] or "").strip()
        for i in range(len(first))
        if (values := [row[i] for row in rest if i < len(row) and row[i]])
        and len(values) > 1
        and all(map(_is_value, values))
    ]
    words = [value for value in typed if not _NO_VALUE.fullmatch(value) and not re.search(r"\d\d|^\d", value)]
    return len(typed) > 1 and bool(words) and all(value in words or not value for value in typed)


def receive_records(workspace: Workspace, label: str, layout: Layout, records: Iterable[Record]) -> sa.FromClause:
    """Keep the data rows. A short row is filled with NULL, and one with extra fields is marked."""
    width = len(layout.names)
    schema = pa.schema(
        {"fields": pa.list_(pa.large_string()), LINE: pa.int64(), REASON: pa.large_string(), RECORD: pa.large_string()}
    )

    def checked(record: Record) -> tuple[Sequence[str | None], int, str | None, str | None]:
        problem = record.problem
        if len(record.fields) > width and filled(record):
            problem = (
                f"The row has {len(record.fields)} fields and the header has {width}. "
                "Put quotes around a value that holds the separator."
            )
        return record.fields, record.line, problem, record.text if problem else None

    def batches() -> Iterator[pa.RecordBatch]:
        rows = (checked(record) for record in records if record.line >= layout.first_row)
        while chunk := list(itertools.islice(rows, _BATCH_ROWS)):
            yield pa.record_batch(list(map(list, zip(*chunk, strict=True))), schema)

    def parts(stream: sa.FromClause) -> list[Expression]:
        fields = (sa.func.list_extract(stream.c.fields, i + 1).label(f"t{i}") for i in range(width))
        return [*fields, stream.c[LINE], stream.c[REASON], stream.c[RECORD]]

    return workspace.receive(schema, track(batches(), f"Reading {label}"), parts)


def trim(
    workspace: Workspace, table: sa.FromClause, layout: Layout, options: FileOptions
) -> tuple[Raw, dict[str, str]]:
    """Leave out empty rows, the footer and empty unnamed columns, and mark rows of units or totals."""
    fields = [table.c[f"t{i}"] for i in range(len(layout.names))]
    line, reason = table.c[LINE], table.c[REASON]
    # In a file of one column, "" is a value. In others, a row of them is an empty row with quotes.
    has_text = f"[^{SPACES}]" + ("|^$" if len(fields) == 1 else "")
    is_filled = [sa.func.coalesce(contains(field, has_text), False) for field in fields]
    is_row = sa.case((reason.is_not(None), True), *((test, True) for test in is_filled), else_=False)
    empty = workspace.count(table, ~is_row) if workspace.any(table, ~is_filled[0]) else 0  # that reads one column
    where: list[Expression] = [is_row] if empty else []
    last = workspace.fetch(sa.select(line).where(*where).order_by(line.desc()).limit(options.footer or 3))
    marks = []
    if options.footer and last:
        where.append(line < last[-1][0])
    elif options.footer is None and len(last) > 2 and len(fields) > 1:
        is_total = matches(sa.func.coalesce(*(sa.func.nullif(sa.func.trim(f), "") for f in fields)), _TOTAL)
        is_last = line == last[0][0]
        if workspace.any(table, is_last, sa.case((is_last, is_total))) and not workspace.any(table, ~is_last, is_total):
            marks.append((is_last, _TOTALS_ROW))
    if at := layout.units_line:
        marks.append((line == at, _UNITS_ROW.format(at + 1, at)))
    kept = [i for i, name in enumerate(layout.names) if name or workspace.any(table, is_filled[i], reason.is_(None))]
    select = sa.select(
        *(fields[i].label(f"t{n}") for n, i in enumerate(kept)),
        line,
        sa.func.coalesce(reason, sa.case(*marks) if marks else sa.null()).label(REASON),
        table.c[RECORD],
        line.label("rowid"),
    )
    names = distinct([layout.names[i] or f"column_{i + 1}" for i in kept])
    raw = Raw(workspace.by_column(select.where(*where)), tuple(Column(name, types.UNKNOWN) for name in names))
    return raw, layout.facts | ({"left out": plural(empty, "empty row")} if empty else {})
