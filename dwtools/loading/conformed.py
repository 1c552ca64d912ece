"""What the first half of the write path hands to a planner."""

from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from dwtools.capture.feed import Events, Feed, TableFeed
from dwtools.core.sensitive import Sensitive
from dwtools.core.types import Column
from dwtools.loading.batch import EFFECTIVE, Batch
from dwtools.loading.extract_plan import ExtractPlan, Verification
from dwtools.loading.steps.screen import ScreenResult
from dwtools.loading.suspense.corrections import Corrections
from dwtools.tables import Table
from dwtools.tables.conversion.text import Habits
from dwtools.tables.staged import Staged


@dataclass(frozen=True)
class Conformed:
    extract: ExtractPlan
    staged: Staged
    batch: Batch
    cursor: Column | None
    habits: Habits
    untyped: list[str]  # the target's columns that, until now, no value has given a type
    events: Events | None
    corrections: Corrections
    mended: Staged  # with the corrections in place
    checks: tuple[ScreenResult, ...]
    is_whole: bool  # the screens have seen all of the source, each row once
    sensitive: Sensitive
    digest: str | None  # by which its rows will be known again, if nothing else tells them from others like them
    was_held: sa.FromClause | None  # if it is such a batch and is read again, the NUMBER of each row that is not stored
    corrected_retries: sa.Select[int] | None = None  # the NUMBERs of the held rows that a steward has corrected
    holds_past_rows: bool = False  # rows from earlier reads of the source stay held, and may yet enter history

    @property
    def truncations(self) -> tuple[tuple[int, datetime], ...]:
        return self.events.truncations if self.events else ()

    @property
    def hidden(self) -> list[str]:
        """The parts of a row's identity that error events must not show."""
        parts = {name: name for name in self.extract.key} | {EFFECTIVE: self.extract.roles.get("effective", "")}
        return [part for part, name in parts.items() if name and name in self.sensitive]


def reads_events(source: Table, verification: Verification | None) -> bool:
    """A verification reads the live table instead, if there is one."""
    return isinstance(source, Feed) and not (verification and isinstance(source, TableFeed))
