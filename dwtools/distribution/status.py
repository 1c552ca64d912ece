"""`dw.distribution_status`: where each dataset stands in each workspace. It only reads."""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from typing import Any

from dwtools.core.errors import Error
from dwtools.core.names import CURSOR_NAME, plural
from dwtools.core.sensitive import MASK, Sensitive
from dwtools.dialects import Workspace
from dwtools.display import Result
from dwtools.distribution.abandoned import describe_abandoned
from dwtools.distribution.bindings import Survey, survey_workspaces
from dwtools.distribution.dataset import Dataset
from dwtools.distribution.options import list_datasets
from dwtools.distribution.recipients import open_warehouse, read_recipients
from dwtools.distribution.unserved import Unserved, describe_forgotten
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.loads import LoadEntry, recent_loads
from dwtools.tables import Database, DatabaseTable
from dwtools.tables.database import locate
from dwtools.tables.sensitive import sensitive_at

_WAIT = 2.0
_RECENT = 50
_ANY_LOAD = 2**62


@dataclass(frozen=True)
class Standing:
    """How far one dataset has been delivered to one workspace."""

    workspace: str
    dataset: str
    mode: str  # of its next delivery: "full", "upsert" or "rewrite"
    status: str  # of its last: "loaded", "halted", "failed", "killed", "running", "never" or "unreachable"
    last_timestamp: str | None = None
    rows: int | None = None
    held: int = 0
    delivered_at: datetime | None = None  # its last good delivery, in UTC
    message: str | None = None

    @property
    def ok(self) -> bool:
        return self.status in ("loaded", "running", "never") and not self.held


@dataclass(frozen=True, repr=False)
class DistributionStatus(Result):
    template = "distribution_status"

    standings: tuple[Standing, ...]
    attention: tuple[str, ...] = ()  # in words: rows that go nowhere, and tables whose dataset is gone

    @property
    def ok(self) -> bool:
        return not self.attention and all(each.ok for each in self.standings)

    def to_dict(self) -> dict[str, Any]:
        times = (each.delivered_at and each.delivered_at.isoformat() for each in self.standings)
        rows = [asdict(each) | {"delivered_at": time} for each, time in zip(self.standings, times, strict=True)]
        return {"ok": self.ok, "standings": rows, "attention": list(self.attention)}

    def __str__(self) -> str:
        count = len(self.standings)
        never = sum(each.status == "never" for each in self.standings)
        said = [f"{plural(count, 'table')} in {plural(len({each.workspace for each in self.standings}), 'workspace')}"]
        if never:
            said.append(f"{never:,} not delivered yet")
        if bad := sum(not each.ok for each in self.standings):
            said.append(f"{bad:,} in need of attention")
        if self.attention:
            said.append("needs attention")
        return ", ".join(said)


def distribution_status(
    warehouse: Database | str | os.PathLike[str],
    workspaces: Mapping[Any, Any] | Sequence[Any],
    *,
    prefix: str = "out_",
    unserved: bool | str | int | Sequence[Any] | None = None,
) -> DistributionStatus:
    """Return each dataset's mode and last timestamp in each workspace. The arguments are those of `dw.distribute`."""
    left_out = Unserved.read(unserved)
    attention = []
    source = open_warehouse(warehouse)
    recipients = [each.waiting(_WAIT) for each in read_recipients(source, workspaces)]
    with source.session() as session, closing(Workspace.in_memory()) as hub:
        known = list_datasets(session, prefix)
        datasets = [Dataset(source, relation, hub) for relation in known.values()]
        sensitive = sensitive_at(session)
        for dataset in datasets:
            try:
                with DatabaseTable(source, dataset.relation).open(hub) as reading:
                    dataset.describe(reading)
                    counts = {} if left_out.is_everyone else dataset.count_by_client(reading)
                attention += describe_forgotten(dataset.name, left_out.forgotten(counts, recipients), sensitive)
            except Error as error:
                dataset.problem = str(error)
    surveys = survey_workspaces(recipients)
    attention += describe_abandoned(source, prefix, known, surveys)
    standings = tuple(row for each in surveys for row in _standings(each, datasets, sensitive))
    return DistributionStatus(standings, tuple(attention))


def _standings(survey: Survey, datasets: Sequence[Dataset], sensitive: Sensitive) -> list[Standing]:
    """Return the standing of each dataset that a workspace takes."""
    recipient = survey.recipient
    taken = [each for each in datasets if recipient.takes(each.name)]
    if recipient.client is None:
        taken = [each for each in taken if not each.client]
    rows = [Standing(recipient.name, each.name, "full" if each.cursor else "rewrite", "never") for each in taken]
    if recipient.problem:
        return _unreachable(rows, recipient.problem)
    path = recipient.database.address.path
    if path and not path.exists():
        return rows
    try:
        with recipient.database.session() as session:
            ledger = Ledger.open(session)
            sensitive |= sensitive_at(session)
            return [_standing(ledger, survey, row, each, sensitive) for row, each in zip(rows, taken, strict=True)]
    except Error as error:
        return _unreachable(rows, str(error))


def _unreachable(rows: Sequence[Standing], problem: str) -> list[Standing]:
    return [replace(row, mode="", status="unreachable", message=problem) for row in rows]


def _standing(ledger: Ledger, survey: Survey, row: Standing, dataset: Dataset, sensitive: Sensitive) -> Standing:
    """Return a standing with what the workspace's ledger says of it."""
    delivered = survey.table_of(dataset.name)
    table = delivered.table if delivered else str(locate(ledger.session, survey.recipient.name_of(dataset.name))[0])
    if ledger.exists:
        row = _with_last_load(row, recent_loads(ledger, table, _ANY_LOAD, _RECENT), is_delivered=delivered is not None)
    if dataset.problem:
        row = replace(row, mode="", status="failed", message=dataset.problem)
    if delivered is None:
        return row
    watermark = delivered.position.watermark
    is_upsert = dataset.cursor and watermark and delivered.binding.client == survey.recipient.client
    return replace(
        row,
        mode="upsert" if is_upsert else row.mode,
        last_timestamp=MASK if watermark and CURSOR_NAME in sensitive else watermark,
        rows=delivered.position.state.rows,
        held=delivered.binding.held,
    )


def _with_last_load(row: Standing, loads: Sequence[LoadEntry], is_delivered: bool) -> Standing:
    """Return a standing with the status of its table's last load. A good load counts only if it is still delivered."""
    if not loads:
        return row
    good = next((each for each in reversed(loads) if each.status == "loaded" and each.read_at), None)
    if good and is_delivered:
        row = replace(row, delivered_at=good.ended_at)
    last = loads[-1]
    if last.status != "loaded":
        return replace(row, status=last.status, message=last.message)
    return replace(row, status="loaded") if is_delivered else row
