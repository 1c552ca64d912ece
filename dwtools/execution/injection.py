"""The cell that gives a notebook its parameters.

papermill's own turns a tuple, a date, a decimal or a path into text, and a mapping's keys too.
"""

import math
from collections.abc import Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from pathlib import PurePath
from typing import Any

import nbformat

from dwtools.config.scalars import Spelled
from dwtools.core.errors import ConfigError

INJECTED = "injected-parameters"  # papermill's tag for the cell


def inject(notebook: Any, parameters: Mapping[str, Any]) -> None:
    """Add a cell that assigns the parameters, below the one that declares them."""
    if not parameters:
        return
    lines = [f"{name} = {_expression(name, value)}" for name, value in parameters.items()]
    cell = nbformat.v4.new_code_cell("\n".join(["# Parameters", *lines]), metadata={"tags": [INJECTED]})
    tags = [each.metadata.get("tags", ()) for each in notebook.cells]
    declaring = next(position for position, cell_tags in enumerate(tags) if "parameters" in cell_tags)
    notebook.cells.insert(declaring + 1, cell)


def _expression(name: str, value: Any) -> str:
    """Return Python source that gives an equal value of the same kind, and binds no name in the notebook."""
    if isinstance(value, Spelled):
        return f'__import__("dwtools.config.scalars").config.scalars.spelled({value.text!r})'
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if value is None or type(value) in (bool, int, float, str, bytes):
        return repr(value)
    if isinstance(value, date | time):
        kind = next(kind for kind in type(value).__mro__ if kind.__module__ == "datetime")
        return f'__import__("datetime").{kind.__name__}.fromisoformat({value.isoformat()!r})'
    if isinstance(value, timedelta):
        return f'__import__("datetime").timedelta({value.days}, {value.seconds}, {value.microseconds})'
    if isinstance(value, Decimal):
        return f'__import__("decimal").Decimal("{value}")'
    if isinstance(value, PurePath):
        return f'__import__("pathlib").Path({str(value)!r})'
    if isinstance(value, Mapping):
        pairs = (f"{_expression(name, key)}: {_expression(name, item)}" for key, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list | tuple):
        items = "[" + ", ".join(_expression(name, item) for item in value) + "]"
        return items if isinstance(value, list) else f"tuple({items})"
    raise ConfigError(
        f"The parameter {name!r} holds a {type(value).__name__}, which cannot be passed to a notebook. "
        "Give text, numbers, dates or paths, or lists and mappings of those."
    )
