"""The record of which columns point to which dimensions, so that a dimension's load can keep them right."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import sqlalchemy as sa

from dwtools.core.stored_json import Key, from_json, to_json
from dwtools.ledger.ledger import Ledger, understood
from dwtools.ledger.positions import read_position
from dwtools.ledger.schema import LOOKUPS

FORMAT = 1  # of `memory`


@dataclass(frozen=True)
class Reference:
    """A row of `dw_lookups`. Tables and columns are spelled as the warehouse has them."""

    table_name: str
    column_name: str  # holds the `dw_key`
    dimension: str
    # The table's column for each part of the dimension's key, which is in lower case.
    on: Annotated[dict[str, str], Key("on")]
    at: Annotated[str | None, Key("at")]  # the column whose time picks the version
    time_zone: Annotated[str | None, Key("time_zone")]
    # What a row gets if the dimension lacks its natural key.
    unknown: Annotated[Literal["infer", "unknown", "suspend"], Key("unknown")]
    key: Annotated[list[str], Key("key")]  # the columns that identify a row of the table
    kind: Annotated[str, Key("kind")]  # of the table's load


_COLUMNS = ("table_name", "column_name", "dimension")


def read_references(ledger: Ledger, **where: str) -> list[Reference]:
    """Return the references of a `table_name`, or those to a `dimension`.

    A table that another kind of load has adopted has none.
    """
    found = []
    for row in ledger.rows(LOOKUPS, **where) if ledger.has(LOOKUPS) else ():
        table = row["table_name"]
        column = ledger.session.folded(row["column_name"])  # release 0.1.0 recorded it as it was given
        memory = understood(row["memory"], FORMAT, table)
        reference = from_json(Reference, memory, table_name=table, column_name=column, dimension=row["dimension"])
        position = read_position(ledger, table)
        if position and position.owner.kind == reference.kind:
            found.append(reference)
    return sorted(found, key=lambda reference: (reference.table_name, reference.column_name))


def write_references(ledger: Ledger, table: str, references: Sequence[Reference]) -> None:
    lookups = ledger.table(LOOKUPS)
    ledger.session.execute(sa.delete(lookups).where(lookups.c.table_name == table))
    for reference in references:
        columns = {name: getattr(reference, name) for name in _COLUMNS}
        ledger.insert(LOOKUPS, **columns, memory=json.dumps({"format": FORMAT, **to_json(reference)}))
