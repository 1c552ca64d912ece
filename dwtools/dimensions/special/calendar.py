"""`dw.date_dimension`."""

from contextlib import suppress
from datetime import date, datetime, time
from functools import partial
from typing import Annotated, Any, Self

import sqlalchemy as sa
from pydantic import BeforeValidator, Field, model_validator
from sqlalchemy import func

from dwtools.config.options import Names
from dwtools.core.errors import ConfigError
from dwtools.core.names import plural
from dwtools.core.notes import Note
from dwtools.core.types import BOOLEAN, DATE, INTEGER, TEXT, Column
from dwtools.dialects import Expression, Workspace, cast
from dwtools.dimensions.special.holidays import days_off, place_of
from dwtools.dimensions.special.members import MembersPlanner
from dwtools.dimensions.special.time_of_day import Generated, GeneratedOptions, Values, divide_whole, numbers_below
from dwtools.loading.batch import Batch
from dwtools.loading.changeset import ChangeSet
from dwtools.loading.conformed import Conformed
from dwtools.loading.kind import LoadKind
from dwtools.loading.result import LoadResult
from dwtools.loading.target import Target
from dwtools.tables import Table


def _day(given: Any) -> date:
    with suppress(ValueError):
        moment = datetime.fromisoformat(str(given))
        if moment.time() == time():
            return moment.date()
    raise ValueError("it should be a date such as 2026-03-01, in the years 1 to 9999")


def _code(given: Any) -> Any:
    if given is False:
        raise ValueError("it should be a country's code. In YAML, Norway's needs quotes: 'NO'")
    return given


class DateOptions(GeneratedOptions):
    function = "date_dimension"

    key: Names | None = ("date",)
    start: Annotated[date, BeforeValidator(_day)]
    end: Annotated[date, BeforeValidator(_day)]
    fiscal_year_start: Annotated[int, Field(ge=1, le=12)] = 1
    holidays: Annotated[str | None, BeforeValidator(_code)] = None

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if self.start > self.end:
            raise ConfigError(
                f"start= is {self.start}, which is after end=, {self.end}. Swap them.", option=("start", "end")
            )
        if self.holidays is not None:
            place_of(self.holidays)
        return self

    @property
    def form(self) -> str:
        return "date"


def _days(options: DateOptions, workspace: Workspace) -> tuple[sa.FromClause, Values]:
    """Return what to select the days from, and the value and type of each column."""
    numbers = numbers_below((options.end - options.start).days + 1)
    days = sa.select(func.date_add(options.start, func.to_days(numbers.c.n)).label("day")).subquery("days")
    day = cast(days.c.day, DATE)
    year = func.year(day)
    month = func.month(day)
    first = options.fiscal_year_start
    fiscal_month = (month + 12 - first) % 12 + 1
    rows, holiday, is_weekend, is_working = _days_off(options, workspace, days, day)
    return rows, {
        "date": (day, DATE),
        "year": (year, INTEGER),
        "quarter": (func.quarter(day), INTEGER),
        "month": (month, INTEGER),
        "month_name": (func.monthname(day), TEXT),
        "year_and_month": (func.format("{:04d}-{:02d}", year, month), TEXT),  # some engines reserve year_month
        "day_of_month": (func.day(day), INTEGER),
        "day_of_year": (func.dayofyear(day), INTEGER),
        "day_of_week": (func.isodow(day), INTEGER),
        "day_name": (func.dayname(day), TEXT),
        "is_weekend": (is_weekend, BOOLEAN),
        "iso_year": (func.isoyear(day), INTEGER),
        "iso_week": (func.week(day), INTEGER),
        "week_start": (func.date_trunc("week", day), DATE),
        "month_start": (func.date_trunc("month", day), DATE),
        "month_end": (func.last_day(day), DATE),
        "fiscal_year": (sa.case((month >= first, year + int(first > 1)), else_=year), INTEGER),
        "fiscal_quarter": (divide_whole(fiscal_month + 2, 3), INTEGER),
        "fiscal_month": (fiscal_month, INTEGER),
        "holiday": (holiday, TEXT),
        "is_holiday": (sa.case((is_working.is_not(None), holiday.is_not(None))), BOOLEAN),
        "is_working_day": (is_working, BOOLEAN),
    }


def _days_off(
    options: DateOptions, workspace: Workspace, days: sa.FromClause, day: Expression
) -> tuple[sa.FromClause, Expression, Expression, Expression]:
    """Return what to select from, a day's holiday, whether it is in the weekend, and whether it is worked, if known."""
    weekday = func.isodow(day)
    if options.holidays is None:
        return days, cast(None, TEXT), weekday > 5, weekday <= 5
    found = days_off(options.holidays, options.start, options.end)
    off = workspace.receive(found.days.schema, found.days.to_batches())
    (before, after) = found.weekends
    usual = sa.case((func.year(day) < found.first_year, weekday.in_(before)), else_=weekday.in_(after))
    is_weekend = func.coalesce(off.c.is_weekend, usual)
    return days.outerjoin(off, off.c.day == day), off.c.holiday, is_weekend, off.c.is_working


class CalendarPlanner(MembersPlanner):
    options: DateOptions

    def merge(self, conformed: Conformed, batch: Batch, target: Target, deletes: bool) -> ChangeSet:
        self._refuse_mixed_rules(conformed, target)
        planned = super().merge(conformed, batch, target, deletes)
        good = batch.good
        day, is_holiday = (good.c[target.spelling(name)] for name in ("date", "is_holiday"))
        known = (end(func.year(day)).filter(is_holiday.is_not(None)) for end in (func.min, func.max))
        ((unknown, first, last),) = self.workspace.fetch(sa.select(func.count().filter(is_holiday.is_(None)), *known))
        years = f"only for {first} to {last}" if first else "for none of these years"
        note = Note(
            f"The holidays of {self.options.holidays} are known {years}, "
            f"so is_holiday and is_working_day are NULL on {plural(unknown, 'day')}."
        )
        return planned.then([], notes=[note] if unknown else [])

    def _refuse_mixed_rules(self, conformed: Conformed, target: Target) -> None:
        """Stop a load that would give its range another fiscal year or country than the stored days outside it have."""
        options = self.options
        if conformed.extract.last is None or not target.rows:
            return
        last = conformed.extract.last.options
        was = (last.get("fiscal_year_start", 1), (last.get("holidays") or "").upper())
        if was == (options.fiscal_year_start, (options.holidays or "").upper()):
            return
        name = target.spelling("date")
        day = target.snapshot(self.workspace, [Column(name, DATE)], None).c[name]
        ((start, end),) = self.workspace.fetch(sa.select(func.min(day), func.max(day)))
        if start < options.start or end > options.end:
            raise ConfigError(
                f"{target.name} has days from {start} to {end}, and those outside this range would keep the old "
                "fiscal year or holidays. Load it once with a start= and an end= that cover them all.",
                option=("start", "end"),
            )


def calendar(options: DateOptions) -> Table:
    return Generated("the calendar", partial(_days, options))


DATE_DIMENSION = LoadKind(DateOptions, CalendarPlanner, generate=calendar)


def date_dimension(
    target: Table,
    *,
    start: str | date,
    end: str | date,
    fiscal_year_start: int = 1,
    holidays: str | None = None,
    **options: Any,
) -> LoadResult:
    """Make `target` a dimension with a row for each day. The `dw_key` of 1 March 2026 is 20260301.

    Args:
        target: A database table. It is made if it does not exist.
        start: The first day.
        end: The last day.
        fiscal_year_start: The month, from 1 to 12, in which a fiscal year starts. It is named for the year of its end.
        holidays: The country, such as "US", or its part, such as "US-MA", whose holidays and weekend apply.
        options: `dry_run` and `adopt`, as for `dw.load`.
    """
    given = {"start": start, "end": end, "fiscal_year_start": fiscal_year_start, "holidays": holidays}
    loaded: LoadResult = DATE_DIMENSION.load(None, target, given | options)
    return loaded
