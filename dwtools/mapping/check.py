"""`dw.check_mapping`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from dwtools.core.names import find, is_ours, plural
from dwtools.dialects import Expression, same, workspace_for
from dwtools.display import Result
from dwtools.mapping.conform import named_by
from dwtools.mapping.mapped import mapped_tables
from dwtools.mapping.model import Goal, MappingError
from dwtools.mapping.options import ConsolidateOptions
from dwtools.mapping.stage import Reading, Stage, read_sources
from dwtools.mapping.values import MARKS, is_marked, is_whole_key
from dwtools.tables.conversion.text import ParseFormat
from dwtools.tables.sensitive import naming
from dwtools.tables.staged import REASON


@dataclass(frozen=True)
class Flow:
    """From one source table to one target table."""

    source: str
    target: str
    rows: int
    unconformed: dict[str, int]  # by target column, the values for which rows would be held


@dataclass(frozen=True, repr=False)
class MappingCheck(Result):
    template = "mapping"

    mapping: str
    problems: tuple[str, ...]  # each starts with its sheet and row. With any, nothing would be loaded.
    flows: tuple[Flow, ...] = ()
    unused_tables: tuple[str, ...] = ()
    unused: dict[str, list[str]] | None = None  # by source table, the columns that go nowhere
    unfed: dict[str, list[str]] | None = None  # by target column, the source tables that give it nothing
    sourceless: tuple[str, ...] = ()  # the target columns to which none gives anything

    @property
    def unconformed(self) -> int:
        return sum(sum(flow.unconformed.values()) for flow in self.flows)

    @property
    def ok(self) -> bool:
        return not self.problems and not self.unconformed

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"ok": self.ok}

    def __str__(self) -> str:
        if self.problems:
            return f"{self.mapping}: {plural(len(self.problems), 'problem')}. The first is in {self.problems[0]}"
        unused = sum(map(len, (self.unused or {}).values()))
        said = [
            f"{plural(sum(flow.rows for flow in self.flows), 'row')} for "
            + plural(len({flow.target for flow in self.flows}), "table"),
            *[f"{plural(self.unconformed, 'value')} cannot be conformed"] * bool(self.unconformed),
            f"{plural(unused, 'source column')} and {plural(len(self.unused_tables), 'table')} unused",
            f"{plural(len(self.sourceless), 'target column')} without a source",
        ]
        return f"{self.mapping}: {'; '.join(said)}"


def check_mapping(
    mapping: str | os.PathLike[str], *, sources: Mapping[str, Any] | None = None, retired: str | Sequence[str] = ()
) -> MappingCheck:
    """Try a mapping on all its sources' rows, and show what it covers. It takes the options of `dw.consolidate`."""
    label = Path(mapping).name
    try:
        tables = mapped_tables(mapping, ConsolidateOptions.check(label, {"sources": sources or {}, "retired": retired}))
    except MappingError as error:
        return MappingCheck(label, error.problems)
    stage = tables[0].stage
    goals = [table.goal for table in tables]
    with naming(tables):
        found = read_sources(stage.sources, goals, lambda goal, feed: ParseFormat())
    if found.problems:
        return MappingCheck(label, tuple(dict.fromkeys(found.problems)))
    flows = _flows(goals, found)
    unfed = {name: lacking for name, lacking, _ in _unfed(goals) if lacking}
    sourceless = tuple(name for name, _, is_fed in _unfed(goals) if not is_fed)
    return MappingCheck(label, (), tuple(flows), tuple(_unread(stage, found)), _unused(goals, found), unfed, sourceless)


def _flows(goals: Sequence[Goal], found: Reading) -> Iterator[Flow]:
    with workspace_for() as workspace:
        parts = [(goal, part) for goal in goals for part in found.rows[goal.name]]
        read = {(g.name, *p.feed.identity): workspace.receive(p.rows.schema, p.rows.batches()) for g, p in parts}
        for goal, part in parts:
            rows = read[(goal.name, *part.feed.identity)]
            source = part.feed.identity[0]
            texts = {column.name: rows.c[f"t{i}"] for i, column in enumerate(goal.given)}
            versions = sa.select(*texts.values()).where(rows.c[REASON].is_(None)).distinct().subquery()
            twice = sa.select(versions.c.t2).group_by(versions.c.t2).having(sa.func.count() > 1).subquery()
            is_disputed = sa.exists().where(same(twice, rows, ["t2"]))
            tests: dict[str, Expression] = {goal.key.name: rows.c[REASON].is_not(None) | is_disputed}
            for field in (field for field in goal.fields if not field.is_key):
                text = texts[field.name]
                tests[field.name] = sa.or_(*(is_marked(text, mark) for mark in MARKS))
                if table := part.feed.parents.get(field.name):
                    parents = read[str(field.parent), source, table].alias()
                    tests[field.name] |= is_whole_key(text) & ~sa.exists().where(parents.c.t2 == text)
            counts = {name: count for name, test in tests.items() if (count := workspace.count(rows, test))}
            yield Flow(part.feed.label, goal.name, part.rows.count(), counts)


def _unread(stage: Stage, found: Reading) -> Iterator[str]:
    for name, source in stage.sources.items():
        read = {source.table(table).label.lower() for own, table in found.names if own == name}
        yield from (f"{name}:{table}" for table in source.names() if source.table(table).label.lower() not in read)


def _unused(goals: Sequence[Goal], found: Reading) -> dict[str, list[str]]:
    left = {table: [name for name in names if not is_ours(name)] for table, names in found.names.items()}
    with workspace_for() as workspace:
        for feed in (feed for goal in goals for feed in goal.feeds if (feed.source, feed.table) in left):
            named = {name for rule in feed.rules.values() for name in named_by(workspace, rule)}
            left[feed.source, feed.table] = [name for name in left[feed.source, feed.table] if not find(name, named)]
    return {":".join(table): names for table, names in left.items() if names}


def _unfed(goals: Sequence[Goal]) -> Iterator[tuple[str, list[str], bool]]:
    """A default counts as a source."""
    for goal in goals:
        for field in goal.fields:
            rules = ((feed, feed.rules.get(field.name)) for feed in goal.feeds if not field.default)
            lacking = [feed.label for feed, rule in rules if not (rule and (rule.has_input or rule.default))]
            yield f"{goal.name}.{field.name}", lacking, len(lacking) < len(goal.feeds)
