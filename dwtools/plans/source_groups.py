"""Which of a plan's tables must agree with each other, because they come from one database."""

from collections.abc import Collection
from datetime import datetime

from dwtools.dialects import TableName
from dwtools.ledger.positions import read_position
from dwtools.loading.attempt import begin_attempt
from dwtools.plans.plan import Plan
from dwtools.plans.plan_table import PlanTable
from dwtools.tables import Database


def is_home(plan: Plan, database: Database) -> bool:
    """Return whether the plan loads into the database."""
    return any(loaded.database.address.place == database.address.place for loaded in plan.databases)


def tables_by_source(plan: Plan) -> dict[Database, list[PlanTable]]:
    """Return the tables that a run reads as of one instant, for each database that they come from.

    A source in the warehouse or a mart counts only if it is a table that the plan does not load. A query there does
    not, since it may read what the run loads.
    """
    found: dict[Database, list[PlanTable]] = {}
    for table in plan.tables:
        if table.origin is None or table.name in plan.left_out:
            continue
        database = table.origin.database
        relation = table.origin.relation
        may_be_loaded = not isinstance(relation, TableName) or table.planned.keeper_of(database, relation)
        if is_home(plan, database) and may_be_loaded:
            continue
        # Two connections may have one URL.
        source = next((other for other in found if other.address.url == database.address.url), database)
        found.setdefault(source, []).append(table)
    return found


def not_of_one_instant(plan: Plan, kept: Collection[str], passed: Collection[str]) -> set[str]:
    """Return the tables that a resume must not keep, since others of their source will be, or were, read later.

    `kept` are those that it would keep, and `passed` all that it would not load.
    """
    names: set[str] = set()
    for tables in tables_by_source(plan).values():
        own = [table for table in tables if table.name in kept]
        is_read_again = any(table.name not in passed for table in tables)
        if is_read_again or (len(own) > 1 and len(set(map(_read_at, own))) > 1):
            names.update(table.name for table in own)
    return names


def _read_at(table: PlanTable) -> datetime | None:
    """Return the instant of the source that the table's last load saw."""
    with begin_attempt(table.target, "", None, writes=False) as attempt:
        position = read_position(attempt.ledger, attempt.entry.table_name)
    return datetime.fromisoformat(position.state.read_at) if position else None
