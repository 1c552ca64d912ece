"""Backups: what they hold, that any change shows, and that loads go on after a restore."""

import json
import os
import re
import shutil
import stat
from pathlib import Path

import pytest
from click.testing import CliRunner

import dwtools as dw
from dwtools.cli import commands
from dwtools.config.yaml_file import read_yaml
from dwtools.governance.backup import restoring, writing
from dwtools.governance.backup.manifest import seal_of
from dwtools.governance.backup.project import copy_project
from dwtools.ledger.ledger import Ledger, now
from dwtools.ledger.loads import LoadEntry, begin_load
from dwtools.ledger.runs import begin_run
from tests.support.databases import MARIADB, SQLITE, in_order, rows_of
from tests.support.helpers import counts, flag, frame

POSTGRESQL = pytest.param("postgresql", marks=pytest.mark.thorough)


def command(*arguments):
    return CliRunner().invoke(commands, list(map(str, arguments)))


def everything(db, table):
    return in_order(rows_of(db.table(table).to_arrow()))


def forge(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_bytes(content := json.dumps(manifest).encode())
    (folder / "manifest.sha256").write_bytes(seal_of(content))


@pytest.fixture
def small(duck, write):
    """A backup of one table with no ledger, and its manifest's copy."""
    write("params/plan.yml", "warehouse: w.duckdb\n")
    duck.run("CREATE TABLE t AS SELECT 1 AS id")
    return dw.backup("b", warehouse=duck.dw, manifest="kept.json")


class Star:
    def __init__(self, ehr):
        self.ehr, self.day = ehr, 0
        ehr.run(
            "CREATE TABLE patients (id INT PRIMARY KEY, city TEXT, weight REAL)",
            "CREATE TABLE visits (id INT PRIMARY KEY, patient_id INT, cost REAL, fee TEXT, seen TIMESTAMP)",
            "INSERT INTO patients VALUES (1, 'Leeds', 70.1), (2, 'York', NULL)",
            "INSERT INTO visits VALUES (1, 1, 0.1, '5', '2026-01-02'), (2, 2, 2.5, 'x', '2026-01-02')",
        )

    def night(self, wh):
        """Returns the counts and the mode of each load."""
        self.day += 1
        patient = dw.Lookup(wh.table("dim_patient"), on="patient_id")
        visits, lookups = wh.table("visits"), {"at": "seen", "dimensions": {"patient_key": patient}}
        results = [
            dw.scd(self.ehr.table("patients"), wh.table("dim_patient"), type7=True, as_of=f"2026-01-{self.day:02}"),
            dw.load(self.ehr.table("visits"), visits, cursor="seen", types={"fee": "integer"}),
            dw.fact(visits, wh.table("fact_visit"), key="id", cursor="seen", **lookups),
            dw.aggregate(wh.table("fact_visit"), wh.table("agg"), by="patient_id", measures={"total": "sum(cost)"}),
            dw.load(wh.query("SELECT id, fee FROM visits"), wh.table("fees"), key="id", missing="delete"),
        ]
        return [(result.mode, result.inserted, result.updated, result.held) for result in results]

    def change(self):
        self.ehr.run(
            f"UPDATE patients SET city = 'City {self.day}' WHERE id = 2",
            f"INSERT INTO visits VALUES ({self.day + 10}, 1, 1.5, '7', '2026-01-{self.day + 2:02}')",
        )


@pytest.mark.thorough
@pytest.mark.parametrize("engine", ["postgresql", SQLITE, MARIADB])
def test_a_star_moves_to_another_engine_and_loads_on(new_db, engine):
    star, first, second = Star(new_db("duckdb")), new_db("duckdb"), new_db(engine)
    star.night(first)
    with first.dw.session(write=True) as session:  # the backup meets a run in mid-load
        begin_run(Ledger.open(session), "r1", ["visits"])
        begin_load(Ledger.open(session), LoadEntry(0, "r1", "visits", "ehr", "running", now()))
    made = dw.backup(warehouse=first.dw, manifest="kept.json")
    assert dw.restore(made.folder, second.dw, manifest="kept.json").ok
    for table in ("dim_patient_current", "dw_suspended"):
        assert everything(second, table) == everything(first, table) != []
    assert (flag(second), second.value("SELECT status FROM dw_runs")) == ("0", "stopped")
    assert second.value("SELECT status FROM dw_loads WHERE load_id = 6") == "killed"
    with second.dw.session() as session:
        for table, index in (("visits", {"id"}), ("dim_patient", {"dw_key"}), ("dw_log", {"entry_id"})):
            assert index in session._indexed(second.table(table).relation)

    star.change()
    news = [("full", 0, 1, 0), ("incremental", 1, 0, 1), ("incremental", 1, 0, 0), ("incremental", 0, 1, 0)]
    assert star.night(second) == [*news, ("full", 1, 0, 0)]
    trail = dw.trail(second.dw, head="kept.json")
    assert trail.ok and "restore" in [entry.action for entry in trail.entries]
    assert dw.trail(first.dw).entries[-1].action == "backup"
    if engine != "postgresql" or os.environ.get("CI") != "true":  # the way back is slow
        return
    third = new_db("duckdb")
    dw.restore(dw.backup(warehouse=second.dw).folder, third.dw)
    star.change()
    assert star.night(third) == [*news, ("full", 1, 0, 0)]
    assert third.rows("SELECT patient_id, round(total, 2) FROM agg") == [(1, 3.1)]
    assert dw.trail(third.dw, head=trail.head).ok


@pytest.mark.parametrize("engine", [POSTGRESQL, SQLITE, MARIADB])
def test_values_and_names_are_exact_there_and_back(new_db, engine):
    first, second, third = new_db("duckdb"), new_db(engine), new_db("duckdb")
    name, odd = "../a 'b' %s:c*", "'NaN'" if engine == "postgresql" else "1e-300"
    first.run(
        f'''CREATE TABLE "{name}" (file_row_number BIGINT, "a ""%b" TEXT, d DECIMAL(38,10), f DOUBLE, r REAL, x BLOB,
            day DATE, t TIME, ts TIMESTAMP, tz TIMESTAMPTZ, yes BOOLEAN)''',
        f"""INSERT INTO "{name}" VALUES
            (9007199254740993, '', 1234567890123456789012345678.0000000001, {odd}, 0.1, '\\x00\\xFF', '0001-01-01',
             '23:59:59.999999', '9999-12-31 23:59:59.999999', '2025-10-26 02:30:00+01', true),
            (-1, ' 😀\\.', -0.5, 0.1, NULL, '', '9999-12-31', '00:00', '0001-01-01', '0001-01-01 00:00:00+00', false),
            ({", ".join(["NULL"] * 11)})""",
    )
    dw.restore(dw.backup("one", warehouse=first.dw).folder, second.dw)
    dw.restore(dw.backup("two", warehouse=second.dw).folder, third.dw)
    was, back = (db.run(f'SELECT * REPLACE (CAST(r AS DOUBLE) AS r) FROM "{name}" ORDER BY 1') for db in (first, third))
    assert repr(back) == repr(was)


@pytest.mark.parametrize(
    ("engine", "type", "values"),
    [
        ("duckdb", "DATE", ["2026-01-01", "infinity"]),
        pytest.param("postgresql", "NUMERIC", ["0." + "1" * 50, "1.50", "NaN"], marks=pytest.mark.thorough),
        pytest.param("postgresql", "TIMESTAMP", ["-infinity"], marks=pytest.mark.thorough),
        pytest.param("sqlite", "INTEGER", ["1", "many"], marks=pytest.mark.thorough),
        pytest.param("mariadb", "DATE", ["0000-00-00", "2026-01-01"], marks=pytest.mark.thorough),
    ],
)
def test_a_value_that_no_type_carries_is_kept_as_text(new_db, duck, engine, type, values):
    db = new_db(engine)
    db.run(f"CREATE TABLE t (v {type})", *(f"INSERT INTO t VALUES ('{value}')" for value in values))
    made = dw.backup(warehouse=db.dw)
    assert "t.v holds a value" in made.notes[0]
    dw.restore(made.folder, duck.dw)
    assert duck.rows("SELECT v FROM t") == [(value,) for value in values]


@pytest.mark.thorough
def test_postgresql_is_read_at_one_instant_in_every_schema(new_db, duck, monkeypatch):
    db, read, during = new_db("postgresql"), writing.read_rows, ["INSERT INTO s.b VALUES (3)"]
    db.run("CREATE TABLE a (n INT)", "CREATE SCHEMA s", "CREATE TABLE s.b (n NUMERIC)", "CREATE VIEW v AS SELECT 1")
    db.run("INSERT INTO s.b VALUES (1.5), (12345678901234567890.125)")

    def meanwhile(*given):
        db.run(*during)
        during.clear()
        return read(*given)

    monkeypatch.setattr(writing, "read_rows", meanwhile)
    made = dw.backup(warehouse=db.dw)
    assert "left out: v." in made.notes[0] and "canary" not in (made.folder / "manifest.json").read_text()
    dw.restore(made.folder, duck.dw)
    assert duck.rows("SELECT CAST(n AS TEXT) FROM s.b") == [("1.500",), ("12345678901234567890.125",)]
    with pytest.raises(dw.ConfigError, match="has no schemas"):
        dw.restore(made.folder, "x.sqlite")
    during.append("ALTER TABLE s.b ALTER n TYPE text")  # after which the snapshot would see no rows
    with pytest.raises(dw.EngineError, match="altered while"):
        dw.backup("failed", warehouse=db.dw)
    assert not list(Path().glob("*failed*")) and not list(Path().glob(".dwtools-*"))


@pytest.mark.thorough
def test_a_plan_with_a_mart_comes_back_in_another_folder(write, new_db, monkeypatch, tmp_path):
    plan = "warehouse: wh\ntables:\n  dim: {kind: scd, from: 'ehr.sqlite:s', key: id, marts: [mart]}\n"
    write("old/params/plan.yml", plan)
    write("old/params/connections.yml", "wh: w.duckdb\nmart: m.duckdb\n")
    monkeypatch.chdir("old")

    def night(warehouse, mart, *rows):
        dw.load(frame(*rows), dw.connect("ehr.sqlite").table("s"), key="id")
        dw.scd(dw.connect("ehr.sqlite").table("s"), warehouse.table("dim"), key="id")
        return dw.replicate(warehouse.table("dim"), mart.table("dim"))

    night(dw.connect("wh"), dw.connect("mart"), (1, "a"))
    assert "from wh, mart" in command("backup", tmp_path / "b").output
    monkeypatch.chdir(tmp_path)
    assert "not restored: mart." in command("restore", "b", "--into", "only.duckdb").output
    server = new_db("postgresql")
    restored = command("restore", "b", "--into", server.spelled, "--mart", "mart", "m.sqlite", "--project", "new")
    assert restored.exit_code == 0 and "canary" not in restored.output
    assert dw.trail("m.sqlite", head="b/manifest.json").ok and dw.trail(server.dw, head="b/manifest.json").ok
    dw.load(frame((1, "a")), dw.connect("other.sqlite").table("t"))
    with pytest.raises(dw.ConfigError, match="none of the heads"):
        dw.trail("other.sqlite", head="b/manifest.json")
    assert Path("new/params/plan.yml").read_text() == plan
    shutil.move("old/ehr.sqlite", "new")
    monkeypatch.chdir("new")
    assert counts(night(server.dw, dw.connect("../m.sqlite"), (1, "a"), (2, "b")))["inserted"] == 1


@pytest.mark.thorough
def test_a_restored_table_takes_a_log_slot_of_its_own(new_db, duck):
    source, other = new_db("postgresql"), new_db("duckdb")
    source.run("CREATE TABLE s (id INT PRIMARY KEY)", "INSERT INTO s VALUES (1)")
    try:
        dw.load(source.table("s"), duck.table("t"), capture="log")
        restored = dw.restore(dw.backup(warehouse=duck.dw).folder, other.dw)
        assert dw.slots(source.dw)[0].name in " ".join(restored.notes)
        source.run("INSERT INTO s VALUES (2)")
        loads = [dw.load(source.table("s"), db.table("t"), capture="log") for db in (other, duck)]
        assert [(load.mode, load.inserted) for load in loads] == [("full", 1), ("incremental", 1)]
    finally:
        for slot in dw.slots(source.dw):
            dw.drop_slot(source.dw, slot.name)


def test_a_backup_is_private_and_never_replaces_anything(small, duck):
    assert {stat.S_IMODE(p.stat().st_mode) for p in (Path("kept.json"), *Path("b").rglob("*.*"))} == {0o600}
    assert stat.S_IMODE(Path("b").stat().st_mode) == 0o700
    for folder, copy in (("b", None), ("c", "kept.json"), ("c", "c/m.json"), ("params/c", None)):
        with pytest.raises(dw.ConfigError, match=r"exists|inside"):
            dw.backup(folder, warehouse=duck.dw, manifest=copy)
    assert dw.backup(warehouse=duck.dw).folder.with_name(".gitignore").read_text() == "*\n"


def test_passwords_are_masked_and_nothing_else_is(write, tmp_path):
    kept = "ok: postgresql://etl:${PW}@db:5432/x?password=${PW}  # ask bob@x.org\n"
    code = ["dw.connect('mysql://u:canary@h/d')\n", "f(pwd=os.environ['A'], token='N')\n"]
    plan = """tables:
  t: {from: 'a:b', types: {has_password: boolean, n: integer}}
  q: {query: "SELECT id FROM t WHERE is_secret = 'N'"}
"""
    rows = "".join(f"1,https://lab.example.org:8443{rest}ann@example.org\n" for rest in ("/x,", ",", ";", "?to="))
    others = {"params/plan.yml": plan, "params/sites.csv": rows, "notebooks/a.py": "f'x://u:{c.pw}@h'\nsecret = 1"}
    for name, text in others.items():
        write(name, text)
    write("params/connections.yml", kept + "a: 'postgresql://u:x@ #canary@h/d'\nb: mssql://h/d?PWD=canary&x=1\n")
    write("params/mail.yml", kept + "password: a canary\nurl: smtp://me:canary@h\n")
    write("params/urls.txt", "DB=postgresql://u:canary@h/d\n")
    write("params/.env", "DB_PASSWORD=canary\n")
    notebook = write("notebooks/n.ipynb", json.dumps({"cells": [{"source": code}]}))
    masked, left_out = copy_project(tmp_path, [], out := tmp_path / "out")
    assert "params/.env" in left_out[0] and not (out / "params/.env").exists()
    assert len(masked) == 4 and {name: (out / name).read_text() for name in others} == others
    assert not any("canary" in (out / name).read_text() for name in masked)
    assert read_yaml(out / "params/connections.yml") == {
        "ok": kept.split()[1],
        "a": "postgresql://u:***@h/d",
        "b": "mssql://h/d?PWD=***&x=1",
    }
    assert (out / "params/mail.yml").read_text() == kept + 'password: "***"\nurl: smtp://me:***@h\n'
    assert (out / "notebooks/n.ipynb").read_text() == notebook.read_text().replace("canary", "***")


def test_a_password_that_was_typed_into_a_notebook_is_masked(write, tmp_path, monkeypatch):
    monkeypatch.setenv("LAB_PASSWORD", "known-canary")
    typed = [
        'connect(host="h", password="a canary")',
        "os.environ['EHR_PASSWORD'] = 'can\\'canary'",
        'os.environ["DWTOOLS_HASH_KEY"]="canary"',
        '{"passwd": "canary", "n": 1}',
        'token: str = "canary-canary-canary"',
        "%env EHR_PASSWORD=canary",
        "!PGPASSWORD=canary psql",
        "connect('host=h password=canary dbname=d')",
        "login('etl', 'known-canary')",
    ]
    kept = ["connect(host=h, password=asked)", "has_password = 'N'", "password = getpass('Password: ')", str(tmp_path)]
    notebook = write("notebooks/n.ipynb", json.dumps({"cells": [{"source": [*typed, *kept]}]}))
    script = write("notebooks/n.py", "\n".join([*typed, *kept]))
    masked, _ = copy_project(tmp_path, [], out := tmp_path / "out")
    assert len(masked) == 2
    lines = json.loads((out / "notebooks" / notebook.name).read_text())["cells"][0]["source"]
    assert lines == (out / "notebooks" / script.name).read_text().splitlines()
    assert lines == [re.sub(r"(a |can..|known-)?canary(-canary)*", "***", line) for line in typed] + kept


@pytest.mark.parametrize("engine", ["duckdb", POSTGRESQL, SQLITE, MARIADB])
def test_primary_keys_come_back_and_columns_that_become_text_are_named(duck, new_db, engine):
    duck.run("""CREATE TABLE "r %:a" (id INT, "a %b" TEXT, u UUID, l INT[], PRIMARY KEY (id, "a %b"))""")
    duck.run("""INSERT INTO "r %:a" VALUES (1, 'a', NULL, [1])""")
    made, other = dw.backup(warehouse=duck.dw), new_db(engine)
    assert made.notes[0].endswith("come back as text: u, l.")
    dw.restore(made.folder, other.dw)
    with other.dw.session() as session:
        assert session.describe(other.table("r %:a").relation).primary_key == ("id", "a %b")


@pytest.mark.thorough
def test_a_primary_key_that_the_engine_refuses_is_named(new_db, duck):
    db = new_db("sqlite")
    db.run("CREATE TABLE t (k TEXT PRIMARY KEY)", "INSERT INTO t VALUES (NULL)")
    assert "refused the primary key (k) of t" in " ".join(dw.restore(dw.backup(warehouse=db.dw).folder, duck.dw).notes)
    assert duck.rows("SELECT k FROM t") == [(None,)]


@pytest.mark.thorough
def test_partitions_are_in_it_and_a_table_of_no_columns_is_named(new_db):
    db = new_db("postgresql")
    db.run("CREATE TABLE bare ()", "CREATE TABLE p (n INT) PARTITION BY LIST (n)")
    db.run("CREATE TABLE p1 PARTITION OF p DEFAULT", "INSERT INTO p VALUES (1)")
    made = dw.backup(warehouse=db.dw)
    assert (made.contents[0].rows, len(made.notes)) == (1, 2) and made.notes[0].endswith("left out: bare.")


def test_the_working_folder_is_refused(small, duck, monkeypatch):
    Path("empty").mkdir()
    monkeypatch.chdir("empty")
    with pytest.raises(dw.ConfigError, match="is the working folder"):
        dw.backup(".", warehouse=duck.dw)


def test_any_altered_missing_or_extra_byte_shows(small):
    assert "by accident" in dw.verify_backup("b").notes[0]
    for path in [path for path in Path("b").rglob("*") if path.is_file()]:
        content = path.read_bytes()
        places = range(0, len(content), len(content) // 8)
        flipped = (content[:i] + bytes([content[i] ^ 3]) + content[i + 1 :] for i in places)
        for changed in (*flipped, content + b"\n", content[:-1], None):
            path.unlink() if changed is None else path.write_bytes(changed)
            assert not any(dw.verify_backup("b", manifest=kept).ok for kept in (None, "kept.json", small.manifest_hash))
        path.write_bytes(content)
    assert command("verify-backup", "b", "--manifest", small.manifest_hash).exit_code == 0
    Path("b/project/params/plan.yml").unlink()
    Path("b/project/params/plan.yml").symlink_to(Path("params/plan.yml").absolute())
    Path("b/<more>").mkdir()
    found = dw.verify_backup("b")
    assert found.problems == ("project/params/plan.yml is no longer a plain file.", "<more> was added.")
    assert "<more>" not in found._repr_html_() and command("verify-backup", "b").exit_code == 1
    with pytest.raises(dw.DataError, match="nothing was restored"):
        dw.restore("b", "r.duckdb")
    assert not Path("r.duckdb").exists()


def test_a_rewritten_manifest_shows_only_against_the_kept_one(small):
    Path("b/project/params/plan.yml").unlink()
    shutil.rmtree("b/project")
    forge(Path("b"), lambda manifest: manifest["files"].pop("project/params/plan.yml"))
    assert dw.verify_backup("b").ok and not dw.verify_backup("b", manifest=small.manifest_hash).ok
    assert "project/params/plan.yml is missing." in dw.verify_backup("b", manifest="kept.json").problems
    with pytest.raises(dw.ConfigError, match="proves nothing"):
        dw.verify_backup("b", manifest="b/manifest.json")
    forge(Path("b"), lambda manifest: manifest["files"].update({"project/../../x": {"size": 0, "sha256": ""}}))
    assert "leaves the backup's folder" in dw.verify_backup("b").problems[0]
    forge(Path("b"), lambda manifest: manifest.update(format=2))
    with pytest.raises(dw.ConfigError, match=r"format 2.*Upgrade"):
        dw.verify_backup("b")


@pytest.mark.parametrize(
    ("engine", "select", "says"),
    [
        ("sqlite", "CAST('NaN' AS DOUBLE) AS v", "Column 'v' holds NaN"),
        pytest.param("postgresql", "chr(0) AS v", "a NUL character", marks=pytest.mark.thorough),
        pytest.param("postgresql", f"1 AS {'v' * 64}", "would cut the name", marks=pytest.mark.thorough),
    ],
)
def test_what_an_engine_cannot_hold_is_refused_before_any_write(duck, new_db, engine, select, says):
    duck.run("CREATE TABLE a AS SELECT 1 AS id", f"CREATE TABLE t AS SELECT {select}")
    other = new_db(engine)
    with pytest.raises(dw.Error, match=says):
        dw.restore(dw.backup(warehouse=duck.dw).folder, other.dw)
    assert other.dw.tables() == []


@pytest.mark.parametrize("engine", ["duckdb", POSTGRESQL, MARIADB])
def test_a_restore_that_fails_or_is_killed_can_be_run_again(small, new_db, engine, monkeypatch):
    db, insert = new_db(engine), restoring.DatabaseRestore._insert
    db.run("CREATE TABLE own (id INT)")

    def changing(self, table):
        insert(self, table)
        self.session.execute(self.session.clause(table.table, table.columns).update().values(id=2))

    with monkeypatch.context() as patch:
        patch.setattr(restoring.DatabaseRestore, "_insert", changing)
        with pytest.raises(dw.DataError, match="differs from the backup"):
            dw.restore("b", db.dw)
        assert db.dw.tables() == ["own"]
        patch.setattr(restoring.DatabaseRestore, "undo", lambda self: None)  # as after a kill
        with pytest.raises(dw.DataError):
            dw.restore("b", db.dw)
    with pytest.raises(dw.ConfigError, match=r"restore.*has not finished"):
        dw.load(frame((1, "a")), db.table("u"))
    dw.restore("b", db.dw)
    assert (db.dw.tables(), db.rows("SELECT id FROM t")) == (["own", "t"], [(1,)])
    with pytest.raises(dw.ConfigError, match="already has t"):
        dw.restore("b", db.dw)
    assert db.rows("SELECT id FROM t") == [(1,)]
