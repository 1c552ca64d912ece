"""The rules of the verdict. Those for one table are `TableOutcome.loaded` and `TableOutcome.needs_attention`."""

from dwtools.ledger.parts import DISABLED
from dwtools.ledger.runs import COMPLETE
from dwtools.verdict.outcome import TableOutcome
from dwtools.verdict.record import RunRecord


def has_failed(run: RunRecord) -> bool:
    """Return whether the run stopped early, or failed to load or deliver something."""
    return bool(run.problem or run.failures or run.unloaded)


def needs_attention(run: RunRecord) -> bool:
    """Return whether something is wrong, stale or missing, even if nothing failed."""
    return bool(run.waiting or run.failed_findings) or any(table.needs_attention for table in run.tables)


def tables_to_look_at(run: RunRecord) -> list[TableOutcome]:
    """Return the tables that need attention for a reason of their own, with those that did not load first.

    Tables that were skipped or not reached, or whose mart was not reached, are reported apart from these.
    """
    unreachable = run.unreachable_tables
    tried = [table for table in run.tables if table.last and not table.skipped and table.name not in unreachable]
    return sorted((table for table in tried if table.needs_attention), key=lambda table: table.loaded)


def left_work_undone(run: RunRecord) -> bool:
    """Return whether a resume would have anything of this run's to finish."""
    return bool(run.unloaded) or (bool(run.problem) and run.flag != COMPLETE)


def selects_every_table(run: RunRecord) -> bool:
    """Return whether the run left out no table but those that its plan disables."""
    return all(reason == DISABLED for _, reason in run.left_out)
