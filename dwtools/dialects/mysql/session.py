"""MariaDB and MySQL: the generic path, with overrides where their defaults would change a value."""

import hashlib
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from itertools import groupby
from typing import Any, ClassVar

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from dwtools.core import types
from dwtools.core.errors import ConfigError, EngineError
from dwtools.core.types import Column, Kind, Type
from dwtools.dialects.encodings import UNDECODED
from dwtools.dialects.file_locks import Lock
from dwtools.dialects.generic import GenericSession, SQLType
from dwtools.dialects.mysql.alterations import altered_since, quiet_second, reading_other_engines
from dwtools.dialects.mysql.types import query_column, table_column
from dwtools.dialects.session import Query, Reference, Relation, Shape, TableName
from dwtools.dialects.sql import Declared, Expression, Verbatim

_INDEX_CHARACTERS = 700  # InnoDB indexes 3,072 bytes, at four to a character
_WITHOUT_VALUES = {  # errors that quote only names
    *(1044, 1045, 1142, 1143, 1227, 1290, 1345, 1370, 1419, 1449, 1792),  # rights
    *(1046, 1049, 1050, 1051, 1052, 1054, 1060, 1061, 1066, 1091, 1109, 1146, 1305, 1347, 1356, 1359, 1360),  # objects
    *(1055, 1064, 1111, 1140, 1222, 1235, 1241, 1242, 1248, 1267, 1271, 1442, 1582, 1630),  # statements
    *(1059, 1071, 1074, 1103, 1117, 1118, 1153, 1166, 1170, 1173, 1286, 1317, 1412, 1969, 3024, 3750),  # limits
    *(1048, 1264, 1265, 1364, 1406, 1451, 1452, 1832, 1833, 3105, 3819, 4025),  # columns and constraints
}
# Too many connections, a shutdown, a lock wait, a deadlock, a full disk or table, a table rebuilt during a snapshot,
# and a connection refused or lost.
_TRANSIENT = {1040, 1053, 1205, 1213, 1021, 1114, 1412, 1927, 2002, 2003, 2006, 2013}
_LOCK_TIMEOUT = 1205
_LONGEST_WAIT = 31_536_000  # seconds, the most that lock_wait_timeout takes
_WAITS_FOR_TABLE = "SELECT 1 FROM information_schema.processlist WHERE id = :id AND state LIKE 'Waiting for%lock'"
# This one takes the PROCESS privilege.
_WAITS_FOR_ROW = (
    "SELECT 1 FROM information_schema.innodb_trx WHERE trx_mysql_thread_id = :id AND trx_state = 'LOCK WAIT'"
)
_WHOLLY_ASSIGNED = (None, "latin1", "utf8", "utf8mb3")  # character sets in which all that is stored has a meaning


class _Instant(Declared):
    """A DATETIME that holds an instant in UTC."""

    cache_ok = True

    def bind_processor(self, dialect: object) -> Callable[[datetime | None], datetime | None]:
        return lambda value: value and value.astimezone(UTC).replace(tzinfo=None)


class MySQLSession(GenericSession):
    max_key_bytes = None
    driver = "mysql+pymysql"
    extra = "mysql"
    checksums = True
    zero_dates = True
    server_locks = True
    retypes_text = True
    replaces_views = True
    widen_sql = "ALTER TABLE {table} MODIFY {column} {type} {kept}"
    # `types.table_column` reads the comments back.
    sql_types: ClassVar[dict[Kind, SQLType]] = GenericSession.sql_types | {
        Kind.BOOLEAN: Declared("BOOLEAN COMMENT 'dwtools: boolean'"),
        Kind.FLOAT: Declared("DOUBLE"),
        Kind.BINARY: mysql.LONGBLOB(),
        Kind.TIME: Declared("TIME(6)"),
        Kind.TIMESTAMP: mysql.DATETIME(fsp=6),
        Kind.TIMESTAMPTZ: _Instant("DATETIME(6) COMMENT 'dwtools: UTC'"),
    }

    _thread_id = 0  # the server's number for the connection
    _snapshot_at: datetime | None = None  # by the server's clock
    _unchecked: tuple[Relation, ...] = ()  # in the snapshot, and not yet checked for alterations

    def _engine_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"charset": "utf8mb4"}
        if password := self.address.url.password:
            options["password"] = password.encode()  # given text, PyMySQL would send it as Latin-1
        return {"connect_args": options}

    def _settings(self) -> list[str]:
        strict = "SET sql_mode = 'STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO,NO_ENGINE_SUBSTITUTION'"
        reading = "SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY"
        seconds = max(math.ceil(min(self.wait, _LONGEST_WAIT)), 1)
        return [
            f"SET time_zone = '+00:00', sql_select_limit = {2**64 - 1}",  # a server's default may limit every SELECT
            f"SET lock_wait_timeout = {seconds}, innodb_lock_wait_timeout = {seconds}",
            strict if self.write else reading,
        ]

    def _prepare(self, connection: sa.Connection) -> None:
        driver: Any = connection.connection.driver_connection
        self._thread_id = driver.thread_id()

    def _is_lock_timeout(self, error: BaseException) -> bool:
        return error.args[:1] == (_LOCK_TIMEOUT,)

    def _lock_in_the_way(self) -> str | None:
        for sql in (_WAITS_FOR_TABLE, _WAITS_FOR_ROW):
            if self._ask_aside(sa.text(sql).bindparams(id=self._thread_id)):
                return self._describe_lock()
        return None

    def _quotes_values(self, error: BaseException) -> bool:
        return next(iter(error.args), None) not in _WITHOUT_VALUES

    def _is_transient(self, error: BaseException) -> bool:
        return bool(error.args) and error.args[0] in _TRANSIENT and "CERTIFICATE" not in str(error)

    def release_tables(self) -> None:
        self.execute(Verbatim("ROLLBACK TO SAVEPOINT dw_snapshot"))  # as mysqldump does

    def rebuilt_tables(self) -> list[str]:
        described = self._unchecked
        self._unchecked = ()
        return altered_since(self, self._snapshot_at, described) if self._snapshot_at else []

    def has_free_snapshots(self) -> bool:
        return True

    def outside_snapshots(self, relations: Sequence[Relation]) -> list[Relation]:
        return reading_other_engines(self, relations)

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        with self.transaction():
            second = quiet_second(self)
            self.execute(Verbatim("START TRANSACTION WITH CONSISTENT SNAPSHOT"))
            self.execute(Verbatim("SAVEPOINT dw_snapshot"))
            self._snapshot_at = second
            try:
                yield
            finally:
                self._snapshot_at = None

    def is_locked(self, name: str) -> bool:
        return not self._can_lock(name)

    def _lock(self, digest: str) -> Lock:
        name = hashlib.sha256(f"{self.default_schema()}/{digest}".encode()).hexdigest()  # names are server-wide

        def acquire() -> bool:
            return bool(self.scalar(sa.select(sa.func.get_lock(name, 0))))

        def release() -> None:
            with suppress(EngineError):  # a lost connection has released it
                self.scalar(sa.select(sa.func.release_lock(name)))

        return acquire, release

    def _exact_collation(self) -> str:
        """Return the collation in which 'a', 'A' and 'a ' all differ."""
        return "utf8mb4_nopad_bin" if getattr(self._connection.dialect, "is_mariadb", False) else "utf8mb4_0900_bin"

    def sql_type(self, type: Type, short: bool = False) -> SQLType:
        if type.kind in (Kind.TEXT, Kind.UNKNOWN):
            return mysql.LONGTEXT(charset="utf8mb4", collation=self._exact_collation())
        return super().sql_type(type)

    def _definition(self, table: TableName, columns: Sequence[Column], key: Sequence[str]) -> sa.Table:
        definition = super()._definition(table, columns, key)
        definition.dialect_options["mysql"]["engine"] = "InnoDB"
        return definition

    def folded_table(self, name: str) -> str:
        """Return the name in lower case if the server keeps names so, as it does by default on Windows."""
        is_lowered = name != name.lower() and self.scalar(Verbatim("SELECT @@lower_case_table_names")) == 1
        return name.lower() if is_lowered else name

    def _catalog(self, sql: str, table: TableName) -> list[Any]:
        """Run a query of information_schema, in which `{where}` picks one table."""
        where = "WHERE table_schema = :schema AND table_name = :name"
        schema = table.schema or self.default_schema()
        return self.fetch(sa.text(sql.format(where=where)).bindparams(schema=schema, name=table.name))

    def describe(self, relation: Relation) -> Shape:
        if self._snapshot_at:
            self._unchecked += (relation,)
        if isinstance(relation, Query):
            return self._describe_query(relation)
        rows = self._catalog(
            "SELECT column_name, column_type, is_nullable, column_comment, column_key, character_set_name "
            "FROM information_schema.columns {where} ORDER BY ordinal_position",
            relation,
        )
        ((engine,),) = self._catalog("SELECT engine FROM information_schema.tables {where}", relation)
        columns = []
        primary_key = []
        for name, declared, nullable, comment, key, charset in rows:
            columns.append(table_column(name, declared, nullable == "YES", comment, charset))
            if key == "PRI":
                primary_key.append(name)
        return Shape(tuple(columns), tuple(primary_key), _why_unwritable(engine))

    def references(self, table: TableName) -> list[Reference]:
        """Ask the catalog. SQLAlchemy would parse the definition line by line, and a name may hold a line break."""
        rows = self._catalog(
            "SELECT constraint_name, column_name, referenced_table_name, referenced_column_name "
            "FROM information_schema.key_column_usage {where} AND referenced_table_name IS NOT NULL "
            "ORDER BY constraint_name, ordinal_position",
            table,
        )
        found = []
        for _, parts in groupby(rows, key=lambda row: row[0]):
            _, columns, parents, parent_columns = zip(*parts, strict=True)
            found.append(Reference(columns, parents[0], parent_columns))
        return found

    def tables_that_follow_deletes(self, table: TableName) -> list[str]:
        sql = """SELECT table_name FROM information_schema.referential_constraints
            WHERE unique_constraint_schema = :schema AND referenced_table_name = :name
            AND delete_rule IN ('CASCADE', 'SET NULL', 'SET DEFAULT')"""
        schema = table.schema or self.default_schema()
        return [child for (child,) in self.fetch(sa.text(sql).bindparams(schema=schema, name=table.name))]

    def _describe_query(self, query: Query) -> Shape:
        subquery = f"(\n{query.sql}\n) AS q"
        with self._using() as connection:
            fields: Any = connection.execute(Verbatim(f"SELECT * FROM {subquery} LIMIT 0")).cursor.description
        asked = ", ".join(f"CHARSET(MAX({self._quote(field[0])}))" for field in fields)
        (charsets,) = self.fetch(Verbatim(f"SELECT {asked} FROM {subquery} WHERE FALSE"))
        columns = []
        for (name, code, *_), charset in zip(fields, charsets, strict=True):
            columns.append(query_column(name, code, charset))
        return Shape(tuple(columns))

    def _readable(self, value: Expression, column: Column) -> Expression:
        # A FLOAT would be sent as six digits, and a BIT as bytes.
        zero = {"float": "0e0", "bit": "0"}.get(column.native)
        return value.op("+")(sa.literal_column(zero)) if zero else value

    def _sent(self, value: Expression, column: Column) -> Expression:
        """Return what to select, with text that cannot be put in UTF-8 as marked bytes.

        The server would send a question mark for a byte that stands for no character. It also stores and sends the
        halves of surrogate pairs, which the driver cannot decode.
        """
        if column.type != types.TEXT:
            return super()._sent(value, column)
        text = _converted(value, "utf8mb4")
        charset = column.limit.charset if column.limit else None
        if charset in _WHOLLY_ASSIGNED:
            # In latin1 each byte is one character. A surrogate starts with ED, which is í, and then A0 to BF.
            is_faulty: Expression = _converted(_converted(text, "binary"), "latin1").op("REGEXP")("(?-i)í[\xa0-¿]")
        else:
            is_changed = sa.func.hex(_converted(text, str(charset))) != sa.func.hex(value)
            is_faulty = (sa.func.locate("?", text) > 0) & is_changed
        marked = sa.func.concat(UNDECODED, sa.func.lower(sa.func.hex(value)))
        return sa.case((is_faulty, _converted(marked, "utf8mb4")), else_=text)

    def _read_type(self, column: Column) -> SQLType:
        return sa.types.NullType()

    def _equal(self, stored: Expression, given: Expression, column: Column) -> Expression:
        if column.type != types.TEXT:
            return stored == given
        # The first test can use the column's index, and the second is exact whatever its collation.
        return (stored == given) & (stored == given.collate(self._exact_collation()))

    def canonical(self, value: Expression, column: Column) -> Expression:
        kind = column.type.kind
        value = self._readable(value, column)
        if kind is Kind.BINARY:
            return sa.func.lower(sa.func.hex(value))
        if kind is Kind.BOOLEAN:
            return sa.case({1: "true", 0: "false"}, value=value, else_=sa.cast(value, sa.CHAR))
        if kind is Kind.DATE:
            return sa.func.concat(value, " 00:00:00")
        text = sa.cast(value, mysql.CHAR(charset="utf8mb4"))
        if kind in (Kind.TEXT, Kind.FLOAT, Kind.UNKNOWN):
            return text
        return _trimmed(text)

    def digest(self, text: Expression) -> Expression:
        bits = sa.cast(sa.func.conv(sa.func.left(sa.func.md5(text), 15), 16, 10), mysql.INTEGER(unsigned=True))
        # Text longer than the server allows becomes NULL. Such a row must never seem equal to another.
        return sa.func.coalesce(bits, sa.cast(sa.func.rand() * 10**15, mysql.INTEGER(unsigned=True)))

    def rename(self, table: TableName, new: TableName) -> None:
        """Rename with both names qualified, since a bare new name would move the table to the default database."""
        old_name = self._quote(table.schema, table.name)
        new_name = self._quote(new.schema, new.name)
        self.execute(Verbatim(f"RENAME TABLE {old_name} TO {new_name}"))

    def widen(self, table: TableName, stored: Column, type: Type) -> None:
        if type == types.TEXT:
            self._drop_indexes_on(table, stored)
        if type == types.TEXT and stored.type != types.TEXT:
            self._rewrite_as_text(table, stored)
        else:
            super().widen(table, stored, type)

    def _drop_indexes_on(self, table: TableName, stored: Column) -> None:
        """Drop our indexes on a column, and refuse a user's. Long text is indexed by a prefix, so ours are remade."""
        indexes = [index for index, parts in self._indexes(table).items() if stored.name in parts]
        if theirs := [index for index in indexes if not index.startswith("dw_index_")]:
            raise ConfigError(
                f"{table}.{stored.name} must become long text, which its index {theirs[0]} prevents. "
                "Alter the column yourself."
            )
        for index in indexes:
            self.execute(Verbatim(f"DROP INDEX {index} ON {self._quote(table.schema, table.name)}"))

    def _kept_on_widening(self, table: TableName, stored: Column) -> str:
        """Restate the column's default and comment too, which MODIFY would drop."""
        ((_, definition),) = self.fetch(Verbatim(f"SHOW CREATE TABLE {self._quote(table.schema, table.name)}"))
        name = re.escape(stored.name.replace("`", "``"))
        found = re.search(rf"(?m)^  `{name}` .*?( (?:DEFAULT|AUTO_INCREMENT|COMMENT)\b.*?),?$", definition)
        kept = super()._kept_on_widening(table, stored)
        if found and "dwtools: " not in found[1]:  # our own comment marks the old type
            kept += found[1]
        return kept

    def _rewrite_as_text(self, table: TableName, stored: Column) -> None:
        """Replace a column by one of text, written as a load would write it. The server's own cast differs."""
        made = Column("dw_widening", types.TEXT)
        name = self._quote(table.schema, table.name)
        column = self._quote(stored.name)
        if made.name in (c.name for c in self.describe(table).columns):  # left by a load that was killed
            self.execute(Verbatim(f"ALTER TABLE {name} DROP COLUMN {made.name}"))
        self._alter("ALTER TABLE {table} ADD {column} {type}", table, made.name, made.type)

        target: Any = self.clause(table, [stored, made])
        self.execute(sa.update(target).values({made.name: self._as_text(target.c[stored.name], stored)}))

        text_type = self.sql_type(made.type).compile(self._engine.dialect)
        names = [c.name for c in self.describe(table).columns]
        position = names.index(stored.name)
        place = f"AFTER {self._quote(names[position - 1])}" if position else "FIRST"
        self.execute(
            Verbatim(f"ALTER TABLE {name} DROP COLUMN {column}, CHANGE {made.name} {column} {text_type} {place}")
        )

    def _as_text(self, value: Expression, column: Column) -> Expression:
        """Return the text that the workspace's `as_text` gives a value."""
        kind = column.type.kind
        text = sa.cast(value, sa.CHAR) if kind in (Kind.DATE, Kind.DECIMAL) else self.canonical(value, column)
        if kind is Kind.FLOAT:
            text = sa.case((text.regexp_match("^-?[0-9]+$"), sa.func.concat(text, ".0")), else_=text)
        prefix = "\\x" if kind is Kind.BINARY else ""
        suffix = "+00" if kind is Kind.TIMESTAMPTZ else ""
        return sa.func.concat(prefix, text, suffix)

    def _indexes(self, table: TableName) -> dict[str, set[str | None]]:
        indexes: dict[str, set[str | None]] = {}
        sql = "SELECT index_name, column_name FROM information_schema.statistics {where}"
        for index, column in self._catalog(sql, table):
            indexes.setdefault(index, set()).add(column)
        return indexes

    def _indexed(self, table: TableName) -> list[set[str | None]]:
        return list(self._indexes(table).values())

    def _index_part(self, column: Column, parts: int) -> str:
        if column.type.kind not in (Kind.TEXT, Kind.BINARY, Kind.UNKNOWN):
            return self._quote(column.name)
        length = min((column.limit and column.limit.length) or _INDEX_CHARACTERS, _INDEX_CHARACTERS // parts)
        return f"{self._quote(column.name)}({length})"

    def analyze(self, table: TableName) -> None:
        self.fetch(Verbatim(f"ANALYZE TABLE {self._quote(table.schema, table.name)}"))


def _converted(value: Expression, charset: str) -> Expression:
    return sa.func.convert(value.op("USING")(sa.literal_column(charset)))


def _trimmed(text: Expression) -> Expression:
    """Return a number's or a time's text without the zeros that end its fraction."""
    without_zeros = sa.func.regexp_replace(sa.func.regexp_replace(text, "0+$", ""), "[.]$", "")
    return sa.case((sa.func.locate(".", text) > 0, without_zeros), else_=text)


def _why_unwritable(storage_engine: str | None) -> str:
    if not storage_engine:
        return "a view"
    if storage_engine != "InnoDB":
        return f"a {storage_engine} table, which has no transactions"
    return ""
