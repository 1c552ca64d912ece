"""A source's rows, copied into a workspace but not yet typed."""

from dataclasses import dataclass, field

import sqlalchemy as sa

from dwtools.core import types
from dwtools.dialects import Expression, Raw, Workspace, as_text, cast
from dwtools.tables.conversion.text import Spelling

# Working columns. They never reach a user's table.
NUMBER = "dw__number"  # unique, and in the order of reading
LINE = "dw__line"  # where the row is in its file or frame
REASON = "dw__reason"  # why the row cannot be used, or NULL
RECORD = "dw__record"  # the text of a file's row that could not be split into fields
BAD_KEY = "dw__bad_key"  # its key could not be read
ZEROED = "dw__zeroed"  # names of the columns in which a zero date became NULL


@dataclass(frozen=True)
class Staged:
    workspace: Workspace
    label: str
    raw: Raw
    spelling: Spelling = field(default_factory=Spelling)
    facts: dict[str, str] = field(default_factory=dict)  # how a file was read

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.raw.columns]

    def part(self, name: str) -> Expression | None:
        return self.raw.table.c.get(name)

    def detail(self, name: str, type: types.Type) -> Expression:
        """A working column, or NULL if this source has none."""
        found = self.part(name)
        return cast(sa.null(), type) if found is None else found

    def text(self, index: int) -> Expression:
        """A column's values as the source spelled them."""
        value, text = self.part(f"v{index}"), self.part(f"t{index}")
        spelled = [] if value is None else [as_text(value, self.raw.columns[index].type)]
        return sa.func.coalesce(*([] if text is None else [text]), *spelled, cast(sa.null(), types.TEXT))
