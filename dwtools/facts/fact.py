"""`dw.fact`."""

from collections.abc import Mapping, Sequence
from typing import Any

from dwtools.facts.fact_planner import FactOptions, FactPlanner
from dwtools.facts.lookup import Lookup
from dwtools.facts.result import FactResult, as_fact
from dwtools.loading.kind import LoadKind
from dwtools.tables import Table

FACT = LoadKind(FactOptions, FactPlanner)


def fact(
    source: Any,
    target: Table,
    *,
    key: str | Sequence[str] | None = None,
    at: str | None = None,
    dimensions: Mapping[str, Lookup | Table] | None = None,
    time_zone: str | None = None,
    **options: Any,
) -> FactResult:
    """Load transactions, each with the `dw_key` of the version of each dimension that was valid at its time.

    Args:
        source: Anything that `dw.load` reads.
        target: A table in the database of its dimensions. It is made if it does not exist.
        key: The columns that identify a fact. By default those named `cp__...`, else the source's primary key.
        at: The column with each fact's time. Without one, facts point to the current versions.
        dimensions: A `dw.Lookup` for each column of keys to add.
        time_zone: That of the dates and times that have none. By default UTC.
        options: Those of `dw.load`.
    """
    given = {"key": key, "at": at, "dimensions": dimensions, "time_zone": time_zone}
    return as_fact(FACT.load(source, target, given | options))
