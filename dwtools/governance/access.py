"""`dw.access`: which roles can read or change each table."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from dwtools.core.names import is_ours, plural
from dwtools.core.sensitive import Sensitive
from dwtools.dialects.postgresql.grants import PUBLIC, Action, Guarded, Right, rights_in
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
        """How each role can, in words. What PUBLIC can do is not said again of every role."""
        rights = [right for right in self.rights if right.action == action]
        is_open = PUBLIC in self.roles(action)
        said: dict[str, list[str]] = {}
        for right in (right for right in rights if not (is_open and right.is_public)):
            only = f" of {', '.join(right.columns)}" if right.columns else ""
            only += f", through {right.through}" if right.through else ""
            said.setdefault(right.role, [] if right.can_log_in else ["no login"]).append(right.how + only)
        return {role: "; ".join(ways) for role, ways in said.items()}

    @property
    def mark(self) -> str:
        marks = [f"sensitive: {', '.join(self.sensitive)}"] * bool(self.sensitive)
        return "; ".join(marks + ["holds source values"] * self.holds_values)

    @property
    def problems(self) -> Iterator[str]:
        public = [right for right in self.rights if right.role == PUBLIC]
        if changes := [right for right in public if right.action == "change"]:
            yield f"Every role can change {self.name}{_where(changes)}. Revoke that from PUBLIC."
        guarded = {*self.sensitive, *(SPELLED if self.holds_values else ())}
        if reads := [r for r in public if r.action == "read" and guarded & set(r.columns or guarded)]:
            yield f"Every role can read {self.name} ({self.mark}){_where(reads)}. Revoke that from PUBLIC."


def _where(rights: list[Right]) -> str:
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
        said = f"{self.database}: {plural(len(roles), 'role')} with access to {plural(len(self.tables), 'table')}"
        return said + (f", {exposed:,} open to every role" if exposed else "")


def access(warehouse: Database | str) -> Access:
    """Which roles can read or change each table and view of a PostgreSQL database, and by what right."""
    warehouse = as_database(warehouse)
    with warehouse.session() as session:
        found = rights_in(session)
        sensitive = sensitive_at(session)
    tables = sorted((_of(table, sensitive) for table in found), key=lambda table: is_ours(table.name))
    return Access(warehouse.label, {table.name: table for table in tables})


def _of(table: Guarded, sensitive: Sensitive) -> TableAccess:
    named = tuple(column for column in table.columns if column in sensitive)
    return TableAccess(str(table.name), named, table.name.name.startswith(_HOLD_VALUES), table.rights)
