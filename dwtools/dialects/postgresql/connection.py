"""A connection to PostgreSQL: its settings, errors, snapshots and locks."""

from __future__ import annotations

import math
import re
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import cached_property
from typing import Any, ClassVar

import sqlalchemy as sa

from dwtools.core import types
from dwtools.core.errors import Error
from dwtools.core.types import Kind, Type
from dwtools.dialects import row_security
from dwtools.dialects.file_locks import Lock
from dwtools.dialects.generic import GenericSession, SQLType
from dwtools.dialects.postgresql import encodings
from dwtools.dialects.postgresql.locks import Locks, PooledLocks, SessionLocks
from dwtools.dialects.session import Session
from dwtools.dialects.sql import Verbatim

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
_SHORTEST_WAIT = 0.1  # seconds. The server takes 0 for no limit, and holds locks of its own for moments.
_LOCK_TIMEOUT = "55P03"
_ROW_SECURITY = re.compile(r'affected by row-level security policy for table "(.*)"')


class PostgresConnection(GenericSession):
    checksums = True
    holds_nan = True
    holds_infinity = True
    server_locks = True
    holds_nul = False
    max_key_bytes = 2000  # an index entry holds about 2,700
    max_name_bytes = 63  # longer names are cut without an error
    driver = "postgresql+psycopg"
    extra = "postgresql"
    retypes_text = True
    replaces_views = True
    widen_sql = "ALTER TABLE {table} ALTER COLUMN {column} TYPE {type} USING CAST({column} AS {type})"
    sql_types: ClassVar[dict[Kind, SQLType]] = GenericSession.sql_types | {Kind.TEXT: sa.Text()}

    _exported: str | None = None  # the name by which other connections join this one's snapshot
    _is_pooled = False
    _chosen_locks: Locks | None = None
    _own_lock_timeout = math.inf  # seconds, as the server has it for this login

    def _engine_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"client_encoding": "UTF8", "prepare_threshold": None}
        if "connect_timeout" not in self.address.url.query:
            options["connect_timeout"] = 30
        return {"connect_args": options, "use_native_hstore": False}

    def _prepare(self, connection: sa.Connection) -> None:
        process, self._server_encoding, lock_timeout = connection.execute(Verbatim(_SERVER)).one()
        self._own_lock_timeout = lock_timeout or math.inf
        # A client needs a process id to cancel with. A pooler makes one up, since it will lend many processes.
        driver: Any = connection.connection.driver_connection
        self._is_pooled = driver.info.backend_pid != process

    def _encoding(self) -> str:
        """Return the database's encoding, connecting first if need be."""
        self._ensure_connected()
        return str(self._server_encoding)

    @cached_property
    def _mark(self) -> str:
        """What tells this session's transactions from others in pg_stat_activity."""
        return f"dwtools-{uuid.uuid4().hex[:12]}"

    def _transaction_settings(self) -> list[str]:
        """Return the statements that start each transaction.

        Every setting is local to its transaction, since a pooler hands the server's process on to other clients. None
        of them takes a snapshot, so an isolation level can still be chosen afterwards.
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
            return self._describe_lock(table, f"server process {holder}" if holder else "another session")
        return None

    def _quotes_values(self, error: BaseException) -> bool:
        state = str(getattr(error, "sqlstate", None) or "")
        is_about_the_sql = state == "42601" and getattr(getattr(error, "diag", None), "statement_position", None)
        if is_about_the_sql or state.startswith(_CLASSES_WITHOUT_VALUES):
            return False
        return super()._quotes_values(error)

    def _is_transient(self, error: BaseException) -> bool:
        state = getattr(error, "sqlstate", None)
        return bool(_TRANSIENT_STATES.fullmatch(state) if state else _TRANSIENT_WORDS.search(str(error)))

    @contextmanager
    def join(self) -> Iterator[Session]:
        with closing(type(self)(self.address, write=False, wait=self.wait)) as other, other.transaction():
            other.execute(Verbatim("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"))
            other.execute(Verbatim(f"SET TRANSACTION SNAPSHOT '{self._exported}'"))
            other.execute(Verbatim("SET LOCAL idle_in_transaction_session_timeout = 0"))
            other._exported = other.scalar(sa.select(sa.func.pg_export_snapshot()))
            yield other

    def rebuilt_tables(self) -> list[str]:
        """Return the tables that this transaction has read, and that differ from its snapshot of the catalog.

        The catalog's rows are those of the snapshot, but these functions give a table as it is now. The second query
        finds a new column, a new name, and a partition that was attached or detached.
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
            self._locks().check()

    def ping(self) -> None:
        super().ping()
        self._locks().check()

    def _locks(self) -> Locks:
        """Return the session's locks. Their kind depends on whether there is a pooler, so this connects."""
        if self._chosen_locks is None:
            self._ensure_connected()
            self._chosen_locks = self._pooled_locks() if self._is_pooled else SessionLocks(self)
        return self._chosen_locks

    def _pooled_locks(self) -> Locks:
        holder = self._resources.enter_context(closing(type(self)(self.address, write=False, wait=self.wait)))
        return self._resources.enter_context(closing(PooledLocks(holder)))

    def is_locked(self, name: str) -> bool:
        return not self._can_lock(name)

    def _lock(self, digest: str) -> Lock:
        key = int(digest[:15], 16)
        return lambda: self._locks().acquire(key), lambda: self._locks().release(key)

    def lacked_characters(self) -> str | None:
        return encodings.lacked_characters(self._encoding())

    def sql_type(self, type: Type, short: bool = False) -> SQLType:
        return sa.REAL() if type == types.REAL else super().sql_type(type)

    def stored_as(self, type: Type) -> Type:
        return type
