"""The daily deadline, by which a run must have reached its end."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import NamedTuple

from dwtools.config.project import project_of, project_root, shown
from dwtools.core.errors import ConfigError
from dwtools.execution.run_location import locate
from dwtools.mail.escalation import RUN
from dwtools.mail.history import History, Page, history_of, pages_of, title_of
from dwtools.mail.settings import Deadline, Settings, required_settings, settings_file
from dwtools.mail.smtp import Message, SmtpClient


class Watched(NamedTuple):
    met: bool
    verdict: str
    problems: list[str]  # in sending


def watch(now: datetime | None = None) -> Watched:
    """Judge the last deadline that has passed, and escalate it, once, if it was missed."""
    settings = required_settings()
    now = in_utc(now)
    if not (deadline := settings.deadline):
        raise ConfigError(f"params/{settings_file().name} has no deadline to watch. Add one, as in 07:00 UTC.")
    name = settings.notebooks[0]
    post = SmtpClient(settings, now)
    with history_of(name, locate(name).plan, post.problems) as usual:
        known = [*usual.others, *(page.plan for page in pages_of(name))]
    judged = [_judge(name, plan, post, deadline) for plan in plans_due(name, settings, known)]
    return Watched(all(met for met, _ in judged), "\n".join(verdict for _, verdict in judged), post.problems)


def plans_due(name: str, settings: Settings, known: Iterable[str]) -> list[str]:
    """Return the plans that must each meet the deadline, given those that have run.

    The settings may name them. If not, it is the notebook's usual plan or, without that, each whose file is there.
    """
    if settings.plans:
        return [shown(project_of(plan).plan) for plan in settings.plans]
    usual = locate(name).plan
    if (project_root() / usual).exists():
        return [usual]
    return sorted({plan for plan in known if (project_root() / plan).is_file()}) or [usual]


def _judge(name: str, plan: str, post: SmtpClient, deadline: Deadline) -> tuple[bool, str]:
    """Return whether a plan met the last deadline, and the verdict."""
    now = post.now
    due = deadline.last(now)
    opens = due - post.settings.window
    title = title_of(name, plan)
    with history_of(name, plan, post.problems) as history:
        pages = pages_of(name, plan)
        finishes = [end for end in _finishes(history, pages) if opens < end <= now]
        if any(end <= due for end in finishes):
            return True, f"{title} met the deadline of {_local(due, deadline)}."
        if finishes:
            why = f"The run ended at {_local(min(finishes), deadline)}."
        elif pages and pages[-1].ended is None:
            why = f"The last run, of {_local(pages[-1].started, deadline)}, is still going, or was killed."
        elif (stopped := history.problems.get(RUN)) and stopped.seen > opens:
            why = f"The run did not finish. {stopped.text}"
        else:
            why = f"No whole run has finished since {_local(opens, deadline)}. Check the scheduler."
            if any(page.plan != plan and page.started > opens for page in pages_of(name)):
                why += f" Only a run of {plan} counts. To watch others, list them as plans in {settings_file().name}."
        return False, _missed(title, history, post, deadline, why)


def judge_end(name: str, plan: str, history: History, pages: list[Page], post: SmtpClient, started: datetime) -> None:
    """Escalate if a run that ends now was needed for the last deadline. `history` and `pages` are of earlier runs."""
    settings = post.settings
    now = post.now
    if not (deadline := settings.deadline) or name != settings.notebooks[0]:
        return
    if plan not in plans_due(name, settings, [plan]):
        return
    due = deadline.last(now)
    known = [*filter(None, [history.counted]), *history.finishes, *(page.started for page in pages)]
    is_first = all(instant > due for instant in known)  # the project had never run when the deadline passed
    is_for_next = deadline.next(now) - now < settings.window
    if now == due or (started > due and (is_first or is_for_next)):
        return
    if not any(due - settings.window < end <= due for end in _finishes(history, pages)):
        _missed(title_of(name, plan), history, post, deadline, f"The run ended at {_local(now, deadline)}.")


def _finishes(history: History, pages: list[Page]) -> list[datetime]:
    return [*history.finishes, *(page.ended for page in pages if page.ended and page.finished)]


def _missed(name: str, history: History, post: SmtpClient, deadline: Deadline, why: str) -> str:
    due = deadline.last(post.now)
    what = f"missed the deadline of {_local(due, deadline)}"
    verdict = f"{name} {what}. {why}"
    letter = Message(f"{name}: Escalation: {what}", f"{verdict}\n\nReports: {project_root() / 'reports'}")
    if history.missed != due and post.send("escalation", letter):
        history.missed = due
    return verdict


def _local(instant: datetime, deadline: Deadline) -> str:
    return f"{instant.astimezone(deadline.zone):%d %b %Y, %H:%M %Z}"


def in_utc(now: datetime | None) -> datetime:
    """A time without a zone is in UTC, like the ledger's."""
    return datetime.now(UTC) if now is None else now.astimezone(UTC) if now.tzinfo else now.replace(tzinfo=UTC)
