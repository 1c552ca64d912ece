"""The contract that every engine meets: a `Session`, and how it names and describes tables."""

from __future__ import annotations

import hashlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import sqlalchemy as sa

from dwtools.core.address import Address
from dwtools.core.errors import ConfigError, EngineError, TransientError
from dwtools.core.task import task
from dwtools.core.types import DATES, Column, Kind, Type
from dwtools.dialects import file_locks
from dwtools.dialects.file_locks import Lock
from dwtools.dialects.redaction import redacted_message
from dwtools.dialects.rows import Condition, Match, Point, Range, Raw, Rows, Wanted
from dwtools.dialects.sql import Expression, Verbatim
from dwtools.dialects.waiting import patiently

if TYPE_CHECKING:
    from dwtools.dialects.workspace import Workspace


@dataclass(frozen=True)
class TableName:
    """A table or a view. Without a schema, it is in the session's default one."""

    name: str
    schema: str | None = None

    def __str__(self) -> str:
        return f"{self.schema}.{self.name}" if self.schema else self.name


@dataclass(frozen=True)
class Reference:
    """A foreign key: its columns, and the table and columns that they point to."""

    columns: tuple[str, ...]
    parent: str
    parent_columns: tuple[str, ...]


@dataclass(frozen=True)
class Query:
    """A user's SELECT, in its engine's own SQL."""

    sql: str


Relation = TableName | Query


@dataclass(frozen=True)
class Shape:
    """The columns of a table, view or query, and whether a load can write to it."""

    columns: tuple[Column, ...]
    primary_key: tuple[str, ...] = ()
    unwritable: str = ""  # why a load cannot write here, such as "a view"


@dataclass(frozen=True)
class Definition:
    """How a table or a view is defined. SQL that the login may not read is empty."""

    columns: tuple[str, ...]
    view_sql: str | None = None  # a SELECT, or the whole CREATE statement. None for a table.
    generated: Mapping[str, str] = field(default_factory=dict)  # each generated column's expression
    is_foreign: bool = False  # its rows are another database's, where its columns may have other names

    @classmethod
    def from_columns(cls, columns: Sequence[tuple[str, str | None]], view_sql: str | None) -> Definition:
        """Return the definition with these columns: names, each with its expression if it is generated."""
        generated = {name: expression for name, expression in columns if expression is not None}
        return cls(tuple(name for name, _ in columns), view_sql, generated)


class Session(ABC):
    """One connection to one database, open only for the length of a call.

    To add an engine, subclass `generic.GenericSession`, which does all of this with portable SQL. Set the facts and
    override the primitives in which the engine differs, and list the class in `dialects/__init__.py`.

    Three rules hold for every primitive. It never changes a value in silence. It raises a driver's error as `_failure`
    returns it, so that no password or cell is shown. It waits for another session for at most `wait` seconds.
    """

    # Facts about the engine
    checksums: ClassVar[bool] = False  # comparing by checksums, with `canonical` and `digest`, beats fetching rows
    server_locks: ClassVar[bool] = False  # `_lock` takes the server's locks, which go when the connection does
    has_schemas: ClassVar[bool] = True  # a table's name may have a schema
    zero_dates: ClassVar[bool] = False  # it may give the date 0000-00-00, which is read as NULL
    max_name_bytes: ClassVar[int | None] = None  # the longest name of a table or column, or None for no limit

    # What it can store. A load writes no row with a value that the engine would refuse or change.
    holds_nan: ClassVar[bool] = True
    holds_infinity: ClassVar[bool] = True
    holds_nul: ClassVar[bool] = True  # the character U+0000, in text
    holds_empty_text: ClassVar[bool] = True  # as something other than NULL
    max_key_bytes: ClassVar[int | None] = None  # the longest key that it can index, or None for no limit

    def __init__(self, address: Address, *, write: bool, wait: float) -> None:
        self.address = address
        self.write = write
        self.wait = wait
        self._resources = ExitStack()
        self._open: Any = None

    @abstractmethod
    def _connect(self) -> Any:
        """Open and return the driver's connection, and have `_resources` close it.

        Without `write`, it must be read-only if the engine allows.
        """

    @property
    def _connection(self) -> Any:
        """The driver's connection, which is opened on first use."""
        self._ensure_connected()
        return self._open

    def _ensure_connected(self) -> None:
        """Connect, unless that is done. It is put off so that a lock can be waited for without holding a file."""
        task().heed()
        if self._open is None:  # cached_property, in Python 3.11, would make other threads' sessions wait too
            self._open = self._connect()

    @property
    def backend(self) -> str:
        """SQLAlchemy's name for the engine, such as "postgresql" or "mssql"."""
        return self.address.url.get_backend_name()

    def close(self) -> None:
        self._resources.close()

    # Statements

    @abstractmethod
    def execute(self, statement: sa.ClauseElement) -> int:
        """Run a statement, and return how many rows it touched. Outside `transaction`, it commits at once."""

    @abstractmethod
    def fetch(self, statement: sa.ClauseElement) -> list[Any]:
        """Return all the rows of a small result, as tuples."""

    @abstractmethod
    def transaction(self) -> AbstractContextManager[None]:
        """Return a block whose writes are all committed when it ends, or all undone if it raises an error."""

    def snapshot(self) -> AbstractContextManager[None]:
        """Return a block in which every read sees the database as it is now."""
        raise ConfigError(f"dwtools cannot hold a snapshot of {self.address.label}. Read its tables one by one.")

    def join(self) -> AbstractContextManager[Session] | None:
        """Return a block with another session within this one's snapshot, or None if the engine cannot give one."""
        return None

    def has_free_snapshots(self) -> bool:
        """Return whether `snapshot` works, and makes no writer wait."""
        return False

    def outside_snapshots(self, relations: Sequence[Relation]) -> list[Relation]:
        """Return those of these tables, views and queries whose rows may change even within a snapshot."""
        return []

    def release_tables(self) -> None:  # noqa: B027
        """Within a snapshot, give up the locks on the tables that have been read."""

    def rebuilt_tables(self) -> list[str]:
        """Return the tables that were read within a snapshot, but seem empty to it since they have been rebuilt."""
        return []

    def file_stamp(self) -> tuple[tuple[int, int], ...] | None:
        """Return a value that changes with each commit to a database file. It is None for a server."""
        if (path := self.address.path) is None:
            return None
        found = []
        for file in (path, path.with_name(f"{path.name}.wal")):
            with suppress(FileNotFoundError):
                status = file.stat()
                found.append((status.st_mtime_ns, status.st_size))
        return tuple(found)

    def ping(self) -> None:
        """Raise an error if the connection has been lost."""
        self.fetch(sa.select(sa.literal_column("1")))

    def scalar(self, statement: sa.ClauseElement) -> Any:
        """Return the first value of the first row, or None if there is no row."""
        rows = self.fetch(statement)
        return rows[0][0] if rows else None

    def count(self, rows: sa.FromClause, *where: Expression) -> int:
        return int(self.scalar(sa.select(sa.func.count()).select_from(rows).where(*where)))

    def any(self, rows: sa.FromClause, *where: Expression) -> bool:
        return bool(self.fetch(sa.select(sa.literal_column("1")).select_from(rows).where(*where).limit(1)))

    def greatest(self, value: Expression, column: Column, *where: Expression) -> Any:
        """Return a column's greatest value, as the driver gives it. A time without a zone is in UTC."""
        return self.scalar(sa.select(sa.type_coerce(sa.func.max(value), sa.types.NullType())).where(*where))

    def clause(self, relation: Relation, columns: Sequence[Column] = ()) -> sa.FromClause:
        """Return a table or query as something to select from. Its columns bind values by `bind_type`."""
        typed = [sa.column(c.name, self.bind_type(c)) for c in columns]
        if isinstance(relation, Query):
            return Verbatim(f"\n{relation.sql}\n").columns(*typed).subquery("dw_query")
        return sa.table(relation.name, *typed, schema=relation.schema)

    @abstractmethod
    def bind_type(self, column: Column) -> sa.types.TypeEngine[Any]:
        """Return the SQLAlchemy type that sends this column's values to the driver without changing them."""

    # The catalog

    @abstractmethod
    def default_schema(self) -> str | None:
        """Return the schema of a table that is named without one, or None if the engine has no such name."""

    @abstractmethod
    def schemas(self) -> list[str]:
        """Return the names of the schemas that the login can see."""

    @abstractmethod
    def tables(self, schema: str | None, *, views: bool = True) -> list[str]:
        """Return the sorted names of a schema's tables and, if `views`, its views. A missing schema has none."""

    @abstractmethod
    def describe(self, relation: Relation) -> Shape:
        """Return the columns of a table, view or query that exists, with their logical types.

        A column needs a `Limit` if it holds less than its logical type does, so that a load widens it or holds the row
        and the engine never rounds or cuts a value. A type that has no logical one is text.
        """

    def folded(self, name: str) -> str:
        """Return the name that this engine gives a table or column which is made under `name`."""
        return name

    def folded_table(self, name: str) -> str:
        """Return the same as `folded`, for a table or a schema."""
        return self.folded(name)

    def references(self, table: TableName) -> list[Reference]:
        """Return the foreign keys that a table declares."""
        return []

    def tables_that_follow_deletes(self, table: TableName) -> list[str]:
        """Return the tables whose rows an ON DELETE action removes or changes when a row of this one goes."""
        return []

    def lacked_characters(self) -> str | None:
        """Return a regular expression for one character that the database's encoding lacks, or None if it has all."""
        return None

    def stored_as(self, type: Type) -> Type:
        """Return the type that `describe` will give a column which is created with `type`."""
        return type

    # Changing tables

    @abstractmethod
    def create(self, table: TableName, columns: Sequence[Column], key: Sequence[str] = ()) -> None:
        """Create a table, and its schema if need be, with every column nullable and no constraints.

        `key` names the columns that will be compared and indexed, for which some engines need a bounded type.
        """

    @abstractmethod
    def add_column(self, table: TableName, column: Column) -> None:
        """Add a nullable column at the end of a table."""

    @abstractmethod
    def rename(self, table: TableName, new: TableName) -> None:
        """Give a table another name in its own schema."""

    @abstractmethod
    def widen(self, table: TableName, stored: Column, type: Type) -> None:
        """Give the column `stored` a wider type, and keep its values. Raise `ConfigError` if they might change.

        Values that become text must be written as a load would write them, or the next load would see changes.
        """

    @abstractmethod
    def define_view(self, view: TableName, select: sa.Select[Any] | None) -> None:
        """Make or replace a view, or with None drop it."""

    @abstractmethod
    def index(self, table: TableName, key: Sequence[Column]) -> None:
        """Index the key, if that helps this engine and no index does yet."""

    @abstractmethod
    def analyze(self, table: TableName) -> None:
        """Refresh statistics after a bulk load."""

    # Rows in bulk

    @abstractmethod
    def head(self, relation: Relation, columns: Sequence[Column], rows: int) -> list[Any]:
        """Return the first few rows, to show. Their values need not be typed."""

    @abstractmethod
    def stage(self, workspace: Workspace, relation: Relation, columns: Sequence[Column], wanted: Wanted = None) -> Raw:
        """Copy the wanted rows into a workspace, as they were at one instant.

        No value may be lost or rounded: one that may not be of its column's type goes in the text part of `Raw`.
        """

    def stored(self, workspace: Workspace, table: TableName, columns: Sequence[Column], wanted: Wanted) -> Raw:
        """Return rows to compare, as `stage` does, but in no order and with no `rowid`.

        So an engine whose tables are in the workspace already need not copy them.
        """
        return self.stage(workspace, table, columns, wanted)

    @abstractmethod
    def insert(self, table: TableName, rows: Rows) -> None:
        """Add rows to a table. They may lack some of its columns."""

    @abstractmethod
    def update(self, table: TableName, rows: Rows, match: Match) -> int | None:
        """Set the columns that are not matched on. Return how many rows were touched, if the driver can tell.

        Text must match exactly, whatever the column's collation says of letter case or trailing spaces.
        """

    @abstractmethod
    def delete(self, table: TableName, rows: Rows, match: Match) -> int | None:
        """Delete the rows that match, as in `update`. Return how many there were, if the driver can tell."""

    # Ranges of rows

    def edges(self, relation: Relation, column: Column, wanted: Wanted, parts: int) -> list[Any]:
        """Return values, in the engine's own order, that divide the wanted rows into ranges of about one size."""
        columns = [column]
        if isinstance(wanted, Range) and wanted.column != column:
            columns.append(wanted.column)
        source = self.clause(relation, columns)
        value = source.c[column.name]
        where = [*self._can_be_edge(value, column), *self.where(source, wanted)]
        step = -(-self.count(source, *where) // parts)  # rounded up
        if step == 0:
            return []
        place = sa.func.row_number().over(order_by=value)
        ranked = sa.select(self._read_edge(value, column).label("edge"), place.label("place")).where(*where).subquery()
        picked = sa.select(ranked.c.edge).where(ranked.c.place.in_([n * step + 1 for n in range(1, parts)]))
        return list(dict.fromkeys(edge for (edge,) in self.fetch(picked.order_by(ranked.c.place))))

    def _can_be_edge(self, value: Expression, column: Column) -> list[Expression]:
        """Return the tests for a value that can be an edge: one that Python can hold, and hand back."""
        kind = column.type.kind
        tests: list[Expression] = [value.is_not(None)]
        if kind in DATES:
            tests.append(value.between(_as_kind(datetime(1000, 1, 1), kind), _as_kind(datetime(9999, 1, 1), kind)))
        elif kind in (Kind.FLOAT, Kind.DECIMAL):
            tests.append(value.between(-1e37, 1e37))
        return tests

    def _read_edge(self, value: Expression, column: Column) -> Expression:
        """Return what to select for an edge, so that `edge` can turn it back into the same value."""
        return value

    def edge(self, value: Any, column: Column) -> Any:
        """Return one of `edges` as something to compare the column with."""
        return value

    def where(self, source: sa.FromClause, wanted: Wanted) -> list[Expression]:
        """Return the conditions for the wanted rows. Keys give none: `stage` looks them up, or reads every row."""
        if isinstance(wanted, Range):
            return [self.within(source.c[wanted.column.name], wanted)]
        if isinstance(wanted, Condition):
            return [wanted.test(source)]
        return []

    def within(self, column: Expression, wanted: Range) -> Expression:
        """Return a condition that every row of a range meets. Other rows may meet it too."""
        kind = wanted.column.type.kind
        is_dated = kind in DATES
        if not is_dated and kind not in (Kind.INTEGER, Kind.DECIMAL):
            return sa.true()
        if is_dated != isinstance(wanted.low, datetime):
            return sa.true()
        inside = column >= _lower_bound(wanted.low, kind)
        if wanted.high is not None:
            inside &= column <= _upper_bound(wanted.high, kind)
        unusable: list[Expression] = [column.is_(None)]
        if is_dated:
            unusable.append(column < _as_kind(datetime.min, kind))
        return sa.or_(inside, *unusable)

    # Checksums, on engines that have `checksums`

    def canonical(self, value: Expression, column: Column) -> Expression:
        """Return a value's text in the row encoding, as `duckdb.compiler.canonical` defines it.

        An engine may write a rare value differently, but must never give two values the same text.
        """
        raise NotImplementedError

    def digest(self, text: Expression) -> Expression:
        """Return the first 60 bits of the MD5 of text in UTF-8, as an integer."""
        raise NotImplementedError

    # Named locks. An engine with locks of its own overrides `_lock` and `is_locked`, and sets `server_locks`.

    @contextmanager
    def lock(self, name: str) -> Iterator[None]:
        """Hold a named lock on this database. It dies with the process."""
        acquire, release = self._lock(_digest(name))
        self._patiently(acquire, f"{name} in {self.address.label}, which another run is using")
        try:
            yield
        finally:
            release()

    def is_locked(self, name: str) -> bool:
        """Return whether another session holds a lock. Asking writes nothing."""
        return file_locks.is_held(self._lock_file(_digest(name)), lambda: self._can_lock(name))

    def _can_lock(self, name: str) -> bool:
        """Take a lock and release it at once. Return whether it was free."""
        acquire, release = self._lock(_digest(name))
        if is_free := acquire():
            release()
        return is_free

    def forget_lock(self, name: str) -> None:
        """Clear away a lock that nobody will take again."""
        with suppress(OSError):
            self._lock_file(_digest(name)).unlink()

    def _lock_place(self) -> str:
        """Return a name for the database that is the same however its URL is written."""
        return self.address.place

    def _lock_file(self, digest: str) -> Path:
        if path := self.address.path:
            return file_locks.folder_of_file(path) / digest
        return file_locks.folder_of_server(self._lock_place()) / digest

    def _lock(self, digest: str) -> Lock:
        """Return how to try the lock with this digest of its name, and how to release it. Trying must not wait."""
        return file_locks.file_lock(self.address, self._lock_file(digest))

    # For subclasses

    def _patiently(self, attempt: Callable[[], bool], what: str) -> None:
        """Repeat an attempt until it succeeds, for up to `wait` seconds. `what` names what is waited for."""
        patiently(attempt, what, self.wait)

    def _failure(self, message: str, *, quotes_values: bool, is_transient: bool = False) -> EngineError:
        """Return our error for the driver's that is being handled, less passwords and any values that it quotes.

        Values may be sensitive, so `quotes_values` is true unless the error is known to quote none. `is_transient`
        means that the same work may succeed if it is tried again.
        """
        line = redacted_message(self.address.scrub(message), sys.exc_info()[1], quotes_values, is_transient)
        label = self.address.label
        error_type = TransientError if is_transient else EngineError
        error = error_type(f"{label}: {line}", unopened=label if self._open is None else None)
        error.database = label
        return error


def _digest(name: str) -> str:
    return hashlib.sha256(name.casefold().encode()).hexdigest()[:32]


def _as_kind(instant: datetime, kind: Kind) -> Any:
    """Return a timestamp in UTC as a value for a column of this kind."""
    if kind is Kind.DATE:
        return instant.date()
    if kind is Kind.TIMESTAMPTZ:
        return instant.replace(tzinfo=UTC)
    return instant


def _lower_bound(point: Point, kind: Kind) -> Any:
    """Return a value for a column of this kind that is at the point, or a little below."""
    return int(point) - 1 if isinstance(point, Decimal) else _as_kind(point, kind)


def _upper_bound(point: Point, kind: Kind) -> Any:
    """Return a value for a column of this kind that is at the point, or a little above."""
    if isinstance(point, Decimal):
        return int(point) + 1
    if kind is Kind.DATE and point.date() < datetime.max.date():
        return point.date() + timedelta(days=1)
    return _as_kind(point, kind)
