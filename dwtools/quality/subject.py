"""The rows under a screen, and a screen's values as SQL of their columns' types."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, time
from decimal import Decimal, InvalidOperation
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core import types
from dwtools.core.errors import ConfigError
from dwtools.core.names import find, suggest
from dwtools.core.types import DATES, NUMBERS, Column, Kind, Type
from dwtools.dialects import Expression, Workspace, cast, try_cast
from dwtools.tables.staged import Staged

WRITTEN = "dw__written_"  # before a name: the column as its file spells it, where dwtools chose its type
_LONG_LIST = 50  # beyond this, a hash join is quicker than a comparison with each value
OPERATORS = {"==": "=", "!=": "<>", "<": "<", "<=": "<=", ">": ">", ">=": ">="}


class NotCompiledError(Exception):
    """SQL would not give GX's answer for this screen, so GX itself must run it."""


@dataclass(frozen=True)
class Value:
    """A column, or something worked out from one."""

    name: str
    sql: Expression
    type: Type
    written: Expression | None = None

    def compare(self, operator: str, given: Any) -> Expression:
        if self.type == types.TEXT and self.written is not None and re.match(r"\d{4}-\d\d-\d\d", str(given)):
            # One impossible date leaves a file's column as text.
            return Value(self.name, try_cast(self.sql, types.TIMESTAMP), types.TIMESTAMP).compare(operator, given)
        other = self._literal(given)
        if other is not None:
            return self.sql.bool_op(OPERATORS[operator])(other)
        raise ConfigError(
            f"{self.name} is {self.type}, and the screen compares it with a value that is not. "
            "Correct the screen, or declare the column's type with types=.",
            option="types",
        )

    def compare_with(self, operator: str, other: "Value") -> Expression:
        if not are_comparable(self.type, other.type):
            raise ConfigError(
                f"{self.name} is {self.type} and {other.name} is {other.type}, so they cannot be compared. "
                "Declare their types with types=.",
                option="types",
            )
        return self.sql.bool_op(OPERATORS[operator])(other.sql)

    def is_in(self, given: Sequence[Any]) -> Expression:
        """Return SQL for whether the value is one of those given.

        As in GX, a value of another type is equal to none in the column. But a number may be a code in text.
        """
        literals = [self._literal(each, as_member=True) for each in given]
        found = [literal for literal in literals if literal is not None]
        if len(found) > _LONG_LIST:
            return self.sql.in_(sa.select(func.unnest(func.list_value(*found))).correlate(None))
        return self.sql.in_(found) if found else sa.false()

    def is_within(self, arguments: dict[str, Any]) -> Expression:
        """Return SQL for whether the value keeps to a screen's `value`, `min_value` and `max_value`."""
        ends = [
            ("==", arguments.get("value")),
            (">" if arguments.get("strict_min") else ">=", arguments.get("min_value")),
            ("<" if arguments.get("strict_max") else "<=", arguments.get("max_value")),
        ]
        return sa.and_(sa.true(), *(self.compare(operator, end) for operator, end in ends if end is not None))

    def _literal(self, given: Any, as_member: bool = False) -> Expression | None:
        """Return a value from JSON as SQL of this type, or None if it is not of it.

        Text may spell any type, since JSON has no dates or decimals.
        """
        if given is None:
            return None
        kind = self.type.kind
        with suppress(ValueError, InvalidOperation, OverflowError):
            if kind is Kind.UNKNOWN:
                return sa.literal(given)
            if kind is Kind.TEXT:
                return self._text_literal(given, as_member)
            if kind is Kind.BOOLEAN:
                return _boolean_literal(given)
            if kind in NUMBERS:
                return _number_literal(given, self.type)
            if kind in DATES and isinstance(given, str):
                moment = datetime.fromisoformat(given)
                return sa.literal(moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment)
            if kind is Kind.TIME and isinstance(given, str):
                return cast(sa.literal(time.fromisoformat(given).isoformat()), types.TIME)
        return None

    def _text_literal(self, given: Any, as_member: bool) -> Expression | None:
        """Return text as it is. In a set, a number counts as its text, and so does a boolean in an untyped column."""
        if isinstance(given, str):
            return sa.literal(given)
        if as_member and (self.written is not None or not isinstance(given, bool)):
            return sa.literal(str(given).lower())
        return None


def _boolean_literal(given: Any) -> Expression | None:
    if given in (True, False):
        return sa.literal(given == 1)
    word = str(given).lower()
    return sa.literal(word == "true") if word in ("true", "false") else None


def _number_literal(given: Any, type: Type) -> Expression:
    """Return a number as the column's own kind of float, or else exactly if a SQL decimal can hold it."""
    number = Decimal(str(int(given) if isinstance(given, bool) else given))
    if type.kind is Kind.FLOAT and abs(number) < 1e38:
        return cast(sa.literal(float(number)), type)
    if number.is_finite() and abs(number.adjusted()) < 38:
        return sa.literal(number)
    return sa.literal(float(number))


def as_written(staged: Staged, screens_columns: Iterable[str]) -> dict[str, Expression]:
    """Return, by name, the text of each of these columns to which its source gives no type."""
    wanted = {name.casefold() for name in screens_columns}
    untyped = ((i, c.name) for i, c in enumerate(staged.raw.columns) if c.type == types.UNKNOWN)
    return {name: staged.text(i) for i, name in untyped if name.casefold() in wanted}


def are_comparable(one: Type, other: Type) -> bool:
    kinds = {one.kind, other.kind} - {Kind.UNKNOWN}
    return len(kinds) < 2 or kinds <= NUMBERS or kinds <= DATES


def holds(test: Expression) -> Expression:
    """Return a test that is false where it would be NULL."""
    return func.coalesce(test, sa.false(), type_=sa.Boolean)


@dataclass(frozen=True)
class Subject:
    """The rows that are being screened."""

    workspace: Workspace
    rows: sa.FromClause
    columns: Sequence[Column]

    def column(self, name: str) -> Column:
        by_name = {column.name: column for column in self.columns}
        if (found := find(name, by_name)) is None:  # not listed, since a file without a header has values for names
            raise ConfigError(f"There is no column {name!r}. {suggest(name, by_name, private=True)}", value=name)
        return by_name[found]

    def value(self, name: str) -> Value:
        """Return a column as GX sees it, to which NaN is NULL."""
        column = self.column(name)
        sql: Expression = self.rows.c[column.name]
        if column.type.kind is Kind.UNKNOWN:
            sql = sa.literal_column("NULL")
        elif column.type.kind is Kind.FLOAT:
            sql = sa.case((~func.isnan(sql), sql))
        written = self.rows.c.get(WRITTEN + column.name)
        return Value(column.name, sql, column.type, None if written is None else sa.case((sql.is_not(None), written)))
