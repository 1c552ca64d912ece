"""Running screens over typed rows. Those that compile share one scan of rows, and one for aggregates."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core import types
from dwtools.core.errors import EngineError, Error, TransientError
from dwtools.core.types import Column
from dwtools.dialects import NotPortableError, Workspace, cast
from dwtools.quality.checks import Check, RowCheck, TableCheck
from dwtools.quality.conditions import applies
from dwtools.quality.fallback import run_in_gx
from dwtools.quality.outcomes import SCREEN, Context, Outcome, Screened, worst_first
from dwtools.quality.recency import NoHistoryError, freshness_check, volume_check
from dwtools.quality.references import reference_check
from dwtools.quality.row_checks import row_check
from dwtools.quality.screens import Screen
from dwtools.quality.subject import NotCompiledError, Subject
from dwtools.quality.table_checks import table_check
from dwtools.tables.staged import NUMBER

__all__ = ["SCREEN", "Context", "Outcome", "Screened", "run_screens", "worst_first"]

_SCREENS_PER_SCAN = 100  # screens in one scan


def run_screens(
    workspace: Workspace, rows: sa.FromClause, columns: Sequence[Column], screens: Sequence[Screen], context: Context
) -> Screened:
    """Return every screen's outcome, and every failing row. Call it outside a transaction, which an error would end."""
    with workspace.sweeping() as spare:
        named = rows if isinstance(rows, sa.TableClause) else workspace.view(sa.select(rows))
        run = _ScreenRun(Subject(workspace, named, columns), screens, context)
        checks = []
        for i in range(len(screens)):
            if check := run.prepare(i):
                checks.append((i, check))
        for start in range(0, len(checks), _SCREENS_PER_SCAN):
            run.scan(dict(checks[start : start + _SCREENS_PER_SCAN]))
        none = sa.select(*(cast(sa.null(), types.INTEGER).label(name) for name in (NUMBER, SCREEN))).where(sa.false())
        failures = spare(workspace.keep(sa.union_all(none, *run.failures)))
    return Screened(failures, tuple(run.outcomes[i] for i in range(len(screens))))


class _ScreenRun:
    """Gathers the outcomes and failing rows of some screens, each of which is known by its index `i`."""

    def __init__(self, subject: Subject, screens: Sequence[Screen], context: Context) -> None:
        self.subject = subject
        self.screens = screens
        self.context = context
        self.workspace = subject.workspace
        self.rows = subject.rows
        self.outcomes: dict[int, Outcome] = {}
        self.failures: list[sa.Select[Any]] = []

    def prepare(self, i: int) -> Check | None:
        """Return the screen's check. If it needs no scan, record its outcome instead and return None."""
        screen = self.screens[i]
        if not screen.enabled:
            self.outcomes[i] = Outcome(screen, "off")
        elif screen.form.needs_whole and not self.context.is_whole:
            self.outcomes[i] = Outcome(screen, "not checked", problem="It needs all rows, and only some were read.")
        else:
            with self._catching_errors(i):
                try:
                    return self._compile(screen)
                except NotCompiledError:
                    if self.workspace.is_remote:
                        raise NotPortableError(f"only Great Expectations can run the screen {screen.id}") from None
                    self.outcomes[i], failing = run_in_gx(self.subject, screen)
                    self._keep_failures(i, failing)
        return None

    def _compile(self, screen: Screen) -> Check:
        subject = self.subject
        if not screen.form.is_compiled:
            raise NotCompiledError
        if screen.type == "freshness":
            return freshness_check(subject, screen, self.context)
        if screen.type == "volume":
            return volume_check(screen, self.context)
        where = applies(subject, screen.arguments.get("row_condition"))
        if screen.type == "reference":
            return reference_check(subject, screen, where, self.context)
        if screen.is_per_row:
            return row_check(subject, screen, where)
        return table_check(subject, screen, where)

    def scan(self, checks: dict[int, Check]) -> None:
        """Run checks together. If that fails, halve them until the one at fault is alone."""
        try:
            measured = self._measure(checks)
            tallies = self._test_rows(checks)
        except EngineError as error:
            items = list(checks.items())
            if len(items) == 1:
                self._give_up(items[0][0], error)
            else:
                self.scan(dict(items[: len(items) // 2]))
                self.scan(dict(items[len(items) // 2 :]))
            return
        for i, check in checks.items():
            with self._catching_errors(i):
                if isinstance(check, TableCheck):
                    self.outcomes[i] = check.judge(*measured[i])
                else:
                    (rows,) = measured[i]
                    left_out, failed = tallies[i]
                    failed += self._keep_failures(i, check.find())
                    self.outcomes[i] = Outcome.of_rows(self.screens[i], rows - left_out, failed)

    def _measure(self, checks: dict[int, Check]) -> dict[int, list[Any]]:
        """Return each check's aggregates. A check of rows needs only their number."""
        wanted = {i: check.measures if isinstance(check, TableCheck) else [func.count()] for i, check in checks.items()}
        labelled = (each.label(f"dw__{i}_{n}") for i, measures in wanted.items() for n, each in enumerate(measures))
        values = iter(self.workspace.values(sa.select(*labelled).select_from(self.rows))[0])
        return {i: [next(values) for _ in measures] for i, measures in wanted.items()}

    def _test_rows(self, checks: dict[int, Check]) -> dict[int, tuple[int, int]]:
        """Keep the rows that fail a test of their own values. Return how many each check left out, and failed."""
        tests = {  # NULL where a row is left out, so that no condition is tried on it
            i: sa.case((check.checked, check.is_bad)).label(f"dw__{i}")
            for i, check in checks.items()
            if isinstance(check, RowCheck)
        }
        if not tests:
            return {}
        flagged = sa.select(self.rows.c[NUMBER], *tests.values()).subquery()
        is_notable = sa.or_(*(func.coalesce(flagged.c[test.name], True) for test in tests.values()))
        kept = self.workspace.keep(sa.select(flagged).where(is_notable))
        has_failed = {i: kept.c[test.name] for i, test in tests.items()}
        counts = []
        for flag in has_failed.values():
            counts += [func.count().filter(flag.is_(None)), func.count().filter(flag)]
        found = iter(self.workspace.fetch(sa.select(*counts))[0])
        tallies = {}
        for i, flag in has_failed.items():
            left_out = next(found)
            failed = next(found)
            tallies[i] = (left_out, failed)
            if failed:
                self.failures.append(_tag_with_screen(i, sa.select(kept.c[NUMBER]).where(flag)))
        return tallies

    def _keep_failures(self, i: int, failing: sa.Select[Any] | None) -> int:
        """Add rows to the failures of a screen, and return how many they are."""
        if failing is None:
            return 0
        kept = self.workspace.keep(failing)
        if count := self.workspace.count(kept):
            self.failures.append(_tag_with_screen(i, sa.select(kept)))
        return count

    @contextmanager
    def _catching_errors(self, i: int) -> Iterator[None]:
        """Make an error in this block the outcome of one screen, so that the others still run."""
        try:
            yield
        except NoHistoryError:
            self.outcomes[i] = Outcome(self.screens[i], "not checked", problem="There has been no earlier load.")
        except Error as error:
            self._give_up(i, error)

    def _give_up(self, i: int, error: Error) -> None:
        if isinstance(error, TransientError) and self.workspace.is_remote:  # a lost node is no fault of the screen's
            raise error
        problem = _without_values(error) if isinstance(error, EngineError) else str(error)
        self.outcomes[i] = Outcome(self.screens[i], "could not run", problem=problem)


def _tag_with_screen(i: int, numbers: sa.Select[Any]) -> sa.Select[Any]:
    return numbers.add_columns(sa.literal(i).label(SCREEN))


def _without_values(error: EngineError) -> str:
    """Return an error in the SQL itself whole. Any other may quote a cell, so only its kind is returned."""
    found = re.search(r": ([A-Z][A-Za-z ]*) Error: (.*)", str(error))
    if found and found[1] in ("Parser", "Binder", "Catalog"):
        return f"{found[2].rstrip('.!')}. Correct the screen."
    kind = f" ({found[1].lower()} error)" if found else ""
    return f"The database could not work it out{kind}. Check that the screen suits every value, as TRY_CAST does."
