"""Which tests run, and the fixtures that they share."""

import gc
import os
import signal
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import wraps
from pathlib import Path

import duckdb
import pytest
import sqlalchemy as sa
from hypothesis import is_hypothesis_test, settings

from tests.support import cluster, file_servers, servers
from tests.support.databases import (
    ENGINES,
    GENERIC,
    MARIADB,
    SQLITE,
    TRINO,
    Db,
    TrinoDb,
    unique_name,
)
from tests.support.helpers import IS_CI, ROOT, lacking

FEW_EXAMPLES = 3
# The folders whose tests are about rows, and not about files, locks or processes.
ABOUT_ROWS = {
    *("capture", "diffing", "dimensions", "facts", "loading", "mapping", "matching", "plans", "quality", "reconciling"),
    *("places", "tables", "terminology"),
}
# The folders whose tests depend on DuckDB's threads, memory or temporary files.
ABOUT_DUCKDB = {"core", "dialects", "hashing"}


def pytest_collection_modifyitems(config, items):
    is_thorough = IS_CI or "thorough" in config.option.markexpr

    def runs(item):
        if item.get_closest_marker("trino") or item.get_closest_marker("trino_short"):
            return "trino" in config.option.markexpr
        params = item.callspec.params if hasattr(item, "callspec") else {}
        if params.get("db") == "postgresql" and not item.get_closest_marker("engines"):
            return is_thorough
        return is_thorough or not item.get_closest_marker("thorough")

    config.hook.pytest_deselected(items=[item for item in items if not runs(item)])
    items[:] = sorted(filter(runs, items), key=_turn)


def _turn(item):
    """The longest tests go first, so that no worker is left waiting for one. Those that end a cluster go last."""
    if "doomed_cluster" in getattr(item, "fixturenames", ()):
        return 2
    params = item.callspec.params if hasattr(item, "callspec") else {}
    is_long = params.get("db", params.get("main_db")) == "duckdb" and is_hypothesis_test(item.obj)
    return 0 if is_long else 1


def pytest_runtest_setup(item):
    """A property that loads tables tries all its examples on DuckDB in CI, where the algorithms run for every engine.

    Elsewhere it tries its explicit examples, which take each branch, and a few more.
    """
    params = item.callspec.params if hasattr(item, "callspec") else {}
    engine = params.get("db", params.get("main_db"))
    if engine and is_hypothesis_test(item.obj) and "EXAMPLES" not in os.environ:
        count = settings().max_examples if IS_CI and engine == "duckdb" else FEW_EXAMPLES
        # Hypothesis has no public way to vary settings by parameter.
        own = item.obj._hypothesis_internal_use_settings
        item.obj._hypothesis_internal_use_settings = settings(own, max_examples=count)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Each example on DuckDB gets an empty file that stays open, which spares every load the opening and closing."""
    db = item.funcargs.get("db", item.funcargs.get("main_db")) if hasattr(item, "funcargs") else None
    if not (db and db.engine == "duckdb" and is_hypothesis_test(item.obj)):
        return (yield)
    one_example = item.obj.hypothesis.inner_test

    @wraps(one_example)
    def in_an_empty_file(*arguments, **named):
        Path(db.url.database).unlink(missing_ok=True)
        with _kept_open(db.url.database):
            one_example(*arguments, **named)

    item.obj.hypothesis.inner_test = in_an_empty_file
    try:
        return (yield)
    finally:
        item.obj.hypothesis.inner_test = one_example


@contextmanager
def _kept_open(path):
    with closing(duckdb.connect(path)) as connection:
        connection.execute("SET threads = 1")  # for a few rows, a second one only costs time
        yield


@pytest.fixture(autouse=True)
def _one_database_in_memory(request, tmp_path, monkeypatch):
    """The workspaces in memory are connections to one DuckDB with one thread, since each DuckDB takes 14 ms to start.

    Each connection has temporary tables of its own.
    """
    if request.path.parent.name in ABOUT_DUCKDB or request.node.get_closest_marker("own_workspaces"):
        yield
        return
    connect = duckdb.connect
    started = []

    def connect_to_it(*file, **options):
        if file or not options:
            return connect(*file, **options)
        if not started:
            started.append(connect(config={"threads": 1, "temp_directory": str(tmp_path.parent / "spill")}))
        return started[0].cursor()

    monkeypatch.setattr(duckdb, "connect", connect_to_it)
    yield
    for database in started:
        database.close()


def _may_keep_files_open(item):
    is_about_rows = item.path.parent.name in ABOUT_ROWS and not item.get_closest_marker("closes_files")
    return is_about_rows and not is_hypothesis_test(item.obj)


def pytest_collection_finish():
    os.environ.pop("LD_PRELOAD", None)  # servers, kernels and commands run as they do for users
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
    gc.freeze()  # so that no collection walks through all that was imported
    gc.set_threshold(50_000)


def _server(start):
    try:
        with start() as url:
            yield url
    except servers.MissingServerError as error:
        lacking(str(error))


@pytest.fixture(scope="session")
def postgresql_server():
    yield from _server(lambda: servers.postgresql(logical=True))


@pytest.fixture(scope="session")
def mariadb_server():
    yield from _server(servers.mariadb)


@pytest.fixture(scope="session")
def trino_cluster():
    yield from _server(cluster.shared)


@pytest.fixture(scope="session")
def shared():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        lacking("the public test data is not in ../shared/data")
    return folder


@pytest.fixture
def new_trino(trino_cluster, monkeypatch):
    """Makes an empty schema, in the warehouse's catalog or in `cluster.SOURCES`."""
    from dwtools.dialects.trino.reading import TrinoReader

    made, keys, describe = [], {}, TrinoReader.describe

    def with_key(session, relation):
        key = keys.get((session.address.url.database, getattr(relation, "name", None)), ())
        return replace(describe(session, relation), primary_key=key)

    def new(catalog=cluster.WAREHOUSE):
        name = unique_name()
        trino_cluster.run(f"CREATE SCHEMA {catalog}.{name}")
        made.append(f"{catalog}.{name}")
        return TrinoDb(trino_cluster.url.set(database=f"{catalog}/{name}"), keys)

    monkeypatch.setattr(TrinoReader, "describe", with_key)
    yield new
    if not trino_cluster.workers:  # it will outlive the tests
        trino_cluster.run(*(f"DROP SCHEMA {name} CASCADE" for name in made))


@pytest.fixture
def new_db(request, tmp_path, monkeypatch):
    """Makes an empty database. In most tests about rows, a DuckDB file stays open, as a user's connection keeps it."""
    made = []
    files = ExitStack()

    def new(engine):
        name = unique_name()
        if engine in ("duckdb", "sqlite"):
            path = str(tmp_path / f"{name}.{engine}")
            if engine == "duckdb" and _may_keep_files_open(request.node):
                files.enter_context(_kept_open(path))
            return Db(engine, sa.URL.create(engine, database=path))
        if engine == "trino":
            return request.getfixturevalue("new_trino")()
        if engine == "mariadb":  # PyMySQL parses all of the system's certificates for each connection
            monkeypatch.setenv("SSL_CERT_FILE", os.devnull)
        kind = "postgresql" if engine == "generic" else engine
        server = Db(kind, request.getfixturevalue(f"{kind}_server"))
        server.run(f"CREATE DATABASE {name}")
        made.append((server, name))
        url = server.url.set(database=name)
        if engine == "generic":
            url = url.set(drivername="otherdb", query={"options": "-c datestyle=ISO -c timezone=UTC"})
        return Db(engine, url)

    with files:
        yield new
    for server, name in made:
        server.run(f"DROP DATABASE {name}" + (" WITH (FORCE)" if server.engine == "postgresql" else ""))


@pytest.fixture(params=[*ENGINES[:2], SQLITE, MARIADB, GENERIC, TRINO])
def db(request, new_db):
    """Each engine in turn."""
    return new_db(request.param)


@pytest.fixture(params=["duckdb", pytest.param("postgresql", marks=pytest.mark.thorough), SQLITE, MARIADB, TRINO])
def main_db(request, new_db):
    """As `db`, for slow tests: an everyday run takes only the default warehouse."""
    return new_db(request.param)


@pytest.fixture
def duck(new_db):
    return new_db("duckdb")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("dwtools.plans.retries.pause", lambda seconds: None)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path.parent / "cache"))


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture(scope="session")
def sshd():
    yield from _server(file_servers.sshd)


@pytest.fixture(scope="session")
def moto():
    yield from _server(file_servers.moto)


@pytest.fixture(scope="session")
def gpg_home():
    yield from _server(file_servers.gpg)


@pytest.fixture
def gpg(gpg_home, monkeypatch):
    """Runs gpg with a key of its own, whose passphrase is in $PGP."""
    monkeypatch.setenv("GNUPGHOME", str(gpg_home))
    monkeypatch.setenv("PGP", servers.PASSWORD)
    return file_servers.encrypt


@pytest.fixture
def web(tmp_path):
    with file_servers.web(tmp_path / "site") as server:
        yield server
