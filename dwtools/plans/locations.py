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
from dwtools.places import AnyPath, is_remote, path_at
from dwtools.plans.parameters import refuse_passwords, refuse_unknown_injected
from dwtools.tables import Database, DatabaseTable, File, Table, connect
from dwtools.tables.database import WAIT
from dwtools.tables.functions import Function

# Only a single letter is a drive, and a connection's name comes before a database file's.
_IN_DATABASE = re.compile(r"(?i)((?![a-z]:[\\/])[\w .-]+(?=:)|.+?\.(?:duckdb|sqlite3?|db)):(?!//)(.+)", re.DOTALL)
_FUNCTION = re.compile(r"(.+\.py):(\w+)")


class Locations:
    """Resolves the names in one plan, so that each database has one `Database` however often it is named."""

    def __init__(self, warehouse: str = "", wait: float = WAIT) -> None:
        self.home = warehouse  # the warehouse's name, as it was written
        self.root = project_root()
        self._wait = wait
        self._replaced_place: str | None = None  # the plan's own warehouse, if a parameter names another database
        self._databases: dict[str, Database] = {}
        self._marts: dict[str, Database] = {}

    @classmethod
    def replacing(cls, warehouse: str, replaced: str | None, wait: float = WAIT) -> "Locations":
        """Return locations in which any name of the database `replaced` means `warehouse`."""
        locations = cls(warehouse, wait)
        if replaced:
            replaced_place = locations._place(str(replaced))
            if replaced_place != locations._place(warehouse):
                locations._replaced_place = replaced_place
        return locations

    @property
    def is_moved(self) -> bool:
        """Whether a parameter has put another database in place of the plan's own warehouse."""
        return self._replaced_place is not None

    def _place(self, name: str) -> str:
        """Return what identifies a database, or else its name: a warehouse that is replaced need not be known."""
        try:
            return resolve(name, self.root).place
        except ConfigError:
            return name.casefold()

    def database(self, name: str) -> Database:
        """Return the one `Database` of a connection, in whatever letter case it is named."""
        if name not in self._databases:
            is_replaced = self.is_moved and self._place(name) == self._replaced_place
            new = connect(self.home if is_replaced else name, wait=self._wait, folder=self.root)
            same = (known for known in self._databases.values() if known.address == new.address)
            self._databases[name] = next(same, new)
        return self._databases[name]

    def resolve_warehouse(self) -> Database:
        refuse_shared(self.home)
        return self.database(self.home)

    def mart(self, name: str) -> Database:
        """Return the one `Database` of a mart. Its label is the first name that it got, since files may be alike."""
        refuse_shared(name)
        if self.is_moved:
            raise ConfigError(
                f"The parameter warehouse replaces only the warehouse, so the mart {name} would get another "
                "warehouse's rows. Name all the databases in params/connections.NAME.yml, and run with --env NAME."
            )
        address = self.database(name).address
        return self._marts.setdefault(address.place, Database(replace(address, label=name), self._wait))

    def target(self, name: str) -> DatabaseTable:
        """Return the table that an entry loads: `table` is in the warehouse, and `connection:table` in a mart."""
        refuse_login(name)
        parts = _IN_DATABASE.fullmatch(name)
        if not parts:
            return self.resolve_warehouse().table(name)
        connection, table = parts.groups()
        place = self.database(connection).address.place
        warehouse = self.resolve_warehouse()
        database = warehouse if place == warehouse.address.place else self.mart(connection)
        return database.table(table.strip())

    @staticmethod
    def is_table(name: str) -> bool:
        """Return whether a name is of the form `connection:table`."""
        return _IN_DATABASE.fullmatch(name) is not None and not is_remote(name) and not _FUNCTION.fullmatch(name)

    def named(self, name: str) -> Table | AnyPath | str:
        """Return the table of `connection:table` or `file.py:function`, a database's URL as it is, or else a path."""
        if is_remote(name):
            return path_at(name)
        if function := _FUNCTION.fullmatch(name):
            return Function.in_file(in_project(function[1], self.root), function[2])
        if parts := _IN_DATABASE.fullmatch(name):
            return self.database(parts[1]).table(parts[2])
        return name if "://" in name else in_project(name, self.root)


def replica_name(master: str, mart: str) -> str:
    """Return a dimension's name in a mart, which is a connection or, with a dot at its end, a schema."""
    parts = _IN_DATABASE.fullmatch(master)
    with_schema = parts[2].strip() if parts else master
    table = with_schema.split(".", 1)[-1]
    return f"{mart}{table}" if mart.endswith(".") else f"{mart}:{table}"


def refuse_login(name: str) -> None:
    """Refuse a table's name that holds a URL or a login, since names are shown everywhere. It is not quoted."""
    refuse_passwords({"A table's or a mart's name": name})
    if re.search(r":[\\/]{2}|:.*@", name, re.DOTALL):
        raise ConfigError(
            "A table's or a mart's name holds a URL or a login. Name the connection in params/connections.yml, and "
            "write connection:table."
        )


def source(spelled: str, **file_options: Any) -> Table | Database:
    """Return what a notebook's parameter or a command's argument names: `connection:table`, a file, or a database."""
    refuse_unknown_injected()
    if not spelled:
        raise ConfigError("Name a source: a file, connection:table, or a connection.")
    refuse_passwords({"The source": spelled})
    locations = Locations()
    named = locations.named(spelled)
    if isinstance(named, str) or (isinstance(named, Path) and is_database_name(spelled) and not file_options):
        return locations.database(spelled)
    options = LoadOptions.check(spelled, file_options)
    table = source_of(named, options)
    if isinstance(table, File):
        return table.with_options({"types": options.types})
    if options.types:
        raise ConfigError(
            f"types= tells how to read a file, and {table.label} is not one. Leave it out.", option="types"
        )
    return table
