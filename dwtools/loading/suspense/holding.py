"""The rows that are held after a load, kept whole in the ledger."""

from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.capture.window import POINT
from dwtools.core import types
from dwtools.dialects import Expression, as_text, cast, key_of, same
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.loads import LoadEntry, loads_since
from dwtools.ledger.schema import EVENTS, SUSPENDED, VERIFY
from dwtools.loading.auditing import failure_events, masked_key
from dwtools.loading.batch import FAILED, OBSERVED, REFUSED, RETRIES, Batch, replacing
from dwtools.loading.changeset import Change
from dwtools.loading.suspense.retry import AS_OF, BY_CONSTRAINT, STANDING, Suspense, raw_values
from dwtools.loading.suspense.uncorrected import marked_as_past, was_past
from dwtools.tables.staged import BAD_KEY, LINE, NUMBER, REASON, RECORD, Staged


class Holding:
    """It joins the batch's own bad rows to those that the table's suspense carries on."""

    def __init__(self, suspense: Suspense, ledger: Ledger, entry: LoadEntry) -> None:
        self.suspense = suspense
        self.workspace = suspense.workspace
        self.ledger = ledger
        self.entry = entry
        self.table = entry.table_name

    def after(self, staged: Staged, batch: Batch, stored: Collection[str]) -> sa.FromClause | None:
        """The rows that are held after this load, in the ledger's form. None if there are none."""
        rows = batch.rows
        raw = staged.raw.table
        if self.suspense.carried is None and not batch.has_suspended:
            return None
        self.suspense.keep_uncorrected(staged, batch)
        uncorrected = self.suspense.uncorrected
        # The `stored` columns that the row did not carry are named too, so that a retry never empties them.
        read: dict[str, Expression] = dict.fromkeys(stored, sa.null())
        read |= {c.name: as_text(rows.c[c.name], c.type) for c in (*batch.columns, *batch.extra)}
        if self.suspense.is_dated:
            read[AS_OF] = sa.null()
        typed = (part for pair in read.items() for part in pair)
        twins = self.suspense.twins(staged)
        unsplit = staged.detail(REASON, types.TEXT).is_not(None)
        unreadable = sa.case((unsplit, func.coalesce(staged.detail(RECORD, types.TEXT), "")))
        screens = cast(rows.c.get(FAILED, sa.null()), types.TEXT)
        if REFUSED in rows.c:
            screens = sa.case((rows.c[REFUSED], BY_CONSTRAINT), else_=screens)
        values = {
            "source_name": sa.literal(staged.label),
            "line": rows.c[LINE],
            "row_key": sa.case((~rows.c[BAD_KEY], key_of(rows, batch.identity))),
            "cursor_value": cast(rows.c[POINT], types.TEXT),
            "observed_at": cast(rows.c.get(OBSERVED, sa.null()), types.TEXT),
            "reason": rows.c[REASON],
            "row_values": raw_values(staged),
            "typed_values": cast(func.json_object(*typed), types.TEXT),
            "unreadable": func.replace(unreadable, "\0", "\\0"),
            "screens": screens,
            "retries": cast(rows.c.get(RETRIES, sa.null()), types.INTEGER),
            "held_since": func.coalesce(twins.c.held_since, self.entry.load_id),
            "rejected_by": twins.c.rejected_by,
        }
        joined = rows.join(raw, raw.c.rowid == rows.c[NUMBER]).outerjoin(twins, same(twins, rows, [NUMBER]))
        if uncorrected:  # a row keeps its date, even if it has moved to another line or file
            continued = uncorrected.continued
            joined = joined.outerjoin(continued, continued.c.row_values == values["row_values"])
            values["observed_at"] = func.coalesce(continued.c.observed_at, values["observed_at"])
        select = sa.select(*(value.label(name) for name, value in values.items()))
        found = select.select_from(joined).where(batch.is_suspended).subquery("found")
        now = [_fingerprinted(found, is_dated=OBSERVED in rows.c)]
        if (carried := self.suspense.carried) is not None:
            if OBSERVED in rows.c:
                fresh = now[0].subquery()
                now = [_apart_from(fresh, carried, func.md5(fresh.c.observed_at))]
            elif self.suspense.delivery is not None:
                now = [_apart_from(now[0].subquery(), carried, sa.literal(str(self.suspense.delivery)))]
            settled: Expression = rows.c[NUMBER].is_not(None) & ~batch.is_suspended
            if uncorrected:
                settled &= rows.c[REASON].is_(None) | ~uncorrected.is_past(carried)
            # A row that was tried again is held for what is wrong with it now.
            is_retried = rows.c[NUMBER].is_not(None)
            tried = {name: sa.case((is_retried, values[name]), else_=carried.c[name]) for name in STANDING[:3]}
            kept = (tried.get(name, carried.c[name]).label(name) for name in (*values, "fingerprint"))
            again = carried.outerjoin(rows, rows.c[NUMBER] == -1 - carried.c.rowid)
            now.append(sa.select(*kept).select_from(again).where(~settled, carried.c.alive))
        both = sa.union_all(*now).subquery("held")
        is_spent = self._tries(both.c.held_since) >= both.c.retries
        rejected_by = func.coalesce(both.c.rejected_by, sa.case((is_spent, self.entry.load_id))).label("rejected_by")
        select = sa.select(*(column for column in both.c if column.name != "rejected_by"), rejected_by)
        held = self.workspace.keep(select.order_by(both.c.source_name, both.c.line, both.c.row_key))
        return held if self.workspace.any(held) else None

    def _tries(self, held_since: Expression) -> Expression:
        """How many later runs, or loads by hand, have tried a row since it was first held."""
        if not self.suspense.held:
            return sa.literal(0)
        held = self.suspense.rows
        limited = (
            sa.select(held.c.held_since).distinct().where(held.c.retries.is_not(None), held.c.rejected_by.is_(None))
        )
        starts = [start for (start,) in self.workspace.fetch(limited)]
        if not starts:
            return sa.literal(0)
        entries = [*loads_since(self.ledger, min(starts), table_name=self.table), self.entry]
        runs = {entry.load_id: entry.run_id or entry.load_id for entry in entries}
        tried = [e.load_id for e in entries if e.load_mode != VERIFY and (e.status == "loaded" or e is self.entry)]
        counts = {start: len({runs[id] for id in tried if id > start} - {runs.get(start)}) for start in starts}
        return sa.case(counts, value=held_since, else_=0)

    def changes(self, now: sa.FromClause | None, hidden: Sequence[str]) -> list[Change]:
        """The ledger's part of the change set: release what is held no longer, and hold what is new."""
        workspace = self.workspace
        load_id = self.entry.load_id
        changes = []
        if now is None and not self.suspense.held:
            return []
        before = self.suspense.stored
        ours = {"table_name": self.table, "load_id": load_id}

        def amend(rows: sa.FromClause, values: dict[str, Any], where: Expression) -> None:
            if workspace.any(rows, where):
                given = SUSPENDED.rows(
                    workspace, {"table_name": self.table, "fingerprint": rows.c.fingerprint} | values, where
                )
                changes.append(
                    Change("update", SUSPENDED.name, given, ("table_name", "fingerprint"), only_null=("released_by",))
                )

        kept = sa.false() if now is None else before.c.fingerprint.in_(sa.select(now.c.fingerprint))
        amend(before, {"released_by": load_id}, ~kept)
        if now is None:
            return changes
        is_new = now.c.fingerprint.not_in(sa.select(before.c.fingerprint))
        is_as_before = sa.exists().where(same(before, now, ["fingerprint", *STANDING]))
        amend(now, {name: now.c[name] for name in STANDING}, ~is_new & ~is_as_before)
        if uncorrected := self.suspense.uncorrected:
            amend(now, {"typed_values": marked_as_past(now)}, uncorrected.is_past(now) & ~was_past(now))
        new = ours | dict(now.c.items()) | {"load_id": self.suspense.delivery or load_id}
        changes.append(Change("insert", SUSPENDED.name, SUSPENDED.rows(workspace, new, is_new)))

        # A row that has only moved to another line is no news.
        is_news = ~sa.exists().where(same(before, now, ["row_values", "unreadable", "reason", "screens"]))
        key = masked_key(now.c.row_key, hidden)
        event = ours | {"line": now.c.line, "row_key": key, "message": now.c.reason}
        failed_screens = func.nullif(now.c.screens, BY_CONSTRAINT).is_not(None)
        for kind, where in (
            ("suspended", is_news & ~failed_screens),
            ("rejected", now.c.rejected_by == load_id),
        ):
            changes.append(Change("insert", EVENTS.name, EVENTS.rows(workspace, event | {"kind": kind}, where)))
        failing = sa.select(now.c.line, key, now.c.screens).where(is_news, failed_screens)
        return [*changes, failure_events(workspace, self.entry, failing)]


def _fingerprinted(found: sa.FromClause, is_dated: bool) -> sa.Select[Any]:
    """A row whose fingerprint is held already stays as it was stored, with the date of the snapshot that first had it.

    So the copies of a key get new ones together. Under different dates they would no longer contradict each other.
    """
    telling = (c for c in found.c if c.name not in ("typed_values", "observed_at", *STANDING[1:]))
    digest: Expression = func.md5(cast(func.json_array(*telling), types.TEXT))
    rows = found
    if is_dated:
        together = func.md5(func.array_to_string(func.list_sort(func.list(digest)), " ")).label("together")
        copies = sa.select(found.c.row_key, together).group_by(found.c.row_key).having(func.count() > 1).subquery()
        rows = found.outerjoin(copies, copies.c.row_key == found.c.row_key)
        digest = sa.case((copies.c.together.is_(None), digest), else_=func.md5(func.concat(digest, copies.c.together)))
    fingerprint = func.concat(digest, "-", func.row_number().over(partition_by=digest)).label("fingerprint")
    return sa.select(found, fingerprint).select_from(rows)


def _apart_from(fresh: sa.FromClause, carried: sa.FromClause, mark: Expression) -> sa.Select[Any]:
    """A row that is still held from another snapshot or delivery is held for each, and so needs another fingerprint."""
    is_taken = fresh.c.fingerprint.in_(sa.select(carried.c.fingerprint).where(carried.c.alive))
    marked = func.concat(fresh.c.fingerprint, "-", mark)
    return replacing(fresh, "fingerprint", sa.case((is_taken, marked), else_=fresh.c.fingerprint))
