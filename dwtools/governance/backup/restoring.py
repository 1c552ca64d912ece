"""Restoring one database. Until that has ended, a marker table shows that it is no warehouse yet."""

from functools import partial
from pathlib import Path

import sqlalchemy as sa

from dwtools.core import lock_names
from dwtools.core.errors import ConfigError, DataError, EngineError, TransientError
from dwtools.core.types import Column
from dwtools.dialects import Rows, Session, TableName, Workspace, cast
from dwtools.dialects.backup import add_primary_key, create_table, drop_table, has_schemas
from dwtools.dimensions.design_check import VIEW
from dwtools.dimensions.layout import CURRENT
from dwtools.governance.backup.manifest import SavedDatabase, SavedTable
from dwtools.governance.backup.rows import fingerprint, plain_names, read_parquet, read_rows, with_room
from dwtools.ledger.runs import IN_PROGRESS, INCOMPLETE
from dwtools.ledger.schema import BY_NAME, FLAG, HEAD, RESTORING
from dwtools.loading.target import Target
from dwtools.loading.unstorable import misfits_of


class DatabaseRestore:
    """The steps are `check`, `begin`, `fill`, and then `finish` or `undo`."""

    def __init__(self, folder: Path, saved: SavedDatabase, session: Session, workspace: Workspace) -> None:
        self.folder = folder
        self.saved = saved
        self.session = session
        self.workspace = workspace
        self.label = session.address.label
        self.has_ledger = HEAD.name in (t.table for t in saved.tables)
        self._marker = session.clause(RESTORING.name, RESTORING.columns)

    def check(self) -> None:
        """Refuse, before anything is written, what would not arrive as it is."""
        left_over = {name for table in self._unfinished() for name in (table, _view_of(table))}
        for schema in {table.schema_name for table in self.saved.tables}:
            self._check_schema(schema)
            self._check_nothing_is_replaced(schema, left_over)
        for table in self.saved.tables:
            self._check_names(table)
            if table.rows:
                with_room(self.workspace, partial(self._check_values, table))

    def _check_nothing_is_replaced(self, schema: str | None, left_over: set[TableName]) -> None:
        """Refuse a schema that has any of the backup's names, unless an unfinished restore left it."""
        own = [table for table in self.saved.tables if table.schema_name == schema]
        wanted = {name.name.casefold() for table in own for name in (table.table, table.view) if name}
        found = [TableName(name, schema) for name in self.session.tables(schema) if name.casefold() in wanted]
        taken = [str(table) for table in found if table not in left_over]
        if taken:
            more = ", ..." if len(taken) > 5 else ""
            raise ConfigError(
                f"{self.label} already has {', '.join(taken[:5])}{more}, and a restore "
                "replaces nothing. Restore into an empty database."
            )

    def _check_schema(self, schema: str | None) -> None:
        if schema and not has_schemas(self.session):
            raise ConfigError(f"{self.label} has no schemas, and the backup has {schema!r}. Restore on another engine.")
        if schema and schema.casefold() == (self.session.default_schema() or "").casefold():
            raise ConfigError(
                f"The backup has a schema {schema!r} beside its default one, and that is the default of {self.label}. "
                "Connect with another default schema."
            )

    def _check_names(self, table: SavedTable) -> None:
        most = self.session.max_name_bytes
        for name in filter(None, (table.schema_name, table.name, table.current_view, *table.types)):
            if most and len(name.encode()) > most:
                raise ConfigError(
                    f"{self.label} would cut the name {name!r}, of {table.table}, to {most} bytes. "
                    "Restore on another engine."
                )

    def _check_values(self, table: SavedTable) -> None:
        rows = read_parquet(self.workspace, self.folder, table).select.subquery()
        columns = dict(zip(table.types, plain_names(table.columns), strict=True))
        typed = {own.name: Column(columns[own.name], own.type) for own in table.columns}
        key = [typed[name] for index in table.indexes for name in index]
        target = Target(self.session, table.table, {}, 0)
        misfits = [misfit for column in typed.values() for misfit in misfits_of(rows, column, column in key, target)]
        if not misfits:
            return
        cause = sa.case(*((misfit.test, misfit.cause) for misfit in misfits))
        if found := self.workspace.scalar(sa.select(cause).where(cause.is_not(None)).limit(1)):
            raise DataError(f"{table.table} cannot be restored as it is. {found}. Restore on another engine.")

    def begin(self) -> None:
        """Drop what an unfinished restore left, and list the tables to come in the marker table."""
        with self.session.lock(lock_names.LEDGER):  # so that no first load makes one meanwhile
            self._drop_unfinished()
            if not self._is_marked():
                self.session.create(RESTORING.name, RESTORING.columns)
            with self.session.transaction():
                self.session.execute(sa.delete(self._marker))  # type: ignore[arg-type]
                for table in self.saved.tables:
                    if table.name in self.session.tables(table.schema_name, views=False):
                        raise ConfigError(f"{table.table} was made in {self.label} meanwhile. Use an empty database.")
                    values = {"schema_name": table.schema_name, "table_name": table.name}
                    self.session.execute(sa.insert(self._marker).values(values))  # type: ignore[arg-type]

    def fill(self) -> list[str]:
        """Create, fill, compare and index each table, and return notes for the operator."""
        notes: list[str] = []
        for table in self.saved.tables:
            self._create(table)
            if table.rows and table.table != FLAG.name:
                with_room(self.workspace, partial(self._insert, table))
                with_room(self.workspace, partial(self._compare, table))
                self.session.analyze(table.table)
            notes += self._add_primary_key(table)
            if table.indexes or table.view:
                self._add_indexes_and_view(table)
        return notes

    def _add_indexes_and_view(self, table: SavedTable) -> None:
        columns = {column.name: column for column in self.session.describe(table.table).columns}
        for index in table.indexes:
            self.session.index(table.table, [columns[name] for name in index])
        if table.view:
            rows = self.session.clause(table.table, list(columns.values()))
            self.session.define_view(table.view, sa.select(rows).where(rows.c[CURRENT.name] == sa.true()))

    def _add_primary_key(self, table: SavedTable) -> list[str]:
        """Add a table's primary key, and return a note if the engine refuses it."""
        columns = {column.name: column for column in self._stored_columns(table)}
        try:
            add_primary_key(self.session, table.table, [columns[name] for name in table.primary_key])
        except TransientError:
            raise
        except EngineError:  # as for a NULL in it, which some engines allow
            key = ", ".join(table.primary_key)
            return [f"{self.label} refused the primary key ({key}) of {table.table}. Give key= to loads that read it."]
        return []

    def _stored_columns(self, table: SavedTable) -> tuple[Column, ...]:
        return tuple(Column(column.name, self.session.stored_as(column.type)) for column in table.columns)

    def _create(self, table: SavedTable) -> None:
        short = BY_NAME[table.name].short if table.schema_name is None and table.name in BY_NAME else ()
        keyed = [*short, *(name for index in table.indexes for name in index)]
        create_table(self.session, table.table, self._stored_columns(table), keyed, table.primary_key)

    def _insert(self, table: SavedTable) -> None:
        given = read_parquet(self.workspace, self.folder, table).select.subquery()
        columns = self._stored_columns(table)
        values = (cast(value, c.type).label(value.name) for value, c in zip(given.c, columns, strict=True))
        select = sa.select(*values)
        if table.table == FLAG.name:  # the run that had it in progress will not end here
            select = sa.select(sa.func.replace(given.c.dss_status, IN_PROGRESS, INCOMPLETE).label("dss_status"))
        with self.session.transaction():
            self.session.insert(table.table, Rows(self.workspace, select, columns))

    def _compare(self, table: SavedTable) -> None:
        columns = self._stored_columns(table)
        made = self.session.describe(table.table).columns
        wanted = fingerprint(read_parquet(self.workspace, self.folder, table), columns)
        found = read_rows(self.workspace, self.session, table.table, made)
        if wanted[0] != table.rows or fingerprint(found, columns) != wanted:
            raise DataError(f"{table.table} in {self.label} differs from the backup. Restore on another engine.")

    def finish(self) -> None:
        """Fill the completion flag and drop the marker table. The flag comes last, since other jobs go by it."""
        for table in self.saved.tables:
            if table.table == FLAG.name:
                self._insert(table)
        drop_table(self.session, RESTORING.name)

    def undo(self) -> None:
        if self._is_marked():
            self._drop_unfinished()
            drop_table(self.session, RESTORING.name)

    def _is_marked(self) -> bool:
        return RESTORING.name.name in self.session.tables(None, views=False)

    def _unfinished(self) -> list[TableName]:
        """Return the tables that the marker table lists."""
        if not self._is_marked():
            return []
        return [TableName(name, schema) for schema, name in self.session.fetch(sa.select(self._marker))]

    def _drop_unfinished(self) -> None:
        views = {table.table: table.view for table in self.saved.tables}
        for table in self._unfinished():
            if table.name in self.session.tables(table.schema, views=False):
                if view := views.get(table):
                    self.session.define_view(view, None)
                drop_table(self.session, table)


def _view_of(table: TableName) -> TableName:
    return TableName(VIEW.format(table.name), table.schema)
