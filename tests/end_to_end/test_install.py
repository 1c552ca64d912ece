"""The package works away from its checkout."""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import duckdb
import pytest

import dwtools as dw
from tests.support.helpers import ROOT, dwtools


@pytest.mark.thorough
def test_the_demo_runs_from_a_wheel_built_from_a_git_url(tmp_path):
    """Only dwtools is installed anew. Its dependencies are this environment's."""
    clone, site = tmp_path / "clone", tmp_path / "site"
    for name in ("dwtools", "notebooks"):
        shutil.copytree(ROOT / name, clone / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, clone)
    identity = ["-c", "user.name=tests", "-c", "user.email=tests@example.org"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy"]):
        subprocess.run(["git", *command], cwd=clone, check=True, capture_output=True)
    install = ["pip", "install", "--no-deps", "--no-build-isolation", "--no-cache", "--offline", "--target", site]
    subprocess.run([sys.executable, "-m", "uv", *install, f"git+{clone.as_uri()}"], check=True)
    shutil.rmtree(clone)
    assert (site / "dwtools/notebooks/nightly.ipynb").exists()

    demo = subprocess.run(
        [sys.executable, "-m", "dwtools", "demo"],
        env=os.environ | {"PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
    )
    assert demo.returncode == 0, demo.stderr
    assert "but 1 row is held" in demo.stdout
    assert (
        "All 15 tables loaded and verified, with 3 rows repaired; 1 screen failed</h1>"
        in Path(demo.stdout.split("report: ")[1].splitlines()[0]).read_text()
    )
    with duckdb.connect("demo/warehouse.duckdb") as warehouse:
        assert warehouse.sql("SELECT count(*), count(language) FROM patients").fetchall() == [(625, 69)]
    check_history(dw.connect("demo/warehouse.duckdb"))
    check_star(dw.connect("demo/warehouse.duckdb"))
    assert "2 datasets to 3 workspaces" in demo.stdout
    check_clinics()


@pytest.mark.thorough
def test_the_demo_runs_on_postgresql(new_db, tmp_path):
    warehouse = new_db("postgresql")
    assert dwtools("demo", "--warehouse", warehouse.spelled).returncode == 0
    check_history(warehouse.dw)
    check_star(warehouse.dw)
    check_clinics()
    assert not any(b"canary" in path.read_bytes() for path in (tmp_path / "demo").rglob("*") if path.is_file())
    assert "has tables already" in dwtools("demo", "--warehouse", warehouse.spelled).stderr


def check_history(warehouse):
    """Patient 7 has a late change, a correction, a postdated change and a column of every type. Patient 8 left."""
    rows = dw.timeline(warehouse.table("dim_patient"), 7).rows.to_arrow().to_pydict()
    assert [str(start.date()) for start in rows["dw_valid_from"][:4]] == [
        "2025-01-06",
        "2025-06-01",
        "2026-01-12",
        "2026-03-02",
    ]
    assert (rows["payer_id"], rows["dw_is_current"].index(True), rows["zip"][2:4]) == (
        [4, 3, 4, 2, 4],
        3,
        ["02139", "02119"],
    )
    everywhere = {"referred_by": "a friend", "phone": "617-555-0177", "dw_current_payer_id": 2, "dw_durable_key": 7}
    everywhere |= {"clinician_id": 3, "dw_previous_clinician_id": 8}
    assert {name: set(rows[name]) for name in everywhere} == {name: {value} for name, value in everywhere.items()}
    profile = warehouse.query(f"SELECT weight_kg, smoker FROM dim_patient_mini WHERE dw_key = {rows['dw_mini_key'][0]}")
    assert profile.to_arrow().to_pylist() == [{"weight_kg": "60 to < 80", "smoker": False}]
    assert warehouse.table("dim_patient_current").count() == 624
    assert "02119" in Path("demo/reports/patient-7.html").read_text()


def check_star(warehouse):
    """Every way through the star gives the clinic's own total."""
    total = "round(sum({}), 2) AS total".format
    weighted = """fact_visit f JOIN bridge_diagnosis b ON b.dw_group_key = diagnosis_group_key
        AND started >= b.dw_valid_from AND started < b.dw_valid_to JOIN dim_diagnosis d ON d.dw_key = diagnosis_key"""
    expected = dw.connect("demo/clinic.sqlite").query("SELECT sum(round(charge * 100)) FROM visits").to_arrow()[0][0]
    for sql in (
        f"SELECT {total('charge')} FROM fact_visit JOIN dim_patient ON dw_key = patient_key AND name IS NOT NULL",
        f"SELECT {total('charge * dw_weight')} FROM {weighted}",
        f"SELECT {total('charged')} FROM finance.weekly_billing JOIN finance.dim_patient ON dw_key = patient_key",
    ):
        assert warehouse.query(sql).to_arrow()[0][0].as_py() * 100 == expected.as_py()
    assert dw.pivot(warehouse.table("cube_charges"), rows="specialty").loc["All", "charges"] * 100 == expected.as_py()


def check_clinics():
    """Each has the visits of its own four clinicians, and all the payers."""
    for name, first in (("harbor", 1), ("hillside", 5), ("midtown", 9)):
        own = f"SELECT id FROM visits WHERE clinician_id BETWEEN {first} AND {first + 3} ORDER BY id"
        with duckdb.connect(f"demo/{name}.duckdb") as clinic, closing(sqlite3.connect("demo/clinic.sqlite")) as ehr:
            assert clinic.sql("SELECT cp__visit_id FROM out_visits ORDER BY 1").fetchall() == list(ehr.execute(own))
            assert clinic.sql("SELECT count(*) FROM out_payers").fetchall() == [(6,)]


def test_importing_is_lazy():
    code = "import sys, dwtools.cli; sys.exit(bool({'pandas', 'duckdb', 'sqlalchemy', 'pyarrow'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
