"""The rows to be matched, numbered in the order of their keys, so that no result depends on their own order."""

from collections.abc import Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from dwtools.core.errors import ConfigError
from dwtools.core.names import is_ours, resolve
from dwtools.core.types import Column, Kind
from dwtools.dialects import Expression, Workspace, canonical

N = "dw__n"  # from 1


def by_name(key: Sequence[Column]) -> list[int]:
    """Return the places of a key's columns in the order of their names. The ledger keeps no other order."""
    return sorted(range(len(key)), key=lambda i: key[i].name.casefold())


@dataclass(frozen=True)
class Records:
    workspace: Workspace
    label: str
    rows: sa.FromClause
    columns: tuple[Column, ...]
    key: tuple[Column, ...]
    count: int

    @classmethod
    def of(
        cls, workspace: Workspace, label: str, rows: sa.FromClause, columns: Sequence[Column], key: Sequence[Column]
    ) -> "Records":
        """Number and keep some rows, of which no two may have one key."""
        if not key:
            raise ConfigError(
                f"{label} has no primary key, and dw.dedupe must tell its rows apart. Name key=.", option="key"
            )
        number = sa.func.row_number().over(order_by=[rows.c[key[i].name] for i in by_name(key)])
        kept = workspace.keep(sa.select(*(rows.c[column.name] for column in columns), number.label(N)))
        return cls(workspace, label, kept, tuple(columns), tuple(key), workspace.count(kept))

    @property
    def attributes(self) -> list[Column]:
        """The columns that describe the entity. Only they are matched by default, and only they survive."""
        return [column for column in self.columns if column not in self.key and not is_ours(column.name)]

    def key_widths(self) -> tuple[int, ...]:
        """Return for each part of the key its length, if it is text of always so many digits, and otherwise 0.

        A spreadsheet drops such a key's leading zeros, and they can then be put back.
        """
        found = []
        for column in self.key:
            text = self.text(column)
            width = sa.case((sa.func.regexp_full_match(text, r"\d+"), sa.func.length(text)), else_=0)
            some = self.workspace.fetch(sa.select(width).where(text.is_not(None)).distinct().limit(2))
            found.append(some[0][0] if len(some) == 1 and column.type.kind is Kind.TEXT else 0)
        return tuple(found)

    def column(self, name: str, option: str) -> Column:
        named = {column.name: column for column in self.columns}
        return named[resolve(name, named, option, self.label)]

    def text(self, column: Column) -> Expression:
        return canonical(self.rows.c[column.name], column.type)
