"""The databases that a plan loads: the warehouse and its marts. A run begins and ends in the ledger of each."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dwtools.config.project import within
from dwtools.core.errors import Error
from dwtools.dialects import Session, TableName
from dwtools.ledger.chain import log_run
from dwtools.ledger.ledger import Ledger, now
from dwtools.ledger.parts import KEPT, UNSELECTED, Passed
from dwtools.ledger.runs import Terms, begin_run, end_run, flag_holder, new_run_id, read_flag, read_run, standing_run
from dwtools.loading.drop_folder.folder import DropFolder
from dwtools.plans.environment_check import refuse_other_environment
from dwtools.plans.locations import Locations
from dwtools.plans.plan_table import PlanTable
from dwtools.tables import Database, DatabaseTable
from dwtools.tables.database import locate, table_name
from dwtools.verdict.outcome import Mart, TableOutcome, outcomes_in
from dwtools.verdict.summary import RunSummary

_MART_WAIT = 120.0  # seconds. A mart's file that a reader has left open must not hold up the night.


@dataclass(frozen=True, eq=False)
class PlanDatabase:
    spelled: str
    database: Database
    is_mart: bool
    tables: Mapping[str, TableName]  # by their names in the plan
    passed: Mapping[str, Passed] = field(default_factory=dict)  # those that one run does not load
    terms: Terms = field(default_factory=Terms)  # by the tables' names in the plan
    readers: tuple[PlanTable, ...] = ()  # those that read something in it which the plan does not load

    def passing(self, passed: Mapping[str, Passed]) -> "PlanDatabase":
        terms = replace(self.terms, is_part=any(why.reason == UNSELECTED for why in passed.values()))
        return replace(self, passed={name: passed[name] for name in self.tables if name in passed}, terms=terms)

    @property
    def to_load(self) -> list[str]:
        return [name for name in self.tables if name not in self.passed]

    @property
    def left_out(self) -> dict[str, str]:
        return {name: passed.reason for name, passed in self.passed.items() if passed.reason != KEPT}

    @property
    def judged(self) -> tuple[str, ...]:
        """The tables on which the run's verdict rests."""
        return tuple(name for name in self.tables if name not in self.left_out)

    def to_json(self) -> list[Any]:
        tables = {name: [t.name, t.schema] for name, t in self.tables.items()}
        passed = {name: vars(passed) for name, passed in self.passed.items()}
        return [self.spelled, self.is_mart, tables, passed, self.terms.file, self.terms.project]

    @classmethod
    def from_json(
        cls, spelled: str, is_mart: bool, tables: Mapping[str, Any], passed: Mapping[str, Any], file: str, project: str
    ) -> "PlanDatabase":
        with within(Path(project)):
            database = Locations().mart(spelled) if is_mart else Locations(spelled).warehouse
        names = {name: TableName(*table) for name, table in tables.items()}
        site = cls(spelled, database, is_mart, names, terms=Terms(file=file, project=project))
        return site.passing({name: Passed(**fields) for name, fields in passed.items()})

    @contextmanager
    def ledger(self, write: bool = False) -> Iterator[Ledger]:
        database = Database(self.database.address, _MART_WAIT) if self.is_mart else self.database
        with database.session(write=write) as session:
            yield Ledger(session)

    def recorded_names(self, session: Session) -> dict[str, str]:
        return {name: str(locate(session, t)[0] if t.schema else t) for name, t in self.tables.items()}

    def begin(self, run_id: str, **origin: str | None) -> None:
        with self.ledger(write=True) as ledger:
            refuse_other_environment(ledger)
            names = self.recorded_names(ledger.session)
            passed = {names[name]: why for name, why in self.passed.items()}
            folded = {name: recorded.casefold() for name, recorded in names.items()}
            verified = [folded[name] for name in self.terms.verified]
            needs = dict(self.terms.after)
            for table in self.readers:
                if table.reads_a_view(ledger.session):
                    needs[table.name] = [name for name in (*table.after, *table.behind) if name in self.tables]
            after = {folded[name]: [folded[other] for other in others] for name, others in needs.items()}
            terms = replace(self.terms, verified=verified, after=after)
            begin_run(ledger, run_id, [names[name] for name in self.judged], passed, terms, **origin)
            log_run(ledger, run_id)

    def lower_flag(self) -> None:
        """A night that cannot start must not leave last night's `1` for downstream jobs to find."""
        with suppress(Error):
            with self.ledger() as ledger:
                has_flag = flag_holder(ledger) is not None
                last = standing_run(ledger, self.terms, [str(table).casefold() for table in self.tables.values()])
            site = self
            if last and not self.tables:  # the plan is too faulty to tell them
                site = replace(self, tables={name: table_name(name) for name in last.table_names})
            if has_flag and (last or site.tables):
                site.begin(run_id := new_run_id())
                with self.ledger(write=True) as ledger:
                    end_run(ledger, run_id, "stopped")
                    log_run(ledger, run_id)

    def end(self, run_id: str, finished: bool) -> RunSummary | None:
        """How its own tables fared. None if the run never began here."""
        with self.ledger(write=True) as ledger:
            if (run := read_run(ledger, run_id)) and (finished or run.status in ("running", "dead")):
                end_run(ledger, run_id, "finished" if finished else "stopped")
                log_run(ledger, run_id)
                run = read_run(ledger, run_id)
            if run is None:
                return None
            # Under one `dwtools run`, another plan may have added tables.
            own = {recorded.casefold(): name for name, recorded in self.recorded_names(ledger.session).items()}
            prefix = f"{self.spelled}:" * self.is_mart
            tables = tuple(
                replace(table, name=own.get(table.name.casefold(), prefix + table.name))
                for table in outcomes_in(ledger, run)
            )
            seconds = ((run.ended_at or run.started_at) - run.started_at).total_seconds()
            problem = "" if run.status == "finished" else "The run's end was never recorded."
            return RunSummary(run_id, run.started_at, seconds, tables, read_flag(ledger), problem)

    def unreachable(self, reason: object) -> tuple[Mart, tuple[TableOutcome, ...]]:
        mart = Mart(self.spelled, None, f"The mart {self.spelled} could not be reached. {reason}", self.judged)
        return mart, tuple(TableOutcome.unrecorded(name, mart.problem) for name in self.judged)


def sites_of(places: Locations, targets: Mapping[str, DatabaseTable], file: str) -> tuple[PlanDatabase, ...]:
    """Return the databases of the plan in `file`. The warehouse comes first."""
    terms = Terms(file=file, project=str(places.root))
    tables: dict[Database, dict[str, TableName]] = {places.warehouse: {}}
    for name, target in targets.items():
        assert isinstance(target.relation, TableName)
        tables.setdefault(target.database, {})[name] = target.relation
    return tuple(
        PlanDatabase(database.label if i else places.home, database, i > 0, own, terms=terms)
        for i, (database, own) in enumerate(tables.items())
    )


def with_terms(site: PlanDatabase, tables: Sequence[PlanTable]) -> PlanDatabase:
    """A drop folder's files are verified as they load."""
    own = [table for table in tables if table.name in site.tables]
    verified = [table.name for table in own if table.verifies and not isinstance(table.source, DropFolder)]
    after = {table.name: needs for table in own if (needs := [name for name in table.after if name in site.tables])}
    readers = tuple(table for table in own if table.unplanned and table.reads_its_own_database)
    return replace(site, terms=replace(site.terms, verified=verified, after=after), readers=readers)


def conclude(
    sites: Sequence[PlanDatabase], run_id: str, end: Callable[[PlanDatabase], RunSummary | None]
) -> RunSummary:
    """End the run everywhere, and give the verdict. It has every table of every site, whatever cannot be read."""
    parts = [_conclude(site, run_id, end) for site in sites]
    return replace(
        parts[0],
        tables=tuple(table for part in parts for table in part.tables),
        marts=tuple(mart for part in parts for mart in part.marts),
        left_out=tuple(pair for site in sites for pair in site.left_out.items()),
        problem=next((part.problem for part in parts if part.problem), ""),
    )


def _conclude(site: PlanDatabase, run_id: str, end: Callable[[PlanDatabase], RunSummary | None]) -> RunSummary:
    failure = None
    try:
        if summary := end(site):
            marts = (Mart(site.spelled, summary.flag, "", tuple(table.name for table in summary.tables)),)
            return replace(summary, marts=marts) if site.is_mart else summary
        site.lower_flag()
    except Error as error:
        failure = error
    if site.is_mart:
        mart, tables = site.unreachable(failure or "It answers now, but did not when the run began.")
        return RunSummary(run_id, now(), 0, tables, marts=(mart,))
    problem = f"The ledger could not be read. {failure}" if failure else "The run's start was never recorded."
    return RunSummary(run_id, now(), 0, tuple(TableOutcome(name, None) for name in site.judged), problem=problem)
