"""Random nights, with real kills, on a source that is written all the while and whose columns are renamed and dropped.

The writer's transactions are numbered, and every state that they leave is known. After each night, history must hold
only such states, in their order. After each green one, all tables must show one and the same state.
See `nights.py` for NIGHTS and SEED.
"""

import itertools
import os
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from random import Random

import pytest
import sqlalchemy as sa
import yaml

import dwtools as dw
from tests.support.nights import MOMENTS, NIGHTS, SEED, killed_night, night, prepare_kills, wait_for_the_dead

SOURCE_OF = {"our_orders": "orders", "dim_item": "items", "dim_order": "orders", "our_items": "items"}
WAYS = {"whole": {}, "cursor": {"cursor": "stamp"}, "audit": {"capture": "audit"}, "log": {"capture": "log"}}
ORDERS = 8
PAUSE = 0.02  # seconds, both within a transaction and between two


class Shop:
    """Orders, and two items for each. A row is its `stamp`: the number of the transaction that last wrote it."""

    def __init__(self, db, random):
        self.db = db
        self.random = random
        self.states = [{}]  # after each transaction, the stamp of each order
        self.note = {"orders": "note", "items": "note"}  # that column's present name, or None once it is dropped
        if db.engine == "sqlite":
            db.run("PRAGMA journal_mode = WAL")
        for table in self.note:
            db.run(f"CREATE TABLE {table} (id INTEGER PRIMARY KEY, stamp INTEGER, amount INTEGER, note VARCHAR(20))")
        for _ in range(ORDERS):
            db.run("BEGIN", *self.transaction(), "COMMIT")
        self.tables = [db.table(table) for table in self.note]
        dw.install_audit(self.tables)

    def transaction(self):
        """Return the statements that add, change or delete an order with its items, and record the state after."""
        stamp = len(self.states)
        state = dict(self.states[-1])
        order = self.random.randrange(ORDERS)
        is_stored = order in state
        is_deleted = is_stored and len(state) > ORDERS / 2 and self.random.random() < 0.2
        state[order] = stamp
        if is_deleted:
            del state[order]
        self.states.append(state)

        statements = []
        for table, note in self.note.items():
            values = {"stamp": stamp, "amount": 7 * stamp} | ({note: f"'n{stamp}'"} if note else {})
            for key in keys_of(table, order):
                if is_deleted:
                    statements.append(f"DELETE FROM {table} WHERE id = {key}")
                elif is_stored:
                    changes = ", ".join(f"{name} = {value}" for name, value in values.items())
                    statements.append(f"UPDATE {table} SET {changes} WHERE id = {key}")
                else:
                    row = ", ".join(map(str, [key, *values.values()]))
                    statements.append(f"INSERT INTO {table} (id, {', '.join(values)}) VALUES ({row})")
        return statements

    @contextmanager
    def writing(self):
        stop = threading.Event()

        def write():
            engine = sa.create_engine(self.db.url, poolclass=sa.NullPool)
            with engine.connect() as connection:
                while not stop.wait(PAUSE):
                    with connection.begin():
                        for statement in self.transaction():
                            connection.exec_driver_sql(statement)
                        time.sleep(PAUSE)

        with ThreadPoolExecutor(1) as pool:
            writer = pool.submit(write)
            try:
                yield
            finally:
                stop.set()
                writer.result()

    def alter(self, table):
        """Rename the table's note or, if it has been renamed, drop it. Return what its entries must then say."""
        dw.remove_audit(self.tables)
        if self.note[table] == "note":
            self.db.run(f"ALTER TABLE {table} RENAME COLUMN note TO memo")
            self.note[table] = "memo"
            said = {"rename": {"memo": "note"}}
        else:
            self.db.run(f"ALTER TABLE {table} DROP COLUMN memo")
            self.note[table] = None
            said = {"rename": {}, "gone": ["note", "memo"]}
        dw.install_audit(self.tables)
        return said

    def rows(self, table, number):
        """Return the stamp of each of a table's rows after a transaction."""
        return {key: stamp for order, stamp in self.states[number].items() for key in keys_of(table, order)}

    def stamps(self, table, key):
        """Return all the stamps that a row has had, in order."""
        order = key // 10 if table == "items" else key
        return [number for number, state in enumerate(self.states) if state.get(order) == number]


def keys_of(table, order):
    return [10 * order, 10 * order + 1] if table == "items" else [order]


class Project:
    def __init__(self, wh, source, tally):
        self.wh = wh
        self.tally = tally
        number = tally["projects"]
        tally["projects"] += 1
        self.random = Random(f"{SEED} {source.engine} {number}")
        self.shop = Shop(source, Random(self.random.random()))
        self.moments = itertools.cycle(self.random.sample(list(MOMENTS), len(MOMENTS)))
        first, second = self.random.sample(["orders", "items"], 2)
        self.alterations = {2: first, 5: first, 8: second}  # by day
        self.altered = set()  # the source's tables whose columns have changed
        self.unexplained = {}  # what the plan has yet to say of those

        # Each project deals the ways out differently. The first gives the feeds to the dimensions.
        ways = ["cursor", "audit", "log" if source.engine == "postgresql" else "audit", "whole"]
        shift = (SEED + number) % len(ways)
        self.ways = dict(zip(SOURCE_OF, ways[shift:] + ways[:shift], strict=True))
        self.entries = {}
        for table, way in self.ways.items():
            kind = "scd" if table.startswith("dim_") else "load"
            self.entries[table] = {"kind": kind, "from": f"shop:{SOURCE_OF[table]}", "max_delete": 1.0, **WAYS[way]}
        self.workers = self.random.choice([1, 2])
        print(self.ways, f"workers: {self.workers}")

        os.chdir(tempfile.mkdtemp(dir=Path.cwd()))
        Path("params").mkdir()
        Path("params/connections.yml").write_text(f"wh: '{wh.spelled}'\nshop: '{source.spelled}'")

    def day(self, number):
        """Alter a column on some days. The plan is told on the same day, or on the next."""
        self.explain()
        table = self.alterations.get(number)
        if table and self.has_loaded():
            self.unexplained[table] = self.shop.alter(table)
            self.altered.add(table)
            self.tally["renames" if self.shop.note[table] else "drops"] += 1
            print(f"The note of {table} is now {self.shop.note[table]}")
            if self.random.random() < 0.5:
                self.explain()
        plan = {"warehouse": "wh", "retries": 0, "workers": self.workers, "tables": self.entries}
        Path("params/plan.yml").write_text(yaml.safe_dump(plan, sort_keys=False))

    def has_loaded(self):
        return set(SOURCE_OF) <= self.stored_tables()

    def explain(self):
        for table, entry in self.entries.items():
            entry |= self.unexplained.get(SOURCE_OF[table], {})
        self.unexplained = {}

    def killed_night(self):
        moment = next(self.moments)
        number = self.random.randrange(MOMENTS[moment])
        print(f"SIGKILL at {moment} {number}")
        with self.shop.writing():
            was_killed = killed_night(SOURCE_OF, moment, number)
        wait_for_the_dead(self.wh)
        wait_for_the_dead(self.shop.db)
        self.tally.update({"nights": 1, "kills": int(was_killed)})
        self.check_history()
        if was_killed and self.random.random() < 0.5:
            self.whole_night(resume=True)

    def whole_night(self, resume=False):
        print(f"night(resume={resume})")
        earliest = 0 if resume else len(self.shop.states) - 1
        with self.shop.writing():
            summary = night(resume)
        self.tally.update({"nights": 1, "resumes": int(resume), f"exit {summary.exit_status}": 1})
        self.check_history()
        if not summary.tables:  # there was nothing to resume
            return
        problems = [(table.name, table.failure, table.attention) for table in summary.tables if table.needs_attention]
        lost = self.accept_lost_changes(summary)
        problems = [problem for problem in problems if problem[0] not in lost]
        if self.unexplained:
            assert resume or {SOURCE_OF[name] for name, _, _ in problems} == set(self.unexplained), problems
            return
        assert not problems and summary.ok == (not lost), problems
        self.check_one_state(earliest)
        for table in summary.tables:
            # A cursor misses deletes, and a column that was stale for a night needs mending.
            if self.ways[table.name] != "cursor" and SOURCE_OF[table.name] not in self.altered:
                assert not table.repaired, f"{table.name} calls new writes repairs"

    def accept_lost_changes(self, summary):
        """A renamed column interrupts a log. Have the next night accept that, and return the tables concerned."""
        lost = set()
        for table in summary.tables:
            is_told = ["changes may be lost" in text for text in table.attention]
            if any(is_told):
                assert self.ways[table.name] == "log" and SOURCE_OF[table.name] in self.altered, table.attention
                self.tally["lost changes"] += 1
            if is_told and all(is_told) and table.loaded:
                lost.add(table.name)
            self.entries[table.name]["full"] = any(is_told)
        return lost

    def read(self, table, rest=""):
        """Return each row's key and stamp, having checked that its other values are of the same transaction."""
        source = SOURCE_OF[table]
        rows = self.wh.run(f"SELECT id, stamp, amount, note FROM {table} {rest}")
        for key, stamp, amount, note in rows:
            assert amount == 7 * stamp, (table, key)
            assert note == f"n{stamp}" or not self.shop.note[source], (table, key, stamp, note)
        return [(key, stamp) for key, stamp, _, _ in rows]

    def check_one_state(self, earliest):
        found = {}
        for table in SOURCE_OF:
            rows = self.read(table, "WHERE dw_is_current" if table.startswith("dim_") else "")
            found[table] = dict(rows)
            assert len(rows) == len(found[table]), f"{table} has a key twice"
        numbers = range(earliest, len(self.shop.states))
        assert any(
            all(rows == self.shop.rows(SOURCE_OF[table], number) for table, rows in found.items()) for number in numbers
        ), f"The tables are not of one state: {found}"

    def check_history(self):
        for table in {"dim_order", "dim_item"} & self.stored_tables():
            versions = self.read(table, "ORDER BY id, dw_valid_from")
            for key, rows in itertools.groupby(versions, lambda row: row[0]):
                stamps = [stamp for _, stamp in rows]
                had = self.shop.stamps(SOURCE_OF[table], key)
                assert stamps == [stamp for stamp in had if stamp in stamps], f"{table} has a false history of {key}"
                # A log is read afresh when a column is renamed.
                if self.ways[table] == "audit" or (self.ways[table] == "log" and SOURCE_OF[table] not in self.altered):
                    between = [stamp for stamp in had if stamps[0] <= stamp <= stamps[-1]]
                    assert stamps == between, f"{table} lacks a version of {key}"

    def stored_tables(self):
        path = self.wh.dw.address.path
        return set() if path and not path.exists() else set(self.wh.dw.tables())


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("source", "warehouse", "share"),
    [("postgresql", "duckdb", 0.6), ("mariadb", "duckdb", 0.2), ("sqlite", "postgresql", 0.2)],
)
def test_live_nights(source, warehouse, share, new_db, monkeypatch):
    prepare_kills(monkeypatch)
    tally = Counter()

    def is_done():
        return tally["nights"] >= NIGHTS * share and tally["kills"] and tally["exit 0"]

    while not is_done():
        project = Project(new_db(warehouse), new_db(source), tally)
        try:
            for number in range(10):
                project.day(number)
                if project.random.random() < 0.5:
                    project.killed_night()
                else:
                    project.whole_night()
                if is_done():
                    break
        finally:
            for slot in dw.slots(project.shop.db.dw):
                dw.drop_slot(project.shop.db.dw, slot.name)
    print(dict(sorted(tally.items())))
