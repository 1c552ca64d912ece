"""What the ledger knows of the load that an audit key stands for, and of a row's corrections and repairs."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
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
class WritingLoad:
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
        """The facts that are known, in words."""
        mode = "a repair" if self.mode == VERIFY else self.mode
        file = self.file_sha256 and f"SHA-256 {self.file_sha256}, archived as {self.archived_as}"
        facts_by_name = {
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
        return {name: value for name, value in facts_by_name.items() if value}


@dataclass(frozen=True)
class RowFix:
    """A steward's correction of a row, or a verification's repair of it."""

    kind: Literal["correction", "repair"]
    load_id: int
    at: datetime | None
    user: str | None
    what: str  # names columns, and no values

    def __str__(self) -> str:
        when = f", {self.at:%Y-%m-%d %H:%M:%S} UTC" if self.at else ""
        return f"{self.kind.capitalize()} in load {self.load_id}{when}, by {self.user}: {self.what}"


def writing_load(ledger: Ledger, database: Database, audit_key: int) -> WritingLoad | None:
    """Return the load that an audit key stands for, or None if the ledger does not have it."""
    audit = _first(ledger.rows(AUDITS, dw_audit_key=audit_key))
    load_id = audit.get("load_id", audit_key)
    load = _first(ledger.rows(LOADS, load_id=load_id))
    if not load:
        return None
    file = _first(ledger.rows(FILES, load_id=load_id)) if ledger.has(FILES) else {}
    run = read_run(ledger, load["run_id"]) if load["run_id"] else None
    environment = None
    entry = None
    if run and run.plan:
        environment = run.environment or DEFAULT_ENVIRONMENT
        entry = _plan_entry(json.loads(run.plan), database, load["table_name"], ledger.session.default_schema())
    return WritingLoad(
        load_id=load_id,
        table=load["table_name"],
        mode=load["load_mode"],
        at=load["ended_at"] or load["started_at"],
        user=load["user_name"],
        source=load["source_name"],
        file_sha256=file.get("sha256"),
        archived_as=file.get("archived_as"),
        run_id=load["run_id"],
        environment=environment,
        code_version=audit.get("code_version") or (run.code_version if run else None),
        git_commit=run.git_commit if run else None,
        plan_version=audit.get("plan_version"),
        plan_entry=entry,
        screens_failed=tuple(json.loads(audit.get("screens_failed") or "[]")),
    )


def _first(rows: Iterable[dict[str, Any]]) -> dict[str, Any]:
    return next(iter(rows), {})


def _plan_entry(
    plan: dict[str, Any], database: Database, table: str, default_schema: str | None
) -> dict[str, Any] | None:
    """Return the entry of a recorded plan that loaded a table. A replica in a mart has its original's entry.

    Entries for tables of the same name are told apart by their database.
    """
    table = table.casefold()
    spellings = (table, f"{default_schema}.{table}".casefold())
    found = []
    for name, fields in plan["tables"].items():
        for connection, target in _targets(name, fields, plan["warehouse"], table):
            if target.casefold() in spellings:
                found.append((connection, fields))
    if not found:
        return None
    first: dict[str, Any] = found[0][1]
    if all(fields is first for _, fields in found):
        return first
    for connection, fields in found:
        with suppress(ConfigError):
            if connect(connection, folder=project_root()).address.place == database.address.place:
                return dict(fields)
    return None


def _targets(name: str, fields: dict[str, Any], warehouse: str, sought: str) -> list[tuple[str, str]]:
    """Return the connection and the name of each table that an entry loads: its own, and its replicas."""
    if name.casefold() == sought:  # any colon is then a part of the table's name
        connection = ""
    else:
        connection, _, name = name.rpartition(":")
    name = name.strip()
    targets = [(connection or warehouse, name)]
    marts = fields.get("marts") or []
    bare = name.split(".", 1)[-1]
    for mart in map(str, marts if isinstance(marts, list) else [marts]):
        is_schema = mart.endswith(".")
        targets.append((warehouse, mart + bare) if is_schema else (mart, bare))
    return targets


def row_fixes(ledger: Ledger, table: str, key_json: str | None) -> tuple[RowFix, ...]:
    """Return the corrections and repairs of the row that has this key, oldest first."""
    key = json.loads(key_json or "{}")
    if not key or "dw_row" in _texts(key):
        return ()
    fixes = dict.fromkeys([*_corrections(ledger, table, key), *_repairs(ledger, table, key)])
    completed = []
    for fix in sorted(fixes, key=lambda fix: fix.load_id):
        load = _first(ledger.rows(LOADS, load_id=fix.load_id))
        completed.append(replace(fix, at=load.get("ended_at"), user=fix.user or load.get("user_name")))
    return tuple(completed)


def _corrections(ledger: Ledger, table: str, key: dict[str, Any]) -> Iterator[RowFix]:
    for row in ledger.rows(CORRECTIONS, table_name=table):
        changes = json.loads(row["changes"])
        corrected = json.loads(row["row_values"]) | json.loads(row["row_key"] or "{}") | changes
        if changes and _has_key(corrected, key):
            yield RowFix("correction", row["load_id"], None, row["corrected_by"], f"It changed {', '.join(changes)}.")


def _repairs(ledger: Ledger, table: str, key: dict[str, Any]) -> Iterator[RowFix]:
    # The order of a key's parts is not known, so the engine narrows by one of them.
    name = list(key)[-1]
    part = json.dumps({name: key[name]}, ensure_ascii=False, separators=(",", ":"))[1:-1]
    pattern = "".join(character if character.isalnum() else "_" for character in part)
    has_part = ledger.table(EVENTS).c.row_key.like(f"%{pattern}%")
    for row in ledger.rows(EVENTS, has_part, table_name=table, kind="repair"):
        if _has_key(json.loads(row["row_key"]), key):
            yield RowFix("repair", row["load_id"], None, None, row["message"])


def _has_key(values: dict[str, Any], key: dict[str, Any]) -> bool:
    return _texts(key).items() <= _texts(values).items()


def _texts(values: dict[str, Any]) -> dict[str, str | None]:
    """Return the values as text, by their names in lower case."""
    return {name.casefold(): None if value is None else str(value) for name, value in values.items()}
