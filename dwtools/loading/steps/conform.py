"""Step 4: conform. Give each column its type, bring the held rows back in, and mark the rows that cannot load."""

from dataclasses import replace
from functools import partial
from typing import Any

import sqlalchemy as sa

from dwtools.capture.feed import EVENT_COLUMNS, SEQUENCE
from dwtools.core import types
from dwtools.core.names import find
from dwtools.core.types import Column, Type
from dwtools.dialects import Expression, Workspace, cast, same
from dwtools.hashing.keyed import hold_misfits
from dwtools.ledger.loads import next_load_id, recent_loads
from dwtools.ledger.positions import LoadState
from dwtools.loading.batch import EFFECTIVE, Batch, flag_deletes, sort_out
from dwtools.loading.cdc.events import hold_moves_whole
from dwtools.loading.conformed import Conformed, Extracted
from dwtools.loading.context import LoadContext
from dwtools.loading.extract_plan import Capabilities, ExtractPlan
from dwtools.loading.repeats import digest_of
from dwtools.loading.suspense.carrying import Coverage, carry
from dwtools.loading.suspense.corrections import Corrections
from dwtools.loading.suspense.ledger_rows import is_event, is_in_interval
from dwtools.loading.suspense.retry import stage_retries, with_observed
from dwtools.loading.suspense.state import Carried, Reviewed
from dwtools.loading.unstorable import refuse_misfits
from dwtools.tables.conversion.rows import Typed, convert
from dwtools.tables.conversion.text import ParseFormat
from dwtools.tables.staged import BAD_KEY, LINE, NUMBER, REASON, UNSPLIT, ZEROED, Staged


def conform(load: LoadContext, extracted: Extracted, corrections: Corrections, reviewed: Reviewed) -> Conformed:
    """Return the typed rows of the window, with the held ones that are tried again."""
    extract = extracted.extract
    corrected = corrections.apply(extracted.staged, load.target.kept, load.parse_format)
    untyped = _untyped_columns(load, extract)
    typed_as_keys = _typed_as_keys(load, extract, corrected)
    stored = _stored_types(load, extracted, untyped)
    typed = convert(
        corrected, declared=extract.declared, stored=stored, key=typed_as_keys, remembered=extract.parse_format
    )
    batch = _in_window(load, extracted, typed, typed_as_keys)

    digest = _digest(load, extracted)
    is_read_again = _is_known_delivery(load, extracted, digest)
    carried = _carry_held_rows(load, extracted, reviewed, batch, digest if is_read_again else None)
    if not load.verification and (retried := stage_retries(carried, typed.columns)):
        both = _with_retried(load.workspace, typed, retried, extract)
        batch = _in_window(load, extracted, both, typed_as_keys)

    return Conformed(
        extract=extract,
        staged=extracted.staged,
        batch=_mark_fates(load, extracted, carried, batch),
        cursor=next((column for column in batch.columns if column.name == extract.cursor), None),
        parse_format=_agreed(typed.parse_format, extracted.hashed_parse_format),
        untyped=untyped,
        events=extracted.events,
        carried=carried,
        corrections=corrections,
        corrected=corrected,
        is_whole=_is_whole(load, extracted),
        sensitive=extracted.protection.sensitive,
        digest=None if load.verification else digest,
        is_read_again=is_read_again,
        advice=typed.advice,
    )


def _is_whole(load: LoadContext, extracted: Extracted) -> bool:
    """Return whether the batch has all of its source's rows and columns, each row once."""
    is_partial = extracted.events or load.only_keys or load.is_narrow
    return extracted.extract.window.mode == "full" and load.source.is_whole and not is_partial


# Types


def _untyped_columns(load: LoadContext, extract: ExtractPlan) -> list[str]:
    """Return the stored columns that are text only because no value has shown a type."""
    target = load.target
    names = extract.last.untyped if extract.last else ()
    names = [name for name in names if name in target.columns and target.columns[name].type == types.TEXT]
    if load.planner.capabilities.has_members:  # facts may have filled its key
        return [name for name in names if name not in extract.key or not target.has_values(name)]
    return names


def _typed_as_keys(load: LoadContext, extract: ExtractPlan, staged: Staged) -> list[str]:
    """Return the columns that are typed by the rules for keys."""
    names = load.planner.capabilities.keys
    if names is None:
        return extract.key
    return [own for name in names if (own := find(name, staged.names))]


def _stored_types(load: LoadContext, extracted: Extracted, untyped: list[str]) -> dict[str, Type]:
    """Return the type that each column is to be read as, if its values allow."""
    stored = _goals(extracted.staged, load.planner.capabilities, extracted.extract.last)
    stored |= {name: column.type for name, column in load.target.kept.items() if name not in untyped}
    if extracted.events:
        stored |= {column.name: column.type for column in EVENT_COLUMNS}
    return stored


def _goals(staged: Staged, capabilities: Capabilities, last: LoadState | None) -> dict[str, Type]:
    """Return the types of the columns for which neither the source nor the table has one."""
    known = {name: types.parse_type(type) for name, type in last.unstored.items()} if last else {}
    known |= {found: types.TEXT for name in capabilities.texts if (found := find(name, staged.names))}
    return {c.name: known[c.name] for c in staged.raw.columns if c.type == types.UNKNOWN and c.name in known}


def _agreed(clear: ParseFormat, hashed: ParseFormat) -> ParseFormat:
    """Return the format that the clear and the hashed columns showed, where they do not differ."""

    def one(first: Any, second: Any) -> Any:
        if first and second and first != second:
            return None
        return first or second

    return ParseFormat(one(clear.date_order, hashed.date_order), one(clear.decimal, hashed.decimal))


# Rows


def _in_window(load: LoadContext, extracted: Extracted, typed: Typed, typed_as_keys: list[str]) -> Batch:
    """Return the batch of the typed rows that this load is to look at."""
    workspace = load.workspace
    extract = extracted.extract
    by_name = {column.name: column for column in typed.columns}
    key = tuple(by_name[name] for name in extract.key)
    rows = hold_misfits(workspace, typed, extracted.protection.hashed, typed_as_keys)
    rows = extract.window.select(workspace, rows, by_name.get(extract.cursor or ""), load.source.label)
    if load.only_keys:
        is_wanted = sa.exists().where(same(load.only_keys.select.subquery(), rows, key)) & ~rows.c[BAD_KEY]
        rows = workspace.keep(sa.select(rows).where(is_wanted))

    dating = [SEQUENCE] if extracted.events else []
    if effective := by_name.get(extract.roles.get("effective", "")):
        rows = workspace.view(sa.select(rows, rows.c[effective.name].label(EFFECTIVE)))
        dating = [Column(EFFECTIVE, effective.type)]
    extra = EVENT_COLUMNS if extracted.events else ()
    columns = tuple(column for column in typed.columns if column not in extra)
    return Batch(workspace, rows, columns, key, (*key, *dating), extra)


def _mark_fates(load: LoadContext, extracted: Extracted, carried: Carried, batch: Batch) -> Batch:
    """Mark the rows that ask for a delete, those that cannot be stored, and the copies of a key."""
    workspace = load.workspace
    extract = extracted.extract
    rows = batch.rows
    if extract.window.instant:
        rows = with_observed(carried, rows, extract.window.instant)
    flag = next((column for column in batch.columns if column.name == extract.roles.get("deleted")), None)
    rows = flag_deletes(workspace, rows, flag, load.source.label)
    rows = refuse_misfits(workspace, rows, batch.columns, batch.key, load.target)
    rows, told_apart_by = load.planner.mark(rows, batch.columns, extract)
    if extracted.events:
        rows = hold_moves_whole(workspace, rows)
        told_apart_by = [SEQUENCE.name]
    return replace(batch, rows=sort_out(workspace, rows, (*batch.columns, *batch.extra), batch.key, told_apart_by))


# Deliveries whose rows have no key


def _digest(load: LoadContext, extracted: Extracted) -> str | None:
    """Return what these rows will be known by, if nothing else tells them from others like them."""
    if not extracted.extract.may_repeat or load.is_narrow:
        return None
    if load.verification and not _may_be_known_delivery(load, extracted):  # it would be of no use
        return None
    return digest_of(extracted.staged)


def _may_be_known_delivery(load: LoadContext, extracted: Extracted) -> bool:
    extract = extracted.extract
    return extract.last is not None and not (extract.is_complete or load.options.full or extracted.staged.is_arrival)


def _is_known_delivery(load: LoadContext, extracted: Extracted, digest: str | None) -> bool:
    """Return whether these are the rows of an earlier delivery."""
    last = extracted.extract.last
    return last is not None and _may_be_known_delivery(load, extracted) and digest in last.batches


def _delivery_id(load: LoadContext, extracted: Extracted, known_digest: str | None) -> int | None:
    """Return the id of the load that brings these rows, or that first brought them if they are read again."""
    ledger = load.attempt.ledger
    is_arrival = extracted.staged.is_arrival
    if is_arrival and load.verification:
        return recent_loads(ledger, load.name, next_load_id(ledger), 1)[0].load_id
    if not is_arrival and load.options.full:
        return None
    if known_digest and extracted.extract.last:
        return extracted.extract.last.deliveries.get(known_digest, 0)  # a position of format 1 does not say which
    return load.attempt.entry.load_id or next_load_id(ledger)  # a dry run has no id


# Held rows


def _carry_held_rows(
    load: LoadContext, extracted: Extracted, reviewed: Reviewed, batch: Batch, known_digest: str | None
) -> Carried:
    """Return the rows that earlier loads held and that live on beside the fresh ones."""
    capabilities = load.planner.capabilities
    is_dated = extracted.extract.window.instant is not None and capabilities.reads_all
    delivery = None
    if reviewed.count and load.options.repeats == "new":
        delivery = _delivery_id(load, extracted, known_digest)
    if load.is_narrow:
        return Carried(reviewed, is_dated, delivery)
    coverage = Coverage(
        is_read_again=partial(_is_read_again, load, extracted.extract),
        is_beyond=partial(_is_beyond, load, extracted, delivery),
        instant=extracted.extract.window.instant,
        is_dated=is_dated,
        delivery=delivery,
        is_partial=capabilities.is_partial,
        may_be_late=extracted.extract.window.settled is not None,
        releases_past=load.options.full,
    )
    return carry(reviewed, extracted.staged, batch, coverage)


def _is_read_again(load: LoadContext, extract: ExtractPlan, held: sa.FromClause) -> Expression:
    """Return whether a held row would be in this batch if its source still had it."""
    if load.only_keys:
        return sa.false()
    is_read = load.planner.reads_again(held)
    if is_read is None:
        is_read = _is_usually_read_again(load, extract, held)
    if extract.window.mode == "full":
        return is_read
    return is_read & held.c.rejected_by.is_(None)


def _is_usually_read_again(load: LoadContext, extract: ExtractPlan, held: sa.FromClause) -> Expression:
    window = extract.window
    if load.options.full and window.mode != "interval":
        return sa.true()
    if not extract.is_complete:
        return sa.false()
    is_read = is_in_interval(held, window) if window.mode == "interval" else sa.true()
    if load.options.missing == "keep" and extract.absent == "keep":
        # The table is to keep what its source drops. Only a row without a key may have been corrected unseen.
        return is_read & held.c.row_key.is_(None)
    return is_read


def _is_beyond(load: LoadContext, extracted: Extracted, delivery: int | None, held: sa.FromClause) -> Expression:
    """Return whether this batch says nothing of a held row.

    A snapshot says nothing of a row held from a later one, nor a live table of a dimension's past events. Nor does a
    delivery of new rows say anything of those that others brought, however alike they are.
    """
    extract = extracted.extract
    if load.verification and load.options.capture and not extracted.events and load.planner.capabilities.has_history:
        return is_event(held)
    if delivery is not None:
        known = extract.last.deliveries.values() if extract.last else ()
        later = [other for other in known if other > delivery]
        return (held.c.load_id < delivery) | held.c.load_id.in_(later)
    if extract.window.instant is None:
        return sa.false()
    return held.c.observed_at.is_not(None) & (cast(held.c.observed_at, types.TIMESTAMP) > extract.window.instant)


def _with_retried(workspace: Workspace, fresh: Typed, retried: Staged, extract: ExtractPlan) -> Typed:
    """Return the fresh rows and the held ones together, under types that hold both."""
    stored = {column.name: column.type for column in fresh.columns}
    again = convert(retried, declared=extract.declared, stored=stored, key=extract.key)
    selects = [
        sa.select(
            *(cast(rows.c[c.name], c.type).label(c.name) for c in again.columns),
            *(rows.c[name] for name in (NUMBER, LINE, REASON, BAD_KEY, UNSPLIT, ZEROED)),
        )
        for rows in (fresh.rows, workspace.sent(again.rows))
    ]
    return replace(fresh, rows=workspace.view(sa.union_all(*selects)), columns=again.columns, misfits={})
