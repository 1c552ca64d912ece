"""What may be shown of a held row: where it is, and why."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa

from dwtools.capture.feed import SEQUENCE
from dwtools.core.names import spell_key
from dwtools.core.sensitive import Sensitive
from dwtools.dialects import workspace_for
from dwtools.ledger.fetching import fetch_into
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.schema import SUSPENDED
from dwtools.loading.batch import EFFECTIVE
from dwtools.loading.suspense.ledger_rows import in_order
from dwtools.tables.sensitive import sensitive_at

SHOWN_HELD = 10


@dataclass(frozen=True)
class HeldRow:
    line: int | None
    key: str | None  # as JSON
    reason: str
    source: str
    exported_at: int | None = None  # its row in the workbook of `dw.export_held`, if its key is masked

    @classmethod
    def of(cls, row: dict[str, Any]) -> "HeldRow":
        """Describe a row of `dw_suspended`. What dates a change is no part of its key, and is not shown."""
        key = {n: v for n, v in json.loads(row["row_key"] or "{}").items() if n not in (EFFECTIVE, SEQUENCE.name)}
        spelled = json.dumps(key, ensure_ascii=False, separators=(",", ":")) if key else None
        return cls(row["line"], spelled, row["reason"], row["source_name"])

    @property
    def place(self) -> str:
        """Where to find the row, without any of its values but the key."""
        parts = [spell_key(json.loads(self.key or "{}"))]
        if self.line:
            parts.append(f"{self.source} line {self.line}")
        elif self.exported_at:
            parts.append(f"row {self.exported_at} of dw.export_held")
        return ", ".join(filter(None, parts)) or "a row without a key"


def masked(rows: Iterable[HeldRow], sensitive: Sensitive) -> tuple[HeldRow, ...]:
    """Return a table's first held rows, which must be given `in_order`, without their sensitive key parts."""
    shown = []
    for number, row in enumerate(rows, 2):  # a workbook's first row is its header
        key = sensitive.key(row.key)
        shown.append(row if key == row.key else replace(row, key=key, exported_at=number))
    return tuple(shown)


def first_held(ledger: Ledger, table: str) -> list[HeldRow]:
    """Return the first rows that wait. Where keys are masked, they are in the order of `dw.export_held`."""
    sensitive = sensitive_at(ledger.session)
    if sensitive:
        with workspace_for(ledger.session) as workspace:
            copy = fetch_into(workspace, ledger, SUSPENDED, table_name=table, released_by=None, rejected_by=None)
            rows = [] if copy is None else workspace.arrow(in_order(copy).limit(SHOWN_HELD)).to_pylist()
    else:
        held = ledger.table(SUSPENDED)
        select = sa.select(held.c.line, held.c.row_key, held.c.reason, held.c.source_name)
        select = select.where(held.c.table_name == table, held.c.released_by.is_(None), held.c.rejected_by.is_(None))
        first = ledger.session.fetch(select.order_by(held.c.line, held.c.fingerprint).limit(SHOWN_HELD))
        rows = [dict(zip(select.selected_columns.keys(), row, strict=True)) for row in first]
    return list(masked(map(HeldRow.of, rows), sensitive))
