"""`dw.reconcile`: a dry run of the table's own load over the whole source and, to repair, its change set."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from datetime import date
from typing import Any

import sqlalchemy as sa

from dwtools.capture.debezium import DebeziumFeed
from dwtools.capture.feed import TableFeed
from dwtools.capture.snapshots import SharedSnapshot
from dwtools.core import journal, types
from dwtools.core.errors import ConfigError
from dwtools.core.names import ROW_ID, is_ours, plural
from dwtools.core.notes import Note
from dwtools.core.task import task
from dwtools.core.types import Column
from dwtools.dialects import Workspace, cast, key_of
from dwtools.diffing.alignment import Pair, Sides
from dwtools.diffing.comparing import compare, differences
from dwtools.diffing.matching import match
from dwtools.diffing.result import COLUMNS, Diff
from dwtools.dimensions.options import ScdOptions
from dwtools.kinds import KINDS
from dwtools.ledger.ledger import now
from dwtools.ledger.loads import Status, end_load
from dwtools.ledger.positions import read_position
from dwtools.ledger.schema import EVENTS, IN_FULL, VERIFY
from dwtools.loading.attempt import Attempt, begin_attempt
from dwtools.loading.auditing import masked_key
from dwtools.loading.batch import EFFECTIVE
from dwtools.loading.changeset import ACTION, Change
from dwtools.loading.context import LoadPlan
from dwtools.loading.counting import Counts, count_fates
from dwtools.loading.extract_plan import Verification
from dwtools.loading.kind import LoadKind
from dwtools.loading.load import Prepare, as_given, source_of
from dwtools.loading.options import LoadOptions
from dwtools.loading.pipeline import commit_load, open_load, plan_load, read_source
from dwtools.loading.pushdown import planning, rehearse
from dwtools.loading.result import LoadResult
from dwtools.loading.schema_evolution import SchemaChange
from dwtools.loading.steps.guards import check_guards
from dwtools.loading.steps.plan import plan_changeset
from dwtools.loading.steps.report import load_result
from dwtools.reconciling.catching_up import caught_up
from dwtools.reconciling.narrowing import suspects
from dwtools.reconciling.options import Narrowing
from dwtools.reconciling.result import Reconciliation
from dwtools.tables import DatabaseTable, File, Table
from dwtools.tables.staged import LINE, NUMBER


def reconcile(
    source: Any, target: Table, *, key: str | Sequence[str] | None = None, repair: bool = False, **options: Any
) -> Reconciliation:
    """Compare a table with what its load makes of the whole source. With `repair`, also mend it and check again.

    `options` are those of `dw.load` or `dw.scd`, and default to the ones that the table was last loaded with.
    Without `repair`, nothing is written.
    """
    given = options | ({} if key is None else {"key": key})
    if unsuited := {"full", "interval", "dry_run", "lookback"} & given.keys():
        raise ConfigError(
            f"A reconciliation always reads the whole source, so {min(unsuited)}= does not apply.", option=min(unsuited)
        )
    kind, lasting = _kind_of(target, given)
    checked = kind.options.check(getattr(target, "label", "dw.reconcile"), lasting | given)
    return run_reconcile(kind.source(source, checked), target, checked, repair, journal.run_id(), prepare=kind.prepare)


def _kind_of(target: Table, given: dict[str, Any]) -> tuple[LoadKind, dict[str, Any]]:
    """The kind of load that owns the table, and the options that are that kind's own."""
    with begin_attempt(target, "", None, writes=False) as attempt:
        position = read_position(attempt.ledger, attempt.entry.table_name) if attempt.exists else None
    if position and position.owner.kind == "distribute":  # its source has other clients' rows too
        raise ConfigError(
            f"{target.label} is delivered by dw.distribute, which alone knows whose rows it may have. "
            "That verifies and repairs it in each run, and with dry_run=True only compares.",
            option="dry_run",
        )
    owner = position.owner.kind if position and (position.owner.keeps or not given.get("adopt")) else None
    if position is None or owner in (None, "load"):
        return KINDS[
            "scd" if given.keys() & ScdOptions.model_fields.keys() - LoadOptions.model_fields.keys() else "load"
        ], {}
    remembered = position.state.options.items()
    return KINDS[str(owner)], {
        name: value for name, value in remembered if name not in LoadOptions.model_fields or name == "key"
    }


def run_reconcile(
    source: Table,
    target: Table,
    options: LoadOptions,
    repair: bool,
    run_id: str | None,
    narrowing: Narrowing | None = None,
    today: date | None = None,
    prepare: Prepare = as_given,
    is_overtaken: Callable[[], bool] = lambda: False,
    doubts: Callable[[], list[Note]] = list,
) -> Reconciliation:
    """Compare a table with its source, and perhaps repair it.

    Once the source has been read, `is_overtaken` says whether it may have changed since the table's load. If such
    changes are then loaded, `doubts` gives any notes on what follows from that.
    """

    def verify(workspace: Workspace) -> tuple[LoadPlan, Narrowing | None, Diff, list[Change]]:
        planner = KINDS[options.function].planner
        verification = Verification()
        unchanged = 0
        if narrowing:
            columns = Verification((*narrowing.columns, *narrowing.transient))
            narrow = open_load(planner(workspace, attempt, source, options, columns))
            conformed = read_source(narrow)
            verification = Verification(keys=suspects(narrow, conformed, narrowing, today or date.today()))
            unchanged = workspace.count(conformed.batch.good)
        plan = plan_load(planner(workspace, attempt, source, options, verification))
        rehearse(plan)
        found, rows = _differences(plan, unchanged - workspace.count(plan.batch.good) if verification.keys else 0)
        return plan, narrowing if verification.keys else None, found, _events(plan, found, rows) if repair else []

    with ExitStack() as working:
        if repair:
            source = working.enter_context(_level_with_feed(source, target, options, run_id, prepare))
        attempt = working.enter_context(begin_attempt(target, source.label, run_id, writes=repair, mode=VERIFY))
        if not attempt.exists:
            raise ConfigError(f"{target.label} does not exist, so there is nothing to reconcile. Load it first.")
        source, options = prepare(*_as_last_loaded(attempt, source, options, repair), False)
        plan, narrowed, found, events = working.enter_context(planning(verify, attempt, source, target, options))
        found.rows.taken_from(source, target)
        differing = found.differing or _differing(plan, plan.counts, plan.changeset.absent)
        checked, unchecked = _coverage(plan, narrowed)
        remaining = differing
        follows_feed = options.capture in ("audit", "log")  # which has just been caught up with
        is_news = bool(repair and differing and not follows_feed and is_overtaken())
        if is_news or follows_feed:
            plan = plan.adding(notes=doubts())
        if not is_news:
            journal.log_keys(plan.load.name, found.keys())
        if is_news:
            plan, loaded, remaining = _load_news(plan, checked, unchecked)
        elif repair:
            check_guards(plan)
            plan, loaded = commit_load(
                plan,
                lambda last: _events(last, *_differences(last, 0)) if last.refusals.count else events,
                load_mode=VERIFY,
                checked=checked,
                unchecked=unchecked,
                status="running" if differing else "verified",
            )
            if differing:
                remaining = _check_again(plan)
            if plan.refusals.count:  # what the engine refused was not repaired
                differing = _differing(plan, plan.counts, plan.changeset.absent)
        else:
            loaded = load_result(plan)
        notes = (*map(_note_of, loaded.schema_changes), *loaded.notes)
        return Reconciliation(
            plan.load.name,
            source.label,
            found,
            0 if is_news else max(differing - remaining, 0),
            remaining,
            loaded.held,
            loaded.first_held,
            checked,
            unchecked,
            notes,
            plan.rejected,
            _is_recorded=repair,
        )


def _note_of(change: SchemaChange) -> Note:
    return Note(str(change), planned=str(replace(change, is_made=False)))


def _level_with_feed(
    source: Table, target: Table, options: LoadOptions, run_id: str | None, prepare: Prepare
) -> AbstractContextManager[Table]:
    """If the table follows a feed, load that first, with the options that it was last loaded with."""
    if not isinstance(source, DatabaseTable | TableFeed) or not isinstance(target, DatabaseTable):
        return nullcontext(source)
    if isinstance(source, TableFeed) and source.is_rehearsed:
        return nullcontext(source)
    table = source.table if isinstance(source, TableFeed) else source
    if isinstance(table.database, SharedSnapshot):  # a run has just loaded the table from it
        return nullcontext(source)
    with begin_attempt(target, source.label, run_id, writes=False) as attempt:
        if not attempt.exists:
            return nullcontext(source)
        _, own = _as_last_loaded(attempt, source, options, True)
    if own.capture not in ("audit", "log"):
        return nullcontext(source)
    return caught_up(table, target, own, run_id, prepare)


def _load_news(plan: LoadPlan, checked: str, unchecked: str | None) -> tuple[LoadPlan, LoadResult, int]:
    """Commit what a verification found as a load, since it may be new writes. Also count the rows that still differ."""
    note = Note("Its source changed after its load, so its verification loaded the difference.")
    plan = plan.adding(notes=[note])
    check_guards(plan)
    plan, result = commit_load(plan, status="running")
    remaining = _check_again(plan, "loaded")
    nothing_written = dict.fromkeys(("rows_inserted", "rows_updated", "rows_deleted", "rows_rejected"), 0)
    plan.load.attempt.verified = {"checked": checked, "unchecked": unchecked, "notes": (), **nothing_written}
    return plan, result, remaining


def implied(plan: LoadPlan) -> Reconciliation | None:
    """A plain load that compares every row and finds nothing to do is its own verification. This has it recorded so."""
    options = plan.load.options
    extract = plan.extract
    plan.load.attempt.verified = None
    is_plain = options.function == "load" and not (extract.cursor or options.capture or options.split > 1)
    if not (is_plain and extract.last and plan.conformed.is_whole) or options.screens or options.codes:
        return None
    if plan.changeset.changes or plan.load.suspense.held or plan.held is not None or any(plan.alterations):
        return None
    checked, unchecked = _coverage(plan, None)
    plan.load.attempt.verified = {"checked": checked, "unchecked": unchecked, "notes": ()}
    found = _differences(plan, 0)[0]
    return Reconciliation(plan.load.name, plan.load.source.label, found, 0, 0, 0, (), checked, unchecked, ())


def _as_last_loaded(attempt: Attempt, source: Table, options: LoadOptions, repair: bool) -> tuple[Table, LoadOptions]:
    """What the caller left open is as the table's own load had it. Just to look, one need not own the table."""
    usual: dict[str, Any] = {}
    kind = KINDS[options.function].options
    position = read_position(attempt.ledger, attempt.entry.table_name)
    if position and (not options.adopt or position.owner.keeps):
        owner = position.owner
        usual = {"key": owner.key, "cursor": owner.cursor or False, "capture": owner.capture}
        usual |= position.state.options
    usual = {name: value for name, value in usual.items() if name in kind.accepted()}
    own = kind.check(source.label, options.lasting | usual)
    if isinstance(source, File) and (reading := own.for_file):
        stated = source.options.model_dump(exclude_defaults=True, exclude={"types"})
        source = File(
            source.path, source.options.model_copy(update={k: v for k, v in reading.items() if k not in stated})
        )
    if own.capture == "debezium" and isinstance(source, File) and source.format == "jsonl":
        source = source_of(source, own)
    given = {name: getattr(options, name) for name in options.model_fields_set & kind.model_fields.keys()}
    types = {
        name: type for name, type in own.types.items() if name.lower() not in map(str.lower, source.types)
    } | options.types
    changes = {
        "types": types,
        "adopt": options.adopt or not repair,
        "dry_run": not repair,
        "full": False,
        "interval": None,
    }
    return source, own.model_copy(update={name: value for name, value in given.items() if value is not None} | changes)


def _differing(plan: LoadPlan, counts: Counts, absent: int) -> int:
    """Absent rows are differences unless they are to be kept, or may be among those held."""
    unasked = absent if plan.extract.absent == "ask" and not plan.may_hold_absent else 0
    return counts.inserted + counts.updated + counts.deleted + unasked


def _differences(plan: LoadPlan, equal: int) -> tuple[Diff, sa.FromClause]:
    """The change set as a diff, taken before it is applied, and that diff's rows in the workspace."""
    batch = plan.changeset.made or plan.batch
    planned = plan.changeset
    workspace = plan.load.workspace
    # Where a key may have many changes, the number of a row in its source tells them apart.
    key = [*batch.key, *[Column(NUMBER, types.INTEGER)] * (EFFECTIVE in batch.rows.c)]
    columns = [*key, *(column for column in batch.columns if column not in key)]
    pairs = [
        Pair(ROW_ID if c.name == NUMBER else c.name, f"s{i}", f"s{i}", (c.type, c.type), c.type)
        for i, c in enumerate(columns)
    ]

    def side(rows: sa.FromClause, line: Any) -> sa.Select[Any]:
        values = (rows.c.get(NUMBER, sa.null()) + 1 if c.name == NUMBER else rows.c[c.name] for c in columns)
        shown: Any = (value.label(pair.shown) for value, pair in zip(values, pairs, strict=True))
        return sa.select(*shown, cast(line, types.INTEGER).label(LINE))

    nothing = side(batch.good, None).where(sa.false())
    if planned.changes or planned.absent or planned.made or workspace.any(planned.touched):
        new = workspace.keep(side(batch.good, batch.good.c[LINE]).where(batch.good.c[NUMBER].in_(planned.written)))
        stored = [
            planned.replaced,
            planned.lacking if plan.extract.absent != "keep" and not plan.may_hold_absent else None,
        ]
        before = [side(rows.subquery(), None) for rows in stored if rows is not None]
        old = workspace.keep(sa.union_all(nothing, *before))
    else:
        old = new = workspace.keep(nothing)
    sides = Sides(old, new, tuple(pairs[: len(key)]), tuple(pairs[len(key) :]))
    labels = [plan.load.name, plan.conformed.staged.label]
    matches = match(workspace, sides)
    found = compare(workspace, sides, labels, (), equal + plan.counts.unchanged, plan.conformed.sensitive, matches)
    return found, differences(sides, matches).subquery()


def _coverage(plan: LoadPlan, narrowing: Narrowing | None) -> tuple[str, str | None]:
    """What was checked, and what was not."""
    checked = IN_FULL
    unchecked = []
    if narrowing:
        named = [*narrowing.columns, *([plan.extract.cursor] if plan.extract.cursor else [])]
        checked = ", ".join(["the keys", *named, *(f"{name} (against the snapshot)" for name in narrowing.transient)])
        seen = {name.lower() for name in (*named, *narrowing.transient, *plan.extract.key)}
        if others := [column.name for column in plan.batch.columns if column.name.lower() not in seen]:
            unchecked.append(f"Changes to {', '.join(others)} that did not move the cursor.")
        if narrowing.transient:
            unchecked.append(f"Edits made in the warehouse to {', '.join(narrowing.transient)} since its snapshot.")
        if plan.load.options.screens or plan.load.options.codes:
            unchecked.append("Screens, but on the rows that differed.")
    if isinstance(plan.load.source, DebeziumFeed):
        unchecked.append("Whether the events match their database, which only a diff against it shows.")
    if plan.rejected:
        unchecked.append(f"{plural(plan.rejected, 'rejected row')}, which the table lacks or has as before.")
    touched = plan.changeset.touched
    if later := plan.load.workspace.count(touched, touched.c[ACTION] == "stale"):
        unchecked.append(f"{plural(later, 'stored row')} with a later cursor value than the source's, and so kept.")
    given = {
        *plan.extract.source_types,
        *(column.name for column in (plan.changeset.needs[0] if plan.changeset.made else plan.batch).columns),
    }
    if gone := [name for name in plan.load.target.kept if name not in given and not is_ours(name)]:
        unchecked.append(f"Columns that the source lacks: {', '.join(gone)}.")
    if plan.extract.absent == "keep" or plan.may_hold_absent:
        unchecked.append("Deletes: rows that the source lacks are kept.")
    return checked, " ".join([*unchecked, *task().unchecked]) or None


def _events(plan: LoadPlan, found: Diff, rows: sa.FromClause) -> list[Change]:
    """An error event for each row that differed: its key, and the columns, but no values."""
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


def _check_again(plan: LoadPlan, status: Status = "verified") -> int:
    """Plan once more, from the rows already read: what changes at the source meanwhile is for the next run."""
    attempt = plan.load.attempt
    conformed = replace(plan.conformed, was_held=None)  # those rows are stored now
    again = plan_changeset(replace(plan.load, target=plan.load.planner.target()), conformed, plan.refusals)
    remaining = _differing(plan, count_fates(again), again.absent)
    attempt.entry = replace(attempt.entry, status="failed" if remaining else status, ended_at=now())
    if remaining:
        message = (
            f"After the repair, {plural(remaining, 'row')} still differed. "
            "Something in the warehouse, such as a trigger, changes what is written."
        )
        attempt.entry = replace(attempt.entry, notes=(Note(message, "failure"),))
    end_load(attempt.ledger, attempt.entry)
    return remaining
