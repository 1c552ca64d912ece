"""Comparisons, arithmetic and logic, with the meaning that they have in the embedded workspace."""

from __future__ import annotations

from typing import Any

from sqlalchemy.sql import operators

from dwtools.core import types
from dwtools.core.types import BOOLEAN, DATES, FLOAT, INTEGER, NUMBERS, Kind, Type
from dwtools.dialects.trino.casts import cast, mixed
from dwtools.dialects.trino.terms import Term, common, constant, type_sql
from dwtools.dialects.workspace import NotPortableError

_SIGNS: dict[Any, str] = {
    operators.eq: "=",
    operators.ne: "<>",
    operators.lt: "<",
    operators.le: "<=",
    operators.gt: ">",
    operators.ge: ">=",
    operators.add: "+",
    operators.sub: "-",
    operators.mul: "*",
    operators.mod: "%",
    operators.concat_op: "||",
    operators.and_: "AND",
    operators.or_: "OR",
    operators.like_op: "LIKE",
    operators.is_: "IS",
    operators.is_not_distinct_from: "IS",
    operators.in_op: "IN",
    operators.between_op: "BETWEEN",
}
NEGATED: dict[Any, str] = {
    operators.is_not: "IS",
    operators.is_distinct_from: "IS",
    operators.not_in_op: "IN",
    operators.not_like_op: "LIKE",
    operators.not_between_op: "BETWEEN",
}
_ZEROS = {Kind.BOOLEAN: "FALSE", Kind.TEXT: "''", Kind.BINARY: "X''", Kind.TIME: "TIME '00:00:00'"}
_ZEROS |= dict.fromkeys(DATES, "DATE '2000-01-01'") | dict.fromkeys(NUMBERS, "0")


def sign_of(element: Any) -> str | None:
    operator = getattr(element, "operator", None)
    return _SIGNS.get(operator) or getattr(operator, "opstring", None)


def hashable(term: Term) -> Term:
    """Return something that Trino finds equal where DuckDB finds the values so: NaN to NaN, and -0 to 0."""
    if term.type.kind is not Kind.FLOAT:
        return term
    return Term(f"to_ieee754_64(IF(is_nan({term}), nan(), {term} + 0e0))", types.BINARY)


def join_keys(left: Term, right: Term, sign: str) -> list[tuple[str, str]]:
    """Return pairs that are all equal where two values are. Trino runs IS NOT DISTINCT FROM as a cross join."""
    a, b = map(hashable, mixed([left, right]))
    if sign == "=":
        return [(a.sql, b.sql)]
    nulls = (f"({a} IS NULL)", f"({b} IS NULL)")
    if not isinstance(a.type, Type):
        raise NotPortableError(f"it cannot join on {type_sql(a.type)}")
    if a.type == types.UNKNOWN:
        return [nulls]
    zero = f"CAST({_ZEROS[a.type.kind]} AS {type_sql(a.type)})"
    return [(f"coalesce({a}, {zero})", f"coalesce({b}, {zero})"), nulls]


def compare(left: Term, sign: str, right: Term) -> Term:
    """Return a comparison in which NaN equals itself, and is greater than any other number."""
    a, b = mixed([left, right])
    sql = f"({a} {sign} {b})"
    if a.type.kind is Kind.FLOAT:
        sql = f"IF(is_nan({a}) OR is_nan({b}), is_nan({a}) {sign} is_nan({b}), {sql})"
    return Term(sql, BOOLEAN)


def arithmetic(left: Term, sign: str, right: Term) -> Term:
    type = common([left.type, right.type])
    if not isinstance(type, Type) or type.kind not in NUMBERS or (sign, type) == ("/", types.REAL):
        raise NotPortableError(f"it has no exact {sign} for {type_sql(type)}")
    if sign == "%" and type != INTEGER:
        raise NotPortableError(f"it has no exact {sign} for {type_sql(type)}")
    if sign == "/":
        return Term(f"({cast(left, FLOAT)} / {cast(right, FLOAT)})", FLOAT)
    if type.kind is not Kind.DECIMAL:
        return Term(f"({cast(left, type)} {sign} {cast(right, type)})", type)
    scale = sum(getattr(term.type, "scale", 0) for term in (left, right)) if sign == "*" else type.scale
    wide = types.decimal(types.MAX_DIGITS, scale)
    return Term(f"CAST({left} {sign} {right} AS {type_sql(wide)})", wide)


def logic(sign: str, terms: list[Term]) -> Term:
    """Return terms joined by AND or OR, or a constant if one of them decides the result."""
    deciding = sign == "OR"
    if any(term.constant is deciding for term in terms):
        return constant(deciding)
    joined = f" {sign} ".join(str(cast(term, BOOLEAN)) for term in terms)
    return Term(f"({joined})", BOOLEAN)
