"""The columns that a table's load is given: those of a table, a file or a query."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from dwtools.config.project import project_root
from dwtools.core.address import hide_passwords
from dwtools.core.errors import Error
from dwtools.dialects import Query
from dwtools.governance.lineage.catalog import Catalog
from dwtools.governance.lineage.graph import MADE, WRITTEN, Node, Origin, derived
from dwtools.kinds import KINDS
from dwtools.loading.target import BOOKKEEPING
from dwtools.mapping.mapped import MappedTable
from dwtools.mapping.model import OWN_KEY, SOURCE, TABLE, Rule
from dwtools.plans.order import tables_in
from dwtools.plans.plan_table import PlanTable
from dwtools.tables import Database
from dwtools.tables.column_flow import COPIED, INFLUENCE, Links, UnresolvedError, columns_in, flow_of
from dwtools.tables.database import table_name

_CONSTANT = Origin(Node(WRITTEN), how="constant")


@dataclass(frozen=True)
class Input:
    tables: list[str]
    columns: dict[str, list[Origin]] | None = None  # of a query that was resolved, in lower case
    rows: list[Origin] = field(default_factory=list)  # what decides which rows it has
    counted: list[str] | None = None  # the tables whose rows they are, if not all
    problem: str = ""  # why only its tables are known

    def origins_of(self, name: str) -> list[Origin]:
        if self.columns is not None:
            return self.columns.get(name.casefold(), self.unknown)
        if self.tables == [MADE]:
            return [Origin(Node(MADE), how="generated")]
        if self.tables == [WRITTEN]:
            return [Origin(Node(WRITTEN), how="written out")]
        if self.problem:
            return self.unknown
        return [Origin(Node(self.tables[0], name))]

    @property
    def unknown(self) -> list[Origin]:
        """The origins of a column of which only the tables are known."""
        return [Origin(Node(table), "unknown", "by table only") for table in self.tables]

    @property
    def count(self) -> list[Origin]:
        """The origins of a count of its rows."""
        return self.unknown if self.problem else [Origin(Node(table)) for table in self.counted or self.tables]


def input_of(table: PlanTable, catalog: Catalog) -> Input:
    if KINDS[table.options.kind].generate:
        return Input([WRITTEN if hasattr(table.options, "rows") else MADE])
    if isinstance(table.source, MappedTable):
        return _mapping_input(table.source, catalog)
    origin = table.origin
    if origin is None:
        return Input([_file_name(table)])
    if isinstance(origin.relation, Query):
        stored = catalog.stored.get(table.name)
        return _query_input(table.name, origin.database, origin.relation.sql, catalog, stored.read if stored else [])
    return Input([catalog.name(origin.database, origin.relation)])


def _file_name(table: PlanTable) -> str:
    """Return the path of a table's file or folder, from the project's folder if it is within that."""
    path = Path(table.options.from_ or table.source.label)
    if path.is_relative_to(project_root()):
        path = path.relative_to(project_root())
    name = hide_passwords(path.as_posix())
    return f"{name}/" if table.source.label.endswith("/") else name


def _mapping_input(source: MappedTable, catalog: Catalog) -> Input:
    target_table = source.target_table
    tables = []
    columns: dict[str, list[Origin]] = {field.name.casefold(): [] for field in target_table.fields}
    for source_table in target_table.source_tables:
        database = getattr(source.stage.sources.get(source_table.source), "home", None)
        table = (
            catalog.name(database, table_name(source_table.table))
            if isinstance(database, Database)
            else source_table.label
        )
        tables.append(table)
        for own in target_table.fields:
            if own.name in source_table.rules:
                columns[own.name.casefold()] += _rule_origins(table, source_table.rules[own.name], own.is_link)
    columns[OWN_KEY.name] = derived(columns[target_table.key.name.casefold()], "its key there")
    columns[SOURCE.name] = []
    columns[TABLE.name] = []
    return Input(tables, {name: origins or [_CONSTANT] for name, origins in columns.items()})


def _rule_origins(table: str, rule: Rule, is_link: bool) -> list[Origin]:
    """Return the source's columns that one rule of a mapping reads."""
    if rule.expression:
        names = columns_in(rule.expression) or []
    elif is_link:
        names = [name.strip() for name in rule.column.split(",")]
    else:
        names = [rule.column]

    if is_link:
        how = "crosswalk"
    elif rule.expression:
        how = "derived"
    elif rule.pairs:
        how = "value map"
    else:
        how = "copied"
    return [Origin(Node(table, name), how=how) for name in names if name]


def _query_input(name: str, database: Database, sql: str, catalog: Catalog, last_read: list[str]) -> Input:
    """Return the input of a table that a query loads. `last_read` has the columns that its last load got."""
    the_query = f"(the query of {name})"
    tables = [catalog.name(database, table) if table else the_query for table in tables_in(sql, database)]
    tables = list(dict.fromkeys(tables))
    try:
        flow = flow_of(sql, database.address.url.get_backend_name(), partial(catalog.columns_of, database))
    except UnresolvedError as error:
        return Input(tables or [the_query], problem=f"Its query was not resolved, since {error}.")
    except Error as error:
        return Input(tables, problem=f"Its query needs the catalog of {database.label}. {error}")

    selected = [(column, links) for column, links in flow.columns if column not in BOOKKEEPING]
    names = _with_engine_names([column for column, _ in selected], last_read)
    columns = {}
    for column, (_, links) in zip(names, selected, strict=True):
        columns[column] = _link_origins(links, column, database, catalog) or [_CONSTANT]
    counted = [catalog.name(database, table) for table in flow.tables]
    return Input(tables or [WRITTEN], columns, _link_origins(flow.rows, None, database, catalog), counted)


def _with_engine_names(names: list[str], last_read: list[str]) -> list[str]:
    """Return a query's column names, with the engine's own names for those that the query does not name."""
    if len(last_read) != len(names):
        return names
    found = []
    for name, engine_name in zip(names, last_read, strict=True):
        is_unnamed = name.startswith("_col_") or not engine_name.isidentifier()
        found.append(engine_name.casefold() if is_unnamed and engine_name.casefold() not in names else name)
    return found


def _link_origins(links: Links, name: str | None, database: Database, catalog: Catalog) -> list[Origin]:
    """Return the origins of the query's column `name`, or with None of its rows."""
    origins = []
    for table, column, level in sorted(links, key=str):
        node = Node(catalog.name(database, table), column)
        if level == INFLUENCE:
            origins.append(Origin(node, "influence", "query"))
        elif level != COPIED:
            origins.append(Origin(node, how="derived"))
        else:
            origins.append(Origin(node, how="copied" if column == name else "renamed"))
    return origins
