"""The embedded DuckDB in which rows from every source are typed and compared, in temporary tables that spill."""

from __future__ import annotations

import glob
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import duckdb
import pyarrow as pa
import sqlalchemy as sa

from dwtools.core.address import Address
from dwtools.core.errors import OutOfMemoryError
from dwtools.core.notes import Note
from dwtools.core.types import INTEGER, Column
from dwtools.dialects.duckdb import memory
from dwtools.dialects.duckdb.compiler import (
    cast,
    column_of,
    literal,
    raw_parts,
    to_sql,
)
from dwtools.dialects.duckdb.session import DuckDBSession
from dwtools.dialects.rows import Raw
from dwtools.dialects.sql import Expression, Verbatim
from dwtools.dialects.values import rows_of

_WIDE = 40
_MANY_ROWS = 65_536
_FRUGAL_THREADS = 4
Done = TypeVar("Done")


class NotPortableError(Exception):
    """A cluster cannot do some work exactly. It is no `Error`, so that it reaches whoever chose the workspace."""


class Workspace(DuckDBSession):
    """A DuckDB session with temporary tables. A DuckDB warehouse's is one, so its stored rows need no copying."""

    is_remote = False  # its rows are in a cluster
    notes: tuple[Note, ...] = ()  # for the result of the work that is done in it

    def __init__(self, address: Address, *, write: bool, wait: float) -> None:
        super().__init__(address, write=write, wait=wait)
        self._numbers = itertools.count()
        self._kept: list[str] = []
        self._counts: dict[sa.FromClause, int] = {}  # of the kept tables' rows

    @classmethod
    def in_memory(cls) -> Workspace:
        return cls(Address("local work", sa.URL.create("duckdb")), write=True, wait=0)

    @classmethod
    def frugally(cls, work: Callable[[Workspace], Done]) -> Done:
        """Do some work in little memory, spilling the rest. If rows are too wide for that, start again with all."""
        with suppress(OutOfMemoryError), closing(cls.in_memory()) as workspace:
            threads = min(workspace.scalar(sa.select(sa.func.current_setting("threads"))), _FRUGAL_THREADS)
            workspace.keep_within((threads * memory.PER_THREAD, threads))
            return work(workspace)
        with closing(cls.in_memory()) as workspace:
            return work(workspace)

    def keep(self, select: sa.SelectBase, numbered: bool = False) -> sa.TableClause:
        """Store a query's rows in a temporary table. If `numbered`, the table's `rowid` numbers them in order."""
        name = f"dw_work_{next(self._numbers)}"
        columns = list(select.selected_columns.keys())
        if numbered:
            columns.append("rowid")
        table = sa.table(name, *map(sa.column, dict.fromkeys(columns)))
        self._counts[table] = self._run(f"CREATE TEMPORARY TABLE {name} AS {to_sql(select)}").fetchall()[0][0]
        self._kept.append(name)
        return table

    def _known_count(self, rows: sa.FromClause, where: Sequence[Expression]) -> int | None:
        """Return how many rows meet `where`, or None if that takes a query. An empty table has none that do."""
        known = self._counts.get(rows)
        return None if known and where else known

    def is_known_empty(self, rows: sa.FromClause) -> bool:
        return self._known_count(rows, ()) == 0

    def count(self, rows: sa.FromClause, *where: Expression) -> int:
        known = self._known_count(rows, where)
        return super().count(rows, *where) if known is None else known

    def any(self, rows: sa.FromClause, *where: Expression) -> bool:
        known = self._known_count(rows, where)
        return super().any(rows, *where) if known is None else known > 0

    @contextmanager
    def sweeping(self) -> Iterator[Callable[[Any], Any]]:
        """Drop the tables that are kept within this block, but for those passed to the function that it gives."""
        first = len(self._kept)
        spared = set()

        def spare(table: Any) -> Any:
            spared.add(table.name)
            return table

        yield spare
        made = self._kept[first:]
        self._kept = self._kept[:first]
        self._kept += [name for name in made if name in spared]
        for name in set(made) - spared:
            self._drop(name)

    def _drop(self, name: str) -> None:
        self._run(f"DROP TABLE {name}")

    @property
    def local(self) -> Workspace:
        """A workspace in this process: itself, unless it is remote."""
        return self

    def fetched(self, rows: sa.FromClause) -> sa.FromClause:
        """Return some of this workspace's rows as rows of the `local` one."""
        return rows

    def sent(self, rows: sa.FromClause) -> sa.FromClause:
        """Return a few rows of the `local` workspace as rows of this one."""
        return rows

    def view(self, select: sa.SelectBase) -> sa.TableClause:
        """Name a query, so that the statements built on it stay short."""
        name = f"dw_work_{next(self._numbers)}"
        self._run(f"CREATE TEMPORARY VIEW {name} AS {to_sql(select)}")
        return sa.table(name, *map(sa.column, select.selected_columns.keys()))

    def by_column(self, select: sa.Select[Any]) -> sa.TableClause:
        """Name rows that each column will query in turn.

        A view is bound whole each time, so a wide one is kept instead.
        """
        return self.keep(select) if len(select.selected_columns) > _WIDE else self.view(select)

    def receive(
        self,
        schema: pa.Schema,
        batches: Iterable[pa.RecordBatch],
        parts: Callable[[sa.FromClause], Sequence[Expression]] = lambda stream: list(stream.c),
    ) -> sa.TableClause:
        """Keep a stream of Arrow batches, or the `parts` selected from it."""
        failures: list[BaseException] = []

        def guarded() -> Iterator[pa.RecordBatch]:
            try:
                yield from batches
            except (Exception, KeyboardInterrupt) as error:  # DuckDB would flatten it into a message of its own
                failures.append(error)

        with self._registered(pa.RecordBatchReader.from_batches(schema, guarded())) as stream:
            kept = self.keep(sa.select(*parts(stream)), numbered=True)
        if failures:
            raise failures[0]
        return kept

    def receive_arrow(self, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Raw:
        """Stage Arrow data of any types."""
        numbered = pa.schema(field.with_name(f"c{i}") for i, field in enumerate(schema))
        with self._registered(numbered.empty_table()) as empty:
            described = self._run(f"DESCRIBE {empty.name}").fetchall()
        columns = tuple(column_of(name, row[1]) for name, row in zip(schema.names, described, strict=True))
        renamed = (batch.rename_columns(numbered.names) for batch in batches)
        return Raw(self.receive(numbered, renamed, lambda stream: raw_parts(stream, columns)), columns)

    def read_csv(self, path: Path, delimiter: str, quote: str, width: int, skip: int) -> sa.TableClause | None:
        """Read a UTF-8 file, after `skip` lines, as text fields t0, t1, ... Return None if any row is irregular."""
        names = [f"t{i}" for i in range(width)]
        table = sa.table(f"dw_work_{next(self._numbers)}", *map(sa.column, [*names, "rowid"]))
        sql = f"""CREATE TEMPORARY TABLE {table.name} AS FROM read_csv({literal(glob.escape(str(path)))},
            auto_detect = false, header = false, skip = {skip}, strict_mode = true, allow_quoted_nulls = false,
            delim = {literal(delimiter)}, quote = {literal(quote)}, escape = {literal(quote)},
            hive_partitioning = false, columns = {dict.fromkeys(names, "VARCHAR")})"""
        with self._errors(), suppress(duckdb.InvalidInputException, duckdb.NotImplementedException):
            self._connection.execute(sql)
            return table
        return None

    def read_parquet(self, path: Path, names: Sequence[str]) -> Raw:
        """Return a view of a Parquet file, whose `rowid` is the row's place in it."""
        self._files.append(path)
        numbered = [f"c{i}" for i in range(len(names))]
        file = f"read_parquet({literal(glob.escape(str(path)))}, hive_partitioning = false, file_row_number = true)"
        named = Verbatim(f"SELECT * FROM {file} AS file({', '.join(numbered)}, rowid)")
        described = self._run(f"DESCRIBE {named.text}").fetchall()
        columns = tuple(column_of(name, row[1]) for name, row in zip(names, described, strict=False))
        source = named.columns(*map(sa.column, numbered)).subquery("parquet")
        return Raw(self.view(sa.select(*raw_parts(source, columns), sa.column("rowid"))), columns)

    @contextmanager
    def _registered(self, data: pa.Table | pa.RecordBatchReader) -> Iterator[sa.TableClause]:
        name = f"dw_stream_{next(self._numbers)}"
        with self._errors():
            self._connection.register(name, data)
        try:
            yield sa.table(name, *map(sa.column, data.schema.names))
        finally:
            with suppress(duckdb.Error):
                self._connection.unregister(name)

    def values(self, select: sa.SelectBase) -> list[Any]:
        """Return rows as `fetch` does, but through Arrow, for results that hold users' values."""
        return rows_of(self.arrow(select))

    def is_plainly_unique(self, rows: sa.FromClause, key: Sequence[Column], *where: Expression) -> bool:
        """Return True if a bitmap shows a key of close integers to be unique.

        That is ten times as quick as grouping.
        """
        if {column.type for column in key} != {INTEGER}:
            return False
        parts = [cast(rows.c[column.name], INTEGER) for column in key]
        ends = (end(part) for part in parts for end in (sa.func.min, sa.func.max))
        ((total, *edges),) = self.fetch(sa.select(sa.func.count(), *ends).where(*where))
        if None in edges or total <= _MANY_ROWS:
            return False
        place: Any = 0
        places = 1
        for part, low, high in zip(parts, edges[::2], edges[1::2], strict=True):
            place = place * (high - low + 1) + (part - low)
            places = places * (high - low + 1)
        if not total <= places < min(total * 64, 10**9):
            return False
        marked = sa.func.bitstring_agg(cast(place, INTEGER), cast(0, INTEGER), cast(places - 1, INTEGER))
        return bool(self.scalar(sa.select(sa.func.bit_count(marked)).where(*where)) == total)

    def repeated(self, rows: sa.FromClause, key: Sequence[Column], *where: Expression) -> sa.TableClause | None:
        """Return the keys that occur more than once, or None if none does."""
        if self.is_known_empty(rows) or self.is_plainly_unique(rows, key, *where):
            return None
        parts = [rows.c[column.name] for column in key]
        found = self.keep(sa.select(*parts).where(*where).group_by(*parts).having(sa.func.count() > 1))
        return found if self.any(found) else None
