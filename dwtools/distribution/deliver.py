"""All that one workspace gets in a run."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from dwtools.core.errors import ConfigError, DataError, Error, OwnershipError
from dwtools.core.names import find, plural
from dwtools.dialects import Session
from dwtools.distribution.bindings import Binding, Bound, Survey, is_busy, origin_of
from dwtools.distribution.dataset import Dataset, Share
from dwtools.distribution.options import CLIENT_NAME, DistributionOptions
from dwtools.distribution.planner import load_share
from dwtools.distribution.recipients import Recipient
from dwtools.distribution.result import Delivery
from dwtools.distribution.withdraw import rebind, withdraw_all, withdraw_moved
from dwtools.tables import Database


@dataclass(frozen=True)
class Serving:
    warehouse: Database
    datasets: Sequence[Dataset]
    options: DistributionOptions
    has_clients: bool

    def is_for(self, recipient: Recipient, dataset: Dataset) -> bool:
        """Where there is one client, a dataset that is not declared shared is that client's."""
        if dataset.problem or (recipient.datasets is not None and not find(dataset.name, recipient.datasets)):
            return False
        return recipient.client is not None or self.is_anyones(dataset)

    def is_anyones(self, dataset: Dataset) -> bool:
        return not dataset.client and bool(find(dataset.name, self.options.shared) or not self.has_clients)

    def serve(self, survey: Survey, done: Collection[str] = ()) -> list[Delivery]:
        """No error leaves here. Datasets that are `done` are passed over."""
        recipient = survey.recipient
        found = list[Delivery]()
        datasets = [dataset for dataset in self.datasets if dataset.name not in done]
        problem = recipient.problem
        can_wait = False
        try:
            if not problem:
                # Held open, so that a file is opened, and written back, only once.
                with recipient.database.session(write=not self.options.dry_run) as session:
                    if (path := session.address.path) and (path.exists() or session.write):
                        session.ping()
                        if recipient.schema and not session.has_schemas:
                            raise ConfigError(
                                f"{session.address.label} cannot have schemas. Give each workspace a file."
                            )
                    emptied = self._hand_over(survey)
                    for dataset in datasets:
                        bound = survey.tables.get(dataset.name.casefold())
                        found += self._deliver(
                            session, recipient, dataset, bound, emptied.pop(dataset.name.casefold(), None)
                        )
                    found += (
                        Delivery(recipient.name, survey.tables[n].binding.dataset, withdrawn=count)
                        for n, count in emptied.items()
                    )
                return found
        except (Error, OSError) as error:
            problem = _told(error)
            can_wait = is_busy(error)
        served = {delivery.dataset for delivery in found}
        names = [d.name for d in datasets if self.is_for(recipient, d) and d.name not in served] or [""]
        return [*found, *(Delivery(recipient.name, name, problem=problem, is_busy=can_wait) for name in names)]

    def _hand_over(self, survey: Survey) -> dict[str, int]:
        """If the workspace was another client's, empty all that client's tables, whichever datasets this run has."""
        recipient = survey.recipient
        emptied = {}
        former = {name: each for name, each in survey.tables.items() if each.binding.client != recipient.client}
        if not self.options.adopt and any(each.binding.workspace != recipient.name for each in former.values()):
            raise OwnershipError(
                f"{recipient.name} was filled under another name, and for another client. Check its connection. "
                "If it is now this client's, pass adopt=True, which first empties what was delivered there.",
                option="adopt",
            )
        for name, bound in former.items():
            if not bound.binding.is_shared:
                why = "the workspace's client id has changed"
                emptied[name] = withdraw_all(recipient, bound, self.warehouse.label, why, self.options.dry_run)
            elif not self.options.dry_run:
                rebind(recipient, bound)
        return emptied

    def _deliver(
        self, session: Session, recipient: Recipient, dataset: Dataset, bound: Bound | None, emptied: int | None
    ) -> list[Delivery]:
        options = self.options
        is_wanted = self.is_for(recipient, dataset)
        delivery = Delivery(recipient.name, dataset.name, withdrawn=emptied or 0)
        origin = origin_of(self.warehouse, dataset.relation, recipient)
        try:
            if bound and emptied is None and (is_wanted or dataset.owners):
                if options.adopt or set(origin) & set(bound.binding.origin):
                    delivery = replace(delivery, withdrawn=self._withdraw(session, recipient, dataset, bound))
                elif is_wanted:
                    raise OwnershipError(
                        f"{bound.table} was delivered from another warehouse or schema than {dataset.label}. "
                        "Pass adopt=True to make this dataset its owner (dry_run=True shows what that would change).",
                        option="adopt",
                    )
            if not is_wanted:
                return [delivery] if delivery.withdrawn else []
            is_shared = self.is_anyones(dataset)
            if bound and bound.binding.is_per_client and not (dataset.client or is_shared):
                raise DataError(f"{dataset.name} has lost its column {CLIENT_NAME}. Add it again.")
            facts = (recipient.client, bool(dataset.client), is_shared, origin, dataset.read_at.isoformat())
            binding = Binding(recipient.name, recipient.schema, dataset.name, *facts)
            roles = {"key": dataset.key, "cursor": dataset.cursor or False, "deleted": dataset.deleted}
            own = options.delivery(dataset.name, **roles, lookback=options.lookback if dataset.cursor else None)
            if bound and bound.position.owner.key != sorted(map(str.casefold, dataset.key)):
                own = own.model_copy(update={"adopt": True, "interval": None})  # no row is known under a new key
            share, leaving = Share(dataset, recipient.client), delivery.withdrawn if options.dry_run else 0
            target = recipient.table(dataset.name)
            load, repaired, unchecked = load_share(share, target, own, binding, options.verify, leaving)
            return [replace(delivery, load=load, repaired=repaired, unchecked=unchecked)]
        except (Error, OSError) as error:
            before = (
                f" Before that, it gave up {plural(n, 'row')} of other clients." if (n := delivery.withdrawn) else ""
            )
            return [replace(delivery, problem=_told(error) + before * (not options.dry_run), is_busy=is_busy(error))]

    def _withdraw(self, session: Session, recipient: Recipient, dataset: Dataset, bound: Bound) -> int:
        if not dataset.owners:
            return 0
        if recipient.client is None:
            why = f"the dataset now has {CLIENT_NAME}, and the workspace has no client id"
            return withdraw_all(recipient, bound, dataset.label, why, self.options.dry_run)
        return withdraw_moved(session, recipient, dataset, bound, self.options.dry_run)


def _told(error: Error | OSError) -> str:
    return str(error) if isinstance(error, Error) else f"A file could not be used: {error.strerror}."
