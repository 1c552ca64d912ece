"""The first half of the write path: stage, conform and screen, from a source to a batch whose rows have their fates."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import sqlalchemy as sa

from dwtools.capture.feed import EVENT_COLUMNS, SEQUENCE
from dwtools.core import types
from dwtools.core.names import find, unlisted
from dwtools.core.types import Column, Type
from dwtools.dialects import Expression, Workspace, cast, same
from dwtools.dialects.stand_in import StandIn
from dwtools.hashing.keyed import hold_misfits
from dwtools.ledger.loads import next_load_id, recent_loads
from dwtools.ledger.positions import LoadState, Position
from dwtools.loading.auditing import stamp
from dwtools.loading.batch import EFFECTIVE, Batch, flag_deletes, refuse_misfits, sort_out
from dwtools.loading.cdc.events import hold_moves_whole
from dwtools.loading.conformed import Conformed
from dwtools.loading.extract_plan import Capabilities, ExtractPlan
from dwtools.loading.planner import Planner
from dwtools.loading.repeats import digest_of, without_holding_stored
from dwtools.loading.steps.screen import ScreenResult, screen_batch
from dwtools.loading.steps.stage import Staging, stage
from dwtools.loading.suspense.carrying import Suspense, is_event, is_in_interval
from dwtools.loading.suspense.corrections import Corrections
from dwtools.loading.target import Target
from dwtools.loading.turning import turned_columns
from dwtools.quality.running import Context
from dwtools.quality.subject import as_written
from dwtools.tables.conversion.rows import Typed, convert
from dwtools.tables.conversion.text import Habits
from dwtools.tables.sensitive import naming
from dwtools.tables.staged import BAD_KEY, LINE, NUMBER, REASON, UNSPLIT, ZEROED, Staged


def take_in(planner: Planner, target: Target, position: Position | None, suspense: Suspense) -> Conformed:
    options, verification = planner.options, planner.verification
    habits = Habits(position.state.date_order, position.state.decimal) if position else Habits()
    with unlisted(isinstance(target.session, StandIn)), naming([planner.source], (*options.sensitive, *options.hashed)):
        corrections = _corrections(planner, target, suspense, habits)
        suspense.review(corrections)  # a rejected row that is newly corrected must be read again
        staging = stage(planner, target, position, suspense)
        extract, staged = staging.extract, staging.staged
        suspense.review(corrections, starts_over=extract.has_new_rules and not verification)
        if not verification:
            suspense.give_up(planner.gives_up)

        steps = _Steps(planner, target, suspense, staging)
        mended, untyped = corrections.apply(staged, target.kept, habits), steps.untyped()
        batch, shown = steps.conform(mended, untyped)
        cursor = next((column for column in batch.columns if column.name == extract.cursor), None)
        batch, checks = steps.screen(steps.sort(batch), mended)
        batch = suspense.keep_out(staged, batch)
        if options.dry_run:
            batch = suspense.as_last_refused(staged, batch)
        was_held = suspense.came_again(staged) if steps.is_read_again else None
        if was_held is not None and options.repeats == "new":
            batch = without_holding_stored(batch, target, was_held, turned_columns(extract, batch, target))
        suspense.keep_uncorrected(staged, batch)
        batch = stamp(suspense.after_last_tries(batch), planner.turn.entry.load_id)
        return Conformed(
            extract=extract,
            staged=staged,
            batch=batch,
            cursor=cursor,
            habits=_agreed(shown, staging.hashed_habits),
            untyped=untyped,
            events=staging.events,
            corrections=corrections,
            mended=mended,
            checks=checks,
            is_whole=steps.is_whole,
            sensitive=staging.protection.sensitive,
            digest=None if verification else steps.digest,
            was_held=was_held,
            corrected_retries=suspense.corrected_retries(),
            holds_past_rows=suspense.has_past_rows,
        )


def _corrections(planner: Planner, target: Target, suspense: Suspense, habits: Habits) -> Corrections:
    options = planner.options
    known = Corrections.read(planner.workspace, planner.turn.ledger, planner.turn.entry.table_name)
    if not options.corrected or planner.verification:
        return known
    declared = {**planner.source.types, **options.types}
    hashed = {name: declared.get(find(name, declared) or "") for name in options.hashed}
    return known.with_workbook(options.corrected, suspense.stored, suspense.columns, target.kept, habits, hashed)


@dataclass
class _Steps:
    planner: Planner
    target: Target
    suspense: Suspense
    staging: Staging

    def __post_init__(self) -> None:
        self.workspace, self.extract, self.events = self.planner.workspace, self.staging.extract, self.staging.events
        verification, self.window = self.planner.verification, self.extract.window
        self.only = verification.keys if verification else None
        self.is_narrow = verification is not None and verification.columns is not None
        is_partial = self.events or self.only or self.is_narrow
        self.is_whole = self.window.mode == "full" and self.planner.source.is_whole and not is_partial

    @cached_property
    def digest(self) -> str | None:
        return digest_of(self.staging.staged) if self.extract.may_repeat and not self.is_narrow else None

    @property
    def is_read_again(self) -> bool:
        """Whether these are the rows of an earlier delivery, which only their digest tells from others like them."""
        last = self.extract.last
        if not last or self.extract.is_complete or self.planner.options.full or self.staging.staged.is_arrival:
            return False
        return self.digest in last.batches

    def untyped(self) -> list[str]:
        target, extract = self.target, self.extract
        names = extract.last.untyped if extract.last else ()
        names = [name for name in names if name in target.columns and target.columns[name].type == types.TEXT]
        if self.planner.capabilities.has_members:  # facts may have filled its key
            return [name for name in names if name not in extract.key or not target.has_values(name)]
        return names

    def conform(self, mended: Staged, untyped: list[str]) -> tuple[Batch, Habits]:
        """The typed rows of the window, with the held ones that are tried again, and the habits that they showed."""
        extract, capabilities, suspense = self.extract, self.planner.capabilities, self.suspense
        stored = _goals(self.staging.staged, capabilities, extract.last)
        stored |= {name: column.type for name, column in self.target.kept.items() if name not in untyped}
        stored |= {column.name: column.type for column in EVENT_COLUMNS if self.events}
        key = (
            extract.key
            if capabilities.keys is None
            else [own for name in capabilities.keys if (own := find(name, mended.names))]
        )
        typed = convert(mended, declared=extract.declared, stored=stored, key=key, remembered=extract.habits)
        batch = self._in_window(typed, key)
        suspense.is_dated = capabilities.instant is not None and capabilities.reads_all
        if suspense.held and self.planner.options.repeats == "new":
            suspense.delivery = self._delivery()
        if not self.is_narrow:
            suspense.carry(
                self.staging.staged,
                batch.rows,
                batch.identity,
                self._is_read_again,
                self._is_beyond,
                self.window.instant,
                parts=batch.columns if capabilities.is_partial else None,
                lets_go=self.planner.options.full,
            )
        if not self.planner.verification and (retried := suspense.to_retry(typed.columns)):
            batch = self._in_window(_with(self.workspace, typed, retried, extract), key)
        return batch, typed.habits

    def _delivery(self) -> int | None:
        """Return the id of the load that brings these rows, or that first brought them if they are read again."""
        ledger = self.planner.turn.ledger
        entry = self.planner.turn.entry
        staged = self.staging.staged
        if staged.is_arrival and self.planner.verification:
            return recent_loads(ledger, entry.table_name, next_load_id(ledger), 1)[0].load_id
        if not staged.is_arrival and self.planner.options.full:
            return None
        if self.is_read_again and self.extract.last and self.digest:
            return self.extract.last.deliveries.get(self.digest, 0)  # a position of format 1 does not say which
        return entry.load_id or next_load_id(ledger)  # a dry run has no id

    def _in_window(self, typed: Typed, typed_as_keys: list[str]) -> Batch:
        workspace, extract, by_name = self.workspace, self.extract, {column.name: column for column in typed.columns}
        key = tuple(by_name[name] for name in extract.key)
        rows = hold_misfits(workspace, typed, self.staging.protection.hashed, typed_as_keys)
        rows = self.window.select(workspace, rows, by_name.get(extract.cursor or ""), self.planner.source.label)
        if self.only:
            is_wanted = sa.exists().where(same(self.only.select.subquery(), rows, key)) & ~rows.c[BAD_KEY]
            rows = workspace.keep(sa.select(rows).where(is_wanted))
        dating, extra = ([SEQUENCE], EVENT_COLUMNS) if self.events else ([], ())
        if effective := by_name.get(extract.roles.get("effective", "")):
            rows = workspace.view(sa.select(rows, rows.c[effective.name].label(EFFECTIVE)))
            dating = [Column(EFFECTIVE, effective.type)]
        columns = tuple(column for column in typed.columns if column not in extra)
        return Batch(workspace, rows, columns, key, (*key, *dating), extra)

    def _is_read_again(self, held: sa.FromClause) -> Expression:
        """Whether a held row would be in this batch if its source still had it."""
        if self.only:
            return sa.false()
        is_read = self.planner.reads_again(held)
        if is_read is None:
            is_read = self._is_usually_read_again(held)
        if self.window.mode == "full":
            return is_read
        return is_read & held.c.rejected_by.is_(None)

    def _is_usually_read_again(self, held: sa.FromClause) -> Expression:
        options = self.planner.options
        if options.full and self.window.mode != "interval":
            return sa.true()
        if not self.extract.is_complete:
            return sa.false()
        is_read = is_in_interval(held, self.window) if self.window.mode == "interval" else sa.true()
        if options.missing == "keep" and self.extract.absent == "keep":
            # The table is to keep what its source drops. Only a row without a key may have been corrected unseen.
            return is_read & held.c.row_key.is_(None)
        return is_read

    def _is_beyond(self, held: sa.FromClause) -> Expression:
        """A snapshot says nothing of a row held from a later one, nor a live table of a dimension's past events.

        Nor does a delivery of new rows say anything of those that others brought, however alike they are.
        """
        planner = self.planner
        if planner.verification and planner.options.capture and not self.events and planner.capabilities.has_history:
            return is_event(held)
        if (delivery := self.suspense.delivery) is not None:
            known = self.extract.last.deliveries.values() if self.extract.last else ()
            later = [other for other in known if other > delivery]
            return (held.c.load_id < delivery) | held.c.load_id.in_(later)
        if self.window.instant is None:
            return sa.false()
        return held.c.observed_at.is_not(None) & (cast(held.c.observed_at, types.TIMESTAMP) > self.window.instant)

    def sort(self, batch: Batch) -> Batch:
        """Mark the rows that ask for a delete, those that cannot be stored, and the copies of a key."""
        workspace, extract, instant = self.workspace, self.extract, self.window.instant
        flag = next((column for column in batch.columns if column.name == extract.roles.get("deleted")), None)
        rows = self.suspense.dated(batch.rows, instant) if instant else batch.rows
        rows = flag_deletes(workspace, rows, flag, self.planner.source.label)
        rows = refuse_misfits(workspace, rows, batch.columns, batch.key, self.target)
        rows, more = self.planner.mark(rows, batch.columns, extract)
        if self.events:
            rows, more = hold_moves_whole(workspace, rows), [SEQUENCE.name]
        return replace(batch, rows=sort_out(workspace, rows, (*batch.columns, *batch.extra), batch.key, more))

    def screen(self, batch: Batch, mended: Staged) -> tuple[Batch, tuple[ScreenResult, ...]]:
        options, ledger, entry = self.planner.options, self.planner.turn.ledger, self.planner.turn.entry
        if self.is_narrow or not (options.screens or options.codes):
            return batch, ()
        context = Context(ledger.session, entry.table_name, entry.started_at, self.is_whole, entry.load_id or None)
        replaced = {name.casefold() for name in options.codes}
        written = as_written(mended, (n for s in options.screens for n in s.columns if n.casefold() not in replaced))
        return screen_batch(batch, options, context, self.suspense.written(mended, written) if written else None)


def _agreed(clear: Habits, hashed: Habits) -> Habits:
    """What the clear and the hashed columns showed, where they do not differ."""

    def one(first: Any, second: Any) -> Any:
        return None if first and second and first != second else first or second

    return Habits(one(clear.date_order, hashed.date_order), one(clear.decimal, hashed.decimal))


def _goals(staged: Staged, capabilities: Capabilities, last: LoadState | None) -> dict[str, Type]:
    """The types of the columns for which neither the source nor the table has one."""
    known = {name: types.parse_type(type) for name, type in last.unstored.items()} if last else {}
    known |= {found: types.TEXT for name in capabilities.texts if (found := find(name, staged.names))}
    return {c.name: known[c.name] for c in staged.raw.columns if c.type == types.UNKNOWN and c.name in known}


def _with(workspace: Workspace, fresh: Typed, retried: Staged, extract: ExtractPlan) -> Typed:
    """The fresh rows and the held ones together, under types that hold both."""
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
