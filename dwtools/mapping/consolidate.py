"""`dw.consolidate`."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dwtools.core.errors import ConfigError
from dwtools.core.names import plural
from dwtools.display import Result
from dwtools.loading.result import LoadResult
from dwtools.mapping.model import RECORDS
from dwtools.mapping.options import ConsolidateOptions
from dwtools.mapping.steps import CONSOLIDATE, steps_of
from dwtools.matching.dedupe import DEDUPE
from dwtools.matching.result import DedupeLoad
from dwtools.tables import Database


@dataclass(frozen=True, repr=False)
class Consolidation(Result):
    template = "consolidation"

    mapping: str
    tables: dict[str, LoadResult]

    @property
    def ok(self) -> bool:
        return all(result.ok for result in self.tables.values())

    def to_dict(self) -> dict[str, Any]:
        return {"mapping": self.mapping, "ok": self.ok, "tables": {n: r.to_dict() for n, r in self.tables.items()}}

    def __str__(self) -> str:
        results = self.tables.values()
        names = ("inserted", "updated", "deleted", "held", "rejected")
        totals = {name: sum(getattr(result, name) for result in results) for name in names}
        counts = [f"{count:,} {name}" for name, count in totals.items() if count] or ["no changes"]
        if pairs := sum(r.found.doubtful.count() for r in results if isinstance(r, DedupeLoad)):
            counts.append(f"{plural(pairs, 'pair')} to review")
        return f"{self.mapping}: {plural(len(self.tables), 'table')}, {', '.join(counts)}"


def consolidate(
    mapping: str | os.PathLike[str],
    warehouse: Database,
    *,
    sources: Mapping[str, Any] | None = None,
    retired: str | Sequence[str] = (),
    dedupe: str | Sequence[str] | Mapping[str, Any] = (),
    tables: Mapping[str, Mapping[str, Any]] | None = None,
    **options: Any,
) -> Consolidation:
    """Load every target table of a mapping. All sources are read, and the whole mapping is checked, before any write.

    Args:
        mapping: A workbook, or a CSV file, with a row for each source column and where it goes.
        warehouse: The database of the target tables.
        sources: For each source's name, a database or a folder of files. By default, the connection of that name.
        retired: Sources that are read no more. Their rows stay.
        dedupe: The target tables whose duplicates are merged, each with any options of `dw.dedupe`.
        tables: For a target table, options of its own, such as `screens` or `corrected`.
        options: Those of `dw.load` that apply to a whole source, for every table.
    """
    if not isinstance(warehouse, Database):
        raise ConfigError('A mapping names its own tables, so give it a database, such as dw.connect("warehouse").')
    given = {"sources": sources or {}, "retired": retired, "dedupe": dedupe, "tables": tables or {}} | options
    checked = ConsolidateOptions.check(Path(mapping).name, given)
    steps = list(steps_of(Path(mapping), checked, given))
    results = {}
    kinds = {kind.options.function: kind for kind in (CONSOLIDATE, DEDUPE)}
    if any(kinds[step.kind].options.check(step.name, step.given).dry_run for step in steps):
        raise ConfigError("A table's references need its parents loaded, so there is no dry run. Use dw.check_mapping.")
    with ExitStack() as held:
        for step in steps:
            if step.rows:
                held.enter_context(step.rows.sharing())
        for step in steps:
            source = step.rows or warehouse.table(RECORDS.format(step.name))
            results[step.name] = kinds[step.kind].load(source, warehouse.table(step.name), step.given)
    return Consolidation(Path(mapping).name, results)
