"""A made-up clinic's records, and how they change from night to night."""

import csv
import random
import sqlite3
from collections.abc import Iterator
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import Any

from dwtools.capture.audit_layer import install_audit
from dwtools.tables import connect

_FIRST_NIGHT = datetime(2026, 3, 2)
_SCHEMA = """
CREATE TABLE clinicians (id INTEGER PRIMARY KEY, name TEXT, specialty TEXT);
CREATE TABLE patients (id INTEGER PRIMARY KEY, name TEXT, born DATE, zip TEXT, phone TEXT, payer_id INTEGER);
CREATE TABLE visits (id INTEGER PRIMARY KEY, patient_id INTEGER, clinician_id INTEGER, started TIMESTAMP,
    kind TEXT, status TEXT, charge DECIMAL(9,2), updated_at TIMESTAMP);
CREATE TABLE diagnoses (visit_id INTEGER, rank INTEGER, code TEXT, PRIMARY KEY (visit_id, rank));
CREATE TABLE registrations (entry INTEGER PRIMARY KEY, patient_id INTEGER, applies_from DATE, reason TEXT,
    has_left BOOLEAN, name TEXT, zip TEXT, phone TEXT, payer_id INTEGER, clinician_id INTEGER, referred_by TEXT,
    weight_kg INTEGER, smoker BOOLEAN);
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
_KINDS = {  # of visits, each with its share and its usual charge in cents
    "office": (60, 14000),
    "telehealth": (20, 8500),
    "wellness": (12, 21000),
    "urgent": (8, 32000),
}
_CODES = ["I10", "E11.9", "J06.9", "M54.50", "F41.1", "E78.5", "Z00.00", "K21.9", "J45.909", "R51.9"]
_PAYERS = ["Self-pay", "Medicare", "Medicaid", "Harbor Mutual", "Granite Health Plan", "Bayside Employees' Fund"]


class Clinic:
    def __init__(self, ehr: sqlite3.Connection, folder: Path) -> None:
        self.ehr = ehr
        self.folder = folder
        self.random = random.Random(2026)
        self.patients = self.visits = 0
        self.payers = [[i, name, f"{i * 7.5:.2f}", f"20{18 + i}-01-01"] for i, name in enumerate(_PAYERS, 1)]

    def _name(self) -> str:
        return f"{self.random.choice(_GIVEN)} {self.random.choice(_FAMILY)}"

    def _phone(self) -> str:
        return f"617-555-01{self.random.randrange(100):02}"

    def register(self, count: int, day: datetime) -> None:
        pick = self.random
        first = self.patients + 1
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
        self.ehr.execute(
            """INSERT INTO registrations (patient_id, applies_from, reason, has_left, name, zip, phone, payer_id,
                clinician_id, referred_by, weight_kg, smoker)
            SELECT id, ?, 'new', false, name, zip, phone, payer_id, id % 12 + 1, iif(id % 3, 'a friend', 'an insurer'),
                50 + id * 37 % 60, id % 7 = 0 FROM patients WHERE id >= ?""",
            (str(day.date()), first),
        )

    def note(self, patient: int, applies_from: str, reason: str = "update", **changes: Any) -> None:
        """Add the front desk's entry of a patient's details as of a date, which may be long past."""
        earlier = "SELECT * FROM registrations WHERE patient_id = ? AND applies_from <= ? ORDER BY applies_from DESC"
        found = self.ehr.execute(earlier, (patient, applies_from))
        row = dict(zip((column[0] for column in found.description), found.fetchone(), strict=True))
        row |= {"entry": None, "applies_from": applies_from, "reason": reason, **changes}
        self.ehr.execute(f"INSERT INTO registrations VALUES ({', '.join('?' * len(row))})", list(row.values()))

    def work(self, day: datetime) -> None:
        """Add a day's visits, and bill those that are a week old."""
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
        """Change the sources for each of three nights, and yield what happened."""
        ehr = self.ehr
        ehr.executescript(_SCHEMA)
        ehr.executemany(
            "INSERT INTO clinicians VALUES (?, ?, ?)",
            [(i, f"Dr {self._name()}", _SPECIALTIES[i % 5]) for i in range(1, 13)],
        )
        self.register(600, datetime(2025, 1, 6))
        self.note(7, "2026-01-12")  # checked, and found unchanged
        for days in range(20, 0, -1):
            self.work(_FIRST_NIGHT - timedelta(days=days))
        ehr.commit()
        install_audit(connect(self.folder / "clinic.sqlite").table("diagnoses"))
        yield "the first load"

        self.register(14, _FIRST_NIGHT)
        self.work(_FIRST_NIGHT)
        ehr.executemany(
            "UPDATE patients SET phone = ? WHERE id = ?",
            [(self._phone(), i) for i in self.random.sample(range(1, 600), 9)],
        )
        self.note(7, "2026-03-02", zip="02191", payer_id=2, clinician_id=3, phone="617-555-0177", smoker=False)
        self.note(8, "2026-03-02", has_left=True)
        self.payers[3][2] = "call us"
        (late,) = ehr.execute("DELETE FROM registrations WHERE patient_id = ? RETURNING *", (self.patients,))
        ehr.execute("UPDATE visits SET patient_id = ? WHERE id = ?", (self.patients, self.visits))
        yield (
            "a day's visits, new phone numbers, a patient who moves, one who is seen before being registered, "
            "and a bad cell in the payers' file"
        )

        ehr.execute(f"INSERT INTO registrations VALUES (NULL{', ?' * len(late[1:])})", late[1:])
        self.register(11, _FIRST_NIGHT + timedelta(days=1))
        self.work(_FIRST_NIGHT + timedelta(days=1))
        ehr.execute("DELETE FROM diagnoses WHERE rank = 3 AND visit_id % 97 = 0")
        ehr.execute("UPDATE visits SET charge = 0 WHERE id IN (41, 977)")  # written off by hand, with no new stamp
        ehr.execute("DELETE FROM visits WHERE id = 512")
        ehr.execute("ALTER TABLE patients ADD COLUMN language TEXT")
        ehr.execute("UPDATE patients SET language = 'Spanish' WHERE id % 9 = 0")
        self.note(7, "2025-06-01", payer_id=3, weight_kg=82)
        self.note(7, "2026-03-03", "correction", zip="02119", referred_by="a poster")
        self.note(7, f"{date.today().year + 2}-01-01", payer_id=4)
        self.payers[3][2] = "32.50"
        yield (
            "more visits, a new column, the payers' file corrected, three edits that the cursor cannot see, "
            "and a patient's late, corrected and postdated changes"
        )

    def publish(self) -> None:
        """Commit the database's changes, and write the payers' file."""
        self.ehr.commit()
        (self.folder / "incoming").mkdir(exist_ok=True)
        with (self.folder / "incoming" / "payers.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([["payer_id", "name", "copay", "contract_start"], *self.payers])
