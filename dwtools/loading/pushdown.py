"""Where a load is planned."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar

from dwtools.dialects import Workspace, is_cluster, workspace_for
from dwtools.loading.options import LoadOptions
from dwtools.loading.steps.commit import Pass
from dwtools.loading.turn import Turn
from dwtools.tables import Table
from dwtools.tables.placing import placed

Planned = TypeVar("Planned")
_IN_CLUSTER = ("load", "scd")


def planning(
    plan: Callable[[Workspace], Planned], turn: Turn, source: Table, target: Table, options: LoadOptions
) -> AbstractContextManager[Planned]:
    """In the target's cluster, if it is in one that has the source too and can do it. `plan` may be run twice."""
    session = turn.ledger.session
    obstacle = "" if options.function in _IN_CLUSTER else f"it does not plan a load of the kind {options.function}"
    tables = [target, source] if is_cluster(session.address) else []
    return placed(plan, tables, lambda: workspace_for(session), obstacle)


def rehearsed(trip: Pass) -> Pass:
    """The pass, once it is known that its workspace can work out the result and spell every change."""
    if trip.workspace.is_remote:
        trip.result  # noqa: B018
        for change in (*trip.planned.changes, *trip.held_changes):
            trip.workspace.schema(change.rows.select)
    return trip
