"""Problems that last for several runs in a row."""

from datetime import UTC, datetime, timedelta
from itertools import takewhile

from dwtools.core.address import hide_passwords
from dwtools.core.names import plural
from dwtools.execution.report import is_whole
from dwtools.mail.history import History, Problem, ReportedRun
from dwtools.mail.messages import commands_to_run, table_problem
from dwtools.mail.smtp import Message, SmtpClient
from dwtools.verdict.outcome import TableOutcome
from dwtools.verdict.summary import RunSummary

RUN = "the run"
_CHECKS = "the notebook's checks"
_FORGOTTEN_AFTER = timedelta(days=7)  # the problem of a table that runs leave out


def count_killed(history: History, runs: list[ReportedRun]) -> None:
    """Count the last runs that never ended, which only their reports tell of."""
    newest_first = list(takewhile(lambda run: run.ended is None, reversed(runs)))
    for run in reversed(newest_first):
        if history.counted is None or run.started > history.counted:
            _count(history, RUN, RUN, "It hung or was killed.", run.run_id, run.started)
            history.counted = run.started


def count_run(history: History, summary: RunSummary, now: datetime) -> None:
    """Count the problems of a run that ended at `now`, and close those that it no longer had.

    The problem of something that the run did not get to is left as it is.
    """
    findings = _findings(summary)
    for key, (title, text) in findings.items():
        if text:
            _count(history, key, title, text, summary.run_id, now - timedelta(seconds=summary.seconds))
        else:
            _close(history, key, "is well again")
    if not summary.problem:
        _close_forgotten(history, {RUN, *findings, *map(_key_of, summary.tables)}, now)
    started = summary.started_at.replace(tzinfo=UTC)
    history.counted = max(history.counted or started, started)


def _findings(summary: RunSummary) -> dict[str, tuple[str, str]]:
    """Return, by its key in the history, each thing that a run got to: its title, and its problem if it has one."""
    findings = {}
    if summary.problem or is_whole(summary):
        findings[RUN] = (RUN, summary.problem)
    failed_checks = "; ".join(text for ok, text in summary.findings if not ok)
    if failed_checks or not summary.problem:
        findings[_CHECKS] = (_CHECKS, failed_checks)
    tables = {_key_of(table): table for table in summary.tables}
    for key, table in tables.items():
        if table.last and not table.skipped and not table.kept_from:
            text = table_problem(table) if table.needs_attention else ""
            if text:
                text = "\n".join([text, *commands_to_run(summary, table)])
            findings[key] = (table.name, text)
    return findings


def _key_of(table: TableOutcome) -> str:
    return f"table {table.name.casefold()}"


def _close_forgotten(history: History, in_run: set[str], now: datetime) -> None:
    """Close the problems of tables that runs have left out for a week."""
    for key, problem in list(history.problems.items()):
        if key not in in_run and now - problem.seen > _FORGOTTEN_AFTER:
            _close(history, key, "is no longer among the tables that run")


def _count(history: History, key: str, title: str, text: str, run_id: str, started: datetime) -> None:
    """Record that a run had a problem. A run that is counted twice adds to it only once."""
    problem = history.problems.setdefault(key, Problem(title=title, since=started, seen=started))
    if problem.run_id != run_id:
        problem.runs += 1
    problem.text = hide_passwords(text)
    problem.run_id = run_id
    problem.seen = started


def _close(history: History, key: str, how: str) -> None:
    """Drop a problem. If the escalation list has heard of it, it is to hear of the end too."""
    problem = history.problems.pop(key, None)
    if problem and problem.told:
        history.over[problem.title] = f"{how}. It had needed attention {_how_long(problem)}."


def _how_long(problem: Problem) -> str:
    return f"for {plural(problem.runs, 'run')}, since {problem.since.astimezone(UTC):%d %b %Y, %H:%M} UTC"


def escalate(name: str, history: History, client: SmtpClient) -> None:
    """Mail the escalation list of problems that are over, and of those that last. What cannot be sent stays due."""
    if history.over:
        text = "\n\n".join(f"Over: {title} {how}" for title, how in history.over.items())
        if client.send("escalation", Message(f"{name}: Escalation over: {', '.join(history.over)}", text)):
            history.over = {}
    every = client.settings.escalate_after
    lasting = [problem for problem in history.problems.values() if problem.runs >= every]
    # One message tells of them all, so that problems which began on different nights share their reminders.
    if any(problem.runs - problem.told >= every for problem in lasting):
        titles = ", ".join(problem.title for problem in lasting)
        longest = plural(max(problem.runs for problem in lasting), "run")
        parts = [f"Unresolved {_how_long(problem)}: {problem.title}\n{problem.text}" for problem in lasting]
        parts.append(f"You will hear again in {plural(every, 'run')}, or when it is over.")
        if client.send("escalation", Message(f"{name}: Escalation after {longest}: {titles}", "\n\n".join(parts))):
            for problem in lasting:
                problem.told = problem.runs
