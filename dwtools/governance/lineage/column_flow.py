"""What all kinds of load do to columns: copy and hash them, resolve codes, screen rows and look keys up."""

from collections.abc import Iterable, Mapping
from typing import Any

from dwtools.core.names import SOURCE_PREFIX, is_ours
from dwtools.governance.lineage.catalog import Catalog, Stored
from dwtools.governance.lineage.graph import INFERRED, MADE, Edge, Node, Origin, Role, used
from dwtools.governance.lineage.inputs import Input
from dwtools.ledger.lookups import Reference
from dwtools.loading.target import BOOKKEEPING
from dwtools.plans.plan_table import PlanTable

Columns = dict[str, list[Origin]]


class Making:
    """One table's columns, and those of the tables beside it, as the rules fill them in. Names are in lower case."""

    def __init__(self, table: PlanTable, given: Input, catalog: Catalog) -> None:
        self.table = table
        self.given = given
        self.catalog = catalog
        self.stored: Stored = catalog.stored[table.name]
        self.options: Any = table.options
        self.rows = list(given.rows)
        self.beside: dict[str, Columns] = {}
        self.others: list[Edge] = []  # into other tables
        known = self.stored.read if given.columns is None else given.columns
        self.columns: Columns = {name.casefold(): given.of(name) for name in known}
        for old, new in self.options.rename.items():
            self.columns.pop(old.casefold(), None)
            self.set(new, given.of(old))
        for name in self.options.hashed:
            self.set(name, used(self.of(name), "hashed"))
        self._codes()
        self._filters()

    def of(self, *names: str | None) -> list[Origin]:
        return [o for name in names if name for o in self.columns.get(name.casefold()) or self.given.of(name)]

    def steer(self, how: str, *names: str | None) -> list[Origin]:
        return used(self.of(*names), how, "influence")

    def set(self, names: str | Iterable[str], origins: list[Origin]) -> None:
        self.columns |= {name.casefold(): origins for name in ([names] if isinstance(names, str) else names)}

    def other(self, table: str, column: str, how: str, role: Role = "influence") -> Origin:
        """A column of a table that an option names."""
        return Origin(Node(self.near(table), column), role, how)

    def near(self, table: str) -> str:
        return self.catalog.near(self.table.target.database, self.table.identity[1] or None, table)

    def _codes(self) -> None:
        for name, coding in self.options.codes.items():
            had = self.of(name)
            how = f"code in {coding.system}"
            found = [self.other(coding.system, "code", how, "value"), *self.steer("picks the release", coding.at)]
            if coding.map:
                found += [self.other(coding.map, "target_code", "map", "value")]
                found += [self.other(coding.map, "source_code", "map")]
            self.set(SOURCE_PREFIX + name, had)
            self.set(name, [*used(had, f"mapped by {coding.map}" if coding.map else how), *found])
            if self.options.unresolved_codes == "reject":
                self.rows += used(self.of(name), "unresolved codes are held", "influence")

    def _filters(self) -> None:
        self.rows += self.steer("flags deletes", self.options.deleted)
        for screen in (screen for screen in self.options.screens if screen.enabled):
            how = f"screen {screen.id}"
            parent = []
            if screen.type == "reference":
                parent = [self.other(screen.arguments["to"], name, how) for name in screen.arguments["columns"]]
            if screen.action == "suspend":
                self.rows += [*self.steer(how, *screen.columns), *parent]
            for name in (name for name in screen.columns if self.has(SOURCE_PREFIX + name) and parent):
                self.columns.setdefault((SOURCE_PREFIX + name).casefold(), self.of(name))
                self.set(name, [*self.of(name), *parent])

    def has(self, name: str) -> bool:
        return name.casefold() in map(str.casefold, self.stored.columns)

    def look_up(self, reference: Reference) -> None:
        how = f"lookup in {reference.dimension}"
        dimension = self.near(reference.dimension)
        stored = self.catalog.stored.get(dimension)
        holder = dimension + "_owners" if stored and "_owners" in stored.beside else dimension
        is_dated = reference.at and stored and "dw_valid_from" in self.catalog.columns[holder]
        theirs = [*reference.on, *["dw_valid_from"] * bool(is_dated)]
        origins = [Origin(Node(holder, "dw_key"), "value", how)]
        origins += [Origin(Node(holder, name), "influence", how) for name in theirs]
        origins += self.steer(how, *reference.on.values(), reference.at if is_dated else None)
        self.set(reference.column_name, origins)
        if stored and stored.dimension.form in ("versions", "junk") and reference.unknown == "infer":
            for part, own in reference.on.items():
                values = (o for o in self.of(own) if o.role == "value" and o.node.table not in (dimension, MADE))
                self.others += [Edge(o.node, Node(dimension, part), "value", INFERRED) for o in values]

    def origins(self, columns: Mapping[str, list[Origin]], name: str) -> list[Origin]:
        if name.casefold() in columns and name.casefold() not in BOOKKEEPING:
            return columns[name.casefold()]
        return [Origin(Node(MADE), how="bookkeeping")] if is_ours(name) else self.given.unknown
