"""Some of a source's columns, as a source of their own."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import sqlalchemy as sa

from dwtools.core.names import find, resolve
from dwtools.core.types import Column
from dwtools.dialects import Wanted, Workspace
from dwtools.tables.staged import LINE, Staged
from dwtools.tables.table import Reading, Reshaped, Table


class Selected(Reshaped):
    """Some columns of a source, with each combination of values once, from the first line that has it.

    A dimension gives its current members.
    """

    def __init__(self, source: Table, names: Mapping[str, Sequence[str]], current: bool = True) -> None:
        """`names` are listed by the option that names them."""
        super().__init__(source)
        self.names = names
        self.current = current
        wanted = [name for given in names.values() for name in given]
        self.types = {name: type for name, type in source.types.items() if find(name, wanted)}

    @contextmanager
    def open(self, workspace: Workspace, in_place: bool = False) -> Iterator[Reading]:
        with self.source.open(workspace, in_place) as whole:
            reading = whole.real(self.current)
            by_name = {column.name: column for column in reading.columns}
            found = (resolve(n, by_name, option, self.label) for option, given in self.names.items() for n in given)

            def stage(columns: Sequence[Column], wanted: Wanted) -> Staged:
                staged = reading.stage({column.name: column.name for column in columns})
                parts = list(staged.raw.table.c)
                values = [part for part in parts if part.name not in ("rowid", LINE)]
                positions = [sa.func.min(part).label(part.name) for part in parts if part.name in ("rowid", LINE)]
                table = workspace.keep(sa.select(*values, *positions).group_by(*values))
                return replace(staged, raw=replace(staged.raw, table=table))

            yield Reading(tuple(by_name[name] for name in dict.fromkeys(found)), stage, (), reading.remote)
