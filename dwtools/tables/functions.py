"""A function as a source. It yields or returns rows, and is given the watermark if it has a parameter of that name."""

import hashlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from dwtools.core.errors import ConfigError, DataError
from dwtools.core.names import suggest
from dwtools.dialects import Workspace
from dwtools.tables.frame import is_frame
from dwtools.tables.iterables import Iterated, guarded
from dwtools.tables.table import Reading, Table

_WATERMARK = "watermark"


class Function(Table):
    """It is called afresh at each use."""

    may_have_records = True

    def __init__(self, find: Callable[[], Callable[..., Any]], label: str) -> None:
        self._find = find
        self.label = label
        self.last_whole_call: Iterated | None = None  # of a load, which its verification may read again

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Function":
        return cls(lambda: function, f"{getattr(function, '__name__', 'a function')}()")

    @classmethod
    def in_file(cls, path: Path, name: str) -> "Function":
        """Return a function of the project. Its file is not run until its rows are read."""
        if not path.is_file():
            raise ConfigError(f"There is no file {path.name} in {path.parent}. Check the path.", value=path.name)
        return cls(partial(_defined_in, path, name), f"{path.name}:{name}")

    def open(self, workspace: Workspace, in_place: bool = False) -> AbstractContextManager[Reading]:
        return self.call(None)[0].knowing(self.known).open(workspace)

    def call(self, watermark: Any) -> tuple[Iterated, bool]:
        """Return the rows of one call, and whether it is given a watermark, so that they may be only some."""
        (function,) = guarded(_once(self._find), self.label)
        is_asked = _WATERMARK in inspect.signature(function).parameters
        arguments = {_WATERMARK: watermark} if is_asked else {}
        return Iterated(self._items(function, arguments), self.label), is_asked and watermark is not None

    def _items(self, function: Callable[..., Any], arguments: dict[str, Any]) -> Iterator[Any]:
        rows = function(**arguments)
        if is_frame(rows):
            yield rows
        elif isinstance(rows, Mapping | str | bytes) or not hasattr(rows, "__iter__"):
            raise DataError(
                f"{self.label} returned {'None' if rows is None else f'a {type(rows).__name__}'}. It must yield its "
                "rows, or return a list of dicts or a frame. If it has no rows, return []."
            )
        else:
            yield from rows


def _once(find: Callable[[], Any]) -> Iterator[Any]:
    yield find()


def _defined_in(path: Path, name: str) -> Callable[..., Any]:
    """Run a Python file, which may import those beside it, and return one of its functions."""
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    module = ModuleType(f"dwtools_source_{hashlib.sha256(bytes(path)).hexdigest()[:8]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # where dataclasses look for it
    exec(compile(path.read_bytes(), path, "exec"), vars(module))  # an import could run a stale compiled copy
    functions = {own: found for own, found in vars(module).items() if callable(found)}
    if name not in functions:
        raise ConfigError(f"{path.name} has no function {name!r}. {suggest(name, functions)}", value=name)
    function: Callable[..., Any] = functions[name]
    return function
