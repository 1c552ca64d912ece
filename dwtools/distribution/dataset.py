"""A dataset, read once into a local hub, and each client's share of it as a source."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core import types
from dwtools.core.names import CURSOR_NAME, find
from dwtools.core.types import Column, Kind
from dwtools.dialects import Expression, Point, Range, TableName, Wanted, Workspace, canonical, long_number
from dwtools.distribution.options import CLIENT_NAME, DELETED_NAME, without_role
from dwtools.distribution.owners import CLIENT, SLOT, Owners, key_hash
from dwtools.ledger.ledger import now
from dwtools.loading.batch import GONE, flag_deletes
from dwtools.loading.target import BOOKKEEPING
from dwtools.tables import Database, DatabaseTable, Table
from dwtools.tables.conversion.rows import convert
from dwtools.tables.sensitive import sensitive_in
from dwtools.tables.staged import NUMBER, Staged
from dwtools.tables.table import Reading, check_names

Span = tuple[Point, Point | None]  # of x__timestamp


class Dataset:
    """An output table or view of the warehouse. `describe` finds its columns' roles, and `read` copies its rows too."""

    def __init__(self, warehouse: Database, relation: TableName, hub: Workspace) -> None:
        self.warehouse = warehouse
        self.relation = relation
        self.hub = hub
        self.name = relation.name
        self.label = DatabaseTable(warehouse, relation).label
        self.read_at = now()
        self.columns: tuple[Column, ...] = ()
        self.key: list[str] = []
        self.client: str | None = None
        self.cursor: str | None = None
        self.deleted: str | None = None
        self.owners: Owners | None = None
        self.range: Range | None = None  # if not all rows are in the hub
        self.rows: int | None = None
        self.problem = ""  # why it goes nowhere

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def mode(self) -> str:
        return "upsert" if self.cursor else "rewrite"

    @property
    def identity(self) -> list[str]:
        """The columns by which a row is known again under another client."""
        own = [name for name in self.names if name.lower() not in (CURSOR_NAME, DELETED_NAME)]
        return [name for name in self.key or own if name != self.client]

    def describe(self, reading: Reading) -> None:
        """Note the dataset's columns, and which of them are its key, client id, delete flag and cursor."""
        self.columns = tuple(column for column in reading.columns if column.name.lower() not in BOOKKEEPING)
        check_names(self.label, self.names)
        self.key = [name for name in reading.usual_key if name in self.names]
        self.client = find(CLIENT_NAME, self.names)
        self.deleted = find(DELETED_NAME, self.names)
        self.cursor = find(CURSOR_NAME, self.names) if self.key else None  # an upsert needs a key

    def count_by_client(self, reading: Reading) -> dict[str | None, int]:
        """Return how many rows each client has. Only the column of client ids is read."""
        if not self.client:
            return {}
        with self.hub.sweeping():
            clients = sa.select(client_of(reading.stage({self.client: self.client})).label(CLIENT)).subquery()
            return dict(self.hub.fetch(sa.select(clients.c[CLIENT], func.count()).group_by(clients.c[CLIENT])))

    def read(self, frozen: Database, span: Span | None) -> None:
        """Copy the dataset into the hub: all rows, or at least those in a `span` and the keys of the others."""
        table = DatabaseTable(frozen, self.relation)
        with table.open(self.hub) as reading:
            self.describe(reading)
            declared = sensitive_in(table, reading.remote[0] if reading.remote else None)
            self.sensitive = declared | [name for name in self.names if without_role(name) in declared]
            if span and self.cursor:
                self.range = Range(self.columns[self.names.index(self.cursor)], *span)
            with self.hub.sweeping() as spare:
                staged = reading.stage({name: name for name in self.names}, self.range)
                if self.client:
                    wanted = {name: name for name in (*self.identity, self.client, self.deleted) if name}
                    every_key = reading.stage(wanted) if self.range else staged.only(wanted)
                    self.owners = self._find_owners(every_key)
                    spare(self.owners.rows)
                    spare(self.owners.slots)
                self._keep(staged)
                spare(self.staged.raw.table)
            if self.owners and reading.remote:
                self.owners.plan_shared_keys(reading.remote[0])
        whole = None if self.range else self.hub.count(self.staged.raw.table)
        self.rows = sum(self.owners.counts.values()) if self.owners else whole

    def _find_owners(self, staged: Staged) -> Owners:
        """Return which client has each key."""
        typed = convert(staged, key=self.identity)
        raw = staged.raw.table
        by_name = {column.name: column for column in typed.columns}
        rows = flag_deletes(self.hub, typed.rows, by_name.get(self.deleted or ""), self.label)
        misfits = {name: rows.c[misfit.name] for name, misfit in typed.misfits.items()}
        hashed = key_hash((by_name[name], rows.c[name], misfits.get(name)) for name in self.identity)
        select = sa.select(hashed, client_of(staged).label(CLIENT), rows.c[GONE])
        select = select.select_from(rows.join(raw, raw.c.rowid == rows.c[NUMBER]))
        return Owners.build(self.hub, str(self.relation), select)

    def _keep(self, staged: Staged) -> None:
        """Keep the staged rows, sorted by client if there are clients, so that one share is read without the others."""
        if self.owners:
            raw = staged.raw.table
            slots = self.owners.slots
            select = sa.select(*_parts(raw), slots.c[SLOT], slots.c[CLIENT]).where(client_of(staged) == slots.c[CLIENT])
            table = self.hub.keep(select.order_by(slots.c[SLOT], raw.c.rowid))
            staged = replace(staged, raw=replace(staged.raw, table=table))
        self.staged = staged

    def share(self, workspace: Workspace, client: str | None, wanted: Wanted) -> Staged:
        """Copy a client's rows, and no others, to the place where its load works.

        If the load wants rows from outside the span that was read, the whole dataset is read first.
        """
        if self.range and not _covers(self.range, wanted) and (not self.owners or client in self.owners.counts):
            with DatabaseTable(self.warehouse, self.relation).open(self.hub) as reading:
                self._keep(replace(reading, columns=self.columns).stage({name: name for name in self.names}))
            self.range = None
        raw = self.staged.raw.table
        select = sa.select(*_parts(raw))
        if self.owners:
            select = select.where(sa.false() if client is None else self.owners.is_of(raw, client))
        copied = workspace.receive(self.hub.schema(select), self.hub.batches(select))
        return Staged(workspace, self.label, replace(self.staged.raw, table=copied))


class Share(Table):
    """One client's rows of a dataset, as the source of a load."""

    def __init__(self, dataset: Dataset, client: str | None) -> None:
        self.dataset = dataset
        self.client = client
        self.label = dataset.label
        self.sensitive = dataset.sensitive
        # Declared, so that a column which has become text does so in the workspace too, and holds no row back.
        self.types = {c.name: c.type for c in dataset.columns if c.type == types.TEXT and c.name != dataset.cursor}
        column = next((each for each in dataset.columns if each.name == dataset.client), None)
        if column and column.type in (types.INTEGER, types.UNKNOWN) and not _is_plain_integer(client):
            self.types |= {column.name: types.TEXT}  # a column that takes any value: 007 must not arrive as 7

    @contextmanager
    def open(self, workspace: Workspace, in_place: bool = False) -> Iterator[Reading]:
        def stage(columns: Sequence[Column], wanted: Wanted) -> Staged:
            return self.dataset.share(workspace, self.client, wanted)

        yield Reading(self.dataset.columns, stage, tuple(self.dataset.key))


def client_of(staged: Staged) -> Expression:
    """Return each row's client id as text, in which a number has one spelling."""
    index = staged.names.index(find(CLIENT_NAME, staged.names) or "")
    type = staged.raw.columns[index].type
    value = staged.part(f"v{index}")
    text = staged.part(f"t{index}")
    if text is not None and type.kind in (Kind.DECIMAL, Kind.FLOAT):
        text = func.coalesce(long_number(text), text)
    spellings = [] if text is None else [text]
    if value is not None and type not in (types.UNKNOWN, types.DECIMAL):
        spellings.append(canonical(value, type))
    return func.coalesce(*spellings, staged.text(index))


def _parts(raw: sa.FromClause) -> list[Any]:
    return [column for column in raw.c if column.name not in ("rowid", SLOT, CLIENT)]


def _is_plain_integer(text: str | None) -> bool:
    return text is None or (text.removeprefix("-").isdecimal() and str(int(text)) == text)


def _covers(read: Range, wanted: Wanted) -> bool:
    """Return whether the range that was read includes all that a load wants."""
    if not isinstance(wanted, Range) or type(wanted.low) is not type(read.low):
        return False
    bounds: Any = (read.low, read.high, wanted.low, wanted.high)
    low, high, start, end = bounds
    return bool(low <= start and (high is None or (end is not None and end <= high)))
