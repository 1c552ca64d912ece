"""What has become slow or unusual, judged against a table's own history."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from itertools import pairwise
from math import log1p, sqrt
from statistics import median, mode, quantiles

from dwtools.core.names import plural
from dwtools.display import duration
from dwtools.monitoring.freshness import DAY, HOUR, WEEK, usual_gap
from dwtools.monitoring.history import TableRun

Series = Sequence[tuple[datetime, float]]

_HISTORY = 7  # the fewest earlier runs to judge by
_DEVIATIONS = 4
_SLOWER = 2
_SLOWING = 1.5
_SECONDS = 10
_MORE = 5
_CHANGES = 100
_ALWAYS = 5
_SHRUNK = 0.02
_ROWS = 20
_RECURS = 3  # times in the last _HISTORY runs


@dataclass(frozen=True)
class Finding:
    kind: str
    text: str


def unusual(history: Sequence[TableRun], has_cursor: bool) -> tuple[Finding, ...]:
    loads = [run for run in history if run.mode and not run.failures and run.status != "running"]
    found = [*_shrinking(loads), *_recurring(history[-_HISTORY:], has_cursor)]
    # A first load, an interval, or a full load of a table that is usually incremental is like no other.
    modes = [run.mode for run in reversed(loads) if run.mode in ("full", "incremental")]
    if modes and loads[-1].mode == (usual := mode(modes)):
        seconds = [(run.started_at, run.seconds or 0) for run in loads if run.mode == usual]
        changes = [(run.started_at, run.changed or 0) for run in loads if run.mode == usual]
        found = [*_slower(seconds), *_slowing(seconds), *([*_silent(changes)] or _changes(changes)), *found]
    return tuple(found)


def _alike(earlier: Series, when: datetime) -> list[float]:
    """The values at those times of the week that are usually like this one, so that weekends are judged by weekends."""
    gap = usual_gap([time for time, _ in earlier]) or DAY
    step = DAY if gap > DAY / 2 else HOUR
    slots: dict[int, list[float]] = defaultdict(list)
    for time, value in earlier:
        slots[round((when - time) / step) % (WEEK // step)].append(value)
    if 0 not in slots:
        return [value for _, value in earlier]
    level = log1p(median(slots[0]))
    return [value for values in slots.values() if abs(log1p(median(values)) - level) < 1 for value in values]


def _spread(*groups: Sequence[float]) -> float:
    """The standard deviation of the logarithms within groups, from their median absolute deviation."""
    middles = [log1p(median(group)) for group in groups]
    return 1.4826 * median(abs(log1p(v) - mid) for group, mid in zip(groups, middles, strict=True) for v in group)


def _stands_out(series: Series, times: float, floor: float) -> float | None:
    """The usual value, if the last is far from it by every measure."""
    when, value = series[-1]
    if len(usual := _alike(series[:-1], when)) < _HISTORY:
        return None
    middle = median(usual)
    (low, *_, high) = quantiles(usual, n=20, method="inclusive")
    is_far = (
        abs(value - middle) >= floor
        and max(value, middle) >= times * min(value, middle)
        and abs(log1p(value) - log1p(middle)) >= _DEVIATIONS * _spread(usual)
        and not low / sqrt(times) <= value <= high * sqrt(times)  # some tables have bursts
    )
    return middle if is_far else None


def _slower(seconds: Series) -> Iterator[Finding]:
    usual = _stands_out(seconds, _SLOWER, _SECONDS)
    last = seconds[-1][1]
    if usual is not None and last > usual:
        yield Finding("slower", f"It took {duration(last)}, and usually takes {duration(usual)}.")


def _slowing(seconds: Series) -> Iterator[Finding]:
    """Compares the oldest and the newest third of its days, each in whole weeks."""
    by_day: dict[date, list[float]] = defaultdict(list)
    for time, value in seconds:
        by_day[time.date()].append(value)
    days = [median(values) for values in by_day.values()]
    if not (third := len(days) // 21 * 7):
        return
    old = days[-3 * third : -2 * third]
    new = days[-third:]
    before = median(old)
    after = median(new)
    error = 1.25 * _spread(old, new) * sqrt(2 / third)  # of the difference of two medians
    if after >= max(before * _SLOWING, before + _SECONDS) and log1p(after) - log1p(before) >= _DEVIATIONS * error:
        span = (list(by_day)[-1] - list(by_day)[-3 * third]).days + 1
        yield Finding("slowing", f"It has slowed from {duration(before)} to {duration(after)} over {span} days.")


def _changes(changes: Series) -> Iterator[Finding]:
    usual = _stands_out(changes, _MORE, _CHANGES)
    last = int(changes[-1][1])
    if usual is not None:
        kind = "more changes" if last > usual else "fewer changes"
        yield Finding(kind, f"It changed {plural(last, 'row')}, and usually changes {round(usual):,}.")


def _silent(changes: Series) -> Iterator[Finding]:
    """Judged by the runs before the silence, which therefore does not become usual."""
    end = max((i + 1 for i, (_, value) in enumerate(changes) if value), default=0)
    for when, _ in changes[end : end + _HISTORY]:
        usual = _alike(changes[:end], when)
        if len(usual) >= _HISTORY and min(usual) > 0 and median(usual) >= _ALWAYS:
            runs = f"its last {len(changes) - end} runs" if len(changes) - end > 1 else "its last run"
            text = f"It changed no row in {runs}, and usually changes {round(median(usual)):,}."
            yield Finding("no changes", text)
            return


def _shrinking(loads: Sequence[TableRun]) -> Iterator[Finding]:
    rows = [run.rows for run in loads if run.rows is not None]
    if len(rows) <= _HISTORY or rows[-2] - rows[-1] < _ROWS:
        return
    *earlier, last = ((before - after) / max(before, 1) for before, after in pairwise(rows))
    # A table that has shrunk before, such as a work queue, must outdo its own swings.
    if last >= (2 * max(map(abs, earlier)) if max(earlier) >= _SHRUNK else _SHRUNK):
        yield Finding("shrank", f"It shrank from {rows[-2]:,} rows to {rows[-1]:,}.")


def _recurring(recent: Sequence[TableRun], has_cursor: bool) -> Iterator[Finding]:
    """A cursor cannot see deletes, so it is no news that verification finds them."""
    counts = {
        ("repairs", "Rows were repaired"): [run.repaired - run.repaired_deletes * has_cursor for run in recent],
        ("held rows", "Rows were held"): [run.held for run in recent],
        ("retries", "It was retried"): [run.retries for run in recent],
    }
    for (kind, what), each in counts.items():
        if (times := sum(map(bool, each))) >= _RECURS:
            yield Finding(f"recurring {kind}", f"{what} in {times} of its last {len(recent)} runs.")
