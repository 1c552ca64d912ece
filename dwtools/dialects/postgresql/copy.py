"""Arrow batches in the two formats of PostgreSQL's COPY.

The server takes the binary one in about half the time, but only for a column of exactly the type that was sent.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

BINARY_START = b"PGCOPY\n\xff\r\n\0" + bytes(8)
BINARY_END = b"\xff\xff"
_TAKEN_BY = {  # the object ids of column types
    pa.bool_(): (16,),
    pa.int64(): (20,),
    pa.string(): (25, 1042, 1043),
    pa.date32(): (1082,),
    pa.timestamp("us"): (1114,),
    pa.timestamp("us", "UTC"): (1184,),
}
_NUMERIC = 1700
_EPOCH_DAYS = 10_957  # the server counts from the year 2000
_DAY = 86_400 * 10**6
_NEGATIVE = 0x4000
_NULL = pa.scalar(b"\xff\xff\xff\xff")


def as_csv(batch: pa.RecordBatch) -> memoryview:
    """Return a batch as CSV. Arrow's is COPY's own: text is always quoted, and NULL is an unquoted empty field."""
    sink = pa.BufferOutputStream()
    pyarrow.csv.write_csv(batch, sink, pyarrow.csv.WriteOptions(include_header=False))
    return memoryview(sink.getvalue()).cast("B")


def takes_binary(oid: int, given: pa.DataType) -> bool:
    """Return whether a column of the type `oid` takes what `as_binary` writes for this Arrow type."""
    if pa.types.is_decimal128(given):
        return oid == _NUMERIC and given.precision <= 18
    return oid in _TAKEN_BY.get(given, ())


def as_binary(batch: pa.RecordBatch) -> memoryview:
    """Return a batch in the binary format. Each row is its count of fields, then each field's length and bytes."""
    parts = [pa.scalar(batch.num_columns.to_bytes(2))]
    for values in batch.columns:
        if pa.types.is_string(values.type):
            lengths = pc.binary_length(values).fill_null(-1).to_numpy()
            parts += [_packed([(">i4", lengths)], len(values)), values.view(pa.binary()).fill_null(b"")]
        else:
            numbers = _numbers(values)
            length = sum(np.dtype(form).itemsize for form, _ in numbers)
            field = _packed([(">i4", length), *numbers], len(values))
            parts.append(pc.if_else(values.is_valid(), field, _NULL) if values.null_count else field)
    rows = pc.binary_join_element_wise(*parts, b"")
    return memoryview(rows.buffers()[2]).cast("B")[: rows.total_values_length]


def _numbers(values: pa.Array) -> list[tuple[str, Any]]:
    """Return the integers that make up values of a fixed size, each with its layout. Those of a NULL mean nothing."""
    type = values.type
    if pa.types.is_boolean(type):
        return [("u1", values.fill_null(False).to_numpy(zero_copy_only=False))]
    words = np.frombuffer(values.buffers()[1], "i4" if pa.types.is_date32(type) else "i8")
    step = 2 if pa.types.is_decimal(type) else 1  # 18 digits fit in the lower half
    number = words[values.offset * step : (values.offset + len(values)) * step : step]
    if pa.types.is_date32(type):
        return [(">i4", number - _EPOCH_DAYS)]
    if pa.types.is_timestamp(type):
        return [(">i8", number - _EPOCH_DAYS * _DAY)]
    if pa.types.is_decimal(type):
        return _numeric(number, type.precision, type.scale)
    return [(">i8", number)]


def _numeric(unscaled: Any, precision: int, scale: int) -> list[tuple[str, Any]]:
    """Return a numeric's header and its digits, which are of base 10,000. The server drops zeros at their ends."""
    before = math.ceil((precision - scale) / 4)  # the digits on each side of the point
    after = math.ceil(scale / 4)
    size = np.abs(unscaled)
    digits = []
    for weight in range(before - 1, -after - 1, -1):
        place = scale + 4 * weight
        if place >= 0:
            digits.append(size // 10**place % 10**4)
        else:  # the last digit, which is filled up with zeros
            digits.append(size % 10 ** (4 + place) * 10**-place)
    sign = np.where(unscaled < 0, _NEGATIVE, 0)
    return [(">i2", part) for part in (before + after, before - 1, sign, scale, *digits)]


def _packed(numbers: Sequence[tuple[str, Any]], count: int) -> pa.Array:
    """Return `count` strings of bytes, each with one of every number in its layout."""
    records = np.empty(count, [(f"f{i}", form) for i, (form, _) in enumerate(numbers)])
    for i, (_, number) in enumerate(numbers):
        records[f"f{i}"] = number
    offsets = np.arange(count + 1, dtype="i4") * records.itemsize
    return pa.Array.from_buffers(pa.binary(), count, [None, pa.py_buffer(offsets), pa.py_buffer(records.view("u1"))])
