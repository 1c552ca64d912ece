"""The audit layer on SQL Server, from 2016: a script for a first installation, never run against a server."""

from collections.abc import Sequence

import sqlalchemy as sa

from dwtools.core.types import Column, Kind
from dwtools.dialects.session import Session, TableName
from dwtools.dialects.triggers.layer import FLAG, SEQUENCE, START, Changes, Field, Layer

_HEADER = """-- UNTESTED: this script follows Microsoft's documentation, and has never been run against SQL Server.
-- Try it on a copy of the database first. Once a table has a trigger, a statement that writes to it cannot have
-- an OUTPUT clause without INTO, which some ORMs send, and @@IDENTITY gives the audit table's number: an
-- application must use SCOPE_IDENTITY().
"""


class SQLServerLayer(Layer):
    clock = "CAST(SYSUTCDATETIME() AS DATETIME2(6))"
    stamp_type = "DATETIME2(6)"
    sequence_type = "BIGINT IDENTITY(1, 1) NOT NULL PRIMARY KEY"
    roles = ("write",)
    max_name = 128
    is_tested = False

    @staticmethod
    def quote(name: str) -> str:
        return "[" + name.replace("]", "]]") + "]"

    def describe(self, session: Session, table: TableName, columns: Sequence[Column]) -> tuple[list[Field], list[str]]:
        return [Field(column) for column in columns], list(session.describe(table).primary_key)

    def found_triggers(self, session: Session) -> dict[tuple[str, str], bool]:
        sql = """SELECT name, OBJECT_NAME(parent_id), is_disabled FROM sys.triggers
            WHERE OBJECT_SCHEMA_NAME(parent_id) = :schema AND CHARINDEX(:stem, name) = 1"""
        rows = session.fetch(sa.text(sql).bindparams(schema=self.table.schema, stem=self.stem))
        return {(name, table): not is_disabled for name, table, is_disabled in rows}

    def definition(self, session: Session, name: str) -> str | None:
        sql = "SELECT COALESCE(OBJECT_DEFINITION(object_id), '') FROM sys.objects WHERE object_id = OBJECT_ID(:name)"
        found: str | None = session.scalar(sa.text(sql).bindparams(name=self.qualified(name)))
        return found

    def identical(self, field: Field, left: str, right: str) -> str:
        """Compare as bytes, since no collation heeds trailing spaces. Only keys are compared, which hold no NULL."""
        return f"CAST({left} AS VARBINARY(MAX)) = CAST({right} AS VARBINARY(MAX))"

    def _copied(self, field: Field) -> str:
        value = self.names([field], "dw_live")
        column = field.column
        is_rowversion = column.type.kind is Kind.BINARY and not (column.limit or column.native)  # it cannot be written
        size = "8" if field in self.key else "MAX"
        return f"CAST({value} AS VARBINARY({size})) AS {self.quote(field.name)}" if is_rowversion else value

    def install(self, changes: Changes) -> list[str]:
        """Return statements for one batch, so that an error leaves nothing.

        EXEC compiles each once its tables exist.
        """
        steps = [
            f"DECLARE @rows BIGINT = (SELECT COUNT_BIG(*) FROM {self.live} WITH (TABLOCKX, HOLDLOCK))",
            *self.create_state(),
            # SELECT INTO keeps types and collations. The outer join drops IDENTITY and NOT NULL.
            f"SELECT TOP (0) {', '.join(map(self._copied, self.fields))} INTO {self.audit}\n"
            f"  FROM (SELECT 1 AS one) AS dw_one LEFT JOIN {self.live} AS dw_live ON 1 = 0",
            self._allow_null(),
            f"ALTER TABLE {self.audit} ADD\n  " + ",\n  ".join(self.own_columns()),
            *self.catch_up(Changes()),
            f"CREATE INDEX {self.stem}_key ON {self.audit} ({self.names(self.key)}, {FLAG}) INCLUDE ({START})",
            self._write_trigger(),
            f"""CREATE TRIGGER {self.own("purge")} ON {self.audit} AFTER DELETE AS
SET NOCOUNT ON;
UPDATE {self.state} SET purged_rows = purged_rows + (SELECT COUNT_BIG(*) FROM deleted),
  purged_through = COALESCE((SELECT MAX({SEQUENCE}) FROM deleted WHERE {SEQUENCE} > purged_through), purged_through)""",
            self.create_view(),
            self.seal(),
        ]
        return [f"EXEC ({_text(step)})" for step in steps]

    def _allow_null(self) -> str:
        """Return SQL that lets the copy of an IDENTITY column be NULL. As NOT NULL, it would refuse a tombstone."""
        return f"""DECLARE @sql NVARCHAR(MAX) = (
  SELECT CONCAT({_text(f"ALTER TABLE {self.audit} ALTER COLUMN ")}, QUOTENAME(name), ' ', TYPE_NAME(system_type_id),
    CASE WHEN TYPE_NAME(system_type_id) IN ('decimal', 'numeric') THEN CONCAT('(', [precision], ')') END, ' NULL')
  FROM sys.identity_columns WHERE object_id = OBJECT_ID({_text(self.live)}));
IF @sql IS NOT NULL EXEC (@sql)"""

    def _write_trigger(self) -> str:
        """Return the trigger, which fires once for each statement.

        Rows are read from the table, since `inserted` lacks text and image columns.
        """
        key = self.names(self.key)
        touched = f"(SELECT {key} FROM inserted UNION SELECT {key} FROM deleted) AS dw_touched"
        past = f"FROM {self.audit} AS dw_past JOIN {touched} ON {self.matches('dw_past', 'dw_touched')}"
        current = f"{past} WHERE dw_past.{FLAG} = 'Y'"
        return f"""CREATE TRIGGER {self.own("write")} ON {self.live} AFTER INSERT, UPDATE, DELETE AS
SET NOCOUNT ON;
DECLARE @at DATETIME2(6) = {self.clock};
SELECT @at = COALESCE(MAX(dw_past.{START}), @at) {past} WHERE dw_past.{START} > @at;
{self.tombstone("dw_past", "@at")} {current} AND NOT {self.is_live("dw_past")};
{self.close("@at")} WHERE {SEQUENCE} IN (SELECT dw_past.{SEQUENCE} {current});
{self.put("dw_live", "@at")} FROM {self.live} AS dw_live JOIN {touched} ON {self.matches("dw_live", "dw_touched")};"""

    def script(self, statements: Sequence[str]) -> str:
        body = "".join(f"{statement};\n\n" for statement in statements)
        return (
            f"{_HEADER}SET XACT_ABORT ON;\nBEGIN TRY\nBEGIN TRANSACTION;\n\n{body}COMMIT;\nEND TRY\n"
            "BEGIN CATCH\nIF @@TRANCOUNT > 0 ROLLBACK;\nTHROW;\nEND CATCH;\n"
        )


def _text(value: str) -> str:
    return "N'" + value.replace("'", "''") + "'"
