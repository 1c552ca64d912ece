"""The last run, by table and step."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime

from dwtools.ledger.loads import LoadEntry
from dwtools.ledger.schema import VERIFY
from dwtools.monitoring.history import GOOD, state_of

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
    """In the order that they began."""
    steps = (step for name, own in entries.items() for e in own if e.run_id == run_id for step in _steps(name, e, now))
    return tuple(sorted(steps, key=lambda step: step.started_at))


def _steps(table: str, entry: LoadEntry, now: datetime) -> Iterator[Step]:
    start = entry.started_at
    end = entry.ended_at or entry.started_at
    if entry.status == "running":
        yield Step(table, "running", start, max(start, now))
    elif entry.status == "killed":
        yield Step(table, "killed", start, start)
    elif entry.status not in GOOD:
        yield from [Step(table, "failed", start, end)] * (state_of(entry) != "skipped")
    elif entry.load_mode == VERIFY:
        yield Step(table, "verify", start, end)
    else:
        times = [start, entry.read_at or end, entry.planned_at or end, end]
        yield from (Step(table, *step) for step in zip(STEPS, times, times[1:], strict=False))


def seconds_of(steps: Iterable[Step]) -> float:
    """From the first step's start to the last one's end."""
    times = [time for step in steps for time in (step.started_at, step.ended_at)]
    return (max(times) - min(times)).total_seconds() if times else 0


def lanes_of(steps: tuple[Step, ...]) -> list[Lane]:
    whole = seconds_of(steps) or 1
    by_table = dict[str, list[Step]]()
    for step in steps:
        by_table.setdefault(step.table, []).append(step)

    def place(time: datetime) -> float:
        return (time - steps[0].started_at).total_seconds() / whole

    return [
        Lane(
            table,
            tuple((step.step, place(step.started_at), place(step.ended_at)) for step in own),
            {name: sum(s.seconds for s in own if s.step == name) for name in dict.fromkeys(s.step for s in own)},
        )
        for table, own in by_table.items()
    ]
