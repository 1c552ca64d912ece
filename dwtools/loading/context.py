"""What the steps of a load share: the load that is under way, and its plan."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import sqlalchemy as sa

from dwtools.core.notes import Note
from dwtools.dialects import Rows, Workspace
from dwtools.ledger.positions import Position
from dwtools.loading.attempt import Attempt
from dwtools.loading.batch import Batch
from dwtools.loading.changeset import Change, ChangeSet
from dwtools.loading.conformed import Conformed
from dwtools.loading.counting import Counts
from dwtools.loading.extract_plan import ExtractPlan, Verification
from dwtools.loading.options import LoadOptions
from dwtools.loading.planner import Planner
from dwtools.loading.refusals import RefusedRows
from dwtools.loading.schema_evolution import Alteration
from dwtools.loading.suspense.state import Carried, Suspense
from dwtools.loading.target import Target
from dwtools.loading.vanished import SourceColumns
from dwtools.tables import Table
from dwtools.tables.conversion.text import ParseFormat


@dataclass(frozen=True)
class LoadContext:
    """One load of one table: what it was asked, and the table as it found it."""

    planner: Planner
    workspace: Workspace
    attempt: Attempt
    source: Table
    options: LoadOptions
    verification: Verification | None
    target: Target
    position: Position | None  # where the table's last load left off
    suspense: Suspense  # the rows that earlier loads held
    is_idle: bool  # it brings no rows, and only tries the held ones again

    @property
    def name(self) -> str:
        """The table's name, as its ledger spells it."""
        return self.attempt.entry.table_name

    @property
    def is_narrow(self) -> bool:
        """Whether it is a verification that reads only some columns."""
        return self.verification is not None and self.verification.columns is not None

    @property
    def only_keys(self) -> Rows | None:
        """The keys of the rows that a verification is limited to, if it is."""
        return self.verification.keys if self.verification else None

    @property
    def parse_format(self) -> ParseFormat:
        """The date order and decimal mark that the table's earlier files showed."""
        if self.position is None:
            return ParseFormat()
        return ParseFormat(self.position.state.date_order, self.position.state.decimal)

    @property
    def can_replace_rows(self) -> bool:
        """Whether a stored row may give way to another, since neither history nor facts depend on it."""
        return self.planner.capabilities.keeps is None


@dataclass(frozen=True)
class Additions:
    """What a load's caller wants committed with it."""

    changes: Sequence[Change] = ()
    notes: Sequence[Note] = ()


# Called as soon as a load's source has been read, and before any guard. It may raise an error.
OnRead = Callable[[LoadContext, Conformed], Additions]


def nothing_added(load: LoadContext, conformed: Conformed) -> Additions:
    return Additions()


def in_sequence(first: OnRead, second: OnRead) -> OnRead:
    """Return an `OnRead` that calls two others, and adds what both do."""

    def both(load: LoadContext, conformed: Conformed) -> Additions:
        one = first(load, conformed)
        other = second(load, conformed)
        return Additions([*one.changes, *other.changes], [*one.notes, *other.notes])

    return both


@dataclass(frozen=True)
class Refusals:
    """What earlier tries to commit have shown, where the table's own constraints refused some rows."""

    count: int = 0  # how often rows were left out
    undeletable: tuple[RefusedRows, ...] = ()  # absent rows that the engine will not delete
    altered: tuple[Alteration, ...] = ()  # columns that a refused commit had added or widened all the same


@dataclass(frozen=True)
class LoadPlan:
    """All that a load would write. Nothing of it has been written yet."""

    load: LoadContext
    conformed: Conformed
    extract: ExtractPlan  # as it is to be recorded
    changeset: ChangeSet
    counts: Counts
    may_hold_absent: bool  # a stored row that seems absent may be one of the held rows, so none is deleted
    alterations: list[list[Alteration]]  # for each table that the change set needs, the target first
    source_types: dict[str, str]
    source_columns: SourceColumns  # those that the source has filled, and those that have vanished from it
    carried: Carried  # as `conformed` has them, but for what the planner's own held rows fail to correct
    held: sa.FromClause | None  # the rows that are held afterwards
    held_changes: list[Change]  # to `dw_suspended`
    rejected: int  # of those rows, the ones that this load or an earlier one gave up on
    zero_dates: Rows | None  # an error event for each row that has one
    refusals: Refusals
    added_changes: tuple[Change, ...] = ()  # that its caller wants in the same transaction
    added_notes: tuple[Note, ...] = ()

    def adding(self, changes: Sequence[Change] = (), notes: Sequence[Note] = ()) -> "LoadPlan":
        """Return the plan with more changes and notes, which stay if its rows must be planned again."""
        return replace(self, added_changes=(*self.added_changes, *changes), added_notes=(*self.added_notes, *notes))

    @property
    def batch(self) -> Batch:
        """The rows as the planner left them. It may have held some more."""
        return self.changeset.batch

    @property
    def target_alterations(self) -> list[Alteration]:
        """The target's columns that this load adds or widens."""
        return [*self.refusals.altered, *self.alterations[0]]

    @property
    def replaces_all(self) -> bool:
        """Whether the table will hold just the rows of this batch."""
        is_whole = self.extract.absent == "delete" and not self.load.only_keys
        return self.load.can_replace_rows and is_whole and not self.may_hold_absent
