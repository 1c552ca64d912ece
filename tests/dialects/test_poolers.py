"""Through PgBouncer in transaction mode, which lends each transaction any of its server processes."""

from contextlib import ExitStack, closing

import psycopg
import pytest

import dwtools as dw
from dwtools.dialects.sql import Verbatim
from tests.support import servers
from tests.support.databases import Db
from tests.support.helpers import counts, frame, lacking, wait_for

pytestmark = [pytest.mark.engines, pytest.mark.thorough]

LEFT_BEHIND = """
    SELECT name || ' = ' || setting FROM pg_settings WHERE source = 'session' AND setting <> reset_val
    UNION ALL SELECT 'prepared ' || name FROM pg_prepared_statements
    UNION ALL SELECT 'temporary ' || relname FROM pg_class WHERE relnamespace = pg_my_temp_schema()
    UNION ALL SELECT 'a lock' FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()"""
HOLDERS = """SELECT pid FROM pg_locks JOIN pg_database d ON d.oid = database
    WHERE locktype = 'advisory' AND datname = current_database()"""


@pytest.fixture(scope="module")
def pooler(postgresql_server):
    try:
        with servers.pgbouncer(postgresql_server) as url:
            yield url
    except servers.MissingServerError as error:
        lacking(str(error))


@pytest.fixture
def direct(new_db):
    db = new_db("postgresql")
    db.run(
        "CREATE TABLE s (id int PRIMARY KEY, v text, at timestamptz, day date)",
        "INSERT INTO s SELECT n, 'a', '2025-03-01 10:00+00', '2025-02-01' FROM generate_series(1, 5) AS n",
    )
    return db


@pytest.fixture
def pooled(direct, pooler):
    return Db("postgresql", direct.url.set(port=pooler.port))


def assert_the_application_is_undisturbed(pooled, direct):
    """It takes all of the pool's processes at once, and finds each as the server made it."""
    processes = direct.value("SELECT count(*) - 1 FROM pg_stat_activity WHERE datname = current_database()")
    assert processes
    with ExitStack() as stack:
        for number in range(processes):
            url = pooled.url.set(drivername="postgresql").render_as_string(hide_password=False)
            application = stack.enter_context(closing(psycopg.connect(url)))
            assert application.execute(LEFT_BEHIND).fetchall() == []
            assert application.execute("SHOW timezone").fetchall() == [("Europe/Berlin",)]
            assert application.execute("INSERT INTO s (id) VALUES (%s)", [1000 + number]).rowcount == 1


@pytest.mark.parametrize("options", [{}, {"cursor": "at"}, {"split": 2}, {"capture": "audit"}, {"capture": "log"}])
def test_loads_leave_nothing_in_a_sources_pool(pooled, direct, duck, options):
    with pytest.raises(dw.EngineError, match="division by zero"):
        pooled.query("SELECT 1 / (id - 3) AS n FROM s").to_arrow()
    if options.get("capture") == "audit":
        dw.install_audit(pooled.table("s"))
    try:
        assert counts(dw.load(pooled.table("s"), duck.table("t"), **options)) == {"inserted": 5}
        direct.run("UPDATE s SET v = 'b', at = '2025-03-02 10:00+00' WHERE id = 2")
        assert dw.load(pooled.table("s"), duck.table("t"), **options).updated == 1
        assert duck.read("t") == direct.read("s")
        assert dw.diff(pooled.table("s"), duck.table("t"), key="id").unchanged == 5
    finally:
        direct.run(
            "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE database = current_database()"
        )
    assert_the_application_is_undisturbed(pooled, direct)


def test_a_source_is_still_only_read(pooled, direct):
    direct.run("CREATE SEQUENCE numbers")
    with pytest.raises(dw.EngineError, match="read-only"):
        pooled.query("SELECT nextval('numbers') AS n").to_arrow()
    with pytest.raises(dw.EngineError, match="read-only"):
        pooled.query("SELECT nextval('numbers') AS n").preview()


def test_a_snapshot_is_shared_through_the_pool(pooled, direct, duck):
    with pooled.dw.snapshot() as frozen:
        direct.run("DELETE FROM s WHERE id > 1")
        assert counts(dw.load(frozen.table("s"), duck.table("t"))) == {"inserted": 5}
        with frozen.session() as session, session.join() as joined:
            assert joined.scalar(Verbatim("SELECT count(*) FROM s")) == 5
    assert_the_application_is_undisturbed(pooled, direct)


def test_nights_with_the_source_and_the_warehouse_behind_the_pool(pooled, direct, new_db, write):
    warehouse = Db("postgresql", new_db("postgresql").url.set(port=pooled.url.port))
    write("params/connections.yml", f"ehr: '{pooled.spelled}'\nwh: '{warehouse.spelled}'")
    tables = "  t: {from: 'ehr:s'}\n  h: {kind: scd, from: 'ehr:s', key: id}\n"
    write("params/plan.yml", f"warehouse: wh\nworkers: 2\nsnapshot: [ehr]\ntables:\n{tables}")
    for change in ("SELECT 1", "UPDATE s SET v = 'b' WHERE id = 2; DELETE FROM s WHERE id = 3"):
        direct.run(change)
        run = dw.start_run(dw.read_plan())
        run.load()
        assert run.finish().ok
        assert warehouse.read("t") == direct.read("s")
    assert warehouse.table("h").count() == 6
    assert_the_application_is_undisturbed(pooled, direct)


def test_a_lock_excludes_sessions_on_both_sides_of_the_pool(pooled, direct):
    for holding, asking in ((pooled, pooled), (pooled, direct), (direct, pooled)):
        impatient = dw.connect(asking.spelled, wait=0)
        with holding.dw.session(write=True) as holder, holder.lock("table t"):
            with holder.lock("the ledger"), impatient.session() as other:
                assert other.is_locked("the ledger")
            with pytest.raises(dw.EngineError, match=r"Waited 0 seconds for table t .* another run is using"):
                dw.load(frame((1, "a")), impatient.table("t"))
            assert dw.load(frame((1, "a")), impatient.table("other")).ok
    assert_the_application_is_undisturbed(pooled, direct)


def test_a_lock_outlasts_an_earlier_one_that_is_released_first(pooled, direct):
    with pooled.dw.session(write=True) as holder, direct.dw.session() as other:
        with ExitStack() as first, ExitStack() as second:
            first.enter_context(holder.lock("first"))
            second.enter_context(holder.lock("second"))
            first.close()
            assert other.is_locked("second")
        assert direct.rows(HOLDERS) == []


def test_a_session_that_has_lost_its_lock_commits_nothing(pooled, direct):
    with pooled.dw.session(write=True) as session, session.lock("table s"):
        with pytest.raises(dw.TransientError), session.transaction():
            session.execute(Verbatim("DELETE FROM s"))
            direct.run(f"SELECT pg_terminate_backend({direct.value(HOLDERS)})")
            wait_for(lambda: not direct.rows(HOLDERS))
        assert direct.value("SELECT count(*) FROM s") == 5
