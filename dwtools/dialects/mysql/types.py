"""The logical types and limits of the columns of MariaDB and MySQL."""

import re
from dataclasses import replace

from dwtools.core import types
from dwtools.core.types import Column, Limit, Type, integer_limit

# TIMESTAMP ends in 2038 and BOOLEAN is only a small integer, so a comment says what such a column of ours holds.
_MARKED = {"dwtools: UTC": types.TIMESTAMPTZ, "dwtools: boolean": types.BOOLEAN}
_INTEGER_BITS = {"tinyint": 8, "smallint": 16, "mediumint": 24, "int": 32}
_TIMES = {"datetime": types.TIMESTAMP, "timestamp": types.TIMESTAMPTZ, "time": types.TIME}
_TEXT_LENGTHS = {"tinytext": 63, "text": 16_383}  # in characters of four bytes
_NULL_FIELD = 6
_FIELD_TYPES = {  # the protocol's codes for the columns of a result
    **dict.fromkeys((1, 2, 3, 9), "int"),
    **dict.fromkeys((0, 246), "decimal"),
    4: "float",
    5: "double",
    7: "timestamp",
    8: "bigint",
    10: "date",
    11: "time",
    12: "datetime",
    13: "year",
    16: "bit",
    245: "json",
}


def table_column(name: str, declared: str, nullable: bool, comment: str, charset: str | None) -> Column:
    """Return the column that a row of information_schema.columns describes."""
    if comment in _MARKED:
        return Column(name, _MARKED[comment], nullable)
    column = _column(name, declared, nullable)
    is_narrow = column.type == types.TEXT and charset not in (None, "utf8mb4") and column.limit != Limit()
    if is_narrow:
        return replace(column, limit=replace(column.limit or Limit(), charset=charset))
    return column


def query_column(name: str, code: int, charset: str) -> Column:
    """Return the column of a query's result that has this code in the protocol."""
    if code == _NULL_FIELD:
        return Column(name, types.UNKNOWN)
    declared = _FIELD_TYPES.get(code, "longblob" if charset == "binary" else "longtext")
    return _column(name, declared, True)


def _column(name: str, declared: str, nullable: bool) -> Column:
    base, size, scale = re.match(r"(\w+)(?:\((\d+)(?:,(\d+))?\))?", declared).groups()  # type: ignore[union-attr]
    type, limit = _number_type(base, size, scale, "unsigned" in declared) or _other_type(base, size)
    return Column(name, type, nullable, limit, native=base if base in ("bit", "float") else "")


def _number_type(base: str, size: str | None, scale: str | None, unsigned: bool) -> tuple[Type, Limit | None] | None:
    """Return a number's logical type and limit, or None for any other type."""
    if base == "bit":
        return types.INTEGER, integer_limit(int(size or 64), unsigned=True)
    if base == "bigint" and unsigned:
        return types.decimal(20, 0), Limit(values=(0, 2**64 - 1))
    if base == "bigint":
        return types.INTEGER, None
    if base in _INTEGER_BITS:
        return types.INTEGER, integer_limit(_INTEGER_BITS[base], unsigned)
    if base == "year":
        return types.INTEGER, Limit(values=(1901, 2155))
    if base == "decimal":
        type = types.decimal(int(size or 0), int(scale or 0))
        return type, None if type.precision else Limit()
    if base == "float":
        return types.REAL, Limit() if scale else None
    if base == "double":
        return types.FLOAT, Limit() if scale else None
    return None


def _other_type(base: str, size: str | None) -> tuple[Type, Limit | None]:
    if base == "date":
        return types.DATE, None
    if base in _TIMES:
        return _TIMES[base], None if size == "6" else Limit(second_digits=int(size or 0))
    if re.search("blob|binary|geom|point|linestring|polygon", base):
        return types.BINARY, Limit(length=int(size), padded=base == "binary") if size else None
    if not re.search("char|text", base):  # ENUM, SET, JSON, UUID and the like reformat what they are given
        return types.TEXT, Limit()
    length = int(size) if size and "char" in base else _TEXT_LENGTHS.get(base)
    return types.TEXT, Limit(length=length, padded=base == "char") if length else None
