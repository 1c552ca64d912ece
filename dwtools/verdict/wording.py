"""The verdict in words."""

from collections import Counter
from collections.abc import Iterable

from dwtools.core.names import plural
from dwtools.verdict.outcome import Mart, OtherPlan
from dwtools.verdict.record import RunRecord
from dwtools.verdict.rules import tables_to_look_at

REFUSED = "The run was refused before it started"
UNFINISHED = "The run did not finish"


def verdict(run: RunRecord) -> str:
    """Return the verdict as one sentence, without its full stop."""
    parts = [_headline(run)]
    if run.waiting:
        verb = "waits" if len(run.waiting) == 1 else "wait"
        parts.append(f"{plural(len(run.waiting), 'table')} still {verb}")
    if len(run.other_plans) == 1:
        parts.append("another plan is incomplete")
    elif run.other_plans:
        parts.append("other plans are incomplete")
    return "; ".join(parts)


def verdict_with_details(run: RunRecord) -> str:
    """Return the verdict, followed by the tables that it is about and by counts of those that were not tried."""
    details = []
    to_look_at = tables_to_look_at(run)
    named = [table for table in to_look_at if not table.loaded] or to_look_at  # as the verdict counts them
    if named and len(run.tables) > 1:
        details.append(", ".join(table.name for table in named))
    details += [f"{mart.name} could not be reached" for mart in run.unreachable_marts]
    not_tried = Counter(
        skipped=sum(bool(table.skipped) for table in run.tables),
        kept=sum(bool(table.kept_from) for table in run.tables),
    )
    not_tried.update(reason for _, reason in run.left_out)
    details += [f"{count:,} {reason}" for reason, count in not_tried.items() if count]
    if not details:
        return verdict(run)
    return f"{verdict(run)} ({'; '.join(details)})"


def flags_in_words(flag: str | None, marts: Iterable[Mart]) -> str:
    flags = [flag] if flag else []
    flags += [f"{mart.flag} in {mart.name}" for mart in marts if mart.flag]
    return f"completion flag {', '.join(flags)}" if flags else ""


def about_waiting(tables: Iterable[str], resume_command: str | None) -> str:
    step = f"To load them, run in the project's folder: {resume_command}" if resume_command else "Resume the plan."
    return f"Not loaded yet, or older than what they read: {', '.join(tables)}. {step}"


def about_other_plan(other: OtherPlan, retire_command: str) -> str:
    return f"{other}. Resume it or, if it will not run again, run: {retire_command}"


def _headline(run: RunRecord) -> str:
    if run.is_refused:
        return REFUSED
    if run.problem:
        return _unfinished(run)
    if run.unloaded:
        return _some_failed(run)
    if not run.tables:
        return "; ".join(text for _, text in run.findings) or "The notebook ran to its end"
    if troubles := _troubles(run):
        return f"{_all_done(run)}, but {' and '.join(troubles)}"
    failed_screens = sum(screen.status == "failed" for table in run.tables for screen in table.screens)
    if failed_screens:
        return f"{_all_done(run)}; {plural(failed_screens, 'screen')} failed"
    return _all_done(run)


def _unfinished(run: RunRecord) -> str:
    if not run.tables:
        return UNFINISHED
    loaded = len(run.tables) - len(run.unloaded)
    return f"{UNFINISHED}: {loaded} of {plural(len(run.tables), 'table')} loaded"


def _some_failed(run: RunRecord) -> str:
    only_repairs_failed = all(table.check for table in run.unloaded)
    what = "could not be repaired" if only_repairs_failed else "did not load"
    if len(run.tables) == 1:
        return f"{run.tables[0].name} {what}"
    return f"{len(run.unloaded)} of {len(run.tables)} tables {what}"


def _all_done(run: RunRecord) -> str:
    """Say what was done, as in "All 3 tables loaded and verified, with 2 rows repaired"."""
    total = len(run.tables)
    if total == 1:
        subject = run.tables[0].name
    elif run.left_out:
        subject = f"{total} of {total + len(run.left_out)} tables"
    else:
        subject = f"All {total} tables"
    steps = []
    if all(table.entry for table in run.tables):
        steps.append("loaded")
    if all(table.check and not table.attention for table in run.tables):
        steps.append("verified")
    text = f"{subject} {' and '.join(steps) or 'done'}"
    if repaired := sum(table.repaired for table in run.tables):
        text += f", with {plural(repaired, 'row')} repaired"
    return text


def _troubles(run: RunRecord) -> list[str]:
    """Return a clause for each thing that is wrong, although every table loaded."""
    tables = run.tables
    clauses = []
    if held := sum(table.held for table in tables):
        clauses.append(f"{plural(held, 'row')} {'is' if held == 1 else 'are'} held")
    if rejected := sum(table.rejected for table in tables):
        clauses.append(f"{plural(rejected, 'row')} {'was' if rejected == 1 else 'were'} rejected")
    if unscreened := sum(len(table.unscreened) for table in tables):
        clauses.append(f"{plural(unscreened, 'screen')} could not run")
    if any(table.to_review for table in tables):
        clauses.append("doubtful pairs wait for review")
    if noted := sum(bool(table.attention) for table in tables):
        clauses.append(_need_attention(noted, len(tables)))
    if run.failures:
        clauses.append("not everything was delivered")
    if not clauses and run.failed_findings:
        clauses.append("a check needs attention")
    return clauses


def _need_attention(count: int, total: int) -> str:
    subject = "it" if total == 1 else plural(count, "table")
    return f"{subject} {'needs' if count == 1 else 'need'} attention"
