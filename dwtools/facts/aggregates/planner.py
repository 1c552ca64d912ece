"""The planner of an aggregate: work the stale groups out again or, where that may not be enough, all of them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa

from dwtools.core.names import AUDIT_KEY, is_ours
from dwtools.core.notes import Note
from dwtools.core.types import UNKNOWN, Column
from dwtools.dialects import Raw, Rows, Workspace, cast, same
from dwtools.facts.aggregates.cells import is_additive, roll_up, scope_of, summarise
from dwtools.facts.aggregates.facts import Reader
from dwtools.facts.aggregates.layout import LEVEL, Layout, base_of, lay_out, level_of
from dwtools.facts.aggregates.options import AggregateOptions
from dwtools.ledger.aggregates import Aggregate, first_load, read_aggregates, write_aggregate
from dwtools.ledger.dimensions import read_dimension
from dwtools.ledger.positions import read_position
from dwtools.ledger.schema import AGGREGATES
from dwtools.loading.batch import Batch
from dwtools.loading.changeset import Change, ChangeSet, Need
from dwtools.loading.conformed import Conformed
from dwtools.loading.extract_plan import ExtractPlan
from dwtools.loading.merge import Merge
from dwtools.loading.planner import Planner
from dwtools.loading.result import LoadResult
from dwtools.loading.stale_groups import IMAGE, STALE, UNSIZED
from dwtools.loading.target import Target
from dwtools.tables import Table
from dwtools.tables.staged import Staged
from dwtools.tables.table import Reading


class _Heading(Table):
    """Stands for the base on the way in: it binds the aggregate to it, and names the columns that the plan fills."""

    def __init__(self, label: str, base: Target, names: Sequence[str]) -> None:
        self.label = label
        self.base = base
        self.columns = tuple(Column(name, UNKNOWN) for name in names)

    @contextmanager
    def open(self, workspace: Workspace, in_place: bool = False) -> Iterator[Reading]:
        nothing = workspace.view(sa.select(sa.literal(0).label("rowid")).where(sa.false()))
        staged = Staged(workspace, self.label, Raw(nothing, self.columns))
        yield replace(Reading.of(staged), remote=(self.base.session, self.base.name))


@dataclass(frozen=True)
class _AggregateChangeSet(ChangeSet):
    is_partial: bool = False
    rows: int = 0  # in the table afterwards


class AggregatePlanner(Planner):
    ledger_tables = (AGGREGATES,)
    options: AggregateOptions

    # Set by `open`:
    layout: Layout
    known: Aggregate | None  # the ledger's record
    current: Aggregate  # the same facts as they are now. If they differ, every group is worked out again.
    leftovers: list[Column]  # no longer asked for. They are emptied, since their values would go stale unseen.
    _target: Target  # as the load first found it
    _untyped: Sequence[str]  # the base's columns that have had no value

    # Read by the first plan that needs them, and kept in case the load is planned again:
    _reader: Reader | None = None
    _all_groups: Batch | None = None

    def open(self) -> None:
        """Lock the base and lay the aggregate out. The write path then reads no rows: `plan` reads those it needs."""
        ledger = self.attempt.ledger
        self._target = self.attempt.target()
        base = base_of(self.source, ledger.session, self.attempt.name)
        self.attempt.hold("rows", base)
        self.layout = lay_out(ledger, base, self._target, self.options)
        self.known = next(iter(read_aggregates(ledger, table_name=self.attempt.entry.table_name)), None)

        names = [*self.layout.key, *self.layout.measures]
        earlier = self.known.columns if self.known and self.known.kind == self.options.function else []
        self.leftovers = [c for name, c in self._target.columns.items() if name in earlier and name not in names]
        names += [column.name for column in self.leftovers]
        self.current = self._as_found(names)  # before any dimension's rows are read, so that it is never the later

        position = read_position(ledger, str(base))
        self._untyped = position.state.untyped if position else ()
        self.source = _Heading(self.source.label, self.layout.base, names)
        self.options = self.options.model_copy(update={"key": tuple(self.layout.key), "cursor": False})

    def _as_found(self, columns: list[str]) -> Aggregate:
        """Return the record that the ledger would have, were the aggregate up to date."""
        ledger = self.attempt.ledger
        layout = self.layout
        base = self.layout.base
        first_loads = {name: first_load(ledger, name) for name in (str(base.name), *layout.dimensions)}
        dimensions = {name: read_dimension(ledger, name) for name in layout.dimensions}
        is_watched = first_loads[str(base.name)] and AUDIT_KEY in base.columns and not is_ours(base.name.name)
        return Aggregate(
            table_name=self.attempt.entry.table_name,
            base=str(base.name),
            schema=self.attempt.name.schema,
            kind=self.options.function,
            through=[column.name for column in layout.through],
            types={column.name: str(column.type) for column in layout.read},
            design=layout.design,
            columns=columns,
            versions={name: dimension.version for name, dimension in dimensions.items()},
            revisions={name: dimension.revision for name, dimension in dimensions.items()},
            first_loads=first_loads,
            base_rows=base.rows,
            rows=self._target.rows,
            rebuild=not is_watched or any(column.type in UNSIZED for column in layout.read),
        )

    def columns_used(self, extract: ExtractPlan, source: str) -> dict[str, list[str]]:
        used = {source: [column.name for column in self.layout.read]}
        for group in self.layout.groups:
            if group.dimension and group.attribute:
                used.setdefault(group.dimension, []).append(group.attribute.name)
        return used

    def plan(self, conformed: Conformed, batch: Batch, target: Target, deletes: bool) -> ChangeSet:
        stale = target.beside(STALE)
        if self._reader is None:
            self._reader = Reader.open(self.workspace, self.layout, self._untyped)
        groups = None
        if conformed.extract.last and self._may_refresh(target, stale):
            groups = self._reader.stale_groups(stale)
        if groups is None:
            made = self._summarise_all(self._reader)
            only = None
        else:
            made, only = self._summarise_stale(self._reader, groups, target)

        merged = Merge(made, target, conformed.extract.window, None, True, (), self.attempt.entry.load_id, only).plan()
        fields: dict[str, Any] = vars(merged) | {"batch": batch, "made": made}
        rows = target.rows + merged.growth(target.name)
        planned = _AggregateChangeSet(**fields, is_partial=only is not None, rows=rows)
        clearing = [Change.clear(self.workspace, stale.name)] if stale.rows else []
        notes = self._notes() if conformed.extract.last else []
        return planned.then(clearing, [Need(stale, [IMAGE], made.good, [])], notes).netted(target.rows)

    def _may_refresh(self, target: Target, stale: Target) -> bool:
        """Return whether the stale groups are all that can differ, and can be worked out without the other facts."""
        if self.options.full or self.verification or self.current.rebuild or self.known != self.current:
            return False
        is_whole = IMAGE.name in stale.columns and set(self.current.columns) <= target.columns.keys()
        return is_whole and not (stale.rows and self.layout.is_cube and not is_additive(self.layout))

    def _summarise_all(self, reader: Reader) -> Batch:
        if self._all_groups is None:
            select, columns = summarise(self.workspace, self.layout, reader.facts(), self._target, self.layout.is_cube)
            self._all_groups = self._batch(select.subquery(), columns)
        return self._all_groups

    def _summarise_stale(self, reader: Reader, groups: sa.FromClause, target: Target) -> tuple[Batch, Rows]:
        """Return the rows of the stale groups and of their totals, and the keys for which those are all the rows."""
        workspace = self.workspace
        layout = self.layout
        select, columns = summarise(self.workspace, layout, reader.facts(groups), target, False)
        key = tuple(columns[: len(layout.key)])
        named = scope_of(layout, groups).subquery()
        scope = workspace.keep(sa.select(*(cast(named.c[c.name], c.type).label(c.name) for c in key)))
        rows: sa.FromClause = select.subquery()
        if layout.is_cube and workspace.any(groups):
            stored = target.snapshot(workspace, columns, None)
            is_finest = stored.c[LEVEL.name] == level_of([group.name for group in layout.groups])
            others = sa.select(*(stored.c[c.name] for c in columns))
            others = others.where(is_finest, ~sa.exists().where(same(stored, scope, key)))
            every = roll_up(layout, sa.union_all(others, select).subquery(), columns).subquery()
            rows = sa.select(every).where(sa.exists().where(same(every, scope, key))).subquery()
        return self._batch(rows, columns), Rows(workspace, sa.select(scope), key)

    def _batch(self, rows: sa.FromClause, columns: Sequence[Column]) -> Batch:
        select = sa.select(rows, *(sa.null().label(column.name) for column in self.leftovers))
        return Batch.of(self.workspace, select, [*columns, *self.leftovers], columns[: len(self.layout.key)])

    def _notes(self) -> list[Note]:
        """Return notes on why the aggregate is rebuilt, where its user would not know."""
        known = self.known
        current = self.current
        if known is None:
            return []
        notes = [
            Note(
                f"{name} is now at version {version}, so every group was worked out again.",
                "restated",
                planned=f"It would work out every group again, since {name} is at version {version}.",
            )
            for name, version in current.versions.items()
            if known.versions.get(name, version) != version
        ]
        counts = {current.table_name: known.rows != current.rows}
        counts[current.base] = not known.rebuild and known.base_rows != current.base_rows
        notes += [
            Note(f"Something other than a load added or removed rows of {name}, so every group was worked out again.")
            for name, differs in counts.items()
            if differs
        ]
        filled = [*(group[0] for group in known.design["by"]), *known.design["measures"]]
        return notes + [
            Note(f"Column {c.name!r} is no longer asked for, and was emptied.")
            for c in self.leftovers
            if c.name in filled
        ]

    def record(self, planned: ChangeSet) -> None:
        assert isinstance(planned, _AggregateChangeSet)
        write_aggregate(self.attempt.ledger, replace(self.current, rows=planned.rows))

    def result(self, loaded: LoadResult, planned: ChangeSet) -> LoadResult:
        assert isinstance(planned, _AggregateChangeSet)
        return replace(loaded, mode="incremental" if planned.is_partial else "full")
