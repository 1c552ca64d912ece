"""What the mail about one run says."""

from collections.abc import Iterator
from pathlib import Path

from dwtools.core.names import plural
from dwtools.display import duration
from dwtools.mail.smtp import Message
from dwtools.verdict.outcome import TableOutcome
from dwtools.verdict.summary import RunSummary

_HELD_ROWS = 5


def about_run(summary: RunSummary, page: Path) -> Message:
    facts = [f"Started {summary.started_at:%d %b %Y, %H:%M} UTC", f"took {duration(summary.seconds)}", summary.flags]
    parts = [f"{summary}.\n{'; '.join(filter(None, facts))}."]
    if not summary.ok:
        parts += ["NEEDS ATTENTION", *_attention(summary)]
    parts += summary.beyond
    if summary.not_loaded:
        parts += ["NOT LOADED IN THIS RUN", *(f"{', '.join(n)}: {why}" for why, n in summary.not_loaded.items())]
    if summary.restated:
        parts += ["RESTATED", "\n".join(f"{table}: {' '.join(lines)}" for table, lines in summary.restated.items())]
    keys = [page.with_name(summary.keys_log)] if summary.keys_log else []
    parts.append("\n".join([f"Report: {page}", *(f"Keys that failed comparison: {file}" for file in keys)]))
    return Message(summary.verdict, "\n\n".join(parts), (page, *keys))


def about_error(problem: str, is_refusal: bool) -> Message:
    verdict = "The run was refused before it started" if is_refusal else "The run did not finish"
    return Message(verdict, f"{verdict}.\n\n{problem}\n\nOnce that is mended, run it again.")


def _attention(summary: RunSummary) -> Iterator[str]:
    yield from filter(None, [summary.problem])
    yield from (f"{', '.join(mart.tables)}: failed. {mart.problem}" for mart in summary.marts if mart.problem)
    yield from (text for ok, text in summary.findings if not ok)
    yield from summary.failures
    for table, *alike in summary.causes:
        held = [f"  {row.place}: {row.reason}" for row in table.first_held[:_HELD_ROWS] if table.loaded]
        names = ", ".join(each.name for each in (table, *alike))
        yield "\n".join([f"{names}: {trouble(table)}", *held, *([] if alike else mending(summary, table))])
    yield from (f"{', '.join(names)}: skipped because {why}" for why, names in summary.skipped.items())
    if unreached := [table.name for table in summary.tables if table.needs_attention and not table.last]:
        yield f"Not reached: {', '.join(unreached)}."
    if summary.resume and (unreached or summary.skipped or any(alike for _, *alike in summary.causes)):
        yield f"To load all that is left, and keep what has loaded, run: {summary.resume}"


def mending(summary: RunSummary, table: TableOutcome) -> list[str]:
    commands = {"Once that is mended": summary.command(table), "To let it delete": summary.leave_to_delete(table)}
    return [f"{when}, run: {command}" for when, command in commands.items() if command]


def trouble(table: TableOutcome) -> str:
    """Why a table needs attention."""
    if not table.loaded:
        return f"{table.status}. {(table.last and table.last.message) or ''}".strip()
    counts = {"held": table.held, "rejected": table.total("rejected")}
    found = [f"{plural(count, 'row')} {what}." for what, count in counts.items() if count]
    found += [f"The screen {screen.screen} could not run. {screen.message}" for screen in table.unscreened]
    return " ".join(filter(None, [*found, table.to_review, *table.attention]))
