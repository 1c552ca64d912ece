"""One table of a plan, ready to run."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from dwtools.capture.feed import TableFeed
from dwtools.capture.ranges import Split
from dwtools.config.connections import cite_connection
from dwtools.config.project import project_root, shown
from dwtools.config.source_location import SourceLocation, citing
from dwtools.core import journal
from dwtools.core.errors import (
    ConfigError,
    DataError,
    EngineError,
    Error,
    HaltError,
    OwnershipError,
    TransientError,
)
from dwtools.core.notes import Note
from dwtools.core.progress import record
from dwtools.core.task import task_with
from dwtools.dialects import Query, Session, TableName
from dwtools.display import render
from dwtools.kinds import KINDS
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.runs import new_run_id
from dwtools.ledger.schema import VERIFY
from dwtools.loading.attempt import begin_attempt, recording
from dwtools.loading.conformed import Conformed
from dwtools.loading.context import Additions, LoadContext, LoadPlan
from dwtools.loading.drop_folder.folder import DropFolder
from dwtools.loading.load import run_loads, source_of
from dwtools.loading.options import LoadOptions
from dwtools.loading.result import LoadResult
from dwtools.plans.entries import Entry
from dwtools.plans.entry_context import of_entry
from dwtools.plans.environment_check import refuse_other_environment
from dwtools.plans.renamed_entries import halt_if_entry_renamed
from dwtools.plans.retries import ONCE, Retries
from dwtools.plans.source_snapshots import Instant, Visit
from dwtools.plans.table_logs import logging_for, safely
from dwtools.reconciling.options import Narrowing
from dwtools.reconciling.reconcile import implied, run_reconcile
from dwtools.reconciling.result import Reconciliation
from dwtools.tables import Database, DatabaseTable, Table
from dwtools.tables.database import locate

Done = TypeVar("Done", bound=LoadResult | Reconciliation | None)
_LOADS = 3  # the most that a table gets, one snapshot after another, before it is verified


@dataclass(frozen=True)
class PlanTable:
    """One table's load, checked and ready to run."""

    name: str
    source: Table
    target: DatabaseTable
    options: Entry
    location: SourceLocation = field(repr=False, compare=False)  # where its entry is written
    after: tuple[str, ...] = ()  # the tables of the plan whose rows or keys it needs
    behind: tuple[str, ...] = ()  # those that it waits for too, though their failure does not skip it
    unplanned: tuple[TableName | None, ...] = ()  # what else it reads in the plan's databases. None cannot be told.
    master: str | None = None  # the entry whose `marts` asks for it
    retries: Retries = ONCE
    planned: frozenset[str] = field(default=frozenset(), repr=False, compare=False)  # the other tables' bare names
    project: Path = field(default_factory=project_root, repr=False, compare=False)
    comparing: AbstractContextManager[Any] = field(default=nullcontext(), repr=False, compare=False)  # a slot
    visit: Visit | None = field(default=None, repr=False, compare=False)  # to its source, as part of a run
    # After any work by hand, it is told whether the table changed, and gives notes for the result.
    on_done: Callable[[bool], Sequence[Note]] = field(default=lambda _: (), repr=False, compare=False)
    _waiting: list[Visit] = field(default_factory=list, repr=False, compare=False)  # that of `load`, for `verify`
    _token: str = field(default_factory=new_run_id, repr=False, compare=False)  # stands for a run outside any
    _checks: list[Reconciliation] = field(default_factory=list, repr=False, compare=False)  # of a drop folder's files

    @property
    def identity(self) -> tuple[str, str, str]:
        """Its database, schema and name, however they are spelled."""
        name = self.target.relation
        assert isinstance(name, TableName)
        return self.target.database.address.place, (name.schema or "").casefold(), name.name.casefold()

    @property
    def origin(self) -> DatabaseTable | None:
        origin = self.source.table if isinstance(self.source, TableFeed) else self.source
        return origin if isinstance(origin, DatabaseTable) else None

    @property
    def database(self) -> Database | None:
        """The one that it reads, if any."""
        return self.origin.database if self.origin else None

    @property
    def reads_its_own_database(self) -> bool:
        return self.database is not None and self.database.address.place == self.identity[0]

    def reads_a_view(self, session: Session) -> bool:
        """Whether it reads what may be made from any of the tables that it waits for. `session` is on its source."""
        for name in self.unplanned:
            if name is None:
                return True
            found, _ = locate(session, name)
            if found.name not in session.tables(found.schema, views=False):
                return True
        return False

    @contextmanager
    def _visiting(self, run_id: str | None, mode: str | None = None) -> Iterator[tuple[Table, Database | None]]:
        """Give its source as the run sees it, and the database or snapshot that this is in."""
        if self.visit is None:
            yield self.source, self.database
            return
        assert self.origin
        with ExitStack() as held:
            try:
                database = held.enter_context(self.visit.reading(self.origin))
            except Error:  # which the ledger must have, like any other failed try
                with begin_attempt(self.target, self.source.label, run_id, writes=True, mode=mode):
                    raise
            held.enter_context(task_with(unchecked=self.visit.unchecked))
            if database is self.database:
                yield self.source, database
            else:
                yield source_of(DatabaseTable(database, self.origin.relation), self.options), database

    @property
    def verifies(self) -> bool:
        """An interval or a dry run asks for less than the whole source, so neither is followed by a repair."""
        return bool(self.options.verify) and not self.options.interval and not self.options.dry_run

    def load(self, run_id: str | None = None) -> LoadResult:
        """Load the table. If it is to be verified, only that can complete a nightly run that lacks it."""
        self._end_visit()
        # A snapshot can wait for `verify` only where nobody may leave the notebook idle in between.
        if not (journal.run_id() and self.verifies and self.origin):
            return self._persist(self.try_load, run_id)
        is_home = self.origin.database.address.place == self.target.database.address.place
        if is_home and not self.origin.is_named:
            return self._persist(self.try_load, run_id)
        relation = self.origin.relation
        visit = Visit(Instant(self.origin.database, [relation], is_home=is_home), relation)
        self._waiting.append(visit)
        weakref.finalize(self, visit.instant.close)
        try:
            return self._persist(replace(self, visit=visit).try_load, run_id)
        except BaseException:
            self._end_visit()
            raise

    def _end_visit(self) -> None:
        while self._waiting:
            self._waiting.pop().instant.close()

    @of_entry
    def _persist(self, step: Callable[[str | None], Done], run_id: str | None) -> Done:
        if self.options.dry_run:
            return step(run_id)
        run = run_id or journal.run_id() or self._token

        def attempt() -> Done:
            with self.target.database.session(write=True) as session:
                refuse_other_environment(Ledger(session))
            return step(run_id)

        with logging_for(self.name, run), task_with(runs=(run,)):
            try:
                done = self.retries(self.name, attempt)
            except Exception as error:
                record(f"{self.name} failed. {safely(error)}")
                raise
            record(str(done or f"{self.name} had nothing to verify"))
            return self._after_work(done)

    def _after_work(self, done: Done) -> Done:
        if isinstance(done, LoadResult):
            notes = self.on_done(bool(done.inserted or done.updated or done.deleted))
        else:
            notes = self.on_done(isinstance(done, Reconciliation) and done.repaired > 0)
        return replace(done, notes=(*done.notes, *notes)) if done is not None and notes else done

    @of_entry
    def try_load(self, run_id: str | None, checks: dict[str, Reconciliation] | None = None) -> LoadResult:
        """If the load is as good as a verification, that goes to `checks`."""
        options = self.options
        run_id = run_id or journal.run_id()
        seen = list[Reconciliation | None]()
        self._checks.clear()
        if options.capture == "log" and self.visit and self.visit.loaded_from:
            # It has been read whole, and is to catch up with a snapshot. Another whole read would overtake that too.
            options = options.model_copy(update={"full": False})

        def on_read(load: LoadContext, conformed: Conformed) -> Additions:
            if self.location.file:
                halt_if_entry_renamed(load, conformed.extract, shown(self.location.file), self.planned, self.source)
            if self.visit and database:
                _tell_of_read(self.visit, load, conformed, source)
                return Additions(notes=self.visit.notes(database))
            return Additions()

        def on_planned(plan: LoadPlan) -> None:
            is_verified_in_full = self.verifies and options.verify is True
            if checks is not None and is_verified_in_full and not isinstance(self.source, DropFolder):
                seen.append(implied(plan))

        def verify_file(file: Table, own: LoadOptions) -> None:
            self._checks.append(check := self._repair(file, own, run_id))
            if check.remaining:
                raise DataError(f"{check.table} still differs from {file.label}, which was not archived. Run again.")

        def prepare(source: Table, own: LoadOptions, is_dropped: bool) -> tuple[Table, LoadOptions]:
            # A drop folder records its own failures.
            with nullcontext() if is_dropped else recording(self.target, source.label, run_id, writes=not own.dry_run):
                return KINDS[options.kind].prepare(source, own, is_dropped)

        how = (not self.verifies, prepare, verify_file if self.verifies else None)
        with citing(self._cite), self._visiting(run_id) as (source, database), self._using_ranges():
            if self.visit:
                self.visit.begin_load()
            result = run_loads(
                KINDS[options.kind].planner, source, self.target, options, run_id, *how, on_read, on_planned
            )
        if self.visit:
            self.visit.loaded_from = database
        if checks is not None and seen and seen[-1]:
            checks[self.name] = seen[-1]
        return result

    def _using_ranges(self) -> AbstractContextManager[None]:
        """Allow ranges from an earlier snapshot if a full verification follows, or no other table need agree."""
        if self.visit is None or self.visit.instant.is_asked:
            return nullcontext()
        is_verified = self.verifies and self.options.verify is True
        return task_with(mixes_instants=is_verified or not self.visit.instant.has_many_tables)

    def verify(self, run_id: str | None = None) -> Reconciliation | None:
        """Verify and repair the table as the plan says. None if the plan says not to.

        A drop folder's files are verified by `load`, before each is archived, and this gives what that found.
        """
        table = replace(self, visit=self._waiting[-1]) if self._waiting else self
        try:
            return self._persist(table.try_verify, run_id) if self.verifies else None
        finally:
            self._end_visit()

    @of_entry
    def try_verify(self, run_id: str | None) -> Reconciliation | None:
        if isinstance(self.source, DropFolder):
            return _add_up(self._checks) if self._checks else None
        run_id = run_id or journal.run_id()
        for loads_left in reversed(range(_LOADS)):
            with citing(self._cite), self._visiting(run_id, VERIFY) as (source, database):
                if self.visit is None or self.visit.is_loaded_from(database):
                    return self._repair(*self._prepared(source), run_id)
            if loads_left:
                self.try_load(run_id)  # or what was written since its snapshot would count as a repair
        raise TransientError(f"The snapshot of {self.source.label} was lost each time that it was taken. Run again.")

    def _cite(self, error: Error) -> Error:
        """Give an error the line to mend, unless the data or a database is at fault."""
        if cite_connection(error).cites_line:
            return error
        location = self.location.at(about="") if self.location.file else SourceLocation(None)
        if isinstance(error, EngineError):
            return location.at("query").cite(error) if self._is_query_at_fault(error) else error
        if isinstance(error, OwnershipError) and error.code != "needs_adopt":
            error.code = "needs_adopt"
            error.reword(f"{error} For a table of a plan, run dwtools load once with: -p adopt true")
        if isinstance(error, ConfigError) or (isinstance(error, HaltError) and error.options):
            return location.cite(error)
        return error

    def _is_query_at_fault(self, error: EngineError) -> bool:
        if self.origin is None or not isinstance(self.origin.relation, Query):
            return False
        return error.database == self.origin.database.label and not isinstance(error, TransientError)

    def _prepared(self, source: Table) -> tuple[Table, LoadOptions]:
        return KINDS[self.options.kind].prepare(source, self.options, False)

    def _repair(self, source: Table, options: LoadOptions, run_id: str | None) -> Reconciliation:
        narrowing = (
            self.options.verify if isinstance(self.options.verify, Narrowing) and not self.options.full else None
        )
        with self.comparing:
            asked: dict[str, Any] = {}
            if self.visit:
                asked = {"is_overtaken": self.visit.is_overtaken, "doubts": self.visit.doubts}
            return run_reconcile(source, self.target, options, True, run_id, narrowing, **asked)

    @of_entry
    def reconcile(self, repair: bool = False) -> Reconciliation:
        """Compare the table with its source in full, whatever the plan says."""
        with citing(self._cite):
            source, options = self._prepared(self.source)
            found = run_reconcile(source, self.target, options, repair, journal.run_id())
        return self._after_work(found) if repair else found

    @property
    def settings(self) -> dict[str, str]:
        return self.options.shown

    def _repr_html_(self) -> str:
        return render("plan", tables=[self])


def _tell_of_read(visit: Visit, load: LoadContext, conformed: Conformed, source: Table) -> None:
    """Tell the visit how a load has read its source."""
    rows = load.source
    visit.is_read_ahead = isinstance(source, TableFeed) and source.is_read_ahead
    if visit.is_read_ahead:  # any snapshot that was taken by now, by any worker, would take the table back
        visit.instant.move_on()
    visit.is_read_in_parts = isinstance(rows, Split) and bool(rows.instant) and not rows.is_of_one_instant
    visit.is_read_whole = conformed.is_whole


def _add_up(checks: list[Reconciliation]) -> Reconciliation:
    """The differences shown are those of the last file that had any."""
    found = next((check.found for check in reversed(checks) if check.found.differing), checks[-1].found)
    notes = tuple(dict.fromkeys(note for check in checks for note in check.notes))
    return replace(checks[-1], found=found, repaired=sum(check.repaired for check in checks), notes=notes)
