"""What `dw.dedupe` found."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dwtools.core.names import plural
from dwtools.display import Result
from dwtools.loading.result import LoadResult
from dwtools.matching.review import Sheet
from dwtools.tables import Table


@dataclass(frozen=True, repr=False)
class Deduplication(Result):
    template = "dedupe"

    table: str
    key: tuple[str, ...]
    rows: int
    entities: int
    compared: int  # the pairs that were scored
    roles: Mapping[str, str]  # by column
    clusters: Table  # the key and dw_cluster of each row
    survivors: Table  # a row for each cluster
    origins: Table  # the record that each surviving value came from
    doubtful: Table  # pairs that were not merged, and wait for a decision
    doubtful_count: int
    first_doubtful: tuple[dict[str, Any], ...]
    notes: tuple[str, ...]
    _sheet: Sheet = field(kw_only=True)

    @property
    def ok(self) -> bool:
        return not self.doubtful_count

    @property
    def verdict(self) -> str:
        entities = f"{self.entities:,} {'entity' if self.entities == 1 else 'entities'}"
        waiting = "" if self.ok else f", {plural(self.doubtful_count, 'pair')} to review"
        return f"{entities} in {plural(self.rows, 'row')}{waiting}"

    def export_review(self, path: str | os.PathLike[str]) -> Path:
        """Write the doubtful pairs, and the decisions so far, to a workbook. Pass it back as `reviewed=path`."""
        return self._sheet.write(Path(path))

    def to_dict(self) -> dict[str, Any]:
        counts = {"rows": self.rows, "entities": self.entities, "compared": self.compared}
        more = {"doubtful": self.doubtful_count, "roles": dict(self.roles), "notes": list(self.notes)}
        return {"table": self.table, "ok": self.ok, **counts, **more}

    def __str__(self) -> str:
        return f"{self.table}: {self.verdict}"


@dataclass(frozen=True, repr=False)
class DedupeLoad(LoadResult):
    """The result of a deduplication into a table. Its counts are of surviving rows."""

    template = "dedupe_load"

    found: Deduplication

    @property
    def ok(self) -> bool:
        return super().ok and self.found.ok

    def export_review(self, path: str | os.PathLike[str]) -> Path:
        return self.found.export_review(path)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"found": self.found.to_dict()}

    def __str__(self) -> str:
        return f"{super().__str__()}; {self.found.verdict}"
