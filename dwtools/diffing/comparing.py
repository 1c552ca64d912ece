"""From two aligned sides to a result."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.config.sensitive import declared
from dwtools.core import types
from dwtools.core.names import distinct, plural, spell_key
from dwtools.core.sensitive import Sensitive
from dwtools.core.types import Column
from dwtools.dialects import Expression, Workspace, as_text, cast, key_of
from dwtools.diffing.alignment import Pair, Sides
from dwtools.diffing.explaining import explain
from dwtools.diffing.matching import CHANGE, Matches, match
from dwtools.diffing.result import COLUMNS, PLACE, ColumnDiff, Diff, RowDiff, SchemaDiff
from dwtools.tables import Snapshot
from dwtools.tables.sensitive import marked
from dwtools.tables.staged import LINE

_SHOWN = {"changed": 20, "added": 10, "removed": 10}  # how many rows of each kind a report shows, in this order
_SHOWN_KEYS = 10


def compare(
    workspace: Workspace,
    sides: Sides,
    labels: Sequence[str],
    schema: Sequence[SchemaDiff] = (),
    equal: int = 0,
    sensitive: Sensitive | None = None,
    matches: Matches | None = None,
) -> Diff:
    """Return the diff of two sides, beside which `equal` more rows are known to be unchanged."""
    matches = matches or match(workspace, sides)
    sensitive = declared() if sensitive is None else sensitive
    # The result will hold the rows that differ, so they are described where it will be.
    local = workspace.local
    matches = replace(matches, rows=workspace.fetched(matches.rows))
    totals, by_column = _count_differences(local, sides, matches)
    columns, exceptions = _explain_columns(local, sides, matches, by_column, sensitive)

    old_rows, old_nulls = _count_rows_and_null_keys(workspace, sides.old, sides.key)
    _, new_nulls = _count_rows_and_null_keys(workspace, sides.new, sides.key)
    duplicates, notes = _duplicates(workspace, sides, matches, sensitive)
    if not (old_rows or totals["added"] or equal):
        notes.append("Neither side has a row to compare.")
    if old_nulls or new_nulls:
        notes.append(
            f"The key has a NULL part in {plural(old_nulls, 'old row')} and {new_nulls:,} new. NULL matches NULL."
        )

    table = differences(sides, matches)
    # The few rows that break a column's pattern are what a reader is looking for.
    shown = differences(sides, matches, sa.or_(*exceptions).desc()) if exceptions else table
    first_rows = []
    for change, limit in _SHOWN.items():
        if totals[change]:
            rows = local.values(shown.where(matches.rows.c[CHANGE] == change).limit(limit))
            first_rows += [_row_diff(row, sides, sensitive) for row in rows]
    snapshot = Snapshot.take(local, table, f"differences of {labels[0]} and {labels[1]}")
    return Diff(
        old=labels[0],
        new=labels[1],
        key=tuple(pair.name for pair in sides.key),
        added=totals["added"],
        removed=totals["removed"],
        changed=totals["changed"],
        unchanged=old_rows - totals["removed"] - totals["changed"] + equal,
        columns=columns,
        schema=tuple(schema),
        duplicate_keys=duplicates,
        null_keys=max(old_nulls, new_nulls),
        notes=tuple(notes),
        rows=marked(snapshot, sensitive | _sensitive_labels(table, sides, sensitive)),
        first_rows=tuple(first_rows),
        sensitive=sensitive,
    )


def _count_differences(workspace: Workspace, sides: Sides, matches: Matches) -> tuple[dict[str, int], list[int]]:
    """Return the number of rows with each kind of change, and of those that differ in each compared column."""
    changes = ("added", "removed", "changed")
    if not workspace.any(matches.rows):
        return dict.fromkeys(changes, 0), [0] * len(sides.others)
    tests = [matches.rows.c[CHANGE] == change for change in changes] + [matches.differs(pair) for pair in sides.others]
    counts = workspace.fetch(sa.select(*(func.count().filter(test) for test in tests)))[0]
    return dict(zip(changes, counts, strict=False)), list(counts[len(changes) :])


def _explain_columns(
    workspace: Workspace, sides: Sides, matches: Matches, counts: Sequence[int], sensitive: Sensitive
) -> tuple[dict[str, ColumnDiff], list[Expression]]:
    """Return what differs in each column, and conditions that pick the rows which break a column's pattern.

    A sensitive column is not explained, since a pattern says something of its values.
    """
    columns = {}
    exceptions = []
    for pair, count in zip(sides.others, counts, strict=True):
        pattern = explain(workspace, matches, pair, count) if count and pair.name not in sensitive else None
        columns[pair.name] = ColumnDiff(count, pattern.words if pattern else None)
        if pattern and pattern.exception is not None:
            exceptions.append(pattern.exception)
    return columns, exceptions


def _count_rows_and_null_keys(workspace: Workspace, side: sa.FromClause, key: Sequence[Pair]) -> tuple[int, int]:
    if workspace.is_known_empty(side):
        return 0, 0
    has_null = sa.or_(sa.false(), *(side.c[pair.compared].is_(None) for pair in key))
    ((rows, nulls),) = workspace.fetch(sa.select(func.count(), func.count().filter(has_null)).select_from(side))
    return rows, nulls


def _first_value_index(sides: Sides) -> int:
    """Return where the values start in a row of `differences`: after CHANGE, the key or line, and COLUMNS."""
    return 2 + max(len(sides.key), 1)


def _row_diff(row: Sequence[Any], sides: Sides, sensitive: Sensitive) -> RowDiff:
    """Return a row of `differences` to show, with its sensitive values masked."""
    start = _first_value_index(sides)
    change, *place, changed_columns = row[:start]
    names = [pair.name for pair in sides.others]
    return RowDiff(
        change=change,
        key=sensitive.row([pair.name for pair in sides.key], place if sides.key else ()),
        line=None if sides.key else place[0],
        old=sensitive.row(names, row[start::2]),
        new=sensitive.row(names, row[start + 1 :: 2]),
        columns=tuple(json.loads(changed_columns or "[]")),
    )


def _sensitive_labels(table: sa.Select[Any], sides: Sides, sensitive: Sensitive) -> list[str]:
    """Return the names under which `differences` has the old and new values of sensitive columns."""
    labels = table.selected_columns.keys()[_first_value_index(sides) :]
    return [label for i, label in enumerate(labels) if sides.others[i // 2].name in sensitive]


def _duplicates(workspace: Workspace, sides: Sides, matches: Matches, sensitive: Sensitive) -> tuple[int, list[str]]:
    """Return how many keys occur more than once on a side, and for each such side a note that lists the first."""
    if matches.repeated is None:
        return 0, []
    notes = []
    key = [Column(pair.name, pair.common) for pair in sides.key]
    for side, keys in zip(("old", "new"), matches.repeated_by_side, strict=True):
        if keys is not None:
            named = sa.select(*(keys.c[p.compared].label(p.name) for p in sides.key)).order_by(*keys.c)
            first = workspace.fetch(sa.select(key_of(named.limit(_SHOWN_KEYS).subquery(), key)))
            listed = [spell_key(json.loads(sensitive.key(spelled) or "{}")) for (spelled,) in first]
            count = workspace.count(keys)
            if count > len(first):
                listed.append("...")
            notes.append(f"The {side} side has {plural(count, 'key')} more than once: {'; '.join(listed)}.")
    return workspace.count(matches.repeated), notes


def differences(sides: Sides, matches: Matches, *order: Expression) -> sa.Select[Any]:
    """Return the rows of a `Diff`: CHANGE, the key or else the line, COLUMNS, and each column's old and new value."""
    found = matches.rows

    def key_part(pair: Pair) -> Expression:
        values = [matches.old(pair.shown), matches.new(pair.shown)]
        old, new = pair.types
        if old != new:
            wider = types.widen(old, new)
            values = [cast(v, wider) if wider else as_text(v, type) for v, type in zip(values, pair.types, strict=True)]
        return func.coalesce(*values)

    place = {pair.name: key_part(pair) for pair in sides.key} or {PLACE: found.c[LINE]}
    names = func.list_filter(
        func.list_value(*(sa.case((matches.differs(p), p.name)) for p in sides.others)),
        sa.text("lambda n: n IS NOT NULL"),
    )
    changed = sa.case((found.c[CHANGE] == "changed", cast(func.to_json(names), types.TEXT)))
    columns = [(CHANGE, found.c[CHANGE]), *place.items(), (COLUMNS, changed)]
    for pair in sides.others:
        columns += [(f"{pair.name}_old", matches.old(pair.shown)), (f"{pair.name}_new", matches.new(pair.shown))]
    labels = distinct([name for name, _ in columns])
    select = sa.select(*(value.label(label) for label, (_, value) in zip(labels, columns, strict=True)))
    return select.order_by(*order, *place.values(), found.c[CHANGE].desc())
