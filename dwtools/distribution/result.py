"""What a distribution did."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from dwtools.core.errors import ConfigError
from dwtools.core.names import find, plural, suggest
from dwtools.display import Result
from dwtools.loading.result import LoadResult

_NAMED = 5


@dataclass(frozen=True)
class Delivery:
    """What became of one dataset in one workspace."""

    workspace: str
    dataset: str
    load: LoadResult | None = None  # None if it failed, or if rows were only withdrawn
    withdrawn: int = 0  # rows that left because they are not this client's, even if the load then failed
    repaired: int = 0  # of the load's changes, those that x__timestamp did not show
    unchecked: str | None = None
    problem: str = ""
    is_busy: bool = field(default=False, repr=False)

    @property
    def ok(self) -> bool:
        return not self.problem and (self.load is None or self.load.ok)

    @property
    def status(self) -> str:
        if self.load is None:
            return "failed" if self.problem else "withdrawn"
        if not self.ok:
            return f"{plural(self.load.held, 'row')} held" if self.load.held else "needs attention"
        return "dry run" if self.load.dry_run else "delivered"

    def count(self, name: str) -> int:
        """Return `withdrawn`, `repaired`, or one of the load's counts."""
        if name in ("withdrawn", "repaired"):
            return int(getattr(self, name))
        return int(getattr(self.load, name, 0))

    def to_dict(self) -> dict[str, Any]:
        names = ("workspace", "dataset", "ok", "status", "withdrawn", "repaired", "unchecked", "problem")
        return {name: getattr(self, name) for name in names} | {"load": self.load and self.load.to_dict()}

    def __repr__(self) -> str:
        parts = []
        if self.load:
            parts.append(str(self.load).removeprefix(f"{self.load.table}: "))
        elif self.problem:
            parts.append("failed")
        parts += [f"{self.count(name):,} {name}" for name in ("withdrawn", "repaired") if self.count(name)]
        return f"<{self.dataset} to {self.workspace}: {', '.join(parts)}>"


@dataclass(frozen=True)
class DatasetFacts:
    name: str
    mode: str  # "upsert" or "rewrite"
    audience: str  # "per client", "shared" or "one client"
    model: dict[str, tuple[str, ...]]  # the key, measures, attributes, dates and references
    rows: int | None  # None if they were not all read
    no_client: int  # rows whose client id is NULL
    no_workspace: int  # rows of clients that have no workspace for this dataset
    problem: str = ""


@dataclass(frozen=True, repr=False)
class Distribution(Result):
    """What `dw.distribute` did. `result["north", "out_visits"]` is one delivery."""

    template = "distribution"

    warehouse: str
    workspaces: tuple[str, ...]
    datasets: dict[str, DatasetFacts]
    deliveries: tuple[Delivery, ...]
    notes: tuple[str, ...]
    dry_run: bool
    seconds: float
    attention: tuple[str, ...] = ()  # in words: rows that went nowhere, and tables whose dataset is gone

    def __getitem__(self, which: tuple[str, str]) -> Delivery:
        workspace, dataset = which
        if workspace not in self.workspaces:
            raise ConfigError(f"There is no workspace {workspace!r}. {suggest(workspace, self.workspaces)}")
        own = {each.dataset: each for each in self.deliveries if each.workspace == workspace}
        if (name := find(dataset, own)) is None:
            raise ConfigError(f"Nothing of {dataset!r} was delivered to {workspace}. {suggest(dataset, own)}")
        return own[name]

    @property
    def ok(self) -> bool:
        return not self.refused and not self.attention and all(delivery.ok for delivery in self.deliveries)

    @property
    def failed(self) -> list[str]:
        """The workspaces in which some delivery failed or halted."""
        return list(dict.fromkeys(each.workspace for each in self.deliveries if each.problem))

    @property
    def refused(self) -> list[str]:
        """The datasets that went nowhere."""
        return [name for name, dataset in self.datasets.items() if dataset.problem]

    @property
    def failures(self) -> list[str]:
        """The failures in words. Workspaces that failed alike are named together, with the message of the first."""
        alike: dict[str, list[Delivery]] = {}
        for each in self.deliveries:
            if each.problem:
                alike.setdefault(_gist(each), []).append(each)
        return [
            *(self.datasets[name].problem for name in self.refused),
            *(f"{_whose(group)}: {group[0].problem}" for group in alike.values()),
        ]

    def total(self, count: str, dataset: str | None = None) -> int:
        """Return the sum of one of the loads' counts, or of `withdrawn` or `repaired`."""
        return sum(each.count(count) for each in self.deliveries if dataset in (None, each.dataset))

    def told(self, what: str) -> dict[str, str]:
        """Return each distinct "unchecked" text, or each of the loads' "notes", with the deliveries that have it."""
        found: dict[str, list[Delivery]] = {}
        for each in self.deliveries:
            notes = [*map(str, each.load.schema_changes), *each.load.notes] if each.load else []
            for text in filter(None, [each.unchecked] if what == "unchecked" else notes):
                found.setdefault(text, []).append(each)
        return {text: _whose(group) for text, group in found.items()}

    def to_dict(self) -> dict[str, Any]:
        plain = {name: getattr(self, name) for name in ("warehouse", "ok", "dry_run", "seconds", "failed", "refused")}
        return plain | {
            "datasets": {name: asdict(dataset) for name, dataset in self.datasets.items()},
            "deliveries": [delivery.to_dict() for delivery in self.deliveries],
            "notes": list(self.notes),
            "attention": list(self.attention),
        }

    def __str__(self) -> str:
        def part(good: int, total: int, noun: str) -> str:
            return plural(total, noun) if good == total else f"{good:,} of {plural(total, noun)}"

        what = part(len(self.datasets) - len(self.refused), len(self.datasets), "dataset")
        where = part(len(self.workspaces) - len(self.failed), len(self.workspaces), "workspace")
        names = ("inserted", "updated", "deleted", "withdrawn", "held")
        counts = [f"{self.total(name):,} {name}" for name in names if self.total(name)]
        said = [", ".join(counts) or "no change"]
        if self.refused:
            said.append(f"{listed(self.refused)} refused")
        if self.failed:
            said.append(f"{listed(self.failed)} failed")
        if self.attention:
            said.append("needs attention")
        if self.dry_run:
            where += " (dry run)"
        return f"{what} to {where}: {'; '.join(said)}"


def listed(names: Iterable[str]) -> str:
    """Return the first few distinct names, and how many more there are."""
    found = list(dict.fromkeys(filter(None, names)))
    return ", ".join(found[:_NAMED]) + (f" and {len(found) - _NAMED:,} more" if len(found) > _NAMED else "")


def _whose(group: Sequence[Delivery]) -> str:
    return " to ".join(filter(None, [listed(d.dataset for d in group), listed(d.workspace for d in group)]))


def _gist(delivery: Delivery) -> str:
    """Return a delivery's problem without its numbers and the name of its workspace."""
    name_parts = filter(None, re.split(r"[:]|\.$", delivery.workspace))
    own = "|".join(map(re.escape, name_parts))
    return re.sub(rf"{own}|[\d.,]+", "", delivery.problem)
