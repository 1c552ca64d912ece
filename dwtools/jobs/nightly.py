"""A nightly run, in stages that each hold the warehouse only while they work."""

import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from dwtools.core import journal
from dwtools.core.errors import Error
from dwtools.core.progress import say
from dwtools.dialects import TableName
from dwtools.jobs.plan import Plan
from dwtools.jobs.step import PlanTable
from dwtools.jobs.summary import RunSummary, summarise
from dwtools.ledger.book import Ledger
from dwtools.ledger.runs import begin_run, end_run, new_run_id
from dwtools.loading.result import LoadResult
from dwtools.loading.turn import take_turn
from dwtools.reconciling.result import Reconciliation
from dwtools.tables import Database, DatabaseTable
from dwtools.tables.database import locate


class Run:
    def __init__(self, plan: Plan, run_id: str) -> None:
        self.plan, self.id = plan, run_id
        self.results: dict[str, LoadResult] = {}
        self.checks: dict[str, Reconciliation] = {}

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Wait for any other run that is loading, then set the completion flag to `I`."""
        warehouse = self.plan.warehouse
        with warehouse.session(write=True) as holder, holder.lock("the nightly run"):
            with warehouse.session(write=True) as session:
                names = [t.target.relation for t in self.plan.tables if isinstance(t.target, DatabaseTable)]
                located = [
                    locate(session, name)[0] if name.schema else name for name in names if isinstance(name, TableName)
                ]
                begin_run(Ledger(session), self.id, list(map(str, located)))
            yield

    def load(self) -> None:
        """Load the plan's tables in order, and verify and repair each. One that fails does not stop the rest.

        What each load did goes to `results`, and what each verification found goes to `checks`.
        """
        self.results, self.checks = {}, {}
        with self.turn(), ExitStack() as held:
            frozen: dict[Database, Database] = {}
            for table in self.plan.tables:
                try:
                    if table.database and table.database in self.plan.snapshots:
                        if table.database not in frozen:
                            frozen[table.database] = self._freeze(table, table.database, held)
                        table = table.reading(frozen[table.database])
                    self.results[table.name] = table.load(self.id)
                    say(str(self.results[table.name]))
                    if check := table.verify(self.id):
                        self.checks[table.name] = check
                        say(str(check))
                except Exception as error:
                    what = "could not be verified and repaired" if table.name in self.results else "did not load"
                    say(f"{table.name} {what}. {error if isinstance(error, Error) else _where(error)}")

    def _freeze(self, table: PlanTable, source: Database, held: ExitStack) -> Database:
        """If no snapshot can be had, the ledger records that as this table's failure."""
        try:
            return held.enter_context(source.snapshot())
        except Error:
            with take_turn(table.target, table.source.label, self.id, writes=True):
                raise

    def finish(self) -> RunSummary:
        """Record the run's end, set the completion flag to `1` or `0`, and give the verdict."""
        with self.plan.warehouse.session(write=True) as session:
            ledger = Ledger(session)
            end_run(ledger, self.id, "finished")
            summary = summarise(ledger, self.id, self.plan.rerun)
        assert summary is not None
        return summary

    def __repr__(self) -> str:
        return f"<Run {self.id} into {self.plan.warehouse.label}>"


def _where(error: Exception) -> str:
    """An unforeseen error's place. Its message is left out, since it may quote a password or a value."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {Path(frame.filename).name}, line {frame.lineno}. Load it by hand to see more."


def start_run(plan: Plan) -> Run:
    """Record the start of a run in the warehouse's ledger, and set the completion flag to `I`."""
    run = Run(plan, journal.run_id() or new_run_id())
    journal.write("run", warehouse=plan.spelled, rerun=plan.rerun)
    with run.turn():
        return run
