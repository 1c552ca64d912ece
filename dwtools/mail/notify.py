"""Who hears what when a run starts and ends. A problem in sending is returned, and never raised."""

import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path

from dwtools.config.project import DEFAULT_PLAN, project_root, within
from dwtools.core import journal
from dwtools.core.errors import ConfigError, Error
from dwtools.core.progress import say
from dwtools.execution import report
from dwtools.execution.run_location import locate
from dwtools.ledger import ledger
from dwtools.ledger.runs import new_run_id
from dwtools.mail.deadline import escalate_if_late, in_utc
from dwtools.mail.escalation import count_killed, count_run, escalate
from dwtools.mail.history import history_of, plan_label, reported_runs, title_of
from dwtools.mail.messages import about_error, about_run
from dwtools.mail.settings import read_settings
from dwtools.mail.smtp import Message, SmtpClient
from dwtools.runs.resume import NothingToResumeError
from dwtools.verdict.summary import RunSummary


def run_and_notify(
    name: str, plan: str, run: Callable[[], tuple[RunSummary, Path]], *, now: datetime | None = None
) -> tuple[RunSummary, Path, list[str]]:
    """Return what `run` gives, and what went wrong in sending its mail. If it raises an error, that is mailed."""
    problems = notify_starting(name, plan, now=now)
    try:
        summary, page = run()
        problems += notify(name, summary, page, now=now)
        return summary, page, problems
    except Exception as error:
        if not isinstance(error, NothingToResumeError):
            problems += notify_refused(name, error, plan, now=now)
        raise
    finally:
        for problem in dict.fromkeys(problems):
            say(problem)


def notify(name: str, summary: RunSummary, page: Path, *, now: datetime | None = None) -> list[str]:
    """Send the mail for a run that ended at `now`. The problems also go on its page."""

    def send(name: str, client: SmtpClient) -> None:
        _announce_end(name, summary, about_run(summary, page), client)

    problems = _with_client(name, now, send)
    _warn_on_page(page, problems)
    return problems


def notify_refused(name: str, error: Exception, plan: str = DEFAULT_PLAN, *, now: datetime | None = None) -> list[str]:
    """Send the mail for a run that `error` left without a summary: a refusal, or a full disk."""
    summary = RunSummary(new_run_id(), ledger.now(), 0, (), problem=_describe(error), plan=plan)

    def send(name: str, client: SmtpClient) -> None:
        _announce_end(name, summary, about_error(summary.problem, isinstance(error, ConfigError)), client)

    return _with_client(name, now, send)


def notify_starting(name: str, plan: str = DEFAULT_PLAN, *, now: datetime | None = None) -> list[str]:
    """Escalate if the last runs were all killed, since none of them could. Call it before the page is written."""

    def escalate_killed(name: str, client: SmtpClient) -> None:
        with history_of(name, plan, client.problems) as history:
            counted = history.counted
            count_killed(history, reported_runs(name, plan))
            if history.counted != counted:
                escalate(title_of(name, plan), history, client)

    return _with_client(name, now, escalate_killed)


def send_mail(summary: RunSummary, *, name: str = "nightly") -> list[str]:
    """Write a run's report, and send the mail that `dwtools run NAME` would. Return, and print, what went wrong.

    Under `dwtools run` it does nothing, since that sends the mail itself.
    """
    if journal.run_id():
        return []
    with within(summary.project):
        return _send_mail(summary, name)


def _send_mail(summary: RunSummary, name: str) -> list[str]:
    page = project_root() / "reports" / f"{Path(name).name}-{summary.run_id}.html"
    usual = locate(name)
    rerun = summary.rerun or ()
    given = dict(zip(rerun[::2], rerun[1::2], strict=True))
    # Plain papermill does not say which file listed the tables, so those count as the notebook's usual ones.
    located = usual._replace(plan=summary.plan or usual.plan, warehouse=given.get("warehouse"))
    summary = replace(summary, plan=plan_label(name, located))

    def send(name: str, client: SmtpClient) -> None:
        with suppress(OSError):  # the mail then says that it is left out
            report.write(page, name, summary, None)
        _announce_end(name, summary, about_run(summary, page), client)

    problems = _with_client(name, None, send)
    _warn_on_page(page, problems)
    for problem in problems:
        say(problem)
    return problems


def _with_client(name: str, now: datetime | None, work: Callable[[str, SmtpClient], None]) -> list[str]:
    """Do the work if the notebook's runs are mailed, and return what went wrong in it."""
    name = name.removesuffix(".ipynb")
    problems = []
    try:
        settings = read_settings()
        if settings and name in settings.notebooks:
            client = SmtpClient(settings, in_utc(now))
            problems = client.problems
            work(name, client)
    except Exception as error:
        problems.append(f"Mail was not sent. {_describe(error)}")
    return problems


def _announce_end(name: str, summary: RunSummary, message: Message, client: SmtpClient) -> None:
    """Mail the lists that hear of a run's end, and then count the run in the history and escalate what is due."""
    title = title_of(name, summary.plan)
    message = replace(message, subject=f"{title}: {message.subject}")
    if not summary.ok:
        client.send("errors", replace(message, subject=f"Error report: {message.subject}"))
    client.send("completion", message)
    with history_of(name, summary.plan, client.problems) as history:
        started = in_utc(summary.started_at)
        others = [run for run in reported_runs(name, summary.plan) if run.run_id != summary.run_id]
        earlier = [run for run in others if run.ended or run.started < started]
        escalate_if_late(name, summary.plan, history, earlier, client, client.now - timedelta(seconds=summary.seconds))
        count_killed(history, earlier)
        count_run(history, summary, client.now)
        if report.is_whole(summary):
            history.record_finish(client.now)
        escalate(title, history, client)


def _warn_on_page(page: Path, problems: list[str]) -> None:
    if problems:
        with suppress(OSError, ValueError):
            report.add_warnings(page, problems)


def _describe(error: Exception) -> str:
    """Return an error's text. Of an unforeseen error it has just the place, as that may quote a password or a value."""
    if isinstance(error, Error | OSError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    if not frames:
        return f"{type(error).__name__}."
    return f"{type(error).__name__} at {Path(frames[-1].filename).name}, line {frames[-1].lineno}."
