"""Typed pieces of Trino SQL, from which the cluster's workspace builds its statements."""

from __future__ import annotations

import re
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from decimal import Decimal
from functools import reduce
from typing import Any

import pyarrow as pa

from dwtools.core import types
from dwtools.core.types import DATES, NUMBERS, Kind, Type
from dwtools.dialects.trino.types import literal, spell
from dwtools.dialects.workspace import NotPortableError


@dataclass(frozen=True)
class Nested:
    """A list, a row, or a map of text to text."""

    kind: str
    parts: tuple[TermType, ...] = ()


TermType = Type | Nested
MAP = Nested("map")
TEXTS = Nested("list", (types.TEXT,))
HUGE = Type(Kind.INTEGER, types.MAX_DIGITS)  # a sum of integers
_ARROW = {
    types.UNKNOWN: pa.int32(),
    types.BOOLEAN: pa.bool_(),
    types.INTEGER: pa.int64(),
    types.REAL: pa.float32(),
    types.FLOAT: pa.float64(),
    types.TEXT: pa.string(),
    types.BINARY: pa.binary(),
    types.DATE: pa.date32(),
    types.TIME: pa.time64("us"),
    types.TIMESTAMP: pa.timestamp("us"),
    types.TIMESTAMPTZ: pa.timestamp("us", "UTC"),
}


@dataclass(frozen=True)
class Term:
    """An expression that needs no brackets. An instant is a timestamp in UTC, so no session's zone can matter."""

    sql: str
    type: TermType
    constant: Any = None

    def __str__(self) -> str:
        return self.sql


NULL = Term("NULL", types.UNKNOWN)


def type_sql(type: TermType) -> str:
    """Return Trino's name for a term's type."""
    if not isinstance(type, Nested):
        return spell({types.TIMESTAMPTZ: types.TIMESTAMP, HUGE: types.decimal(38, 0)}.get(type, type))
    if type.kind == "list":
        return f"array({type_sql(type.parts[0])})"
    if not type.parts:
        return "map(varchar, varchar)"
    fields = ", ".join(f"f{i} {type_sql(part)}" for i, part in enumerate(type.parts))
    return f"row({fields})"


def arrow_type(type: TermType) -> pa.DataType:
    if isinstance(type, Type):
        return _ARROW.get(type) or pa.decimal128(type.precision, type.scale)
    if type.kind != "list":
        raise NotPortableError(f"a {type.kind} cannot be fetched from it")
    return pa.list_(arrow_type(type.parts[0]))


def type_of_arrow(type: pa.DataType) -> Type:
    """Return the type of an Arrow column that is sent to the cluster."""
    if pa.types.is_decimal(type):
        return types.decimal(type.precision, type.scale)
    for term_type, own in _ARROW.items():
        if own == {pa.large_string(): pa.string(), pa.int32(): pa.int64()}.get(type, type):
            return term_type
    raise NotPortableError(f"values of {type} cannot be sent to it")


def constant(value: Any) -> Term:
    match value:
        case None:
            return NULL
        case bool():
            return Term(literal(value), types.BOOLEAN, value)
        case int() if -(2**63) <= value < 2**63:
            return Term(f"BIGINT '{value}'", types.INTEGER, value)
        case int() | Decimal():
            whole, _, fraction = format(Decimal(value).copy_abs(), "f").partition(".")
            digits = max(len(whole.lstrip("0") + fraction), 1)
            type = types.decimal(digits, len(fraction))
            if type.precision:  # or else it has too many digits
                return Term(f"CAST('{Decimal(value):f}' AS {spell(type)})", type, value)
        case float():
            return Term(literal(value), types.FLOAT, value)
        case datetime() if value.tzinfo:
            return Term(literal(value.astimezone(UTC).replace(tzinfo=None)), types.TIMESTAMPTZ, value)
        case date():
            return Term(literal(value), types.TIMESTAMP if isinstance(value, datetime) else types.DATE, value)
        case time() | bytes():
            return Term(literal(value), types.TIME if isinstance(value, time) else types.BINARY, value)
        case str():
            return Term(f"VARCHAR {literal(value)}", types.TEXT, value)
    raise NotPortableError(f"it has no literal for this {value.__class__.__name__}")


def common(sorts: Iterable[TermType]) -> TermType:
    """Return the type in which values of these types are compared or mixed."""
    return reduce(_common, [types.UNKNOWN, *sorts])


def _common(one: TermType, other: TermType) -> TermType:
    if one == other or types.UNKNOWN in (one, other):
        return other if one == types.UNKNOWN else one
    if isinstance(one, Type) and isinstance(other, Type):
        kinds = {one.kind, other.kind}
        if kinds <= DATES:
            return types.TIMESTAMPTZ if Kind.TIMESTAMPTZ in kinds else types.TIMESTAMP
        if kinds <= NUMBERS and Kind.FLOAT in kinds:
            return types.FLOAT if types.FLOAT in (one, other) else types.REAL
        if kinds == {Kind.INTEGER}:
            return HUGE
        if kinds <= NUMBERS:
            scale = max(one.scale, other.scale)
            whole = max(t.precision - t.scale if t.precision else 19 for t in (one, other))
            return types.decimal(min(whole + scale, types.MAX_DIGITS), scale)
    raise NotPortableError(f"it does not mix values of {type_sql(one)} and {type_sql(other)}")


def let(value: object, body: Callable[[str], str]) -> str:
    """Return `body` of a value that is written, and worked out, only once."""
    sql = str(value)
    if re.fullmatch(r"[\w.]+", sql):
        return body(sql)
    name = f"v{zlib.crc32(sql.encode()):x}"
    return f"transform(ARRAY[{sql}], {name} -> {body(name)})[1]"
