"""A table's held rows as a load knows them. Each value is made from the one before, and none is ever changed.

    Suspense    as the ledger has them                              `Suspense.read`, when the load is opened
    Reviewed    with their corrections, new tries and rejections    `review.review`, before the rows are conformed
    Carried     those that live on beside the fresh rows            `carrying.carry`, once the fresh rows have types

There may be millions of held rows, so they stay in the workspace. Most tables have none, and run no SQL for them.
"""

from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa
import sqlalchemy as sa

from dwtools.capture.feed import EVENT
from dwtools.core import types
from dwtools.core.names import is_ours
from dwtools.dialects import Expression, Workspace, as_map
from dwtools.ledger.fetching import fetch_into
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.schema import SUSPENDED
from dwtools.loading.suspense.ledger_rows import AS_OF, BY_CONSTRAINT


@dataclass(frozen=True)
class Suspense:
    """The rows that earlier loads held back from one table, as the ledger has them."""

    workspace: Workspace
    fetched: sa.FromClause | None = None  # None if the ledger has none
    held: int = 0  # how many there are, with the rejected ones
    layouts: tuple[list[str], ...] = ()  # each list of columns that some held row has

    @classmethod
    def read(cls, workspace: Workspace, ledger: Ledger, table: str) -> "Suspense":
        """Fetch a table's held rows into a workspace."""
        fetched = fetch_into(workspace, ledger, SUSPENDED, table_name=table, released_by=None)
        if fetched is None or not (held := workspace.count(fetched)):
            return cls(workspace, fetched)
        rows = workspace.fetched(sa.select(fetched.c.row_values).subquery())
        layouts = workspace.local.fetch(sa.select(sa.func.json_keys(rows.c.row_values)).distinct())
        return cls(workspace, fetched, held, tuple(sorted(names for (names,) in layouts)))

    @cached_property
    def stored(self) -> sa.FromClause:
        """The rows as a table. If there are none, an empty one is made, but only for a load that asks for it."""
        if self.fetched is not None:
            return self.fetched
        kinds = {c.name: pa.int64() if c.type == types.INTEGER else pa.large_string() for c in SUSPENDED.columns}
        return self.workspace.receive(pa.schema(kinds), [])

    @property
    def columns(self) -> set[str]:
        """The source columns of the held rows."""
        return {name for names in self.layouts for name in names}

    @property
    def event_columns(self) -> list[str]:
        """The source columns of the held events."""
        events = [names for names in self.layouts if EVENT.name in names]
        return list(dict.fromkeys(name for names in events for name in names if not is_ours(name)))

    def has_refused(self) -> bool:
        """Return whether the table's own constraints hold any row."""
        return bool(self.held) and self.workspace.any(self.stored, self.stored.c.screens == BY_CONSTRAINT)


@dataclass(frozen=True)
class Reviewed:
    """The held rows as this load treats them. Rejected rows are among them, to be known again."""

    suspense: Suspense
    view: sa.FromClause | None = None  # None if no row is held

    @property
    def workspace(self) -> Workspace:
        return self.suspense.workspace

    @property
    def count(self) -> int:
        return self.suspense.held

    @property
    def rows(self) -> sa.FromClause:
        """The ledger's columns and, if any row is held, a steward's `changes` and `is_newly_corrected`."""
        return self.suspense.stored if self.view is None else self.view


@dataclass(frozen=True)
class Uncorrected:
    """A dimension's held rows from earlier reads that a batch does not correct. See `uncorrected.py`."""

    past: sa.FromClause  # the `fingerprint` of each row that stays held at its own date
    continued: sa.FromClause  # the `row_values` that the source has had all along, and since what `observed_at`

    def is_past(self, held: sa.FromClause) -> Expression:
        return held.c.fingerprint.in_(sa.select(self.past.c.fingerprint))


@dataclass(frozen=True)
class Carried:
    """What a load has decided of the held rows, now that it has seen the fresh ones."""

    reviewed: Reviewed
    is_dated: bool  # the batch is a snapshot with a date of its own, and not just what its source has now
    delivery: int | None  # the load that brings the batch, if all of its rows are new ones
    # The rows that are tried again. One that is `alive` stays held if it fails, and any other has its last try.
    rows: sa.FromClause | None = None
    unsuperseded: sa.FromClause | None = None  # the `fingerprint` of each held row that no fresh row replaces
    correctable: sa.FromClause | None = None  # `rows` as first carried, if they are from reads at known instants
    uncorrected: Uncorrected | None = None

    @property
    def workspace(self) -> Workspace:
        return self.reviewed.workspace

    def was_dated(self, held: sa.FromClause) -> Expression:
        """Return whether a held row is from a dated snapshot. Beside such a snapshot, every one is taken to be."""
        return sa.true() if self.is_dated else sa.func.map_contains(as_map(held.c.typed_values), AS_OF)


def retry_number(carried: sa.FromClause) -> Expression:
    """Return the NUMBER that a carried row has in the batch. It is below zero, which tells it from a fresh row."""
    return -1 - carried.c.rowid
