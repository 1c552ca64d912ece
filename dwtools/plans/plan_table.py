"""One table of a plan, ready to run."""

import socket
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from pathlib import Path
from typing import Any, TypeVar, cast

from dwtools.capture.feed import TableFeed
from dwtools.capture.ranges import Split
from dwtools.config.connections import cite_connection, environment
from dwtools.config.project import shown, within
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
from dwtools.core.task import PlanId, task_with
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
from dwtools.plans.abandoned import Reader, halt_if_lookup_abandoned, halt_if_source_abandoned
from dwtools.plans.advice import advised, advising, in_plan
from dwtools.plans.entries import Entry
from dwtools.plans.environment_check import refuse_other_environment
from dwtools.plans.renamed_entries import halt_if_entry_renamed
from dwtools.plans.retries import ONCE, Retries
from dwtools.plans.source_snapshots import SourceState, TableRead
from dwtools.plans.table_index import Identity, TableIndex, identity_of
from dwtools.plans.table_logs import error_for_log, logging_for
from dwtools.reconciling.options import Narrowing
from dwtools.reconciling.reconcile import implied, run_reconcile
from dwtools.reconciling.result import Reconciliation
from dwtools.tables import Database, DatabaseTable, Table
from dwtools.tables.database import locate
from dwtools.tables.functions import Function

Done = TypeVar("Done", bound=LoadResult | Reconciliation | None)
_MOST_LOADS = 3  # the most that a table gets, one snapshot after another, before it is verified
Method = TypeVar("Method", bound=Callable[..., Any])


def _plan_id(table: "PlanTable") -> PlanId:
    file = shown(table.plan_file) if table.plan_file else ""
    return PlanId(file=file, project=str(table.project), machine=socket.gethostname(), environment=environment())


def _in_plan_context(method: Method) -> Method:
    """Make a method of `PlanTable` work in the plan's project, and give its advice in the plan's syntax.

    An entry that is written in no file keeps Python's syntax.
    """

    @wraps(method)
    def work(table: "PlanTable", *arguments: Any, **options: Any) -> Any:
        with within(table.project), task_with(plan=_plan_id(table) if table.plan_file else None):
            if table.location.file is None:
                return method(table, *arguments, **options)
            with advising(in_plan):
                return advised(method(table, *arguments, **options), in_plan)

    return cast(Method, work)


@dataclass(frozen=True)
class PlanTable:
    """One table's load, checked and ready to run."""

    name: str
    source: Table
    target: DatabaseTable
    options: Entry
    location: SourceLocation = field(repr=False, compare=False)  # where its entry is written
    project: Path = field(repr=False, compare=False)
    planned: TableIndex = field(repr=False, compare=False)  # all the tables of its plan
    plan_file: Path | None = field(repr=False, compare=False)  # that has its entry, even if another source is given
    has_given_source: bool = False  # which is read on purpose, whatever the plan has
    after: tuple[str, ...] = ()  # the tables of the plan whose rows or keys it needs
    behind: tuple[str, ...] = ()  # those that it waits for too, though their failure does not skip it
    unplanned: tuple[TableName | None, ...] = ()  # what else it reads in the plan's databases. None cannot be told.
    may_read: tuple[str, ...] = ()  # those that load after it, though for all that is known it reads them
    maps_itself: bool = False  # its mapping reads it through a view
    master: str | None = None  # the entry whose `marts` asks for it
    retries: Retries = ONCE
    # Held during a verification, so that a run can limit how many go on at once.
    comparing: AbstractContextManager[Any] = field(default=nullcontext(), repr=False, compare=False)
    table_read: TableRead | None = field(default=None, repr=False, compare=False)  # as part of a run
    # After any work by hand, it is told whether the table changed, and gives notes for the result.
    on_done: Callable[[bool], Sequence[Note]] = field(default=lambda _: (), repr=False, compare=False)
    # The read that `load` leaves open, so that `verify` sees the same snapshot.
    _open_reads: list[TableRead] = field(default_factory=list, repr=False, compare=False)
    # Stands for a run's id when the table is loaded outside any run.
    _fallback_run_id: str = field(default_factory=new_run_id, repr=False, compare=False)
    # The verifications of a drop folder's files in the last load.
    _file_checks: list[Reconciliation] = field(default_factory=list, repr=False, compare=False)

    @property
    def identity(self) -> Identity:
        return identity_of(self.target)

    @property
    def origin(self) -> DatabaseTable | None:
        """The database table or query that it reads, if any."""
        origin = self.source.table if isinstance(self.source, TableFeed) else self.source
        return origin if isinstance(origin, DatabaseTable) else None

    @property
    def database(self) -> Database | None:
        """The database that it reads, if any."""
        return self.origin.database if self.origin else None

    @property
    def inputs(self) -> tuple[DatabaseTable, ...]:
        """All the database tables and queries that it reads. A mapping has several, and no `origin`."""
        if self.origin:
            return (self.origin,)
        return tuple(table for table in self.source.inputs if isinstance(table, DatabaseTable))

    @property
    def screened_parents(self) -> list[str]:
        """The tables that its reference screens refer to."""
        references = (screen for screen in self.options.screens if screen.type == "reference" and screen.enabled)
        return [str(screen.arguments["to"]) for screen in references]

    @property
    def reads_its_own_database(self) -> bool:
        return any(table.database.address.place == self.identity[0] for table in self.inputs)

    def reads_a_view(self, session: Session) -> bool:
        """Return whether it reads a view, which may be made from any table of the plan. `session` is on its source."""
        for name in self.unplanned:
            if name is None:
                return True
            found, _ = locate(session, name)
            if found.name not in session.tables(found.schema, views=False):
                return True
        return False

    @contextmanager
    def _opening_source(self, run_id: str | None, mode: str | None = None) -> Iterator[tuple[Table, Database | None]]:
        """Yield its source as the run sees it, and the database or snapshot that this is in."""
        if self.table_read is None:
            yield self.source, self.database
            return
        assert self.origin
        with ExitStack() as held:
            try:
                database = held.enter_context(self.table_read.reading(self.origin))
            except Error:  # which the ledger must have, like any other failed try
                with begin_attempt(self.target, self.source.label, run_id, writes=True, mode=mode):
                    raise
            held.enter_context(task_with(unchecked=self.table_read.unchecked))
            if database is self.database:
                yield self.source, database
            else:
                yield source_of(DatabaseTable(database, self.origin.relation), self.options), database

    @property
    def verifies(self) -> bool:
        """Whether a verification follows its load. An interval or a dry run asks for less than the whole source."""
        return bool(self.options.verify) and not self.options.interval and not self.options.dry_run

    @property
    def _verifies_in_full(self) -> bool:
        return self.verifies and self.options.verify is True

    def load(self, run_id: str | None = None) -> LoadResult:
        """Load the table. If it is to be verified, only that can complete a nightly run that lacks it."""
        self._end_read()
        table_read = self._read_to_share_with_verify()
        if table_read is None:
            return self._with_retries(self.try_load, run_id)
        self._open_reads.append(table_read)
        weakref.finalize(self, table_read.instant.close)
        try:
            return self._with_retries(replace(self, table_read=table_read).try_load, run_id)
        except BaseException:
            self._end_read()
            raise

    def _read_to_share_with_verify(self) -> TableRead | None:
        """Return a read by which `load` and `verify` see one snapshot of the source, if they can.

        That is only under `dwtools run`, where nobody can leave the notebook idle while the snapshot is held.
        """
        origin = self.origin
        if not (journal.run_id() and self.verifies and origin):
            return None
        is_home = origin.database.address.place == self.target.database.address.place
        if is_home and not origin.is_named:
            return None
        return TableRead(SourceState(origin.database, [origin.relation], is_home=is_home), origin.relation)

    def _end_read(self) -> None:
        while self._open_reads:
            self._open_reads.pop().instant.close()

    @_in_plan_context
    def _with_retries(self, step: Callable[[str | None], Done], run_id: str | None) -> Done:
        """Run a load or a verification outside a nightly run's queue, with the plan's retries and the table's log."""
        if self.options.dry_run:
            return step(run_id)
        run = run_id or journal.run_id() or self._fallback_run_id

        def attempt() -> Done:
            with self.target.database.session(write=True) as session:
                refuse_other_environment(Ledger.open(session))
            return step(run_id)

        with logging_for(self.name, run), task_with(runs=(run,)):
            try:
                done = self.retries(self.name, attempt)
            except Exception as error:
                record(f"{self.name} failed. {error_for_log(error)}")
                raise
            record(str(done or f"{self.name} had nothing to verify"))
            return self._after_work(done)

    def _after_work(self, done: Done) -> Done:
        """Tell `on_done` whether the table changed, and add its notes to the result."""
        if isinstance(done, LoadResult):
            is_changed = bool(done.inserted or done.updated or done.deleted)
        else:
            is_changed = isinstance(done, Reconciliation) and done.repaired > 0
        notes = self.on_done(is_changed)
        if done is None or not notes:
            return done
        return replace(done, notes=(*done.notes, *notes))

    @_in_plan_context
    def try_load(self, run_id: str | None, checks: dict[str, Reconciliation] | None = None) -> LoadResult:
        """Load the table once, without retries. If the load is as good as a verification, that goes to `checks`."""
        options = self.options
        run_id = run_id or journal.run_id()
        self._file_checks.clear()
        with recording(self.target, self.source.label, run_id, writes=not options.dry_run):
            self._halt_if_input_abandoned()
        if options.capture == "log" and self.table_read and self.table_read.loaded_from:
            # It has been read whole, and is to catch up with a snapshot. Another whole read would overtake that too.
            options = options.model_copy(update={"full": False})

        implied_check: Reconciliation | None = None

        def on_planned(plan: LoadPlan) -> None:
            nonlocal implied_check
            if checks is not None and self._verifies_in_full and not isinstance(self.source, DropFolder):
                implied_check = implied(plan)

        with citing(self._cite), self._opening_source(run_id) as (source, database), self._using_ranges():
            if self.table_read:
                self.table_read.begin_load()
            result = run_loads(
                KINDS[options.kind].planner,
                source,
                self.target,
                options,
                run_id,
                settles=not self.verifies,
                prepare=partial(self._prepare_for_load, run_id),
                verify=partial(self._verify_file, run_id) if self.verifies else None,
                on_read=partial(self._on_read, source, database),
                on_planned=on_planned,
            )
        if self.table_read:
            self.table_read.loaded_from = database
        if checks is not None and implied_check:
            checks[self.name] = implied_check
        return result

    def _halt_if_input_abandoned(self) -> None:
        """Halt if it reads a table that has left the plan, since its figures would be stale."""
        if self.has_given_source and not self.plan_file:
            return
        states_its_inputs = self.options.after is not None
        reader = Reader(self.name, self.target.database, _plan_id(self), self.planned, states_its_inputs)
        if not self.has_given_source:
            halt_if_source_abandoned(reader, self.inputs)
        lookups = (*self.options.reads, *self.source.needs)
        key_columns = getattr(self.options, "dimensions", None)
        if lookups or key_columns is not None:
            halt_if_lookup_abandoned(reader, self.target, lookups, key_columns)

    def _is_planned(self, table: TableName) -> bool:
        return self.planned.entry_for(self.target.database, table) is not None

    def _prepare_for_load(
        self, run_id: str | None, source: Table, options: LoadOptions, is_dropped: bool
    ) -> tuple[Table, LoadOptions]:
        """Have the kind prepare a source, and record a failure in the ledger. A drop folder records its own."""
        prepare = KINDS[self.options.kind].prepare
        if is_dropped:
            return prepare(source, options, is_dropped)
        with recording(self.target, source.label, run_id, writes=not options.dry_run):
            return prepare(source, options, is_dropped)

    def _on_read(self, source: Table, database: Database | None, load: LoadContext, conformed: Conformed) -> Additions:
        """Halt if the entry was renamed, and return the read's notes on the rows that have just been read."""
        if self.location.file:
            halt_if_entry_renamed(load, conformed.extract, shown(self.location.file), self._is_planned, self.source)
        if self.table_read and database:
            _record_read(self.table_read, load, conformed, source)
            return Additions(notes=self.table_read.notes(database))
        return Additions()

    def _verify_file(self, run_id: str | None, file: Table, options: LoadOptions) -> None:
        """Verify and repair the table by a file of its drop folder, before that is archived."""
        check = self._repair(file, options, run_id)
        self._file_checks.append(check)
        if check.remaining:
            raise DataError(f"{check.table} still differs from {file.label}, which was not archived. Run again.")

    def _using_ranges(self) -> AbstractContextManager[None]:
        """Allow ranges from an earlier snapshot if a full verification follows, or no other table need agree."""
        if self.table_read is None or self.table_read.instant.is_asked:
            return nullcontext()
        return task_with(mixes_instants=self._verifies_in_full or not self.table_read.instant.has_many_tables)

    def verify(self, run_id: str | None = None) -> Reconciliation | None:
        """Verify and repair the table as the plan says. None if the plan says not to.

        A drop folder's files are verified by `load`, before each is archived, and this gives what that found.
        """
        table = replace(self, table_read=self._open_reads[-1]) if self._open_reads else self
        try:
            return self._with_retries(table.try_verify, run_id) if self.verifies else None
        finally:
            self._end_read()

    @_in_plan_context
    def try_verify(self, run_id: str | None) -> Reconciliation | None:
        """Verify and repair the table once, without retries. If its snapshot was lost, it is first loaded again."""
        if isinstance(self.source, DropFolder):
            return _combined(self._file_checks) if self._file_checks else None
        run_id = run_id or journal.run_id()
        if isinstance(self.source, Function):
            return self._verify_function(self.source, run_id)
        for loads_left in reversed(range(_MOST_LOADS)):
            with citing(self._cite), self._opening_source(run_id, VERIFY) as (source, database):
                if self.table_read is None or self.table_read.is_loaded_from(database):
                    return self._repair(*self._prepared(source), run_id)
            if loads_left:
                self.try_load(run_id)  # or what was written since its snapshot would count as a repair
        raise TransientError(f"The snapshot of {self.source.label} was lost each time that it was taken. Run again.")

    def _verify_function(self, function: Function, run_id: str | None) -> Reconciliation:
        """Verify by the rows that the load was given, if those were all. Any others may be newer, and so no repair."""
        loaded = function.last_whole_call
        function.last_whole_call = None
        with citing(self._cite):
            return self._repair(*self._prepared(loaded or function.call(None)[0]), run_id, is_newer=loaded is None)

    def _cite(self, error: Error) -> Error:
        """Give an error the line to fix, unless the data or a database is at fault."""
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

    def _repair(
        self, source: Table, options: LoadOptions, run_id: str | None, is_newer: bool = False
    ) -> Reconciliation:
        narrowing = None
        if isinstance(self.options.verify, Narrowing) and not self.options.full:
            narrowing = self.options.verify
        from_read: dict[str, Any] = {}
        if is_newer:
            from_read = {"is_overtaken": lambda: True}
        if self.table_read:
            from_read = {"is_overtaken": self.table_read.is_overtaken, "doubts": self.table_read.doubts}
        with self.comparing:
            return run_reconcile(source, self.target, options, True, run_id, narrowing, **from_read)

    @_in_plan_context
    def reconcile(self, repair: bool = False) -> Reconciliation:
        """Compare the table with its source in full, whatever the plan says."""
        self._halt_if_input_abandoned()
        with citing(self._cite):
            source, options = self._prepared(self.source)
            found = run_reconcile(source, self.target, options, repair, journal.run_id())
        return self._after_work(found) if repair else found

    @property
    def settings(self) -> dict[str, str]:
        return self.options.shown

    def _repr_html_(self) -> str:
        return render("plan", tables=[self])


def _record_read(table_read: TableRead, load: LoadContext, conformed: Conformed, source: Table) -> None:
    """Record how a load has read its source."""
    rows = load.source
    table_read.is_read_ahead = isinstance(source, TableFeed) and source.is_read_ahead
    if table_read.is_read_ahead:  # any snapshot that was taken by now, by any worker, would take the table back
        table_read.instant.move_on()
    table_read.is_read_in_parts = isinstance(rows, Split) and bool(rows.instant) and not rows.is_of_one_instant
    table_read.is_read_whole = conformed.is_whole


def _combined(checks: list[Reconciliation]) -> Reconciliation:
    """Return one verification for all of a drop folder's files, with the differences of the last that had any."""
    found = next((check.found for check in reversed(checks) if check.found.differing), checks[-1].found)
    notes = tuple(dict.fromkeys(note for check in checks for note in check.notes))
    return replace(checks[-1], found=found, repaired=sum(check.repaired for check in checks), notes=notes)
