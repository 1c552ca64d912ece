"""What a verification found, and what it fixed."""

from dataclasses import asdict, dataclass, field
from typing import Any

from dwtools.core.names import plural
from dwtools.core.notes import Note, texts_of
from dwtools.diffing.result import Diff
from dwtools.display import Result
from dwtools.loading.suspense.held_row import HeldRow


@dataclass(frozen=True, repr=False)
class Reconciliation(Result):
    template = "reconciliation"

    table: str
    source: str
    found: Diff  # from the table (old) to what a load makes of the source (new)
    repaired: int
    remaining: int  # rows that differ now
    held: int  # source rows that cannot load. They are no differences.
    first_held: tuple[HeldRow, ...]
    checked: str
    unchecked: str | None
    notes: tuple[Note, ...]
    rejected: int = 0  # source rows that were given up on. They are no differences either.
    _is_recorded: bool = field(default=True, kw_only=True)

    @property
    def _is_told(self) -> bool:
        return self._is_recorded

    @property
    def attention(self) -> list[str]:
        """What is wrong with the table, apart from rows that differ or are held."""
        return texts_of(self.notes, "attention")

    @property
    def ok(self) -> bool:
        return not (self.remaining or self.held or self.attention)

    def to_dict(self) -> dict[str, Any]:
        plain = {name: value for name, value in vars(self).items() if isinstance(value, str | int | None)}
        return {name: value for name, value in plain.items() if not name.startswith("_")} | {
            "ok": self.ok,
            "found": self.found.to_dict(),
            "first_held": list(map(asdict, self.first_held)),
            "notes": list(self.notes),
        }

    @property
    def verdict(self) -> str:
        parts = {
            "repaired": self.repaired,
            "still different" if self.repaired else "different": self.remaining,
            "held": self.held,
        }
        said = ", ".join(f"{plural(n, 'row')} {what}" for what, n in parts.items() if n)
        if self.attention:
            said = f"{said}, and it needs attention" if said else "needs attention"
        said = said or "equal to its source"
        if self.rejected:
            said += f", apart from {plural(self.rejected, 'rejected row')}"
        return said

    def __str__(self) -> str:
        return f"{self.table}: {self.verdict}"
