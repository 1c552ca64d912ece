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
    """The `chosen` datasets, and whether there are any clients at all."""
    datasets = [Dataset(warehouse, known[name], hub) for name in chosen]
    clients = {each.recipient.client for each in surveys} - {None}
    with _reading(warehouse, datasets, lambda name: _span(name, surveys, options)) as frozen:
        clients |= {client for each in datasets if each.owners for client in each.owners.counts} - {None}
        is_known = True
        if any(not (each.problem or each.client or find(each.name, options.shared)) for each in datasets):
            for name in sorted(known.keys() - {each.name for each in datasets if not each.problem}):
                try:
                    clients |= _some_clients(DatabaseTable(frozen, known[name]), hub) if len(clients) < 2 else set()
                except Error:
                    is_known = False
    for dataset in datasets:
        dataset.problem = dataset.problem or _refusal(dataset, surveys, options, len(clients) > 1, is_known)
    return datasets, bool(clients)


@contextmanager
def _reading(
    warehouse: Database, datasets: Sequence[Dataset], span_of: Callable[[str], Span | None]
) -> Iterator[Database]:
    """Read them at one instant, and give the warehouse as it was then.

    An error may abort the snapshot's transaction, so the other datasets then start again in a new one.
    """
    pending = list(datasets)
    while True:
        with ExitStack() as held:
            frozen = warehouse
            with suppress(ConfigError):  # from an engine that has no snapshots
                frozen = warehouse if warehouse.instant else held.enter_context(warehouse.snapshot())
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
    """The values of x__timestamp that some workspace needs, or None for all."""
    own = options.delivery(name)
    if own.interval or own.full or options.verify:
        return own.interval
    floors: list[Any] = []
    for each in surveys:
        recipient = each.recipient
        bound = each.tables.get(name.casefold())
        if bound and (bound.position.watermark or bound.position.state.rows):
            floors.append((window := bound.window(options.lookback)) and window.floor)
        elif not (bound or recipient.problem) and recipient.client and recipient.datasets is None:
            return None
    return None if None in floors or len(set(map(type, floors))) != 1 else (min(floors), None)


def _some_clients(table: DatabaseTable, hub: Workspace) -> set[str]:
    with table.open(hub) as reading, hub.sweeping():
        if not (name := find(CLIENT_NAME, reading.names)):
            return set()
        client = client_of(reading.stage({name: name}))
        return {found for (found,) in hub.fetch(sa.select(client).where(client.is_not(None)).distinct().limit(2))}


def _refusal(
    dataset: Dataset, surveys: Sequence[Survey], options: DistributionOptions, has_several: bool, is_known: bool
) -> str:
    name = dataset.name
    is_shared = find(dataset.name, options.shared)
    if dataset.client and is_shared:
        return f"{name} is declared shared, but has {CLIENT_NAME}. Take it out of shared=, or drop that column."
    if not (dataset.client or is_shared):
        mend = "Add that column or, if every workspace may see all of it, name it in shared=."
        bound = (each.tables.get(name.casefold()) for each in surveys)
        if any(each.binding.is_per_client for each in bound if each):
            return f"{name} has lost its column {CLIENT_NAME}. {mend}"
        if has_several or not is_known:
            why = "there are several clients" if has_several else "a dataset that cannot be read may have other clients"
            return f"{name} has no column {CLIENT_NAME}, and {why}. {mend}"
    keyed = f"Give its key's columns names that start with {KEY_PREFIX}."
    if dataset.deleted and not dataset.key:
        return f"{name} has {DELETED_NAME}, but no key by which to find a deleted row. {keyed}"
    if find(name, options.interval) and not dataset.cursor:
        return f"{name} needs a key and {CURSOR_NAME} for an interval. Take it out of interval=."
    return ""
