"""The project folder and its YAML files."""

import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.error import YAMLError

from dwtools.core.errors import ConfigError


def project_root() -> Path:
    """The working directory or, for a notebook opened in `notebooks/`, the project around it."""
    here = Path.cwd()
    for folder in (here, *here.parents):
        if folder.name == "notebooks" and (folder.parent / "params").is_dir():
            return folder.parent
    return here


class _Number(float):
    """One that prints as it was written, since 1.10 may be a code, or have more digits than a float."""

    text: str

    def __str__(self) -> str:
        return self.text


class _Constructor(SafeConstructor):
    def integer(self, node: Any) -> int | str:
        """007 is a code, and not seven."""
        return int(node.value) if re.fullmatch(r"[-+]?(0|[1-9][\d_]*)", node.value) else str(node.value)

    def number(self, node: Any) -> float:
        value = self.construct_yaml_float(node)
        if str(value) == node.value or not re.fullmatch(r"-?\d+\.\d+", node.value):
            return float(value)
        number = _Number(value)
        number.text = node.value
        return number


_Constructor.add_constructor("tag:yaml.org,2002:int", _Constructor.integer)
_Constructor.add_constructor("tag:yaml.org,2002:float", _Constructor.number)


def read_yaml(path: Path) -> dict[str, Any]:
    """A YAML file of names and values. Errors cite a line but never quote it, since it may hold a password."""
    reader = YAML(typ="safe", pure=True)
    reader.Constructor = _Constructor
    try:
        content = reader.load(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"{path.name} cannot be read in {path.parent}: {error.strerror}.") from None
    except (YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path.name}, line {mark.line + 1}" if mark else path.name
        if isinstance(error, DuplicateKeyError):
            raise ConfigError(f"{where}: this name appears twice. Keep one.") from None
        raise ConfigError(
            f"{where}: this is not valid YAML. Save it as UTF-8, indent with spaces, and quote values "
            "that hold ': ', '#' or brackets."
        ) from None
    if content is not None and not isinstance(content, dict):
        raise ConfigError(f"{path.name} must hold lines of the form 'name: value'.")
    return {str(name): value for name, value in (content or {}).items()}
