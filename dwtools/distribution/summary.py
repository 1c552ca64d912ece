"""Building a distribution's result, which keeps none of the rows, from what was read and delivered."""

from collections.abc import Iterator, Sequence

from dwtools.core.names import CURSOR_NAME, KEY_PREFIX, find
from dwtools.distribution.bindings import Survey
from dwtools.distribution.dataset import Dataset
from dwtools.distribution.deliver import Distributor
from dwtools.distribution.options import CLIENT_NAME, model_of
from dwtools.distribution.recipients import Recipient
from dwtools.distribution.result import DatasetFacts, Delivery, Distribution, listed
from dwtools.distribution.unserved import Unserved, describe_forgotten


def summarise(
    distributor: Distributor,
    surveys: Sequence[Survey],
    deliveries: Sequence[Delivery],
    unserved: Unserved,
    notes: Sequence[str],
    seconds: float,
) -> Distribution:
    recipients = [each.recipient for each in surveys]
    attention = []
    for dataset in distributor.datasets:
        if dataset.owners and not dataset.problem:
            forgotten = unserved.forgotten(dataset.owners.counts, recipients)
            attention += describe_forgotten(dataset.name, forgotten, dataset.sensitive)
    return Distribution(
        distributor.warehouse.label,
        tuple(each.name for each in recipients),
        {dataset.name: _facts(distributor, dataset, recipients) for dataset in distributor.datasets},
        tuple(deliveries),
        (*notes, *_notes(distributor, recipients)),
        distributor.options.dry_run,
        seconds,
        tuple(attention),
    )


def _facts(distributor: Distributor, dataset: Dataset, recipients: Sequence[Recipient]) -> DatasetFacts:
    counts = dataset.owners.counts if dataset.owners else {}
    takers = {each.client for each in recipients if each.takes(dataset.name)}
    return DatasetFacts(
        name=dataset.name,
        mode=dataset.mode,
        audience=_audience(distributor, dataset),
        model=model_of(dataset.names, dataset.key),
        rows=dataset.rows,
        no_client=counts.get(None, 0),
        no_workspace=sum(count for client, count in counts.items() if client is not None and client not in takers),
        problem=dataset.problem,
    )


def _audience(distributor: Distributor, dataset: Dataset) -> str:
    if dataset.client:
        return "per client"
    return "shared" if distributor.is_shared(dataset) else "one client"


def _notes(distributor: Distributor, recipients: Sequence[Recipient]) -> Iterator[str]:
    """Yield notes on what may be a mistake in the datasets or in the list of workspaces."""
    datasets = [each for each in distributor.datasets if not each.problem]
    if names := _without_rows(recipients, datasets):
        yield f"No row has the client id of {listed(names)}. Ids are compared exactly with {CLIENT_NAME}."
    if names := [each.name for each in datasets if not each.key and find(CURSOR_NAME, each.names)]:
        yield f"Rewritten in full, although it has {CURSOR_NAME}, for lack of a {KEY_PREFIX} key: {listed(names)}."
    names = [each.name for each in datasets if _audience(distributor, each) == "one client"]
    if names and any(each.client is None for each in recipients):
        yield f"Not declared shared, and so not delivered to a workspace without a client id: {listed(names)}."


def _without_rows(recipients: Sequence[Recipient], datasets: Sequence[Dataset]) -> list[str]:
    """Return the workspaces whose client id is in none of the datasets that have client ids."""
    counts = [dataset.owners.counts for dataset in datasets if dataset.owners]
    if not counts:
        return []
    return [each.name for each in recipients if each.client and not any(each.client in own for own in counts)]
