"""The end of the write path: one transaction that holds a load's rows, its watermark and its record."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import sqlalchemy as sa

from dwtools.capture.feed import Feed
from dwtools.core import types
from dwtools.core.errors import DataError, EngineError
from dwtools.core.names import AUDIT_KEY
from dwtools.core.notes import Note
from dwtools.core.task import task
from dwtools.dialects import Rows, cast
from dwtools.dialects.constraints import enforcing_foreign_keys
from dwtools.dialects.values import to_text
from dwtools.ledger.book import now
from dwtools.ledger.loads import LoadEntry, end_load
from dwtools.ledger.positions import LoadState, Position, move_position
from dwtools.ledger.schema import AUDITS, CORRECTIONS, COUNTS, EVENTS
from dwtools.loading import row_hashes, schema_evolution
from dwtools.loading.auditing import Audit, is_stamped
from dwtools.loading.changeset import Change, apply, is_users
from dwtools.loading.merge import AUDIT
from dwtools.loading.planner import Planner
from dwtools.loading.repeats import remembered
from dwtools.loading.result import LoadResult
from dwtools.loading.stale_groups import watch
from dwtools.loading.steps.constraints import commit_giving_way, hold_refused_again
from dwtools.loading.steps.guards import Trial
from dwtools.loading.steps.report import result_of
from dwtools.loading.turning import turned_columns

_BULK_ROWS = 10_000


class Pass(Trial):
    """One trip along the write path. No row is written until `commit`."""

    def __init__(self, planner: Planner) -> None:
        super().__init__(planner)
        is_repair = self.verification is not None and self.verification.columns is None and not self.options.dry_run
        if is_repair and self.suspense.has_refused:
            hold_refused_again(self)

    @cached_property
    def result(self) -> LoadResult:
        return result_of(self)

    def commit(self, more: Sequence[Change] | Callable[[], Sequence[Change]] = (), **recorded: Any) -> None:
        """Alter the table, then commit its rows, `more` changes, the position and the entry, with `recorded` in it.

        If the engine refuses some rows, they are held and the rest are planned again. So changes that follow from the
        plan must be given as a function.
        """
        commit_giving_way(self, lambda steps: self._commit(steps, more() if callable(more) else more, recorded))

    def _commit(self, steps: Sequence[Change], more: Sequence[Change], recorded: dict[str, Any]) -> None:
        """`steps` are the planned changes, in the order of applying."""
        target, session, turn, result = self.target, self.target.session, self.turn, self.result
        memory, load_id = self._memory(), turn.entry.load_id
        changes = [*self._stamp_adopted(), *self.held_changes, *more]
        audit = Audit(turn.ledger, turn.entry, self.batch, self.conformed.checks)
        changes += audit.events(is_stamped(self.batch.rows, self.planned))
        outcomes = audit.outcomes(self.planned, self.extract, not self.verification or bool(self._stamp_adopted()))
        if memory.hashes:
            hashed = set(memory.hashes["columns"])
            own = [
                c
                for c in self.planned.changes
                if c.table == target.name
                and (c.action == "delete" or hashed <= {column.name for column in c.rows.columns})
            ]
            changes += row_hashes.following(own, memory.hashes["columns"])
        if self.zero_dates:
            changes.append(Change("insert", EVENTS.name, self.zero_dates))
        turn.entry = replace(turn.entry, planned_at=now())
        for table in self.planner.ledger_tables:
            turn.ledger.provide(table)
        needs = list(zip(self.planned.needs, self.alterations, strict=True))
        for need, alterations in needs:
            if need.table.columns:
                schema_evolution.alter(need, alterations)
        watches = watch(self.workspace, turn, [*self.planned.changes, *changes])
        tables = {change.table for change in steps if is_users(change.table)}
        with enforcing_foreign_keys(session, tables), session.transaction():
            for need, alterations in needs:
                if not need.table.columns:
                    schema_evolution.create(need, alterations)
            apply(session, [*steps, *changes])
            for watched in watches:
                watched.record()
            if not (staged := self.conformed.staged).is_unchanged():
                raise DataError(f"{target.name} was not changed: {staged.label} changed while it was read. Run again.")
            self.planner.record(self.planned)
            audit.record_checks()
            for outcome in outcomes:
                turn.ledger.insert(AUDITS, **outcome)
            for correction in self.conformed.corrections.new.values():
                turn.ledger.insert(CORRECTIONS, **correction, load_id=load_id)
            after = Position(load_id, to_text(result.watermark), self.extract.owner, memory)
            move_position(turn.ledger, self.name, self.position, after)
            entry = replace(self._entry(), **recorded)
            end_load(turn.ledger, entry)
        turn.entry, turn.held = entry, result.first_held
        with suppress(EngineError):  # the load stands whatever happens now, and the next one tries again
            if isinstance(feed := self.planner.source, Feed) and self.conformed.events:
                feed.confirm(self.conformed.events.bookmark)
        with suppress(EngineError):
            for need, alterations in needs:
                if not need.table.columns:
                    schema_evolution.index(need, alterations)
            if result.inserted + result.updated + result.deleted > max(_BULK_ROWS, target.rows // 10):
                session.analyze(target.name)

    def _stamp_adopted(self) -> list[Change]:
        if self.extract.last or not self.target.rows:
            return []
        stamp = Rows(self.workspace, sa.select(cast(self.turn.entry.load_id, AUDIT.type).label(AUDIT_KEY)), (AUDIT,))
        return [Change("update", self.target.name, stamp, only_null=(AUDIT_KEY,))]

    def _memory(self) -> LoadState:
        extract, last = self.extract, self.extract.last
        read = {column.name: column.type for column in self.batch.columns}
        untyped = [n for n in read if read[n] == types.UNKNOWN] + [n for n in self.conformed.untyped if n not in read]
        kept = {column.name for need in self.planned.needs for column in need.columns} if self.planned.made else read
        hashes = last.hashes if last and self.target.rows else None
        if hashes and (
            not set(hashes["columns"]) <= read.keys()
            or any(a.column.type == types.TEXT for a in self.target_alterations)
        ):
            hashes = None  # to be rebuilt
        read_at = (self.planner.source.instant or self.turn.entry.started_at).isoformat()
        earlier = last.batches if last and (self.target.rows or self.suspense.held) else []
        batches = remembered(earlier, self.conformed.digest)
        deliveries = dict(last.deliveries) if last else {}
        if self.conformed.digest and self.conformed.digest not in earlier:
            deliveries[self.conformed.digest] = self.turn.entry.load_id
        memory = LoadState(
            self.source_types,
            untyped,
            extract.options,
            read_at,
            self.result.rows - self.planned.spared,  # a count that differs has the next load compare every row
            date_order=self.conformed.habits.date_order,
            decimal=self.conformed.habits.decimal,
            hashes=hashes,
            planner_state=self.planner.memory,
            filled=self.source_columns.filled,
            vanished=self.source_columns.vanished,
            unmissed=self.source_columns.unmissed,
            batches=batches,
            deliveries={digest: deliveries[digest] for digest in batches if digest in deliveries},
            turned={} if self.replaces_all else turned_columns(extract, self.conformed.batch, self.target),
            unstored={name: str(type) for name, type in read.items() if name not in kept and type != types.UNKNOWN},
        )
        if events := self.conformed.events:
            is_ordered = isinstance(feed := self.planner.source, Feed) and feed.is_ordered
            known = [] if is_ordered and not self.result.held else sorted({*extract.truncations, *events.truncations})
            memory = replace(memory, bookmark=events.bookmark, truncations=[(n, time.isoformat()) for n, time in known])
        elif last and extract.continues:
            memory = replace(memory, bookmark=last.bookmark, truncations=last.truncations)
        if last and (self.verification or extract.window.mode == "interval"):
            # The next ordinary load must still see what has changed.
            rows = memory.rows if self.verification else last.rows + self.planned.growth(self.target.name)
            return replace(memory, columns=last.columns, options=last.options, read_at=last.read_at, rows=rows)
        return memory

    def _entry(self) -> LoadEntry:
        result = self.result
        unchecked = {
            "incremental": "Changes that made no event."
            if self.conformed.events
            else "Deletes at the source, and changes that did not move the cursor."
            if self.extract.cursor
            else "Edits that no load made.",
            "interval": "Rows outside the interval, and deletes at the source.",
            "full": "Rows that the source lacks, which are kept." if self.extract.absent == "keep" else None,
        }
        return replace(
            self.turn.entry,
            status="loaded",
            load_mode="initial" if result.mode != "interval" and self.extract.last is None else result.mode,
            ended_at=now(),
            **{f"rows_{count}": getattr(result, count) for count in COUNTS},
            target_rows=result.rows,
            watermark=to_text(result.shown_watermark),
            notes=(*(Note(str(change)) for change in result.schema_changes), *result.notes),
            unchecked=" ".join(filter(None, [unchecked[result.mode], *task().unchecked])) or None,
        )
