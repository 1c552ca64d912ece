"""What a load's result says of a column that was added or widened, or that has changed at the source."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class SchemaChange:
    column: str
    change: Literal["added", "widened", "vanished", "kept"]
    before: str | None = None
    after: str | None = None
    is_made: bool = field(default=True, compare=False, repr=False)  # false in a dry run

    def __str__(self) -> str:
        was = "was" if self.is_made else "would be"
        return {
            "added": f"Column {self.column!r} {was} added, as {self.after}.",
            "widened": f"Column {self.column!r} {was} widened from {self.before} to {self.after}.",
            "vanished": f"Column {self.column!r} is not in the source. Its stored values are kept.",
            "kept": f"Column {self.column!r} is now {self.after} in the source. The table keeps it as {self.before}.",
        }[self.change]
