"""The objects of one table's audit layer, and the statements for them that are the same on every engine."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import ClassVar, Self

from dwtools.core.errors import ConfigError
from dwtools.core.types import Column, Kind
from dwtools.dialects.session import Session, TableName
from dwtools.dialects.sql import Verbatim

START = "effective_start_datetime"
END = "effective_end_datetime"
FLAG = "current_YN"
SEQUENCE = "dw_sequence"
EVENT = "dw_event"
FOREVER = "'9999-12-31 00:00:00.000000'"
_VERSION = 1  # raise it when the triggers change, so that installing again replaces them


@dataclass(frozen=True)
class Field:
    """A column as its engine declares it."""

    column: Column
    type: str = ""
    collation: str = ""  # the whole clause
    indexed: str = ""  # of a key part: what the engine needs to compare it as the primary key does

    @property
    def name(self) -> str:
        return self.column.name

    @property
    def declared(self) -> str:
        return f"{self.type} {self.collation}".strip()

    @property
    def is_text(self) -> bool:
        return self.column.type.kind in (Kind.TEXT, Kind.UNKNOWN)


@dataclass(frozen=True)
class Changes:
    """What an installation must do to the objects that are there."""

    is_new: bool = True  # there is no audit table
    set_aside: Sequence[tuple[str, str]] = ()  # columns to rename, because a new type could not hold their history
    added: Sequence[Field] = ()
    retyped: Sequence[Field] = ()
    keeps_view: bool = False  # it would only gain columns at its end
    triggers: Sequence[tuple[str, str]] = ()  # ours, each with the table that it is on now


@dataclass(frozen=True)
class State:
    """The one row of a layer's state table, and the database's clock."""

    created: str  # tells this audit table from an earlier one of its name
    key_digest: str
    signature: str | None  # of the columns that the triggers record. It is written last, and cleared on removal.
    purged_rows: int
    purged_through: int  # the highest sequence number ever deleted
    now: datetime


class Layer(ABC):
    """The SQL for one table's audit layer. Only the methods that take a session run any.

    Triggers on the live table copy each version of a row to the audit table, and a view shows the current versions.
    A delete leaves a tombstone: a version that holds only the key. A state table of one row records what was installed.
    """

    clock: ClassVar[str]  # SQL for the time now, in UTC
    stamp_type: ClassVar[str]  # of the columns for when a version starts and ends
    sequence_type: ClassVar[str]  # of the column that numbers the versions
    roles: ClassVar[tuple[str, ...]] = ("insert", "update", "delete")  # of the triggers on the live table
    flag_name: ClassVar[str] = FLAG  # as the catalog spells it
    table_options: ClassVar[str] = ""
    max_name: ClassVar[int | None] = None  # as `name_length` counts
    ignores_case: ClassVar[bool] = True  # in the names of columns
    retypes: ClassVar[bool] = True  # a column's type can be altered, by `retype`
    is_atomic: ClassVar[bool] = True  # a transaction can hold DDL
    is_tested: ClassVar[bool] = True  # against a real server

    def __init__(self, table: TableName, fields: Sequence[Field] = (), key: Sequence[str] = ()) -> None:
        self.table = table
        self.fields = tuple(fields)
        self.key = tuple(field for name in key for field in fields if field.name == name)
        # Objects that users need not name get plain names, which fit and never need quotes.
        self.stem = f"dw_audit_{re.sub('[^a-z0-9]', '_', table.name.lower())[:30]}_{_digest(table.name)[:8]}"
        self.audit_table = TableName(f"{table.name}_audit", table.schema)
        self.view_table = TableName(f"{table.name}_view", table.schema)
        self.state_table = TableName(f"{self.stem}_state", table.schema)
        # The same tables, as SQL.
        self.live = self.qualified(table.name)
        self.audit = self.qualified(self.audit_table.name)
        self.view = self.qualified(self.view_table.name)
        self.state = self.qualified(self.state_table.name)

    # Names

    @staticmethod
    def quote(name: str) -> str:
        return '"' + name.replace('"', '""') + '"'

    def qualified(self, name: str) -> str:
        return ".".join(self.quote(part) for part in (self.table.schema, name) if part)

    def own(self, role: str) -> str:
        """Return the name, as SQL, of the layer's trigger, function or index that has this role."""
        return self.qualified(f"{self.stem}_{role}")

    def fold(self, name: str) -> str:
        return name.lower() if self.ignores_case else name

    def name_length(self, name: str) -> int:
        return len(name)

    def names(self, fields: Iterable[Field], row: str = "") -> str:
        """Return a list of columns as SQL, each as a column of `row` if that is given."""
        prefix = f"{row}." if row else ""
        return ", ".join(prefix + self.quote(field.name) for field in fields)

    @property
    def key_digest(self) -> str:
        return _digest(sorted(self.fold(field.name) for field in self.key))

    @property
    def signature(self) -> str:
        columns = _digest([self.key_digest, *((field.name, field.declared) for field in self.fields)])
        return f"{_VERSION}:{columns[:12]}"

    @property
    def triggers(self) -> set[tuple[str, str]]:
        """Each trigger's name, and its table's."""
        on_live = {(f"{self.stem}_{role}", self.table.name) for role in self.roles}
        return on_live | {(f"{self.stem}_purge", self.audit_table.name)}

    # The catalog

    @classmethod
    def locate(cls, session: Session, table: TableName) -> Self:
        """Return a layer with names but no fields. They are qualified, since a trigger runs in others' sessions."""
        return cls(TableName(table.name, table.schema or session.default_schema()))

    @abstractmethod
    def describe(self, session: Session, table: TableName, columns: Sequence[Column]) -> tuple[list[Field], list[str]]:
        """Return a table's fields, and the names in its primary key."""

    def obstacle(self, session: Session) -> str:
        """Return why triggers could not follow the table and what to do about it, or "" if they can."""
        return ""

    def hides_rows(self, session: Session) -> bool:
        """Return whether row security applies to this login on the table. It does not apply on the audit table."""
        return False

    @abstractmethod
    def found_triggers(self, session: Session) -> dict[tuple[str, str], bool] | None:
        """Return our triggers, each with its table, and whether each is enabled. None if this user may not see them."""

    @abstractmethod
    def definition(self, session: Session, name: str) -> str | None:
        """Return the SQL of a view, "" for any other object, and None if the name is free."""

    @classmethod
    def read_clock(cls, session: Session) -> datetime:
        return datetime.fromisoformat(str(session.scalar(Verbatim(f"SELECT {cls.clock}"))))

    def read_state(self, session: Session) -> State | None:
        """Return the state table's row, or None if it has none."""
        columns = f"created_at, key_digest, signature, purged_rows, purged_through, {self.clock}"
        found = session.fetch(Verbatim(f"SELECT {columns} FROM {self.state}"))
        if not found:
            return None
        created, key, signature, rows, through, now = found[0]
        version = re.match(r"(\d+):", signature or "")
        if version and int(version[1]) > _VERSION:
            raise ConfigError(f"The audit layer of {self.table} is that of a later release. Upgrade dwtools.")
        return State(str(created), key, signature, rows, through, datetime.fromisoformat(str(now)))

    # Comparisons

    def equal(self, field: Field, left: str, right: str) -> str:
        """Return the test that two values are equal as the primary key compares them, so that an index serves."""
        return f"{left} = {right}"

    @abstractmethod
    def identical(self, field: Field, left: str, right: str) -> str:
        """Return the test that two values are the same whatever the collation, with NULL equal to NULL."""

    def matches(self, left: str, right: str, exactly: Iterable[Field] = ()) -> str:
        """Return the test that two rows have one key, and are identical in some fields."""
        tests = [self.equal(f, self.names([f], left), self.names([f], right)) for f in self.key]
        tests += [self.identical(f, self.names([f], left), self.names([f], right)) for f in exactly]
        return " AND ".join(tests)

    def same_key(self, left: str, right: str) -> str:
        """Return the test that two rows have one key, even in its letter case."""
        return self.matches(left, right, (field for field in self.key if field.is_text))

    def is_live(self, row: str) -> str:
        """Return the test that a row's key is in the live table."""
        return f"EXISTS (SELECT 1 FROM {self.live} AS dw_live WHERE {self.same_key('dw_live', row)})"

    # Rows

    def _into(self, fields: Sequence[Field]) -> str:
        return f"INSERT INTO {self.audit} ({self.names(fields)}, {START}, {END}, {FLAG}, {EVENT})"

    def _adding(self, fields: Sequence[Field], row: str, values: str) -> str:
        return f"{self._into(fields)}\n  SELECT {self.names(fields, row)}, {values}"

    def put(self, row: str, at: str) -> str:
        """Return the start of a statement that adds a current row. FROM may be added to it."""
        return self._adding(self.fields, row, f"{at}, {FOREVER}, 'Y', 'put'")

    def tombstone(self, row: str, at: str) -> str:
        """Return the start of a statement that records a key's deletion."""
        return self._adding(self.key, row, f"{at}, {at}, 'N', 'delete'")

    def close(self, at: str) -> str:
        """Return the start of a statement that ends versions. WHERE must be added to it."""
        return f"UPDATE {self.audit} SET {END} = {at}, {FLAG} = 'N'"

    def _outdated(self, row: str) -> str:
        """Return the test for a current version that the live table no longer has."""
        twin = f"SELECT 1 FROM {self.live} AS dw_live WHERE {self.matches('dw_live', row, self.fields)}"
        return f"{row}.{FLAG} = 'Y' AND NOT EXISTS ({twin})"

    def _unrecorded(self) -> str:
        """Return the test for a live row that has no current version."""
        twin = f"SELECT 1 FROM {self.audit} AS dw_past WHERE {self.same_key('dw_past', 'dw_live')}"
        return f"NOT EXISTS ({twin} AND dw_past.{FLAG} = 'Y')"

    def differs(self) -> str:
        """Return a query for whether the current rows are other than the live ones."""
        return (
            f"SELECT CASE WHEN EXISTS (SELECT 1 FROM {self.audit} AS dw_past WHERE {self._outdated('dw_past')})"
            f" OR EXISTS (SELECT 1 FROM {self.live} AS dw_live WHERE {self._unrecorded()}) THEN 1 ELSE 0 END"
        )

    def catch_up(self, changes: Changes) -> list[str]:
        """Return statements that make the current rows equal to the live ones.

        They do it at one instant, which is not before any on record.
        """
        at = f"(SELECT caught_up_at FROM {self.state})"
        copy = f"{self.put('dw_live', at)} FROM {self.live} AS dw_live"
        stamp = f"UPDATE {self.state} SET caught_up_at = {self.clock}"
        if changes.is_new:
            return [stamp, copy]
        latest = f"(SELECT max({START}) FROM {self.audit})"
        gone = f"dw_past.{FLAG} = 'Y' AND NOT {self.is_live('dw_past')}"
        return [
            # Rows purged while no trigger watched may not have been read, so loads must start afresh.
            f"UPDATE {self.state} SET created_at = {self.clock} WHERE kept_rows <> (SELECT count(*) FROM {self.audit})",
            stamp,
            f"UPDATE {self.state} SET caught_up_at = (SELECT max({START}) FROM {self.audit} AS dw_past)\n"
            f"  WHERE caught_up_at < {latest}",
            f"{self.tombstone('dw_past', f'{self.state}.caught_up_at')}\n"
            f"  FROM {self.state}, {self.audit} AS dw_past WHERE {gone}",
            f"{self.close(at)} WHERE {self._outdated(self.quote(self.audit_table.name))}",
            f"{copy} WHERE {self._unrecorded()}",
        ]

    # Objects

    def column(self, field: Field) -> str:
        return f"{self.quote(field.name)} {field.declared}".strip()

    def own_columns(self) -> list[str]:
        return [
            f"{START} {self.stamp_type} NOT NULL",
            f"{END} {self.stamp_type} NOT NULL",
            f"{FLAG} CHAR(1) NOT NULL",
            f"{SEQUENCE} {self.sequence_type}",
            f"{EVENT} VARCHAR(6) NOT NULL",
        ]

    def create(self, table: str, parts: Iterable[str]) -> str:
        return f"CREATE TABLE {table} (\n  " + ",\n  ".join(parts) + f"\n){self.table_options}"

    def create_state(self) -> list[str]:
        columns = [
            "id INTEGER NOT NULL PRIMARY KEY",
            f"created_at {self.stamp_type} NOT NULL",
            "key_digest VARCHAR(16) NOT NULL",
            "signature VARCHAR(16) NULL",
            f"caught_up_at {self.stamp_type} NULL",
            "kept_rows BIGINT NULL",
            "purged_rows BIGINT NOT NULL",
            "purged_through BIGINT NOT NULL",
        ]
        return [
            self.drop_state(),
            self.create(self.state, columns),
            f"INSERT INTO {self.state} (id, created_at, key_digest, purged_rows, purged_through)\n"
            f"  VALUES (1, {self.clock}, '{self.key_digest}', 0, 0)",
        ]

    def retype(self, field: Field) -> str:
        raise NotImplementedError

    def tables(self, changes: Changes, *more: str) -> list[str]:
        """Return the statements that create the tables, or alter the audit table. `more` are parts of a new one."""
        if changes.is_new:
            parts = [*map(self.column, self.fields), *self.own_columns(), *more]
            return [*self.create_state(), self.create(self.audit, parts)]
        alterations = [
            *(f"RENAME COLUMN {self.quote(old)} TO {self.quote(new)}" for old, new in changes.set_aside),
            *(f"ADD COLUMN {self.column(field)}" for field in changes.added),
            *map(self.retype, changes.retyped),
        ]
        return [f"ALTER TABLE {self.audit} {alteration}" for alteration in alterations]

    def create_view(self, verb: str = "CREATE") -> str:
        """Return the statement that makes the view. Its alias, which every engine keeps, marks it as ours."""
        rows = f"FROM {self.audit} AS {self.stem} WHERE {self.stem}.{FLAG} = 'Y'"
        return f"{verb} VIEW {self.view} AS\n  SELECT {self.names(self.fields, self.stem)} {rows}"

    def drop_view(self) -> str:
        return f"DROP VIEW IF EXISTS {self.view}"

    def drop_triggers(self) -> list[str]:
        return [f"DROP TRIGGER IF EXISTS {self.own(role)}" for role in (*self.roles, "purge")]

    def count_purge(self) -> str:
        """Return the body of the row trigger that counts what is deleted from the audit table."""
        highest = f"CASE WHEN OLD.{SEQUENCE} > purged_through THEN OLD.{SEQUENCE} ELSE purged_through END"
        return f"UPDATE {self.state} SET purged_rows = purged_rows + 1, purged_through = {highest} WHERE id = 1"

    def seal(self) -> str:
        """Return the statement that marks an installation as complete."""
        return f"UPDATE {self.state} SET signature = '{self.signature}', kept_rows = NULL"

    def unseal(self) -> str:
        """Return the statement that marks the layer as not recording, and counts its rows so that a purge shows."""
        kept = f"kept_rows = (SELECT count(*) FROM {self.audit})"
        return f"UPDATE {self.state} SET {kept}, signature = NULL WHERE signature IS NOT NULL"

    def drop_audit(self) -> str:
        return f"DROP TABLE IF EXISTS {self.audit}"

    def drop_state(self) -> str:
        return f"DROP TABLE IF EXISTS {self.state}"

    def patience(self, seconds: int) -> list[str]:
        """Return statements that limit the wait for a lock, since the table's writers queue behind it."""
        return []

    def release(self) -> list[str]:
        """Return statements that give up the locks of an installation that failed, where no rollback does."""
        return []

    @abstractmethod
    def install(self, changes: Changes) -> list[str]:
        """Return the statements that install the layer or bring it up to date, with no write missed in between."""

    def script(self, statements: Sequence[str]) -> str:
        """Return statements as a script for the engine's own client."""
        return "".join(f"{statement};\n\n" for statement in ("BEGIN", *statements)) + "COMMIT;\n"


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
