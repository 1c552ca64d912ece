"""A source that is itself a history, and whose past rows are deleted or given another date."""

from datetime import date
from functools import partial
from pathlib import Path

import pytest

import dwtools as dw
from tests.support.helpers import dwtools, frame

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

    assert load(retracted="withdraw").ok
    assert [cities(db, f"2020-{month}-15") for month in ("03", "04", "06")] == [
        ["Ely", "Leeds"],
        ["Ely", "York"],
        ["Hull", "York"],
    ]
    assert db.value("SELECT city FROM f JOIN d ON d_key = dw_key") == "Ely"
    assert load(retracted="withdraw").unchanged == 4


@pytest.mark.parametrize(
    ("options", "is_ok"), [({"missing": "keep"}, True), ({"retracted": "keep"}, True), ({"missing": "delete"}, False)]
)
def test_nothing_is_withdrawn_unasked(db, source, load, options, is_ok):
    load()
    source.run("DELETE FROM moves WHERE city = 'Rye'")
    assert load(**options).ok == is_ok
    assert cities(db, "2020-03-15") == ["Rye", "York"]


@pytest.mark.parametrize(("retracted", "is_ok"), [(None, False), ("withdraw", True), ("keep", True)])
def test_purged_rows_stay_in_history(db, source, load, retracted, is_ok):
    load(retracted=retracted)
    source.run("DELETE FROM moves WHERE since < '2020-02-01'")
    assert load(retracted=retracted).ok == is_ok
    assert cities(db, "2020-01-15") == ["Ely", "Leeds"]


@pytest.mark.parametrize(
    "edit",
    [
        "UPDATE moves SET since = '2020-02-01' WHERE city = 'Leeds'",
        "DELETE FROM moves WHERE city IN ('Leeds', 'Ely', 'Rye')",  # which leaves one row for each key
    ],
)
@pytest.mark.thorough
def test_a_first_change_is_withdrawn_if_the_source_purges_nothing(db, source, load, edit):
    load()
    source.run(edit)
    assert not load().ok
    assert load(retracted="withdraw_all", max_delete=1.0).ok
    dw.scd(source.table("moves"), db.table("fresh"), key="id", effective="since")
    versions = "SELECT id, city, dw_valid_from, dw_valid_to, dw_is_current FROM {} ORDER BY id, dw_valid_from"
    assert db.rows(versions.format("d")) == db.rows(versions.format("fresh"))


def test_a_source_of_present_rows_is_no_history(duck, source):
    source.run("DELETE FROM moves WHERE since > '2020-01-01'")
    load = partial(dw.scd, source.table("moves"), duck.table("d"), key="id", effective="since")
    load()
    source.run("UPDATE moves SET city = 'York', since = '2020-03-01' WHERE id = 1")
    assert load().ok
    assert cities(duck, "2020-02-01") == ["Ely", "Leeds"]


@pytest.mark.parametrize("spoilt", ["since", "id"])
def test_a_change_stays_while_a_row_that_may_be_it_is_held(duck, source, spoilt):
    query = source.query("SELECT CAST(id AS TEXT) AS id, city, CAST(since AS TEXT) AS since FROM moves")
    load = partial(dw.scd, target=duck.table("d"), key="id", effective="since", retracted="withdraw", missing="delete")
    rows = query.to_pandas()
    load(rows, types={"id": "integer", "since": "date"})
    rows.loc[rows.city == "Rye", spoilt] = "?"
    assert load(rows, types={"id": "integer", "since": "date"}).suspended == 1
    assert cities(duck, "2020-03-15") == ["Rye", "York"]


@pytest.mark.parametrize("missing", [None, "delete"])
def test_a_last_change_is_withdrawn_too(db, source, load, missing):
    load = partial(load, retracted="withdraw", missing=missing)
    load()
    source.run("DELETE FROM moves WHERE city = 'Hull'")
    assert load().ok
    assert db.rows("SELECT city, dw_is_current FROM d WHERE id = 2") == [("Ely", False), ("Rye", True)]
    assert dw.reconcile(source.table("moves"), db.table("d")).ok


def test_the_delete_guard_counts_what_is_withdrawn(db, source, load):
    load()
    source.run("DELETE FROM moves WHERE city = 'Rye'")
    with pytest.raises(dw.HaltError, match="would delete 1 of its 5 rows"):
        load(retracted="withdraw", max_delete=0.1)


def test_a_lost_row_that_changed_nothing_needs_no_attention(source, load):
    source.run("INSERT INTO moves VALUES (1, 'Leeds', '2020-02-01')")
    load()
    source.run("DELETE FROM moves WHERE since = '2020-02-01'")
    assert load().ok


@pytest.mark.parametrize("missing", [None, "keep"])
def test_a_source_that_may_be_partial_withdraws_nothing(duck, source, missing):
    load = partial(dw.scd, target=duck.table("d"), key="id", effective="since")
    rows = source.table("moves").to_pandas()
    load(rows)
    with pytest.raises(dw.ConfigError, match='retracted="withdraw"'):
        load(rows[rows.city == "Ely"], retracted="withdraw", missing=missing)
    assert duck.value("SELECT count(*) FROM d") == 5


def test_a_key_that_was_absent_for_a_while_needs_no_attention(duck, source):
    load = partial(dw.scd, source.table("moves"), duck.table("d"), key="id", effective="since", missing="delete")
    load(as_of="2020-07-01")
    source.run("CREATE TABLE away AS SELECT * FROM moves WHERE id = 1", "DELETE FROM moves WHERE id = 1")
    load(as_of="2020-08-01")
    source.run("INSERT INTO moves SELECT * FROM away", "INSERT INTO moves VALUES (1, 'Ryde', '2020-09-01')")
    assert load(as_of="2020-10-01").ok
    assert cities(duck, "2020-08-15") == ["Hull"]


@pytest.mark.thorough
@pytest.mark.parametrize("verify", ["true", "keys"])
@pytest.mark.closes_files
def test_a_night_finds_a_lost_change_that_its_cursor_cannot_see(duck, source, write, verify):
    def night(more=""):
        entry = f"{{kind: scd, from: 'app:moves', key: id, effective: since, cursor: since, verify: {verify}{more}}}"
        write("params/plan.yml", f"warehouse: wh\ntables:\n  d: {entry}\n")
        return dwtools("run", "nightly")

    write("params/connections.yml", f"wh: '{duck.spelled}'\napp: '{source.spelled}'\n")
    dw.scd(source.table("moves"), duck.table("d"), key="id", effective="since", cursor="since")
    source.run("DELETE FROM moves WHERE city IN ('Leeds', 'Rye')")
    assert night().returncode == 1
    assert "History has 2 past changes" in next(Path("reports").glob("nightly-*.html")).read_text()
    assert night(", retracted: withdraw").returncode == 0
    assert duck.rows("SELECT city FROM d") == [("Ely",), ("Hull",), ("Leeds",), ("York",)]
    assert night(", retracted: withdraw_all").returncode == 0
    assert duck.rows("SELECT city FROM d") == [("Ely",), ("Hull",), ("York",)]


def history(rows):
    return frame(*((id, v, date(2020, month, 1), why) for id, v, month, why in rows), names="id v since why")


def reloaded(duck, before, after, **options):
    """Load a history, and then the same with some edits. Return that load, and what it and a fresh one come to."""
    load = partial(dw.scd, key="id", effective="since", reason="why", missing="delete", max_delete=1.0, **options)
    other = [(2, "p", 1, "new"), (2, "q", 2, "new")]
    load(history([*before, *other]), duck.table("d"))
    result = load(history([*after, *other]), duck.table("d"))
    load(history([*after, *other]), duck.table("fresh"))
    versions = "SELECT * EXCLUDE (dw_key, dw_audit_key) FROM {} ORDER BY id, dw_valid_from"
    return result, duck.rows(versions.format("d")), duck.rows(versions.format("fresh"))


A, C = (1, "a", 1, "new"), (1, "c", 3, "new")
LOSSES = {
    "last": ([A, (1, "b", 2, "new")], [A], {}),
    "correction": ([A, (1, "b", 2, "correction"), C], [A, C], {}),
    "type 3": ([A, (1, "b", 2, "new"), C], [A, C], {"type3": "v"}),
    "type 0": ([A, C], [C], {"type0": "v"}),
}


@pytest.mark.thorough
@pytest.mark.parametrize("loss", LOSSES)
def test_any_lost_change_that_bears_on_history_needs_attention(duck, loss):
    before, after, types = LOSSES[loss]
    result, _, _ = reloaded(duck, before, after, **types)
    (problem,) = result.attention
    assert "set retracted" in problem


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("before", "after", "options"),
    [
        *((before, after, types | {"retracted": "withdraw_all"}) for before, after, types in LOSSES.values()),
        ([A, (1, "x", 2, "correction")], [A, (1, "z", 2, "new")], {}),
        ([A, (1, "x", 2, "new")], [A, (1, "z", 2, "correction")], {"retracted": "withdraw"}),
    ],
)
def test_an_edited_history_gives_what_a_fresh_load_would(duck, before, after, options):
    result, versions, fresh = reloaded(duck, before, after, **options)
    assert (result.ok, versions) == (True, fresh)


@pytest.mark.thorough
def test_a_stray_copy_does_not_make_a_source_a_history(duck):
    load = partial(dw.scd, target=duck.table("d"), key="id", effective="since", missing="delete")
    load(history([A, (2, "p", 1, "")]))
    load(history([C, (2, "p", 1, "")]))
    load(history([C, (2, "p", 1, ""), (2, "q", 2, "")]))
    assert load(history([C, (2, "q", 2, "")])).ok


@pytest.mark.thorough
@pytest.mark.parametrize("lost", [1, 2], ids=["the delete", "the return"])
def test_a_lost_soft_delete_or_return_needs_attention(duck, lost):
    load = partial(dw.scd, target=duck.table("d"), key="id", effective="since", deleted="why", missing="delete")
    rows = [(1, "x", 1, "no"), (1, "x", 2, "yes"), (1, "y", 3, "no"), (1, "z", 4, "no")]
    assert load(history(rows)).ok
    del rows[lost]
    assert "History has 1 past change" in load(history(rows)).attention[0]


@pytest.mark.thorough
@pytest.mark.parametrize("option", ["type4", "deleted"])
def test_a_key_that_leaves_and_returns_unchanged_needs_no_attention(duck, option):
    load = partial(dw.scd, target=duck.table("d"), key="id", effective="since", missing="delete", **{option: "why"})
    other = [(2, "p", 1, "no")]
    both = [(1, "a", 1, "no"), (1, "c", 3, "no"), *other]
    for rows in (both, other, both, both):
        assert load(history(rows)).ok


@pytest.mark.thorough
@pytest.mark.parametrize("options", [{"type1": "n"}, {"type1": "n", "retracted": "keep"}, {"cursor": "n"}], ids=str)
def test_an_update_that_overwrites_a_correction_of_its_date_leaves_the_past_corrected(duck, source, options):
    def load(name, since, why):
        source.run(f"UPDATE people SET name = '{name}', since = '2020-{since}', why = '{why}', n = n + 1")
        how = {"key": "id", "effective": "since", "reason": "why", **options}
        assert dw.scd(source.table("people"), duck.table("d"), **how).ok
        return [name for _, name in duck.rows("SELECT dw_valid_from, name FROM d")]

    source.run("CREATE TABLE people AS SELECT 1 AS id, '' AS name, DATE '2020-01-01' AS since, '' AS why, 0 AS n")
    load("Jon Smith", "01-01", "new")
    assert load("John Smith", "02-01", "correction") == ["John Smith"]
    assert load("John Smith", "02-01", "") == ["John Smith"]
    assert load("John Smyth", "02-01", "correction") == ["John Smyth"]
    assert load("John Jones", "02-01", "married") == ["John Smyth", "John Jones"]
    assert load("John Jonas", "02-01", "correction") == ["John Smyth", "John Jonas"]
    assert load("John Brown", "02-01", "married") == ["John Smyth", "John Brown"]
    assert dw.reconcile(source.table("people"), duck.table("d")).ok


@pytest.mark.thorough
def test_a_type_0_value_outlasts_a_correction_and_an_update_of_its_date(main_db):
    for v, why in (("a", "new"), ("b", "correction"), ("c", "moved")):
        rows = history([(1, v, 1, why)]).append_column("born", [[v]])
        how = {"key": "id", "effective": "since", "reason": "why", "missing": "delete", "type0": "born"}
        assert dw.scd(rows, main_db.table("d"), **how).ok
    assert main_db.rows("SELECT v, born FROM d") == [("c", "a")]
