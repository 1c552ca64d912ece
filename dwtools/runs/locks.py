"""The locks that a run holds in its databases: its turn to load, and its sign of life."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from dwtools.config.connections import cite_connection
from dwtools.core import journal, lock_names
from dwtools.core.errors import Error
from dwtools.plans.databases import PlanDatabase
from dwtools.plans.retries import Retries
from dwtools.runs.lease import Lease
from dwtools.tables import Database


@dataclass
class Life:
    run_id: str
    _held: dict[PlanDatabase, Lease] = field(default_factory=dict)

    def show(self, site: PlanDatabase) -> None:
        if site in self._held:  # its lease looks after itself
            return
        is_in_kernel = journal.run_id() == self.run_id  # where the runner has it, unless the notebook is its own
        database = Database(site.database.address, 0) if is_in_kernel else site.database
        with suppress(*[Error] * is_in_kernel):
            self._held[site] = Lease(database, lock_names.live_run(self.run_id), is_single_use=True)

    def close(self) -> None:
        while self._held:
            self._held.popitem()[1].close()


@dataclass
class Turns:
    held: dict[Database, Lease] = field(default_factory=dict)
    down: dict[PlanDatabase, Error] = field(default_factory=dict)  # the marts that cannot be reached


@contextmanager
def turn_at(
    sites: Sequence[PlanDatabase], life: Life, origin: Mapping[str, str | None], retries: Retries, for_marts: Retries
) -> Iterator[Turns]:
    """Wait for any other run that is loading them, then begin in each."""
    turns = Turns()

    def lock(site: PlanDatabase) -> None:
        turns.held[site.database] = held.enter_context(closing(Lease(site.database, lock_names.NIGHTLY_RUN)))

    def begin(site: PlanDatabase) -> None:
        turns.held[site.database].renew()
        life.show(site)
        site.begin(life.run_id, **origin)

    in_order = sorted(sites, key=lambda site: site.database.address.place)  # so two plans cannot deadlock
    with ExitStack() as held:
        for step, site in [*((lock, site) for site in in_order), *((begin, site) for site in sites)]:
            try:
                if site not in turns.down:
                    (for_marts if site.is_mart else retries)("The run's start", partial(step, site))
            except Error as error:
                cite_connection(error)
                if not site.is_mart:
                    for mart in sites[1:]:
                        mart.lower_flag()
                    raise
                turns.down[site] = error
        yield turns
