"""Which of a plan's tables must agree with each other, because they come from one database."""

from collections.abc import Collection
from datetime import datetime

from dwtools.dialects import TableName
from dwtools.jobs.plan import Plan
from dwtools.jobs.step import PlanTable
from dwtools.ledger.loads import read_position
from dwtools.loading.turn import take_turn
from dwtools.tables import Database


def is_home(plan: Plan, database: Database) -> bool:
    """Return whether the plan loads into the database."""
    return any(site.database.address.place == database.address.place for site in plan.sites)


def tables_by_source(plan: Plan) -> dict[Database, list[PlanTable]]:
    """Return the tables that a run reads as of one instant, for each database that they come from.

    In the warehouse and its marts, those are only the tables of others. Queries there may read what the run loads.
    """
    loaded = {(table.identity[0], table.identity[2]) for table in plan.tables}
    found: dict[Database, list[PlanTable]] = {}
    for table in plan.tables:
        if table.origin is None or table.name in plan.left_out:
            continue
        database = table.origin.database
        if is_home(plan, database):
            relation = table.origin.relation
            if not isinstance(relation, TableName) or (database.address.place, relation.name.casefold()) in loaded:
                continue
        found.setdefault(database, []).append(table)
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
    with take_turn(table.target, "", None, writes=False) as turn:
        position = read_position(turn.ledger, turn.entry.table_name)
    return datetime.fromisoformat(position.memory["read_at"]) if position else None
