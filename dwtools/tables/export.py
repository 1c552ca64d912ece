"""Writing rows to a file that a person will open. It appears whole, or not at all."""

from collections.abc import Callable, Collection, Iterable
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path
from typing import Any

import pyarrow as pa

from dwtools.core.errors import ConfigError, DataError
from dwtools.core.files import replacing
from dwtools.dialects.values import to_text

Marks = Callable[[dict[str, Any]], Collection[str]]  # the columns of a row to highlight

_SHEET_ROWS = 1_048_576
_CELL_CHARACTERS = 32_767
_EXCEL_DIGITS = 15
# What a spreadsheet would run. A sign before nothing but digits and their punctuation runs nothing.
_FORMULA = r"^(\s*(?:[=@]|[-+][\s\S]*[^\d\s.,()/+-]))"


def export(path: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch], marks: Marks | None = None) -> Path:
    writers = {".csv": _csv, ".parquet": _parquet, ".xlsx": _workbook}
    if path.suffix.lower() not in writers:
        raise ConfigError(f"Rows cannot be written to {path.name}. Name a .csv, .parquet or .xlsx file.")
    with replacing(path) as draft:
        writers[path.suffix.lower()](draft, schema, batches, marks)
    return path


def _parquet(path: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch], _: Marks | None) -> None:
    from pyarrow.parquet import ParquetWriter

    with ParquetWriter(path, schema) as writer:
        for batch in batches:
            writer.write_batch(batch)


def _csv(path: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch], _: Marks | None) -> None:
    """Text is quoted and NULL is not. Text that a spreadsheet would run gets an apostrophe before it."""
    from pyarrow import compute, csv

    def inert(values: pa.Array) -> pa.Array:
        if pa.types.is_binary(values.type) or pa.types.is_large_binary(values.type) or pa.types.is_nested(values.type):
            values = pa.array(map(to_text, values.to_pylist()), pa.string(), size=len(values))
        is_text = values.type in (pa.string(), pa.large_string())
        return compute.replace_substring_regex(values, _FORMULA, r"'\1") if is_text else values

    names = inert(pa.array(schema.names)).to_pylist()
    written = pa.schema(zip(names, (inert(pa.array([], type)).type for type in schema.types), strict=True))
    with path.open("wb") as file:
        file.write("\ufeff".encode())  # or Excel would take it for the local code page
        with csv.CSVWriter(file, written) as writer:
            for batch in batches:
                writer.write_batch(pa.record_batch(list(map(inert, batch.columns)), written))


def _workbook(path: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch], marks: Marks | None) -> None:
    from xlsxwriter import Workbook

    with Workbook(path, {"constant_memory": True}) as book:
        bold = book.add_format({"bold": True})
        shapes = {date: "yyyy-mm-dd", datetime: "yyyy-mm-dd hh:mm:ss", None: "General"}
        formats = {
            (kind, marked): book.add_format({"num_format": shape} | ({"bg_color": "#FFE699"} if marked else {}))
            for kind, shape in shapes.items()
            for marked in (False, True)
        }

        def new_sheet() -> Any:
            sheet = book.add_worksheet()
            sheet.freeze_panes(1, 0)
            sheet.set_column(0, len(schema) - 1, 19)
            for i, name in enumerate(schema.names):
                sheet.write_string(0, i, name, bold)
            return sheet

        sheet, line = new_sheet(), 0
        for row in (row for batch in batches for row in batch.to_pylist()):
            sheet, line = (sheet, line + 1) if line + 1 < _SHEET_ROWS else (new_sheet(), 1)
            marked = marks(row) if marks else ()
            for i, (name, value) in enumerate(row.items()):
                cell = value if _excel_holds(value) else to_text(value)
                style = formats[type(cell) if isinstance(cell, date) else None, name in marked]
                if isinstance(cell, str) and len(cell) > _CELL_CHARACTERS:
                    raise DataError(f"Column {name!r} holds text too long for a workbook's cell. Use .csv or .parquet.")
                (sheet.write_string if isinstance(cell, str) else sheet.write)(line, i, cell, style)


def _excel_holds(value: Any) -> bool:
    """Whether a cell of the value's own type would keep all of it. If not, it is written as text."""
    if type(value) in (date, datetime):
        return value.year > 1900 and not getattr(value, "tzinfo", None) and not getattr(value, "microsecond", 0)
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        number = Decimal(str(value))
        return number.is_finite() and len("".join(map(str, number.as_tuple().digits)).strip("0")) <= _EXCEL_DIGITS
    return value is None or isinstance(value, bool)
