"""How each screen of a table has fared, lately."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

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
        """A key that sorts the worst first."""
        return STATUSES.index(self.status), SEVERITIES.index(self.severity), -self.failed / (self.checked or 1)

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Screening":
        return replace(cls(**values), trend=tuple(values["trend"]))


def read_screenings(ledger: Ledger, table: str, since: int, up_to: int) -> list[Screening]:
    """Return how each screen fared in the last of these loads that screened, with its trend over recent runs."""
    screenings = ledger.table(SCREENINGS)
    loads = ledger.table(LOADS)
    screened = sa.select(screenings.c.load_id).where(screenings.c.table_name == table, screenings.c.load_id <= up_to)
    select = sa.select(loads.c.load_id, loads.c.run_id, loads.c.load_mode).where(loads.c.load_id.in_(screened))
    recent = [_Load(*row) for row in ledger.session.fetch(select.order_by(loads.c.load_id.desc()).limit(_LOADS))]
    if not recent or recent[0].load_id < since:
        return []
    runs = _load_ids_by_run(recent)
    rows = ledger.rows(SCREENINGS, screenings.c.load_id >= min(map(min, runs)), table_name=table)

    found = []
    for screen in dict.fromkeys(row["screen"] for row in rows if row["load_id"] in runs[-1]):
        own = [row for row in rows if row["screen"] == screen]
        by_run = [_combined([row for row in own if row["load_id"] in load_ids]) for load_ids in runs]
        if last := by_run[-1]:
            found.append(replace(last, trend=tuple(map(_failures, by_run))))
    return found


class _Load(NamedTuple):
    load_id: int
    run_id: str | None
    mode: str | None


def _load_ids_by_run(latest_first: Sequence[_Load]) -> list[list[int]]:
    """Return the loads that count for each of the last runs, oldest run first. A load by hand is a run of its own.

    A load that its run then verified does not count, since the verification saw the whole source.
    """
    runs: dict[object, list[int]] = {}
    later = None
    for load in latest_first:
        was_verified = later and later.mode == VERIFY and load.run_id and later.run_id == load.run_id
        if load.mode == VERIFY or not was_verified:
            runs.setdefault(load.run_id or load.load_id, []).append(load.load_id)
        later = load
    return list(runs.values())[:_RUNS][::-1]


def _combined(rows: Sequence[dict[str, Any]]) -> Screening | None:
    """Return a screen's worst status and total counts in one run, in which a drop folder makes several loads."""
    if not rows:
        return None
    worst = min(rows, key=lambda row: STATUSES.index(row["status"]))
    facts = {name: worst[name] for name in ("screen", "severity", "action", "status", "message")}
    return Screening(**facts, checked=sum(row["checked"] for row in rows), failed=sum(row["failed"] for row in rows))


def _failures(screening: Screening | None) -> int | None:
    """Return how many rows failed, or None if the screen did not run. A screen that failed counts at least one."""
    if screening is None or screening.status not in ("passed", "failed"):
        return None
    return max(screening.failed, 1) if screening.status == "failed" else screening.failed
