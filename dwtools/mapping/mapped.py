"""The rows that a mapping gives one target table, as a source."""

import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

import sqlalchemy as sa

from dwtools.core.errors import ConfigError
from dwtools.core.names import find, suggest
from dwtools.core.sensitive import Sensitive
from dwtools.core.types import INTEGER, TEXT, Column
from dwtools.dialects import Raw, Workspace, cast
from dwtools.mapping.model import OWN_KEY, RECORD_KEY, RECORDS, Goal, MappingError
from dwtools.mapping.options import ConsolidateOptions
from dwtools.mapping.sources import sources_of
from dwtools.mapping.stage import Conformed, Recall, Stage
from dwtools.mapping.structure import read_mapping
from dwtools.tables import Database, File, Table
from dwtools.tables.conversion.text import ParseFormat
from dwtools.tables.sensitive import with_derived
from dwtools.tables.staged import REASON, RECORD, Staged
from dwtools.tables.table import Reading


class Mapped(Table):
    def __init__(self, stage: Stage, goal: Goal, merged: frozenset[str], recall: Recall | None = None) -> None:
        """`merged` are the mapping's tables that are deduplicated."""
        self.stage = stage
        self.goal = goal
        self.merged = merged
        self.label = stage.mapping.label
        self.recall: Recall = recall or (lambda goal, feed: ParseFormat())
        self.parts: list[Conformed] = []  # of the last reading
        self.raw: sa.FromClause | None = None

    def recalling(self, recall: Recall) -> "Mapped":
        return Mapped(self.stage, self.goal, self.merged, recall)

    def table_of(self, name: str) -> str:
        """Where the rows of one of the mapping's tables go."""
        return RECORDS.format(name) if name in self.merged else name

    def key_of(self, name: str) -> Column:
        return RECORD_KEY if name in self.merged else Column(self.stage.mapping.goals[name].key.name, INTEGER)

    @property
    def needs(self) -> tuple[str, ...]:
        return tuple(self.goal.parents)

    def sharing(self) -> AbstractContextManager[None]:
        return self.stage.sharing(self.goal)

    def following(self, sensitive: Sensitive) -> list[str]:
        """The columns that are sensitive, or are made from a source column that is, or that goes to one."""
        if not sensitive:
            return []
        found = [field.name for field in self.goal.fields if field.name in sensitive]
        goals = self.stage.mapping.goals.values()
        for feed in self.goal.feeds:
            alike = [own for goal in goals for own in goal.feeds if own.identity == feed.identity]
            twins = (rule.column for own in alike for name, rule in own.rules.items() if name in sensitive)
            hidden = sensitive | filter(None, twins)
            if (source := self.stage.sources.get(feed.source)) and isinstance(source.home, Database):
                with source.home.session() as session:
                    hidden = with_derived(hidden, session, source.home.table(feed.table).relation)
            for name, rule in feed.rules.items():
                read = [rule.column, *(part.strip() for part in rule.column.split(","))]
                in_sql = (re.search(rf"(?<!\w){re.escape(own)}(?!\w)", rule.expression, re.I) for own in hidden.names)
                found += [name] * (any(own in hidden for own in read) or any(in_sql))
        return list(dict.fromkeys(OWN_KEY.name if name == self.goal.key.name else name for name in found))

    @contextmanager
    def open(self, workspace: Workspace, in_place: bool = False) -> Iterator[Reading]:
        self.parts, columns = self.stage.rows(self.goal, self.recall), self.goal.given
        parts = {f"t{i}": TEXT for i in range(len(columns))} | {REASON: TEXT, RECORD: TEXT}
        schema = workspace.schema(sa.select(*(cast(None, type).label(name) for name, type in parts.items())))
        self.raw = workspace.receive(schema, (batch for part in self.parts for batch in part.rows.batches()))
        staged = Staged(workspace, self.label, Raw(self.raw, columns))
        yield Reading.of(replace(staged, declared={column.name: column.type for column in columns}))


def mapped_tables(path: str | os.PathLike[str], options: ConsolidateOptions) -> list[Mapped]:
    """Each after those that it refers to. It reads the workbook, and connects to nothing."""
    mapping = read_mapping(path)
    for option, names in (("dedupe", options.dedupe), ("tables", options.tables)):
        if stranger := next((name for name in names if not find(name, mapping.goals)), None):
            hint = suggest(stranger, mapping.goals)
            raise ConfigError(
                f"{mapping.label} has no target table {stranger!r}, which {option}= names. {hint}",
                option=option,
                value=stranger,
            )
    merged = frozenset(name for name in mapping.goals if find(name, options.dedupe))
    problems = [
        f"{field.place}: {name} is deduplicated, so it cannot refer to itself. Move that to a target table of its own."
        for name in sorted(merged)
        for field in mapping.goals[name].references
        if field.parent == name
    ]
    problems += [
        f"{mapping.goals[taken].key.place}: {name} needs the name {taken} for its sources' rows. Rename that."
        for name in sorted(merged)
        if (taken := find(RECORDS.format(name), mapping.goals))
    ]
    if problems:
        raise MappingError(mapping.label, problems)
    own = {name: options.tables.get(find(name, options.tables) or "", {}) for name in mapping.goals}
    stated = {name: {"max_delete": own[name].get("max_delete", options.max_delete)} for name in own}
    limits = {name: ConsolidateOptions.check(name, limit).max_delete for name, limit in stated.items()}
    sources = sources_of(mapping.sources, options.sources, options.retired)
    stage = Stage(mapping, sources, limits)
    return [Mapped(stage, goal, merged) for goal in mapping.goals.values()]


def for_table(source: Table, options: ConsolidateOptions, name: str) -> Mapped:
    """What a mapping, or its file, gives to the table of this name."""
    if isinstance(source, Mapped):
        return source
    if not isinstance(source, File):
        raise ConfigError(
            f"{name} is loaded by a mapping. Give its workbook as the source, with its sources=.", option="sources"
        )
    # A table remembers which sources are retired, but not where any source is.
    options = options.model_copy(update={"sources": dict.fromkeys(options.retired) | options.sources})
    tables = {each.table_of(each.goal.name): each for each in mapped_tables(source.path, options)}
    if not (found := find(name, tables)):
        raise ConfigError(f"{source.label} has no target table {name!r}. {suggest(name, tables)}", value=name)
    return tables[found]
