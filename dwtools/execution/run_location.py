"""Which project and which plan a run of a notebook is of. A faulty file is no error here: the run will tell of it."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from dwtools.config.options import folded
from dwtools.config.project import DEFAULT_PLAN, Project, project_of, project_root, shown, within
from dwtools.config.yaml_file import read_yaml
from dwtools.core.errors import ConfigError
from dwtools.execution.notebook_files import find_notebook, parameters_of, read_notebook


class RunLocation(NamedTuple):
    home: Path  # the project that has its notebook and its parameters
    folder: Path  # the project that it runs in
    plan_file: Path | None  # if its parameter `plan` names a file
    plan: str  # what its plan is called: the file that lists its tables, or "" if none does
    warehouse: str | None  # if a parameter replaces the plan's


def locate(name: str, file: Path | None = None, given: Mapping[str, Any] = {}) -> RunLocation:
    """Follow the plan that the command line names, or else that of the parameters file or the notebook."""
    project = _project(given.get("plan"))
    home = project.folder if project else _home(file)
    file = file.absolute() if file else home / "params" / f"{name}.yml"
    declared: dict[str, Any] = {}
    in_file: dict[str, Any] = {}
    with suppress(ConfigError):
        declared = parameters_of(read_notebook(find_notebook(home, name)))
    with suppress(ConfigError):
        in_file = folded(read_yaml(file))
    values = {**declared, **in_file, **given}

    plan = values.get("plan") or DEFAULT_PLAN
    with within(home):
        project = project or _project(plan)
    folder = project.folder if project else home
    with within(folder):
        if not values.get("tables"):
            plan_name = shown(project.plan) if project else str(plan)
        elif in_file.get("tables") and "tables" not in given:
            plan_name = shown(file)
        else:
            plan_name = ""
    replacing = given if values.get("tables") else values  # a file that lists the tables names their own warehouse
    warehouse = str(replacing["warehouse"]) if replacing.get("warehouse") else None
    return RunLocation(home, folder, project.plan if project else None, plan_name, warehouse)


def _home(file: Path | None) -> Path:
    """Return the current project or, outside any, the one in whose params folder the parameters file is."""
    root = project_root()
    if file and not (root / "params").is_dir() and file.absolute().parent.name == "params":
        return file.absolute().parent.parent.resolve()
    return root


def _project(plan: object) -> Project | None:
    """Return a plan's project, if `plan` names a plan's file. A user's own notebook may mean anything by that name."""
    if not str(plan).lower().endswith((".yml", ".yaml")):
        return None
    try:
        project = project_of(str(plan))
    except ConfigError:
        return None
    return project if project.plan.is_file() else None
