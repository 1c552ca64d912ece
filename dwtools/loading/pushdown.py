"""Pushdown: whether a load is planned here or in the cluster that has its tables."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar

from dwtools.dialects import Workspace, is_cluster, workspace_for
from dwtools.loading.attempt import Attempt
from dwtools.loading.context import LoadPlan
from dwtools.loading.options import LoadOptions
from dwtools.loading.steps.report import load_result
from dwtools.tables import Table
from dwtools.tables.pushdown import placed

Planned = TypeVar("Planned")


def planning(
    plan: Callable[[Workspace], Planned], attempt: Attempt, source: Table, target: Table, options: LoadOptions
) -> AbstractContextManager[Planned]:
    """Call `plan` with a workspace, and give what it returns while that is still open.

    The workspace is in the target's cluster, if it is in one that has the source too and can do the work. Otherwise it
    is here. So `plan` may be called twice.
    """
    session = attempt.ledger.session
    obstacle = "" if "cluster" in options.supports else f"it does not plan a load of the kind {options.function}"
    tables = [target, source] if is_cluster(session.address) else []
    return placed(plan, tables, lambda: workspace_for(session), obstacle)


def check_portable(plan: LoadPlan) -> None:
    """Raise `NotPortableError` now, while nothing is written, if a cluster cannot give the result or spell a change."""
    workspace = plan.load.workspace
    if workspace.is_remote:
        load_result(plan)
        for change in (*plan.changeset.changes, *plan.held_changes):
            workspace.schema(change.rows.select)
