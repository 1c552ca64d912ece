"""A notebook's parameters: which it declares, and checking those it is given."""

import ast
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from dwtools.config.scalars import TRUTHS, Listed, Spelled, spelled
from dwtools.config.source_location import SourceLocation
from dwtools.config.yaml_file import read_yaml
from dwtools.core.address import SECRET_OPTION, holds_password
from dwtools.core.errors import ConfigError, Error
from dwtools.core.names import find, suggest
from dwtools.core.progress import ipython, watched

OWN = "x-"  # starts a top-level name that is the user's own, to hold anchors
VARIABLE = "DWTOOLS_PARAMETERS"  # their file, and the names that the command line replaced


def declared_in(source: str) -> dict[str, Any]:
    """Return the names that a parameters cell assigns, with their values where those are literals."""
    try:
        statements = ast.parse(re.sub(r"(?m)^[%!].*", "", source)).body
    except SyntaxError as error:
        raise ConfigError(f"Line {error.lineno} of the notebook's parameters cell is not valid Python.") from None
    declared: dict[str, Any] = {}
    for statement in statements:
        if not isinstance(statement, ast.Assign | ast.AnnAssign):
            continue
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        for target in targets:
            if isinstance(target, ast.Name):
                declared[target.id] = None
                with suppress(ValueError, TypeError):
                    declared[target.id] = ast.literal_eval(statement.value or "None")
    return declared


def from_command_line(name: str, text: str, default: Any) -> Any:
    """Return a `-p` value, typed like its default. Text that a number would change, such as 007, stays text."""
    if isinstance(default, str):
        return text
    value: Any = {"true": True, "false": False, "none": None, "null": None}.get(text.lower(), text)
    with suppress(ValueError):
        parsed = json.loads(text, parse_float=_number, parse_constant=str)
        if isinstance(parsed, list | dict) or isinstance(default, int | float) or json.dumps(parsed) == text:
            value = parsed
    if isinstance(value, Spelled):
        value = float(text)
    return like_default(name, value, default)


def _number(text: str) -> Any:
    """Return a number that prints as it was written."""
    return float(text) if str(float(text)) == text else spelled(text)


def as_written(name: str, value: Any, default: Any) -> Any:
    """Return a value of a parameters file as `-p` gives the same text.

    Quotes make a value text, unless the default is a number or a truth. Text with commas may still be a list of names.
    """
    is_unquoted = isinstance(value, Spelled) and not isinstance(value, Listed)
    if is_unquoted or (isinstance(value, str) and isinstance(default, int | float)):
        return from_command_line(name, str(value), default)
    return like_default(name, value, default)


def like_default(name: str, value: Any, default: Any) -> Any:
    """Return a value in the type of the parameter's default.

    Otherwise the word no would be true in Python, and 1.10 would not be the text that a notebook expects.
    """
    if isinstance(default, str) and isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    if isinstance(value, list) and isinstance(default, list | tuple) and {type(item) for item in default} == {str}:
        return [like_default(name, item, "") for item in value]
    if isinstance(default, bool) and isinstance(value, str):
        value = TRUTHS.get(value.lower(), value)
    elif isinstance(default, int | float) and isinstance(value, str):
        with suppress(ValueError):
            value = type(default)(value)
    is_run_id = name == "resume" and re.fullmatch(r"\d{8}-\d{6}-\w+", str(value))
    if isinstance(default, int | float) and not (isinstance(value, int | float | None) or is_run_id):
        expected = "true or false" if isinstance(default, bool) else "a number"
        raise ConfigError(f"The parameter {name!r} must be {expected}.", value=name)
    return value


def given_at() -> SourceLocation:
    """Return the file from which `dwtools run` took the parameters of this notebook, if it did."""
    file, *replaced = json.loads(os.environ.get(VARIABLE) or "[null]")
    return SourceLocation(file and Path(file), replaced=frozenset(replaced))


@contextmanager
def given_from(location: SourceLocation) -> Iterator[None]:
    """Make `given_at` return this location within the block, also in a kernel that is started there."""
    os.environ[VARIABLE] = json.dumps([location.file and str(location.file), *location.replaced])
    try:
        yield
    finally:
        del os.environ[VARIABLE]


def cite(location: SourceLocation, error: Error) -> Error:
    """Give an error a line of the parameters' file, if it is about one."""
    return error if location.narrowed(error) is location else location.cite(error)


def from_file(location: SourceLocation, declared: Mapping[str, Any]) -> dict[str, Any]:
    """Read and check a file of parameters. `declared` has the notebook's own, with their defaults."""
    assert location.file
    values = {}
    for written, value in read_yaml(location.file).items():
        with SourceLocation(location.file).at(written).blamed():
            name = find(written, declared) or written
            if name in values:
                raise ConfigError(f"{name!r} is given twice, in two spellings. Keep one.", value=name)
            if not name.startswith(OWN):
                refuse_unknown([name], declared)
                refuse_passwords({name: value})
                values[name] = as_written(name, value, declared[name])
    return values


def refuse_unknown(given: Iterable[str], declared: Iterable[str]) -> None:
    known = list(declared)
    for name in given:
        if name not in known:
            refuse_passwords({"A parameter's name": name})
            raise ConfigError(f"The notebook has no parameter {name!r}. {suggest(name, known)}", value=name)


def refuse_passwords(given: Mapping[str, Any]) -> None:
    """Refuse a parameter that holds a secret, since papermill saves parameters in the executed notebook."""
    for name, value in given.items():
        if _holds_password(value) or (_is_named_like_secret(name) and isinstance(value, str) and value):
            raise ConfigError(
                f"{name} holds a password or a login, which would be saved in the report. Name the connection in "
                "params/connections.yml, with ${A_VARIABLE} for its password, and use that name here.",
                option=name.removesuffix("="),
            )


def _holds_password(value: Any) -> bool:
    if isinstance(value, dict):
        return _holds_password([*value, *value.values()])
    if isinstance(value, list | tuple):
        return any(map(_holds_password, value))
    return isinstance(value, str) and holds_password(value)


def _is_named_like_secret(name: str) -> bool:
    return any(SECRET_OPTION.fullmatch(word) or word in ("password", "passwd") for word in name.lower().split("_"))


def refuse_unknown_injected() -> None:
    """Refuse a misspelt parameter in a kernel run by plain papermill, which only warns and goes on with the default."""
    shell = ipython()
    cells = shell.history_manager.input_hist_raw if shell else []
    for before, cell in pairwise(cells[:-1]):
        if before and cell.startswith("# Parameters\n") and not watched():
            refuse_unknown(declared_in(cell), declared_in(before))
