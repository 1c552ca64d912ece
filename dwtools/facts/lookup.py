"""`dw.Lookup`, and the options of a table that has lookups."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, PlainSerializer, PlainValidator

from dwtools.config.options import Names, Options
from dwtools.core.errors import ConfigError
from dwtools.core.names import find, refuse_taken
from dwtools.dimensions.options import Zone
from dwtools.loading.options import LoadOptions
from dwtools.tables import DatabaseTable, Table


class _Fields(Options):
    table: str
    on: dict[str, str] | Names | None = None
    at: str | None = None
    unknown: Literal["infer", "unknown", "suspend"] = "infer"


@dataclass(frozen=True)
class Lookup:
    """How a fact finds its key in a dimension.

    Args:
        table: The dimension, in the fact's own database.
        on: The fact's columns that hold the natural key, or a mapping from each to the dimension's. By default those
            that have the names of the dimension's key.
        at: The column whose time picks the version, if it is not the fact's own.
        unknown: What a key that the dimension lacks gets: a member that is inferred, the unknown one, or suspense.
    """

    table: Table | str
    on: str | Sequence[str] | Mapping[str, str] | None = None
    at: str | None = None
    unknown: Literal["infer", "unknown", "suspend"] = "infer"

    def __post_init__(self) -> None:
        if not isinstance(self.table, str) and not (isinstance(self.table, DatabaseTable) and self.table.is_named):
            raise ConfigError('A lookup needs a table of the warehouse, such as warehouse.table("dim_patient").')
        object.__setattr__(self, "on", _Fields.check("dw.Lookup", self.spec).on)

    @property
    def name(self) -> str:
        return str(self.table.relation if isinstance(self.table, DatabaseTable) else self.table)

    @property
    def spec(self) -> dict[str, Any]:
        """The lookup as a plan writes it."""
        on = list(self.on) if isinstance(self.on, tuple) else self.on
        given = {"table": self.name, "on": on, "at": self.at, "unknown": self.unknown}
        return {name: value for name, value in given.items() if value not in (None, "infer") or name == "table"}

    def columns(self, key: Sequence[str], dimension: str) -> list[str]:
        """Return the fact's column for each of the dimension's `key`. Like names pair up, and the rest go in order."""
        on = key if self.on is None else self.on
        paired = {find(on[name] if isinstance(on, Mapping) else name, key): name for name in on}
        paired.pop(None, None)
        others = iter(() if isinstance(on, Mapping) else [name for name in on if name not in paired.values()])
        found = [paired.get(part) or next(others, None) for part in key]
        if len(on) != len(key) or None in found:
            raise ConfigError(
                f"The key of {dimension} is ({', '.join(key)}), which on={self.spec['on']!r} does not match. "
                "Name one column of the fact for each part.",
                option="on",
                value=self.spec["on"],
            )
        return list(map(str, found))

    def __str__(self) -> str:
        return f"{self.name} on {', '.join(self.on)}" if self.on else self.name


def to_lookup(given: Any) -> Lookup:
    if isinstance(given, Lookup):
        return given
    if not isinstance(given, Mapping):
        return Lookup(given)
    fields = {"on" if name is True else name: value for name, value in given.items()}  # as YAML 1.1 reads it
    _Fields.check("the lookup", fields | ({"table": ""} if isinstance(fields.get("table"), Table) else {}))
    return Lookup(**fields)


def _named(lookups: dict[str, Lookup]) -> dict[str, Lookup]:
    refuse_taken(list(lookups))
    return lookups


_Lookup = Annotated[Lookup, PlainValidator(to_lookup), PlainSerializer(lambda lookup: lookup.spec)]
Lookups = Annotated[dict[str, _Lookup], AfterValidator(_named)]


LOOKUP_OPTIONS = ("dimensions", "time_zone")


class KeyedOptions(LoadOptions):
    dimensions: Lookups = {}  # noqa: RUF012
    time_zone: Zone | None = None

    @property
    def reads(self) -> tuple[str, ...]:
        return (*super().reads, *(lookup.name for lookup in self.dimensions.values()))
