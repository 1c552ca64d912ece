"""How rows travel between a database and a workspace: which rows to read, how they arrive, and what to write."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from dwtools.core.types import Column
from dwtools.dialects.sql import Expression

if TYPE_CHECKING:
    import pyarrow as pa

    from dwtools.dialects.workspace import Workspace

Point = datetime | Decimal  # a cursor value: a number, or an instant as a timestamp without zone in UTC


@dataclass(frozen=True)
class Raw:
    """Rows in a workspace as their source gave them.

    Column i arrives in two parts, either of which may be absent. `v{i}` holds the values that are of the column's
    type, and `t{i}` holds as text those that may not be. So nothing is cast, and nothing lost, on the way in.
    """

    table: sa.FromClause
    columns: tuple[Column, ...]
    zero_dates: bool = False  # 0000-00-00 means NULL


@dataclass(frozen=True)
class Rows:
    """Typed rows in a workspace, selected under the names of `columns` and in their order."""

    workspace: Workspace
    select: sa.Select[Any]
    columns: tuple[Column, ...]

    def batches(self) -> Iterator[pa.RecordBatch]:
        return self.workspace.batches(self.select)


@dataclass(frozen=True)
class Range:
    """Rows from `low` up to `high`, and those with no usable value. An engine may return more, never fewer."""

    column: Column
    low: Point
    high: Point | None = None


@dataclass(frozen=True)
class Condition:
    """Exactly the rows of which `test` is true."""

    test: Callable[[sa.FromClause], Expression]
    is_few: bool = False  # so that setting up a bulk read would cost more than it saves


# The rows that a read asks for. None is all of them. `Rows` are keys, and for those too an engine may return more.
Wanted = Range | Rows | Condition | None


@dataclass(frozen=True)
class Match:
    """How given rows find stored ones: equal in some columns, and NULL in others.

    Callers split rows by which key parts are NULL, so every engine can use an index or a hash join.
    """

    equal: tuple[str, ...]
    null: tuple[str, ...] = ()
