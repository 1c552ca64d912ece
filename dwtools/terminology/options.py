"""What the load of a code system or a map can be told, in Python and in the plan alike."""

from typing import Literal

from dwtools.config.options import Names
from dwtools.dimensions.options import HISTORY_OPTIONS, ScdOptions
from dwtools.loading.options import QUALITY_OPTIONS, SOURCE_OPTIONS
from dwtools.quality.codes import DISPLAY, PARENT, SOURCE_CODE, SYSTEM_CODE, TARGET_CODE

PREFIX = "prefix"


class ReleaseOptions(ScdOptions):
    takes = (*SOURCE_OPTIONS, *QUALITY_OPTIONS, *HISTORY_OPTIONS, "missing", "rename", "deleted", "reason")

    missing: Literal["delete", "keep"] | None = "delete"


class SystemOptions(ReleaseOptions):
    function = "code_system"

    key: Names | None = (SYSTEM_CODE,)
    code: str = SYSTEM_CODE
    display: str | None = None
    parent: str | None = None  # a column, or PREFIX

    @property
    def made_from(self) -> dict[str, tuple[str, ...]]:
        return {
            SYSTEM_CODE: (self.code,),
            DISPLAY: (self.display or DISPLAY,),
            PARENT: (self.code, self.parent or PARENT),
        }


class MapOptions(ReleaseOptions):
    function = "code_map"

    key: Names | None = (SOURCE_CODE, TARGET_CODE)
    source_code: str = SOURCE_CODE
    target_code: str = TARGET_CODE
    no_code: Names = ()

    @property
    def made_from(self) -> dict[str, tuple[str, ...]]:
        return {SOURCE_CODE: (self.source_code,), TARGET_CODE: (self.target_code,)}
