"""What all kinds of load do to columns: copy and hash them, resolve codes, screen rows and look keys up."""

from collections.abc import Iterable, Mapping
from typing import Any

from dwtools.core.names import SOURCE_PREFIX, is_ours
from dwtools.governance.lineage.catalog import Catalog, Stored
from dwtools.governance.lineage.graph import INFERRED, MADE, Edge, Node, Origin, Role, derived
from dwtools.governance.lineage.inputs import Input
from dwtools.ledger.lookups import Reference
from dwtools.loading.target import BOOKKEEPING
from dwtools.plans.plan_table import PlanTable
from dwtools.quality.screens import Screen

Columns = dict[str, list[Origin]]


class ColumnFlow:
    """One table's columns, and those of the tables beside it, as the rules fill them in. Names are in lower case."""

    def __init__(self, table: PlanTable, given: Input, catalog: Catalog) -> None:
        self.table = table
        self.given = given
        self.catalog = catalog
        self.stored: Stored = catalog.stored[table.name]
        self.options: Any = table.options
        self.rows = list(given.rows)  # what decides which rows the table has
        self.beside: dict[str, Columns] = {}
        self.others: list[Edge] = []  # into other tables
        self.columns: Columns = {}

    def apply_common_options(self) -> None:
        """Copy the input's columns, and apply the options that every kind of load has."""
        given = self.given
        known = self.stored.read if given.columns is None else given.columns
        self.columns = {name.casefold(): given.origins_of(name) for name in known}
        for old, new in self.options.rename.items():
            self.columns.pop(old.casefold(), None)
            self.set(new, given.origins_of(old))
        for name in self.options.hashed:
            self.set(name, derived(self.origins_of(name), "hashed"))
        self._apply_codes()
        self._apply_filters()

    def origins_of(self, *names: str | None) -> list[Origin]:
        """Return the origins that these columns have so far. A name that is None is passed over."""
        origins = []
        for name in filter(None, names):
            origins += self.columns.get(name.casefold()) or self.given.origins_of(name)
        return origins

    def influences(self, how: str, *names: str | None) -> list[Origin]:
        """Return the origins of these columns, as mere influences."""
        return derived(self.origins_of(*names), how, "influence")

    def set(self, names: str | Iterable[str], origins: list[Origin]) -> None:
        for name in [names] if isinstance(names, str) else names:
            self.columns[name.casefold()] = origins

    def foreign_column(self, table: str, column: str, how: str, role: Role = "influence") -> Origin:
        """Return, as an origin, a column of a table that an option names."""
        return Origin(Node(self.table_named(table), column), role, how)

    def table_named(self, table: str) -> str:
        return self.catalog.name_in_option(self.table.target.database, self.table.identity[1] or None, table)

    def _apply_codes(self) -> None:
        for name, coding in self.options.codes.items():
            had = self.origins_of(name)
            how = f"code in {coding.system}"
            found = [
                self.foreign_column(coding.system, "code", how, "value"),
                *self.influences("picks the release", coding.at),
            ]
            if coding.map:
                found += [self.foreign_column(coding.map, "target_code", "map", "value")]
                found += [self.foreign_column(coding.map, "source_code", "map")]
            self.set(SOURCE_PREFIX + name, had)
            self.set(name, [*derived(had, f"mapped by {coding.map}" if coding.map else how), *found])
            if self.options.unresolved_codes == "reject":
                self.rows += derived(self.origins_of(name), "unresolved codes are held", "influence")

    def _apply_filters(self) -> None:
        self.rows += self.influences("flags deletes", self.options.deleted)
        for screen in self.options.screens:
            if screen.enabled:
                self._apply_screen(screen)

    def _apply_screen(self, screen: Screen) -> None:
        how = f"screen {screen.id}"
        parent = []
        if screen.type == "reference":
            parent = [self.foreign_column(screen.arguments["to"], name, how) for name in screen.arguments["columns"]]
        if screen.action == "suspend":
            self.rows += [*self.influences(how, *screen.columns), *parent]
        for name in screen.columns:
            if parent and self._has_column(SOURCE_PREFIX + name):
                self.columns.setdefault((SOURCE_PREFIX + name).casefold(), self.origins_of(name))
                self.set(name, [*self.origins_of(name), *parent])

    def _has_column(self, name: str) -> bool:
        return name.casefold() in map(str.casefold, self.stored.columns)

    def look_up(self, reference: Reference) -> None:
        """Give a looked-up key its origins, and its dimension the edges of any members that the lookup infers."""
        how = f"lookup in {reference.dimension}"
        dimension = self.table_named(reference.dimension)
        stored = self.catalog.stored.get(dimension)
        keyed = dimension + "_owners" if stored and "_owners" in stored.beside else dimension
        theirs = list(reference.on)
        ours = list(reference.on.values())
        if reference.at and stored and "dw_valid_from" in self.catalog.columns[keyed]:
            theirs.append("dw_valid_from")
            ours.append(reference.at)
        origins = [Origin(Node(keyed, "dw_key"), "value", how)]
        origins += [Origin(Node(keyed, name), "influence", how) for name in theirs]
        origins += self.influences(how, *ours)
        self.set(reference.column_name, origins)
        if stored and stored.dimension.form in ("versions", "junk") and reference.unknown == "infer":
            self._infer_members(reference, dimension)

    def _infer_members(self, reference: Reference, dimension: str) -> None:
        for theirs, ours in reference.on.items():
            for origin in self.origins_of(ours):
                if origin.role == "value" and origin.node.table not in (dimension, MADE):
                    self.others.append(Edge(origin.node, Node(dimension, theirs), "value", INFERRED))

    def final_origins(self, columns: Mapping[str, list[Origin]], name: str) -> list[Origin]:
        """Return the origins of a stored column, even if no rule has given it any."""
        if name.casefold() in columns and name.casefold() not in BOOKKEEPING:
            return columns[name.casefold()]
        return [Origin(Node(MADE), how="bookkeeping")] if is_ours(name) else self.given.unknown
