"""What the readers of text files and sheets share: rows of fields, their layout, and putting them in a workspace."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pyarrow as pa
import sqlalchemy as sa

from dwtools.core.progress import track
from dwtools.dialects import Expression, Workspace
from dwtools.tables.conversion.text import ParseFormat, Spelling
from dwtools.tables.files.options import FileOptions
from dwtools.tables.staged import LINE, REASON, RECORD

_BATCH_ROWS = 20_000
_BATCH_BYTES = 2**23
MAX_COLUMNS = 4096
_SCHEMA = pa.schema(
    {"fields": pa.list_(pa.large_string()), LINE: pa.int64(), REASON: pa.large_string(), RECORD: pa.large_string()}
)


class Record(NamedTuple):
    """A row of a file, split into fields."""

    line: int
    fields: Sequence[str | None]
    problem: str | None = None
    text: str | None = None  # as the file has it


@dataclass(frozen=True)
class Layout:
    """A file's column names, and the lines on which its parts start."""

    names: tuple[str, ...]  # "" where the header is blank
    header_line: int  # 0 if there is no header
    first_row: int
    heading: Sequence[Record] = ()  # the header's rows and their underlining, as the file has them
    more_header_lines: Sequence[int] = ()  # of the first rows, where they seem to belong to the header
    underlining: Record | None = None
    details: Sequence[Record] = ()  # rows above the header that have several cells

    @property
    def facts(self) -> dict[str, str]:
        return {"header": f"line {self.header_line}" if self.header_line else "none"}


def spelling_of(options: FileOptions, delimiter: str | None = None, quotes_everything: bool = False) -> Spelling:
    parse_format = ParseFormat(options.date_order, options.decimal)
    return Spelling(True, parse_format, options.date_formats, options.first_year, delimiter, quotes_everything)


def spelling_with_point(options: FileOptions) -> Spelling:
    """Return the spelling of a format whose numbers always have a point as their decimal mark."""
    return replace(spelling_of(options), given=ParseFormat(options.date_order, "."))


def filled(record: Record) -> list[str]:
    """Return a row's fields that are not blank, trimmed."""
    return [field.strip() for field in record.fields if field and not field.isspace()]


def blank_lines(above: Record, row: Record) -> int:
    """Return how many lines lie between two rows."""
    return row.line - above.line - 1 - sum(cell.count("\n") for cell in filled(above))


def receive_records(workspace: Workspace, label: str, layout: Layout, records: Iterable[Record]) -> sa.FromClause:
    """Keep the data rows. A short row is filled with NULL, and one with extra fields is marked."""
    width = len(layout.names)

    def checked(record: Record) -> Record:
        if len(record.fields) <= width or not filled(record):
            return record
        problem = (
            f"The row has {len(record.fields)} fields and the header has {width}. "
            "Put quotes around a value that holds the separator."
        )
        return record._replace(problem=problem)

    def parts(stream: sa.FromClause) -> list[Expression]:
        return [*fields_of(stream, range(width)), stream.c[LINE], stream.c[REASON], stream.c[RECORD]]

    rows = (checked(record) for record in records if record.line >= layout.first_row)
    return workspace.receive(_SCHEMA, track(_batches(rows), f"Reading {label}"), parts)


def receive_lists(workspace: Workspace, label: str, records: Iterable[Record]) -> sa.FromClause:
    """Keep rows whose width is not known yet, each as one list. `fields_of` takes those apart."""
    return workspace.receive(_SCHEMA, track(_batches(records), f"Reading {label}"))


def fields_of(lists: sa.FromClause, places: Iterable[int]) -> list[Expression]:
    """Return the fields at some places in each row's list, as t0, t1 and so on."""
    return [sa.func.list_extract(lists.c.fields, place + 1).label(f"t{i}") for i, place in enumerate(places)]


def _batches(records: Iterable[Record]) -> Iterator[pa.RecordBatch]:
    """Yield rows in batches of a limited size, however long or wide each is."""
    rows = []
    size = 0
    for record in records:
        rows.append((record.fields, record.line, record.problem, record.text if record.problem else None))
        size += 8 * len(record.fields) + sum(map(len, filter(None, record.fields)))
        if len(rows) == _BATCH_ROWS or size > _BATCH_BYTES:
            yield _batch(rows)
            rows = []
            size = 0
    if rows:
        yield _batch(rows)


def _batch(rows: Sequence[tuple[Any, ...]]) -> pa.RecordBatch:
    return pa.record_batch(list(map(list, zip(*rows, strict=True))), _SCHEMA)
