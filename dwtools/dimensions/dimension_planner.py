"""What the planners of all dimensions share: the ledger's record, and keeping right whatever points to them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from dwtools.core.names import plural
from dwtools.core.notes import Note
from dwtools.core.types import Column
from dwtools.dimensions.layout import FROM, KEY
from dwtools.dimensions.lookups.dependents import WithDependents, plan_dependents
from dwtools.dimensions.lookups.guards import has_history, refuse_new_history
from dwtools.dimensions.lookups.members import Members, own_rows
from dwtools.dimensions.result import ScdResult
from dwtools.ledger.dimensions import Dimension, in_order, read_dimension, write_dimension
from dwtools.ledger.lookups import read_references
from dwtools.ledger.schema import DIMENSIONS, REDIRECTS, SNAPSHOTS, LedgerTable
from dwtools.loading.changeset import Change, ChangeSet
from dwtools.loading.extract_plan import Capabilities
from dwtools.loading.planner import Planner
from dwtools.loading.result import LoadResult
from dwtools.loading.target import Target


@dataclass(frozen=True)
class DimensionChangeSet(ChangeSet):
    """A change set, with what it does to the dimension's record and to the tables that point to it."""

    dimension: Dimension = field(default_factory=Dimension)  # as it will be
    restated: bool = False
    completed: int = 0
    rekeyed: int = 0


class DimensionPlanner(Planner):
    ledger_tables: Sequence[LedgerTable] = (SNAPSHOTS, DIMENSIONS, REDIRECTS)
    is_copy = False  # its keys are issued by another dimension

    # Set by `open` and `target`:
    known: Dimension  # the ledger's record
    whole: Target  # the table, with the placeholders that facts have added

    @property
    def capabilities(self) -> Capabilities:
        return replace(super().capabilities, has_members=True)

    def target(self) -> Target:
        """Return the table as it is now, without its placeholders."""
        self.whole = super().target()
        return own_rows(self.whole, self.is_copy)

    def open(self) -> None:
        """Lock the dimension's members, which facts add to as well, and read its record."""
        self.attempt.hold("members", self.attempt.entry.table_name)
        self.known = read_dimension(self.attempt.ledger, self.attempt.entry.table_name)

    def finish_plan(
        self,
        planned: ChangeSet,
        key: Sequence[Column],
        after: Dimension,
        restated: bool,
        placeholders: Sequence[int] = (),
    ) -> DimensionChangeSet:
        """Return a change set with all that follows from it: placeholders, re-keyed facts, and a note on those.

        Args:
            planned: The changes to the dimension itself.
            key: Its natural key.
            after: Its record once they are made. That has the new version number if history is `restated`.
            restated: Whether they change what it says of the past.
            placeholders: The keys of the "unknown" and "not available" rows, if it must have them.
        """
        need = planned.needs[0]
        after = in_order(after, [column.name for column in key])
        members = Members(self.workspace, self.attempt.entry.table_name, self.whole, after, key)
        members.require_placeholders(*placeholders)
        own = [change for change in planned.changes if change.table == need.table.name]
        dependents = self._plan_dependents(planned, own, members)
        added = members.changes(self.attempt.entry.load_id, [column.name for column in need.columns])

        after = members.dimension
        rewritten = _count_rewritten(own) if restated else 0
        if dependents.completed and not restated:
            restated = True
            if not self.is_copy:  # which has its original's version number
                after = replace(after, version=after.version + 1)

        planned = replace(planned, changes=(*added, *dependents.changes))
        if restated or dependents.rekeyed:
            planned = planned.then(
                [], notes=[_restated_note(rewritten, dependents, after.version if restated else None)]
            )
        return DimensionChangeSet(
            **vars(planned),
            dimension=after,
            restated=restated,
            completed=dependents.completed,
            rekeyed=dependents.rekeyed.total(),
        )

    def _plan_dependents(self, planned: ChangeSet, own: list[Change], members: Members) -> WithDependents:
        """Add what the dimension's `own` changes do to its inferred members, its old keys and its facts."""
        table = planned.needs[0].table
        is_partial = self.verification is not None and self.verification.columns is not None
        references = [] if is_partial else read_references(self.attempt.ledger, dimension=members.name)
        has_dependents = references or table.hidden or any(change.action == "delete" for change in own)
        is_afresh = not table.rows
        if has_dependents and (own or is_afresh):
            return plan_dependents(self.attempt, members, references, planned.changes, is_afresh)
        return WithDependents(list(planned.changes))

    def lost_history(self, planned: ChangeSet) -> str | None:
        """Return why none of the versions that the dimension had is left after this load, if that is so."""
        return None

    def guard(self, planned: ChangeSet) -> None:
        cause = self.lost_history(planned)
        if cause and has_history(self.known) and not self.options.adopt:
            name = self.attempt.entry.table_name
            refuse_new_history(self.attempt.ledger, name, read_references(self.attempt.ledger, dimension=name), cause)

    def record(self, planned: ChangeSet) -> None:
        assert isinstance(planned, DimensionChangeSet)
        write_dimension(self.attempt.ledger, self.attempt.entry.table_name, self.known, planned.dimension)
        self.known = planned.dimension

    def result(self, loaded: LoadResult, planned: ChangeSet) -> LoadResult:
        assert isinstance(planned, DimensionChangeSet)
        name = planned.needs[0].table.name
        added = sum(c.expected or 0 for c in planned.changes if c.table == name and c.action == "insert")
        return ScdResult(
            **vars(loaded),
            new_versions=added if planned.dimension.form == "versions" else 0,
            version=planned.dimension.version,
            restated=planned.restated,
            completed=planned.completed,
            rekeyed=planned.rekeyed,
        )


def _count_rewritten(changes: Sequence[Change]) -> int:
    """Return how many rows some changes update, other than by just ending them."""
    updates = [change for change in changes if change.action == "update"]
    return sum(change.expected or 0 for change in updates if FROM in change.rows.columns or change.key != (KEY.name,))


def _restated_note(rewritten: int, dependents: WithDependents, new_version: int | None) -> Note:
    effects = [
        (rewritten, "row", "rewritten"),
        (dependents.removed, "version", "merged or removed"),
        (dependents.completed, "inferred member", "completed"),
        *((count, "row", f"of {table} re-keyed") for table, count in dependents.rekeyed.items()),
    ]
    listed = ", ".join(f"{plural(count, noun)} {what}" for count, noun, what in effects if count)
    text = f"{listed or 'a late change was put in its place'}."
    if new_version is not None:
        text += f" The version number is now {new_version}."
    planned = f"It would restate history: {listed or 'a late change would be put in its place'}."
    return Note(text, "restated", planned=planned)
