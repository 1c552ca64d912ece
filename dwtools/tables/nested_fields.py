"""Finding fields inside the columns that hold JSON text, such as the lists of a record."""

import re
from collections.abc import Collection

import sqlalchemy as sa

from dwtools.core.types import TEXT, UNKNOWN
from dwtools.tables.conversion.text import contains
from dwtools.tables.staged import Staged


def columns_holding(staged: Staged, fields: Collection[str]) -> list[str]:
    """Return the columns in which some value is JSON with one of these fields, at any depth."""
    places = [place for place, column in enumerate(staged.raw.columns) if column.type in (TEXT, UNKNOWN)]
    if not fields or not places:
        return []
    names = "|".join(re.escape(field).replace("\\ ", " ").replace("\\.", r'"\s*:.*"') for field in sorted(fields))
    pattern = rf'(?is)^\s*[\[{{].*"@?({names})"\s*:'
    tests = (sa.func.bool_or(contains(staged.text(place), pattern)) for place in places)
    (found,) = staged.workspace.fetch(sa.select(*tests).select_from(staged.raw.table))
    return [staged.names[place] for place, holds in zip(places, found, strict=True) if holds]
