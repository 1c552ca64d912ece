"""Trino's types and literals."""

import math
import re
from datetime import UTC, date, datetime, time
from decimal import Decimal

from dwtools.core import types
from dwtools.core.types import Column, Kind, Limit, Type, integer_limit

_SPELLINGS = {
    types.UNKNOWN: "varchar",
    types.TEXT: "varchar",
    types.BOOLEAN: "boolean",
    types.INTEGER: "bigint",
    types.REAL: "real",
    types.FLOAT: "double",
    types.BINARY: "varbinary",
    types.DATE: "date",
    types.TIME: "time(6)",
    types.TIMESTAMP: "timestamp(6)",
    types.TIMESTAMPTZ: "timestamp(6) with time zone",
}
_TYPES = {name: type for type, name in _SPELLINGS.items()} | {"unknown": types.UNKNOWN}
_INTEGER_BITS = {"tinyint": 8, "smallint": 16, "integer": 32}


def spell(type: Type) -> str:
    if type.kind is Kind.DECIMAL:
        return f"decimal({type.precision or types.MAX_DIGITS},{type.scale})"
    return _SPELLINGS[type]


def column_of(name: str, spelling: str, nullable: bool = True) -> Column:
    """Return the column that has this Trino type.

    `native` is set where it has no logical type, and is read as text, or where it has over six digits of seconds.
    """
    if spelling in _TYPES:
        return Column(name, _TYPES[spelling], nullable)
    if spelling in _INTEGER_BITS:
        return Column(name, types.INTEGER, nullable, integer_limit(_INTEGER_BITS[spelling]))
    if sized := re.fullmatch(r"decimal\((\d+), ?(\d+)\)", spelling):
        return Column(name, types.decimal(int(sized[1]), int(sized[2])), nullable)
    if sized := re.fullmatch(r"(var)?char\((\d+)\)", spelling):
        return Column(name, types.TEXT, nullable, Limit(length=int(sized[2]), padded=not sized[1]))
    sized = re.search(r"\((\d+)\)", spelling)
    time_type = _TYPES.get(spelling.replace(sized[0], "(6)")) if sized else None
    if sized is None or time_type is None:
        return Column(name, types.TEXT, nullable, native=spelling)
    digits = int(sized[1])
    if digits < 6:
        return Column(name, time_type, nullable, Limit(second_digits=digits))
    return Column(name, time_type, nullable, native=spelling)


def literal(value: object) -> str:
    """Return a value as exact SQL. Trino has no escapes in text but the doubled quote."""
    match value:
        case None:
            return "NULL"
        case bool():
            return str(value).upper()
        case int() if abs(value) < 2**63:
            return str(value)
        case int() | Decimal():
            return f"DECIMAL '{Decimal(value):f}'"
        case float() if math.isfinite(value):
            return f"DOUBLE '{value!r}'"
        case float() if math.isnan(value):
            return "nan()"
        case float():
            return "infinity()" if value > 0 else "(-infinity())"
        case datetime() if value.tzinfo:
            return f"TIMESTAMP '{value.astimezone(UTC).replace(tzinfo=None).isoformat(' ', 'microseconds')} UTC'"
        case datetime():
            return f"TIMESTAMP '{value.isoformat(' ', 'microseconds')}'"
        case date():
            return f"DATE '{value.isoformat()}'"
        case time():
            return f"TIME '{value.isoformat('microseconds')}'"
        case bytes():
            return f"X'{value.hex()}'"
        case str():
            return "'" + value.replace("'", "''") + "'"
    raise TypeError(f"No SQL literal for {type(value).__name__}")
