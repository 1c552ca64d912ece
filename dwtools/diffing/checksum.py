"""Finding where two tables differ while their rows stay on their servers.

Rows are put in buckets by a hash of their key, and each side sums its rows' hashes per bucket. Only buckets whose
sums differ are fetched. An engine that spells a value differently only makes its bucket be fetched.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import sqlalchemy as sa

from dwtools.core.names import PLACEHOLDER
from dwtools.core.types import Column
from dwtools.dialects import Condition, Expression, Session, Workspace
from dwtools.hashing.encoding import Field, encode
from dwtools.tables import Table
from dwtools.tables.staged import NUMBER, Staged
from dwtools.tables.table import Reading

_MOST_BUCKETS = 20_000
# Rows that are here anyway stay whole, so that their types rest on them all, beside the NUMBERs of those wanted.
Fetched = tuple[Staged, sa.FromClause | None]


@dataclass(frozen=True)
class _Side:
    reading: Reading
    names: Mapping[str, str]
    key: Sequence[str]
    session: Session  # in which the sums are made
    rows: sa.FromClause
    columns: Mapping[str, Column]  # by their names in `rows`
    staged: Staged | None = None  # if the rows had to be brought into the workspace
    misfits: Mapping[str, Expression] = field(default_factory=dict)

    @classmethod
    def read(
        cls, workspace: Workspace, table: Table, reading: Reading, names: Mapping[str, str], key: Sequence[str]
    ) -> "_Side":
        """Return a side that stays on its server if that can make checksums. Any other is read into the workspace."""
        if reading.remote and reading.remote[0].checksums:
            session, relation = reading.remote
            columns = {c.name: replace(c, name=names[c.name]) for c in reading.columns if c.name in names}
            return cls(reading, names, key, session, session.clause(relation, reading.columns), columns)
        staged = reading.stage(names)
        typed = table.examine(staged, key=key)
        columns = {column.name: column for column in typed.columns}
        return cls(reading, names, key, workspace, typed.rows, columns, staged, typed.misfits)

    def _fields(self, rows: sa.FromClause, only: Sequence[str] = ()) -> list[Field]:
        return [
            (c, rows.c[own], self.misfits.get(own)) for own, c in self.columns.items() if not only or c.name in only
        ]

    def _bucket(self, rows: sa.FromClause, buckets: int) -> Expression:
        return self.session.digest(encode(self.session, self._fields(rows, self.key))) % sa.literal_column(str(buckets))

    def sums(self, buckets: int) -> dict[int, tuple[int, int]]:
        """Return each bucket's number of rows, and the sum of their hashes."""
        digest = self.session.digest(encode(self.session, self._fields(self.rows)))
        is_real = [self.rows.c[PLACEHOLDER].is_(None)] if self.staged is None and PLACEHOLDER in self.rows.c else []
        each = sa.select(self._bucket(self.rows, buckets).label("bucket"), digest.label("digest"))
        hashed = each.where(*is_real).subquery("hashed")
        select = sa.select(hashed.c.bucket, sa.func.count(), sa.func.sum(hashed.c.digest)).group_by(hashed.c.bucket)
        return {int(bucket): (count, int(total)) for bucket, count, total in self.session.fetch(select)}

    def fetch(self, buckets: int, differing: Sequence[int]) -> Fetched:
        """Return the rows in the differing buckets."""

        def is_wanted(rows: sa.FromClause) -> Expression:
            listed: list[Any] = [sa.literal_column(str(bucket)) for bucket in differing]
            return self._bucket(rows, buckets).in_(listed) if differing else sa.false()

        if self.staged is None:
            are_few = len(differing) * 50 <= buckets
            return self.reading.stage(self.names, Condition(is_wanted, are_few)), None
        return self.staged, self.staged.workspace.keep(sa.select(self.rows.c[NUMBER]).where(is_wanted(self.rows)))


def differing_buckets(
    workspace: Workspace,
    tables: Sequence[Table],
    readings: Sequence[Reading],
    names: Sequence[Mapping[str, str]],
    key: Sequence[str],
) -> tuple[list[Fetched], int]:
    """Return each side's rows in the buckets that differ, and the number of rows in the others."""
    sides = [_Side.read(workspace, *each, key) for each in zip(tables, readings, names, strict=True)]
    # With a dozen differences, about as many bytes then go into the sums as into the rows that are fetched.
    buckets = min(math.isqrt(sides[0].session.count(sides[0].rows) * 40) + 1, _MOST_BUCKETS)
    old = sides[0].sums(buckets)
    new = sides[1].sums(buckets)
    differing = sorted(bucket for bucket in old.keys() | new.keys() if old.get(bucket) != new.get(bucket))
    equal = sum(count for bucket, (count, _) in old.items() if old[bucket] == new.get(bucket))
    return [side.fetch(buckets, differing) for side in sides], equal
