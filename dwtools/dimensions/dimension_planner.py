"""What the planners of all dimensions share: the ledger's record, and keeping right whatever points to them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from dwtools.core.names import plural
from dwtools.core.notes import Note
from dwtools.core.types import Column
from dwtools.dimensions.layout import FROM, KEY
from dwtools.dimensions.lookups.dependents import Followed, with_followers
from dwtools.dimensions.lookups.guards import has_history, refuse_new_history
from dwtools.dimensions.lookups.members import Members, own_rows
from dwtools.dimensions.result import ScdResult
from dwtools.ledger.dimensions import Dimension, in_order, read_dimension, write_dimension
from dwtools.ledger.lookups import read_references
from dwtools.ledger.schema import DIMENSIONS, REDIRECTS, SNAPSHOTS, LedgerTable
from dwtools.loading.changeset import ChangeSet
from dwtools.loading.extract_plan import Capabilities
from dwtools.loading.planner import Planner
from dwtools.loading.result import LoadResult
from dwtools.loading.target import Target


@dataclass(frozen=True)
class Kept(ChangeSet):
    dimension: Dimension = field(default_factory=Dimension)  # as it will be
    restated: bool = False
    completed: int = 0
    rekeyed: int = 0


class DimensionPlanner(Planner):
    ledger_tables: Sequence[LedgerTable] = (SNAPSHOTS, DIMENSIONS, REDIRECTS)
    is_copy = False

    @cached_property
    def known(self) -> Dimension:
        self.attempt.hold("members", self.attempt.entry.table_name)
        return read_dimension(self.attempt.ledger, self.attempt.entry.table_name)

    @property
    def capabilities(self) -> Capabilities:
        return replace(super().capabilities, has_members=True)

    def target(self) -> Target:
        self.known  # noqa: B018 (takes the lock)
        self.whole = super().target()
        return own_rows(self.whole, self.is_copy)

    def conclude(
        self, planned: ChangeSet, key: Sequence[Column], after: Dimension, restated: bool, special: Sequence[int] = ()
    ) -> Kept:
        """The change set with all that follows from it. `after` has the new version number if it is `restated`."""
        name = self.attempt.entry.table_name
        need = planned.needs[0]
        members = Members(self.workspace, name, self.whole, in_order(after, [column.name for column in key]), key)
        members.need(*special)
        own = [change for change in planned.changes if change.table == need.table.name]
        rewritten = (c for c in own if c.action == "update" and (FROM in c.rows.columns or c.key != (KEY.name,)))
        is_partial = self.verification is not None and self.verification.columns is not None
        references = read_references(self.attempt.ledger, dimension=name) if not is_partial else []
        is_felt = references or need.table.hidden or any(change.action == "delete" for change in own)
        followed = Followed(list(planned.changes))
        if is_felt and (own or not need.table.rows):
            followed = with_followers(self.attempt, members, references, planned.changes, not need.table.rows)
        added = members.changes(self.attempt.entry.load_id, [column.name for column in need.columns])

        after = members.dimension
        completed = followed.completed
        rekeyed = followed.rekeyed
        said = [
            f"{plural(count, noun)} {what}"
            for count, noun, what in (
                (sum(change.expected or 0 for change in rewritten) * restated, "row", "rewritten"),
                (followed.removed, "version", "merged or removed"),
                (completed, "inferred member", "completed"),
                *((count, "row", f"of {table} re-keyed") for table, count in rekeyed.items()),
            )
            if count
        ]
        if completed and not restated:
            after = replace(after, version=after.version + (not self.is_copy))
            restated = True
        number = f" The version number is now {after.version}." * restated
        note = Note(
            f"{', '.join(said) or 'a late change was put in its place'}.{number}",
            "restated",
            planned=f"It would restate history: {', '.join(said) or 'a late change would be put in its place'}.",
        )
        planned = replace(planned, changes=(*added, *followed.changes)).then(
            [], notes=[note] * bool(restated or rekeyed)
        )
        return Kept(**vars(planned), dimension=after, restated=restated, completed=completed, rekeyed=rekeyed.total())

    def lost_history(self, planned: ChangeSet) -> str | None:
        """Return why none of the versions that the dimension had is left after this load, if that is so."""
        return None

    def guard(self, planned: ChangeSet) -> None:
        cause = self.lost_history(planned)
        if cause and has_history(self.known) and not self.options.adopt:
            name = self.attempt.entry.table_name
            refuse_new_history(self.attempt.ledger, name, read_references(self.attempt.ledger, dimension=name), cause)

    def record(self, planned: ChangeSet) -> None:
        assert isinstance(planned, Kept)
        write_dimension(self.attempt.ledger, self.attempt.entry.table_name, self.known, planned.dimension)
        self.known = planned.dimension

    def result(self, loaded: LoadResult, planned: ChangeSet) -> LoadResult:
        assert isinstance(planned, Kept)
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
