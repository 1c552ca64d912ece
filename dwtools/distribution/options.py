"""The options of a distribution, and the column names that carry its model."""

from collections.abc import Collection, Iterable
from datetime import timedelta
from decimal import Decimal
from typing import Annotated, Any

from pydantic import Field, PlainValidator

from dwtools.config.options import Names, Options, to_span
from dwtools.core.errors import ConfigError
from dwtools.core.names import KEY_PREFIX, find, is_ours, suggest
from dwtools.dialects import Session, TableName
from dwtools.ledger.schema import RESERVED
from dwtools.loading.options import LoadOptions

CLIENT_NAME = "x__client_id"
DELETED_NAME = "x__deleted"
ROLES = {KEY_PREFIX: "key", "f__": "measures", "a__": "attributes", "d__": "dates", "r__": "references"}


class DeliveryOptions(LoadOptions):
    """The options of one dataset's load into one workspace."""

    function = "distribute"


class DistributionOptions(Options):
    prefix: Annotated[str, Field(min_length=1)] = "out_"
    datasets: Names | None = None
    shared: Names = ()
    full: bool | Names = False
    interval: dict[str, Any] = {}  # noqa: RUF012
    lookback: Annotated[timedelta | Decimal, PlainValidator(to_span)] | None = None
    verify: bool = True
    max_delete: Any = 0.5  # which the delivery's options check
    adopt: bool = False
    dry_run: bool = False
    wait: Annotated[float, Field(ge=0)] = 120

    def delivery(self, dataset: str, **more: Any) -> DeliveryOptions:
        """Return the checked options for a dataset's loads. Its own interval goes before `full=True`."""
        interval = self.interval.get(find(dataset, self.interval) or "")
        is_full = self.full is True and not interval
        if not isinstance(self.full, bool):
            is_full = bool(find(dataset, self.full))
        given = {
            "full": is_full,
            "interval": interval,
            "missing": "delete",
            "max_delete": self.max_delete,
            "adopt": self.adopt,
            "dry_run": self.dry_run,
        }
        return DeliveryOptions.check(dataset, given | more)


def list_datasets(session: Session, prefix: str) -> dict[str, TableName]:
    """Return the tables and views with the prefix, which may start with a schema."""
    schema, _, start = prefix.rpartition(".")
    if schema:
        schema = find(schema, session.schemas()) or schema
    names = (name for name in session.tables(schema or None) if not is_ours(name) and name not in RESERVED)
    found = {name: TableName(name, schema or None) for name in names if name.casefold().startswith(start.casefold())}
    if not found:
        raise ConfigError(
            f"{session.address.label} has no table or view whose name starts with {prefix!r}. "
            "Make the output stage first, or give its prefix=.",
            option="prefix",
            value=prefix,
        )
    return found


def resolve_datasets(option: str, names: Iterable[str], known: Collection[str]) -> list[str]:
    """Return the datasets that an option names, as the warehouse spells them. Refuse a name that is none."""
    found = []
    for name in names:
        if (spelled := find(name, known)) is None:
            raise ConfigError(
                f"There is no dataset {name!r}, which {option}= names. {suggest(name, known)}",
                option=option,
                value=name,
            )
        found.append(spelled)
    return found


def without_role(name: str) -> str:
    """Return a column's name without its role's prefix: `ssn` for `a__ssn`."""
    return next((name[len(prefix) :] for prefix in ROLES if name.lower().startswith(prefix)), name)


def model_of(columns: Collection[str], key: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """Return the columns in each role."""
    found = {role: tuple(n for n in columns if n.lower().startswith(prefix)) for prefix, role in ROLES.items()}
    return found | {"key": tuple(key)}
