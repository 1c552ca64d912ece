"""What may be shown of a held row: where it is, and why."""

import json
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from dwtools.capture.feed import SEQUENCE
from dwtools.ledger.book import Ledger
from dwtools.ledger.schema import SUSPENDED
from dwtools.loading.batch import EFFECTIVE

SHOWN_HELD = 10


@dataclass(frozen=True)
class HeldRow:
    line: int | None
    key: str | None  # as JSON
    reason: str
    source: str

    @classmethod
    def of(cls, row: dict[str, Any]) -> "HeldRow":
        """What dates a change is no part of its key, and is not shown."""
        key = {n: v for n, v in json.loads(row["row_key"] or "{}").items() if n not in (EFFECTIVE, SEQUENCE.name)}
        spelled = json.dumps(key, ensure_ascii=False, separators=(",", ":")) if key else None
        return cls(row["line"], spelled, row["reason"], row["source_name"])

    @property
    def place(self) -> str:
        """Where to find the row, without any of its values but the key."""
        parts = json.loads(self.key or "{}").items()
        key = ", ".join(f"{name} = {'NULL' if value is None else value}" for name, value in parts)
        return (
            ", ".join(filter(None, [key, f"{self.source} line {self.line}" if self.line else ""]))
            or "a row without a key"
        )


def first_held(ledger: Ledger, table: str) -> list[HeldRow]:
    held = ledger.table(SUSPENDED)
    select = sa.select(held.c.line, held.c.row_key, held.c.reason, held.c.source_name)
    select = select.where(held.c.table_name == table, held.c.released_by.is_(None), held.c.rejected_by.is_(None))
    return [
        HeldRow.of(dict(zip(select.selected_columns.keys(), row, strict=True)))
        for row in ledger.session.fetch(select.order_by(held.c.line, held.c.fingerprint).limit(SHOWN_HELD))
    ]
