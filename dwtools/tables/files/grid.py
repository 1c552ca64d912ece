"""What the readers of text files and sheets share: rows of fields, their layout, and putting them in a workspace."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
import sqlalchemy as sa

from dwtools.core.progress import track
from dwtools.dialects import Expression, Workspace
from dwtools.tables.conversion.text import ParseFormat, Spelling
from dwtools.tables.files.options import FileOptions
from dwtools.tables.staged import LINE, REASON, RECORD

_BATCH_ROWS = 20_000
MAX_COLUMNS = 4096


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
    second_line: int | None = None  # of a first row that seems to belong to the header
    underlining: Record | None = None
    details: Sequence[Record] = ()  # rows above the header that have several cells

    @property
    def facts(self) -> dict[str, str]:
        return {"header": f"line {self.header_line}" if self.header_line else "none"}


def spelling_of(options: FileOptions, delimiter: str | None = None, quotes_everything: bool = False) -> Spelling:
    parse_format = ParseFormat(options.date_order, options.decimal)
    return Spelling(True, parse_format, options.date_formats, options.first_year, delimiter, quotes_everything)


def filled(record: Record) -> list[str]:
    """Return a row's fields that are not blank, trimmed."""
    return [field.strip() for field in record.fields if field and not field.isspace()]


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
