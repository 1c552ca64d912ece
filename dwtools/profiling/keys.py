"""Which columns identify a table's rows, date their changes, or point to another table."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core import types
from dwtools.core.names import CURSOR_NAME
from dwtools.core.types import Column, Kind
from dwtools.dialects import Workspace, cast
from dwtools.dialects.session import Reference
from dwtools.profiling.result import ColumnProfile, ForeignKey, Profile

_PAIRED_COLUMNS = 10
_PAIRS = 5
_SAMPLE_ROWS = 100_000
_PROSE = 40  # characters, on average
# For each kind of evidence of a foreign key, the share of the column's values that the parent must have.
_LEAST_SHARE = {"declared": 0, "named": 0.5, "coded": 0.9}
_LONG_CODE = 8  # characters. Small numbers and short codes would match by chance.
# Only a stamp of the last change will do: by a time of creation, updates would be missed.
_CURSOR = re.compile(
    r"(?i)(\w+_)?(row|date)?(last_?)?(updated?|modified|changed|modification)_?(at|on|date|time|ts|dt|datetime|timestamp)?"
)


def likely_cursors(columns: Sequence[Column]) -> list[str]:
    named = [c.name for c in columns if c.name.lower() == CURSOR_NAME]
    return named + [c.name for c in columns if c.type.kind in types.DATES and _CURSOR.fullmatch(c.name)]


def candidate_keys(
    workspace: Workspace, rows: sa.FromClause, count: int, columns: Sequence[Column], found: Mapping[str, ColumnProfile]
) -> tuple[list[tuple[str, ...]], list[str]]:
    """Return every key of one column and some keys of two, with a note of any limit that the search met."""
    never_null = [column for column in columns if count and not found[column.name].nulls]
    keys: list[tuple[str, ...]] = [(column.name,) for column in never_null if found[column.name].distinct == count]
    notes = []

    parts = [column for column in never_null if _may_be_part_of_key(column, found[column.name], count)]
    if len(parts) > _PAIRED_COLUMNS:
        notes.append(
            f"Pairs were tried as keys only among the first {_PAIRED_COLUMNS} columns that could be part of one."
        )
    unique = _unique_pairs(workspace, rows, count, parts[:_PAIRED_COLUMNS], found)
    pairs = list(itertools.islice(unique, _PAIRS + 1))
    if len(pairs) > _PAIRS:
        notes.append(f"Only the first {_PAIRS} keys of two columns are listed.")
    return keys + pairs[:_PAIRS], notes


def _may_be_part_of_key(column: Column, profile: ColumnProfile, count: int) -> bool:
    """Return whether a column could be half of a key. Amounts and prose are unique together only by chance."""
    is_amount = column.type.kind is Kind.FLOAT or bool(column.type.scale)
    is_prose = profile.lengths is not None and profile.lengths[1] > _PROSE
    return 1 < profile.distinct < count and not is_amount and not is_prose


def _unique_pairs(
    workspace: Workspace, rows: sa.FromClause, count: int, parts: Sequence[Column], found: Mapping[str, ColumnProfile]
) -> Iterator[tuple[str, ...]]:
    """Yield the pairs of these columns that are unique. One query on the first rows rules most pairs out."""
    pairs = [
        (a, b) for a, b in itertools.combinations(parts, 2) if found[a.name].distinct * found[b.name].distinct >= count
    ]
    if not pairs:
        return
    sample = sa.select(*(rows.c[column.name] for column in parts)).limit(_SAMPLE_ROWS).subquery()
    distinct = [func.count(sa.distinct(func.row(sample.c[a.name], sample.c[b.name]))) for a, b in pairs]
    (repeats,) = workspace.fetch(sa.select(*(func.count() - each for each in distinct)))
    for (a, b), is_repeated in zip(pairs, repeats, strict=True):
        if not is_repeated and (count <= _SAMPLE_ROWS or workspace.repeated(rows, (a, b)) is None):
            yield a.name, b.name


@dataclass(frozen=True)
class Studied:
    """A profiled table, with what finding foreign keys needs."""

    name: str
    profile: Profile
    counts: dict[str, sa.FromClause]  # of the columns that could be a key or point to one
    primary_key: tuple[str, ...]
    references: Sequence[Reference] = ()


def _bare(name: str) -> str:
    """Return a name's letters and digits, in lower case."""
    return re.sub(r"[\W_]", "", name.lower())


def _stem(name: str) -> str:
    """Return a table's name without a prefix such as dim_, and without the ending that a plural changes."""
    return re.sub(r"(?<=.)(ies|es|e|s|y)$", "", re.sub(r"^(dim|tbl)_|[\W_]", "", name.lower()))


def is_named_after(column: str, table: str, key: str) -> bool:
    """Return whether a column's name suggests that it refers to a table's key, as `order_id` does to `orders.id`."""
    pattern = rf"{re.escape(_stem(table))}(e|y)?s?(id|key|code|no|{re.escape(_bare(key))})?$"
    return re.search(pattern, _bare(column)) is not None


def foreign_keys(workspace: Workspace, tables: Sequence[Studied]) -> Iterator[ForeignKey]:
    """Yield those that are declared, that names suggest and most values bear out, or that long codes alone show."""
    for child in tables:
        for name in child.counts:
            if found := _best_foreign_key(workspace, child, child.profile.columns[name], tables):
                yield found


def _best_foreign_key(
    workspace: Workspace, child: Studied, column: ColumnProfile, tables: Sequence[Studied]
) -> ForeignKey | None:
    """Return the column's parent with the strongest evidence, and among those the one with most of its values."""
    counts = child.counts[column.name]
    ranked = []
    for parent, key, evidence in _possible_parents(child, column, tables):
        same = cast(parent.counts[key].c.value, types.TEXT) == cast(counts.c.value, types.TEXT)
        select = sa.select(func.count(), func.coalesce(func.sum(counts.c.n), 0)).where(~sa.exists().where(same))
        ((unmatched_values, orphans),) = workspace.fetch(select)
        share = 1 - unmatched_values / (column.distinct or 1)
        if share >= _LEAST_SHARE[evidence]:
            is_declared = evidence == "declared"
            rank = (is_declared, evidence == "named", share)
            ranked.append((rank, ForeignKey(child.name, column.name, parent.name, key, int(orphans), is_declared)))
    return max(ranked, key=lambda each: each[0])[1] if ranked else None


def _possible_parents(
    child: Studied, column: ColumnProfile, tables: Sequence[Studied]
) -> Iterator[tuple[Studied, str, str]]:
    """Yield each table and column that a column may point to, with the evidence. A declared one ends all guessing."""
    declared = {
        (key.parent.lower(), key.parent_columns[0].lower())
        for key in child.references
        if key.columns == (column.name,) and key.parent_columns
    }
    may_guess = column.distinct and not declared
    for parent in tables:
        keys = [parent.primary_key] if len(parent.primary_key) == 1 else parent.profile.keys[:1]
        for name in parent.counts:
            if (parent.name.lower(), name.lower()) in declared:
                yield parent, name, "declared"
            elif may_guess and (name,) in keys and (evidence := _evidence(child, column, parent, name)):
                yield parent, name, evidence


def _evidence(child: Studied, column: ColumnProfile, parent: Studied, key: str) -> str | None:
    """Return "named" if names suggest that a column points to a key, or "coded" if that holds long codes."""
    if parent is child and key == column.name:
        return None
    if parent is not child and is_named_after(column.name, parent.name, key):
        return "named"
    own_key = child.primary_key or next(iter(child.profile.keys), ())
    if own_key == (column.name,):
        return None
    if _bare(column.name) == _bare(key) and _bare(key) not in ("id", "key", "code", "no"):
        return "named"
    key_lengths = parent.profile.columns[key].lengths
    if column.lengths and key_lengths and key_lengths[0] >= _LONG_CODE:
        return "coded"
    return None
