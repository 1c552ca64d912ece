"""The locks that a run holds in its databases: one that keeps other runs out, and one that shows it to be alive."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field

from dwtools.config.connections import cite_connection
from dwtools.core import journal, lock_names
from dwtools.core.errors import Error
from dwtools.plans.databases import PlanDatabase
from dwtools.plans.retries import Retries
from dwtools.runs.lease import Lease
from dwtools.tables import Database


@dataclass
class LivenessLocks:
    """A run's sign of life in each database, which it keeps from its start to its end."""

    run_id: str
    _leases: dict[PlanDatabase, Lease] = field(default_factory=dict)

    def take(self, plan_database: PlanDatabase) -> None:
        if plan_database in self._leases:  # its lease looks after itself
            return
        name = lock_names.live_run(self.run_id)
        if journal.run_id() != self.run_id:
            self._leases[plan_database] = Lease.take(plan_database.database, name, is_single_use=True)
            return
        # This is a kernel. The runner has the lock, unless the notebook is a user's own.
        without_waiting = Database(plan_database.database.address, 0)
        with suppress(Error):
            self._leases[plan_database] = Lease.take(without_waiting, name, is_single_use=True)

    def close(self) -> None:
        while self._leases:
            _, lease = self._leases.popitem()
            lease.close()


@dataclass
class RunLocks:
    """The locks that keep other runs out, while one stage of a run works."""

    leases: dict[Database, Lease] = field(default_factory=dict)
    unreachable: dict[PlanDatabase, Error] = field(default_factory=dict)  # marts


@contextmanager
def lock_and_begin(
    databases: Sequence[PlanDatabase],
    liveness: LivenessLocks,
    origin: Mapping[str, str | None],
    retries: Retries,
    mart_retries: Retries,
) -> Iterator[RunLocks]:
    """Wait for any other run that is loading these databases, then begin the run in each.

    A mart that cannot be reached is noted. If the warehouse cannot be, the marts' flags are lowered and it is an error.
    """
    locks = RunLocks()
    held = ExitStack()

    def lock(plan_database: PlanDatabase) -> None:
        lease = Lease.take(plan_database.database, lock_names.NIGHTLY_RUN)
        locks.leases[plan_database.database] = held.enter_context(closing(lease))

    def begin(plan_database: PlanDatabase) -> None:
        locks.leases[plan_database.database].renew()
        liveness.take(plan_database)
        plan_database.begin(liveness.run_id, **origin)

    def attempt(step: Callable[[PlanDatabase], None], plan_database: PlanDatabase) -> None:
        retry = mart_retries if plan_database.is_mart else retries
        try:
            retry("The run's start", lambda: step(plan_database))
        except Error as error:
            cite_connection(error)
            if not plan_database.is_mart:
                for mart in databases[1:]:
                    mart.record_stopped_run()
                raise
            locks.unreachable[plan_database] = error

    with held:
        for database in sorted(databases, key=lambda database: database.place):  # so two plans cannot deadlock
            attempt(lock, database)
        for database in databases:
            if database not in locks.unreachable:
                attempt(begin, database)
        yield locks
