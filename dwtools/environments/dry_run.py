"""Private copies of a plan's databases, and its tables as loads into those, which leave their sources as they are."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from dwtools.capture.feed import Bookmark, Events, Request
from dwtools.capture.log import LogFeed
from dwtools.core import journal
from dwtools.core.errors import ConfigError
from dwtools.core.names import is_ours, unlisted
from dwtools.core.temporary import TemporaryFolder
from dwtools.core.types import TEXT, UNKNOWN, Column
from dwtools.dialects import Query, Rows, Session, TableName, Workspace, cast
from dwtools.dialects.duckdb.sandbox import SandboxAddress, SandboxSession, copy_whole, empty_like, try_query
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.schema import RESERVED, WATERMARKS
from dwtools.loading.drop_folder.folder import DropFolder
from dwtools.loading.load import source_of
from dwtools.places import AnyPath
from dwtools.plans.databases import PlanDatabase
from dwtools.plans.order import tables_in
from dwtools.plans.plan import Plan
from dwtools.plans.plan_table import PlanTable
from dwtools.tables import Database, DatabaseTable, Table
from dwtools.tables.conversion.rows import convert
from dwtools.tables.database import locate, table_name
from dwtools.tables.staged import Staged
from dwtools.tables.table import Reading

_State = tuple[tuple[Column, ...], Any]  # a table's columns, and a digest of its rows


class _Copy(Database):
    def session(self, *, write: bool = False) -> AbstractContextManager[Session]:
        return closing(SandboxSession(self.address, write=write, wait=self.wait))


class _UntouchedFolder(DropFolder):
    """A drop folder whose files stay where they are."""

    def claim(self, environment: str) -> None:
        """It takes no file away, so any environment may look."""

    def put_away(self, path: AnyPath) -> str:
        return self.free_name(path.name)


class _UntouchedLog(LogFeed):
    """A change log whose slot stays where it is."""

    is_rehearsed = True

    def read(self, workspace: Workspace, reading: Reading, request: Request) -> Events:
        return super().read(workspace, reading, replace(request, writes=False))

    def confirm(self, bookmark: Bookmark) -> None:
        """Its slot stays where it is."""


class DryRun:
    """The private copies of a plan's databases."""

    def __init__(self, plan: Plan, folder: Path) -> None:
        self._plan_text = json.dumps(plan.document, ensure_ascii=False).casefold()
        self._folder = folder
        self.copies: dict[str, Database] = {}  # by place
        self.foreign: set[str] = set()  # the places whose engine is not the copy's
        self.views: dict[str, set[str]] = {}  # by place, those that were copied as tables, in lower case
        self._copied: dict[tuple[str, TableName], _State] = {}  # tables that a query may read, as they were copied

    def copy(self, database: PlanDatabase, ledger: Ledger | None) -> None:
        """Make a private copy of a database. Without a ledger, the database does not exist yet."""
        original = database.database.address
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        address = SandboxAddress.of(original, ledger.session.default_schema() if ledger else "main", folder)
        if address.engine != address.url.get_backend_name():
            self.foreign.add(original.place)
        if ledger and not copy_whole(ledger.session, address):
            self._copy_tables(database, ledger, address)
        self.copies[original.place] = _Copy(address)

    def _copy_tables(self, database: PlanDatabase, ledger: Ledger, address: SandboxAddress) -> None:
        """Copy, one by one, the tables of a database that cannot be copied whole."""
        place = database.database.address.place
        with closing(SandboxSession(address, write=True, wait=0)) as workspace, ExitStack() as held:
            with suppress(ConfigError):  # not every engine can
                held.enter_context(ledger.session.snapshot())
            tables, self.views[place] = self._tables_to_copy(database, ledger)
            for table in tables:
                _copy_table(ledger.session, workspace, table)
                if self._is_in_plan(table.name):
                    self._copied[place, table] = _state(workspace, table)

    def _tables_to_copy(self, database: PlanDatabase, ledger: Ledger) -> tuple[list[TableName], set[str]]:
        """Return the tables and views that the plan may need, and the names of those views in lower case.

        That is the ledger, the tables that it knows, those beside them, and any whose name is somewhere in the plan.
        """
        session = ledger.session
        loaded = [table_name(row["table_name"]) for row in ledger.rows(WATERMARKS)] + list(database.tables.values())
        loaded_names = tuple(table.name.casefold() for table in loaded)
        tables = []
        views = set()
        for schema in self._schemas_to_copy(session, loaded):
            base_tables = session.tables(schema, views=False)
            for name in session.tables(schema):
                folded = name.casefold()
                is_ledger = is_ours(name) or folded in RESERVED
                is_made_by_load = folded.removesuffix("_current") in loaded_names
                if name in base_tables and (is_ledger or folded.startswith(loaded_names) or self._is_in_plan(name)):
                    tables.append(TableName(name, schema))
                elif not is_made_by_load and self._is_in_plan(name):
                    views.add(folded)
                    tables.append(TableName(name, schema))
        return tables, views

    def _schemas_to_copy(self, session: Session, loaded: list[TableName]) -> list[str | None]:
        """Return None for the default schema, and each other that has a loaded table or is named in the plan."""
        default = session.default_schema()
        used = {(table.schema or "").casefold() for table in loaded}
        schemas: list[str | None] = [None]
        for schema in session.schemas():
            if schema != default and (schema.casefold() in used or self._is_in_plan(schema)):
                schemas.append(schema)
        return schemas

    def _is_in_plan(self, name: str) -> bool:
        return name.casefold() in self._plan_text

    def is_as_copied(self, database: Database, query: Query) -> bool:
        """Return whether no load has made or changed what a query reads, so that the real database can answer it."""
        place = database.address.place
        path = database.address.path
        with self.copies[place].session() as copy:
            inputs = self._inputs(copy, database, query)
            same = all(self._copied.get((place, base)) == _state(copy, base) for base in inputs.values())
        if not same or (path and not path.exists()):
            return False
        with database.session() as real:
            return all(locate(real, name)[1] for name in inputs)

    def check_sql(self, database: Database, query: Query) -> bool:
        """Have the real engine check a query, given its inputs' columns as they would be, and raise any refusal.

        Return False if it could not be checked.
        """
        place = database.address.place
        path = database.address.path
        is_new = bool(path and not path.exists())
        engine = Database(empty_like(database.address, self._folder)) if is_new else database
        with self.copies[place].session() as copy, engine.session(write=is_new) as real:
            supposed = {}  # the inputs that the real database lacks, or has with other columns
            for name, base in self._inputs(copy, database, query).items():
                copied_columns, _ = self._copied.get((place, base), (None, None))
                if copied_columns != copy.describe(base).columns or not locate(real, name)[1]:
                    supposed[name] = copy.describe(name).columns
            read = tables_in(query.sql, database)
            qualified = {locate(copy, name)[0] for name in read if name and name.schema}
            if any(name.schema or name in qualified for name in supposed):  # only a bare name can be supposed
                return False
            return try_query(real, query, {name.name: columns for name, columns in supposed.items()})

    def _inputs(self, copy: Session, database: Database, query: Query) -> dict[TableName, TableName]:
        """Return what a query reads of the copy, each with the table that holds its rows."""
        read = tables_in(query.sql, database)
        if None in read:
            every = (TableName(name, schema) for schema in copy.schemas() for name in copy.tables(schema))
            read += [table for table in every if table.name.casefold() in query.sql.casefold()]
        found = {}
        for name, exists in (locate(copy, name) for name in read if name):
            if exists:
                is_view = name.name not in copy.tables(name.schema, views=False)
                found[name] = replace(name, name=name.name.removesuffix("_current")) if is_view else name
        return found

    def table(self, table: PlanTable, real_source: bool = False) -> PlanTable:
        """Return a plan's table as a load into the copy. With `real_source`, it reads the real database."""
        target = DatabaseTable(self.copies[table.target.database.address.place], table.target.relation)
        source: Table = table.source
        if isinstance(source, DropFolder):
            source = _UntouchedFolder(source.path, source.options)
        elif isinstance(source, LogFeed):
            source = _UntouchedLog(source.table)
        elif table.origin and not real_source and (copy := self.copies.get(table.origin.database.address.place)):
            source = source_of(DatabaseTable(copy, table.origin.relation), table.options)
        whole = table.options.model_copy(update={"split": 1})  # ranges that a real run has staged are not ours
        return replace(table, source=source, target=target, options=whole)


def _state(copy: Session, table: TableName) -> _State:
    columns = copy.describe(table).columns
    row_hash = sa.func.hash(*copy.clause(table, columns).c)
    return columns, copy.fetch(sa.select(sa.func.count(), sa.func.sum(row_hash)))


def _copy_table(original: Session, copy: Workspace, table: TableName) -> None:
    with copy.sweeping():
        columns = original.describe(table).columns
        staged = Staged(copy, str(table), original.stage(copy, table, columns))
        typed = convert(staged, stored={c.name: c.type for c in columns if c.type != UNKNOWN}, keep_all=True)
        made = tuple(Column(c.name, TEXT if c.type == UNKNOWN else c.type) for c in typed.columns)
        select = sa.select(*(cast(typed.rows.c[c.name], c.type).label(c.name) for c in made))
        copy.create(table, made)
        copy.insert(table, Rows(copy, select, made))


@contextmanager
def dry_run_of(plan: Plan) -> Iterator[DryRun]:
    """Yield a `DryRun` in a temporary folder. Under `dwtools run`, its loads are no part of the verdict or the logs."""
    hidden = {name: os.environ.pop(name) for name in (journal.VARIABLE, journal.KEYS_VARIABLE) if name in os.environ}
    try:
        with TemporaryFolder.make() as folder, unlisted():
            yield DryRun(plan, folder.resolve())
    finally:
        os.environ.update(hidden)
