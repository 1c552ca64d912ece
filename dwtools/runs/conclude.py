"""The one route to a verdict. `Run.finish` and `dwtools run` both end in `conclude`."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from dwtools.core.errors import Error
from dwtools.ledger.runs import INCOMPLETE
from dwtools.plans.advice import Syntax, advised, in_plan
from dwtools.plans.databases import PlanDatabase, RecordedRun
from dwtools.plans.pending_tables import lower_flag, waiting_in
from dwtools.plans.plan import Plan
from dwtools.plans.plan_table import PlanTable
from dwtools.verdict.from_journal import Journal, TableKey
from dwtools.verdict.outcome import Mart, TableOutcome, build_outcome, unrecorded_failure
from dwtools.verdict.record import Rerun
from dwtools.verdict.rules import selects_every_table
from dwtools.verdict.summary import RunSummary

EndRun = Callable[[PlanDatabase], RecordedRun | None]  # calls `PlanDatabase.end`, with the caller's retries


@dataclass(frozen=True)
class StartedPlan:
    """A plan that a run has begun to load. A user's own notebook may begin several."""

    databases: Sequence[PlanDatabase]  # the warehouse first
    rerun: Rerun | None
    problem: str = ""  # why it has no databases, if the runner could not find them


@dataclass(frozen=True)
class Scope:
    """The plan that a run answers for, even if it loaded only a part. It is empty for a run outside any plan."""

    databases: Sequence[PlanDatabase] = ()
    tables: Sequence[PlanTable] = ()
    disabled: Collection[str] = ()
    rerun: Rerun | None = None  # for the commands that finish the plan, if the run has no such parameters itself
    syntax: Syntax | None = None  # that of the notebook's parameters, if all of the run's advice is to use it

    @classmethod
    def of(cls, plan: Plan) -> "Scope":
        return cls(plan.databases, plan.tables, plan.disabled)


@dataclass(frozen=True)
class _DatabaseEnd:
    """How a run ended in one database."""

    database: PlanDatabase
    tables: tuple[TableOutcome, ...]  # all that the run was to load there, even if the ledger could not be read
    recorded: RecordedRun | None = None
    problem: str = ""  # of the whole run
    mart: Mart | None = None


@dataclass(frozen=True)
class _PlanEnd:
    """How a run ended in each database of a plan."""

    ends: Sequence[_DatabaseEnd]  # the warehouse's first
    rerun: Rerun | None
    problem: str


def conclude(
    summary: RunSummary, plans: Sequence[StartedPlan], end_run: EndRun, journal: Journal, scope: Scope
) -> RunSummary:
    """End a run in every database, and return its summary, from which the verdict follows.

    Args:
        summary: What the caller knows already, such as the run's id, and why its notebook stopped.
        plans: The plans that the run began.
        end_run: Records the run's end in one database.
        journal: What a notebook's kernel reported.
        scope: The plan in which to look for tables that still wait.
    """
    ended = [_end_plan(plan, end_run) for plan in plans]
    for plan in ended:
        summary = _with_ledger_facts(summary, plan)
    summary = replace(summary, tables=_all_tables(ended, journal))
    summary = replace(summary, findings=journal.findings, failures=journal.failures)
    summary = _with_advice_respelled(summary, scope)
    return _with_waiting_tables(summary, scope)


def _end_plan(plan: StartedPlan, end_run: EndRun) -> _PlanEnd:
    ends = [_end_in(database, end_run) for database in plan.databases]
    problem = next((end.problem for end in ends if end.problem), plan.problem)
    return _PlanEnd(ends, plan.rerun, problem)


def _end_in(database: PlanDatabase, end_run: EndRun) -> _DatabaseEnd:
    try:
        recorded = end_run(database)
    except Error as error:
        return _without_record(database, error)
    if recorded is None:
        database.record_stopped_run()
        return _without_record(database, None)
    problem = "" if recorded.is_finished else "The run's end was never recorded."
    mart = None
    if database.is_mart:
        mart = Mart(database.spelled, recorded.flag, "", tuple(table.name for table in recorded.tables))
    return _DatabaseEnd(database, recorded.tables, recorded, problem, mart)


def _without_record(database: PlanDatabase, error: Error | None) -> _DatabaseEnd:
    """Account for a ledger that cannot be read, or that has no record of the run.

    In a mart that fails the mart's tables, and in the warehouse it fails the run.
    """
    if database.is_mart:
        message = database.unreachable_message(error or "It answers now, but did not when the run began.")
        tables = tuple(unrecorded_failure(name, message) for name in database.judged)
        return _DatabaseEnd(database, tables, mart=Mart(database.spelled, None, message, database.judged))
    problem = f"The ledger could not be read. {error}" if error else "The run's start was never recorded."
    return _DatabaseEnd(database, tuple(build_outcome(name, []) for name in database.judged), problem=problem)


def _with_ledger_facts(summary: RunSummary, plan: _PlanEnd) -> RunSummary:
    """Add one plan's times, flags and problem, and the tables that it left out."""
    summary = replace(summary, problem=summary.problem or plan.problem)
    if not plan.ends:
        return summary
    warehouse = plan.ends[0].recorded
    if warehouse:
        summary = replace(summary, started_at=warehouse.started_at, seconds=warehouse.seconds)
    left_out = dict(summary.left_out)
    marts = {mart.name: mart for mart in summary.marts}
    for end in plan.ends:
        left_out |= end.database.left_out
        if end.mart:
            marts[end.mart.name] = end.mart
    return replace(
        summary,
        flag=warehouse.flag if warehouse else None,
        left_out=tuple(left_out.items()),
        marts=tuple(marts.values()),
        rerun=plan.rerun,
    )


def _all_tables(plans: Sequence[_PlanEnd], journal: Journal) -> tuple[TableOutcome, ...]:
    """Return the plans' tables as their ledgers have them, and then any other table that the journal has."""
    journalled = dict(journal.tables)
    planned: dict[TableKey, TableOutcome] = {}
    for plan in plans:
        for end in plan.ends:
            for table in end.tables:
                name = _stored_name(table, end.database)
                from_journal = journalled.pop((end.database.database.label, name), None)
                planned[end.database.place, name] = _better_account(table, from_journal, plan.problem)
    return (*planned.values(), *journalled.values())


def _stored_name(table: TableOutcome, database: PlanDatabase) -> str:
    """Return a table's name in its database, in lower case."""
    if table.last and table.last.load_id:  # the entry is a ledger's
        return table.last.table_name.casefold()
    return str(database.tables.get(table.name, table.name)).casefold()


def _better_account(from_ledger: TableOutcome, from_journal: TableOutcome | None, problem: str) -> TableOutcome:
    """Prefer the ledger, unless it has nothing on the table and the journal has a failure or the run a problem."""
    if from_ledger.last or from_journal is None:
        return from_ledger
    if problem or not from_journal.loaded:
        return replace(from_journal, name=from_ledger.name)
    return from_ledger


def _with_advice_respelled(summary: RunSummary, scope: Scope) -> RunSummary:
    """Write the options that messages suggest in the syntax of the place where the user would set them."""
    if scope.syntax:
        return advised(summary, scope.syntax)
    in_file = {table.name for table in scope.tables if table.location.file}
    tables = tuple(advised(table, in_plan) if table.name in in_file else table for table in summary.tables)
    return replace(summary, tables=tables)


def _with_waiting_tables(summary: RunSummary, scope: Scope) -> RunSummary:
    """Add what keeps the plan incomplete beyond the run's own failures, and lower the flags where tables wait."""
    if summary.problem:  # it is not green, and the warehouse may be down
        return summary
    unreachable = {mart.name for mart in summary.unreachable_marts}
    reachable = [database for database in scope.databases if database.spelled not in unreachable]
    just_loaded = {table.name: table.is_changed for table in summary.tables}
    found = waiting_in(reachable, scope.tables, scope.disabled, just_loaded)
    summary = replace(summary, other_plans=found.other_plans)

    is_whole_run = summary.flag and selects_every_table(summary)
    is_superseded = is_whole_run and found.run_id != summary.run_id  # a later run has begun, and answers for the plan
    if not is_superseded:
        unloaded = {table.name.casefold() for table in summary.unloaded}
        waiting = tuple(name for name in found.tables if name.casefold() not in unloaded)
        summary = replace(summary, waiting=waiting)
        for database in scope.databases:
            if database.tables.keys() & set(waiting):
                summary = _with_flag_lowered(summary, database, found.to_load.intersection(waiting))

    if scope.rerun is not None and (summary.waiting or summary.other_plans):
        return replace(summary, rerun=scope.rerun)
    return summary


def _with_flag_lowered(summary: RunSummary, database: PlanDatabase, to_load: Collection[str]) -> RunSummary:
    was_up = False
    with suppress(Error):  # the verdict says that tables wait
        was_up = lower_flag(database, to_load)
    if not was_up:
        return summary
    if database.is_mart:
        marts = (replace(mart, flag=INCOMPLETE) if mart.name == database.spelled else mart for mart in summary.marts)
        return replace(summary, marts=tuple(marts))
    return replace(summary, flag=INCOMPLETE) if summary.flag else summary
