"""A source that is itself a history, and whose past rows are deleted or given another date."""

from datetime import date
from functools import partial

import pytest

import dwtools as dw

FIRST = "(1, 'Leeds', '2020-01-01'), (1, 'York', '2020-03-01'), (2, 'Ely', '2020-01-01'), (2, 'Rye', '2020-03-01')"


@pytest.fixture
def source(new_db):
    source = new_db("duckdb")
    source.run("CREATE TABLE moves (id INTEGER, city TEXT, since DATE)")
    source.run(f"INSERT INTO moves VALUES {FIRST}, (2, 'Hull', '2020-06-01')")
    return source


@pytest.fixture
def load(db, source):
    return partial(dw.scd, source.table("moves"), db.table("d"), key="id", effective="since")


def cities(db, day):
    return sorted(dw.as_of(db.table("d"), day).to_arrow()["city"].to_pylist())


def retract(source):
    source.run("UPDATE moves SET since = '2020-04-01' WHERE city = 'York'", "DELETE FROM moves WHERE city = 'Rye'")


@pytest.mark.thorough
def test_it_needs_attention_until_the_source_is_declared_complete(db, source, load):
    load()
    sales = dw.connect(source.spelled).query(f"SELECT 1 AS sale, 2 AS id, DATE '{date(2020, 3, 15)}' AS sold")
    dw.fact(sales, db.table("f"), key="sale", at="sold", dimensions={"d_key": {"table": "d", "on": "id"}})
    retract(source)
    for _ in range(2):
        (problem,) = load().attention
        assert problem.startswith("History has 2 past changes that the source no longer has")
    assert cities(db, "2020-03-15") == ["Rye", "York"]

    assert load(missing="delete").ok
    assert [cities(db, f"2020-{month}-15") for month in ("03", "04", "06")] == [
        ["Ely", "Leeds"],
        ["Ely", "York"],
        ["Hull", "York"],
    ]
    assert db.value("SELECT city FROM f JOIN d ON d_key = dw_key") == "Ely"
    assert load(missing="delete").unchanged == 4


def test_a_source_of_only_some_changes_withdraws_none(db, source, load):
    load()
    source.run("DELETE FROM moves WHERE city = 'Rye'")
    assert load(missing="keep").ok
    assert cities(db, "2020-03-15") == ["Rye", "York"]


@pytest.mark.parametrize("missing", [None, "delete"])
def test_purged_rows_stay_in_history(db, source, load, missing):
    load(missing=missing)
    source.run("DELETE FROM moves WHERE since < '2020-02-01'")
    assert load(missing=missing).ok
    assert cities(db, "2020-01-15") == ["Ely", "Leeds"]


def test_a_change_stays_while_a_row_of_its_key_is_held(db, source, load):
    load(missing="delete")
    source.run("UPDATE moves SET since = NULL WHERE city = 'Rye'")
    assert load(missing="delete").suspended == 1
    assert cities(db, "2020-03-15") == ["Rye", "York"]
