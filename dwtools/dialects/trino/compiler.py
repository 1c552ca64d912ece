"""Compiling Core queries over a workspace's tables to Trino SQL. Columns go by place, as c0, c1 and so on."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.sql.elements import _textual_label_reference
from sqlalchemy.sql.selectable import FromGrouping, SelectStatementGrouping

from dwtools.core import types
from dwtools.dialects.duckdb.compiler import AsOf
from dwtools.dialects.trino.casts import cast
from dwtools.dialects.trino.documents import item_of
from dwtools.dialects.trino.expressions import Expressions
from dwtools.dialects.trino.operators import join_keys, sign_of
from dwtools.dialects.trino.terms import NULL, Term, TermType, common, constant
from dwtools.dialects.workspace import NotPortableError

_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}


@dataclass(frozen=True)
class Compiled:
    """A query in Trino's SQL, with what is known of its result."""

    sql: str
    types: tuple[TermType, ...]
    count: int | None = None  # of its rows, if that is known without asking
    uses: frozenset[str] = frozenset()  # the workspace's tables that it reads
    names: tuple[str, ...] = ()

    def columns(self, alias: str) -> list[Term]:
        return [NULL if t == types.UNKNOWN else Term(f"{alias}.c{i}", t) for i, t in enumerate(self.types)]

    def select(self, values: Sequence[object]) -> str:
        """Return a query for values that are made from its `columns("q")`."""
        return f"SELECT {_listed(values)} FROM ({self.sql}) AS q"


def _listed(values: Sequence[object]) -> str:
    return ", ".join(f"{value} AS c{i}" for i, value in enumerate(values))


@dataclass
class Compiler:
    """The compiler of one statement."""

    tables: Mapping[str, Compiled]  # in the order of their making
    uses: set[str] = field(default_factory=set)
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def alias(self) -> str:
        return f"t{next(self._numbers)}"

    def compile(self, select: Any) -> Compiled:
        found = self.query(select)
        return replace(found, uses=frozenset(self.uses), names=tuple(select.selected_columns.keys()))

    def whole(self, sql: str, uses: frozenset[str]) -> str:
        """Return a query after a WITH clause for the tables that it reads."""
        named = ", ".join(f"{name} AS ({table.sql})" for name, table in self.tables.items() if name in uses)
        return f"WITH {named} {sql}" if named else sql

    def query(self, select: Any, outer: _Select | None = None) -> Compiled:
        if isinstance(select, SelectStatementGrouping):
            return self.query(select.element, outer)
        if isinstance(select, sa.Select):
            return _Select.begin(self, select, outer).compile()
        if not isinstance(select, sa.CompoundSelect) or select._order_by_clauses or select._limit is not None:
            raise NotPortableError(f"it has no exact form of a {type(select).__name__}")
        return self._compound(select)

    def _compound(self, select: Any) -> Compiled:
        """Compile a UNION or the like, with each part's columns cast to their common types."""
        parts = [self.query(part) for part in select.selects]
        term_types = tuple(map(common, zip(*(part.types for part in parts), strict=True)))
        sqls = []
        for part in parts:
            if part.types == term_types:
                sqls.append(part.sql)
            else:
                sqls.append(part.select(list(map(cast, part.columns("q"), term_types))))
        sql = f" {select.keyword.value} ".join(f"({sql})" for sql in sqls)
        is_empty = all(part.count == 0 for part in parts)
        return Compiled(f"SELECT * FROM ({sql})", term_types, 0 if is_empty else None)


def _conjuncts(condition: Any) -> Iterator[Any]:
    """Yield the tests that a condition joins with AND."""
    if isinstance(condition, sa.Grouping):
        yield from _conjuncts(condition.element)
    elif sign_of(condition) == "AND":
        for part in condition.clauses:
            yield from _conjuncts(part)
    elif condition is not None:
        yield condition


class _Comparison(NamedTuple):
    """A comparison between tables: `other sign own`."""

    other: Any
    sign: str
    own: Any


def _comparison(test: Any, own: set[Any]) -> _Comparison | None:
    """Return a test as a comparison with only `own` tables on its right and none on its left, if it is one."""
    sign = sign_of(test)
    if not isinstance(test, sa.BinaryExpression) or sign is None or sign not in ("=", "IS", *_MIRRORED):
        return None
    as_written = _Comparison(test.left, sign, test.right)
    mirrored = _Comparison(test.right, _MIRRORED.get(sign, sign), test.left)
    for found in (as_written, mirrored):
        tables = set(found.own._from_objects)
        if tables and tables <= own and own.isdisjoint(found.other._from_objects):
            return found
    return None


class _Select(Expressions):
    """The compiler of one SELECT."""

    def __init__(self, compiler: Compiler, select: Any, outer: _Select | None) -> None:
        self.compiler = compiler
        self.select = select
        self.columns: dict[Any, Term] = dict(outer.columns) if outer else {}
        self.own = set()
        self._froms: list[tuple[str, int | None]] = []  # each source's SQL, and its number of rows if that is known
        self._lookups: dict[Any, str] = {}  # the joins that stand for EXISTS, which follow the sources
        self._lists: list[str] = []  # the lists that are unnested, which do too

    @classmethod
    def begin(cls, compiler: Compiler, select: Any, outer: _Select | None) -> _Select:
        """Compile a SELECT's FROM, which gives its columns their names. Tables of an `outer` one are correlated."""
        self = cls(compiler, select, outer)
        froms = list(select.get_final_froms())
        if outer and select._auto_correlate and len(froms) > 1:
            froms = [each for each in froms if each not in outer.own]
        elif outer:
            froms = [each for each in froms if not (each in outer.own and each in select._correlate)]
        self._froms = [self._from(each) for each in froms]
        return self

    def compile(self, each: Callable[[Term], Term] = lambda term: term) -> Compiled:
        """Compile the rest of the SELECT, with `each` applied to every value that it selects."""
        select = self.select
        if select._offset is not None or select._distinct_on:
            raise NotPortableError("it has no exact form of OFFSET or DISTINCT ON")
        values = [each(self.term(column)) for column in select.selected_columns]
        where = self._all(list(_conjuncts(select.whereclause)))
        clauses = self._clauses_after_where(values)
        rest = "".join(f" {word} {clause}" for word, clause in clauses.items())
        distinct = "DISTINCT " if select._distinct else ""
        sql = f"SELECT {distinct}{_listed(values)}{self._source()} WHERE {where}{rest}"
        return Compiled(sql, tuple(value.type for value in values), self._known_count(where, clauses))

    def _clauses_after_where(self, values: Sequence[Term]) -> dict[str, str]:
        """Return those that the SELECT has, by their keywords. A selected value is referred to by its place."""
        select = self.select
        places = {value.sql: str(i) for i, value in enumerate(values, 1)}

        def placed(term: Term) -> str:
            return str(term.constant) if type(term.constant) is int else places.get(term.sql, term.sql)

        clauses = {
            "GROUP BY": ", ".join(placed(self.term(part)) for part in select._group_by_clauses),
            "HAVING": " AND ".join(str(self.term(test)) for test in select._having_criteria),
            "ORDER BY": ", ".join(self.ordering(part, placed) for part in select._order_by_clauses),
            "LIMIT": "" if select._limit is None else str(select._limit),
        }
        return {word: clause for word, clause in clauses.items() if clause}

    def _known_count(self, where: Term, clauses: Mapping[str, str]) -> int | None:
        """Return how many rows the SELECT gives, if that is known without asking the cluster."""
        if self.select._limit == 0:
            return 0
        has_no_input = where.constant is False or self._has_empty_source()
        gives_one_total = self.is_aggregate and "GROUP BY" not in clauses
        if has_no_input and not gives_one_total:
            return 0
        reshapes_rows = clauses or self.is_aggregate or self._lists or self.select._distinct
        if len(self._froms) == 1 and where.constant is True and not reshapes_rows:
            return self._froms[0][1]
        return None

    def _has_empty_source(self) -> bool:
        return any(count == 0 for _, count in self._froms)

    def term(self, element: Any) -> Term:
        is_name = isinstance(element, _textual_label_reference)
        return super().term(self.select.selected_columns[element.element] if is_name else element)

    def _source(self) -> str:
        """Return the FROM clause. Call it last, since compiling an expression may add a list or a lookup to it."""
        sql = " CROSS JOIN ".join(sql for sql, _ in self._froms) or "(VALUES 0)"
        if lists := self._lists:
            sql += f" CROSS JOIN UNNEST({', '.join(lists)}) AS items({', '.join(f'c{i}' for i in range(len(lists)))})"
        return f" FROM {sql}{''.join(self._lookups.values())}"

    def _all(self, tests: Sequence[Any]) -> Term:
        """Return tests joined by AND, with each equality between tables in a form that Trino can hash."""
        terms = []
        for test in tests:
            sign = sign_of(test)
            tables = set(test._from_objects)
            if isinstance(test, sa.BinaryExpression) and sign in ("=", "IS") and len(tables) > 1:
                keys = join_keys(self.term(test.left), self.term(test.right), sign)
                terms += [Term(f"{a} = {b}", types.BOOLEAN) for a, b in keys]
            elif (term := self.term(test)).constant is not True:
                terms.append(term if term.type == types.BOOLEAN else cast(term, types.BOOLEAN))
        if not terms or any(term.constant is False for term in terms):
            return constant(not terms)
        return Term(" AND ".join(map(str, terms)), types.BOOLEAN)

    # FROM

    def _from(self, source: Any) -> tuple[str, int | None]:
        """Return a source's SQL, and the number of its rows if that is known."""
        if isinstance(source, FromGrouping):
            return self._from(source.element)
        if isinstance(source, sa.Join):
            return self._join(source)
        alias = self.compiler.alias()
        table = source.element if type(source) is sa.Alias else source
        self.own.add(source)
        if isinstance(table, sa.Subquery):
            found = self.compiler.query(table.element)
            self.columns.update(zip(source.c, found.columns(alias), strict=True))
            return f"({found.sql}) AS {alias}", found.count
        if not isinstance(table, sa.TableClause) or table.name not in self.compiler.tables:
            raise NotPortableError(f"it cannot read from a {type(table).__name__}")
        found = self.compiler.tables[table.name]
        self.compiler.uses |= {table.name, *found.uses}
        by_name = dict(zip(found.names, found.columns(alias), strict=True))
        self.columns.update((column, by_name[column.name]) for column in source.c)
        return f"{table.name} AS {alias}", found.count

    def _join(self, join: sa.Join) -> tuple[str, int | None]:
        left, left_count = self._from(join.left)
        right, right_count = self._from(join.right)
        tests = list(_conjuncts(join.onclause))
        lookups = len(self._lookups)
        on = self._all(tests).sql
        if len(self._lookups) > lookups:
            raise NotPortableError("it cannot join on a subquery")
        if isinstance(join, AsOf):
            right, nearest = self._nearest(join, right, tests)
            return f"({left} LEFT JOIN {right} ON {on} AND {nearest})", left_count
        if join.full:
            kind = "FULL"
            is_empty = left_count == 0 and right_count == 0
        elif join.isouter:
            kind = "LEFT"
            is_empty = left_count == 0
        else:
            kind = "INNER"
            is_empty = left_count == 0 or right_count == 0
        return f"({left} {kind} JOIN {right} ON {on})", 0 if is_empty else None

    def _nearest(self, join: sa.Join, right: str, tests: Sequence[Any]) -> tuple[str, str]:
        """Return the right side and the added test that make an ASOF join, which Trino lacks, of a left join.

        A right row is the nearest if the one after it does not meet the inequality.
        """
        comparisons = [found for test in tests if (found := _comparison(test, {join.right}))]
        bounds = [each for each in comparisons if each.sign in _MIRRORED]
        if len(comparisons) < len(tests) or len(bounds) != 1:
            raise NotPortableError("it cannot find the nearest row on such a condition")
        ((other, sign, time),) = bounds
        alias = right.rpartition(" ")[2]
        parts = ", ".join(str(self.term(each.own)) for each in comparisons if each.sign not in _MIRRORED)
        partition = f"PARTITION BY {parts}" if parts else ""
        window = f"{partition} ORDER BY {self.term(time)} {'ASC' if '>' in sign else 'DESC'}"
        ranked = f"(SELECT {alias}.*, lead({self.term(time)}) OVER ({window}) AS later FROM {right}) AS {alias}"
        return ranked, f"NOT coalesce({self.term(other)} {sign} {alias}.later, FALSE)"

    # Subqueries

    def exists(self, select: Any) -> Term:
        """Compile an EXISTS. One that is tied to this query only by equalities becomes a join to its distinct keys."""
        while not isinstance(select, sa.Select):
            select = select.element
        if select._group_by_clauses or select._having_criteria or select._limit is not None:
            raise NotPortableError("it has no exact form of EXISTS over groups")
        inner = _Select.begin(self.compiler, select, self)
        if inner._has_empty_source():
            return constant(False)
        tests = list(_conjuncts(select.whereclause))
        local = [test for test in tests if set(test._from_objects) <= inner.own]
        ties = [_comparison(test, inner.own) for test in tests if not set(test._from_objects) <= inner.own]
        equalities = [tie for tie in ties if tie and tie.sign not in _MIRRORED]
        if not equalities or len(equalities) < len(ties):
            where = inner._all(tests)
            return Term(f"(EXISTS (SELECT 1{inner._source()} WHERE {where}))", types.BOOLEAN)
        if select not in self._lookups:
            self._add_lookup(inner, equalities, local)
        return self.columns[select]

    def _add_lookup(self, inner: _Select, equalities: Sequence[_Comparison], local: Sequence[Any]) -> None:
        """Join the distinct keys of a subquery's rows that pass its `local` tests, and name whether one was found."""
        keys = []
        for other, sign, own in equalities:
            keys += join_keys(self.term(other), inner.term(own), sign)
        where = inner._all(local)
        alias = self.compiler.alias()
        found = f"SELECT DISTINCT {_listed([own for _, own in keys])}, TRUE AS hit{inner._source()} WHERE {where}"
        on = " AND ".join(f"{other} = {alias}.c{i}" for i, (other, _) in enumerate(keys))
        self._lookups[inner.select] = f" LEFT JOIN ({found}) AS {alias} ON {on}"
        self.columns[inner.select] = Term(f"({alias}.hit IS NOT NULL)", types.BOOLEAN)

    def subquery(self, select: Any, each: Callable[[Term], Term] = lambda term: term) -> Term:
        if not isinstance(select, sa.Select):
            select = sa.select(select.subquery())
        found = _Select.begin(self.compiler, select, self).compile(each)
        return Term(f"({found.sql})", found.types[0])

    def unnest(self, items: Term) -> Term:
        self._lists.append(items.sql)
        return Term(f"items.c{len(self._lists) - 1}", item_of(items))
