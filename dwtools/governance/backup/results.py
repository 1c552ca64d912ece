"""What making, verifying and restoring a backup come to."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from dwtools.core.names import plural
from dwtools.display import Result
from dwtools.governance.backup.manifest import SavedDatabase


@dataclass(frozen=True)
class Contents:
    database: str
    taken_at: str
    tables: int
    rows: int
    log_head: str | None

    @classmethod
    def of(cls, saved: SavedDatabase) -> "Contents":
        return cls(saved.name, saved.taken_at, len(saved.tables), sum(t.rows for t in saved.tables), saved.log_head)


@dataclass(frozen=True, repr=False)
class _Outcome(Result):
    template = "backup"

    folder: Path
    manifest_hash: str | None
    contents: tuple[Contents, ...]
    notes: tuple[str, ...]
    problems: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def _amount(self) -> str:
        tables = sum(c.tables for c in self.contents)
        rows = sum(c.rows for c in self.contents)
        return f"{plural(tables, 'table')} with {plural(rows, 'row')}"

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"ok": self.ok, "folder": str(self.folder)}


@dataclass(frozen=True, repr=False)
class Backup(_Outcome):
    def __str__(self) -> str:
        return f"{self.folder}: backed up {self._amount} from {', '.join(c.database for c in self.contents)}"


@dataclass(frozen=True, repr=False)
class BackupCheck(_Outcome):
    is_proven: bool = False  # it was checked against a manifest or a hash from elsewhere

    def __str__(self) -> str:
        if self.problems:
            return f"{self.folder}: the backup is not as it was written, with {plural(len(self.problems), 'problem')}"
        manifest = "the manifest that was kept" if self.is_proven else "its own manifest"
        return f"{self.folder}: every byte matches {manifest}"


@dataclass(frozen=True, repr=False)
class Restore(_Outcome):
    into: tuple[str, ...] = ()
    project: Path | None = None

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"project": str(self.project) if self.project else None}

    def __str__(self) -> str:
        parts = []
        if self.into:
            parts.append(f"{self._amount} into {', '.join(self.into)}")
        if self.project:
            parts.append(f"the project into {self.project}")
        return f"{self.folder}: restored {', and '.join(parts)}"
