"""Step 10: remember. Work out the position that a load leaves for the next."""

from dataclasses import replace
from typing import Any

from dwtools.capture.feed import Feed
from dwtools.core import types
from dwtools.core.task import task
from dwtools.dialects.values import to_text
from dwtools.ledger.positions import LoadState, Position
from dwtools.loading.context import LoadContext, LoadPlan
from dwtools.loading.repeats import remembered
from dwtools.loading.result import LoadResult
from dwtools.loading.text_conversion import turned_columns


def next_position(plan: LoadPlan, result: LoadResult) -> Position:
    """Return the table's position once the plan is committed."""
    state = _with_bookmark(plan, result, _state(plan, result))
    last = plan.extract.last
    load = plan.load
    if last and (load.verification or plan.extract.window.mode == "interval"):
        # The next ordinary load must still see what has changed.
        rows = state.rows if load.verification else last.rows + plan.changeset.growth(load.target.name)
        state = replace(state, columns=last.columns, options=last.options, read_at=last.read_at, rows=rows)
    state = _with_plan(load, state)
    return Position(load.attempt.entry.load_id, to_text(result.watermark), plan.extract.owner, state)


def _with_plan(load: LoadContext, state: LoadState) -> LoadState:
    """Return the state with the plans that have loaded the table. A program's load leaves those as they were."""
    if load.position:
        last = load.position.state
        state = replace(state, plan=last.plan, planned_at=last.planned_at, former_plan=last.former_plan)
    plan = task().plan
    if plan is None:
        return state
    former_plan = state.former_plan if plan == state.plan else state.plan
    return replace(state, plan=plan, planned_at=load.attempt.entry.started_at.isoformat(), former_plan=former_plan)


def _state(plan: LoadPlan, result: LoadResult) -> LoadState:
    load = plan.load
    conformed = plan.conformed
    read = {column.name: column.type for column in plan.batch.columns}
    untyped = [name for name, type in read.items() if type == types.UNKNOWN]
    untyped += [name for name in conformed.untyped if name not in read]
    batches, deliveries = _deliveries(plan)
    return LoadState(
        columns=plan.source_types,
        untyped=untyped,
        options=plan.extract.options,
        read_at=(load.source.instant or load.attempt.entry.started_at).isoformat(),
        rows=result.rows - plan.changeset.spared,  # a count that differs has the next load compare every row
        date_order=conformed.parse_format.date_order,
        decimal=conformed.parse_format.decimal,
        hashes=_row_hashes(plan),
        unstored=_unstored_columns(plan),
        planner_state=load.planner.memory,
        batches=batches,
        deliveries=deliveries,
        filled=plan.source_columns.filled,
        vanished=plan.source_columns.vanished,
        unmissed=plan.source_columns.unmissed,
        turned={} if plan.replaces_all else turned_columns(plan.extract, conformed.batch, load.target),
    )


def _unstored_columns(plan: LoadPlan) -> dict[str, str]:
    """Return the types of the columns that were read only to make others."""
    if not plan.changeset.made:
        return {}
    stored = {column.name for need in plan.changeset.needs for column in need.columns}
    typed = [column for column in plan.batch.columns if column.type != types.UNKNOWN]
    return {column.name: str(column.type) for column in typed if column.name not in stored}


def _row_hashes(plan: LoadPlan) -> dict[str, Any] | None:
    """Return what describes the table's part of `dw_row_hashes`, or None if that must be built again."""
    last = plan.extract.last
    if not last or not last.hashes or not plan.load.target.rows:
        return None
    lacks_a_column = not set(last.hashes["columns"]) <= {column.name for column in plan.batch.columns}
    is_respelled = any(alteration.column.type == types.TEXT for alteration in plan.target_alterations)
    return None if lacks_a_column or is_respelled else last.hashes


def _deliveries(plan: LoadPlan) -> tuple[list[str], dict[str, int]]:
    """Return the digests of the batches that a table without a key has taken, and the load that brought each."""
    load = plan.load
    last = plan.extract.last
    digest = plan.conformed.digest
    earlier = last.batches if last and (load.target.rows or load.suspense.held) else []
    load_ids = dict(last.deliveries) if last else {}
    if digest and digest not in earlier:
        load_ids[digest] = load.attempt.entry.load_id
    batches = remembered(earlier, digest)
    return batches, {batch: load_ids[batch] for batch in batches if batch in load_ids}


def _with_bookmark(plan: LoadPlan, result: LoadResult, state: LoadState) -> LoadState:
    """Return the state with where its feed's next read starts."""
    extract = plan.extract
    if events := plan.conformed.events:
        source = plan.load.source
        none_can_be_late = isinstance(source, Feed) and source.is_ordered and not result.held
        known = [] if none_can_be_late else sorted({*extract.truncations, *events.truncations})
        truncations = [(sequence, time.isoformat()) for sequence, time in known]
        return replace(state, bookmark=events.bookmark, truncations=truncations)
    if extract.last and extract.continues:
        return replace(state, bookmark=extract.last.bookmark, truncations=extract.last.truncations)
    return state
