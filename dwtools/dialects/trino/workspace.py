"""A workspace in a Trino cluster. A kept query is a scratch table, and a view is a WITH clause."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from dwtools.core import types
from dwtools.core.address import Address
from dwtools.core.types import Column
from dwtools.dialects.rows import Raw, Rows, Wanted
from dwtools.dialects.session import Query, Relation, TableName
from dwtools.dialects.sql import Expression, quote, same
from dwtools.dialects.trino.casts import cast
from dwtools.dialects.trino.compiler import Compiled, Compiler
from dwtools.dialects.trino.reading import TrinoReader
from dwtools.dialects.trino.scratch_schema import ScratchSchema, refusing_unportable
from dwtools.dialects.trino.sources import pinned, raw_rows
from dwtools.dialects.trino.terms import HUGE, NULL, Term, arrow_type, constant, type_of_arrow, type_sql
from dwtools.dialects.values import rows_of
from dwtools.dialects.workspace import NotPortableError, Workspace

_BATCH_ROWS = 20_000
_PARTS = 1024  # rows are numbered within so many random parts, since one node would have to number them all
_INLINE = 20_000  # characters of rows that may be sent again in each query that reads them
_STATEMENT = 400_000  # characters of rows in one INSERT


class ClusterWorkspace(Workspace):
    """A workspace in a cluster. What it does not override, it refuses.

    Its tables have no order, so `rowid` only tells rows apart.
    """

    is_remote = True

    def __init__(self, addresses: Sequence[Address]) -> None:
        super().__init__(addresses[0], write=False, wait=0)
        logins = {(a.url.get_backend_name(), a.url.host, a.url.port, a.url.username) for a in addresses}
        if len(logins) > 1:
            raise NotPortableError("not all of the tables are in it, under one host, port and user")
        self._scratch_schema = self._resources.enter_context(closing(ScratchSchema(addresses)))
        self._tables: dict[str, Compiled] = {}
        self._scratch: dict[str, TableName] = {}
        self._received: dict[tuple[str, ...], sa.TableClause] = {}
        self._answers: dict[str, pa.Table] = {}  # each statement costs time, and no table changes

    def _connect(self) -> Any:
        raise NotPortableError("a step needs SQL that only the embedded database has")

    @cached_property
    def local(self) -> Workspace:
        return self._resources.enter_context(closing(Workspace.in_memory()))

    # Work in progress

    def _compile(self, select: Any) -> Compiled:
        return Compiler(self._tables).compile(select)

    def _sql(self, query: Compiled, values: Sequence[object] | None = None) -> str:
        return Compiler(self._tables).whole(query.sql if values is None else query.select(values), query.uses)

    def _name(self, query: Compiled) -> sa.TableClause:
        name = f"dw_work_{next(self._numbers)}"
        if query.count == 0:
            query = replace(query, sql="SELECT 0 WHERE FALSE", uses=frozenset())
            query = replace(query, sql=query.select([_typed(NULL, type) for type in query.types]))
        self._tables[name] = query
        return sa.table(name, *map(sa.column, query.names))

    def view(self, select: sa.SelectBase) -> sa.TableClause:
        return self._name(self._compile(select))

    def by_column(self, select: sa.Select[Any]) -> sa.TableClause:
        return self.view(select)

    def keep(self, select: sa.SelectBase, numbered: bool = False) -> sa.TableClause:
        return self._keep(self._compile(select), numbered)

    def _keep(self, query: Compiled, numbered: bool, runner: TrinoReader | None = None) -> sa.TableClause:
        if numbered and "rowid" not in query.names:
            number = f"(row_number() OVER (PARTITION BY part) - 1) * {_PARTS} + part AS c{len(query.types)}"
            own = ", ".join(f"c{i}" for i in range(len(query.types)))
            sql = f"SELECT {own}, {number} FROM (SELECT *, random({_PARTS}) AS part FROM ({query.sql}))"
            query = replace(query, sql=sql, types=(*query.types, types.INTEGER), names=(*query.names, "rowid"))
        if query.count == 0:
            return self._name(query)
        values = [_typed(term, term.type) for term in query.columns("q")]
        scratch, name, count = self._scratch_schema.keep(self._sql(query, values), runner)
        table = self._name(Compiled(f"SELECT * FROM {name}", query.types, count, names=query.names))
        self._scratch[table.name] = scratch
        self._kept.append(table.name)
        return table

    def _drop(self, name: str) -> None:
        self._scratch_schema.drop(self._scratch.pop(name))

    def is_plainly_unique(self, rows: sa.FromClause, key: Sequence[Column], *where: Expression) -> bool:
        return False

    def repeated(self, rows: sa.FromClause, key: Sequence[Column], *where: Expression) -> sa.TableClause | None:
        """Return the repeated keys, if any. There seldom are, and asking is quicker than making a table."""
        parts = [rows.c[column.name] for column in key]
        found = sa.select(*parts).where(*where).group_by(*parts).having(sa.func.count() > 1)
        return self.keep(found) if self.any(found.subquery()) else None

    # Rows in

    def take(
        self, session: TrinoReader, relation: Relation, columns: Sequence[Column], wanted: Wanted, copies: bool
    ) -> Raw:
        """Return a relation's rows, which stay in the cluster.

        Unless it `copies`, a table is read in place: as it is now, or as it stays under a writer's lock.
        """
        if not copies and isinstance(relation, TableName) and not isinstance(wanted, Rows):
            version = session.qualified(relation) if session.write else pinned(session, relation)
            if version:
                return Raw(self._name(raw_rows(session, relation, columns, wanted, version)), tuple(columns))
        rows = self._name(raw_rows(session, relation, columns, wanted))
        select = sa.select(rows)
        if isinstance(wanted, Rows) and wanted.workspace is self:
            places = {(column.name.lower(), column.type): f"v{i}" for i, column in enumerate(columns)}
            parts = {places.get((column.name.lower(), column.type), ""): column.name for column in wanted.columns}
            if "" not in parts:
                keys = wanted.select.subquery()
                keys = sa.select(*(keys.c[name].label(part) for part, name in parts.items())).subquery()
                select = select.where(sa.exists().where(same(keys, rows, parts)))
        runner = session if isinstance(relation, Query) else None
        return Raw(self._keep(self._compile(select), copies, runner), tuple(columns))

    def receive(
        self,
        schema: pa.Schema,
        batches: Iterable[pa.RecordBatch],
        parts: Callable[[sa.FromClause], Sequence[Expression]] | None = None,
    ) -> sa.TableClause:
        """Take a few rows, such as the ledger's, which are sent within the SQL. The same rows are sent only once."""
        if parts is not None:
            raise NotPortableError("some rows are not in it")
        term_types = (*map(type_of_arrow, schema.types), types.INTEGER)
        names = (*schema.names, "rowid")
        rows = []
        for rowid, row in enumerate(row for batch in batches for row in rows_of(batch)):
            values = (
                cast(constant(value), term_type) for value, term_type in zip((*row, rowid), term_types, strict=True)
            )
            rows.append(f"({', '.join(map(str, values))})")
        content = (*names, *rows)
        if content not in self._received:
            self._received[content] = self._name(
                Compiled(self._send(rows, len(term_types)), term_types, len(rows), names=names)
            )
        return sa.table(self._received[content].name, *map(sa.column, names))

    def _send(self, rows: Sequence[str], width: int) -> str:
        """Return a query for rows of VALUES. If they are too long to repeat in each query, store them first."""
        columns = ", ".join(f"c{i}" for i in range(width))
        first, *others = (f"SELECT * FROM (VALUES {chunk}) AS sent({columns})" for chunk in _chunks(rows))
        if not others and len(first) <= _INLINE:
            return first
        _, name, _ = self._scratch_schema.keep(first)
        for other in others:
            self._scratch_schema.run(f"INSERT INTO {name} {other}")
        return f"SELECT * FROM {name}"

    def sent(self, rows: sa.FromClause) -> sa.FromClause:
        return self.receive(self.local.schema(sa.select(rows)), self.local.batches(sa.select(rows)))

    # Rows out

    def written(self, rows: Rows) -> str:
        """Return a query for the rows, under their columns' names and in their types."""
        query = self._compile(rows.select)
        values = []
        for term, column in zip(query.columns("q"), rows.columns, strict=True):
            value = cast(term, types.TEXT if column.type == types.UNKNOWN else column.type)
            values.append(f"with_timezone({value}, 'UTC')" if value.type == types.TIMESTAMPTZ else value.sql)
        return f"SELECT * FROM ({self._sql(query, values)}) AS given({', '.join(quote(c.name) for c in rows.columns)})"

    def fetched(self, rows: sa.FromClause) -> sa.FromClause:
        return self.local.receive(self.schema(sa.select(rows)), self.batches(sa.select(rows)))

    def schema(self, select: sa.SelectBase) -> pa.Schema:
        return _schema(self._compile(select))

    def batches(self, select: sa.SelectBase) -> Iterator[pa.RecordBatch]:
        return self._batches(self._compile(select))

    def _batches(self, query: Compiled) -> Iterator[pa.RecordBatch]:
        if query.count == 0:
            return
        schema = _schema(query)
        with refusing_unportable(), self._scratch_schema.reader.cursor(self._sql(query)) as cursor:
            while rows := cursor.fetchmany(_BATCH_ROWS):
                yield pa.record_batch(list(map(pa.array, zip(*rows, strict=True), schema.types)), schema)

    def arrow(self, select: sa.SelectBase) -> pa.Table:
        return self._arrow(self._compile(select))

    def _arrow(self, query: Compiled) -> pa.Table:
        if query.sql not in self._answers:
            self._answers[query.sql] = pa.Table.from_batches(self._batches(query), _schema(query))
        return self._answers[query.sql].rename_columns(query.names)

    def fetch(self, statement: sa.ClauseElement) -> list[Any]:
        query = self._compile(statement)
        return [
            tuple(int(v) if type == HUGE and v is not None else v for v, type in zip(row, query.types, strict=True))
            for row in rows_of(self._arrow(query))
        ]

    def _known_count(self, rows: sa.FromClause, where: Sequence[Expression]) -> int | None:
        return self._compile(sa.select(sa.true()).select_from(rows).where(*where)).count


def _typed(term: Term, type: Any) -> str:
    return f"CAST({term} AS {type_sql(type)})"


def _schema(query: Compiled) -> pa.Schema:
    return pa.schema(zip(query.names, map(arrow_type, query.types), strict=True))


def _chunks(rows: Sequence[str]) -> Iterator[str]:
    chunk: list[str] = []
    size = 0
    for row in rows:
        if chunk and size + len(row) > _STATEMENT:
            yield ", ".join(chunk)
            chunk = []
            size = 0
        chunk.append(row)
        size += len(row)
    yield ", ".join(chunk)
