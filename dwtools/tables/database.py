"""Databases, and their tables and queries."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from dwtools.config.connections import resolve
from dwtools.core.address import Address
from dwtools.core.errors import ConfigError, Error, TransientError
from dwtools.core.names import find, suggest
from dwtools.core.progress import say
from dwtools.core.types import Column
from dwtools.dialects import Query, Relation, Session, TableName, Wanted, Workspace, open_session, workspace_for
from dwtools.places import AnyPath
from dwtools.tables.log import Entry, digest, event, has_log, record
from dwtools.tables.staged import Staged
from dwtools.tables.table import PREVIEW_ROWS, Preview, Reading, Table

WAIT = 3600.0
_LOG_WAIT = 60.0


class Database:
    """Where tables are. It connects only while a call runs, so an idle notebook blocks nobody."""

    instant: datetime | None = None

    def __init__(self, address: Address, wait: float = WAIT) -> None:
        self.address = address
        self.wait = wait
        self.label = address.label

    def session(self, *, write: bool = False) -> AbstractContextManager[Session]:
        return open_session(self.address, write=write, wait=self.wait)

    @contextmanager
    def snapshot(self) -> Iterator["Database"]:
        """Yield the database as it is now. Within the block, its tables and queries are read as of this instant."""
        self.must_exist()
        unlogged: list[Entry] = []
        try:
            with open_session(self.address, write=False, wait=self.wait) as session, session.snapshot():
                frozen = _Frozen(self, session, unlogged)
                try:
                    yield frozen
                finally:
                    frozen.held = None
        finally:
            for entry in unlogged:
                self.log(entry)

    def log(self, entry: Entry) -> bool:
        """Add to the ledger's log, if there is one. False if that failed, as it does for a user who may only read."""
        try:
            with self.session() as session:
                if not has_log(session):
                    return True
            with open_session(self.address, write=True, wait=min(self.wait, _LOG_WAIT)) as session:
                record(session, entry)
        except Error as error:
            say(f"This {entry.action} is not in the log of {self.label}. {error}")
            return False
        return True

    def table(self, name: str, *, schema: str | None = None) -> "DatabaseTable":
        """Return a table or view, which need not exist yet.

        If its name has a dot, pass `schema` ("" for the default).
        """
        relation = table_name(name) if schema is None else TableName(name, schema or None)
        if not relation.name:
            raise ConfigError(f"A table of {self.label} needs a name.")
        return DatabaseTable(self, relation)

    def query(self, sql: str) -> "DatabaseTable":
        """Return the rows of a SELECT statement, in the database's own SQL, as a table."""
        return DatabaseTable(self, Query(re.sub(r";\s*(--[^\n']*\s*)*$", "", sql.strip())))

    def tables(self, schema: str | None = None) -> list[str]:
        """Return the names of the tables and views."""
        self.must_exist()
        with self.session() as session:
            return session.tables(schema)

    def must_exist(self) -> None:
        if self.address.path and not self.address.path.exists():
            raise ConfigError(f"There is no database file {self.address.path}. Check the path.", unopened=self.label)

    def __repr__(self) -> str:
        return f"<Database {self.label}>"


@contextmanager
def whole_tables(session: Session) -> Iterator[Session]:
    """Give a session that is in a snapshot, and fail afterwards if a table that it read only seemed to be empty."""
    yield session
    if rebuilt := session.rebuilt_tables():
        raise TransientError(
            f"{session.address.label}: {rebuilt[0]} was truncated or altered while a snapshot was held. Run again."
        )


class _Frozen(Database):
    def __init__(self, database: Database, held: Session, unlogged: list[Entry]) -> None:
        super().__init__(database.address, database.wait)
        self.held: Session | None = held
        self._unlogged = unlogged
        self.instant = datetime.now(UTC).replace(tzinfo=None)

    def session(self, *, write: bool = False) -> AbstractContextManager[Session]:
        if write or self.held is None:
            raise ConfigError(f"A snapshot of {self.label} can only be read, and only inside its with block.")
        return whole_tables(self.held)

    def log(self, entry: Entry) -> bool:
        """Keep an entry to be logged once the snapshot ends, since a file that is being read cannot be written."""
        self._unlogged.append(entry)
        return True


def connect(target: str | os.PathLike[str] | sa.URL, *, wait: float = WAIT, folder: Path | None = None) -> Database:
    """Return a database by its name in `params/connections.yml`, its URL, or its .duckdb, .sqlite or .db path.

    Calls wait up to `wait` seconds for a file or table that another run is using.
    """
    return Database(resolve(target, folder), wait)


def as_database(given: Database | str | os.PathLike[str], folder: Path | None = None) -> Database:
    return given if isinstance(given, Database) else connect(given, folder=folder)


class DatabaseTable(Table):
    def __init__(self, database: Database, relation: Relation) -> None:
        self.database = database
        self.relation = relation
        self.instant = database.instant
        self.label = (
            f"{database.label}:{relation}" if isinstance(relation, TableName) else f"a query on {database.label}"
        )

    @property
    def is_named(self) -> bool:
        """Whether it is a table or a view, and not a query."""
        return isinstance(self.relation, TableName)

    def existing(self, session: Session) -> Relation:
        self.database.must_exist()
        if isinstance(self.relation, Query):
            return self.relation
        name, exists = locate(session, self.relation)
        if not exists:
            known = session.tables(name.schema)
            raise ConfigError(
                f"{self.database.label} has no table {str(name)!r}. {suggest(name.name, known)}", value=str(name)
            )
        return name

    @contextmanager
    def open(self, workspace: Workspace, in_place: bool = False) -> Iterator[Reading]:
        with self.database.session() as session:
            relation = self.existing(session)
            shape = session.describe(relation)

            def stage(columns: Sequence[Column], wanted: Wanted) -> Staged:
                if in_place and isinstance(relation, TableName) and not shape.unwritable:  # a view may vary
                    return Staged(workspace, self.label, session.stored(workspace, relation, columns, wanted))
                return Staged(workspace, self.label, session.stage(workspace, relation, columns, wanted))

            yield Reading(shape.columns, stage, shape.primary_key, (session, relation))

    def log_export(self, path: AnyPath, **detail: Any) -> AnyPath:
        """Log that rows were written to `path`. A query is logged as a digest, since SQL may hold values."""
        query = digest(self.relation.sql) if isinstance(self.relation, Query) else None
        table = None if query else str(self.relation)
        self.database.log(event("export", table, file=str(path.absolute()), query=query, **detail))
        return path

    def count(self) -> int:
        with self.database.session() as session:
            return session.count(session.clause(self.existing(session)))

    def preview(self) -> Preview:
        """Return the first rows only, so that showing a large table is quick."""
        with self.database.session() as session:
            if isinstance(self.relation, TableName) and not locate(session, self.relation)[1]:
                return Preview((), problem="This table does not exist yet.")
            relation = self.existing(session)
            columns = session.describe(relation).columns
            return Preview(columns, session.head(relation, columns, PREVIEW_ROWS))


def read_real(workspace: Workspace, session: Session, table: TableName, names: Mapping[str, str]) -> Staged:
    """Stage some columns of a table in place, under new names. A dimension's placeholders are left out."""
    columns = session.describe(table).columns
    reading = Reading(
        columns, lambda read, _: Staged(workspace, str(table), session.stored(workspace, table, read, None))
    )
    return reading.real().stage(names)


@contextmanager
def workspace_near(*tables: Table) -> Iterator[Workspace]:
    """Yield the database of one of the tables as the workspace, if any can be one, and else a new workspace."""
    for table in tables:
        if isinstance(table, DatabaseTable) and table.is_named and not table.instant:
            with table.database.session() as session:
                if isinstance(session, Workspace):
                    yield session
                    return
    with workspace_for() as workspace:
        yield workspace


def table_name(text: str) -> TableName:
    schema, _, name = text.partition(".")
    return TableName(name, schema) if schema and name else TableName(text)


def locate(session: Session, table: TableName) -> tuple[TableName, bool]:
    """Return a table's name as the database spells it, without the default schema, and whether it exists."""
    schema = table.schema
    if schema and schema.casefold() == (session.default_schema() or "").casefold():
        schema = None
    elif schema:
        schema = find(schema, session.schemas()) or session.folded_table(schema)
    if table.name in session.tables(schema, views=False):  # listing views too takes some engines far longer
        return TableName(table.name, schema), True
    name = find(table.name, session.tables(schema))
    if name is None and table.schema and (dotted := find(str(table), session.tables(None))):
        return TableName(dotted), True
    return TableName(name or session.folded_table(table.name), schema), name is not None
