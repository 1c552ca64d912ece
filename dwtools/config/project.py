"""The project folder, and the paths that its files give."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from dwtools.core.errors import ConfigError

DEFAULT_PLAN = "params/plan.yml"
Method = TypeVar("Method", bound=Callable[..., Any])

_entered: ContextVar[Path | None] = ContextVar("project", default=None)  # worker threads inherit it


class Project(NamedTuple):
    folder: Path
    plan: Path


_used: Project | None = None  # by the whole process


def project_root() -> Path:
    """Return the project of the plan in hand, or else that of `use_project`, or else the working directory's."""
    return _entered.get() or (_used.folder if _used else _around_here())


def _around_here() -> Path:
    """Return the working directory or, within `notebooks/`, `params/` or `reports/`, the project around it."""
    here = Path.cwd()
    for folder in (here, *here.parents):
        if folder.name in ("notebooks", "params", "reports") and (folder.parent / "params").is_dir():
            return folder.parent
    return here


def project_of(plan: str | os.PathLike[str]) -> Project:
    """Return a plan's file and its project, which is the nearest folder around it that has a `params/`.

    A plan in no such folder belongs to the current project or, if there is none, to its own folder.
    """
    current = project_root()
    file = Path(os.path.normpath(in_project(os.fspath(plan), current)))
    if _used and file == _used.plan:
        return _used
    for folder in file.parents:
        if (folder / "params").is_dir() or (folder == current and not Path(plan).is_absolute()):
            break
    else:
        if (current / "params").is_dir():
            return Project(current, file)
        folder = file.parent
    return Project(folder.resolve(), folder.resolve() / file.relative_to(folder))


def use_project(plan: str | os.PathLike[str] = DEFAULT_PLAN) -> Project:
    """Make a plan's project the one in which this process finds connections, parameters and sensitive columns.

    The working directory stays as it is. Returns the project's `folder` and the `plan`, as absolute paths.
    """
    global _used
    with within(_around_here()):
        project = project_of(plan)
    if not project.folder.is_dir():
        raise ConfigError(f"There is no plan {plan}, and no project around it. Check its path.")
    _used = project
    return project


@contextmanager
def within(folder: Path) -> Iterator[None]:
    """Within the block, make this folder the project."""
    token = _entered.set(folder)
    try:
        yield
    finally:
        _entered.reset(token)


def in_own_project(method: Method) -> Method:
    """Make a method work within the folder that is its object's `project`, wherever it is called from."""

    @wraps(method)
    def within_it(self: Any, *arguments: Any, **options: Any) -> Any:
        with within(self.project):
            return method(self, *arguments, **options)

    return cast(Method, within_it)


def in_project(spelled: str, root: Path | None = None) -> Path:
    """Return a path that was written on any system. A relative one starts at the project's folder.

    The messages do not quote it, since it may be a mistyped URL.
    """
    path = (root or project_root()) / os.path.expanduser(spelled)  # noqa: PTH111 (never raises)
    if os.path.lexists(path):
        return path
    if re.search(r"[\0-\x1f\x85\u2028\u2029]", spelled):
        raise ConfigError(
            "The path holds a tab or a line break, as a backslash between double quotes gives. Write it with /."
        )
    if os.name != "nt" and re.match(r"[A-Za-z]:[\\/]|\\\\", spelled):
        raise ConfigError("The path starts at a Windows drive or share, which this machine lacks. Give its path here.")
    return (root or project_root()) / os.path.expanduser(spelled.replace("\\", "/"))  # noqa: PTH111


def is_there(file: Path) -> bool:
    """Return whether an optional YAML file exists. Refuse one under nearly its name, which would be ignored."""
    if os.path.lexists(file):
        return True
    near = re.compile(re.escape(file.stem) + r"\.ya?ml(\.txt|\.ya?ml)?", re.IGNORECASE)
    if other := next((path for path in file.parent.glob("*") if near.fullmatch(path.name)), None):
        raise ConfigError(f"{shown(other)} is not read under that name. Rename it to {file.name}.")
    return False


def shown(file: Path) -> str:
    """Return a file's path as messages name it."""
    root = project_root()
    file = Path(os.path.normpath(file))
    return (file.relative_to(root) if file.is_relative_to(root) else file).as_posix()
