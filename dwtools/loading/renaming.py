"""`rename=`: storing a source's column under another name."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import sqlalchemy as sa

from dwtools.capture.feed import LACKS
from dwtools.core import types
from dwtools.core.errors import ConfigError
from dwtools.core.names import find, resolve
from dwtools.dialects import cast
from dwtools.tables.staged import Staged


def new_names(source: str, names: Sequence[str], rename: Mapping[str, str], shows_all: bool) -> dict[str, str]:
    """Return the name under which each of a source's columns is stored.

    A batch that has the stored name already, such as an older file, needs no renaming.
    `shows_all` is false for a batch of events, which may lack any column.
    """
    renamed = {name: name for name in names}
    for old, new in rename.items():
        if find(old, names) or (shows_all and not find(new, names)):
            renamed[resolve(old, names, "rename", source)] = new
    for old, new in renamed.items():
        others = [stored for name, stored in renamed.items() if name != old]
        if old != new and find(new, others):
            raise ConfigError(
                f"{source} has two columns that would both be stored as {new!r}. Take {old!r} out of rename=.",
                option="rename",
                value=new,
            )
    return renamed


def with_copies(staged: Staged, copies: Mapping[str, str]) -> Staged:
    """Return the rows with a copy of some columns. `copies` gives the name of each copy's original."""
    if not copies:
        return staged
    table = staged.raw.table
    columns = list(staged.raw.columns)
    parts = []
    for name, original in copies.items():
        index = staged.names.index(original)
        for part in "vt":
            if f"{part}{index}" in table.c:
                parts.append(table.c[f"{part}{index}"].label(f"{part}{len(columns)}"))
        columns.append(replace(columns[index], name=name))
    rows = staged.workspace.view(sa.select(table, *parts))
    return replace(staged, raw=replace(staged.raw, table=rows, columns=tuple(columns)))


def rename_lacked(staged: Staged, names: Mapping[str, str]) -> Staged:
    """Return events whose lists of lacked columns have the stored names, so that those keep their stored values."""
    renamed = {old.lower(): new for old, new in names.items() if old.lower() != new.lower()}
    if not renamed:
        return staged
    index = staged.names.index(LACKS.name)
    lacked = sa.func.json_transform(sa.func.lower(staged.text(index)), '["VARCHAR"]')
    stored_names = (sa.case((sa.func.list_contains(lacked, old), new)) for old, new in renamed.items())
    both = sa.func.list_distinct(sa.func.list_concat(lacked, sa.func.list_value(*stored_names)))
    lacks = sa.case((lacked.is_not(None), cast(sa.func.to_json(both), types.TEXT)))
    table = staged.raw.table
    others = (column for column in table.c if column.name not in (f"v{index}", f"t{index}"))
    rows = staged.workspace.view(sa.select(*others, lacks.label(f"v{index}")))
    return replace(staged, raw=replace(staged.raw, table=rows))
