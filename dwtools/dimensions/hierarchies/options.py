"""What the load of a hierarchy can be told, in Python and in the plan alike."""

from typing import Literal, Self

from pydantic import model_validator

from dwtools.config.options import Names
from dwtools.core.errors import ConfigError
from dwtools.loading.options import QUALITY_OPTIONS, SOURCE_OPTIONS, LoadOptions


class HierarchyOptions(LoadOptions):
    function = "hierarchy"
    takes = (*SOURCE_OPTIONS, *QUALITY_OPTIONS, "key", "missing", "rename")
    can_keep_missing = False

    missing: Literal["delete", "keep"] | None = "delete"
    levels: Names = ()
    parent: str | None = None
    label: str | None = None

    @model_validator(mode="after")
    def _one_shape(self) -> Self:
        levels = {name.casefold() for name in self.levels}
        if self.missing == "keep":
            raise ConfigError(
                'A hierarchy is worked out from its whole source, so missing="keep" does not apply.', option="missing"
            )
        if bool(levels) == bool(self.parent):
            raise ConfigError(
                "Give either levels=, top first, for fixed levels, or parent= for a ragged hierarchy.",
                option=("levels", "parent"),
            )
        if levels and not 2 <= len(levels) == len(self.levels):
            raise ConfigError(
                "levels= should name two columns or more, each once, with the top first.", option="levels"
            )
        if levels and self.label:
            raise ConfigError(
                "label= goes with parent=, and not with levels=. Leave it out.", option=("label", "parent", "levels")
            )
        if levels and self.key is not None and {name.casefold() for name in self.key} != levels:
            raise ConfigError(
                "The levels are the key of their table, so key= does not apply. Leave it out.", option="key"
            )
        return self
