"""The date and time of day dimensions."""

from datetime import date, time, timedelta

import pytest

import dwtools as dw
from tests.support.helpers import counts


def days(db, start, end, **options):
    result = dw.date_dimension(db.table("dim_date"), start=start, end=end, **options)
    return result, {row["dw_key"]: row for row in db.table("dim_date").to_arrow().to_pylist()}


def test_a_day(duck):
    result, found = days(duck, "2025-09-30", date(2026, 7, 4), fiscal_year_start=10, holidays="us-ma")
    assert (counts(result), result.notes) == ({"inserted": 278}, ())
    assert {name: value for name, value in found[20260420].items() if not name.startswith("dw_")} == {
        "date": date(2026, 4, 20),
        "year": 2026,
        "quarter": 2,
        "month": 4,
        "month_name": "April",
        "year_and_month": "2026-04",
        "day_of_month": 20,
        "day_of_year": 110,
        "day_of_week": 1,
        "day_name": "Monday",
        "is_weekend": False,
        "iso_year": 2026,
        "iso_week": 17,
        "week_start": date(2026, 4, 20),
        "month_start": date(2026, 4, 1),
        "month_end": date(2026, 4, 30),
        "fiscal_year": 2026,
        "fiscal_quarter": 3,
        "fiscal_month": 7,
        "holiday": "Patriots' Day",
        "is_holiday": True,
        "is_working_day": False,
    }
    fiscal = [[found[key][f"fiscal_{n}"] for n in ("year", "quarter", "month")] for key in (20250930, 20251001)]
    assert fiscal == [[2025, 4, 12], [2026, 1, 1]]


@pytest.mark.parametrize(
    ("start", "end"), [("0001-01-01", "0002-01-10"), ("1999-12-01", "2029-01-10"), ("9998-12-20", "9999-12-31")]
)
def test_weeks_are_as_in_python(duck, start, end):
    result, found = days(duck, start, end)
    assert result.rows == len(found) == (date.fromisoformat(end) - date.fromisoformat(start)).days + 1
    for key, row in found.items():
        day = row["date"]
        assert (key, row["year_and_month"]) == (int(day.isoformat().replace("-", "")), day.isoformat()[:7])
        assert (row["iso_year"], row["iso_week"], row["day_of_week"]) == day.isocalendar()
        assert (row["week_start"], row["fiscal_year"]) == (day - timedelta(day.weekday()), day.year)
        assert (row["is_working_day"], row["is_holiday"]) == (day.weekday() < 5, False)


def test_a_country_has_its_own_working_days(duck, monkeypatch):
    monkeypatch.setenv("LANGUAGE", "zh_CN")
    _, china = days(duck, "2024-02-01", "2024-02-29", holidays="CN")
    assert (china[20240204]["is_weekend"], china[20240204]["is_working_day"]) == (True, True)
    assert china[20240210]["holiday"] == "Chinese New Year (Spring Festival)"
    duck.run("DROP TABLE dim_date")
    _, emirates = days(duck, "2021-12-24", "2022-01-09", holidays="AE")
    weekend = [key for key, row in sorted(emirates.items()) if row["is_weekend"] and key < 20230000]
    assert weekend == [20211224, 20211225, 20211231, 20220101, 20220102, 20220108, 20220109]


@pytest.mark.parametrize(("country", "year", "known"), [("DE", 1990, 1991), ("IN", 2035, 2035)])
def test_holidays_that_are_not_known_are_null(duck, country, year, known):
    result, found = days(duck, f"{year}-12-25", f"{year + 1}-01-07", holidays=country)
    for row in found.values():
        assert (row["is_holiday"] is None) == (row["is_working_day"] is None) == (row["year"] != known)
        assert row["is_weekend"] == (row["day_of_week"] > 5) or country == "IN"
    assert f"known only for {known} to {known}, so is_holiday and is_working_day are NULL on 7 days" in result.notes[0]


@pytest.mark.thorough
def test_reruns_and_repairs(main_db):
    table, options = main_db.table("dim_date"), {"start": "2026-01-01", "holidays": "GB-SCT"}
    dw.date_dimension(table, end="2026-01-02", **options)
    assert counts(dw.date_dimension(table, end="2026-01-05", **options)) == {"inserted": 3, "unchanged": 2}
    dw.time_dimension(clock := main_db.table("dim_time"))
    main_db.run("UPDATE dim_date SET holiday = NULL", "DELETE FROM dim_time WHERE dw_key = 1830")
    assert [dw.reconcile(None, each, repair=True).repaired for each in (table, clock)] == [2, 1]
    for name, rows in (("dim_date", 5), ("dim_time", 1440)):  # no name needs quotes
        assert len(main_db.run(f"SELECT {', '.join(main_db.table(name).to_arrow().column_names)} FROM {name}")) == rows


def test_times_of_day(duck):
    assert dw.time_dimension(duck.table("minutes")).inserted == 1440
    rows = duck.read("minutes")
    assert rows[0] == (time(0), 0, 0, 0, 0, 12, "AM", "00:00", "00:00", "Night")
    assert rows[720] == (time(12), 12, 0, 0, 720, 12, "PM", "12:00", "12:00", "Afternoon")
    assert rows[-1] == (time(23, 59), 23, 59, 0, 1439, 11, "PM", "23:45", "23:30", "Evening")


@pytest.mark.thorough
def test_seconds(duck):
    assert dw.time_dimension(duck.table("seconds"), grain="second").inserted == 86400
    assert duck.rows("SELECT time, second FROM seconds WHERE dw_key = 183005") == [(time(18, 30, 5), 5)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"end": "2025-01-01"}, "after end="),
        ({"end": "10000-01-01"}, "years 1 to 9999"),
        ({"start": 2020}, "should be a date"),
        ({"fiscal_year_start": 13}, "fiscal_year_start= is wrong"),
        ({"holidays": "Germny"}, "Did you mean 'DE'"),
        ({"holidays": "united state"}, "Did you mean 'US'"),
        ({"holidays": "USS"}, "Did you mean 'US'"),
        ({"holidays": "US-Massachusets"}, "Did you mean 'Massachusetts'"),
        ({"holidays": False}, "Norway"),
        ({"key": "year"}, "key= does not apply"),
    ],
)
def test_wrong_options(duck, options, message):
    with pytest.raises(dw.ConfigError, match=message):
        dw.date_dimension(duck.table("dim_date"), **{"start": "2026-01-01", "end": "2026-12-31"} | options)
