"""The planner of a dimension that has no history: it gives each member a key, and never removes one."""

from dataclasses import replace
from typing import Literal

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core.errors import ConfigError
from dwtools.core.names import is_ours
from dwtools.dialects import Expression, cast, same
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
        workspace = self.workspace
        known = self.known
        form = self.options.form
        good = batch.good
        key = sorted(column.name.casefold() for column in batch.key)
        if target.rows and known.key and (known.form, known.key) != (form, key):
            raise ConfigError(f"{target.name} has members of another grain, to which facts may point. Use a new table.")
        if taken := [column.name for column in batch.columns if is_ours(column.name)]:
            raise ConfigError(f"{taken[0]} is a name that dwtools uses, so {target.name} cannot have it. Rename it.")
        stored = self.whole.snapshot(workspace, [*batch.key, KEY], None)
        parts = [stored.c[column.name] for column in batch.key]
        own = stored.c[KEY.name]
        had = sa.select(*parts, func.min(own).label(KEY.name)).where(own >= 0).group_by(*parts).subquery()
        place = func.row_number().over(order_by=[had.c[KEY.name].nulls_first(), *(good.c[c.name] for c in batch.key)])
        last = max(known.last_key, workspace.scalar(sa.select(func.max(own))) or 0)
        number: Expression = func.coalesce(had.c[KEY.name], last + place)
        if form in CALENDARS:
            number = smart_key(good.c[batch.key[0].name], form)
        select = sa.select(good.c[NUMBER], cast(number, KEY.type).label(KEY.name))
        keys = workspace.keep(select.select_from(good.outerjoin(had, same(had, good, batch.key))))
        joined = batch.rows.outerjoin(keys, keys.c[NUMBER] == batch.rows.c[NUMBER])
        rows = workspace.view(sa.select(batch.rows, keys.c[KEY.name]).select_from(joined))

        planned = super().merge(conformed, replace(batch, rows=rows, columns=(KEY, *batch.columns)), target, False)
        need = planned.needs[0]
        planned = replace(planned, needs=(replace(need, columns=[*need.columns, MARK], indexes=[batch.key, [KEY]]),))
        restated = any(
            change.action == "update" and len(change.rows.columns) > len(key) + 1 for change in planned.changes
        )
        is_anew = bool(known.key) and not target.rows and bool(known.rows)
        after = replace(
            known,
            version=known.version + (restated or is_anew),
            last_key=max(last, workspace.scalar(sa.select(func.max(keys.c[KEY.name]))) or 0),
            rows=target.rows + planned.growth(target.name),
            key=key,
            form=form,
        )
        return self.conclude(planned, batch.key, after, restated)
