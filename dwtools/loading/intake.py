"""The first half of the write path: from a source to a batch of typed rows, each with its fate."""

import json
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from dwtools.capture.feed import EVENT, EVENT_COLUMNS, SEQUENCE, Events, Feed, Request, TableFeed
from dwtools.capture.window import Window
from dwtools.core import types
from dwtools.core.names import find, unlisted
from dwtools.core.sensitive import Sensitive
from dwtools.core.types import Column, Type
from dwtools.dialects import NotPortableError, Workspace, cast, same
from dwtools.dialects.stand_in import StandIn
from dwtools.hashing.keyed import hash_columns, hold_misfits
from dwtools.ledger.loads import Position
from dwtools.loading.auditing import stamp
from dwtools.loading.batch import EFFECTIVE, Batch, flag_deletes, refuse_misfits, sort_out
from dwtools.loading.capturing import Capture, Intent, Memory, Verification, settle
from dwtools.loading.corrections import Corrections
from dwtools.loading.events import hold_moves_whole
from dwtools.loading.planner import Planner
from dwtools.loading.protection import Protection, protect
from dwtools.loading.screening import ScreenResult, screen_batch
from dwtools.loading.suspense import Suspense, point_of
from dwtools.loading.target import Target
from dwtools.quality.running import Context
from dwtools.quality.subject import as_written
from dwtools.tables import File, Table
from dwtools.tables.conversion.rows import Typed, convert
from dwtools.tables.conversion.text import Habits
from dwtools.tables.sensitive import naming
from dwtools.tables.staged import BAD_KEY, LINE, NUMBER, REASON, UNSPLIT, ZEROED, Staged


@dataclass(frozen=True)
class Intake:
    capture: Capture
    staged: Staged
    batch: Batch
    cursor: Column | None
    habits: Habits
    untyped: list[str]  # the target's columns that, until now, no value has given a type
    events: Events | None
    corrections: Corrections
    mended: Staged  # with the corrections in place
    checks: tuple[ScreenResult, ...]
    is_whole: bool  # the screens have seen all of the source, each row once
    sensitive: Sensitive

    @property
    def truncations(self) -> tuple[tuple[int, datetime], ...]:
        return self.events.truncations if self.events else ()


def take_in(planner: Planner, target: Target, position: Position | None, suspense: Suspense) -> Intake:
    given, is_rehearsal = (*planner.options.sensitive, *planner.options.hashed), isinstance(target.session, StandIn)
    with unlisted(is_rehearsal), naming([planner.source], given):
        return _take_in(planner, target, position, suspense)


def _take_in(planner: Planner, target: Target, position: Position | None, suspense: Suspense) -> Intake:
    workspace, source, options, verification = planner.workspace, planner.source, planner.options, planner.verification
    only = verification.keys if verification else None
    ledger, entry = planner.turn.ledger, planner.turn.entry
    corrections = Corrections.read(ledger, entry.table_name)
    habits = Habits(position.memory["date_order"], position.memory["decimal"]) if position else Habits()
    if options.corrected and not verification:
        declared = {**source.types, **options.types}
        hashed = {name: declared.get(find(name, declared) or "") for name in options.hashed}
        corrections = corrections.with_workbook(options.corrected, suspense.held, target.kept, habits, hashed)
    suspense.review(corrections)
    capture, protection, staged, events = _read(planner, target, position, suspense)
    remembered = shown = Habits(capture.last.date_order, capture.last.decimal) if capture.last else Habits()
    if protection.secret:
        staged, shown = hash_columns(staged, protection.hashed, capture.declared, remembered, protection.secret)
        texts = {name: types.TEXT for name in protection.hashed if name in staged.names}
        capture = replace(capture, declared=capture.declared | texts)
    parts = {name: name for name in capture.key} | {EFFECTIVE: capture.roles.get("effective", "")}
    suspense.hidden = [part for part, name in parts.items() if name and name in protection.sensitive]
    suspense.review(corrections, starts_over=capture.has_new_rules and not verification)
    window, last, extra = capture.window, capture.last, EVENT_COLUMNS if events else ()

    untyped = [
        n for n in (last.untyped if last else ()) if n in target.columns and target.columns[n].type == types.TEXT
    ]
    if planner.intent.has_members:  # facts may have filled its key
        untyped = [name for name in untyped if name not in capture.key or not target.has_values(name)]
    stored = _goals(staged, planner.intent, last) | {n: c.type for n, c in target.kept.items() if n not in untyped}
    mended = corrections.apply(staged, target.kept, habits)
    keys = planner.intent.keys
    typed_keys = capture.key if keys is None else [found for name in keys if (found := find(name, mended.names))]
    typed = convert(
        mended,
        declared=capture.declared,
        stored=stored | {column.name: column.type for column in extra},
        key=typed_keys,
        remembered=remembered,
    )

    def in_window(typed: Typed) -> Batch:
        by_name = {column.name: column for column in typed.columns}
        key = tuple(by_name[name] for name in capture.key)
        rows = hold_misfits(workspace, typed, protection.hashed, typed_keys)
        rows = window.select(workspace, rows, by_name.get(capture.cursor or ""), source.label)
        if only:
            is_wanted = sa.exists().where(same(only.select.subquery(), rows, key)) & ~rows.c[BAD_KEY]
            rows = workspace.keep(sa.select(rows).where(is_wanted))
        dating = [SEQUENCE] if events else []
        if effective := by_name.get(capture.roles.get("effective", "")):
            rows = workspace.view(sa.select(rows, rows.c[effective.name].label(EFFECTIVE)))
            dating = [Column(EFFECTIVE, effective.type)]
        columns = tuple(column for column in typed.columns if column not in extra)
        return Batch(workspace, rows, columns, key, (*key, *dating), extra)

    def is_read_again(held: dict[str, Any]) -> bool:
        """Whether a held row would be in this batch if its source still had it."""
        if only or (held["rejected_by"] and window.mode != "full"):
            return False
        if (answer := planner.reads_again(held)) is not None:
            return answer
        if window.mode == "interval":
            return capture.is_complete and window.covers(point_of(held))
        return capture.is_complete or options.full

    def is_beyond(held: dict[str, Any]) -> bool:
        """A snapshot says nothing of a row held from a later one, nor a live table of a dimension's past events."""
        if verification and options.capture and not events and planner.intent.has_history:
            return EVENT.name in json.loads(held["row_values"])
        return bool(
            window.instant and held["observed_at"] and window.instant < datetime.fromisoformat(held["observed_at"])
        )

    batch = in_window(typed)
    if not verification or verification.columns is None:
        given = batch.columns if planner.intent.is_partial else None
        suspense.carry(staged, batch.rows, batch.identity, is_read_again, is_beyond, window.instant, given)
    if not verification and (retried := suspense.to_retry(typed.columns)):
        typed = _with(workspace, typed, retried, capture)
        batch = in_window(typed)
    by_name = {column.name: column for column in batch.columns}
    rows = suspense.dated(batch.rows, window.instant) if window.instant else batch.rows
    rows = flag_deletes(workspace, rows, by_name.get(capture.roles.get("deleted", "")), source.label)
    rows, more = planner.mark(refuse_misfits(workspace, rows, batch.columns, batch.key, target), batch.columns, capture)
    rows = hold_moves_whole(workspace, rows) if events else rows
    rows = sort_out(workspace, rows, typed.columns, batch.key, [SEQUENCE.name] if events else more)
    cursor = by_name.get(capture.cursor or "")
    batch, is_narrow = replace(batch, rows=rows), verification and verification.columns is not None
    checks: tuple[ScreenResult, ...] = ()
    is_whole = window.mode == "full" and source.is_whole and not (events or only or is_narrow)
    if (options.screens or options.codes) and not is_narrow:
        context = Context(ledger.session, entry.table_name, entry.started_at, is_whole, entry.load_id or None)
        replaced = {name.casefold() for name in options.codes}
        written = as_written(
            mended, (n for screen in options.screens for n in screen.columns if n.casefold() not in replaced)
        )
        batch, checks = screen_batch(batch, options, context, suspense.written(mended, written) if written else None)
    batch = stamp(suspense.after_last_tries(suspense.keep_out(staged, batch)), entry.load_id)
    judged = (corrections, mended, checks, is_whole, protection.sensitive)
    return Intake(capture, staged, batch, cursor, _agreed(typed.habits, shown), untyped, events, *judged)


def _agreed(clear: Habits, hashed: Habits) -> Habits:
    """What the clear and the hashed columns showed, where they do not differ."""

    def one(first: Any, second: Any) -> Any:
        return None if first and second and first != second else first or second

    return Habits(one(clear.date_order, hashed.date_order), one(clear.decimal, hashed.decimal))


def _goals(staged: Staged, intent: Intent, last: Memory | None) -> dict[str, Type]:
    """The types of the columns for which neither the source nor the table has one."""
    known = {name: types.parse_type(type) for name, type in last.unstored.items()} if last else {}
    known |= {found: types.TEXT for name in intent.texts if (found := find(name, staged.names))}
    return {c.name: known[c.name] for c in staged.raw.columns if c.type == types.UNKNOWN and c.name in known}


def reads_events(source: Table, verification: Verification | None) -> bool:
    """A verification reads the live table instead, if there is one."""
    return isinstance(source, Feed) and not (verification and isinstance(source, TableFeed))


def _read(
    planner: Planner, target: Target, position: Position | None, suspense: Suspense
) -> tuple[Capture, Protection, Staged, Events | None]:
    workspace, source, options, verification = planner.workspace, planner.source, planner.options, planner.verification
    source = source.expecting(suspense.event_columns) if isinstance(source, Feed) else source
    with source.open(workspace, in_place=isinstance(source, File)) as reading:
        now = planner.turn.entry.started_at
        capture = settle(source, reading, target, position, suspense.points, options, planner.intent, verification, now)
        capture = planner.settle(capture, target)
        protection = protect(planner, target, capture, reading, suspense.columns)
        if protection.secret and workspace.is_remote:  # before any clear value is copied to the warehouse
            raise NotPortableError("the secret of hashed= must not be sent to it")
        if not isinstance(source, Feed) or not reads_events(source, verification):
            cursor = next((c for c in reading.columns if capture.names.get(c.name, "") == capture.cursor), None)
            keys = verification.keys if verification and not set(protection.hashed) & set(capture.key) else None
            wanted = keys or capture.window.range(cursor)  # the source cannot find its rows by their hashes
            return capture, protection, reading.stage(capture.names, wanted), None

        last = capture.last if capture.continues and not options.full else None
        bookmark = last.bookmark if last and (target.rows or not last.rows) else None
        key = [own for own, name in capture.names.items() if name in capture.key]
        reader = f"{target.session.address.place} {target.name}"
        events = source.read(workspace, reading, Request(key, bookmark, reader, not options.dry_run))
    staged = events.staged.only(capture.names | {column.name: column.name for column in EVENT_COLUMNS})
    if events.is_whole:
        return replace(capture, window=Window("full"), absent="delete", is_complete=True), protection, staged, events
    return replace(capture, window=Window("incremental"), absent="keep", is_complete=False), protection, staged, events


def _with(workspace: Workspace, fresh: Typed, retried: Staged, capture: Capture) -> Typed:
    """The fresh rows and the held ones together, under types that hold both."""
    stored = {column.name: column.type for column in fresh.columns}
    again = convert(retried, declared=capture.declared, stored=stored, key=capture.key)
    selects = [
        sa.select(
            *(cast(rows.c[c.name], c.type).label(c.name) for c in again.columns),
            *(rows.c[name] for name in (NUMBER, LINE, REASON, BAD_KEY, UNSPLIT, ZEROED)),
        )
        for rows in (fresh.rows, workspace.sent(again.rows))
    ]
    return replace(fresh, rows=workspace.view(sa.union_all(*selects)), columns=again.columns, misfits={})
