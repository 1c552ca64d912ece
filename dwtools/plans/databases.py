"""The databases that a plan loads: the warehouse and its marts. A run begins and ends in the ledger of each."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from dwtools.config.project import within
from dwtools.core.errors import Error
from dwtools.dialects import Session, TableName
from dwtools.ledger.chain import log_run
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.parts import KEPT, UNSELECTED, Passed
from dwtools.ledger.runs import Terms, begin_run, end_run, flag_holder, new_run_id, read_flag, read_run, standing_run
from dwtools.loading.drop_folder.folder import DropFolder
from dwtools.plans.environment_check import refuse_other_environment
from dwtools.plans.locations import Locations
from dwtools.plans.plan_table import PlanTable
from dwtools.tables import Database, DatabaseTable
from dwtools.tables.database import locate, table_name
from dwtools.verdict.from_ledger import outcomes_of_run
from dwtools.verdict.outcome import TableOutcome

_MART_WAIT = 120.0  # seconds. A mart's file that a reader has left open must not hold up the night.
_BRIEF_WAIT = 5.0  # seconds, for a look that can be done without


@dataclass(frozen=True)
class RecordedRun:
    """What one database's ledger has on a run that has ended."""

    started_at: datetime
    seconds: float
    is_finished: bool  # it reached its end, and was not stopped
    flag: str | None
    tables: tuple[TableOutcome, ...]  # under their names in the plan


@dataclass(frozen=True, eq=False)
class PlanDatabase:
    """The warehouse or a mart, with the tables that a plan loads into it."""

    spelled: str  # its name, as the plan writes it
    database: Database
    is_mart: bool
    tables: Mapping[str, TableName]  # by their names in the plan
    passed: Mapping[str, Passed] = field(default_factory=dict)  # the tables that one run does not load
    terms: Terms = field(default_factory=Terms)  # by the tables' names in the plan
    readers: tuple[PlanTable, ...] = ()  # the tables that read something in it which the plan does not load

    @property
    def place(self) -> str:
        return self.database.address.place

    @property
    def to_load(self) -> list[str]:
        return [name for name in self.tables if name not in self.passed]

    @property
    def left_out(self) -> dict[str, str]:
        """The tables that are disabled or not selected, each with the reason."""
        return {name: passed.reason for name, passed in self.passed.items() if passed.reason != KEPT}

    @property
    def judged(self) -> tuple[str, ...]:
        """The tables on which the run's verdict rests."""
        return tuple(name for name in self.tables if name not in self.left_out)

    def with_passed(self, passed: Mapping[str, Passed]) -> "PlanDatabase":
        """Return it for one run, given all the tables of the plan that this run does not load."""
        is_part = any(each.reason == UNSELECTED for each in passed.values())
        passed_here = {name: passed[name] for name in self.tables if name in passed}
        return replace(self, passed=passed_here, terms=replace(self.terms, is_part=is_part))

    def to_json(self) -> dict[str, Any]:
        """Return what the runner needs to end a run in it. That has no password."""
        return {
            "name": self.spelled,
            "is_mart": self.is_mart,
            "tables": {name: [table.name, table.schema] for name, table in self.tables.items()},
            "passed": {name: vars(passed) for name, passed in self.passed.items()},
            "file": self.terms.file,
            "project": self.terms.project,
        }

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "PlanDatabase":
        name = values["name"]
        with within(Path(values["project"])):
            database = Locations().mart(name) if values["is_mart"] else Locations(name).resolve_warehouse()
        tables = {key: TableName(*table) for key, table in values["tables"].items()}
        passed = {key: Passed(**fields) for key, fields in values["passed"].items()}
        terms = Terms(file=values["file"], project=values["project"])
        return cls(name, database, values["is_mart"], tables, terms=terms).with_passed(passed)

    @contextmanager
    def ledger(self, write: bool = False) -> Iterator[Ledger]:
        database = Database(self.database.address, _MART_WAIT) if self.is_mart else self.database
        with database.session(write=write) as session:
            yield Ledger.open(session)

    def recorded_names(self, session: Session) -> dict[str, str]:
        """Return the name that the ledger has for each table, by its name in the plan."""
        names = {}
        for name, table in self.tables.items():
            stored = locate(session, table)[0] if table.schema else table
            names[name] = str(stored)
        return names

    def folded_names(self, session: Session) -> dict[str, str]:
        """Return `recorded_names`, with the ledger's names in lower case."""
        return {name: recorded.casefold() for name, recorded in self.recorded_names(session).items()}

    def begin(self, run_id: str, **origin: str | None) -> None:
        """Record the start of a run, which sets the completion flag to `I`."""
        with self.ledger(write=True) as ledger:
            refuse_other_environment(ledger)
            names = self.recorded_names(ledger.session)
            judged = [names[name] for name in self.judged]
            passed = {names[name]: each for name, each in self.passed.items()}
            begin_run(ledger, run_id, judged, passed, self._recorded_terms(ledger.session, names), **origin)
            log_run(ledger, run_id)

    def _recorded_terms(self, session: Session, names: Mapping[str, str]) -> Terms:
        """Return its terms under the ledger's names. A table that reads a view needs every table that it waits for."""
        needs = dict(self.terms.after)
        for table in self.readers:
            if table.reads_a_view(session):
                needs[table.name] = [name for name in (*table.after, *table.behind) if name in self.tables]
        folded = {name: recorded.casefold() for name, recorded in names.items()}
        verified = [folded[name] for name in self.terms.verified]
        after = {folded[name]: [folded[other] for other in others] for name, others in needs.items()}
        return replace(self.terms, verified=verified, after=after)

    def record_stopped_run(self) -> None:
        """Lower the flag, by recording a run that stopped at once.

        A night that cannot start must not leave last night's `1` for downstream jobs to find.
        """
        with suppress(Error):
            with self.ledger() as ledger:
                has_flag = flag_holder(ledger) is not None
                last = standing_run(ledger, self.terms, [str(table).casefold() for table in self.tables.values()])
            database = self
            if last and not self.tables:  # the plan is too faulty to tell them
                database = replace(self, tables={name: table_name(name) for name in last.table_names})
            if has_flag and (last or database.tables):
                run_id = new_run_id()
                database.begin(run_id)
                with self.ledger(write=True) as ledger:
                    end_run(ledger, run_id, "stopped")
                    log_run(ledger, run_id)

    def end(self, run_id: str, finished: bool) -> RecordedRun | None:
        """Record the end of a run, and return how its tables fared. Return None if the run never began here.

        Without `finished`, a run that has recorded no end is recorded as stopped, and any other is only read.
        """
        with self.ledger(write=True) as ledger:
            run = read_run(ledger, run_id)
            if run and (finished or run.status in ("running", "dead")):
                end_run(ledger, run_id, "finished" if finished else "stopped")
                log_run(ledger, run_id)
                run = read_run(ledger, run_id)
            if run is None:
                return None
            plan_names = {folded: name for name, folded in self.folded_names(ledger.session).items()}
            tables = tuple(self._named_as_in_plan(table, plan_names) for table in outcomes_of_run(ledger, run))
            seconds = ((run.ended_at or run.started_at) - run.started_at).total_seconds()
            return RecordedRun(run.started_at, seconds, run.status == "finished", read_flag(ledger), tables)

    def _named_as_in_plan(self, table: TableOutcome, plan_names: Mapping[str, str]) -> TableOutcome:
        if table.name.casefold() in plan_names:
            return replace(table, name=plan_names[table.name.casefold()])
        # Under one `dwtools run`, another plan may have added tables.
        return replace(table, name=f"{self.spelled}:{table.name}") if self.is_mart else table

    def unreachable_message(self, reason: object) -> str:
        return f"The mart {self.spelled} could not be reached. {reason}"


def briefly(database: Database) -> Database:
    """Return a database that does not wait long for a file which another process has open."""
    return Database(database.address, _BRIEF_WAIT)


def databases_of(locations: Locations, targets: Mapping[str, DatabaseTable], file: str) -> tuple[PlanDatabase, ...]:
    """Return the databases of the plan in `file`. The warehouse comes first."""
    terms = Terms(file=file, project=str(locations.root))
    warehouse = locations.resolve_warehouse()
    tables: dict[Database, dict[str, TableName]] = {warehouse: {}}
    for name, target in targets.items():
        assert isinstance(target.relation, TableName)
        tables.setdefault(target.database, {})[name] = target.relation
    databases = [PlanDatabase(locations.home, warehouse, False, tables.pop(warehouse), terms=terms)]
    for mart, mart_tables in tables.items():
        databases.append(PlanDatabase(mart.label, mart, True, mart_tables, terms=terms))
    return tuple(databases)


def with_terms(database: PlanDatabase, plan_tables: Sequence[PlanTable]) -> PlanDatabase:
    """Return it with the terms on which its flag may rise: which tables must be verified, and which need which."""
    tables = [table for table in plan_tables if table.name in database.tables]
    # A drop folder's files are verified as they load.
    verified = [table.name for table in tables if table.verifies and not isinstance(table.source, DropFolder)]
    after = {}
    for table in tables:
        if needs := [name for name in table.after if name in database.tables]:
            after[table.name] = needs
    readers = tuple(table for table in tables if table.unplanned and table.reads_its_own_database)
    return replace(database, terms=replace(database.terms, verified=verified, after=after), readers=readers)
