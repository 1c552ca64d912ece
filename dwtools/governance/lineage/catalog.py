"""What the ledgers and catalogs of a plan's databases know of its tables. Nothing here writes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from dwtools.core.errors import Error
from dwtools.dialects import TableName
from dwtools.ledger.dimensions import Dimension, read_dimension
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.lookups import Reference, read_references
from dwtools.ledger.positions import read_position
from dwtools.matching.planner import BESIDE
from dwtools.plans.databases import PlanDatabase
from dwtools.plans.plan import Plan
from dwtools.tables import Database
from dwtools.tables.database import locate, table_name

# The tables that a kind of load keeps beside its own. A dimension records those in the ledger.
_BESIDE = {
    "bridge": ("{}_owners",),
    "hierarchy": ("{}_closure",),
    "dedupe": tuple(BESIDE),
}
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
    def __init__(self, databases: Sequence[PlanDatabase]) -> None:
        self.stored: dict[str, Stored] = {}
        self.columns: dict[str, list[str]] = {}  # of any table whose columns have been looked up
        self.problems: dict[str, str] = {}  # why a table could not be looked up
        self.made: set[str] = set()  # the plan's tables, and those beside them
        self._places = {each.database.address.place for each in databases}
        self._names = {
            _identity(each.database, table): name for each in databases for name, table in each.tables.items()
        }

    @classmethod
    def read(cls, plan: Plan) -> "Catalog":
        """Look up each table of a plan. A database that cannot be read goes to `problems`."""
        catalog = cls(plan.databases)
        kinds = {table.name: table.options.kind for table in plan.tables}
        for each in plan.databases:
            path = each.database.address.path
            if path and not path.exists():
                continue
            try:
                with each.ledger() as ledger:
                    for name, table in each.tables.items():
                        catalog._read_table(ledger, each.database, name, table, kinds[name])
            except Error as error:
                catalog.problems |= {name: str(error) for name in each.tables if name not in catalog.stored}
        catalog.made = set(catalog._names.values())
        return catalog

    def _read_table(self, ledger: Ledger, database: Database, name: str, table: TableName, kind: str) -> None:
        session = ledger.session
        table, exists = locate(session, table)
        position = read_position(ledger, str(table)) if exists else None
        if position is None:
            return
        dimension = read_dimension(ledger, str(table))
        endings = []
        for pattern in (*dimension.beside, *_BESIDE.get(kind, ())):
            if not pattern.startswith("{}"):
                continue
            other, exists = locate(session, TableName(pattern.format(table.name), table.schema))
            if exists and _identity(database, other) not in self._names:
                self._names[_identity(database, other)] = pattern.format(name)
                self.columns[pattern.format(name)] = [column.name for column in session.describe(other).columns]
                endings.append(pattern.format(""))
        self.columns[name] = [column.name for column in session.describe(table).columns]
        self.stored[name] = Stored(
            columns=self.columns[name],
            read=list(position.state.columns),
            key=position.owner.key,
            dimension=dimension,
            references=read_references(ledger, table_name=str(table)),
            beside=endings,
        )

    def name(self, database: Database, table: TableName) -> str:
        """Return a table's name in the plan, or else `connection:table` by the first spelling that was met."""
        return self._names.setdefault(_identity(database, table), f"{database.label}:{table}")

    def name_in_option(self, database: Database, schema: str | None, spelled: str) -> str:
        """Return the name of a table that an option names. A bare name is sought in `schema` first."""
        table = table_name(spelled)
        own = self._names.get(_identity(database, TableName(table.name, table.schema or schema)))
        return own or self.name(database, table)

    def is_loaded(self, database: Database) -> bool:
        return database.address.place in self._places

    def columns_of(self, database: Database, table: TableName, is_needed: bool) -> list[str] | None:
        """Return a table's columns, if they are known. A source is asked only if they are needed."""
        name = self.name(database, table)
        if name not in self.columns and (is_needed or self.is_loaded(database)):
            database.must_exist()
            with database.session() as session:
                found, exists = locate(session, table)
                if exists:
                    self.columns[name] = [column.name for column in session.describe(found).columns]
        return self.columns.get(name)


def _identity(database: Database, table: TableName) -> tuple[str, str, str]:
    """Return a table's database, schema and name, however they are spelled. The default schema has no name."""
    address = database.address
    schema = (table.schema or "").casefold()
    own_name = address.path.stem if address.path else address.url.database
    if schema in _DEFAULT_SCHEMAS or schema == (own_name or "").casefold():
        schema = ""
    return address.place, schema, table.name.casefold()
