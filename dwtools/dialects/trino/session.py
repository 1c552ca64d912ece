"""Writing to Iceberg tables. A transaction only collects changes, and its end gives each table one statement."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import sqlalchemy as sa
from sqlalchemy.sql import visitors

from dwtools.core.errors import EngineError
from dwtools.core.names import is_ours
from dwtools.core.types import Column, Type
from dwtools.dialects.rows import Match, Raw, Rows, Wanted
from dwtools.dialects.session import Relation, Shape, TableName
from dwtools.dialects.sql import quote
from dwtools.dialects.trino.commits import INTENT, Commits, Step
from dwtools.dialects.trino.pending import Alter, Insert, Pending
from dwtools.dialects.trino.reading import TrinoReader
from dwtools.dialects.trino.scratch import Scratch, is_scratch
from dwtools.dialects.trino.statements import to_sql
from dwtools.dialects.trino.types import column_of, literal, spell
from dwtools.dialects.trino.upload import upload
from dwtools.dialects.trino.widening import widening
from dwtools.dialects.trino.workspace import ClusterWorkspace
from dwtools.dialects.workspace import Workspace


@dataclass
class _Transaction:
    scratch: Scratch
    tables: dict[TableName, Pending] = field(default_factory=dict)  # in the order of their first change
    views: list[Step] = field(default_factory=list)

    def steps(self) -> list[Step]:
        tables = []
        for name, pending in self.tables.items():
            step = Step(pending.statement(), name.name, name.schema, pending.written, pending.is_new)
            if not (pending.is_new or is_ours(name.name)):
                step = replace(step, outcome=pending.outcome(), types=dict(pending.types))
            tables.append(step)
        if len(tables) > 1:
            return [*tables[:-1], *self.views, tables[-1]]
        return [*tables, *self.views]


class TrinoSession(TrinoReader):
    _work: _Transaction | None = None

    def _in_cluster(self, rows: Rows, scratch: Scratch) -> str:
        """Return a query for the rows. It reads only tables of `scratch`, since it may be run again after a crash."""
        if isinstance(rows.workspace, ClusterWorkspace):
            return f"SELECT * FROM {self.qualified(scratch.keep(rows.workspace.written(rows)))}"
        return upload(self, scratch, rows)

    def stage(self, workspace: Workspace, relation: Relation, columns: Sequence[Column], wanted: Wanted = None) -> Raw:
        if isinstance(workspace, ClusterWorkspace):
            return workspace.take(self, relation, columns, wanted, copies=True)
        return super().stage(workspace, relation, columns, wanted)

    def stored(self, workspace: Workspace, table: TableName, columns: Sequence[Column], wanted: Wanted) -> Raw:
        if isinstance(workspace, ClusterWorkspace):
            return workspace.take(self, table, columns, wanted, copies=False)
        return super().stored(workspace, table, columns, wanted)

    # Transactions

    @cached_property
    def _commits(self) -> Commits:
        if not self.write:
            raise EngineError(f"{self.address.label} was opened only to be read.")
        return Commits(self)

    @contextmanager
    def lock(self, name: str) -> Iterator[None]:
        """Hold a lock, and first finish any commit that its last holder died in the middle of."""
        with super().lock(name):
            if self.write:
                self._commits.catch_up()
            yield

    @contextmanager
    def transaction(self) -> Iterator[None]:
        if self._commits.is_in_doubt:
            self._commits.catch_up()
        with closing(Scratch(self)) as scratch:
            work = _Transaction(scratch)
            self._work = work
            try:
                yield
                if steps := work.steps():
                    self._commits.commit(steps)
            finally:
                self._work = None
                if self._commits.is_in_doubt:
                    scratch.abandon()

    @contextmanager
    def _working(self) -> Iterator[_Transaction]:
        with nullcontext() if self._work else self.transaction():
            assert self._work is not None
            yield self._work

    def _own(self, table: TableName) -> TableName:
        return TableName(table.name.lower(), (table.schema or self.default_schema()).lower())

    def _changed(self, table: TableName) -> Pending | None:
        return self._work.tables.get(self._own(table)) if self._work else None

    def _pending(self, table: TableName) -> Pending:
        return self._changed(table) or Pending(self.qualified(table), self.types_of(table))

    def _sql(self, statement: sa.ClauseElement) -> str:
        """Return a statement's SQL, in which a transaction sees its own changes."""

        def overlay(table: TableName) -> str | None:
            pending = self._changed(table)
            return pending.as_it_will_be() if pending else None

        return to_sql(statement, overlay)

    def _insert(self, work: _Transaction, table: TableName, edit: Insert, count: int) -> None:
        pending = self._pending(table)
        if lacking := set(edit.names) - pending.types.keys():
            raise EngineError(f"{table} in {self.address.label} has no column {min(lacking)!r}.")
        work.tables[self._own(table)] = pending.then(edit, pending.written + count)

    def _edit(self, work: _Transaction, table: TableName, pending: Pending, edit: Alter) -> int:
        ((found, written),) = self.run(pending.tally(edit))
        if found:
            work.tables[self._own(table)] = pending.then(edit, written)
        return int(found)

    def execute(self, statement: Any) -> int:
        if not isinstance(statement, sa.Insert | sa.Update | sa.Delete):
            self._define(to_sql(statement))
            return -1
        target: Any = statement.table
        table = TableName(target.name, target.schema)
        given: Any = {} if isinstance(statement, sa.Delete) else statement._values or {}
        values = {str(getattr(name, "name", name)).lower(): to_sql(value) for name, value in given.items()}
        with self._working() as work:
            if isinstance(statement, sa.Insert):
                row = ", ".join(f"{value} AS {quote(name)}" for name, value in values.items())
                self._insert(work, table, Insert(f"SELECT {row}", tuple(values)), 1)
                return 1
            where = sa.true() if statement.whereclause is None else statement.whereclause
            reads = tuple(c.name.lower() for c in visitors.iterate(where) if isinstance(c, sa.ColumnClause))
            edit = Alter(values or None, to_sql(where, include_table=False), reads)
            return self._edit(work, table, self._pending(table), edit)

    # The catalog

    def _define(self, sql: str) -> None:
        self._commits.send(sql)

    def tables(self, schema: str | None, *, views: bool = True) -> list[str]:
        found = {name for name, is_view in self.listed(schema).items() if views or not is_view}
        own = self._own(TableName("", schema)).schema
        found |= {table.name for table in (self._work.tables if self._work else ()) if table.schema == own}
        return sorted(name for name in found if name != INTENT.name and not is_scratch(name))

    def describe(self, relation: Relation) -> Shape:
        if isinstance(relation, TableName) and (pending := self._changed(relation)) and pending.is_new:
            return Shape(tuple(column_of(*column) for column in pending.types.items()))
        return super().describe(relation)

    def create(self, table: TableName, columns: Sequence[Column], key: Sequence[str] = ()) -> None:
        types = {column.name.lower(): spell(column.type) for column in columns}
        if len(types) < len(columns):
            raise EngineError(f"{table} cannot have columns that differ only in letter case. Rename one.")
        with self._working() as work:
            self.make_schema(table.schema)
            work.tables[self._own(table)] = Pending(self.qualified(table), types, is_new=True)

    def add_column(self, table: TableName, column: Column) -> None:
        self._define(f"ALTER TABLE {self.qualified(table)} ADD COLUMN {quote(column.name)} {spell(column.type)}")

    def rename(self, table: TableName, new: TableName) -> None:
        with self._commits.alone():
            self._define(f"ALTER TABLE {self.qualified(table)} RENAME TO {self.qualified(new)}")

    def widen(self, table: TableName, stored: Column, type: Type) -> None:
        with self._commits.alone():
            self._define(widening(self, table, stored, type))

    def define_view(self, view: TableName, select: sa.Select[Any] | None) -> None:
        name = self.qualified(view)
        sql = f"DROP VIEW IF EXISTS {name}" if select is None else f"CREATE OR REPLACE VIEW {name} AS {to_sql(select)}"
        with self._working() as work:
            work.views.append(Step(sql))

    def index(self, table: TableName, key: Sequence[Column]) -> None:
        """Do nothing, since Iceberg has no indexes."""

    def analyze(self, table: TableName) -> None:
        self.run(f"ANALYZE {self.qualified(table)}")

    # Rows in bulk

    def insert(self, table: TableName, rows: Rows) -> None:
        if count := rows.workspace.count(rows.select.subquery()):
            with self._working() as work:
                names = tuple(column.name.lower() for column in rows.columns)
                self._insert(work, table, Insert(self._in_cluster(rows, work.scratch), names), count)

    def update(self, table: TableName, rows: Rows, match: Match) -> int:
        values = {c.name.lower(): f"given.{quote(c.name)}" for c in rows.columns if c.name not in match.equal}
        return self._match(table, rows, match, values)

    def delete(self, table: TableName, rows: Rows, match: Match) -> int:
        return self._match(table, rows, match, None)

    def _match(self, table: TableName, rows: Rows, match: Match, values: dict[str, str] | None) -> int:
        pending = self._pending(table)
        equal = [name.lower() for name in match.equal]
        null = [name.lower() for name in match.null]
        condition = " AND ".join([*map(pending.equal, equal), *(f"stored.{quote(name)} IS NULL" for name in null)])
        with self._working() as work:
            source = self._in_cluster(rows, work.scratch)
            if values is None:  # rows that differ only in other columns are one key
                source = f"SELECT {', '.join(map(quote, equal)) or literal(True) + ' AS dw_any'} FROM ({source})"
            return self._edit(work, table, pending, Alter(values, condition or "TRUE", (*equal, *null), source))
