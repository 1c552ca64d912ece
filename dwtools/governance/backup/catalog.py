"""Which tables a database has, and the indexes and views that dwtools gives them."""

import json
from collections.abc import Sequence

from dwtools.core.names import ROW_ID
from dwtools.dialects import Shape, TableName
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


class Catalog:
    """It goes by the ledger, since an engine that needs no index has none to copy."""

    def __init__(self, ledger: Ledger) -> None:
        self.session = session = ledger.session
        keys = {row["table_name"]: json.loads(row["description"])["key"] for row in ledger.rows(WATERMARKS)}
        named = {name.partition(".")[0] for name in keys if "." in name} if has_schemas(session) else set()
        schemas = [None, *sorted({*own_schemas(session), *named} - {session.default_schema()})]
        self.tables = [TableName(name, s) for s in schemas for name in session.tables(s, views=False)]
        self.others = {TableName(name, s) for s in schemas for name in session.tables(s)} - set(self.tables)
        self.others -= partitions(session, self.tables)
        self.bare = [table for table in bare_tables(session) if table in self.tables]
        self.tables = [table for table in self.tables if table not in self.bare]
        self.views: dict[TableName, str] = {}
        self._keys: dict[TableName, list[list[str]]] = {}
        dimensions = ledger.rows(DIMENSIONS) if ledger.has(DIMENSIONS) else []
        beside = {row["table_name"]: json.loads(row["memory"])["beside"] for row in dimensions}
        for table in self.tables:
            if (key := keys.get(str(table))) is not None:
                self._note(table, key, beside.get(str(table)))

    def _note(self, table: TableName, key: list[str], beside: Sequence[str] | None) -> None:
        self._keys.setdefault(table, []).extend([key or [ROW_ID], *([] if beside is None else [[KEY.name]])])
        sides = {OBSERVED: [*key, SEEN_AT.name], POSITIONS: key, MOVES: key, PROFILES: [KEY.name], PERIODS: key}
        for pattern, columns in sides.items():
            name = TableName(pattern.format(table.name), table.schema)
            if pattern.startswith("dw_") and len(name.name.encode()) > 63:  # so it was shortened
                name = Target(self.session, table, {}, 0).beside(pattern).name
            self._keys.setdefault(name, []).append(columns)
        if VIEW in (beside or ()) and (view := TableName(VIEW.format(table.name), table.schema)) in self.others:
            self.others.remove(view)
            self.views[table] = view.name

    def indexes(self, table: TableName, shape: Shape) -> list[list[str]]:
        names = [column.name for column in shape.columns]
        keys = [*self._keys.get(table, []), list(shape.primary_key)]
        if table.schema is None and table.name in BY_NAME:
            return [index] if (index := [column.name for column in BY_NAME[table.name].index]) else []
        if table.name.endswith("_closure") and TableName(table.name[:-8], table.schema) in self._keys:
            keys += [names[:2], names[1:2]]
        found = []
        for key in keys:
            index = [name for name in names if name.casefold() in map(str.casefold, key)]
            if index and len(index) == len(key) and index not in found:
                found.append(index)
        return found
