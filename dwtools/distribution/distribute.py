"""`dw.distribute`: survey the workspaces, read the datasets once, and serve each workspace in turn."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from datetime import timedelta
from typing import Any

from dwtools.core import journal, lock_names
from dwtools.core.errors import Error
from dwtools.core.progress import say
from dwtools.dialects import TableName, Workspace
from dwtools.distribution.abandoned import describe_abandoned
from dwtools.distribution.bindings import Survey, survey_workspaces
from dwtools.distribution.deliver import Distributor
from dwtools.distribution.options import DistributionOptions, list_datasets, resolve_datasets
from dwtools.distribution.reading import read_datasets
from dwtools.distribution.recipients import Recipient, open_warehouse, read_recipients, refuse_overlaps
from dwtools.distribution.result import Delivery, Distribution
from dwtools.distribution.summary import summarise
from dwtools.distribution.unserved import Unserved, refuse_misread_ids
from dwtools.tables import Database
from dwtools.tables.log import event

_FIRST_WAIT = 0.2  # seconds that a busy workspace may take before it is put at the end of the queue
_PROGRESS_EVERY = 10.0  # seconds


def distribute(
    warehouse: Database | str | os.PathLike[str],
    workspaces: Mapping[Any, Any] | Sequence[Any],
    *,
    prefix: str = "out_",
    datasets: str | Sequence[str] | None = None,
    shared: str | Sequence[str] | None = None,
    unserved: bool | str | int | Sequence[Any] | None = None,
    full: bool | str | Sequence[str] | None = None,
    interval: Mapping[str, tuple[Any, Any]] | tuple[Any, Any] | None = None,
    lookback: timedelta | str | float | None = None,
    verify: bool = True,
    max_delete: float = 0.5,
    adopt: bool = False,
    dry_run: bool = False,
    wait: float = 120,
) -> Distribution:
    """Deliver the warehouse's output datasets to workspaces, each of which gets only its own client's rows.

    Args:
        warehouse: A database, or its connection's name.
        workspaces: Each connection, database file, "schema." or "connection:schema.", with its client id or None.
        prefix: What the names of the datasets start with.
        datasets: Deliver only these.
        shared: The datasets without `x__client_id` that every workspace may have.
        unserved: The ids of the clients that are to get nothing, with None for rows without one. True for any.
        full: The datasets to load in full, or True for all.
        interval: The start and the end of the `x__timestamp` values to deliver again, or such a pair for some datasets.
        lookback: How far before each last timestamp to start, as for `dw.load`.
        verify: Read all rows, and repair what their timestamps do not show. False reads from the last timestamps on.
        max_delete: The largest fraction of a workspace's table that may be deleted. Rows that change client always go.
        adopt: Take over tables, and workspaces, that were filled by something else.
        dry_run: Report what would change, and write nothing.
        wait: How many seconds in all to wait for busy workspaces, once the others have been served.
    """
    started = time.monotonic()
    is_one_interval = isinstance(interval, tuple | list)
    given: dict[str, Any] = {
        "prefix": prefix,
        "datasets": datasets,
        "shared": shared,
        "full": full,
        "interval": None if is_one_interval else interval,
        "lookback": lookback,
        "verify": verify,
        "max_delete": max_delete,
        "adopt": adopt,
        "dry_run": dry_run,
        "wait": wait,
    }
    options = DistributionOptions.check("dw.distribute", {n: value for n, value in given.items() if value is not None})
    left_out = Unserved.read(unserved)
    source = open_warehouse(warehouse)
    recipients = [each.waiting(min(options.wait, _FIRST_WAIT)) for each in read_recipients(source, workspaces)]
    with source.session() as session:
        known = list_datasets(session, options.prefix)
        default = session.default_schema()
    if is_one_interval:
        options = options.model_copy(update={"interval": dict.fromkeys(options.datasets or known, interval)})
    result = _run(source, default, known, recipients, options, left_out, started)
    _write_to_journal(result)
    return result


def _run(
    source: Database,
    default_schema: str | None,
    known: Mapping[str, TableName],
    recipients: Sequence[Recipient],
    options: DistributionOptions,
    unserved: Unserved,
    started: float,
) -> Distribution:
    """Run a distribution's steps in order. `known` has all the warehouse's datasets."""
    chosen = _choose_datasets(options, recipients, list(known))
    output_stage = _output_stage(source, default_schema, known)

    # Were runs to overlap, the one that read first could bring back a row that the other has withdrawn.
    with (
        source.session() as session,
        nullcontext() if options.dry_run else session.lock(lock_names.DISTRIBUTION),
        closing(Workspace.in_memory()) as hub,
    ):
        surveys = survey_workspaces(recipients)
        refuse_overlaps(output_stage, (each.recipient for each in surveys if each.may_be_served))
        datasets, has_clients = read_datasets(source, hub, known, chosen, surveys, options)
        for dataset in datasets:
            if dataset.owners:
                refuse_misread_ids(unserved.forgotten(dataset.owners.counts, recipients), recipients)
        distributor = Distributor(source, datasets, options, has_clients)

        journal.write("marts", labels=[e.database.label for e in recipients if e.database.label != source.label])
        journal.write("distributing")
        notes = []
        if not options.dry_run:
            notes += _record_start(distributor, surveys)
        deliveries = _serve_all(distributor, surveys)
        if not options.dry_run:
            notes += _record_end(distributor, deliveries)

        result = summarise(distributor, surveys, deliveries, unserved, notes, time.monotonic() - started)
        abandoned = describe_abandoned(source, options.prefix, known, surveys)
        return replace(result, attention=(*result.attention, *abandoned))


def _choose_datasets(options: DistributionOptions, recipients: Sequence[Recipient], known: list[str]) -> list[str]:
    """Return the datasets to deliver. A misspelt name or a bad option is refused here, before anything is written."""
    resolve_datasets("shared", options.shared, known)
    for recipient in recipients:
        resolve_datasets(f"{recipient.name}'s datasets", recipient.datasets or (), known)
    chosen = known
    if options.datasets is not None:
        chosen = list(dict.fromkeys(resolve_datasets("datasets", options.datasets, known)))
    if not isinstance(options.full, bool):
        resolve_datasets("full", options.full, chosen)
    resolve_datasets("interval", options.interval, chosen)
    for name in chosen:
        options.delivery(name)
    return chosen


def _output_stage(source: Database, default_schema: str | None, known: Mapping[str, TableName]) -> Recipient:
    """Return the schema that the datasets are in, in the form of a workspace, so that the two can be compared."""
    schema = next(iter(known.values())).schema
    if schema == default_schema:
        schema = None
    return Recipient(source.label, source, schema, None, default_schema=default_schema)


def _serve_all(distributor: Distributor, surveys: Sequence[Survey]) -> list[Delivery]:
    """Serve the workspaces that are free, and then wait for those that were busy."""
    served: dict[str, list[Delivery]] = {}
    reported_at = time.monotonic()
    for number, each in enumerate(surveys):
        if time.monotonic() - reported_at > _PROGRESS_EVERY:
            say(f"Distributing: {number} of {len(surveys)} workspaces so far")
            reported_at = time.monotonic()
        served[each.recipient.name] = [] if each.is_busy else distributor.serve(each)
    deadline = time.monotonic() + distributor.options.wait
    for each in surveys:
        first_try = served[each.recipient.name]
        if each.is_busy or any(delivery.is_busy for delivery in first_try):
            served[each.recipient.name] = _serve_again(distributor, each.recipient, first_try, deadline)
    return [delivery for deliveries in served.values() for delivery in deliveries]


def _serve_again(
    distributor: Distributor, recipient: Recipient, first_try: Sequence[Delivery], deadline: float
) -> list[Delivery]:
    """Wait for a busy workspace, and deliver what the first try did not. Return the deliveries of both tries."""
    seconds_left = round(max(deadline - time.monotonic(), 0), 1)
    (survey,) = survey_workspaces([replace(recipient, problem="").waiting(seconds_left)])
    done = [delivery for delivery in first_try if not delivery.is_busy]
    withdrawn = {delivery.dataset: delivery.withdrawn for delivery in first_try}
    second_try = distributor.serve(survey, [delivery.dataset for delivery in done])
    return done + [replace(each, withdrawn=each.withdrawn + withdrawn.get(each.dataset, 0)) for each in second_try]


def _record_start(distributor: Distributor, surveys: Sequence[Survey]) -> list[str]:
    """Write to the warehouse what must survive a kill: who has which key, and where rows are about to go.

    Return notes on what could not be written.
    """
    notes = []
    recipients = [each.recipient for each in surveys if each.may_be_served]
    for dataset in distributor.datasets:
        try:
            if dataset.owners:
                dataset.owners.write_shared_keys(distributor.warehouse)
        except Error as error:
            notes.append(
                f"The keys that clients share in {dataset.name} could not be recorded, so a later delete of one may "
                f"pass for a change of client, and go unguarded. {error}"
            )
        if names := [each.name for each in recipients if distributor.is_for(each, dataset)]:
            distributor.warehouse.log(event("export", str(dataset.relation), stage="begun", workspaces=names))
    return notes


def _record_end(distributor: Distributor, deliveries: Sequence[Delivery]) -> list[str]:
    """Log how many rows went to each workspace. Return notes on what could not be logged."""
    notes = []
    for dataset in distributor.datasets:
        own = [delivery for delivery in deliveries if delivery.dataset == dataset.name]
        written = {each.workspace: each.load.inserted + each.load.updated for each in own if each.load}
        failed = [each.workspace for each in own if each.problem] or None
        entry = event("export", str(dataset.relation), stage="ended", rows=written, failed=failed)
        if own and not distributor.warehouse.log(entry):
            notes.append(f"The export of {dataset.name} could not be written to the warehouse's log.")
    return notes


def _write_to_journal(result: Distribution) -> None:
    text = str(result)
    if result.attention:
        text += ". " + " ".join(result.attention)
    journal.write("distributed", ok=result.ok, text=text.removesuffix("."), failures=result.failures)
