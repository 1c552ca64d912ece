"""A real Debezium engine, in a process of its own, which writes each table's messages to a file."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

# A short run is quickest with the plainest compiler and collector. pydbzengine would choose G1.
JVM_OPTIONS = ["-XX:TieredStopAtLevel=1", "-XX:-UseG1GC", "-XX:+UseSerialGC", "-Xshare:auto", "-XX:-UsePerfData"]


def missing():
    """Return the name of what must yet be installed, or None."""
    if importlib.util.find_spec("pydbzengine") is None:
        return "the Python package pydbzengine"
    if shutil.which("java") is None:
        return "Java 17"
    return None


def settings_for(url, folder):
    """Return the settings that connect an engine to a PostgreSQL database. All others keep their defaults."""
    return {
        "name": "test",
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "plugin.name": "pgoutput",
        "topic.prefix": "test",
        "slot.name": url.database,
        "database.hostname": url.host,
        "database.port": str(url.port),
        "database.user": url.username,
        "database.password": url.password,
        "database.dbname": url.database,
        "database.sslmode": "disable",
        "offset.storage": "org.apache.kafka.connect.storage.FileOffsetBackingStore",
        "offset.storage.file.filename": str(folder / "offsets"),
        "poll.interval.ms": "50",
    }


@contextmanager
def running(settings, folder):
    """Run an engine that writes to TABLE.jsonl in the folder, and yield its process."""
    (folder / "connector.json").write_text(json.dumps({"name": "test", "config": settings}))
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen([sys.executable, __file__], cwd=folder, stdout=log, stderr=log) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def main():
    from pydbzengine import BasePythonChangeHandler, DebeziumJsonEngine

    class Appender(BasePythonChangeHandler):
        def handleJsonBatch(self, records):
            for record in records:
                table = str(record.destination()).rpartition(".")[2]
                with Path(f"{table}.jsonl").open("a", encoding="utf-8") as file:
                    file.write(f"{record.value() or 'null'}\n")

    settings = json.loads(Path("connector.json").read_text())["config"]
    DebeziumJsonEngine(settings, Appender(), jvm_opts=JVM_OPTIONS).run()
    os._exit(1)  # it has failed, and the JVM's threads would keep the process alive


if __name__ == "__main__":
    main()
