"""All that is known of a run, before it is judged."""

from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from dwtools.config.connections import environment
from dwtools.config.project import DEFAULT_PLAN, project_root
from dwtools.verdict.outcome import Mart, OtherPlan, TableOutcome

Rerun = tuple[str, ...]  # the parameters that lead to a plan: a name, its value, another name, and so on


def parameters_in(rerun: Rerun | None) -> dict[str, str]:
    words = rerun or ()
    return dict(zip(words[::2], words[1::2], strict=True))


@dataclass(frozen=True, repr=False)
class RunRecord:
    """The facts of a run, from which its exit status, its verdict and its commands follow."""

    run_id: str
    started_at: datetime
    seconds: float
    tables: tuple[TableOutcome, ...]
    flag: str | None = None
    problem: str = ""  # why the run did not reach its end
    rerun: Rerun | None = None  # None if its plan is in no file
    findings: tuple[tuple[bool, str], ...] = ()  # the notebook's other results, and whether each is ok
    keys_log: str | None = None  # the file, beside the report, of the keys that differed
    marts: tuple[Mart, ...] = ()
    left_out: tuple[tuple[str, str], ...] = ()  # the plan's other tables, each disabled or not selected
    logs: str | None = None  # the folder, beside the report, of each table's log
    failures: tuple[str, ...] = ()  # what it could not deliver, to workspaces or as files
    is_refused: bool = False  # before it started
    notebook: str | None = "nightly"  # the one that can resume it
    environment: str = field(default_factory=environment)
    waiting: tuple[str, ...] = ()  # the plan's other tables that have yet to load, or are older than what they read
    other_plans: tuple[OtherPlan, ...] = ()  # those that keep a flag from being 1
    plan: str = DEFAULT_PLAN  # whose run it is, for the deadline and escalation
    project: Path = field(default_factory=project_root)

    @property
    def unloaded(self) -> list[TableOutcome]:
        """The tables that it set out to load, and that did not load or could not be repaired."""
        return [table for table in self.tables if not table.loaded]

    @property
    def failed_findings(self) -> list[str]:
        return [text for ok, text in self.findings if not ok]

    @property
    def unreachable_marts(self) -> list[Mart]:
        return [mart for mart in self.marts if mart.problem]

    @property
    def unreachable_tables(self) -> set[str]:
        return {name for mart in self.unreachable_marts for name in mart.tables}
