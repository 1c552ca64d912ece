"""A status as rows of text, for a terminal."""

from collections.abc import Iterator, Sequence
from math import ceil

from dwtools.display import duration, size
from dwtools.monitoring.result import Status
from dwtools.monitoring.table_status import TableStatus
from dwtools.monitoring.timeline import Lane

Block = str | list[tuple[str, ...]]  # a line, or a table

BARS = "▁▂▃▄▅▆▇█"
_SPARKLINE_WIDTH = 15  # characters
_LANE_WIDTH = 60
_MOST_LANES = 25
_FAILED_STEPS = ("failed", "killed")
_MARKS = {"read": "r", "compare": "c", "write": "w", "verify": "v", "failed": "X", "killed": "K", "running": ">"}


def blocks(status: Status) -> Iterator[Block]:
    if status.run:
        yield status.run_in_words
    if status.run and status.run.status == "dead":
        yield "To continue it: dwtools run nightly --resume"
    yield [
        ("table", "status", "loaded", "usually", "verified in full", "watermark"),
        *((table.name, table.status, *status.freshness(table)) for table in status.tables),
    ]
    for table in status.tables:
        if table.message and table.troubles:
            yield f"! {table.name}: {' '.join(table.message.split())}"
    if status.other_plans:
        yield from ("", "Other plans", *(f"  {line}" for line in status.other_plans))
    if status.unusual:
        yield from ("", "Slow or unusual", *(f"  {line}" for line in status.unusual))
    if tables := [table for table in status.tables if table.history]:
        yield from ("", "Recent runs, oldest first")
        yield [("table", "time", "rows", "changed", "exceptions"), *map(_trends, tables)]
    if status.timeline:
        yield from _timeline(status)
    if status.slots:
        yield ""
    for database, slot in status.slots:
        kept = "lost" if slot.is_lost else f"backlog {size(slot.backlog)}, {size(slot.retained)} kept on disk"
        yield f"Slot {slot.name} for {database}:{slot.table or 'a dropped table'}: {kept}"


def sparkline(values: Sequence[float | None], from_zero: bool = True) -> str:
    """Draw values as bars. Only the least has the lowest bar, and an unknown value has none."""
    tops = _highest_of_groups(values)
    known = [top for top in tops if top is not None] or [0]
    low = 0 if from_zero else min(known)
    extent = max(known) - low or 1
    return "".join(" " if top is None else BARS[ceil((top - low) / extent * 7)] for top in tops)


def _highest_of_groups(values: Sequence[float | None]) -> list[float | None]:
    """Shorten values to a sparkline's width, by keeping the highest of each few. Only the oldest group may be short."""
    group_size = ceil(len(values) / _SPARKLINE_WIDTH)
    tops = []
    for end in range(len(values), 0, -group_size):
        group = values[max(end - group_size, 0) : end]
        tops.append(max((value for value in group if value is not None), default=None))
    return tops[::-1]


def _trends(table: TableStatus) -> tuple[str, ...]:
    def cell(measure: str) -> str:
        return f"{sparkline(table.series(measure), measure != 'rows')} {table.caption(measure)}"

    return table.name, cell("seconds"), cell("rows"), cell("changed"), cell("exceptions") if table.exceptions else ""


def _timeline(status: Status) -> Iterator[Block]:
    """Draw the last run. If it has too many tables, show those that failed and then the slowest."""
    lanes = status.lanes
    ranked = sorted(lanes, key=lambda lane: (lane.seconds.keys().isdisjoint(_FAILED_STEPS), -lane.total))
    shown = {lane.table for lane in ranked[:_MOST_LANES]}
    legend = ", ".join(f"{_MARKS[step]} {step}" for step in status.steps)
    yield from ("", f"Timeline of the last run, over {duration(status.seconds)} ({legend})")
    yield [(lane.table, f"|{_lane(lane)}|", duration(lane.total)) for lane in lanes if lane.table in shown]
    if len(lanes) > _MOST_LANES:
        yield f"  The other {len(lanes) - _MOST_LANES:,} were quicker. --html shows them all."


def _lane(lane: Lane) -> str:
    """Draw one table's steps. Where steps share a character, the longest has it, unless one failed."""

    def priority(span: tuple[str, float, float]) -> tuple[bool, float]:
        step, start, end = span
        return step in _FAILED_STEPS, end - start

    cells = [" "] * _LANE_WIDTH
    for step, start, end in sorted(lane.spans, key=priority):
        first = min(round(start * _LANE_WIDTH), _LANE_WIDTH - 1)
        after_last = max(round(end * _LANE_WIDTH), first + 1)
        for position in range(first, after_last):
            cells[position] = _MARKS[step]
    return "".join(cells)
