"""Measures: what is worked out for each group of rows, such as "sum(charge)"."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import sqlalchemy as sa
from pydantic import PlainSerializer, PlainValidator
from sqlalchemy import func
from sqlalchemy.dialects.postgresql import aggregate_order_by

from dwtools.core.errors import ConfigError
from dwtools.core.names import refuse_taken, resolve
from dwtools.core.types import FLOAT, INTEGER, MAX_DIGITS, NUMBERS, UNKNOWN, Column, Kind, Type, decimal
from dwtools.dialects import Expression, Workspace, cast

FUNCTIONS = ("sum", "count", "min", "max", "avg")
DISTINCT = "count distinct"
_SMALL = 2**53  # a thousand such sums still add up to an integer


@dataclass(frozen=True)
class Measure:
    function: str  # in lower case: one of FUNCTIONS, DISTINCT, or one that the parser was told to allow
    column: str | None  # None in count(*)

    def __str__(self) -> str:
        if self.function == DISTINCT:
            return f"count(distinct {self.column})"
        return f"{self.function}({'*' if self.column is None else self.column})"


def parse_measure(text: Any, more: Sequence[str] = ()) -> Measure:
    """Parse a measure. `more` are functions to allow beside the usual. What is in the brackets is a name, never SQL."""
    allowed = (*FUNCTIONS, *more)
    found = re.fullmatch(r"\s*(\w+)\s*\(\s*(\S.*?)\s*\)\s*", str(text), re.DOTALL)
    if not found or found[1].lower() not in allowed:
        forms = ", ".join(["count(*)", "count(distinct x)", *(f"{name}(x)" for name in allowed)])
        raise ValueError(f"{str(text)!r} is not a measure. Write one of {forms}, where x is a column")
    function = found[1].lower()
    column = found[2]
    if function == "count" and (named := re.fullmatch(r"distinct\s+(.+)", column, re.IGNORECASE | re.DOTALL)):
        function = DISTINCT
        column = named[1]
    if column == "*" and function != "count":
        raise ValueError(f"{str(text)!r} is not a measure. Name a column in place of *")
    return Measure(function, None if column == "*" else column)


def measures_parser(more: Sequence[str] = ()) -> Callable[[Any], dict[str, Measure]]:
    def parse(given: Any) -> dict[str, Measure]:
        if not isinstance(given, Mapping) or not given:
            raise ValueError('it should give each new column its measure, such as {"charges": "sum(charge)"}')
        refuse_taken([str(name) for name in given])
        return {str(name): parse_measure(text, more) for name, text in given.items()}

    return parse


AS_TEXT = PlainSerializer(lambda measures: {name: str(measure) for name, measure in measures.items()})
# To allow more functions: Annotated[dict[str, Measure], PlainValidator(measures_parser(more)), AS_TEXT]
Measures = Annotated[dict[str, Measure], PlainValidator(measures_parser()), AS_TEXT]


def measured(measures: Mapping[str, Measure]) -> dict[str, tuple[str, ...]]:
    """Return, for each measure, the column whose values it may give away. A count gives none away."""
    return {name: (m.column,) for name, m in measures.items() if m.column and m.function not in ("count", DISTINCT)}


def compute(
    workspace: Workspace, measure: Measure, rows: sa.FromClause, columns: Sequence[Column], owner: str
) -> tuple[Expression, Type]:
    """Return a measure as an aggregate over the rows of `owner`, and its type. It never depends on the rows' order."""
    if measure.column is None:
        return func.count(), INTEGER
    by_name = {column.name: column for column in columns}
    column = by_name[resolve(measure.column, by_name, "measures", owner)]
    value: Expression = rows.c[column.name]
    type = column.type
    function = measure.function
    if function in ("count", DISTINCT):
        return func.count(sa.distinct(value) if function == DISTINCT else value), INTEGER
    if function == "max":
        return func.max(value), type
    if function == "min" or type == UNKNOWN:  # which has only NULLs
        return func.min(value), type
    if type.kind is Kind.BOOLEAN:
        value = cast(value, INTEGER)
    elif type.kind not in NUMBERS:
        raise ConfigError(
            f"{measure} needs numbers, and column {column.name!r} of {owner} holds {type} values. "
            "Use count, min or max, or give the column a numeric type with types=.",
            option="types",
            value=column.name,
        )
    if type.kind is Kind.FLOAT:  # rounding errors depend on the order of adding
        ordered: Expression = func.sum(aggregate_order_by(cast(value, FLOAT), value))
        return (ordered if function == "sum" else ordered.op("/")(func.count(value))), FLOAT
    if function == "avg":
        return func.avg(value), FLOAT
    size = sa.select(func.sum(func.abs(cast(value, FLOAT))))
    is_small = type.kind is not Kind.DECIMAL and (workspace.scalar(size) or 0) < _SMALL
    exact = INTEGER if is_small else decimal(MAX_DIGITS, type.scale)
    return cast(func.sum(value), exact), exact
