"""Which columns of which tables a query's columns and rows come from."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sqlglot
from sqlglot import exp
from sqlglot.optimizer.qualify import qualify
from sqlglot.optimizer.scope import traverse_scope
from sqlglot.schema import MappingSchema

from dwtools.dialects import TableName
from dwtools.dialects.reads import dialect_of

COPIED, DERIVED, INFLUENCE = range(3)  # along a path, the highest holds
Links = frozenset[tuple[TableName, str | None, int]]  # a table, its column or None for its rows, and one of those
Catalog = Callable[[TableName, bool], Sequence[str] | None]  # a table's columns, given whether they are needed
_NONE: Links = frozenset()


class UnresolvedError(Exception):
    """A query's columns cannot be traced.

    The message says why, as a clause. It never quotes the SQL, which may hold values.
    """


class UnparsedError(UnresolvedError):
    """Not even the tables that a query reads are known."""


@dataclass(frozen=True)
class Flow:
    """Where each column of a table or a query comes from, and where its rows do."""

    columns: tuple[tuple[str, Links], ...] = ()
    rows: Links = _NONE  # what filters, joins and groups them
    tables: tuple[TableName, ...] = ()  # whose rows they are
    is_table: bool = False

    def of(self, name: str) -> Links:
        if self.is_table:
            return frozenset({(self.tables[0], name, COPIED)})
        if (links := dict(self.columns).get(name)) is None:
            raise UnresolvedError(f"its column {name!r} cannot be placed")
        return links

    @property
    def values(self) -> Links:
        return _all(links for _, links in self.columns)

    def named(self, names: Sequence[str]) -> "Flow":
        """Return the flow with its first columns renamed, as by `AS t(a, b)`."""
        columns = ((names[i] if i < len(names) else name, links) for i, (name, links) in enumerate(self.columns))
        return Flow(tuple(columns), self.rows, self.tables) if names else self


def flow_of(sql: str, engine: str, catalog: Catalog) -> Flow:
    """Return where a query's columns and rows come from. Names are in lower case."""
    return flow_in(parse_query(sql, engine), engine, catalog)


def parse_query(sql: str, engine: str) -> exp.Query:
    """Parse a query, or the query of a CREATE VIEW statement."""
    try:
        statement = sqlglot.parse_one(sql, dialect=dialect_of(engine))
    except (sqlglot.errors.SqlglotError, RecursionError):
        raise UnparsedError("it cannot be parsed") from None
    query = statement.expression if isinstance(statement, exp.Create) else statement
    if not isinstance(query, exp.Query):
        raise UnparsedError("it is not a SELECT")
    return query


def flow_in(query: exp.Query, engine: str, catalog: Catalog) -> Flow:
    """As `flow_of`, for a parsed query, which it alters. The catalog is asked about every table first."""
    dialect = dialect_of(engine)
    try:
        tables = _simplify(query)
    except (sqlglot.errors.SqlglotError, RecursionError):
        raise UnparsedError("its tables cannot be told apart") from None
    try:
        needed = _needs_catalog(query, len(tables))
        known = {name: catalog(table, needed) for name, table in tables.items()}
        if query.find(exp.Pivot, exp.Columns):
            raise UnresolvedError("it has a PIVOT or COLUMNS")
        if query.find(exp.PositionalColumn):
            raise UnresolvedError("it names a column by its position")
        types: Any = {name: {c.casefold(): "unknown" for c in columns} for name, columns in known.items() if columns}
        schema = MappingSchema(types, normalize=False)
        query = qualify(query, dialect=dialect, schema=schema, validate_qualify_columns=False)
        flows = {name: _table_flow(table, types.get(name, ())) for name, table in tables.items()}
        return _flow(query, flows, {})
    except (sqlglot.errors.SqlglotError, RecursionError):
        raise UnresolvedError("its columns cannot be matched to its tables") from None


def _table_flow(table: TableName, columns: Iterable[str]) -> Flow:
    copies = tuple((column, frozenset({(table, column, COPIED)})) for column in columns)
    return Flow(copies, tables=(table,), is_table=True)


def columns_in(condition: str) -> list[str] | None:
    """Return the columns that a condition in the workspace's SQL names, or None if it cannot be parsed."""
    try:
        return [column.name for column in sqlglot.parse_one(condition).find_all(exp.Column)]
    except (sqlglot.errors.SqlglotError, RecursionError):
        return None


def _simplify(query: exp.Query) -> dict[str, TableName]:
    """Fold every name's case, and give each real table a plain name of its own."""
    for identifier in query.find_all(exp.Identifier):
        identifier.set("this", identifier.name.casefold())
        identifier.set("quoted", True)
    ctes = {id(t) for s in traverse_scope(query) for t in s.tables if not t.db and t.name in s.cte_sources}
    names: dict[TableName, str] = {}
    for table in [table for table in query.find_all(exp.Table) if id(table) not in ctes]:
        if isinstance(table.this, exp.Identifier):
            name = names.setdefault(TableName(table.name, table.db or None), f"dw__{len(names)}")
            table.set("alias", table.args.get("alias") or exp.TableAlias(this=table.this.copy()))
            table.set("this", exp.to_identifier(name, quoted=True))
            table.set("db", None)
            table.set("catalog", None)
    for column in query.find_all(exp.Column):
        if column.db in {table.schema for table in names}:
            column.set("db", None)
            column.set("catalog", None)
    return {name: table for table, name in names.items()}


def _needs_catalog(query: exp.Query, tables: int) -> bool:
    """Return whether a query's columns cannot be traced without knowing those of its tables."""
    if any(not isinstance(star.parent, exp.Count) for star in query.find_all(exp.Star)):
        return True
    if any(join.args.get("using") or join.method for join in query.find_all(exp.Join)):
        return True
    if any(alias.columns for alias in query.find_all(exp.TableAlias)):
        return True
    bare = {column.name for column in query.find_all(exp.Column) if not column.table}
    if not bare:
        return False
    aliases = {alias.alias for alias in query.find_all(exp.Alias)}
    return bool(tables > 1 or query.find(exp.Join) or bare & aliases)


def _all(parts: Iterable[Links]) -> Links:
    return _NONE.union(*parts)


def _at_least(level: int, links: Links) -> Links:
    return frozenset((table, column, max(level, own)) for table, column, own in links)


def _flow(query: Any, tables: Mapping[str, Flow], outer: Mapping[str, Flow]) -> Flow:
    tables = dict(tables)
    for cte in query.ctes if isinstance(query, exp.Query) else ():
        tables[cte.alias] = _flow_of_cte(cte, tables, outer)
    if isinstance(query, exp.Subquery):
        return _limited(query, _flow(query.this, tables, outer))
    if isinstance(query, exp.SetOperation):
        return _limited(query, _combined(query, _flow(query.left, tables, outer), _flow(query.right, tables, outer)))
    if isinstance(query, exp.Select):
        return _Select(query, tables, outer).trace()
    if isinstance(query, exp.Values) and not query.find(exp.Column):
        return Flow(tuple(("", _NONE) for _ in query.expressions[0].expressions))
    raise UnresolvedError(f"it reads from a {query.key}")


def _flow_of_cte(cte: exp.CTE, tables: Mapping[str, Flow], outer: Mapping[str, Flow]) -> Flow:
    """Return the flow of a WITH clause's query. A recursive one is traced again until nothing more is found."""
    name = cte.alias
    body = cte.this.unnest()
    names = cte.alias_column_names
    if not (isinstance(body, exp.Union) and name not in tables and name in (t.name for t in body.find_all(exp.Table))):
        return _flow(cte.this, tables, outer).named(names)
    flow = _flow(body.left, tables, outer).named(names)
    while (again := _flow(body, {**tables, name: flow}, outer).named(names)) != flow:
        flow = again
    return flow


def _is_cut(query: exp.Query) -> bool:
    """Return whether a query, or brackets around it, keep only some rows, so that its order matters."""
    is_own = query.args.get("limit") or query.args.get("offset")
    return bool(is_own or (isinstance(query.parent, exp.Subquery) and _is_cut(query.parent)))


def _orders_its_values(order: exp.Order) -> bool:
    """Return whether an aggregate has no other column than those it is ordered by, as a median WITHIN GROUP."""
    call = order.parent
    if isinstance(call, exp.WithinGroup):
        return not call.this.find(exp.Column)
    return isinstance(call, exp.Func) and not (order.this and order.this.find(exp.Column))


def _is_all(part: Any) -> bool:
    return isinstance(part, exp.Var) and part.name.upper() == "ALL"


def _limited(query: exp.Query, flow: Flow) -> Flow:
    """Return a flow with the influence of an ORDER BY that follows a UNION or brackets."""
    if not (order := query.args.get("order")) or not _is_cut(query):
        return flow
    found = [flow.of(column.name) for column in order.find_all(exp.Column)]
    for part in (ordered.this for ordered in order.expressions):
        if _is_all(part):
            found.append(flow.values)
        elif part.is_int:
            found += [links for _, links in flow.columns[int(part.name) - 1 : int(part.name)]]
    return Flow(flow.columns, flow.rows | _at_least(INFLUENCE, _all(found)), flow.tables)


def _combined(query: exp.SetOperation, left: Flow, right: Flow) -> Flow:
    rows = left.rows | right.rows
    if not isinstance(query, exp.Union):
        return Flow(left.columns, rows | _at_least(INFLUENCE, left.values | right.values), left.tables)
    if query.args.get("by_name"):
        ours = dict(left.columns)
        theirs = dict(right.columns)
        columns = [(name, ours.get(name, _NONE) | theirs.get(name, _NONE)) for name in ours | theirs]
    elif len(left.columns) == len(right.columns):
        columns = [(name, a | b) for (name, a), (_, b) in zip(left.columns, right.columns, strict=True)]
    else:
        raise UnresolvedError("the parts of its UNION differ in width")
    return Flow(tuple(columns), rows, tuple(dict.fromkeys((*left.tables, *right.tables))))


def _conditions(select: exp.Select) -> list[Any]:
    """Return the parts of a SELECT, other than its joins, that decide which rows it gives. Some may be None."""
    conditions = [select.args.get(part) for part in ("where", "group", "having", "qualify", "distinct")]
    order = select.args.get("order")
    if order and (_is_cut(select) or select.args.get("distinct")):
        conditions.append(order)
        if _is_all(order.expressions[0].this):
            conditions += select.expressions
    group = select.args.get("group")
    if group and group.args.get("all"):
        conditions += [part for part in select.expressions if not part.find(exp.AggFunc, exp.Window)]
    return conditions


class _Select:
    """Traces one SELECT. `visible` starts as the tables of the queries around it, by their aliases."""

    def __init__(self, select: exp.Select, tables: Mapping[str, Flow], outer: Mapping[str, Flow]) -> None:
        self.select = select
        self.tables = tables
        self.visible = dict(outer)
        self.sources: list[Flow] = []
        self.outputs: dict[str, Links] = {}
        self.conditions: list[Any] = []  # the parts that decide which rows it gives

    def trace(self) -> Flow:
        self.conditions = _conditions(self.select)
        if start := self.select.args.get("from_"):
            self._add_source(start.this)
        self._add_joins(self.select)
        columns = tuple((part.alias_or_name, self.links(part, COPIED)) for part in self.select.expressions)
        self.outputs = dict(columns)
        rows = _all(self.links(part, INFLUENCE) for part in self.conditions if part)
        return Flow(columns, rows | _all(source.rows for source in self.sources), self._counted)

    def _add_joins(self, owner: Any) -> None:
        for join in owner.args.get("joins") or ():
            self._add_source(join.this)
            self.conditions += [join.args.get("on"), join.args.get("match_condition")]

    def _add_source(self, item: Any) -> None:
        if isinstance(item, exp.Subquery) and isinstance(item.this, exp.Table) and not item.alias:  # joins in brackets
            self._add_source(item.this)
            return
        inner = item.this if isinstance(item, exp.Lateral) else item
        if isinstance(inner, exp.Table) and inner.name in self.tables:
            flow = self.tables[inner.name]
        elif isinstance(inner, exp.Subquery | exp.Values):
            flow = _flow(inner, self.tables, self.visible)
        elif item.alias_column_names and inner.find(exp.Unnest, exp.Explode, exp.GenerateSeries):
            flow = Flow(tuple((name, self.links(inner, DERIVED)) for name in item.alias_column_names))
        else:
            raise UnresolvedError("it reads from a function")
        flow = flow.named(item.alias_column_names)
        self.visible[item.alias_or_name] = flow
        self.sources.append(flow)
        self._add_joins(item)

    @property
    def _counted(self) -> tuple[TableName, ...]:
        return tuple(dict.fromkeys(table for source in self.sources for table in source.tables))

    def _source(self, column: exp.Column) -> Flow:
        """Return a column's table. A bare name is an output's, or else in the only table of unknown columns."""
        if column.table:
            return self.visible.get(column.table, Flow())
        unknown = [flow for flow in self.visible.values() if flow.is_table and not flow.columns]
        if len(unknown) == 1 and column.name not in self.outputs:
            return unknown[0]
        return Flow(tuple(self.outputs.items()))

    def links(self, part: Any, level: int) -> Links:
        """Return the columns that an expression comes from, each linked at `level` or higher."""
        if isinstance(part, exp.Alias | exp.Paren):
            return self.links(part.this, level)
        if isinstance(part, exp.Star | exp.TableColumn) or (isinstance(part, exp.Column) and part.is_star):
            raise UnresolvedError("the columns of a * or of a whole row are not known")
        if isinstance(part, exp.Column):
            return _at_least(level, self._source(part).of(part.name))
        level = max(level, DERIVED)
        if isinstance(part, exp.Count) and not part.find(exp.Column):
            return frozenset((table, None, level) for table in self._counted)
        if isinstance(part, exp.Query | exp.Exists):
            return self._links_of_subquery(part, level)
        return self._links_of_operands(part, level)

    def _links_of_subquery(self, part: exp.Query | exp.Exists, level: int) -> Links:
        if isinstance(part, exp.Exists):
            inner = _flow(part.this, self.tables, self.visible)
            return inner.rows or frozenset((table, None, level) for table in inner.tables)
        inner = _flow(part, self.tables, self.visible)
        return _at_least(level, inner.values) | inner.rows

    def _links_of_operands(self, part: Any, level: int) -> Links:
        """Return the links of all that is in an expression. A window, filter or order only influences its value."""
        only_influences = isinstance(part, exp.Window | exp.Filter | exp.Order)
        if isinstance(part, exp.Order) and _orders_its_values(part):
            only_influences = False
        operands = list(part.iter_expressions())
        if isinstance(part, exp.Window) and part.alias and part.arg_key != "windows":  # it uses a named window
            operands += self.select.args.get("windows") or []
        found = _NONE
        for operand in operands:
            found |= self.links(operand, INFLUENCE if only_influences and operand is not part.this else level)
        return found
