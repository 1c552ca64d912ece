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
from dwtools.mail.deadline import in_utc, judge_end
from dwtools.mail.escalation import count_killed, count_run, escalate
from dwtools.mail.history import history_of, pages_of, plan_label, title_of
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
        problems += [] if isinstance(error, NothingToResumeError) else notify_refused(name, error, plan, now=now)
        raise
    finally:
        for problem in dict.fromkeys(problems):
            say(problem)


def notify(name: str, summary: RunSummary, page: Path, *, now: datetime | None = None) -> list[str]:
    """Send the mail for a run that ended at `now`. The problems also go on its page."""

    def ended(name: str, post: SmtpClient) -> None:
        _ended(name, summary, about_run(summary, page), post)

    return _shown(page, _mailing(name, now, ended))


def notify_refused(name: str, error: Exception, plan: str = DEFAULT_PLAN, *, now: datetime | None = None) -> list[str]:
    """Send the mail for a run that `error` left without a summary: a refusal, or a full disk."""
    summary = RunSummary(new_run_id(), ledger.now(), 0, (), problem=_describe(error), plan=plan)

    def ended(name: str, post: SmtpClient) -> None:
        _ended(name, summary, about_error(summary.problem, isinstance(error, ConfigError)), post)

    return _mailing(name, now, ended)


def notify_starting(name: str, plan: str = DEFAULT_PLAN, *, now: datetime | None = None) -> list[str]:
    """Escalate if the last runs were all killed, since none of them could. Call it before the page is written."""

    def starting(name: str, post: SmtpClient) -> None:
        with history_of(name, plan, post.problems) as history:
            counted = history.counted
            count_killed(history, pages_of(name, plan))
            if history.counted != counted:
                escalate(title_of(name, plan), history, post)

    return _mailing(name, now, starting)


def send_mail(summary: RunSummary, *, name: str = "nightly") -> list[str]:
    """Write a run's report, and send the mail that `dwtools run NAME` would. Returns, and prints, what went wrong.

    Under `dwtools run` it does nothing, since that sends the mail itself.
    """
    if journal.run_id():
        return []
    with within(summary.project):
        return _send_mail(summary, name)


def _send_mail(summary: RunSummary, name: str) -> list[str]:
    page = project_root() / "reports" / f"{Path(name).name}-{summary.run_id}.html"
    usual = locate(name)
    given = dict(zip((summary.rerun or ())[::2], (summary.rerun or ())[1::2], strict=True))
    # Plain papermill does not say which file listed the tables, so those count as the notebook's usual ones.
    located = usual._replace(plan=summary.plan or usual.plan, warehouse=given.get("warehouse"))
    summary = replace(summary, plan=plan_label(name, located))

    def ended(name: str, post: SmtpClient) -> None:
        with suppress(OSError):  # the mail then says that it is left out
            report.write(page, name, summary, None)
        _ended(name, summary, about_run(summary, page), post)

    problems = _shown(page, _mailing(name, None, ended))
    for problem in problems:
        say(problem)
    return problems


def _mailing(name: str, now: datetime | None, work: Callable[[str, SmtpClient], None]) -> list[str]:
    name = name.removesuffix(".ipynb")
    problems = []
    try:
        if (settings := read_settings()) and name in settings.notebooks:
            post = SmtpClient(settings, in_utc(now))
            problems = post.problems
            work(name, post)
    except Exception as error:
        problems.append(f"Mail was not sent. {_describe(error)}")
    return problems


def _ended(name: str, summary: RunSummary, letter: Message, post: SmtpClient) -> None:
    title = title_of(name, summary.plan)
    letter = replace(letter, subject=f"{title}: {letter.subject}")
    if not summary.ok:
        post.send("errors", replace(letter, subject=f"Error report: {letter.subject}"))
    post.send("completion", letter)
    with history_of(name, summary.plan, post.problems) as history:
        started = in_utc(summary.started_at)
        pages = pages_of(name, summary.plan)
        earlier = [p for p in pages if p.run_id != summary.run_id and (p.ended or p.started < started)]
        judge_end(name, summary.plan, history, earlier, post, post.now - timedelta(seconds=summary.seconds))
        count_killed(history, earlier)
        count_run(history, summary, post.now)
        if report.is_whole(summary):
            history.finished(post.now)
        escalate(title, history, post)


def _shown(page: Path, problems: list[str]) -> list[str]:
    if problems:
        with suppress(OSError, ValueError):
            report.add_warnings(page, problems)
    return problems


def _describe(error: Exception) -> str:
    """An unforeseen error's message is left out, since it may quote a password or a value."""
    if isinstance(error, Error | OSError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)[-1:]
    return type(error).__name__ + "".join(f" at {Path(f.filename).name}, line {f.lineno}" for f in frames) + "."
