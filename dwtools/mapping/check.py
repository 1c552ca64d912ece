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
from dwtools.mapping.model import KEY_TEXT, MappingError, SourceTable, TargetTable
from dwtools.mapping.options import ConsolidateOptions
from dwtools.mapping.stage import SourceRows, Stage, read_sources
from dwtools.mapping.values import MARKS, is_marked, is_whole_key
from dwtools.tables.conversion.text import ParseFormat
from dwtools.tables.sensitive import naming
from dwtools.tables.staged import REASON

_Received = dict[tuple[str, str, str], sa.FromClause]  # conformed rows, by target table, source and source table


@dataclass(frozen=True)
class Flow:
    """The rows that go from one source table to one target table."""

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
        rows = sum(flow.rows for flow in self.flows)
        tables = len({flow.target for flow in self.flows})
        said = [f"{plural(rows, 'row')} for {plural(tables, 'table')}"]
        if self.unconformed:
            said.append(f"{plural(self.unconformed, 'value')} cannot be conformed")
        said.append(f"{plural(unused, 'source column')} and {plural(len(self.unused_tables), 'table')} unused")
        said.append(f"{plural(len(self.sourceless), 'target column')} without a source")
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
    target_tables = [table.target_table for table in tables]
    with naming(tables):
        found = read_sources(stage.sources, target_tables, lambda target_table, source_table: ParseFormat())
    if found.problems:
        return MappingCheck(label, tuple(dict.fromkeys(found.problems)))
    coverage = list(_coverage(target_tables))
    return MappingCheck(
        mapping=label,
        problems=(),
        flows=tuple(_flows(target_tables, found)),
        unused_tables=tuple(_unused_tables(stage, found)),
        unused=_unused_columns(target_tables, found),
        unfed={name: lacking for name, lacking, _ in coverage if lacking},
        sourceless=tuple(name for name, _, has_source in coverage if not has_source),
    )


def _flows(target_tables: Sequence[TargetTable], found: SourceRows) -> Iterator[Flow]:
    with workspace_for() as workspace:
        parts = [(target_table, part) for target_table in target_tables for part in found.rows[target_table.name]]
        received: _Received = {}
        for target_table, part in parts:
            received[target_table.name, *part.source_table.identity] = workspace.receive(
                part.rows.schema, part.rows.batches()
            )
        for target_table, part in parts:
            rows = received[target_table.name, *part.source_table.identity]
            tests = _hold_tests(rows, target_table, part.source_table, received)
            counts = {name: count for name, test in tests.items() if (count := workspace.count(rows, test))}
            yield Flow(part.source_table.label, target_table.name, part.rows.count(), counts)


def _hold_tests(
    rows: sa.FromClause, target_table: TargetTable, source_table: SourceTable, received: _Received
) -> dict[str, Expression]:
    """Return, for each target column, whether a load would hold a row for its value there."""
    texts = {column.name: rows.c[f"t{i}"] for i, column in enumerate(target_table.conformed_columns)}
    versions = sa.select(*texts.values()).where(rows.c[REASON].is_(None)).distinct().subquery()
    twice = sa.select(versions.c[KEY_TEXT]).group_by(versions.c[KEY_TEXT]).having(sa.func.count() > 1).subquery()
    is_disputed = sa.exists().where(same(twice, rows, [KEY_TEXT]))
    tests: dict[str, Expression] = {target_table.key.name: rows.c[REASON].is_not(None) | is_disputed}
    source, _ = source_table.identity
    for field in target_table.attributes:
        text = texts[field.name]
        tests[field.name] = sa.or_(*(is_marked(text, mark) for mark in MARKS))
        if table := source_table.parents.get(field.name):
            parents = received[str(field.parent), source, table].alias()
            tests[field.name] |= is_whole_key(text) & ~sa.exists().where(parents.c[KEY_TEXT] == text)
    return tests


def _unused_tables(stage: Stage, found: SourceRows) -> Iterator[str]:
    for name, source in stage.sources.items():
        read = {source.table(table).label.lower() for own, table in found.names if own == name}
        yield from (f"{name}:{table}" for table in source.names() if source.table(table).label.lower() not in read)


def _unused_columns(target_tables: Sequence[TargetTable], found: SourceRows) -> dict[str, list[str]]:
    left = {table: [name for name in names if not is_ours(name)] for table, names in found.names.items()}
    with workspace_for() as workspace:
        for target_table in target_tables:
            for source_table in target_table.source_tables:
                table = (source_table.source, source_table.table)
                if table in left:
                    named = {name for rule in source_table.rules.values() for name in named_by(workspace, rule)}
                    left[table] = [name for name in left[table] if not find(name, named)]
    return {":".join(table): names for table, names in left.items() if names}


def _coverage(target_tables: Sequence[TargetTable]) -> Iterator[tuple[str, list[str], bool]]:
    """Yield each target column, the source tables that give it nothing, and whether any gives it something."""
    for target_table in target_tables:
        for field in target_table.fields:
            lacking = [
                source_table.label for source_table in target_table.source_tables if not source_table.gives(field)
            ]
            yield f"{target_table.name}.{field.name}", lacking, len(lacking) < len(target_table.source_tables)
