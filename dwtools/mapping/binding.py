"""What a table's last load said of its sources and keys, without which its stored keys would mean other rows."""

import hashlib
from collections.abc import Collection, Iterator
from typing import Any

from dwtools.core.errors import OwnershipError
from dwtools.core.stored_json import from_json, to_json
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.positions import read_position
from dwtools.loading.target import Target
from dwtools.mapping.mapped import MappedTable
from dwtools.mapping.model import SourceTable, TargetTable
from dwtools.mapping.options import ConsolidateOptions
from dwtools.tables.conversion.text import ParseFormat
from dwtools.tables.database import locate, table_name


class Binding:
    def __init__(self, ledger: Ledger, source: MappedTable) -> None:
        self._ledger = ledger
        self._source = source
        self._last_states: dict[str, dict[str, Any]] = {}

    def _last_state(self, target_table: TargetTable) -> dict[str, Any]:
        """Return the state that a table's last load by a mapping left, if any. It is read only once."""
        if target_table.name not in self._last_states:
            name, exists = locate(self._ledger.session, table_name(self._source.table_of(target_table.name)))
            position = read_position(self._ledger, str(name)) if exists else None
            is_ours = position and position.owner.kind == ConsolidateOptions.function
            self._last_states[target_table.name] = position.state.planner_state if position and is_ours else {}
        return self._last_states[target_table.name]

    def parse_format(self, target_table: TargetTable, source_table: SourceTable) -> ParseFormat:
        """Return how a source table's earlier files wrote their dates and numbers."""
        last = self._last_state(target_table).get("feeds", {}).get(source_table.label.lower(), {})
        return from_json(ParseFormat, last.get("habits", {}))

    def next_state(self) -> dict[str, Any]:
        """Return, as the JSON that the ledger stores, what this load is to leave for the next."""
        source = self._source
        target_table = source.target_table
        by_label = {}
        for part in source.parts:
            rule = part.source_table.rules[target_table.key.name]
            key_text = " ".join(rule.expression.split()) or "".join(rule.column.lower().split())
            by_label[part.source_table.label.lower()] = {
                "places": source.stage.sources[part.source_table.source].places(),
                "key": hashlib.sha256(key_text.encode()).hexdigest()[:16],  # since SQL may hold values
                "habits": to_json(part.parse_format),
            }
        return {
            "key": source.key_of(target_table.name).name.lower(),
            "parents": {
                field.name.lower(): source.table_of(str(field.parent)).lower() for field in target_table.references
            },
            "feeds": self._last_state(target_table).get("feeds", {}) | by_label,
        }

    def refuse_changes(self, target: Target, stored: Collection[tuple[str, str]]) -> None:
        """Refuse a load whose sources or keys are not those of the last one.

        `stored` are the source tables that the table has rows from, but for those that are retired.
        """
        if target.rows and (change := next(self._changes(stored), None)):
            raise OwnershipError(f"{target.name} {change}", option="sources")

    def _changes(self, stored: Collection[tuple[str, str]]) -> Iterator[str]:
        """Yield what has changed, in words."""
        was = self._last_state(self._source.target_table)
        now = self.next_state()
        for name, table in stored:
            if name:
                yield from self._source_changes(name, table, was, now)
        if was.get("key", now["key"]) != now["key"]:
            yield f"has {was['key']} as its key. Rename that column in the table too, and load with adopt=True."
        for name, parent in now["parents"].items():
            if was.get("parents", {}).get(name, parent) != parent:
                yield (
                    f"has keys of another table, {was['parents'][name]}, in {name}. If {parent} is that table and its "
                    "crosswalk renamed, or no source is retired or kept, load with adopt=True."
                )

    def _source_changes(self, name: str, table: str, was: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
        source = self._source
        label = f"{name}:{table}"
        if (name, table) not in (part.source_table.identity for part in source.parts):
            yield (
                f"has rows from {label}, which {source.label} does not map to it. To keep them, name the source "
                "in both sources= and retired=. To delete them, load with adopt=True and max_delete=1.0."
            )
            return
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
