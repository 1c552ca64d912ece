"""`dwtools demo`: a project for a made-up clinic, three nights in its life, and a delivery to its three sites."""

import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import chdir, closing
from importlib.resources import files
from pathlib import Path

from dwtools.core.errors import ConfigError
from dwtools.demo.clinic import Clinic
from dwtools.demo.output import CLINICS, create_output
from dwtools.dimensions.timeline import timeline
from dwtools.runner import init_project
from dwtools.runner.run import run_notebook
from dwtools.tables import connect
from dwtools.verdict.summary import RunSummary

HISTORY = "patient-7.html"
_MARK = ".dwtools-demo"


def play(folder: Path, warehouse: str | None = None) -> Iterator[str | tuple[RunSummary, Path]]:
    """Make the project afresh. For each night, and then the distribution, yield its story and how the run went."""
    folder = folder.absolute()
    if warehouse:
        _use_server(warehouse)
    _clear(folder)
    _create_project(folder, "${DEMO_WAREHOUSE}" if warehouse else "warehouse.duckdb")

    with closing(sqlite3.connect(folder / "clinic.sqlite")) as ehr:
        clinic = Clinic(ehr, folder)
        for night, story in enumerate(clinic.nights(), 1):
            clinic.publish()
            yield f"Night {night}: {story}"
            yield _run(folder, "nightly")

    with chdir(folder):
        timeline(connect("warehouse").table("dim_patient"), 7).to_html(folder / "reports" / HISTORY, values=True)
        create_output(connect("warehouse"), folder)
    yield "Next morning: each of three clinics gets its own visits, and all get the payers"
    yield _run(folder, "distribute")


def _use_server(warehouse: str) -> None:
    """Put the URL of an empty database on a server into DEMO_WAREHOUSE, so that no file holds its password."""
    database = connect(warehouse)
    if database.address.path:
        raise ConfigError("The demo makes its own database file. Give --warehouse the URL of a server.")
    if database.tables():
        raise ConfigError(f"{database.label} has tables already. Give the demo an empty database.")
    os.environ["DEMO_WAREHOUSE"] = database.address.url.render_as_string(hide_password=False)


def _clear(folder: Path) -> None:
    """Delete an earlier demo's databases, plan and reports. Any other folder must be new or empty."""
    if (folder / _MARK).exists():
        names = ["clinic.sqlite", "params/plan.yml", "params/connections.yml"]
        for database in ("warehouse", *CLINICS):
            names += [f"{database}.duckdb", f"{database}.duckdb.wal"]
        for name in names:
            (folder / name).unlink(missing_ok=True)
        shutil.rmtree(folder / "reports", ignore_errors=True)
    elif folder.is_file() or (folder.exists() and any(folder.iterdir())):
        raise ConfigError(f"{folder} is not empty, and is not an earlier demo. Name a new folder.")


def _create_project(folder: Path, warehouse: str) -> None:
    connections = f"ehr: clinic.sqlite\nwarehouse: {warehouse}\n"
    connections += "".join(f"{name}: {name}.duckdb\n" for name in CLINICS)
    plan = files(__name__).joinpath("plan.yml").read_text(encoding="utf-8")
    init_project.create(folder, connections, plan)
    (folder / _MARK).write_text("Running the demo again replaces this folder's databases, plan and reports.\n")


def _run(folder: Path, notebook: str) -> tuple[RunSummary, Path]:
    with chdir(folder):
        return run_notebook(notebook)
