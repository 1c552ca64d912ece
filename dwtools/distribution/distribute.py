"""`dw.distribute`."""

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
from dwtools.dialects import Workspace
from dwtools.distribution.abandoned import describe_abandoned
from dwtools.distribution.bindings import Survey, survey
from dwtools.distribution.deliver import Serving
from dwtools.distribution.options import DistributionOptions, list_datasets, named
from dwtools.distribution.reading import read_datasets
from dwtools.distribution.recipients import Recipient, open_warehouse, read_recipients, refuse_overlaps
from dwtools.distribution.result import Delivery, Distribution
from dwtools.distribution.summary import summarise
from dwtools.distribution.unserved import Unserved, refuse_misread_ids
from dwtools.tables import Database
from dwtools.tables.log import event

_GLANCE = 0.2  # seconds that a busy workspace may take before it is put at the end of the queue
_TELL_EVERY = 10.0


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
    given: dict[str, Any] = {"prefix": prefix, "datasets": datasets, "shared": shared, "full": full}
    is_for_all = isinstance(interval, tuple | list)
    given |= {"interval": None if is_for_all else interval, "lookback": lookback, "verify": verify}
    given |= {"max_delete": max_delete, "adopt": adopt, "dry_run": dry_run, "wait": wait}
    options = DistributionOptions.check("dw.distribute", {n: value for n, value in given.items() if value is not None})
    left_out = Unserved.read(unserved)
    source = open_warehouse(warehouse)
    recipients = [each.waiting(min(options.wait, _GLANCE)) for each in read_recipients(source, workspaces)]
    with source.session() as session:
        known = list_datasets(session, options.prefix)
        default = session.default_schema()
    if is_for_all:
        options = options.model_copy(update={"interval": dict.fromkeys(options.datasets or known, interval)})
    chosen = _chosen(options, recipients, list(known))
    schema = next(iter(known.values())).schema
    stage = Recipient(source.label, source, None if schema == default else schema, None, default_schema=default)

    # Were runs to overlap, the one that read first could bring back a row that the other has withdrawn.
    with (
        source.session() as session,
        nullcontext() if options.dry_run else session.lock(lock_names.DISTRIBUTION),
        closing(Workspace.in_memory()) as hub,
    ):
        surveys = survey(recipients)
        refuse_overlaps(stage, (each.recipient for each in surveys if each.is_busy or not each.recipient.problem))
        read, has_clients = read_datasets(source, hub, known, chosen, surveys, options)
        for owners in filter(None, (dataset.owners for dataset in read)):
            refuse_misread_ids(left_out.forgotten(owners.counts, recipients), recipients)
        serving = Serving(source, read, options, has_clients)
        journal.write("marts", labels=[e.database.label for e in recipients if e.database.label != source.label])
        journal.write("distributing")
        notes = [] if options.dry_run else _before(serving, surveys)
        deliveries = _serve_all(serving, surveys)
        notes += [] if options.dry_run else _after(serving, deliveries)
        result = summarise(serving, surveys, deliveries, left_out, notes, time.monotonic() - started)
        abandoned = describe_abandoned(source, options.prefix, known, surveys)
        result = replace(result, attention=(*result.attention, *abandoned))
    text = ". ".join([str(result), " ".join(result.attention)]) if result.attention else str(result)
    journal.write("distributed", ok=result.ok, text=text.removesuffix("."), failures=result.failures)
    return result


def _chosen(options: DistributionOptions, recipients: Sequence[Recipient], known: list[str]) -> list[str]:
    """A misspelt name is refused before anything is written."""
    named("shared", options.shared, known)
    for recipient in recipients:
        named(f"{recipient.name}'s datasets", recipient.datasets or (), known)
    chosen = known if options.datasets is None else list(dict.fromkeys(named("datasets", options.datasets, known)))
    named("full", () if isinstance(options.full, bool) else options.full, chosen)
    named("interval", options.interval, chosen)
    for name in chosen:
        options.delivery(name)
    return chosen


def _serve_all(serving: Serving, surveys: Sequence[Survey]) -> list[Delivery]:
    served: dict[str, list[Delivery]] = {}
    told = time.monotonic()
    for number, each in enumerate(surveys):
        if time.monotonic() - told > _TELL_EVERY:
            say(f"Distributing: {number} of {len(surveys)} workspaces so far")
            told = time.monotonic()
        served[each.recipient.name] = [] if each.is_busy else serving.serve(each)
    deadline = time.monotonic() + serving.options.wait
    for each in surveys:
        first = served[each.recipient.name]
        if each.is_busy or any(delivery.is_busy for delivery in first):
            left = round(max(deadline - time.monotonic(), 0), 1)
            (again,) = survey([replace(each.recipient, problem="").waiting(left)])
            done = [delivery for delivery in first if not delivery.is_busy]
            before = {delivery.dataset: delivery.withdrawn for delivery in first}
            more = serving.serve(again, [delivery.dataset for delivery in done])
            served[each.recipient.name] = done + [
                replace(d, withdrawn=d.withdrawn + before.get(d.dataset, 0)) for d in more
            ]
    return [delivery for deliveries in served.values() for delivery in deliveries]


def _before(serving: Serving, surveys: Sequence[Survey]) -> list[str]:
    """Write to the warehouse what must survive a kill: who has which key, and where rows are about to go."""
    notes = []
    recipients = [each.recipient for each in surveys if each.is_busy or not each.recipient.problem]
    for dataset in serving.datasets:
        try:
            if dataset.owners:
                dataset.owners.remember(serving.warehouse)
        except Error as error:
            notes.append(
                f"The keys that clients share in {dataset.name} could not be recorded, so a later delete of one may "
                f"pass for a change of client, and go unguarded. {error}"
            )
        if names := [each.name for each in recipients if serving.is_for(each, dataset)]:
            serving.warehouse.log(event("export", str(dataset.relation), stage="begun", workspaces=names))
    return notes


def _after(serving: Serving, deliveries: Sequence[Delivery]) -> list[str]:
    notes = []
    for dataset in serving.datasets:
        own = [delivery for delivery in deliveries if delivery.dataset == dataset.name]
        written = {each.workspace: each.load.inserted + each.load.updated for each in own if each.load}
        failed = [each.workspace for each in own if each.problem] or None
        entry = event("export", str(dataset.relation), stage="ended", rows=written, failed=failed)
        if own and not serving.warehouse.log(entry):
            notes.append(f"The export of {dataset.name} could not be written to the warehouse's log.")
    return notes
