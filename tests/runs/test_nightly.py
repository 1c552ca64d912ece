"""Plans, the completion flag and the run's verdict, without a notebook."""

import pytest
from click.testing import CliRunner

import dwtools as dw
from dwtools.cli import commands
from tests.support.helpers import flag, frame


@pytest.fixture
def plan(db, write):
    write("params/connections.yml", f"wh: '{db.spelled}'")
    write(
        "params/plan.yml",
        "warehouse: wh\ntables:\n" + "".join(f"  {n}: {{from: {n}.csv, key: id, missing: delete}}\n" for n in "abc"),
    )
    for name in "abc":
        write(f"{name}.csv", "id,v\n1,1\n")
    return dw.read_plan()


def night(plan):
    run = dw.start_run(plan)
    run.load()
    return run.finish()


def test_the_flag(db, plan, write, tmp_path):
    run = dw.start_run(plan)
    assert flag(db) == "I"
    run.load()
    assert flag(db) == "I"
    assert (run.finish().exit_status, flag(db)) == (0, "1")

    write("c.csv", "id,v\n1,x\n")
    held = night(plan)
    assert (held.exit_status, held.verdict, flag(db)) == (1, "All 3 tables loaded and verified, but 1 row is held", "1")

    (tmp_path / "a.csv").unlink()
    write("b.csv", "id,v\n")
    failed = night(plan)
    assert [table.status for table in failed.tables] == ["failed", "halted", "verified"]
    assert (failed.exit_status, flag(db)) == (2, "0")
    with pytest.raises(dw.DataError, match="2 of 3 tables did not load"):
        failed.check()

    dw.load(frame((1, 2)), db.table("A"), key="id")
    assert flag(db) == "0"
    dw.plan_table("b", max_delete=1.0, dry_run=True).load()
    assert flag(db) == "0"
    step = dw.plan_table("b", max_delete=1.0)
    step.load()
    assert flag(db) == "0"
    step.verify()
    assert flag(db) == "1"


@pytest.mark.thorough
def test_a_run_that_loads_nothing_is_not_green(db, plan):
    night(plan)
    summary = dw.start_run(plan).finish()
    assert (summary.ok, flag(db)) == (False, "0")
    assert all(text in summary._repr_html_() for text in ("a, b, c", "not reached"))


def test_an_idle_run_blocks_nobody_and_only_the_latest_sets_the_flag(db, plan):
    idle = dw.start_run(plan)
    assert night(plan).ok
    assert (idle.finish().ok, flag(db)) == (False, "1")
    first = dw.start_run(plan)
    first.load()
    dw.start_run(plan)
    assert (first.finish().ok, flag(db)) == (True, "I")


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        (
            "a: {from: a.csv, keys: id}\n  b: {key: id}",
            r"(?s)table a: There is no option 'keys'. Did you mean 'key'.*table b: it has no source",
        ),
        ("a: {from: 'ehr:visits'}", "no connection 'ehr'"),
        ("a: {from: a.csv, kind: sdc}", "no kind .sdc.. Did you mean .scd."),
        ("a: {from: a.csv, type1: b}", "type1= is an option of another kind of table. Add kind: scd,"),
        ("a: {from: a.csv, dry_run: true}", "cannot hold dry_run"),
        ("a: {from: a.csv}\n  a: {from: b.csv}", "line 4.*twice"),
        ("a: {from: a.csv}\n  A: {from: b.csv}", "twice"),
        ("a: {from: 'postgresql://u:canary@127.0.0.1/d:t'}", "holds a password"),
        ("a: {from: a.parquet, delimiter: ';'}", "does not apply"),
        ("", "tables="),
    ],
)
def test_a_faulty_plan_is_refused(write, tables, message):
    write("params/plan.yml", f"warehouse: wh.duckdb\ntables:\n  {tables}")
    with pytest.raises(dw.ConfigError, match=message) as error:
        dw.read_plan()
    assert "canary" not in str(error.value)


def test_a_plan_takes_queries_file_options_and_windows_files(duck, write):
    duck.run("CREATE TABLE s AS SELECT 1 AS id")
    write("d.csv", "on\n01/02/2024\n")
    text = f"""warehouse: {duck.url.database}
tables:
  q: {{from: {duck.url.database}, query: SELECT id + 1 AS no FROM s, key: no}}
  2024: {{from: d.csv, date_order: dmy}}
"""
    write("params/plan.yml", text.replace("\n", "\r\n").encode("utf-16"))
    assert night(dw.read_plan()).ok
    assert (duck.read("q"), str(duck.read("2024")[0][0])) == ([(2,)], "2024-02-01")


def test_init_drafts_a_plan_that_runs(db, tmp_path, monkeypatch):
    db.run(
        f"CREATE TABLE visits (id INT PRIMARY KEY, created_at {db.timestamp}, updated_at {db.timestamp})",
        'CREATE TABLE "odd: a.b" (a INT, b INT, PRIMARY KEY (a, b))',
        'CREATE TABLE "odd_ a_b" (a INT)',
        'CREATE TABLE "/BIC/X" (a INT)',
        "CREATE TABLE notes (body TEXT)",
        "INSERT INTO notes VALUES ('x')",
    )
    assert CliRunner().invoke(commands, ["init", "p", "--from", db.spelled], catch_exceptions=False).exit_code == 0
    assert not any(b"canary" in path.read_bytes() for path in (tmp_path / "p").rglob("*") if path.is_file())
    assert (tmp_path / "p/reports/.gitignore").read_text().startswith("*")
    with pytest.raises(dw.ConfigError, match="exists already"):
        CliRunner().invoke(commands, ["init", "p"], catch_exceptions=False)

    monkeypatch.chdir(tmp_path / "p")
    monkeypatch.setenv("SOURCE_PASSWORD", db.url.password or "")
    plan = dw.read_plan()
    drafted = {table.name: (table.options.key, table.options.cursor) for table in plan.tables}
    assert {drafted.pop("odd_ a_b"), drafted.pop("odd_ a_b_2")} == {(("a", "b"), None), (None, None)}
    assert drafted == {"notes": (None, None), "/BIC/X": (None, None), "visits": (("id",), "updated_at")}
    assert night(plan).ok
    assert dw.connect("warehouse").table("notes").count() == 1


def test_init_can_keep_history_and_names_what_it_leaves_out(duck):
    duck.run("CREATE TABLE a (id INT PRIMARY KEY)", "CREATE TABLE b (v INT)", "CREATE VIEW c AS FROM a")
    assert (
        "views and partitions: c." in CliRunner().invoke(commands, ["init", "--from", duck.spelled, "--history"]).output
    )
    assert {table.name: table.options.kind for table in dw.read_plan().tables} == {"a": "scd", "b": "load"}


@pytest.mark.thorough
def test_a_plan_keeps_a_dimension_and_reads_its_source_as_of_one_instant(new_db, duck, write, monkeypatch):
    source = new_db("postgresql")
    source.run(*(f"CREATE TABLE {name} AS SELECT 1 AS id, 'a' AS v" for name in "ab"))
    write("params/connections.yml", f"ehr: '{source.spelled}'\nwh: '{duck.spelled}'")
    entries = "{a: {from: 'ehr:a', key: id}, b: {kind: scd, from: 'ehr:b', key: id, verify: {columns: v}}}"
    write("params/plan.yml", f"warehouse: wh\nsnapshot: ehr\ntables: {entries}")
    with monkeypatch.context() as patch:  # the source changes between the two tables
        patch.setattr("dwtools.runs.queue.say", lambda _: source.run("UPDATE b SET v = 'later'"))
        assert night(dw.read_plan()).ok
    assert duck.rows("SELECT v FROM b") == [("a",)]
    assert night(dw.read_plan()).ok
    assert duck.rows("SELECT v, dw_is_current FROM b") == [("a", False), ("later", True)]
    source.run("UPDATE b SET v = 'quiet'")
    assert dw.plan_table("b").verify().repaired == 1

    write("params/connections.yml", f"ehr: gone.sqlite\nwh: '{duck.spelled}'")
    assert ["no database file" in table.entry.message for table in night(dw.read_plan()).tables] == [True, True]
    assert str(dw.status(dw.read_plan())).endswith("a: failed; b: failed (completion flag 0)")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tables: {a: {from: a.csv, type1: v}}", "Add kind: scd"),
        ("tables: {a: {from: a.csv, kind: scd, verify: {transient: v}}}", "no snapshot of transient"),
        ("tables: {a: {from: a.csv, capture: audit}}", "follows a database table"),
        ("tables: {a: {from: 's.sqlite:a', capture: audit, cursor: n}}", "cursor= does not apply"),
        ("snapshot: s.sqlite\ntables: {a: {from: a.csv}}", "from which no table is loaded"),
        ("snapshot: w.duckdb\ntables: {a: {from: 'w.duckdb:b'}}", "cannot name the warehouse"),
    ],
)
def test_a_plan_with_options_that_do_not_go_together_is_refused(write, text, message):
    write("params/plan.yml", f"warehouse: w.duckdb\n{text}")
    with pytest.raises(dw.ConfigError, match=message):
        dw.read_plan()
