"""One plan in several environments, and the dry run of promoting it."""

import os

import pytest
from click.testing import CliRunner

import dwtools as dw
from dwtools.cli import commands
from dwtools.config.connections import refuse_shared
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.runs import begin_run
from dwtools.plans.environment_check import refuse_other_environment
from tests.support.databases import SQLITE


@pytest.fixture(autouse=True)
def _default_environment(monkeypatch):
    monkeypatch.setenv("DWTOOLS_ENV", "")  # so that it is put back


def counts(forecast):
    return forecast.status, forecast.inserted, forecast.updated, forecast.deleted, forecast.held


def files(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def run_in(environment):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DWTOOLS_ENV", environment)
        run = dw.start_run(dw.read_plan())
        run.load()
        run.finish()
    return run


def test_names_resolve_only_in_their_environment(write, monkeypatch):
    write("params/connections.yml", "wh: dev.duckdb\nehr: ehr.duckdb\n")
    write("params/connections.test.yml", "wh: test.duckdb\n")
    write("params/plan.yml", "warehouse: wh\ntables: {t: {from: t.csv}}\n")
    assert dw.connect("wh").address.path.name == "dev.duckdb"
    refuse_shared("dev.duckdb")

    assert CliRunner().invoke(commands, ["--env", "test", "lineage"]).exit_code == 0
    assert os.environ["DWTOOLS_ENV"] == "test"
    assert dw.connect("wh").address.path.name == "test.duckdb"
    with pytest.raises(dw.ConfigError, match=r"no connection 'ehr' in params/connections\.test\.yml"):
        dw.connect("ehr")
    for name in ("prod", "TEST", "../params/connections.test", "*", "x://u:canary@h"):
        monkeypatch.setenv("DWTOOLS_ENV", name)
        with pytest.raises(dw.ConfigError, match=r"This project has: test\.") as caught:
            dw.connect("wh")
        assert "canary" not in str(caught.value)
    for plan in (
        "warehouse: dev.duckdb\ntables: {t: {from: t.csv}}",
        "warehouse: wh\ntables: {'m.db:t': {from: t.csv}}",
    ):
        with pytest.raises(dw.ConfigError, match="every environment would share"):
            dw.promotion(write("other.yml", plan), to="test")


def test_a_warehouse_belongs_to_one_environment(duck, write, monkeypatch):
    write("params/connections.test.yml", f"wh: {duck.spelled}\n")
    write("params/plan.yml", "warehouse: wh\ntables: {t: {from: t.csv, enabled: false}}\n")
    with duck.dw.session(write=True) as session:
        refuse_other_environment(ledger := Ledger.open(session))
        begin_run(ledger, "1", [], environment="production", plan='{"tables": {}}')
        begin_run(ledger, "2", [])  # one that could not start
        for name in ("", "test"):
            monkeypatch.setenv("DWTOOLS_ENV", name)
            with pytest.raises(dw.ConfigError, match="belongs to the environment 'production'"):
                refuse_other_environment(ledger)
    found = dw.promotion(to="test")
    assert (found.ok, found.tables["t"].status) == (False, "disabled")
    assert "would be refused" in str(found)
    monkeypatch.setenv("DWTOOLS_TAKE_OVER", "production")
    assert dw.promotion(to="test").ok


BEFORE = """
warehouse: wh
tables:
  visits: {from: "ehr:visits", cursor: stamp}
  old: {from: "ehr:visits", enabled: false}
"""
AFTER = """
warehouse: wh
tables:
  visits: {from: "ehr:visits", cursor: stamp, max_delete: 0.9}
  wards: {from: drop/, key: id, verify: false, types: {beds: integer}}
  busy: {query: "SELECT v.id, beds FROM visits v JOIN wards w ON w.id = v.ward", key: id, verify: false}
"""


@pytest.fixture
def ehr(new_db):
    source = new_db("duckdb")
    source.run(
        "CREATE TABLE visits (id INTEGER PRIMARY KEY, ward INTEGER, paid DECIMAL(9, 2), stamp INTEGER)",
        "INSERT INTO visits VALUES (1, 1, 1.10, 1), (2, 1, 2, 2), (3, 2, NULL, 3)",
    )
    return source


@pytest.mark.parametrize("engine", ["duckdb", SQLITE])
def test_promotion_writes_nothing_and_tells_the_truth(ehr, new_db, engine, write, tmp_path):
    db = new_db(engine)
    write("params/connections.production.yml", f"ehr: {ehr.spelled}\nwh: {db.spelled}\n")
    write("params/plan.yml", BEFORE)
    run_in("production")
    ehr.run("DELETE FROM visits WHERE id = 1", "INSERT INTO visits VALUES (4, 1, 4, 4), (5, 1, 5, 5)")
    ehr.run("UPDATE visits SET ward = 1, stamp = 6 WHERE id = 3", "ALTER TABLE visits ADD COLUMN note TEXT")
    write("params/plan.yml", AFTER)
    write("drop/1.csv", "id,beds\n1,10\n2,canary\n")
    before, loads = files(tmp_path), db.rows("SELECT * FROM dw_loads")

    found = dw.promotion(to="production")
    assert (files(tmp_path), db.rows("SELECT * FROM dw_loads")) == (before, loads)
    assert "busy" not in db.dw.tables()
    assert {name: counts(table) for name, table in found.tables.items()} == {
        "visits": ("changed", 2, 1, 1, 0),
        "wards": ("new", 1, 0, 0, 1),
        "busy": ("new", 4, 0, 0, 0),  # from the other two as they would be
    }
    assert found.tables["visits"].columns == ("Column 'note' would be added, as text.",)
    assert found.tables["visits"].entry == ("The plan adds max_delete: 0.9",)
    assert (found.dropped, found.ok) == (("old",), False)
    assert "canary" not in f"{found.to_dict()}{found._repr_html_()}"


@pytest.mark.thorough
def test_what_would_stop(ehr, duck, write):
    write("params/connections.production.yml", f"ehr: {ehr.spelled}\nwh: {duck.spelled}\n")
    duck.run("CREATE TABLE theirs AS SELECT 1 AS id")
    screen = "{type: expect_column_values_to_not_be_null, column: paid, action: halt}"
    tables = ["theirs: {from: 'ehr:visits'}", f"strict: {{from: 'ehr:visits', screens: [{screen}]}}"]
    tables += ["after: {from: 'wh:strict'}", "absent: {from: 'ehr:nothing'}"]
    write("params/plan.yml", f"warehouse: wh\ntables: {{{', '.join(tables)}}}")
    said = CliRunner().invoke(commands, ["promote", "--to", "production"])
    assert said.exit_code == 1
    assert [line.strip() for line in said.output.splitlines() if line.startswith("  ") and line[2] != " "] == [
        "theirs: needs adopt, 2 inserted, 1 updated",
        "strict: halts",
        "after: skipped",
        "absent: fails",
    ]
    assert duck.dw.tables() == ["theirs"]


QUERIES = """
warehouse: wh
tables:
  a: {from: a.csv, key: id, verify: false}
  q: {query: "SELECT id, id / 2 AS half, CAST(id * 0.9 AS INTEGER) AS n FROM a WHERE g LIKE 'x%'", key: id}
"""
REFUSED = """  all: {query: "SELECT g, count(*) AS n FROM a GROUP BY ALL", key: g}
  first: {query: "SELECT id FROM a QUALIFY row_number() OVER (PARTITION BY g ORDER BY id) = 1", key: id}
  cased: {query: "SELECT id, Name FROM a", key: id}
"""


@pytest.mark.thorough
def test_queries_are_judged_by_the_real_engine(new_db, write):
    db = new_db("postgresql")
    write("params/connections.production.yml", f"wh: {db.spelled}\n")
    write("a.csv", "id,g,Name\n1,x,a\n3,X,b\n")
    write("params/plan.yml", QUERIES + REFUSED)
    found = dw.promotion(to="production")  # before its input exists there
    assert [found.tables[name].status for name in ("q", "all", "first", "cased")] == ["new", *["fails"] * 3]
    assert found.tables["q"].approximate
    write("params/plan.yml", QUERIES)
    run_in("production")
    write("params/plan.yml", QUERIES + REFUSED)
    found = dw.promotion(to="production")
    assert [str(found.tables[name]) for name in ("q", "all")] == ["q: unchanged", "all: fails"]


STAR = """
warehouse: wh
tables:
  visits: {from: "ehr:visits", capture: log}
  dim: {kind: scd, from: "wh:visits", key: id, type7: true, marts: mart, verify: false}
  paid: {query: "SELECT id, paid::numeric(9, 2) AS paid FROM public.dim_current", key: id, verify: false}
  sized: {query: "SELECT id, pg_column_size(id) AS size FROM visits", key: id, verify: false}
"""


@pytest.mark.thorough
def test_servers_slots_and_marts(new_db, write):
    source, db = new_db("postgresql"), new_db("postgresql")
    source.run("CREATE TABLE visits (id int PRIMARY KEY, paid numeric(9, 2))", "INSERT INTO visits VALUES (1, 1.10)")
    write("params/connections.production.yml", f"ehr: {source.spelled}\nwh: {db.spelled}\nmart: mart.duckdb\n")
    write("params/plan.yml", STAR)
    slots = f"SELECT confirmed_flush_lsn::text FROM pg_replication_slots WHERE database = '{source.url.database}'"
    assert [table.status for table in dw.promotion(to="production").forecasts] == [
        "new",
        "new",
        "new",
        "new",
        "unknown",
    ]
    assert (source.rows(slots), db.dw.tables()) == ([], [])
    try:
        run_in("production")
        source.run("INSERT INTO visits VALUES (2, 2)", "UPDATE visits SET paid = 3 WHERE id = 1")
        position, found = source.rows(slots), dw.promotion(to="production").tables
        assert source.rows(slots) == position
        sized = found.pop("sized")
        assert counts(sized) == ("unknown", 0, 0, 0, 0)
        assert "today's inputs" in sized.notes[0]
        real = run_in("production").results
        assert {n: (*counts(t)[:3], t.columns) for n, t in found.items()} == {
            n: ("changed", real[n].inserted, real[n].updated, ()) for n in found
        }
    finally:
        for slot in dw.slots(source.dw):
            dw.drop_slot(source.dw, slot.name)


def test_a_promotion_is_not_ok_if_a_table_would_need_attention(write):
    write("params/connections.production.yml", "wh: production.duckdb\n")
    write("params/plan.yml", "warehouse: wh\ntables: {t: {from: t.csv, key: id}}\n")
    write("t.csv", "id,amount,city\n1,5,York\n")
    run_in("production")
    write("t.csv", "id,city\n1,York\n")
    found = dw.promotion(to="production")
    assert (found.ok, str(found)) == (False, "Dry run in production: 1 unchanged, 1 would need attention")
    assert "amount" in found.tables["t"].attention[0]
