"""The tables of a run's plan that it does not load itself."""

from collections.abc import Mapping
from dataclasses import dataclass

from dwtools.ledger.ledger import Ledger
from dwtools.ledger.schema import PASSED

DISABLED = "disabled"
UNSELECTED = "not selected"
KEPT = "kept"
RETIRED = "retired"  # said later of all of a run's tables, when its plan will not run again


@dataclass(frozen=True)
class Passed:
    reason: str
    loaded_by: str | None = None  # the run whose load is kept


def write_passed(ledger: Ledger, run_id: str, tables: Mapping[str, Passed]) -> None:
    for name, passed in tables.items():
        ledger.insert(PASSED, run_id=run_id, table_name=name, **vars(passed))


def read_passed(ledger: Ledger, run_id: str, reason: str) -> dict[str, Passed]:
    """Return the tables that a run did not load for this reason, by their names in lower case."""
    rows = ledger.rows(PASSED, run_id=run_id, reason=reason) if ledger.has(PASSED) else []
    return {row["table_name"].casefold(): Passed(reason, row["loaded_by"]) for row in rows}
