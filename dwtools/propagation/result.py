"""The results of writing one file, or several."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from dwtools.core.names import plural
from dwtools.display import Result, size
from dwtools.places import AnyPath


@dataclass(frozen=True)
class WrittenColumn:
    """A column of the file."""

    name: str
    source: str | None  # none for a constant
    type: str
    format: str
    position: tuple[int, int] | None  # in fixed width: the first and the last, counting from 1


@dataclass(frozen=True, repr=False)
class Propagation(Result):
    template = "propagation"

    source: str
    path: AnyPath
    format: str
    rows: int
    bytes: int
    sha256: str
    control: AnyPath | None
    columns: tuple[WrittenColumn, ...]
    totals: Mapping[str, str]  # masked for a sensitive column

    @property
    def ok(self) -> bool:
        """Always true, since a file that could not be written raises an error."""
        return True

    def to_dict(self) -> dict[str, Any]:
        paths = {"path": str(self.path), "control": self.control and str(self.control)}
        return (
            vars(self) | paths | {"ok": True, "columns": list(map(asdict, self.columns)), "totals": dict(self.totals)}
        )

    def __str__(self) -> str:
        return f"{self.path.name}: wrote {plural(self.rows, 'row')} from {self.source}, {size(self.bytes)}"


@dataclass(frozen=True, repr=False)
class Propagations(Result):
    template = "propagations"

    written: Mapping[str, Propagation]  # by their declared names
    failed: Mapping[str, str]  # each with the reason

    @property
    def ok(self) -> bool:
        return not self.failed

    @property
    def undone(self) -> tuple[str, ...]:
        return tuple(f"{name}: {reason}" for name, reason in self.failed.items())

    def to_dict(self) -> dict[str, Any]:
        written = {name: each.to_dict() for name, each in self.written.items()}
        return {"ok": self.ok, "written": written, "failed": dict(self.failed)}

    def __str__(self) -> str:
        if not self.failed:
            rows = sum(each.rows for each in self.written.values())
            return f"Wrote {plural(len(self.written), 'file')}, with {plural(rows, 'row')}"
        total = plural(len(self.written) + len(self.failed), "file")
        return f"{len(self.failed)} of {total} could not be written: {', '.join(self.failed)}"
