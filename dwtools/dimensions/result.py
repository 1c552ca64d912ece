"""What a dimension's load did."""

from dataclasses import dataclass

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

    def __str__(self) -> str:
        added = f"; {plural(self.new_versions, 'new version')}" if self.new_versions else ""
        added += f"; {plural(self.rekeyed, 'fact')} re-keyed" if self.rekeyed else ""
        return super().__str__() + added + ("; history restated" if self.restated else "")
