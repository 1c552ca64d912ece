"""`dw.replicate` and `dw.subset`: dimensions whose keys, periods and version number are another's."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from dwtools.config.options import Names
from dwtools.core.errors import ConfigError
from dwtools.core.names import AUDIT_KEY, is_ours, resolve
from dwtools.core.types import Column
from dwtools.dialects import TableName, Workspace, same
from dwtools.dimensions.dimension_planner import DimensionPlanner
from dwtools.dimensions.layout import CURRENT, KEY, MARK, TO
from dwtools.dimensions.lookups.members import BRIDGE, LABELS
from dwtools.dimensions.result import ScdResult
from dwtools.ledger.dimensions import Dimension, read_dimension
from dwtools.ledger.ledger import Ledger
from dwtools.loading.batch import Batch
from dwtools.loading.changeset import ChangeSet
from dwtools.loading.conformed import Conformed
from dwtools.loading.kind import LoadKind
from dwtools.loading.merge_planner import MergePlanner
from dwtools.loading.options import SOURCE_OPTIONS, LoadOptions
from dwtools.loading.target import Target
from dwtools.quality.conditions import sql_condition
from dwtools.quality.subject import Subject
from dwtools.tables import DatabaseTable, Table
from dwtools.tables.table import Reading

_OF_ATTRIBUTES = ("dw_previous_", "dw_current_", "dw_source_")  # the prefixes of columns that derive from an attribute


class ReplicaOptions(LoadOptions):
    function = "replicate"
    takes = SOURCE_OPTIONS


class SubsetOptions(ReplicaOptions):
    function = "subset"

    columns: Names | None = None
    where: str | None = None


class _Original(Table):
    """A dimension, with what its ledger said of it just before its rows were read."""

    def __init__(self, table: Table) -> None:
        if not isinstance(table, DatabaseTable) or not table.is_named:
            raise ConfigError(f'{table.label} is no dimension. Name one, such as warehouse.table("dim_patient").')
        self.table = table
        self.label = table.label
        self.dimension = Dimension()

    @contextmanager
    def open(self, workspace: Workspace, in_place: bool = False) -> Iterator[Reading]:
        with self.table.open(workspace) as reading:
            assert reading.remote
            session, name = reading.remote
            assert isinstance(name, TableName)
            self.dimension = read_dimension(Ledger.open(session), str(name))
            if not self.dimension.key or self.dimension.form == BRIDGE or KEY.name not in reading.names:
                raise ConfigError(f"{self.label} is no dimension, so it has no keys to copy. Use dw.load.")
            yield reading


def _by_key(source: Table, options: LoadOptions, is_dropped: bool) -> tuple[Table, LoadOptions]:
    original = source if isinstance(source, _Original) else _Original(source)
    return original, options.model_copy(update={"key": (KEY.name,), "cursor": False})


class ReplicaPlanner(DimensionPlanner, MergePlanner):
    is_copy = True
    source: _Original
    _is_remade = False  # its original has started its history afresh

    def merge(self, conformed: Conformed, batch: Batch, target: Target, deletes: bool) -> ChangeSet:
        key = [column for column in batch.columns if column.name.casefold() in self.source.dimension.key]
        number = batch.rows.c[KEY.name]
        placeholders = [found for (found,) in self.workspace.fetch(sa.select(number).where(number.in_(LABELS)))]
        select = self._rows_to_copy(batch, key)
        columns = self._columns_to_copy(batch, key)
        if stale := [name for name in target.columns if name not in (AUDIT_KEY, *(c.name for c in columns))]:
            raise ConfigError(f"{target.name}.{stale[0]} would no longer be kept conformed. Drop that column.")

        copied = replace(batch, rows=self.workspace.view(select), columns=columns)
        planned = super().merge(conformed, copied, target, deletes)
        self._is_remade = 0 < planned.deleted == target.rows and not self._shares_a_key(batch.rows, target)
        need = replace(planned.needs[0], indexes=[key, [KEY]])
        if MARK not in columns:
            need = replace(need, columns=[*need.columns, MARK])
        planned = replace(planned, needs=(need,)).netted(target.rows)

        after, restated = self._record_after(self._rewrites(planned, columns))
        return self.finish_plan(planned, key, after, restated, placeholders)

    def _rows_to_copy(self, batch: Batch, key: Sequence[Column]) -> sa.Select[Any]:
        """Select the versions of the members that `where` picks, or of all.

        A member comes with all its versions, so that a fact gets the same key here as in the original.
        """
        rows = batch.rows
        is_member = rows.c[KEY.name] >= 0
        select = sa.select(rows).where(is_member)
        if not isinstance(self.options, SubsetOptions) or not self.options.where:
            return select
        test = sql_condition(Subject(self.workspace, rows, batch.columns), self.options.where)
        chosen = self.workspace.keep(sa.select(*(rows.c[c.name] for c in key)).where(test, is_member).distinct())
        return select.where(sa.exists().where(same(chosen, rows, key)))

    def _columns_to_copy(self, batch: Batch, key: Sequence[Column]) -> tuple[Column, ...]:
        """Return all columns, or else those that `columns` names, with the key and those that every dimension has."""
        if not isinstance(self.options, SubsetOptions) or self.options.columns is None:
            return batch.columns
        names = [column.name for column in batch.columns]
        kept = [resolve(name, names, "columns", self.source.label) for name in self.options.columns]
        kept += [name for name in names if is_ours(name) and not name.startswith(_OF_ATTRIBUTES)]
        return tuple(column for column in batch.columns if column in key or column.name in kept)

    def _record_after(self, rewrites_rows: bool) -> tuple[Dimension, bool]:
        """Return the copy's record after this load, and whether its history is restated."""
        original = self.source.dimension
        known = self.known
        has_same_version = known.version == original.version
        revision = known.revision + 1 if rewrites_rows and has_same_version else known.revision
        after = replace(original, last_key=known.last_key, is_copy=True, beside=[], snapshots=[], revision=revision)
        return after, rewrites_rows or (bool(known.key) and not has_same_version)

    def lost_history(self, planned: ChangeSet) -> str | None:
        return "its original has none of the versions that it has" if self._is_remade else None

    def _shares_a_key(self, original: sa.FromClause, target: Target) -> bool:
        stored = target.snapshot(self.workspace, [KEY], None)
        return self.workspace.any(stored, sa.exists().where(same(original, stored, [KEY])))

    def _rewrites(self, planned: ChangeSet, columns: Sequence[Column]) -> bool:
        """Return whether a stored row is to say something else, and not just to end."""
        if planned.replaced is None:
            return False
        old = planned.replaced.subquery()
        new = planned.batch.good
        return self.workspace.any(
            old, same(old, new, [KEY]), ~same(old, new, (c for c in columns if c not in (TO, CURRENT)))
        )


REPLICATE = LoadKind(ReplicaOptions, ReplicaPlanner, _by_key)
SUBSET = LoadKind(SubsetOptions, ReplicaPlanner, _by_key)


def replicate(source: Table, target: Table, **options: Any) -> ScdResult:
    """Copy a dimension to a mart, with its keys and version number, and re-key the mart's facts as its history moves.

    Args:
        source: A dimension.
        target: A table in any database. It is made if it does not exist.
        options: `max_delete`, `adopt` and `dry_run`, as for `dw.load`.
    """
    result: ScdResult = REPLICATE.load(source, target, options)
    return result


def subset(
    source: Table,
    target: Table,
    *,
    columns: str | Sequence[str] | None = None,
    where: str | None = None,
    **options: Any,
) -> ScdResult:
    """As `dw.replicate`, for some of a dimension's attributes or members.

    Args:
        source: A dimension.
        target: A table in any database. It is made if it does not exist.
        columns: The attributes to keep.
        where: A condition in DuckDB's SQL. A member is kept, with all its versions, if any of them meets it.
        options: Those of `dw.replicate`.
    """
    result: ScdResult = SUBSET.load(source, target, {"columns": columns, "where": where} | options)
    return result
