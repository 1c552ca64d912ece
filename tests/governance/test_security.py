import hmac
import json
import os
import shutil
import sqlite3
import stat
import uuid
from contextlib import closing
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import openpyxl
import pyarrow as pa
import pytest
import sqlalchemy as sa
from click.testing import CliRunner

import dwtools as dw
from dwtools.cli import commands
from dwtools.config.sensitive import declared
from dwtools.core import journal
from dwtools.core.files import private_folder
from dwtools.dialects.redaction import redacted_message
from tests.support.databases import GENERIC, MARIADB, Db
from tests.support.helpers import counts, dwtools, frame

SECRET = "a secret that is long enough to be one"
KEY, CURSOR, ATTRIBUTE = CANARIES = ("canary-key", "8675309", "canary-name")
NAMES = ["ssn", "seen", "name"]
SCREENS = [{"type": "expect_column_values_to_be_between", "column": "age", "min_value": 0, "action": "suspend"}]
SCREENS += [{"type": "expect_column_values_to_be_between", "column": "age", "max_value": 90, "action": "tag"}]
thorough = pytest.mark.thorough


@pytest.fixture(autouse=True)
def _secret(monkeypatch):
    monkeypatch.setenv("DWTOOLS_HASH_KEY", SECRET)


def keyed(text):
    return hmac.new(SECRET.encode(), text.encode(), "sha256").hexdigest()


def people(*ages):
    rows = ((f"{KEY}{i}", int(f"{CURSOR}{i}"), f"{ATTRIBUTE}{age}", age) for i, age in enumerate(ages))
    return frame(*rows, names="ssn seen name age")


def shown(result):
    if isinstance(result, dw.Table):
        return result._repr_html_()
    return repr(result) + repr(result.to_dict()) + result.to_html("page.html", values=True).read_text()


def found_in(text):
    return {canary for canary in CANARIES if canary in text}


def everything_in(db):
    return "".join(repr(db.run(f'SELECT * FROM "{name}"')) for name in db.dw.tables())


def outputs_of_loads(db, monkeypatch, **declaration):
    """Only the first load declares anything."""
    monkeypatch.setenv(journal.VARIABLE, "run.jsonl")
    monkeypatch.setenv(journal.KEYS_VARIABLE, "keys.log")
    table, how = db.table("people"), {"key": "ssn", "cursor": "seen", "screens": SCREENS, "missing": "delete"}
    first = dw.load(people(30, -1, 95), table, **how, **declaration)
    db.run("UPDATE people SET name = 'canary-name-edited' WHERE age = 30")
    repair = dw.reconcile(people(30, -1, 95), table, repair=True)
    assert (first.held, first.tagged, repair.repaired) == (1, 1, 1)
    monkeypatch.delenv(journal.VARIABLE)
    results = {"load": first, "suspense": first.suspense, "repair": repair, "differences": repair.found.rows}
    results |= {"preview": table, "query": db.query("SELECT name FROM people"), "held": db.table("dw_suspended")}
    return {name: shown(result) for name, result in results.items()} | {
        "journal": Path("run.jsonl").read_text(),
        "keys log": Path("keys.log").read_text(),
        "dw_loads": repr(db.run("SELECT * FROM dw_loads")),
        **{kind: repr(db.run(f"SELECT * FROM dw_error_events WHERE kind = '{kind}'")) for kind in ("screen", "repair")},
    }


@pytest.mark.parametrize("engine", ["duckdb", pytest.param("postgresql", marks=thorough)])
def test_no_output_of_a_load_shows_a_sensitive_value(new_db, engine, monkeypatch):
    db = new_db(engine)
    outputs = outputs_of_loads(db, monkeypatch, sensitive=[name.upper() for name in NAMES])
    assert {name for name, text in outputs.items() if found_in(text)} == set()
    assert "ssn = ***, a frame line 2" in outputs["load"]
    assert json.loads(outputs["keys log"])["key"] == {"ssn": "***"}
    assert found_in(repr(db.read("people"))) == set(CANARIES)
    assert found_in(repr(dw.read(dw.export_held(db.table("people"), "held.xlsx")).to_arrow())) == set(CANARIES)
    assert mode("held.xlsx") == mode("page.html") == mode("keys.log") == 0o600


@thorough
def test_without_the_declaration_every_one_of_them_does(duck, monkeypatch):
    assert {name for name, text in outputs_of_loads(duck, monkeypatch).items() if not found_in(text)} == set()


@pytest.mark.parametrize("way", ["option", pytest.param("plan", marks=thorough), pytest.param(None, marks=thorough)])
def test_diffs_profiles_and_screens(way, write):
    how = {"sensitive": NAMES} if way == "option" else {}
    if way == "plan":
        write("params/plan.yml", "sensitive: SSN\ntables:\n  a: {sensitive: [seen]}\n  b: {hashed: name}")
    old, new = people(1, 2, 3), pa.concat_tables([people(1, 5, 6, 7), people(1)])
    diff = dw.diff(old, new.rename_columns({"name": "called"}), key="ssn", rename={"name": "called"}, **how)
    greatest = {"type": "expect_column_max_to_be_between", "column": "seen", "max_value": 1}
    screening = dw.screen(people(-1), [*SCREENS, greatest], key="ssn", **how)
    profile = dw.profile(new.drop_columns("age"), **how)
    texts = [*map(shown, (diff, diff.rows, screening, screening.failures, profile)), repr(list(diff.keys()))]
    assert [bool(found_in(text)) for text in texts] == [way is None] * len(texts)
    assert found_in(repr(diff.rows.to_arrow())) == set(CANARIES)
    assert (diff.changed, diff.duplicate_keys, profile.columns["ssn"].distinct) == (2, 1, 4)
    if way:
        assert not any(c.patterns or c.histogram or c.top or c.lengths or c.mean for c in profile.columns.values())
        assert not found_in(repr(profile.suite()))
        assert profile.compare(profile).ok


def test_a_misspelt_name_is_refused_but_not_one_for_all_tables(duck, write):
    rows = people(1)
    for call in (
        lambda: dw.load(rows, duck.table("t"), sensitive="snn"),
        lambda: dw.load(rows, duck.table("t"), hashed="snn"),
        lambda: dw.diff(rows, rows, sensitive="snn"),
        lambda: dw.profile(rows, sensitive="snn"),
        lambda: dw.screen(rows, SCREENS, sensitive="snn"),
    ):
        with pytest.raises(dw.ConfigError, match="Did you mean 'ssn'"):
            call()
    write("t.csv", "id\n1\n")
    write("other.yml", "warehouse: w.duckdb\nsensitive: ssn\ntables:\n  t: {from: t.csv}")
    assert dw.plan_table("t", plan="other.yml", dry_run=True).load().inserted == 1


def test_what_a_plan_declares(write):
    plan = """tables:
      dim: {kind: scd, key: mrn, sensitive: mrn}
      fact: {dimensions: {a: {table: dim, on: patient}, b: {table: other, on: ward}, c: {on: {payer: MRN}}}}"""
    write("params/plan.yml", plan)
    asked = ["MRN", "patient", "payer", "dw_previous_mrn", "dw_current_dw_source_mrn", "ward"]
    assert [name for name in asked if name not in declared()] == ["ward"]
    write("params/plan.yml", plan + "\n  : [")
    assert "ward" in declared()


@thorough
def test_declaring_forces_no_full_load_and_a_held_row_can_be_found(duck, new_db):
    source = new_db("duckdb")
    source.run("CREATE TABLE t AS FROM (VALUES ('b', 1, -1), ('a', 2, -2), ('c', 3, 3)) AS v(ssn, seen, age)")
    how = {"key": "ssn", "cursor": "seen", "screens": [SCREENS[0] | {"retries": 2}]}
    dw.load(source.table("t"), duck.table("t"), **how)
    second = dw.load(source.table("t"), duck.table("t"), **how, sensitive=["ssn", "seen"])
    assert (second.mode, second.watermark, second.to_dict()["watermark"]) == ("incremental", 3, "***")
    plan = dw.read_plan(warehouse=duck.url.database, tables={"t": {"from": f"{source.url.database}:t"}})
    assert dw.status(plan).tables[0].watermark is None
    assert second.first_held[1].place == "ssn = ***, row 3 of dw.export_held"
    assert openpyxl.load_workbook(dw.export_held(duck.table("t"), "held.xlsx")).active["C3"].value == "b"
    third = dw.load(source.table("t"), duck.table("t"), **how)
    assert (third.mode, third.rejected) == ("incremental", 2)


@thorough
def test_stars_timelines_and_hierarchies(duck):
    dimension = duck.table("dim")
    for day, age in ((1, 30), (2, 31)):
        dw.scd(people(age), dimension, key="ssn", type6="name", as_of=f"2026-01-0{day}", sensitive=NAMES)
    visits = frame((1, f"{KEY}0"), names="id patient")
    dw.fact(visits, duck.table("fact"), key="id", dimensions={"patient_key": dw.Lookup(dimension, on="patient")})
    dw.cube(duck.table("fact"), duck.table("cube"), by="patient", measures={"n": "count(*)"})
    nodes = frame(*((f"{KEY}{a}", f"{KEY}{b}") for a, b in ("11", "21", "34", "43", "59", "65")), names="node boss")
    tree = dw.hierarchy(nodes, duck.table("tree"), key="node", parent="boss", sensitive="node")
    timeline = dw.timeline(dimension, f"{KEY}0")
    assert (tree.held, timeline.periods[1].changed) == (4, ("name", "age"))
    tables = map(duck.table, ("dim", "fact", "cube", "tree", "tree_closure", "dw_error_events"))
    for result in (timeline, timeline.rows, dw.as_of(dimension, "2026-01-01"), tree, *tables):
        assert not found_in(shown(result)), result
    assert not found_in(repr(dw.pivot(duck.table("cube"), rows="patient")))


@pytest.mark.parametrize("engine", ["duckdb", pytest.param("postgresql", marks=thorough)])
def test_what_a_query_makes_of_a_sensitive_column_is_masked(new_db, duck, engine):
    db = new_db(engine)
    dw.load(people(41), db.table("people"), key="ssn", sensitive=NAMES)
    for sql, shows_age in {
        "SELECT ssn AS who, lower(name), seen + 1 AS later, age AS years FROM people WHERE ssn <> ''": True,
        "WITH a(x, y) AS (SELECT ssn, age FROM people) SELECT 'a' AS z, 0 AS n UNION SELECT x, y FROM a": True,
        "SELECT (SELECT max(ssn) FROM people) AS last, p.* FROM people p": True,
        "SELECT CAST(p AS TEXT) AS whole, age FROM people p": False,  # which cannot be followed
    }.items():
        text = shown(db.query(sql))
        assert (found_in(text), ">41<" in text) == (set(), shows_age), sql
    renamed = db.query("SELECT ssn AS who, -age AS age FROM people")
    held = dw.load(renamed, duck.table("t"), key="who", screens=SCREENS)
    dw.load(renamed, duck.table("u"), key="who")
    for result in (held, duck.table("u"), dw.profile(renamed), dw.diff(renamed, duck.table("t"), key="who")):
        assert not found_in(shown(result)), result


@thorough
def test_what_a_load_works_out_from_a_sensitive_column_is_masked(duck, write):
    dw.load(people(41), duck.table("people"), key="ssn", sensitive=NAMES)
    measures = {"latest": "max(seen)", "n": "count(name)"}
    dw.aggregate(duck.table("people"), duck.table("sums"), by={"who": "ssn", "years": "age"}, measures=measures)
    dw.code_system(people(41), duck.table("codes"), code="ssn", display="name")
    write("in/p.csv", f"ssn,name\n{KEY},{ATTRIBUTE}\n")
    rules = "in,p,ssn,mapped,k,,x\nin,p,name,mapped,called,text,\n"
    write("m.csv", "source,table,column,target table,target column,type,key\n" + rules)
    dw.consolidate("m.csv", duck.dw, sources={"in": "in/"})
    assert [name for name in ("sums", "codes", "mapped") if found_in(shown(duck.table(name)))] == []
    assert ">41<" in shown(duck.table("sums")) and not duck.run("FROM dw_sensitive WHERE column_name = 'n'")


@pytest.mark.parametrize("engine", ["duckdb", pytest.param("postgresql", marks=thorough)])
def test_an_engine_quotes_no_value_even_at_the_keyboard(new_db, engine, monkeypatch):
    db = new_db(engine)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    db.run("CREATE TABLE t (ssn TEXT)", f"INSERT INTO t VALUES ('{KEY}')")
    with pytest.raises(dw.EngineError, match="a value") as error:
        db.query("SELECT CAST(ssn AS INTEGER) AS ssn FROM t").to_arrow()
    assert not found_in(str(error.value))


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Range Error: Overflow in multiplication of INT64 (7 * 9)!", "Range Error: Overflow in multiplication of @"),
        ("date field value out of range: 7654321-13-01", "date field value out of range @"),
        ("Conversion Error: It can't be cast: 'x'", "Conversion Error: It can't be cast @"),
        ("Duplicate entry 'a' for key 'PRIMARY'", "Duplicate entry @ for key 'PRIMARY'"),
        ("Invalid Input Error: bad name Smith", "Invalid Input Error: @"),
        ("division by zero", "division by zero"),
    ],
)
def test_what_is_told_of_an_error(message, expected):
    assert redacted_message(message, None, quotes_values=True, is_transient=False) == expected.replace("@", "(a value)")


@thorough
@pytest.mark.parametrize("code", ["P0001", "23514"])
def test_a_triggers_message_is_left_out(new_db, code):
    db = new_db("postgresql")
    dw.load(people(1), db.table("t"), key="ssn")
    db.run(
        "CREATE FUNCTION bad() RETURNS trigger LANGUAGE plpgsql AS "
        f"$$BEGIN RAISE USING MESSAGE = new.ssn, ERRCODE = '{code}'; END$$",
        "CREATE TRIGGER b BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION bad()",
    )
    result = dw.load(people(1, 2), db.table("t"), key="ssn")
    assert "a trigger" in result.first_held[0].reason
    assert "canary" not in result.first_held[0].reason + repr(db.run("SELECT * FROM dw_loads"))
    with pytest.raises(dw.EngineError, match=f"SQLSTATE {code}") as error, db.dw.session(write=True) as session:
        session.execute(sa.text("INSERT INTO t SELECT * FROM t"))
    assert "canary" not in str(error.value)


def test_a_first_row_is_not_listed_as_columns_and_hashes_mask_their_key(duck, write):
    file = write("t.csv", f"{KEY},x\nb,y\n")
    write("params/plan.yml", "sensitive: [ssn, sssn]\ntables: {}")
    for call in (
        lambda: dw.load(file, duck.table("t"), key="id"),
        lambda: dw.diff(file, file, key="id"),
        lambda: dw.screen(file, SCREENS, key="id"),
    ):
        with pytest.raises(dw.ConfigError, match="has a header"):
            call()
    dw.load(people(1), duck.table("t"), key="ssn", sensitive="name")
    assert not found_in(shown(dw.row_hash(duck.table("t"), key="name")))


@thorough
def test_a_rehearsal_lists_no_columns(write):
    write("t.csv", f"{KEY},x\nb,y\n")
    write("params/plan.yml", "warehouse: w\ntables:\n  t: {from: t.csv, key: id}")
    write("params/connections.live.yml", "w: live.duckdb")
    said = repr(dw.promotion(to="live").to_dict())
    assert ("has a header" in said, found_in(said)) == (True, set())


@thorough
def test_a_nightly_run_shows_nothing_and_closes_its_reports(write, tmp_path):
    write(
        "people.csv", "ssn,seen,name,age\n" + "".join(f"{KEY}{i},{CURSOR}{i},{ATTRIBUTE},{i - 1}\n" for i in range(3))
    )
    entry = {"from": "people.csv", "key": "ssn", "cursor": "seen", "screens": SCREENS, "sensitive": NAMES}
    write("params/plan.yml", json.dumps({"warehouse": "w.duckdb", "tables": {"people": entry}}))
    write("reports/old.html", "").chmod(0o644)
    dw.plan_table("people").load()
    Db("duckdb", sa.URL.create("duckdb", database="w.duckdb")).run("UPDATE people SET seen = 0, age = 7")
    ran = dwtools("run", "nightly", umask=0)
    assert ran.returncode == 1, ran.stderr
    assert not found_in(ran.stdout + ran.stderr + repr(dw.status(dw.read_plan()).to_dict()))
    paths = [tmp_path / "reports", *(tmp_path / "reports").rglob("*")]
    assert {".html", ".ipynb"} <= {path.suffix for path in paths}
    assert [path.name for path in paths if mode(path) & 0o007] == []
    texts = [path.read_text() for path in paths if path.is_file()]
    assert not found_in("".join(texts))
    assert any("ssn = ***, people.csv line 2" in text for text in texts)


# Keyed hashes


@thorough
def test_equal_values_have_equal_hashes(duck, write):
    values = {
        "text": ("Zoë 007", "Zoë 007"),
        "integer": (12, "12"),
        "decimal": (Decimal("12.00"), "12"),
        "float": (0.25, "0.25"),
        "date": (date(1980, 1, 2), "1980-01-02"),
        "midnight": (datetime(1980, 1, 2), "1980-01-02"),
        "instant": (datetime(1980, 1, 2, 3, 4, 5, tzinfo=UTC), "1980-01-02 03:04:05"),
        "empty": ("", ""),
    }
    dw.load(pa.table({n: [value, None] for n, (value, _) in values.items()}), duck.table("t"), hashed=list(values))
    assert duck.read("t") == [(None,) * len(values), tuple(keyed(text) for _, text in values.values())]
    file = write("t.csv", "a,b,c\n007,12.50,31/01/1980\n")
    dw.load(file, duck.table("u"), hashed=["a", "b", "c"], types={"b": "decimal(9,2)", "c": "date"})
    assert duck.read("u") == [(keyed("007"), keyed("12.5"), keyed("1980-01-31"))]
    assert [dw.hash_value(value) for value in (Decimal("12.0"), None)] == [keyed("12"), None]


@thorough
def test_each_engine_gives_the_same_hashes(db, monkeypatch):
    monkeypatch.setenv("DWTOOLS_HASH_KEY", long := "é" * 70)
    db.run("CREATE TABLE s (id INTEGER, d DATE, n DECIMAL(9,2))", "INSERT INTO s VALUES (7, '1980-01-02', 1.50)")
    dw.load(db.table("s"), db.table("t"), key="id", hashed=["id", "d", "n"])
    assert db.read("t") == [
        tuple(hmac.new(long.encode(), t, "sha256").hexdigest() for t in (b"7", b"1980-01-02", b"1.5"))
    ]


def test_the_clear_value_is_stored_nowhere(duck, write):
    table, how = duck.table("t"), {"key": "ssn", "hashed": "ssn", "missing": "keep", "types": {"age": "integer"}}
    text = f"ssn,age\n{KEY}1,1\n{KEY}2,-1\n{KEY}3,old\n4,{KEY}4,more\n"
    first = dw.load(write("a.csv", text), table, **how, screens=SCREENS[:1])
    assert counts(first) == {"inserted": 1, "suspended": 3}
    book = openpyxl.load_workbook(dw.export_held(table, "held.xlsx"))
    book.active["C3"], book.active["D3"] = f"{KEY}33", "3"
    book.save("held.xlsx")
    second = dw.load(write("b.csv", f"ssn,age\n{KEY}1,1\n"), table, **how, corrected="held.xlsx")
    assert (second.reprocessed, second.held) == (2, 1)
    assert set(duck.read("t")) == {(keyed(f"{KEY}{n}"), age) for n, age in ((1, 1), (2, -1), (33, 3))}
    assert dw.reconcile("b.csv", table).found.ok
    stored = everything_in(duck).encode() + Path(duck.url.database).read_bytes()
    assert KEY.encode() not in stored
    assert SECRET.encode() not in stored


@thorough
def test_what_would_make_every_hash_differ_is_refused(duck, monkeypatch):
    def refused(table, words, **options):
        with pytest.raises(dw.ConfigError, match=words):
            dw.load(people(1), duck.table(table), key="ssn", missing="delete", max_delete=1, **options)

    dw.load(people(1), duck.table("t"), key="ssn", hashed="ssn")
    refused("t", "has 'ssn' as hashes")
    refused("t", "'name' in the clear", hashed=["ssn", "name"])
    refused("u", "cursor= needs the values", hashed="seen", cursor="seen")
    for secret, table, words in (
        (SECRET + "!", "t", "not the secret"),
        (SECRET + "!", "u", "that t was"),
        ("x", "t", "32"),
    ):
        monkeypatch.setenv("DWTOOLS_HASH_KEY", secret)
        refused(table, words, hashed="ssn")
    assert duck.run("SELECT ssn FROM t") == [(keyed(f"{KEY}0"),)]


@thorough
def test_facts_look_hashed_keys_up(duck):
    dimension, visits = duck.table("dim"), frame((1, f"{KEY}0"), (2, f"{KEY}9"), names="id patient")
    dw.scd(people(1).select(["ssn", "age"]), dimension, key="ssn", hashed="ssn", as_of="2026-01-01")
    how = {"key": "id", "dimensions": {"patient_key": dw.Lookup(dimension, on="patient")}}
    with pytest.raises(dw.ConfigError, match="Add it to hashed="):
        dw.fact(visits, duck.table("fact"), **how)
    dw.load(visits, duck.table("staged"), key="id", hashed="patient")
    with pytest.raises(dw.ConfigError, match="as hashes already"):
        dw.fact(duck.table("staged"), duck.table("fact"), **how, hashed="patient")
    dw.fact(visits, duck.table("fact"), **how, hashed="patient")
    dw.fact(duck.table("staged"), duck.table("again"), **how)
    for table in ("fact", "again"):
        assert duck.rows(f"SELECT id, age FROM {table} JOIN dim ON dw_key = patient_key") == [(1, 1), (2, None)]
    assert not found_in(everything_in(duck))


@thorough
@pytest.mark.parametrize("entry", [{"cursor": "seen", "verify": {"columns": "age"}}, {"capture": "audit"}])
def test_a_verification_agrees_with_a_load_of_hashed_keys(duck, new_db, entry):
    source = new_db("sqlite")
    source.run("CREATE TABLE t (ssn TEXT PRIMARY KEY, seen INTEGER, age INTEGER)")
    source.run(*(f"INSERT INTO t VALUES ('{KEY}{i}', {i}, 1)" for i in range(30)))
    if "capture" in entry:
        dw.install_audit(source.table("t"))
    tables = {"t": {"from": f"{source.url.database}:t", "hashed": "ssn", **entry}}
    (table,) = dw.read_plan(warehouse=duck.url.database, tables=tables).tables
    table.load()
    source.run("UPDATE t SET age = 2 WHERE seen = 1", "DELETE FROM t WHERE seen = 2")
    table.load()
    assert table.verify().repaired == (0 if "capture" in entry else 2)
    assert set(duck.read("t")) == {(keyed(ssn), *rest) for ssn, *rest in source.run("SELECT * FROM t")}
    assert not found_in(everything_in(duck))


@pytest.mark.parametrize("engine", [pytest.param(e, marks=thorough) for e in ("duckdb", "postgresql", "sqlite")])
def test_a_querys_values_tell_whether_it_is_hashed(new_db, engine):
    db = new_db(engine)
    dw.scd(people(1), db.table("dim"), key="ssn", hashed="ssn", as_of="2026-01-01")
    db.run("CREATE TABLE raw (id INTEGER, ssn TEXT)", f"INSERT INTO raw VALUES (1, '{KEY}0')")
    renamed = db.query("SELECT age AS id, ssn AS who FROM dim WHERE age = 1")

    def fact(source, on, **how):
        return dw.fact(source, db.table("f"), key="id", dimensions={"k": dw.Lookup(db.table("dim"), on=on)}, **how)

    with pytest.raises(dw.ConfigError, match="Add it to hashed="):
        fact(db.query("SELECT id, ssn FROM raw"), "ssn")
    with pytest.raises(dw.ConfigError, match="as hashes already"):
        fact(renamed, "who", hashed="who")
    fact(renamed, "who")
    assert db.rows("SELECT age FROM f JOIN dim ON k = dw_key") == [(1,)]
    db.run(f"UPDATE raw SET ssn = '{'a' * 64}'")
    dw.load(db.table("raw"), db.table("hex"), hashed="ssn")
    assert db.run("SELECT ssn FROM hex") == [(keyed("a" * 64),)]


def test_hashed_columns_are_read_as_strictly_as_others(duck, write):
    def load(text):
        how = {"key": "born", "hashed": "born", "types": {"born": "date"}, "missing": "delete"}
        return dw.load(write("t.csv", text), duck.table("t"), **how)

    load("born,n\n25/03/1980,1\n04/03/1980,2\n")
    assert counts(load(f"born,n\n{KEY},1\n04/03/1980,2\n")) == {"unchanged": 1, "suspended": 1}
    for text in (f"birth,n\n{KEY},1\n", f"{KEY},1\nb,2\n"):
        with pytest.raises(dw.Error):
            load(text)
    assert dw.trace(duck.table("t"), "04/03/1980").ok
    assert duck.table("t").count() == 2
    assert not found_in(everything_in(duck))


@pytest.mark.parametrize("load", [dw.load, dw.scd])
def test_a_renamed_column_is_not_stored_in_the_clear_when_it_is_taken_out_of_hashed(duck, load):
    table = duck.table("t")
    load(frame((1, KEY), names="id ssn"), table, key="id", hashed="ssn")
    with pytest.raises(dw.HaltError, match="lacks the hashed column 'ssn' and has 1 new column"):
        load(frame((1, KEY), names="id ssn2"), table, key="id")
    assert not found_in(everything_in(duck))

    load(frame((1,), names="id"), table, key="id", gone="ssn")
    load(frame((1, "East"), names="id ward"), table, key="id")
    assert "East" in table.to_arrow()["ward"].to_pylist()


def test_a_hash_is_never_taken_for_a_clear_value(duck):
    rows, table = frame(("a" * 64, f"{KEY}0"), names="id ssn"), duck.table("t")
    dw.load(rows, table, key="id", hashed=["id", "ssn"])
    assert dw.trace(table, "a" * 64).ok
    with pytest.raises(dw.HaltError, match="lacks the hashed column 'ssn' and has 1 new column"):
        dw.load(rows.rename_columns(["id", "number"]), table, key="id", hashed=["id", "ssn"])
    with pytest.raises(dw.ConfigError, match=r"dw\.reconcile"):
        dw.diff(rows, table)
    screen = {"type": "reference", "column": "ssn", "to": "t.ssn"}
    with pytest.raises(dw.ConfigError, match="Add it to hashed="):
        dw.load(rows, duck.table("u"), screens=[screen])
    duck.run("CREATE TABLE raw AS SELECT 'x' AS ssn")
    assert "is hashed" in dw.screen(duck.table("raw"), [screen]).outcomes[0].problem


# Sources, files and roles


@pytest.mark.parametrize("engine", ["duckdb", "sqlite", "postgresql", MARIADB, GENERIC])
def test_a_source_is_opened_read_only(new_db, engine):
    source = new_db(engine)
    source.run("CREATE TABLE t (id INTEGER)", "INSERT INTO t VALUES (1)")
    queries = ["DELETE FROM t RETURNING id", "SELECT 1; DELETE FROM t"]
    if engine not in ("sqlite", "generic"):
        source.run("CREATE SEQUENCE s")
        queries.append("SELECT nextval(s) AS n" if engine == "mariadb" else "SELECT nextval('s') AS n")
    before = Path(source.url.database).read_bytes() if engine in ("duckdb", "sqlite") else None
    for sql in queries:
        with pytest.raises(dw.Error):
            source.query(sql).to_arrow()
    if engine != "generic":  # which dwtools cannot ask to be read-only
        with source.dw.session() as session, pytest.raises(dw.EngineError, match=r"(?i)read.?only"):
            session.execute(sa.text("DELETE FROM t"))
    assert source.read("t") == [(1,)] == [tuple(source.query("SELECT id FROM t").to_arrow()[0].to_pylist())]
    assert before is None or before == Path(source.url.database).read_bytes()


def test_a_sqlite_source_whose_writer_was_killed_can_be_read(new_db):
    source = new_db("sqlite")
    source.run("CREATE TABLE t (v TEXT)", "INSERT INTO t VALUES ('kept')")
    with closing(sqlite3.connect(source.url.database)) as writer:
        writer.execute("PRAGMA cache_size = 1")
        writer.execute("UPDATE t SET v = hex(zeroblob(200000))")
        for ending in ("", "-journal"):
            shutil.copy(source.url.database + ending, "left.sqlite" + ending)
    assert dw.connect("left.sqlite").table("t").to_arrow()[0].to_pylist() == ["kept"]


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def test_reports_are_closed_to_others_unless_shared_with_a_group(write):
    result, umask = dw.diff(frame((1, 1)), frame((1, 1))), os.umask(0)
    try:
        old = write("old/logs/a.log", "")
        assert (mode(private_folder(Path("old"))), mode(old.parent), mode(old)) == (0o770, 0o770, 0o660)
        assert (mode(private_folder(Path("new"))), mode(result.to_html("new/a.html"))) == (0o700, 0o600)
        Path("new").chmod(0o2750)
        os.umask(0o077)
        assert (mode(private_folder(Path("new"))), mode(result.to_html("new/a.html"))) == (0o2750, 0o640)
    finally:
        os.umask(umask)


def test_access_is_what_real_logins_find(new_db):
    db, tag = new_db("postgresql"), uuid.uuid4().hex[:6]
    dw.load(people(1), db.table("people"), key="ssn", sensitive="ssn")
    options = {"owner": "", "reader": "", "clerk": "", "nobody": "", "outsider": "", "admin": "SUPERUSER"}
    options |= {"heir": "IN ROLE reader_@", "setter": "NOINHERIT IN ROLE owner_@", "deputy": "IN ROLE admin_@"}
    options |= {"auditor": "IN ROLE pg_read_all_data", "fixer": "IN ROLE pg_write_all_data"}
    script = [f"CREATE ROLE {name}_@ LOGIN PASSWORD 'pw' {more}" for name, more in options.items()]
    script += ["CREATE SCHEMA mart", "CREATE TABLE mart.t (age int)", "ALTER TABLE mart.t OWNER TO owner_@"]
    script += ["GRANT USAGE ON SCHEMA mart TO owner_@, reader_@", "GRANT SELECT ON people TO reader_@"]
    script += ["GRANT SELECT ON mart.t TO PUBLIC", "GRANT ALL ON mart.t TO outsider_@"]
    script += ["GRANT SELECT (age), UPDATE (age) ON people TO clerk_@"]
    db.run(*(statement.replace("@", tag) for statement in script))
    found = dw.access(db.dw)

    def can(connection, role, statement):
        try:
            with connection.begin() as transaction:
                connection.exec_driver_sql(f"SET LOCAL ROLE {role}; {statement}")
                transaction.rollback()
        except sa.exc.ProgrammingError:
            return False
        return True

    for role in (f"{name}_{tag}" for name in options):
        with sa.create_engine(db.url.set(username=role, password="pw"), poolclass=sa.NullPool).connect() as connection:
            for table in ("people", "mart.t"):
                for action, sql in (("read", f"SELECT age FROM {table}"), ("change", f"UPDATE {table} SET age = 1")):
                    really = any(can(connection, other, sql) for other in (role, f"owner_{tag}", f"admin_{tag}"))
                    assert (role in found.tables[table].roles(action)) == really, (role, table, action)
    assert found.ok
    assert (found.tables["people"].sensitive, found.tables["dw_suspended"].holds_values) == (("ssn",), True)
    assert found.tables["people"].ways("read")[f"clerk_{tag}"] == "grant of age"

    db.run("GRANT SELECT (age) ON people TO PUBLIC", "GRANT SELECT ON dw_loads TO PUBLIC")
    assert dw.access(db.dw).ok
    db.run("GRANT SELECT ON people, dw_suspended TO PUBLIC", "GRANT TRUNCATE ON dw_loads TO PUBLIC")
    found = dw.access(db.dw)
    assert len(found.problems) == 3
    assert found.tables["people"].ways("read")[f"deputy_{tag}"] == f"superuser, after SET ROLE admin_{tag}"
    ran = CliRunner().invoke(commands, ["access", db.spelled, "--html", "access.html"])
    assert (ran.exit_code, "Every role can read people (sensitive: ssn)" in ran.output) == (1, True)
    assert "holds source values" in Path("access.html").read_text()
    with pytest.raises(dw.ConfigError, match="not a PostgreSQL database"):
        dw.access(dw.connect("w.duckdb"))


@thorough
def test_access_follows_parents_and_views(new_db):
    db = new_db("postgresql")
    dw.load(people(1), db.table("people"), key="ssn", sensitive="ssn")
    db.run("CREATE TABLE parent (ssn text)", "ALTER TABLE people INHERIT parent")
    db.run("CREATE VIEW ages AS SELECT age FROM people", "CREATE VIEW renamed AS SELECT ssn AS s FROM people")
    db.run("CREATE VIEW nested AS SELECT s FROM renamed", "CREATE VIEW whole AS SELECT age, p::text FROM people p")
    db.run(
        "CREATE VIEW own WITH (security_invoker) AS SELECT ssn AS s FROM people", "GRANT SELECT ON ages, own TO PUBLIC"
    )
    assert dw.access(db.dw).ok
    for right, name in (("SELECT", "nested"), ("SELECT", "whole"), ("SELECT", "parent"), ("UPDATE", "parent")):
        db.run(f"GRANT {right} ON {name} TO PUBLIC")
        (problem,) = dw.access(db.dw).tables["people"].problems
        assert f"{name}. Revoke" in problem
        db.run(f"REVOKE {right} ON {name} FROM PUBLIC")


def test_a_correction_is_hashed_as_its_declared_type(duck, write):
    table, how = duck.table("t"), {"key": "id", "hashed": "born", "missing": "keep", "types": {"born": "date"}}
    dw.load(write("a.csv", "id,born\n1,31.01.1980\n2,soon\n"), table, **how)
    book = openpyxl.load_workbook(dw.export_held(table, "held.xlsx"))
    book.active["D2"] = "01.02.1975"
    book.save("held.xlsx")
    dw.load("a.csv", table, **how, corrected="held.xlsx")
    assert duck.read("t") == [(1, keyed("1980-01-31")), (2, keyed("1975-02-01"))]


def test_a_second_column_of_a_hashed_name_is_not_stored(duck, write):
    with pytest.raises(dw.HaltError, match="again, as 'SSN_2'"):
        dw.load(write("a.csv", f"id,ssn,SSN\n1,{KEY},{KEY}\n"), duck.table("t"), key="id", hashed="ssn")
    assert KEY not in everything_in(duck)
