"""The second half of the write path: from a batch to one transaction that holds its rows, watermark and record."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from dwtools.capture.feed import Feed, TableFeed
from dwtools.capture.points import from_point
from dwtools.capture.window import advance
from dwtools.core import types
from dwtools.core.errors import DataError, EngineError, HaltError
from dwtools.core.names import AUDIT_KEY, plural
from dwtools.dialects import Rows, cast
from dwtools.dialects.values import to_text
from dwtools.ledger.book import now
from dwtools.ledger.loads import LoadEntry, Position, end_load, move_position, read_position
from dwtools.ledger.schema import AUDITS, CORRECTIONS, COUNTS, EVENTS
from dwtools.loading import row_hashes, schema
from dwtools.loading.auditing import Audit, is_stamped
from dwtools.loading.batch import FAILED, OUTCOME, REJECTED, Batch
from dwtools.loading.capturing import Memory
from dwtools.loading.changes import Change, ChangeSet, apply, guard
from dwtools.loading.corrections import CORRECTED
from dwtools.loading.counting import Counts, count_fates
from dwtools.loading.held import SHOWN_HELD, HeldRow
from dwtools.loading.intake import take_in
from dwtools.loading.mirror import AUDIT
from dwtools.loading.planner import Planner
from dwtools.loading.result import LoadResult
from dwtools.loading.screening import Check
from dwtools.loading.suspense import Suspense
from dwtools.loading.target import Target
from dwtools.tables import Snapshot
from dwtools.tables.frame import Frame
from dwtools.tables.staged import BAD_KEY, LINE, NUMBER

_BULK_ROWS = 10_000
_SUSPENSE = {"source_name": pa.string(), "line": pa.int64()} | dict.fromkeys(
    ("row_key", "reason", "row_values"), pa.string()
)


class Pass:
    """One trip along the write path. Making it reads the source. Nothing is written until `commit`."""

    def __init__(self, planner: Planner) -> None:
        self.planner, self.workspace, self.turn = planner, planner.workspace, planner.turn
        self.options, self.verification = planner.options, planner.verification
        self.target, self.name = planner.target(), self.turn.entry.table_name
        self.position = read_position(self.turn.ledger, self.name)
        self.suspense = Suspense(self.workspace, self.turn.ledger, self.turn.entry)
        self.intake = take_in(planner, self.target, self.position, self.suspense)
        self.capture = self.intake.capture

    # Planning

    @cached_property
    def unsure(self) -> bool:
        """Whether a stored row that seems absent may be one of those held. Without a key, any may be."""
        batch = self.intake.batch
        unread = batch.is_suspended & batch.rows.c[BAD_KEY] if batch.key else batch.is_suspended
        is_given_up = batch.rows.c.get(REJECTED, sa.false())
        return self.capture.absent != "keep" and self.workspace.any(batch.rows, unread, ~is_given_up)

    def plan(self, batch: Batch, target: Target) -> ChangeSet:
        return self.planner.plan(self.intake, batch, target, self.capture.absent == "delete" and not self.unsure)

    @cached_property
    def planned(self) -> ChangeSet:
        return self.plan(self.intake.batch, self.target)

    @property
    def batch(self) -> Batch:
        return self.planned.batch

    @cached_property
    def counts(self) -> Counts:
        return count_fates(self.planned)

    @cached_property
    def _alterations(self) -> list[list[schema.Alteration]]:
        return [schema.alterations(self.workspace, need, self.intake.untyped) for need in self.planned.needs]

    def guard(self) -> None:
        """Halt if a screen says so, or rather than remove rows without leave."""
        self._halt_for_screens()
        name, absent = self.target.name, self.planned.absent
        before, gained, lost = self.planned.members or (self.target.rows, self.counts.inserted, self.counts.deleted)
        if absent and self.capture.absent == "ask" and not self.unsure:
            raise HaltError(
                f"{name} was not changed: {self.intake.staged.label} lacks {absent:,} of its "
                f'{plural(before, "row")}. If the source is complete, set missing="delete" to delete them. '
                'If it holds only the news, set missing="keep".'
            )
        guard(name, before, gained, lost, self.options.max_delete)

    def _is_news(self, check: Check) -> bool:
        """A share of the few rows that are only read or tried again says nothing, and would halt every quiet night."""
        if self.intake.is_whole or not check.is_share or check.status != "failed":
            return True
        rows = self.batch.rows
        failed = sa.func.list_contains(sa.func.json_transform(rows.c[OUTCOME], '["VARCHAR"]'), check.screen)
        return self.workspace.any(rows, failed, rows.c[NUMBER] >= 0, is_stamped(rows, self.planned))

    def _halt_for_screens(self) -> None:
        """The failures are recorded all the same."""
        if not (halting := [check for check in self.intake.checks if check.halts and self._is_news(check)]):
            return
        audit, session = (
            Audit(self.turn.ledger, self.turn.entry, self.intake.batch, self.intake.checks),
            self.target.session,
        )
        if not self.options.dry_run:
            with session.transaction():
                apply(session, audit.events(sa.true()))
                audit.record_checks()
        said = " ".join(check.finding for check in halting)
        raise HaltError(f"{self.target.name} was not changed. {said} Correct the source, or the screen.")

    @cached_property
    def _held(self) -> sa.FromClause | None:
        return self.suspense.now_held(self.intake.staged, self.batch, self.target.kept, self._is_correction())

    def _is_correction(self) -> bool:
        """Whether a file is an earlier one again: mostly stored already, and new only on lines that were held."""
        lines = {row["line"] for row in self.suspense.held if row["source_name"] == self.intake.staged.label}
        if not lines or self.capture.is_complete or self.verification:
            return False
        good, workspace = self.batch.good, self.workspace
        is_fresh, is_new = good.c[NUMBER] >= 0, good.c[NUMBER].in_(sa.select(self.planned.touched.c[NUMBER]))
        changed = workspace.fetch(sa.select(good.c[LINE]).where(is_fresh, is_new).limit(len(lines) + 1))
        return (
            bool(changed)
            and {line for (line,) in changed} <= lines
            and workspace.count(good, is_fresh, ~is_new) >= len(lines)
        )

    @cached_property
    def _zero_dates(self) -> Rows | None:
        if not self.intake.staged.raw.zero_dates:
            return None
        events = self.suspense.zero_dates(self.batch, self.planned, self.turn.entry.load_id)
        return events if self.workspace.any(events.select.subquery()) else None

    @cached_property
    def result(self) -> LoadResult:
        capture, cursor, workspace, entry = self.capture, self.intake.cursor, self.workspace, self.turn.entry
        point, ahead = capture.watermark, 0
        if cursor and not (self.verification and capture.last):
            point, ahead = advance(workspace, self._as_read, capture.window, capture.watermark, entry.started_at)
        zeroed = workspace.count(self._zero_dates.select.subquery()) if self._zero_dates else 0
        notes = {
            "The source seems to lack {} that the table has. None was deleted, because a held row's key could not "
            "be read and it may be one of them.": self.planned.absent if self.unsure else 0,
            "Released {} from suspense without loading: the source now lacks them. They remain in "
            "dw_suspended.": self.suspense.dropped(self._held, self.batch),
            "Zero dates in {} were loaded as NULL. See dw_error_events.": zeroed,
            "Passed over {} of the corrected workbook: not held any more.": self.intake.corrections.unmatched,
            "Rejected, and so not in the table as the source has it: {}. See dw_suspended.": self.kept_out,
            "The cursor is over a day ahead in {}, which did not move the watermark.": ahead,
        }
        before, rows = capture.last.columns if capture.last else None, self.batch.rows
        changed = schema.report(self.target, self._alterations[0], self._source_types, before)
        loaded = LoadResult(
            table=self.name,
            source=entry.source_name,
            mode=capture.window.mode,
            watermark=from_point(point, cursor) if cursor and point is not None else None,
            **self.counts._asdict(),
            rows=self.target.rows + self.planned.growth(self.target.name),
            schema_changes=tuple(changed),
            notes=(
                *(note.format(plural(count, "row")) for note, count in notes.items() if count),
                *(self.intake.events.notes if self.intake.events else ()),
                *self.planned.notes,
                *self._abandoned_slot(),
            ),
            reprocessed=self.suspense.reprocessed(self.intake.staged, self.intake.batch),
            tagged=workspace.count(rows, rows.c[FAILED].is_not(None), is_stamped(rows, self.planned))
            if FAILED in rows.c
            else 0,
            screens=self.intake.checks,
            dry_run=self.options.dry_run,
            seconds=0.0,
            **self._held_rows(),
        )
        return self.planner.result(loaded, self.planned)

    @property
    def _as_read(self) -> sa.FromClause:
        """The good rows that are as their source has them. A corrected cursor value says nothing of the source."""
        good, raw = self.batch.good, self.intake.mended.raw.table
        if not self.intake.corrections.known:
            return good
        is_corrected = sa.exists().where(raw.c.rowid == good.c[NUMBER], raw.c.get(CORRECTED, sa.false()))
        return sa.select(good).where(good.c[NUMBER] >= 0, ~is_corrected).subquery()

    @cached_property
    def kept_out(self) -> int:
        """Rows that were rejected, by this load or before it."""
        return 0 if self._held is None else self.workspace.count(self._held, self._held.c.rejected_by.is_not(None))

    def _abandoned_slot(self) -> list[str]:
        if not self.position or self.position.description.get("capture") != "log" or self.options.capture == "log":
            return []
        return ["Its log slot is no longer read, and will fill the source's disk. Drop it: see dwtools status."]

    @property
    def _source_types(self) -> dict[str, str]:
        """A batch of events may show only some of its table's columns."""
        last = self.capture.last
        is_partial = last and self.intake.events and not isinstance(self.planner.source, TableFeed)
        return (last.columns if last and is_partial else {}) | self.capture.source_types

    def _held_rows(self) -> dict[str, Any]:
        label = f"rows held from {self.name}"
        if self._held is None:
            nothing = Frame(pa.schema(_SUSPENSE).empty_table(), label)
            return {"held": 0, "rejected": 0, "suspense": nothing, "first_held": ()}
        rejected_by = self._held.c.rejected_by
        waiting = sa.select(*(self._held.c[name] for name in _SUSPENSE)).where(rejected_by.is_(None))
        snapshot = Snapshot(self.workspace, waiting, label)
        return {
            "rejected": self.workspace.count(self._held, rejected_by == self.turn.entry.load_id),
            "held": snapshot.count(),
            "suspense": snapshot,
            "first_held": tuple(map(HeldRow.of, snapshot.head(SHOWN_HELD))),
        }

    # Applying and recording

    def commit(self, more: Sequence[Change] = (), **recorded: Any) -> None:
        """Alter the table, then commit its rows, `more` changes, the position and the entry, with `recorded` in it."""
        target, session, turn, result = self.target, self.target.session, self.turn, self.result
        memory, load_id = self._memory(), turn.entry.load_id
        changes = [*self.planned.changes, *self._stamp_adopted(), *self.suspense.changes(self._held), *more]
        audit = Audit(turn.ledger, turn.entry, self.batch, self.intake.checks)
        changes += audit.events(is_stamped(self.batch.rows, self.planned))
        outcomes = audit.outcomes(self.planned, self.capture, not self.verification or bool(self._stamp_adopted()))
        if memory.hashes:
            hashed = set(memory.hashes["columns"])
            own = [
                c
                for c in self.planned.changes
                if c.table == target.name
                and (c.action == "delete" or hashed <= {column.name for column in c.rows.columns})
            ]
            changes += row_hashes.following(own, memory.hashes["columns"])
        if self._zero_dates:
            changes.append(Change("insert", EVENTS.name, self._zero_dates))
        for table in self.planner.ledger_tables:
            if not turn.ledger.has(table):
                with session.lock("the ledger"):
                    turn.ledger.ensure(table)
        needs = list(zip(self.planned.needs, self._alterations, strict=True))
        for need, alterations in needs:
            if need.table.columns:
                schema.alter(need, alterations)
        with session.transaction():
            for need, alterations in needs:
                if not need.table.columns:
                    schema.create(need, alterations)
            apply(session, changes)
            if not (staged := self.intake.staged).is_unchanged():
                raise DataError(f"{target.name} was not changed: {staged.label} changed while it was read. Run again.")
            self.planner.record(self.planned)
            audit.record_checks()
            for outcome in outcomes:
                turn.ledger.insert(AUDITS, **outcome)
            for correction in self.intake.corrections.new.values():
                turn.ledger.insert(CORRECTIONS, **correction, load_id=load_id)
            after = Position(load_id, to_text(result.watermark), self.capture.description, asdict(memory))
            move_position(turn.ledger, self.name, self.position, after)
            entry = replace(self._entry(), **recorded)
            end_load(turn.ledger, entry)
        turn.entry, turn.held = entry, result.first_held
        with suppress(EngineError):  # the load stands whatever happens now, and the next one tries again
            if isinstance(feed := self.planner.source, Feed) and self.intake.events:
                feed.confirm(self.intake.events.bookmark)
        with suppress(EngineError):
            for need, alterations in needs:
                if not need.table.columns:
                    schema.index(need, alterations)
            if result.inserted + result.updated + result.deleted > max(_BULK_ROWS, target.rows // 10):
                session.analyze(target.name)

    def _stamp_adopted(self) -> list[Change]:
        if self.capture.last or not self.target.rows:
            return []
        stamp = Rows(self.workspace, sa.select(cast(self.turn.entry.load_id, AUDIT.type).label(AUDIT_KEY)), (AUDIT,))
        return [Change("update", self.target.name, stamp, only_null=(AUDIT_KEY,))]

    def _memory(self) -> Memory:
        capture, last = self.capture, self.capture.last
        read = {column.name: column.type for column in self.batch.columns}
        untyped = [n for n in read if read[n] == types.UNKNOWN] + [n for n in self.intake.untyped if n not in read]
        hashes = last.hashes if last and self.target.rows else None
        if hashes and (
            not set(hashes["columns"]) <= read.keys() or any(a.column.type == types.TEXT for a in self._alterations[0])
        ):
            hashes = None  # to be rebuilt
        read_at = self.turn.entry.started_at.isoformat()
        memory = Memory(
            self._source_types,
            untyped,
            capture.options,
            read_at,
            self.result.rows,
            **asdict(self.intake.habits),
            hashes=hashes,
        )
        if events := self.intake.events:
            is_ordered = isinstance(feed := self.planner.source, Feed) and feed.is_ordered
            known = [] if is_ordered and not self.result.held else sorted({*capture.truncations, *events.truncations})
            memory = replace(memory, bookmark=events.bookmark, truncations=[(n, time.isoformat()) for n, time in known])
        elif last and capture.continues:
            memory = replace(memory, bookmark=last.bookmark, truncations=last.truncations)
        if last and (self.verification or capture.window.mode == "interval"):
            # The next ordinary load must still see what has changed.
            rows = memory.rows if self.verification else last.rows + self.planned.growth(self.target.name)
            return replace(memory, columns=last.columns, options=last.options, read_at=last.read_at, rows=rows)
        return memory

    def _entry(self) -> LoadEntry:
        result = self.result
        unchecked = {
            "incremental": "Changes that made no event."
            if self.intake.events
            else "Deletes at the source, and changes that did not move the cursor.",
            "interval": "Rows outside the interval, and deletes at the source.",
            "full": "Rows that the source lacks, which are kept." if self.capture.absent == "keep" else None,
        }
        return replace(
            self.turn.entry,
            status="loaded",
            load_mode="initial" if result.mode != "interval" and self.capture.last is None else result.mode,
            ended_at=now(),
            **{f"rows_{count}": getattr(result, count) for count in COUNTS},
            target_rows=result.rows,
            watermark=to_text(result.watermark),
            message="\n".join(map(str, [*result.schema_changes, *result.notes])) or None,
            unchecked=unchecked[result.mode],
        )
