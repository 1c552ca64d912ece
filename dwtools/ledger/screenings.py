"""How each screen of a table has fared, lately."""

from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa

from dwtools.ledger.ledger import Ledger
from dwtools.ledger.schema import LOADS, SCREENINGS, VERIFY

STATUSES = ("could not run", "failed", "no rows", "not checked", "passed", "off")
SEVERITIES = ("critical", "warning", "info")
_RUNS = 14
_LOADS = 400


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
    trend: tuple[int | None, ...] = ()  # None where it did not run

    @property
    def rank(self) -> tuple[int, int, float]:
        """Worst first."""
        return STATUSES.index(self.status), SEVERITIES.index(self.severity), -self.failed / (self.checked or 1)

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Screening":
        return replace(cls(**values), trend=tuple(values["trend"]))


def read_screenings(ledger: Ledger, table: str, since: int, up_to: int) -> list[Screening]:
    """From the last of these loads that screened. A run counts by its verifications, which saw the whole source."""
    found = ledger.table(SCREENINGS)
    loads = ledger.table(LOADS)
    screened = sa.select(found.c.load_id).where(found.c.table_name == table, found.c.load_id <= up_to)
    select = sa.select(loads.c.load_id, loads.c.run_id, loads.c.load_mode).where(loads.c.load_id.in_(screened))
    recent = ledger.session.fetch(select.order_by(loads.c.load_id.desc()).limit(_LOADS))
    if not recent or recent[0][0] < since:
        return []
    runs: dict[object, list[int]] = {}
    for (id, run, mode), later in zip(recent, [None, *recent], strict=False):
        if mode == VERIFY or not (later and later[2] == VERIFY and run and later[1] == run):
            runs.setdefault(run or id, []).append(id)
    groups = list(runs.values())[:_RUNS][::-1]
    rows = ledger.rows(SCREENINGS, found.c.load_id >= min(map(min, groups)), table_name=table)

    def in_run(ids: list[int], screen: str) -> Screening | None:
        """A drop folder makes several loads in one run."""
        own = [row for row in rows if row["load_id"] in ids and row["screen"] == screen]
        if not own:
            return None
        worst = min(own, key=lambda row: STATUSES.index(row["status"]))
        facts = {name: worst[name] for name in ("screen", "severity", "action", "status", "message")}
        return Screening(**facts, checked=sum(r["checked"] for r in own), failed=sum(r["failed"] for r in own))

    def failures(run: Screening | None) -> int | None:
        return max(run.failed, int(run.status == "failed")) if run and run.status in ("passed", "failed") else None

    names = dict.fromkeys(row["screen"] for row in rows if row["load_id"] in groups[-1])
    by_screen = ([in_run(ids, name) for ids in groups] for name in names)
    return [replace(last, trend=tuple(map(failures, each))) for each in by_screen if (last := each[-1])]
