"""Inputs on which tools of this kind are known to go wrong, where no test of a feature has that very case."""

import itertools
import shutil
import subprocess
import sys
import traceback
from contextlib import closing
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from importlib import import_module

import duckdb
import pandas as pd
import psycopg
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hatchling.builders.wheel import WheelBuilder

import dwtools as dw
from tests.support.databases import rows_of
from tests.support.helpers import ROOT, counts, frame


def told(error):
    return "".join(traceback.format_exception(error.value))


def hashes(rows):
    return dict(rows_of(dw.row_hash(rows, key="id").to_arrow()))


def test_reruns_under_a_running_clock_leave_one_open_version_that_meets_the_old(duck, monkeypatch):
    open_end = datetime(9999, 12, 31)
    ticks = (datetime(2026, 3, 1) + timedelta(seconds=n) for n in itertools.count())
    monkeypatch.setattr(import_module("dwtools.loading.attempt"), "now", lambda: next(ticks))
    for tier in "abb":
        dw.scd(frame((5, tier)), duck.table("dim"), key="id", open_end=open_end)
    old, new = duck.rows("SELECT v, dw_valid_from, dw_valid_to, dw_is_current FROM dim")
    assert (old[1] < old[2] == new[1], new[2], old[3], new[3]) == (True, open_end, False, True)
    for instant, tier in ((new[1] - timedelta(microseconds=1), "a"), (new[1], "b")):
        assert dw.as_of(duck.table("dim"), instant).to_arrow()["v"].to_pylist() == [tier]


def test_no_separator_in_the_data_makes_two_rows_hash_alike():
    marks = ["-", ":", ";", "|", ",", "\x1f", "1:bs", "1:bs1:"]
    pairs = [pair for mark in marks for pair in ((f"n{mark}e", "7"), ("n", f"e{mark}7"))]
    assert len(set(dw.row_hash(frame(*pairs, names="a b")).to_arrow()["dw_hash"].to_pylist())) == len(pairs)


def test_a_frames_order_and_row_numbers_are_no_part_of_its_hashes():
    rows = pd.DataFrame({"id": [1, 2, 3], "v": ["a", "b", "c"]})
    assert hashes(rows[::-1].reset_index(drop=True)) == hashes(rows[::-1]) == hashes(rows)


def test_fractions_that_an_engine_wrote_itself_hash_and_compare_alike(new_db):
    db = new_db("postgresql")
    db.run(
        "CREATE TABLE t (id INT, d DECIMAL(9,4), f DOUBLE PRECISION)",
        "INSERT INTO t VALUES (1, 0.25, 0.125), (2, -0.5, 0.375)",
    )
    same = frame((1, Decimal("0.25"), 0.125), (2, Decimal("-0.5"), 0.375), names="id d f")
    assert hashes(db.table("t")) == hashes(same)
    assert dw.diff(db.table("t"), same, key="id", method="checksum").ok
    rounded = same.set_column(2, "f", [[0.13, 0.38]])
    assert dw.diff(db.table("t"), rounded, key="id").changed == 2
    assert dw.diff(db.table("t"), rounded, key="id", tolerance={"f": 0.01}).ok


def test_a_key_with_one_null_part_is_no_difference_and_is_counted():
    rows = frame(("W1", None, 3), names="ward bed qty")
    found = dw.diff(rows, rows, key=["ward", "bed"])
    assert (found.ok, found.unchanged, found.null_keys) == (True, 1, 1)


def test_a_repeated_key_never_enters_history_and_spoils_no_later_night(duck):
    how = {"key": "id", "missing": "delete"}
    first = dw.scd(frame((4, "a"), (4, "a"), (5, "x"), (5, "y")), duck.table("dim"), **how)
    assert counts(first) == {"inserted": 1, "superseded": 1, "suspended": 2}
    assert dw.scd(frame((4, "a")), duck.table("dim"), **how).ok
    assert duck.rows("SELECT id, v FROM dim") == [(4, "a")]


def test_two_changes_of_one_day_in_one_batch_are_chained(duck):
    nine, eleven = datetime(2026, 3, 1, 9), datetime(2026, 3, 1, 11)
    dw.scd(frame((5, "B", eleven), (5, "A", nine), names="id v t"), duck.table("dim"), key="id", effective="t")
    assert duck.rows("SELECT v, dw_valid_from, dw_valid_to, dw_is_current FROM dim") == [
        ("A", nine, eleven, False),
        ("B", eleven, datetime(9999, 12, 31), True),
    ]


def test_empty_text_is_not_null_in_chunks_of_any_size(duck, write):
    rows = pa.table({"id": range(4), "v": ["", "", "", "p"]})
    for size in (1, 2):
        pq.write_table(rows, "a.parquet", row_group_size=size)
        assert dw.read("a.parquet").to_arrow() == rows
    dw.load(pa.Table.from_batches(rows.to_batches(2)), duck.table("arrow"), key="id")
    for lines in ('0,""\n1,""', '2,""\n3,p'):
        dw.load(write("a.csv", f"id,v\n{lines}\n"), duck.table("csv"), key="id", missing="keep")
    assert duck.read("arrow") == duck.read("csv") == rows_of(rows)


def test_a_row_that_is_absent_is_not_a_row_of_nulls():
    found = dw.diff(frame((1, None), (2, None)), frame((2, "p")), key="id")
    assert sorted(rows_of(found.rows.to_arrow().select(["id", "dw_change"]))) == [(1, "removed"), (2, "changed")]


def test_the_repeated_autumn_hour_reaches_a_frame_as_two_instants(new_db):
    db = new_db("postgresql")
    db.run(
        f"ALTER DATABASE {db.url.database} SET timezone = 'Europe/Berlin'",
        "CREATE TABLE t AS SELECT * FROM (VALUES (timestamptz '2025-10-26 00:30Z'), ('2025-10-26 01:30Z')) AS v (t)",
    )
    read = db.query("SELECT t FROM t ORDER BY t").to_pandas()["t"]
    assert list(read) == [datetime(2025, 10, 26, hour, 30, tzinfo=UTC) for hour in (0, 1)]


def test_the_first_and_last_day_survive_a_profile_and_a_frame(duck):
    dw.load(frame((1, date.min), (2, date.max)), duck.table("t"), key="id")
    column = dw.profile(duck.table("t")).columns["v"]
    assert (column.nulls, column.min, column.max) == (0, date.min, date.max)
    assert sorted(duck.table("t").to_pandas()["v"]) == [date.min, date.max]


@pytest.mark.thorough
def test_a_zero_date_takes_no_row_from_an_export(new_db):
    db = new_db("mariadb")
    db.run("CREATE TABLE t (id INT, d DATE)", "INSERT INTO t VALUES (1, '2025-01-01'), (2, '0000-00-00'), (3, NULL)")
    exported = pq.read_table(db.table("t").export("t.parquet"))
    assert rows_of(exported) == [(1, date(2025, 1, 1)), (2, None), (3, None)]


def test_a_tracked_name_matches_in_any_case_and_tracks_only_its_column(duck):
    for rows in ([(1, "red", 0), (2, "red", 0)], [(1, "red", 7), (2, "blue", 0)]):
        dw.scd(frame(*rows, names="id colour n"), duck.table("dim"), key="id", type2="Colour")
    assert duck.read("dim") == [(1, "red", 7), (2, "blue", 0), (2, "red", 0)]


def test_odd_names_work_in_every_operation(duck, write):
    key, others = ["order", "tax (%)", "cost $"], ["Unit Price", "a:b", "cost #"]
    names, before, after = key + others, (0, 1, 2, 3, 4, 5), (0, 1, 2, 6, 7, 8)
    old, new = (write(f"{row[3]}.csv", f"{','.join(names)}\n{','.join(map(str, row))}\n") for row in (before, after))
    dim = duck.table("dim")
    dw.scd(old, dim, key=key)
    assert dw.reconcile(new, dim, repair=True).repaired == 1
    assert duck.read("dim") == [before, after]
    assert [name for name, column in dw.diff(old, new, key=key).columns.items() if column.changed] == others
    assert dw.row_hash(old, key=key).to_arrow()["dw_hash"][0] in dw.row_hash(dim, key=key).to_arrow()["dw_hash"]
    assert [(name, c.max) for name, c in dw.profile(dim).columns.items()] == list(zip(names, after, strict=True))
    screens = [{"type": "expect_column_values_to_be_null", "column": name} for name in names]
    assert dw.screen(new, screens, key=key).failures.count() == len(names)


def test_keys_that_two_engines_sort_differently_are_equal_in_small_slices(new_db, duck, monkeypatch):
    monkeypatch.setattr("dwtools.tables.slicing._ROWS", 2)
    db, values = new_db("postgresql"), "INSERT INTO t VALUES ('a-1', 1), ('a1', 2), ('A2', 3), ('a_3', 4)"
    db.run('CREATE TABLE t (k TEXT COLLATE "en-x-icu", v INT)', values)
    duck.run("CREATE TABLE t (k TEXT, v INT)", values)
    assert db.run("SELECT k FROM t ORDER BY k") != duck.run("SELECT k FROM t ORDER BY k")
    for method in ("rows", "checksum"):
        found = dw.diff(db.table("t"), duck.table("t"), key="k", method=method)
        assert (found.ok, found.unchanged) == (True, 4)


def test_the_night_removes_a_row_that_the_cursor_cannot_see_go(duck, write):
    duck.run("CREATE TABLE s AS SELECT range AS id FROM range(1, 4)")
    dw.load(duck.table("s"), duck.table("t"), key="id", cursor="id")
    duck.run("DELETE FROM s WHERE id = 2")
    write("params/connections.yml", f"wh: {duck.url.database}")
    write("params/plan.yml", "warehouse: wh\ntables:\n  t: {from: 'wh:s', key: id, cursor: id}")
    run = dw.start_run(dw.read_plan())
    run.load()
    summary = run.finish()
    assert (run.results["t"].deleted, run.checks["t"].repaired, summary.ok) == (0, 1, True)
    assert duck.read("t") == [(1,), (3,)]


def test_a_url_with_a_broken_scheme_is_not_echoed():
    rest = "etl:canary-123@127.0.0.1/ehr"
    for scheme in ("postgres ql://", "postgresql//", "://", "postgresql:/"):
        with pytest.raises(dw.ConfigError, match="URL") as error:
            dw.connect(scheme + rest)
        assert "canary" not in told(error)


def test_a_measure_of_zero_passes_and_one_of_null_does_not():
    screen = {"type": "expect_column_sum_to_be_between", "column": "v", "max_value": 5}
    (zero,), (null,) = (dw.screen(pa.table({"v": pa.array([v], pa.int64())}), screen).outcomes for v in (0, None))
    assert (zero.status, zero.observed) == ("passed", 0)
    assert null.status != "passed"
    assert null.observed is None


# What the libraries underneath would do by themselves.


def test_text_is_not_rounded_or_shifted_into_a_declared_type(duck):
    rows = frame((1, "1.5", "2025-01-01 10:00"), (2, "2", "2025-01-01 10:00+02:00"), names="id n t")
    assert dw.load(rows, duck.table("t"), key="id", types={"n": "integer", "t": "timestamp"}).suspended == 2


def test_a_frames_decimals_take_the_scale_of_the_last_one_too(duck):
    amounts = [Decimal("1.2")] * 5000
    amounts[-2] = Decimal("1.2345")
    dw.load(pd.DataFrame({"v": amounts}), duck.table("t"))
    assert duck.rows("SELECT DISTINCT v FROM t") == [(Decimal("1.2"),), (Decimal("1.2345"),)]


def test_short_files_from_windows_are_decoded_rightly(write):
    names = ["Müller", "Ñuñez", "€5", "O’Neil", "Šárka", "façade – “x”"]
    read = [dw.read(write("a.csv", f"id,v\n1,{name}\n".encode("cp1252"))).to_arrow()["v"][0].as_py() for name in names]
    assert read == names


def test_a_backup_of_an_open_duckdb_file_has_its_last_commit_and_leaves_it_locked(duck, new_db):
    with closing(duckdb.connect(duck.url.database)) as own:
        own.execute("CREATE TABLE t AS SELECT 1 AS id")
        assert duck.dw.address.path.with_suffix(".duckdb.wal").stat().st_size
        dw.backup("backup", warehouse=duck.dw)
        other = [sys.executable, "-c", "import duckdb, sys; duckdb.connect(sys.argv[1])", duck.url.database]
        assert "lock" in subprocess.run(other, capture_output=True, text=True).stderr
    dw.restore("backup", (spare := new_db("duckdb")).dw)
    assert spare.read("t") == [(1,)]


def test_postgresql_is_sent_no_join_that_it_cannot_hash(new_db, monkeypatch):
    db, sent, execute = new_db("postgresql"), [], psycopg.Cursor.execute

    def noting(cursor, sql, *more, **named):
        sent.append(str(sql))
        return execute(cursor, sql, *more, **named)

    monkeypatch.setattr(psycopg.Cursor, "execute", noting)
    for value in (1, 2):
        rows = frame(("a", None, value), ("a", value, 0), (None, None, value), names="a b v")
        result = dw.load(rows, db.table("t"), key=["a", "b"], missing="delete")
    assert counts(result) == {"updated": 2, "inserted": 1, "deleted": 1}
    assert any("IS NULL" in sql for sql in sent)
    assert not [sql for sql in sent if "DISTINCT FROM" in sql]


def test_a_statement_that_fails_does_not_print_the_values_bound_to_it(new_db):
    db, rows = new_db("sqlite"), frame((1, "Ann Canary"))
    db.run("CREATE TABLE t (id BIGINT, v TEXT)", "CREATE TRIGGER b AFTER INSERT ON t BEGIN DELETE FROM nowhere; END")
    with pytest.raises(dw.EngineError) as error:
        dw.load(rows, db.table("t"), key="id")
    assert "Canary" not in told(error)


@pytest.mark.thorough
def test_a_column_that_mariadb_commits_at_once_commits_no_rows_with_it(new_db):
    db = new_db("mariadb")
    dw.load(frame((1, 1), (2, 2)), db.table("t"), key="id")
    db.run("CREATE UNIQUE INDEX once ON dw_audit (table_name)")  # which is written after the table's rows
    with pytest.raises(dw.EngineError):
        dw.load(frame((1, 9, "x"), (3, 100, "x"), names="id v new"), db.table("t"), key="id", missing="delete")
    assert db.rows("SELECT id, v FROM t") == [(1, 1), (2, 2)]


def test_a_wheel_has_the_notebooks_and_no_scratch_files(write, tmp_path):
    for name in ("pyproject.toml", ".gitignore"):
        shutil.copy(ROOT / name, tmp_path)
    for name in ("dwtools/a.py", "notebooks/a.ipynb", "notebooks/.ipynb_checkpoints/a.ipynb", "notebooks/my.duckdb"):
        write(name, "")
    shipped = {file.distribution_path for file in WheelBuilder(str(tmp_path)).recurse_included_files()}
    assert shipped == {"dwtools/a.py", "dwtools/notebooks/a.ipynb"}
