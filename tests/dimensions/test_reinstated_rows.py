"""A whole source of dated rows in which a key returns, or a date goes backwards, and then a late row comes."""

from datetime import date

import pytest

import dwtools as dw
from tests.support.helpers import frame

pytestmark = pytest.mark.thorough

OTHERS = [(2, 1, "p"), (2, 2, "q")]


def load(db, month, rows, **options):
    """Load the whole source as it was in the middle of a month. A row is its key, the month of its date, and a city."""
    dated = frame(*((id, date(2020, since, 1), city) for id, since, city in rows), names="id since city")
    how = {"key": "id", "effective": "since", "missing": "delete", "max_delete": 1.0, "as_of": date(2020, month, 15)}
    return dw.scd(dated, db.table("d"), **how | options)


def cities(db):
    """Return the first key's city at the end of each month from January to September, or "-" if it has none."""
    versions = [row for row in db.table("d").to_arrow().to_pylist() if row["id"] == 1]
    days = (date(2020, month, 28) for month in range(1, 10))
    valid = ([v["city"] for v in versions if v["dw_valid_from"].date() <= d < v["dw_valid_to"].date()] for d in days)
    return "".join("".join(found) or "-" for found in valid)


@pytest.mark.parametrize(("late", "expected"), [(2, "xy--yyyyy"), (4, "xx-yyyyyy"), (1, "yy--yyyyy"), (6, "xx--xyyyy")])
@pytest.mark.parametrize("is_history", [False, True])
def test_a_late_row_reaches_the_version_of_its_key_s_return(duck, late, expected, is_history):
    others = OTHERS if is_history else OTHERS[:1]
    first = [(1, 1, "x")]
    for month, rows in ((2, first), (3, []), (5, first)):
        assert load(duck, month, [*rows, *others]).ok
    kept = first if is_history and late > 1 else []
    for month in (8, 9):
        assert load(duck, month, [*kept, (1, late, "y"), *others]).ok
        assert cities(duck) == expected


def test_a_late_row_reaches_the_version_of_a_date_that_went_backwards(main_db):
    for month, row in ((4, (1, 3, "b")), (6, (1, 1, "a")), (8, (1, 5, "c"))):
        assert load(main_db, month, [row]).ok
    assert cities(main_db) == "aabbccccc"


def test_a_row_from_before_the_reinstated_one_changes_only_its_own_time(duck):
    rows = [(1, 1, "x"), (1, 3, "z")]
    for month, own in ((3, rows), (4, []), (6, rows), (8, [*rows, (1, 2, "y")])):
        assert load(duck, month, [*own, *OTHERS]).ok
    assert cities(duck) == "xyz--zzzz"


def test_a_late_row_that_loses_to_the_reinstated_one_changes_nothing(duck):
    def sent(city, cursor, id=1, **options):
        row = frame((id, date(2020, 1, 1), city, cursor), names="id since city n")
        return dw.scd(row, duck.table("d"), key="id", effective="since", cursor="n", max_delete=1.0, **options)

    for month, id in ((2, 1), (3, 2), (5, 1)):
        sent("x", 5, id, missing="delete", as_of=date(2020, month, 15), full=True)
    sent("w", 4, missing="keep")
    assert cities(duck) == "xx--xxxxx"
    sent("y", 6, missing="keep")
    assert cities(duck) == "yy--yyyyy"


@pytest.mark.parametrize("types", [{"type4": "city"}, {"type4": "city", "type1": "since"}])
def test_a_late_row_reaches_the_mini_dimension(duck, types):
    first = [(1, 1, "x")]
    for month, rows in ((2, first), (3, []), (5, first), (8, [*first, (1, 4, "y")]), (9, [*first, (1, 4, "y")])):
        assert load(duck, month, [*rows, *OTHERS], **types).ok
    profiles = "SELECT month(dw_valid_from), city FROM d_mini_history JOIN d_mini ON dw_mini_key = dw_key WHERE id = 1"
    assert duck.rows(profiles) == [(1, "x"), (4, "y")]


@pytest.mark.parametrize("cursor", [None, "n"])
def test_an_update_that_overwrites_a_reinstated_correction_takes_its_place(duck, cursor):
    def sent(id, city, why, n, **options):
        row = frame((id, date(2020, 1, 1), city, why, n), names="id since city why n")
        how = {"key": "id", "effective": "since", "reason": "why", "missing": "delete", "max_delete": 1.0}
        assert dw.scd(row, duck.table("d"), cursor=cursor, **how, **options).ok

    sent(1, "x", "new", 1, as_of="2020-02-15")
    sent(2, "p", "new", 2, as_of="2020-03-15")
    sent(1, "y", "correction", 3, as_of="2020-05-15")
    assert cities(duck) == "yy--yyyyy"
    sent(1, "z", "moved", 4)
    assert cities(duck) == "zz--zzzzz"
