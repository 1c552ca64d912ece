"""SQLAlchemy Core compiled for DuckDB, and DuckDB's types."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import date, datetime
from decimal import Decimal
from functools import cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func
from sqlalchemy.dialects.postgresql.base import PGCompiler, PGDialect, PGIdentifierPreparer

from dwtools.core import types
from dwtools.core.types import Column, Kind, Limit, Type, integer_limit
from dwtools.dialects.sql import Declared, Expression

_SPELLINGS = {
    types.UNKNOWN: "VARCHAR",
    types.TEXT: "VARCHAR",
    types.BOOLEAN: "BOOLEAN",
    types.INTEGER: "BIGINT",
    types.REAL: "FLOAT",
    types.FLOAT: "DOUBLE",
    types.BINARY: "BLOB",
    types.DATE: "DATE",
    types.TIME: "TIME",
    types.TIMESTAMP: "TIMESTAMP",
    types.TIMESTAMPTZ: "TIMESTAMP WITH TIME ZONE",
}
_TYPES: dict[str, tuple[Type, Limit | None]] = {name: (type, None) for type, name in _SPELLINGS.items()} | {
    "TINYINT": (types.INTEGER, integer_limit(8)),
    "SMALLINT": (types.INTEGER, integer_limit(16)),
    "INTEGER": (types.INTEGER, integer_limit(32)),
    "UTINYINT": (types.INTEGER, integer_limit(8, unsigned=True)),
    "USMALLINT": (types.INTEGER, integer_limit(16, unsigned=True)),
    "UINTEGER": (types.INTEGER, integer_limit(32, unsigned=True)),
    "UBIGINT": (types.decimal(20, 0), Limit(values=(0, 2**64 - 1))),
    "HUGEINT": (types.decimal(38, 0), None),
    "UHUGEINT": (types.decimal(38, 0), None),
    "TIMESTAMP_S": (types.TIMESTAMP, Limit(second_digits=0)),
    "TIMESTAMP_MS": (types.TIMESTAMP, Limit(second_digits=3)),
    "TIMESTAMP_NS": (types.TIMESTAMP, None),
    "TIMESTAMPTZ_NS": (types.TIMESTAMPTZ, None),
    "TIME_NS": (types.TIME, None),
    '"NULL"': (types.UNKNOWN, None),
}
_RANGES = {
    Kind.DATE: ("0001-01-01", "9999-12-31"),
    Kind.TIME: ("00:00:00", "23:59:59.999999"),
    Kind.TIMESTAMP: ("0001-01-01", "9999-12-31 23:59:59.999999"),
    Kind.TIMESTAMPTZ: ("0001-01-01 00:00:00+00", "9999-12-31 23:59:59.999999+00"),
}


def spell(type: Type) -> str:
    """Return DuckDB's name for a logical type."""
    if type.kind is Kind.DECIMAL:
        return f"DECIMAL({type.precision or types.MAX_DIGITS},{type.scale})"
    return _SPELLINGS[type]


def column_of(name: str, spelling: str, nullable: bool = True) -> Column:
    """Return the column that has this DuckDB type. One with no logical type is read as text."""
    if sized := re.fullmatch(r"DECIMAL\((\d+),\s*(\d+)\)", spelling):
        return Column(name, types.decimal(int(sized[1]), int(sized[2])), nullable, native=spelling)
    type, limit = _TYPES.get(spelling, (types.TEXT, None))
    return Column(name, type, nullable, limit, spelling)


@cache
def declared(type: Type) -> Declared:
    """Return a logical type for SQLAlchemy. It is cached, since SQLAlchemy adapts each object that it meets."""
    return Declared(spell(type))


def cast(value: Any, type: Type) -> Expression:
    return sa.cast(value, declared(type))


def try_cast(value: Any, type: Type) -> Expression:
    return sa.try_cast(value, declared(type))


def in_range(value: Expression, kind: Kind) -> Expression:
    """Return the test for a date or time that every engine, and Python, can hold. PostgreSQL reads this SQL too."""
    low, high = _RANGES[kind]
    return value.between(sa.literal_column(f"'{low}'"), sa.literal_column(f"'{high}'"))


def has_range(kind: Kind) -> bool:
    return kind in _RANGES


def as_text(value: Expression, type: Type) -> Expression:
    """Return a value as text from which `from_text` gives it back."""
    if type.kind is Kind.BINARY:
        return sa.literal("\\x").op("||")(func.lower(func.hex(value)))
    if type.kind is Kind.DECIMAL and type.precision == type.scale:
        return func.regexp_replace(cast(value, types.TEXT), r"^(-?)\.", r"\10.")
    return cast(value, types.TEXT)


def from_text(text: Expression, type: Type) -> Expression:
    """Return the value that `as_text` wrote, which may since have been given a wider type."""
    return func.unhex(func.substr(text, 3)) if type.kind is Kind.BINARY else cast(text, type)


def json_of(texts: Mapping[str, tuple[Expression, Expression]]) -> Expression:
    """Return a JSON object of the named texts whose conditions hold, or NULL if none does."""
    members = []
    for name, (test, text) in texts.items():
        value = func.coalesce(cast(func.to_json(text), types.TEXT), "null")
        members.append(sa.case((test, func.concat(json.dumps(name) + ":", value))))
    return func.nullif(func.concat("{", func.concat_ws(",", cast(sa.null(), types.TEXT), *members), "}"), "{}")


def as_map(json: Expression) -> Expression:
    """Return a JSON object of texts as a map."""
    return func.json_transform(json, '"MAP(VARCHAR, VARCHAR)"')


def filled_keys(json: Expression) -> Expression:
    """Return the list of the names in a JSON object of texts whose values are neither NULL nor blank."""
    filled = func.list_filter(func.map_entries(as_map(json)), sa.literal_column("lambda e: trim(e.value) <> ''"))
    return func.list_transform(filled, sa.literal_column("lambda e: e.key"))


def latest(value: Expression, order: Expression, *where: Expression) -> Any:
    """Return the aggregate that gives the value, even a NULL, of the last row that meets `where`."""
    found = func.arg_max_null(value, order)
    return found.filter(*where) if where else found


class AsOf(sa.Join):
    """A left join to at most one row: the nearest, by the one inequality in the condition."""

    inherit_cache = False


def shifted(mantissa: Expression, power: Expression) -> Expression:
    """Return plain digits for mantissa times 10^power. DuckDB's own cast of an exponent can round."""
    digits = func.replace(mantissa, ".", "")
    point = func.length(func.split_part(mantissa, ".", 1)) + power
    padded = func.concat(func.repeat("0", 1 - point), digits, func.repeat("0", point - func.length(digits)))
    at = func.greatest(point, 1)
    return func.rtrim(func.concat(func.left(padded, at), ".", func.substr(padded, at + 1)), ".")


def canonical(value: Expression, type: Type) -> Expression:
    """Return a value's text in the row encoding, which is the same whatever its type's width, scale or zone."""
    kind = type.kind
    if kind in types.DATES:
        return cast(cast(value, types.TIMESTAMP), types.TEXT)
    if kind is Kind.BINARY:
        return func.lower(func.hex(value))
    if kind is Kind.DECIMAL and type.scale:
        return func.rtrim(func.rtrim(as_text(value, type), "0"), ".")
    if kind is Kind.FLOAT:
        return _canonical_float(value)
    return cast(value, types.TEXT)


def _canonical_float(value: Expression) -> Expression:
    """Return a float's text with no exponent, and with no fraction if it is whole."""
    double = cast(value, types.FLOAT)
    text = cast(double, types.TEXT)
    small = shifted(func.ltrim(func.split_part(text, "e", 1), "-"), cast(func.split_part(text, "e", 2), types.INTEGER))
    return sa.case(
        (func.isnan(double), "NaN"),
        (func.isinf(double), func.replace(text, "inf", "Infinity")),
        (double == 0, "0"),
        (double == func.trunc(double), cast(sa.cast(double, Declared("BIGNUM")), types.TEXT)),  # every digit
        (func.contains(text, "e"), func.concat(sa.case((double < 0, "-")), small)),
        else_=text,
    )


def long_number(text: Expression) -> Expression:
    """Return the canonical text of a number with too many digits for its type, and NULL for any other text."""
    plain = func.regexp_replace(text, r"(\.\d*[1-9])0+$|\.0+$", r"\1")
    return sa.case((func.regexp_full_match(text, r"-?(0|[1-9]\d*)(\.\d+)?"), plain))


def key_of(rows: sa.FromClause, key: Sequence[Column]) -> Expression:
    """Return a row's key as JSON, or NULL if there is no key."""
    if not key:
        return cast(sa.null(), types.TEXT)
    pairs: list[Any] = []
    for column in key:
        value = rows.c[column.name]
        pairs += [column.name, value if column.type == types.INTEGER else as_text(value, column.type)]
    return cast(func.json_object(*pairs), types.TEXT)


def exactly(value: Expression, column: Column) -> Expression:
    """Return one of DuckDB's own columns as its logical type, free of any collation."""
    if column.type.kind is not Kind.TEXT:
        return try_cast(value, column.type)
    nested = column.native.endswith("]") or column.native.startswith(("STRUCT", "MAP", "UNION", "VARIANT"))
    return cast(func.to_json(value) if nested else value, types.TEXT).collate("C")


def raw_parts(source: sa.FromClause, columns: tuple[Column, ...]) -> list[Expression]:
    """Return the select list that turns DuckDB's own columns into the two parts of `Raw`."""
    parts: list[Expression] = []
    for i, (value, column) in enumerate(zip(source.c, columns, strict=True)):
        typed = exactly(value, column)
        fits: Expression
        if column.native.endswith("_NS"):
            fits = ~func.regexp_matches(cast(value, types.TEXT), r"\.\d{7}") & in_range(typed, column.type.kind)
        elif has_range(column.type.kind):
            fits = in_range(typed, column.type.kind)
        elif column.native.endswith("HUGEINT"):
            fits = typed.is_not(None)
        else:
            parts.append(typed.label(f"v{i}"))
            continue
        parts += [sa.case((fits, typed)).label(f"v{i}"), sa.case((~fits, cast(value, types.TEXT))).label(f"t{i}")]
    return parts


def literal(value: object) -> str:
    match value:
        case None:
            return "NULL"
        case bool() | int():
            return str(value)
        case Decimal():
            return format(value, "f")
        case float():
            return f"CAST('{value!r}' AS DOUBLE)"
        case datetime():
            return f"{'TIMESTAMPTZ' if value.tzinfo else 'TIMESTAMP'} '{value.isoformat(' ')}'"
        case date():
            return f"DATE '{value.isoformat()}'"
        case str():
            quoted = "'" + value.replace("'", "''") + "'"
            return "(" + quoted.replace("\0", "' || chr(0) || '") + ")" if "\0" in value else quoted
    raise TypeError(f"No SQL literal for {type(value).__name__}")


class _Compiler(PGCompiler):
    def render_literal_value(self, value: object, type_: object) -> str:
        return literal(value)

    def visit_join(self, join: sa.Join, **kw: Any) -> str:  # type: ignore[override]
        if not isinstance(join, AsOf):
            return str(super().visit_join(join, **kw))
        kw |= {"from_linter": None}
        left, right = (self.process(side, **kw | {"asfrom": True}) for side in (join.left, join.right))
        return f"{left} ASOF LEFT JOIN {right} ON {self.process(join.onclause, **kw | {'asfrom': False})}"  # type: ignore[arg-type]

    def visit_try_cast(self, element: Any, **kw: Any) -> str:
        return f"TRY_CAST({self.process(element.clause, **kw)} AS {self.process(element.typeclause, **kw)})"


class _Preparer(PGIdentifierPreparer):
    def _requires_quotes(self, value: str) -> bool:
        return True  # DuckDB reserves more words than PostgreSQL does


class _Dialect(PGDialect):
    statement_compiler = _Compiler
    preparer = _Preparer
    max_identifier_length = 9999


_DIALECT = _Dialect(paramstyle="named")


def to_sql(statement: sa.ClauseElement) -> str:
    """Return a statement as DuckDB's SQL. Values are written into it, since a view cannot hold parameters."""
    return str(statement.compile(dialect=_DIALECT, compile_kwargs={"literal_binds": True}))
