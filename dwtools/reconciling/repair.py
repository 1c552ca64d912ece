"""Committing a verification's plan, and checking that the table is then equal to its source."""

from dataclasses import dataclass, replace

from dwtools.core.names import plural
from dwtools.core.notes import Note
from dwtools.ledger.ledger import now
from dwtools.ledger.loads import Status, end_load
from dwtools.ledger.schema import VERIFY
from dwtools.loading.changeset import Change
from dwtools.loading.context import LoadPlan
from dwtools.loading.counting import count_fates
from dwtools.loading.pipeline import commit_load, reopen_load
from dwtools.loading.result import LoadResult
from dwtools.loading.steps.guards import check_guards
from dwtools.loading.steps.plan import plan_changeset
from dwtools.reconciling.findings import Coverage, count_differing, plan_as_diff, repair_events


@dataclass(frozen=True)
class Outcome:
    """What became of the differences that a verification found."""

    plan: LoadPlan  # as it was committed, if it was
    result: LoadResult
    repaired: int
    remaining: int  # rows that differ now


def commit_repair(plan: LoadPlan, events: list[Change], coverage: Coverage, differing: int) -> Outcome:
    """Commit a plan as a repair, with the error `events` of the rows that it fixes."""

    def events_of(committed: LoadPlan) -> list[Change]:
        if not committed.refusals.count:
            return events
        diff, rows = plan_as_diff(committed)  # it was planned again, without the rows that the engine refused
        return repair_events(committed, diff, rows)

    check_guards(plan)
    plan, result = commit_load(
        plan,
        events_of,
        load_mode=VERIFY,
        checked=coverage.checked,
        unchecked=coverage.unchecked,
        status="running" if differing else "verified",
    )
    remaining = _check_again(plan, "verified") if differing else 0
    if plan.refusals.count:  # what the engine refused was not repaired
        differing = count_differing(plan, plan.counts, plan.changeset.absent)
    return Outcome(plan, result, max(differing - remaining, 0), remaining)


def commit_as_load(plan: LoadPlan, coverage: Coverage) -> Outcome:
    """Commit a plan as an ordinary load, since its differences may be new writes at the source and no faults."""
    note = Note("Its source changed after its load, so its verification loaded the difference.")
    plan = plan.adding(notes=[note])
    check_guards(plan)
    plan, result = commit_load(plan, status="running")
    remaining = _check_again(plan, "loaded")
    nothing_written = dict.fromkeys(("rows_inserted", "rows_updated", "rows_deleted", "rows_rejected"), 0)
    verified = {"checked": coverage.checked, "unchecked": coverage.unchecked, "notes": ()}
    plan.load.attempt.verified = {**verified, **nothing_written}
    return Outcome(plan, result, repaired=0, remaining=remaining)


def _check_again(plan: LoadPlan, status: Status) -> int:
    """Return how many rows still differ, and end the ledger entry: with `status` if none does.

    It plans once more from the rows already read. What changes at the source meanwhile is for the next run.
    """
    attempt = plan.load.attempt
    conformed = replace(plan.conformed, was_held=None)  # those rows are stored now
    load = reopen_load(plan.load)
    again = plan_changeset(load, conformed, plan.refusals)
    remaining = count_differing(plan, count_fates(again), again.absent)
    attempt.entry = replace(attempt.entry, status="failed" if remaining else status, ended_at=now())
    if remaining:
        message = (
            f"After the repair, {plural(remaining, 'row')} still differed. "
            "Something in the warehouse, such as a trigger, changes what is written."
        )
        attempt.entry = replace(attempt.entry, notes=(Note(message, "failure"),))
    end_load(attempt.ledger, attempt.entry)
    return remaining
