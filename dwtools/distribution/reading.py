"""Reading the datasets at one instant, and judging which of them may go out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import sqlalchemy as sa

from dwtools.core.errors import ConfigError, Error
from dwtools.core.names import CURSOR_NAME, KEY_PREFIX, find
from dwtools.dialects import TableName, Workspace
from dwtools.distribution.bindings import Survey
from dwtools.distribution.dataset import Dataset, Span, client_of
from dwtools.distribution.options import CLIENT_NAME, DELETED_NAME, DistributionOptions
from dwtools.tables import Database, DatabaseTable


def read_datasets(
    warehouse: Database,
    hub: Workspace,
    known: Mapping[str, TableName],
    chosen: Sequence[str],
    surveys: Sequence[Survey],
    options: DistributionOptions,
) -> tuple[list[Dataset], bool]:
    """Read the `chosen` datasets. Return them, and whether there are any clients at all.

    A dataset that must not go out gets a `problem`.
    """
    datasets = [Dataset(warehouse, known[name], hub) for name in chosen]
    is_known = True  # whether there are several clients
    with _read_at_one_instant(warehouse, datasets, lambda name: _span(name, surveys, options)) as frozen:
        clients = _clients_of(surveys, datasets)
        readable = [each for each in datasets if not each.problem]
        # A dataset that is neither per client nor shared may go out only if the warehouse has no second client.
        if any(not each.client and not find(each.name, options.shared) for each in readable):
            for name in sorted(known.keys() - {each.name for each in readable}):
                if len(clients) > 1:
                    break
                try:
                    clients |= _two_clients(DatabaseTable(frozen, known[name]), hub)
                except Error:
                    is_known = False
    for dataset in readable:
        dataset.problem = _refusal(dataset, surveys, options, len(clients) > 1, is_known)
    return datasets, bool(clients)


def _clients_of(surveys: Sequence[Survey], datasets: Sequence[Dataset]) -> set[str]:
    """Return the client ids that the workspaces have, or that the datasets' rows have."""
    clients = {each.recipient.client for each in surveys}
    for dataset in datasets:
        if dataset.owners:
            clients.update(dataset.owners.counts)
    return {client for client in clients if client is not None}


@contextmanager
def _read_at_one_instant(
    warehouse: Database, datasets: Sequence[Dataset], span_of: Callable[[str], Span | None]
) -> Iterator[Database]:
    """Read the datasets in one snapshot, and give the warehouse as it was then.

    An error may abort the snapshot's transaction, so the other datasets then start again in a new one.
    """
    pending = list(datasets)
    while True:
        with ExitStack() as held:
            frozen = warehouse
            with suppress(ConfigError):  # from an engine that has no snapshots
                if not warehouse.instant:
                    frozen = held.enter_context(warehouse.snapshot())
            for number, dataset in enumerate(pending):
                try:
                    dataset.read(frozen, span_of(dataset.name))
                except Error as error:
                    dataset.problem = f"{dataset.name} could not be read. {error}"
                    dataset.owners = None
                    pending = pending[number + 1 :] + pending[:number]  # any others that fail are met first
                    break
            else:
                yield frozen
                return


def _span(name: str, surveys: Sequence[Survey], options: DistributionOptions) -> Span | None:
    """Return the values of x__timestamp that some workspace needs, or None for all."""
    own = options.delivery(name)
    if own.interval or own.full or options.verify:
        return own.interval
    floors: list[Any] = []
    for each in surveys:
        recipient = each.recipient
        delivered = each.table_of(name)
        if delivered is None:
            if not recipient.problem and recipient.client and recipient.datasets is None:  # its first delivery
                return None
        elif delivered.position.watermark or delivered.position.state.rows:
            window = delivered.window(options.lookback)
            floors.append(window.floor if window else None)
    if None in floors or len({type(floor) for floor in floors}) != 1:
        return None
    return min(floors), None


def _two_clients(table: DatabaseTable, hub: Workspace) -> set[str]:
    """Return up to two of a table's client ids, which is enough to tell that there are several."""
    with table.open(hub) as reading, hub.sweeping():
        if not (name := find(CLIENT_NAME, reading.names)):
            return set()
        client = client_of(reading.stage({name: name}))
        return {found for (found,) in hub.fetch(sa.select(client).where(client.is_not(None)).distinct().limit(2))}


def _refusal(
    dataset: Dataset, surveys: Sequence[Survey], options: DistributionOptions, has_several: bool, is_known: bool
) -> str:
    """Return why a dataset must go nowhere, or "" if it may go out."""
    name = dataset.name
    is_shared = find(dataset.name, options.shared)
    if dataset.client and is_shared:
        return f"{name} is declared shared, but has {CLIENT_NAME}. Take it out of shared=, or drop that column."
    if not (dataset.client or is_shared):
        advice = "Add that column or, if every workspace may see all of it, name it in shared=."
        delivered = (each.table_of(name) for each in surveys)
        if any(each.binding.is_per_client for each in delivered if each):
            return f"{name} has lost its column {CLIENT_NAME}. {advice}"
        if has_several or not is_known:
            why = "there are several clients" if has_several else "a dataset that cannot be read may have other clients"
            return f"{name} has no column {CLIENT_NAME}, and {why}. {advice}"
    keyed = f"Give its key's columns names that start with {KEY_PREFIX}."
    if dataset.deleted and not dataset.key:
        return f"{name} has {DELETED_NAME}, but no key by which to find a deleted row. {keyed}"
    if find(name, options.interval) and not dataset.cursor:
        return f"{name} needs a key and {CURSOR_NAME} for an interval. Take it out of interval=."
    return ""
