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

_SHOWN = {"changed": 20, "added": 10, "removed": 10}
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
    """The diff of two sides, beside which `equal` more rows are known to be unchanged."""
    matches = matches or match(workspace, sides)
    sensitive = declared() if sensitive is None else sensitive
    # The result will hold the rows that differ, so they are described where it will be.
    local = workspace.local
    matches = replace(matches, rows=workspace.fetched(matches.rows))
    keys = [pair.name for pair in sides.key]
    names = [pair.name for pair in sides.others]
    found = matches.rows
    count = func.count()
    kinds = (count.filter(found.c[CHANGE] == change) for change in ("added", "removed", "changed"))
    added, removed, changed, *by_column = (
        local.fetch(sa.select(*kinds, *(count.filter(matches.differs(p)) for p in sides.others)))[0]
        if local.any(found)
        else [0] * (3 + len(names))
    )
    columns = {}
    exceptions = []
    for pair, n in zip(sides.others, by_column, strict=True):
        pattern = explain(local, matches, pair, n) if n and pair.name not in sensitive else None
        columns[pair.name] = ColumnDiff(n, pattern.words if pattern else None)
        exceptions += [pattern.exception] if pattern and pattern.exception is not None else []

    def totals(side: sa.FromClause) -> tuple[int, int]:
        if workspace.is_known_empty(side):
            return 0, 0
        has_null = sa.or_(sa.false(), *(side.c[pair.compared].is_(None) for pair in sides.key))
        ((rows, nulls),) = workspace.fetch(sa.select(count, count.filter(has_null)).select_from(side))
        return rows, nulls

    (rows, old_nulls) = totals(sides.old)
    (_, new_nulls) = totals(sides.new)
    duplicates, notes = _duplicates(workspace, sides, matches, sensitive)
    if not (rows or added or equal):
        notes.append("Neither side has a row to compare.")
    if old_nulls or new_nulls:
        notes.append(
            f"The key has a NULL part in {plural(old_nulls, 'old row')} and {new_nulls:,} new. NULL matches NULL."
        )

    table = differences(sides, matches)
    # The few rows that break a column's pattern are what a reader is looking for.
    shown = differences(sides, matches, sa.or_(*exceptions).desc()) if exceptions else table
    width = 1 + max(len(sides.key), 1)
    first = []
    for change, total in (("changed", changed), ("added", added), ("removed", removed)):
        for row in local.values(shown.where(found.c[CHANGE] == change).limit(_SHOWN[change])) if total else ():
            key, line = (row[1:width], None) if sides.key else ((), row[1])
            old, new = (sensitive.row(names, row[width + side :: 2]) for side in (1, 2))
            first.append(
                RowDiff(change, sensitive.row(keys, key), line, old, new, tuple(json.loads(row[width] or "[]")))
            )
    labelled = table.selected_columns.keys()[width + 1 :]
    hidden = [label for i, label in enumerate(labelled) if names[i // 2] in sensitive]
    return Diff(
        old=labels[0],
        new=labels[1],
        key=tuple(keys),
        added=added,
        removed=removed,
        changed=changed,
        unchanged=rows - removed - changed + equal,
        columns=columns,
        schema=tuple(schema),
        duplicate_keys=duplicates,
        null_keys=max(old_nulls, new_nulls),
        notes=tuple(notes),
        rows=marked(Snapshot(local, table, f"differences of {labels[0]} and {labels[1]}"), sensitive | hidden),
        first_rows=tuple(first),
        sensitive=sensitive,
    )


def _duplicates(workspace: Workspace, sides: Sides, matches: Matches, sensitive: Sensitive) -> tuple[int, list[str]]:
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
            listed += ["..."] * (count > len(first))
            notes.append(f"The {side} side has {plural(count, 'key')} more than once: {'; '.join(listed)}.")
    return workspace.count(matches.repeated), notes


def differences(sides: Sides, matches: Matches, *order: Expression) -> sa.Select[Any]:
    """The rows of a `Diff`."""
    found = matches.rows

    def key_part(pair: Pair) -> Expression:
        values = [matches.old(pair.shown), matches.new(pair.shown)]
        (old, new) = pair.types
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
    values = {f"{p.name}_{side}": getattr(matches, side)(p.shown) for p in sides.others for side in ("old", "new")}
    labelled = [(CHANGE, found.c[CHANGE]), *place.items(), (COLUMNS, changed), *values.items()]
    select = sa.select(
        *(value.label(name) for name, (_, value) in zip(distinct([n for n, _ in labelled]), labelled, strict=True))
    )
    return select.order_by(*order, *place.values(), found.c[CHANGE].desc())
