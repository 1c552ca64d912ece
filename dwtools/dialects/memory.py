"""Sharing the process's memory among the DuckDB databases that it has open. Each spills what exceeds its share."""

import os
import threading
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cache

from pydantic import ByteSize, TypeAdapter, ValidationError

from dwtools.core.errors import ConfigError

VARIABLE = "DWTOOLS_MEMORY"
PER_THREAD = 256 * 10**6  # with less, a join can fail rather than spill
_LEAST = 10**9
_PYTHON = 400 * 10**6  # the interpreter, its libraries, and batches on their way
_COUNTED = 0.7  # DuckDB's limit covers only about this much of what it takes

_available = 0
_open: Counter[Hashable] = Counter()
_changing = threading.Lock()


def budget() -> int:
    """The bytes that all DuckDB databases may count together."""
    return _budget(os.environ.get(VARIABLE), _available)


@cache
def _budget(given: str | None, available: int) -> int:
    try:
        total = int(TypeAdapter(ByteSize).validate_python(given)) if given else max(available, _LEAST)
    except ValidationError:
        total = 0
    if total < _LEAST:
        raise ConfigError(f"{VARIABLE} is {given!r}. Give a size of at least 1GB, such as 4GB, or unset it.")
    return int((total - _PYTHON) * _COUNTED)


def learn(default_limit: int) -> None:
    """The first database to open shows the machine's memory, or the container's: its limit is 80% of that."""
    global _available
    _available = _available or int(default_limit / 0.8)


@contextmanager
def sharing(database: Hashable) -> Iterator[None]:
    with _changing:
        _open[database] += 1
    try:
        yield
    finally:
        with _changing:
            _open[database] -= 1
            if not _open[database]:
                del _open[database]


def share() -> int:
    return max(budget() // max(len(_open), 1), PER_THREAD)
