"""Whether an event's `before` tells a row's key.

PostgreSQL logs only a table's replica identity of an old row. In each other column Debezium puts NULL or, if the column
is NOT NULL, its default or a zero. Taken for a key, such a filler would delete the wrong row.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from dwtools.capture.debezium.settings import declared_key, logs_whole_rows

_ZERO = re.compile(r"|0(\.0*)?|AA==|\{\}|1970-01-01(T00:00:00[.0]*)?Z|00:00:00[.0]*Z|P0Y0M0DT0H0M0S")


class Identity:
    """What is known of a table's replica identity, from its schema and its connector's settings."""

    def __init__(
        self, columns: Sequence[Mapping[str, Any]], key: Sequence[str], settings: Mapping[str, str], table: str
    ) -> None:
        self._columns = {column["field"]: column for column in columns}
        folded_key = {name.casefold() for name in key}
        self._key = [name for name in self._columns if name.casefold() in folded_key]
        self._others = [name for name in self._columns if name not in self._key]
        self._is_whole_row = logs_whole_rows(settings, table)
        required = [name for name, column in self._columns.items() if not column.get("optional")]
        is_only_candidate = len(required) == 1 and required == self._key
        # Whether the load's key is known to be the replica identity.
        self.is_key = is_only_candidate or declared_key(settings, table) == folded_key

    def tells_key(self, before: Mapping[str, Any]) -> bool:
        """Return whether the key in `before` is surely the row's own."""
        if self._is_whole_row or not any(self._may_be_filler(name, before) for name in self._key):
            return True
        logged = [name for name in self._others if not self._may_be_filler(name, before)]
        # An index that serves as the identity has no optional column, so a value in one shows that all are logged.
        if any(column.get("optional") and before.get(name) is not None for name, column in self._columns.items()):
            return True
        return self.is_key and not logged

    def _may_be_filler(self, name: str, before: Mapping[str, Any]) -> bool:
        value = before.get(name)
        if not value or isinstance(value, dict) or value == self._columns[name].get("default"):
            return True
        return isinstance(value, str) and _ZERO.fullmatch(value) is not None
