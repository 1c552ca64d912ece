"""A plan's order, its queries and its marts, and what the report says of them."""

from pathlib import Path

import pytest

import dwtools as dw
from tests.support.helpers import flag


@pytest.fixture
def marts(new_db):
    return new_db("duckdb"), new_db("duckdb")


@pytest.fixture
def plan(duck, marts, write):
    def plan(*entries, finance=marts[0]):
        named = {"wh": duck, "same": duck, "finance": finance, "quality": marts[1]}
        write("params/connections.yml", "".join(f"{name}: '{db.spelled}'\n" for name, db in named.items()))
        write("params/plan.yml", "warehouse: wh\ntables:\n" + "".join(f"  {entry}\n" for entry in entries))
        return dw.read_plan()

    write("a.csv", "id,v\n1,1\n2,2\n")
    return plan


def night(plan):
    run = dw.start_run(plan)
    run.load()
    return run.finish()


def states(summary):
    return {table.name: table.status for table in summary.tables}


@pytest.mark.parametrize(
    ("entry", "after"),
    [
        ("from: 'same:MAIN.A'", "a"),
        ("from: 'wh:a_mini_history'", "a"),
        ("from: 'wh:a_current'", "a_current"),
        ("from: 'wh:S.b'", "s.b"),
        ("from: 'wh:b'", ""),
        ("from: 'finance:a'", "finance:a"),
        ("from: 'quality:a'", ""),
        ("from: a.csv, codes: {v: A}", "a"),
        ("from: 'select * from A join s.b_closure using (id)'", "a s.b"),
        ("from: finance, query: 'SELECT (SELECT max(id) FROM a) AS id'", "finance:a"),
        ("query: 'WITH A AS (SELECT 1) SELECT * FROM a, s.b'", "s.b"),
        ("query: 'WITH a AS (SELECT * FROM a) SELECT * FROM a'", "a"),
        ("query: 'WITH RECURSIVE a AS (SELECT 1 UNION SELECT * FROM a) SELECT * FROM a'", ""),
    ],
)
def test_a_table_loads_after_what_it_reads(plan, entry, after):
    others = ["a", "a_current", "s.b", "finance:a"]
    tables = plan(f"x: {{{entry}}}", *(f"'{name}': {{from: a.csv}}" for name in others)).tables
    names = [table.name for table in tables]
    assert tables[names.index("x")].after == tuple(after.split())
    is_unknown = entry == "from: 'wh:b'"  # so it may be a view of any of them
    assert (
        names.index("x") == 4
        if is_unknown
        else names.index("x") == max((others.index(name) + 1 for name in after.split()), default=0)
    )
    assert [name for name in names if name != "x"] == others


@pytest.mark.parametrize("unknown", ["query: 'SELECT * FROM a_view'", "query: 'SELECT ((('", "from: 'wh:a_view'"])
def test_what_cannot_be_told_loads_after_all_that_is_written_before_it(plan, unknown):
    entries = ["reader: {from: 'wh:x'}", "late: {from: 'wh:z'}", f"x: {{{unknown}}}", "z: {from: a.csv}"]
    assert [table.name for table in plan(*entries).tables] == ["z", "late", "x", "reader"]


def test_references_are_preferences(plan):
    refers = "{}: {{from: a.csv, screens: [{{type: reference, column: v, to: {}.id}}]}}".format
    tables = plan(refers("c", "b"), refers("a", "b"), refers("b", "a")).tables
    assert [(table.name, table.after) for table in tables] == [("a", ()), ("b", ()), ("c", ())]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (["a: {from: 'wh:b'}", "b: {query: FROM c}", "c: {from: 'wh:a'}"], "a reads b, b reads c, c reads a"),
        (["a: {query: FROM a}"], "a reads a"),
        (["a: {from: SELECT * FROM b, query: FROM b}"], "Keep one"),
        (["a: {from: a.csv}", "'same:A': {from: a.csv}"], "a twice"),
        (["a: {from: a.csv, marts: finance}"], "only a dimension"),
        (["a: {from: a.csv, kind: scd, marts: [finanse]}"], "Did you mean 'finance'"),
        (["a: {from: a.csv, kind: scd, marts: [finance]}", "'finance:a': {from: a.csv}"], "twice"),
        (["a: {from: a.csv, kind: scd, marts: ['postgresql://u:canary@127.0.0.1/d']}"], "holds a password"),
        (["'postgresql://u:canary@127.0.0.1/d:a': {form: a.csv}"], "holds a password"),
        (["'u:canary@127.0.0.1/d:a': {from: a.csv}"], "a URL or a login"),
        (["a: {kind: date_dimension, start: 2024-01-01, end: 2024-01-02, from: a.csv}"], "makes its own rows"),
        (["a: {kind: replicate, from: 'wh:b', verify: keys}"], "in full or not at all"),
    ],
)
def test_a_faulty_plan_is_refused(plan, entries, message):
    with pytest.raises(dw.ConfigError, match=message) as error:
        plan(*entries)
    with pytest.raises(dw.ConfigError) as other:
        dw.plan_table("nothing")
    assert "canary" not in f"{error.value} {other.value}"


def test_a_setting_reaches_only_the_kinds_that_take_it(write):
    tables = "{a: {from: a.csv}, b: {kind: aggregate, from: 'w.duckdb:a', by: v, measures: {n: 'count(*)'}}}"
    write("params/plan.yml", f"warehouse: w.duckdb\nunresolved_codes: nav\nchanged_records: version\ntables: {tables}")
    found = [(table.options.kind, table.options.unresolved_codes) for table in dw.read_plan().tables]
    assert found == [("scd", "nav"), ("aggregate", "reject")]


def test_a_kind_that_makes_its_rows_runs_from_the_plan(plan, duck):
    made = plan("sizes: {kind: static_dimension, key: id, rows: [{id: 1, size: tiny}, {id: 2, size: huge}]}")
    assert "rows: 2 rows" in made._repr_html_() and "tiny" not in made._repr_html_()
    step = dw.plan_table("sizes")
    assert (step.load().inserted, step.verify().ok, duck.read("sizes")) == (2, True, [(1, "tiny"), (2, "huge")])


def test_a_query_over_the_warehouse_is_complete(plan, main_db, write):
    entries = ["'finance:q': {from: SELECT id FROM a WHERE v > 0, key: id}"]
    entries += ["'finance:a': {from: a.csv, key: id, verify: false}"]
    assert night(plan(*entries, finance=main_db)).ok
    write("a.csv", "id,v\n1,1\n2,0\n")
    assert night(dw.read_plan()).ok
    assert (main_db.read("q"), flag(main_db)) == ([(1,)], "1")
    news = plan("a: {query: FROM t, cursor: v}", "b: {query: FROM t, kind: scd, effective: v}")
    assert [table.options.missing for table in news.tables] == [None, None]


@pytest.mark.thorough
def test_a_failure_skips_what_needs_it(plan, duck, marts, write):
    entries = [
        "'finance:c': {from: 'wh:b'}",
        "b: {query: FROM gone}",
        "gone: {from: gone.csv}",
        "'quality:d': {from: a.csv, verify: false}",
    ]
    summary = night(plan(*entries))
    assert states(summary) == {"gone": "failed", "b": "skipped", "finance:c": "skipped", "quality:d": "loaded"}
    assert (summary.exit_status, str(summary)) == (2, "3 of 4 tables did not load (gone; 2 skipped)")
    assert [flag(db) for db in (duck, *marts)] == ["0", "0", "1"]
    assert marts[0].rows("SELECT status, message FROM dw_loads") == [("failed", "Skipped: gone did not load.")]
    page = summary._repr_html_()
    assert page.count("dwtools load") == 1
    assert page.index("no file gone.csv") < page.index("b, finance:c")

    write("gone.csv", "id\n1\n")
    for name in ("gone", "b", "finance:c"):
        dw.plan_table(name, verify=False).load()
    assert str(dw.status(dw.read_plan())) == "wh: 4 tables loaded (completion flag 1, 1 in finance, 1 in quality)"


def test_a_failed_repair_skips_nothing(plan, monkeypatch):
    def fail(*_):
        raise dw.DataError("No.")

    monkeypatch.setattr("dwtools.plans.plan_table.run_reconcile", fail)
    run = dw.start_run(plan("a: {from: a.csv}", "b: {from: 'wh:a', verify: false}"))
    run.load()
    assert run.results["b"].inserted == 2


@pytest.mark.thorough
@pytest.mark.closes_files
def test_a_mart_that_cannot_be_reached_fails_only_its_own(plan, duck, marts):
    tonight = plan("'finance:a': {from: a.csv, verify: false}", "b: {from: a.csv, verify: false}")
    assert night(tonight).ok
    file = Path(marts[0].url.database)
    sound = file.read_bytes()
    file.write_text("damaged")
    summary = night(tonight)
    assert (states(summary), summary.exit_status, flag(duck)) == ({"b": "loaded", "finance:a": "failed"}, 2, "1")
    assert "The mart finance could not be reached" in summary._repr_html_()
    status = dw.status(tonight)
    assert (status.ok, status.to_dict()["tables"]["finance:a"]["status"]) == (False, "unknown")
    assert "could not be reached" in status._repr_html_()

    run = dw.start_run(tonight)
    run.load()
    file.write_bytes(sound)  # too late, and with an earlier night's flag
    assert (run.finish().exit_status, flag(marts[0])) == (2, "0")


@pytest.mark.thorough
@pytest.mark.closes_files
def test_a_warehouse_that_cannot_be_reached_lowers_the_flags_of_its_marts(plan, duck, marts):
    tonight = plan("'finance:a': {from: a.csv, verify: false}")
    assert night(tonight).ok
    Path(duck.url.database).write_text("damaged")
    with pytest.raises(dw.EngineError):
        dw.start_run(tonight)
    assert flag(marts[0]) == "0"


@pytest.mark.thorough
def test_a_dimension_reaches_its_marts_and_the_report_says_what_was_restated(plan, duck, marts, write):
    tonight = plan("dim: {kind: scd, from: a.csv, key: id, type1: v, marts: [finance, sales.], verify: false}")
    assert "Restated" not in night(tonight)._repr_html_()
    write("a.csv", "id,v\n1,1\n2,3\n")
    summary = night(tonight)
    assert (summary.ok, list(summary.restated)) == (True, ["dim", "sales.dim", "finance:dim"])
    rows = "SELECT dw_key, id, v FROM {}".format
    assert marts[0].rows(rows("dim")) == duck.rows(rows("sales.dim")) == duck.rows(rows("dim"))
    top, rest = summary._repr_html_().split("<h2>Tables")
    assert "<h2>Restated" in top and "finance:dim" in top and "Restated" not in rest
    assert dw.plan_table("FINANCE:dim").load().unchanged == 2
