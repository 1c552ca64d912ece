"""Each table's row in `dw_watermarks`: the load that owns it, and where that load left off."""

import json
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypedDict

import sqlalchemy as sa

from dwtools.core.errors import EngineError
from dwtools.core.stored_json import Key, from_json, to_json
from dwtools.core.task import PlanId
from dwtools.dialects import Session
from dwtools.ledger.ledger import Ledger, understood
from dwtools.ledger.schema import WATERMARKS

FORMAT = 2  # of a position, and of the tables that a load keeps beside its target

# Why a column's stored values are stale.
#   missing: the source lacks the column, and nobody has said why.
#   gone: the source lacks it, and the user has said so.
#   incomplete: it is back, but the rows that came without it have not been read again.
Staleness = Literal["missing", "gone", "incomplete"]

# An owner's `source` and `places` hold these. They read like prose, but they are stored and compared: never reword one.
HOME = "the warehouse"  # the place of a source that is in its target's database
EVENTS_SOURCE = "change events"
FILE_SOURCE = "a file or frame"
_TABLE_SOURCE = "the table {schema}."
_QUERY_SOURCE = "the query "
_QUERY_SCHEMA = " (schema {schema})"


def table_source(schema: str | None, table: str) -> str:
    """Return what identifies a table as a source."""
    return _TABLE_SOURCE.format(schema=schema) + table


def query_source(digest: str, default_schema: str | None) -> str:
    """Return what identifies a query as a source."""
    return _QUERY_SOURCE + digest + _QUERY_SCHEMA.format(schema=default_schema)


def source_in_schema(source: str, old: str | None, new: str | None) -> str:
    """Return what identifies a source once its database has been restored under another default schema."""
    table_start = _TABLE_SOURCE.format(schema=old)
    if source.startswith(table_start):
        return table_source(new, source.removeprefix(table_start))
    query_end = _QUERY_SCHEMA.format(schema=old)
    if source.startswith(_QUERY_SOURCE) and source.endswith(query_end):
        return query_source(source.removeprefix(_QUERY_SOURCE).removesuffix(query_end), new)
    return source


@dataclass(frozen=True)
class Owner:
    """What makes a load the same load as the last. A file's name and a database's login are no part of it."""

    kind: Annotated[str, Key("kind")]
    places: Annotated[list[str], Key("places")]  # the ways to name the source's database. A file has none.
    source: Annotated[str, Key("rows")]
    key: Annotated[list[str], Key("key")]  # sorted, in lower case
    cursor: Annotated[str | None, Key("cursor")]  # in lower case
    capture: Annotated[str | None, Key("capture")]
    keeps: Annotated[Literal["history", "members"] | None, Key("keeps")]  # what another kind of load would destroy


class FormerType(TypedDict):
    """The type that a column had before it was turned to text."""

    type: str
    was_declared: bool
    last_row: int  # the highest `dw_row` at that time, or 0 in a table that has a key


@dataclass(frozen=True)
class LoadState:
    """What one load leaves for the next, beside the watermark."""

    # The source's columns, with the types that it declared.
    columns: Annotated[dict[str, str], Key("columns")]
    # The columns that are stored as text only because no value has shown a type.
    untyped: Annotated[list[str], Key("untyped")]
    # The options that decide which rows load, and how.
    options: Annotated[dict[str, Any], Key("options")]
    read_at: Annotated[str, Key("read_at")]
    # How many rows the table has.
    rows: Annotated[int, Key("rows")] = 0
    date_order: Annotated[str | None, Key("date_order")] = None
    decimal: Annotated[str | None, Key("decimal")] = None
    # The columns and date of the table's part of `dw_row_hashes`.
    hashes: Annotated[dict[str, Any] | None, Key("hashes")] = None
    # The types of the columns that only go into others.
    unstored: Annotated[dict[str, str], Key("unstored")] = field(default_factory=dict)
    # Where its feed's next read starts.
    bookmark: Annotated[dict[str, Any] | None, Key("bookmark")] = None
    # The truncations that late events may yet come before.
    truncations: Annotated[list[tuple[int, str]], Key("truncations")] = field(default_factory=list)
    # What its kind of load keeps for itself.
    planner_state: Annotated[dict[str, Any], Key("own")] = field(default_factory=dict)
    # The digests of the batches whose rows may repeat.
    batches: Annotated[list[str], Key("batches")] = field(default_factory=list)
    # The stored columns that the source has ever had. Format 1 did not record them.
    filled: Annotated[list[str] | None, Key("filled")] = None
    # The stored columns whose values are stale.
    vanished: Annotated[dict[str, Staleness], Key("vanished")] = field(default_factory=dict)
    # Those of them without which no row has changed.
    unmissed: Annotated[list[str], Key("unmissed")] = field(default_factory=list)
    # The load that first brought each of the batches.
    deliveries: Annotated[dict[str, int], Key("deliveries")] = field(default_factory=dict)
    # The columns that identify rows, and that hold values which were of another type.
    turned: Annotated[dict[str, FormerType], Key("turned")] = field(default_factory=dict)
    # The last plan to load it, in a run or by hand, and when that was.
    plan: Annotated[PlanId | None, Key("plan")] = None
    planned_at: Annotated[str | None, Key("planned_at")] = None
    # The plan before that one, which may be the same under another name or in another folder.
    former_plan: Annotated[PlanId | None, Key("former_plan")] = None


@dataclass(frozen=True)
class Position:
    """A row of `dw_watermarks`."""

    load_id: int
    watermark: str | None
    owner: Owner  # in the column `description`
    state: LoadState  # in the column `memory`


def read_position(ledger: Ledger, table: str) -> Position | None:
    """Return a table's position, or None if no load has left one."""
    return next(map(_position_in, ledger.rows(WATERMARKS, table_name=table)), None)


def read_positions(ledger: Ledger) -> dict[str, Position]:
    """Return every table's position, by the table's name."""
    return {row["table_name"]: _position_in(row) for row in ledger.rows(WATERMARKS)}


def _position_in(row: dict[str, Any]) -> Position:
    owner = from_json(Owner, understood(row["description"], FORMAT, row["table_name"]))
    state = from_json(LoadState, json.loads(row["memory"]))
    return Position(row["load_id"], row["watermark"], owner, state)


def move_position(ledger: Ledger, table: str, before: Position | None, after: Position) -> None:
    """Write a table's position, unless another load has done so since `before` was read."""
    values = {
        "load_id": after.load_id,
        "watermark": after.watermark,
        "description": json.dumps({"format": FORMAT, **to_json(after.owner)}),
        "memory": json.dumps(to_json(after.state)),
    }
    if before is None:
        ledger.insert(WATERMARKS, table_name=table, **values)
    elif not ledger.update(WATERMARKS, values, table_name=table, load_id=before.load_id):
        raise EngineError(f"{table} was loaded from another machine while this load ran. Run it again.")


def read_vanished_columns(session: Session) -> dict[str, dict[str, Staleness]]:
    """Return the stale columns of each table that has any. The database need not be a warehouse."""
    positions = _positions_in(session)
    if positions is None:
        return {}
    has_any = positions.c.memory.like('%"vanished": {"%')
    try:
        rows = session.fetch(sa.select(positions.c.table_name, positions.c.memory).where(has_any))
    except EngineError:  # this login may read some tables, but not the ledger
        return {}
    return {table: from_json(LoadState, json.loads(state)).vanished for table, state in rows}


def read_loaded_tables(session: Session) -> list[str]:
    """Return the tables that have a position. The database need not be a warehouse."""
    positions = _positions_in(session)
    return [] if positions is None else [name for (name,) in session.fetch(sa.select(positions.c.table_name))]


def _positions_in(session: Session) -> sa.FromClause | None:
    if WATERMARKS.name.name not in session.tables(None, views=False):
        return None
    return session.clause(WATERMARKS.name, WATERMARKS.columns)
