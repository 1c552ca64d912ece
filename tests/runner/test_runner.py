"""Notebooks, run for real: through `dwtools run`, plain papermill and nbval."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import psutil
import pytest

import dwtools as dw
from dwtools import ConfigError
from dwtools.plans.parameters import from_command_line
from dwtools.runner.run import run_notebook
from tests.support import servers
from tests.support.helpers import ROOT, dwtools, flag, wait_for


@pytest.fixture
def project(duck, write):
    write("params/connections.yml", f"wh: {duck.url.database}")
    write("params/plan.yml", "warehouse: wh\ntables:\n  a: {from: a.csv, key: id}\n  b: {from: b.csv, key: id}")
    write("a.csv", "id,v\n1,1\n")
    write("b.csv", "id,v\n1,1\n")
    return duck


def add_cell(source, before):
    """Copy the nightly notebook into the project, with a cell of the user's own."""
    notebook = nbformat.read(ROOT / "notebooks/nightly.ipynb", 4)
    at = next(i for i, cell in enumerate(notebook.cells) if cell.cell_type == "code" and before in cell.source)
    notebook.cells.insert(at, nbformat.v4.new_code_cell(source))
    Path("notebooks").mkdir(exist_ok=True)
    nbformat.write(notebook, "notebooks/nightly.ipynb")


def report(run):
    return Path(re.search("Report: (.*)", run.stdout)[1]).read_text()


@pytest.mark.thorough
def test_a_failed_table_is_mended_by_the_command_in_the_report(project, new_db, write, monkeypatch):
    ehr = new_db("postgresql")
    ehr.run("CREATE TABLE people (id INT PRIMARY KEY, name TEXT, born DATE)")
    ehr.run("INSERT INTO people VALUES (1, 'Ann Patient', '1990-01-01'), (2, 'Bo Patient', 'infinity')")
    write(
        "params/connections.yml", f"wh: {project.url.database}\nehr: {ehr.spelled.replace(servers.PASSWORD, '${PW}')}"
    )
    write("params/plan.yml", "warehouse: wh\ntables:\n  <b>late: {from: late.csv}\n  people: {from: 'ehr:people'}")
    add_cell(
        "from IPython.display import HTML, display\nprint('own ' + 'output')\n"
        "display(HTML('<em>kept</em><scr' + 'ipt>1</scr' + 'ipt><img src=\"//127.0.0.1/x.png\">'))\n"
        "dw.connect('ehr').table('people')",
        before="check()",
    )
    decoy = {"argv": ["false"], "display_name": "Another Python", "language": "python"}
    monkeypatch.setenv("JUPYTER_PATH", str(write("jupyter/kernels/python3/kernel.json", json.dumps(decoy)).parents[2]))
    monkeypatch.setenv("PW", servers.PASSWORD)

    run = dwtools("run", "nightly")
    page = report(run)
    assert (run.returncode, flag(project), project.table("people").count()) == (2, "0", 1)
    assert page.index("1 of 2 tables did not load") < page.index("no file late.csv") < page.index("own output")
    assert all(part in page for part in ("id = 2", "<em>kept</em>", "data:image/svg+xml", "&lt;b&gt;late"))
    assert not re.search(r"<script|<link|<b>|(src|href)=\"(http|//)", page)
    assert "dwtools load &#39;&lt;b&gt;late&#39;" in page

    write("late.csv", "id\n1\n")
    rerun = dwtools("run", "load", "-p", "table", "<b>late")
    assert (rerun.returncode, flag(project)) == (0, "1")
    held = dwtools("run", "load", "-p", "source", "ehr:people", "-p", "full", "true")
    assert held.returncode == 1
    assert "people loaded and verified, but 1 row is held" in report(held)
    assert Path("reports/index.html").read_text().count('.html">') == 3
    everything = (
        run.stdout + run.stderr + "".join(path.read_text() for path in Path("reports").rglob("*") if path.is_file())
    )
    assert not re.search(f"{servers.PASSWORD}|Patient", everything)


@pytest.mark.parametrize(
    ("cell", "before", "message"),
    [
        ("1 / 0", "read_plan", "ZeroDivisionError"),
        ("import os; os._exit(0)", "run.load()", "The kernel died"),
        ("import sys; sys.exit(0)", "run.finish()", "exited before its last cell"),
        (
            "run.finish = lambda: dw.load('a.csv', tonight.tables[0].target, key='id')",
            "run.finish()",
            "never recorded",
        ),
    ],
)
@pytest.mark.thorough
def test_a_run_that_does_not_finish_is_reported_and_is_not_green(project, cell, before, message):
    add_cell(cell, before)
    run = dwtools("run", "nightly")
    assert (run.returncode, flag(project)) == (2, "0")
    assert "The run did not finish" in report(run)
    assert message in report(run)


@pytest.mark.thorough
def test_a_failed_check_counts_beside_loads(project, write):
    write("other.csv", "id,v\n1,2\n")
    write("bad.csv", "id,v\n1,x\n")
    cell = """target = tonight.tables[0].target
dw.reconcile("other.csv", target, key="id").check()
dw.load("bad.csv", target, key="id", dry_run=True).check()"""
    add_cell(cell, "run.finish()")
    run = dwtools("run", "nightly")
    assert run.returncode == 1
    assert "a: 1 row different" in report(run) and "1 suspended" in report(run)


@pytest.mark.parametrize("line", ["warehouse: “wh”", "warehouse:\xa0wh", "warehouse:\twh", "warehouse\xa0: wh\xa0"])
def test_the_flag_falls_if_the_plan_is_refused_for_the_line_that_names_its_warehouse(project, write, line):
    run = dw.start_run()
    run.load()
    assert run.finish().flag == "1"
    write("params/plan.yml", Path("params/plan.yml").read_text().replace("warehouse: wh", line))
    with pytest.raises(ConfigError, match="line 1"):
        run_notebook("nightly")
    assert flag(project) == "0"


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("Bob’s.duckdb", "Bob’s.duckdb"),
        ("Bob's#2.duckdb", "Bob's#2.duckdb  # the 'new' one\r"),
        ("Bob's #2.duckdb", '"Bob\'s #2.duckdb" # the "new" one'),
        ("below.duckdb", "\n  below.duckdb"),
    ],
)
def test_the_flag_falls_after_a_syntax_error_however_the_warehouse_is_named(tmp_path, write, name, written):
    write("a.csv", "id\n1\n")
    plan = f"warehouse: {written}\ntables:\n  t: {{from: a.csv, key: id}}\n"
    write("params/plan.yml", plan)
    run = dw.start_run()
    run.load()
    assert run.finish().flag == "1"
    write("params/plan.yml", plan + "  u: {from: [\n")
    with pytest.raises(ConfigError):
        run_notebook("nightly")
    assert dw.connect(tmp_path / name).table("dss_completion_flag").to_arrow()["dss_status"].to_pylist() == ["0"]


@pytest.mark.parametrize(("stop", "seconds", "flagged"), [("kill", 1, "I"), ("terminate", 30, "0")])
@pytest.mark.thorough
def test_the_kernel_ends_with_its_runner(project, stop, seconds, flagged):
    add_cell("import os, pathlib\npathlib.Path(f'{os.getpid()}.pid').touch()\nsum(range(10**12))", "run.load()")
    with subprocess.Popen([sys.executable, "-m", "dwtools", "run", "nightly"]) as runner:
        try:
            kernel = psutil.Process(int(wait_for(lambda: next(Path().glob("*.pid"), None)).stem))
        finally:
            getattr(runner, stop)()

    def ended():
        try:
            return kernel.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(ended, seconds)
    assert flag(project) == flagged
    assert "did not finish" in Path("reports/index.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nightly", "-p", "paln", "x"], "no parameter 'paln'. Did you mean 'plan'"),
        (["nightly", "-p", "warehouse", "postgresql://etl:canary-123@127.0.0.1/wh"], "holds a password"),
        (["nightly", "-p", "plan", "other.yml"], "no plan other.yml"),
        (["nightly", "postgresql://etl:canary-123@127.0.0.1/wh"], "extra argument"),
        (["load", "-p", "table", "a", "-p", "missing", "drop"], "'delete' or 'keep'"),
        (["nigthly"], "Did you mean 'nightly'"),
    ],
)
@pytest.mark.thorough
def test_a_mistake_is_refused_before_anything_runs(project, arguments, message):
    run = dwtools("run", *arguments)
    assert (run.returncode, message in run.stderr, "canary" in run.stderr) == (2, True, False)
    assert not Path("reports").exists()
    assert not project.dw.address.path.exists()


@pytest.mark.parametrize(
    ("text", "default", "value"),
    [
        ("007", None, "007"),
        ("1.10", None, "1.10"),
        ("7", "", "7"),
        ("7", None, 7),
        ("0.50", 1.0, 0.5),
        ("True", None, True),
        ('["a"]', None, ["a"]),
    ],
)
def test_command_line_values(text, default, value):
    assert repr(from_command_line("p", text, default)) == repr(value)


@pytest.mark.thorough
def test_plain_papermill(project, write):
    def papermill(*arguments):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        command = [sys.executable, "-m", "papermill", ROOT / "notebooks/nightly.ipynb", "out.ipynb", *arguments]
        return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PATH": path})

    assert "Did you mean 'plan'" in papermill("-p", "paln", "x").stderr
    assert not project.dw.address.path.exists()
    assert (papermill("-f", "params/plan.yml").returncode, flag(project)) == (0, "1")
    write("b.csv", "")
    assert (papermill("-f", ROOT / "params/nightly.yml").returncode, flag(project)) == (1, "0")


@pytest.mark.thorough
def test_the_notebooks_are_stripped_and_pass_nbval(tmp_path):
    for folder in ("notebooks", "params"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    notebooks = [nbformat.read(path, 4) for path in Path("notebooks").glob("*.ipynb")]
    assert not any(cell.get("outputs") or cell.get("execution_count") for n in notebooks for cell in n.cells)
    run = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "--nbval-lax",
            "--nbval-current-env",
            "--ignore=notebooks/tour.ipynb",
            "notebooks",
        ],
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout
    assert (tmp_path / "warehouse.duckdb").exists()


@pytest.mark.thorough
def test_the_demo_leaves_other_folders_alone(write):
    write("mine/params/plan.yml", "mine")
    assert dwtools("demo", "mine").returncode == 2
    assert Path("mine/params/plan.yml").read_text() == "mine"


@pytest.mark.thorough
def test_a_run_covers_its_marts(project, new_db, write):
    mart = new_db("duckdb")
    write("params/connections.yml", f"wh: {project.url.database}\nfinance: {mart.url.database}\nlost: lost.duckdb")
    write("lost.duckdb", "damaged")
    plan = "warehouse: wh\ntables:\n  'finance:a': {from: 'wh:a'}\n  'lost:a': {from: 'wh:a'}\n  a: {from: a.csv}"
    write("params/plan.yml", plan)
    run = dwtools("run", "nightly")
    assert (run.returncode, flag(project), flag(mart), mart.read("a")) == (2, "1", "1", [(1, 1)])
    assert "1 of 3 tables did not load (lost could not be reached)" in run.stdout
    assert "completion flag 1, 1 in finance" in report(run)

    write("params/plan.yml", plan.replace("a.csv", "a.csv, keys: id"))
    with pytest.raises(ConfigError, match="no option 'keys'"):
        run_notebook("nightly")
    assert (flag(project), flag(mart)) == ("0", "0")
