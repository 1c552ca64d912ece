"""How each screen of a table has fared, lately."""

from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa

from dwtools.ledger.book import Ledger
from dwtools.ledger.schema import LOADS, SCREENINGS

_STATUSES = ("could not run", "failed", "no rows", "not checked", "passed", "off")
SEVERITIES = ("critical", "warning", "info")
_RUNS = 14


@dataclass(frozen=True)
class Screening:
    """A row of `dw_screenings`, with the screen's failures in each recent run, oldest first."""

    screen: str
    severity: str
    action: str
    status: str
    checked: int
    failed: int
    message: str
    trend: tuple[int | None, ...]  # None where it did not run

    @property
    def rank(self) -> tuple[int, int, float]:
        """Worst first."""
        return _STATUSES.index(self.status), SEVERITIES.index(self.severity), -self.failed / (self.checked or 1)

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Screening":
        return replace(cls(**values), trend=tuple(values["trend"]))


def read_screenings(ledger: Ledger, table: str, since: int, up_to: int) -> list[Screening]:
    """From the last of these loads that screened. In a run, that is the verification, which saw the whole source."""
    found, loads = ledger.table(SCREENINGS), ledger.table(LOADS)
    screened = sa.select(found.c.load_id).where(found.c.table_name == table, found.c.load_id <= up_to)
    select = sa.select(loads.c.load_id, loads.c.run_id).where(loads.c.load_id.in_(screened))
    recent = ledger.session.fetch(select.order_by(loads.c.load_id.desc()).limit(_RUNS * 2))
    if not recent or recent[0][0] < since:
        return []
    ids = sorted({run or id: id for id, run in reversed(recent)}.values())[-_RUNS:]
    rows = {(r["load_id"], r["screen"]): r for r in ledger.rows(SCREENINGS, found.c.load_id.in_(ids), table_name=table)}

    def failures(row: dict[str, Any] | None) -> int | None:
        return (
            max(row["failed"], int(row["status"] == "failed"))
            if row and row["status"] in ("passed", "failed")
            else None
        )

    return [
        Screening(
            **{name: value for name, value in row.items() if name not in ("load_id", "table_name")},
            trend=tuple(failures(rows.get((earlier, screen))) for earlier in ids),
        )
        for (id, screen), row in rows.items()
        if id == ids[-1]
    ]
