"""What a consolidation can be told."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from dwtools.config.options import Names
from dwtools.loading.options import QUALITY_OPTIONS, LoadOptions


def _by_table(given: Any) -> Any:
    """Names alone ask for the defaults."""
    if isinstance(given, str | list | tuple):
        return {name: {} for name in ([given] if isinstance(given, str) else given)}
    return {n: {} if own in (None, True) else own for n, own in given.items()} if isinstance(given, dict) else given


class ConsolidateOptions(LoadOptions):
    function = "consolidate"
    takes = (*QUALITY_OPTIONS, "missing")

    sources: dict[str, Any] = Field(default_factory=dict, exclude=True)
    retired: Names = ()
    dedupe: Annotated[dict[str, dict[str, Any]], BeforeValidator(_by_table)] = Field(default_factory=dict)
    tables: dict[str, dict[str, Any]] = Field(default_factory=dict, exclude=True)

    @property
    def lasting(self) -> dict[str, Any]:
        return super().lasting | ({"dedupe": sorted(self.dedupe)} if self.dedupe else {})
