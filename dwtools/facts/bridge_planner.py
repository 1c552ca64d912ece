"""The planner of a bridge: a table of groups, and beside it a table of the group that each owner has."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Self

import sqlalchemy as sa
from pydantic import Field, model_validator
from sqlalchemy import func

from dwtools.capture.window import Window
from dwtools.config.options import Names
from dwtools.core import types
from dwtools.core.errors import ConfigError
from dwtools.core.types import Column
from dwtools.dialects import Expression, cast, same
from dwtools.dimensions.layout import CURRENT, FROM, KEY, TO
from dwtools.dimensions.lookups.key_lookup import Misses
from dwtools.dimensions.lookups.members import BRIDGE, NOT_AVAILABLE, OWNERS
from dwtools.dimensions.lookups.rekeying import for_each_version
from dwtools.dimensions.observations import instant_of
from dwtools.facts.fact_planner import FactPlanner
from dwtools.facts.groups import FIRST, GROUP, LAST, SHARE, WEIGHT, Grouping
from dwtools.facts.held_keys import has_unreadable_key, held_keys
from dwtools.facts.lookup import LOOKUP_OPTIONS, KeyedOptions
from dwtools.facts.owners import Owners
from dwtools.ledger.dimensions import Dimension, in_order, read_dimension, write_dimension
from dwtools.ledger.lookups import Reference
from dwtools.ledger.schema import DIMENSIONS, LOOKUPS, SNAPSHOTS
from dwtools.loading.batch import Batch, holding
from dwtools.loading.changeset import ChangeSet
from dwtools.loading.conformed import Conformed
from dwtools.loading.extract_plan import Capabilities, ExtractPlan
from dwtools.loading.merge import Merge
from dwtools.loading.options import QUALITY_OPTIONS, SOURCE_OPTIONS
from dwtools.loading.target import Target
from dwtools.tables.selected import Selected


class BridgeOptions(KeyedOptions):
    function = BRIDGE
    takes = (*SOURCE_OPTIONS, *QUALITY_OPTIONS, *LOOKUP_OPTIONS, "missing", "rename")

    owner: Annotated[Names, Field(min_length=1)]
    weight: str | None = None
    valid: tuple[str, str] | None = None

    @model_validator(mode="after")
    def _one_dimension(self) -> Self:
        if len(self.dimensions) != 1:
            raise ConfigError("A bridge needs dimensions= with one lookup, that of its members.", option="dimensions")
        return self


class BridgePlanner(FactPlanner):
    ledger_tables = (LOOKUPS, SNAPSHOTS, DIMENSIONS)
    options: BridgeOptions  # type: ignore[assignment]

    # Set by `open` and `target`:
    name: str
    column: str  # that of the members' keys
    known: Dimension  # the ledger's record
    after: Dimension  # and as `merge` leaves it
    owners: Target

    def open(self) -> None:
        """Read the members' dimension, whose key decides which of the source's columns are read."""
        super().open()
        options = self.options
        self.name = self.attempt.entry.table_name
        if self.pipeline.leftovers:
            raise ConfigError(
                f"{self.name} has its members' keys in {self.pipeline.leftovers[0].column_name}. Keep that name."
            )
        ((self.column, on),) = self.pipeline.on.items()
        valid = list(options.valid or ())
        weight = [options.weight] if options.weight else []
        named = {"owner": list(options.owner), "on": list(on), "valid": valid, "weight": weight}
        self.source = Selected(self.source, named, not valid)
        key = (*options.owner, *on, *valid[:1])
        self.options = options.model_copy(update={"key": key, "cursor": False})

    def time_of_lookups(self) -> None:
        return None

    @property
    def capabilities(self) -> Capabilities:
        options = self.options
        roles = {f"owner {i}": column for i, column in enumerate(options.owner)}
        roles |= {f"valid {i}": column for i, column in enumerate(options.valid or ())}
        roles |= self.pipeline.needed
        if options.weight:
            roles["weight"] = options.weight
        keys = (*options.owner, *self.pipeline.on[self.column])
        return replace(super().capabilities, roles=roles, has_members=True, keys=keys)

    def target(self) -> Target:
        target = super().target()
        self.known = read_dimension(self.attempt.ledger, self.name)
        self.after = self.known
        self.owners = target.beside(OWNERS)
        if self.owners.columns and self.known.form != BRIDGE:
            raise ConfigError(
                f"{self.name} needs the name {self.owners.name}, which is taken. Rename that, or the bridge."
            )
        owner = {name: column for name, column in self.owners.columns.items() if name.casefold() in self.known.key}
        return replace(target, elsewhere=owner)

    def _terms(self, rows: sa.FromClause, columns: Sequence[Column], extract: ExtractPlan) -> dict[str, Expression]:
        """Return a membership's FROM, TO and WEIGHT. A time is NULL if it cannot be read."""
        by_name = {column.name: column for column in columns}
        terms = {FROM.name: FIRST, TO.name: LAST}
        if self.options.valid:
            for name, role in ((FROM.name, "valid 0"), (TO.name, "valid 1")):
                column = by_name[extract.roles[role]]
                instant = instant_of(rows.c[column.name], column, self.options.time_zone, "valid")
                terms[name] = sa.case((rows.c[column.name].is_(None), terms[name]), else_=instant)
        weight = by_name.get(extract.roles.get("weight", ""))
        if weight and weight.type.kind not in {*types.NUMBERS, types.Kind.UNKNOWN}:
            raise ConfigError(
                f"weight= names {weight.name!r}, which holds {weight.type} values. Declare a number with types=.",
                option=("weight", "types"),
                value=weight.name,
            )
        return terms | {WEIGHT: cast(rows.c[weight.name] if weight else 1, types.FLOAT)}

    def mark(
        self, rows: sa.FromClause, columns: Sequence[Column], extract: ExtractPlan
    ) -> tuple[sa.FromClause, list[str]]:
        since, until, weight = self._terms(rows, columns, extract).values()
        reason = sa.case(
            (
                ~func.coalesce(func.isfinite(weight) & (weight >= 0), False),
                "Its weight is not a number from 0 up. Correct it.",
            ),
            (~func.coalesce(since <= until, False), "Its period cannot be read, or ends before it starts. Correct it."),
        )
        return super().mark(self.workspace.view(holding(rows, reason)), columns, extract)

    def _shares(
        self, grouping: Grouping, batch: Batch, extract: ExtractPlan, stored: sa.FromClause
    ) -> tuple[Batch, sa.FromClause, sa.FromClause]:
        """Return the batch, and the `Grouping.edges` and `Grouping.shares` of the owners that can load.

        A group loads whole or not at all, so all of an owner's rows are held if one is.
        """
        workspace = self.workspace
        rows = batch.rows
        good = batch.good
        owner = grouping.owner
        terms = (value.label(name) for name, value in self._terms(good, batch.columns, extract).items())
        memberships = workspace.keep(sa.select(*(good.c[c.name] for c in (*owner, *grouping.member)), *terms))
        edges = grouping.edges(memberships)
        shares = grouping.shares(memberships, edges, bool(self.options.weight))
        blocked = held_keys(batch, owner)
        if has_unreadable_key(batch, owner):  # it may belong to any owner that would lose a member
            had = self.owners.snapshot(workspace, [*owner, KEY], None)
            is_lost = ~sa.exists().where(same(memberships, had, owner), same(memberships, stored, grouping.member))
            is_of_owner = had.c[KEY.name] == stored.c[GROUP.name], stored.c[GROUP.name] >= 0
            losing = sa.select(*(had.c[c.name] for c in owner)).where(*is_of_owner, is_lost)
            blocked = workspace.keep(sa.union(sa.select(blocked), losing))
        weightless = workspace.keep(sa.select(*(shares.c[c.name] for c in owner)).where(shares.c[SHARE.name].is_(None)))
        if not (workspace.any(blocked) or workspace.any(weightless)):
            return batch, edges, shares
        reason = sa.case(
            (
                sa.exists().where(same(blocked, rows, owner)),
                "A held row is, or may be, in its group. Correct that one.",
            ),
            (sa.exists().where(same(weightless, rows, owner)), "The weights of its group are all 0. Correct them."),
        )
        batch = replace(batch, rows=workspace.keep(holding(rows, reason)))
        edges, shares = (
            workspace.keep(sa.select(t).where(sa.exists().where(same(batch.good, t, owner)))) for t in (edges, shares)
        )
        return batch, edges, shares

    def _grouping(self, batch: Batch, extract: ExtractPlan) -> Grouping:
        by_name = {column.name: column for column in batch.columns}
        roles = extract.roles.items()
        owner = tuple(by_name[name] for role, name in roles if role.startswith("owner "))
        member = tuple(by_name[name] for role, name in roles if role.startswith("on "))
        if {*owner} & {*member}:
            raise ConfigError(f"The owner and the member of {self.name} share a column. Select it twice, in a query.")
        names = [column.name.casefold() for column in owner]
        self.after = in_order(replace(self.known, key=sorted(names), form=BRIDGE), names)
        if self.owners.rows and self.known.key != self.after.key:
            raise ConfigError(f"{self.name} has groups by ({', '.join(self.known.key)}). Load into a new table.")
        return Grouping(self.workspace, owner, member)

    def merge(self, conformed: Conformed, batch: Batch, target: Target, deletes: bool) -> ChangeSet:
        workspace = self.workspace
        grouping = self._grouping(batch, conformed.extract)
        stored = target.snapshot(workspace, grouping.columns, None)
        stored = workspace.keep(sa.select(*(stored.c[column.name] for column in grouping.columns)).distinct())
        batch, edges, shares = self._shares(grouping, batch, conformed.extract, stored)
        last_key = max(self.known.last_key, workspace.scalar(sa.select(func.max(stored.c[GROUP.name]))) or 0)
        periods, new_groups = grouping.assign(edges, shares, stored, last_key)
        owners = Owners.read(self.owners, batch, grouping.owner, periods, deletes or not target.columns)

        groups = self._groups_in_use(grouping, stored, new_groups, owners)
        self.after = replace(self.after, last_key=max(last_key, workspace.scalar(sa.select(func.max(groups.c[0])))))
        of_groups, reference, misses = self._plan_groups(grouping, groups, batch, target)
        planned = self._plan_owners(owners, of_groups, target)
        planned = owners.rekey_facts(planned, self.attempt, self.after)
        return self.finish_plan(planned, target, [reference], {self.column: misses}, True)

    def _groups_in_use(
        self, grouping: Grouping, stored: sa.FromClause, new_groups: sa.Select[Any], owners: Owners
    ) -> sa.FromClause:
        """Return the rows of the stored groups that some owner still has, of the new groups, and of the empty group."""
        empty_group = {GROUP: NOT_AVAILABLE, SHARE: 1}
        empty = sa.select(*(cast(empty_group.get(column), column.type) for column in grouping.columns))
        is_used = stored.c[GROUP.name].in_(sa.select(owners.after.c[KEY.name]))
        kept = sa.select(stored).where(stored.c[GROUP.name] >= 0, is_used)
        return self.workspace.keep(sa.union_all(kept, new_groups, empty))

    def _plan_groups(
        self, grouping: Grouping, groups: sa.FromClause, batch: Batch, target: Target
    ) -> tuple[ChangeSet, Reference, Misses]:
        """Return the changes to the bridge itself, which has a row for each version of each member of each group."""
        key = [GROUP, *grouping.member, FROM]
        (reference,) = self.pipeline.references(batch.columns, key)
        versions, misses = for_each_version(self.pipeline.members[self.column], reference, groups, grouping.columns)
        rows = Batch.of(self.workspace, versions, [*grouping.columns, *self.pipeline.columns, FROM, TO, CURRENT], key)
        planned = Merge(rows, target, Window("full"), None, True, (), self.attempt.entry.load_id).plan()
        not_available = misses.not_available - 1  # the empty group's row is no miss
        misses = replace(misses, not_available=not_available, held=self.pipeline.held.get(self.column, 0))
        return planned, reference, misses

    def _plan_owners(self, owners: Owners, of_groups: ChangeSet, target: Target) -> ChangeSet:
        """Return the changes to the table of owners, by which the load is counted, followed by those to the groups."""
        planned = owners.plan(self.attempt.entry.load_id)
        if not target.columns:  # its owners are those of a table that was dropped
            planned = replace(planned, absent=0, members=(0, 0, 0))
        if of_groups.changes and not planned.changes and self.verification:
            planned = planned.counting_updates(max(change.expected or 0 for change in of_groups.changes))
        return replace(planned, needs=(*of_groups.needs, *planned.needs)).then(of_groups.changes)

    def record(self, planned: ChangeSet) -> None:
        super().record(planned)
        write_dimension(self.attempt.ledger, self.name, self.known, self.after)
