"""Finding the entry of a plan that loads a table, by any name that the table goes by."""

import re
from collections.abc import Mapping

from dwtools.dialects import TableName
from dwtools.tables import Database, DatabaseTable

_OF_ANY_KIND = ("current", "mini_history", "mini", "closure", "owners")
# Users' own tables may well end like these, so they count only beside the kinds that make them.
_KINDS_BY_SUFFIX = {
    "crosswalk": ("consolidate", "dedupe"),
    **dict.fromkeys(("clusters", "origins", "decisions", "retired"), ("dedupe",)),
}
_SIDE_TABLE_SUFFIX = re.compile(f"(?i)_({'|'.join([*_OF_ANY_KIND, *_KINDS_BY_SUFFIX])})$")
_DEFAULT_SCHEMAS = ("", "main", "public", "dbo")  # a plan is read without connecting

Identity = tuple[str, str, str]


def identity_of(table: DatabaseTable) -> Identity:
    """Return a table's database, schema and name, in whatever letter case and by whichever connection it is named."""
    name = table.relation
    assert isinstance(name, TableName)
    return table.database.address.place, (name.schema or "").casefold(), name.name.casefold()


class TableIndex:
    """The tables that a plan loads. `targets` has each under its entry's name, and `kinds` its kind of load."""

    def __init__(self, targets: Mapping[str, DatabaseTable], kinds: Mapping[str, str] = {}) -> None:
        self._kinds = kinds
        self._entries = {identity_of(target): name for name, target in targets.items()}
        self.without_ledger: set[str] = set()  # the places of the sources that were seen to be no warehouse or mart

    def has(self, database: Database) -> bool:
        return any(place == database.address.place for place, _, _ in self._entries)

    def entries_in(self, database: Database) -> set[str]:
        return {entry for (place, _, _), entry in self._entries.items() if place == database.address.place}

    @property
    def entries(self) -> list[str]:
        return list(self._entries.values())

    def entry_for(self, database: Database, table: TableName) -> str | None:
        """Return the entry that loads a table. Either of them may leave the default schema out."""
        place, schema, name = identity_of(DatabaseTable(database, table))
        defaults = _default_schemas(database)
        for candidate in (schema, *defaults) if schema in defaults else (schema,):
            if entry := self._entries.get((place, candidate, name)):
                return entry
        return None

    def keeper_of(self, database: Database, table: TableName) -> str | None:
        """Return the entry that loads a table, or else the one that keeps it beside its own."""
        if entry := self.entry_for(database, table):
            return entry
        entry = self.entry_for(database, without_suffix(table))
        return entry if entry and is_kept_by(table, self._kinds.get(entry, "")) else None


def without_suffix(table: TableName) -> TableName:
    """Return the table that a load would keep this one beside, going by its name."""
    return TableName(_SIDE_TABLE_SUFFIX.sub("", table.name), table.schema)


def is_kept_by(table: TableName, kind: str) -> bool:
    """Return whether a load of some kind may keep a table of this name beside its own."""
    found = _SIDE_TABLE_SUFFIX.search(table.name)
    suffix = found[1].lower() if found else ""
    return suffix in _OF_ANY_KIND or kind in _KINDS_BY_SUFFIX.get(suffix, ())


def _default_schemas(database: Database) -> tuple[str, ...]:
    """Return, in lower case, the names that may stand for a database's default schema."""
    path = database.address.path
    own_name = path.stem if path else database.address.url.database
    return (*_DEFAULT_SCHEMAS, (own_name or "").casefold())
