"""What the mail about one run says."""

from collections.abc import Iterator, Sequence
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
    parts += summary.still_incomplete
    if summary.not_loaded:
        parts.append("NOT LOADED IN THIS RUN")
        parts += [f"{', '.join(names)}: {why}" for why, names in summary.not_loaded.items()]
    if summary.restated:
        parts.append("RESTATED")
        parts.append("\n".join(f"{table}: {' '.join(lines)}" for table, lines in summary.restated.items()))

    files = [page]
    links = [f"Report: {page}"]
    if summary.keys_log:
        keys_log = page.with_name(summary.keys_log)
        files.append(keys_log)
        links.append(f"Keys that failed comparison: {keys_log}")
    parts.append("\n".join(links))
    return Message(summary.verdict, "\n\n".join(parts), tuple(files))


def about_error(problem: str, is_refusal: bool) -> Message:
    verdict = "The run was refused before it started" if is_refusal else "The run did not finish"
    return Message(verdict, f"{verdict}.\n\n{problem}\n\nOnce that is fixed, run it again.")


def _attention(summary: RunSummary) -> Iterator[str]:
    """Yield a paragraph for each thing that needs attention."""
    if summary.problem:
        yield summary.problem
    yield from (f"{', '.join(mart.tables)}: failed. {mart.problem}" for mart in summary.marts if mart.problem)
    yield from (text for ok, text in summary.findings if not ok)
    yield from summary.failures
    for tables in summary.causes:
        yield _about_cause(summary, tables)
    yield from (f"{', '.join(names)}: skipped because {why}" for why, names in summary.skipped.items())
    unreached = [table.name for table in summary.tables if table.needs_attention and not table.last]
    if unreached:
        yield f"Not reached: {', '.join(unreached)}."
    if summary.resume and (unreached or summary.skipped or any(len(tables) > 1 for tables in summary.causes)):
        yield f"To load all that is left, and keep what has loaded, run: {summary.resume}"


def _about_cause(summary: RunSummary, tables: Sequence[TableOutcome]) -> str:
    """Return the paragraph on some tables that have the same problem."""
    first = tables[0]
    lines = [f"{', '.join(table.name for table in tables)}: {table_problem(first)}"]
    if first.loaded:
        lines += [f"  {row.place}: {row.reason}" for row in first.first_held[:_HELD_ROWS]]
    if len(tables) == 1:
        lines += commands_to_run(summary, first)
    return "\n".join(lines)


def commands_to_run(summary: RunSummary, table: TableOutcome) -> list[str]:
    """Return a line for each command that would get a table loaded."""
    commands = {"Once that is fixed": summary.command(table), "To let it delete": summary.delete_command(table)}
    return [f"{when}, run: {command}" for when, command in commands.items() if command]


def table_problem(table: TableOutcome) -> str:
    """Return why a table needs attention."""
    if not table.loaded:
        message = table.last.message if table.last else None
        return f"{table.status}. {message or ''}".strip()
    counts = {"held": table.held, "rejected": table.total("rejected")}
    found = [f"{plural(count, 'row')} {what}." for what, count in counts.items() if count]
    found += [f"The screen {screen.screen} could not run. {screen.message}" for screen in table.unscreened]
    return " ".join(filter(None, [*found, table.to_review, *table.attention]))
