"""Writing rows to a file that a person will open, whole or not at all. `dw.propagate` shares two of the writers."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from functools import cache
from pathlib import Path
from typing import Any

import pyarrow as pa

from dwtools.core.errors import ConfigError, DataError
from dwtools.core.files import replacing
from dwtools.core.temporary import TemporaryFolder
from dwtools.dialects.values import to_text
from dwtools.places import AnyPath, RemotePath

Marks = Callable[[dict[str, Any]], Collection[str]]  # the columns of a row to highlight

SHEET_ROWS = 1_048_576
CELL_CHARACTERS = 32_767
EXCEL_DIGITS = 15
_SHEET_COLUMNS = 16_384
_CREATED = datetime(1980, 1, 1)  # and not now, so that the same rows give the same bytes
# A workbook spells control characters as _xHHHH_. XlsxWriter misses such text where its end is the start of another.
_MISREAD = re.compile(r"_x[0-9a-fA-F]{4}(?:_x[0-9a-fA-F]{4}_|[\x00-\x08\x0b-\x1f\ufffe\uffff])")
# A spreadsheet would run text that starts like a formula, unless it is only a number, a phone number or signs.
FORMULA = r"^\s*[-+=@]"
HARMLESS = r"^\s*(?:[-+][\d\s.,()/-]*(?:\d[\s,]*(?i:x|ext\.?|e[-+]?)\s*\d+|\d ?%)?|[-+/\s]*)\s*$"


@dataclass(frozen=True)
class Sheet:
    name: str | None = None
    has_header: bool = True
    shapes: Sequence[str] = ()  # each column's number format, from a caller who has checked that its values fit


def export(path: AnyPath, schema: pa.Schema, batches: Iterable[pa.RecordBatch], marks: Marks | None = None) -> AnyPath:
    writers: dict[str, Callable[..., None]] = {".csv": _csv, ".parquet": write_parquet, ".xlsx": write_workbook}
    if path.suffix.lower() not in writers:
        raise ConfigError(f"Rows cannot be written to {path.name}. Name a .csv, .parquet or .xlsx file.")
    with _uploading(path) if isinstance(path, RemotePath) else replacing(path) as draft:
        writers[path.suffix.lower()](draft, schema, batches, marks)
    return path


@contextmanager
def _uploading(path: RemotePath) -> Iterator[Path]:
    """Yield a private draft to write to, which is uploaded if the block ends well."""
    with TemporaryFolder.make() as folder:
        yield folder / "draft"
        path.replace_with(folder / "draft")


def write_parquet(path: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch], _: Marks | None = None) -> None:
    from pyarrow.parquet import ParquetWriter

    with ParquetWriter(path, schema) as writer:
        for batch in batches:
            writer.write_batch(batch)


def _csv(path: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch], _: Marks | None) -> None:
    """Write a CSV file, in which text is quoted and NULL is not. Text like a formula gets an apostrophe before it."""
    from pyarrow import compute, csv

    def inert(values: pa.Array) -> pa.Array:
        if pa.types.is_binary(values.type) or pa.types.is_large_binary(values.type) or pa.types.is_nested(values.type):
            values = pa.array(map(to_text, values.to_pylist()), pa.string(), size=len(values))
        if values.type not in (pa.string(), pa.large_string()):
            return values
        escaped = compute.replace_substring_regex(values, f"({FORMULA})", r"'\1")
        return compute.if_else(compute.match_substring_regex(values, HARMLESS), values, escaped)

    names = inert(pa.array(schema.names)).to_pylist()
    written = pa.schema(zip(names, (inert(pa.array([], type)).type for type in schema.types), strict=True))
    with path.open("wb") as file:
        file.write("\ufeff".encode())  # or Excel would take it for the local code page
        with csv.CSVWriter(file, written) as writer:
            for batch in batches:
                writer.write_batch(pa.record_batch(list(map(inert, batch.columns)), written))


def write_workbook(
    path: Path,
    schema: pa.Schema,
    batches: Iterable[pa.RecordBatch],
    marks: Marks | None = None,
    sheet: Sheet = Sheet(),
) -> None:
    """Write an .xlsx file. Text is always a text cell, and rows that a sheet has no room for go on in another."""
    from xlsxwriter import Workbook
    from xlsxwriter.exceptions import FileCreateError

    if len(schema) > _SHEET_COLUMNS:
        raise DataError(
            f"A sheet holds {_SHEET_COLUMNS:,} columns, and there are {len(schema):,}. Use .csv or .parquet."
        )
    try:
        with (
            TemporaryFolder.make() as scratch,
            Workbook(path, {"constant_memory": True, "use_zip64": True, "tmpdir": str(scratch)}) as book,
        ):
            book.set_properties({"created": _CREATED})
            _fill(book, schema.names, (row for batch in batches for row in batch.to_pylist()), marks, sheet)
    except FileCreateError as error:
        raise error.args[0] from None  # the system's own, which may say that the disk is full


def _fill(book: Any, names: Sequence[str], rows: Iterable[dict[str, Any]], marks: Marks | None, sheet: Sheet) -> None:
    bold = book.add_format({"bold": True})
    usual: dict[type, str] = {date: "yyyy-mm-dd", datetime: "yyyy-mm-dd hh:mm:ss"}

    @cache
    def style(shape: str, is_marked: bool) -> Any:
        return book.add_format({"num_format": shape} | ({"bg_color": "#FFE699"} if is_marked else {}))

    def put(page: Any, line: int, i: int, cell: Any, format: Any) -> None:
        if isinstance(cell, str) and _MISREAD.search(cell):
            raise DataError(
                f"Column {names[i][:80]!r}, sheet row {line + 1:,}: the text has a code of the form _xHHHH_, "
                "which a workbook would give back as another character. Use .csv or .parquet."
            )
        write = page.write_string if isinstance(cell, str) else page.write
        was_cut = write(line, i, cell, format)
        if was_cut:
            raise DataError(
                f"Column {names[i][:80]!r} holds text too long for a workbook's cell. Use .csv or .parquet."
            )

    def new_page() -> tuple[Any, int]:
        page = book.add_worksheet(None if book.worksheets() else sheet.name)
        page.set_column(0, len(names) - 1, 19)
        if sheet.has_header:
            page.freeze_panes(1, 0)
            for i, name in enumerate(names):
                put(page, 0, i, name, bold)
        return page, int(sheet.has_header)

    page, line = new_page()
    for row in rows:
        if line == SHEET_ROWS:
            page, line = new_page()
        marked = marks(row) if marks else ()
        for i, (name, value) in enumerate(row.items()):
            cell = value if sheet.shapes or _excel_holds(value) else to_text(value)
            shape = sheet.shapes[i] if sheet.shapes else usual.get(type(cell), "General")
            put(page, line, i, cell, style(shape, name in marked))
        line += 1


def _excel_holds(value: Any) -> bool:
    """Whether a cell of the value's own type would keep all of it. If not, it is written as text."""
    if type(value) in (date, datetime):
        return value.year > 1900 and not getattr(value, "tzinfo", None) and not getattr(value, "microsecond", 0)
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        number = Decimal(str(value))
        return number.is_finite() and len("".join(map(str, number.as_tuple().digits)).strip("0")) <= EXCEL_DIGITS
    return value is None or isinstance(value, bool)
