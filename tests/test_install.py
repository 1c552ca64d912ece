"""The package works away from its checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import duckdb
from conftest import ROOT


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
        "All 5 tables loaded and verified, with 3 rows repaired</h1>"
        in Path(demo.stdout.split("report: ")[1].splitlines()[0]).read_text()
    )
    with duckdb.connect("demo/warehouse.duckdb") as warehouse:
        assert warehouse.sql("SELECT count(*), count(language) FROM patients").fetchall() == [(625, 69)]


def test_importing_is_lazy():
    code = "import sys, dwtools.cli; sys.exit(bool({'pandas', 'duckdb', 'sqlalchemy', 'pyarrow'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
