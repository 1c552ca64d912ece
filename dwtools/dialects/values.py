"""Turning Python values, as drivers and data frames give them, into the two parts of `Raw`."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from types import NoneType
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dwtools.core import types
from dwtools.core.types import Column, Kind, Type
from dwtools.dialects.encodings import UNDECODED

_CARRIERS: dict[Kind, tuple[type, pa.DataType]] = {
    Kind.BOOLEAN: (bool, pa.bool_()),
    Kind.INTEGER: (int, pa.int64()),
    Kind.FLOAT: (float, pa.float64()),
    Kind.TEXT: (str, pa.large_string()),
    Kind.BINARY: (bytes, pa.large_binary()),
    Kind.DATE: (date, pa.date32()),
    Kind.TIME: (time, pa.time64("us")),
    Kind.TIMESTAMP: (datetime, pa.timestamp("us")),
    Kind.TIMESTAMPTZ: (datetime, pa.timestamp("us", "UTC")),
}


def _carrier(type: Type) -> tuple[type, pa.DataType]:
    """Return the Python class and the Arrow type that carry values of a logical type."""
    if type.kind is Kind.DECIMAL and type.precision:
        return Decimal, pa.decimal128(type.precision, type.scale)
    if type == types.REAL:
        return float, pa.float32()
    return _CARRIERS.get(type.kind, (NoneType, pa.large_string()))


def raw_schema(columns: Sequence[Column]) -> pa.Schema:
    """Return the Arrow schema with a typed part and a text part for each column."""
    fields = []
    for i, column in enumerate(columns):
        _, arrow = _carrier(column.type)
        fields += [(f"v{i}", arrow), (f"t{i}", pa.large_string())]
    return pa.schema(fields)


def raw_batch(rows: Sequence[Sequence[Any]], columns: Sequence[Column], schema: pa.Schema) -> pa.RecordBatch:
    """Return a driver's rows as a batch of `raw_schema`."""
    parts: list[pa.Array] = []
    for values, column in zip(zip(*rows, strict=True), columns, strict=True):
        parts += _split(_unpadded(values, column), column.type)
    return pa.record_batch(parts, schema)


def _unpadded(values: Sequence[Any], column: Column) -> Sequence[Any]:
    """Strip a CHAR's padding. That is not done in SQL, where Oracle would make NULL of a CHAR that is all spaces."""
    if not (column.limit and column.limit.padded):
        return values
    return [value.rstrip(" ") if isinstance(value, str) else value for value in values]


def _split(values: Sequence[Any], logical: Type) -> tuple[pa.Array, pa.Array]:
    """Return one column's typed part and text part. If any value is not of its type, all go as text."""
    python, arrow = _carrier(logical)
    if set(map(type, values)) <= {python, NoneType}:
        with suppress(OverflowError, pa.ArrowInvalid, pa.ArrowTypeError):
            typed = pa.array(values, arrow)
            if python is not str or not pc.any(pc.starts_with(typed, UNDECODED)).as_py():
                return typed, pa.nulls(len(values), pa.large_string())
    if python is datetime and logical.kind is Kind.TIMESTAMPTZ:
        values = [f"{v}+00:00" if type(v) is datetime and v.tzinfo is None else v for v in values]
    return pa.nulls(len(values), arrow), pa.array(map(to_text, values), pa.large_string(), size=len(values))


def rows_of(data: pa.Table | pa.RecordBatch) -> list[tuple[Any, ...]]:
    return list(zip(*(column.to_pylist() for column in data.columns), strict=True))


def to_text(value: Any) -> str | None:
    """Return a value as text, losing nothing of it."""
    match value:
        case None | str():
            return value
        case bool():
            return "true" if value else "false"
        case Decimal():
            return format(value, "f") if abs(value.adjusted()) < 1000 else str(value)
        case bytes() | bytearray() | memoryview():
            return "\\x" + value.hex()
        case timedelta():
            hours, rest = divmod(abs(value), timedelta(hours=1))
            return f"{'-' if value.days < 0 else ''}{hours:02}{str(rest)[1:]}"
        case dict() | list():
            return json.dumps(value, ensure_ascii=False, default=to_text, separators=(",", ":"))
    return str(value)


def type_of(values: Iterable[Any]) -> Type:
    """Return the type that a sample of values suggests, where nothing declares one."""
    found = {
        types.TIMESTAMPTZ if isinstance(v, datetime) and v.tzinfo else _BY_CLASS.get(type(v), types.TEXT)
        for v in values
        if v is not None
    }
    if not found:
        return types.UNKNOWN
    if len(found) == 1:
        return found.pop()
    if found <= {types.INTEGER, types.FLOAT, types.DECIMAL}:
        return types.DECIMAL if types.DECIMAL in found else types.FLOAT
    return types.TIMESTAMP if found == {types.DATE, types.TIMESTAMP} else types.TEXT


_BY_CLASS = {
    bool: types.BOOLEAN,
    int: types.INTEGER,
    float: types.FLOAT,
    Decimal: types.DECIMAL,
    bytes: types.BINARY,
    date: types.DATE,
    time: types.TIME,
    datetime: types.TIMESTAMP,
}
