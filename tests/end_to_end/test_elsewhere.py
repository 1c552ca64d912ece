"""A plan's paths follow its project, whatever the working directory, as under an orchestrator."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import dwtools as dw
from tests.mail.test_mail import serve  # noqa: F401 (a fixture)
from tests.support.helpers import ROOT, dwtools

pytestmark = pytest.mark.thorough

PLAN = """warehouse: wh
sensitive: [ssn]
tables:
  people: {from: in/people.csv, key: ssn, screens: screens.json}
  visits: {from: "ehr:visits", key: id, split: 2}
  "mart:visits": {from: "wh:visits", key: id}
"""
SUITE = '{"expectations": [{"type": "expect_column_values_to_not_be_null", "kwargs": {"column": "age"}}]}'


@pytest.fixture
def elsewhere(tmp_path_factory, monkeypatch):
    """Returns a function that leaves the project for an empty folder, which must stay empty."""
    folder = tmp_path_factory.mktemp("elsewhere")
    yield lambda: monkeypatch.chdir(folder)
    assert (Path.cwd(), list(folder.iterdir())) == (folder, [])


@pytest.fixture
def plan(new_db, write, tmp_path):
    ehr = new_db("sqlite")
    ehr.run("CREATE TABLE visits (id INTEGER PRIMARY KEY)", "INSERT INTO visits VALUES (1), (2), (3)")
    source = f"ehr: {Path(ehr.url.database).name}"
    write("params/connections.yml", f"wh: wh.duckdb\nmart: mart.duckdb\n{source}")
    write("params/connections.test.yml", f"wh: test.duckdb\nmart: test_mart.duckdb\n{source}")
    write("in/people.csv", "ssn,age\ncanary-1,1\ncanary-2,2\n")
    write("screens.json", SUITE)
    (tmp_path / "reports").mkdir()
    return write("params/plan.yml", PLAN)


def test_every_function_follows_the_plans_project(plan, elsewhere, serve, write, tmp_path):  # noqa: F811
    inbox = serve()
    elsewhere()
    run = dw.start_run(plan)
    run.load()
    summary = run.finish()
    assert (summary.verdict, summary.flags) == ("All 3 tables loaded and verified", "completion flag 1, 1 in mart")
    assert (tmp_path / f"reports/run-{run.id}.logs/visits.log").exists()
    assert dw.send_mail(summary) == []
    assert inbox.take("team")[0]["Subject"].strip().startswith(f"[{tmp_path.name}] nightly: All 3")
    assert (tmp_path / f"reports/nightly-{run.id}.html").exists()

    write("in/people.csv", "ssn,age\ncanary-1,1\ncanary-2,x\n")
    step = dw.plan_table("people", plan=plan)
    held = step.load()
    assert (held.held, "canary" in held._repr_html_(values=True)) == (1, False)
    assert step.reconcile().held == 1
    for given in (plan, dw.read_plan(plan)):
        assert dw.status(given).attention == ["people: loaded, 1 row held"]
        assert set(dw.lineage(given).tables) >= {"in/people.csv", "ehr:visits"}
        assert dw.promotion(given, to="test").tables["visits"].inserted == 3
    assert dw.backup(plan=plan).folder.parent == tmp_path / "backups"


def test_a_plan_in_no_project_follows_its_own_folder(elsewhere, write, tmp_path):
    plan = write("plan.yml", "warehouse: wh.duckdb\ntables: {a: {from: a.csv}}")
    write("a.csv", "id\n1\n")
    elsewhere()
    assert dw.plan_table("a", plan=plan).load().inserted == 1
    assert (tmp_path / "wh.duckdb").exists()


def test_the_runner_follows_the_plans_project(plan, elsewhere, serve, tmp_path, monkeypatch):  # noqa: F811
    inbox = serve()
    elsewhere()
    relative = os.path.relpath(plan)
    ran = dwtools("run", "nightly", "-p", "plan", relative)
    assert (ran.returncode, f"Report: {tmp_path / 'reports'}" in ran.stdout) == (0, True), ran.stderr
    assert len(inbox.take("team")) == 1
    other = dwtools("--env", "test", "status", "--plan", relative)
    assert (other.returncode, "people: never loaded" in other.stdout) == (1, True), other.stderr

    monkeypatch.setenv("SMTP_PASSWORD", "wrong")
    unsent = dwtools("run", "nightly", "-p", "plan", plan)
    assert (unsent.returncode, "All 3 tables loaded" in unsent.stdout) == (1, True)
    assert "refused the login" in unsent.stderr


def test_every_notebook_follows_the_plans_project_under_plain_papermill(elsewhere, tmp_path):
    shutil.copytree(ROOT / "params", tmp_path / "params")
    elsewhere()
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    more = {
        "nightly": [],
        "load": [],
        "reconcile": ["-p", "export", "differences.csv"],
        "validate": ["-p", "failures_to", "failures.csv"],
        "monitor": [],
        "profile": [],
        "propagate": [],
        "distribute": [],
        "star": [],
        "compare": ["-p", "new", "params/example/customers.csv"],
    }
    assert {*more, "tour"} == {notebook.stem for notebook in (ROOT / "notebooks").glob("*.ipynb")}
    for name, given in more.items():
        file = tmp_path / "params" / f"{name}.yml"
        command = [sys.executable, "-m", "papermill", ROOT / f"notebooks/{name}.ipynb", tmp_path / "out.ipynb", *given]
        command += ["-f", file] if file.exists() and name not in ("nightly", "monitor") else []
        command += ["-p", "plan", tmp_path / "params/plan.yml"]
        ran = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PATH": path})
        assert ran.returncode == 0, (name, ran.stderr)
    for made in ("differences.csv", "failures.csv", "reports/outgoing/invoices.csv"):
        assert (tmp_path / made).exists()
    assert dw.connect(tmp_path / "warehouse.duckdb").table("north.invoices").count() == 3
