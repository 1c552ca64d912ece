"""`dw.reconcile`: a dry run of the table's own load over the whole source and, to repair, its change set."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import date
from functools import partial
from typing import Any

from dwtools.core import journal
from dwtools.core.errors import ConfigError
from dwtools.core.notes import Note
from dwtools.dialects import Workspace
from dwtools.kinds import KINDS
from dwtools.ledger.schema import VERIFY
from dwtools.loading.attempt import Attempt, begin_attempt
from dwtools.loading.context import LoadPlan
from dwtools.loading.extract_plan import Verification
from dwtools.loading.load import Prepare, as_given
from dwtools.loading.options import LoadOptions
from dwtools.loading.pipeline import open_load, plan_load, read_source
from dwtools.loading.pushdown import check_portable, planning
from dwtools.loading.schema_change import SchemaChange
from dwtools.loading.steps.report import load_result
from dwtools.reconciling.catching_up import level_with_feed
from dwtools.reconciling.findings import Coverage, Findings, count_differing, coverage_of, plan_as_diff, repair_events
from dwtools.reconciling.narrowing import suspects
from dwtools.reconciling.options import Narrowing
from dwtools.reconciling.own_load import as_last_loaded, kind_of
from dwtools.reconciling.repair import Outcome, commit_as_load, commit_repair
from dwtools.reconciling.result import Reconciliation
from dwtools.tables import Table


def reconcile(
    source: Any, target: Table, *, key: str | Sequence[str] | None = None, repair: bool = False, **options: Any
) -> Reconciliation:
    """Compare a table with what its load makes of the whole source. With `repair`, also fix it and check again.

    `options` are those of `dw.load` or `dw.scd`, and default to the ones that the table was last loaded with.
    Without `repair`, nothing is written.
    """
    given = options if key is None else options | {"key": key}
    if unsuited := {"full", "interval", "dry_run", "lookback"} & given.keys():
        raise ConfigError(
            f"A reconciliation always reads the whole source, so {min(unsuited)}= does not apply.", option=min(unsuited)
        )
    kind, lasting = kind_of(target, given)
    checked = kind.options.check(getattr(target, "label", "dw.reconcile"), lasting | given)
    return run_reconcile(kind.source(source, checked), target, checked, repair, journal.run_id(), prepare=kind.prepare)


def run_reconcile(
    source: Table,
    target: Table,
    options: LoadOptions,
    repair: bool,
    run_id: str | None,
    narrowing: Narrowing | None = None,
    today: date | None = None,
    prepare: Prepare = as_given,
    is_overtaken: Callable[[], bool] = lambda: False,
    doubts: Callable[[], list[Note]] = list,
) -> Reconciliation:
    """Compare a table with its source, and perhaps repair it.

    Once the source has been read, `is_overtaken` says whether it may have changed since the table's load. If such
    changes are then loaded, `doubts` gives any notes on what follows from that.
    """
    with ExitStack() as working:
        if repair:
            source = working.enter_context(level_with_feed(source, target, options, run_id, prepare))
        attempt = working.enter_context(begin_attempt(target, source.label, run_id, writes=repair, mode=VERIFY))
        if not attempt.exists:
            raise ConfigError(f"{target.label} does not exist, so there is nothing to reconcile. Load it first.")
        source, options = as_last_loaded(attempt, source, options, repair)
        source, options = prepare(source, options, False)

        compare_in = partial(_compare, attempt, source, options, repair, narrowing, today)
        findings = working.enter_context(planning(compare_in, attempt, source, target, options))
        findings.diff.rows.taken_from(source, target)
        coverage = coverage_of(findings.plan, findings.narrowing)
        outcome = _settle(findings, coverage, options, repair, is_overtaken, doubts)
        return _report(source, findings, coverage, outcome, repair)


def _compare(
    attempt: Attempt,
    source: Table,
    options: LoadOptions,
    repair: bool,
    narrowing: Narrowing | None,
    today: date | None,
    workspace: Workspace,
) -> Findings:
    """Plan the table's load of its whole source. With `narrowing`, plan only the keys that a narrow read suspects."""
    planner = KINDS[options.function].planner
    keys = None
    narrowly_read = 0
    if narrowing:
        few_columns = Verification((*narrowing.columns, *narrowing.transient))
        narrow = open_load(planner(workspace, attempt, source, options, few_columns))
        conformed = read_source(narrow)
        keys = suspects(narrow, conformed, narrowing, today or date.today())
        narrowly_read = workspace.count(conformed.batch.good)

    plan = plan_load(planner(workspace, attempt, source, options, Verification(keys=keys)))
    check_portable(plan)
    unsuspected = narrowly_read - workspace.count(plan.batch.good) if keys else 0
    diff, rows = plan_as_diff(plan, unsuspected)
    events = repair_events(plan, diff, rows) if repair else []
    return Findings(plan, narrowing if keys else None, diff, events)


def _settle(
    findings: Findings,
    coverage: Coverage,
    options: LoadOptions,
    repair: bool,
    is_overtaken: Callable[[], bool],
    doubts: Callable[[], list[Note]],
) -> Outcome:
    """Act on what was found: load it if it may be new writes, or else repair it, or else only report it."""
    plan = findings.plan
    differing = findings.diff.differing or count_differing(plan, plan.counts, plan.changeset.absent)
    follows_feed = options.capture in ("audit", "log")  # which has just been caught up with
    if repair and differing and not follows_feed and is_overtaken():
        return commit_as_load(plan.adding(notes=doubts()), coverage)

    if follows_feed:
        plan = plan.adding(notes=doubts())
    journal.log_keys(plan.load.name, findings.diff.keys())
    if repair:
        return commit_repair(plan, findings.events, coverage, differing)
    return Outcome(plan, load_result(plan), repaired=0, remaining=differing)


def _report(source: Table, findings: Findings, coverage: Coverage, outcome: Outcome, repair: bool) -> Reconciliation:
    loaded = outcome.result
    return Reconciliation(
        table=outcome.plan.load.name,
        source=source.label,
        found=findings.diff,
        repaired=outcome.repaired,
        remaining=outcome.remaining,
        held=loaded.held,
        first_held=loaded.first_held,
        checked=coverage.checked,
        unchecked=coverage.unchecked,
        notes=(*map(_note_of, loaded.schema_changes), *loaded.notes),
        rejected=outcome.plan.rejected,
        _is_recorded=repair,
    )


def _note_of(change: SchemaChange) -> Note:
    return Note(str(change), planned=str(replace(change, is_made=False)))


def implied(plan: LoadPlan) -> Reconciliation | None:
    """Return the verification that a load's plan amounts to, if it does, and have the ledger record it as one."""
    attempt = plan.load.attempt
    attempt.verified = None
    if not _is_own_verification(plan):
        return None
    coverage = coverage_of(plan, None)
    attempt.verified = {"checked": coverage.checked, "unchecked": coverage.unchecked, "notes": ()}
    diff, _ = plan_as_diff(plan)
    return Reconciliation(
        table=plan.load.name,
        source=plan.load.source.label,
        found=diff,
        repaired=0,
        remaining=0,
        held=0,
        first_held=(),
        checked=coverage.checked,
        unchecked=coverage.unchecked,
        notes=(),
    )


def _is_own_verification(plan: LoadPlan) -> bool:
    """Return whether this is a plain load that has compared every row, and found nothing to do."""
    options = plan.load.options
    extract = plan.extract
    if options.function != "load" or options.screens or options.codes:
        return False
    if extract.cursor or options.capture or options.split > 1:
        return False
    if not extract.last or not plan.conformed.is_whole:
        return False
    has_held_rows = plan.load.suspense.held or plan.held is not None
    return not (plan.changeset.changes or has_held_rows or any(plan.alterations))
