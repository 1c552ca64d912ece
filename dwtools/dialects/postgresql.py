"""PostgreSQL: rows leave through ADBC and arrive through COPY."""

from __future__ import annotations

import math
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar

import pyarrow as pa
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql.base import PGDialect

from dwtools.core import types
from dwtools.core.errors import Error, TransientError
from dwtools.core.names import plural
from dwtools.core.progress import track
from dwtools.core.types import Column, Kind, Limit, Type, integer_limit
from dwtools.dialects import postgresql_encodings, row_security
from dwtools.dialects.constraints import RespellingError
from dwtools.dialects.duckdb_sql import as_text, has_range, in_range, try_cast
from dwtools.dialects.encodings import escaped, is_undecoded
from dwtools.dialects.generic import GenericSession, SQLType
from dwtools.dialects.postgresql_copy import BINARY_END, BINARY_START, as_binary, as_csv, takes_binary
from dwtools.dialects.postgresql_locks import Locks, PooledLocks, SessionLocks
from dwtools.dialects.session import Condition, Match, Query, Raw, Relation, Rows, Session, Shape, TableName, Wanted
from dwtools.dialects.sql import Declared, Expression, Verbatim

if TYPE_CHECKING:
    from dwtools.dialects.workspace import Workspace

_TYPES: dict[int, tuple[Type, Limit | None]] = {  # by the built-in types' fixed object ids
    16: (types.BOOLEAN, None),
    17: (types.BINARY, None),
    20: (types.INTEGER, None),
    21: (types.INTEGER, integer_limit(16)),
    23: (types.INTEGER, integer_limit(32)),
    25: (types.TEXT, None),
    700: (types.REAL, None),
    701: (types.FLOAT, None),
    1082: (types.DATE, None),
}
_TIMES = {1083: types.TIME, 1114: types.TIMESTAMP, 1184: types.TIMESTAMPTZ}
_GIVEN = "pg_temp.dw_given"
_TEXT, _MONEY, _INET, _CHAR, _VARCHAR, _NUMERIC = 25, 790, 869, 1042, 1043, 1700
_COPY_ROWS = 4096  # they fit in the socket, so the server parses them while the next are spelled
_LISTED_KEYS = range(2000, 1_000_000)  # fewer do not repay a bulk read's connection, and more make too long a statement
_HEADER = 4  # bytes that a type modifier counts beside the declared size
# Of constraints, dependencies, resources, limits, objects' states and the system. They quote rows only in DETAIL.
_CLASSES_WITHOUT_VALUES = ("21", "23", "2B", "53", "54", "55", "57", "58")
_TRANSIENT_STATES = re.compile("08...|40001|40P01|53...|55P03|57P0.")
# A connection that fails, or breaks in mid-stream, has only libpq's words. A refused login is not among these.
_TRANSIENT_WORDS = re.compile(
    "Connection (refused|reset|timed out)|timeout expired|No route to host|Network is unreachable|Temporary failure"
    "|server closed the connection|connection (is|was|has been) (lost|closed)|no connection to the server"
    "|could not (send|receive) data|consuming input failed|SSL SYSCALL|SSL error: unexpected eof|Is the server running"
    "|the database system is|terminating connection|too many (clients|connections)|remaining connection slots"
    "|No space left on device|conflict with recovery|deadlock detected|lock timeout",
    re.IGNORECASE,
)
_SETTINGS = {
    "TimeZone": "UTC",
    "DateStyle": "ISO",
    "IntervalStyle": "postgres",
    "extra_float_digits": "3",
    "standard_conforming_strings": "on",
    "bytea_output": "hex",
}
_SERVER = """SELECT pg_backend_pid(), current_setting('server_encoding'),
    CAST(extract(epoch FROM CAST(current_setting('lock_timeout') AS interval)) AS float8)"""
_LOCK_IN_THE_WAY = """SELECT CAST(CAST(relation AS regclass) AS text), (pg_blocking_pids(pid))[1]
    FROM pg_stat_activity JOIN pg_locks USING (pid) WHERE strpos(application_name, :mark) > 0 AND NOT granted"""
# The ledger must keep a row that was held for the database's encoding. It has the values as JSON, which can be escaped.
_QUOTING_HELD_ROWS = ("dw_suspended", "dw_error_events", "dw_corrections")
_SHORTEST_WAIT = 0.1  # seconds. The server takes 0 for no limit, and holds locks of its own for moments.
_LOCK_TIMEOUT = "55P03"
_ROW_SECURITY = re.compile(r'affected by row-level security policy for table "(.*)"')


class PostgresSession(GenericSession):
    checksums = holds_nan = holds_infinity = True
    server_locks = True
    holds_nul = False
    max_key_bytes = 2000  # an index entry holds about 2,700
    max_name_bytes = 63  # longer names are cut without an error
    driver = "postgresql+psycopg"
    extra = "postgresql"
    retypes_text = replaces_views = True
    widen_sql = "ALTER TABLE {table} ALTER COLUMN {column} TYPE {type} USING CAST({column} AS {type})"
    sql_types: ClassVar[dict[Kind, SQLType]] = GenericSession.sql_types | {Kind.TEXT: sa.Text()}

    _exported: str | None = None  # the name by which other connections join this one's snapshot
    _is_pooled = False
    _own_lock_timeout = math.inf  # seconds, as the server has it for this login

    def _url(self) -> sa.URL:
        return super()._url().difference_update_query([row_security.URL_OPTION])

    def _engine_options(self) -> dict[str, Any]:
        patience = {} if "connect_timeout" in self.address.url.query else {"connect_timeout": 30}
        options = {"client_encoding": "UTF8", "prepare_threshold": None, **patience}
        return {"connect_args": options, "use_native_hstore": False}

    def _prepare(self, connection: sa.Connection) -> None:
        process, self._server_encoding, lock_timeout = connection.execute(Verbatim(_SERVER)).one()
        self._own_lock_timeout = lock_timeout or math.inf
        # A client needs a process id to cancel with. A pooler makes one up, since it will lend many processes.
        driver: Any = connection.connection.driver_connection
        self._is_pooled = driver.info.backend_pid != process

    @property
    def _encoding(self) -> str:
        self._connection  # noqa: B018
        return str(self._server_encoding)

    @cached_property
    def _mark(self) -> str:
        """What tells this session's transactions from others in pg_stat_activity."""
        return f"dwtools-{uuid.uuid4().hex[:12]}"

    def _transaction_settings(self) -> list[str]:
        """Every setting is local to its transaction, since a pooler hands the server's process on to other clients.

        None of these takes a snapshot, so an isolation level can still be chosen after them.
        """
        application = re.sub(r"[^\w .-]", "_", str(self.address.url.query.get("application_name", "")), flags=re.ASCII)
        seconds = min(max(self.wait, _SHORTEST_WAIT), self._own_lock_timeout)
        settings = _SETTINGS | {
            "application_name": f"{application[:40]} {self._mark}".lstrip(),
            "lock_timeout": str(math.ceil(min(seconds * 1000, 2**31 - 1))),
            "row_security": "on" if row_security.is_accepted_by(self.address) else "off",  # off refuses to filter
        }
        if not self.write:
            settings["transaction_read_only"] = "on"
        return [f"SET LOCAL {name} = '{value}'" for name, value in settings.items()]

    def _start(self, connection: sa.Connection) -> None:
        connection.execute(Verbatim("; ".join(self._transaction_settings())))

    def _explained(self, error: BaseException) -> Error | None:
        found = _ROW_SECURITY.search(str(error))
        function = getattr(getattr(error, "diag", None), "source_function", None)  # the same in every language
        if found or function == "check_enable_rls":
            return row_security.refusal(self.address.label, found[1] if found else None)
        return super()._explained(error)

    def _is_lock_timeout(self, error: BaseException) -> bool:
        state = getattr(error, "sqlstate", None)
        return state == _LOCK_TIMEOUT if state else "due to lock timeout" in str(error)

    def _lock_in_the_way(self) -> str | None:
        for table, holder in self._ask_aside(sa.text(_LOCK_IN_THE_WAY).bindparams(mark=self._mark)):
            return self._a_lock(table, f"server process {holder}" if holder else "another session")
        return None

    def _quotes_values(self, error: BaseException) -> bool:
        state = str(getattr(error, "sqlstate", None) or "")
        is_about_the_sql = state == "42601" and getattr(getattr(error, "diag", None), "statement_position", None)
        return not (is_about_the_sql or state.startswith(_CLASSES_WITHOUT_VALUES)) and super()._quotes_values(error)

    def _is_transient(self, error: BaseException) -> bool:
        state = getattr(error, "sqlstate", None)
        return bool(_TRANSIENT_STATES.fullmatch(state) if state else _TRANSIENT_WORDS.search(str(error)))

    def join(self) -> AbstractContextManager[Session]:
        @contextmanager
        def joined() -> Iterator[Session]:
            with closing(PostgresSession(self.address, write=False, wait=self.wait)) as other, other.transaction():
                other.execute(Verbatim("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"))
                other.execute(Verbatim(f"SET TRANSACTION SNAPSHOT '{self._exported}'"))
                other.execute(Verbatim("SET LOCAL idle_in_transaction_session_timeout = 0"))
                other._exported = other.scalar(sa.select(sa.func.pg_export_snapshot()))
                yield other

        return joined()

    def rebuilt_tables(self) -> list[str]:
        """The catalog's rows are those of the snapshot, but these functions give a table as it is now.

        The second query finds a new column, a new name, and a partition that was attached or detached.
        """
        sql = """SELECT CAST(CAST(relation AS regclass) AS text)
            FROM pg_locks LEFT JOIN pg_class c ON c.oid = relation
            WHERE pid = pg_backend_pid() AND locktype = 'relation' AND pg_relation_filenode(relation) IS NOT NULL
            AND relation >= 16384 AND pg_index_has_property(relation, 'index_scan') IS NULL
            AND c.relfilenode IS DISTINCT FROM pg_relation_filenode(relation)
            UNION ALL SELECT CAST(CAST(c.oid AS regclass) AS text)
            FROM pg_locks JOIN pg_class c ON c.oid = relation JOIN pg_namespace n ON n.oid = relnamespace
            WHERE pid = pg_backend_pid() AND locktype = 'relation' AND relation >= 16384 AND relkind IN ('r', 'p', 'm')
            AND (
                EXISTS (SELECT FROM generate_series(relnatts + 1, relnatts + 8) AS added
                    WHERE has_column_privilege(c.oid, CAST(added AS smallint), 'SELECT') IS NOT NULL)
                OR EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped
                    AND (pg_identify_object_as_address(c.tableoid, c.oid, attnum)).object_names
                    IS DISTINCT FROM CAST(ARRAY[nspname, relname, attname] AS text[]))
                OR (NOT relispartition AND pg_partition_root(c.oid) <> c.oid)
                OR (relkind = 'p' AND EXISTS (SELECT FROM pg_inherits WHERE inhparent = c.oid
                    AND NOT EXISTS (SELECT FROM pg_partition_ancestors(inhrelid) WHERE relid = c.oid))))"""
        return [name for (name,) in self.fetch(Verbatim(sql))]

    def has_free_snapshots(self) -> bool:
        return True

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        if self._exported:
            yield
            return
        with self.transaction():
            self.execute(Verbatim("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"))
            self.execute(Verbatim("SET LOCAL idle_in_transaction_session_timeout = 0"))
            self._exported = self.scalar(sa.select(sa.func.pg_export_snapshot()))
            try:
                yield
            finally:
                self._exported = None

    @contextmanager
    def _using(self) -> Iterator[sa.Connection]:
        # Without a savepoint, one table's error would end a snapshot for all the rest.
        with super()._using() as connection, connection.begin_nested() if self._exported else nullcontext():
            if not row_security.is_accepted_now() or row_security.is_accepted_by(self.address):
                yield connection
                return
            connection.execute(Verbatim("SET LOCAL row_security = on"))
            yield connection
            if self._in_transaction:
                connection.execute(Verbatim("SET LOCAL row_security = off"))

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with super().transaction():
            yield
            self._locks.check()

    def ping(self) -> None:
        super().ping()
        self._locks.check()

    @cached_property
    def _locks(self) -> Locks:
        self._connection  # noqa: B018
        if not self._is_pooled:
            return SessionLocks(self)
        holder = self._resources.enter_context(closing(PostgresSession(self.address, write=False, wait=self.wait)))
        return self._resources.enter_context(closing(PooledLocks(holder)))

    def is_locked(self, name: str) -> bool:
        return not self._can_lock(name)

    def _lock(self, digest: str) -> tuple[Callable[[], bool], Callable[[], object]]:
        key = int(digest[:15], 16)
        return lambda: self._locks.acquire(key), lambda: self._locks.release(key)

    def lacked_characters(self) -> str | None:
        return postgresql_encodings.lacked_characters(self._encoding)

    def sql_type(self, type: Type, short: bool = False) -> SQLType:
        return sa.REAL() if type == types.REAL else super().sql_type(type)

    def stored_as(self, type: Type) -> Type:
        return type

    # The catalog

    def tables(self, schema: str | None, *, views: bool = True) -> list[str]:
        sql = """SELECT relname FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
            WHERE nspname = :schema AND strpos(:kinds, relkind::text) > 0 AND (:views OR NOT relispartition)"""
        found = sa.text(sql).bindparams(
            schema=schema or self.default_schema() or "", kinds="rpvmf" if views else "rp", views=views
        )
        return sorted(name for (name,) in self.fetch(found))

    def _fields(self, select: sa.Select[Any]) -> list[tuple[str, int, int]]:
        """Each column's name, and its type's object id and modifier."""
        with row_security.accepting_row_security(), self._using() as connection:  # no row is read
            result = connection.execute(select.limit(0))
            fields: Any = result.cursor.pgresult
            return [(name, fields.ftype(i), fields.fmod(i)) for i, name in enumerate(result.keys())]

    def tables_that_follow_deletes(self, table: TableName) -> list[str]:
        sql = """SELECT CAST(CAST(conrelid AS regclass) AS text) FROM pg_constraint
            WHERE confrelid = CAST(:name AS regclass) AND confdeltype IN ('c', 'n', 'd')"""
        return [child for (child,) in self.fetch(sa.text(sql).bindparams(name=self._quote(table.schema, table.name)))]

    def describe(self, relation: Relation) -> Shape:
        described = self._fields(sa.select(sa.text("*")).select_from(self.clause(relation)))
        if isinstance(relation, Query):
            return Shape(tuple(_column(*field, nullable=True) for field in described))
        sql = """SELECT attname, attnotnull, array_position(CAST(indkey AS int2[]), attnum) < indnkeyatts, relkind
            FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
            LEFT JOIN pg_index ON indrelid = attrelid AND indisprimary
            WHERE attrelid = CAST(:name AS regclass) AND attnum > 0 AND NOT attisdropped ORDER BY attnum"""
        rows = self.fetch(sa.text(sql).bindparams(name=self._quote(relation.schema, relation.name)))
        required = {row[0] for row in rows if row[1]}  # in a snapshot, the rows may be older than the fields
        return Shape(
            tuple(_column(*field, nullable=field[0] not in required) for field in described),
            tuple(row[0] for row in rows if row[2]),
            "" if all(row[3] in "rp" for row in rows) else "a view",
        )

    def widen(self, table: TableName, stored: Column, type: Type) -> None:
        if type == types.TEXT and stored.type.kind is Kind.FLOAT:  # a load spells 1.0 where the server spells 1
            using = r"regexp_replace(CAST({column} AS text), '^(-?\d+)$', '\1.0')"
            self._alter("ALTER TABLE {table} ALTER COLUMN {column} TYPE text USING " + using, table, stored.name, type)
        else:
            super().widen(table, stored, type)

    def _indexed(self, table: TableName) -> list[set[str | None]]:
        sql = """SELECT array_agg(CAST(attname AS text)) FROM pg_index
            JOIN pg_attribute ON attrelid = indrelid AND attnum = ANY (indkey)
            WHERE indrelid = CAST(:name AS regclass) AND indpred IS NULL GROUP BY indexrelid"""
        return [
            set(names) for (names,) in self.fetch(sa.text(sql).bindparams(name=self._quote(table.schema, table.name)))
        ]

    def analyze(self, table: TableName) -> None:
        self.execute(Verbatim(f"ANALYZE {self._quote(table.schema, table.name)}"))

    # Reading

    def _readable(self, value: Expression, column: Column) -> Expression:
        if column.native == "money":
            value = sa.cast(value, Declared("numeric"))
        if column.native == "inet":  # its cast would add /32 to a plain address
            return sa.case((value.is_not(None), sa.func.concat(value)))
        is_plain = column.type.kind not in (Kind.TEXT, Kind.DECIMAL) and not has_range(column.type.kind)
        if column.type.kind is Kind.TEXT:
            return postgresql_encodings.sendable(sa.cast(value, sa.Text), self._encoding)
        return value if is_plain else sa.cast(value, sa.Text)

    def head(self, relation: Relation, columns: Sequence[Column], rows: int) -> list[Any]:
        with row_security.accepting_row_security():  # nobody takes these for all the rows
            return super().head(relation, columns, rows)

    def _edge(self, value: Expression, column: Column) -> Expression:
        return sa.cast(value, sa.Text)

    def edge(self, value: Any, column: Column) -> Any:
        """A literal of no type takes the column's, be that a UUID or an enum."""
        return Verbatim("E'" + value.replace("\\", "\\\\").replace("'", "''") + "'")

    def _dividing(self, value: Expression, column: Column) -> list[Expression]:
        is_sendable = postgresql_encodings.is_sendable(sa.cast(value, sa.Text), self._encoding)
        return [value.is_not(None)] if is_sendable is None else [is_sendable]

    def stage(self, workspace: Workspace, relation: Relation, columns: Sequence[Column], wanted: Wanted = None) -> Raw:
        if isinstance(wanted, Rows):
            wanted = postgresql_encodings.storable_keys(wanted, self._encoding)
        listed = self._listed(columns, wanted) if isinstance(wanted, Rows) else None
        return super().stage(workspace, relation, columns, listed or wanted)

    def _listed(self, columns: Sequence[Column], keys: Rows) -> Condition | None:
        """Many keys of one part as one list, for which the server chooses between its index and a scan."""
        (given, *others), by_name = keys.columns, {c.name.lower(): c for c in columns}
        column = by_name[given.name.lower()]
        if others or column.native or column.type != given.type or column.type not in (types.INTEGER, types.TEXT):
            return None
        if keys.workspace.count(keys.select.subquery()) not in _LISTED_KEYS:
            return None
        (values,) = keys.workspace.arrow(keys.select).columns
        storable = (value for value in values.drop_null().to_pylist() if "\0" not in str(value))
        items = (str(value) if isinstance(value, int) else self.edge(value, column).text for value in storable)
        listed = Verbatim(f"({', '.join(items) or 'NULL'})")

        def test(source: sa.FromClause) -> Expression:
            among = (part := source.c[column.name]).op("IN", is_comparison=True)(listed)
            return among | part.is_(None) if values.null_count else among

        return Condition(test)

    def _scan(self, workspace: Workspace, relation: Relation, columns: Sequence[Column], wanted: Wanted) -> Raw:
        if isinstance(wanted, Condition) and wanted.is_few:
            return super()._scan(workspace, relation, columns, wanted)
        raw = self._stream(workspace, relation, columns, wanted, ())
        # Dates such as 'infinity' arrive as nonsense far out of range. They are rare, and to have the server look
        # for them slows every read by a seventh, so only a read that met one is made again.
        dated = [i for i, column in enumerate(columns) if has_range(column.type.kind)]
        if any(workspace.any(raw.table, ~in_range(raw.table.c[f"v{i}"], columns[i].type.kind)) for i in dated):
            return self._stream(workspace, relation, columns, wanted, dated)
        return raw

    def _stream(
        self,
        workspace: Workspace,
        relation: Relation,
        columns: Sequence[Column],
        wanted: Wanted,
        checked: Sequence[int],
    ) -> Raw:
        source = self.clause(relation, columns)
        sent: list[Expression] = []
        for i, column in enumerate(columns):
            value: Expression = source.c[column.name]
            if i in checked:
                fits = in_range(value, column.type.kind)
                sent.append(sa.case((~fits, sa.cast(value, sa.Text))).label(f"t{i}"))
                value = sa.case((fits, value))
            elif column.type.kind in (Kind.TEXT, Kind.DECIMAL):  # ADBC would spell numerics too, five times as slowly
                value = self._readable(value, column)
            sent.append(value.label(f"{'t' if column.type.kind is Kind.DECIMAL else 'v'}{i}"))
        select = sa.select(*sent).where(*self.where(source, wanted))

        def received(stream: sa.FromClause) -> list[Expression]:
            parts: dict[str, Expression] = dict(stream.c.items())
            for i, column in enumerate(columns):
                if column.type.kind is Kind.DECIMAL and column.type.precision:  # all but NaN fit the declared size
                    text = parts[f"t{i}"]
                    parts[f"t{i}"], parts[f"v{i}"] = sa.case((text == "NaN", text)), try_cast(text, column.type)
                elif column.type.kind is Kind.TEXT and postgresql_encodings.may_hold_undecodable(self._encoding):
                    text = parts[f"v{i}"]
                    parts[f"t{i}"] = sa.case((is_undecoded(text), text))
                    parts[f"v{i}"] = sa.case((~is_undecoded(text), text))
            return [part.label(name) for name, part in parts.items()]

        with self._arrow_stream(select) as stream:
            batches = track(stream, f"Reading {self.address.label}")
            return Raw(workspace.receive(stream.schema, batches, received), tuple(columns))

    @contextmanager
    def _arrow_stream(self, select: sa.Select[Any]) -> Iterator[pa.RecordBatchReader]:
        try:
            from adbc_driver_postgresql import dbapi
        except ImportError:
            raise self._missing_driver("adbc_driver_postgresql") from None
        from psycopg.conninfo import make_conninfo

        _, given = self._engine.dialect.create_connect_args(self._engine.url)
        login: Any = {"connect_timeout": 30} | {k: v for k, v in given.items() if isinstance(v, str | int)}
        sql = str(select.compile(dialect=PGDialect(paramstyle="named"), compile_kwargs={"literal_binds": True}))
        opening = self._stream_opening()
        self._statement = select
        try:
            with (
                self._watch.statement(),
                dbapi.connect(make_conninfo(**login | {"client_encoding": "UTF8"}), autocommit=True) as connection,
                connection.cursor() as control,
            ):
                control.executescript("; ".join(opening))
                with connection.cursor() as cursor:
                    cursor.adbc_statement.set_options(**{"adbc.postgresql.batch_size_hint_bytes": str(2**22)})
                    cursor.execute(sql)
                    with cursor.fetch_record_batch() as stream:
                        yield stream
                # A pooler closes a server process that is left in a transaction.
                with suppress(dbapi.Error):  # all rows have arrived
                    control.executescript("ROLLBACK")
        except (dbapi.Error, OSError, pa.ArrowException) as error:
            message = re.sub(r"^.*?(ERROR|FATAL): +", "", str(error), flags=re.DOTALL)
            if self._exported and self._is_lock_timeout(error):
                raise TransientError(
                    f"{self.address.label}: another session is waiting to alter a table that was being read, "
                    "so the read gave way. Run again."
                ) from None
            if explained := self._explained(error):
                raise explained from None
            quotes_values = self._quotes_values(error)
            raise self._failure(message, quotes_values=quotes_values, is_transient=self._is_transient(error)) from None

    def _stream_opening(self) -> list[str]:
        """The statements that start a bulk read's transaction, which keeps all of the read on one server process."""
        self._connection  # noqa: B018
        statements = ["BEGIN", *self._transaction_settings()]
        if row_security.is_accepted_now():
            statements.append("SET LOCAL row_security = on")
        if self._exported:
            statements.append("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            statements.append(f"SET TRANSACTION SNAPSHOT '{self._exported}'")
            # The snapshot's session has the tables' locks already. Whoever is in the way is waiting for that
            # session, in a circle that the server cannot see.
            statements.append("SET LOCAL lock_timeout = '2s'")
        return statements

    def canonical(self, value: Expression, column: Column) -> Expression:
        kind = column.type.kind
        if kind is Kind.TEXT:
            return self._readable(value, column)
        if kind is Kind.BINARY:
            return sa.func.encode(value, sa.literal_column("'hex'"))
        if kind is Kind.DECIMAL:
            value = sa.func.trim_scale(sa.cast(value, Declared("numeric")))
        elif kind is Kind.FLOAT:
            value = sa.cast(value, sa.Double)
        elif kind in types.DATES:
            value = sa.cast(value, sa.DateTime)
        return sa.cast(value, sa.Text)

    def digest(self, text: Expression) -> Expression:
        md5 = sa.func.md5(sa.func.convert_to(text, sa.literal_column("'UTF8'")))
        return sa.cast(sa.cast(sa.func.concat("x", sa.func.left(md5, 15)), Declared("bit(60)")), sa.BigInteger)

    # Writing

    def insert(self, table: TableName, rows: Rows) -> None:
        stored = self._refuse_respelling(table, rows)
        self._copy(self._quote(table.schema, table.name), rows, stored, table)

    def _refuse_respelling(self, table: TableName, rows: Rows) -> list[int]:
        """A type such as jsonb keeps text in a spelling of its own. Gives the object ids of the columns' types."""
        fields = self._fields(sa.select(self.clause(table, rows.columns)))
        for i, field in enumerate(fields):
            if (column := _column(*field, nullable=True)).type != types.TEXT or not column.native:
                continue
            twice = (column, Column("dw__given", types.TEXT))
            value = rows.select.subquery().c[i]
            pairs = sa.select(value.label("kept"), value.label("given")).distinct().where(value.is_not(None))
            select = f"SELECT {self._quote(column.name)}, text '' AS dw__given"
            with self._temporary(f"{select} FROM {self._quote(table.schema, table.name)}"):
                self._copy(_GIVEN, Rows(rows.workspace, pairs, twice), [field[1], _TEXT], table, "Checking")
                both = self.clause(TableName("dw_given", "pg_temp"), twice)
                changed = self.count(both, self._readable(both.c[0], column).collate("C") != both.c.dw__given)
            if changed:
                raise RespellingError(
                    f"{table}.{column.name} has a type that would spell {plural(changed, 'value')} in another way. "
                    "Give values as PostgreSQL spells them, or alter the column to text.",
                    column.name,
                )
        return [oid for _, oid, _ in fields]

    @contextmanager
    def _temporary(self, select: str) -> Iterator[None]:
        """An empty table with a query's columns. After an error, it goes with the transaction."""
        with nullcontext() if self._in_transaction else self.transaction():
            self.execute(Verbatim(f"CREATE TEMPORARY TABLE {_GIVEN} AS {select} WITH NO DATA"))
            yield
            self.execute(Verbatim(f"DROP TABLE {_GIVEN}"))

    def _copy(self, into: str, rows: Rows, oids: Sequence[int], table: TableName, doing: str = "Writing") -> None:
        """Copy rows that are meant for `table` into it, or into a temporary table."""
        given = rows.select.subquery()
        values = [
            as_text(v, c.type) if c.type == types.BINARY else v for v, c in zip(given.c, rows.columns, strict=True)
        ]
        names = ", ".join(self._quote(c.name) for c in rows.columns)
        batches = iter(track(rows.workspace.batches(sa.select(*values)), f"{doing} {table}"))
        if table.name in _QUOTING_HELD_ROWS and (lacked := self.lacked_characters()):
            batches = (escaped(batch, lacked) for batch in batches)
        if (first := next(batches, None)) is None:
            return
        is_binary = len(first) >= _COPY_ROWS and all(map(takes_binary, oids, first.schema.types))
        statement = f"COPY {into} ({names}) FROM STDIN (FORMAT {'binary' if is_binary else 'csv'})"
        with self._using() as connection:
            driver: Any = connection.connection.driver_connection
            with driver.cursor() as cursor, cursor.copy(statement) as copy:
                copy.write(BINARY_START * is_binary)
                for batch in chain([first], batches):
                    for start in range(0, len(batch), _COPY_ROWS):
                        copy.write((as_binary if is_binary else as_csv)(batch.slice(start, _COPY_ROWS)))
                copy.write(BINARY_END * is_binary)

    def update(self, table: TableName, rows: Rows, match: Match) -> int:
        names = [self._quote(c.name) for c in rows.columns if c.name not in match.equal]
        assignments = ", ".join(f"{name} = given.{name}" for name in names)
        return self._joined(table, rows, match, lambda target: f"UPDATE {target} AS stored SET {assignments} FROM")

    def delete(self, table: TableName, rows: Rows, match: Match) -> int:
        return self._joined(table, rows, match, lambda target: f"DELETE FROM {target} AS stored USING")

    def _joined(self, table: TableName, rows: Rows, match: Match, verb: Callable[[str], str]) -> int:
        target = self._quote(table.schema, table.name)
        names = ", ".join(self._quote(c.name) for c in rows.columns)
        on = [f"stored.{name} = given.{name}" for name in map(self._quote, match.equal)]
        on += [f"stored.{name} IS NULL" for name in map(self._quote, match.null)]
        matched = ", ".join(self._quote(c.name) for c in rows.columns if c.name in match.equal)
        stored = self._refuse_respelling(table, rows)
        with self._temporary(f"SELECT {names} FROM {target}"):
            self._copy(_GIVEN, rows, stored, table)
            self.execute(Verbatim(f"ANALYZE {_GIVEN}" + (f" ({matched})" if matched else "")))
            return self.execute(Verbatim(f"{verb(target)} {_GIVEN} AS given WHERE {' AND '.join(on)}"))


def _column(name: str, oid: int, modifier: int, nullable: bool) -> Column:
    size = modifier - _HEADER
    if oid in _TYPES:
        return Column(name, _TYPES[oid][0], nullable, _TYPES[oid][1])
    if oid in _TIMES:
        return Column(name, _TIMES[oid], nullable, Limit(second_digits=modifier) if 0 <= modifier < 6 else None)
    if oid in (_CHAR, _VARCHAR):
        return Column(name, types.TEXT, nullable, Limit(length=size, padded=oid == _CHAR) if size > 0 else None)
    if oid == _NUMERIC:
        type = types.decimal(size >> 16, size & 0xFFFF) if size > 0 else types.DECIMAL
        return Column(name, type, nullable, Limit() if size > 0 and not type.precision else None)
    if oid == _MONEY:
        return Column(name, types.DECIMAL, nullable, Limit(), native="money")
    return Column(name, types.TEXT, nullable, native="inet" if oid == _INET else "other")
