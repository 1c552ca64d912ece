"""Core expressions as Trino SQL that means what they do in the embedded workspace. Any other is refused."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import partial, reduce
from typing import Any

import sqlalchemy as sa
from sqlalchemy.sql import elements, functions, operators, visitors

from dwtools.core import types
from dwtools.core.types import BOOLEAN, FLOAT, TEXT, Kind
from dwtools.dialects.duckdb.compiler import column_of
from dwtools.dialects.sql import Declared
from dwtools.dialects.trino.casts import cast, mixed
from dwtools.dialects.trino.floats import every_digit
from dwtools.dialects.trino.functions import AGGREGATES, aggregate, call, number
from dwtools.dialects.trino.operators import NEGATED, arithmetic, compare, hashable, logic, sign_of
from dwtools.dialects.trino.terms import NULL, Term, constant, let
from dwtools.dialects.trino.types import literal
from dwtools.dialects.workspace import NotPortableError


def _written(text: str) -> Term | None:
    """Return the term for one of the few pieces of SQL that dwtools writes as text, or None for any other."""
    if text.startswith("lambda "):
        return Term("", types.UNKNOWN, text)
    if text == "NULL":
        return NULL
    if text.isascii() and text.isdigit():
        return constant(int(text))
    if re.fullmatch(r"'\d{4}-\d\d-\d\d[\d :.+]*'", text):
        return constant(datetime.fromisoformat(text[1:-1]))
    if re.fullmatch(r"'[\d:.]+'", text):
        return Term(f"CAST(TIME {text} AS time(6))", types.TIME)
    return None


class Expressions(ABC):
    """The compiler of one SELECT's expressions."""

    own: set[Any]  # the tables of its FROM
    columns: Mapping[Any, Term]
    is_aggregate = False
    _floats: list[str] | None = None  # the texts of floats within the CASE that is being compiled

    @abstractmethod
    def exists(self, select: Any) -> Term: ...

    @abstractmethod
    def subquery(self, select: Any, each: Callable[[Term], Term] = lambda term: term) -> Term:
        """Compile a query of one column, to which `each` is applied."""

    @abstractmethod
    def unnest(self, items: Term) -> Term: ...

    def term(self, element: Any) -> Term:
        match element:
            case sa.ColumnClause() if element.is_literal:
                return self._verbatim(element.name)
            case sa.ColumnClause() if element in self.columns:
                return self.columns[element]
            case sa.BindParameter():
                return constant(element.effective_value)
            case sa.Null() | sa.True_() | sa.False_():
                return NULL if isinstance(element, sa.Null) else constant(isinstance(element, sa.True_))
            case sa.TextClause():
                return self._verbatim(element.text)
            case sa.Label() | sa.Grouping() | elements._label_reference():
                return self.term(element.element)
            case sa.TypeCoerce():
                return self.term(element.clause)
            case sa.Cast():
                return self._cast(element)
            case sa.Case():
                return self._case(element) if self._floats is not None else self._whole_case(element)
            case sa.Exists():
                return self.exists(element.element)
            case sa.ScalarSelect():
                return self.subquery(element.element)
            case sa.UnaryExpression():
                return self._unary(element)
            case sa.BinaryExpression() if element.operator in NEGATED:
                return Term(f"(NOT {self._binary(element, NEGATED[element.operator])})", BOOLEAN)
            case sa.BinaryExpression() if sign := sign_of(element):
                return self._binary(element, sign)
            case elements.ExpressionClauseList() if sign := sign_of(element):
                return self._chain(sign, [self.term(part) for part in element.clauses])
            case sa.Over() | sa.FunctionFilter() | functions.Function():
                return self._function(element)
        raise NotPortableError(f"it has no exact form of a {type(element).__name__}")

    def ordering(self, element: Any, spell: Callable[[Term], str] = str) -> str:
        """Compile one part of an ORDER BY. Both engines put NULL last, and NaN after every other number."""
        words: dict[Any, str] = {operators.asc_op: "ASC", operators.desc_op: "DESC"}
        words |= {operators.nulls_first_op: "NULLS FIRST", operators.nulls_last_op: "NULLS LAST"}
        if isinstance(element, elements._label_reference):
            return self.ordering(element.element, spell)
        if word := words.get(getattr(element, "modifier", None)):
            return f"{self.ordering(element.element, spell)} {word}"
        return spell(self.term(element))

    def _verbatim(self, text: str) -> Term:
        if found := _written(text):
            return found
        from dwtools.dialects.trino.conditions import parsed  # its parser is slow to import

        return self.term(parsed(text, [column for table in self.own for column in table.c]))

    def _cast(self, element: sa.Cast[Any]) -> Term:
        term = self.term(element.clause)
        to = element.type
        if not isinstance(to, Declared | sa.Integer | sa.Text):
            raise NotPortableError(f"it has no exact cast to {to}")
        if isinstance(to, Declared):
            type_name = to.spelling
        elif isinstance(to, sa.Integer):
            type_name = "BIGINT"
        else:
            type_name = "VARCHAR"
        if type_name == "BIGNUM":
            return Term(every_digit(cast(term, FLOAT).sql), TEXT)
        found = cast(term, column_of("", type_name).type, isinstance(element, sa.TryCast))
        if self._floats is not None and term.type.kind is Kind.FLOAT and found.type == TEXT:
            self._floats.append(found.sql)
        return Term(found.sql, found.type)

    def _whole_case(self, element: sa.Case[Any]) -> Term:
        """Compile an outermost CASE. A float's text takes Trino long to plan, so one that is used again is named."""
        floats: list[str] = []
        self._floats = floats
        term = self._case(element)
        self._floats = None
        nested = (sa.Over, sa.ScalarSelect, sa.FunctionFilter)  # which a lambda cannot hold
        if floats and not self.is_aggregate and not any(isinstance(e, nested) for e in visitors.iterate(element)):
            for text in dict.fromkeys(floats):
                if term.sql.count(text) > 1:
                    term = Term(let(text, partial(term.sql.replace, text)), term.type)
        return term

    def _case(self, element: sa.Case[Any]) -> Term:
        tests = [self.term(test) for test, _ in element.whens]
        if element.value is not None:
            tests = [compare(self.term(element.value), "=", test) for test in tests]
        last = NULL if element.else_ is None else self.term(element.else_)
        *results, other = mixed([*(self.term(result) for _, result in element.whens), last])
        whens = (f"WHEN {cast(test, BOOLEAN)} THEN {result}" for test, result in zip(tests, results, strict=True))
        return Term(f"CASE {' '.join(whens)} ELSE {other} END", other.type)

    def _unary(self, element: sa.UnaryExpression[Any]) -> Term:
        term = self.term(element.element)
        if element.operator is operators.is_true:
            return term
        if element.operator in (operators.inv, operators.is_false):
            is_known = isinstance(term.constant, bool)
            return constant(not term.constant) if is_known else Term(f"(NOT {cast(term, BOOLEAN)})", BOOLEAN)
        if element.operator is operators.neg:
            return Term(f"(-{number(term)})", term.type)
        raise NotPortableError("it has no exact form of an operator")

    def _binary(self, element: Any, sign: str) -> Term:
        left = self.term(element.left)
        if sign == "IN":
            return self._among(left, element.right)
        if sign == "BETWEEN":
            left, low, high = mixed([left, *map(self.term, element.right.clauses)])
            return logic("AND", [compare(left, ">=", low), compare(left, "<=", high)])
        right = self.term(element.right)
        if sign == "IS":
            a, b = mixed([left, right])
            return Term(f"({left} IS NULL)" if right is NULL else f"({a} IS NOT DISTINCT FROM {b})", BOOLEAN)
        if sign == "LIKE" and {left.type, right.type} == {TEXT}:
            escape = element.modifiers.get("escape")
            return Term(f"({left} LIKE {right}{f' ESCAPE {literal(escape)}' if escape else ''})", BOOLEAN)
        return self._chain(sign, [left, right])

    def _chain(self, sign: str, terms: list[Term]) -> Term:
        if sign in ("AND", "OR"):
            return logic(sign, terms)
        if sign == "||" and {term.type for term in terms} <= {TEXT, types.UNKNOWN}:
            return Term(f"({' || '.join(str(cast(term, TEXT)) for term in terms)})", TEXT)
        if sign in ("+", "-", "*", "/", "%"):
            return reduce(lambda left, right: arithmetic(left, sign, right), terms)
        if sign in ("=", "<>", "<", "<=", ">", ">="):
            return compare(terms[0], sign, terms[1])
        raise NotPortableError(f"it has no exact form of {sign}")

    def _among(self, left: Term, among: Any) -> Term:
        """Compile an IN, of a subquery or of a list."""
        while isinstance(among, sa.Grouping):
            among = among.element
        if isinstance(among, sa.ScalarSelect):
            sides: list[Term] = []

            def each(item: Term) -> Term:
                sides[:] = map(hashable, mixed([left, item]))
                return sides[1]

            listed = self.subquery(among.element, each)
            return Term(f"({sides[0]} IN {listed})", BOOLEAN)
        if isinstance(among, sa.BindParameter):
            bound: Any = among.value
            given = [constant(item) for item in bound]
        else:
            given = [self.term(item) for item in among.clauses]
        value, *items = mixed([left, *given])
        if not items:
            return constant(False)
        return Term(f"({hashable(value)} IN ({', '.join(str(hashable(item)) for item in items)}))", BOOLEAN)

    def _function(self, element: Any) -> Term:
        over = ""
        where = None
        if isinstance(element, sa.Over):
            over = self._window(element)
            element = element.element
        if isinstance(element, sa.FunctionFilter):
            where = None if element.criterion is None else self.term(element.criterion)
            element = element.func
        name = element.name
        given = list(element.clauses)
        if name == "count" and getattr(given[0], "name", None) == "*":
            given = []
        while given and isinstance(given[0], sa.Grouping):
            given[0] = given[0].element
        is_distinct = bool(given) and getattr(given[0], "operator", None) is operators.distinct_op
        if is_distinct:
            given[0] = given[0].element
        arguments = [self.term(argument) for argument in given]
        if name in AGGREGATES:
            if not over:
                self.is_aggregate = True
            return aggregate(name, arguments, is_distinct, where, over)
        return self.unnest(*arguments) if name == "unnest" else call(name, arguments)

    def _window(self, element: Any) -> str:
        if any(getattr(element, frame, None) is not None for frame in ("rows", "range_", "groups")):
            raise NotPortableError("it has no exact form of a window's frame")
        parts = () if element.partition_by is None else element.partition_by.clauses
        order = () if element.order_by is None else element.order_by.clauses
        partition = f"PARTITION BY {', '.join(str(self.term(part)) for part in parts)}" if parts else ""
        ordering = f" ORDER BY {', '.join(map(self.ordering, order))}" if order else ""
        return f" OVER ({partition}{ordering})"
