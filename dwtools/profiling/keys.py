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
_TRIAL_ROWS = 100_000
_PROSE = 40  # characters, on average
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
    """Every key of one column, and keys of two that each is not, with a note of any limit that the search met."""
    full = [c for c in columns if count and not found[c.name].nulls]
    keys: list[tuple[str, ...]] = [(c.name,) for c in full if found[c.name].distinct == count]

    def may_identify(column: Column) -> bool:
        """Amounts and prose are unique together only by chance."""
        profile = found[column.name]
        is_prose = profile.lengths is not None and profile.lengths[1] > _PROSE
        return (
            1 < profile.distinct < count
            and column.type.kind is not Kind.FLOAT
            and not column.type.scale
            and not is_prose
        )

    parts = [c for c in full if may_identify(c)]
    pairs = [
        (a, b)
        for a, b in itertools.combinations(parts[:_PAIRED_COLUMNS], 2)
        if found[a.name].distinct * found[b.name].distinct >= count
    ]
    notes = [f"Pairs were tried as keys only among the first {_PAIRED_COLUMNS} columns that could be part of one."] * (
        len(parts) > _PAIRED_COLUMNS
    )
    if pairs:
        trial = sa.select(*(rows.c[c.name] for c in parts[:_PAIRED_COLUMNS])).limit(_TRIAL_ROWS).subquery()
        (repeats,) = workspace.fetch(
            sa.select(
                *(func.count() - func.count(sa.distinct(func.row(trial.c[a.name], trial.c[b.name]))) for a, b in pairs)
            )
        )
        hopeful = (pair for pair, repeated in zip(pairs, repeats, strict=True) if not repeated)
        unique = list(
            itertools.islice(
                (p for p in hopeful if count <= _TRIAL_ROWS or workspace.repeated(rows, p) is None), _PAIRS + 1
            )
        )
        keys += [(a.name, b.name) for a, b in unique[:_PAIRS]]
        notes += [f"Only the first {_PAIRS} keys of two columns are listed."] * (len(unique) > _PAIRS)
    return keys, notes


@dataclass(frozen=True)
class Studied:
    """A profiled table, with what finding foreign keys needs."""

    name: str
    profile: Profile
    counts: dict[str, sa.FromClause]  # of the columns that could be a key or point to one
    primary_key: tuple[str, ...]
    references: Sequence[Reference] = ()


def _stem(name: str) -> str:
    return re.sub(r"(?<=.)(ies|es|e|s|y)$", "", re.sub(r"^(dim|tbl)_|[\W_]", "", name.lower()))


def is_named_after(column: str, table: str, key: str) -> bool:
    """Return whether a column's name suggests that it refers to a table's key, as `order_id` does to `orders.id`."""
    ours = re.sub(r"[\W_]", "", column.lower())
    theirs = re.sub(r"[\W_]", "", key.lower())
    return re.search(rf"{re.escape(_stem(table))}(e|y)?s?(id|key|code|no|{re.escape(theirs)})?$", ours) is not None


def foreign_keys(workspace: Workspace, tables: Sequence[Studied]) -> Iterator[ForeignKey]:
    """Those declared, those that names suggest and most values bear out, and those that long codes alone show."""
    for child in tables:
        for name, counts in child.counts.items():
            column = child.profile.columns[name]
            best = None
            for parent, key, evidence in _parents(child, column, tables):
                values = parent.counts[key]
                same = cast(values.c.value, types.TEXT) == cast(counts.c.value, types.TEXT)
                select = sa.select(func.count(), func.coalesce(func.sum(counts.c.n), 0)).where(~sa.exists().where(same))
                ((strangers, orphans),) = workspace.fetch(select)
                share = 1 - strangers / (column.distinct or 1)
                if share >= {"declared": 0, "named": 0.5, "coded": 0.9}[evidence]:
                    rank = (evidence == "declared", evidence == "named", share)
                    if best is None or rank > best[0]:
                        best = (
                            rank,
                            ForeignKey(child.name, name, parent.name, key, int(orphans), evidence == "declared"),
                        )
            if best:
                yield best[1]


def _parents(child: Studied, column: ColumnProfile, tables: Sequence[Studied]) -> Iterator[tuple[Studied, str, str]]:
    declared = {
        (key.parent.lower(), key.parent_columns[0].lower())
        for key in child.references
        if key.columns == (column.name,) and key.parent_columns
    }
    is_own_key = (child.primary_key or next(iter(child.profile.keys), ())) == (column.name,)
    for parent in tables:
        keys = [parent.primary_key] if len(parent.primary_key) == 1 else parent.profile.keys[:1]
        for name in parent.counts:
            other = parent.profile.columns[name]
            if (parent.name.lower(), name.lower()) in declared:
                yield parent, name, "declared"
            elif (name,) in keys and column.distinct and not declared and (parent is not child or name != column.name):
                ours = re.sub(r"[\W_]", "", column.name.lower())
                theirs = re.sub(r"[\W_]", "", name.lower())
                is_alike = ours == theirs and theirs not in ("id", "key", "code", "no") and not is_own_key
                if is_alike or (parent is not child and is_named_after(column.name, parent.name, name)):
                    yield parent, name, "named"
                elif column.lengths and other.lengths and other.lengths[0] >= 8 and not is_own_key:
                    yield parent, name, "coded"  # small numbers and short codes would match by chance
