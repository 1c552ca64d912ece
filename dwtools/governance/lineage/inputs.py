"""The columns that a table's load is given: those of a table, a file or a query."""

from dataclasses import dataclass, field
from pathlib import Path

from dwtools.config.project import project_root
from dwtools.core.address import hide_passwords
from dwtools.core.errors import Error
from dwtools.dialects import Query, TableName
from dwtools.governance.lineage.catalog import Catalog
from dwtools.governance.lineage.graph import MADE, WRITTEN, Node, Origin, used
from dwtools.kinds import KINDS
from dwtools.loading.target import BOOKKEEPING
from dwtools.mapping.mapped import Mapped
from dwtools.mapping.model import OWN_KEY, SOURCE, TABLE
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

    def of(self, name: str) -> list[Origin]:
        if self.columns is not None:
            return self.columns.get(name.casefold(), self.unknown)
        if self.tables in ([MADE], [WRITTEN]):
            return [Origin(Node(self.tables[0]), how="generated" if self.tables == [MADE] else "written out")]
        return self.unknown if self.problem else [Origin(Node(self.tables[0], name))]

    @property
    def unknown(self) -> list[Origin]:
        return [Origin(Node(table), "unknown", "by table only") for table in self.tables]

    @property
    def count(self) -> list[Origin]:
        return self.unknown if self.problem else [Origin(Node(table)) for table in self.counted or self.tables]


def input_of(table: PlanTable, catalog: Catalog) -> Input:
    if KINDS[table.options.kind].generate:
        return Input([WRITTEN if hasattr(table.options, "rows") else MADE])
    if isinstance(table.source, Mapped):
        return _mapped(table.source, catalog)
    if (origin := table.origin) is None:
        path = Path(table.options.from_ or table.source.label)
        path = path.relative_to(project_root()) if path.is_relative_to(project_root()) else path
        return Input([hide_passwords(path.as_posix()) + "/" * table.source.label.endswith("/")])
    if isinstance(origin.relation, Query):
        stored = catalog.stored.get(table.name)
        return _query(table.name, origin.database, origin.relation.sql, catalog, stored.read if stored else [])
    return Input([catalog.name(origin.database, origin.relation)])


def _mapped(source: Mapped, catalog: Catalog) -> Input:
    goal = source.goal
    tables = []
    columns: dict[str, list[Origin]] = {field.name.casefold(): [] for field in goal.fields}
    for feed in goal.feeds:
        home = getattr(source.stage.sources.get(feed.source), "home", None)
        tables.append(catalog.name(home, table_name(feed.table)) if isinstance(home, Database) else feed.label)
        for own in (own for own in goal.fields if own.name in feed.rules):
            rule = feed.rules[own.name]
            names = [name.strip() for name in rule.column.split(",")] if own.is_link else [rule.column]
            names = (columns_in(rule.expression) or []) if rule.expression else names
            how = "derived" if rule.expression else "value map" if rule.pairs else "copied"
            how = "crosswalk" if own.is_link else how
            columns[own.name.casefold()] += [Origin(Node(tables[-1], name), how=how) for name in names if name]
    columns |= {SOURCE.name: [], TABLE.name: [], OWN_KEY.name: used(columns[goal.key.name.casefold()], "its key there")}
    return Input(tables, {name: origins or [_CONSTANT] for name, origins in columns.items()})


def _query(name: str, database: Database, sql: str, catalog: Catalog, read: list[str]) -> Input:
    def columns_of(table: TableName, is_needed: bool) -> list[str] | None:
        return catalog.columns_of(database, table, is_needed)

    def origins(links: Links, own: str | None) -> list[Origin]:
        found = []
        for table, column, level in sorted(links, key=str):
            how = "derived" if level != COPIED else "copied" if column == own else "renamed"
            node = Node(catalog.name(database, table), column)
            found.append(Origin(node, "influence", "query") if level == INFLUENCE else Origin(node, how=how))
        return found

    tables = [catalog.name(database, t) if t else f"(the query of {name})" for t in tables_in(sql, database)]
    tables = list(dict.fromkeys(tables))
    try:
        flow = flow_of(sql, database.address.url.get_backend_name(), columns_of)
    except UnresolvedError as error:
        return Input(tables or [f"(the query of {name})"], problem=f"Its query was not resolved, since {error}.")
    except Error as error:
        return Input(tables, problem=f"Its query needs the catalog of {database.label}. {error}")
    given = [(own, links) for own, links in flow.columns if own not in BOOKKEEPING]
    names = [own for own, _ in given]
    if len(read) == len(names):  # the engine has its own names for columns that the query does not name
        unnamed = [
            own.startswith("_col_") or not theirs.isidentifier() for own, theirs in zip(names, read, strict=True)
        ]
        names = [
            read[i].casefold() if unnamed[i] and read[i].casefold() not in names else n for i, n in enumerate(names)
        ]
    columns = {own: origins(links, own) or [_CONSTANT] for own, (_, links) in zip(names, given, strict=True)}
    counted = [catalog.name(database, table) for table in flow.tables]
    return Input(tables or [WRITTEN], columns, origins(flow.rows, None), counted)
