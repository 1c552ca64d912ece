"""What a dimension's load did."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dwtools.core.names import plural
from dwtools.loading.result import LoadResult


@dataclass(frozen=True, repr=False)
class ScdResult(LoadResult):
    """A row is `inserted` if its key was not live at its date, and `updated` if it changed a live key's history."""

    new_versions: int
    version: int  # of the dimension itself. It rises whenever history is restated.
    restated: bool = False
    completed: int = 0  # inferred members whose rows arrived
    rekeyed: int = 0  # keys in other tables that now point to another version

    @classmethod
    def totals(cls, results: Sequence[Any]) -> dict[str, Any]:
        return super().totals(results) | {
            "new_versions": sum(result.new_versions for result in results),
            "restated": any(result.restated for result in results),
        }

    def __str__(self) -> str:
        parts = [super().__str__()]
        if self.new_versions:
            parts.append(plural(self.new_versions, "new version"))
        if self.rekeyed:
            parts.append(f"{plural(self.rekeyed, 'fact')} re-keyed")
        if self.restated:
            parts.append("history restated")
        return "; ".join(parts)
