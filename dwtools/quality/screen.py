"""`dw.screen`: checking a source's rows against a suite, without loading them."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from dwtools.config.options import Names, Options
from dwtools.core import types
from dwtools.core.errors import ConfigError
from dwtools.core.names import resolve
from dwtools.core.sensitive import MASK, Sensitive
from dwtools.core.types import Column
from dwtools.dialects import TableName, Workspace, cast
from dwtools.ledger.ledger import now
from dwtools.quality.conditions import leaves
from dwtools.quality.result import Screening
from dwtools.quality.running import SCREEN, Context, Outcome, run_screens
from dwtools.quality.screens import Screen, read_screens
from dwtools.quality.subject import WRITTEN, as_written
from dwtools.tables import DatabaseTable, Snapshot, Table, as_table
from dwtools.tables.pushdown import look_at
from dwtools.tables.sensitive import marked, naming, refuse_unknown, sensitive_of
from dwtools.tables.staged import LINE, NUMBER, Staged
from dwtools.tables.table import PREVIEW_ROWS, check_names

SCREEN_ID = "dw_screen"
PLACE = "dw_line"


class _ScreenOptions(Options):
    key: Names | None
    sensitive: Names


def screen(
    source: Any, suite: Any, *, key: str | Sequence[str] | None = None, sensitive: str | Sequence[str] = ()
) -> Screening:
    """Check rows against a GX suite, its JSON file, or a list of screens as a plan has them. Nothing is written.

    `.failures` has a row for each failing row and screen: the key, or else `dw_line`, and `dw_screen`.
    The values of `sensitive` columns are masked wherever the result is shown.
    """
    table = as_table(source)
    screens = read_screens(suite)
    options = _ScreenOptions.check(table.label, {"key": key, "sensitive": sensitive or ()})
    if not screens:
        raise ConfigError(
            f"The suite for {table.label} has no screens. To draft some, call dw.profile(source).suite()."
        )
    parents = [each.parent for each in screens if each.parent is not None and each.enabled]
    return look_at([table], lambda workspace: _screen(workspace, table, screens, options), parents)


def _screen(workspace: Workspace, table: Table, screens: Sequence[Screen], options: _ScreenOptions) -> Screening:
    with naming([table], options.sensitive):
        with table.open(workspace, in_place=True) as reading:
            check_names(table.label, reading.names)
            refuse_unknown(options.sensitive, [reading], reading.names, table.label)
            hidden = sensitive_of(table, reading, options.sensitive)
            keys = reading.usual_key
            if options.key is not None:
                keys = list(dict.fromkeys(resolve(name, reading.names, "key", table.label) for name in options.key))
            needed = [*keys, *_columns_needed(screens, reading.names)] or reading.names[:1]
            staged = _numbered(reading.stage({name: name for name in needed}))
            relation = reading.remote[1] if reading.remote else None
        screened_rows, found = _typed_rows(workspace, table, staged, keys, screens)
        columns = [found.get(column.name, column) for column in reading.columns]
        with table.database.session() if isinstance(table, DatabaseTable) else nullcontext() as session:
            name = str(relation) if isinstance(relation, TableName) else None
            context = Context(session, name, now(), is_whole=True, is_load=False)
            screened = run_screens(workspace, screened_rows, columns, screens, context)
        failed = screened.failures
        select = _failures_by_key(failed, screened_rows, keys, screens)
        failures = Snapshot.take(workspace, select, f"failures of {table.label}").taken_from(table)
        return Screening(
            table=table.label,
            rows=workspace.count(screened_rows),
            failing_rows=workspace.scalar(sa.select(sa.func.count(failed.c[NUMBER].distinct()))),
            key=tuple(keys or [PLACE]),
            outcomes=tuple(_masked(outcome, reading.names, hidden) for outcome in screened.outcomes),
            failures=marked(failures, hidden),
            first_failures=tuple(_with_masked_key(row, keys, hidden) for row in failures.head(PREVIEW_ROWS)),
            notes=workspace.notes,
        )


def _failures_by_key(
    failed: sa.FromClause, rows: sa.FromClause, keys: Sequence[str], screens: Sequence[Screen]
) -> sa.Select[Any]:
    """Return each failure as its row's key, or else its line, and its screen's id."""
    shown = [rows.c[name].label(name) for name in keys] or [rows.c[LINE].label(PLACE)]
    id = sa.func.list_extract(sa.func.list_value(*(each.id for each in screens)), failed.c[SCREEN] + 1)
    return (
        sa.select(*shown, cast(id, types.TEXT).label(SCREEN_ID))
        .join_from(failed, rows, failed.c[NUMBER] == rows.c[NUMBER])
        .order_by(failed.c[NUMBER], failed.c[SCREEN])
    )


def _with_masked_key(row: Mapping[str, Any], keys: Sequence[str], hidden: Sensitive) -> dict[str, Any]:
    return {name: hidden.value(name, value) if name in keys else value for name, value in row.items()}


def _masked(outcome: Outcome, names: Sequence[str], hidden: Sensitive) -> Outcome:
    """Mask what a screen observed if it reads a sensitive column, since that may be one of its values."""
    if outcome.observed is None or not any(name in hidden for name in _columns_needed([outcome.screen], names)):
        return outcome
    return replace(outcome, observed=MASK)


def _columns_needed(screens: Sequence[Screen], names: Sequence[str]) -> Sequence[str]:
    """Return the columns that must be read: all, if some screen does not say which it uses."""
    named: list[str] = []
    for each in screens:
        parts = list(leaves(each.arguments.get("row_condition")))
        may_read_any = each.form.name in ("sql", "query") or not (each.form.is_compiled or each.columns)
        if may_read_any or any("column" not in part for part in parts):
            return names
        named += each.columns
        named += [part[side]["name"] for part in parts for side in ("column", "other_column") if side in part]
    folded = {name.casefold() for name in named}
    return [name for name in names if name.casefold() in folded]


def _numbered(staged: Staged) -> Staged:
    """Return the rows with numbers. A table that is read in place has none, so the columns in use are copied."""
    if staged.part("rowid") is not None:
        return staged
    table = staged.workspace.keep(sa.select(staged.raw.table), numbered=True)
    return replace(staged, raw=replace(staged.raw, table=table))


def _typed_rows(
    workspace: Workspace, table: Table, staged: Staged, keys: Sequence[str], screens: Sequence[Screen]
) -> tuple[sa.TableClause, dict[str, Column]]:
    """Return the typed rows, with their numbers, lines and screened columns as written, and each column by name."""
    typed = table.examine(staged, key=keys)
    whole = {column.name: typed.whole(workspace, column) for column in typed.columns}
    number = typed.rows.c[NUMBER]
    line = sa.func.coalesce(typed.rows.c[LINE], number + 1).label(LINE)
    select = sa.select(*(value.label(name) for name, (value, _) in whole.items()), number, line)
    if texts := as_written(staged, (name for each in screens for name in each.columns)):
        labelled = (text.label(WRITTEN + name) for name, text in texts.items())
        select = select.add_columns(*labelled).where(staged.raw.table.c.rowid == number)
    rows = workspace.view(select)
    return rows, {name: Column(name, type) for name, (_, type) in whole.items()}
