"""`dw.trace`: from a row of the warehouse to the load that wrote it."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from dwtools.core.errors import ConfigError, DataError
from dwtools.core.names import AUDIT_KEY, PLACEHOLDER, ROW_ID, find, plural, resolve, spell_key
from dwtools.core.types import Column, parse_type
from dwtools.dialects import Session, TableName, Workspace, key_of, same, workspace_for
from dwtools.dialects.values import to_text
from dwtools.dimensions.layout import FROM, KEY
from dwtools.display import Result
from dwtools.governance.provenance import RowFix, WritingLoad, row_fixes, writing_load
from dwtools.hashing.keyed import VARIABLE, hash_as
from dwtools.ledger.dimensions import read_dimension
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.positions import LoadState, Position, read_position
from dwtools.loading.target import Target
from dwtools.tables import Database, DatabaseTable, Table
from dwtools.tables.conversion.text import ParseFormat
from dwtools.tables.frame import typed_key
from dwtools.tables.sensitive import declarations, sensitive_at

_OWN = (KEY.name, FROM.name, PLACEHOLDER, AUDIT_KEY)
_SENSITIVE_KEY = "Its key is sensitive, so the ledger does not say which earlier repairs were of this row."


@dataclass(frozen=True)
class TracedRow:
    """A row, or one version of a dimension's member."""

    version: str  # which, in words. Empty where a key has just one row.
    dw_key: int | None
    placeholder: str | None
    load: WritingLoad | None  # None if no load wrote it


@dataclass(frozen=True, repr=False)
class Trace(Result):
    template = "trace"

    table: str
    key: dict[str, str | None]  # a sensitive part is masked
    rows: tuple[TracedRow, ...]
    mendings: tuple[RowFix, ...]  # its corrections and repairs, oldest first
    notes: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return all(row.load for row in self.rows)

    def to_dict(self) -> dict[str, Any]:
        return {
            "table": self.table,
            "key": self.key,
            "ok": self.ok,
            "rows": [vars(row) | {"load": row.load and row.load.to_dict()} for row in self.rows],
            "mendings": [vars(fix) | {"at": fix.at and fix.at.isoformat()} for fix in self.mendings],
            "notes": list(self.notes),
        }

    def __str__(self) -> str:
        loads = sorted({row.load.load_id for row in self.rows if row.load})
        unwritten = sum(1 for row in self.rows if not row.load)
        parts = []
        if loads:
            noun = "loads" if len(loads) > 1 else "load"
            parts.append(f"from {noun} {', '.join(map(str, loads))}")
        if unwritten:
            parts.append(f"{unwritten} that no load wrote")
        return f"{self.table}, {spell_key(self.key)}: {plural(len(self.rows), 'row')}, {', '.join(parts)}"


def trace(table: Table, key: Any) -> Trace:
    """Return where the rows with a key came from. It shows no other value of theirs.

    `key` is a value, or for a key of several columns a mapping from their names. A table without a key has `dw_row`,
    and one version of a dimension is `{"dw_key": 12}`.
    """
    if not isinstance(table, DatabaseTable) or not table.is_named:
        raise ConfigError('dw.trace reads a loaded table, such as dw.connect("warehouse").table("visits").')
    with table.database.session() as session, workspace_for() as workspace:
        name = table.existing(session)
        ledger = Ledger.open(session)
        assert isinstance(name, TableName)
        position = read_position(ledger, str(name))
        if position is None or AUDIT_KEY not in (target := Target.open(session, name, True)).columns:
            raise ConfigError(f"{table.label} is not a table that dwtools loads. Trace the one that it is made from.")
        key_columns = _key_columns(ledger, name, target, position)
        given = _by_column(key, target, key_columns)
        rows = _find_rows(workspace, target, _stored_forms(session, str(name), given, position.state), key_columns)
        if not rows:
            raise DataError(
                f"{table.label} has no row with that {', '.join(given)}. Check its value and its letter case, and "
                "whether the row is held."
            )
        sensitive = sensitive_at(session)
        traced = _traced(ledger, table.database, rows)
        fixes = row_fixes(ledger, str(name), rows[0]["key"])
    is_key_sensitive = any(column.name in sensitive for column in key_columns)
    return Trace(
        table=str(name),
        key={part: sensitive.value(part, to_text(value)) for part, value in given.items()},
        rows=traced,
        mendings=fixes,
        notes=(_SENSITIVE_KEY,) if is_key_sensitive else (),
    )


def _key_columns(ledger: Ledger, name: TableName, target: Target, position: Position) -> list[Column]:
    """Return the columns of the first kind of key that the table has."""
    keys = [
        read_dimension(ledger, str(name)).key,
        position.owner.key,
        [position.state.options.get("cluster", "dw_cluster").casefold()],  # of a deduplicated table
        [ROW_ID],
        ["dw_group_key"],  # of a bridge
        [KEY.name],
    ]
    for key in filter(None, keys):
        found = [column for column in target.columns.values() if column.name.casefold() in key]
        if len(found) == len(key):
            return found
    return []


def _by_column(key: Any, target: Target, key_columns: list[Column]) -> dict[str, Any]:
    """Return the key that the user gave, by the table's own names for its columns."""
    names = [column.name for column in key_columns]
    given = dict(key) if isinstance(key, Mapping) else dict.fromkeys(names[:1], key)
    if len(given) == 1:
        ((part, value),) = given.items()
        if surrogate := find(str(part), {KEY.name, ROW_ID} & target.columns.keys()):
            return {surrogate: value}
    given = {resolve(str(part), names, "key", f"The key of {target.name}"): value for part, value in given.items()}
    if not given or len(given) < len(names):
        raise ConfigError(f"The key of {target.name} is ({', '.join(names)}). Give a value for each, by name.")
    return given


def _stored_forms(session: Session, table: str, given: dict[str, Any], state: LoadState) -> Iterator[dict[str, Any]]:
    """Yield each form in which a key may be stored. A hashed part may be given as its hash, or as a value to hash."""
    hashed = [d.column_name for d in declarations(session) if d.table_name == table and d.stored_as != "clear"]
    types = state.options.get("types", {})
    parse_format = ParseFormat(state.date_order, state.decimal)

    def forms_of(name: str, value: Any) -> list[Any]:
        if not find(name, hashed):
            return [value]
        forms = []
        if re.fullmatch("[0-9a-f]{64}", str(value)):
            forms.append(value)
            if VARIABLE not in os.environ:
                return forms
        if name in types:
            forms.append(hash_as(value, parse_type(types[name]), parse_format))
        forms.append(hash_as(value, None, ParseFormat()))
        return forms

    choices = [forms_of(name, value) for name, value in given.items()]
    for values in itertools.product(*choices):
        yield dict(zip(given, values, strict=True))


def _find_rows(
    workspace: Workspace, target: Target, forms: Iterable[dict[str, Any]], key: list[Column]
) -> list[dict[str, Any]]:
    """Return the rows of the first form of a key that has any."""
    for form in forms:
        if rows := _rows(workspace, target, form, key):
            return rows
    return []


def _rows(workspace: Workspace, target: Target, given: dict[str, Any], key: list[Column]) -> list[dict[str, Any]]:
    """Return dwtools' own columns of the rows with some values, and their key as JSON."""
    parts = tuple(target.columns[name] for name in given)
    keys = typed_key(workspace, dict(zip(parts, given.values(), strict=True)))
    own = [target.columns[name] for name in _OWN if name in target.columns]
    stored = target.snapshot(workspace, list(dict.fromkeys([*parts, *key, *own])), keys)
    select = sa.select(*(stored.c[column.name] for column in own), key_of(stored, key).label("key"))
    select = select.where(sa.exists().where(same(keys.select.subquery(), stored, parts)))
    order = (stored.c[name] for name in (FROM.name, KEY.name, AUDIT_KEY) if name in target.columns)
    rows: list[dict[str, Any]] = workspace.arrow(select.order_by(*order)).to_pylist()
    return rows


def _traced(ledger: Ledger, database: Database, rows: list[dict[str, Any]]) -> tuple[TracedRow, ...]:
    audit_keys = {row[AUDIT_KEY] for row in rows} - {None}
    loads = {audit_key: writing_load(ledger, database, audit_key) for audit_key in audit_keys}
    return tuple(
        TracedRow(_version(row), row.get(KEY.name), row.get(PLACEHOLDER), loads.get(row[AUDIT_KEY])) for row in rows
    )


def _version(row: dict[str, Any]) -> str:
    """Return which version a row is, in words. Its dates are left out, since they may be a source's values."""
    parts = []
    if row.get(KEY.name) is not None:
        parts.append(f"Version with dw_key {row[KEY.name]}")
    if row.get(PLACEHOLDER):
        parts.append(f"the placeholder {row[PLACEHOLDER]!r}")
    return ", ".join(parts)
