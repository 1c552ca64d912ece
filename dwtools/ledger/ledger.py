"""Opening the ledger, and reading and writing its rows."""

import json
from typing import Any

import sqlalchemy as sa

from dwtools.core import lock_names
from dwtools.core.errors import ConfigError, EngineError
from dwtools.core.types import Column
from dwtools.dialects import Expression, Session, escaped, unescaped
from dwtools.ledger.schema import ADDED_COLUMNS, CORRECTIONS, FORMAT, HEAD, RESTORING, TABLES, LedgerTable
from dwtools.tables.log import now as now
from dwtools.tables.log import user_name as user_name


def understood(stored: str, format: int, table: str) -> dict[str, Any]:
    """Return what is recorded of a table as JSON. Refuse it if it is in a later `format` than this."""
    found: dict[str, Any] = json.loads(stored)
    if found.pop("format") > format:
        raise ConfigError(f"{table} was loaded by a later release of dwtools. Upgrade dwtools.")
    return found


class Ledger:
    """The `dw_` tables of one warehouse. Get one from `Ledger.open`."""

    def __init__(self, session: Session, restoring: bool = False) -> None:
        self.session = session
        self._restoring = restoring
        self._clauses: dict[LedgerTable, Any] = {}
        self._lacked: dict[LedgerTable, list[Column]] = {}
        self.exists = False

    @classmethod
    def open(cls, session: Session, restoring: bool = False) -> "Ledger":
        """Look the ledger up. A session that may write makes it if it is missing."""
        ledger = cls(session, restoring)
        ledger.exists = ledger._find()
        if session.write and not ledger.exists:
            with session.lock(lock_names.LEDGER):
                ledger._create()
            ledger.exists = True
        return ledger

    def _find(self) -> bool:
        """Return whether the ledger exists. Refuse a later format, and upgrade an earlier one if writing."""
        names = self.session.tables(None, views=False)
        if RESTORING.name.name in names and not self._restoring:
            raise ConfigError(
                f"A restore into {self.session.address.label} has not finished. Let it end, or run it again."
            )
        if HEAD.name.name not in names:
            return False
        found = self.session.scalar(sa.select(self.table(HEAD).c.format))
        if found is not None and found > FORMAT:
            raise ConfigError(
                f"The ledger in {self.session.address.label} has format {found}, and this dwtools knows format "
                f"{FORMAT}. Upgrade dwtools."
            )
        if found is not None and found < FORMAT:
            if self.session.write:
                self._upgrade()
            else:
                self._lacked = self._lacked_columns()
        return found is not None

    def _upgrade(self) -> None:
        """Add the columns that the ledger lacks, and then raise its format, so that an earlier release refuses it."""
        with self.session.lock(lock_names.LEDGER):
            for table, columns in self._lacked_columns().items():
                for column in columns:
                    self._add_column(table, column)
            self.update(HEAD, {"format": FORMAT})

    def _add_column(self, table: LedgerTable, column: Column) -> None:
        try:
            self.session.add_column(table.name, column)
        except EngineError as error:
            raise error.reword(
                f"The ledger needs a new column, {table.name}.{column.name}, which could not be added. "
                f"{str(error).rstrip('.')}. Run one load with a login that may alter {table.name}."
            ) from None

    def _lacked_columns(self) -> dict[LedgerTable, list[Column]]:
        lacked = {}
        for table, added in ADDED_COLUMNS.items():
            if self.has(table):
                stored = {column.name.casefold() for column in self.session.describe(table.name).columns}
                lacked[table] = [column for column in added if column.name not in stored]
        return lacked

    def _create(self) -> None:
        if self._find():  # another run was quicker
            return
        for table in TABLES:
            self.ensure(table)
        self.insert(HEAD, format=FORMAT)

    def has(self, table: LedgerTable) -> bool:
        return table.name.name in self.session.tables(None, views=False)

    def provide(self, table: LedgerTable) -> None:
        """Make a table that only some loads need, unless it is there."""
        if not self.has(table):
            with self.session.lock(lock_names.LEDGER):
                self.ensure(table)

    def ensure(self, table: LedgerTable) -> None:
        if not self.has(table):
            self.session.create(table.name, table.columns, table.short)
        if table.index:
            self.session.index(table.name, table.index)

    def table(self, table: LedgerTable) -> Any:
        if table not in self._clauses:
            columns = [column for column in table.columns if column not in self._lacked.get(table, ())]
            self._clauses[table] = self.session.clause(table.name, columns)
        return self._clauses[table]

    def _matching(self, table: LedgerTable, where: dict[str, Any]) -> list[Expression]:
        return [self.table(table).c[name] == value for name, value in where.items()]

    def rows(self, table: LedgerTable, *conditions: Expression, **where: Any) -> list[dict[str, Any]]:
        rows = self.rows_as_stored(table, *conditions, **where)
        if lacked := self.session.lacked_characters():  # held rows may have them, escaped
            for row in rows:
                row.update({name: unescaped(value, lacked) for name, value in row.items() if isinstance(value, str)})
        return rows

    def rows_as_stored(self, table: LedgerTable, *conditions: Expression, **where: Any) -> list[dict[str, Any]]:
        """Return rows with any escapes left in, as a backup copies them and the log hashes them."""
        if not self.exists:
            return []
        stored = self.table(table)
        names = stored.c.keys()
        select = sa.select(stored).where(*conditions, *self._matching(table, where))
        return [dict(zip(names, row, strict=True)) for row in self.session.fetch(select)]

    def insert(self, table: LedgerTable, **values: Any) -> None:
        if table is CORRECTIONS and (lacked := self.session.lacked_characters()):
            values |= {name: escaped(value, lacked) for name, value in values.items() if isinstance(value, str)}
        self.session.execute(sa.insert(self.table(table)).values(values))

    def update(self, table: LedgerTable, values: dict[str, Any], **where: Any) -> int:
        return self.session.execute(sa.update(self.table(table)).where(*self._matching(table, where)).values(values))
