"""Reading each source once, at one instant, and conforming it for every table that it feeds."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from dwtools.core.errors import ConfigError
from dwtools.dialects import Workspace, workspace_for
from dwtools.mapping.conform import Conforming, named_by
from dwtools.mapping.model import Feed, Goal, Mapping, MappingError
from dwtools.mapping.sources import Source
from dwtools.mapping.values import RuleError, citing
from dwtools.tables import Snapshot
from dwtools.tables.conversion.text import ParseFormat
from dwtools.tables.staged import Staged

Recall = Callable[[Goal, Feed], ParseFormat]  # what a feed's earlier files have shown


@dataclass(frozen=True)
class Conformed:
    feed: Feed
    rows: Snapshot
    parse_format: ParseFormat


@dataclass
class Reading:
    """What was read of the sources."""

    rows: dict[str, list[Conformed]] = field(default_factory=dict)  # by target table
    names: dict[tuple[str, str], list[str]] = field(default_factory=dict)  # the columns of each source table
    problems: list[str] = field(default_factory=list)


def read_sources(sources: dict[str, Source], goals: Sequence[Goal], recall: Recall) -> Reading:
    found = Reading({goal.name: [] for goal in goals})
    for name, source in sources.items():
        if fed := [(goal, feed) for goal in goals for feed in goal.feeds if feed.source == name]:
            with workspace_for() as workspace:
                staged = _staged(workspace, source, [feed for _, feed in fed], found)
                for goal, feed in fed:
                    if feed.table in staged:
                        _conform(staged[feed.table], goal, feed, recall(goal, feed), found)
    return found


def _staged(workspace: Workspace, source: Source, feeds: Sequence[Feed], found: Reading) -> dict[str, Staged]:
    staged = {}
    with source.frozen() as frozen:
        for table in dict.fromkeys(feed.table for feed in feeds):
            rules = [rule for feed in feeds if feed.table == table for rule in feed.rules.values()]
            wanted = set[str]()
            known = len(found.problems)
            for rule in rules:
                try:
                    wanted |= named_by(workspace, rule)
                except RuleError as error:
                    found.problems.append(str(error))
            try:
                with citing(rules[0].place):
                    found.names[source.name, table], rows = frozen.stage(workspace, table, wanted)
            except RuleError as error:
                found.problems.append(str(error))
            if len(found.problems) == known:
                staged[table] = rows
    return staged


def _conform(staged: Staged, goal: Goal, feed: Feed, parse_format: ParseFormat, found: Reading) -> None:
    with (workspace := staged.workspace).sweeping():
        made = Conforming(staged, found.names[feed.source, feed.table], goal, feed, parse_format)
        found.problems += made.problems
        if made.problems:
            return
        found.rows[goal.name].append(
            Conformed(feed, Snapshot(workspace, made.rows, feed.label), made.typed.parse_format)
        )


class Stage:
    """The tables that are `sharing` it are read together, and all checked, when the first of them is asked for."""

    def __init__(self, mapping: Mapping, sources: dict[str, Source], max_delete: dict[str, float]) -> None:
        self.mapping, self.sources, self.max_delete = mapping, sources, max_delete  # the last by target table
        self._attempt = threading.Lock()
        self._sharing = Counter[str]()
        self._read: Reading | None = None

    @contextmanager
    def sharing(self, goal: Goal) -> Iterator[None]:
        self._sharing[goal.name] += 1
        try:
            yield
        finally:
            self._sharing -= Counter([goal.name])
            self._read = self._read if self._sharing else None

    def is_shared_by(self, goal: Goal) -> bool:
        return goal.name in self._sharing

    def rows(self, goal: Goal, recall: Recall) -> list[Conformed]:
        with self._attempt:
            if goal.name not in self._sharing:
                found = self._fresh([goal], recall)
            elif (found := self._read) is None or goal.name not in found.rows:  # type: ignore[assignment]
                found = self._read = self._fresh([self.mapping.goals[name] for name in self._sharing], recall)
        if found.problems:
            raise MappingError(self.mapping.label, found.problems)
        return found.rows[goal.name]

    def _fresh(self, goals: Sequence[Goal], recall: Recall) -> Reading:
        try:
            return read_sources(self.sources, goals, recall)
        except ConfigError as error:
            raise error.reword(f"{self.mapping.label}: {error}") from None
