"""The source of a ragged hierarchy."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from dwtools.core.errors import ConfigError
from dwtools.core.names import is_ours, resolve
from dwtools.core.types import TEXT, UNKNOWN, Column
from dwtools.dialects import Wanted, Workspace
from dwtools.tables import Table
from dwtools.tables.conversion.rows import convert
from dwtools.tables.staged import Staged
from dwtools.tables.table import Reading, Reshaped, check_names


class Nodes(Reshaped):
    """A source without the columns that dwtools added. A dimension gives its current members."""

    def __init__(self, source: Table, key: Sequence[str] | None, parent: str) -> None:
        super().__init__(source)
        self.key = key
        self.parent = parent

    @contextmanager
    def open(self, workspace: Workspace, in_place: bool = False) -> Iterator[Reading]:
        with self.source.open(workspace, in_place) as whole:
            reading = whole.real(current=True)
            own = tuple(column for column in reading.columns if not is_ours(column.name))
            names = [column.name for column in own]
            check_names(self.label, names)
            given = [name for name in reading.usual_key if name in names] if self.key is None else self.key
            if len(given) != 1:
                raise ConfigError(
                    f"A node of {self.label} must be known by one column, as its parent is. Name key=.", option="key"
                )
            key = resolve(given[0], names, "key", self.label)
            parent = resolve(self.parent, names, "parent", self.label)
            if key == parent:
                raise ConfigError(
                    f"parent= names {key!r}, the key of {self.label}. Name the column that points to it.",
                    option="parent",
                    value=key,
                )

            def stage(columns: Sequence[Column], wanted: Wanted) -> Staged:
                return _read_alike(reading.stage({column.name: column.name for column in columns}), key, parent)

            yield Reading(own, stage, reading.primary_key, reading.remote)


def _read_alike(staged: Staged, key: str, parent: str) -> Staged:
    """Read parents of no declared type as text, if the keys are text. As numbers, 1.1 and 1.10 would be one."""
    columns = staged.raw.columns
    untyped = staged.raw.columns[staged.names.index(parent)]
    if untyped.type != UNKNOWN or convert(staged.only({key: key}), key=[key]).columns[0].type != TEXT:
        return staged
    columns = tuple(replace(column, type=TEXT) if column is untyped else column for column in columns)
    return replace(staged, raw=replace(staged.raw, columns=columns))
