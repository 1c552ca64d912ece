"""`dw.backup`: the plan says what there is to back up."""

import os
from pathlib import Path

from dwtools.config.project import DEFAULT_PLAN, Project, project_of, shown, within
from dwtools.governance.backup.results import Backup
from dwtools.governance.backup.writing import write_backup
from dwtools.plans.plan import read_plan
from dwtools.tables import Database
from dwtools.tables.database import as_database


def backup(
    folder: str | os.PathLike[str] | None = None,
    *,
    warehouse: Database | str | os.PathLike[str] | None = None,
    plan: str | os.PathLike[str] = DEFAULT_PLAN,
    manifest: str | os.PathLike[str] | None = None,
) -> Backup:
    """Write the warehouse and its marts, each as of one instant, and the project's plan and notebooks to a folder.

    Args:
        folder: A new one. By default it is under `backups/`, and named after the time.
        warehouse: One database to back up, instead of the plan's warehouse and marts.
        plan: The plan's file.
        manifest: A new file for a copy of the manifest, to be kept elsewhere.
    """
    project = project_of(plan)
    with within(project.folder):
        return _backup(project, folder, warehouse, manifest)


def _backup(
    project: Project,
    folder: str | os.PathLike[str] | None,
    warehouse: Database | str | os.PathLike[str] | None,
    manifest: str | os.PathLike[str] | None,
) -> Backup:
    root = project.folder
    plans = [project.plan] if project.plan.exists() else []
    notes = []
    if warehouse is None:
        planned = read_plan(shown(project.plan)).databases
        databases = {each.spelled if each.is_mart else each.database.label: each.database for each in planned}
    else:
        database = as_database(warehouse)
        databases = {database.label: database}
        if plans:
            notes.append(f"Only {database.label} was named, so any other database of the plan is left out.")
    into = None if folder is None else Path(folder)
    copy = None if manifest is None else Path(manifest)
    functions = sorted(root.glob("*.py")) if plans and ".py:" in project.plan.read_text("latin-1") else []
    return write_backup(databases, root, into, copy, [*plans, *functions], notes)
