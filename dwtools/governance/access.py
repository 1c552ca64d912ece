"""`dw.access`: which roles can read or change each table."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from dwtools.core.names import is_ours, plural
from dwtools.core.sensitive import Sensitive
from dwtools.dialects.postgresql.grants import PUBLIC, Action, Right, TableRights, rights_in
from dwtools.display import Result
from dwtools.tables import Database
from dwtools.tables.database import as_database
from dwtools.tables.sensitive import SPELLED, sensitive_at

_HOLD_VALUES = (
    "dw_suspended",
    "dw_corrections",
    "dw_watermarks",
    "dw_observed_",
    "dw_positions_",
    "dw_moves_",
    "dw_deleted_",
    "dw_stale_",
)


@dataclass(frozen=True)
class TableAccess:
    name: str
    sensitive: tuple[str, ...]  # its columns that are
    holds_values: bool  # it is one of dwtools' own, and has source values in it
    rights: tuple[Right, ...]

    def roles(self, action: Action) -> set[str]:
        return {right.role for right in self.rights if right.action == action}

    def ways(self, action: Action) -> dict[str, str]:
        """Return how each role can do it, in words. What PUBLIC can do is not repeated for every role."""
        is_open = PUBLIC in self.roles(action)
        ways: dict[str, list[str]] = {}
        for right in self.rights:
            if right.action != action or (is_open and right.is_public):
                continue
            if right.role not in ways:
                ways[right.role] = [] if right.can_log_in else ["no login"]
            ways[right.role].append(_in_words(right))
        return {role: "; ".join(own) for role, own in ways.items()}

    @property
    def mark(self) -> str:
        """Why it needs more care than other tables, if it does."""
        marks = []
        if self.sensitive:
            marks.append(f"sensitive: {', '.join(self.sensitive)}")
        if self.holds_values:
            marks.append("holds source values")
        return "; ".join(marks)

    @property
    def problems(self) -> Iterator[str]:
        public = [right for right in self.rights if right.role == PUBLIC]
        if changes := [right for right in public if right.action == "change"]:
            yield f"Every role can change {self.name}{_through(changes)}. Revoke that from PUBLIC."
        guarded = set(self.sensitive)
        if self.holds_values:
            guarded.update(SPELLED)
        reads = [right for right in public if right.action == "read" and guarded & set(right.columns or guarded)]
        if reads:
            yield f"Every role can read {self.name} ({self.mark}){_through(reads)}. Revoke that from PUBLIC."


def _in_words(right: Right) -> str:
    text = right.how
    if right.columns:
        text += f" of {', '.join(right.columns)}"
    if right.through:
        text += f", through {right.through}"
    return text


def _through(rights: list[Right]) -> str:
    outer = dict.fromkeys(right.through for right in rights if right.through)
    return f" through {' and '.join(outer)}" if outer else ""


@dataclass(frozen=True, repr=False)
class Access(Result):
    template = "access"

    database: str
    tables: dict[str, TableAccess]

    @property
    def problems(self) -> list[str]:
        return [problem for table in self.tables.values() for problem in table.problems]

    @property
    def ok(self) -> bool:
        return not self.problems

    def to_dict(self) -> dict[str, Any]:
        tables = {name: asdict(table) for name, table in self.tables.items()}
        return {"database": self.database, "ok": self.ok, "problems": self.problems, "tables": tables}

    def __str__(self) -> str:
        roles = {right.role for table in self.tables.values() for right in table.rights} - {PUBLIC}
        exposed = sum(any(table.problems) for table in self.tables.values())
        text = f"{self.database}: {plural(len(roles), 'role')} with access to {plural(len(self.tables), 'table')}"
        return text + (f", {exposed:,} open to every role" if exposed else "")


def access(warehouse: Database | str) -> Access:
    """Return which roles can read or change each table and view of a PostgreSQL database, and by what right."""
    warehouse = as_database(warehouse)
    with warehouse.session() as session:
        found = rights_in(session)
        sensitive = sensitive_at(session)
    tables = sorted((_table_access(table, sensitive) for table in found), key=lambda table: is_ours(table.name))
    return Access(warehouse.label, {table.name: table for table in tables})


def _table_access(table: TableRights, sensitive: Sensitive) -> TableAccess:
    named = tuple(column for column in table.columns if column in sensitive)
    return TableAccess(str(table.name), named, table.name.name.startswith(_HOLD_VALUES), table.rights)
