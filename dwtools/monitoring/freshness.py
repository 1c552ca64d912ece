"""How often a table usually loads, and whether it is overdue."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from itertools import accumulate, pairwise

HOUR = timedelta(hours=1)
DAY = timedelta(days=1)
WEEK = timedelta(weeks=1)
_GAPS = 30
_SPAN = 20 * HOUR


def usual_gap(times: Sequence[datetime]) -> timedelta | None:
    """The gap between loads in which the table has spent most of its time, so that reruns by hand count for little.

    The longest is left out, since it may have been an outage. A first day of trials is no rhythm.
    """
    if not times or times[-1] - times[0] < _SPAN:
        return None
    gaps = sorted(later - earlier for earlier, later in pairwise(times[-_GAPS - 1 :]))
    if sum(gaps[:-1], timedelta()) >= _SPAN:
        gaps.pop()
    totals = list(accumulate(gaps))
    return next(gap for gap, total in zip(gaps, totals, strict=True) if total * 2 >= totals[-1])


def is_stale(times: Sequence[datetime], last: datetime, now: datetime) -> bool:
    """Whether a load is half a gap, and at least an hour, late, and this is not a time of the week when it rests."""
    gap = usual_gap(times) or WEEK
    grace = max(gap / 2, HOUR)
    if now - last <= gap + grace:
        return False
    if now - last >= WEEK:
        return True
    rests = [(before, after) for before, after in pairwise(times) if after - before < WEEK - DAY]  # not outages
    rested = [
        after >= now - grace - back
        for back in (WEEK, 2 * WEEK, 3 * WEEK)
        for before, after in rests
        if before < last + grace - back <= after
    ]
    return not rested or sum(rested) * 2 < len(rested)


def in_words(span: timedelta) -> str:
    """Roughly, as people say it."""
    minutes = round(max(span, timedelta()) / timedelta(minutes=1))
    if minutes < 60:
        return f"{minutes} min"
    return f"{round(span / HOUR)} h" if span < 2 * DAY else f"{round(span / DAY):,} days"
