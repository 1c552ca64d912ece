"""The audit layer on MariaDB. A table of pointers leads from each key to its current row.

A locking search of the audit table would lock the gaps beside the key, and writers of neighbouring keys would
deadlock. A search without locks sees an old snapshot. Through the pointers, every lock is on one primary key.
"""

import re
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from dwtools.core.types import Column
from dwtools.dialects.session import Session, TableName
from dwtools.dialects.sql import Verbatim
from dwtools.dialects.triggers.layer import FLAG, SEQUENCE, START, Changes, Field, Layer

# No such column, no such table, and a value that the audit table's column cannot hold. They follow an ALTER TABLE,
# which nothing here can refuse. The write goes on, and the next load asks for the layer to be installed again.
_OUTDATED = "1054, 1146, 1264, 1265, 1292, 1366, 1406"


class MySQLLayer(Layer):
    clock = "UTC_TIMESTAMP(6)"
    stamp_type = "DATETIME(6)"
    sequence_type = "BIGINT NOT NULL AUTO_INCREMENT PRIMARY KEY"
    table_options = " ENGINE = InnoDB"
    max_name = 64
    is_atomic = False

    @staticmethod
    def quote(name: str) -> str:
        return "`" + name.replace("`", "``") + "`"

    def _catalog(self, session: Session, sql: str, name: str) -> list[Any]:
        where = "WHERE table_schema = :schema AND table_name = :name"
        return session.fetch(sa.text(sql.format(where=where)).bindparams(schema=self.table.schema, name=name))

    def describe(self, session: Session, table: TableName, columns: Sequence[Column]) -> tuple[list[Field], list[str]]:
        sql = "SELECT column_name, column_type, collation_name FROM information_schema.columns {where}"
        found = {
            name: (type, f"COLLATE {collation}" if collation else "")
            for name, type, collation in self._catalog(session, sql, table.name)
        }
        sql = """SELECT column_name, sub_part FROM information_schema.statistics {where}
            AND index_name = 'PRIMARY' ORDER BY seq_in_index"""
        key = {name: f"({prefix})" if prefix else "" for name, prefix in self._catalog(session, sql, table.name)}
        return [Field(c, found[c.name][0], found[c.name][1], key.get(c.name, "")) for c in columns], list(key)

    def found_triggers(self, session: Session) -> dict[tuple[str, str], bool] | None:
        sql = """SELECT trigger_name, event_object_table FROM information_schema.triggers
            WHERE event_object_schema = :schema AND locate(:stem, trigger_name) = 1"""
        found = session.fetch(sa.text(sql).bindparams(schema=self.table.schema, stem=self.stem))
        return dict.fromkeys(found, True) if found or self._sees_triggers(session) else None

    def _sees_triggers(self, session: Session) -> bool:
        places = ("*.*", f"{self.quote(self.table.schema or '')}.*", self.live)
        granted = rf"GRANT (ALL PRIVILEGES|[A-Z, ]*TRIGGER[A-Z, ]*) ON ({'|'.join(map(re.escape, places))}) "
        return any(re.match(granted, grant) for (grant,) in session.fetch(Verbatim("SHOW GRANTS")))

    def definition(self, session: Session, name: str) -> str | None:
        if not self._catalog(session, "SELECT 1 FROM information_schema.tables {where}", name):
            return None
        views = self._catalog(session, "SELECT view_definition FROM information_schema.views {where}", name)
        return str(views[0][0]) if views else ""

    def identical(self, field: Field, left: str, right: str) -> str:
        return f"CAST({left} AS BINARY) <=> CAST({right} AS BINARY)" if field.is_text else f"{left} <=> {right}"

    def column(self, field: Field) -> str:
        return f"{super().column(field)} NULL"  # or a TIMESTAMP may get a default, and change at each update

    def retype(self, field: Field) -> str:
        return f"MODIFY {self.column(field)}"

    def patience(self, seconds: int) -> list[str]:
        return [f"SET SESSION lock_wait_timeout = {seconds}"]

    def release(self) -> list[str]:
        return ["UNLOCK TABLES"]

    def drop_triggers(self) -> list[str]:
        return [*super().drop_triggers(), f"DROP TABLE IF EXISTS {self.own('last')}"]

    def install(self, changes: Changes) -> list[str]:
        last = self.own("last")
        key = ", ".join(self.quote(field.name) + field.indexed for field in self.key)
        pointers = [
            *map(super().column, self.key),
            "dw__number BIGINT",
            "dw__since DATETIME(6)",
            f"PRIMARY KEY ({key})",
        ]
        locked = [self.live, f"{self.live} AS dw_live", self.audit, f"{self.audit} AS dw_past", self.state, last]
        moved = f"IF NOT ({self.same_key('OLD', 'NEW')}) THEN\n{self._record('OLD')}\nEND IF;"
        return [
            "SET NAMES utf8mb4",
            "SET SESSION time_zone = '+00:00'",
            # A trigger keeps the mode that it was made in.
            "SET SESSION sql_mode = 'STRICT_ALL_TABLES,ALLOW_INVALID_DATES,NO_ENGINE_SUBSTITUTION'",
            *self.drop_triggers(),
            *([] if changes.is_new else [self.unseal()]),
            *self.tables(changes, f"KEY dw_key ({key})"),
            self.create(last, pointers),
            f"LOCK TABLES {', '.join(f'{table} WRITE' for table in locked)}",
            *self.catch_up(changes),
            f"INSERT INTO {last} SELECT {self.names(self.key)}, {SEQUENCE}, {START}\n"
            f"  FROM {self.audit} WHERE {FLAG} = 'Y'",
            self._trigger("insert", self._record("NEW")),
            self._trigger("update", f"{moved}\n{self._record('NEW')}"),
            self._trigger("delete", self._record("OLD")),
            f"CREATE TRIGGER {self.own('purge')} AFTER DELETE ON {self.audit} FOR EACH ROW\n  {self.count_purge()}",
            *self.release(),
            self.create_view("CREATE OR REPLACE"),
            self.seal(),
        ]

    def _trigger(self, role: str, body: str) -> str:
        return f"""CREATE TRIGGER {self.own(role)} AFTER {role.upper()} ON {self.live} FOR EACH ROW BEGIN
DECLARE dw__zone VARCHAR(64) CHARACTER SET utf8mb4 DEFAULT @@session.time_zone;
DECLARE dw__now, dw__at DATETIME(6);
DECLARE dw__current BIGINT;
DECLARE EXIT HANDLER FOR {_OUTDATED} BEGIN END;
-- Only SYSDATE tells the time after the wait for the row's lock, and it tells it in the session's zone.
SET @@session.time_zone = '+00:00';
SET dw__now = SYSDATE(6);
SET @@session.time_zone = dw__zone;
{body}
END"""

    def _record(self, row: str) -> str:
        """Return a trigger's statements for its OLD or NEW row.

        The new version comes first, so that a failure to write it leaves the old one current.
        """
        last = self.own("last")
        is_put = row == "NEW"
        exact_key = ", ".join(f"{self.quote(field.name)} = {self.names([field], row)}" for field in self.key)
        pointer = self.matches("dw_last", row)
        return f"""INSERT INTO {last} ({self.names(self.key)}) VALUES ({self.names(self.key, row)})
  ON DUPLICATE KEY UPDATE {exact_key};
SELECT dw__number, GREATEST(dw__now, COALESCE(dw__since, dw__now)) INTO dw__current, dw__at
  FROM {last} AS dw_last WHERE {pointer} FOR UPDATE;
{self.put(row, "dw__at") if is_put else self.tombstone(row, "dw__at")};
UPDATE {last} AS dw_last SET dw__number = {"LAST_INSERT_ID()" if is_put else "NULL"}, dw__since = dw__at
  WHERE {pointer};
IF dw__current IS NOT NULL THEN
  {self.close("dw__at")} WHERE {SEQUENCE} = dw__current;
END IF;"""

    def _adding(self, fields: Sequence[Field], row: str, values: str) -> str:
        # In a trigger, INSERT ... SELECT would hold the table's AUTO-INC lock until the writer's statement ends.
        if row not in ("OLD", "NEW"):
            return super()._adding(fields, row, values)
        return f"{self._into(fields)}\n  VALUES ({self.names(fields, row)}, {values})"

    def script(self, statements: Sequence[str]) -> str:
        return "DELIMITER //\n\n" + "".join(f"{s} //\n\n" for s in (*statements, "COMMIT")) + "DELIMITER ;\n"
