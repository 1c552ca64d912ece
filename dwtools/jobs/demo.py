"""A made-up clinic, and three nights in its life."""

import csv
import random
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import chdir, closing
from datetime import date, datetime, timedelta
from pathlib import Path

from dwtools.core.errors import ConfigError
from dwtools.jobs import project
from dwtools.jobs.runner import run_notebook
from dwtools.jobs.summary import RunSummary

_MARK = ".dwtools-demo"
_FIRST_NIGHT = datetime(2026, 3, 2)
_PLAN = """warehouse: warehouse
tables:
  clinicians: {from: "ehr:clinicians"}
  patients: {from: "ehr:patients"}
  visits: {from: "ehr:visits", cursor: updated_at, lookback: 15 minutes}
  diagnoses: {from: "ehr:diagnoses"}
  payers: {from: incoming/payers.csv, key: payer_id, missing: delete}
"""
_SCHEMA = """
CREATE TABLE clinicians (id INTEGER PRIMARY KEY, name TEXT, specialty TEXT);
CREATE TABLE patients (id INTEGER PRIMARY KEY, name TEXT, born DATE, zip TEXT, phone TEXT, payer_id INTEGER);
CREATE TABLE visits (id INTEGER PRIMARY KEY, patient_id INTEGER, clinician_id INTEGER, started TIMESTAMP,
    kind TEXT, status TEXT, charge DECIMAL(9,2), updated_at TIMESTAMP);
CREATE TABLE diagnoses (visit_id INTEGER, rank INTEGER, code TEXT, PRIMARY KEY (visit_id, rank));
"""
_GIVEN = ["Ada", "Ben", "Chloé", "Dev", "Elena", "Femi", "Grace", "Hiro", "Inés", "Jon", "Kofi", "Lena", "Mei", "Omar"]
_FAMILY = [
    "Alvarez",
    "Brown",
    "Chen",
    "Dubois",
    "Evans",
    "Haddad",
    "Kim",
    "Müller",
    "Nguyen",
    "O'Neil",
    "Okafor",
    "Patel",
]
_SPECIALTIES = ["Family medicine", "Family medicine", "Pediatrics", "Cardiology", "Dermatology"]
_KINDS = {
    "office": (60, 14000),
    "telehealth": (20, 8500),
    "wellness": (12, 21000),
    "urgent": (8, 32000),
}  # share, cents
_CODES = ["I10", "E11.9", "J06.9", "M54.50", "F41.1", "E78.5", "Z00.00", "K21.9", "J45.909", "R51.9"]
_PAYERS = ["Self-pay", "Medicare", "Medicaid", "Harbor Mutual", "Granite Health Plan", "Bayside Employees' Fund"]


class Clinic:
    def __init__(self, ehr: sqlite3.Connection, folder: Path) -> None:
        self.ehr, self.folder, self.random = ehr, folder, random.Random(2026)
        self.patients = self.visits = 0
        self.payers = [[i, name, f"{i * 7.5:.2f}", f"20{18 + i}-01-01"] for i, name in enumerate(_PAYERS, 1)]

    def _name(self) -> str:
        return f"{self.random.choice(_GIVEN)} {self.random.choice(_FAMILY)}"

    def _phone(self) -> str:
        return f"617-555-01{self.random.randrange(100):02}"

    def register(self, count: int) -> None:
        pick = self.random
        for _ in range(count):
            self.patients += 1
            born = date(2025, 1, 1) - timedelta(days=round(pick.triangular(0, 95, 45) * 365))
            row = (
                self.patients,
                self._name(),
                str(born),
                f"021{pick.randrange(8, 46):02}",
                self._phone(),
                pick.randint(1, 6),
            )
            self.ehr.execute(
                "INSERT INTO patients (id, name, born, zip, phone, payer_id) VALUES (?, ?, ?, ?, ?, ?)", row
            )

    def work(self, day: datetime) -> None:
        """A day's visits, and the billing of those that are a week old."""
        pick = self.random
        for minute in sorted(pick.randrange(8 * 60, 18 * 60, 5) for _ in range(pick.randint(70, 110))):
            self.visits += 1
            started = day + timedelta(minutes=minute)
            (kind,) = pick.choices(list(_KINDS), [share for share, _ in _KINDS.values()])
            charge = round(_KINDS[kind][1] * pick.uniform(0.8, 1.6)) / 100
            ended = started + timedelta(seconds=pick.randint(600, 2400))
            row = (
                self.visits,
                pick.randint(1, self.patients),
                pick.randint(1, 12),
                str(started),
                kind,
                charge,
                str(ended),
            )
            self.ehr.execute("INSERT INTO visits VALUES (?, ?, ?, ?, ?, 'open', ?, ?)", row)
            codes = enumerate(pick.sample(_CODES, pick.randint(1, 3)), 1)
            self.ehr.executemany("INSERT INTO diagnoses VALUES (?, ?, ?)", [(self.visits, *code) for code in codes])
        billing = "UPDATE visits SET status = 'billed', updated_at = ? WHERE status = 'open' AND started < ?"
        self.ehr.execute(billing, (str(day + timedelta(hours=17)), str(day - timedelta(days=6))))

    def nights(self) -> Iterator[str]:
        """Change the sources, and say how."""
        ehr = self.ehr
        ehr.executescript(_SCHEMA)
        ehr.executemany(
            "INSERT INTO clinicians VALUES (?, ?, ?)",
            [(i, f"Dr {self._name()}", _SPECIALTIES[i % 5]) for i in range(1, 13)],
        )
        self.register(600)
        for days in range(20, 0, -1):
            self.work(_FIRST_NIGHT - timedelta(days=days))
        yield "the first load"

        self.register(14)
        self.work(_FIRST_NIGHT)
        ehr.executemany(
            "UPDATE patients SET phone = ? WHERE id = ?",
            [(self._phone(), i) for i in self.random.sample(range(1, 600), 9)],
        )
        self.payers[3][2] = "call us"
        yield "a day's visits, new phone numbers, and a bad cell in the payers' file"

        self.register(11)
        self.work(_FIRST_NIGHT + timedelta(days=1))
        ehr.execute("DELETE FROM diagnoses WHERE rank = 3 AND visit_id % 97 = 0")
        ehr.execute("UPDATE visits SET charge = 0 WHERE id IN (41, 977)")  # written off by hand, with no new stamp
        ehr.execute("DELETE FROM visits WHERE id = 512")
        ehr.execute("ALTER TABLE patients ADD COLUMN language TEXT")
        ehr.execute("UPDATE patients SET language = 'Spanish' WHERE id % 9 = 0")
        self.payers[3][2] = "32.50"
        yield "more visits, a new column, the payers' file corrected, and three edits that the cursor cannot see"

    def publish(self) -> None:
        self.ehr.commit()
        (self.folder / "incoming").mkdir(exist_ok=True)
        with (self.folder / "incoming" / "payers.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([["payer_id", "name", "copay", "contract_start"], *self.payers])


def play(folder: Path) -> Iterator[str | tuple[RunSummary, Path]]:
    """Make the project afresh. For each night, yield what happened at the clinic and then how the run went."""
    folder = folder.absolute()
    if (folder / _MARK).exists():
        for name in (
            "clinic.sqlite",
            "warehouse.duckdb",
            "warehouse.duckdb.wal",
            "params/plan.yml",
            "params/connections.yml",
        ):
            (folder / name).unlink(missing_ok=True)
        shutil.rmtree(folder / "reports", ignore_errors=True)
    elif folder.is_file() or (folder.exists() and any(folder.iterdir())):
        raise ConfigError(f"{folder} is not empty, and is not an earlier demo. Name a new folder.")
    project.create(folder, "ehr: clinic.sqlite\nwarehouse: warehouse.duckdb\n", _PLAN)
    (folder / _MARK).write_text("Running the demo again replaces this folder's databases, plan and reports.\n")
    with closing(sqlite3.connect(folder / "clinic.sqlite")) as ehr:
        clinic = Clinic(ehr, folder)
        for night, story in enumerate(clinic.nights(), 1):
            clinic.publish()
            yield f"Night {night}: {story}"
            with chdir(folder):
                outcome = run_notebook("nightly")
            yield outcome
