"""The rows that a mapping gives one target table, as a source."""

import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path

import sqlalchemy as sa

from dwtools.core.errors import ConfigError
from dwtools.core.names import find, suggest
from dwtools.core.sensitive import Sensitive
from dwtools.core.types import INTEGER, TEXT, Column
from dwtools.dialects import Raw, Workspace, cast
from dwtools.mapping.conform import ConformedRows
from dwtools.mapping.model import OWN_KEY, RECORD_KEY, RECORDS, Mapping, MappingError, Rule, SourceTable, TargetTable
from dwtools.mapping.options import ConsolidateOptions
from dwtools.mapping.sources import sources_of
from dwtools.mapping.stage import FormatLookup, Stage
from dwtools.mapping.structure import read_mapping
from dwtools.tables import Database, File, Table
from dwtools.tables.conversion.text import ParseFormat
from dwtools.tables.sensitive import with_derived
from dwtools.tables.staged import REASON, RECORD, Staged
from dwtools.tables.table import Reading


class MappedTable(Table):
    def __init__(
        self,
        stage: Stage,
        target_table: TargetTable,
        deduplicated: frozenset[str],
        last_format: FormatLookup | None = None,
    ) -> None:
        self.stage = stage
        self.target_table = target_table
        self.deduplicated = deduplicated  # the mapping's tables that are deduplicated
        self.label = stage.mapping.label
        self.last_format: FormatLookup = last_format or (lambda target_table, source_table: ParseFormat())
        self.parts: list[ConformedRows] = []  # of the last reading
        self.raw: sa.FromClause | None = None

    def with_formats(self, last_format: FormatLookup) -> "MappedTable":
        return MappedTable(self.stage, self.target_table, self.deduplicated, last_format)

    def table_of(self, name: str) -> str:
        """Return where the rows of one of the mapping's tables go."""
        return RECORDS.format(name) if name in self.deduplicated else name

    def key_of(self, name: str) -> Column:
        if name in self.deduplicated:
            return RECORD_KEY
        return Column(self.stage.mapping.target_tables[name].key.name, INTEGER)

    @property
    def needs(self) -> tuple[str, ...]:
        return tuple(self.target_table.parents)

    @property
    def inputs(self) -> tuple[Table, ...]:
        """Those of the whole mapping, since all its tables are read together."""
        stage = self.stage
        read = (each for target in stage.mapping.target_tables.values() for each in target.source_tables)
        names = dict.fromkeys((each.source, each.table) for each in read)
        databases = {name: source.home for name, source in stage.sources.items() if isinstance(source.home, Database)}
        return tuple(databases[source].table(table) for source, table in names if source in databases)

    def sharing(self) -> AbstractContextManager[None]:
        return self.stage.sharing(self.target_table)

    def sensitive_columns(self, sensitive: Sensitive) -> list[str]:
        """Return the columns that are sensitive, or are made from a source column that is, or that goes to one."""
        if not sensitive:
            return []
        found = [field.name for field in self.target_table.fields if field.name in sensitive]
        for source_table in self.target_table.source_tables:
            hidden = self._sensitive_at_source(source_table, sensitive)
            found += [name for name, rule in source_table.rules.items() if _reads_any(rule, hidden)]
        return list(dict.fromkeys(OWN_KEY.name if name == self.target_table.key.name else name for name in found))

    def _sensitive_at_source(self, source_table: SourceTable, sensitive: Sensitive) -> Sensitive:
        """Add a source table's columns that go to a sensitive column of any table, and those derived from them."""
        hidden = sensitive
        for target_table in self.stage.mapping.target_tables.values():
            for other in target_table.source_tables:
                if other.identity == source_table.identity:
                    hidden |= [rule.column for name, rule in other.rules.items() if name in sensitive and rule.column]
        source = self.stage.sources.get(source_table.source)
        if source and isinstance(source.home, Database):
            with source.home.session() as session:
                hidden = with_derived(hidden, session, source.home.table(source_table.table).relation)
        return hidden

    @contextmanager
    def open(self, workspace: Workspace, in_place: bool = False) -> Iterator[Reading]:
        self.parts = self.stage.rows(self.target_table, self.last_format)
        columns = self.target_table.conformed_columns
        parts = {f"t{i}": TEXT for i in range(len(columns))} | {REASON: TEXT, RECORD: TEXT}
        schema = workspace.schema(sa.select(*(cast(None, type).label(name) for name, type in parts.items())))
        self.raw = workspace.receive(schema, (batch for part in self.parts for batch in part.rows.batches()))
        staged = Staged(workspace, self.label, Raw(self.raw, columns))
        yield Reading.of(replace(staged, declared={column.name: column.type for column in columns}))


def _reads_any(rule: Rule, sensitive: Sensitive) -> bool:
    columns = [rule.column, *(part.strip() for part in rule.column.split(","))]
    if any(name in sensitive for name in columns):
        return True
    return any(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", rule.expression, re.I) for name in sensitive.names)


def mapped_tables(path: str | os.PathLike[str], options: ConsolidateOptions) -> list[MappedTable]:
    """Read a workbook, and return its target tables, each after those that it refers to. It connects to nothing."""
    mapping = read_mapping(path)
    _refuse_unknown_tables(mapping, options)
    deduplicated = frozenset(name for name in mapping.target_tables if find(name, options.dedupe))
    if problems := list(_dedupe_problems(mapping, deduplicated)):
        raise MappingError(mapping.label, problems)
    limits = {name: _max_delete(name, options) for name in mapping.target_tables}
    sources = sources_of(mapping.sources, options.sources, options.retired)
    stage = Stage(mapping, sources, limits)
    return [MappedTable(stage, target_table, deduplicated) for target_table in mapping.target_tables.values()]


def _refuse_unknown_tables(mapping: Mapping, options: ConsolidateOptions) -> None:
    for option, names in (("dedupe", options.dedupe), ("tables", options.tables)):
        if unknown := next((name for name in names if not find(name, mapping.target_tables)), None):
            hint = suggest(unknown, mapping.target_tables)
            raise ConfigError(
                f"{mapping.label} has no target table {unknown!r}, which {option}= names. {hint}",
                option=option,
                value=unknown,
            )


def _dedupe_problems(mapping: Mapping, deduplicated: frozenset[str]) -> Iterator[str]:
    for name in sorted(deduplicated):
        for field in mapping.target_tables[name].references_to([name]):
            yield (
                f"{field.place}: {name} is deduplicated, so it cannot refer to itself. "
                "Move that to a target table of its own."
            )
    for name in sorted(deduplicated):
        if taken := find(RECORDS.format(name), mapping.target_tables):
            place = mapping.target_tables[taken].key.place
            yield f"{place}: {name} needs the name {taken} for its sources' rows. Rename that."


def _max_delete(name: str, options: ConsolidateOptions) -> float:
    limit = options.of_table(name).get("max_delete", options.max_delete)
    return ConsolidateOptions.check(name, {"max_delete": limit}).max_delete


def for_table(source: Table, options: ConsolidateOptions, name: str) -> MappedTable:
    """Return the rows that a mapping, or its file, gives to the table of this name."""
    if isinstance(source, MappedTable):
        return source
    if not isinstance(source, File) or not isinstance(source.path, Path):
        raise ConfigError(
            f"{name} is loaded by a mapping. Give its workbook as the source, with its sources=.", option="sources"
        )
    # A table remembers which sources are retired, but not where any source is.
    options = options.model_copy(update={"sources": dict.fromkeys(options.retired) | options.sources})
    tables = {each.table_of(each.target_table.name): each for each in mapped_tables(source.path, options)}
    if not (found := find(name, tables)):
        raise ConfigError(f"{source.label} has no target table {name!r}. {suggest(name, tables)}", value=name)
    return tables[found]
