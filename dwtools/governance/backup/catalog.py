"""Which tables a database has, and the indexes and views that dwtools gives them."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from dwtools.core.names import ROW_ID
from dwtools.dialects import Session, Shape, TableName
from dwtools.dialects.backup import bare_tables, has_schemas, own_schemas, partitions
from dwtools.dimensions.design_check import VIEW
from dwtools.dimensions.layout import KEY
from dwtools.dimensions.mini import PERIODS, PROFILES
from dwtools.dimensions.tables import OBSERVED, SEEN_AT
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.schema import BY_NAME, DIMENSIONS, WATERMARKS
from dwtools.loading.cdc.key_changes import MOVES
from dwtools.loading.cdc.positions import POSITIONS
from dwtools.loading.target import Target
from dwtools.loading.tombstones import TOMBSTONES


@dataclass
class Catalog:
    """What a backup takes of a database. Keys come from the ledger, since an engine that needs no index has none."""

    session: Session
    tables: list[TableName]
    bare: list[TableName]  # tables without columns, which are left out
    other_views: set[TableName]  # which are left out too
    views: dict[TableName, str] = field(default_factory=dict)  # of each dimension's current versions
    _keys: dict[TableName, list[list[str]]] = field(default_factory=dict)

    @classmethod
    def read(cls, ledger: Ledger) -> "Catalog":
        session = ledger.session
        keys = {row["table_name"]: json.loads(row["description"])["key"] for row in ledger.rows(WATERMARKS)}
        schemas = _schemas(session, keys)
        tables = [TableName(name, schema) for schema in schemas for name in session.tables(schema, views=False)]
        views = {TableName(name, schema) for schema in schemas for name in session.tables(schema)} - set(tables)
        views -= partitions(session, tables)
        bare = [table for table in bare_tables(session) if table in tables]
        catalog = cls(session, [table for table in tables if table not in bare], bare, views)
        catalog._add_loaded_tables(ledger, keys)
        return catalog

    def _add_loaded_tables(self, ledger: Ledger, keys: Mapping[str, list[str]]) -> None:
        """Note the keys and views of the tables that dwtools loads. `keys` has the key of each, by its name."""
        dimensions = ledger.rows(DIMENSIONS) if ledger.has(DIMENSIONS) else []
        beside = {row["table_name"]: json.loads(row["memory"])["beside"] for row in dimensions}
        for table in self.tables:
            key = keys.get(str(table))
            if key is None:
                continue
            self._add_key(table, key or [ROW_ID])
            if str(table) in beside:
                self._add_key(table, [KEY.name])
            self._add_keys_of_side_tables(table, key)
            view = TableName(VIEW.format(table.name), table.schema)
            if VIEW in beside.get(str(table), ()) and view in self.other_views:
                self.other_views.remove(view)
                self.views[table] = view.name

    def _add_key(self, table: TableName, columns: list[str]) -> None:
        self._keys.setdefault(table, []).append(columns)

    def _add_keys_of_side_tables(self, table: TableName, key: list[str]) -> None:
        sides = dict.fromkeys((POSITIONS, MOVES, TOMBSTONES, PERIODS), key)
        sides |= {OBSERVED: [*key, SEEN_AT.name], PROFILES: [KEY.name]}
        for pattern, columns in sides.items():
            name = TableName(pattern.format(table.name), table.schema)
            if pattern.startswith("dw_") and len(name.name.encode()) > 63:  # so it was shortened
                name = Target(self.session, table, {}, 0).beside(pattern).name
            self._add_key(name, columns)

    def indexes(self, table: TableName, shape: Shape) -> list[list[str]]:
        """Return the columns of each index that a restore is to give a table."""
        if table.schema is None and table.name in BY_NAME:  # one of the ledger's
            index = [column.name for column in BY_NAME[table.name].index]
            return [index] if index else []
        names = [column.name for column in shape.columns]
        keys = [*self._keys.get(table, []), list(shape.primary_key)]
        hierarchy = TableName(table.name.removesuffix("_closure"), table.schema)
        if table.name.endswith("_closure") and hierarchy in self._keys:
            keys += [names[:2], names[1:2]]  # the ancestor with the descendant, and the descendant alone
        found = []
        for key in keys:
            index = [name for name in names if name.casefold() in map(str.casefold, key)]
            if index and len(index) == len(key) and index not in found:
                found.append(index)
        return found


def _schemas(session: Session, loaded_tables: Iterable[str]) -> list[str | None]:
    """Return None for the default schema, and then the others to back up."""
    schemas = set()
    if has_schemas(session):
        schemas = {name.partition(".")[0] for name in loaded_tables if "." in name}
    schemas.update(own_schemas(session))
    return [None, *sorted(schemas - {session.default_schema()})]
