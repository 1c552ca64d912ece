"""What an aggregate or a cube can be told."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, model_validator

from dwtools.config.scalars import names_in
from dwtools.core.errors import ConfigError
from dwtools.facts.measures import Measures, measured
from dwtools.loading.options import DATABASE_OPTIONS, FILE_OPTIONS, LoadOptions

MOST_CUBED = 8  # each column doubles the levels


def _by(given: Any) -> Any:
    given = names_in(given)
    items = list(given.values()) if isinstance(given, Mapping) else given
    if not isinstance(items, list | tuple) or not all(isinstance(item, str | int) for item in items):
        raise ValueError("it should be a list of columns, or a mapping from new names to columns")
    if not items:
        raise ValueError("it should name at least one column. A cube holds the grand total too")
    return given


class AggregateOptions(LoadOptions):
    function: ClassVar[str] = "aggregate"
    takes = (*FILE_OPTIONS, *DATABASE_OPTIONS, "hashed")

    by: Annotated[tuple[str, ...] | dict[str, str], BeforeValidator(_by)]
    measures: Measures

    @property
    def made_from(self) -> dict[str, tuple[str, ...]]:
        by = self.by if isinstance(self.by, dict) else {}
        return {name: (item, item.rpartition(".")[2]) for name, item in by.items()} | measured(self.measures)


class CubeOptions(AggregateOptions):
    function: ClassVar[str] = "cube"

    @model_validator(mode="after")
    def _is_small(self) -> Self:
        if len(self.by) > MOST_CUBED:
            raise ConfigError(
                f"by= names {len(self.by)} columns, and a cube takes at most {MOST_CUBED}, since each doubles its "
                "levels. Name fewer, or use dw.aggregate.",
                option="by",
            )
        return self
