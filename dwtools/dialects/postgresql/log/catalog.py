"""What PostgreSQL's catalog says of a table whose log is to be read, and whether it can be."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa

from dwtools.core.errors import ConfigError
from dwtools.dialects.session import Session, TableName

_OLDEST_VERSION = 13
_INSTEAD = "Load it with a cursor, or whole."

_SERVER = """SELECT CAST(current_setting('server_version_num') AS int) / 10000, current_setting('wal_level'),
    pg_is_in_recovery(), quote_ident(current_user),
    EXISTS (SELECT FROM pg_roles WHERE rolname = current_user AND (rolsuper OR rolreplication)
        OR rolname = 'rds_replication' AND pg_has_role(oid, 'USAGE'))"""
_TABLE = """SELECT c.oid, format('%I.%I', nspname, relname), relkind, relpersistence, relreplident,
    row_security_active(c.oid), EXISTS (SELECT FROM pg_inherits WHERE inhparent = c.oid),
    ARRAY(SELECT CAST(attname AS text) FROM pg_index
        JOIN pg_attribute ON attrelid = indrelid AND array_position(CAST(indkey AS int2[]), attnum) < indnkeyatts
        WHERE indrelid = c.oid AND indisvalid AND indimmediate
        AND CASE relreplident WHEN 'i' THEN indisreplident WHEN 'n' THEN false ELSE indisprimary END ORDER BY attnum)
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE nspname = :schema AND relname = :name"""
_FIELDS = """WITH RECURSIVE typed AS (
        SELECT attnum, atttypid AS base FROM pg_attribute WHERE attrelid = :oid AND attnum > 0 AND NOT attisdropped
        UNION ALL SELECT attnum, typbasetype FROM typed JOIN pg_type ON oid = base AND typtype = 'd')
    SELECT attname, attnum, atttypid, atttypmod, base, attgenerated <> '',
        atthasdef OR atthasmissing OR attnotnull OR base <> atttypid
    FROM typed JOIN pg_type ON oid = base AND typtype <> 'd' JOIN pg_attribute USING (attnum) WHERE attrelid = :oid"""
_PARTITIONS = """SELECT c.oid, relfilenode, CAST(relid AS text),
        relkind = 'r' AND relpersistence = 'p' AND relreplident IN ('d', 'f')
    FROM pg_partition_tree(CAST(:oid AS oid)) JOIN pg_class c ON c.oid = relid WHERE relkind <> 'p' ORDER BY 1"""


class Field(NamedTuple):
    """A column, as the catalog has it."""

    number: int
    type: int
    modifier: int
    base: int  # the type beneath any domains
    is_generated: bool
    may_be_filled: bool  # adding it may have given values to the rows that were there


@dataclass(frozen=True)
class Source:
    """A table whose log can be read."""

    oid: int
    name: str  # as SQL
    label: str
    fields: dict[str, Field]
    partitions: list[list[int]] | None  # the id of each, and of its file, which is new after a TRUNCATE


def ask(session: Session, sql: str, **values: Any) -> list[Any]:
    return session.fetch(sa.text(sql).bindparams(**values))


def examine(session: Session, table: TableName, key: Sequence[str]) -> Source:
    """Return what the catalog says of a table. Raise `ConfigError` if its log would not show every change."""
    _check_server(session)
    label = f"{session.address.label}:{table}"
    found = ask(session, _TABLE, schema=table.schema or session.default_schema(), name=table.name)
    if not found:
        raise ConfigError(f"{label} was dropped or renamed while it was being read. Check its name.")
    ((oid, name, kind, persistence, identity, hides_rows, has_children, identifying),) = found
    fields = {row[0]: Field(*row[1:]) for row in ask(session, _FIELDS, oid=oid)}
    generated = [column for column, field in fields.items() if field.is_generated]
    is_partitioned = kind == "p"
    has_primary_identity = identity in "df" and bool(identifying)
    faults = {
        "is a view or a foreign table, which has no log of its own": kind not in "rp",
        "is unlogged": persistence != "p",
        "has tables that inherit from it, whose rows are not in its log": has_children and kind == "r",
        "has row security for this user, which its log would bypass": hides_rows,
        f"has generated columns, whose values are not in its log: {', '.join(generated)}": generated,
        "is partitioned, and has no primary key for new partitions to be identified by": (
            is_partitioned and not has_primary_identity
        ),
    }
    for fault, holds in faults.items():
        if holds:
            raise ConfigError(f"{label} {fault}. {_INSTEAD}")
    _check_key(label, name, key, identifying, logs_whole_rows=identity == "f" and not is_partitioned)
    partitions = _partitions(session, oid, label) if is_partitioned else None
    return Source(oid, name, label, fields, partitions)


def _partitions(session: Session, oid: int, label: str) -> list[list[int]]:
    """Return the id of each partition and of its file. Refuse one whose changes would not be logged by the key."""
    partitions = ask(session, _PARTITIONS, oid=oid)
    if unfit := [partition for _, _, partition, is_fit in partitions if not is_fit]:
        raise ConfigError(
            f"{label} has a partition, {unfit[0]}, that is unlogged, foreign or not identified by the primary key. "
            "Make it a logged table with REPLICA IDENTITY DEFAULT."
        )
    return [list(row[:2]) for row in partitions]


def _check_server(session: Session) -> None:
    label = session.address.label
    ((version, level, is_standby, user, may_replicate),) = ask(session, _SERVER)
    if version < _OLDEST_VERSION:
        raise ConfigError(f"{label} is PostgreSQL {version}, and its log is read from {_OLDEST_VERSION}. Use a cursor.")
    if is_standby:
        raise ConfigError(f"{label} is a standby, on which no publication can be made. Connect to the primary.")
    if level != "logical":
        raise ConfigError(
            f"{label} has wal_level={level}, so its log holds no rows. "
            "Run ALTER SYSTEM SET wal_level = logical, and restart the server."
        )
    if not may_replicate:
        raise ConfigError(f"{label}: {user} may not read the log. Have a superuser run ALTER ROLE {user} REPLICATION.")


def _check_key(label: str, name: str, key: Sequence[str], identifying: Sequence[str], logs_whole_rows: bool) -> None:
    full = f"run ALTER TABLE {name} REPLICA IDENTITY FULL"
    if not (identifying or logs_whole_rows):
        raise ConfigError(
            f"{label} has no replica identity, so publishing it would make its updates and deletes fail. "
            f"Give it a primary key that is not deferrable, with REPLICA IDENTITY DEFAULT, or {full}."
        )
    if not key:
        raise ConfigError(
            f"{label} has no primary key, and its log's changes need a key. Name one with key=.", option="key"
        )
    if not logs_whole_rows and set(key) != set(identifying):
        raise ConfigError(
            f"The log of {label} identifies rows by {', '.join(identifying)}, but the key is {', '.join(key)}. "
            f"Use that key or, unless the table is partitioned, {full}."
        )
