"""The audit layer on PostgreSQL, from version 14. One function, which runs as its owner, records every change."""

import itertools
from collections.abc import Sequence

import sqlalchemy as sa

from dwtools.core.types import Column
from dwtools.dialects.session import Session, TableName
from dwtools.dialects.triggers.layer import FLAG, SEQUENCE, START, Changes, Field, Layer

# A domain gives way to its base type, since its constraints would refuse a tombstone. Types and operators are
# qualified, since the function's search path has none of the user's schemas.
_FIELDS = r"""
WITH RECURSIVE based AS (
    SELECT attnum, atttypid AS type, atttypmod AS size FROM pg_attribute
    WHERE attrelid = CAST(:name AS regclass) AND attnum > 0 AND NOT attisdropped
    UNION ALL
    SELECT attnum, typbasetype, typtypmod FROM based JOIN pg_type t ON t.oid = type WHERE typtype = 'd'
), keyed AS (
    SELECT attnum, place, format('OPERATOR(%s.%s)', CAST(oprnamespace AS regnamespace), oprname) AS equals
    FROM pg_index, unnest(CAST(indkey AS int2[]), CAST(indclass AS oid[])) WITH ORDINALITY AS k (attnum, class, place)
    JOIN pg_opclass c ON c.oid = class
    JOIN pg_amop ON (amopfamily, amoplefttype, amoprighttype, amopstrategy) = (opcfamily, opcintype, opcintype, 3)
    JOIN pg_operator o ON o.oid = amopopr
    WHERE indrelid = CAST(:name AS regclass) AND indisprimary
)
SELECT attname,
    CASE WHEN typnamespace = CAST('pg_catalog' AS regnamespace) THEN format_type(type, size)
        ELSE format('%s.%I%s', CAST(typnamespace AS regnamespace), typname,
            CASE WHEN size >= 0 THEN substring(format_type(type, size) FROM '(\([^()]*\))[][]*$') END) END,
    CASE WHEN attcollation <> typcollation
        THEN format('COLLATE %s.%I', CAST(collnamespace AS regnamespace), collname) ELSE '' END,
    coalesce(equals, ''), place
FROM based JOIN pg_type t ON t.oid = type AND typtype <> 'd'
JOIN pg_attribute a ON attrelid = CAST(:name AS regclass) AND a.attnum = based.attnum
LEFT JOIN pg_collation c ON c.oid = attcollation LEFT JOIN keyed ON keyed.attnum = a.attnum"""
_OBSTACLES = {
    "EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary AND NOT indimmediate)": (
        "has a deferrable primary key, so two rows may share a key for a while. Make it NOT DEFERRABLE."
    ),
    "relkind = 'r' AND EXISTS (SELECT FROM pg_inherits WHERE inhparent = c.oid)": (
        "has tables that inherit from it, whose changes its triggers would not see. Audit those tables."
    ),
    "row_security_active(c.oid)": (
        "has row security, which hides rows from this role. Install as a role that bypasses it."
    ),
}


class PostgresLayer(Layer):
    clock = "(clock_timestamp() AT TIME ZONE 'UTC')"
    stamp_type = "timestamp"
    sequence_type = "bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY"
    roles = ("write", "truncate")
    flag_name = FLAG.lower()
    max_name = 63
    ignores_case = False

    def name_length(self, name: str) -> int:
        return len(name.encode())

    def describe(self, session: Session, table: TableName, columns: Sequence[Column]) -> tuple[list[Field], list[str]]:
        rows = session.fetch(sa.text(_FIELDS).bindparams(name=self.qualified(table.name)))
        found = {row[0]: row[1:4] for row in rows}
        key = sorted((place, name) for name, *_, place in rows if place)
        return [Field(column, *found[column.name]) for column in columns], [name for _, name in key]

    def obstacle(self, session: Session) -> str:
        sql = f"SELECT {', '.join(_OBSTACLES)} FROM pg_class c WHERE oid = CAST(:name AS regclass)"
        (found,) = session.fetch(sa.text(sql).bindparams(name=self.live))
        return next(itertools.compress(_OBSTACLES.values(), found), "")

    def hides_rows(self, session: Session) -> bool:
        return bool(session.scalar(sa.select(sa.func.row_security_active(sa.cast(self.live, sa.Text)))))

    def found_triggers(self, session: Session) -> dict[tuple[str, str], bool]:
        sql = """SELECT tgname, relname, tgenabled IN ('O', 'A') FROM pg_trigger JOIN pg_class c ON c.oid = tgrelid
            JOIN pg_namespace n ON n.oid = relnamespace
            WHERE nspname = :schema AND starts_with(tgname, :stem) AND tgparentid = 0"""
        rows = session.fetch(sa.text(sql).bindparams(schema=self.table.schema, stem=self.stem))
        return {(name, table): is_enabled for name, table, is_enabled in rows}

    def definition(self, session: Session, name: str) -> str | None:
        sql = """SELECT CASE relkind WHEN 'v' THEN pg_get_viewdef(oid) ELSE '' END
            FROM pg_class WHERE oid = to_regclass(:name)"""
        found: str | None = session.scalar(sa.text(sql).bindparams(name=self.qualified(name)))
        return found

    def equal(self, field: Field, left: str, right: str) -> str:
        return f"CAST({left} AS {field.type}) {field.indexed} CAST({right} AS {field.type})"

    def identical(self, field: Field, left: str, right: str) -> str:
        """Compare as text, since some types have no equality."""
        return f'CAST({left} AS text) COLLATE "C" IS NOT DISTINCT FROM CAST({right} AS text) COLLATE "C"'

    def retype(self, field: Field) -> str:
        return f"ALTER COLUMN {self.quote(field.name)} TYPE {field.declared}"

    def patience(self, seconds: int) -> list[str]:
        return [
            "SET TRANSACTION ISOLATION LEVEL READ COMMITTED",  # the copy must see what commits during the wait
            f"SET LOCAL lock_timeout = '{seconds}s'",
        ]

    def drop_triggers(self) -> list[str]:
        return [f"DROP FUNCTION IF EXISTS {self.own(name)}() CASCADE" for name in ("record", "purged")]

    def install(self, changes: Changes) -> list[str]:
        record = f"{self.own('record')}()"
        purged = f"{self.own('purged')}()"
        strays = sorted(set(changes.triggers) - self.triggers)  # they went with a table that was renamed
        index = [
            f"DROP INDEX IF EXISTS {self.own('key')}",
            f"CREATE INDEX {self.stem}_key ON {self.audit} ({self.names(self.key)}, {START}, {SEQUENCE})",
        ]
        trigger = f"CREATE OR REPLACE TRIGGER {self.stem}"
        return [
            f"LOCK TABLE {self.live} IN SHARE ROW EXCLUSIVE MODE",
            *(f"DROP TRIGGER {self.quote(name)} ON {self.qualified(table)}" for name, table in strays),
            *([] if changes.keeps_view else [self.drop_view()]),
            *self.tables(changes),
            *self.catch_up(changes),
            *(index if changes.is_new else []),
            f"ANALYZE {self.audit}",
            *_function(record, self._record()),
            *_function(purged, self._purged()),
            # Naming the columns makes the trigger depend on them, so that dropping or retyping one is refused.
            f"{trigger}_write AFTER INSERT OR DELETE OR UPDATE OF {self.names(self.fields)}\n"
            f"  ON {self.live} FOR EACH ROW EXECUTE FUNCTION {record}",
            f"{trigger}_truncate AFTER TRUNCATE ON {self.live} EXECUTE FUNCTION {record}",
            f"{trigger}_purge AFTER DELETE ON {self.audit} REFERENCING OLD TABLE AS dw_gone EXECUTE FUNCTION {purged}",
            self.create_view("CREATE OR REPLACE"),
            self.seal(),
        ]

    def _record(self) -> str:
        """Return the body of the function that records changes.

        The row is read from the table: NEW is stale if another trigger has since changed the row again.
        """
        lost = " OR ".join(f"to_regclass({_text(name)}) IS NULL" for name in (self.live, self.audit, self.state))
        names = ", ".join(_text(field.name) for field in self.fields)
        warn = "RAISE WARNING 'A change to % was not audited. Run: dwtools audit install', TG_TABLE_NAME;"
        return f"""DECLARE
  dw__last record;
  dw__at timestamp;
BEGIN
  -- A table or column that was renamed must not stop the write.
  IF {lost} THEN
    {warn}
    RETURN NULL;
  END IF;
  IF current_setting('transaction_isolation') IN ('repeatable read', 'serializable') THEN
    IF NOT EXISTS (SELECT FROM {self.state} AS dw_state WHERE dw_state.signature = '{self.signature}') THEN
      RAISE serialization_failure USING MESSAGE = 'This transaction is older than the audit layer. Try it again.';
    END IF;
  END IF;
  IF (SELECT count(*) FROM pg_attribute WHERE attrelid = TG_RELID
      AND attname = ANY (CAST(ARRAY[{names}] AS name[]))) < {len(self.fields)} THEN
    {warn}
    RETURN NULL;
  END IF;
  IF TG_OP = 'TRUNCATE' THEN
    SELECT greatest({self.clock}, max({START})) INTO dw__at FROM {self.audit};
    WITH dw_past AS ({self.close("dw__at")} WHERE {FLAG} = 'Y' RETURNING {self.audit}.*)
    {self.tombstone("dw_past", "dw__at")} FROM dw_past;
    RETURN NULL;
  END IF;
  IF TG_OP = 'DELETE' OR (TG_OP = 'UPDATE' AND NOT ({self.matches("OLD", "NEW")})) THEN
    {self._end_version("OLD", "dw__last.is_current AND NOT dw__last.is_live")}
  END IF;
  IF TG_OP <> 'DELETE' THEN
    {self._end_version("NEW", "dw__last.is_current")}
    {self.put("dw_live", "dw__at")} FROM {self.live} AS dw_live WHERE {self.matches("dw_live", "NEW")};
  END IF;
  RETURN NULL;
END"""

    def _end_version(self, row: str, when: str) -> str:
        last = f"{SEQUENCE} = dw__last.number"
        return f"""SELECT {SEQUENCE} AS number, {START} AS since, {FLAG} = 'Y' AS is_current,
      {self.is_live("dw_past")} AS is_live
      INTO dw__last FROM {self.audit} AS dw_past WHERE {self.matches("dw_past", row)}
      ORDER BY {START} DESC, {SEQUENCE} DESC LIMIT 1;
    dw__at := greatest({self.clock}, dw__last.since);
    IF {when} THEN
      {self.close("dw__at")} WHERE {last};
      IF NOT dw__last.is_live THEN
        {self.tombstone("dw_past", "dw__at")} FROM {self.audit} AS dw_past WHERE {last};
      END IF;
    END IF;"""

    def _purged(self) -> str:
        return f"""BEGIN
  UPDATE {self.state} SET purged_rows = purged_rows + (SELECT count(*) FROM dw_gone),
    purged_through = greatest(purged_through, (SELECT max({SEQUENCE}) FROM dw_gone));
  RETURN NULL;
END"""


def _function(name: str, body: str) -> list[str]:
    """Return the statements that create a trigger's function, which nobody else may call."""
    tags = (f"$dw{number or ''}$" for number in itertools.count())
    tag = next(tag for tag in tags if tag not in body)
    # A session keeps its plans, and one made while the tables were small would go on scanning them.
    settings = "SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off"
    return [
        f"CREATE OR REPLACE FUNCTION {name} RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER\n"
        f"{settings} AS {tag}\n{body}\n{tag}",
        f"REVOKE ALL ON FUNCTION {name} FROM PUBLIC",
    ]


def _text(value: str) -> str:
    """Return a literal that means the same whatever the writer's standard_conforming_strings."""
    return "E'" + value.replace("\\", "\\\\").replace("'", "''") + "'"
