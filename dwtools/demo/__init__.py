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
from dwtools.demo.output import CLINICS, open_output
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
        if (database := connect(warehouse)).address.path is None and database.tables():
            raise ConfigError(f"{database.label} has tables already. Give the demo an empty database.")
        if database.address.path:
            raise ConfigError("The demo makes its own database file. Give --warehouse the URL of a server.")
        os.environ["DEMO_WAREHOUSE"] = database.address.url.render_as_string(hide_password=False)
    if (folder / _MARK).exists():
        for name in (
            "clinic.sqlite",
            "warehouse.duckdb",
            "warehouse.duckdb.wal",
            *(f"{clinic}.duckdb{ending}" for clinic in CLINICS for ending in ("", ".wal")),
            "params/plan.yml",
            "params/connections.yml",
        ):
            (folder / name).unlink(missing_ok=True)
        shutil.rmtree(folder / "reports", ignore_errors=True)
    elif folder.is_file() or (folder.exists() and any(folder.iterdir())):
        raise ConfigError(f"{folder} is not empty, and is not an earlier demo. Name a new folder.")
    place = "${DEMO_WAREHOUSE}" if warehouse else "warehouse.duckdb"
    init_project.create(
        folder,
        f"ehr: clinic.sqlite\nwarehouse: {place}\n" + "".join(f"{name}: {name}.duckdb\n" for name in CLINICS),
        files(__name__).joinpath("plan.yml").read_text(encoding="utf-8"),
    )
    (folder / _MARK).write_text("Running the demo again replaces this folder's databases, plan and reports.\n")
    with closing(sqlite3.connect(folder / "clinic.sqlite")) as ehr:
        clinic = Clinic(ehr, folder)
        for night, story in enumerate(clinic.nights(), 1):
            clinic.publish()
            yield f"Night {night}: {story}"
            with chdir(folder):
                outcome = run_notebook("nightly")
            yield outcome
    with chdir(folder):
        timeline(connect("warehouse").table("dim_patient"), 7).to_html(folder / "reports" / HISTORY, values=True)
        open_output(connect("warehouse"), folder)
    yield "Next morning: each of three clinics gets its own visits, and all get the payers"
    with chdir(folder):
        outcome = run_notebook("distribute")
    yield outcome
