"""The contract that every engine meets."""

from __future__ import annotations

import hashlib
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import sqlalchemy as sa
from filelock import FileLock, Timeout

from dwtools.core.address import Address
from dwtools.core.errors import ConfigError, EngineError, TransientError, needing_room
from dwtools.core.task import task
from dwtools.core.types import DATES, Column, Kind, Type
from dwtools.dialects import file_modes
from dwtools.dialects.redaction import told
from dwtools.dialects.sql import Expression, Verbatim
from dwtools.dialects.waiting import patiently

if TYPE_CHECKING:
    import pyarrow as pa

    from dwtools.dialects.workspace import Workspace

Point = datetime | Decimal  # a cursor value: a number, or an instant as a timestamp without zone in UTC


class NotPortableError(Exception):
    """Why a cluster cannot do some work exactly. It is no `Error`, so that it reaches whoever chose the workspace."""


@dataclass(frozen=True)
class TableName:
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
    sql: str


Relation = TableName | Query


@dataclass(frozen=True)
class Shape:
    columns: tuple[Column, ...]
    primary_key: tuple[str, ...] = ()
    unwritable: str = ""  # why a load cannot write here, such as "a view"


@dataclass(frozen=True)
class Range:
    """Rows from `low` up to `high`, and those with no usable value. An engine may return more, never fewer."""

    column: Column
    low: Point
    high: Point | None = None


@dataclass(frozen=True)
class Condition:
    """Exactly the rows of which `test` is true."""

    test: Callable[[sa.FromClause], Expression]
    is_few: bool = False  # so that setting up a bulk read would cost more than it saves


@dataclass(frozen=True)
class Raw:
    """Rows in a workspace as their source gave them.

    Column i arrives in two parts, either of which may be absent. `v{i}` holds the values that are of the column's
    type, and `t{i}` spells as text those that may not be. So nothing is cast, and nothing lost, on the way in.
    """

    table: sa.FromClause
    columns: tuple[Column, ...]
    zero_dates: bool = False  # 0000-00-00 means NULL


@dataclass(frozen=True)
class Rows:
    """Typed rows waiting in a workspace, selected under the names of `columns` and in their order."""

    workspace: Workspace
    select: sa.Select[Any]
    columns: tuple[Column, ...]

    def batches(self) -> Iterator[pa.RecordBatch]:
        return self.workspace.batches(self.select)


Wanted = Range | Rows | Condition | None  # `Rows` are keys. For those too, an engine may return more.


@dataclass(frozen=True)
class Match:
    """How given rows find stored ones: equal in some columns, and NULL in others.

    Callers split rows by which key parts are NULL, so every engine can use an index or a hash join.
    """

    equal: tuple[str, ...]
    null: tuple[str, ...] = ()


def _digest(name: str) -> str:
    return hashlib.sha256(name.casefold().encode()).hexdigest()[:32]


class Session(ABC):
    """One connection to one database, open only for the length of a call."""

    checksums: ClassVar[bool] = False
    server_locks: ClassVar[bool] = False  # so they go when its connection does
    has_schemas: ClassVar[bool] = True
    zero_dates: ClassVar[bool] = False
    holds_nan: ClassVar[bool] = True
    holds_infinity: ClassVar[bool] = True
    holds_nul: ClassVar[bool] = True  # the character U+0000, in text
    holds_empty_text: ClassVar[bool] = True
    max_key_bytes: ClassVar[int | None] = None
    max_name_bytes: ClassVar[int | None] = None

    def __init__(self, address: Address, *, write: bool, wait: float) -> None:
        self.address = address
        self.write = write
        self.wait = wait
        self._resources = ExitStack()
        self._open: Any = None

    @abstractmethod
    def _connect(self) -> Any: ...

    @property
    def _connection(self) -> Any:
        """Made on first use, so that a lock can be waited for without holding a file."""
        task().heed()
        if self._open is None:  # cached_property, in Python 3.11, would make other threads' sessions wait too
            self._open = self._connect()
        return self._open

    def close(self) -> None:
        self._resources.close()

    # Statements

    @abstractmethod
    def execute(self, statement: sa.ClauseElement) -> int:
        """Run a statement, and say how many rows it touched."""

    @abstractmethod
    def fetch(self, statement: sa.ClauseElement) -> list[Any]:
        """The rows of a small result, as tuples."""

    @abstractmethod
    def transaction(self) -> AbstractContextManager[None]: ...

    def snapshot(self) -> AbstractContextManager[None]:
        """Within this block, every read sees the database as it is now."""
        raise ConfigError(f"dwtools cannot hold a snapshot of {self.address.label}. Read its tables one by one.")

    def join(self) -> AbstractContextManager[Session] | None:
        """Another session within this one's snapshot, if the engine can give one."""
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
        rows = self.fetch(statement)
        return rows[0][0] if rows else None

    def count(self, rows: sa.FromClause, *where: Expression) -> int:
        return int(self.scalar(sa.select(sa.func.count()).select_from(rows).where(*where)))

    def any(self, rows: sa.FromClause, *where: Expression) -> bool:
        return bool(self.fetch(sa.select(sa.literal_column("1")).select_from(rows).where(*where).limit(1)))

    def greatest(self, value: Expression, column: Column, *where: Expression) -> Any:
        """A column's greatest value, as the driver gives it. A time without a zone is in UTC."""
        return self.scalar(sa.select(sa.type_coerce(sa.func.max(value), sa.types.NullType())).where(*where))

    def clause(self, relation: Relation, columns: Sequence[Column] = ()) -> sa.FromClause:
        """A table or query as something to select from, whose columns bind values the way this engine needs."""
        typed = [sa.column(c.name, self.bind_type(c)) for c in columns]
        if isinstance(relation, Query):
            return Verbatim(f"\n{relation.sql}\n").columns(*typed).subquery("dw_query")
        return sa.table(relation.name, *typed, schema=relation.schema)

    @abstractmethod
    def bind_type(self, column: Column) -> sa.types.TypeEngine[Any]: ...

    # The catalog

    @abstractmethod
    def default_schema(self) -> str | None: ...

    @abstractmethod
    def schemas(self) -> list[str]: ...

    @abstractmethod
    def tables(self, schema: str | None, *, views: bool = True) -> list[str]: ...

    @abstractmethod
    def describe(self, relation: Relation) -> Shape: ...

    def folded(self, name: str) -> str:
        """The name that this engine gives a table or column which is made under `name`."""
        return name

    def folded_table(self, name: str) -> str:
        """As `folded`, for a table or a schema."""
        return self.folded(name)

    def references(self, table: TableName) -> list[Reference]:
        """The foreign keys that a table declares."""
        return []

    def tables_that_follow_deletes(self, table: TableName) -> list[str]:
        """The tables whose rows an ON DELETE action removes or changes when a row of this one goes."""
        return []

    def lacked_characters(self) -> str | None:
        """A regular expression for one character that the database's encoding lacks, or None if it has all."""
        return None

    def stored_as(self, type: Type) -> Type:
        """The type of the column that this engine makes for values of `type`."""
        return type

    @abstractmethod
    def create(self, table: TableName, columns: Sequence[Column], key: Sequence[str] = ()) -> None: ...

    @abstractmethod
    def add_column(self, table: TableName, column: Column) -> None: ...

    @abstractmethod
    def rename(self, table: TableName, new: TableName) -> None:
        """Give a table another name in its own schema."""

    @abstractmethod
    def widen(self, table: TableName, stored: Column, type: Type) -> None: ...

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
        """The first few rows, to show."""

    @abstractmethod
    def stage(self, workspace: Workspace, relation: Relation, columns: Sequence[Column], wanted: Wanted = None) -> Raw:
        """Copy rows into a workspace, as they were at one instant."""

    def stored(self, workspace: Workspace, table: TableName, columns: Sequence[Column], wanted: Wanted) -> Raw:
        """Rows to compare, in no order and with no `rowid`: as `stage`, but uncopied if they are in the workspace."""
        return self.stage(workspace, table, columns, wanted)

    @abstractmethod
    def insert(self, table: TableName, rows: Rows) -> None: ...

    @abstractmethod
    def update(self, table: TableName, rows: Rows, match: Match) -> int | None:
        """Set the columns that are not matched on. Returns the rows touched, if the driver can tell."""

    @abstractmethod
    def delete(self, table: TableName, rows: Rows, match: Match) -> int | None: ...

    def edges(self, relation: Relation, column: Column, wanted: Wanted, parts: int) -> list[Any]:
        """Values, in the engine's own order, that divide the wanted rows into ranges of about one size."""
        columns = [column, *([wanted.column] if isinstance(wanted, Range) and wanted.column != column else [])]
        source = self.clause(relation, columns)
        value = source.c[column.name]
        where = [*self._dividing(value, column), *self.where(source, wanted)]
        if (step := -(-self.count(source, *where) // parts)) == 0:
            return []
        place = sa.func.row_number().over(order_by=value)
        ranked = sa.select(self._edge(value, column).label("edge"), place.label("place")).where(*where).subquery()
        picked = sa.select(ranked.c.edge).where(ranked.c.place.in_([n * step + 1 for n in range(1, parts)]))
        return list(dict.fromkeys(edge for (edge,) in self.fetch(picked.order_by(ranked.c.place))))

    def _dividing(self, value: Expression, column: Column) -> list[Expression]:
        """Which of a column's values can be an edge: those that Python can hold, and hand back."""
        tests: list[Expression] = [value.is_not(None)]
        if column.type.kind in DATES:
            ends: Any = [datetime(1000, 1, 1), datetime(9999, 1, 1)]
            ends = [end.date() if column.type.kind is Kind.DATE else end for end in ends]
            ends = [end.replace(tzinfo=UTC) if column.type.kind is Kind.TIMESTAMPTZ else end for end in ends]
            tests.append(value.between(*ends))
        return tests + ([value.between(-1e37, 1e37)] if column.type.kind in (Kind.FLOAT, Kind.DECIMAL) else [])

    def _edge(self, value: Expression, column: Column) -> Expression:
        return value

    def edge(self, value: Any, column: Column) -> Any:
        """One of `edges`, as something to compare the column with."""
        return value

    def where(self, source: sa.FromClause, wanted: Wanted) -> list[Expression]:
        if isinstance(wanted, Range):
            return [self.within(source.c[wanted.column.name], wanted)]
        return [wanted.test(source)] if isinstance(wanted, Condition) else []

    def within(self, column: sa.ColumnElement[Any], wanted: Range) -> Expression:
        kind = wanted.column.type.kind
        if (kind in DATES) != isinstance(wanted.low, datetime) or kind not in {*DATES, Kind.INTEGER, Kind.DECIMAL}:
            return sa.true()

        def bound(point: Point, step: int) -> Any:
            """A value of the column's own type, a little outside the range where the point is not one."""
            if isinstance(point, Decimal):
                return int(point) + step
            if kind is Kind.DATE:
                return point.date() + timedelta(days=step > 0 and point.date() < datetime.max.date())
            return point.replace(tzinfo=UTC) if kind is Kind.TIMESTAMPTZ else point

        inside = column >= bound(wanted.low, -1)
        if wanted.high is not None:
            inside &= column <= bound(wanted.high, 1)
        too_early = [column < bound(datetime.min, 0)] if kind in DATES else []
        return sa.or_(inside, column.is_(None), *too_early)

    # Checksums, on engines that have `checksums`

    def canonical(self, value: Expression, column: Column) -> Expression:
        """A value's text in the row encoding. An engine may misspell rare ones, but never two values alike."""
        raise NotImplementedError

    def digest(self, text: Expression) -> Expression:
        """The first 60 bits of the MD5 of text in UTF-8, as an integer."""
        raise NotImplementedError

    # Taking turns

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
        """Whether another session holds a lock. Asking writes nothing."""
        try:
            with self._lock_file(_digest(name)).open("rb") as file:
                if sys.platform != "win32":
                    import fcntl

                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    return False
            return not self._can_lock(name)
        except FileNotFoundError:
            return False
        except OSError:  # it is held, or we may not look
            return True

    def _can_lock(self, name: str) -> bool:
        acquire, release = self._lock(_digest(name))
        if is_free := acquire():
            release()
        return is_free

    def forget_lock(self, name: str) -> None:
        """Clear away a lock that nobody will take again."""
        with suppress(OSError):
            self._lock_file(_digest(name)).unlink()

    def _lock_place(self) -> str:
        """The same for every spelling of the database."""
        return self.address.place

    def _lock_file(self, digest: str) -> Path:
        if path := self.address.path:
            folder = path.with_name(f".{path.name}.locks")
        else:
            cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
            folder = cache / "dwtools" / hashlib.sha256(self._lock_place().encode()).hexdigest()[:32]
        return folder / digest

    def _lock(self, digest: str) -> tuple[Callable[[], bool], Callable[[], object]]:
        """How to try a lock and how to release it. Without the engine's help, runs take turns on one machine."""
        file = self._lock_file(digest)
        folder = file.parent
        lock = FileLock(file, blocking=False, thread_local=False, mode=self._make_lock_folder(folder))

        def acquire() -> bool:
            try:
                with needing_room(self.address.label):
                    lock.acquire()
            except Timeout:
                return False
            except OSError as error:
                raise EngineError(f"{self.address.label}: cannot make locks in {folder}: {error.strerror}.") from None
            return True

        return acquire, lock.release

    def _make_lock_folder(self, folder: Path) -> int:
        """Make the folder of lock files, and return the mode for them. If that fails, taking a lock will say why."""
        with suppress(OSError):
            if database := self.address.path:
                database.parent.mkdir(parents=True, exist_ok=True)
                file_modes.folder_beside(database, folder)
                return file_modes.mode_beside(database)
            folder.mkdir(0o700, parents=True, exist_ok=True)
        return 0o600

    def _patiently(self, attempt: Callable[[], bool], what: str) -> None:
        patiently(attempt, what, self.wait)

    def _failure(self, message: str, *, quotes_values: bool, is_transient: bool = False) -> EngineError:
        """A driver's error, less passwords and the data that it quotes, which may be sensitive."""
        line = told(self.address.scrub(message), sys.exc_info()[1], quotes_values, is_transient)
        label = self.address.label
        error_type = TransientError if is_transient else EngineError
        error = error_type(f"{label}: {line}", unopened=label if self._open is None else None)
        error.database = label
        return error
