"""Whole nightly runs, with random edits, changes of schema, bad rows and real kills, against a simple model.

The sources stand still during these nights. See `nights.py` for NIGHTS and SEED.
"""

import csv
import itertools
import json
import os
import tempfile
from collections import Counter
from copy import deepcopy
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path
from random import Random

import pytest
import yaml

from tests.support.nights import MOMENTS, NIGHTS, SEED, killed_night, night, prepare_kills, wait_for_the_dead

PLAN = """
warehouse: wh
retries: 0
workers: {workers}
tables:
  visits: {{from: 'ehr:visits', key: [site, id], cursor: stamp, types: {{n: integer}}}}
  payers: {{from: payers.csv, key: [site, id], missing: delete, types: {{id: integer, n: integer}}}}
  dim_patient: {{kind: scd, from: 'ehr:patients', key: [site, id], type1: [name], types: {{n: integer}}}}
  fact_visit:
    kind: fact
    from: 'ehr:visits'
    key: [site, id]
    cursor: stamp
    types: {{n: integer}}
    at: started
    dimensions: {{patient_key: {{table: dim_patient, on: {{site: site, patient: id}}}}}}
"""
SOURCE_OF = {"visits": "visits", "payers": "payers", "dim_patient": "patients", "fact_visit": "visits"}
BAD = "n/a"
VALUES = {"site": [None, "a", "A"], "id": [None, 1, 2, 3, 4], "patient": [None, 1, 2, 3], "n": [None, "1", "2", "3"]}
VALUES["name"] = [None, "Ann", "Bo ", "O'Neil, Jr"]
BY_TYPE = {
    "INTEGER": [None, 1, 2],
    "DECIMAL(12,2)": [None, 1, Decimal("1.01"), Decimal("9999999999.99")],
    "DATE": [None, date(2020, 1, 31), date(9999, 12, 31)],
    "TIMESTAMP": [None, datetime(2020, 1, 31), datetime(2020, 1, 31, 0, 0, 0, 1)],
}
WIDER = {"INTEGER": "DECIMAL(12,2)", "DATE": "TIMESTAMP"}
OPTIONAL = {"copay": "INTEGER", "born": "DATE"}
TIMES = ("born", "started", "dw_valid_from", "dw_valid_to")


def now():
    return datetime.now(UTC).replace(tzinfo=None)


def key_of(row):
    return row.get("site"), row.get("id")


def filled(row):
    """A column that a table lacks and one that is NULL are alike, since columns are added before the transaction."""
    return {name: value for name, value in row.items() if value is not None and not name.startswith("dw_")}


class Source:
    def __init__(self, random, instants, **more):
        self.random, self.instants, self.stamp, self.rows = random, instants, 100, []
        self.columns = {"site": "TEXT", "id": "INTEGER", "n": "TEXT", "name": "TEXT", **more}
        self.renamed = {}  # what the source calls a column, by the name under which it is stored
        self.dropped = set()
        for _ in range(random.choice([0, *[12] * 9])):
            self.insert()

    def value(self, name):
        if name == "stamp":  # the next, a tie, late, or none
            self.stamp += self.random.choice([0, 1, 1])
            return self.random.choice([*[self.stamp] * 5, self.stamp - 3, 1, None])
        return self.random.choice(
            self.instants if name == "started" else VALUES.get(name) or BY_TYPE[self.columns[name]]
        )

    def insert(self):
        row = {name: self.value(name) for name in self.columns}
        if key_of(row) not in map(key_of, self.rows):
            self.rows.append(row)

    def update(self, row, *names):
        names = {*(names or self.random.sample(list(self.columns)[2:], 2)), "stamp"}
        row |= {name: self.value(name) for name in self.columns if name in names}

    def edit(self, is_file):
        """Make one random edit, and name it."""
        odds = {"insert": 10, "update": 8, "delete": 4, "move": 1, "copy": 1, "rival": 2, "spoil": 2, "mend": 2}
        odds |= {"spoil key": is_file / 2, "rename column": 2}
        odds["alter"] = 0.8 if "stamp" in self.columns else 2.5  # most of which make a cursor's load a full one
        (what,) = self.random.choices(list(odds), list(odds.values())) if self.rows else ["insert"]
        row = self.random.choice(self.rows or [{}])
        match what:
            case "insert":
                self.insert()
            case "update":
                self.update(row)
            case "delete":
                self.rows.remove(row)
            case "move":
                self.update(row, "site", "id")
            case "copy" | "rival":
                self.rows.append(row := dict(row))
                if what == "rival":
                    self.update(row)
            case "spoil":
                self.update(row)
                row["n"] = BAD
            case "spoil key":
                row["id"] = BAD
            case "mend":  # without a new stamp
                self.rows = list({key_of(row): row for row in self.rows if row["id"] != BAD}.values())
                self.rows = [row | {"n": "4"} if row["n"] == BAD else row for row in self.rows]
            case "rename column":
                self.renamed = {"name": self.random.choice(["name", "label", "title"])}
            case "alter":
                return self.alter(self.random.choice(list(OPTIONAL)))
        return what

    def alter(self, name):
        if name in self.columns and (self.columns[name] not in WIDER or self.random.random() < 0.3):
            del self.columns[name]
            self.dropped.add(name)
            self.rows = [{other: row[other] for other in self.columns} for row in self.rows]
            return "drop column"
        what = "widen column" if name in self.columns else "add column"
        self.columns[name] = WIDER[self.columns[name]] if name in self.columns else OPTIONAL[name]
        for row in self.rows:
            row[name] = self.value(name)
        return what

    @property
    def names(self):
        return [self.renamed.get(name, name) for name in self.columns]

    @property
    def explained(self):
        """What its entries say of the columns that have vanished."""
        return {"gone": sorted(self.dropped), "rename": {new: old for old, new in self.renamed.items() if new != old}}

    def statements(self, table):
        def spelled(value):
            return "NULL" if value is None else "'" + str(value).replace("'", "''") + "'"

        yield f"DROP TABLE IF EXISTS {table}"
        yield f"CREATE TABLE {table} ({', '.join(map(' '.join, zip(self.names, self.columns.values(), strict=True)))})"
        for row in self.rows:
            yield f"INSERT INTO {table} VALUES ({', '.join(spelled(row[name]) for name in self.columns)})"

    def save(self, path):
        self.rows = [row for row in self.rows if filled(row)]  # a line of empty fields is no row
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, self.columns)
            writer.writerow(dict(zip(self.columns, self.names, strict=True)))
            writer.writerows(self.rows)


# The model


def typed(row):
    row = row | {"n": int(row["n"])} if row["n"] not in (None, BAD) else row
    return {name: datetime(*v.timetuple()[:3]) if type(v) is date else v for name, v in row.items()}


def settle(rows):
    """The row that loads for each key, or None if none can, and how many rows are held."""
    rows, winners = list(map(typed, rows)), {}
    held = sum(row["id"] == BAD for row in rows)
    for key in {key_of(row) for row in rows if row["id"] != BAD}:
        copies = [row for row in rows if key_of(row) == key]
        latest = max((row["stamp"] for row in copies if row["n"] != BAD and row.get("stamp")), default=None)
        rivals = [row for row in copies if latest is None or row["stamp"] in (None, latest)]
        is_clear = rivals[0]["n"] != BAD and all(row == rivals[0] for row in rivals)
        winners[key] = rivals[0] if is_clear else None
        held += (0 if is_clear else len(rivals)) + sum(row not in rivals and row["stamp"] > latest for row in copies)
    return winners, held


def mirrored(stored, rows):
    """A table, by key, once it has followed these rows. A held row's key stays as it is, as does a dropped column."""
    winners, _ = settle(rows)
    is_unsure = any(row["id"] == BAD for row in rows)
    kept = {key: row for key, row in stored.items() if key in winners or is_unsure}
    return kept | {key: filled(stored.get(key, {}) | row) for key, row in winners.items() if row}


def versioned(history, rows, instant):
    """Each key's versions, once these rows have been seen. A version has no entry for a column it never saw."""
    history, (winners, _) = deepcopy(history), settle(rows)
    for key in history.keys() - winners.keys():
        history[key][-1].setdefault("dw_until", instant)
    for key, row in ((key, row) for key, row in winners.items() if row):
        versions = history.setdefault(key, [])
        last = versions[-1] if versions else {"dw_until": None}
        if "dw_until" in last or any(last.get(name, value) != value for name, value in row.items() if name != "name"):
            last.setdefault("dw_until", instant)
            versions.append({name: v for name, v in last.items() if name != "dw_until"} | {"dw_since": instant})
        versions[-1] |= row
        for version in versions:
            version["name"] = row["name"]
    return history


def live(table, state):
    return [key for key in state if table != "dim_patient" or "dw_until" not in state[key][-1]]


class Nights:
    """One project's history."""

    def __init__(self, wh, ehr, tally):
        self.wh, self.ehr, self.tally = wh, ehr, tally
        self.model = {table: {} for table in SOURCE_OF}
        self.instants = [None, datetime(1999, 1, 1), datetime(2999, 1, 1)]  # and one between each two nights
        self.stored, self.last_run = self.read(), None

    def project(self, start):
        self.random = random = Random(f"{SEED} {self.wh.engine} {start}")
        self.moments = itertools.cycle(random.sample(list(MOMENTS), len(MOMENTS)))
        self.sources = {name: Source(random, self.instants) for name in ("payers", "patients")}
        self.sources["visits"] = Source(random, self.instants, patient="INTEGER", started="TIMESTAMP", stamp="INTEGER")
        os.chdir(tempfile.mkdtemp(dir=Path.cwd()))
        Path("params").mkdir()
        Path("params/connections.yml").write_text(f"wh: '{self.wh.spelled}'\nehr: '{self.ehr.spelled}'")
        self.plan = yaml.safe_load(PLAN.format(workers=random.choice([1, 2])).replace(" on:", " 'on':"))
        self.tally["projects"] += 1
        if random.random() < 0.7:
            self.whole_night()

    def killed_night(self):
        self.day()
        moment = next(self.moments)
        number = self.random.randrange(MOMENTS[moment])
        print(f"SIGKILL at {moment} {number}")
        began, runs = now(), len(self.stored["dw_runs"])
        was_killed = killed_night(SOURCE_OF, moment, number)
        wait_for_the_dead(self.wh)
        self.tally.update(["nights", *(["kills", f"kills at {moment}"] if was_killed else [])])
        self.judge(began, is_whole=not was_killed)
        if was_killed and (then := self.random.choice([None, "resume", "rerun", "rerun"])):
            # Of a night that died before it was recorded, a resume would keep the tables of an earlier day's run.
            self.finish(resume=then == "resume" and len(self.stored["dw_runs"]) > runs)

    def whole_night(self):
        self.day()
        self.finish()

    def finish(self, resume=False):
        summary = self.run(resume)
        if self.random.random() < 0.2:
            before = [sorted(map(repr, self.stored[table])) for table in SOURCE_OF]
            again = self.run()
            assert [sorted(map(repr, self.stored[table])) for table in SOURCE_OF] == before, "a rerun changed rows"
            assert again.exit_status == summary.exit_status or not summary.tables
            self.tally["reruns"] += 1

    def day(self):
        self.instants.append(now())
        for name, source in self.sources.items():
            edits = [source.edit(name == "payers") for _ in range(self.random.choice([0, 3, 6, 9, 12]))]
            if self.random.random() < 0.04:  # an extract that went wrong, which the guard must stop
                source.rows, edits = [], ["empty"]
            self.tally.update(edits)
            print(f"{name}: {edits} gave {source.columns} {[tuple(row.values()) for row in source.rows]}")
        for table, entry in self.plan["tables"].items():
            entry |= self.sources[SOURCE_OF[table]].explained
        Path("params/plan.yml").write_text(yaml.safe_dump(self.plan, sort_keys=False))
        self.sources["payers"].save(Path("payers.csv"))
        self.ehr.run(*(sql for name in ("patients", "visits") for sql in self.sources[name].statements(name)))

    def run(self, resume=False):
        print(f"night(resume={resume})")
        began, summary = now(), night(resume)
        self.tally.update(["nights", *["resumes"] * resume, f"exit {summary.exit_status}"])
        stopped = self.judge(began, is_whole=not resume)
        for outcome in summary.tables:
            assert outcome.loaded == (outcome.name not in stopped), outcome
            if outcome.loaded:
                rows = self.sources[SOURCE_OF[outcome.name]].rows
                of_tonight = outcome.held - self.held_from_earlier(outcome.name, rows)
                assert of_tonight == settle(rows)[1], outcome
                assert self.model[outcome.name] == self.goal(outcome.name, began), outcome
        if summary.tables:  # as there are unless there was nothing to resume
            assert len(summary.tables) == len(SOURCE_OF)
            assert summary.exit_status == (2 if stopped else 1 if any(t.held for t in summary.tables) else 0)
        return summary

    def held_from_earlier(self, table, rows):
        """How many rows a dimension holds from earlier days. None may have a key that the source has mended since."""
        if table != "dim_patient":
            return 0
        held = self.wh.run(f"SELECT row_key FROM dw_suspended WHERE table_name = '{table}' AND released_by IS NULL")
        keys = Counter(key_of(json.loads(key)) for (key,) in held if key)
        winners, _ = settle(rows)
        assert not any(winners.get(key) for key in keys), "a row is held though its key has a good one"
        copies = Counter(key_of(row) for row in rows if row["id"] != BAD)
        return sum(count - copies[key] for key, count in keys.items())

    def goal(self, table, instant):
        state, rows = self.model[table], self.sources[SOURCE_OF[table]].rows
        return versioned(state, rows, instant) if table == "dim_patient" else mirrored(state, rows)

    def read(self):
        """The plan's tables and some of the ledger's, as of one instant."""
        found = {name: [] for name in (*SOURCE_OF, "dw_loads", "dw_runs", "dw_watermarks", "dss_completion_flag")}
        there = [name for (name,) in self.wh.run("SELECT table_name FROM information_schema.tables") if name in found]
        selects = [f"SELECT '{name}', CAST(to_json(t) AS TEXT) FROM {name} t" for name in there]
        for name, text in self.wh.run(" UNION ALL ".join(selects)) if selects else ():
            row = json.loads(text, parse_float=Decimal)
            found[name].append(row | {n: datetime.fromisoformat(row[n]) for n in TIMES if row.get(n)})
        return found

    def judge(self, began, is_whole):
        """Each table must be just as far along as the ledger says. Gives those that the guard should stop."""
        before, self.stored = self.stored, self.read()
        known = {entry["load_id"] for entry in before["dw_loads"]}
        stopped, unfinished = set(), set()
        for table in SOURCE_OF:
            entries = [e for e in self.stored["dw_loads"] if e["table_name"] == table and e["load_id"] not in known]
            done = {e["load_mode"] for e in entries if e["rows_read"] is not None}  # counts come with the commit
            goal = self.goal(table, began)
            is_guarded = live(table, self.model[table]) and not live(table, goal)
            if is_guarded or (table == "fact_visit" and "dim_patient" in stopped):
                stopped.add(table)
            elif is_whole:
                assert "verify" in done, entries
            if SOURCE_OF[table] == "visits" and done:
                self.follow_cursor(table, goal, done, before)
            elif done and table not in stopped:
                self.model[table] = goal
            if self.model[table] != self.goal(table, began):
                unfinished.add(table)
            assert table == "dim_patient" or self.rows_of(table) == self.model[table], table
        self.check_history()
        self.check_keys()
        if len(self.stored["dw_runs"]) > len(before["dw_runs"]):
            (flag,) = (row["dss_status"] for row in self.stored["dss_completion_flag"])
            assert flag != "1" or not (unfinished or stopped), "the flag is up over a wrong table"
            assert not is_whole or flag == ("0" if stopped else "1")
        return stopped

    def rows_of(self, table):
        rows = {key_of(row): filled(row | {"patient_key": None}) for row in self.stored[table]}
        assert len(rows) == len(self.stored[table]), f"{table} has a key twice"
        return rows

    def follow_cursor(self, table, goal, done, before):
        """A cursor's load must bring the rows from the watermark on. It may bring others, and the repair the rest."""
        state, rows, found = self.model[table], self.sources["visits"].rows, self.rows_of(table)
        winners, _ = settle(rows)
        marks = [int(w["watermark"]) for w in before["dw_watermarks"] if w["table_name"] == table and w["watermark"]]
        for key in state.keys() | goal.keys() | found.keys():
            allowed, winner = [goal.get(key)], winners.get(key)
            is_due = winner and (winner["stamp"] is None or winner["stamp"] >= max(marks, default=0))
            if "verify" not in done and not is_due:
                allowed.append(state.get(key))
            if not winner:  # a copy without a stamp loads if its rival lies under the watermark
                undated = (typed(row) for row in rows if key_of(row) == key and not row["stamp"] and row["n"] != BAD)
                allowed += [filled(state.get(key, {}) | row) for row in undated]
            assert found.get(key) in allowed, (table, key, done)
        self.model[table] = found

    def versions(self):
        real = [row for row in self.stored["dim_patient"] if not row.get("dw_placeholder")]
        real.sort(key=lambda row: row["dw_valid_from"])
        return {key: [row for row in real if key_of(row) == key] for key in map(key_of, real)}

    def check_history(self):
        def day_of(instant):
            return None if instant is None or instant.year == 9999 else sum(i < instant for i in self.instants[3:])

        found = self.versions()
        assert {
            key: [(filled(v), day_of(v["dw_valid_from"]), day_of(v["dw_valid_to"]), v["dw_is_current"]) for v in rows]
            for key, rows in found.items()
        } == {
            key: [(filled(v), day_of(v["dw_since"]), day_of(v.get("dw_until")), "dw_until" not in v) for v in versions]
            for key, versions in self.model["dim_patient"].items()
        }
        for key, versions in found.items():
            for (one, following), told in zip(
                itertools.pairwise(versions), self.model["dim_patient"][key], strict=False
            ):
                assert one["dw_valid_from"] < one["dw_valid_to"] <= following["dw_valid_from"], "versions overlap"
                if day_of(told["dw_until"]) == day_of(following["dw_valid_from"]):
                    assert one["dw_valid_to"] == following["dw_valid_from"]

    def check_keys(self):
        """At every moment, each fact points to the version of its time."""
        members, history = {row["dw_key"]: row for row in self.stored["dim_patient"]}, self.versions()
        assert len(members) == len(self.stored["dim_patient"])
        for fact in self.stored["fact_visit"]:
            patient, member = (fact["site"], fact["patient"]), members[fact["patient_key"]]
            if patient == (None, None):
                assert member["dw_placeholder"] == "not available"
            elif versions := history.get(patient):
                begun = [v for v in versions if v["dw_valid_from"] <= (fact["started"] or datetime.max)]
                assert member == (begun[-1] if begun else versions[0]), fact
            else:
                assert (key_of(member), member["dw_placeholder"]) == (patient, "inferred")


@pytest.mark.thorough
@pytest.mark.parametrize(("warehouse", "source"), [("duckdb", "postgresql"), ("postgresql", "duckdb")])
def test_nights(warehouse, source, new_db, monkeypatch):
    prepare_kills(monkeypatch)
    tally = Counter()
    while tally["nights"] < NIGHTS / 2 or not tally["kills"]:
        nights = Nights(new_db(warehouse), new_db(source), tally)
        nights.project(tally["projects"])
        for _ in range(10):
            nights.random.choice([nights.killed_night, nights.whole_night])()
            if tally["nights"] >= NIGHTS / 2 and tally["kills"]:
                break
    print(dict(sorted(tally.items())))
