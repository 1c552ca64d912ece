import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import pytest

import dwtools as dw
from dwtools.dimensions.snapshot_date import date_in
from dwtools.loading.drop_folder import loading as drop
from dwtools.loading.drop_folder.folder import DropFolder
from dwtools.loading.planner import Planner
from dwtools.tables import File
from tests.support.helpers import counts, dwtools, flag


def names(folder):
    return sorted(path.name for path in Path(folder).iterdir() if path.is_file())


def load(db, **options):
    return dw.load("in", db.table("t"), **{"key": "id", "missing": "keep"} | options)


def plan(db, **fields):
    return dw.read_plan(warehouse=db.spelled, tables={"t": {"from": "in", "key": "id", "missing": "keep"} | fields})


def night(db, **fields):
    run = dw.start_run(plan(db, **fields))
    run.load()
    return run, run.finish()


def crash(*_):
    raise KeyboardInterrupt


def test_files_load_in_order_and_are_archived(main_db, write):
    for name, rows in {"v10.csv": "1,c\n", "v2.csv": "1,b\n2,b\n", "V1.csv": "1,a\n"}.items():
        write(f"in/{name}", "id,v\n" + rows)
    others = [".hidden.csv", "v3.csv.part", "v4.lock", "~$v.xlsx"]
    for name in others:
        write(f"in/{name}", "junk")
    result = load(main_db)
    assert (result.read, result.rows, counts(result)) == (4, 2, {"inserted": 2, "updated": 2})
    assert main_db.read("t") == [(1, "c"), (2, "b")]
    assert (names("in"), names("in/archive")) == (others, ["V1.csv", "v10.csv", "v2.csv"])
    first = main_db.rows("SELECT load_id, file_name, file_size, sha256, status FROM dw_files")[0]
    assert first == (1, "V1.csv", 9, hashlib.sha256(b"id,v\n1,a\n").hexdigest(), "archived")
    assert load(main_db).read == 0


def test_the_same_content_loads_again_later(duck, write):
    for value in "aba":
        write("in/t.csv", f"id,v\n1,{value}\n")
        load(duck)
        assert duck.read("t") == [(1, value)]
    assert names("in/archive") == ["t.csv", "t~2.csv", "t~3.csv"]


def test_a_crash_before_the_move_does_not_load_twice(duck, write, monkeypatch):
    write("in/b.csv", "id,v\n1,b\n")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(DropFolder, "put_away", crash)
        load(duck)
    write("in/a.csv", "id,v\n1,a\n")
    assert load(duck, dry_run=True).read == 1 and names("in") == ["a.csv", "b.csv"]
    run, summary = night(duck)
    assert summary.ok and run.results["t"].read == 1
    assert duck.read("t") == [(1, "a")] and names("in/archive") == ["a.csv", "b.csv"]


@pytest.mark.thorough
def test_a_crash_after_the_move_does_not_hide_the_next_file(duck, write, monkeypatch):
    write("in/t.csv", "id,v\n1,a\n")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(drop, "close_file", crash)
        load(duck)
    write("in/t.csv", "id,v\n1,a\n")
    assert load(duck).read == 1
    assert duck.rows("SELECT status, archived_as FROM dw_files") == [("archived", "t.csv"), ("archived", "t~2.csv")]


def test_a_file_that_grows_while_it_is_read_stays(duck, write, monkeypatch):
    write("in/t.csv", "id,v\n1,a\n")
    opened = File.open
    with monkeypatch.context() as patch, pytest.raises(dw.DataError, match="changed while it was read"):
        patch.setattr(File, "open", lambda *a, **k: write("in/t.csv", "id,v\n1,a\n2,b\n") and opened(*a, **k))
        load(duck)
    assert names("in") == ["t.csv"] and load(duck).inserted == 2


@pytest.mark.parametrize(("name", "content"), [("2.csv", "id,v\n"), ("2.pdf", "?")])
def test_a_bad_file_stays_and_stops_the_later_ones(duck, write, name, content):
    write("in/1.csv", "id,v\n1,a\n"), write(f"in/{name}", content), write("in/3.csv", "id,v\n1,c\n")
    _, summary = night(duck, missing="delete")
    assert (summary.exit_status, flag(duck), summary.tables[0].entry.rows_inserted) == (2, "0", 1)
    assert names("in") == [name, "3.csv"] and duck.read("t") == [(1, "a")]


def test_a_file_is_verified_before_it_is_archived(duck, write, monkeypatch):
    write("in/1.csv", "id,v\n1,a\n2,a\n"), write("in/2.csv", "id,v\n3,b\n")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("dwtools.plans.plan_table.run_reconcile", crash)
        night(duck)
    assert names("in") == ["1.csv", "2.csv"]
    duck.run("UPDATE t SET v = 'x' WHERE id = 1")
    write("in/3.csv", "id,v\n4,b\n")
    run, summary = night(duck)
    assert (run.checks["t"].repaired, summary.tables[0].repaired, summary.tables[0].entry.rows_inserted) == (1, 1, 2)
    assert summary.ok and names("in") == []


def test_a_file_named_by_its_path_is_never_moved_or_skipped(duck, write):
    path = write("in/t.csv", "id,v\n1,a\n")
    assert [dw.load(path, duck.table("t"), key="id").read for _ in range(2)] == [1, 1] and path.exists()


def test_an_empty_folder(duck, write):
    Path("in").mkdir()
    assert night(duck)[1].ok and "t" not in duck.dw.tables()
    assert dw.scd("in", duck.table("d"), key="id").new_versions == 0
    write("in/t.csv", "id;v;n\n1;2;\n2;2.5;\n")
    options = {"missing": "delete", "delimiter": ";"}
    assert load(duck, **options, types={"v": "integer"}).held == 1

    def memory():
        return json.loads(duck.value("SELECT memory FROM dw_watermarks")) | {"read_at": None}

    before = memory()
    result = load(duck, **options, types={"v": "integer"}, full=True)
    assert (result.read, result.deleted, result.held, result.rows) == (0, 0, 1, 1) and memory() == before
    assert load(duck, **options, types={"v": "decimal"}).held == 0 and len(duck.read("t")) == 2


@pytest.mark.thorough
def test_names_date_a_dimensions_snapshots(duck, write):
    write("in/a_2026-03-01.csv", "id,v\n1,late\n"), write("in/b_20260101.csv", "id,v\n1,early\n2,gone\n")
    run, summary = night(duck, kind="scd", missing="delete")
    assert summary.ok and (run.results["t"].new_versions, run.checks["t"].repaired) == (3, 0)
    assert dw.scd("in", duck.table("t"), key="id", missing="delete").read == 0
    assert duck.rows("SELECT v, month(dw_valid_from), year(dw_valid_to), dw_is_current FROM t") == [
        ("early", 1, 2026, False),
        ("gone", 1, 2026, False),
        ("late", 3, 9999, True),
    ]
    assert duck.value("SELECT count(*) FROM dw_snapshots") == 2


def test_dates_in_names():
    assert date_in("x_20260301T183000.csv") == datetime(2026, 3, 1, 18, 30)
    assert date_in("x_2026-03-01_0002.csv") == date_in("x20260301000200.csv") == datetime(2026, 3, 1, 0, 2)
    for name in ("x_12-15-2025.csv", "x_2025Q4.csv", "x_April-2025.csv"):
        with pytest.raises(dw.ConfigError, match="form that is not read"):
            date_in(name, roughly=True)
    assert date_in("x_2026.csv") is date_in("x_20261399.csv") is date_in("120260301.csv") is None
    assert date_in("icd10cm_2026.txt", roughly=True) == datetime(2026, 1, 1)
    assert date_in("icd10cm_2026-04.txt", roughly=True) == datetime(2026, 4, 1)
    with pytest.raises(dw.ConfigError, match="2 dates"):
        date_in("20260301_20260401.csv")


@pytest.mark.thorough
def test_a_folder_of_change_events(duck, write):
    event = {"op": "c", "before": None, "after": {"id": 1, "v": "a"}, "source": {"ts_ms": 1}, "ts_ms": 1}
    write("in/1.jsonl", json.dumps(event))
    assert [load(duck, capture="debezium", missing=None).read for _ in range(2)] == [1, 0]
    assert duck.read("t") == [(1, "a")]


@pytest.mark.thorough
def test_overlapping_runs_take_turns(main_db, write):
    for n in range(3):
        write(f"in/{n}.csv", f"id,v\n{n},a\n")
    with ThreadPoolExecutor() as pool:
        assert sorted(pool.map(lambda _: load(main_db).read, range(2))) == [0, 3]


def test_refusals(duck, write):
    write("in/t.csv", "id,v\n1,a\n")
    for other in ("./in/", "in/t.csv"):
        with pytest.raises(dw.ConfigError, match="so b cannot read them too"):
            dw.read_plan(warehouse=duck.spelled, tables={"a": {"from": "in"}, "b": {"from": other}})
    with pytest.raises(dw.ConfigError, match="only part of each file"):
        load(duck, cursor="id", interval=(1, 2))
    with pytest.raises(dw.ConfigError, match="holds the warehouse"):
        dw.load(".", duck.table("t"))
    with pytest.raises(dw.ConfigError, match="There is no folder"):
        plan(duck, **{"from": "nowhere/"}).tables[0].load()
    load(duck)
    with pytest.raises(dw.ConfigError, match="Name one of its files"):
        dw.reconcile("in", duck.table("t"))


@pytest.mark.thorough
def test_the_load_notebook_reports_every_file(write):
    write("in/1.csv", "id,v\n" + "".join(f"{n},a\n" for n in range(700))), write("in/2.csv", "id,v\n-1,b\n")
    write("params/plan.yml", "warehouse: w.duckdb\ntables:\n  t: {from: in, key: id, missing: keep}\n")
    assert "t loaded and verified" in dwtools("run", "load").stdout
    assert ">701<" in next(Path("reports").glob("load-*.html")).read_text()


def test_one_folder_does_not_settle_anothers_unarchived_file(duck, write, monkeypatch):
    write("a/1.csv", "id,v\n1,old\n"), write("b/1.csv", "id,v\n1,new\n")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("dwtools.loading.drop_folder.folder.DropFolder.put_away", crash)
        dw.load("a/", duck.table("t"), key="id")
    for folder in ("b/", "a/"):
        dw.load(folder, duck.table("t"), key="id")
    assert (duck.read("t"), names("a")) == ([(1, "new")], [])


def test_another_environment_does_not_take_a_folder_s_files(duck, new_db, write, monkeypatch):
    write("in/a.csv", "id\n1\n")
    monkeypatch.setenv("DWTOOLS_ENV", "production")
    write("params/connections.production.yml", "")
    dw.load("in/", duck.table("t"), key="id")
    waiting = write("in/b.csv", "id\n2\n")
    monkeypatch.delenv("DWTOOLS_ENV")
    with pytest.raises(dw.ConfigError, match="drop folder of the environment 'production'"):
        dw.load("in/", new_db("duckdb").table("t"), key="id")
    assert waiting.exists()


def test_a_file_that_was_half_written_is_not_blamed_by_a_screen(duck, write, monkeypatch):
    write("in/a.csv", "id,v\n1,a\n2,")
    screens = [{"type": "expect_column_values_to_not_be_null", "column": "v", "action": "halt"}]
    mark = Planner.mark

    def finish_file_then_mark(*arguments):
        write("in/a.csv", "id,v\n1,a\n2,b\n")
        return mark(*arguments)

    monkeypatch.setattr(Planner, "mark", finish_file_then_mark)
    with pytest.raises(dw.DataError, match="changed while it was read"):
        load(duck, screens=screens)
    assert duck.rows("SELECT kind FROM dw_error_events") == [("failed",)]
    load(duck, screens=screens)
    assert duck.read("t") == [(1, "a"), (2, "b")]
