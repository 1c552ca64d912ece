"""Step 5: screen. Judge the rows by the load's codes and screens, and mark what each has failed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core import types
from dwtools.core.errors import ConfigError
from dwtools.core.names import SOURCE_PREFIX, find, resolve
from dwtools.core.types import Column
from dwtools.dialects import Expression, cast, same
from dwtools.loading.batch import FAILED, GONE, OBSERVED, RETRIES, Batch, carries
from dwtools.loading.conformed import Conformed
from dwtools.loading.context import LoadContext
from dwtools.loading.options import LoadOptions
from dwtools.loading.screen_result import ScreenResult
from dwtools.loading.suspense.retry import written_texts
from dwtools.quality.codes import CODE, PROBLEM, resolve_codes
from dwtools.quality.running import SCREEN, Context, Outcome, run_screens
from dwtools.quality.screens import Screen
from dwtools.quality.subject import as_written
from dwtools.tables.staged import NUMBER, REASON

NAV_TEXT = "NAV"
NAV_NUMBER = -1
_MESSAGE = "dw__message"


def screen(load: LoadContext, conformed: Conformed) -> Conformed:
    """Return the rows with standard codes and with their failures, and how each screen fared."""
    options = load.options
    if load.is_narrow or not (options.screens or options.codes):
        return conformed
    entry = load.attempt.entry
    context = Context(
        load.attempt.ledger.session, load.name, entry.started_at, conformed.is_whole, entry.load_id or None
    )
    replaced = {name.casefold() for name in options.codes}
    screened = [name for each in options.screens for name in each.columns if name.casefold() not in replaced]
    texts = as_written(conformed.corrected, screened)
    written = written_texts(conformed.carried, conformed.corrected, texts) if texts else None
    batch, checks = _screen_batch(conformed.batch, options, context, written)
    return replace(conformed, batch=batch, checks=checks)


def _screen_batch(
    batch: Batch, options: LoadOptions, context: Context, written: sa.FromClause | None
) -> tuple[Batch, tuple[ScreenResult, ...]]:
    """Return the batch with standard codes and with its failures marked, and the result of each code and screen."""
    checks: list[ScreenResult] = []
    failures: list[sa.Select[Any, Any, Any]] = []  # a row's NUMBER, the index of its check, and any message of its own
    for name in options.codes:
        batch, check, failing = _standardise(batch, name, options, context)
        failures.append(sa.select(failing.c[NUMBER], sa.literal(len(checks)).label(SCREEN), failing.c[_MESSAGE]))
        checks.append(check)

    found, results = _run_screens(batch, options, context, written)
    index = (found.c[SCREEN] + len(checks)).label(SCREEN)
    failures.append(sa.select(found.c[NUMBER], index, cast(None, types.TEXT).label(_MESSAGE)))
    checks += results

    batch = _marked(batch, batch.workspace.keep(sa.union_all(*failures)), checks)
    for i, screen in enumerate(options.screens):
        if screen.optional and options.unresolved_references == "nav":
            batch = _with_nav(batch, screen, sa.select(found.c[NUMBER]).where(found.c[SCREEN] == i))
    return batch, tuple(checks)


def _run_screens(
    batch: Batch, options: LoadOptions, context: Context, written: sa.FromClause | None
) -> tuple[sa.FromClause, list[ScreenResult]]:
    """Return the NUMBER and SCREEN of each failure that is not excused, and each screen's result."""
    workspace = batch.workspace
    rows = _candidates(batch)
    if written is not None:
        texts = (column for column in written.c if column.name != NUMBER)
        rows = workspace.view(sa.select(rows, *texts).where(rows.c[NUMBER] == written.c[NUMBER]))
    screened = run_screens(workspace, rows, batch.columns, options.screens, context)

    found = screened.failures
    excuses = {i: excuse for i, screen in enumerate(options.screens) if (excuse := _excuse(batch, screen)) is not None}
    if excuses:
        is_excused = sa.or_(*((found.c[SCREEN] == i) & excuse for i, excuse in excuses.items()))
        found = workspace.keep(sa.select(found).where(found.c[NUMBER] == batch.good.c[NUMBER], ~is_excused))

    checks = []
    for i, outcome in enumerate(screened.outcomes):
        check = _check_of(outcome, options)
        if i in excuses and check.failed:
            count = workspace.count(found, found.c[SCREEN] == i)
            check = replace(check, failed=count, status=check.status if count else "passed")
        if check.status == "passed" and outcome.screen.form.name == "unique" and not context.is_whole:
            check = replace(check, status="not checked", problem="The rows read were compared only with each other.")
        checks.append(check)
    return found, checks


def _excuse(batch: Batch, screen: Screen) -> Expression | None:
    """Return when a failure is none: the event lacks the column, or only one key's changes repeat the value."""
    rows = batch.good
    names = [column.name for column in batch.columns]
    tests: list[Expression] = []
    if not screen.is_per_row:
        return None
    used = [found for name in screen.columns if (found := find(name, names))]
    if batch.is_events:
        condition = str(screen.arguments.get("condition", "")).lower()
        tests += [~carries(rows, name) for name in names if name in used or name.lower() in condition]
    if screen.form.name == "unique" and (batch.identity != batch.key or OBSERVED in rows.c):
        other = _candidates(batch)
        at_once = [OBSERVED] if OBSERVED in rows.c else []
        tests.append(~sa.exists().where(same(other, rows, [*used, *at_once]), ~same(other, rows, batch.key)))
    return sa.or_(*tests) if tests else None


def _candidates(batch: Batch) -> sa.FromClause:
    """Return the rows that are screened: the good ones, but for deletes."""
    return batch.workspace.view(sa.select(batch.good).where(~batch.good.c[GONE]))


def _check_of(outcome: Outcome, options: LoadOptions) -> ScreenResult:
    screen = outcome.screen
    action = outcome.screen.action
    if screen.optional and action != "halt":
        action = "tag" if options.unresolved_references == "nav" else "suspend"
    return ScreenResult(
        screen=screen.id,
        message=screen.message,
        severity=screen.severity,
        action=action,
        status=outcome.status,
        checked=outcome.checked or 0,
        failed=outcome.failed or 0,
        problem=outcome.problem or "",
        is_per_row=screen.is_per_row,
        is_share="mostly" in screen.arguments,
        retries=screen.retries,
    )


def _standardise(
    batch: Batch, given: str, options: LoadOptions, context: Context
) -> tuple[Batch, ScreenResult, sa.FromClause]:
    """Check one column's codes. Return the batch with standard ones, the result, and the rows that failed."""
    workspace = batch.workspace
    coding = options.codes[given]
    by_name = {c.name: c for c in batch.columns}
    column = by_name[resolve(given, by_name, "codes", f"The source of {context.table}")]
    takes_nav = options.unresolved_codes == "nav" and column not in batch.key
    if coding.map and column in batch.key:
        raise ConfigError(f"{column.name} is part of the key of {context.table}, so a map cannot change it.")
    assert context.session is not None
    resolved = resolve_codes(workspace, context.session, _candidates(batch), batch.columns, column, coding, context.now)
    problem = func.concat(f"Column {column.name!r}: ", resolved.c[PROBLEM]).label(_MESSAGE)
    failing = workspace.keep(sa.select(resolved.c[NUMBER], problem).where(resolved.c[PROBLEM].is_not(None)))
    checked = workspace.count(resolved)
    failed = workspace.count(failing)
    status = "passed" if checked else "no rows"
    if failed:
        status = "failed"
    message = f"{column.name} must {'map to' if coding.map else 'be'} one code of {coding.system}."
    check = ScreenResult(
        f"codes({column.name})", message, "critical", "tag" if takes_nav else "suspend", status, checked, failed
    )
    if coding.map or takes_nav:
        rows = batch.rows
        standard = func.coalesce(resolved.c[CODE], rows.c[column.name]) if coding.map else rows.c[column.name]
        value = sa.case((resolved.c[PROBLEM].is_not(None) & sa.literal(takes_nav), NAV_TEXT), else_=standard)
        batch = _replaced(batch, {column: value}, rows.outerjoin(resolved, resolved.c[NUMBER] == rows.c[NUMBER]))
    return batch, check, failing


def _with_nav(batch: Batch, screen: Screen, unresolved: sa.Select[tuple[int]]) -> Batch:
    """Return the batch with NAV in place of each optional reference that was not found."""
    rows = batch.rows
    by_name = {column.name: column for column in batch.columns}
    values = {}
    for column in (by_name[name] for given in screen.columns if (name := find(given, by_name))):
        kind = column.type.kind
        if column in batch.key or kind not in {types.Kind.TEXT, types.Kind.UNKNOWN, *types.NUMBERS}:
            raise ConfigError(
                f"The screen {screen.id} cannot put NAV in {column.name}, which is part of the key or holds neither "
                "text nor numbers. Leave out optional."
            )
        nav = cast(NAV_NUMBER if kind in types.NUMBERS else NAV_TEXT, column.type)
        is_nav = rows.c[NUMBER].in_(unresolved) & rows.c[REASON].is_(None)
        values[column] = sa.case((is_nav, nav), else_=rows.c[column.name])
    return _replaced(batch, values, rows)


def _replaced(batch: Batch, values: Mapping[Column, Expression], joined: sa.FromClause) -> Batch:
    """Return the batch with other values in some columns. What the source had goes to a second column."""
    rows = batch.rows
    new = {column.name: value for column, value in values.items()}
    kept = {c: Column(SOURCE_PREFIX + c.name, c.type) for c in values if SOURCE_PREFIX + c.name not in rows.c}
    select = sa.select(
        *(new.get(c.name, c).label(c.name) for c in rows.c), *(rows.c[a.name].label(b.name) for a, b in kept.items())
    )
    return replace(
        batch, rows=batch.workspace.view(select.select_from(joined)), columns=(*batch.columns, *kept.values())
    )


def _marked(batch: Batch, failures: sa.FromClause, checks: Sequence[ScreenResult]) -> Batch:
    """Return the batch with FAILED and RETRIES, and with the rows held that a screen suspends."""
    workspace = batch.workspace
    rows = batch.rows
    number, index, message = failures.c
    if not workspace.any(failures):
        return batch

    def each(fact: str, type: types.Type) -> Expression:
        return sa.case({i: cast(getattr(check, fact), type) for i, check in enumerate(checks)}, value=index)

    holds = each("action", types.TEXT) == "suspend"
    retries = each("retries", types.INTEGER)
    has_limit = func.bool_and(retries.is_not(None)).filter(holds)
    said = func.coalesce(message, each("message", types.TEXT))
    entries = func.list_sort(func.list(func.row(each("screen", types.TEXT), said)))
    found = workspace.keep(
        sa.select(
            number,
            cast(func.to_json(func.map_from_entries(entries)), types.TEXT).label(FAILED),
            func.array_to_string(func.list_sort(func.list(said).filter(holds)), " ").label(REASON),
            sa.case((has_limit, func.min(retries).filter(holds))).label(RETRIES),
        ).group_by(number)
    )
    own = {REASON: func.coalesce(rows.c[REASON], found.c[REASON]), FAILED: found.c[FAILED], RETRIES: found.c[RETRIES]}
    select = sa.select(*(c for c in rows.c if c.name not in own), *(v.label(name) for name, v in own.items()))
    return replace(
        batch, rows=workspace.view(select.select_from(rows.outerjoin(found, found.c[NUMBER] == rows.c[NUMBER])))
    )
