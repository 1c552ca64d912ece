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

Series = Sequence[tuple[datetime, float]]  # a value for each load, with its start

_MIN_RUNS = 7  # the fewest earlier runs to judge by
_MIN_DEVIATIONS = 4  # robust standard deviations, on a logarithmic scale
_SLOWER_RATIO = 2
_SLOWING_RATIO = 1.5
_MIN_SECONDS = 10  # more than usual
_CHANGES_RATIO = 5
_MIN_CHANGES = 100  # rows more or fewer than usual
_MIN_USUAL_CHANGES = 5  # rows, for a load that changes none to be unusual
_SHRINK_SHARE = 0.02
_MIN_ROWS_LOST = 20
_RECENT_RUNS = 7
_MIN_RECURRENCES = 3  # times in the recent runs


@dataclass(frozen=True)
class Finding:
    kind: str
    text: str


def unusual(history: Sequence[TableRun], has_cursor: bool) -> tuple[Finding, ...]:
    """Return what is unusual about a table's latest runs. docs/monitoring.md has a row for each kind of finding."""
    loads = [run for run in history if run.mode and not run.failures and run.status != "running"]
    return (*_in_time_and_changes(loads), *_shrinking(loads), *_recurring(history[-_RECENT_RUNS:], has_cursor))


def _in_time_and_changes(loads: Sequence[TableRun]) -> list[Finding]:
    """Compare the last load with the others in the table's usual mode.

    A first load, an interval, or a full load of a table that is usually incremental is like no other.
    """
    modes = [run.mode for run in reversed(loads) if run.mode in ("full", "incremental")]
    if not modes or loads[-1].mode != mode(modes):
        return []
    alike = [run for run in loads if run.mode == loads[-1].mode]
    seconds = [(run.started_at, run.seconds or 0) for run in alike]
    changes = [(run.started_at, run.changed or 0) for run in alike]
    about_changes = list(_no_changes(changes)) or list(_more_or_fewer_changes(changes))
    return [*_slower(seconds), *_slowing(seconds), *about_changes]


def _comparable_values(earlier: Series, when: datetime) -> list[float]:
    """Return the values at the times of the week that are usually like this one, so weekends are judged by weekends."""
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
    """Return the standard deviation of the logarithms within groups, from their median absolute deviation."""
    deviations = []
    for group in groups:
        middle = log1p(median(group))
        deviations += [abs(log1p(value) - middle) for value in group]
    return 1.4826 * median(deviations)


def _usual_if_outlier(series: Series, times: float, floor: float) -> float | None:
    """Return the usual value, if the last is far from it by every measure, such as `times` over and `floor` apart."""
    when, value = series[-1]
    usual = _comparable_values(series[:-1], when)
    if len(usual) < _MIN_RUNS:
        return None
    middle = median(usual)
    (low, *_, high) = quantiles(usual, n=20, method="inclusive")
    is_far = (
        abs(value - middle) >= floor
        and max(value, middle) >= times * min(value, middle)
        and abs(log1p(value) - log1p(middle)) >= _MIN_DEVIATIONS * _spread(usual)
        and not low / sqrt(times) <= value <= high * sqrt(times)  # some tables have bursts
    )
    return middle if is_far else None


def _slower(seconds: Series) -> Iterator[Finding]:
    usual = _usual_if_outlier(seconds, _SLOWER_RATIO, _MIN_SECONDS)
    last = seconds[-1][1]
    if usual is not None and last > usual:
        yield Finding("slower", f"It took {duration(last)}, and usually takes {duration(usual)}.")


def _slowing(seconds: Series) -> Iterator[Finding]:
    """Report a gradual slowing, by comparing the oldest and the newest third of its days, each in whole weeks."""
    by_day: dict[date, list[float]] = defaultdict(list)
    for time, value in seconds:
        by_day[time.date()].append(value)
    days = [median(values) for values in by_day.values()]
    third = len(days) // 21 * 7
    if not third:
        return
    old = days[-3 * third : -2 * third]
    new = days[-third:]
    before = median(old)
    after = median(new)
    error = 1.25 * _spread(old, new) * sqrt(2 / third)  # of the difference of two medians
    is_much_slower = after >= max(before * _SLOWING_RATIO, before + _MIN_SECONDS)
    if is_much_slower and log1p(after) - log1p(before) >= _MIN_DEVIATIONS * error:
        span = (list(by_day)[-1] - list(by_day)[-3 * third]).days + 1
        yield Finding("slowing", f"It has slowed from {duration(before)} to {duration(after)} over {span} days.")


def _more_or_fewer_changes(changes: Series) -> Iterator[Finding]:
    usual = _usual_if_outlier(changes, _CHANGES_RATIO, _MIN_CHANGES)
    last = int(changes[-1][1])
    if usual is not None:
        kind = "more changes" if last > usual else "fewer changes"
        yield Finding(kind, f"It changed {plural(last, 'row')}, and usually changes {round(usual):,}.")


def _no_changes(changes: Series) -> Iterator[Finding]:
    """Report a table that has stopped changing.

    It is judged by the runs before it went quiet, so that a long silence does not become usual.
    """
    end = max((i + 1 for i, (_, value) in enumerate(changes) if value), default=0)
    for when, _ in changes[end : end + _MIN_RUNS]:
        usual = _comparable_values(changes[:end], when)
        if len(usual) >= _MIN_RUNS and min(usual) > 0 and median(usual) >= _MIN_USUAL_CHANGES:
            quiet = len(changes) - end
            runs = f"its last {quiet} runs" if quiet > 1 else "its last run"
            text = f"It changed no row in {runs}, and usually changes {round(median(usual)):,}."
            yield Finding("no changes", text)
            return


def _shrinking(loads: Sequence[TableRun]) -> Iterator[Finding]:
    rows = [run.rows for run in loads if run.rows is not None]
    if len(rows) <= _MIN_RUNS or rows[-2] - rows[-1] < _MIN_ROWS_LOST:
        return
    shares_lost = [(before - after) / max(before, 1) for before, after in pairwise(rows)]
    *earlier, last = shares_lost
    threshold = _SHRINK_SHARE
    if max(earlier) >= _SHRINK_SHARE:  # a table that has shrunk before, such as a work queue, must outdo its own swings
        threshold = 2 * max(map(abs, earlier))
    if last >= threshold:
        yield Finding("shrank", f"It shrank from {rows[-2]:,} rows to {rows[-1]:,}.")


def _recurring(recent: Sequence[TableRun], has_cursor: bool) -> Iterator[Finding]:
    """Report repairs, held rows and retries that keep coming."""
    repairs = [run.repaired for run in recent]
    if has_cursor:  # it cannot see deletes, so it is no surprise that verification finds them
        repairs = [run.repaired - run.repaired_deletes for run in recent]
    counts = {
        ("repairs", "Rows were repaired"): repairs,
        ("held rows", "Rows were held"): [run.held for run in recent],
        ("retries", "It was retried"): [run.retries for run in recent],
    }
    for (kind, what), by_run in counts.items():
        times = sum(map(bool, by_run))
        if times >= _MIN_RECURRENCES:
            yield Finding(f"recurring {kind}", f"{what} in {times} of its last {len(recent)} runs.")
