"""The verdict on a run, drawn from what the ledger recorded."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from dwtools.config.connections import DEFAULT_ENVIRONMENT, environment
from dwtools.config.project import DEFAULT_PLAN, project_root
from dwtools.core.names import plural
from dwtools.core.text import command_line
from dwtools.display import Result
from dwtools.display.charts import bar_panels
from dwtools.ledger.loads import LoadEntry
from dwtools.ledger.runs import COMPLETE
from dwtools.ledger.screenings import Screening
from dwtools.loading.attempt import RECENT
from dwtools.verdict.outcome import Mart, OtherPlan, TableOutcome, flags_in_words

CLEAN = 0
ATTENTION = 1
FAILED = 2


@dataclass(frozen=True, repr=False)
class RunSummary(Result):
    template = "summary"

    run_id: str
    started_at: datetime
    seconds: float
    tables: tuple[TableOutcome, ...]
    flag: str | None = None
    problem: str = ""  # why the run did not reach its end
    rerun: tuple[str, ...] | None = None  # the names and values of the parameters that lead to its plan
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
    def exit_status(self) -> int:
        if self.problem or self.failures or not all(table.loaded for table in self.tables):
            return FAILED
        if self.waiting or any(t.needs_attention for t in self.tables) or not all(ok for ok, _ in self.findings):
            return ATTENTION
        return CLEAN

    @property
    def ok(self) -> bool:
        return self.exit_status == CLEAN

    @property
    def verdict(self) -> str:
        parts = [self._own_verdict]
        if self.waiting:
            parts.append(f"{plural(len(self.waiting), 'table')} still {'waits' if len(self.waiting) == 1 else 'wait'}")
        if self.other_plans:
            parts.append("another plan is incomplete" if len(self.other_plans) == 1 else "other plans are incomplete")
        return "; ".join(parts)

    @property
    def _own_verdict(self) -> str:
        total = len(self.tables)
        loaded = sum(table.loaded for table in self.tables)
        if self.is_refused:
            return "The run was refused before it started"
        if self.problem:
            return "The run did not finish" + (f": {loaded} of {plural(total, 'table')} loaded" if total else "")
        if loaded < total:
            what = "did not load" if any(not t.loaded and not t.check for t in self.tables) else "could not be repaired"
            return f"{total - loaded} of {total} tables {what}" if total > 1 else f"{self.tables[0].name} {what}"
        if not total:
            return "; ".join(text for _, text in self.findings) or "The notebook ran to its end"
        steps = [
            step
            for step, done in (
                ("loaded", all(t.entry for t in self.tables)),
                ("verified", all(t.check and not t.attention for t in self.tables)),
            )
            if done
        ]
        which = f"{total} of {total + len(self.left_out)} tables" if self.left_out else f"All {total} tables"
        done = f"{which if total > 1 else self.tables[0].name} {' and '.join(steps) or 'done'}"
        held = sum(table.held for table in self.tables)
        repaired = sum(table.repaired for table in self.tables)
        done += f", with {plural(repaired, 'row')} repaired" if repaired else ""
        rejected = sum(t.total("rejected") for t in self.tables)
        unscreened = sum(len(t.unscreened) for t in self.tables)
        doubted = sum(bool(table.attention) for table in self.tables)
        subject = "it" if total == 1 else plural(doubted, "table")
        troubles = {
            f"{plural(held, 'row')} {'is' if held == 1 else 'are'} held": held,
            f"{plural(rejected, 'row')} {'was' if rejected == 1 else 'were'} rejected": rejected,
            f"{plural(unscreened, 'screen')} could not run": unscreened,
            "doubtful pairs wait for review": any(table.to_review for table in self.tables),
            f"{subject} {'needs' if doubted == 1 else 'need'} attention": doubted,
            "not everything was delivered": len(self.failures),
        }
        said = " and ".join(text for text, count in troubles.items() if count) or (
            "" if all(ok for ok, _ in self.findings) else "a check needs attention"
        )
        failed = sum(screen.status == "failed" for _, screen in self.screens)
        asides = [f"{plural(failed, 'screen')} failed"] * bool(failed and not said)
        return "; ".join([f"{done}, but {said}" if said else done, *asides])

    @property
    def flags(self) -> str:
        return flags_in_words(self.flag, self.marts)

    @property
    def screens(self) -> list[tuple[str, Screening]]:
        """Worst first, each with its table's name."""
        return sorted(((t.name, screen) for t in self.tables for screen in t.screens), key=lambda pair: pair[1].rank)

    @property
    def suspense(self) -> dict[str, int]:
        """The run's rows that were suspended, reprocessed and rejected."""
        suspended = sum(max((e.rows_suspended or 0 for e in (t.entry, t.check) if e), default=0) for t in self.tables)
        return {"suspended": suspended} | {n: sum(t.total(n) for t in self.tables) for n in ("reprocessed", "rejected")}

    @property
    def _out_of_reach(self) -> set[str]:
        return {name for mart in self.marts if mart.problem for name in mart.tables}

    @property
    def attention(self) -> list[TableOutcome]:
        """Worst first. Tables that were skipped, or not reached, or whose mart was not, are named apart from these."""
        apart = self._out_of_reach
        found = [t for t in self.tables if t.last and t.needs_attention and not t.skipped and t.name not in apart]
        return sorted(found, key=lambda table: table.loaded)

    @property
    def causes(self) -> list[list[TableOutcome]]:
        """`attention`, with the tables together that failed for one reason, such as a wrong password."""
        found: dict[tuple[str, str], list[TableOutcome]] = {}
        for table in self.attention:
            found.setdefault((table.status, table.failure or table.name), []).append(table)
        return list(found.values())

    @property
    def skipped(self) -> dict[str, list[str]]:
        """The tables that need one that failed, grouped by why."""
        found: dict[str, list[str]] = {}
        for table in self.tables:
            if table.skipped:
                found.setdefault(table.skipped, []).append(table.name)
        return found

    @property
    def not_loaded(self) -> dict[str, list[str]]:
        """The tables that the run did not set out to load, grouped by why."""
        kept = ((table.name, f"kept from the run {table.kept_from}") for table in self.tables if table.kept_from)
        found: dict[str, list[str]] = {}
        for name, why in (*self.left_out, *kept):
            found.setdefault(why, []).append(name)
        return found

    @property
    def restated(self) -> dict[str, list[str]]:
        """What the run changed in the past, by table."""
        return {table.name: table.restated for table in self.tables if table.restated}

    @property
    def coverage(self) -> dict[tuple[str, str, str], list[str]]:
        """The tables, grouped by what was checked, what was not, and when each was last verified in full."""
        found: dict[tuple[str, str, str], list[str]] = {}
        for table in self.tables:
            checked = table.check.checked if table.check and table.loaded else None
            unchecked = table.last.unchecked if table.last and table.loaded else "Everything."
            when = "unknown" if table.name in self._out_of_reach else "never"
            if table.verified:
                when = "in this run" if table.verified >= self.started_at else f"{table.verified:%d %b %Y}"
            row = (checked or "nothing", unchecked or ("" if checked else "It was not verified."), when)
            found.setdefault(row, []).append(table.name)
        return found

    def command(self, table: TableOutcome, *more: str) -> str | None:
        """What loads one table again."""
        load = ("run", "load", "-p", "table") if table.name.startswith("-") else ("load",)
        return self._command(*load, table.name, *more)

    def leave_to_delete(self, table: TableOutcome) -> str | None:
        """What takes a table past the delete guard once, if that halted it. In the plan, the guard would stay off."""
        return self.command(table, "-p", "max_delete", "1.0") if table.failed_with("delete_guard") else None

    def leave_to_adopt(self, table: TableOutcome) -> str | None:
        return self.command(table, "-p", "adopt", "true") if table.failed_with("needs_adopt") else None

    @property
    def resume(self) -> str | None:
        """What loads all that the run left undone, if it left anything."""
        is_undone = not all(table.loaded for table in self.tables) or (self.problem and self.flag != COMPLETE)
        if self.waiting:
            return self._command("run", self.notebook or "nightly", "--resume")
        return self._command("run", self.notebook, "--resume") if self.notebook and is_undone else None

    @property
    def beyond(self) -> list[str]:
        """Return what the run leaves incomplete beyond its own tables, as lines of text with their commands."""
        lines = []
        if self.waiting:
            step = f"To load them, run in the project's folder: {self.resume}" if self.resume else "Resume the plan."
            lines.append(f"Not loaded yet, or older than what they read: {', '.join(self.waiting)}. {step}")
        for other in self.other_plans:
            lines.append(f"{other}. Resume it or, if it will not run again, run: {self.retiring(other)}")
        return lines

    def retiring(self, other: OtherPlan) -> str:
        return other.retiring(self.rerun, self.environment)

    def _command(self, *words: str) -> str | None:
        """It names the run's own environment, plan and warehouse."""
        if self.rerun is None:
            return None
        where = ["--env", self.environment] * (self.environment != DEFAULT_ENVIRONMENT)
        given = (word for pair in zip(self.rerun[::2], self.rerun[1::2], strict=True) for word in ("-p", *pair))
        return command_line(["dwtools", *where, *words, *given])

    def charts(self) -> list[tuple[str, str]]:
        """Each recent run's totals over this run's tables."""
        by_run: dict[str, list[LoadEntry]] = {}
        for table in self.tables:
            for entry in (*table.earlier, table.entry):
                if entry and entry.run_id:
                    by_run.setdefault(entry.run_id, []).append(entry)
        runs = sorted(by_run.values(), key=lambda entries: entries[0].started_at)[-RECENT:]
        if not runs:
            return []
        kinds = ("inserted", "updated", "deleted", "suspended")
        panels: dict[str, dict[str, Sequence[float]]] = {
            "Rows changed": {
                kind: [sum(getattr(e, f"rows_{kind}") or 0 for e in run) for run in runs] for kind in kinds
            },
            "Seconds loading": {"seconds": [sum(e.seconds for e in run) for run in runs]},
        }
        labels = [f"{run[0].started_at:%d %b}\n{run[0].started_at:%H:%M}" for run in runs]
        return list(zip(panels, bar_panels(labels, panels), strict=True))

    def to_dict(self) -> dict[str, Any]:
        def plain(table: TableOutcome) -> dict[str, Any]:
            entry = table.entry.to_row() if table.entry else {}
            entry.pop("notes", None)  # its message has them
            return {k: v.isoformat() if isinstance(v, datetime) else v for k, v in entry.items()} | {
                "status": table.status,
                "repaired": table.repaired,
                "attention": table.attention,
                "screens": [asdict(screen) | {"trend": list(screen.trend)} for screen in table.screens],
            }

        return {
            "run_id": self.run_id,
            "started_at": self.started_at.isoformat(),
            "seconds": self.seconds,
            "ok": self.ok,
            "exit_status": self.exit_status,
            "verdict": self.verdict,
            "problem": self.problem,
            "failures": list(self.failures),
            "flag": self.flag,
            "marts": {mart.name: {"flag": mart.flag, "problem": mart.problem} for mart in self.marts},
            "restated": self.restated,
            "not_loaded": self.not_loaded,
            "waiting": list(self.waiting),
            "other_plans": [asdict(other) for other in self.other_plans],
            **self.suspense,
            "tables": {table.name: plain(table) for table in self.tables},
        }

    def __str__(self) -> str:
        named = [table for table in self.attention if not table.loaded] or self.attention  # as the verdict counts
        names = [table.name for table in named] if len(self.tables) > 1 else []
        skipped = sum(map(len, self.skipped.values()))
        down = [f"{mart.name} could not be reached" for mart in self.marts if mart.problem]
        apart = Counter(skipped=skipped, kept=sum(bool(table.kept_from) for table in self.tables))
        apart.update(why for _, why in self.left_out)
        details = "; ".join(filter(None, [", ".join(names), *down, *(f"{n:,} {why}" for why, n in apart.items() if n)]))
        return self.verdict + (f" ({details})" if details else "")
