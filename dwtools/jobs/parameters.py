"""A notebook's parameters: which it declares, and checking those it is given."""

import ast
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import Any

from dwtools.core.address import SECRET_OPTION, holds_password
from dwtools.core.errors import ConfigError
from dwtools.core.names import suggest
from dwtools.core.progress import ipython, watched


def declared_in(source: str) -> dict[str, Any]:
    """The names that a parameters cell assigns, with their values where those are literals."""
    try:
        statements = ast.parse(re.sub(r"(?m)^[%!].*", "", source)).body
    except SyntaxError as error:
        raise ConfigError(f"Line {error.lineno} of the notebook's parameters cell is not valid Python.") from None
    declared: dict[str, Any] = {}
    for statement in statements:
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
                if isinstance(target, ast.Name):
                    declared[target.id] = None
                    with suppress(ValueError, TypeError):
                        declared[target.id] = ast.literal_eval(statement.value or "None")
    return declared


def from_command_line(name: str, text: str, default: Any) -> Any:
    """A `-p` value, typed like the parameter's default. Text that a number would change, such as 007, stays text."""
    if isinstance(default, str):
        return text
    value: Any = {"true": True, "false": False, "none": None, "null": None}.get(text.lower(), text)
    with suppress(ValueError):
        parsed = json.loads(text)
        if isinstance(parsed, list | dict) or isinstance(default, int | float) or json.dumps(parsed) == text:
            value = parsed
    if isinstance(default, int | float) and not isinstance(value, int | float):
        raise ConfigError(
            f"The parameter {name} must be {'true or false' if isinstance(default, bool) else 'a number'}."
        )
    return value


def refuse_unknown(given: Iterable[str], declared: Iterable[str]) -> None:
    known = list(declared)
    for name in given:
        if name not in known:
            raise ConfigError(f"The notebook has no parameter {name!r}. {suggest(name, known)}")


def refuse_passwords(given: Mapping[str, Any]) -> None:
    """papermill saves parameters in the executed notebook, so none may be a secret."""

    def has_secret(value: Any) -> bool:
        if isinstance(value, dict | list | tuple):
            return any(map(has_secret, [*value, *value.values()] if isinstance(value, dict) else value))
        return isinstance(value, str) and holds_password(value)

    for name, value in given.items():
        is_named_so = any(
            SECRET_OPTION.fullmatch(word) or word in ("password", "passwd") for word in name.lower().split("_")
        )
        if has_secret(value) or (is_named_so and isinstance(value, str) and value):
            raise ConfigError(
                f"{name} holds a password or a login, which would be saved in the report. Name the connection in "
                "params/connections.yml, with ${A_VARIABLE} for its password, and use that name here."
            )


def refuse_unknown_injected() -> None:
    """In a kernel run by plain papermill, which only warns of a misspelt parameter and goes on with the default."""
    shell = ipython()
    cells = shell.history_manager.input_hist_raw if shell else []
    for before, cell in pairwise(cells[:-1]):
        if before and cell.startswith("# Parameters\n") and not watched():
            refuse_unknown(declared_in(cell), declared_in(before))
