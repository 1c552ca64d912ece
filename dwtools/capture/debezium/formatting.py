"""Values as a plain read of their database spells them, so that a table of events equals its source.

It goes by each column's type in the database, which `column.propagate.source.type` puts in the schema.
"""

import base64
import json
import re
from collections.abc import Mapping
from decimal import Decimal
from functools import partial
from typing import Any

import numpy as np

from dwtools.capture.debezium.connect import Decode, clock_of, reader_of, text_of
from dwtools.capture.debezium.settings import BINLOG, MYSQL, POSTGRESQL
from dwtools.core import types
from dwtools.core.types import Type

Schema = Mapping[str, Any]

_PARAMETER = "__debezium.source.column."
_DECIMALS = ("NUMERIC", "DECIMAL", "NUMBER")
_MONEY = ("MONEY", "SMALLMONEY")
_PADDED = ("BPCHAR", "CHAR", "NCHAR")
_SHAPES = ("BOX", "CIRCLE", "LINE", "LSEG", "PATH", "POLYGON")
_NOT_NUMBERS = {"NAN": "NaN", "POSITIVE_INFINITY": "Infinity", "NEGATIVE_INFINITY": "-Infinity"}
_INTERVAL = re.compile(r"P(-?\d+)Y(-?\d+)M(-?\d+)DT(-?\d+)H(-?\d+)M(-?[\d.]+)S")
_IN_JSON = re.compile(r'("(?:[^"\\]|\\.)*")|([,:])\s*')
_NEEDS_QUOTES = re.compile(r'\A\Z|\ANULL\Z|[{},"\\ \t\n\r\v\f]', re.IGNORECASE)
_PARTS_LOST = {"TIMETZ": "its offset from UTC", "_TIMETZ": "its offsets from UTC", "VARBIT": "its leading zeros"}


class LostValueError(Exception):
    """What the connector sent cannot be told from what it sends for a value that it could not read."""


def source_type(column: Schema, connector: str | None) -> str:
    """Return the name of a column's type in its database, or "" if the schema does not give it."""
    native = str(_parameter(column, "type") or "").upper()
    return _base_type(column, native) if native and connector == POSTGRESQL else native


def _base_type(column: Schema, native: str) -> str:
    """Return the type that a domain is over, where the rest of the schema tells. `native` is the domain's own name."""
    name = column.get("name")
    if name == "io.debezium.time.ZonedTime":
        return "TIMETZ"
    if column["type"] == "array" and column["items"].get("name") == "io.debezium.time.ZonedTime":
        return "_TIMETZ"
    if name == "io.debezium.data.Bits" and native != "BIT":
        return "VARBIT"
    if name == "io.debezium.data.geometry.Point":
        return "POINT"
    if column["type"] == "string" and not name and int(_parameter(column, "scale") or 0) and native != "MONEY":
        return "NUMERIC"
    return native


def _is_decimal(native: str, connector: str | None) -> bool:
    """Return whether a type is a decimal.

    MySQL adds words such as UNSIGNED. In PostgreSQL any longer name is a user's own type.
    """
    if connector == POSTGRESQL:
        return native in ("NUMERIC", "DECIMAL")
    return native.partition(" ")[0] in _DECIMALS


def _parameter(column: Schema, name: str) -> Any:
    return (column.get("parameters") or {}).get(_PARAMETER + name)


def part_lost(column: Schema, connector: str | None) -> str | None:
    """Return what the connector leaves out of a column's values, whatever its settings are."""
    return _PARTS_LOST.get(source_type(column, connector)) if connector == POSTGRESQL else None


def doubtful_length(column: Schema, connector: str | None) -> int | None:
    """Return the length of a text column that may be a domain over either CHAR or VARCHAR.

    A value of that length which ends in a space may be padded, or not.
    """
    is_text = connector == POSTGRESQL and column["type"] == "string" and not column.get("name")
    if not is_text or source_type(column, connector) in ("VARCHAR", *_PADDED):
        return None
    return int(_parameter(column, "length") or 0)


def lossy_setting(column: Schema, connector: str) -> str | None:
    """Return the setting that, as a column's schema proves, lost information when the event was written."""
    native = source_type(column, connector)
    name = column.get("name") or ""
    if not native:
        return "column.propagate.source.type"
    is_decimal = _is_decimal(native, connector) or native in _MONEY
    if is_decimal and (column["type"] == "double" or (connector == POSTGRESQL and column["type"] != "string")):
        return "decimal.handling.mode"
    if name == "io.debezium.time.MicroDuration":
        return "interval.handling.mode"
    if name.startswith("org.apache.kafka.connect.data.Time"):
        return "time.precision.mode"
    if native.startswith("BIGINT UNSIGNED") and column["type"] == "int64":
        return "bigint.unsigned.handling.mode"
    return None


def column_reader(column: Schema, connector: str | None) -> tuple[Type, Decode]:
    """Return a column's type, and how to decode its values."""
    native = source_type(column, connector)
    if column["type"] == "string" and _is_decimal(native, connector):
        scale = _parameter(column, "scale")
        precision = None if scale is None else int(_parameter(column, "length") or 0)
        return types.decimal(precision, int(scale or 0)), _decimal
    if column["type"] == "string" and native in _MONEY:
        return types.DECIMAL, _decimal
    if column["type"] == "string" and native in _PADDED:
        return types.TEXT, _unpadded
    if native and connector == POSTGRESQL and (formatter := _postgresql_formatter(column, native)):
        return types.TEXT, formatter
    if native and connector in BINLOG:
        if column["type"] == "boolean":
            return types.INTEGER, int
        if native == "BIT":
            return types.INTEGER, _bits_as_number
        if native == "JSON" and connector == MYSQL:
            return types.TEXT, _spaced_json
    return reader_of(column)


def _postgresql_formatter(column: Schema, native: str) -> Decode | None:
    """Return how to format a value that a plain read takes as the server's own text, if it is not sent as that."""
    name = column.get("name") or ""
    if name.endswith("Vector") and column["type"] == "array":
        return _vector
    if column["type"] == "array":
        return partial(_array, formatter=_element_formatter(column["items"], native.removeprefix("_")))
    if native in ("BIT", "VARBIT"):
        return partial(_bits, length=int(_parameter(column, "length")) if native == "BIT" else 1)
    if name == "io.debezium.time.Interval":
        return _interval
    if name == "io.debezium.time.ZonedTime":
        return _in_utc
    if native == "HSTORE":
        return _hstore
    if native == "POINT":
        return _point
    if name in ("io.debezium.data.geometry.Geometry", "io.debezium.data.geometry.Geography") and native not in _SHAPES:
        return _geometry
    if column["type"] == "bytes" and not name and _parameter(column, "length") and native != "BYTEA":
        return _shape if native in _SHAPES else _unknown
    return None


def _element_formatter(items: Schema, native: str) -> Decode:
    if items["type"] == "boolean":
        return lambda value: "t" if value else "f"
    if items["type"] in ("double", "float"):
        return partial(_float, is_short=items["type"] == "float")
    if items.get("name") in ("io.debezium.time.ZonedTime", "io.debezium.time.ZonedTimestamp"):
        return _in_utc
    if native == "NUMERIC":
        return _decimal
    if native != "BYTEA" and (formatter := _postgresql_formatter(items, native)):
        return formatter
    decode = reader_of(items)[1]
    return lambda value: text_of(decode(value))


def _array(values: list[Any], formatter: Decode) -> str:
    if values and all(value is None for value in values):
        raise LostValueError("is an array of NULLs, which is also what Debezium sends for one of several dimensions")
    return "{" + ",".join("NULL" if value is None else _element(formatter(value)) for value in values) + "}"


def _element(text: str) -> str:
    return _quoted(text) if _NEEDS_QUOTES.search(text) else text


def _quoted(text: str) -> str:
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    return f'"{escaped}"'


def _decimal(text: str) -> str:
    return _NOT_NUMBERS.get(text, text)


def _unpadded(text: str) -> str:
    return text.rstrip(" ")


def _float(value: Any, is_short: bool = False) -> str:
    """Return the fewest digits that read back as the number, with an exponent if it is very large or small."""
    if value in ("NaN", "Infinity", "-Infinity"):
        return str(value)
    number = np.float32(value) if is_short else np.float64(value)
    scientific = np.format_float_scientific(number, trim="-")
    exponent = int(scientific.partition("e")[2])
    if -4 <= exponent < (6 if is_short else 15):
        return np.format_float_positional(number, trim="-")
    return scientific


def _bits_as_number(value: str) -> int:
    return int.from_bytes(base64.b64decode(value, validate=True), "little")


def _bits(value: str | bool, length: int) -> str:
    number = int(value) if isinstance(value, bool) else _bits_as_number(value)
    return f"{number:0{length}b}"


def _in_utc(text: str) -> str:
    if not text.endswith("Z"):  # infinity
        return text
    moment = text.removesuffix("Z").replace("T", " ")
    if "." in moment:
        moment = moment.rstrip("0").rstrip(".")
    return f"{moment}+00"


def _interval(text: str) -> str:
    """Return an interval in the style `postgres`, where a part that follows a negative one shows its plus sign."""
    parts = _INTERVAL.fullmatch(text)
    if parts is None:
        raise ValueError
    years, months, days, hours, minutes = map(int, parts.groups()[:5])
    microseconds = (hours * 60 + minutes) * 60 * 10**6 + round(Decimal(parts[6]) * 10**6)
    words = []
    plus = ""
    for count, unit in ((years, "year"), (months, "mon"), (days, "day")):
        if count:
            words.append(f"{plus if count > 0 else ''}{count} {unit}{'' if count == 1 else 's'}")
            plus = "+" if count < 0 else ""
    if microseconds or not words:
        words.append((plus if microseconds > 0 else "") + clock_of(microseconds, digits=6))
    return " ".join(words)


def _hstore(value: str | dict[str, str | None]) -> str:
    """Return the pairs in the server's order, which has short keys first."""
    pairs = json.loads(value) if isinstance(value, str) else value
    formatted = []
    for name in sorted(pairs, key=lambda name: (len(name.encode()), name.encode())):
        text = pairs[name]
        formatted.append(f"{_quoted(name)}=>{'NULL' if text is None else _quoted(text)}")
    return ", ".join(formatted)


def _point(value: Mapping[str, Any]) -> str:
    return f"({_float(value['x'])},{_float(value['y'])})"


def _geometry(value: Mapping[str, Any]) -> str:
    return base64.b64decode(value["wkb"], validate=True).hex().upper()


def _vector(values: list[Any]) -> str:
    return "[" + ",".join(_float(value, is_short=True) for value in values) + "]"


def _unknown(value: str) -> str:
    """Return the server's text for a type that the connector does not know, and sends as bytes."""
    return base64.b64decode(value, validate=True).decode()


def _shape(value: str) -> str:
    return re.sub(r"-?\d[\d.]*([eE][-+]?\d+)?", lambda number: _float(number[0]), _unknown(value))


def _spaced_json(text: str) -> str:
    """Return JSON with a space after each comma and colon. The server prints it so, and the connector does not."""
    return _IN_JSON.sub(lambda found: found[1] or f"{found[2]} ", text)
