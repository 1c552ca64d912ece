"""`dw.time_dimension`, and the generated source that it shares with the calendar."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.config.options import Names
from dwtools.core.types import INTEGER, TEXT, TIME, Column, Type
from dwtools.dialects import Expression, Raw, Workspace, cast
from dwtools.dimensions.special.members import MembersOptions, MembersPlanner
from dwtools.loading.kind import LoadKind
from dwtools.loading.options import DATABASE_OPTIONS
from dwtools.loading.result import LoadResult
from dwtools.tables import Table
from dwtools.tables.staged import Staged
from dwtools.tables.table import Reading

Values = Mapping[str, tuple[Expression, Type]]
_DAY_PARTS = ("Night", "Morning", "Afternoon", "Evening")  # of six hours each


class Generated(Table):
    """Rows that are worked out in the workspace. `make` gives what they are selected from, and their columns."""

    def __init__(self, label: str, make: Callable[[Workspace], tuple[sa.FromClause, Values]]) -> None:
        self.label = label
        self.make = make

    @contextmanager
    def open(self, workspace: Workspace, in_place: bool = False) -> Iterator[Reading]:
        rows, values = self.make(workspace)
        parts = [cast(value, type).label(f"v{i}") for i, (value, type) in enumerate(values.values())]
        table = workspace.keep(sa.select(*parts).select_from(rows).order_by(parts[0]), numbered=True)
        columns = tuple(Column(name, type) for name, (_, type) in values.items())
        yield Reading.of(Staged(workspace, self.label, Raw(table, columns)))


class GeneratedOptions(MembersOptions):
    takes = (*DATABASE_OPTIONS, "hashed", "screens", "codes")


def numbers_below(stop: int, step: int = 1) -> sa.FromClause:
    """Return the numbers `n` from zero up to, but without, `stop`."""
    return sa.select(func.unnest(func.range(0, stop, step)).label("n")).subquery("numbers")


def divide_whole(value: Expression, divisor: int) -> Expression:
    return func.divide(value, divisor)


class TimeOptions(GeneratedOptions):
    function = "time_dimension"

    key: Names | None = ("time",)
    grain: Literal["minute", "second"] = "minute"

    @property
    def form(self) -> str:
        return self.grain


def clock(options: TimeOptions) -> Table:
    seconds = numbers_below(24 * 3600, 60 if options.grain == "minute" else 1)
    hour = divide_whole(seconds.c.n, 3600)
    minute = divide_whole(seconds.c.n, 60) % 60
    second = seconds.c.n % 60
    values = {
        "time": (func.make_time(hour, minute, second), TIME),
        "hour": (hour, INTEGER),
        "minute": (minute, INTEGER),
        "second": (second, INTEGER),
        "minute_of_day": (divide_whole(seconds.c.n, 60), INTEGER),
        "hour_12": ((hour + 11) % 12 + 1, INTEGER),
        "am_pm": (sa.case((hour < 12, "AM"), else_="PM"), TEXT),
        "quarter_hour": (func.format("{:02d}:{:02d}", hour, minute - minute % 15), TEXT),
        "half_hour": (func.format("{:02d}:{:02d}", hour, minute - minute % 30), TEXT),
        "day_part": (sa.case(dict(enumerate(_DAY_PARTS)), value=divide_whole(hour, 6)), TEXT),
    }
    return Generated("the clock", lambda _: (seconds, values))


TIME_DIMENSION = LoadKind(TimeOptions, MembersPlanner, generate=clock)


def time_dimension(target: Table, *, grain: Literal["minute", "second"] = "minute", **options: Any) -> LoadResult:
    """Make `target` a dimension of the times of day. The `dw_key` of 18:30 is 1830, or by the second 183000.

    Args:
        target: A database table. It is made if it does not exist.
        grain: Whether it has a row for each minute or for each second.
        options: `dry_run` and `adopt`, as for `dw.load`.
    """
    loaded: LoadResult = TIME_DIMENSION.load(None, target, {"grain": grain} | options)
    return loaded
