"""The databases that a plan loads: the warehouse and its marts. A run begins and ends in the ledger of each."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from dwtools.core.errors import Error
from dwtools.dialects import Session, TableName
from dwtools.jobs.outcome import Mart, Outcome, outcomes_in
from dwtools.jobs.places import Places
from dwtools.jobs.summary import RunSummary
from dwtools.ledger.book import Ledger, now
from dwtools.ledger.runs import begin_run, end_run, new_run_id, read_flag, read_run
from dwtools.tables import Database, DatabaseTable
from dwtools.tables.database import locate

_MART_WAIT = 120.0  # seconds. A mart's file that a reader has left open must not hold up the night.


@dataclass(frozen=True, eq=False)
class Site:
    spelled: str
    database: Database
    is_mart: bool
    tables: Mapping[str, TableName]  # by their names in the plan

    def to_json(self) -> list[Any]:
        return [self.spelled, self.is_mart, {name: [t.name, t.schema] for name, t in self.tables.items()}]

    @classmethod
    def from_json(cls, spelled: str, is_mart: bool, tables: Mapping[str, Any]) -> "Site":
        database = Places().mart(spelled) if is_mart else Places(spelled).warehouse
        return cls(spelled, database, is_mart, {name: TableName(*table) for name, table in tables.items()})

    @contextmanager
    def ledger(self, write: bool = False) -> Iterator[Ledger]:
        database = Database(self.database.address, _MART_WAIT) if self.is_mart else self.database
        with database.session(write=write) as session:
            yield Ledger(session)

    def _recorded_names(self, session: Session) -> dict[str, str]:
        return {name: str(locate(session, t)[0] if t.schema else t) for name, t in self.tables.items()}

    def begin(self, run_id: str, **origin: str | None) -> None:
        with self.ledger(write=True) as ledger:
            begin_run(ledger, run_id, list(self._recorded_names(ledger.session).values()), **origin)

    def lower_flag(self) -> None:
        """A night that cannot start must not leave last night's `1` for downstream jobs to find."""
        with suppress(Error):
            with self.ledger() as ledger:
                has_flag = read_flag(ledger) is not None
            if has_flag:
                self.begin(run_id := new_run_id())
                with self.ledger(write=True) as ledger:
                    end_run(ledger, run_id, "stopped")

    def end(self, run_id: str, finished: bool) -> RunSummary | None:
        """How its own tables fared. None if the run never began here."""
        with self.ledger(write=True) as ledger:
            if (run := read_run(ledger, run_id)) and (finished or run.status == "running"):
                end_run(ledger, run_id, "finished" if finished else "stopped")
                run = read_run(ledger, run_id)
            if run is None:
                return None
            # Under one `dwtools run`, another plan may have added tables.
            own = {recorded.casefold(): name for name, recorded in self._recorded_names(ledger.session).items()}
            prefix = f"{self.spelled}:" * self.is_mart
            tables = tuple(
                replace(table, name=own.get(table.name.casefold(), prefix + table.name))
                for table in outcomes_in(ledger, run)
            )
            seconds = ((run.ended_at or run.started_at) - run.started_at).total_seconds()
            problem = "" if run.status == "finished" else "The run's end was never recorded."
            return RunSummary(run_id, run.started_at, seconds, tables, read_flag(ledger), problem)

    def unreachable(self, reason: object) -> tuple[Mart, tuple[Outcome, ...]]:
        mart = Mart(self.spelled, None, f"The mart {self.spelled} could not be reached. {reason}", tuple(self.tables))
        return mart, tuple(Outcome.unrecorded(name, mart.problem) for name in self.tables)


def sites_of(places: Places, targets: Mapping[str, DatabaseTable]) -> tuple[Site, ...]:
    """The warehouse comes first."""
    tables: dict[Database, dict[str, TableName]] = {places.warehouse: {}}
    for name, target in targets.items():
        assert isinstance(target.relation, TableName)
        tables.setdefault(target.database, {})[name] = target.relation
    return tuple(
        Site(database.label if i else places.home, database, i > 0, own)
        for i, (database, own) in enumerate(tables.items())
    )


@contextmanager
def turn_at(sites: Sequence[Site], run_id: str, **origin: str | None) -> Iterator[dict[Site, Error]]:
    """Wait for any other run that is loading them, then begin in each. Gives the marts that cannot be reached."""
    down: dict[Site, Error] = {}

    @contextmanager
    def reaching(site: Site) -> Iterator[None]:
        try:
            yield
        except Error as error:
            if not site.is_mart:
                for mart in sites[1:]:
                    mart.lower_flag()
                raise
            down[site] = error

    with ExitStack() as held:
        for site in sorted(sites, key=lambda site: site.database.address.place):  # so two plans cannot deadlock
            with reaching(site):
                held.enter_context(_lock(site))
        for site in sites:
            if site not in down:
                with reaching(site):
                    site.begin(run_id, **origin)
        yield down


@contextmanager
def _lock(site: Site) -> Iterator[None]:
    held = ExitStack()
    try:
        held.enter_context(held.enter_context(site.database.session(write=True)).lock("the nightly run"))
        yield
    finally:
        with suppress(Error):  # a database that has gone took its lock with it, and the run's end will say so
            held.close()


def conclude(sites: Sequence[Site], run_id: str, finished: bool) -> RunSummary:
    """End the run everywhere, and give the verdict. It has every table of every site, whatever cannot be read."""
    parts = [_conclude(site, run_id, finished) for site in sites]
    return replace(
        parts[0],
        tables=tuple(table for part in parts for table in part.tables),
        marts=tuple(mart for part in parts for mart in part.marts),
        problem=next((part.problem for part in parts if part.problem), ""),
    )


def _conclude(site: Site, run_id: str, finished: bool) -> RunSummary:
    failure = None
    try:
        if summary := site.end(run_id, finished):
            marts = (Mart(site.spelled, summary.flag, "", tuple(table.name for table in summary.tables)),)
            return replace(summary, marts=marts) if site.is_mart else summary
        site.lower_flag()
    except Error as error:
        failure = error
    if site.is_mart:
        mart, tables = site.unreachable(failure or "It answers now, but did not when the run began.")
        return RunSummary(run_id, now(), 0, tables, marts=(mart,))
    problem = f"The ledger could not be read. {failure}" if failure else "The run's start was never recorded."
    return RunSummary(run_id, now(), 0, tuple(Outcome(name, None) for name in site.tables), problem=problem)
