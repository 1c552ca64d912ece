"""The workspaces that datasets go to: how they are spelled, and that no two are one place."""

import numbers
import os
import uuid
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

from dwtools.config.connections import refuse_shared
from dwtools.config.options import Names, Options
from dwtools.config.project import project_root
from dwtools.core.address import hide_passwords
from dwtools.core.errors import ConfigError, Error
from dwtools.core.names import find
from dwtools.dialects import TableName
from dwtools.tables import Database, DatabaseTable, connect
from dwtools.tables.database import as_database

_THIS_MACHINE = ("127.0.0.1", "::1")


@dataclass(frozen=True)
class Recipient:
    """A client's workspace. It is not called so here, since `Workspace` is the DuckDB in which a load works."""

    name: str
    database: Database
    schema: str | None  # None for the database's default one, which has its ledger too
    client: str | None
    datasets: tuple[str, ...] | None = None  # if it does not take them all
    problem: str = ""  # why it cannot be used
    default_schema: str | None = None
    is_numbered: bool = False  # its client id was given as a number

    def takes(self, dataset: str) -> bool:
        return self.datasets is None or bool(find(dataset, self.datasets))

    def name_of(self, dataset: str) -> TableName:
        return TableName(dataset, self.schema)

    def table(self, dataset: str) -> DatabaseTable:
        return DatabaseTable(self.database, self.name_of(dataset))

    def waiting(self, seconds: float) -> "Recipient":
        """Return this workspace with a limit on how long to wait for its locks."""
        return replace(self, database=Database(self.database.address, seconds))


class _Terms(Options):
    client: Any = None
    datasets: Names | None = None


def open_warehouse(given: Database | str | os.PathLike[str]) -> Database:
    if not isinstance(given, Database | str | os.PathLike):
        raise ConfigError('The warehouse must be a database, such as dw.connect("warehouse.duckdb"), or its name.')
    warehouse = as_database(given, folder=project_root())
    warehouse.must_exist()
    return warehouse


def read_recipients(warehouse: Database, given: Any) -> list[Recipient]:
    """Return the workspaces that `workspaces=` names.

    It maps each to its client id, or to its `client` and `datasets`. A list has no client ids.
    """
    if isinstance(given, str | os.PathLike | Database):
        given = [given]
    if not given or not isinstance(given, Mapping | list | tuple):
        raise ConfigError(
            'Name the workspaces, each with its client id, as in workspaces={"north": 1, "south.": 2}.',
            option="workspaces",
        )
    pairs = given.items() if isinstance(given, Mapping) else ((place, None) for place in given)
    found: list[Recipient] = []
    for place, terms in pairs:
        recipient = _place(warehouse, place)
        if isinstance(place, Database) and any(other.name == recipient.name for other in found):
            recipient = replace(recipient, name=place.address.place)  # files may be called alike
        subject = f"The workspace {recipient.name}"
        own = _Terms.check(subject, terms if isinstance(terms, Mapping) else {"client": terms})
        if not is_client_id(own.client) or own.client == "":
            raise ConfigError(f"{subject} needs a client id that is text or an integer. Put it in quotes.")
        client = None if own.client is None else str(own.client)
        is_numbered = isinstance(own.client, int)
        found.append(replace(recipient, client=client, datasets=own.datasets, is_numbered=is_numbered))
    return found


def is_client_id(given: Any) -> bool:
    return isinstance(given, str | numbers.Integral | uuid.UUID | None) and not isinstance(given, bool)


def _place(warehouse: Database, place: Any) -> Recipient:
    """Return a workspace that is spelled as a mart is: a connection or a file, `schema.`, or `connection:schema.`."""
    if isinstance(place, Database):
        return Recipient(place.label, place, None, None)
    if not isinstance(place, str | os.PathLike) or not (spelled := os.fspath(place)).strip(" .:"):
        raise ConfigError("A workspace is a connection, a database file, 'schema.' or 'connection:schema.'.")
    connection = spelled
    schema = ""
    if spelled.endswith("."):
        connection, _, schema = spelled[:-1].rpartition(":")
    if not connection:
        return Recipient(spelled, warehouse, schema, None)
    refuse_shared(connection)
    try:
        address = connect(connection, folder=project_root()).address
    except ConfigError as error:
        if "://" in connection or "@" in connection or hide_passwords(spelled) != spelled:  # which cannot be shown
            raise ConfigError("A workspace's URL cannot be read. Name it in params/connections.yml.") from None
        return Recipient(spelled, warehouse, None, None, problem=str(error))
    label = address.label if "://" in connection else connection
    name = f"{label}:{schema}." if schema else label
    return Recipient(name, Database(replace(address, label=label)), schema or None, None)


def refuse_overlaps(stage: Recipient, recipients: Iterable[Recipient]) -> None:
    """Refuse a workspace that is another, holds another's ledger, or is the `stage` that the datasets are in."""
    others = list(recipients)
    ledger = replace(stage, schema=None)
    homes = _homes([each.database for each in (stage, *others)])
    ours = {place for each in (stage, ledger) for place in _places(each, homes)}
    taken: dict[Any, Recipient] = {}
    for each in others:
        for place in _places(each, homes):
            if place in ours:
                raise ConfigError(
                    f"The workspace {each.name} is where {stage.name} keeps its datasets or its ledger. "
                    "Give it a schema or a database of its own."
                )
            if (first := taken.setdefault(place, each)) is not each:
                raise ConfigError(f"The workspaces {first.name} and {each.name} are one place. Give each its own.")
    for each in others:
        if each.schema and (whole := taken.get((homes[each.database.address.place], None))):
            raise ConfigError(
                f"The workspace {each.name} is inside {whole.name}, which would get its ledger and held rows. "
                f"Make {whole.name} a schema too, or give each its own database."
            )


def _places(recipient: Recipient, homes: Mapping[str, Any]) -> list[Any]:
    """Return values that are equal for two workspaces only if they are one place."""
    address = recipient.database.address
    schema = recipient.schema and recipient.schema.casefold()
    found: list[Any] = [(homes[address.place], schema)]
    if not address.path and recipient.default_schema and recipient.default_schema == address.url.database:
        host = address.url.host
        host = "localhost" if host is None or host in _THIS_MACHINE else host.casefold()
        # Here a schema is a database, which a connection may name too.
        server = (host, address.url.port, address.url.query.get("unix_socket"))
        found.append((*server, schema or recipient.default_schema.casefold()))
    return found


def _homes(databases: Sequence[Database]) -> dict[str, Any]:
    """Return for each address something that is equal only for the same database, however that is reached."""
    homes: dict[str, Any] = {}
    by_name: dict[Any, list[Database]] = defaultdict(list)
    for database in databases:
        address = database.address
        if address.place in homes:
            continue
        homes[address.place] = address.place
        if not address.path:
            by_name[address.url.database].append(database)
        else:
            with suppress(OSError):
                file = address.path.stat()
                homes[address.place] = (file.st_dev, file.st_ino or address.place)
    for group in by_name.values():
        if len(group) > 1:
            homes |= _aliases(group)
    return homes


def _aliases(group: Iterable[Database]) -> dict[str, str]:
    """Return the addresses that reach the same database as an earlier one, each with that one.

    A host has many names. But a lock that is taken under one of them is seen under the others.
    """
    token = uuid.uuid4().hex
    found = {}
    seen = list[str]()
    with ExitStack() as held:
        for database in group:
            with suppress(Error):  # its delivery will fail, and say why
                session = held.enter_context(database.session())
                place = database.address.place
                if session.server_locks and session.is_locked(token):
                    found[place] = next(first for first in seen if session.is_locked(f"{token} {first}"))
                elif session.server_locks:
                    held.enter_context(session.lock(token))
                    held.enter_context(session.lock(f"{token} {place}"))
                    seen.append(place)
    return found
