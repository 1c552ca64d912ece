"""The write path, from top to bottom. Loads, repairs and deliveries all go this way:

    plan = plan_load(planner)
    check_guards(plan)
    plan, result = commit_load(plan)

Only `commit_load` changes the rows of a table. A dry run calls `load_result` in its place, and a verification shows the
plan as a diff. `load.run_load` does all three under the table's lock.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from dwtools.core.errors import Error
from dwtools.core.names import unlisted
from dwtools.dialects.constraints import refusal_in
from dwtools.dialects.duckdb.sandbox import SandboxSession
from dwtools.ledger.ledger import now
from dwtools.ledger.positions import read_position
from dwtools.loading.calling import sources_to_try
from dwtools.loading.changeset import Change
from dwtools.loading.conformed import Conformed, Extracted
from dwtools.loading.context import LoadContext, LoadPlan, OnRead, Refusals, nothing_added
from dwtools.loading.planner import Planner
from dwtools.loading.result import LoadResult
from dwtools.loading.steps.commit import commit_plan
from dwtools.loading.steps.conform import conform
from dwtools.loading.steps.constraints import sift_changes, without_refused
from dwtools.loading.steps.extract import needs_old_rows, plan_extract, refuse_older_snapshot
from dwtools.loading.steps.guards import check_before_planning, check_guards
from dwtools.loading.steps.plan import build_plan
from dwtools.loading.steps.remember import next_position
from dwtools.loading.steps.report import load_result
from dwtools.loading.steps.screen import screen
from dwtools.loading.steps.sensitive import protect
from dwtools.loading.steps.stage import hash_sensitive, open_source, stage
from dwtools.loading.steps.suspend import correct_held_rows, read_corrections, review_held_rows, suspend
from dwtools.loading.suspense.state import Reviewed, Suspense
from dwtools.tables.sensitive import naming


def plan_load(planner: Planner, on_read: OnRead = nothing_added, is_idle: bool = False) -> LoadPlan:
    """Read a load's source and work out its changes.

    It changes no row of the table. It may record sensitive columns or a halt, and carry out `renamed_from`.
    """
    load = open_load(planner, is_idle)
    conformed = read_source(load)
    added = on_read(load, conformed)
    if not load.verification:
        check_before_planning(load, conformed)
    plan = build_plan(load, conformed, Refusals()).adding(added.changes, added.notes)
    if load.verification and not load.options.dry_run and load.suspense.has_refused():
        plan = _hold_refused_again(plan)
    return plan


def open_load(planner: Planner, is_idle: bool = False) -> LoadContext:
    """Look up a load's table, where its last load left off, and its held rows."""
    attempt = planner.attempt
    planner.open()
    target = planner.target()
    return LoadContext(
        planner=planner,
        workspace=planner.workspace,
        attempt=attempt,
        source=planner.source,
        options=planner.options,
        verification=planner.verification,
        target=target,
        position=read_position(attempt.ledger, attempt.entry.table_name),
        suspense=Suspense.read(planner.workspace, attempt.ledger, attempt.entry.table_name),
        is_idle=is_idle,
    )


def reopen_load(load: LoadContext) -> LoadContext:
    """Look a load's table up again, after a commit or a try at one."""
    load.planner.refresh()
    return replace(load, target=load.planner.target())


def read_source(load: LoadContext) -> Conformed:
    """Extract, stage, conform and screen a load's rows, along with those that earlier loads held."""
    private = (*load.options.sensitive, *load.options.hashed)
    with unlisted(isinstance(load.target.session, SandboxSession)), naming([load.source], private):
        corrections = read_corrections(load)
        corrected = correct_held_rows(load, corrections)
        refuse_older_snapshot(load)
        extracted = hash_sensitive(_extract(load, corrected))
        reviewed = review_held_rows(load, extracted.extract, corrections)
        conformed = conform(load, extracted, corrections, reviewed)
        conformed = screen(load, conformed)
        conformed = suspend(load, conformed)
    load.attempt.entry = replace(load.attempt.entry, read_at=now())
    return conformed


def _extract(load: LoadContext, held: Reviewed) -> Extracted:
    """Open the source, settle what to read of it, and stage that."""
    for given, is_partial in sources_to_try(load):
        with open_source(load, given) as (source, reading):
            extract = plan_extract(load, source, reading, held)
            if is_partial and needs_old_rows(load, extract):
                continue
            protection = protect(load, reading, extract)
            return stage(load, source, reading, extract, protection)
    raise AssertionError("the last source to try has all the rows")


def commit_load(
    plan: LoadPlan, following: Callable[[LoadPlan], Sequence[Change]] = lambda _: (), **recorded: Any
) -> tuple[LoadPlan, LoadResult]:
    """Commit a plan that has passed the guards. Return the plan that was committed, and its result.

    The commit is simply tried, so a table that refuses nothing pays nothing. If its constraints do refuse rows, those
    are held and the others are planned again.

    Args:
        plan: What to write.
        following: Gives any further changes that depend on the plan.
        recorded: Values for the load's ledger entry.
    """
    while True:
        try:
            return plan, _try_commit(plan, plan.changeset.changes, following, recorded)
        except Error as error:
            if refusal_in(error) is None:
                raise
            failure = error
        if any(plan.alterations):  # they were made although the commit failed, and must not be made again
            plan = _plan_again(plan, plan.conformed, replace(plan.refusals, altered=tuple(plan.target_alterations)))
        sifted = sift_changes(plan)
        if sifted.order:
            return plan, _try_commit(plan, sifted.order, following, recorded)
        fewer = without_refused(plan, sifted.refused)
        if fewer is None:
            raise failure
        plan = _plan_again(plan, *fewer)
        check_guards(plan)


def _try_commit(
    plan: LoadPlan, order: Sequence[Change], following: Callable[[LoadPlan], Sequence[Change]], recorded: dict[str, Any]
) -> LoadResult:
    plan = plan.adding(following(plan))
    result = load_result(plan)
    commit_plan(plan, result, next_position(plan, result), order, recorded)
    return result


def _plan_again(plan: LoadPlan, conformed: Conformed, refusals: Refusals) -> LoadPlan:
    """Plan from rows that have been read already, against the table as it is now."""
    load = reopen_load(plan.load)
    return build_plan(load, conformed, refusals).adding(plan.added_changes, plan.added_notes)


def _hold_refused_again(plan: LoadPlan) -> LoadPlan:
    """Ask the engine about a repair's rows beforehand, so that those which it keeps refusing show as no difference."""
    while not any(plan.alterations) and (fewer := without_refused(plan, sift_changes(plan).refused)):
        plan = _plan_again(plan, *fewer)
    return plan
