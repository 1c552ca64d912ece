"""Chinook, served by PostgreSQL, and the Synthea files, through `dwtools run nightly`."""

import csv
import random
import re
import shutil
import sqlite3
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing, nullcontext
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import psycopg
import pytest

import dwtools as dw
from tests.support.databases import rows_of
from tests.support.helpers import dwtools

SYNTHEA_KEYS = dict.fromkeys(["claims", "encounters", "organizations", "patients", "payers", "providers"], "Id")


@pytest.fixture
def chinook(new_db, shared):
    """Copied into PostgreSQL without dwtools."""
    db = new_db("postgresql")
    with (
        closing(sqlite3.connect(f"{(shared / 'chinook/chinook.sqlite').as_uri()}?immutable=1", uri=True)) as lite,
        psycopg.connect(db.spelled.replace("+psycopg", "")) as server,
    ):
        db.names = [name for (name,) in lite.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        for name in db.names:
            info = lite.execute(f"PRAGMA table_info({name})").fetchall()
            columns = [f'"{c[1]}" {c[2].replace("NVARCHAR", "VARCHAR").replace("DATETIME", "TIMESTAMP")}' for c in info]
            key = ", ".join(f'"{c[1]}"' for c in info if c[5])
            server.execute(f'CREATE TABLE "{name}" ({", ".join(columns)}, PRIMARY KEY ({key}))')
            with server.cursor().copy(f'COPY "{name}" FROM STDIN') as copy:
                for row in lite.execute(f"SELECT * FROM {name}"):
                    copy.write_row(row)
    return db


def like(text, stored):
    """A CSV field as the type that the warehouse gave its column."""
    parse = {int: int, Decimal: Decimal, date: date.fromisoformat, datetime: datetime.fromisoformat}
    return parse.get(stored, str)(text) if text else None


def differences(chinook, warehouse):
    """The tables that are not equal to their sources, value for value, as each engine's own driver reads them."""
    found = []
    for name in chinook.names:
        expected = chinook.run(f'SELECT * FROM "{name}"')
        if Counter(row[: len(expected[0])] for row in warehouse.run(f'SELECT * FROM "{name}"')) != Counter(expected):
            found.append(name)
    for path in Path("synthea").glob("*.csv"):
        with path.open(newline="", encoding="utf-8") as file:
            header, *lines = csv.reader(file)
        stored = [row[: len(header)] for row in warehouse.run(f"SELECT * FROM {path.stem}")]
        kinds = [next((type(v) for v in column if v is not None), str) for column in zip(*stored, strict=True)]
        if Counter(stored) != Counter(tuple(map(like, line, kinds)) for line in lines):
            found.append(path.stem)
    return found


@pytest.mark.thorough
@pytest.mark.parametrize("engine", ["duckdb", "postgresql"])
def test_nights_on_real_data(new_db, chinook, shared, write, engine):
    warehouse = new_db(engine)
    shutil.copytree(shared / "synthea", "synthea", copy_function=shutil.copyfile)
    Path("synthea").chmod(0o755)
    entries = [f"  {name}: {{from: 'chinook:{name}'}}" for name in chinook.names]
    for path in sorted(Path("synthea").glob("*.csv")):
        entries.append(f"  {path.stem}: {{from: {path}, key: [{SYNTHEA_KEYS.get(path.stem, '')}], missing: delete}}")
    write("params/connections.yml", f"chinook: {chinook.spelled}\nwh: {warehouse.spelled}")
    write("params/plan.yml", "\n".join(["warehouse: wh", "tables:", *entries]))
    chance = random.Random(engine)

    def kill_a_run():
        """At a random moment of a random table's load."""
        command = [sys.executable, "-m", "dwtools", "run", "nightly"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as runner:
            loads = (line for line in runner.stderr if " load, " in line)
            for _ in range(chance.randint(1, 12)):
                next(loads)
            time.sleep(chance.random() / 8)
            runner.kill()

    def night():
        run = dwtools("run", "nightly")
        assert (run.returncode, warehouse.value("SELECT dss_status FROM dss_completion_flag")) == (0, "1"), run.stderr
        assert differences(chinook, warehouse) == []
        return run.stderr

    kill_a_run()
    night()
    assert sum(warehouse.table(name).count() for name in chinook.names) == 15_607
    assert warehouse.value("""SELECT "ZIP" FROM organizations WHERE "CITY" = 'ATTLEBORO' LIMIT 1""") == "02703"
    assert isinstance(warehouse.value('SELECT sum("TOTAL_CLAIM_COST") FROM encounters'), Decimal)
    second = night()
    assert (second.count("unchanged"), re.findall("inserted|updated|deleted|repaired", second)) == (22, [])

    chinook.run(
        'UPDATE "Track" SET "UnitPrice" = "UnitPrice" + 0.01 WHERE "TrackId" % 3 = 0',
        'DELETE FROM "PlaylistTrack" WHERE "TrackId" % 5 = 0',
        """INSERT INTO "Genre" VALUES (99, '')""",
    )
    for name in ("conditions", "encounters"):
        lines = Path(f"synthea/{name}.csv").read_text(encoding="utf-8").splitlines()
        write(f"synthea/{name}.csv", "\n".join(lines[:-5]).replace("Acute", "Chronic").replace("3798.09", "3798.10"))
    assert set(differences(chinook, warehouse)) == {"Track", "PlaylistTrack", "Genre", "conditions", "encounters"}
    kill_a_run()
    night()
    assert warehouse.value("SELECT count(*) FROM dw_loads WHERE status = 'running'") == 0


def test_chinook_from_sqlite_equals_chinook_from_postgresql(chinook, shared, db):
    lite = dw.connect(shared / "chinook/chinook.sqlite")
    for name in ("Track", "Invoice", "Employee"):
        dw.load(lite.table(name), db.table(name))
        assert db.read(name) == chinook.rows(f'SELECT * FROM "{name}"')


@pytest.mark.thorough
def test_currency_snapshots_load_and_the_failed_export_is_stopped(shared, duck):
    how = {"key": ["Entity", "AlphabeticCode", "WithdrawalDate"], "missing": "delete"}
    halted = []
    for path in sorted((shared / "currency-codes").glob("*.csv")):
        try:
            result = dw.load(path, duck.table("t"), **how)
        except dw.HaltError:
            halted.append(path.stem)
    assert halted == ["2024-10-21"]
    assert ["'Remark'" in text for text in result.attention] == [True]  # the publisher dropped that column
    assert dw.load(path, duck.table("t"), gone="Remark", **how).ok
    last = dw.read(path).to_arrow()
    assert Counter(rows_of(duck.table("t").to_arrow().select(last.column_names))) == Counter(rows_of(last))


@pytest.mark.thorough
def test_currency_snapshots_give_one_history_in_any_order(shared, duck):
    key, paths = ["Entity", "AlphabeticCode", "WithdrawalDate"], sorted((shared / "currency-codes").glob("*.csv"))
    histories = []
    for name, order in {"in_order": paths, "shuffled": random.Random(1).sample(paths, len(paths))}.items():
        for path in order:
            with pytest.raises(dw.HaltError) if path.stem == "2024-10-21" else nullcontext():
                assert dw.scd(path, duck.table(name), key=key, as_of=path.stem, missing="delete", gone="Remark").ok
        stored = duck.table(name).to_arrow().drop_columns(["dw_key", "dw_audit_key"])
        histories.append(Counter(rows_of(stored.select(sorted(stored.column_names)))))
    assert histories[0] == histories[1]
    for path in (path for path in paths if path.stem != "2024-10-21"):
        day, valid = dw.read(path).to_arrow(), dw.as_of(duck.table("shuffled"), path.stem).to_arrow()
        assert Counter(rows_of(valid.select(day.column_names))) == Counter(rows_of(day)), path.name
