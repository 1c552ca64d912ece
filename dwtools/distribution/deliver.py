"""Delivering to one workspace all that it gets in a run. Rows that are not its client's are withdrawn first."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from dwtools.core.errors import ConfigError, DataError, Error, OwnershipError
from dwtools.core.names import find, plural
from dwtools.dialects import Session
from dwtools.distribution.bindings import Binding, DeliveredTable, Survey, is_busy, origin_of
from dwtools.distribution.dataset import Dataset, Share
from dwtools.distribution.options import CLIENT_NAME, DeliveryOptions, DistributionOptions
from dwtools.distribution.planner import load_share
from dwtools.distribution.recipients import Recipient
from dwtools.distribution.result import Delivery
from dwtools.distribution.withdraw import rebind, withdraw_all, withdraw_moved
from dwtools.tables import Database


@dataclass(frozen=True)
class Distributor:
    """The datasets of one run, once they have been read, and how to deliver them."""

    warehouse: Database
    datasets: Sequence[Dataset]
    options: DistributionOptions
    has_clients: bool

    def is_for(self, recipient: Recipient, dataset: Dataset) -> bool:
        """Return whether a workspace is to get a dataset.

        Where there is one client, a dataset that is not declared shared is that client's.
        """
        if dataset.problem or not recipient.takes(dataset.name):
            return False
        return recipient.client is not None or self.is_shared(dataset)

    def is_shared(self, dataset: Dataset) -> bool:
        """Return whether every workspace may have all of a dataset."""
        return not dataset.client and bool(find(dataset.name, self.options.shared) or not self.has_clients)

    def serve(self, survey: Survey, done: Collection[str] = ()) -> list[Delivery]:
        """Deliver every dataset to a workspace, but for those that are `done`.

        An error becomes a failed delivery, so that one workspace cannot stop the others.
        """
        recipient = survey.recipient
        datasets = [dataset for dataset in self.datasets if dataset.name not in done]
        if recipient.problem:
            return self._failures(recipient, datasets, recipient.problem, can_wait=False)
        deliveries = []
        try:
            # Held open, so that a file is opened, and written back, only once.
            with recipient.database.session(write=not self.options.dry_run) as session:
                _check_file(session, recipient)
                for delivery in self._deliver_all(session, survey, datasets):
                    deliveries.append(delivery)
        except (Error, OSError) as error:
            served = {delivery.dataset for delivery in deliveries}
            left = [dataset for dataset in datasets if dataset.name not in served]
            deliveries += self._failures(recipient, left, _describe(error), can_wait=is_busy(error))
        return deliveries

    def _failures(
        self, recipient: Recipient, datasets: Sequence[Dataset], problem: str, can_wait: bool
    ) -> list[Delivery]:
        """Return a failed delivery for each dataset that a workspace was to get, or one without a name if none."""
        names = [dataset.name for dataset in datasets if self.is_for(recipient, dataset)] or [""]
        return [Delivery(recipient.name, name, problem=problem, is_busy=can_wait) for name in names]

    def _deliver_all(self, session: Session, survey: Survey, datasets: Sequence[Dataset]) -> Iterator[Delivery]:
        recipient = survey.recipient
        emptied = self._hand_over(survey)
        for dataset in datasets:
            rows_emptied = emptied.pop(dataset.name.casefold(), None)
            delivery = self._deliver(session, recipient, dataset, survey.table_of(dataset.name), rows_emptied)
            if delivery is not None:
                yield delivery
        for name, count in emptied.items():  # of datasets that this run lacks
            yield Delivery(recipient.name, survey.tables[name].binding.dataset, withdrawn=count)

    def _hand_over(self, survey: Survey) -> dict[str, int]:
        """If the workspace was another client's, empty all that client's tables, whichever datasets this run has.

        Return how many rows each had, by its dataset's name in lower case.
        """
        recipient = survey.recipient
        emptied = {}
        former = {name: each for name, each in survey.tables.items() if each.binding.client != recipient.client}
        if not self.options.adopt and any(each.binding.workspace != recipient.name for each in former.values()):
            raise OwnershipError(
                f"{recipient.name} was filled under another name, and for another client. Check its connection. "
                "If it is now this client's, pass adopt=True, which first empties what was delivered there.",
                option="adopt",
            )
        for name, delivered in former.items():
            if not delivered.binding.is_shared:
                why = "the workspace's client id has changed"
                emptied[name] = withdraw_all(recipient, delivered, self.warehouse.label, why, self.options.dry_run)
            elif not self.options.dry_run:
                rebind(recipient, delivered)
        return emptied

    def _deliver(
        self,
        session: Session,
        recipient: Recipient,
        dataset: Dataset,
        delivered: DeliveredTable | None,
        emptied: int | None,
    ) -> Delivery | None:
        """Withdraw other clients' rows from one table, and then load it. Return None if there was nothing to do.

        `emptied` is how many rows the table had, if it has just been emptied.
        """
        is_wanted = self.is_for(recipient, dataset)
        origin = origin_of(self.warehouse, dataset.relation, recipient)
        delivery = Delivery(recipient.name, dataset.name, withdrawn=emptied or 0)
        try:
            if delivered and emptied is None:
                if self.options.adopt or delivered.binding.is_from(origin):
                    delivery = replace(delivery, withdrawn=self._withdraw(session, recipient, dataset, delivered))
                elif is_wanted:
                    raise OwnershipError(
                        f"{delivered.table} was delivered from another warehouse or schema than {dataset.label}. "
                        "Pass adopt=True to make this dataset its owner (dry_run=True shows what that would change).",
                        option="adopt",
                    )
            if is_wanted:
                return self._load(delivery, recipient, dataset, delivered, origin)
            return delivery if delivery.withdrawn else None
        except (Error, OSError) as error:
            problem = _describe(error)
            if delivery.withdrawn and not self.options.dry_run:
                problem += f" Before that, it gave up {plural(delivery.withdrawn, 'row')} of other clients."
            return replace(delivery, problem=problem, is_busy=is_busy(error))

    def _withdraw(self, session: Session, recipient: Recipient, dataset: Dataset, delivered: DeliveredTable) -> int:
        if not dataset.owners:
            return 0
        if recipient.client is None:
            why = f"the dataset now has {CLIENT_NAME}, and the workspace has no client id"
            return withdraw_all(recipient, delivered, dataset.label, why, self.options.dry_run)
        return withdraw_moved(session, recipient, dataset, delivered, self.options.dry_run)

    def _load(
        self,
        delivery: Delivery,
        recipient: Recipient,
        dataset: Dataset,
        delivered: DeliveredTable | None,
        origin: list[str],
    ) -> Delivery:
        """Load the client's share of a dataset, and return the delivery with the load's result."""
        is_shared = self.is_shared(dataset)
        if delivered and delivered.binding.is_per_client and not (dataset.client or is_shared):
            raise DataError(f"{dataset.name} has lost its column {CLIENT_NAME}. Add it again.")
        binding = Binding(
            workspace=recipient.name,
            schema=recipient.schema,
            dataset=dataset.name,
            client=recipient.client,
            is_per_client=bool(dataset.client),
            is_shared=is_shared,
            origin=origin,
            read_at=dataset.read_at.isoformat(),
        )
        options = self._load_options(dataset, delivered)
        load, repaired, unchecked = load_share(
            Share(dataset, recipient.client),
            recipient.table(dataset.name),
            options,
            binding,
            verifies=self.options.verify,
            to_withdraw=delivery.withdrawn if self.options.dry_run else 0,
        )
        return replace(delivery, load=load, repaired=repaired, unchecked=unchecked)

    def _load_options(self, dataset: Dataset, delivered: DeliveredTable | None) -> DeliveryOptions:
        options = self.options.delivery(
            dataset.name,
            key=dataset.key,
            cursor=dataset.cursor or False,
            deleted=dataset.deleted,
            lookback=self.options.lookback if dataset.cursor else None,
        )
        if delivered and delivered.position.owner.key != sorted(map(str.casefold, dataset.key)):
            return options.model_copy(update={"adopt": True, "interval": None})  # no row is known under a new key
        return options


def _check_file(session: Session, recipient: Recipient) -> None:
    """Open a workspace that is a database file, and refuse a schema in a file that can have none."""
    path = session.address.path
    if path and (path.exists() or session.write):
        session.ping()
        if recipient.schema and not session.has_schemas:
            raise ConfigError(f"{session.address.label} cannot have schemas. Give each workspace a file.")


def _describe(error: Error | OSError) -> str:
    return str(error) if isinstance(error, Error) else f"A file could not be used: {error.strerror}."
