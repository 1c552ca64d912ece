"""`dw.dedupe`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import sqlalchemy as sa

from dwtools.core.errors import ConfigError, DataError
from dwtools.core.names import plural, resolve
from dwtools.core.types import Column
from dwtools.dialects import Workspace, workspace_for
from dwtools.loading.kind import LoadKind
from dwtools.loading.options import LoadOptions
from dwtools.matching.decisions import Decisions, merge_decisions, read_sheet
from dwtools.matching.options import CLUSTER, DedupeOptions
from dwtools.matching.planner import DedupePlanner
from dwtools.matching.records import N, Records
from dwtools.matching.reporting import report
from dwtools.matching.resolution import GROUP, resolve_records
from dwtools.matching.result import DedupeLoad, Deduplication
from dwtools.matching.survivorship import build_survivors
from dwtools.tables import Table
from dwtools.tables.files.options import FileOptions
from dwtools.tables.sensitive import naming, refuse_unknown, sensitive_of
from dwtools.tables.staged import Staged
from dwtools.tables.table import check_names

DEDUPE = LoadKind(DedupeOptions, DedupePlanner)
_FOR_LOADS = LoadOptions.model_fields.keys() - FileOptions.model_fields.keys() - {"key", "sensitive"}


def dedupe(
    source: Any,
    target: Table | None = None,
    *,
    key: str | Sequence[str] | None = None,
    exact: str | Sequence[str] | Sequence[Sequence[str]] | None = None,
    match: Mapping[str, str] | Literal[False] | None = None,
    threshold: float | None = None,
    survive: Mapping[str, str] | None = None,
    priority: str | Sequence[str] | None = None,
    source_column: str | None = None,
    updated: str | None = None,
    reviewed: Any = None,
    cluster: str | None = None,
    **options: Any,
) -> Deduplication | DedupeLoad:
    """Find the rows that are the same person or firm, and build one surviving record for each.

    Args:
        source: All the rows, of one source or of many: a table, a query, a file path or a frame.
        target: A database table for the survivors, whose ids then last. Without one, nothing is written.
        key: The columns that identify a row. By default the source's primary key.
        exact: Columns that make rows the same if all agree. A list of lists gives several such rules.
        match: The roles of columns, where those detected are wrong. False for exact rules only.
        threshold: The probability from which a pair is merged, unless there is a reason for doubt.
        survive: The rule for each column: "priority", "latest", "frequent" or "complete".
        priority: The sources, best first.
        source_column: The column that names each row's source. By default `dw_source`.
        updated: The column that says when each row last changed.
        reviewed: The workbook from the result's `export_review`, with a steward's decisions.
        cluster: The name of the survivors' id column. By default `dw_cluster`.
        options: `sensitive`, `types` and how to read a file. With a target, also the rest of `dw.load`'s, but for
            those that read only part of a source.
    """
    given = {
        "key": key,
        "exact": exact,
        "match": match,
        "threshold": threshold,
        "survive": survive,
        "priority": priority,
        "source_column": source_column,
        "updated": updated,
        "reviewed": reviewed,
        "cluster": cluster,
        **options,
    }
    if target is not None:
        loaded: DedupeLoad = DEDUPE.load(source, target, given)
        return loaded
    checked = DedupeOptions.check("dw.dedupe", {name: value for name, value in given.items() if value is not None})
    if unsuited := checked.model_fields_set & _FOR_LOADS:
        raise ConfigError(
            f"dw.dedupe: {min(unsuited)}= applies only to a load. Name a target, or leave it out.", option=min(unsuited)
        )
    return _without_target(DEDUPE.source(source, checked), checked)


def _without_target(table: Table, options: DedupeOptions) -> Deduplication:
    """Deduplicate a table, and write nothing. Its clusters are simply numbered from 1."""
    with naming([table], options.sensitive), workspace_for() as workspace:
        with table.open(workspace) as reading:
            names = reading.names
            check_names(table.label, names)
            refuse_unknown(options.sensitive, [reading], names, table.label)
            sensitive = sensitive_of(table, reading, options.sensitive)
            key = [resolve(name, names, "key", table.label) for name in options.key or reading.usual_key]
            staged = reading.stage({name: name for name in names})
        staged = replace(staged, declared=table.declared(names, options.types))
        records = _records(workspace, table, staged, list(dict.fromkeys(key)))
        decisions: Decisions = {}
        if options.reviewed is not None:
            decisions = merge_decisions({}, read_sheet(options.reviewed, records.key, records.key_widths()))
        found = resolve_records(records, options, decisions)
        id = sa.func.dense_rank().over(order_by=found.groups.c[GROUP])
        ids = workspace.keep(sa.select(found.groups.c[N], id.label(CLUSTER)))
        return report(found, build_survivors(found, ids, options), table, sensitive, options.source_column)


def _records(workspace: Workspace, table: Table, staged: Staged, key: list[str]) -> Records:
    """Type and number a table's rows. Identical copies of a key collapse, as in a load, and others are an error."""
    typed = table.examine(staged, key=key)
    whole = {column.name: typed.whole(workspace, column) for column in typed.columns}
    rows = workspace.view(sa.select(*(value.label(name) for name, (value, _) in whole.items())).distinct())
    columns = {name: Column(name, type) for name, (_, type) in whole.items()}
    records = Records.of(workspace, table.label, rows, list(columns.values()), [columns[name] for name in key])
    if (repeated := workspace.repeated(records.rows, records.key)) is not None:
        raise DataError(
            f"In {table.label}, rows that differ share {plural(workspace.count(repeated), 'key')}. Name a key that "
            "tells all rows apart. If they come from several sources, add the source's column to key=."
        )
    return records
