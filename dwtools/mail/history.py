"""What escalation remembers of a notebook's runs. It lies beside the reports, and outlasts them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple

from filelock import FileLock
from pydantic import AwareDatetime, BaseModel

from dwtools.config.connections import environment
from dwtools.config.project import project_root
from dwtools.core.address import hide_passwords
from dwtools.core.files import private_folder, replacing
from dwtools.execution import report
from dwtools.execution.run_location import RunLocation, locate
from dwtools.mail.settings import file_name

_LOCK_SECONDS = 300


class Problem(BaseModel):
    title: str
    since: AwareDatetime
    seen: AwareDatetime
    text: str = ""
    runs: int = 0
    run_id: str = ""  # the last that had it
    told: int = 0  # `runs`, when the escalation list last heard of it


class History(BaseModel):
    format: Literal[1] = 1
    counted: AwareDatetime | None = None  # the start of the latest run that `problems` takes in
    problems: dict[str, Problem] = {}
    over: dict[str, str] = {}  # what the escalation list has yet to hear the end of
    finishes: list[AwareDatetime] = []  # of recent runs that reached their end
    missed: AwareDatetime | None = None  # the last deadline that was escalated
    others: dict[str, "History"] = {}  # the same of each plan that has run, other than the notebook's usual one

    def record_finish(self, now: datetime) -> None:
        recent = [end for end in self.finishes if now - end < timedelta(days=3)]
        self.finishes = [*recent, now]


class ReportedRun(NamedTuple):
    """A run, as its report tells of it."""

    run_id: str
    started: datetime
    ended: datetime | None
    finished: bool
    plan: str


def plan_label(name: str, located: RunLocation) -> str:
    """Return the name that a run's plan has in the history. A trial into another warehouse counts as another plan."""
    if located.warehouse and located.warehouse != locate(name).warehouse:
        return hide_passwords(f"{located.plan} into {located.warehouse}")
    return located.plan


def title_of(name: str, plan: str) -> str:
    """Return what mail calls a notebook's runs of a plan."""
    if plan == locate(name).plan:
        return name
    return f"{name} ({plan or 'tables of its own'})"


def reported_runs(name: str, plan: str | None = None) -> list[ReportedRun]:
    """Return a notebook's runs, or just those of one plan, oldest first."""
    usual = locate(name).plan
    found = []
    for facts in report.runs(project_root() / "reports"):
        if facts["name"] == name and "run_id" in facts and facts["environment"] == environment():
            started = datetime.fromisoformat(facts["started"]).replace(tzinfo=UTC)
            ended = None if facts["pending"] else started + timedelta(seconds=facts["seconds"])
            found.append(ReportedRun(facts["run_id"], started, ended, facts["finished"], facts.get("plan", usual)))
    return sorted((run for run in found if plan in (None, run.plan)), key=lambda run: run.started)


@contextmanager
def history_of(name: str, plan: str, problems: list[str]) -> Iterator[History]:
    """Yield a plan's history, then save it. A full disk or a damaged file goes to `problems`, and stops no mail."""
    file = project_root() / "reports" / file_name(f".escalation-{name.replace('/', '_')}", "json")
    with ExitStack() as held:
        with suppress(OSError):
            private_folder(file.parent)
            held.enter_context(FileLock(file.with_suffix(".lock"), timeout=_LOCK_SECONDS))
        history = History()
        try:
            history = History.model_validate_json(file.read_bytes())
        except FileNotFoundError:
            pass
        except (OSError, ValueError):
            problems.append(f"{file} could not be read, so problems are counted afresh from this run.")
        yield history if plan == locate(name).plan else history.others.setdefault(plan, History())
        try:
            with replacing(file) as draft:
                draft.write_text(history.model_dump_json(indent=1), encoding="utf-8")
        except OSError as error:
            problems.append(f"{file} could not be written, so escalation may be late or repeated: {error.strerror}.")
