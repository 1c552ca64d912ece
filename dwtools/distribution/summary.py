"""From what was read and delivered to a result, which keeps none of the rows."""

from collections.abc import Sequence

from dwtools.core.names import CURSOR_NAME, KEY_PREFIX, find
from dwtools.distribution.bindings import Survey
from dwtools.distribution.dataset import Dataset
from dwtools.distribution.deliver import Serving
from dwtools.distribution.options import CLIENT_NAME, model_of
from dwtools.distribution.recipients import Recipient
from dwtools.distribution.result import DatasetFacts, Delivery, Distribution, listed
from dwtools.distribution.unserved import Unserved, describe_forgotten


def summarise(
    serving: Serving,
    surveys: Sequence[Survey],
    deliveries: Sequence[Delivery],
    unserved: Unserved,
    notes: Sequence[str],
    seconds: float,
) -> Distribution:
    recipients = [each.recipient for each in surveys]
    attention = []
    for dataset in serving.datasets:
        if dataset.owners and not dataset.problem:
            forgotten = unserved.forgotten(dataset.owners.counts, recipients)
            attention += describe_forgotten(dataset.name, forgotten, dataset.sensitive)
    return Distribution(
        serving.warehouse.label,
        tuple(each.name for each in recipients),
        {dataset.name: _facts(serving, dataset, recipients) for dataset in serving.datasets},
        tuple(deliveries),
        (*notes, *_notes(serving, surveys)),
        serving.options.dry_run,
        seconds,
        tuple(attention),
    )


def _facts(serving: Serving, dataset: Dataset, recipients: Sequence[Recipient]) -> DatasetFacts:
    counts = dataset.owners.counts if dataset.owners else {}
    takers = {each.client for each in recipients if each.datasets is None or find(dataset.name, each.datasets)}
    return DatasetFacts(
        dataset.name,
        dataset.mode,
        "per client" if dataset.client else "shared" if serving.is_anyones(dataset) else "one client",
        model_of(dataset.names, dataset.key),
        dataset.rows,
        counts.get(None, 0),
        sum(count for client, count in counts.items() if client is not None and client not in takers),
        dataset.problem,
    )


def _notes(serving: Serving, surveys: Sequence[Survey]) -> list[str]:
    datasets = [each for each in serving.datasets if not each.problem]
    recipients = [s.recipient for s in surveys]
    clients = [dataset.owners.counts for dataset in datasets if dataset.owners]
    notes = {
        f"No row has the client id of {{}}. Ids are compared exactly with {CLIENT_NAME}.": [
            each.name for each in recipients if each.client and clients and not any(each.client in c for c in clients)
        ],
        f"Rewritten in full, although it has {CURSOR_NAME}, for lack of a {KEY_PREFIX} key: {{}}.": [
            each.name for each in datasets if not each.key and find(CURSOR_NAME, each.names)
        ],
        "Not declared shared, and so not delivered to a workspace without a client id: {}.": [
            each.name
            for each in datasets
            if not (each.client or serving.is_anyones(each)) and any(r.client is None for r in recipients)
        ],
    }
    return [note.format(listed(names)) for note, names in notes.items() if names]
