"""Parsing a user's condition, which is in DuckDB's SQL, into Core. Only its plainest forms are understood."""

import operator
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

import sqlalchemy as sa
import sqlglot
from sqlglot import exp

from dwtools.core import types
from dwtools.dialects.duckdb.compiler import cast
from dwtools.dialects.sql import Expression
from dwtools.dialects.workspace import NotPortableError

_REFUSAL = "a condition in SQL may mean something else there"
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    exp.EQ: operator.eq,
    exp.NEQ: operator.ne,
    exp.LT: operator.lt,
    exp.LTE: operator.le,
    exp.GT: operator.gt,
    exp.GTE: operator.ge,
    exp.Add: operator.add,
    exp.Sub: operator.sub,
    exp.Mul: operator.mul,
    exp.Mod: operator.mod,
    exp.And: sa.and_,
    exp.Or: sa.or_,
    exp.Div: lambda left, right: left.op("/")(right),
    exp.NullSafeEQ: lambda left, right: left.is_not_distinct_from(right),
    exp.NullSafeNEQ: lambda left, right: left.is_distinct_from(right),
    exp.Like: lambda left, right: left.like(right),
    exp.Is: lambda left, right: left.is_not_distinct_from(right),
}
_FUNCTIONS: dict[type, str] = {exp.Abs: "abs", exp.Length: "length", exp.Lower: "lower", exp.Trim: "trim"}
_FUNCTIONS |= {exp.Year: "year", exp.Month: "month", exp.Day: "day"}
_DATES = {"DATE": types.DATE, "TIMESTAMP": types.TIMESTAMP}


def parsed(text: str, columns: Sequence[Expression]) -> Expression:
    try:
        (tree,) = sqlglot.parse(text, dialect="duckdb")
    except (sqlglot.errors.SqlglotError, ValueError):
        raise NotPortableError(_REFUSAL) from None
    if re.search("!(?!=)", re.sub("'[^']*'", "", text)):  # sqlglot takes it for NOT
        raise NotPortableError(_REFUSAL)
    return _core(tree, columns)


def _core(node: Any, columns: Sequence[Expression]) -> Expression:
    """Return one of sqlglot's nodes as Core."""
    given = {name for name, value in node.args.items() if value} if node else set()  # its parts and modifiers
    if "negate" in given:
        plain = node.copy()
        plain.set("negate", None)
        return ~_core(plain, columns)
    if isinstance(node, exp.Column) and given == {"this"}:
        return _column(node.name, columns)
    if isinstance(node, exp.Null | exp.Boolean | exp.Literal):
        return _constant(node)
    operation: Expression = _operation(node, given, columns)
    return operation


def _column(name: str, columns: Sequence[Expression]) -> Expression:
    found = [column for column in columns if column.name.lower() == name.lower()]
    if len(found) != 1:
        raise NotPortableError(_REFUSAL)
    return found[0]


def _constant(node: Any) -> Expression:
    if isinstance(node, exp.Null):
        return sa.null()
    if isinstance(node, exp.Boolean):
        return sa.literal(bool(node.this))
    if node.is_string:
        return sa.literal(node.this, sa.types.NullType())
    if not re.fullmatch(r"\d{1,18}(\.\d{1,18})?", node.this):
        raise NotPortableError(_REFUSAL)
    number = Decimal(node.this) if "." in node.this else int(node.this)
    return sa.literal(number, sa.types.NullType())


def _operation(node: Any, given: set[str], columns: Sequence[Expression]) -> Any:
    """Return an operator or a function as Core. One that is `given` any part that is not expected is refused."""

    def part(child: Any) -> Any:
        return _operand(node, child, columns)

    match node:
        case exp.Paren():
            return part(node.this)
        case exp.Cast() if type(node) is exp.Cast and node.to.sql("duckdb") in _DATES:
            return cast(part(node.this), _DATES[node.to.sql("duckdb")])
        case exp.Not():
            return sa.not_(part(node.this))
        case exp.Neg():
            return -part(node.this)
        case exp.Between() if given == {"this", "low", "high"}:
            return sa.between(part(node.this), part(node.args["low"]), part(node.args["high"]))
        case exp.In() if given == {"this", "expressions"}:
            return part(node.this).in_([part(item) for item in node.expressions])
        case exp.Coalesce() if given <= {"this", "expressions"}:
            return sa.func.coalesce(*map(part, (node.this, *node.expressions)))
        case _ if type(node) in _FUNCTIONS and given == {"this"}:
            return getattr(sa.func, _FUNCTIONS[type(node)])(part(node.this))
        case _ if type(node) in _OPERATORS and given == {"this", "expression"}:
            left = sa.type_coerce(part(node.this), sa.types.NullType())
            right = sa.type_coerce(part(node.expression), sa.types.NullType())
            return _OPERATORS[type(node)](left, right)
    raise NotPortableError(_REFUSAL)


def _operand(parent: Any, child: Any, columns: Sequence[Expression]) -> Expression:
    # Parsers differ on how a test binds within another, as in a = b IS NULL.
    if isinstance(parent, exp.Predicate) and isinstance(child, exp.Predicate | exp.Not):
        raise NotPortableError(_REFUSAL)
    return _core(child, columns)
