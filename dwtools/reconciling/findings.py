"""What a verification's plan shows: the rows that differ, and how much was checked."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from dwtools.capture.debezium import DebeziumFeed
from dwtools.core import types
from dwtools.core.names import ROW_ID, is_ours, plural
from dwtools.core.task import task
from dwtools.core.types import Column
from dwtools.dialects import cast, key_of
from dwtools.diffing.alignment import Pair, Sides
from dwtools.diffing.comparing import compare, differences
from dwtools.diffing.matching import match
from dwtools.diffing.result import COLUMNS, Diff
from dwtools.ledger.schema import EVENTS, IN_FULL
from dwtools.loading.auditing import masked_key
from dwtools.loading.batch import EFFECTIVE
from dwtools.loading.changeset import ACTION, Change
from dwtools.loading.context import LoadPlan
from dwtools.loading.counting import Counts
from dwtools.reconciling.options import Narrowing
from dwtools.tables.staged import LINE, NUMBER


@dataclass(frozen=True)
class Findings:
    plan: LoadPlan  # of the load that would make the table equal to its source
    narrowing: Narrowing | None  # None if every row was compared in full
    diff: Diff
    events: list[Change]  # the error events that a repair records


@dataclass(frozen=True)
class Coverage:
    """What a verification checked and what it did not, in words."""

    checked: str
    unchecked: str | None


# Differences


def count_differing(plan: LoadPlan, counts: Counts, absent: int) -> int:
    """Return how many rows differ. Absent rows do, unless they are to be kept or may be among those held."""
    undecided = absent if plan.extract.absent == "ask" and not plan.may_hold_absent else 0
    return counts.inserted + counts.updated + counts.deleted + undecided


def plan_as_diff(plan: LoadPlan, also_equal: int = 0) -> tuple[Diff, sa.FromClause]:
    """Return a plan's change set as a diff, and that diff's rows in the workspace. Call it before the commit.

    `also_equal` counts the rows that a narrow read found equal, and that the plan therefore lacks.
    """
    workspace = plan.load.workspace
    sides = _sides(plan)
    labels = [plan.load.name, plan.conformed.staged.label]
    matches = match(workspace, sides)
    equal = also_equal + plan.counts.unchanged
    diff = compare(workspace, sides, labels, (), equal, plan.conformed.sensitive, matches)
    return diff, differences(sides, matches).subquery()


def _sides(plan: LoadPlan) -> Sides:
    """Return the stored rows that a plan replaces or deletes, beside the rows that it writes."""
    changeset = plan.changeset
    batch = changeset.made or plan.batch
    workspace = plan.load.workspace
    key = list(batch.key)
    if EFFECTIVE in batch.rows.c:  # a key may have many changes, which their numbers in the source tell apart
        key.append(Column(NUMBER, types.INTEGER))
    columns = [*key, *(column for column in batch.columns if column not in key)]
    pairs = [
        Pair(ROW_ID if c.name == NUMBER else c.name, f"s{i}", f"s{i}", (c.type, c.type), c.type)
        for i, c in enumerate(columns)
    ]

    def side(rows: sa.FromClause, line: Any) -> sa.Select[Any]:
        values = (rows.c.get(NUMBER, sa.null()) + 1 if c.name == NUMBER else rows.c[c.name] for c in columns)
        shown: Any = (value.label(pair.shown) for value, pair in zip(values, pairs, strict=True))
        return sa.select(*shown, cast(line, types.INTEGER).label(LINE))

    good = batch.good
    nothing = side(good, None).where(sa.false())
    if changeset.changes or changeset.absent or changeset.made or workspace.any(changeset.touched):
        new = workspace.keep(side(good, good.c[LINE]).where(good.c[NUMBER].in_(changeset.written)))
        stored = [changeset.replaced]
        if not _keeps_absent_rows(plan):
            stored.append(changeset.lacking)
        before = [side(rows.subquery(), None) for rows in stored if rows is not None]
        old = workspace.keep(sa.union_all(nothing, *before))
    else:
        old = new = workspace.keep(nothing)
    return Sides(old, new, tuple(pairs[: len(key)]), tuple(pairs[len(key) :]))


def _keeps_absent_rows(plan: LoadPlan) -> bool:
    return plan.extract.absent == "keep" or plan.may_hold_absent


def repair_events(plan: LoadPlan, found: Diff, rows: sa.FromClause) -> list[Change]:
    """Return an error event for each row that differed: its key, and the columns, but no values."""
    if not found.differing:
        return []
    verbs = {"added": "was missing", "removed": "is not in the source", "changed": "differed in "}
    key = (plan.changeset.made or plan.batch).key
    values = {
        "load_id": plan.load.attempt.entry.load_id,
        "table_name": plan.load.name,
        "kind": "repair",
        "row_key": masked_key(key_of(rows, key), (c.name for c in key if c.name in found.sensitive)),
        "message": sa.func.concat("The row ", sa.case(verbs, value=rows.c.dw_change), rows.c[COLUMNS], "."),
    }
    return [Change("insert", EVENTS.name, EVENTS.rows(plan.load.workspace, values))]


# Coverage


def coverage_of(plan: LoadPlan, narrowing: Narrowing | None) -> Coverage:
    checked = IN_FULL
    unchecked: list[str] = []
    if narrowing:
        against_snapshot = (f"{name} (against the snapshot)" for name in narrowing.transient)
        checked = ", ".join(["the keys", *_compared_columns(plan, narrowing), *against_snapshot])
        unchecked += _missed_by_narrowing(plan, narrowing)
    unchecked += _missed_in_any_case(plan)
    unchecked += task().unchecked
    return Coverage(checked, " ".join(unchecked) or None)


def _compared_columns(plan: LoadPlan, narrowing: Narrowing) -> list[str]:
    """Return the columns beside the key that a narrow read compares with the table."""
    cursor = plan.extract.cursor
    return [*narrowing.columns, cursor] if cursor else list(narrowing.columns)


def _missed_by_narrowing(plan: LoadPlan, narrowing: Narrowing) -> Iterator[str]:
    seen = {name.lower() for name in (*_compared_columns(plan, narrowing), *narrowing.transient, *plan.extract.key)}
    if others := [column.name for column in plan.batch.columns if column.name.lower() not in seen]:
        yield f"Changes to {', '.join(others)} that did not move the cursor."
    if narrowing.transient:
        yield f"Edits made in the warehouse to {', '.join(narrowing.transient)} since its snapshot."
    if plan.load.options.screens or plan.load.options.codes:
        yield "Screens, but on the rows that differed."


def _missed_in_any_case(plan: LoadPlan) -> Iterator[str]:
    changeset = plan.changeset
    if isinstance(plan.load.source, DebeziumFeed):
        yield "Whether the events match their database, which only a diff against it shows."
    if plan.rejected:
        yield f"{plural(plan.rejected, 'rejected row')}, which the table lacks or has as before."
    if later := plan.load.workspace.count(changeset.touched, changeset.touched.c[ACTION] == "stale"):
        yield f"{plural(later, 'stored row')} with a later cursor value than the source's, and so kept."
    written = changeset.needs[0].columns if changeset.made else plan.batch.columns
    given = {*plan.extract.source_types, *(column.name for column in written)}
    if gone := [name for name in plan.load.target.kept if name not in given and not is_ours(name)]:
        yield f"Columns that the source lacks: {', '.join(gone)}."
    if _keeps_absent_rows(plan):
        yield "Deletes: rows that the source lacks are kept."
