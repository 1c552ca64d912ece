"""The record of each aggregate: what it was built from, so that a refresh knows what it can trust."""

import json
from dataclasses import dataclass
from typing import Annotated, Any

import sqlalchemy as sa

from dwtools.core.stored_json import Key, from_json, to_json
from dwtools.ledger.ledger import Ledger, understood
from dwtools.ledger.schema import AGGREGATES, LOADS

FORMAT = 1  # of `memory`, and of the table of stale groups


@dataclass(frozen=True)
class Aggregate:
    """A row of `dw_aggregates`. Tables and columns are spelled as the warehouse has them."""

    table_name: str
    base: str
    schema: Annotated[str | None, Key("schema")]  # of its own table
    kind: Annotated[str, Key("kind")]  # of its load
    through: Annotated[list[str], Key("through")]  # the base's columns that decide a row's group
    types: Annotated[dict[str, str], Key("types")]  # of all the base's columns that it reads
    design: Annotated[dict[str, Any], Key("design")]  # its groups and measures
    columns: Annotated[list[str], Key("columns")]  # that it has ever filled
    versions: Annotated[dict[str, int], Key("versions")]  # of the dimensions that it groups by
    revisions: Annotated[dict[str, int], Key("revisions")]
    first_loads: Annotated[dict[str, int | None], Key("first_loads")]  # of those and of the base
    base_rows: Annotated[int, Key("base_rows")]  # as loads have left it
    rows: Annotated[int, Key("rows")]
    rebuild: Annotated[bool, Key("rebuild")]  # the stale groups are not all that may have changed


def read_aggregates(ledger: Ledger, **where: str) -> list[Aggregate]:
    """Return the aggregate that has a `table_name`, or those that have a `base`."""
    found = []
    for row in ledger.rows(AGGREGATES, **where) if ledger.has(AGGREGATES) else ():
        memory = understood(row["memory"], FORMAT, row["table_name"])
        found.append(from_json(Aggregate, memory, table_name=row["table_name"], base=row["base"]))
    return found


def write_aggregate(ledger: Ledger, aggregate: Aggregate) -> None:
    table = ledger.table(AGGREGATES)
    memory = json.dumps({"format": FORMAT, **to_json(aggregate)})
    ledger.session.execute(sa.delete(table).where(table.c.table_name == aggregate.table_name))
    ledger.insert(AGGREGATES, table_name=aggregate.table_name, base=aggregate.base, memory=memory)


def first_load(ledger: Ledger, table: str) -> int | None:
    """Return the load that last made or adopted a table, or None if no load has."""
    if not ledger.exists:
        return None
    loads = ledger.table(LOADS)
    where = [loads.c.table_name == table, loads.c.load_mode == "initial", loads.c.status == "loaded"]
    found = ledger.session.scalar(sa.select(sa.func.max(loads.c.load_id)).where(*where))
    return None if found is None else int(found)
