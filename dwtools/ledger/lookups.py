"""The record of which columns point to which dimensions, so that a dimension's load can keep them right."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Literal

import sqlalchemy as sa

from dwtools.ledger.book import Ledger, understood
from dwtools.ledger.loads import read_position
from dwtools.ledger.schema import LOOKUPS

FORMAT = 1  # of `memory`


@dataclass(frozen=True)
class Reference:
    """A row of `dw_lookups`. Tables and columns are spelled as the warehouse has them."""

    table_name: str
    column_name: str  # holds the `dw_key`
    dimension: str
    on: dict[str, str]  # the table's column for each of the dimension's key, which is in lower case
    at: str | None  # the column whose time picks the version
    time_zone: str | None
    unknown: Literal["infer", "unknown", "suspend"]  # what a natural key that the dimension lacks gets
    key: list[str]  # the columns that identify a row of the table
    kind: str  # of the table's load


_COLUMNS = ("table_name", "column_name", "dimension")


def read_references(ledger: Ledger, **where: str) -> list[Reference]:
    """Those of a `table_name`, or those to a `dimension`. A table that another kind of load has adopted has none."""
    found = []
    for row in ledger.rows(LOOKUPS, **where) if ledger.has(LOOKUPS) else ():
        memory = understood(row["memory"], FORMAT, row["table_name"])
        position = read_position(ledger, row["table_name"])
        if position and position.description["kind"] == memory["kind"]:
            column = ledger.session.folded(row["column_name"])  # release 0.1.0 recorded it as it was given
            found.append(Reference(row["table_name"], column, row["dimension"], **memory))
    return sorted(found, key=lambda reference: (reference.table_name, reference.column_name))


def write_references(ledger: Ledger, table: str, references: Sequence[Reference]) -> None:
    lookups = ledger.table(LOOKUPS)
    ledger.session.execute(sa.delete(lookups).where(lookups.c.table_name == table))
    for reference in references:
        memory = asdict(reference)
        own = {name: memory.pop(name) for name in _COLUMNS}
        ledger.insert(LOOKUPS, **own, memory=json.dumps({"format": FORMAT, **memory}))
