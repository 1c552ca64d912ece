"""The dependencies between a plan's tables that only its databases know: views, functions and remembered lookups."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from dwtools.core.errors import Error
from dwtools.dialects.reads import Tracer
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.lookups import read_references
from dwtools.plans.abandoned import trace_sources
from dwtools.plans.databases import PlanDatabase, briefly
from dwtools.plans.order import StoredDependencies
from dwtools.plans.plan_table import PlanTable
from dwtools.tables import DatabaseTable

Found = Mapping[str, StoredDependencies]  # by the names of the plan's tables


def read_dependencies(databases: Sequence[PlanDatabase], tables: Sequence[PlanTable], down: Collection[str]) -> Found:
    """Return what the databases know. Each must be readable, unless its place is among those that are `down`."""
    found: dict[str, StoredDependencies] = defaultdict(StoredDependencies)
    for database in databases:
        if database.place not in down and _may_know_any(database, tables):
            with database.ledger() as ledger:
                _read(database, ledger, tables, found)
    return found


def read_available_dependencies(databases: Sequence[PlanDatabase], tables: Sequence[PlanTable]) -> Found:
    """Return what those databases know that are not busy or down. This needs no lock, and never fails."""
    found: dict[str, StoredDependencies] = defaultdict(StoredDependencies)
    for database in databases:
        if _may_know_any(database, tables):
            with suppress(Error), briefly(database.database).session() as session:
                _read(database, Ledger.open(session), tables, found)
    return found


def _may_know_any(database: PlanDatabase, tables: Sequence[PlanTable]) -> bool:
    return any(_may_look_up_in(table, database) or _may_read_indirectly(table, database) for table in tables)


def _may_look_up_in(table: PlanTable, database: PlanDatabase) -> bool:
    return table.name in database.tables and "dimensions" in table.options.accepted()


def _may_read_indirectly(table: PlanTable, database: PlanDatabase) -> bool:
    """Return whether a table's source is in a database, and is a query or something that the plan does not load."""
    inputs = _inputs_in(table, database)
    return bool(inputs and table.unplanned) or not all(source.is_named for source in inputs)


def _inputs_in(table: PlanTable, database: PlanDatabase) -> list[DatabaseTable]:
    """Return what a table reads in a database, if that is the one whose views are followed for it."""
    followed = table.planned_database
    if followed is None or followed.address.place != database.place:
        return []
    return [source for source in table.inputs if source.database.address.place == database.place]


def _read(
    database: PlanDatabase, ledger: Ledger, tables: Sequence[PlanTable], found: dict[str, StoredDependencies]
) -> None:
    """Add to `found` what one database knows of the plan's tables."""
    tracer = Tracer(ledger.session)
    names = database.folded_names(ledger.session)
    references = read_references(ledger) if ledger.exists else []
    for table in tables:
        if _may_read_indirectly(table, database):
            is_stated = table.options.after is not None
            found[table.name].reads = trace_sources(tracer, ledger.session, _inputs_in(table, database), is_stated)
        if _may_look_up_in(table, database):
            own = [each for each in references if each.table_name.casefold() == names[table.name]]
            found[table.name].lookups = [each.dimension for each in own]
