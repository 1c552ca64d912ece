"""The values that the steps of a dimension's load pass on. `ScdPlanner.plan` calls those steps."""

from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from dwtools.dialects import Rows
from dwtools.dimensions.layout import Layout
from dwtools.dimensions.options import TICK, ScdOptions
from dwtools.dimensions.tables import DimensionTables
from dwtools.loading.attempt import Attempt
from dwtools.loading.batch import Batch
from dwtools.loading.conformed import Conformed
from dwtools.loading.extract_plan import Verification


@dataclass(frozen=True)
class ScdLoad:
    """What is settled about a load before its rows are compared with the dimension."""

    attempt: Attempt
    conformed: Conformed
    options: ScdOptions
    verification: Verification | None
    at: datetime  # the instant of a snapshot, and of a key's absence
    started: datetime  # never before the last load, whatever the clock has done since
    is_dated: bool  # each row has its own date, so the rows are changes and not a snapshot
    is_unordered: bool  # its events may come late, or twice
    deletes: bool  # a key that the source lacks is deleted
    is_history: bool  # earlier loads have shown that its source keeps each key's past changes
    reinstated_at: tuple[datetime, ...]  # when earlier reads made some key's latest row current again

    @property
    def load_id(self) -> int:
        return self.attempt.entry.load_id

    @property
    def is_whole(self) -> bool:
        """Whether the whole source was read, and not just a window of its cursor."""
        return self.conformed.extract.window.mode == "full"

    @property
    def only_keys(self) -> Rows | None:
        """The keys to which a verification is narrowed, if it is."""
        return self.verification.keys if self.verification else None

    @property
    def has_every_row(self) -> bool:
        """Whether the whole source was read, and for every key."""
        return self.is_whole and not self.only_keys

    def counted_at(self, layout: Layout) -> datetime:
        """Return the instant at which the delete guard counts the live keys. For dated rows, that follows them all."""
        return layout.open_end - TICK if self.is_dated else self.at


@dataclass(frozen=True)
class ObservedBatch:
    """A batch whose good rows have become observations."""

    load: ScdLoad
    tables: DimensionTables
    batch: Batch
    observations: sa.FromClause

    @property
    def mask(self) -> str:
        """The mask of the columns that the batch has."""
        return self.tables.layout.mask([column.name for column in self.batch.columns])
