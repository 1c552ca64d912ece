"""`dw.aggregate` and `dw.cube`."""

from collections.abc import Mapping, Sequence
from typing import Any

from dwtools.facts.aggregates.options import AggregateOptions, CubeOptions
from dwtools.facts.aggregates.planner import AggregatePlanner
from dwtools.loading.kind import LoadKind
from dwtools.loading.result import LoadResult
from dwtools.tables import Table

By = str | Sequence[str] | Mapping[str, str]

AGGREGATE = LoadKind(AggregateOptions, AggregatePlanner)
CUBE = LoadKind(CubeOptions, AggregatePlanner)


def aggregate(base: Table, target: Table, *, by: By, measures: Mapping[str, str], **options: Any) -> LoadResult:
    """Keep in `target` a row for each group of `base`. Only the groups that loads have changed are worked out again.

    Args:
        base: A table in the same database as `target`.
        target: A database table. It is made if it does not exist.
        by: Columns of the base, or attributes of its dimensions such as "patient_key.city". A mapping renames them.
        measures: Each new column's measure: sum(x), count(*), count(x), count(distinct x), min(x), max(x) or avg(x).
        options: `full`, `max_delete`, `adopt` and `dry_run`, as for `dw.load`.
    """
    result: LoadResult = AGGREGATE.load(base, target, {"by": by, "measures": measures, **options})
    return result


def cube(base: Table, target: Table, *, by: By, measures: Mapping[str, str], **options: Any) -> LoadResult:
    """As `dw.aggregate`, with the totals for every subset of `by` too. `dw_level` names the subset of each row."""
    result: LoadResult = CUBE.load(base, target, {"by": by, "measures": measures, **options})
    return result
