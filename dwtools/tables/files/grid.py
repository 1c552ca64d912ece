"""What CSV files and spreadsheets share: finding the header among titles, and keeping the rows beneath it."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
import sqlalchemy as sa

from dwtools.core.errors import DataError
from dwtools.core.progress import track
from dwtools.dialects import Expression, Workspace
from dwtools.tables.conversion import dates, numbers
from dwtools.tables.conversion.text import ParseFormat, Spelling
from dwtools.tables.files.options import FileOptions
from dwtools.tables.staged import LINE, REASON, RECORD

SAMPLE_ROWS = 200
_BATCH_ROWS = 20_000
MAX_COLUMNS = 4096
_PERIOD = re.compile(r"\s*(19|20)\d\d(0[1-9]|1[0-2])?\s*")
_NO_VALUE = re.compile(r"(?i)n/?a|n\.a\.|nan|null|none|unknown|missing|tbd|#.+|[-.?*]*|\\N")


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
    underlining: Record | None = None

    @property
    def facts(self) -> dict[str, str]:
        return {"header": f"line {self.header_line}" if self.header_line else "none"}


def spelling_of(options: FileOptions, delimiter: str | None = None, quotes_everything: bool = False) -> Spelling:
    parse_format = ParseFormat(options.date_order, options.decimal)
    return Spelling(True, parse_format, options.date_formats, options.first_year, delimiter, quotes_everything)


def filled(record: Record) -> list[str]:
    return [field.strip() for field in record.fields if field and not field.isspace()]


def _span(record: Record) -> int:
    return max((i + 1 for i, field in enumerate(record.fields) if field and not field.isspace()), default=0)


def is_value(field: str | None) -> bool:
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
    is_underlined = below and not options.first_row and options.footer != 0 and _underlines(below[0], header)
    dashes = below.pop(0) if is_underlined else None
    first_row = options.first_row or (dashes or header).line + 1
    if options.header is None and _is_like_data(header, below):
        raise DataError(
            f"{label}, line {header.line}: this looks like a row of data, not like column names. "
            f"Set header=False if the file has none, or header={header.line} if these are its names."
        )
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
    return Layout(names, header.line, first_row, units, dashes)


def _header(label: str, rows: Sequence[Record]) -> Record:
    """The first row as wide as the table, if all above it are titles or are set off from it by a blank line."""
    if len(filled(rows[0])) >= max(_span(r) for r in rows) or len(rows) == 1:
        return rows[0]
    spans = Counter(_span(r) for r in rows)
    usual = max(spans, key=lambda span: (spans[span], span))
    at = next(i for i, r in enumerate(rows) if _span(r) >= usual and (len(filled(r)) > 1 or _span(r) <= 2))
    if at == 0:
        return rows[0]
    above = rows[:at]
    candidate = rows[at]
    set_off = candidate.line > above[-1].line + 1
    titles = all(len(filled(r)) == 1 for r in above)
    if all(
        filled(r) and filled(r)[0].startswith(("# ", "#TYPE ", "```")) for r in above
    ):  # comments, or a code block's fence
        return candidate
    # The rows above may just as well be a header that is too short, unless the candidate plainly is the header.
    below = [r.fields for r in rows[at + 1 :]]
    heads_values = any(
        not is_value(name)
        and (values := [row[i] for row in below if i < len(row) and row[i]])
        and all(map(is_value, values))
        for i, name in enumerate(candidate.fields)
    )
    is_apart = set_off or titles
    if not is_apart and not (heads_values and len(rows[0].fields) < usual):
        return rows[0]
    if not ((heads_values and is_apart) or (titles and set_off)) or all(map(is_value, filled(candidate))):
        raise DataError(
            f"{label}: line {rows[0].line} has fewer fields than line {candidate.line}, so it may be a title or the "
            "header. Give the header's line with header=, or the right separator with delimiter=."
        )
    return candidate


def _underlines(record: Record, header: Record) -> bool:
    """As sqlcmd, SQL*Plus, psql and Markdown put dashes beneath the names. Just two may stand for no value."""
    runs = re.findall("-+", cells := "|".join(filled(record)))
    names = filled(header)
    if cells.strip("-+:|") or len(runs) != len(names):
        return False
    return all(len(run) >= min(len(name), 3) for run, name in zip(runs, names, strict=True)) and "---" in cells


def _is_like_data(header: Record, below: Sequence[Record]) -> bool:
    """Whether each column of numbers or dates is headed by one more of them. Periods and gaps count for neither."""

    def kind(cell: str) -> str:
        is_number = numbers.LOOKS_LIKE.fullmatch(cell := cell.strip())
        return "date" if dates.looks_like_date(cell, Spelling()) else "number" if is_number else "text"

    if list(header.fields) == [None, *map(str, range(len(header.fields) - 1))]:  # as pandas names an array's columns
        return False
    alike = []
    for i, name in enumerate(header.fields):
        values = [value for row in below if i < len(row.fields) and (value := row.fields[i])]
        if name and values and all(map(is_value, values)):
            is_period = _PERIOD.fullmatch(name) and not all(map(_PERIOD.fullmatch, values))
            if not is_period and not _NO_VALUE.fullmatch(name.strip()):
                alike.append(kind(name) == kind(values[0]))
    return bool(alike) and all(alike)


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
        and all(map(is_value, values))
    ]
    words = [value for value in typed if not _NO_VALUE.fullmatch(value) and not re.search(r"\d\d|^\d", value)]
    has_no_data = "-" in typed and not any(map(str.isalnum, "".join(filled(below[0]))))
    return has_no_data or (len(typed) > 1 and bool(words) and all(value in words or not value for value in typed))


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
