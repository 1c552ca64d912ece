"""The options of `dw.consolidate`."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from dwtools.config.options import Names
from dwtools.core.names import find
from dwtools.loading.options import QUALITY_OPTIONS, LoadOptions


def _by_table(given: Any) -> Any:
    """Return `dedupe=` as options by table. A name alone asks for the defaults."""
    if isinstance(given, str):
        return {given: {}}
    if isinstance(given, list | tuple):
        return {name: {} for name in given}
    if isinstance(given, dict):
        return {name: {} if own in (None, True) else own for name, own in given.items()}
    return given


class ConsolidateOptions(LoadOptions):
    function = "consolidate"
    takes = (*QUALITY_OPTIONS, "missing")

    sources: dict[str, Any] = Field(default_factory=dict, exclude=True)
    retired: Names = ()
    dedupe: Annotated[dict[str, dict[str, Any]], BeforeValidator(_by_table)] = Field(default_factory=dict)
    tables: dict[str, dict[str, Any]] = Field(default_factory=dict, exclude=True)

    def of_table(self, name: str) -> dict[str, Any]:
        """Return the options that `tables=` gives to one target table."""
        return self.tables.get(find(name, self.tables) or "", {})

    @property
    def lasting(self) -> dict[str, Any]:
        return super().lasting | ({"dedupe": sorted(self.dedupe)} if self.dedupe else {})
