"""What the names in a plan stand for: databases, tables and files."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from dwtools.config.connections import is_database_name, refuse_shared
from dwtools.config.project import project_root
from dwtools.core.errors import ConfigError
from dwtools.jobs.parameters import refuse_passwords, refuse_unknown_injected
from dwtools.loading.load import source_of
from dwtools.loading.options import LoadOptions
from dwtools.tables import Database, DatabaseTable, File, Table, connect

_IN_DATABASE = re.compile(r"(?i)(.+?\.(?:duckdb|sqlite3?|db)|[\w .-]+):(?![\\/])(.+)", re.DOTALL)


class Places:
    def __init__(self, warehouse: str = "") -> None:
        self.home, self.root = warehouse, project_root()
        self._databases: dict[str, Database] = {}
        self._marts: dict[str, Database] = {}

    def database(self, spelled: str) -> Database:
        if spelled not in self._databases:
            self._databases[spelled] = connect(spelled, folder=self.root)
        return self._databases[spelled]

    @property
    def warehouse(self) -> Database:
        refuse_shared(self.home)
        return self.database(self.home)

    def mart(self, spelled: str) -> Database:
        """One for each database, however it is named. Its label is its first name, since files may be called alike."""
        refuse_shared(spelled)
        address = self.database(spelled).address
        return self._marts.setdefault(address.place, Database(replace(address, label=spelled)))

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
        return spelled if "://" in spelled else self.root / Path(spelled).expanduser()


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
    places = Places()
    named = places.named(spelled)
    if isinstance(named, str) or (isinstance(named, Path) and is_database_name(spelled) and not file_options):
        return places.database(spelled)
    options = LoadOptions.check(spelled, file_options)
    table = source_of(named, options)
    if options.types and not isinstance(table, File):
        raise ConfigError(f"types= tells how to read a file, and {table.label} is not one. Leave it out.")
    return (
        File(table.path, table.options.model_copy(update={"types": options.types}))
        if isinstance(table, File)
        else table
    )
