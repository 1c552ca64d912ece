"""What the load of a code system or a map can be told, in Python and in the plan alike."""

from typing import Literal, Self

from pydantic import model_validator

from dwtools.config.options import Names
from dwtools.core.errors import ConfigError
from dwtools.dimensions.options import ScdOptions
from dwtools.quality.codes import SOURCE_CODE, SYSTEM_CODE, TARGET_CODE

PREFIX = "prefix"


class ReleaseOptions(ScdOptions):
    missing: Literal["delete", "keep"] | None = "delete"

    @model_validator(mode="after")
    def _whole(self) -> Self:
        own_key = ["key"] * (self.key != type(self).model_fields["key"].default)
        if unsuited := own_key + [n for n in ("cursor", "capture", "effective", "interval") if getattr(self, n)]:
            raise ConfigError(f"A release is read whole, by its codes, so {unsuited[0]}= does not apply. Leave it out.")
        return self


class SystemOptions(ReleaseOptions):
    key: Names | None = (SYSTEM_CODE,)
    code: str = SYSTEM_CODE
    display: str | None = None
    parent: str | None = None  # a column, or PREFIX


class MapOptions(ReleaseOptions):
    key: Names | None = (SOURCE_CODE, TARGET_CODE)
    source_code: str = SOURCE_CODE
    target_code: str = TARGET_CODE
    no_code: Names = ()
