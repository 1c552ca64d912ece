"""The daily deadline, by which a run must have reached its end."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import NamedTuple

from dwtools.config.project import project_of, project_root, shown
from dwtools.core.errors import ConfigError
from dwtools.execution.run_location import locate
from dwtools.mail.escalation import RUN
from dwtools.mail.history import History, ReportedRun, history_of, reported_runs, title_of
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
    deadline = settings.deadline
    if not deadline:
        raise ConfigError(f"params/{settings_file().name} has no deadline to watch. Add one, as in 07:00 UTC.")
    name = settings.notebooks[0]
    client = SmtpClient(settings, now)
    with history_of(name, locate(name).plan, client.problems) as usual:
        known = [*usual.others, *(run.plan for run in reported_runs(name))]
    judged = [_judge(name, plan, client, deadline) for plan in plans_due(name, settings, known)]
    return Watched(
        met=all(met for met, _ in judged),
        verdict="\n".join(verdict for _, verdict in judged),
        problems=client.problems,
    )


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


def _judge(name: str, plan: str, client: SmtpClient, deadline: Deadline) -> tuple[bool, str]:
    """Return whether a plan met the last deadline, and the verdict."""
    now = client.now
    due = deadline.last(now)
    window_start = due - client.settings.window
    title = title_of(name, plan)
    with history_of(name, plan, client.problems) as history:
        runs = reported_runs(name, plan)
        finishes = [end for end in _finishes(history, runs) if window_start < end <= now]
        if any(end <= due for end in finishes):
            return True, f"{title} met the deadline of {_local(due, deadline)}."
        stopped = history.problems.get(RUN)
        if finishes:
            why = f"The run ended at {_local(min(finishes), deadline)}."
        elif runs and runs[-1].ended is None:
            why = f"The last run, of {_local(runs[-1].started, deadline)}, is still going, or was killed."
        elif stopped and stopped.seen > window_start:
            why = f"The run did not finish. {stopped.text}"
        else:
            why = f"No whole run has finished since {_local(window_start, deadline)}. Check the scheduler."
            if any(run.plan != plan and run.started > window_start for run in reported_runs(name)):
                why += f" Only a run of {plan} counts. To watch others, list them as plans in {settings_file().name}."
        return False, _escalate_miss(title, history, client, deadline, why)


def escalate_if_late(
    name: str, plan: str, history: History, earlier: list[ReportedRun], client: SmtpClient, started: datetime
) -> None:
    """Escalate if a run that ends now was needed for the last deadline. `history` does not have this run yet."""
    settings = client.settings
    now = client.now
    deadline = settings.deadline
    if not deadline or name != settings.notebooks[0]:
        return
    if plan not in plans_due(name, settings, [plan]):
        return
    due = deadline.last(now)
    activity = [*history.finishes, *(run.started for run in earlier)]
    if history.counted:
        activity.append(history.counted)
    is_first = all(instant > due for instant in activity)  # the project had never run when the deadline passed
    is_for_next = deadline.next(now) - now < settings.window
    if now == due or (started > due and (is_first or is_for_next)):
        return
    was_met = any(due - settings.window < end <= due for end in _finishes(history, earlier))
    if not was_met:
        _escalate_miss(title_of(name, plan), history, client, deadline, f"The run ended at {_local(now, deadline)}.")


def _finishes(history: History, runs: list[ReportedRun]) -> list[datetime]:
    return [*history.finishes, *(run.ended for run in runs if run.ended and run.finished)]


def _escalate_miss(title: str, history: History, client: SmtpClient, deadline: Deadline, why: str) -> str:
    """Mail the escalation list, unless it has heard of this deadline already, and return the verdict."""
    due = deadline.last(client.now)
    what = f"missed the deadline of {_local(due, deadline)}"
    verdict = f"{title} {what}. {why}"
    message = Message(f"{title}: Escalation: {what}", f"{verdict}\n\nReports: {project_root() / 'reports'}")
    if history.missed != due and client.send("escalation", message):
        history.missed = due
    return verdict


def _local(instant: datetime, deadline: Deadline) -> str:
    return f"{instant.astimezone(deadline.zone):%d %b %Y, %H:%M %Z}"


def in_utc(now: datetime | None) -> datetime:
    """Return a time in UTC, by default the present. One without a zone is in UTC already, like the ledger's."""
    if now is None:
        return datetime.now(UTC)
    if now.tzinfo:
        return now.astimezone(UTC)
    return now.replace(tzinfo=UTC)
