"""How a screen fared in a load."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from dwtools.ledger.screenings import STATUSES


@dataclass(frozen=True)
class ScreenResult:
    """How a screen, or a column's codes, fared in a load. It holds no values."""

    screen: str
    message: str
    severity: str
    action: str
    status: str
    checked: int
    failed: int
    problem: str = ""
    is_per_row: bool = True
    is_share: bool = False  # it allows some rows to fail
    retries: int | None = None

    @property
    def finding(self) -> str:
        if self.status == "could not run":
            return f"The screen {self.screen} could not run. {self.problem}"
        rows = f" in {self.failed:,} of {self.checked:,} rows" if self.is_per_row else ""
        return f"The screen {self.screen} failed{rows}: {self.message}"

    @property
    def halts(self) -> bool:
        """Whether it halts its load. A screen that guards the table is not passed over because it could not run."""
        if self.status == "could not run":
            return self.action != "tag"
        return self.status == "failed" and self.action == "halt"


def together(checks: Sequence[ScreenResult]) -> ScreenResult:
    """Return how one screen fared over several loads."""
    worst = min(checks, key=lambda check: STATUSES.index(check.status))
    return replace(worst, checked=sum(check.checked for check in checks), failed=sum(check.failed for check in checks))
