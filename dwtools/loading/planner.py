"""What a kind of load supplies to the write path."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa

from dwtools.capture.feed import Feed
from dwtools.core.types import Column
from dwtools.dialects import Expression, Workspace
from dwtools.ledger.schema import LedgerTable
from dwtools.loading.attempt import Attempt
from dwtools.loading.batch import Batch
from dwtools.loading.changeset import ChangeSet
from dwtools.loading.conformed import Conformed
from dwtools.loading.extract_plan import Capabilities, ExtractPlan, Verification
from dwtools.loading.options import LoadOptions
from dwtools.loading.result import LoadResult
from dwtools.loading.target import Target
from dwtools.tables import Table


class Planner(ABC):
    """Turns a batch into a change set, and writes nothing. A kind of load must supply `plan`.

    The other methods have defaults that suit a plain load. `plan` is called again if the engine refuses some rows, so
    it must be able to run twice.
    """

    ledger_tables: Sequence[LedgerTable] = ()  # made when first needed
    keeps_released_rows = True  # a held row stays in `dw_suspended` once it is released
    empties_vanished = False  # it sets a column that the source has lost to NULL, so that none goes stale
    keeps_every_change = False  # of a feed, and not just each key's last
    # Set by `plan` for a late snapshot: the columns whose history is a guess, since one snapshot lacked them.
    lacked_in_between: Collection[str] = ()

    def __init__(
        self,
        workspace: Workspace,
        attempt: Attempt,
        source: Table,
        options: LoadOptions,
        verification: Verification | None,
    ) -> None:
        self.workspace = workspace
        self.attempt = attempt
        self.source = source
        self.options = options
        self.verification = verification

    def open(self) -> None:  # noqa: B027
        """Lock and read whatever else it needs. This is called first, and may replace `source` and `options`."""

    def refresh(self) -> None:  # noqa: B027
        """Read again whatever a commit may have changed. This is called before a load is planned again."""

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(self.options.function, self.options.lasting)

    def target(self) -> Target:
        """Return the table as it is now."""
        return self.attempt.target()

    def adjust_extract(self, extract: ExtractPlan, target: Target) -> ExtractPlan:
        """Return what is to be read, if it knows more of its source than the usual rules do."""
        return extract

    @property
    def is_unordered(self) -> bool:
        """Whether its source's events may come late, or twice."""
        return isinstance(self.source, Feed) and not self.source.is_ordered

    @property
    def is_backfill(self) -> bool:
        """Whether its rows are older than those loaded before, and so do not show which columns the source has now."""
        return False

    def columns_used(self, extract: ExtractPlan, source: str) -> dict[str, list[str]]:
        """Return the columns that it works something out from, and does not just copy, by table."""
        used = [*extract.key, *extract.roles.values()]
        if extract.cursor:
            used.append(extract.cursor)
        for inputs in self.made_from.values():
            used.extend(inputs)
        return {source: [self.options.source_name(name) for name in used]}

    def reads_again(self, held: sa.FromClause) -> Expression | None:
        """Return whether a held row would be in this batch if its source still had it.

        None leaves that to the usual rules.
        """
        return None

    def gives_up(self, held: sa.FromClause) -> Expression:
        """Return whether a held row can never come again, and so is rejected."""
        return sa.false()

    @property
    def made_from(self) -> dict[str, tuple[str, ...]]:
        """The columns that it computes, each with its inputs. One with a sensitive input is masked too."""
        return self.options.made_from

    def links(self, extract: ExtractPlan) -> dict[str, tuple[str, str]]:
        """Return its columns that hold the values of another column, each with that one's table and name."""
        return {}

    def mark(
        self, rows: sa.FromClause, columns: Sequence[Column], extract: ExtractPlan
    ) -> tuple[sa.FromClause, list[str]]:
        """Add any working columns of its own to the typed rows, before duplicates of a key are settled.

        Return the rows, and the names of the added columns in which true duplicates must be equal as well.
        """
        return rows, []

    @abstractmethod
    def plan(self, conformed: Conformed, batch: Batch, target: Target, deletes: bool) -> ChangeSet:
        """Return the changes that load a batch. `deletes` says whether a stored row that the batch lacks is to go."""

    def guard(self, planned: ChangeSet) -> None:  # noqa: B027
        """Halt for any reason of its own. This is called after the guards that all loads share."""

    @property
    def memory(self) -> dict[str, Any]:
        """As JSON, what it leaves for its next load."""
        return {}

    def record(self, planned: ChangeSet) -> None:  # noqa: B027
        """Write what it keeps in its `ledger_tables`. This is called within the load's transaction."""

    def result(self, loaded: LoadResult, planned: ChangeSet) -> LoadResult:
        """Return the load's result with whatever this kind adds to it."""
        return loaded
