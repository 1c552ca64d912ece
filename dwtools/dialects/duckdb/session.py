"""DuckDB as a database: its connection, its catalog, and its rows in bulk."""

from __future__ import annotations

import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import duckdb
import pyarrow as pa
import sqlalchemy as sa

from dwtools.core.address import Address
from dwtools.core.errors import ConfigError, DataError, OutOfMemoryError
from dwtools.core.progress import track
from dwtools.core.temporary import TemporaryFolder
from dwtools.core.types import INTEGER, TEXT, Column, Type
from dwtools.dialects import file_modes
from dwtools.dialects.duckdb import memory
from dwtools.dialects.duckdb.compiler import (
    as_text,
    canonical,
    cast,
    column_of,
    declared,
    exactly,
    literal,
    raw_parts,
    spell,
    to_sql,
)
from dwtools.dialects.duckdb.spilling import close_database, spill_privately
from dwtools.dialects.rows import Match, Raw, Rows, Wanted
from dwtools.dialects.session import Query, Reference, Relation, Session, Shape, TableName
from dwtools.dialects.sql import Expression, Verbatim, quote

if TYPE_CHECKING:
    from dwtools.dialects.workspace import Workspace

_BATCH_ROWS = 65_536
# No extension is fetched from the network, and no Python variable is mistaken for a table.
_SETTINGS = """SET autoinstall_known_extensions = false; SET python_enable_replacements = false;
SET TimeZone = 'UTC'; SET Calendar = 'gregorian'; SELECT current_setting('enable_progress_bar')"""
_WITHOUT_VALUES = (duckdb.CatalogException, duckdb.BinderException, duckdb.ParserException, duckdb.IOException)
_TRANSIENT = re.compile(
    r"^TransactionContext Error.*[Cc]onflict|No space left on device|Disk quota exceeded|enough space"
)
_ALTERS = re.compile(r"\s*(CREATE (?!TEMPORARY)|DROP (?!TABLE dw_work_)|ALTER|COPY FROM)", re.IGNORECASE)
_WRITES_NOTHING = re.compile(r"\s*(SELECT|DESCRIBE|BEGIN|CREATE TEMPORARY|DROP TABLE dw_work_)", re.IGNORECASE)
_OPENING = threading.RLock()  # a file that one thread is closing cannot be opened by another


class DuckDBSession(Session):
    _epoch = object()  # a new one whenever this process, which alone can write to its open files, alters a catalog

    def __init__(self, address: Address, *, write: bool, wait: float) -> None:
        super().__init__(address, write=write, wait=wait)
        self._files: list[Path] = []  # that views read
        self._listings: dict[tuple[str | None, bool], tuple[object, list[str]]] = {}
        self._in_transaction = False
        self._has_altered = False  # the catalog, in the open transaction
        self._triggered: set[str] | None = None  # the tables that have triggers, once they have been listed

    @cached_property
    def folder(self) -> Path:
        """A private folder that goes with the session."""
        return self._resources.enter_context(TemporaryFolder.make())

    def _connect(self) -> duckdb.DuckDBPyConnection:
        path = self.address.path
        with self._errors():
            if path is None or not (self.write or path.exists()):
                connection = duckdb.connect(config={"temp_directory": str(self.folder / "spill")})
            else:
                connection = self._open_file(path)
            self._resources.callback(self._disconnect, connection)
            self._share = self._resources.enter_context(memory.sharing(connection, path))
            if connection.execute(_SETTINGS).fetchall() == [(True,)]:  # in Jupyter, setting it needlessly can fail
                connection.execute("SET enable_progress_bar = false")
        return connection

    def _disconnect(self, connection: duckdb.DuckDBPyConnection) -> None:
        with self._errors(), _OPENING if self.address.path else nullcontext():
            self._remove_unused_wal(connection)
            close_database(connection, self.address.path)

    def _open_file(self, path: Path) -> duckdb.DuckDBPyConnection:
        if self.write:
            file_modes.make_with(path, lambda draft: duckdb.connect(draft).close())
        opened = []

        def attempt() -> bool:
            # One process must open a file in one mode, so a reader joins a writer that is already here.
            for read_only in (False,) if self.write else (True, False):
                try:
                    with _OPENING:
                        opened.append(duckdb.connect(path, read_only=read_only))
                        spill_privately(opened[0], path, self.write)
                    return True
                except duckdb.ConnectionException:
                    continue
                except duckdb.IOException as error:
                    if not re.search("set lock on file|used by another process", str(error)):
                        raise
                    break
            return False

        self._patiently(attempt, f"{self.address.label}, which another connection has open")
        return opened[0]

    @contextmanager
    def _errors(self) -> Iterator[None]:
        """Within this block, raise DuckDB's errors as our own."""
        try:
            yield
        except duckdb.Error as error:
            message = str(error)
            if files := self._damaged_files(message):
                names = " or ".join(dict.fromkeys(path.name for path in files))
                raise DataError(f"{names} cannot be read as parquet: it is damaged. Export it again.") from None
            if isinstance(error, duckdb.OutOfMemoryException) and "max_temp_directory_size" not in message:
                raise OutOfMemoryError(f"{self.address.label}: Out of Memory. {memory.ADVICE}") from None
            quotes_values = not isinstance(error, _WITHOUT_VALUES)
            raise self._failure(message, quotes_values=quotes_values, is_transient=_is_transient(error)) from None

    def _damaged_files(self, message: str) -> list[Path]:
        """Return the Parquet files that an error names. If it is about Parquet but names none, it may be any."""
        if named := [path for path in self._files if str(path) in message]:
            return named
        return self._files if re.search("(?i)TProtocol|parquet|decompress", message) else []

    @contextmanager
    def lent(self) -> Iterator[duckdb.DuckDBPyConnection]:
        """Give the connection itself, to a library that writes its own SQL. Its errors are scrubbed as ours are."""
        with self._errors():
            yield self._connection

    def _run(self, sql: str) -> Any:
        with self._errors():
            connection = self._connection
            if not self._in_transaction:
                self._share.adjust(connection)
            with self._guarding_wal(sql):
                result = connection.execute(sql)
        if _ALTERS.match(sql):
            DuckDBSession._epoch = object()
            self._has_altered = True
        return result

    @contextmanager
    def _guarding_wal(self, sql: str) -> Iterator[None]:
        """Keep the write-ahead log as private as its database.

        DuckDB deletes it at each checkpoint, and makes it anew with the umask's mode, unless it finds one.
        """
        path = self.address.path
        may_commit = sql == "COMMIT" or not (self._in_transaction or _WRITES_NOTHING.match(sql))
        if not (path and self.write and may_commit):
            yield
            return
        wal = _wal_of(path)
        file_modes.file_beside(path, wal)
        yield
        if wal.exists():  # another thread's checkpoint may have come in between
            file_modes.file_beside(path, wal)

    def _remove_unused_wal(self, connection: duckdb.DuckDBPyConnection) -> None:
        """Remove an empty write-ahead log. On closing a file, DuckDB removes only one that it has written to."""
        if not (self.address.path and self.write):
            return
        wal = _wal_of(self.address.path)
        with suppress(OSError, duckdb.Error):
            if not wal.stat().st_size and connection.execute("FROM duckdb_connection_count()").fetchall() == [(1,)]:
                wal.unlink()

    def keep_within(self, ceiling: memory.Settings | None) -> None:
        """Use no more than so many bytes and threads, even if there are more."""
        self._ensure_connected()
        self._share.ceiling = ceiling

    def execute(self, statement: sa.ClauseElement) -> int:
        return int(self._run(to_sql(statement)).rowcount)

    def fetch(self, statement: sa.ClauseElement) -> list[Any]:
        with self._errors():
            return list(self._run(to_sql(statement)).fetchall())

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self._run("BEGIN")
        self._in_transaction = True
        self._has_altered = False
        try:
            yield
            self._run("COMMIT")
        except BaseException:
            with suppress(duckdb.Error):
                self._connection.execute("ROLLBACK")
            raise
        finally:
            self._in_transaction = False
            if self._has_altered:
                DuckDBSession._epoch = object()

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        with self.transaction():
            self._run("SET current_transaction_invalidation_policy = 'SYNTACTIC_ERRORS_DO_NOT_INVALIDATE'")
            self._listings.clear()
            self.tables(None)  # a transaction starts in a database when it first reads there
            yield

    def bind_type(self, column: Column) -> sa.types.TypeEngine[Any]:
        return declared(column.type)

    # Results as Arrow

    def arrow(self, select: sa.SelectBase) -> pa.Table:
        with self._errors():
            return self._connection.sql(to_sql(select)).to_arrow_table()

    def schema(self, select: sa.Select[Any]) -> pa.Schema:
        return self.arrow(select.limit(0)).schema

    def batches(self, select: sa.SelectBase) -> Iterator[pa.RecordBatch]:
        with self._errors():
            try:
                yield from self._connection.sql(to_sql(select)).to_arrow_reader(_BATCH_ROWS)
            except (OSError, pa.ArrowException) as error:  # how an error in mid-stream arrives
                raise self._failure(str(error), quotes_values=True, is_transient=_is_transient(error)) from None

    # The catalog

    def default_schema(self) -> str:
        return "main"

    def schemas(self) -> list[str]:
        sql = "SELECT schema_name FROM duckdb_schemas() WHERE database_name = current_database()"
        return [name for (name,) in self._run(sql).fetchall()]

    def tables(self, schema: str | None, *, views: bool = True) -> list[str]:
        """List tables from a cache. A load asks often, and each answer takes the longer the more tables there are."""
        epoch, names = self._listings.get((schema, views), (None, []))
        if epoch is not DuckDBSession._epoch:
            epoch = DuckDBSession._epoch
            names = self._list(schema, views)
            if not self._in_transaction:  # which may see an older catalog
                self._listings[schema, views] = epoch, names
        return list(names)

    def _list(self, schema: str | None, views: bool) -> list[str]:
        where = f"database_name = current_database() AND lower(schema_name) = lower({literal(schema or 'main')})"
        sql = f"SELECT table_name FROM duckdb_tables() WHERE {where}"
        if views:
            sql += f" UNION ALL SELECT view_name FROM duckdb_views() WHERE {where} AND NOT internal"
        return sorted(name for (name,) in self._run(sql).fetchall())

    def describe(self, relation: Relation) -> Shape:
        if isinstance(relation, Query):
            with self._errors():
                statements = self._connection.extract_statements(relation.sql)
            if [statement.type for statement in statements] != [duckdb.StatementType.SELECT]:
                raise ConfigError(f"{self.address.label}: a query must be one SELECT statement.")
            rows = self._run(f"DESCRIBE (\n{relation.sql}\n)").fetchall()
            return Shape(tuple(column_of(row[0], row[1]) for row in rows))
        rows = self._run(f"DESCRIBE {_name(relation)}").fetchall()
        return Shape(
            tuple(column_of(row[0], row[1], row[2] == "YES") for row in rows),
            tuple(row[0] for row in rows if row[3] == "PRI"),
            "" if relation.name in self.tables(relation.schema, views=False) else "a view",
        )

    def references(self, table: TableName) -> list[Reference]:
        sql = f"""SELECT constraint_column_names, referenced_table, referenced_column_names
            FROM duckdb_constraints() WHERE constraint_type = 'FOREIGN KEY'
            AND schema_name = {literal(table.schema or "main")} AND table_name = {literal(table.name)}"""
        return [Reference(tuple(ours), parent, tuple(theirs)) for ours, parent, theirs in self._run(sql).fetchall()]

    def create(self, table: TableName, columns: Sequence[Column], key: Sequence[str] = ()) -> None:
        if table.schema:
            self._run(f"CREATE SCHEMA IF NOT EXISTS {quote(table.schema)}")
        self._run(f"CREATE TABLE {_name(table)} ({', '.join(f'{quote(c.name)} {spell(c.type)}' for c in columns)})")

    def add_column(self, table: TableName, column: Column) -> None:
        self._run(f"ALTER TABLE {_name(table)} ADD COLUMN {quote(column.name)} {spell(column.type)}")

    def rename(self, table: TableName, new: TableName) -> None:
        self._run(f"ALTER TABLE {_name(table)} RENAME TO {quote(new.name)}")

    def widen(self, table: TableName, stored: Column, type: Type) -> None:
        value: Expression = sa.column(stored.name)
        using = to_sql(as_text(value, stored.type) if type == TEXT else cast(value, type))
        self._run(f"ALTER TABLE {_name(table)} ALTER COLUMN {quote(stored.name)} TYPE {spell(type)} USING {using}")

    def define_view(self, view: TableName, select: sa.Select[Any] | None) -> None:
        name = _name(view)
        self._run(
            f"DROP VIEW IF EXISTS {name}" if select is None else f"CREATE OR REPLACE VIEW {name} AS {to_sql(select)}"
        )

    def index(self, table: TableName, key: Sequence[Column]) -> None:
        """Do nothing. Hash joins need no index, and one would slow every write."""

    def analyze(self, table: TableName) -> None:
        """Do nothing. Statistics are kept as rows are written."""

    # Rows in bulk

    def head(self, relation: Relation, columns: Sequence[Column], rows: int) -> list[Any]:
        return self.fetch(sa.select(*(cast(value, TEXT) for value in self.clause(relation, columns).c)).limit(rows))

    def stage(self, workspace: Workspace, relation: Relation, columns: Sequence[Column], wanted: Wanted = None) -> Raw:
        source = self.clause(relation, columns)
        select = sa.select(*raw_parts(source, tuple(columns))).where(*self.where(source, wanted))
        batches = track(self.batches(select), f"Reading {self.address.label}")
        return Raw(workspace.receive(self.schema(select), batches), tuple(columns))

    def _read_edge(self, value: Expression, column: Column) -> Expression:
        return cast(value, TEXT)

    def _can_be_edge(self, value: Expression, column: Column) -> list[Expression]:
        return [value.is_not(None)]

    def edge(self, value: Any, column: Column) -> Any:
        """Return a literal of text, which takes the column's type."""
        return Verbatim(literal(value))

    def stored(self, workspace: Workspace, table: TableName, columns: Sequence[Column], wanted: Wanted) -> Raw:
        if workspace.address.path != self.address.path:
            return self.stage(workspace, table, columns, wanted)
        source = self.clause(table, columns)
        select = sa.select(*raw_parts(source, tuple(columns))).where(*self.where(source, wanted))
        return Raw(workspace.view(select), tuple(columns))

    def canonical(self, value: Expression, column: Column) -> Expression:
        return canonical(value, column.type)

    def digest(self, text: Expression) -> Expression:
        return cast(sa.func.concat("0x", sa.func.left(sa.func.md5(text), 15)), INTEGER)

    def insert(self, table: TableName, rows: Rows) -> None:
        names = ", ".join(quote(c.name) for c in rows.columns)
        self._run(f"INSERT INTO {_name(table)} ({names}) {to_sql(rows.select)}")

    def update(self, table: TableName, rows: Rows, match: Match) -> int:
        names = [quote(c.name) for c in rows.columns if c.name not in match.equal]
        return self._merge(table, rows, match, ", ".join(f"{name} = given.{name}" for name in names))

    def delete(self, table: TableName, rows: Rows, match: Match) -> int:
        return self._merge(table, rows, match, None)

    def _has_triggers(self, table: TableName) -> bool:
        if self._triggered is None:
            self._triggered = {name for (name,) in self._run("SELECT table_name FROM duckdb_triggers()").fetchall()}
        return table.name in self._triggered

    def _merge(self, table: TableName, rows: Rows, match: Match, assignments: str | None) -> int:
        """Update the matching rows or, without `assignments`, delete them."""
        on = [f"stored.{quote(name)} IS NULL" for name in match.null]
        for column in rows.columns:
            if column.name in match.equal:
                stored = exactly(sa.literal_column(f"stored.{quote(column.name)}"), column)
                on.append(f"{to_sql(stored)} = given.{quote(column.name)}")
        target = f"{_name(table)} AS stored"
        given = f"({to_sql(rows.select)}) AS given"
        if self._has_triggers(table):  # MERGE refuses such a table
            verb = f"DELETE FROM {target} USING" if assignments is None else f"UPDATE {target} SET {assignments} FROM"
            return self.execute(Verbatim(f"{verb} {given} WHERE {' AND '.join(on)}"))
        action = "DELETE" if assignments is None else f"UPDATE SET {assignments}"
        return self.execute(
            Verbatim(f"MERGE INTO {target} USING {given} ON {' AND '.join(on)} WHEN MATCHED THEN {action}")
        )


def _wal_of(database: Path) -> Path:
    return database.with_name(f"{database.name}.wal")


def _is_transient(error: Exception) -> bool:
    return bool(_TRANSIENT.search(str(error)))


def _name(table: TableName) -> str:
    return ".".join(quote(part) for part in (table.schema, table.name) if part)
