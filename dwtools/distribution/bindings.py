"""What each workspace's ledger says of the tables that were delivered to it."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Annotated

from dwtools.capture.cursor import to_point
from dwtools.capture.window import Window, from_watermark
from dwtools.core.errors import Error, TransientError
from dwtools.core.stored_json import Key, from_json
from dwtools.dialects import LockTimeoutError, TableName
from dwtools.distribution.options import DeliveryOptions
from dwtools.distribution.recipients import Recipient
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.positions import HOME, Position, read_position
from dwtools.ledger.schema import WATERMARKS
from dwtools.tables import Database
from dwtools.tables.log import digest


@dataclass(frozen=True)
class Binding:
    """Whose rows a delivered table holds. It is stored as JSON, in the memory of the table's position."""

    workspace: Annotated[str, Key("workspace")]
    schema: Annotated[str | None, Key("schema")]
    dataset: Annotated[str, Key("dataset")]
    client: Annotated[str | None, Key("client")]
    is_per_client: Annotated[bool, Key("is_per_client")]
    is_shared: Annotated[bool, Key("is_shared")]
    origin: Annotated[list[str], Key("origin")]  # digests, any of which tells that a dataset is the same one
    read_at: Annotated[str, Key("read_at")]
    held: Annotated[int, Key("held")] = 0

    def is_from(self, origin: Iterable[str]) -> bool:
        return bool(set(origin) & set(self.origin))


@dataclass(frozen=True)
class DeliveredTable:
    """A table that has been delivered to a workspace."""

    table: str  # as its ledger spells it
    binding: Binding
    position: Position

    def window(self, lookback: timedelta | Decimal | None) -> Window | None:
        """Return the rows that an upsert must read, or None for all of them."""
        if self.position.watermark is None or self.binding.held:
            return None
        read_at = datetime.fromisoformat(self.binding.read_at)
        return from_watermark(to_point(self.position.watermark), lookback, read_at, [], self.binding.dataset)


@dataclass(frozen=True)
class Survey:
    """What was found in a workspace before anything is delivered to it."""

    recipient: Recipient
    tables: dict[str, DeliveredTable]  # by dataset, in lower case
    is_busy: bool = False  # its problem may pass

    @property
    def may_be_served(self) -> bool:
        return self.is_busy or not self.recipient.problem

    def table_of(self, dataset: str) -> DeliveredTable | None:
        return self.tables.get(dataset.casefold())


def origin_of(warehouse: Database, dataset: TableName, recipient: Recipient) -> list[str]:
    """Return a digest for each way of saying where a dataset is. Two origins are the same if they share one."""
    there = warehouse.address
    here = recipient.database.address
    places = [there.place]
    if there.place == here.place:
        places.append(HOME)
    if there.path and here.path and there.path.anchor == here.path.anchor:  # so the project can be moved
        places.append(os.path.relpath(there.path, here.path.parent))
    return [digest(place, str(dataset).casefold())[:16] for place in places]


def is_busy(error: BaseException) -> bool:
    return isinstance(error, TransientError | LockTimeoutError)


def survey_workspaces(recipients: Iterable[Recipient]) -> list[Survey]:
    """Read what has been delivered to each workspace. Each database is asked once, however many workspaces it has."""
    by_login: dict[str, tuple[str | None, list[DeliveredTable]] | Error] = {}
    surveys = []
    for recipient in recipients:
        if recipient.problem:
            surveys.append(Survey(recipient, {}))
            continue
        login = recipient.database.address.url.render_as_string()
        if login not in by_login:
            try:
                by_login[login] = _read_ledger(recipient.database)
            except Error as error:
                by_login[login] = error
        found = by_login[login]
        if isinstance(found, Error):
            can_wait = is_busy(found) and recipient.database.address.path is not None
            surveys.append(Survey(replace(recipient, problem=str(found)), {}, can_wait))
            continue
        default, tables = found
        schema = None if _is_same(recipient.schema, default) else recipient.schema
        own = {each.binding.dataset.casefold(): each for each in tables if _is_same(each.binding.schema, schema)}
        surveys.append(Survey(replace(recipient, schema=schema, default_schema=default), own))
    return surveys


def _is_same(schema: str | None, other: str | None) -> bool:
    return (schema or "").casefold() == (other or "").casefold()


def _read_ledger(database: Database) -> tuple[str | None, list[DeliveredTable]]:
    """Return a database's default schema, and the tables that have been delivered to any of its schemas."""
    with database.session() as session:
        path = database.address.path
        is_new = path is not None and not path.exists()
        ledger = Ledger.open(session)
        if is_new:
            return None, []
        tables = []
        for name in [row["table_name"] for row in ledger.rows(WATERMARKS)]:
            position = read_position(ledger, name)
            if position and position.owner.kind == DeliveryOptions.function:
                tables.append(DeliveredTable(name, from_json(Binding, position.state.planner_state), position))
        return session.default_schema(), tables
