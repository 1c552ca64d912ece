"""How often a table usually loads, and whether it is overdue."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from itertools import accumulate, pairwise

HOUR = timedelta(hours=1)
DAY = timedelta(days=1)
WEEK = timedelta(weeks=1)
_GAPS = 30  # the latest, by which the usual gap is judged
_SPAN = 20 * HOUR  # the least time that loads must cover to have a usual gap


def usual_gap(times: Sequence[datetime]) -> timedelta | None:
    """Return the usual gap between loads: the one in which the table has spent most of its time.

    So reruns by hand count for little. The longest gap is left out, since it may have been an outage. A first day of
    trials has no usual gap.
    """
    if not times or times[-1] - times[0] < _SPAN:
        return None
    gaps = sorted(later - earlier for earlier, later in pairwise(times[-_GAPS - 1 :]))
    if sum(gaps[:-1], timedelta()) >= _SPAN:
        gaps.pop()
    totals = list(accumulate(gaps))
    return next(gap for gap, total in zip(gaps, totals, strict=True) if total * 2 >= totals[-1])


def is_stale(times: Sequence[datetime], last: datetime, now: datetime) -> bool:
    """Return whether a load is late by half a gap, and by at least an hour, at a time when the table does not pause."""
    gap = usual_gap(times) or WEEK
    grace = max(gap / 2, HOUR)
    if now - last <= gap + grace:
        return False
    if now - last >= WEEK:
        return True
    return not _usually_pauses(times, last + grace, now - grace)


def _usually_pauses(times: Sequence[datetime], start: datetime, end: datetime) -> bool:
    """Return whether the table had no load over the same part of the week, in at least half of its last three weeks."""
    gaps = [(before, after) for before, after in pairwise(times) if after - before < WEEK - DAY]  # not outages
    paused = []
    for back in (WEEK, 2 * WEEK, 3 * WEEK):
        for before, after in gaps:
            if before < start - back <= after:
                paused.append(after >= end - back)
    return bool(paused) and sum(paused) * 2 >= len(paused)


def in_words(span: timedelta) -> str:
    """Return a span of time roughly, as people say it."""
    minutes = round(max(span, timedelta()) / timedelta(minutes=1))
    if minutes < 60:
        return f"{minutes} min"
    return f"{round(span / HOUR)} h" if span < 2 * DAY else f"{round(span / DAY):,} days"
