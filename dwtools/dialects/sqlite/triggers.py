"""The audit layer on SQLite. A trigger has no variables, but its clock stands still for the whole statement."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

import sqlalchemy as sa

from dwtools.core.errors import EngineError
from dwtools.core.types import Column
from dwtools.dialects.session import Session, TableName
from dwtools.dialects.sql import Verbatim
from dwtools.dialects.triggers.layer import END, FLAG, SEQUENCE, START, Changes, Field, Layer


class SQLiteLayer(Layer):
    clock = "(strftime('%Y-%m-%d %H:%M:%f', 'now') || '000')"
    stamp_type = "TIMESTAMP"
    sequence_type = "INTEGER PRIMARY KEY AUTOINCREMENT"
    retypes = False

    @classmethod
    def locate(cls, session: Session, table: TableName) -> Self:
        return cls(TableName(table.name))  # a trigger's tables are those of its own file, and cannot be qualified

    def describe(self, session: Session, table: TableName, columns: Sequence[Column]) -> tuple[list[Field], list[str]]:
        def ask(sql: str) -> list[tuple[str, str]]:
            return session.fetch(sa.text(sql).bindparams(name=table.name))

        declared = dict(ask("SELECT name, type FROM pragma_table_xinfo(:name)"))
        indexed = dict(
            ask("""SELECT i.name, i.coll FROM pragma_index_list(:name) l, pragma_index_xinfo(l.name) i
                WHERE l.origin = 'pk' AND i.key""")
        )
        fields = [
            Field(c, self._type(declared[c.name]), self._collation(session, table, c), indexed.get(c.name, "BINARY"))
            for c in columns
        ]
        return fields, [name for name, _ in ask("SELECT name, pk FROM pragma_table_xinfo(:name) WHERE pk ORDER BY pk")]

    def _type(self, declared: str) -> str:
        declared = re.sub(r"(?i)\s*GENERATED\s+ALWAYS$", "", declared)
        if declared.upper() == "ANY":  # outside a STRICT table, it would turn '007' into 7
            return ""
        return declared if re.fullmatch(r"[\w ]*(\([\d, +-]+\))?", declared) else self.quote(declared)

    def _collation(self, session: Session, table: TableName, column: Column) -> str:
        """Return a column's COLLATE clause. No pragma tells it, but a UNION compares by it."""
        rows = f"SELECT dw_live.{self.quote(column.name)} FROM {self.quote(table.name)} AS dw_live WHERE 0"
        probe = f"SELECT count(*) FROM ({rows} UNION VALUES ('a'), ('A'), ('b'), ('b '), ('b  '))"
        with suppress(EngineError):  # one that only the application defines
            return {4: "COLLATE NOCASE", 3: "COLLATE RTRIM"}.get(session.scalar(Verbatim(probe)), "")
        return ""

    def found_triggers(self, session: Session) -> dict[tuple[str, str], bool]:
        sql = "SELECT name, tbl_name FROM sqlite_master WHERE type = 'trigger' AND instr(name, :stem) = 1"
        return dict.fromkeys(session.fetch(sa.text(sql).bindparams(stem=self.stem)), True)

    def definition(self, session: Session, name: str) -> str | None:
        sql = """SELECT CASE type WHEN 'view' THEN sql ELSE '' END FROM sqlite_master
            WHERE name = :name COLLATE NOCASE AND type != 'trigger'"""
        found: str | None = session.scalar(sa.text(sql).bindparams(name=name))
        return found

    def equal(self, field: Field, left: str, right: str) -> str:
        return f"{left} IS {right} COLLATE {self.quote(field.indexed)}"  # a primary key may hold NULL here

    def identical(self, field: Field, left: str, right: str) -> str:
        return f"+{left} IS +{right} COLLATE BINARY"  # the plus keeps the planner from building an index for it

    def install(self, changes: Changes) -> list[str]:
        parts = ", ".join(f"{self.quote(field.name)} COLLATE {self.quote(field.indexed)}" for field in self.key)
        return [
            *self.drop_triggers(),
            self.drop_view(),
            f"DROP INDEX IF EXISTS {self.own('key')}",
            *self.tables(changes),
            f"CREATE INDEX {self.own('key')} ON {self.audit} ({parts}, {FLAG})",
            *self.catch_up(changes),
            self._trigger("insert", f"INSERT ON {self.live}", self._written()),
            self._trigger("update", f"UPDATE ON {self.live}", [*self._deleted(), *self._written()]),
            self._trigger("delete", f"DELETE ON {self.live}", self._deleted()),
            self._trigger("purge", f"DELETE ON {self.audit}", [self.count_purge()]),
            self.create_view(),
            self.seal(),
        ]

    def _trigger(self, role: str, event: str, statements: Sequence[str]) -> str:
        return f"CREATE TRIGGER {self.own(role)} AFTER {event} BEGIN\n" + "".join(f"{s};\n" for s in statements) + "END"

    def _versions(self, row: str, flag: str) -> str:
        return f"FROM {self.audit} AS dw_past WHERE {self.matches('dw_past', row)} AND dw_past.{FLAG} = '{flag}'"

    def _at(self, row: str) -> str:
        """Return the time of a change: now, unless the key has a later stamp.

        It stays the same from one statement of a trigger to the next.
        """
        opened = f"SELECT {START} {self._versions(row, 'Y')}"
        closed = f"SELECT {END} {self._versions(row, 'N')} ORDER BY {SEQUENCE} DESC"
        return f"max({self.clock}, coalesce(({opened}), ({closed}), ''))"

    def _end_version(self, row: str, only: str = "") -> list[str]:
        at = self._at(row)
        current = self._versions(row, "Y")
        return [
            f"{self.tombstone('dw_past', at)} {current} AND NOT {self.is_live('dw_past')}",
            f"{self.close(at)} WHERE {SEQUENCE} IN (SELECT {SEQUENCE} {current}{only})",
        ]

    def _deleted(self) -> list[str]:
        return self._end_version("OLD", f" AND NOT {self.is_live('dw_past')}")

    def _written(self) -> list[str]:
        """Return the statements that record a new or changed row.

        REPLACE fires no delete trigger, so even an insert may end a version. The row is read from the table: NEW is
        stale if another trigger has since changed the row again.
        """
        rows = f"FROM {self.live} AS dw_live WHERE {self.matches('dw_live', 'NEW')}"
        return [*self._end_version("NEW"), f"{self.put('dw_live', self._at('NEW'))} {rows}"]

    def script(self, statements: Sequence[str]) -> str:
        return super().script(statements).replace("BEGIN", "BEGIN IMMEDIATE", 1)
