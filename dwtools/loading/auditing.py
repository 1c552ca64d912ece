"""The record of a load's quality: the audit dimension, an error event for each failure, and each screen's result."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core import types
from dwtools.core.names import AUDIT_KEY
from dwtools.core.sensitive import MASK
from dwtools.core.stored_json import to_json
from dwtools.core.version import __version__
from dwtools.dialects import Condition, Expression, Rows, Workspace, as_map, cast, key_of
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.loads import LoadEntry
from dwtools.ledger.schema import AUDITS, EVENTS, SCREENINGS
from dwtools.ledger.screenings import SEVERITIES
from dwtools.loading.batch import FAILED, OUTCOME, STAMP, Batch
from dwtools.loading.changeset import Change, ChangeSet
from dwtools.loading.extract_plan import ExtractPlan
from dwtools.loading.screen_result import ScreenResult
from dwtools.tables.sensitive import sensitive_at
from dwtools.tables.staged import BAD_KEY, LINE, NUMBER, ZEROED

_OUTCOME_STEP = 10**9  # a load's clean rows have its id as their audit key, and each other outcome so much more


def stamp(batch: Batch, load_id: int) -> Batch:
    """Add OUTCOME, the list of the screens that a row failed, and STAMP, the audit key that goes with it."""
    workspace = batch.workspace
    rows = batch.rows
    if FAILED not in rows.c:
        return batch
    outcome = cast(func.to_json(func.map_keys(as_map(rows.c[FAILED]))), types.TEXT)
    distinct = sa.select(outcome.label(OUTCOME)).where(rows.c[FAILED].is_not(None)).distinct().subquery()
    key = load_id + cast(_OUTCOME_STEP, types.INTEGER) * func.row_number().over(order_by=distinct.c[OUTCOME])
    keys = workspace.keep(sa.select(distinct, key.label(STAMP)))
    select = sa.select(rows, keys.c[OUTCOME], func.coalesce(keys.c[STAMP], load_id).label(STAMP))
    return replace(batch, rows=workspace.view(select.select_from(rows.outerjoin(keys, keys.c[OUTCOME] == outcome))))


def stored_outcomes(workspace: Workspace, ledger: Ledger, table: str) -> sa.FromClause | None:
    """Return the audit key and OUTCOME of a table's earlier outcomes that were not clean, if it has any."""
    tagged = Condition(lambda rows: (rows.c.table_name == table) & rows.c.screens_failed.is_not(None), is_few=True)
    if not ledger.exists:
        return None
    audits = ledger.table(AUDITS)
    if not ledger.session.any(audits, tagged.test(audits)):
        return None
    raw = ledger.session.stored(workspace, AUDITS.name, AUDITS.pick(AUDIT_KEY, "screens_failed", "table_name"), tagged)
    return workspace.keep(sa.select(raw.table.c.v0.label(AUDIT_KEY), raw.table.c.v1.label(OUTCOME)))


def masked_key(key: Expression, parts: Iterable[str]) -> Expression:
    """Return a key that is given as JSON, with the mask in place of some of its parts."""
    if not (hidden := dict.fromkeys(parts, MASK)):
        return key
    return sa.case((key.is_not(None), cast(func.json_merge_patch(key, json.dumps(hidden)), types.TEXT)))


def failure_events(workspace: Workspace, entry: LoadEntry, failing: sa.Select[Any]) -> Change:
    """Return an error event for each row and screen. `failing` gives each row's line, its key and its FAILED."""
    line, key, failed = failing.subquery().c
    screen = func.unnest(func.map_keys(as_map(failed)))
    message = func.unnest(func.map_values(as_map(failed)))
    each = sa.select(line.label("line"), key.label("row_key"), screen.label("screen"), message.label("message"))
    values = {
        "load_id": entry.load_id,
        "table_name": entry.table_name,
        "kind": "screen",
        **dict(each.subquery().c.items()),
    }
    return Change("insert", EVENTS.name, EVENTS.rows(workspace, values))


def zero_date_events(entry: LoadEntry, planned: ChangeSet, hidden: Sequence[str]) -> Rows:
    """Return an error event for each row that is written with NULL in place of a zero date."""
    batch = planned.batch
    rows = planned.batch.good
    event = {
        "load_id": entry.load_id,
        "table_name": entry.table_name,
        "kind": "zero date",
        "row_key": masked_key(key_of(rows, batch.key), hidden),
        "message": func.concat("A zero date was loaded as NULL in ", rows.c[ZEROED], "."),
    }
    return EVENTS.rows(batch.workspace, event, rows.c[ZEROED].is_not(None) & rows.c[NUMBER].in_(planned.written))


@dataclass(frozen=True)
class Audit:
    """What the ledger is to record of one batch's screens."""

    ledger: Ledger
    entry: LoadEntry
    batch: Batch
    checks: Sequence[ScreenResult]

    def events(self, which: Expression) -> list[Change]:
        """Return the error events for the failures of `which` rows of the batch."""
        rows = self.batch.rows
        if FAILED not in rows.c:
            return []
        key: Expression = sa.case((~rows.c[BAD_KEY], key_of(rows, self.batch.key)))
        sensitive = sensitive_at(self.ledger.session)
        key = masked_key(key, (column.name for column in self.batch.key if column.name in sensitive))
        failing = sa.select(rows.c[LINE], key, rows.c[FAILED]).where(rows.c[FAILED].is_not(None), which)
        return [failure_events(self.batch.workspace, self.entry, failing)]

    def record_checks(self) -> None:
        """Write each screen's result, and an error event for one that could not run or that the whole batch failed."""
        ours = {"load_id": self.entry.load_id, "table_name": self.entry.table_name}
        for check in self.checks:
            facts = {
                name: getattr(check, name) for name in ("screen", "severity", "action", "status", "checked", "failed")
            }
            message = check.problem or check.message
            self.ledger.insert(SCREENINGS, **ours, **facts, message=message)
            if check.status == "could not run" or (check.status == "failed" and not check.is_per_row):
                self.ledger.insert(EVENTS, **ours, kind="screen", screen=check.screen, message=message)

    def outcomes(self, planned: ChangeSet, extract: ExtractPlan, is_load: bool) -> list[dict[str, Any]]:
        """Return the audit dimension's new rows: one for each outcome that a written row points to."""
        workspace = self.batch.workspace
        rows = self.batch.rows
        entry = self.entry
        stamped = [c.rows for c in planned.changes if AUDIT_KEY in c.rows.select.selected_columns]
        found: dict[int, str | None] = {entry.load_id: None} if stamped or is_load else {}
        if STAMP in rows.c and stamped:
            used = {key for given in stamped for (key,) in workspace.fetch(_keys_in(given))}
            known = dict(workspace.fetch(sa.select(rows.c[STAMP], rows.c[OUTCOME]).distinct()))
            found = {key: known.get(key) for key in sorted(used) if key and key % _OUTCOME_STEP == entry.load_id}
        plan = json.dumps([to_json(extract.owner), extract.options], sort_keys=True)
        ours = {"load_id": entry.load_id, "run_id": entry.run_id, "table_name": entry.table_name}
        ours |= {"code_version": __version__, "plan_version": hashlib.sha256(plan.encode()).hexdigest()[:12]}
        return [
            {AUDIT_KEY: key, **ours, "screens_failed": outcome, "severity": self._worst(outcome)}
            for key, outcome in found.items()
        ]

    def _worst(self, outcome: str | None) -> str | None:
        failed = json.loads(outcome or "[]")
        return min((c.severity for c in self.checks if c.screen in failed), key=SEVERITIES.index, default=None)


def _keys_in(rows: Rows) -> sa.Select[Any]:
    return sa.select(rows.select.subquery().c[AUDIT_KEY]).distinct()


def is_stamped(rows: sa.FromClause, planned: ChangeSet) -> Expression:
    """Return whether a change set gives a row a new audit key."""
    return rows.c[NUMBER].in_(planned.stamped)
