"""Trino with Iceberg tables, on a real cluster. `make test-trino` runs these, and the shared suite."""

import itertools
import math
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

import dwtools as dw
from dwtools.core.errors import TransientError
from dwtools.dialects.trino.commits import Commits
from dwtools.dialects.trino.reading import TrinoReader
from tests.dialects.test_types import EXTREMES
from tests.support import cluster, servers
from tests.support.databases import TrinoDb, in_order, rows_of
from tests.support.helpers import counts, flag, frame, wait_for

pytestmark = pytest.mark.trino

HOW = {"key": "id", "missing": "delete"}
BEFORE, AFTER = [(1, "a"), (2, "b"), (3, "c")], [(1, "a"), (2, "B"), (4, "d")]


@pytest.fixture
def lake(new_trino):
    return new_trino()


def snapshots(db, table="t"):
    return db.value(f'SELECT count(*) FROM "{table}$snapshots"')


def leftovers(db):
    return [name for (name,) in db.run("SHOW TABLES") if name.startswith(("dw_scratch", "dw_intent"))]


def statuses(db):
    return [status for _, status in db.rows("SELECT load_id, status FROM dw_loads")]


def is_merge(sql, table="t"):
    return sql.startswith("MERGE") and sql.split()[2].endswith(f'."{table}"')


def running_merges(db):
    return db.run(
        "SELECT query_id FROM system.runtime.queries WHERE state = 'RUNNING' "
        f"""AND query LIKE '/* dwtools commit % MERGE INTO %"{db.url.database.split("/")[1]}"."t" %'"""
    )


class Death(BaseException):
    pass


@pytest.fixture
def dying(monkeypatch):
    """Within the block, the process seems to die just before the commit's first statement that meets a test."""

    @contextmanager
    def dying(test):
        send = Commits.send

        def dead(*_, **__):
            raise Death

        def sending(commits, sql):
            if test(sql):
                patch.setattr(TrinoReader, "cursor", dead)
            send(commits, sql)

        with monkeypatch.context() as patch, pytest.raises(Death):
            patch.setattr(Commits, "send", sending)
            yield

    return dying


# Values


def test_every_type_makes_the_round_trip(lake):
    odd = EXTREMES.append_column("odd", [[math.nan, math.inf, -math.inf, -0.0]])
    odd = odd.append_column("Hostile \"'; --", [["'); DROP TABLE t; --", "a\0b\\u0041 ?", ":x %(y)s /*", "\U0010ffff"]])
    assert counts(dw.load(odd, lake.table("Odd"), key="ID")) == {"inserted": 4}
    assert repr(lake.read("odd")) == repr(rows_of(_as_read(odd)))
    assert counts(dw.load(odd, lake.table("Odd"), key="ID")) == {"unchanged": 4}
    assert lake.table("ODD").to_arrow().column_names[-2] == "hostile \"'; --"


def _as_read(rows):
    local = dw.connect("local.duckdb").table("t")
    dw.load(rows, local, key="id")
    return local.to_arrow().drop_columns("dw_audit_key").sort_by("id")


def test_trinos_own_types_are_read_whole(lake, duck):
    cases = [
        ("TINYINT '-128'", -128),
        ("CAST('a\t' AS char(4))", "a\t"),
        ("UUID '12151fd2-7586-11e9-8f9e-2a86e4085a59'", "12151fd2-7586-11e9-8f9e-2a86e4085a59"),
        ("ARRAY[1.10, NULL]", "[1.10,null]"),
        ("""JSON '{"a": 1}'""", '{"a":1}'),
        ("TIMESTAMP '2025-10-26 02:30:00.5 +01:00'", datetime(2025, 10, 26, 1, 30, 0, 500000, tzinfo=UTC)),
        ("TIMESTAMP '2025-01-01 00:00:00.000001000'", datetime(2025, 1, 1, 0, 0, 0, 1)),
        ("current_timezone()", "UTC"),
    ]
    query = lake.query(f"SELECT {', '.join(sql for sql, _ in cases)}")
    assert rows_of(query.to_arrow()) == [tuple(value for _, value in cases)]
    unkept = """SELECT * FROM (VALUES
        (1, DATE '2025-01-01', TIMESTAMP '2025-01-01 00:00:00.000000000'),
        (2, DATE '10000-01-01', TIMESTAMP '2025-01-01 00:00:00.000000000'),
        (3, DATE '2025-01-01', TIMESTAMP '2025-01-01 00:00:00.000000001')) AS v(id, day, stamp)"""
    assert counts(dw.load(lake.query(unkept), duck.table("t"), key="id")) == {"inserted": 1, "suspended": 2}


def test_rows_and_values_longer_than_a_statement(lake):
    rows = [(0, "'👩" * 400_000), *((n, f"{n}'" * 30) for n in range(1, 12_000))]
    assert counts(dw.load(frame(*rows), lake.table("t"), **HOW)) == {"inserted": 12_000}
    assert lake.read("t") == rows
    assert (snapshots(lake), leftovers(lake)) == (1, [])


def test_a_wide_table_is_merged_or_left_as_it_was(lake):
    def wide(columns, value):
        return pa.table({"id": [1, value + 1]} | {f"c{n}": [n * value, None] for n in range(columns)})

    dw.load(wide(150, 1), lake.table("t"), **HOW)
    assert counts(dw.load(wide(150, 2), lake.table("t"), **HOW)) == {"inserted": 1, "updated": 1, "deleted": 1}
    assert lake.read("t") == rows_of(wide(150, 2))
    dw.load(wide(300, 1), lake.table("u"), **HOW)
    with pytest.raises(dw.EngineError, match="too many columns"):
        dw.load(wide(300, 2), lake.table("u"), **HOW)
    assert (lake.read("u"), statuses(lake)[-1], leftovers(lake)) == (rows_of(wide(300, 1)), "failed", [])


def test_a_table_that_is_written_again_to_widen_keeps_its_properties_or_refuses(lake):
    lake.run("CREATE TABLE t (id BIGINT, v BIGINT) COMMENT 'ours' WITH (partitioning = ARRAY['id'])")
    dw.load(frame((1, 2**63 - 1)), lake.table("t"), **HOW)
    dw.load(frame((2, Decimal("0.5"))), lake.table("t"), key="id", missing="keep")
    assert lake.read("t") == [(1, 2**63 - 1), (2, Decimal("0.5"))]
    assert all(part in lake.value("SHOW CREATE TABLE t") for part in ("COMMENT 'ours'", "partitioning = ARRAY['id']"))
    lake.run("COMMENT ON COLUMN t.id IS 'the key'")
    with pytest.raises(dw.EngineError, match=r"must widen.*would lose"):
        dw.load(frame((3, Decimal("0.25"))), lake.table("t"), key="id", missing="keep")
    assert lake.table("t").count() == 2


def test_errors_hold_no_value_and_no_password(lake):
    with pytest.raises(dw.EngineError, match="INVALID_CAST_ARGUMENT") as refused:
        lake.query("SELECT CAST(v AS integer) AS n FROM (VALUES 'secret-1') AS t(v)").to_arrow()
    assert "secret" not in str(refused.value)
    nowhere = lake.url.set(password=servers.PASSWORD, port=servers.free_port())
    with pytest.raises(TransientError) as lost:
        dw.connect(nowhere).tables()
    assert servers.PASSWORD not in str(lost.value)
    with pytest.raises(dw.ConfigError, match="needs a catalog and a schema"):
        dw.connect(lake.url.set(database="lake")).tables()
    with pytest.raises(dw.ConfigError, match="not an Iceberg catalog"):
        dw.load(frame((1, "a")), dw.connect(lake.url.set(database="system/runtime")).table("t"))


# Plans

PLAN = """warehouse: wh
tables:
  visits: {from: "ehr:visits", key: id, cursor: seen}
  dim_patient: {kind: scd, from: patients.csv, key: id, effective: since}
"""


def night():
    run = dw.start_run(dw.read_plan())
    run.load()
    return run.finish()


def test_a_plan_gives_the_same_tables_with_only_the_connection_changed(lake, duck, new_db, write):
    ehr = new_db("sqlite")
    ehr.run("CREATE TABLE visits (id INT, ward TEXT, seen DATE)")
    write("params/plan.yml", PLAN)
    nights = [
        ("(1, 'A', '2026-01-01'), (2, NULL, '2026-01-02'), (3, '', '2026-01-09')", "1,2026-01-01,Leeds\n"),
        ("(4, 'B', '2026-01-10')", "1,2026-01-05,York\n1,2026-01-03,Hull\n2,2026-01-05,Bath\n"),
    ]
    for visits, patients in nights:
        ehr.run("UPDATE visits SET ward = 'unstamped' WHERE id = 2", "DELETE FROM visits WHERE id = 1")
        ehr.run(f"INSERT INTO visits VALUES {visits}")
        write("patients.csv", f"id,since,town\n{patients}")
        verdicts = []
        for db in (duck, lake):
            write("params/connections.yml", f"wh: '{db.spelled}'\nehr: '{ehr.spelled}'")
            verdicts.append(night().verdict)
        assert verdicts[0] == verdicts[1]
        assert lake.read("visits") == ehr.read("visits")
        for sql in (
            "SELECT id, town, dw_key, dw_valid_from, dw_valid_to, dw_is_current FROM dim_patient",
            "SELECT load_id, table_name, load_mode, status, rows_inserted, rows_updated, rows_deleted FROM dw_loads",
        ):
            assert lake.rows(sql) == duck.rows(sql)
    assert (flag(lake), leftovers(lake)) == ("1", [])
    assert ("incremental",) in lake.rows("SELECT load_mode FROM dw_loads")


def test_a_source_is_not_written_to(new_trino, duck):
    source = new_trino(cluster.SOURCES)
    source.run("CREATE TABLE s AS SELECT 1 AS id")
    assert dw.load(source.table("s"), duck.table("t"), key="id").inserted == 1
    assert dw.reconcile(source.table("s"), duck.table("t")).ok
    assert (source.run("SHOW TABLES"), snapshots(source, "s")) == ([("s",)], 1)


# Crashes


def test_a_death_at_each_statement_of_a_commit(lake, dying):
    dw.load(frame(*BEFORE), lake.table("t"), **HOW)
    old, new, sent = BEFORE, AFTER, []
    for survived in itertools.count():
        sent.clear()

        def is_last(sql, survived=survived):
            if sent or (sql.startswith("CREATE TABLE") and "dw_intent" in sql):
                sent.append(sql)
            return len(sent) > survived

        had = snapshots(lake)
        with dying(is_last):
            dw.load(frame(*new), lake.table("t"), **HOW)
        is_in = any(map(is_merge, sent[:-1]))
        assert lake.read("t") == (new if is_in else old)
        assert statuses(lake)[-1] == ("loaded" if sent[-1].startswith("DROP") else "running")

        again = dw.load(frame(*new), lake.table("t"), **HOW)
        assert (again.unchanged, statuses(lake)[-2:]) == ((3, ["loaded"] * 2) if is_in else (1, ["killed", "loaded"]))
        assert (lake.read("t"), snapshots(lake) - had, leftovers(lake)) == (new, 1, [])
        assert lake.rows("SELECT load_id FROM dw_audit") == lake.rows(
            "SELECT load_id FROM dw_loads WHERE status = 'loaded'"
        )
        old, new = new, old
        if sent[-1].startswith("DROP"):
            break
    assert survived == 5  # the intent, the rows, the audit key, the watermark and the entry


def test_the_ledger_catches_up_once_although_its_mending_dies_too(lake, dying):
    rows = [(n, "x" * 100) for n in range(500)]  # enough for a scratch table
    with dying(lambda sql: "dw_audit" in sql.split()[2] and sql.startswith("INSERT")):
        dw.load(frame(*rows), lake.table("t"), cursor="id", key="id")
    assert (lake.read("t"), statuses(lake), len(leftovers(lake))) == (rows, ["running"], 2)
    assert not set(leftovers(lake)) & set(lake.dw.tables())
    lake.run("ALTER TABLE t EXECUTE optimize")
    for verb in ("UPDATE", "DROP"):  # of the load's entry, and of the intent
        with dying(lambda sql, verb=verb: sql.startswith(verb)):
            dw.load(frame((1, 1)), lake.table("other"))
    dw.load(frame((1, 1)), lake.table("other"))
    assert (statuses(lake), leftovers(lake), lake.read("t")) == (["loaded"] * 2, [], rows)
    assert lake.rows("SELECT table_name, watermark FROM dw_watermarks") == [("other", None), ("t", "499")]
    assert lake.rows("SELECT load_id FROM dw_audit") == [(1,), (2,)]


def test_an_edit_by_hand_is_not_taken_for_the_lost_commit(lake, dying):
    """It writes two rows, as the load would have."""
    dw.load(frame(*BEFORE), lake.table("t"), **HOW)
    with dying(is_merge):
        dw.load(frame(*AFTER), lake.table("t"), **HOW)
    lake.run("UPDATE t SET v = 'edited' WHERE id < 3")
    dw.load(frame(*AFTER), lake.table("t"), **HOW)
    assert (statuses(lake), lake.read("t")) == (["loaded", "killed", "loaded"], AFTER)


def test_a_commit_that_also_added_a_column_is_finished(lake, dying):
    dw.load(frame(*BEFORE), lake.table("t"), **HOW)
    rows = [(*row, math.inf if row[0] > 1 else None) for row in AFTER]
    with dying(lambda sql: "dw_audit" in sql.split()[2] and sql.startswith("INSERT")):
        dw.load(frame(*rows, names="id v w"), lake.table("t"), **HOW)
    assert counts(dw.load(frame(*rows, names="id v w"), lake.table("t"), **HOW)) == {"unchanged": 3}
    assert statuses(lake) == ["loaded"] * 3


def test_a_dimension_is_left_alone_if_its_facts_are_too_wide_to_follow(lake, monkeypatch):
    def snapshot(city, day):
        return dw.scd(frame((1, city)), lake.table("d"), key="id", as_of=day)

    snapshot("a", "2021-01-10")
    visits = frame((1, 1, datetime(2021, 1, 12)), (2, 1, datetime(2021, 1, 22)), names="visit id day")
    dw.fact(visits, lake.table("f"), key="visit", at="day", dimensions={"d_key": dw.Lookup("d", on="id")})
    with monkeypatch.context() as patch, pytest.raises(dw.EngineError, match="must also update f"):
        patch.setattr("dwtools.dialects.trino.commits._WIDEST", 3)
        snapshot("b", "2021-01-20")
    assert (lake.rows("SELECT v FROM d"), leftovers(lake)) == ([("a",)], [])
    snapshot("b", "2021-01-20")
    assert lake.rows("SELECT visit, v FROM f JOIN d ON dw_key = d_key") == [(1, "a"), (2, "b")]


def test_every_spelling_of_a_warehouse_has_the_same_locks(lake):
    shouted = dw.connect(lake.url.set(database=lake.url.database.upper()))
    with lake.dw.session() as session, session.lock("table t"), shouted.session() as other:
        assert other.is_locked("table t")


def test_an_error_that_a_query_raises_is_not_quoted(lake):
    with pytest.raises(dw.EngineError, match="GENERIC_USER_ERROR") as raised:
        lake.query("SELECT fail('bad patient ' || who) AS x FROM (VALUES 'Smithers', 'Smithers') t(who)").to_arrow()
    assert "Smithers" not in str(raised.value)


def test_another_machines_commit_is_finished_only_after_a_silence(lake, dying, monkeypatch):
    with dying(lambda sql: sql.startswith("UPDATE")):
        dw.load(frame(*BEFORE), lake.table("t"), **HOW)
    monkeypatch.setattr("socket.gethostname", lambda: "elsewhere")
    with pytest.raises(dw.EngineError, match="another run's commit"):
        dw.load(frame(*BEFORE), dw.connect(lake.url, wait=1).table("t"), **HOW)
    assert statuses(lake) == ["running"]
    monkeypatch.setattr("dwtools.dialects.trino.commits._QUIET_SECONDS", 1)
    assert dw.load(frame(*BEFORE), lake.table("t"), **HOW).unchanged == 3
    assert statuses(lake) == ["loaded"] * 2


def test_a_reply_that_is_lost_after_the_commit(lake, monkeypatch):
    dw.load(frame(*BEFORE), lake.table("t"), **HOW)
    send = Commits.send

    def losing(commits, sql):
        send(commits, sql)
        if is_merge(sql):
            raise TransientError("The reply was lost.")

    monkeypatch.setattr(Commits, "send", losing)
    assert dw.load(frame(*AFTER), lake.table("t"), **HOW).updated == 1
    assert (lake.read("t"), snapshots(lake), statuses(lake), leftovers(lake)) == (AFTER, 2, ["loaded"] * 2, [])


def test_a_merge_that_outlives_its_killed_process_is_waited_for(lake, write):
    dw.load(frame(*BEFORE), lake.table("t"), **HOW)
    write("t.csv", "id,v\n1,a\n2,B\n4,d\n")
    code = f"""if True:
        import os, time, trino.client, dwtools as dw
        fetch = trino.client.TrinoQuery.fetch
        def fetching(query):
            is_merge = query.query.split()[5:6] == ["MERGE"]
            if is_merge and "/executing/" in query._next_uri and not query._next_uri.endswith("/0"):
                os.kill(os.getpid(), 9)
            return fetch(query)
        trino.client.TrinoQuery.fetch = fetching
        dw.load("t.csv", dw.connect({lake.spelled!r}).table("t"), **{HOW})"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    assert counts(dw.load("t.csv", lake.table("t"), **HOW)) == {"unchanged": 3}
    assert (lake.read("t"), snapshots(lake), statuses(lake), leftovers(lake)) == (AFTER, 2, ["loaded"] * 3, [])


@pytest.fixture
def doomed_cluster(trino_cluster):
    """One whose worker may be killed, so its test runs last."""
    with nullcontext(trino_cluster) if trino_cluster.workers else cluster.started() as own:
        yield own


@pytest.mark.trino_short
def test_a_worker_is_killed_during_a_merge(doomed_cluster, monkeypatch):
    lake = TrinoDb(doomed_cluster.url.set(database=f"{cluster.WAREHOUSE}/doomed"), {})
    dw.load(frame(*BEFORE), lake.table("t"), **HOW)
    send = Commits.send

    def kill():
        wait_for(lambda: running_merges(lake))
        doomed_cluster.kill_worker()

    def sending(commits, sql):
        if is_merge(sql) and len(doomed_cluster.workers) == 2:
            doomed_cluster.workers[-1].send_signal(signal.SIGSTOP)  # so that the MERGE cannot end before it dies
            threading.Thread(target=kill).start()
        send(commits, sql)

    def retry():
        with suppress(TransientError):  # until the coordinator has given the worker up
            return dw.load(frame(*AFTER), lake.table("t"), **HOW)

    monkeypatch.setattr(Commits, "send", sending)
    with pytest.raises(TransientError):
        dw.load(frame(*AFTER), lake.table("t"), **HOW)
    assert counts(wait_for(retry, 120)) == {"inserted": 1, "updated": 1, "deleted": 1, "unchanged": 1}
    assert (in_order(lake.run("SELECT id, v FROM t")), snapshots(lake), leftovers(lake)) == (AFTER, 2, [])
    assert statuses(lake).count("loaded") == 2
