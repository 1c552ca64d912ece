"""The record of each dimension: its version number, its design and the snapshots that it has seen."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from typing import Annotated, Any

import sqlalchemy as sa

from dwtools.core.stored_json import Key, from_json, to_json
from dwtools.ledger.ledger import Ledger, understood
from dwtools.ledger.schema import DIMENSIONS, SNAPSHOTS

FORMAT = 1  # of `memory`, and of a dimension's table of observations


@dataclass(frozen=True)
class SnapshotEntry:
    """A row of `dw_snapshots`."""

    taken_at: datetime
    carried: str  # a mask of the columns that it had
    is_complete: bool  # so the keys that it lacked did not exist then


@dataclass(frozen=True)
class Dimension:
    """A row of `dw_dimensions`, with its snapshots in date order."""

    version: int = 1
    last_key: int = 0
    settled_at: datetime | None = None  # the instant that `dw_is_current` and the present values are true of
    latest: datetime | None = None  # of all its observations
    rows: Annotated[int, Key("rows")] = 0
    swept_at: Annotated[str | None, Key("swept_at")] = None  # the instant of the last whole source of dated changes
    key: Annotated[list[str], Key("key")] = field(default_factory=list)  # sorted, in lower case
    # The key again, in the order in which it was first given.
    parts: Annotated[list[str], Key("parts")] = field(default_factory=list)
    design: Annotated[dict[str, Any], Key("design")] = field(default_factory=dict)  # empty before the first load
    # The columns that loads carried, from each `dw_key` on.
    masks: Annotated[list[tuple[int, str]], Key("masks")] = field(default_factory=list)
    always: Annotated[str | None, Key("always")] = None  # a mask of the columns that every observation carried
    # Patterns of the names of the tables and views that were made for it.
    beside: Annotated[list[str], Key("beside")] = field(default_factory=list)
    form: Annotated[str, Key("form")] = "versions"  # or, of one without history: junk, date, minute, second or bridge
    is_copy: Annotated[bool, Key("is_copy")] = False  # so its keys are issued elsewhere
    # In a copy, this rises when attributes change although the original's version number has not.
    revision: Annotated[int, Key("revision")] = 0
    snapshots: list[SnapshotEntry] = field(default_factory=list)


def in_order(dimension: Dimension, key: Sequence[str]) -> Dimension:
    """Return the dimension with the order of its key's parts recorded, unless it has that already."""
    if sorted(dimension.parts) == dimension.key:
        return dimension
    return replace(dimension, parts=[name.casefold() for name in key])


_COLUMNS = ("version", "last_key", "settled_at", "latest")


def read_dimension(ledger: Ledger, table: str) -> Dimension:
    for row in ledger.rows(DIMENSIONS, table_name=table) if ledger.has(DIMENSIONS) else ():
        memory = understood(row["memory"], FORMAT, table)
        taken = [
            SnapshotEntry(r["taken_at"], r["carried"] or "", bool(r["is_complete"]))
            for r in ledger.rows(SNAPSHOTS, table_name=table)
        ]
        snapshots = sorted(taken, key=lambda snapshot: snapshot.taken_at)
        dimension = from_json(Dimension, memory, **{name: row[name] for name in _COLUMNS}, snapshots=snapshots)
        return replace(dimension, masks=[(first_key, mask) for first_key, mask in dimension.masks])
    return Dimension()


def write_dimension(ledger: Ledger, table: str, before: Dimension, after: Dimension) -> None:
    values = {name: getattr(after, name) for name in _COLUMNS}
    values["memory"] = json.dumps({"format": FORMAT, **to_json(after)})
    if not ledger.update(DIMENSIONS, values, table_name=table):
        ledger.insert(DIMENSIONS, table_name=table, **values)
    taken = ledger.table(SNAPSHOTS)
    for snapshot in set(before.snapshots) - set(after.snapshots):
        ledger.session.execute(
            sa.delete(taken).where(taken.c.table_name == table, taken.c.taken_at == snapshot.taken_at)
        )
    for snapshot in set(after.snapshots) - set(before.snapshots):
        ledger.insert(SNAPSHOTS, table_name=table, **asdict(snapshot) | {"is_complete": int(snapshot.is_complete)})
