"""Core queries over a workspace's tables, as Trino SQL. Columns go by their place, c0, c1 and so on, never by name."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import sqlalchemy as sa
from sqlalchemy.sql.elements import _textual_label_reference
from sqlalchemy.sql.selectable import FromGrouping, SelectStatementGrouping

from dwtools.core import types
from dwtools.dialects.duckdb.compiler import AsOf
from dwtools.dialects.trino.casts import cast
from dwtools.dialects.trino.documents import item_of
from dwtools.dialects.trino.expressions import Expressions
from dwtools.dialects.trino.operators import join_keys, sign_of
from dwtools.dialects.trino.terms import NULL, Sort, Term, common, constant
from dwtools.dialects.workspace import NotPortableError

_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}


@dataclass(frozen=True)
class Compiled:
    sql: str
    types: tuple[Sort, ...]
    count: int | None = None  # of its rows, if that is known without asking
    uses: frozenset[str] = frozenset()  # the workspace's tables that it reads
    names: tuple[str, ...] = ()

    def columns(self, alias: str) -> list[Term]:
        return [NULL if t == types.UNKNOWN else Term(f"{alias}.c{i}", t) for i, t in enumerate(self.types)]

    def select(self, values: Sequence[object]) -> str:
        """A query for values that are made from its `columns("q")`."""
        return f"SELECT {_listed(values)} FROM ({self.sql}) AS q"


def _listed(values: Sequence[object]) -> str:
    return ", ".join(f"{value} AS c{i}" for i, value in enumerate(values))


@dataclass
class Compiler:
    """Of one statement."""

    tables: Mapping[str, Compiled]  # in the order of their making
    uses: set[str] = field(default_factory=set)
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def alias(self) -> str:
        return f"t{next(self._numbers)}"

    def compile(self, select: Any) -> Compiled:
        found = self.query(select)
        return replace(found, uses=frozenset(self.uses), names=tuple(select.selected_columns.keys()))

    def whole(self, sql: str, uses: frozenset[str]) -> str:
        """A query, after the definitions of the tables that it reads."""
        named = ", ".join(f"{name} AS ({table.sql})" for name, table in self.tables.items() if name in uses)
        return f"WITH {named} {sql}" if named else sql

    def query(self, select: Any, outer: _Select | None = None) -> Compiled:
        if isinstance(select, SelectStatementGrouping):
            return self.query(select.element, outer)
        if isinstance(select, sa.Select):
            return _Select(self, select, outer).compile()
        if not isinstance(select, sa.CompoundSelect) or select._order_by_clauses or select._limit is not None:
            raise NotPortableError(f"it has no exact form of a {type(select).__name__}")
        parts = [self.query(part) for part in select.selects]
        sorts = tuple(map(common, zip(*(part.types for part in parts), strict=True)))
        sqls = (p.sql if p.types == sorts else p.select(list(map(cast, p.columns("q"), sorts))) for p in parts)
        sql = f" {select.keyword.value} ".join(f"({sql})" for sql in sqls)
        return Compiled(f"SELECT * FROM ({sql})", sorts, 0 if all(part.count == 0 for part in parts) else None)


def _conjuncts(condition: Any) -> Iterator[Any]:
    if isinstance(condition, sa.Grouping):
        yield from _conjuncts(condition.element)
    elif sign_of(condition) == "AND":
        for part in condition.clauses:
            yield from _conjuncts(part)
    elif condition is not None:
        yield condition


def _sides(test: Any, own: set[Any]) -> tuple[Any, str, Any] | None:
    """A comparison as: what comes from other tables, its sign, and what comes from `own` ones."""
    if isinstance(test, sa.BinaryExpression) and (sign := sign_of(test)) in ("=", "IS", *_MIRRORED):
        for other, said, mine in ((test.left, sign, test.right), (test.right, _MIRRORED.get(sign, sign), test.left)):
            if set() < set(mine._from_objects) <= own and own.isdisjoint(other._from_objects):
                return other, str(said), mine
    return None


class _Select(Expressions):
    def __init__(self, compiler: Compiler, select: Any, outer: _Select | None) -> None:
        self.compiler = compiler
        self.select = select
        self.columns: dict[Any, Term] = dict(outer.columns) if outer else {}
        self.own = set()
        self._lookups: dict[Any, str] = {}  # joined after them
        self._lists: list[str] = []  # likewise unnested
        froms = list(select.get_final_froms())
        if outer and select._auto_correlate and len(froms) > 1:
            froms = [each for each in froms if each not in outer.own]
        elif outer:
            froms = [each for each in froms if not (each in outer.own and each in select._correlate)]
        self._froms = [self._from(each) for each in froms]

    def compile(self, each: Callable[[Term], Term] = lambda term: term) -> Compiled:
        select = self.select
        if select._offset is not None or select._distinct_on:
            raise NotPortableError("it has no exact form of OFFSET or DISTINCT ON")
        values = [each(self.term(column)) for column in select.selected_columns]
        places = {value.sql: str(i) for i, value in enumerate(values, 1)}

        def placed(term: Term) -> str:
            return str(term.constant) if type(term.constant) is int else places.get(term.sql, term.sql)

        where = self._all(list(_conjuncts(select.whereclause)))
        clauses = {
            "WHERE": where.sql,
            "GROUP BY": ", ".join(placed(self.term(part)) for part in select._group_by_clauses),
            "HAVING": " AND ".join(str(self.term(test)) for test in select._having_criteria),
            "ORDER BY": ", ".join(self.ordering(part, placed) for part in select._order_by_clauses),
            "LIMIT": "" if select._limit is None else str(select._limit),
        }
        rest = "".join(f" {word} {clause}" for word, clause in clauses.items() if clause)
        sql = f"SELECT {'DISTINCT ' * select._distinct}{_listed(values)}{self._source()}{rest}"
        has_no_input = where.constant is False or any(count == 0 for _, count in self._froms)
        is_empty = select._limit == 0 or (has_no_input and (clauses["GROUP BY"] or not self.is_aggregate))
        is_plain = len(self._froms) == 1 and where.constant is True and rest == f" WHERE {where}"
        is_plain = is_plain and not (self.is_aggregate or self._lists or select._distinct)
        return Compiled(sql, tuple(v.type for v in values), 0 if is_empty else self._froms[0][1] if is_plain else None)

    def term(self, element: Any) -> Term:
        is_name = isinstance(element, _textual_label_reference)
        return super().term(self.select.selected_columns[element.element] if is_name else element)

    def _source(self) -> str:
        sql = " CROSS JOIN ".join(sql for sql, _ in self._froms) or "(VALUES 0)"
        if lists := self._lists:
            sql += f" CROSS JOIN UNNEST({', '.join(lists)}) AS items({', '.join(f'c{i}' for i in range(len(lists)))})"
        return f" FROM {sql}{''.join(self._lookups.values())}"

    def _all(self, tests: Sequence[Any]) -> Term:
        """A condition in which each equality between tables is one that Trino can hash."""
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
        """Its SQL, and the number of its rows if that is known."""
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
        (left, lefts) = self._from(join.left)
        (right, rights) = self._from(join.right)
        tests = list(_conjuncts(join.onclause))
        lookups = len(self._lookups)
        on = self._all(tests).sql
        if len(self._lookups) > lookups:
            raise NotPortableError("it cannot join on a subquery")
        if isinstance(join, AsOf):
            right, nearest = self._nearest(join, right, tests)
            return f"({left} LEFT JOIN {right} ON {on} AND {nearest})", lefts
        kind = "FULL" if join.full else "LEFT" if join.isouter else "INNER"
        is_empty = {"FULL": lefts == rights == 0, "LEFT": lefts == 0, "INNER": 0 in (lefts, rights)}[kind]
        return f"({left} {kind} JOIN {right} ON {on})", 0 if is_empty else None

    def _nearest(self, join: sa.Join, right: str, tests: Sequence[Any]) -> tuple[str, str]:
        """Trino has no ASOF join. A right row is the nearest if the one after it does not meet the inequality."""
        sides = [side for test in tests if (side := _sides(test, {join.right}))]
        bounds = [side for side in sides if side[1] in _MIRRORED]
        if len(sides) < len(tests) or len(bounds) != 1:
            raise NotPortableError("it cannot find the nearest row on such a condition")
        ((other, sign, time),) = bounds
        alias = right.rpartition(" ")[2]
        parts = ", ".join(str(self.term(side[2])) for side in sides if side[1] not in _MIRRORED)
        window = f"{'PARTITION BY ' * bool(parts)}{parts} ORDER BY {self.term(time)} {'ASC' if '>' in sign else 'DESC'}"
        ranked = f"(SELECT {alias}.*, lead({self.term(time)}) OVER ({window}) AS later FROM {right}) AS {alias}"
        return ranked, f"NOT coalesce({self.term(other)} {sign} {alias}.later, FALSE)"

    # Subqueries

    def exists(self, select: Any) -> Term:
        """One that is tied to this query only by equalities becomes a join to its distinct keys."""
        while not isinstance(select, sa.Select):
            select = select.element
        if select._group_by_clauses or select._having_criteria or select._limit is not None:
            raise NotPortableError("it has no exact form of EXISTS over groups")
        inner = _Select(self.compiler, select, self)
        if any(count == 0 for _, count in inner._froms):
            return constant(False)
        tests = list(_conjuncts(select.whereclause))
        local = [test for test in tests if set(test._from_objects) <= inner.own]
        ties = [_sides(test, inner.own) for test in tests if not set(test._from_objects) <= inner.own]
        equal = [tie for tie in ties if tie and tie[1] not in _MIRRORED]
        if not equal or len(equal) < len(ties):
            where = inner._all(tests)
            return Term(f"(EXISTS (SELECT 1{inner._source()} WHERE {where}))", types.BOOLEAN)
        if select not in self._lookups:
            keys = [key for other, sign, own in equal for key in join_keys(self.term(other), inner.term(own), sign)]
            where = inner._all(local)
            alias = self.compiler.alias()
            found = f"SELECT DISTINCT {_listed([own for _, own in keys])}, TRUE AS hit{inner._source()} WHERE {where}"
            on = " AND ".join(f"{other} = {alias}.c{i}" for i, (other, _) in enumerate(keys))
            self._lookups[select] = f" LEFT JOIN ({found}) AS {alias} ON {on}"
            self.columns[select] = Term(f"({alias}.hit IS NOT NULL)", types.BOOLEAN)
        return self.columns[select]

    def subquery(self, select: Any, each: Callable[[Term], Term] = lambda term: term) -> Term:
        if not isinstance(select, sa.Select):
            select = sa.select(select.subquery())
        found = _Select(self.compiler, select, self).compile(each)
        return Term(f"({found.sql})", found.types[0])

    def unnest(self, items: Term) -> Term:
        self._lists.append(items.sql)
        return Term(f"items.c{len(self._lists) - 1}", item_of(items))
