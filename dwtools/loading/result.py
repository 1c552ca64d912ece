"""What a load did."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from dwtools.capture.window import Mode
from dwtools.core.names import plural
from dwtools.core.notes import Note, texts_of
from dwtools.core.sensitive import MASK, Sensitive
from dwtools.dialects.values import to_text
from dwtools.display import Result
from dwtools.ledger.schema import COUNTS
from dwtools.loading.schema_change import SchemaChange
from dwtools.loading.screen_result import ScreenResult, together
from dwtools.loading.suspense.held_row import HeldRow, masked
from dwtools.tables import Table
from dwtools.tables.sensitive import SPELLED, marked


@dataclass(frozen=True, repr=False)
class LoadResult(Result):
    """Each row `read` is `inserted`, `updated`, `unchanged`, `superseded` or `suspended`, or else it deleted one."""

    template = "load"

    table: str
    source: str
    mode: Mode
    watermark: Any
    read: int
    inserted: int
    updated: int
    deleted: int
    unchanged: int
    superseded: int
    suspended: int
    held: int  # suspended by this load or by an earlier one, and still waiting
    reprocessed: int  # held before, and good now
    rejected: int  # given up on by this load, after their last try
    tagged: int  # written although they failed a screen
    screens: tuple[ScreenResult, ...]
    rows: int  # in the table afterwards
    schema_changes: tuple[SchemaChange, ...]
    notes: tuple[Note, ...]
    dry_run: bool
    seconds: float
    suspense: Table  # the held rows: source_name, line, row_key, reason and row_values
    first_held: tuple[HeldRow, ...]
    _hides_watermark: bool = field(default=False, kw_only=True)

    @classmethod
    def totals(cls, results: Sequence[Any]) -> dict[str, Any]:
        """Return the fields that add up over several loads of one table. A kind's result adds its own."""
        summed = [name for name in (*COUNTS, "seconds", "tagged") if name != "held"]
        totals: dict[str, Any] = {name: sum(getattr(result, name) for result in results) for name in summed}
        totals["screens"] = tuple(map(together, zip(*(result.screens for result in results), strict=True)))
        return totals

    def masked(self, sensitive: Sensitive, cursor: str | None) -> "LoadResult":
        """Return the result without sensitive values in its held rows or its watermark."""
        return replace(
            self,
            first_held=masked(self.first_held, sensitive),
            suspense=marked(self.suspense, sensitive | SPELLED) if sensitive else self.suspense,
            _hides_watermark=cursor is not None and cursor in sensitive,
        )

    def as_planned(self) -> "LoadResult":
        """Return the result with its notes and schema changes told as what a load would do."""
        changes = tuple(replace(change, is_made=False) for change in self.schema_changes)
        return replace(self, schema_changes=changes, notes=tuple(note.as_planned() for note in self.notes))

    @property
    def _is_told(self) -> bool:
        return self.template == "load" and not self.dry_run

    @property
    def shown_watermark(self) -> Any:
        """The watermark or, for a sensitive cursor, the mask."""
        return MASK if self._hides_watermark and self.watermark is not None else self.watermark

    @property
    def attention(self) -> list[str]:
        """What is wrong with the table, apart from held rows and screens."""
        return texts_of(self.notes, "attention")

    @property
    def ok(self) -> bool:
        is_unscreened = any(check.status == "could not run" for check in self.screens)
        return not (self.held or self.rejected or self.attention or is_unscreened)

    def to_dict(self) -> dict[str, Any]:
        plain = {name: value for name, value in vars(self).items() if isinstance(value, str | int | float | None)}
        del plain["_hides_watermark"]
        watermark = self.shown_watermark
        return plain | {
            "ok": self.ok,
            "watermark": watermark if isinstance(watermark, int | float) else to_text(watermark),
            "schema_changes": [asdict(change) for change in self.schema_changes],
            "screens": [asdict(check) for check in self.screens],
            "notes": list(self.notes),
            "first_held": [asdict(row) for row in self.first_held],
        }

    def __str__(self) -> str:
        names = (
            "inserted",
            "updated",
            "deleted",
            "unchanged",
            "superseded",
            "suspended",
            "tagged",
            "reprocessed",
            "rejected",
        )
        counts = [f"{getattr(self, name):,} {name}" for name in names if getattr(self, name)]
        if self.held not in (0, self.suspended):
            counts.append(f"{plural(self.held, 'row')} held in all")
        for status in ("failed", "could not run"):
            if screens := sum(check.status == status for check in self.screens):
                counts.append(f"{plural(screens, 'screen')} {status}")
        if self.attention:
            counts.append("needs attention")
        what = f"{self.mode} load" + (" (dry run)" if self.dry_run else "")
        return f"{self.table}: {what}, {', '.join([f'{self.read:,} read', *counts])}"
