"""What the names in a plan stand for: databases, tables and files."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from dwtools.config.connections import is_database_name, refuse_shared, resolve
from dwtools.config.project import in_project, project_root
from dwtools.core.errors import ConfigError
from dwtools.loading.load import source_of
from dwtools.loading.options import LoadOptions
from dwtools.plans.parameters import refuse_passwords, refuse_unknown_injected
from dwtools.tables import Database, DatabaseTable, File, Table, connect
from dwtools.tables.database import WAIT

# Only a single letter is a drive, and a connection's name comes before a database file's.
_IN_DATABASE = re.compile(r"(?i)((?![a-z]:[\\/])[\w .-]+(?=:)|.+?\.(?:duckdb|sqlite3?|db)):(?!//)(.+)", re.DOTALL)


class Locations:
    def __init__(self, warehouse: str = "", instead_of: str | None = None, wait: float = WAIT) -> None:
        """Whatever names the database `instead_of` means the warehouse."""
        self.home = warehouse
        self.root = project_root()
        self._databases: dict[str, Database] = {}
        self._marts: dict[str, Database] = {}
        self._replaced = instead_of
        self._wait = wait
        self.is_moved = bool(instead_of) and self._place(str(instead_of)) != self._place(warehouse)

    def _place(self, spelled: str) -> str:
        """The plan's own warehouse need not be known where another is used."""
        try:
            return resolve(spelled, self.root).place
        except ConfigError:
            return spelled.casefold()

    def database(self, spelled: str) -> Database:
        """One for each connection, in whatever letter case it is named."""
        if spelled not in self._databases:
            is_home = self.is_moved and self._place(spelled) == self._place(str(self._replaced))
            new = connect(self.home if is_home else spelled, wait=self._wait, folder=self.root)
            self._databases[spelled] = next((d for d in self._databases.values() if d.address == new.address), new)
        return self._databases[spelled]

    @property
    def warehouse(self) -> Database:
        refuse_shared(self.home)
        return self.database(self.home)

    def mart(self, spelled: str) -> Database:
        """One for each database, however it is named. Its label is its first name, since files may be called alike."""
        refuse_shared(spelled)
        if self.is_moved:
            raise ConfigError(
                f"The parameter warehouse replaces only the warehouse, so the mart {spelled} would get another "
                "warehouse's rows. Name all the databases in params/connections.NAME.yml, and run with --env NAME."
            )
        address = self.database(spelled).address
        return self._marts.setdefault(address.place, Database(replace(address, label=spelled), self._wait))

    def target(self, name: str) -> DatabaseTable:
        """`table` is in the warehouse, and `connection:table` in a mart."""
        refuse_login(name)
        if not (parts := _IN_DATABASE.fullmatch(name)):
            return self.warehouse.table(name)
        is_home = self.database(parts[1]).address.place == self.warehouse.address.place
        return (self.warehouse if is_home else self.mart(parts[1])).table(parts[2].strip())

    def named(self, spelled: str) -> Table | Path | str:
        if parts := _IN_DATABASE.fullmatch(spelled):
            return self.database(parts[1]).table(parts[2])
        return spelled if "://" in spelled else in_project(spelled, self.root)


def replica_name(master: str, mart: str) -> str:
    """What a dimension is called in a mart, which is a connection or, with a dot at its end, a schema."""
    parts = _IN_DATABASE.fullmatch(master)
    return f"{mart}{'' if mart.endswith('.') else ':'}{(parts[2].strip() if parts else master).split('.', 1)[-1]}"


def refuse_login(name: str) -> None:
    """A table's name is shown everywhere. The message does not quote it."""
    refuse_passwords({"A table's or a mart's name": name})
    if re.search(r":[\\/]{2}|:.*@", name, re.DOTALL):
        raise ConfigError(
            "A table's or a mart's name holds a URL or a login. Name the connection in params/connections.yml, and "
            "write connection:table."
        )


def source(spelled: str, **file_options: Any) -> Table | Database:
    """What a notebook's parameter, or a command's argument, names: `connection:table`, a file, or a whole database."""
    refuse_unknown_injected()
    if not spelled:
        raise ConfigError("Name a source: a file, connection:table, or a connection.")
    refuse_passwords({"The source": spelled})
    places = Locations()
    named = places.named(spelled)
    if isinstance(named, str) or (isinstance(named, Path) and is_database_name(spelled) and not file_options):
        return places.database(spelled)
    options = LoadOptions.check(spelled, file_options)
    table = source_of(named, options)
    if options.types and not isinstance(table, File):
        raise ConfigError(
            f"types= tells how to read a file, and {table.label} is not one. Leave it out.", option="types"
        )
    return (
        File(table.path, table.options.model_copy(update={"types": options.types}))
        if isinstance(table, File)
        else table
    )
