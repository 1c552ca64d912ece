"""Profiles, as plain data."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from dwtools.core.errors import ConfigError
from dwtools.core.names import plural
from dwtools.core.sensitive import MASK
from dwtools.dialects.values import to_text
from dwtools.display import Result
from dwtools.display.charts import histograms
from dwtools.profiling.draft import draft
from dwtools.profiling.drift import Drift, drift


@dataclass(frozen=True)
class Alert:
    column: str | None
    text: str  # holds no values
    examples: tuple[Any, ...] = ()

    def __str__(self) -> str:
        return f"{self.column}: {self.text}" if self.column else self.text


@dataclass(frozen=True)
class ColumnProfile:
    name: str
    type: str
    nulls: int
    distinct: int  # NULL is not a value
    min: Any = None
    max: Any = None
    blanks: int = 0  # empty, or only whitespace
    mean: float | None = None
    quantiles: dict[float, Any] = field(default_factory=dict)
    top: tuple[tuple[Any, int], ...] = ()
    lengths: tuple[int, float, int] | None = None  # shortest, mean and longest
    patterns: tuple[tuple[str, float], ...] = ()  # each with its share of the values
    histogram: tuple[int, ...] = ()  # equal steps from min to max
    holds: str | None = None  # the type that all of a text column's values have
    approximate: str | None = None  # what was sampled or left out
    sensitive: bool = False

    def masked(self) -> "ColumnProfile":
        """Return only the counts. Lengths, patterns and a histogram all say something of the values."""
        end = None if self.min is None else MASK
        return ColumnProfile(self.name, self.type, self.nulls, self.distinct, end, end, self.blanks, sensitive=True)


@dataclass(frozen=True)
class ForeignKey:
    table: str
    column: str
    parent: str
    parent_column: str
    orphans: int  # rows whose value the parent lacks
    declared: bool


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    is_json = isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value))
    return value if is_json else to_text(value)


@dataclass(frozen=True, repr=False)
class Profile(Result):
    """A profile describes and does not judge, so it is always `ok`."""

    template = "profile"

    table: str
    rows: int
    columns: dict[str, ColumnProfile]
    keys: list[tuple[str, ...]]  # columns, and pairs of them, that are unique and never NULL
    duplicate_rows: int  # copies beyond the first
    cursors: list[str]
    alerts: list[Alert]
    notes: list[str]

    @property
    def ok(self) -> bool:
        return True

    def compare(self, later: "Profile | Mapping[str, Any]") -> Drift:
        """Return how the table has drifted from this profile to a later one, or to its saved `to_dict()`."""
        if not isinstance(later, Profile) and not (isinstance(later, Mapping) and "columns" in later):
            raise ConfigError("A profile is compared with another profile, as in compare(dw.profile(path)).")
        return drift(self.to_dict(), later.to_dict() if isinstance(later, Profile) else later)

    def suite(self) -> list[dict[str, Any]]:
        """Return screens that these rows pass, to edit and give to `dw.screen` or a plan.

        Their sets hold the cells' own values.
        """
        return draft(self)

    def draw_histograms(self) -> dict[str, str]:
        """Return an image, as a data URL, for each column that has a histogram."""
        return histograms({name: column.histogram for name, column in self.columns.items() if column.histogram})

    def to_dict(self) -> dict[str, Any]:
        return dict(_plain(asdict(self))) | {"ok": self.ok}

    def __str__(self) -> str:
        sizes = [plural(self.rows, "row"), plural(len(self.columns), "column"), plural(len(self.alerts), "alert")]
        return f"{self.table}: {', '.join(sizes)}"


@dataclass(frozen=True, repr=False)
class DatabaseProfile(Result):
    template = "database_profile"

    database: str
    tables: dict[str, Profile]
    foreign_keys: list[ForeignKey]

    @property
    def ok(self) -> bool:
        return True

    def to_dict(self) -> dict[str, Any]:
        tables = {name: table.to_dict() for name, table in self.tables.items()}
        return {
            "database": self.database,
            "ok": self.ok,
            "tables": tables,
            "foreign_keys": list(map(asdict, self.foreign_keys)),
        }

    def __str__(self) -> str:
        rows = sum(table.rows for table in self.tables.values())
        tables = plural(len(self.tables), "table")
        keys = plural(len(self.foreign_keys), "likely foreign key")
        return f"{self.database}: {tables}, {plural(rows, 'row')}, {keys}"
