"""A status as rows of text, for a terminal."""

from collections.abc import Iterator, Sequence
from math import ceil

from dwtools.display import duration, size
from dwtools.monitoring.result import Status
from dwtools.monitoring.table_status import TableStatus
from dwtools.monitoring.timeline import Lane

Block = str | list[tuple[str, ...]]  # a line, or a table

BARS = "▁▂▃▄▅▆▇█"
_SPARK = 15
_LANE = 60
_LANES = 25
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
    yield from (f"! {t.name}: {' '.join(t.message.split())}" for t in status.tables if t.message and t.troubles)
    if status.other_plans:
        yield from ("", "Other plans", *(f"  {line}" for line in status.other_plans))
    if status.unusual:
        yield from ("", "Slow or unusual", *(f"  {line}" for line in status.unusual))
    if tables := [table for table in status.tables if table.history]:
        yield from ("", "Recent runs, oldest first")
        yield [("table", "time", "rows", "changed", "exceptions"), *map(_trends, tables)]
    if status.timeline:
        yield from _timeline(status)
    yield from [""] * bool(status.slots)
    for database, slot in status.slots:
        kept = "lost" if slot.is_lost else f"backlog {size(slot.backlog)}, {size(slot.retained)} kept on disk"
        yield f"Slot {slot.name} for {database}:{slot.table or 'a dropped table'}: {kept}"


def sparkline(values: Sequence[float | None], from_zero: bool = True) -> str:
    """Where there are many, each character shows the highest of a few. Only the least has the lowest bar."""
    each = ceil(len(values) / _SPARK)
    groups = (values[max(end - each, 0) : end] for end in range(len(values), 0, -each))
    tops = [max((value for value in group if value is not None), default=None) for group in groups][::-1]
    known = [top for top in tops if top is not None] or [0]
    low = 0 if from_zero else min(known)
    return "".join(" " if top is None else BARS[ceil((top - low) / (max(known) - low or 1) * 7)] for top in tops)


def _trends(table: TableStatus) -> tuple[str, ...]:
    def cell(measure: str) -> str:
        return f"{sparkline(table.series(measure), measure != 'rows')} {table.caption(measure)}"

    return table.name, cell("seconds"), cell("rows"), cell("changed"), cell("exceptions") if table.exceptions else ""


def _timeline(status: Status) -> Iterator[Block]:
    lanes = status.lanes
    ranked = sorted(lanes, key=lambda lane: (lane.seconds.keys().isdisjoint(("failed", "killed")), -lane.total))
    shown = {lane.table for lane in ranked[:_LANES]}
    legend = ", ".join(f"{_MARKS[step]} {step}" for step in status.steps)
    yield from ("", f"Timeline of the last run, over {duration(status.seconds)} ({legend})")
    yield [(lane.table, f"|{_lane(lane)}|", duration(lane.total)) for lane in lanes if lane.table in shown]
    if len(lanes) > _LANES:
        yield f"  The other {len(lanes) - _LANES:,} were quicker. --html shows them all."


def _lane(lane: Lane) -> str:
    """Where steps share a character, the longest has it, unless one failed."""
    cells = [" "] * _LANE
    for step, start, end in sorted(lane.spans, key=lambda span: (span[0] in ("failed", "killed"), span[2] - span[1])):
        first = min(round(start * _LANE), _LANE - 1)
        for place in range(first, max(round(end * _LANE), first + 1)):
            cells[place] = _MARKS[step]
    return "".join(cells)
