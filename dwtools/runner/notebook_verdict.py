"""The verdict on a notebook's run. The journal says which plans it began, and `runs.conclude` does the rest."""

import json
from collections.abc import Sequence
from dataclasses import replace

from dwtools.core.errors import Error
from dwtools.core.journal import Event
from dwtools.ledger.ledger import now
from dwtools.plans.databases import PlanDatabase, RecordedRun
from dwtools.plans.retries import ONCE, Retries
from dwtools.runs.conclude import Scope, StartedPlan, conclude
from dwtools.verdict.from_journal import events_of, read_journal, without_deliveries
from dwtools.verdict.summary import RunSummary


def judge(
    pending: RunSummary, events: Sequence[Event], retries: Retries = ONCE, scope: Scope | None = None
) -> RunSummary:
    """Return the summary of a notebook's run, given the journal's events.

    A run that the notebook did not finish is recorded as stopped. The time is that of the whole notebook.
    """

    def end_run(database: PlanDatabase) -> RecordedRun | None:
        retry = ONCE if database.is_mart else retries
        return retry("The run's end", lambda: database.end(pending.run_id, finished=False))

    summary = conclude(pending, _started_plans(events), end_run, read_journal(events), scope or Scope())
    return replace(summary, started_at=pending.started_at, seconds=(now() - pending.started_at).total_seconds())


def _started_plans(events: Sequence[Event]) -> list[StartedPlan]:
    """Return each plan that was begun, once. The runner and its kernel both begin the nightly plan."""
    distinct = {json.dumps(event["databases"]): event for event in events_of("run", without_deliveries(events))}
    return [_started_plan(event) for event in distinct.values()]


def _started_plan(event: Event) -> StartedPlan:
    try:
        databases = [PlanDatabase.from_json(values) for values in event["databases"]]
    except Error as error:
        return StartedPlan((), None, f"The ledger could not be read. {error}")
    rerun = None if event["rerun"] is None else tuple(event["rerun"])
    return StartedPlan(databases, rerun)
