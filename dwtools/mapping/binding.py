"""What a table's last load said of its sources and keys, without which its stored keys would mean other rows."""

import hashlib
from collections.abc import Collection, Iterator
from typing import Any

from dwtools.core.errors import OwnershipError
from dwtools.core.stored_json import from_json, to_json
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.positions import read_position
from dwtools.loading.target import Target
from dwtools.mapping.mapped import Mapped
from dwtools.mapping.model import Feed, Goal
from dwtools.mapping.options import ConsolidateOptions
from dwtools.tables.conversion.text import ParseFormat
from dwtools.tables.database import locate, table_name


class Binding:
    def __init__(self, ledger: Ledger, source: Mapped) -> None:
        self._ledger = ledger
        self._source = source
        self._read: dict[str, dict[str, Any]] = {}

    def _last(self, goal: Goal) -> dict[str, Any]:
        if goal.name not in self._read:
            name, exists = locate(self._ledger.session, table_name(self._source.table_of(goal.name)))
            position = read_position(self._ledger, str(name)) if exists else None
            is_ours = position and position.owner.kind == ConsolidateOptions.function
            self._read[goal.name] = position.state.planner_state if position and is_ours else {}
        return self._read[goal.name]

    def parse_format(self, goal: Goal, feed: Feed) -> ParseFormat:
        return from_json(ParseFormat, self._last(goal).get("feeds", {}).get(feed.label.lower(), {}).get("habits", {}))

    @property
    def memory(self) -> dict[str, Any]:
        source = self._source
        goal = self._source.goal
        feeds = {}
        for part in source.parts:
            rule = part.feed.rules[goal.key.name]
            spelled = " ".join(rule.expression.split()) or "".join(rule.column.lower().split())
            feeds[part.feed.label.lower()] = {
                "places": source.stage.sources[part.feed.source].places,
                "key": hashlib.sha256(spelled.encode()).hexdigest()[:16],  # since SQL may hold values
                "habits": to_json(part.parse_format),
            }
        return {
            "key": source.key_of(goal.name).name.lower(),
            "parents": {field.name.lower(): source.table_of(str(field.parent)).lower() for field in goal.references},
            "feeds": self._last(goal).get("feeds", {}) | feeds,
        }

    def claim(self, target: Target, stored: Collection[tuple[str, str]]) -> None:
        """`stored` are the source tables that it has rows from, but for those that are retired."""
        if target.rows and (change := next(self._changes(stored), None)):
            raise OwnershipError(f"{target.name} {change}", option="sources")

    def _changes(self, stored: Collection[tuple[str, str]]) -> Iterator[str]:
        source = self._source
        was = self._last(self._source.goal)
        now = self.memory
        for name, table in (feed for feed in stored if feed[0]):
            label = f"{name}:{table}"
            if (name, table) not in (part.feed.identity for part in source.parts):
                yield (
                    f"has rows from {label}, which {source.label} does not map to it. To keep them, name the source "
                    "in both sources= and retired=. To delete them, load with adopt=True and max_delete=1.0."
                )
            own = now["feeds"][label]
            before = was.get("feeds", {}).get(label, own)
            if not set(before["places"]) & set(own["places"]):
                yield (
                    f"was loaded with {before['places'][-1]} as the source {name}, not with {own['places'][-1]}. "
                    "If that is the same data in a new place, load with adopt=True."
                )
            if before["key"] != own["key"]:
                yield (
                    f"was loaded by another key of {label}, so its target keys could pass to other rows. If each row's "
                    "key is still spelled the same, load with adopt=True. If not, drop the table, its crosswalk and "
                    "the tables that refer to it."
                )
        if was.get("key", now["key"]) != now["key"]:
            yield f"has {was['key']} as its key. Rename that column in the table too, and load with adopt=True."
        for name, parent in now["parents"].items():
            if was.get("parents", {}).get(name, parent) != parent:
                yield (
                    f"has keys of another table, {was['parents'][name]}, in {name}. If {parent} is that table and its "
                    "crosswalk renamed, or no source is retired or kept, load with adopt=True."
                )
