"""A real Trino cluster on loopback: a coordinator and two workers, with two Iceberg catalogs on a local folder.

`python tests/support/cluster.py` runs one until it is interrupted, for tests that are given its URL in TRINO_URL.
"""

import os
import re
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import sqlalchemy as sa

from tests.support import servers

WAREHOUSE, SOURCES = "lake", "sources"  # the catalogs
INSTALLED = Path(__file__).parents[2] / ".trino" / "opt" / "trino-server"

_JVM = [
    "-Xmx3g",
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    "-XX:ReservedCodeCacheSize=256m",
    "-XX:+UnlockDiagnosticVMOptions",
    "-XX:-BytecodeVerificationRemote",
    "-XX:+ExitOnOutOfMemoryError",
    "-Djdk.attach.allowAttachSelf=true",
    "-Dfile.encoding=UTF-8",
    "-Duser.timezone=Asia/Kathmandu",  # which nobody should have to depend on
]
_EVERY_NODE = {
    "node.environment": "test",
    "node.bind-ip": "127.0.0.1",
    "node.internal-address": "127.0.0.1",
    "http-server.log.enabled": "false",
    "task.info.max-age": "20s",
    "task.concurrency": 1,
    "task.max-writer-count": 1,
    "query.remote-task.max-error-duration": "5s",  # so that a lost worker is soon given up
}
_COORDINATOR = {
    "node-scheduler.include-coordinator": "false",
    "web-ui.enabled": "false",
    "query.min-expire-age": "30s",  # or finished queries fill the heap
}


class Cluster:
    """Its `url` names the warehouse's catalog, and no schema."""

    def __init__(self, url, workers=()):
        self.url, self.workers = url, list(workers)

    def run(self, *statements):
        return run(self.url, *statements)

    def kill_worker(self):
        worker = self.workers.pop()
        worker.kill()
        worker.wait()


def run(url, *statements):
    """The last statement's rows, through Trino's own driver."""
    engine = sa.create_engine(url, poolclass=sa.NullPool, connect_args={"timezone": "UTC"})
    rows = []
    with closing(engine.raw_connection()) as connection:
        for statement in statements:
            rows = [tuple(row) for row in connection.cursor().execute(statement).fetchall()]
    return rows


def declared_keys(statement):
    """The table that a statement makes with a primary key, and that key."""
    table = re.match(r"\s*CREATE TABLE (\w+)", statement)
    if table and (key := re.search(r"PRIMARY KEY \((.*?)\)|[(,]\s*(\w+) [\w()]+ PRIMARY KEY", statement)):
        yield table[1], tuple((key[1] or key[2]).replace(" ", "").split(","))


def translated(statement):
    """The tests' everyday SQL in Trino's, which has no keys and does not take text for a date."""
    if re.match(r"\s*(CREATE|ALTER) TABLE", statement):
        statement = re.sub(r", PRIMARY KEY \(.*?\)| PRIMARY KEY", "", statement)
        for theirs, ours in ((r"TEXT|(VAR)?CHAR\(\d+\)", "VARCHAR"), ("NUMERIC", "DECIMAL"), ("SMALLINT", "INT")):
            statement = re.sub(rf"\b({theirs})(?!\w)", ours, statement)
        return re.sub(r" ADD (?!COLUMN)", " ADD COLUMN ", statement)
    statement = re.sub(r"(?<!TIMESTAMP )('\d{4}-\d\d-\d\d \d[^']*')", r"TIMESTAMP \1", statement)
    return re.sub(r"(?<!DATE )(?<!TIMESTAMP )('\d{4}-\d\d-\d\d')", r"DATE \1", statement)


@contextmanager
def shared():
    """The cluster that TRINO_URL names, or else a new one."""
    if url := os.environ.get("TRINO_URL"):
        yield Cluster(sa.make_url(url).set(database=WAREHOUSE))
    else:
        with started() as cluster:
            yield cluster


@contextmanager
def started():
    """A new cluster, whose workers may be killed."""
    java = servers._program("java", "openjdk-17-jre-headless")
    if not INSTALLED.is_dir():
        raise servers.MissingServerError("Trino is not installed (`make .trino` installs it)")
    with tempfile.TemporaryDirectory(prefix="dwtools-trino-") as name, ExitStack() as running:
        folder, port = Path(name), servers.free_port()
        _lay_out(folder)

        def node(name, own_port, settings):
            settings = _EVERY_NODE | settings | {"node.id": name, "http-server.http.port": own_port}
            _write(folder / f"{name}.properties", settings | {"discovery.uri": f"http://127.0.0.1:{port}"})
            command = [java, *_JVM, f"-Djava.io.tmpdir={folder}", f"-Dconfig={name}.properties"]
            command += ["-cp", f"{INSTALLED}/lib/*", "io.trino.server.TrinoServer"]
            log = running.enter_context((folder / f"{name}.log").open("w"))
            process = running.enter_context(subprocess.Popen(command, cwd=folder, stdout=log, stderr=log))
            running.callback(process.kill)
            return process

        nodes = [node("coordinator", port, _COORDINATOR)]
        nodes += [node(f"worker{n}", servers.free_port(), {"coordinator": "false"}) for n in (1, 2)]
        cluster = Cluster(sa.make_url(f"trino://etl@127.0.0.1:{port}/{WAREHOUSE}"), nodes[1:])
        _await(cluster, nodes, folder)
        yield cluster


def _lay_out(folder):
    (folder / "plugin").mkdir()
    (folder / "plugin" / "iceberg").symlink_to(INSTALLED / "plugin" / "iceberg")
    (folder / "etc" / "catalog").mkdir(parents=True)
    for catalog in (WAREHOUSE, SOURCES):
        settings = {"connector.name": "iceberg", "iceberg.catalog.type": "TESTING_FILE_METASTORE"}
        settings["hive.metastore.catalog.dir"] = (folder / catalog).as_uri()
        _write(folder / "etc" / "catalog" / f"{catalog}.properties", settings)


def _write(path, settings):
    path.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))


def _await(cluster, nodes, folder):
    from trino.exceptions import Error, HttpError

    deadline = time.monotonic() + 300
    logs = sorted(folder.glob("*.log"))
    while all(node.poll() is None for node in nodes) and time.monotonic() < deadline:
        try:
            if all("SERVER STARTED" in log.read_text() for log in logs) and cluster.run(
                "SELECT count(*) FROM system.runtime.nodes WHERE state = 'active'"
            ) == [(len(nodes),)]:
                return
        except (Error, HttpError):  # no worker has been seen yet
            pass
        time.sleep(0.25)
    raise RuntimeError("\n".join(log.read_text()[-3000:] for log in logs))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with started() as cluster:
        print(f"TRINO_URL={cluster.url}", flush=True)
        signal.pause()
