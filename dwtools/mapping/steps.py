"""The loads that a mapping is run as: one for each target table, and a second for one that is deduplicated."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dwtools.core.errors import ConfigError
from dwtools.core.names import find
from dwtools.core.sensitive import Anywhere, Sensitive
from dwtools.loading.kind import LoadKind
from dwtools.mapping.mapped import MappedTable, mapped_tables
from dwtools.mapping.model import RECORD_KEY
from dwtools.mapping.options import ConsolidateOptions
from dwtools.mapping.planner import ConsolidationPlanner

CONSOLIDATE = LoadKind(ConsolidateOptions, ConsolidationPlanner)
_SHARED = ("max_delete", "adopt", "enabled", "verify")  # the options that a deduplication takes over
_ONE_TABLE = ("screens", "codes", "corrected")
_ALL_TABLES = ("sources", "retired", "dedupe", "missing", "from", "kind", "tables")


@dataclass(frozen=True)
class Step:
    """The load of one table: of a mapping's `rows`, or else of those that survive its records."""

    name: str
    kind: str
    given: dict[str, Any]  # its options
    rows: MappedTable | None = None


def steps_of(path: Path, options: ConsolidateOptions, given: Mapping[str, Any]) -> Iterator[Step]:
    """Yield a mapping's loads in their order. `given` are the options as they were written."""
    if stray := next((name for name in _ONE_TABLE if getattr(options, name)), None):
        raise ConfigError(
            f"In a mapping, {stray}= belongs to one table. Put it under that table's name in tables=.",
            option=(stray, "tables"),
        )
    tables = mapped_tables(path, options)
    common = {name: value for name, value in given.items() if name != "tables"}
    _refuse_unmatched(options.sensitive, tables)
    for rows in tables:
        name = rows.target_table.name
        own = options.of_table(name)
        if stray := next((option for option in _ALL_TABLES if option in own), None):
            raise ConfigError(
                f"{stray}= holds for all of a mapping, so {name} cannot have its own. Move it up.", option=stray
            )
        named = ConsolidateOptions.check(name, {"sensitive": own.get("sensitive", ())}).sensitive
        _refuse_unmatched(named, [rows])
        sensitive = rows.sensitive_columns(Sensitive() | [*options.sensitive, *named])
        stated = common | own | {"sensitive": sensitive}
        yield Step(rows.table_of(name), options.function, stated, rows)
        if name in rows.deduplicated:
            shared = {option: stated[option] for option in _SHARED if option in stated}
            keys = {"key": RECORD_KEY.name, "cluster": rows.target_table.key.name}
            yield Step(name, "dedupe", shared | options.dedupe[str(find(name, options.dedupe))] | keys)


def _refuse_unmatched(sensitive: Sequence[str], tables: Sequence[MappedTable]) -> None:
    """Refuse a name in `sensitive=` that makes no column of any of the tables sensitive."""
    for name in sensitive:
        if not isinstance(name, Anywhere) and not any(rows.sensitive_columns(Sensitive() | [name]) for rows in tables):
            raise ConfigError(
                f"{tables[0].label} has no column {name!r}, which sensitive= names. Check its spelling.",
                option="sensitive",
                value=name,
            )
