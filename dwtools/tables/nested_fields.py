"""Finding fields inside the columns that hold JSON text, such as the lists of a record."""

import operator
import re
from collections.abc import Collection
from itertools import takewhile

import sqlalchemy as sa

from dwtools.core.types import TEXT, UNKNOWN
from dwtools.tables.conversion.text import contains
from dwtools.tables.staged import Staged


def columns_holding(staged: Staged, fields: Collection[str]) -> list[str]:
    """Return the columns in which some value is JSON with one of these fields, at any depth."""
    places = [place for place, column in enumerate(staged.raw.columns) if column.type in (TEXT, UNKNOWN)]
    if not fields or not places:
        return []
    tests = (sa.func.bool_or(contains(staged.text(place), _pattern(staged.names[place], fields))) for place in places)
    (found,) = staged.workspace.fetch(sa.select(*tests).select_from(staged.raw.table))
    return [staged.names[place] for place, holds in zip(places, found, strict=True) if holds]


def _pattern(column: str, fields: Collection[str]) -> str:
    """Return the pattern of JSON that has one of the fields. Within `kin.old`, the field `kin.ssn` is just `ssn`."""
    own = column.casefold().split(".")
    names = []
    for field in sorted(fields):
        *parents, last = field.casefold().split(".")
        shared = len(list(takewhile(bool, map(operator.eq, parents, own))))
        names.append(r'"\s*:.*"'.join(re.escape(part).replace("\\ ", " ") for part in (*parents[shared:], last)))
    return rf'(?is)^\s*[\[{{].*"@?({"|".join(names)})"\s*:'
