"""What the first half of the write path hands to a planner."""

from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from dwtools.capture.feed import Events, Feed, TableFeed
from dwtools.core.sensitive import Sensitive
from dwtools.core.types import Column
from dwtools.loading.batch import EFFECTIVE, Batch
from dwtools.loading.capturing import Capture, Verification
from dwtools.loading.changes import ChangeSet
from dwtools.loading.corrections import Corrections
from dwtools.loading.screening import ScreenResult
from dwtools.tables import Table
from dwtools.tables.conversion.text import Habits
from dwtools.tables.staged import LINE, NUMBER, Staged


@dataclass(frozen=True)
class Intake:
    capture: Capture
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
    held_lines: sa.FromClause | None  # each `line` on which an earlier file of this name had rows that are still held
    digest: str | None  # by which its rows will be known again, if nothing else tells them from others like them

    @property
    def truncations(self) -> tuple[tuple[int, datetime], ...]:
        return self.events.truncations if self.events else ()

    @property
    def hidden(self) -> list[str]:
        """The parts of a row's identity that error events must not show."""
        parts = {name: name for name in self.capture.key} | {EFFECTIVE: self.capture.roles.get("effective", "")}
        return [part for part, name in parts.items() if name and name in self.sensitive]

    def is_resent(self, planned: ChangeSet) -> bool:
        """Whether a file is an earlier one again: mostly stored already, and new only on lines that were held."""
        if (lines := self.held_lines) is None or self.capture.is_complete:
            return False
        good, workspace, touched = planned.batch.good, self.batch.workspace, planned.touched.c[NUMBER]
        is_fresh, is_new = good.c[NUMBER] >= 0, good.c[NUMBER].in_(sa.select(touched).where(touched.is_not(None)))
        was_held = sa.exists().where(lines.c.line.is_not_distinct_from(good.c[LINE]))
        return (
            workspace.any(good, is_fresh, is_new)
            and not workspace.any(good, is_fresh, is_new, ~was_held)
            and workspace.count(good, is_fresh, ~is_new) >= workspace.count(lines)
        )


def reads_events(source: Table, verification: Verification | None) -> bool:
    """A verification reads the live table instead, if there is one."""
    return isinstance(source, Feed) and not (verification and isinstance(source, TableFeed))
