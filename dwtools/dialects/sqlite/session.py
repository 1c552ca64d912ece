"""SQLite, where any column may hold any value and a declared type is only a hint."""

import re
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import date, datetime, time, timedelta
from decimal import Context, Decimal, InvalidOperation
from typing import Any

import sqlalchemy as sa

from dwtools.core import types
from dwtools.core.types import DATES, Column, Kind, Limit, Type
from dwtools.dialects import file_modes
from dwtools.dialects.generic import GenericSession, SQLType
from dwtools.dialects.rows import Range
from dwtools.dialects.session import Query, Relation, Shape, TableName
from dwtools.dialects.sql import Declared, Expression, Verbatim
from dwtools.dialects.sqlite.driver import Connection
from dwtools.dialects.values import to_text

_FLOAT_DIGITS = 15  # what survives in a column of NUMERIC affinity
_DECLARATIONS = [
    ("^TIMESTAMPTZ|WITH TIME ZONE", types.TIMESTAMPTZ),
    ("DATETIME|TIMESTAMP", types.TIMESTAMP),
    (r"^DATE\b", types.DATE),
    (r"^TIME\b", types.TIME),
    ("^BOOL", types.BOOLEAN),
    (r"INT(EGER|\d|\b)", types.INTEGER),
    ("CHAR|CLOB|TEXT", types.TEXT),
    ("BLOB|BINARY", types.BINARY),
    ("REAL|FLOA|DOUB", types.FLOAT),
]
_WITHOUT_VALUES = re.compile(
    r"no such (table|column|function|collation sequence|module|index|view|trigger): "
    r'|(ambiguous|duplicate) column name: |near ".*": syntax error$|error in (view|trigger) '
    r"|(table|view|index|trigger) .+ (already exists$|has no column named )"
    r"|wrong number of arguments to function |misuse of (aggregate|window)|cannot (modify|INSERT into|UPDATE) "
)


class _Stored(Declared):
    """A type that SQLite lacks, kept as text in one spelling so that equal values are equal text."""

    cache_ok = True

    def __init__(self, type: Type) -> None:
        # "TEXT" in a type's name stops SQLite from turning the digits into a float.
        is_decimal = type.kind is Kind.DECIMAL
        super().__init__(f"DECIMAL_TEXT({type.precision},{type.scale})" if is_decimal else type.kind.upper())
        self.type = type

    def bind_processor(self, dialect: object) -> Callable[[Any], Any]:
        return to_text

    def result_processor(self, dialect: object, coltype: object) -> Callable[[Any], Any]:
        parsers: dict[Kind, Callable[[str], Any]] = {
            Kind.DECIMAL: Decimal,
            Kind.DATE: date.fromisoformat,
            Kind.TIME: time.fromisoformat,
        }
        parse = parsers.get(self.type.kind, datetime.fromisoformat)
        return lambda value: None if value is None else parse(value)


class SQLiteSession(GenericSession):
    has_schemas = False
    holds_infinity = True
    max_key_bytes = None
    driver = "sqlite+pysqlite"

    def _engine_options(self) -> dict[str, Any]:
        return {"creator": self._open_file, "paramstyle": "named"}

    def _open_file(self) -> sqlite3.Connection:
        path = self.address.path
        assert path is not None
        if self.write:
            file_modes.make_empty(path)  # SQLite gives its journals the same mode
        return Connection.open(path, self.address.label, write=self.write, wait=self.wait)

    def _quotes_values(self, error: BaseException) -> bool:
        """Return whether an error may quote a cell.

        Only the catch-all code is given to what a function says of its argument. Python's own errors have no code.
        """
        if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF != sqlite3.SQLITE_ERROR:
            return False
        return not _WITHOUT_VALUES.match(str(error))

    def _is_transient(self, error: BaseException) -> bool:
        primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # the low byte of an extended one
        return primary_code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_FULL)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with super().transaction():
            self.execute(Verbatim("BEGIN IMMEDIATE"))
            yield

    def _write_prefixes(self, table: TableName) -> tuple[str, ...]:
        """Return OR ABORT if the table has an ON CONFLICT clause. Its IGNORE or REPLACE would lose rows in silence."""
        found = self.fetch(sa.text("SELECT sql FROM sqlite_master WHERE name = :name").bindparams(name=table.name))
        return ("OR ABORT",) if any(re.search(r"(?i)\bON\s+CONFLICT\b", sql) for (sql,) in found) else ()

    def tables_that_follow_deletes(self, table: TableName) -> list[str]:
        """Ask SQLite itself, since SQLAlchemy finds an ON DELETE action in only some of the ways to write one."""
        sql = """SELECT child.name FROM sqlite_master AS child, pragma_foreign_key_list(child.name) AS k
            WHERE child.type = 'table' AND k."table" = :name COLLATE NOCASE
            AND k.on_delete IN ('CASCADE', 'SET NULL', 'SET DEFAULT')"""
        return [child for (child,) in self.fetch(sa.text(sql).bindparams(name=table.name))]

    def has_free_snapshots(self) -> bool:
        return bool(self.scalar(Verbatim("PRAGMA journal_mode")) == "wal")

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        with super().transaction():
            self.execute(Verbatim("BEGIN"))
            self.tables(None)  # the first read fixes what is seen
            yield

    def sql_type(self, type: Type, short: bool = False) -> SQLType:
        if type.kind in {*DATES, Kind.TIME, Kind.DECIMAL}:
            return _Stored(type)
        return super().sql_type(type)

    def bind_type(self, column: Column) -> SQLType:
        return sa.types.NullType() if column.type == types.UNKNOWN else self.sql_type(column.type)

    def _read_type(self, column: Column) -> SQLType:
        return sa.types.NullType()

    def describe(self, relation: Relation) -> Shape:
        if isinstance(relation, Query):  # a view tells the declared types of the columns that it selects
            self.execute(Verbatim("DROP VIEW IF EXISTS temp.dw_query"))
            self.execute(Verbatim(f"CREATE TEMPORARY VIEW dw_query AS {relation.sql}\n"))
        source = TableName("dw_query" if isinstance(relation, Query) else relation.name)
        info = 'SELECT name, type, "notnull", pk FROM pragma_table_xinfo(:name) WHERE hidden != 1'
        rows = self.fetch(sa.text(info).bindparams(name=source.name))
        is_table = isinstance(relation, TableName) and source.name in self.tables(None, views=False)
        columns = []
        key = {}
        for name, declared, is_required, key_place in rows:
            columns.append(_column(name, declared.upper(), not (is_required or key_place), is_table))
            if key_place:
                key[key_place] = name
        primary_key = tuple(key[place] for place in sorted(key))
        return Shape(self._sampled(source, columns), primary_key, "" if is_table else "a view")

    def widen(self, table: TableName, stored: Column, type: Type) -> None:
        """Rebuild the table from its own definition, as SQLite's manual advises, since it cannot alter a column."""
        name = self._quote(table.name)
        new_type = self.sql_type(type).compile(self._engine.dialect)
        objects = "SELECT sql FROM sqlite_master WHERE tbl_name = :name AND sql NOT NULL ORDER BY type != 'table'"
        definition, *attached = (sql for (sql,) in self.fetch(sa.text(objects).bindparams(name=table.name)))
        info = "SELECT name, type FROM pragma_table_info(:name)"
        declared = dict(self.fetch(sa.text(info).bindparams(name=table.name)))
        definition = _with_type(definition, stored.name, declared[stored.name], new_type)
        driver: Any = self._connection.connection.driver_connection
        driver.create_function("dw_respell", 1, lambda value: _widened(value, stored.type, type))
        names = [self._quote(column) for column in declared]
        values = [f"dw_respell({n})" if n == self._quote(stored.name) else n for n in names]
        self.execute(Verbatim("PRAGMA legacy_alter_table = ON"))  # views and foreign keys keep the table's name
        with self.transaction():
            for sql in (
                f"ALTER TABLE {name} RENAME TO dw_widening",
                definition,
                f"INSERT INTO {name} ({', '.join(names)}) SELECT {', '.join(values)} FROM dw_widening",
                "DROP TABLE dw_widening",
                *attached,
            ):
                self.execute(Verbatim(sql))

    def analyze(self, table: TableName) -> None:
        self.execute(Verbatim(f"ANALYZE {self._quote(table.name)}"))

    def within(self, column: Expression, wanted: Range) -> Expression:
        """Return the condition for a range.

        Times are text with any offset, so only dates compare, with days to spare.
        """
        value = sa.type_coerce(column, sa.types.NullType())
        if isinstance(wanted.low, Decimal):
            return sa.or_(value >= max(int(wanted.low) - 1, -(2**63)), sa.func.typeof(value) != "integer")
        earliest = max(wanted.low, datetime.min + timedelta(days=2)) - timedelta(days=2)
        is_iso = value.op("GLOB", is_comparison=True)("[0-9][0-9][0-9][0-9]-[0-9][0-9]-[0-9][0-9]*")
        return sa.or_(value >= earliest.date().isoformat(), value.is_(None), ~is_iso)

    def _can_be_edge(self, value: Expression, column: Column) -> list[Expression]:
        """Keep to values of one storage class, since any column may hold any value."""
        kinds = {Kind.INTEGER: "integer", Kind.BOOLEAN: "integer", Kind.FLOAT: "real", Kind.BINARY: "blob"}
        return [sa.func.typeof(value) == kinds.get(column.type.kind, "text")]

    def edge(self, value: Any, column: Column) -> Any:
        return sa.literal(value)

    def _can_look_up(self, column: Column) -> bool:
        return column.type.kind in (Kind.INTEGER, Kind.TEXT, Kind.BINARY)  # others have many spellings

    def _equal(self, stored: Expression, given: Expression, column: Column) -> Expression:
        if column.type != types.TEXT:
            return stored == given
        # The first test can use the column's index, and the second is exact whatever its collation.
        return (stored == given) & (stored == given.collate("BINARY"))

    def _indexed(self, table: TableName) -> list[set[str | None]]:
        indexes: dict[str, set[str | None]] = {"": set(self.describe(table).primary_key)}
        info = "SELECT l.name, i.name FROM pragma_index_list(:name) l, pragma_index_info(l.name) i WHERE NOT l.partial"
        for index, column in self.fetch(sa.text(info).bindparams(name=table.name)):
            indexes.setdefault(index, set()).add(column)
        return list(indexes.values())

    def create(self, table: TableName, columns: Sequence[Column], key: Sequence[str] = ()) -> None:
        self.execute(sa.schema.CreateTable(self._definition(table, columns, key)))


def _column(name: str, declared: str, nullable: bool, is_table: bool) -> Column:
    """Return the column that has this declared type, which is in capitals."""
    if number := re.match(r"(?:DECIMAL|NUMERIC|NUMBER|MONEY)(_TEXT)?\s*(?:\((\d+)\s*(?:,\s*(\d+))?\))?", declared):
        is_text, precision, scale = number.groups()
        type = types.decimal(int(precision or 0), int(scale or 0))
        is_exact = is_text or 0 < type.precision <= _FLOAT_DIGITS
        return Column(name, type, nullable, None if is_exact else Limit())
    if declared in ("", "ANY", "NUM") or (declared == "BLOB" and not is_table):
        return Column(name, types.UNKNOWN, nullable)
    for pattern, type in _DECLARATIONS:
        if re.search(pattern, declared):
            return Column(name, type, nullable)
    # A name that SQLite does not know, such as STRING, would turn '007' into 7.
    return Column(name, types.TEXT, nullable, Limit())


def _with_type(create_table: str, column: str, old_type: str, new_type: str) -> str:
    """Return a CREATE TABLE statement with one column's type replaced, however the column's name is quoted."""
    quoted = [column, f"[{column}]", *(mark + column.replace(mark, mark * 2) + mark for mark in "\"`'")]
    start = rf"([(,]\s*(?:--.*\s*)*(?:{'|'.join(map(re.escape, quoted))}))(?!\w)\s*"
    return re.sub(start + re.escape(old_type), lambda m: f"{m[1]} {new_type} ", create_table, count=1, flags=re.I)


def _widened(value: Any, stored: Type, type: Type) -> Any:
    """Return a stored value as a load would write it in its wider type. One not of that type stays as it is."""
    try:
        if type.kind is Kind.DECIMAL:
            number = Decimal(str(value))
            padded = number.quantize(Decimal(1).scaleb(-type.scale), context=Context(prec=2 * types.MAX_DIGITS))
            return to_text(padded if padded == number else number)
        if type.kind is Kind.TIMESTAMP and len(value) == len("2000-01-01"):
            return to_text(datetime.fromisoformat(value))
    except (InvalidOperation, TypeError, ValueError):
        pass
    if type != types.TEXT or value is None:
        return value
    if stored == types.BOOLEAN and value in (0, 1):
        return to_text(bool(value))
    if isinstance(value, str) and stored.kind in {*DATES, Kind.TIME}:
        return re.sub(r"(\.\d*[1-9])0+\b", r"\1", value).replace("+00:00", "+00")
    return to_text(value)
