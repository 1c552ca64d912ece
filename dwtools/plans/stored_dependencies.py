"""The dependencies between a plan's tables that only its databases know: views, functions and remembered lookups."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace

from dwtools.core.errors import Error
from dwtools.dialects import Query, Session, TableName
from dwtools.dialects.definitions import definition_of, tables_read, user_functions
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.lookups import read_references
from dwtools.plans.databases import PlanDatabase, with_terms
from dwtools.plans.order import StoredDependencies, in_order
from dwtools.plans.plan import Plan
from dwtools.plans.plan_table import PlanTable
from dwtools.plans.renamed_entries import has_left_plan
from dwtools.tables import Database, DatabaseTable
from dwtools.tables.database import locate, table_name

_WAIT = 5.0  # seconds, for a file that another process has open


def with_stored_dependencies(plan: Plan, unreachable: Collection[PlanDatabase] | None = None) -> Plan:
    """Return the plan in the order that its databases call for, with each table's `abandoned` set.

    A run that holds its locks names the marts that are `unreachable`, and must be able to read all the others. Before
    that, a database that is busy or down is passed over, since the run's start deals with it.
    """
    found: dict[str, StoredDependencies] = defaultdict(StoredDependencies)
    down = {mart.place for mart in unreachable or ()}
    for database in plan.databases:
        if database.place in down or not any(_may_have_any(table, database) for table in plan.tables):
            continue
        if unreachable is None:
            with suppress(Error), Database(database.database.address, _WAIT).session() as session:
                _read(plan, database, Ledger.open(session), found)
        else:
            with database.ledger() as ledger:
                _read(plan, database, ledger, found)
    if not found:
        return plan
    tables = in_order(plan.tables, found)
    return replace(plan, tables=tables, databases=tuple(with_terms(each, tables) for each in plan.databases))


def _origin_in(table: PlanTable, database: PlanDatabase) -> DatabaseTable | None:
    """Return a table's source if that is in a database, and is a query or something that the plan does not load."""
    origin = table.origin
    if origin is None or origin.database.address.place != database.place:
        return None
    return origin if table.unplanned or isinstance(origin.relation, Query) else None


def _looks_up_in(table: PlanTable, database: PlanDatabase) -> bool:
    return table.name in database.tables and (bool(table.options.reads) or "dimensions" in table.options.accepted())


def _may_have_any(table: PlanTable, database: PlanDatabase) -> bool:
    return _looks_up_in(table, database) or _origin_in(table, database) is not None


def _read(plan: Plan, database: PlanDatabase, ledger: Ledger, found: dict[str, StoredDependencies]) -> None:
    """Add to `found` what one database knows of the plan's tables."""
    session = ledger.session
    names = database.recorded_names(session)
    planned = {name.casefold() for name in names.values()} | _former_names(plan, database, session)
    references = read_references(ledger) if ledger.exists else []
    for table in plan.tables:
        inputs: list[TableName] = []
        if origin := _origin_in(table, database):
            inputs += _behind_views(session, origin, table)
            found[table.name].through_views += inputs
            found[table.name].calls_functions = _calls_functions(session, origin, inputs)
        if _looks_up_in(table, database):
            own = names[table.name].casefold()
            found[table.name].lookups += [each.dimension for each in references if each.table_name.casefold() == own]
            inputs += _named_in_options(session, table)
        if plan.file and ledger.exists:
            stored = {str(locate(session, name)[0]) for name in inputs}
            unplanned = sorted(name for name in stored if name.casefold() not in planned)
            found[table.name].abandoned += [name for name in unplanned if has_left_plan(ledger, name, plan.file)]


def _former_names(plan: Plan, database: PlanDatabase, session: Session) -> set[str]:
    """Return, in lower case, the tables that the plan still loads once it has renamed them."""
    names = set()
    for table in plan.tables:
        if table.name in database.tables and (former := getattr(table.options, "renamed_from", None)):
            given = table_name(former)
            schema = given.schema or database.tables[table.name].schema
            names.add(str(locate(session, TableName(given.name, schema))[0]).casefold())
    return names


def _behind_views(session: Session, origin: DatabaseTable, table: PlanTable) -> list[TableName]:
    """Return the tables and views that a source reads beside the plan's own, and all that are behind those views."""
    from dwtools.tables.column_flow import dialect_of

    located = (locate(session, name) for name in table.unplanned if name)
    existing = [name for name, exists in located if exists]
    dialect = dialect_of(origin.database.address.url.get_backend_name())
    return list(tables_read(session, existing, dialect or ""))


def _calls_functions(session: Session, origin: DatabaseTable, read: Iterable[TableName]) -> bool:
    """Return whether a query, or a view that it reads, calls a user's function or macro, which may read any table."""
    sqls = [definition_of(session, locate(session, name)[0]).view_sql or "" for name in read]
    if isinstance(origin.relation, Query):
        sqls.append(origin.relation.sql)
    called = set(re.findall(r"(\w+)[\"`]?\s*\(", " ".join(sqls).casefold()))
    return bool(called and called & (user_functions(session) or set()))


def _named_in_options(session: Session, table: PlanTable) -> Iterable[TableName]:
    """Yield the dimensions and code tables that a load names. A bare name is first looked for in its own schema."""
    _, own_schema, _ = table.identity
    for name in map(table_name, table.options.reads):
        beside = TableName(name.name, name.schema or own_schema or None)
        yield beside if locate(session, beside)[1] else name
