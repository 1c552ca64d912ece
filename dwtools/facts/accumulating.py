"""`dw.accumulating_snapshot`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from itertools import pairwise
from typing import Any, Literal, Self

import sqlalchemy as sa
from pydantic import model_validator
from sqlalchemy import func

from dwtools.config.options import Names
from dwtools.core import types
from dwtools.core.errors import ConfigError
from dwtools.core.names import find, is_ours, resolve
from dwtools.core.notes import Note
from dwtools.core.types import Column
from dwtools.dialects import Expression, Rows, cast
from dwtools.dimensions.observations import instant_of, no_date
from dwtools.facts.coalesce import PATTERN, fill_in, with_pattern
from dwtools.facts.fact_planner import FactOptions, FactPlanner
from dwtools.facts.lookup import Lookup
from dwtools.facts.result import FactResult, as_fact
from dwtools.loading.batch import Batch, holding
from dwtools.loading.changeset import Change, ChangeSet
from dwtools.loading.conformed import Conformed
from dwtools.loading.extract_plan import Capabilities, ExtractPlan
from dwtools.loading.kind import LoadKind
from dwtools.loading.target import Target
from dwtools.tables import DatabaseTable, Table

_SECONDS = {"days": 86_400, "hours": 3600, "minutes": 60, "seconds": 1}


class AccumulatingOptions(FactOptions):
    function = "accumulating_snapshot"

    milestones: Names
    lags: dict[str, tuple[str, str]] | None = None
    lag_unit: Literal["days", "hours", "minutes", "seconds"] = "days"

    @model_validator(mode="after")
    def _of_milestones(self) -> Self:
        if len({name.casefold() for name in self.milestones}) < max(len(self.milestones), 2):
            raise ConfigError(
                "milestones= needs two or more different columns, in their usual order.", option="milestones"
            )
        for name in (name for pair in (self.lags or {}).values() for name in pair):
            resolve(name, self.milestones, "lags", "milestones=")
        return self

    @property
    def made_from(self) -> dict[str, tuple[str, ...]]:
        return dict(self.lag_columns)

    @property
    def lag_columns(self) -> dict[str, tuple[str, str]]:
        if self.lags is not None:
            return self.lags
        pairs = [*pairwise(self.milestones), (self.milestones[0], self.milestones[-1])]
        return {f"dw_{self.lag_unit}_{first}_to_{second}": (first, second) for first, second in pairs}


class AccumulatingPlanner(FactPlanner):
    options: AccumulatingOptions

    def time_of_lookups(self) -> str:
        return self.options.at or self.options.milestones[0]

    @property
    def capabilities(self) -> Capabilities:
        return replace(super().capabilities, roles={}, is_partial=True)

    def mark(
        self, rows: sa.FromClause, columns: Sequence[Column], extract: ExtractPlan
    ) -> tuple[sa.FromClause, list[str]]:
        if not extract.key:
            raise ConfigError(
                f"{self.source.label} has no primary key, and milestones must find their row. Name key=.", option="key"
            )
        reasons = []
        for column in columns:
            if column.type == types.TEXT and find(column.name, self.options.milestones):
                is_unreadable = rows.c[column.name].is_not(None) & self._time(rows, column).is_(None)
                reasons.append((is_unreadable, no_date(column.name)))
        if reasons:
            rows = self.workspace.view(holding(rows, sa.case(*reasons)))
        return with_pattern(self.workspace, self.pipeline.hold(rows, columns), columns), [PATTERN]

    def _time(self, rows: sa.FromClause, column: Column) -> Expression:
        return instant_of(rows.c[column.name], column, self.options.time_zone, "milestones")

    def _lacking(self, batch: Batch, target: Target, untyped: Sequence[str]) -> list[Column]:
        """Return the columns that the table needs and this source lacks. Raise an error if one is just misspelt."""
        names = [column.name for column in batch.columns]
        needed = self._needed_columns(target)
        unexpected = [name.casefold() for name in names if not find(name, needed) and not find(name, target.columns)]
        lacking = {}
        for name, option in needed.items():
            if find(name, names):
                continue
            stored = target.columns.get(target.spelling(name))
            if stored is None and self._seems_misspelt(name, unexpected):
                resolve(name, names, option, self.source.label)  # raises the error, with a suggestion
            type = types.UNKNOWN if stored is None or stored.name in untyped else stored.type
            lacking[name.casefold()] = Column(target.spelling(name), type)
        return list(lacking.values())

    def _needed_columns(self, target: Target) -> dict[str, str]:
        """Return the milestones, the columns that lookups read and those of earlier sources, each with its option."""
        needed = dict.fromkeys(self.options.milestones, "milestones")
        needed |= {column: role.split()[0] for role, column in self.pipeline.needed.items()}
        known = [*self.pipeline.lookups, *self.options.lag_columns, *needed]
        return needed | {name: "" for name in target.columns if not (is_ours(name) or find(name, known))}

    def _seems_misspelt(self, name: str, unexpected: Sequence[str]) -> bool:
        """Return whether a lacking column is a typo: the source is a database's table, or has a column much like it."""
        if isinstance(self.source, DatabaseTable):
            return True
        others = [other for other in unexpected if not other.startswith(name.casefold() + "_")]
        return bool(get_close_matches(name.casefold(), others, cutoff=0.8))

    def _lags(self, rows: sa.FromClause, columns: Sequence[Column], target: Target) -> dict[Column, Expression]:
        """Return each lag's column, and its value for some rows."""
        by_name = {column.name: column for column in columns}
        lags: dict[Column, Expression] = {}
        for name, pair in self.options.lag_columns.items():
            if find(name, [*by_name, *self.pipeline.lookups]):
                raise ConfigError(f"{target.name} has another column {name}. Give the lag another name.")
            first, second = (func.epoch_us(self._time(rows, by_name[str(find(n, by_name))])) for n in pair)
            lag = cast(second - first, types.FLOAT).op("/")(_SECONDS[self.options.lag_unit] * 10**6)
            lags[Column(target.spelling(name), types.FLOAT)] = lag.label(target.spelling(name))
        return lags

    def merge(self, conformed: Conformed, batch: Batch, target: Target, deletes: bool) -> ChangeSet:
        has_other_lags = self._has_other_lags(conformed, target)
        lacking = self._lacking(batch, target, conformed.untyped)
        is_whole = conformed.extract.absent == "delete"
        batch = fill_in(batch, lacking, target, conformed.extract.window, conformed.cursor, is_whole or batch.is_events)
        lags = self._lags(batch.rows, batch.columns, target)
        rows = self.workspace.view(sa.select(batch.rows, *lags.values()))
        lagged = replace(batch, rows=rows, columns=(*batch.columns, *lags))
        planned = super().merge(replace(conformed, cursor=None), lagged, target, deletes)
        if has_other_lags:
            planned = replace(planned, changes=(*self._new_lags(batch, target), *planned.changes))
        unseen = [c.name for c in lacking if c.type == types.UNKNOWN and c.name not in target.columns]
        notes = [Note(f"No row has had a value for {', '.join(unseen)} yet.")] if unseen else []
        return planned.then([], notes=notes)

    def _has_other_lags(self, conformed: Conformed, target: Target) -> bool:
        """Return whether the stored lags are those of other options."""
        remembered = conformed.extract.last.options if conformed.extract.last else {}
        own: dict[str, Any] = {
            name: remembered[name] for name in ("milestones", "lags", "lag_unit", "time_zone") if name in remembered
        }
        before = AccumulatingOptions.check(str(target.name), own) if "milestones" in own else None
        for name in before.lag_columns if before else ():
            if find(name, target.columns) and not find(name, self.options.lag_columns):
                raise ConfigError(
                    f"{target.name}.{name} would not be kept right. Drop that column, or name it in lags=.",
                    option="lags",
                )
        shape = ("lag_columns", "lag_unit", "time_zone")
        return bool(target.rows) and not (before and all(getattr(before, n) == getattr(self.options, n) for n in shape))

    def _new_lags(self, batch: Batch, target: Target) -> list[Change]:
        """Return the change that works the lags out again for all stored rows, whether or not they are read."""
        stored = target.snapshot(self.workspace, batch.columns, None)
        if not (lags := self._lags(stored, batch.columns, target)):
            return []
        rows = self.workspace.keep(sa.select(*(stored.c[column.name] for column in batch.key), *lags.values()))
        given = Rows(self.workspace, sa.select(rows), (*batch.key, *lags))
        return [Change("update", target.name, given, tuple(column.name for column in batch.key))]


ACCUMULATING = LoadKind(AccumulatingOptions, AccumulatingPlanner)


def accumulating_snapshot(
    source: Any,
    target: Table,
    *,
    key: str | Sequence[str] | None = None,
    milestones: Sequence[str],
    lags: Mapping[str, tuple[str, str]] | None = None,
    lag_unit: Literal["days", "hours", "minutes", "seconds"] | None = None,
    dimensions: Mapping[str, Lookup | Table] | None = None,
    **options: Any,
) -> FactResult:
    """Keep a row for each case, whose milestones fill in as they come, in any order.

    Args:
        source: Anything that `dw.load` reads. A row may give only some of its case's values.
        target: A table in the database of its dimensions. It is made if it does not exist.
        key: The columns that identify a case. By default those named `cp__...`, else the source's primary key.
        milestones: The columns of times, in their usual order.
        lags: For each new column, the two milestones that it lies between. By default each step, and the whole way.
        lag_unit: By default days.
        dimensions: A `dw.Lookup` for each column of keys to add.
        options: Those of `dw.fact`. `at` is by default the first milestone.
    """
    given = {"key": key, "milestones": milestones, "lags": lags, "lag_unit": lag_unit, "dimensions": dimensions}
    return as_fact(ACCUMULATING.load(source, target, given | options))
