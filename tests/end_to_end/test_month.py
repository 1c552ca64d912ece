"""A month of nights at the demo's clinic, with faults, and a move from DuckDB to PostgreSQL."""

import sqlite3
from contextlib import closing, suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from importlib.resources import files
from pathlib import Path

import pytest

import dwtools as dw
from dwtools.config.yaml_file import read_yaml
from dwtools.demo.clinic import Clinic
from dwtools.execution import report
from dwtools.loading import pipeline
from dwtools.mail.deadline import watch
from dwtools.mail.notify import run_and_notify
from tests.mail.test_mail import LISTS, serve  # noqa: F401
from tests.support.databases import Db, in_order
from tests.support.helpers import dwtools, flag

ENTRIES = read_yaml(files("dwtools.demo") / "plan.yml")["tables"]
TABLES = {
    "visits": {"from": "ehr:visits", "cursor": "updated_at", "split": 2},
    "payers": ENTRIES["payers"],
    "dim_patient": {name: ENTRIES["dim_patient"][name] for name in ("kind", "from", "key", "cursor", "effective")},
    "fact_visit": ENTRIES["fact_visit"] | {"dimensions": {"patient_key": {"table": "dim_patient", "on": "patient_id"}}},
}
BAD_CELL, NO_FILE, KILLED, SILENT, EMPTY, NO_RUN, NO_MAIL, MOVE = range(5, 9), 11, 14, 17, 20, 23, 25, 28


class Killed(BaseException):
    pass


def day(night, hour=0):
    return datetime(2026, 3, 1, hour) + timedelta(days=night)


def play(night, resume=False):
    """A run as `dwtools run nightly` makes it, but for the notebook and the date."""

    def run():
        started = dw.start_run(dw.read_plan(), resume=resume)
        with closing(started):
            started.load()
            summary = started.finish()
        page = Path("reports", f"nightly-{summary.run_id}.html").absolute()
        report.write(page, "nightly", summary, None)
        return replace(summary, seconds=60), page

    return run_and_notify("nightly", "params/plan.yml", run, now=day(night, 3).replace(tzinfo=UTC))[0]


def fail_once(patch, table, error):
    commit, left = pipeline.commit_plan, [error]

    def faulty(plan, *arguments):
        if plan.load.name == table and left:
            raise left.pop()
        commit(plan, *arguments)

    patch.setattr(pipeline, "commit_plan", faulty)


def work(clinic, night):
    clinic.register(1, day(night))
    clinic.work(day(night))
    clinic.note(night, str(day(night - 4).date()), zip=f"{night:05}")  # late
    clinic.payers[3][2] = "call us" if night in BAD_CELL else f"{night}.50"
    if night == SILENT:
        clinic.ehr.executescript("UPDATE visits SET charge = 0.01 WHERE id = 3; DELETE FROM visits WHERE id = 4")
    clinic.publish()
    if night in (NO_FILE, EMPTY):
        payers = Path("incoming/payers.csv")
        payers.unlink() if night == NO_FILE else payers.write_text(payers.read_text().splitlines()[0])


@pytest.mark.thorough
def test_a_month_of_nights(new_db, write, serve, monkeypatch, tmp_path):  # noqa: F811
    inbox, warehouse = serve(LISTS + "deadline: 07:00 UTC\n"), Db("duckdb", dw.connect("w.duckdb").address.url)
    write("params/plan.yml", f"warehouse: warehouse\nretry_wait: 0 seconds\ntables: {TABLES}\n")
    write("params/connections.yml", "ehr: clinic.sqlite\nwarehouse: w.duckdb\n")
    statuses, mails = {}, {"team": {}, "oncall": {}, "head": {}}
    with closing(sqlite3.connect("clinic.sqlite")) as ehr:
        clinic = Clinic(ehr, tmp_path)
        next(clinic.nights())
        for night in range(1, 31):
            work(clinic, night)
            with pytest.MonkeyPatch.context() as patch:
                if night == 3:
                    fail_once(patch, "visits", dw.TransientError("ehr: the connection was lost"))
                if night == KILLED:
                    fail_once(patch, "fact_visit", Killed())
                    with suppress(Killed):
                        play(night)
                    assert (flag(warehouse), dw.status(dw.read_plan()).run.status) == ("I", "dead")
                if night == NO_MAIL:
                    patch.setenv("SMTP_PASSWORD", "expired")
                if night == MOVE:
                    dw.backup("backup")
                    warehouse = new_db("postgresql")
                    assert dw.restore("backup", warehouse.dw).ok
                    write("params/connections.yml", f"ehr: clinic.sqlite\nwarehouse: {warehouse.spelled}\n")
                if night != NO_RUN:
                    summary = play(night, resume=night == KILLED)
                    statuses[night] = summary.exit_status
                    assert flag(warehouse) == ("0" if summary.exit_status == 2 else "1")
                    assert sum(table.repaired for table in summary.tables) == 2 * (night == SILENT)
                    modes = {table.name: table.entry.load_mode for table in summary.tables}
                    assert night == 1 or modes["visits"] == modes["dim_patient"] == "incremental"
                assert watch(day(night, 7).replace(tzinfo=UTC)).met == (night != NO_RUN)
            for who, sent in mails.items():
                if subjects := [mail["Subject"].split("] ")[1] for mail in inbox.take(who)]:
                    (sent[night],) = subjects

        assert {night: status for night, status in statuses.items() if status} == {
            **dict.fromkeys(BAD_CELL, 1),
            **dict.fromkeys([NO_FILE, EMPTY], 2),
        }
        assert mails["team"].keys() == statuses.keys() - {NO_MAIL}
        assert mails["team"][SILENT] == "nightly: All 4 tables loaded and verified, with 2 rows repaired"
        assert list(mails["oncall"]) == [*BAD_CELL, NO_FILE, EMPTY]
        assert mails["head"] == {
            7: "nightly: Escalation after 3 runs: payers",
            9: "nightly: Escalation over: payers",
            NO_RUN: "nightly: Escalation: missed the deadline of 24 Mar 2026, 07:00 UTC",
        }

        # The last night is a real one.
        ehr.executescript("UPDATE visits SET charge = 0.02 WHERE id = 5")
        assert dwtools("run", "nightly").returncode == 0
        (mail,) = inbox.take("team")
        assert [Path(part.get_filename()).suffixes[-1] for part in mail.iter_attachments()] == [".html", ".log"]

        valid = """SELECT zip FROM registrations r WHERE r.patient_id = v.patient_id AND applies_from <= started
            ORDER BY applies_from DESC, entry DESC LIMIT 1"""
        visits = ehr.execute(f"SELECT id, printf('%.2f', charge), status, ({valid}) FROM visits v").fetchall()
    star = "SELECT id, charge, status, zip FROM fact_visit JOIN dim_patient ON dw_key = patient_key"
    assert warehouse.rows(star) == in_order((id, Decimal(charge), *rest) for id, charge, *rest in visits)
    assert dw.diff(dw.connect("ehr").table("visits"), warehouse.table("visits"), key="id").ok
    assert dw.diff("incoming/payers.csv", warehouse.table("payers"), key="payer_id").ok
    assert dw.trail(warehouse.dw).ok
