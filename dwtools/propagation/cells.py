"""The formats that keep types: Excel and Parquet. `tables/export.py` writes them, once every value is known to fit."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
from sqlalchemy import func

from dwtools.core.errors import ConfigError, DataError
from dwtools.core.types import FLOAT, NUMBERS, REAL, TEXT, Kind
from dwtools.dialects import Expression, cast
from dwtools.propagation.charset import utf16_size
from dwtools.propagation.formatting import DIRECTIVE, TIMES, as_timestamp, booleans_of, digits, format_of, format_value
from dwtools.propagation.options import Layout
from dwtools.propagation.rows import Field, Rows
from dwtools.tables import export

_NARROW = {"int16": pa.int16(), "int32": pa.int32(), "timestamp_ms": pa.timestamp("ms")}
_AS_TEXT = "or declare the type text."
_USUAL = {Kind.DATE: "yyyy-mm-dd", Kind.TIME: "hh:mm:ss"}
_CODES = {"%Y": "yyyy", "%y": "yy", "%m": "mm", "%-m": "m", "%d": "dd", "%-d": "d", "%b": "mmm", "%B": "mmmm"}
_CODES |= {"%a": "ddd", "%A": "dddd", "%H": "hh", "%-H": "h", "%I": "hh", "%-I": "h", "%M": "mm", "%S": "ss"}
_CODES |= {"%p": "AM/PM", "%%": r"\%"}


def write_parquet(path: Path, rows: Rows, layout: Layout) -> None:
    values = [_parquet_value(rows, field, layout) for field in rows.fields]
    export.write_parquet(path, *_to_arrow(rows, values))


def _parquet_value(rows: Rows, field: Field, layout: Layout) -> Expression:
    """Return a column's values for Parquet, as text if it has a format, and add the rules of its type."""
    type = field.options.type
    is_time = field.type.kind in TIMES
    if booleans_of(field, layout) or type == "text" or (is_time and format_of(field, layout)):
        if type not in (None, "text"):
            raise rows.mistake(field, f"has a format, which makes it text, and the type {type}. Leave one out.")
        return format_value(rows, field, layout)
    if field.options.decimals is not None:
        raise rows.mistake(field, "has decimals=. In Parquet, declare a type such as decimal(9,2), or text.")
    if type == "timestamp_ms":
        is_finer = field.value != func.date_trunc("millisecond", field.value)
        rows.refuse(field, is_finer, "the value has microseconds. Cut them in a query, or declare timestamp.")
    elif type in _NARROW:
        half = 2 ** (_NARROW[type].bit_width - 1)
        rows.refuse(field, ~field.value.between(-half, half - 1), f"the value is beyond {type}. Declare integer.")
    return field.value


def write_workbook(path: Path, rows: Rows, layout: Layout) -> None:
    if layout.sheet is not None and not re.fullmatch(r"(?!')[^\[\]:*?/\\\x00-\x1f]{1,31}(?<!')", layout.sheet):
        raise ConfigError(
            f"{rows.file}: a sheet's name has 1 to 31 characters, and none of []:*?/\\. Change sheet=.", option="sheet"
        )
    room = export.SHEET_ROWS - 1 if layout.header else export.SHEET_ROWS
    count = rows.workspace.count(rows.table)
    if count > room:
        raise DataError(
            f"{rows.file} was not written, since a sheet holds {room:,} rows and there are {count:,}. "
            "Split them with queries, or choose another format."
        )
    values, number_formats = zip(*(_cell(rows, field, layout) for field in rows.fields), strict=True)
    sheet = export.Sheet(layout.sheet, bool(layout.header), number_formats)
    export.write_workbook(path, *_to_arrow(rows, values), sheet=sheet)


def _cell(rows: Rows, field: Field, layout: Layout) -> tuple[Expression, str]:
    """Return a column's values for Excel, and the number format that shows them."""
    kind = field.type.kind
    is_text = field.options.type == "text" or booleans_of(field, layout)
    if kind is Kind.BOOLEAN and not is_text:
        return field.value, "General"
    if kind in NUMBERS and not is_text:
        return _number_cell(rows, field)
    text = format_value(rows, field, layout)  # of a date too, since that adds the rules of its format
    if kind in TIMES and not is_text:
        return _time_cell(rows, field, layout)
    problem = f"the text has more than a cell's {export.CELL_CHARACTERS:,} characters."
    rows.refuse(field, utf16_size(text) > export.CELL_CHARACTERS, f"{problem} Shorten it in a query.")
    return text, "@"  # so that it stays text when someone edits the cell


def _number_cell(rows: Rows, field: Field) -> tuple[Expression, str]:
    is_float = field.type.kind is Kind.FLOAT
    is_long = func.length(func.trim(func.replace(digits(rows, field), ".", ""), "-0")) > export.EXCEL_DIGITS
    problem = f"the value has more than a cell's {export.EXCEL_DIGITS} digits."
    rows.refuse(field, is_long, f"{problem} Round it in a query, {_AS_TEXT}")
    if is_float:
        is_beyond = func.isfinite(field.value) & (field.value != 0) & ~func.abs(field.value).between(1e-307, 9e307)
        rows.refuse(field, is_beyond, f"the value is beyond a cell's range. Correct it, {_AS_TEXT}")
    value = cast(cast(field.value, TEXT), FLOAT) if field.type == REAL else field.value  # or 0.1 gains digits
    if is_float and field.options.decimals is None:
        return value, "General"
    places = field.type.scale if field.options.decimals is None else field.options.decimals
    return value, f"0.{'0' * min(places, 30)}".rstrip(".")


def _time_cell(rows: Rows, field: Field, layout: Layout) -> tuple[Expression, str]:
    kind = field.type.kind
    timestamp = as_timestamp(field)
    if kind is not Kind.TIME:
        rows.refuse(field, func.year(timestamp) <= 1900, f"the date is before 1901. Correct it, {_AS_TEXT}")
    is_finer = timestamp != func.date_trunc("second", timestamp)
    rows.refuse(field, is_finer, f"the value has a fraction of a second. Cut it in a query, {_AS_TEXT}")
    value = timestamp if kind is Kind.TIMESTAMPTZ else field.value
    if format := format_of(field, layout):
        return value, _excel_format(rows, field, format)
    return value, _USUAL.get(kind, "yyyy-mm-dd hh:mm:ss")


def _excel_format(rows: Rows, field: Field, format: str) -> str:
    """Return a `strftime` format as Excel writes it."""
    parts = DIRECTIVE.split(format)  # literal text and directives, in turns
    if lacking := set(parts[1::2]) - _CODES.keys():
        raise rows.mistake(field, f"has a format with {min(lacking)}, which a date cell lacks. Change it, {_AS_TEXT}")
    return "".join(_CODES[part] if i % 2 else re.sub("(.)", r"\\\1", part) for i, part in enumerate(parts))


def _to_arrow(rows: Rows, values: Sequence[Expression]) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """Return the file's schema, and the values in batches of that schema."""
    types = rows.workspace.schema(rows.select(values)).types
    schema = pa.schema(
        (field.name, _NARROW.get(str(field.options.type), type)) for field, type in zip(rows.fields, types, strict=True)
    )
    return schema, (batch.rename_columns(schema.names).cast(schema) for batch in rows.batches(values))
