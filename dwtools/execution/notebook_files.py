"""Where notebooks are: in the project, or else in the package."""

from pathlib import Path
from typing import Any

import nbformat

from dwtools.config.project import project_root
from dwtools.core.errors import ConfigError
from dwtools.core.names import suggest
from dwtools.execution.injection import INJECTED
from dwtools.plans.parameters import declared_in

_PACKAGE = Path(__file__).parent.parent
# In a wheel they are inside the package, and in a checkout beside it.
PACKAGED = _PACKAGE / "notebooks" if (_PACKAGE / "notebooks").is_dir() else _PACKAGE.parent / "notebooks"


def find_notebook(root: Path, name: str) -> Path:
    """Return a notebook's file from the project at `root`, or else the current project, or else the package."""
    folders = (root / "notebooks", project_root() / "notebooks", PACKAGED)
    for folder in folders:
        if (path := folder / f"{name}.ipynb").is_file():
            return path
    known = sorted({path.stem for folder in folders for path in folder.glob("*.ipynb")})
    raise ConfigError(f"There is no notebook {name!r} in {folders[0]}. {suggest(name, known)}")


def read_notebook(path: Path) -> Any:
    """Read a notebook, without the outputs and injected parameters of any earlier execution."""
    try:
        notebook = nbformat.v4.upgrade(nbformat.read(path, 4))
    except (OSError, ValueError, AttributeError, nbformat.ValidationError):
        raise ConfigError(f"{path} is not a readable notebook. Open and save it in JupyterLab.") from None
    # Outputs saved from a session at the keyboard may show values, and would pass for this run's.
    notebook.cells = [cell for cell in notebook.cells if INJECTED not in cell.metadata.get("tags", ())]
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = []
            cell.execution_count = None
    return notebook


def parameters_of(notebook: Any) -> dict[str, Any]:
    """Return the parameters that a notebook declares, with their defaults."""
    sources = (cell.source for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    return declared_in(next(sources, ""))
