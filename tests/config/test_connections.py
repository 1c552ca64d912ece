"""Connecting, keeping secrets, and staying out of others' way."""

import subprocess
import sys
import threading
import traceback

import duckdb
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import dwtools as dw
from tests.support import servers
from tests.support.helpers import counts, frame

pytestmark = pytest.mark.engines

PASSWORDS = st.text(
    st.characters(exclude_categories=["Cs"], exclude_characters="\0") | st.sampled_from("@:/?#%&$ {}'\"\\"), min_size=1
)


def told(error):
    return "".join(traceback.format_exception(error.value))


@settings(max_examples=100)
@given(password=PASSWORDS)
@example(password="p@ss/w:rd?#%41 ${X}&")
def test_a_password_may_hold_any_character(write, monkeypatch, password):
    write("params/connections.yml", "ehr: postgresql://etl:${PW}@${HOST}:${PORT}/ehr?sslpassword=${PW}")
    for name, value in {"PW": password, "HOST": "127.0.0.1", "PORT": "5"}.items():
        monkeypatch.setenv(name, value)
    url = dw.connect("ehr").address.url
    assert (url.username, url.password, url.host, url.port, url.database) == ("etl", password, "127.0.0.1", 5, "ehr")
    assert url.query == {"sslpassword": password}


@pytest.mark.parametrize("engine", ["postgresql", "mariadb"])
def test_an_odd_password_logs_in_and_a_new_one_is_not_a_new_source(new_db, duck, write, monkeypatch, engine):
    db = new_db(engine)
    user, password = db.url.database, "p@ss:/w?o#r%41d é€ \\ ${X}"
    db.run("CREATE TABLE s (id INT)", "INSERT INTO s VALUES (1)")
    dw.load(db.table("s"), duck.table("t"))
    if engine == "postgresql":
        db.run(f"CREATE USER {user} PASSWORD '{password}'", f"GRANT SELECT ON s TO {user}")
    else:
        db.run("SET NAMES utf8mb4", f"GRANT SELECT ON s TO {user}@'127.0.0.1' IDENTIFIED BY '{password}'")
    write("params/connections.yml", f"ehr: {engine}://{user}:${{PW}}@127.0.0.1:{db.url.port}/{db.url.database}")
    monkeypatch.setenv("PW", password)
    assert counts(dw.load(dw.connect("ehr").table("s"), duck.table("t"))) == {"unchanged": 1}


def test_an_at_sign_in_a_written_password_names_no_host():
    url = dw.connect("postgresql://etl:a@b@127.0.0.1/ehr?application_name=x@y").address.url
    assert (url.password, url.host, url.query) == ("a@b", "127.0.0.1", {"application_name": "x@y"})


@pytest.mark.parametrize(
    ("connections", "message"),
    [
        ("ehr: postgresql://etl:${NOT_SET}@127.0.0.1/ehr", r"\$\{NOT_SET\}.*not set"),
        ("ehr2: a.duckdb", "Did you mean 'ehr2'"),
        ("ehr: postgresql:/etl:canary-123@127.0.0.1/ehr", "neither a URL"),
        ("ehr: post gres://etl:canary-123@127.0.0.1/ehr", "neither a URL"),
        ("ehr: postgresql://etl:canary-123/ehr", "neither a URL"),
        ("ehr: host=127.0.0.1 password=canary-123", "neither a URL"),
        ("a: b\nehr: [postgresql://etl:canary-123@127.0.0.1", "line 2"),
        ("ehr: a.duckdb\nehr: postgresql://etl:canary-123@127.0.0.1", "line 2.*twice"),
        ("ehr: {password: canary-123}", "one URL"),
        ("ehr: nosuch://etl:canary-123@127.0.0.1/ehr", "driver"),
        ("ehr: 'sqlite://'", "needs a file"),
        ("ehr: missing.sqlite", "no database file"),
    ],
)
def test_a_faulty_connection_is_explained_without_its_password(write, connections, message):
    write("params/connections.yml", connections)
    with pytest.raises(dw.ConfigError, match=message) as error:
        dw.connect("ehr").table("s").count()
    assert "canary" not in told(error)


@pytest.mark.parametrize("engine", ["postgresql", "mariadb"])
def test_driver_errors_hold_no_password(new_db, duck, engine):
    url = new_db(engine).url
    for broken in (
        url.set(username=servers.PASSWORD),
        url.set(port=servers.free_port()),
        url.update_query_dict({"nonsense": servers.PASSWORD}),
    ):
        source = dw.connect(broken)
        with pytest.raises(dw.EngineError) as error:
            dw.load(source.table("s"), duck.table("t"))
        assert servers.PASSWORD not in told(error) + repr(source) + repr(source.address)
        assert ("Check the connection's user" in str(error.value)) == (broken.username != url.username)
    assert servers.PASSWORD not in str(duck.run("FROM dw_loads") + duck.run("FROM dw_error_events"))


@pytest.mark.parametrize("engine", ["duckdb", "postgresql"])
def test_driver_errors_hold_no_values_unattended(new_db, engine):
    db = new_db(engine)
    db.run("CREATE TABLE s (v TEXT)", "INSERT INTO s VALUES ('Ann Patient')")
    with pytest.raises(dw.EngineError) as error:
        db.query("SELECT CAST(v AS INT) AS n FROM s").to_arrow()
    assert "Ann" not in told(error)


def test_a_missing_driver_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pymysql", None)
    with pytest.raises(dw.ConfigError, match=r'pip install "dwtools\[mysql\]"'):
        dw.connect("mysql://etl@127.0.0.1:1/ehr").tables()


def test_a_notebook_finds_its_project(write, monkeypatch, tmp_path):
    write("params/connections.yml", "wh: wh.duckdb")
    monkeypatch.chdir(write("notebooks/a.ipynb", "").parent)
    dw.load(frame((1, "a")), dw.connect("wh").table("t"))
    assert dw.connect(tmp_path / "wh.duckdb").table("t").count() == 1


def test_a_missing_table_gets_a_suggestion(db):
    db.run("CREATE TABLE visits (id INT)")
    with pytest.raises(dw.ConfigError, match="Did you mean 'visits'"):
        db.table("vists").count()
    assert "does not exist yet" in db.table("vists")._repr_html_()
    assert ">id<br><small>integer" in db.table("VISITS")._repr_html_()


def test_idle_objects_hold_nothing_open(db):
    table = db.table("t")
    result = dw.load(frame((1, "a"), (1, "b")), table, key="id")
    kept = (table.to_arrow(), table._repr_html_(), result.suspense)
    if db.engine == "duckdb":
        subprocess.run(
            [sys.executable, "-c", "import duckdb, sys; duckdb.connect(sys.argv[1])", db.url.database], check=True
        )
    db.run("DROP TABLE t", "DROP TABLE dw_loads")
    assert kept[2].count() == 2


def test_a_busy_file_is_waited_for(duck):
    hold = "import duckdb, sys; c = duckdb.connect(sys.argv[1]); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", hold, duck.url.database], stdin=-1, stdout=-1) as holder:
        holder.stdout.readline()
        with pytest.raises(dw.EngineError, match="another connection has open"):
            dw.load(frame((1, "a")), dw.connect(duck.spelled, wait=0.1).table("t"))
        threading.Timer(0.3, holder.communicate, [b"\n"]).start()
        assert dw.load(frame((1, "a")), duck.table("t")).inserted == 1


def test_a_duckdb_file_may_be_open_in_the_same_process(duck):
    with duckdb.connect(duck.url.database) as own:
        own.execute("CREATE TABLE s AS SELECT 1 AS id")
        dw.load(duck.table("s"), duck.table("t"))
        assert own.execute("SELECT id FROM t").fetchall() == [(1,)]


def test_duckdb_downloads_no_extension(duck):
    duck.run("CREATE TABLE s (id INT)")
    assert duck.query("SELECT current_setting('autoinstall_known_extensions') AS on").to_arrow()["on"].to_pylist() == [
        False
    ]


def test_a_later_ledger_format_is_refused(duck):
    dw.load(frame((1, "a")), duck.table("t"))
    duck.run("UPDATE dw_ledger SET format = format + 1")
    with pytest.raises(dw.ConfigError, match="Upgrade dwtools"):
        dw.load(frame((1, "b")), duck.table("t"))
