"""What the ledger knows of the load that an audit key stands for, and of a row's corrections and repairs."""

import json
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from dwtools.config.connections import DEFAULT_ENVIRONMENT
from dwtools.config.project import project_root
from dwtools.core.errors import ConfigError
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.runs import read_run
from dwtools.ledger.schema import AUDITS, CORRECTIONS, EVENTS, FILES, LOADS, VERIFY
from dwtools.tables import Database, connect


@dataclass(frozen=True)
class Writing:
    """The load that last wrote a row. What only a nightly run records is None for a load outside one."""

    load_id: int
    table: str  # another's, for a member that a fact inferred
    mode: str | None
    at: datetime
    user: str | None
    source: str
    file_sha256: str | None  # of a drop folder's file
    archived_as: str | None
    run_id: str | None
    environment: str | None
    code_version: str | None
    git_commit: str | None
    plan_version: str | None
    plan_entry: dict[str, Any] | None
    screens_failed: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"at": self.at.isoformat(), "screens_failed": list(self.screens_failed)}

    @property
    def facts(self) -> dict[str, str]:
        """Those that are known, in words."""
        mode = "a repair" if self.mode == VERIFY else self.mode
        file = self.file_sha256 and f"SHA-256 {self.file_sha256}, archived as {self.archived_as}"
        said = {
            "Load": f"{self.load_id}, of {self.table}, {mode}",
            "Time": f"{self.at:%Y-%m-%d %H:%M:%S} UTC",
            "User": self.user,
            "Source": self.source,
            "File": file,
            "Run": self.run_id or "none: it was loaded by hand",
            "Environment": self.environment,
            "dwtools": self.code_version,
            "Git commit": self.git_commit,
            "Plan version": self.plan_version,
            "Plan entry": self.plan_entry and json.dumps(self.plan_entry, ensure_ascii=False),
            "Screens failed": ", ".join(self.screens_failed) or "none",
        }
        return {name: value for name, value in said.items() if value}


@dataclass(frozen=True)
class Mending:
    kind: Literal["correction", "repair"]
    load_id: int
    at: datetime | None
    user: str | None
    what: str  # names columns, and no values

    def __str__(self) -> str:
        when = f", {self.at:%Y-%m-%d %H:%M:%S} UTC" if self.at else ""
        return f"{self.kind.capitalize()} in load {self.load_id}{when}, by {self.user}: {self.what}"


def writing_of(ledger: Ledger, database: Database, audit_key: int) -> Writing | None:
    audit = next(iter(ledger.rows(AUDITS, dw_audit_key=audit_key)), {})
    load_id = audit.get("load_id", audit_key)
    if not (load := next(iter(ledger.rows(LOADS, load_id=load_id)), None)):
        return None
    file = next(iter(ledger.rows(FILES, load_id=load_id) if ledger.has(FILES) else ()), {})
    run = read_run(ledger, load["run_id"]) if load["run_id"] else None
    plan = json.loads(run.plan) if run and run.plan else None
    return Writing(
        load_id,
        load["table_name"],
        load["load_mode"],
        load["ended_at"] or load["started_at"],
        load["user_name"],
        load["source_name"],
        file.get("sha256"),
        file.get("archived_as"),
        load["run_id"],
        (run.environment or DEFAULT_ENVIRONMENT) if run and plan else None,
        audit.get("code_version") or (run.code_version if run else None),
        run.git_commit if run else None,
        audit.get("plan_version"),
        plan and _entry(plan, database, load["table_name"], ledger.session.default_schema()),
        tuple(json.loads(audit.get("screens_failed") or "[]")),
    )


def _entry(plan: dict[str, Any], database: Database, table: str, default_schema: str | None) -> dict[str, Any] | None:
    """A replica that `marts` asks for has its original's entry. Namesakes in a mart are told apart by place."""
    table = table.casefold()
    found = []
    for name, fields in plan["tables"].items():
        connection, _, own = name.rpartition(":") if name.casefold() != table else ("", "", name)
        places = [(connection or plan["warehouse"], own.strip())]
        marts = fields.get("marts") or []
        bare = own.strip().split(".", 1)[-1]
        for mart in map(str, marts if isinstance(marts, list) else [marts]):
            places.append((plan["warehouse"], mart + bare) if mart.endswith(".") else (mart, bare))
        spellings = (table, f"{default_schema}.{table}".casefold())
        found += [(place, fields) for place, spelled in places if spelled.casefold() in spellings]
    if all(fields is found[0][1] for _, fields in found):
        return found[0][1] if found else None
    for place, fields in found:
        with suppress(ConfigError):
            if connect(place, folder=project_root()).address.place == database.address.place:
                return dict(fields)
    return None


def mendings(ledger: Ledger, table: str, spelled: str | None) -> tuple[Mending, ...]:
    """Of the row whose key is `spelled` as JSON."""
    key = _texts(json.loads(spelled or "{}"))
    if not key or "dw_row" in key:
        return ()
    found: list[tuple[Any, ...]] = []
    for row in ledger.rows(CORRECTIONS, table_name=table):
        changes = json.loads(row["changes"])
        after = _texts(json.loads(row["row_values"]) | json.loads(row["row_key"] or "{}") | changes)
        if changes and key.items() <= after.items():
            found.append(("correction", row["load_id"], row["corrected_by"], f"It changed {', '.join(changes)}."))
    # The order of a key's parts is not known, so the engine narrows by one of them.
    part = json.dumps(dict([json.loads(spelled or "").popitem()]), ensure_ascii=False, separators=(",", ":"))[1:-1]
    has_part = ledger.table(EVENTS).c.row_key.like("%" + "".join(c if c.isalnum() else "_" for c in part) + "%")
    for row in ledger.rows(EVENTS, has_part, table_name=table, kind="repair"):
        if key.items() <= _texts(json.loads(row["row_key"])).items():
            found.append(("repair", row["load_id"], None, row["message"]))
    loads = {load_id: next(iter(ledger.rows(LOADS, load_id=load_id)), {}) for _, load_id, _, _ in found}
    return tuple(
        Mending(kind, load_id, loads[load_id].get("ended_at"), user or loads[load_id].get("user_name"), what)
        for kind, load_id, user, what in sorted(dict.fromkeys(found), key=lambda each: each[1])
    )


def _texts(values: dict[str, Any]) -> dict[str, str | None]:
    return {name.casefold(): None if value is None else str(value) for name, value in values.items()}
