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
        """What dates a change is no part of its key, and is not shown."""
        key = {n: v for n, v in json.loads(row["row_key"] or "{}").items() if n not in (EFFECTIVE, SEQUENCE.name)}
        spelled = json.dumps(key, ensure_ascii=False, separators=(",", ":")) if key else None
        return cls(row["line"], spelled, row["reason"], row["source_name"])

    @property
    def place(self) -> str:
        """Where to find the row, without any of its values but the key."""
        key = spell_key(json.loads(self.key or "{}"))
        exported = f"row {self.exported_at} of dw.export_held" if self.exported_at else ""
        return (
            ", ".join(filter(None, [key, f"{self.source} line {self.line}" if self.line else exported]))
            or "a row without a key"
        )


def masked(rows: Iterable[HeldRow], sensitive: Sensitive) -> tuple[HeldRow, ...]:
    """A table's first held rows, given `in_order`, without their sensitive key parts."""
    return tuple(
        row if (key := sensitive.key(row.key)) == row.key else replace(row, key=key, exported_at=number)
        for number, row in enumerate(rows, 2)
    )


def in_order(held: sa.FromClause) -> sa.Select[Any]:
    """Select a workspace's rows of `dw_suspended` as a load lists them, and then the rejected ones."""
    places = [held.c.source_name, held.c.line, held.c.row_key, held.c.fingerprint]
    return sa.select(held).order_by(held.c.rejected_by.is_not(None), *(place.nulls_last() for place in places))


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
