"""Real PostgreSQL, PgBouncer and MariaDB servers on loopback, for the tests and the benchmarks."""

import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import sqlalchemy as sa

PASSWORD = "canary-123"


class MissingServerError(Exception):
    pass


def _program(name, package):
    folders = [os.environ["PATH"], "/usr/sbin", *map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin"))[::-1])]
    found = shutil.which(name, path=os.pathsep.join(folders))
    if not found:
        raise MissingServerError(f"{name} is not installed (Debian's package: {package})")
    return found


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def _home():
    """A folder for a server, and how to run a program there. Neither server will run as root."""
    with tempfile.TemporaryDirectory(prefix="dwtools-server-") as folder:
        how = {"cwd": folder}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
            how |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        yield Path(folder), how


@contextmanager
def _serving(command, folder, how, url, stop):
    log = folder / "log"
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output, **how) as server:
        try:
            deadline = time.monotonic() + 60
            while True:
                try:
                    sa.create_engine(url, poolclass=sa.NullPool).connect().close()
                    break
                except sa.exc.OperationalError:
                    if server.poll() is not None or time.monotonic() > deadline:
                        raise RuntimeError(log.read_text()) from None
                    time.sleep(0.1)
            yield url
        finally:
            server.send_signal(stop)


class Server:
    """One that can be stopped, as in a crash, and started again."""

    def __init__(self, url, serve):
        self.url, self._serve, self._running = url, serve, ExitStack()

    def start(self):
        self._running.enter_context(self._serve())

    def stop(self):
        self._running.close()


@contextmanager
def postgresql(durable=False, logical=False):
    """The URL of a new server."""
    with postgresql_server(durable, logical) as server:
        yield server.url


@contextmanager
def postgresql_server(durable=False, logical=False):
    """Its time zone and date style are ones that nobody should have to depend on."""
    initdb, postgres = _program("initdb", "postgresql"), _program("postgres", "postgresql")
    with _home() as (folder, how):
        (folder / "password").write_text(PASSWORD)
        options = ["-U", "etl", "--pwfile=password", "-A", "md5", "-E", "UTF8", "--locale=C", "--no-sync"]
        subprocess.run([initdb, *options, "data"], check=True, capture_output=True, **how)
        port = free_port()
        settings = ["listen_addresses=127.0.0.1", "unix_socket_directories=", "timezone=Europe/Berlin"]
        settings += ["wal_level=logical", "max_replication_slots=32"] if logical else []
        settings += [] if durable else ["fsync=off", "datestyle=German"]
        command = [postgres, "-D", "data", "-p", str(port), *(f"-c{setting}" for setting in settings)]
        url = sa.make_url(f"postgresql+psycopg://etl:{PASSWORD}@127.0.0.1:{port}/postgres")
        server = Server(url, lambda: _serving(command, folder, how, url, signal.SIGQUIT))
        server.start()
        try:
            yield server
        finally:
            server.stop()


@contextmanager
def pgbouncer(url):
    """The URL of a new pooler in transaction mode, which leads to every database of the server at `url`."""
    program = _program("pgbouncer", "pgbouncer")
    with _home() as (folder, how):
        port = free_port()
        settings = [
            "[databases]",
            f"* = host=127.0.0.1 port={url.port}",
            "[pgbouncer]",
            "listen_addr = 127.0.0.1",
            f"listen_port = {port}",
            "unix_socket_dir =",
            "auth_type = md5",
            "auth_file = users.txt",
            "pool_mode = transaction",
        ]
        (folder / "pgbouncer.ini").write_text("\n".join(settings) + "\n")
        (folder / "users.txt").write_text(f'"{url.username}" "{PASSWORD}"\n')
        with _serving([program, "pgbouncer.ini"], folder, how, url.set(port=port), signal.SIGKILL) as pooled:
            yield pooled


@contextmanager
def mariadb():
    """The URL of a new server, with MariaDB's lax defaults: latin1, and a collation that ignores case."""
    install, server = _program("mariadb-install-db", "mariadb-server"), _program("mariadbd", "mariadb-server")
    with _home() as (folder, how):
        common = ["--no-defaults", f"--datadir={folder}/data", "--innodb-log-file-size=8M", f"--tmpdir={folder}"]
        subprocess.run([install, *common, "--skip-test-db"], check=True, capture_output=True, **how)
        (folder / "init.sql").write_text(
            f"GRANT ALL ON *.* TO etl@'127.0.0.1' IDENTIFIED BY '{PASSWORD}' WITH GRANT OPTION;\n"
        )
        port = free_port()
        command = [
            server,
            *common,
            f"--port={port}",
            "--bind-address=127.0.0.1",
            f"--socket={folder}/socket",
            f"--init-file={folder}/init.sql",
            "--skip-name-resolve",
            "--default-time-zone=+09:00",
            "--innodb-flush-log-at-trx-commit=0",
            "--innodb-file-per-table=0",
            "--debug-no-sync",
        ]
        url = sa.make_url(f"mysql+pymysql://etl:{PASSWORD}@127.0.0.1:{port}/mysql")
        with _serving(command, folder, how, url, signal.SIGKILL):
            yield url


@contextmanager
def counting_proxy(port):
    """A port on loopback that leads to `port`, and a count of the bytes that cross it."""
    moved = Counter()

    def pump(source, sink):
        with suppress(OSError), sink:
            while data := source.recv(65536):
                moved[source] += len(data)
                sink.sendall(data)

    def serve(listener):
        with suppress(OSError):
            while True:
                near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for pair in ((near, far), (far, near)):
                    threading.Thread(target=pump, args=pair, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, args=(listener,), daemon=True).start()
        yield listener.getsockname()[1], moved
        listener.shutdown(socket.SHUT_RDWR)
