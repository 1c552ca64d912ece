"""What a fact's load did."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from dwtools.core.names import plural
from dwtools.core.notes import Note
from dwtools.dimensions.lookups.key_lookup import Misses
from dwtools.loading.result import LoadResult


@dataclass(frozen=True, repr=False)
class FactResult(LoadResult):
    lookups: Mapping[str, Misses]  # by the name of the key's column

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"lookups": {name: asdict(misses) for name, misses in self.lookups.items()}}

    def __str__(self) -> str:
        totals = {
            what: sum(getattr(misses, what.replace(" ", "_")) for misses in self.lookups.values())
            for what in ("inferred", "unknown", "not available")
        }
        said = ", ".join(f"{count:,} {what}" for what, count in totals.items() if count)
        return super().__str__() + (f"; lookups: {said}" if said else "")


def as_fact(result: LoadResult) -> FactResult:
    """Return a load's result as a fact's. Before a drop folder's first file, nothing has been looked up."""
    return result if isinstance(result, FactResult) else FactResult(**vars(result), lookups={})


def notes_on(lookups: Mapping[str, Misses]) -> Iterator[Note]:
    for name, misses in lookups.items():
        if misses.inferred:
            rows = plural(misses.inferred, "row")
            yield Note(f"{name}: inferred members of {misses.dimension} stand in for {rows}.")
        if misses.inferred and misses.new_members:
            new = plural(misses.new_members, "new inferred member")
            yield Note(
                f"{name}: {misses.dimension} has {new}.", planned=f"{name}: {misses.dimension} would have {new}."
            )
        if misses.unknown:
            rows = plural(misses.unknown, "row")
            yield Note(f"{name}: the unknown member of {misses.dimension} stands in for {rows}.")
        if misses.undated:
            rows = f"{name}: {plural(misses.undated, 'row')} without a time"
            yield Note(f"{rows} took the current version.", planned=f"{rows} would take the current version.")
