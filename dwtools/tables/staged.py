"""A source's rows, in a workspace but not yet typed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import sqlalchemy as sa

from dwtools.core import types
from dwtools.dialects import Expression, Raw, Workspace, as_text, cast
from dwtools.tables.conversion.text import Spelling

# Working columns. They never reach a user's table.
NUMBER = "dw__number"  # unique, and in the order of reading
LINE = "dw__line"  # where the row is in its file or frame
FILE = "dw__file"  # the name of its file, in a table of several
REASON = "dw__reason"  # why the row cannot be used, or NULL
RECORD = "dw__record"  # the text of a file's row that could not be split into fields
UNSPLIT = "dw__unsplit"  # the file's reader itself refused the row
BAD_KEY = "dw__bad_key"  # its key could not be read
ZEROED = "dw__zeroed"  # names of the columns in which a zero date became NULL


@dataclass(frozen=True)
class Staged:
    workspace: Workspace
    label: str
    raw: Raw
    spelling: Spelling = field(default_factory=Spelling)
    facts: dict[str, str] = field(default_factory=dict)  # how a file was read
    left_out: tuple[str, ...] = ()  # the first cells of a file's rows that were taken for no data
    trailer: str = ""  # the last row, in which its sender states a count or totals
    declared: Mapping[str, types.Type] = field(default_factory=dict)  # by the `types=` that a file was read with
    is_unchanged: Callable[[], bool] = lambda: True  # false once a source that is read in place has been written to
    is_arrival: bool = False  # a drop folder knows it to be a new delivery, whatever earlier files it is like

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.raw.columns]

    def only(self, names: Mapping[str, str]) -> "Staged":
        """Return just these columns, under their new names."""
        raw = self.raw
        kept = [i for i, column in enumerate(raw.columns) if column.name in names]
        table = raw.table
        if len(kept) < len(raw.columns):
            pairs = [(f"{part}{i}", f"{part}{n}") for n, i in enumerate(kept) for part in "vt"]
            parts = [table.c[old].label(new) for old, new in pairs if old in table.c]
            table = self.workspace.view(sa.select(*parts, *(c for c in table.c if c.name[0] not in "vt")))
        columns = tuple(replace(raw.columns[i], name=names[raw.columns[i].name]) for i in kept)
        declared = {names[name]: type for name, type in self.declared.items() if name in names}
        return replace(self, raw=replace(raw, table=table, columns=columns), declared=declared)

    def part(self, name: str) -> Expression | None:
        """Return a column of the raw table, if it has it: `v0` has the first column's typed values, `t0` its text."""
        return self.raw.table.c.get(name)

    def detail(self, name: str, type: types.Type) -> Expression:
        """Return a working column, or NULL if this source has none."""
        found = self.part(name)
        return cast(sa.null(), type) if found is None else found

    def label_of(self, number: int) -> str:
        """Return the name of the file that a row is from, given its NUMBER."""
        file = self.part(FILE)
        if file is None:
            return self.label
        return self.workspace.scalar(sa.select(file).where(self.raw.table.c.rowid == number)) or self.label

    def text(self, index: int) -> Expression:
        """Return a column's values as the source spelled them."""
        value = self.part(f"v{index}")
        text = self.part(f"t{index}")
        spelled = [] if value is None else [as_text(value, self.raw.columns[index].type)]
        return sa.func.coalesce(*([] if text is None else [text]), *spelled, cast(sa.null(), types.TEXT))
