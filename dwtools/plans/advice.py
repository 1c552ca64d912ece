"""Advice, in the syntax of the place where it goes.

Messages spell an option as Python does, as in `missing="delete"`, and held rows store their reasons so. What is shown
of a plan's table, of a notebook's parameters or of a command is respelled here.
"""

import ast
import io
import json
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from functools import cache
from typing import Any, TypeVar

from ruamel.yaml import YAML

from dwtools.config.options import Options
from dwtools.core.errors import Error
from dwtools.core.notes import Note
from dwtools.core.text import ONCE_WITH, command_line
from dwtools.tables.files.options import FileOptions

Syntax = Callable[[str, Any], str]  # spells an option, given its name and value
Result = TypeVar("Result")

_OPTION = re.compile(r"(?<![\w?&.-])([a-z][a-z\d_]*)=")
_SCALAR = re.compile(r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*"|(?:-?\d+(?:\.\d+)?|True|False|None)\b""")
_FOR_ONE_RUN = ("adopt", "dry_run", "full", "repair")  # in a file, these would hold for every run
# The fields of results, and of their parts, that hold messages or lead to some.
_MESSAGES = ("message", "reason", "problem", "failures", "findings", "notes", "unchecked")
_PARTS = ("entry", "check", "first_held", "screens", "tables")


def in_plan(name: str, value: Any) -> str:
    """Spell an option as a field of a plan's entry."""
    return _as_parameter(name, value) if name in _FOR_ONE_RUN else _as_yaml(name, value)


def in_parameters(declared: Collection[str], is_file: bool) -> Syntax:
    """Return the syntax of a notebook's parameters, given in a file or else with `-p`."""

    def syntax(name: str, value: Any) -> str:
        if name not in declared and "file_options" in declared:
            return syntax("file_options", {name: value})
        if is_file and name not in _FOR_ONE_RUN:
            return _as_yaml(name, value)
        return _as_parameter(name, value)

    return syntax


def in_command(name: str, value: Any) -> str:
    """Spell an option as an argument of `dwtools profile` or `dwtools diff`."""
    if name == "method":
        return f"--{value}"
    if name in FileOptions.model_fields:
        return command_line(["-o", name, _as_argument(value)])
    return command_line([f"--{name.replace('_', '-')}", _as_argument(value)])


def respelled(message: str, syntax: Syntax) -> str:
    """Return a message with each option that it gives a value to in another syntax, between backticks."""
    parts = []
    done = 0
    for option in _OPTION.finditer(message):
        if option.start() < done or option[1] not in _known_options():
            continue
        if found := _literal_at(message, option.end()):
            value, end = found
            before = message[done : option.start()]
            spell = _as_parameter if syntax is in_plan and before.endswith(f" {ONCE_WITH} ") else syntax
            parts += [before, f"`{spell(option[1], value)}`"]
            done = end
    return "".join([*parts, message[done:]])


def advised(result: Result, syntax: Syntax) -> Result:
    """Return a result, or a part of one, with all of its messages respelled. No key or cell value is touched."""
    given: Any = result
    if isinstance(given, Note):
        given = given.reworded(lambda text: respelled(text, syntax))
    elif isinstance(given, str):
        given = respelled(given, syntax)
    elif isinstance(given, tuple):
        given = tuple(advised(item, syntax) for item in given)
    elif hasattr(given, "__dataclass_fields__"):
        names = [field.name for field in fields(given) if field.name in (*_MESSAGES, *_PARTS)]
        if names:
            given = replace(given, **{name: advised(getattr(given, name), syntax) for name in names})
    changed: Result = given
    return changed


@contextmanager
def advising(syntax: Syntax) -> Iterator[None]:
    """Respell the message of any error that leaves the block."""
    try:
        yield
    except Error as error:
        error.reword(respelled(str(error), syntax))
        raise


@cache
def _known_options() -> frozenset[str]:
    """Only these are respelled, since a message may also quote SQL."""
    from dwtools.kinds import KINDS
    from dwtools.propagation.options import Layout  # which dwtools profile and diff need not wait for

    models: list[type[Options]] = [Layout, FileOptions, *(kind.options for kind in KINDS.values())]
    own = {field.alias or name for model in models for name, field in model.model_fields.items()}
    return frozenset({*own, *_FOR_ONE_RUN, "method", "workspaces"})


def _literal_at(message: str, start: int) -> tuple[Any, int] | None:
    """Return the Python literal that starts there, and where it ends."""
    ends = []
    if scalar := _SCALAR.match(message, start):
        ends = [scalar.end()]
    elif message.startswith(("{", "[", "("), start):
        ends = [start + closing.end() for closing in re.finditer(r"[}\])]", message[start:].partition("\n")[0])]
    for end in ends:
        with suppress(SyntaxError, ValueError, TypeError):
            return json.loads(json.dumps(ast.literal_eval(message[start:end]))), end
    return None


def _as_yaml(name: str, value: Any) -> str:
    """Return `name: value` as it may stand between braces, or on a line of its own."""
    writer = YAML(typ="safe", pure=True)
    writer.default_flow_style = True
    writer.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    writer.width = 10**6
    text = io.StringIO()
    writer.dump({name: value}, text)
    return text.getvalue().strip()[1:-1]


def _as_parameter(name: str, value: Any) -> str:
    return command_line(["-p", name, _as_argument(value)])


def _as_argument(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
