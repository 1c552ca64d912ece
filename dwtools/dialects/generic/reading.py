"""Rows out of a database: by a scan, or by looking keys up."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import sqlalchemy as sa

from dwtools.core import types
from dwtools.core.errors import DataError, needing_room
from dwtools.core.progress import track
from dwtools.core.types import Column, Kind
from dwtools.dialects.generic.catalog import Catalog, SQLType
from dwtools.dialects.rows import Raw, Rows, Wanted
from dwtools.dialects.session import Query, Relation, TableName
from dwtools.dialects.sql import Expression, Verbatim
from dwtools.dialects.values import raw_batch, raw_schema

if TYPE_CHECKING:
    from dwtools.dialects.workspace import Workspace

Batches = Generator[Sequence[Any], None, None]

_BATCH_ROWS = 20_000
_LOOKUP_VALUES = 900  # per statement: under Oracle's 1,000 list items and SQL Server's 2,100 parameters
_LOOKUP_SHARE = 10  # past one key in this many rows, a scan is quicker than looking keys up


class Reading(Catalog):
    def _readable(self, value: Expression, column: Column) -> Expression:
        """Return what to select so that the driver gives the whole value."""
        return value

    def _sent(self, value: Expression, column: Column) -> Expression:
        """Return `_readable`, with whatever else it takes to get each value past the driver."""
        return self._readable(value, column)

    def _select(self, source: sa.FromClause, columns: Sequence[Column]) -> sa.Select[Any]:
        values = (self._sent(source.c[c.name], c) for c in columns)
        return sa.select(*(sa.type_coerce(v, self._read_type(c)) for v, c in zip(values, columns, strict=True)))

    def _read_type(self, column: Column) -> SQLType:
        """Return the type to read a column as. Most have none, since SQLAlchemy's conversions could round values."""
        return sa.Boolean() if column.type == types.BOOLEAN else sa.types.NullType()

    def head(self, relation: Relation, columns: Sequence[Column], rows: int) -> list[Any]:
        return self.fetch(self._select(self.clause(relation, columns), columns).limit(rows))

    def _row_batches(self, statement: Any, pick: Sequence[Column] = ()) -> Batches:
        """Stream a statement's rows in batches. If `pick` names only some of its columns, leave out the others."""
        try:
            with (
                self._using() as connection,
                connection.execute(statement, execution_options={"stream_results": True}) as result,
            ):
                is_part = 0 < len(pick) < len(result.keys())
                picked = result.columns(*(c.name for c in pick)) if is_part else result
                yield from picked.partitions(_BATCH_ROWS)
                if not self._in_transaction:
                    connection.rollback()  # it may not have been a SELECT
        except (ValueError, OverflowError):
            raise DataError(
                f"{self.address.label} holds a value that its driver cannot give, such as a date before the year 1 "
                "or text that is not in its encoding. Correct it, or read a query that converts its column."
            ) from None

    def _receive(self, workspace: Workspace, columns: Sequence[Column], batches: Batches) -> Raw:
        """Put batches in a workspace, by way of a file.

        They are pulled here and not by the workspace's threads, since a driver's connection has one owner.
        """
        schema = raw_schema(columns)
        spool = workspace.folder / "rows.arrow"
        with (
            needing_room(self.address.label),
            closing(batches),
            pa.OSFile(str(spool), "wb") as file,
            pa.ipc.new_stream(file, schema) as writer,
        ):
            for rows in track(batches, f"Reading {self.address.label}"):
                writer.write_batch(raw_batch(rows, columns, schema))
        with pa.OSFile(str(spool)) as file:
            return Raw(workspace.receive(schema, pa.ipc.open_stream(file)), tuple(columns), self.zero_dates)

    def stage(self, workspace: Workspace, relation: Relation, columns: Sequence[Column], wanted: Wanted = None) -> Raw:
        if isinstance(wanted, Rows) and (key := self._worth_looking_up(relation, columns, wanted)):
            keys = workspace.arrow(wanted.select.order_by(*wanted.select.selected_columns))
            return self._receive(workspace, columns, self._look_up(relation, columns, key, keys))
        return self._scan(workspace, relation, columns, wanted)

    def _scan(self, workspace: Workspace, relation: Relation, columns: Sequence[Column], wanted: Wanted) -> Raw:
        source = self.clause(relation, columns)
        where = self.where(source, wanted)
        statement = self._select(source, columns).where(*where)
        is_plain = all(self._readable(source.c[c.name], c) is source.c[c.name] for c in columns)
        if isinstance(relation, Query) and is_plain and not where:
            # Some engines drop, or refuse, the ORDER BY of a subquery.
            return self._receive(workspace, columns, self._row_batches(Verbatim(relation.sql), columns))
        return self._receive(workspace, columns, self._row_batches(statement))

    def _read_edge(self, value: Expression, column: Column) -> Expression:
        return sa.type_coerce(self._readable(value, column), self._read_type(column))

    def _can_look_up(self, column: Column) -> bool:
        """Return whether a value that is sent to the engine is sure to find its equals in this column."""
        return not column.native and column.type.kind is not Kind.FLOAT

    def _worth_looking_up(self, relation: Relation, columns: Sequence[Column], keys: Rows) -> list[Column]:
        """Return the key's columns, or none if a scan is safer or quicker than looking the keys up."""
        by_name = {c.name.lower(): c for c in columns}
        key = [by_name[c.name.lower()] for c in keys.columns]
        if not all(self._can_look_up(c) and c.type == given.type for c, given in zip(key, keys.columns, strict=True)):
            return []
        count = keys.workspace.count(keys.select.subquery())
        is_few = count <= _LOOKUP_VALUES or (
            isinstance(relation, TableName) and count * _LOOKUP_SHARE <= self.count(self.clause(relation))
        )
        return key if is_few else []

    def _look_up(
        self, relation: Relation, columns: Sequence[Column], key: Sequence[Column], wanted: pa.Table
    ) -> Batches:
        source = self.clause(relation, columns)
        places = [columns.index(c) for c in key]
        seen: set[tuple[Any, ...]] = set()
        for chunk in wanted.to_batches(max(_LOOKUP_VALUES // len(key), 1)):
            select = self._select(source, columns)
            for column, values in zip(key, chunk.columns, strict=True):
                part = source.c[column.name]
                # A parameter that took its name from the column would break on a name with a line break in it.
                among = part.in_(sa.bindparam(None, values.drop_null().unique().to_pylist(), part.type, expanding=True))
                select = select.where(among | part.is_(None) if values.null_count else among)
            # A list per key part, or a lax collation, also finds rows that an earlier chunk found.
            rows = [row for row in self.fetch(select) if tuple(row[i] for i in places) not in seen]
            seen.update(tuple(row[i] for i in places) for row in rows)
            if rows:
                yield rows
