"""Null markers: what a file writes for no value, such as NULL or NA."""

from dataclasses import replace

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core.names import resolve
from dwtools.tables.conversion.text import SPACES
from dwtools.tables.files.options import FileOptions
from dwtools.tables.staged import Staged


def with_nulls(staged: Staged, options: FileOptions) -> Staged:
    """Return the rows with the markers in `nulls=` as NULL."""
    if not options.nulls:
        return staged
    if isinstance(options.nulls, dict):
        for name in options.nulls:
            resolve(name, staged.names, "nulls", staged.label)
    table = staged.raw.table
    parts = dict(table.c.items())
    for i, name in enumerate(staged.names):
        if markers := options.nulls_of(name):
            text = table.c[f"t{i}"]
            parts[text.name] = sa.case((func.trim(text, SPACES).not_in(markers), text)).label(text.name)
    return replace(staged, raw=replace(staged.raw, table=staged.workspace.by_column(sa.select(*parts.values()))))
