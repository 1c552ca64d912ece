"""Values as Kafka Connect's JSON converter writes them, and the types that its schemas give them."""

import base64
import hashlib
import json
import uuid
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import partial
from typing import Any

from dwtools.core import types
from dwtools.core.types import Kind, Type
from dwtools.dialects.values import to_text

Decode = Callable[[Any], Any]  # from JSON to a value that `text_of` spells exactly. Never given NULL.

EPOCH = datetime(1970, 1, 1)
# The numbers that stand for infinity. They are milliseconds, which a snapshot and the stream each pass on in their way.
_INFINITIES = {9223372036825200000: "infinity", -9223372036832400000: "-infinity"}
_INFINITIES |= {ticks // 1000: text for ticks, text in _INFINITIES.items()}
_INFINITE_DAYS = {-622191234: "infinity", -2147472692: "infinity", -625821272: "-infinity", -2147472691: "-infinity"}
_PLAIN = {
    **dict.fromkeys(("int8", "int16", "int32", "int64"), types.INTEGER),
    **dict.fromkeys(("float", "float32"), types.REAL),
    **dict.fromkeys(("double", "float64"), types.FLOAT),
    "boolean": types.BOOLEAN,
}

# What stands for a value that the source's log did not hold, in the form that suits each type of column.
_MARK = "__debezium_unavailable_value"
_BYTES = _MARK.encode()
_MARKS = {_MARK, _BYTES.hex(), base64.b64encode(_BYTES).decode(), f'{{"{_MARK}":"{_MARK}"}}'}
_UUID = str(uuid.UUID(bytes=hashlib.md5(_BYTES, usedforsecurity=False).digest(), version=3))
_NESTED_MARKS = [*([mark] for mark in (*_MARKS, _UUID)), list(_BYTES), {_MARK: _MARK}]


def is_unavailable(value: Any) -> bool:
    """Return whether a value is Debezium's placeholder for one that the source's log did not hold."""
    if type(value) is str:
        return value in _MARKS
    if isinstance(value, dict) and "wkb" in value:  # a geometry
        return is_unavailable(value["wkb"])
    return isinstance(value, list | dict) and value in _NESTED_MARKS


def to_json(value: Any) -> str:
    """Return JSON in which numbers keep every digit."""
    with suppress(TypeError):
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{to_json(str(name))}:{to_json(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(to_json, value)) + "]"
    if isinstance(value, Decimal):
        return str(to_text(value))
    return to_json(base64.b64encode(value).decode() if isinstance(value, bytes | bytearray) else to_text(value))


def text_of(value: Any) -> str | None:
    return to_json(value) if isinstance(value, dict | list) else to_text(value)


def common_type(seen: Collection[Type]) -> Type:
    """Return the type of a column whose events gave it these. A value that does not fit is held, like any other."""
    known = sorted(set(seen) - {types.UNKNOWN}, key=str)
    widest: Type | None = types.UNKNOWN
    for type in known:
        widest = widest and types.widen(widest, type)
    if widest:
        return widest
    kinds = {type.kind for type in known}
    if kinds <= types.NUMBERS:
        return types.FLOAT if Kind.FLOAT in kinds and Kind.DECIMAL not in kinds else types.DECIMAL
    return types.TIMESTAMPTZ if kinds <= types.DATES else types.TEXT


def reader_of(schema: Mapping[str, Any]) -> tuple[Type, Decode]:
    """Return a field's type, and how to decode its values. Arrays, maps and structs become JSON text."""
    name = schema.get("name")
    kind = schema["type"]
    if name == "org.apache.kafka.connect.data.Decimal":
        given = schema["parameters"]
        scale = int(given["scale"])
        return types.decimal(int(given.get("connect.decimal.precision", 0)), scale), partial(_decimal, scale=scale)
    if name in _LOGICAL:
        return _LOGICAL[name]
    if kind == "bytes":
        return types.BINARY, _bytes
    if kind == "array":
        item = reader_of(schema["items"])[1]
        return types.TEXT, lambda values: [v if v is None else item(v) for v in _checked(values, list)]
    if kind == "struct":
        parts = {part["field"]: reader_of(part)[1] for part in schema["fields"]}
        return types.TEXT, lambda values: {k: v if v is None else parts[k](v) for k, v in values.items()}
    return _PLAIN.get(kind, types.TEXT), as_it_is


def as_it_is(value: Any) -> Any:
    return value


def _checked(value: Any, expected: type) -> Any:
    if type(value) is not expected:
        raise TypeError
    return value


def _bytes(value: str) -> bytes:
    return base64.b64decode(value, validate=True)


def _decimal(value: Any, scale: int) -> Any:
    if not isinstance(value, str):  # decimal.format=NUMERIC
        return value
    if not (data := _bytes(value)):
        raise ValueError
    return Decimal(f"{int.from_bytes(data, signed=True)}E{-scale}")  # arithmetic would round to 28 digits


# A date or time out of range is spelled so that nothing can take it for a number, or for another date.


def _date(days: int) -> str:
    if days in _INFINITE_DAYS:
        return _INFINITE_DAYS[days]
    try:
        return (date(1970, 1, 1) + timedelta(_checked(days, int))).isoformat()
    except OverflowError:
        return f"{days} days from 1970-01-01"


def _fraction(ticks: int, digits: int) -> str:
    return f".{ticks:0{digits}}".rstrip("0").rstrip(".")


def clock_of(ticks: int, digits: int) -> str:
    """Return HH:MM:SS and any fraction, for a number of ticks of which 10**digits make a second."""
    seconds, rest = divmod(abs(_checked(ticks, int)), 10**digits)
    clock = f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    return f"{'-' if ticks < 0 else ''}{clock}{_fraction(rest, digits)}"


def _timestamp(ticks: int, digits: int) -> str:
    if ticks in _INFINITIES:
        return _INFINITIES[ticks]
    seconds, rest = divmod(_checked(ticks, int), 10**digits)
    try:
        return f"{EPOCH + timedelta(seconds=seconds)}{_fraction(rest, digits)}"
    except OverflowError:
        return f"{ticks}e-{digits} seconds from 1970-01-01"


def _without_zone(text: str) -> str:
    return text.removesuffix("Z")


_LOGICAL: dict[Any, tuple[Type, Decode]] = {
    "org.apache.kafka.connect.data.Date": (types.DATE, _date),
    "org.apache.kafka.connect.data.Time": (types.TIME, partial(clock_of, digits=3)),
    "org.apache.kafka.connect.data.Timestamp": (types.TIMESTAMP, partial(_timestamp, digits=3)),
    "io.debezium.data.VariableScaleDecimal": (types.DECIMAL, lambda v: _decimal(v["value"], _checked(v["scale"], int))),
    "io.debezium.time.Date": (types.DATE, _date),
    "io.debezium.time.Time": (types.TIME, partial(clock_of, digits=3)),
    "io.debezium.time.MicroTime": (types.TIME, partial(clock_of, digits=6)),
    "io.debezium.time.NanoTime": (types.TIME, partial(clock_of, digits=9)),
    "io.debezium.time.Timestamp": (types.TIMESTAMP, partial(_timestamp, digits=3)),
    "io.debezium.time.MicroTimestamp": (types.TIMESTAMP, partial(_timestamp, digits=6)),
    "io.debezium.time.NanoTimestamp": (types.TIMESTAMP, partial(_timestamp, digits=9)),
    "io.debezium.time.ZonedTimestamp": (types.TIMESTAMPTZ, as_it_is),
    "io.debezium.time.IsoDate": (types.DATE, _without_zone),
    "io.debezium.time.IsoTime": (types.TIME, _without_zone),
    "io.debezium.time.IsoTimestamp": (types.TIMESTAMP, _without_zone),
}
