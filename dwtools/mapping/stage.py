"""Reading each source once, at one instant, and conforming it for every table that it feeds."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from dwtools.core.errors import ConfigError
from dwtools.dialects import Workspace, workspace_for
from dwtools.mapping.conform import ConformedRows, conform_table, named_by
from dwtools.mapping.model import Mapping, MappingError, SourceTable, TargetTable
from dwtools.mapping.sources import Source
from dwtools.mapping.values import noting
from dwtools.tables.conversion.text import ParseFormat
from dwtools.tables.staged import Staged

FormatLookup = Callable[[TargetTable, SourceTable], ParseFormat]  # the parse format of a source table's earlier files


@dataclass
class SourceRows:
    """What was read of the sources."""

    rows: dict[str, list[ConformedRows]] = field(default_factory=dict)  # by target table
    names: dict[tuple[str, str], list[str]] = field(default_factory=dict)  # the columns of each source table
    problems: list[str] = field(default_factory=list)


def read_sources(
    sources: dict[str, Source], target_tables: Sequence[TargetTable], last_format: FormatLookup
) -> SourceRows:
    """Read and conform all that some target tables take from their sources. Wrong rules become `problems`."""
    found = SourceRows({target_table.name: [] for target_table in target_tables})
    for name, source in sources.items():
        flows = [
            (target_table, source_table)
            for target_table in target_tables
            for source_table in target_table.source_tables
            if source_table.source == name
        ]
        if not flows:
            continue
        with workspace_for() as workspace:
            staged = _stage_tables(workspace, source, [source_table for _, source_table in flows], found)
            for target_table, source_table in flows:
                if source_table.table in staged:
                    parse_format = last_format(target_table, source_table)
                    _conform(staged[source_table.table], target_table, source_table, parse_format, found)
    return found


def _stage_tables(
    workspace: Workspace, source: Source, wanted: Sequence[SourceTable], found: SourceRows
) -> dict[str, Staged]:
    """Copy the columns that the rules read into a workspace. A table that has a problem is left out."""
    staged = {}
    with source.frozen() as frozen:
        for table in dict.fromkeys(each.table for each in wanted):
            rules = [rule for each in wanted if each.table == table for rule in each.rules.values()]
            columns = set[str]()
            known = len(found.problems)
            for rule in rules:
                with noting(rule.place, found.problems):
                    columns |= named_by(workspace, rule)
            with noting(rules[0].place, found.problems):
                names, rows = frozen.stage(workspace, table, columns)
                found.names[source.name, table] = names
            if len(found.problems) == known:
                staged[table] = rows
    return staged


def _conform(
    staged: Staged, target_table: TargetTable, source_table: SourceTable, parse_format: ParseFormat, found: SourceRows
) -> None:
    names = found.names[source_table.source, source_table.table]
    with staged.workspace.sweeping():
        conformed = conform_table(staged, names, target_table, source_table, parse_format, found.problems)
        if conformed is not None:
            found.rows[target_table.name].append(conformed)


class Stage:
    """A mapping's sources, and what has been read of them.

    The tables that are `sharing` it are read together, and all checked, when the first of them is asked for.
    """

    def __init__(self, mapping: Mapping, sources: dict[str, Source], max_delete: dict[str, float]) -> None:
        self.mapping = mapping
        self.sources = sources
        self.max_delete = max_delete  # by target table
        self._lock = threading.Lock()
        self._sharing = Counter[str]()
        self._shared: SourceRows | None = None

    @contextmanager
    def sharing(self, target_table: TargetTable) -> Iterator[None]:
        """Have a table read along with the others that share. What was read is dropped when the last one leaves."""
        self._sharing[target_table.name] += 1
        try:
            yield
        finally:
            self._sharing -= Counter([target_table.name])
            if not self._sharing:
                self._shared = None

    def is_shared_by(self, target_table: TargetTable) -> bool:
        return target_table.name in self._sharing

    def rows(self, target_table: TargetTable, last_format: FormatLookup) -> list[ConformedRows]:
        """Return a target table's rows from each of its source tables."""
        with self._lock:
            found = self._shared
            if target_table.name not in self._sharing:
                found = self._read([target_table], last_format)
            elif found is None or target_table.name not in found.rows:
                found = self._read([self.mapping.target_tables[name] for name in self._sharing], last_format)
                self._shared = found
        if found.problems:
            raise MappingError(self.mapping.label, found.problems)
        return found.rows[target_table.name]

    def _read(self, target_tables: Sequence[TargetTable], last_format: FormatLookup) -> SourceRows:
        try:
            return read_sources(self.sources, target_tables, last_format)
        except ConfigError as error:
            raise error.reword(f"{self.mapping.label}: {error}") from None
