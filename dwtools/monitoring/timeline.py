"""The last run, by table and step."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime

from dwtools.ledger.loads import LoadEntry
from dwtools.ledger.schema import VERIFY
from dwtools.monitoring.history import state_of
from dwtools.verdict.outcome import COMMITTED

STEPS = ("read", "compare", "write", "verify", "failed", "killed", "running")


@dataclass(frozen=True)
class Step:
    table: str
    step: str
    started_at: datetime
    ended_at: datetime  # the same, if it was killed: nobody knows when

    @property
    def seconds(self) -> float:
        return (self.ended_at - self.started_at).total_seconds()


@dataclass(frozen=True)
class Lane:
    """One table's steps, each from and to a fraction of the run."""

    table: str
    spans: tuple[tuple[str, float, float], ...]
    seconds: dict[str, float]  # by step

    @property
    def total(self) -> float:
        return sum(self.seconds.values())


def steps_of(entries: Mapping[str, Iterable[LoadEntry]], run_id: str, now: datetime) -> tuple[Step, ...]:
    """Return a run's steps in the order that they began, given each table's entries."""
    steps: list[Step] = []
    for table, table_entries in entries.items():
        for entry in table_entries:
            if entry.run_id == run_id:
                steps += _steps(table, entry, now)
    return tuple(sorted(steps, key=lambda step: step.started_at))


def _steps(table: str, entry: LoadEntry, now: datetime) -> Iterator[Step]:
    start = entry.started_at
    end = entry.ended_at or entry.started_at
    if entry.status == "running":
        yield Step(table, "running", start, max(start, now))
    elif entry.status == "killed":
        yield Step(table, "killed", start, start)
    elif entry.status not in COMMITTED:
        if state_of(entry) != "skipped":
            yield Step(table, "failed", start, end)
    elif entry.load_mode == VERIFY:
        yield Step(table, "verify", start, end)
    else:
        read_at = entry.read_at or end
        planned_at = entry.planned_at or end
        yield Step(table, "read", start, read_at)
        yield Step(table, "compare", read_at, planned_at)
        yield Step(table, "write", planned_at, end)


def seconds_of(steps: Iterable[Step]) -> float:
    """Return the time from the first step's start to the last one's end."""
    times = [time for step in steps for time in (step.started_at, step.ended_at)]
    return (max(times) - min(times)).total_seconds() if times else 0


def lanes_of(steps: tuple[Step, ...]) -> list[Lane]:
    whole = seconds_of(steps) or 1
    by_table = dict[str, list[Step]]()
    for step in steps:
        by_table.setdefault(step.table, []).append(step)

    def fraction(time: datetime) -> float:
        return (time - steps[0].started_at).total_seconds() / whole

    lanes = []
    for table, table_steps in by_table.items():
        spans = tuple((step.step, fraction(step.started_at), fraction(step.ended_at)) for step in table_steps)
        seconds: dict[str, float] = {}
        for step in table_steps:
            seconds[step.step] = seconds.get(step.step, 0) + step.seconds
        lanes.append(Lane(table, spans, seconds))
    return lanes
