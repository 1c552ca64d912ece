"""`dw.hierarchy`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from dwtools.core.types import Column
from dwtools.dialects import Workspace
from dwtools.dimensions.hierarchies.fixed import hold_disputed, settle_with_stored
from dwtools.dimensions.hierarchies.nodes import Nodes
from dwtools.dimensions.hierarchies.options import HierarchyOptions
from dwtools.dimensions.hierarchies.ragged import flatten
from dwtools.loading.attempt import Attempt
from dwtools.loading.batch import Batch
from dwtools.loading.changeset import ChangeSet
from dwtools.loading.conformed import Conformed
from dwtools.loading.extract_plan import Capabilities, ExtractPlan, Verification
from dwtools.loading.kind import LoadKind
from dwtools.loading.merge_planner import MergePlanner
from dwtools.loading.result import LoadResult
from dwtools.loading.target import Target
from dwtools.tables import Table
from dwtools.tables.selected import Selected


class HierarchyPlanner(MergePlanner):
    options: HierarchyOptions

    def __init__(
        self,
        workspace: Workspace,
        attempt: Attempt,
        source: Table,
        options: HierarchyOptions,
        verification: Verification | None,
    ) -> None:
        settled = {"key": options.levels or options.key, "cursor": False}
        rows = (
            Nodes(source, options.key, options.parent)
            if options.parent
            else Selected(source, {"levels": options.levels})
        )
        super().__init__(workspace, attempt, rows, options.model_copy(update=settled), verification)

    @property
    def capabilities(self) -> Capabilities:
        roles = {role: name for role in ("parent", "label") if (name := getattr(self.options, role))}
        return replace(super().capabilities, roles=roles)

    def links(self, extract: ExtractPlan) -> dict[str, tuple[str, str]]:
        if not self.options.parent:
            return {}
        table = self.attempt.entry.table_name
        key = extract.key[0]
        keys = dict.fromkeys((extract.roles["parent"], "dw_root", "ancestor", "descendant"), (table, key))
        return keys | {"dw_level": (table, extract.roles.get("label", key))}

    def mark(
        self, rows: sa.FromClause, columns: Sequence[Column], extract: ExtractPlan
    ) -> tuple[sa.FromClause, list[str]]:
        if self.options.parent:
            return rows, []
        by_name = {column.name: column for column in columns}
        return hold_disputed(self.workspace, rows, [by_name[name] for name in extract.key]), []

    def merge(self, conformed: Conformed, batch: Batch, target: Target, deletes: bool) -> ChangeSet:
        if not self.options.parent:
            batch, both = settle_with_stored(batch, target)
            return replace(super().merge(conformed, both, target, deletes), batch=batch)
        roles = conformed.extract.roles
        by_name = {column.name: column for column in batch.columns}
        parent = by_name[roles["parent"]]
        label = by_name[roles.get("label", batch.key[0].name)]
        hides = parent.name in conformed.sensitive
        flat, closure, placed = flatten(self.attempt.ledger, batch, target, parent, label, deletes, hides)
        planned = super().merge(conformed, flat, target, deletes)
        return closure.plan(planned, placed, self.verification is not None)


HIERARCHY = LoadKind(HierarchyOptions, HierarchyPlanner)


def hierarchy(
    source: Any,
    target: Table,
    *,
    levels: Sequence[str] | None = None,
    key: str | None = None,
    parent: str | None = None,
    label: str | None = None,
    **options: Any,
) -> LoadResult:
    """Load a hierarchy of fixed `levels`, or a ragged one in which each row names its `parent`.

    Rows that would break it are held: a child with two parents, a cycle, an orphan, and what is beneath them.

    Args:
        source: The whole hierarchy: anything that `dw.load` reads. A dimension gives its current members.
        target: A database table. A ragged hierarchy also gets `TARGET_closure`, of ancestors and descendants.
        levels: The columns of the levels, top first. The table has a row for each path.
        key: The column that identifies a node. By default the source's primary key.
        parent: The column with the key of a node's parent. A root has none, or its own.
        label: The column that names a node in `dw_level_1`, `dw_level_2` and so on. By default the key.
        options: Those of `dw.load`, but for the ones that read only part of a source.
    """
    given = {"levels": levels, "key": key, "parent": parent, "label": label}
    loaded: LoadResult = HIERARCHY.load(source, target, given | options)
    return loaded
