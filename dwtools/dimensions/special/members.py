"""The planner of a dimension that has no history: it gives each member a key, and never removes one."""

from dataclasses import replace
from typing import Literal

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core.errors import ConfigError
from dwtools.core.names import is_ours
from dwtools.dialects import cast, same
from dwtools.dimensions.dimension_planner import DimensionPlanner
from dwtools.dimensions.layout import KEY, MARK
from dwtools.dimensions.lookups.members import CALENDARS, JUNK, smart_key
from dwtools.loading.batch import Batch
from dwtools.loading.changeset import ChangeSet
from dwtools.loading.conformed import Conformed
from dwtools.loading.merge_planner import MergePlanner
from dwtools.loading.options import LoadOptions
from dwtools.loading.target import Target
from dwtools.tables.staged import NUMBER


class MembersOptions(LoadOptions):
    missing: Literal["delete", "keep"] | None = "keep"

    @property
    def form(self) -> str:
        return JUNK


class MembersPlanner(DimensionPlanner, MergePlanner):
    options: MembersOptions

    def merge(self, conformed: Conformed, batch: Batch, target: Target, deletes: bool) -> ChangeSet:
        known = self.known
        form = self.options.form
        key = sorted(column.name.casefold() for column in batch.key)
        if target.rows and known.key and (known.form, known.key) != (form, key):
            raise ConfigError(f"{target.name} has members of another grain, to which facts may point. Use a new table.")
        if taken := [column.name for column in batch.columns if is_ours(column.name)]:
            raise ConfigError(f"{taken[0]} is a name that dwtools uses, so {target.name} cannot have it. Rename it.")

        keyed, last_key = self._with_keys(batch)
        planned = super().merge(conformed, keyed, target, False)
        need = planned.needs[0]
        planned = replace(planned, needs=(replace(need, columns=[*need.columns, MARK], indexes=[batch.key, [KEY]]),))

        updates = [change for change in planned.changes if change.action == "update"]
        restated = any(len(change.rows.columns) > len(key) + 1 for change in updates)
        was_emptied = known.key and known.rows and not target.rows
        after = replace(
            known,
            version=known.version + 1 if restated or was_emptied else known.version,
            last_key=last_key,
            rows=target.rows + planned.growth(target.name),
            key=key,
            form=form,
        )
        return self.finish_plan(planned, batch.key, after, restated)

    def _with_keys(self, batch: Batch) -> tuple[Batch, int]:
        """Return the batch with each member's `dw_key`, which is its stored one if it has any, and the highest key."""
        workspace = self.workspace
        good = batch.good
        stored = self.whole.snapshot(workspace, [*batch.key, KEY], None)
        parts = [stored.c[column.name] for column in batch.key]
        stored_key = stored.c[KEY.name]
        had = sa.select(*parts, func.min(stored_key).label(KEY.name)).where(stored_key >= 0).group_by(*parts).subquery()
        last_key = max(self.known.last_key, workspace.scalar(sa.select(func.max(stored_key))) or 0)

        if self.options.form in CALENDARS:
            number = smart_key(good.c[batch.key[0].name], self.options.form)
        else:
            new_first = [had.c[KEY.name].nulls_first(), *(good.c[column.name] for column in batch.key)]
            number = func.coalesce(had.c[KEY.name], last_key + func.row_number().over(order_by=new_first))
        select = sa.select(good.c[NUMBER], cast(number, KEY.type).label(KEY.name))
        keys = workspace.keep(select.select_from(good.outerjoin(had, same(had, good, batch.key))))
        last_key = max(last_key, workspace.scalar(sa.select(func.max(keys.c[KEY.name]))) or 0)

        joined = batch.rows.outerjoin(keys, keys.c[NUMBER] == batch.rows.c[NUMBER])
        rows = workspace.view(sa.select(batch.rows, keys.c[KEY.name]).select_from(joined))
        return replace(batch, rows=rows, columns=(KEY, *batch.columns)), last_key
