"""What a diff found."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from dwtools.core.names import plural
from dwtools.core.sensitive import Sensitive
from dwtools.dialects.values import rows_of, to_text
from dwtools.display import Result
from dwtools.places import AnyPath
from dwtools.tables import Snapshot

COLUMNS = "dw_columns"
PLACE = "dw_line"


@dataclass(frozen=True)
class ColumnDiff:
    changed: int
    explanation: str | None = None

    @property
    def discreetly(self) -> str:
        """The explanation without an amount which, from a zero or a placeholder date, would be a value."""
        return re.sub(
            r"[\d.]+(?= (more|less))|[\d,]{3,} \w+(?= (later|earlier))", "the same amount", self.explanation or ""
        )


@dataclass(frozen=True)
class SchemaDiff:
    column: str
    old: str | None  # its type, or None if that side lacks it
    new: str | None

    def __str__(self) -> str:
        if self.old and self.new:
            return f"Column {self.column!r} is {self.old} in old and {self.new} in new."
        return f"Column {self.column!r} is only in {'old' if self.old else 'new'}."


@dataclass(frozen=True)
class RowDiff:
    """One differing row, to show."""

    change: str
    key: tuple[Any, ...]
    line: int | None
    old: tuple[Any, ...]
    new: tuple[Any, ...]
    columns: tuple[str, ...]  # those that changed


@dataclass(frozen=True, repr=False)
class Diff(Result):
    """Old has `removed + changed + unchanged` rows, and new has `added + changed + unchanged`."""

    template = "diff"

    old: str
    new: str
    key: tuple[str, ...]
    added: int
    removed: int
    changed: int
    unchanged: int
    columns: dict[str, ColumnDiff]  # each compared column
    schema: tuple[SchemaDiff, ...]
    duplicate_keys: int
    null_keys: int
    notes: tuple[str, ...]
    rows: Snapshot  # dw_change, the key or dw_line, dw_columns, and each column's _old and _new
    first_rows: tuple[RowDiff, ...]
    sensitive: Sensitive  # the columns that are masked, everywhere but in `rows`

    @property
    def differing(self) -> int:
        return self.added + self.removed + self.changed

    @property
    def ok(self) -> bool:
        return not self.differing and all(column.old and column.new for column in self.schema)

    def export(self, path: str | os.PathLike[str]) -> AnyPath:
        """Write every differing row to a .csv, .parquet or .xlsx file. A workbook has the changed cells marked."""

        def marks(row: dict[str, Any]) -> list[str]:
            return [f"{name}_{side}" for name in json.loads(row[COLUMNS] or "[]") for side in ("old", "new")]

        return self.rows.export(path, marks)

    def keys(self) -> Iterator[dict[str, Any]]:
        """Yield each differing row's change, key or line, and changed columns, with no other value."""
        for batch in self.rows.batches():
            for change, *key, columns in rows_of(batch.select(range(2 + max(len(self.key), 1)))):
                plain = [part if isinstance(part, int) else to_text(part) for part in self.sensitive.row(self.key, key)]
                place = {"key": dict(zip(self.key, plain, strict=True))} if self.key else {"line": key[0]}
                entry = {"change": change, **place}
                if columns:
                    entry["columns"] = json.loads(columns)
                yield entry

    def to_dict(self) -> dict[str, Any]:
        return {
            "old": self.old,
            "new": self.new,
            "added": self.added,
            "removed": self.removed,
            "changed": self.changed,
            "unchanged": self.unchanged,
            "duplicate_keys": self.duplicate_keys,
            "null_keys": self.null_keys,
            "ok": self.ok,
            "key": list(self.key),
            "columns": {name: asdict(column) for name, column in self.columns.items()},
            "schema": [asdict(column) for column in self.schema],
            "notes": list(self.notes),
        }

    @property
    def verdict(self) -> str:
        totals = {"added": self.added, "removed": self.removed, "changed": self.changed}
        parts = [f"{total:,} {change}" for change, total in totals.items() if total]
        one_sided = sum(not (column.old and column.new) for column in self.schema)
        if one_sided:
            parts.append(f"{plural(one_sided, 'column')} on one side only")
        if not parts:
            return f"equal in {plural(self.unchanged, 'row')}"
        return ", ".join([*parts, f"{self.unchanged:,} unchanged"])

    def __str__(self) -> str:
        return f"{self.old} to {self.new}: {self.verdict}"
