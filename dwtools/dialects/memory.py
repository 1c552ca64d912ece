"""Sharing the process's memory among the DuckDB databases that it has open. Each spills what exceeds its share."""

import os
import threading
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cache

import duckdb
from pydantic import ByteSize, TypeAdapter, ValidationError

from dwtools.core.errors import ConfigError

VARIABLE = "DWTOOLS_MEMORY"
PER_THREAD = 256 * 10**6  # with less, a join can fail rather than spill
_LEAST = 10**9
_PYTHON = 400 * 10**6  # the interpreter, its libraries, and batches on their way
_COUNTED = 0.7  # DuckDB's limit covers only about this much of what it takes

_open: Counter[Hashable] = Counter()
_changing = threading.Lock()


def budget() -> int:
    """The bytes that all DuckDB databases may count together."""
    return _budget(os.environ.get(VARIABLE))


@cache
def _budget(given: str | None) -> int:
    try:
        total = int(TypeAdapter(ByteSize).validate_python(given)) if given else max(_available(), _LEAST)
    except ValidationError:
        total = 0
    if total < _LEAST:
        raise ConfigError(f"{VARIABLE} is {given!r}. Give a size of at least 1GB, such as 4GB, or unset it.")
    return int((total - _PYTHON) * _COUNTED)


def _available() -> int:
    """DuckDB's own default is 80% of the machine's memory, or of the container's."""
    with duckdb.connect(config={"threads": 1}) as connection:
        ((limit,),) = connection.execute("SELECT parse_formatted_bytes(current_setting('memory_limit'))").fetchall()
    return int(limit / 0.8)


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
