"""The rows that a load has read, as the steps hand them on: first staged, and then conformed."""

from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from dwtools.capture.feed import Events
from dwtools.core.sensitive import Sensitive
from dwtools.core.types import Column
from dwtools.loading.batch import EFFECTIVE, Batch
from dwtools.loading.extract_plan import ExtractPlan, Protection
from dwtools.loading.screen_result import ScreenResult
from dwtools.loading.suspense.corrections import Corrections
from dwtools.loading.suspense.state import Carried
from dwtools.tables.conversion.text import ParseFormat
from dwtools.tables.staged import Staged


@dataclass(frozen=True)
class Extracted:
    """A source's rows in the workspace, as the source has them but for the hashed columns."""

    extract: ExtractPlan
    protection: Protection
    staged: Staged
    events: Events | None
    hashed_parse_format: ParseFormat  # the date order and decimal mark that the hashed columns showed


@dataclass(frozen=True)
class Conformed:
    """The typed rows, each with its fate, and all else that a planner may need to know of them."""

    extract: ExtractPlan
    staged: Staged
    batch: Batch
    cursor: Column | None
    parse_format: ParseFormat
    untyped: list[str]  # the target's columns that, until now, no value has given a type
    events: Events | None
    carried: Carried  # the rows that earlier loads held, and which of them are tried again
    corrections: Corrections
    corrected: Staged  # the same rows, with the corrections in place
    is_whole: bool  # the screens have seen all of the source, each row once
    sensitive: Sensitive
    digest: str | None  # by which its rows will be known again, if nothing else tells them from others like them
    is_read_again: bool  # they are the rows of an earlier delivery, as that digest shows
    advice: str = ""  # on how to read its file
    checks: tuple[ScreenResult, ...] = ()
    was_held: sa.FromClause | None = None  # if they are read again, the NUMBER of each row that is not stored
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
