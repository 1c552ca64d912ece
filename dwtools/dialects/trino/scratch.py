"""Iceberg tables for work in progress, since Trino has no temporary ones."""

from __future__ import annotations

import hashlib
import itertools
import re
import secrets
import socket
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from dwtools.core import lock_names
from dwtools.core.errors import Error
from dwtools.dialects.session import Session, TableName

if TYPE_CHECKING:
    from dwtools.dialects.trino.reading import TrinoReader

_NAME = re.compile(r"dw_scratch_(?P<owner>(?P<day>\d+)_(?P<machine>[0-9a-f]{8})_[0-9a-f]{8})_\d+")
_DAYS = 7  # after which another machine's table is taken for dead


def is_scratch(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def _today() -> int:
    return int(time.time() // 86_400)


class Scratch:
    """Some tables in a session's default schema. A lock shows that their process lives."""

    def __init__(self, session: TrinoReader) -> None:
        self._session = session
        self._numbers = itertools.count()
        self._lock = ExitStack()
        place = f"{socket.gethostname()} {session._lock_file('')}"
        self.machine = hashlib.sha256(place.encode()).hexdigest()[:8]
        self._owner = ""
        self._made: list[str] = []

    def name(self) -> TableName:
        """Return a name for the caller to make a table under. The first call takes the lock."""
        if not self._owner:
            self._session.make_schema(None)
            self._owner = f"{_today()}_{self.machine}_{secrets.token_hex(4)}"
            self._lock.callback(self._session.forget_lock, lock_names.trino_scratch(self._owner))
            self._lock.enter_context(Session.lock(self._session, lock_names.trino_scratch(self._owner)))
        self._made.append(f"dw_scratch_{self._owner}_{next(self._numbers)}")
        return TableName(self._made[-1])

    def keep(self, select: str) -> TableName:
        table = self.name()
        self._session.run(f"CREATE TABLE {self._session.qualified(table)} AS {select}")
        return table

    def drop(self, table: TableName) -> None:
        self._session.run(f"DROP TABLE IF EXISTS {self._session.qualified(table)}")
        if table.name in self._made:
            self._made.remove(table.name)

    def close(self) -> None:
        """Drop them all. Any that cannot be dropped now are swept later."""
        try:
            with suppress(Error):
                for name in list(self._made):
                    self.drop(TableName(name))
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Leave them to be swept."""
        self._made = []
        self._owner = ""
        self._lock.close()

    def dead(self, names: Iterable[str]) -> list[TableName]:
        """Return the scratch tables of any process that has gone. An unfinished commit may still need them."""
        tables = []
        for found in filter(None, map(_NAME.fullmatch, names)):
            can_tell = found["machine"] == self.machine or int(found["day"]) + _DAYS < _today()
            if can_tell and not self._session.is_locked(lock_names.trino_scratch(found["owner"])):
                tables.append(TableName(found[0]))
        return tables
