"""Sharing the process's memory among the DuckDB databases that it has open. Each spills what exceeds its share."""

import os
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache

import duckdb
from pydantic import ByteSize, TypeAdapter, ValidationError

from dwtools.core.errors import ConfigError

VARIABLE = "DWTOOLS_MEMORY"
ADVICE = (
    f"Its rows may be too wide to spill. Give it more memory, with {VARIABLE} if that is set, or use fewer workers."
)
PER_THREAD = 256 * 10**6  # with less, a join can fail rather than spill
_LEAST = 10**9
_PYTHON = 400 * 10**6  # the interpreter, its libraries, and batches on their way
_COUNTED = 0.7  # DuckDB's limit covers only about this much of what it takes
_ASK = "SELECT parse_formatted_bytes(current_setting('memory_limit')), current_setting('threads')"

Settings = tuple[int, int]  # bytes and threads


@dataclass
class Share:
    """One database's share of memory, however many sessions it has."""

    usual: Settings  # DuckDB's defaults: 80% of the machine's memory or the container's, and its cores
    now: Settings
    is_ours: bool  # false if a connection of the user's has chosen its settings
    ceiling: Settings | None = None
    sessions: int = 0

    def adjust(self, connection: duckdb.DuckDBPyConnection) -> None:
        """Set the database's limits to an equal share of the budget, among those that are open now."""
        size = max(_budget(os.environ.get(VARIABLE), self.usual[0]) // len(_open), PER_THREAD)
        most, cores = self.ceiling or self.usual
        self._set(connection, (min(size, most), min(size // PER_THREAD, cores, self.usual[1])))

    def _set(self, connection: duckdb.DuckDBPyConnection, wanted: Settings) -> None:
        if not self.is_ours or wanted == self.now:
            return
        size, threads = wanted
        sql = f"SET memory_limit = '{size}B'"
        if threads != self.now[1]:
            sql += f"; SET threads = {threads}"
        with suppress(duckdb.OutOfMemoryException):  # another thread's statement holds more than that just now
            connection.execute(sql)
            self.now = wanted

    def reset(self, connection: duckdb.DuckDBPyConnection) -> None:
        """Put back DuckDB's defaults."""
        if not self.is_ours or self.now == self.usual:
            return
        sql = "RESET memory_limit"
        if self.now[1] != self.usual[1]:
            sql += "; RESET threads"
        with suppress(duckdb.Error):
            connection.execute(sql)


_open: dict[Hashable, Share] = {}
_changing = threading.Lock()


@cache
def _budget(given: str | None, usual: int) -> int:
    """Return the bytes that all the databases may count together."""
    try:
        total = int(TypeAdapter(ByteSize).validate_python(given)) if given else max(int(usual / 0.8), _LEAST)
    except ValidationError:
        total = 0
    if total < _LEAST:
        raise ConfigError(f"{VARIABLE} is {given!r}. Give a size of at least 1GB, such as 4GB, or unset it.")
    return int((total - _PYTHON) * _COUNTED)


@contextmanager
def sharing(connection: duckdb.DuckDBPyConnection, file: Hashable | None) -> Iterator[Share]:
    """Give a database a share for this block. A file's settings are then put back, as the user may have it open."""
    name = file or object()  # each database in memory is a new one
    with _changing:
        if name not in _open:
            (found,) = connection.execute(_ASK).fetchall()
            _open[name] = Share(_defaults(), found, is_ours=found == _defaults())
        share = _open[name]
        share.sessions += 1
    try:
        yield share
    finally:
        with _changing:
            share.sessions -= 1
            if not share.sessions:
                del _open[name]
                if file:
                    share.reset(connection)


@cache
def _defaults() -> Settings:
    with duckdb.connect() as connection:
        found: Settings = connection.execute(_ASK).fetchall()[0]
    return found
