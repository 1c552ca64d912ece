"""Finding where two tables differ while their rows stay on their servers.

Rows are put in buckets by a hash of their key, and each side sums its rows' hashes per bucket. Only buckets whose
sums differ are fetched. An engine that spells a value differently only makes its bucket be fetched.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from dwtools.core.names import PLACEHOLDER
from dwtools.dialects import Condition, Expression, Session, Workspace
from dwtools.hashing.encoding import Field, encode
from dwtools.tables import Table
from dwtools.tables.staged import NUMBER, Staged
from dwtools.tables.table import Reading

_MOST_BUCKETS = 20_000
# Rows that are here anyway stay whole, so that their types rest on them all, beside the NUMBERs of those wanted.
Fetched = tuple[Staged, sa.FromClause | None]


class _Side:
    def __init__(
        self, workspace: Workspace, table: Table, reading: Reading, names: Mapping[str, str], key: Sequence[str]
    ) -> None:
        self.reading = reading
        self.names = names
        self.key = key
        self.staged: Staged | None = None
        self.misfits: Mapping[str, Expression] = {}
        self.session: Session
        if reading.remote and reading.remote[0].checksums:
            self.session, relation = reading.remote
            self.columns = {c.name: replace(c, name=names[c.name]) for c in reading.columns if c.name in names}
            self.rows = self.session.clause(relation, reading.columns)
        else:
            self.session = workspace
            self.staged = reading.stage(names)
            typed = table.examine(self.staged, key=key)
            self.rows = typed.rows
            self.misfits = typed.misfits
            self.columns = {c.name: c for c in typed.columns}

    def _fields(self, rows: sa.FromClause, only: Sequence[str] = ()) -> list[Field]:
        return [
            (c, rows.c[own], self.misfits.get(own)) for own, c in self.columns.items() if not only or c.name in only
        ]

    def _bucket(self, rows: sa.FromClause, buckets: int) -> Expression:
        return self.session.digest(encode(self.session, self._fields(rows, self.key))) % sa.literal_column(str(buckets))

    def sums(self, buckets: int) -> dict[int, tuple[int, int]]:
        digest = self.session.digest(encode(self.session, self._fields(self.rows)))
        is_real = [self.rows.c[PLACEHOLDER].is_(None)] if self.staged is None and PLACEHOLDER in self.rows.c else []
        each = sa.select(self._bucket(self.rows, buckets).label("bucket"), digest.label("digest"))
        hashed = each.where(*is_real).subquery("hashed")
        select = sa.select(hashed.c.bucket, sa.func.count(), sa.func.sum(hashed.c.digest)).group_by(hashed.c.bucket)
        return {int(bucket): (count, int(total)) for bucket, count, total in self.session.fetch(select)}

    def fetch(self, buckets: int, differing: Sequence[int]) -> Fetched:
        def is_wanted(rows: sa.FromClause) -> Expression:
            listed: list[Any] = [sa.literal_column(str(bucket)) for bucket in differing]
            return self._bucket(rows, buckets).in_(listed) if differing else sa.false()

        if self.staged is None:
            return self.reading.stage(self.names, Condition(is_wanted, len(differing) * 50 <= buckets)), None
        return self.staged, self.staged.workspace.keep(sa.select(self.rows.c[NUMBER]).where(is_wanted(self.rows)))


def differing_buckets(
    workspace: Workspace,
    tables: Sequence[Table],
    readings: Sequence[Reading],
    names: Sequence[Mapping[str, str]],
    key: Sequence[str],
) -> tuple[list[Fetched], int]:
    """Each side's rows in the buckets that differ, and the number of rows in the others."""
    sides = [_Side(workspace, *each, key) for each in zip(tables, readings, names, strict=True)]
    # With a dozen differences, about as many bytes then go into the sums as into the rows that are fetched.
    buckets = min(math.isqrt(sides[0].session.count(sides[0].rows) * 40) + 1, _MOST_BUCKETS)
    old, new = (side.sums(buckets) for side in sides)
    differing = sorted(bucket for bucket in old.keys() | new.keys() if old.get(bucket) != new.get(bucket))
    equal = sum(count for bucket, (count, _) in old.items() if old[bucket] == new.get(bucket))
    return [side.fetch(buckets, differing) for side in sides], equal
