"""Problems that last for several runs in a row."""

from datetime import UTC, datetime, timedelta
from itertools import takewhile

from dwtools.core.address import hide_passwords
from dwtools.core.names import plural
from dwtools.execution.report import is_whole
from dwtools.mail.history import History, Page, Problem
from dwtools.mail.messages import mending, trouble
from dwtools.mail.smtp import Message, SmtpClient
from dwtools.verdict.summary import RunSummary

RUN = "the run"
_CHECKS = "the notebook's checks"
_FORGOTTEN = timedelta(days=7)  # for a table that runs leave out


def count_killed(history: History, pages: list[Page]) -> None:
    """Take in the last runs that never ended, which only their pages tell of."""
    for page in reversed([*takewhile(lambda page: page.ended is None, reversed(pages))]):
        if history.counted is None or page.started > history.counted:
            _count(history, RUN, RUN, "It hung or was killed.", page.run_id, page.started)
            history.counted = page.started


def count_run(history: History, summary: RunSummary, now: datetime) -> None:
    """Take in a run that ended at `now`. What it did not get to, it neither adds to nor ends."""
    found = {RUN: (RUN, summary.problem)} if summary.problem or is_whole(summary) else {}
    failed = "; ".join(text for ok, text in summary.findings if not ok)
    if failed or not summary.problem:
        found[_CHECKS] = (_CHECKS, failed)
    tables = {f"table {table.name.casefold()}": table for table in summary.tables}
    for key, table in tables.items():
        if table.last and not table.skipped and not table.kept_from:
            text = trouble(table) if table.needs_attention else ""
            found[key] = (table.name, text and "\n".join([text, *mending(summary, table)]))
    for key, (title, text) in found.items():
        if text:
            _count(history, key, title, text, summary.run_id, now - timedelta(seconds=summary.seconds))
        else:
            _end(history, key, "is well again")
    for key, problem in list(history.problems.items()):
        if (
            key != RUN
            and key not in found
            and key not in tables
            and not summary.problem
            and now - problem.seen > _FORGOTTEN
        ):
            _end(history, key, "is no longer among the tables that run")
    started = summary.started_at.replace(tzinfo=UTC)
    history.counted = max(history.counted or started, started)


def _count(history: History, key: str, title: str, text: str, run_id: str, started: datetime) -> None:
    problem = history.problems.setdefault(key, Problem(title=title, since=started, seen=started))
    problem.runs += problem.run_id != run_id
    problem.text = hide_passwords(text)
    problem.run_id = run_id
    problem.seen = started


def _end(history: History, key: str, how: str) -> None:
    if (problem := history.problems.pop(key, None)) and problem.told:
        history.over[problem.title] = f"{how}. It had needed attention {_how_long(problem)}."


def _how_long(problem: Problem) -> str:
    return f"for {plural(problem.runs, 'run')}, since {problem.since.astimezone(UTC):%d %b %Y, %H:%M} UTC"


def escalate(name: str, history: History, post: SmtpClient) -> None:
    """Send what is due. What cannot be sent stays due."""
    if history.over:
        text = "\n\n".join(f"Over: {title} {how}" for title, how in history.over.items())
        if post.send("escalation", Message(f"{name}: Escalation over: {', '.join(history.over)}", text)):
            history.over = {}
    every = post.settings.escalate_after
    lasting = [problem for problem in history.problems.values() if problem.runs >= every]
    # One letter tells of them all, so that problems which began on different nights share their reminders.
    if any(problem.runs - problem.told >= every for problem in lasting):
        titles = ", ".join(p.title for p in lasting)
        longest = plural(max(p.runs for p in lasting), "run")
        parts = [f"Unresolved {_how_long(problem)}: {problem.title}\n{problem.text}" for problem in lasting]
        parts.append(f"You will hear again in {plural(every, 'run')}, or when it is over.")
        if post.send("escalation", Message(f"{name}: Escalation after {longest}: {titles}", "\n\n".join(parts))):
            for problem in lasting:
                problem.told = problem.runs
