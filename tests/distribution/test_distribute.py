"""Datasets go to workspaces, and no row goes to another client."""

import json
import os
import random
import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import datetime
from pathlib import Path

import duckdb
import numpy as np
import pytest

import dwtools as dw
from dwtools.config.yaml_file import read_yaml
from dwtools.core import journal
from dwtools.dialects import Range, Workspace
from dwtools.runner.notebook_verdict import judge
from dwtools.verdict.summary import RunSummary
from tests.support.databases import Db
from tests.support.helpers import ROOT, frame

COLUMNS = "cp__id INTEGER, x__client_id VARCHAR(20), a__note VARCHAR(20), x__timestamp INTEGER, x__deleted INTEGER"


def visits(db, *rows, name="out_visits"):
    """Each row is an id, a client and, if need be, a note, a timestamp and a flag."""
    whole = [(*row, *("x", 1, 0)[len(row) - 2 :]) for row in rows]
    values = ", ".join(f"({', '.join('NULL' if v is None else repr(v) for v in row)})" for row in whole)
    db.run(f"DROP TABLE IF EXISTS {name}", f"CREATE TABLE {name} ({COLUMNS})", f"INSERT INTO {name} VALUES {values}")


def ids(db, table):
    return [id for (id,) in db.rows(f"SELECT cp__id FROM {table}")]


def everything(db):
    """All that a workspace's database holds, its ledger included."""
    return repr([db.run(f"SELECT * FROM {name}") for name in db.dw.tables()])


def test_each_engine_as_warehouse_and_as_workspace(db, new_db):
    own, other = new_db(db.engine), new_db("duckdb")
    others = [(4, "A", "theirs", 987654321), (5, "a ", "theirs", 987654), (6, None, "theirs", 987654)]
    visits(db, (1, "a"), (2, "a"), (3, "a"), (7, "a"), (1, "b", "theirs"), (7, None), *others)
    places = {own.spelled: "a", other.dw: "b"}
    first = dw.distribute(db.dw, places)
    assert (first.datasets["out_visits"].no_client, first.datasets["out_visits"].no_workspace) == (2, 2)
    assert [(d.load.mode, d.load.inserted) for d in first.deliveries] == [("full", 4), ("full", 1)]

    # A late row with an equal timestamp, a flagged one, a silent edit and a silent move.
    visits(db, (1, "a", "new", 0), (2, "a", "x", 2, 1), (3, "b"), (7, "a"), (8, "a"), (1, "b", "theirs"), *others)
    second = dw.distribute(db.dw, places, unserved=["A", "a ", None])
    delivery = second.deliveries[0]
    assert (second.ok, delivery.load.mode, delivery.withdrawn, delivery.repaired) == (True, "incremental", 1, 1)
    assert own.rows("SELECT cp__id, a__note FROM out_visits") == [(1, "new"), (7, "x"), (8, "x")]
    assert (ids(other, "out_visits"), first.notes, second.notes) == ([1, 3], (), ())
    assert db.rows("SELECT client_id, state FROM dw_shared_keys") == [("a", "live"), ("b", "live")]
    assert "theirs" not in (held := everything(own))
    assert "987654321" not in held
    status = dw.distribution_status(db.dw, places)
    assert [(s.mode, s.last_timestamp, s.rows) for s in status.standings] == [("upsert", "2", 3), ("upsert", "1", 2)]
    assert "canary" not in json.dumps([second.to_dict(), status.to_dict()]) + second._repr_html_() + held


@pytest.mark.parametrize("id, expected", [(7, [1]), ("007", [2])])
def test_ids_are_compared_as_text(new_db, duck, id, expected):
    loose = new_db("sqlite")
    loose.run(
        "CREATE TABLE out_t (cp__id INTEGER, x__client_id)", "INSERT INTO out_t VALUES (1, 7), (2, '007'), (3, 70)"
    )
    dw.distribute(loose.dw, {duck.dw: id}, unserved=True)
    assert duck.rows("SELECT cp__id, x__client_id::VARCHAR FROM out_t") == [(*expected, str(id))]


@pytest.mark.thorough
def test_a_collation_or_a_scale_does_not_decide(duck):
    duck.run(
        "CREATE TABLE out_a (cp__id INT, x__client_id TEXT COLLATE NOCASE)",
        "INSERT INTO out_a VALUES (1, 'e7'), (2, 'E7')",
    )
    duck.run("CREATE TABLE out_b (cp__id INT, x__client_id DECIMAL(9,2))", "INSERT INTO out_b VALUES (1, 7), (2, 7.5)")
    result = dw.distribute(duck.dw, {"e.": "e7", "n.": 7, "z.": "007"})
    assert [ids(duck, t) for t in ("e.out_a", "e.out_b", "n.out_b", "z.out_b")] == [[1], [], [1], []]
    assert "No row has the client id of z." in result.notes[0]


@pytest.mark.thorough
def test_a_move_passes_the_guard_and_a_shared_key_does_not(duck):
    twins = [(i, "b") for i in range(1, 4)]
    visits(duck, *((i, "a") for i in range(1, 7)), *twins)
    dw.distribute(duck.dw, {"a.": "a"})
    visits(duck, (4, "b", "edited"), (5, None), (6, "c"), *twins)  # and a's own 1 to 3 are deleted
    tried = dw.distribute(duck.dw, {"a.": "a"}, dry_run=True)
    assert (tried["a.", "out_visits"].withdrawn, tried.ok, len(ids(duck, "a.out_visits"))) == (3, False, 6)
    for withdrawn in (3, 0):
        result = dw.distribute(duck.dw, {"a.": "a"})
        assert (result.failed, result["a.", "out_visits"].withdrawn) == (["a."], withdrawn)
        assert "would delete 3 of its 3 rows" in result.failures[0]
        assert ids(duck, "a.out_visits") == [1, 2, 3]
    with pytest.raises(dw.DataError, match=r"a\. failed"):
        result.check()
    assert dw.distribution_status(duck.dw, {"a.": "a"}).standings[0].status == "halted"
    assert dw.distribute(duck.dw, {"a.": "a"}, max_delete=1.0).total("deleted") == 3


@pytest.mark.thorough
def test_a_workspace_that_was_away_still_tells_a_move_from_a_delete(duck):
    visits(duck, (1, "a"), (2, "a"), (3, "a"), (1, "b"), (2, "b"), (3, None))
    dw.distribute(duck.dw, {"a.": "a"})
    visits(duck, (1, "b"), (2, "b"), (2, "c"), (3, None), (3, None))
    dw.distribute(duck.dw, {"b.duckdb": "b"})
    result = dw.distribute(duck.dw, {"a.": "a"})
    assert (result.ok, ids(duck, "a.out_visits")) == (False, [1])


@pytest.mark.thorough
@pytest.mark.parametrize("how", [{"verify": False}, {"interval": {"out_visits": (5, 9)}}])
def test_a_partial_read(duck, monkeypatch, how):
    visits(duck, (1, "a"), (2, "a"), (3, "a"), (4, "a", "x", 5))
    dw.distribute(duck.dw, {"a.": "a"})
    visits(duck, (1, "b"), (2, "a", "silent"), (4, "a", "x", 5), (5, "a", "late", 5))
    reads, stage = [], Workspace.stage

    def spy(self, workspace, relation, columns, wanted=None):
        reads.extend([(len(columns), isinstance(wanted, Range))] * (str(relation) == "out_visits"))
        return stage(self, workspace, relation, columns, wanted)

    monkeypatch.setattr(Workspace, "stage", spy)
    delivery = dw.distribute(duck.dw, {"a.": "a"}, **how)["a.", "out_visits"]
    assert reads == [(5, True), (3, False)]  # the news, and every key
    assert duck.rows("SELECT cp__id, a__note FROM a.out_visits") == [(2, "x"), (3, "x"), (4, "x"), (5, "late")]
    assert (delivery.withdrawn, "deleted" in delivery.unchecked) == (1, True)
    reads.clear()
    result = dw.distribute(duck.dw, {"a.": "a", "b.": "b"})
    assert (reads, result.total("repaired"), result.told("unchecked")) == ([(5, False)], 2, {})


@pytest.mark.thorough
def test_a_partial_read_widens_when_it_must(duck):
    visits(duck, (1, "a"), (2, "a", "x", 50))
    dw.distribute(duck.dw, {"a.": "a"})
    duck.run("DELETE FROM a.out_visits WHERE cp__id = 1")
    assert dw.distribute(duck.dw, {"a.": "a"}, verify=False).total("repaired") == 1
    duck.run("ALTER TABLE out_visits ADD COLUMN f__fee INT DEFAULT 9")
    result = dw.distribute(duck.dw, {"a.": "a"}, verify=False)
    assert (result.deliveries[0].load.mode, duck.rows("SELECT f__fee FROM a.out_visits")) == ("full", [(9,), (9,)])
    assert result.datasets["out_visits"].model["measures"] == ("f__fee",)
    assert dw.distribute(duck.dw, {"a.": "a"}, full="OUT_VISITS").deliveries[0].load.mode == "full"


def test_datasets_without_a_client_column(duck):
    duck.run(
        "CREATE VIEW out_codes AS SELECT 1 AS cp__id", "CREATE VIEW out_t AS SELECT 1 AS cp__id, 'a' AS x__client_id"
    )
    alone = dw.distribute(duck.dw, {"a.": "a", "open.": None})
    assert [(d.workspace, d.dataset) for d in alone.deliveries] == [("a.", "out_codes"), ("a.", "out_t")]

    duck.run("CREATE VIEW out_u AS SELECT 1 AS cp__id, 'b' AS x__client_id")  # a client without a workspace
    assert "several clients" in dw.distribute(duck.dw, {"a.": "a"}, datasets="out_codes").failures[0]
    shared = dw.distribute(duck.dw, ["open."], shared=["out_codes", "out_u"])
    assert (duck.dw.tables("open"), shared.refused, shared.ok) == (["out_codes"], ["out_u"], False)

    duck.run("DROP VIEW out_u", "CREATE OR REPLACE VIEW out_t AS SELECT 2 AS cp__id")
    assert "has lost its column" in dw.distribute(duck.dw, {"a.": "a"}, datasets="out_t").failures[0]
    duck.run("CREATE OR REPLACE VIEW out_codes AS SELECT 1 AS cp__id, 'a' AS x__client_id")
    dw.distribute(duck.dw, ["open."], datasets="out_codes")
    assert (ids(duck, "a.out_t"), ids(duck, "open.out_codes")) == ([1], [])


@pytest.mark.thorough
def test_without_a_key_or_a_timestamp(duck):
    duck.run(
        "CREATE SCHEMA output",
        "CREATE TABLE output.t AS FROM (VALUES ('a', 1), ('a', 1), ('a', 2)) v(x__client_id, f__n)",
    )
    duck.run("CREATE VIEW output.broken AS SELECT 'a' AS x__client_id, 1 AS x__deleted")
    places = {"a.": "a", "b.": {"client": "b", "datasets": "t"}}
    result = dw.distribute(duck.dw, places, prefix="output.")
    assert (result.refused, result.datasets["t"].mode, result.total("inserted")) == (["broken"], "rewrite", 3)
    duck.run("UPDATE output.t SET x__client_id = 'b'")
    assert dw.distribute(duck.dw, places, prefix="output.").failed == []
    assert (duck.read("a.t"), duck.read("b.t")) == ([], [("b", 1), ("b", 1), ("b", 2)])


def test_a_rewrite_without_a_key_is_guarded_only_as_it_shrinks(duck):
    duck.run("CREATE TABLE out_t AS SELECT 'a' AS x__client_id, range AS f__n FROM range(20)")
    dw.distribute(duck.dw, {"a.": "a"})
    duck.run("UPDATE out_t SET f__n = f__n + 100")
    assert dw.distribute(duck.dw, {"a.": "a"}).ok
    duck.run("DELETE FROM out_t WHERE f__n > 108", "UPDATE out_t SET f__n = 0")
    assert "would delete 11 of its 20 rows" in dw.distribute(duck.dw, {"a.": "a"}).failures[0]
    assert duck.read("a.out_t") == [("a", n) for n in range(100, 120)]


@pytest.mark.thorough
def test_a_dataset_changes_shape(duck):
    def deliver(columns, **options):
        given = f"SELECT 1 AS x__client_id, range AS x__timestamp, {columns} FROM range(20)"
        duck.run(f"CREATE OR REPLACE VIEW out_t AS {given}")
        result = dw.distribute(duck.dw, {"a.": np.int64(1)}, **options)
        assert result.ok
        return result

    deliver("range AS cp__id, 7 AS a__code, 'private' AS a__gone")
    duck.run("ALTER TABLE a.out_t ADD COLUMN own INT DEFAULT 5")
    result = deliver("range AS cp__id, '007' AS a__code", verify=False)
    assert duck.rows("SELECT DISTINCT a__code, a__gone, own FROM a.out_t") == [("007", None, 5)]
    assert "Column 'a__gone' is no longer in the dataset, and is set to NULL." in result.told("notes")
    assert result.deliveries[0].unchecked == "Columns that the dataset lacks: own."
    deliver("-range AS cp__other", datasets="OUT_T", interval=(1, 2))
    assert duck.rows("SELECT cp__other, cp__id, a__code FROM a.out_t") == [(n, None, None) for n in range(-19, 1)]


def test_an_unreadable_dataset_fails_alone_and_a_prefix_hides_no_sensitive_name(duck, new_db):
    dw.load(frame(("canary", "a"), names="ssn x__client_id"), duck.table("t"), sensitive="ssn")
    duck.run(
        "CREATE VIEW out_bad AS SELECT x__client_id, ssn::INT AS f__n FROM t",
        "CREATE VIEW out_good AS SELECT x__client_id, ssn AS cp__ssn, 'nan'::DOUBLE AS f__n FROM t",
    )
    result = dw.distribute(duck.dw, {new_db("sqlite").dw: "a"})
    assert (result.refused, result.total("held")) == (["out_bad"], 1)
    assert result.failures[0].startswith("out_bad could not be read.")
    assert "canary" not in json.dumps(result.to_dict()) + result._repr_html_()


def test_a_changed_client_id(duck, new_db, write):
    own = new_db("sqlite")
    duck.run("CREATE TABLE out_t (cp__id INT, x__client_id TEXT, f DOUBLE)")
    duck.run("INSERT INTO out_t VALUES (1, 'old', 1), (2, 'old', 'nan'), (1, 'new', 2)")
    duck.run("CREATE VIEW out_u AS FROM out_t", "CREATE VIEW out_codes AS SELECT 1 AS cp__id")
    write("params/connections.yml", f"one: {own.url.database}\ntwo: {own.url.database}")
    assert dw.distribute(duck.dw, {"one": "old"}, shared="out_codes").total("held") == 2
    refused = dw.distribute(duck.dw, {"two": "new"}, datasets="out_t")
    assert ("for another client" in refused.failures[0], own.read("out_t")) == (True, [(1, "old", 1)])
    assert dw.distribute(duck.dw, {"one": "new"}, datasets="out_t").total("withdrawn") == 2
    assert [own.read(name) for name in ("out_t", "out_u", "out_codes")] == [[(1, "new", 2)], [], [(1,)]]
    assert not any(spelled in everything(own) for spelled in ("'old'", '"old"'))


@pytest.mark.thorough
def test_a_held_row_leaves_with_its_client(duck, new_db):
    own = new_db("sqlite")
    duck.run("CREATE TABLE out_t (cp__id INT, x__client_id TEXT, f DOUBLE, a__note TEXT, x__timestamp INT)")
    duck.run("INSERT INTO out_t VALUES (1, 'a', 1, '', 9), (2, 'a', 'nan', 'moves', 1), (3, 'a', 'nan', 'stays', 1)")
    assert not dw.distribute(duck.dw, {own.dw: "a"}).ok
    duck.run("UPDATE out_t SET x__client_id = 'b' WHERE cp__id = 2")
    dw.distribute(duck.dw, {own.dw: "a"}, interval={"out_t": (8, 10)})
    assert ("moves" in everything(own), "stays" in everything(own)) == (False, True)
    duck.run("DELETE FROM out_t WHERE cp__id = 3")
    assert dw.distribute(duck.dw, {own.dw: "a"}, verify=False, unserved="b").ok
    assert "stays" not in everything(own)


@pytest.mark.parametrize(
    "workspaces, options, message",
    [
        ({"a.duckdb": 1, "./a.duckdb": 2}, {}, "are one place"),
        ({"a.": 1, "home:A.": 2}, {}, "are one place"),
        ({"a.duckdb": 1, "a.duckdb:b.": 2}, {}, "is inside a.duckdb"),
        ({"main.": 1}, {}, "keeps its datasets"),
        ({"a.": 1.5}, {}, "text or an integer"),
        ({"a.": {"clients": 1}}, {}, "Did you mean 'client'"),
        ({}, {}, "Name the workspaces"),
        ({"postgresql:/etl:canary@host/db": 1}, {}, "URL cannot be read"),
        ({"a.": 1}, {"shared": "out_visit"}, "Did you mean 'out_visits'"),
        ({"a.": 1}, {"prefix": "x_"}, "no table or view"),
        ({"a.": 1}, {"interval": {"out_visits": (2, 1)}}, "start should come before"),
        ({"a.": 1}, {"full": "out_visits", "interval": {"out_visits": (1, 2)}}, "exclude each other"),
    ],
)
def test_refusals(write, workspaces, options, message):
    with closing(sqlite3.connect("home.sqlite")) as home:
        home.execute("CREATE TABLE out_visits (cp__id INTEGER, x__client_id INTEGER)")
    write("params/connections.yml", "home: home.sqlite")
    with pytest.raises(dw.ConfigError, match=message) as refusal:
        dw.distribute("home", workspaces, **options)
    assert "canary" not in str(refusal.value)
    assert (dw.connect("home").tables(), Path("a.duckdb").exists()) == (["out_visits"], False)


@pytest.mark.thorough
@pytest.mark.parametrize("engine", ["postgresql", "mariadb"])
def test_one_server_under_two_names(new_db, engine):
    home, own = new_db(engine), new_db(engine)
    visits(home, (1, "a"), (2, "b"))

    def alias(db):
        url = db.url.set(host={"localhost": "127.0.0.1", "127.0.0.1": "localhost"}[db.url.host])
        return Db(engine, url).dw

    with pytest.raises(dw.ConfigError, match="are one place"):
        dw.distribute(home.dw, {own.dw: "a", alias(own): "b"})
    with pytest.raises(dw.ConfigError, match="keeps its datasets"):
        dw.distribute(home.dw, {alias(home): "a"}, adopt=True)
    schema = f"{own.url.database}."
    if engine == "mariadb":
        with pytest.raises(dw.ConfigError, match="are one place"):
            dw.distribute(home.dw, {own.dw: "a", schema: "b"})
    for _ in range(2):
        assert dw.distribute(home.dw, {schema: "b"}, unserved=["a"]).ok
    assert ids(home, f"{schema}out_visits") == [2]


def test_failing_workspaces_hold_back_no_other(duck, write):
    visits(duck, (1, "a"))
    write("damaged.duckdb", "not a database")
    duckdb.connect("busy.duckdb").close()
    places = dict.fromkeys(
        ["busy.duckdb", "damaged.duckdb", "unnamed", "no/folder.sqlite", "s.sqlite:x.", "good.duckdb"], "a"
    )
    with closing(duckdb.connect("busy.duckdb", read_only=True)):
        result = dw.distribute(duck.dw, places, wait=0)
    assert (result.failed, result["good.duckdb", "out_visits"].load.inserted) == (list(places)[:5], 1)
    assert "another connection has open" in result["busy.duckdb", "out_visits"].problem
    assert "cannot have schemas" in result.failures[-1]


@pytest.mark.thorough
def test_a_busy_workspace_is_served_last(duck):
    visits(duck, (1, "a"))
    code = "import duckdb, os, time\nc = duckdb.connect('busy.duckdb'); print(flush=True)\n"
    code += "for _ in range(600): os.path.exists('good.duckdb') or time.sleep(0.05)"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        result = dw.distribute(duck.dw, {"busy.duckdb": "a", "good.duckdb": "a"}, wait=20)
    assert (result.ok, result.total("inserted")) == (True, 2)


def test_the_log_masks_and_other_writers(duck, new_db):
    rows = frame((1, "a", 123456), (2, "b", 1), names="cp__id x__client_id x__timestamp")
    dw.load(rows, duck.table("out_t"), sensitive="x__timestamp")
    result, status = (call(duck.dw, {"a.": "a"}) for call in (dw.distribute, dw.distribution_status))
    shown = [json.dumps(each.to_dict() | {"seconds": 0}) + each._repr_html_() for each in (result, status)]
    assert not any(spelled in text for text in shown for spelled in ('"123456"', ": 123456", ">123456"))
    details = [json.loads(text) for (text,) in duck.run("SELECT detail FROM dw_log WHERE action = 'export'")]
    assert details == [{"stage": "begun", "workspaces": ["a."]}, {"stage": "ended", "rows": {"a.": 1}}]
    assert dw.trail(duck.dw).ok

    with pytest.raises(dw.ConfigError, match=r"delivered by dw\.distribute"):
        dw.reconcile(duck.table("out_t"), duck.table("a.out_t"), repair=True, adopt=True)
    with pytest.raises(dw.ConfigError, match=r"loaded by dw\.distribute"):
        dw.load(duck.table("out_t"), duck.table("a.out_t"))
    other = new_db("duckdb")
    visits(other, (1, "b"), name="out_t")
    assert "another warehouse" in dw.distribute(other.dw, {f"{duck.url.database}:a.": "a"}).failures[0]
    assert ids(duck, "a.out_t") == [1]


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(int(os.environ.get("EXAMPLES", 1))))
def test_against_a_naive_model(duck, seed):
    """A workspace equals its client's rows or, if it halted, has at least lost those that moved."""
    pick, clients = random.Random(seed), ["a", "A", None, "other"]
    rows = {(id, client): ("x", 0, 0) for id in range(6) for client in pick.sample(clients, pick.randint(1, 2))}
    places, before = {"one.": "a", "two.": "A"}, {"a": set(), "A": set()}
    for night in range(1, 5):
        moved, touched = set(), set()
        for id, client in pick.sample(list(rows), min(5, len(rows))) if night > 1 else ():
            if id in touched:
                continue
            touched.add(id)
            stamp, was = pick.choice([night, night - 1, rows[id, client][1]]), rows.pop((id, client))
            action, heir = pick.choice(["edit", "flag", "delete", "move", "move"]), pick.choice(clients)
            if action == "move" and heir != client and (id, heir) not in rows:
                rows[id, heir] = (f"moved {night}", stamp, was[2])
                moved |= set() if was[2] else {(id, client)}
            elif action != "delete":
                rows[id, client] = (f"night {night}", stamp, int(action == "flag"))
        rows[10 + night, pick.choice(clients)] = ("new", pick.randint(0, night), 0)
        visits(duck, *((*key, *values) for key, values in rows.items()))
        result = dw.distribute(duck.dw, places, max_delete=pick.choice([0, 1]))
        for place, client in places.items():
            stored = set(duck.read(f"{place}out_visits"))
            left = {row for row in before[client] if row[:2] not in moved}
            wanted = {(*key, *values) for key, values in rows.items() if key[1] == client and not values[2]}
            assert stored == (left if place in result.failed else wanted)
            assert result[place, "out_visits"].withdrawn == len(before[client] - left)
            before[client] = stored


@pytest.mark.thorough
def test_the_verdict_on_a_hundred_workspaces(write, monkeypatch):
    """The repository's example, and 98 workspaces that are not there. The demo runs the notebook itself."""
    write("params/connections.yml", (ROOT / "params/connections.yml").read_text())
    dw.load(ROOT / "params/example/invoices.csv", dw.connect("warehouse").table("invoices"))
    given = read_yaml(ROOT / "params/distribute.yml")
    given["workspaces"] |= {f"lost/{n}.duckdb": n for n in range(98)}
    monkeypatch.setenv(journal.VARIABLE, str(record := write("run.jsonl", "")))
    dw.distribute(**given).check()
    summary = judge(RunSummary("run", datetime(2026, 3, 2), 0, ()), journal.read(record))
    assert (summary.exit_status, summary.tables, len(summary.failures)) == (2, (), 1)
    assert summary.verdict.startswith("1 dataset to 2 of 100 workspaces: 6 inserted")
    assert "and 93 more: lost/0.duckdb" in summary.to_html("page.html").read_text()
