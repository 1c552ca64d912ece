"""What the ledgers and catalogs of a plan's databases know of its tables. Nothing here writes."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from dwtools.core.errors import Error
from dwtools.dialects import TableName
from dwtools.ledger.dimensions import Dimension, read_dimension
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.lookups import Reference, read_references
from dwtools.ledger.positions import read_position
from dwtools.matching.planner import BESIDE
from dwtools.plans.plan import Plan
from dwtools.tables import Database
from dwtools.tables.database import locate, table_name

_BESIDE = {
    "bridge": ("{}_owners",),
    "hierarchy": ("{}_closure",),
    "dedupe": tuple(BESIDE),
}  # a dimension records its own
_DEFAULT_SCHEMAS = ("main", "public", "dbo")


@dataclass(frozen=True)
class Stored:
    """A table as its last load left it."""

    columns: list[str]
    read: list[str] = field(default_factory=list)  # its source's columns
    key: list[str] = field(default_factory=list)
    dimension: Dimension = field(default_factory=Dimension)
    references: list[Reference] = field(default_factory=list)
    beside: list[str] = field(default_factory=list)  # the endings of the names of the tables that its load makes too


class Catalog:
    def __init__(self, plan: Plan) -> None:
        self.stored: dict[str, Stored] = {}
        self.columns: dict[str, list[str]] = {}  # of any table whose columns have been looked up
        self.problems: dict[str, str] = {}  # why a table could not be looked up
        self._places = {site.database.address.place for site in plan.sites}
        self._names = {self._identity(s.database, t): name for s in plan.sites for name, t in s.tables.items()}
        kinds = {table.name: table.options.kind for table in plan.tables}
        for site in plan.sites:
            if (path := site.database.address.path) and not path.exists():
                continue
            try:
                with site.ledger() as ledger:
                    for name, table in site.tables.items():
                        self._read(ledger, site.database, name, table, _BESIDE.get(kinds[name], ()))
            except Error as error:
                self.problems |= {name: str(error) for name in site.tables if name not in self.stored}
        self.made = set(self._names.values())

    def _read(self, ledger: Ledger, database: Database, name: str, table: TableName, patterns: Iterable[str]) -> None:
        session = ledger.session
        table, exists = locate(session, table)
        if not exists or (position := read_position(ledger, str(table))) is None:
            return
        dimension = read_dimension(ledger, str(table))
        endings = []
        for pattern in (p for p in (*dimension.beside, *patterns) if p.startswith("{}")):
            other, exists = locate(session, TableName(pattern.format(table.name), table.schema))
            if exists and self._identity(database, other) not in self._names:
                self._names[self._identity(database, other)] = pattern.format(name)
                self.columns[pattern.format(name)] = [column.name for column in session.describe(other).columns]
                endings.append(pattern.format(""))
        self.columns[name] = [column.name for column in session.describe(table).columns]
        read = list(position.state.columns)
        key = position.owner.key
        references = read_references(ledger, table_name=str(table))
        self.stored[name] = Stored(self.columns[name], read, key, dimension, references, endings)

    def _identity(self, database: Database, table: TableName) -> tuple[str, str, str]:
        address = database.address
        schema = (table.schema or "").casefold()
        own = (address.path.stem if address.path else address.url.database or "").casefold()
        is_default = schema in _DEFAULT_SCHEMAS or schema == own
        return address.place, "" if is_default else schema, table.name.casefold()

    def name(self, database: Database, table: TableName) -> str:
        """As the plan calls it, or else `connection:table`, by the first spelling that was met."""
        return self._names.setdefault(self._identity(database, table), f"{database.label}:{table}")

    def near(self, database: Database, schema: str | None, spelled: str) -> str:
        """A table that an option names. A bare name is sought in `schema` first."""
        table = table_name(spelled)
        own = self._names.get(self._identity(database, TableName(table.name, table.schema or schema)))
        return own or self.name(database, table)

    def is_loaded(self, database: Database) -> bool:
        return database.address.place in self._places

    def columns_of(self, database: Database, table: TableName, is_needed: bool) -> list[str] | None:
        """A source is asked only if they are needed."""
        name = self.name(database, table)
        if name not in self.columns and (is_needed or self.is_loaded(database)):
            database.must_exist()
            with database.session() as session:
                found, exists = locate(session, table)
                if exists:
                    self.columns[name] = [column.name for column in session.describe(found).columns]
        return self.columns.get(name)
