"""`dw.trace`: from a row of the warehouse to the load that wrote it."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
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
from dwtools.governance.provenance import Mending, Writing, mendings, writing_of
from dwtools.hashing.keyed import VARIABLE, hash_as
from dwtools.ledger.dimensions import read_dimension
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.positions import LoadState, read_position
from dwtools.loading.target import Target
from dwtools.tables import DatabaseTable, Table
from dwtools.tables.conversion.text import ParseFormat
from dwtools.tables.frame import typed_key
from dwtools.tables.sensitive import declarations, sensitive_at

_OWN = (KEY.name, FROM.name, PLACEHOLDER, AUDIT_KEY)


@dataclass(frozen=True)
class Traced:
    """A row, or one version of a dimension's member."""

    version: str  # which, in words. Empty where a key has just one row.
    dw_key: int | None
    placeholder: str | None
    load: Writing | None  # None if no load wrote it


@dataclass(frozen=True, repr=False)
class Trace(Result):
    template = "trace"

    table: str
    key: dict[str, str | None]  # a sensitive part is masked
    rows: tuple[Traced, ...]
    mendings: tuple[Mending, ...]  # its corrections and repairs, oldest first
    notes: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return all(row.load for row in self.rows)

    def to_dict(self) -> dict[str, Any]:
        rows = [vars(row) | {"load": row.load and row.load.to_dict()} for row in self.rows]
        mended = [vars(each) | {"at": each.at and each.at.isoformat()} for each in self.mendings]
        own = {"table": self.table, "key": self.key, "ok": self.ok}
        return own | {"rows": rows, "mendings": mended, "notes": list(self.notes)}

    def __str__(self) -> str:
        key = spell_key(self.key)
        loads = sorted({row.load.load_id for row in self.rows if row.load})
        said = [f"from load{'s' * (len(loads) > 1)} {', '.join(map(str, loads))}"] * bool(loads)
        said += [f"{sum(not row.load for row in self.rows)} that no load wrote"] * (not self.ok)
        return f"{self.table}, {key}: {plural(len(self.rows), 'row')}, {', '.join(said)}"


def trace(table: Table, key: Any) -> Trace:
    """Where the rows with a key came from. It shows no other value of theirs.

    `key` is a value, or for a key of several columns a mapping from their names. A table without a key has `dw_row`,
    and one version of a dimension is `{"dw_key": 12}`.
    """
    if not isinstance(table, DatabaseTable) or not table.is_named:
        raise ConfigError('dw.trace reads a loaded table, such as dw.connect("warehouse").table("visits").')
    with table.database.session() as session, workspace_for() as workspace:
        name = table.existing(session)
        ledger = Ledger(session)
        assert isinstance(name, TableName)
        position = read_position(ledger, str(name))
        if position is None or AUDIT_KEY not in (target := Target.open(session, name, True)).columns:
            raise ConfigError(f"{table.label} is not a table that dwtools loads. Trace the one that it is made from.")
        cluster = [position.state.options.get("cluster", "dw_cluster").casefold()]  # of a deduplicated table
        usual = _key_of(target, read_dimension(ledger, str(name)).key, position.owner.key, cluster)
        given = _given(target, usual, key)
        readings = _as_stored(session, str(name), given, position.state)
        rows = next(filter(None, (_rows(workspace, target, reading, usual) for reading in readings)), None)
        if not rows:
            raise DataError(
                f"{table.label} has no row with that {', '.join(given)}. Check its value and its letter case, and "
                "whether the row is held."
            )
        sensitive = sensitive_at(session)
        loads = {k: writing_of(ledger, table.database, k) for k in {row[AUDIT_KEY] for row in rows} if k is not None}
        mended = mendings(ledger, str(name), rows[0]["key"])
    notes = ["Its key is sensitive, so the ledger does not say which earlier repairs were of this row."]
    return Trace(
        str(name),
        {part: sensitive.value(part, to_text(value)) for part, value in given.items()},
        tuple(
            Traced(_version(row), row.get(KEY.name), row.get(PLACEHOLDER), loads.get(row[AUDIT_KEY])) for row in rows
        ),
        mended,
        tuple(notes * any(column.name in sensitive for column in usual)),
    )


def _key_of(target: Target, *keys: Sequence[str]) -> list[Column]:
    """The first of these keys whose columns the table has. A bridge has neither, and goes by its groups."""
    for key in (*keys, [ROW_ID], ["dw_group_key"], [KEY.name]):
        if key and len(found := [c for c in target.columns.values() if c.name.casefold() in key]) == len(key):
            return found
    return []


def _given(target: Target, usual: list[Column], key: Any) -> dict[str, Any]:
    names = [column.name for column in usual]
    given = dict(key) if isinstance(key, Mapping) else dict.fromkeys(names[:1], key)
    if len(given) == 1 and (own := find(str(*given), {KEY.name, ROW_ID} & target.columns.keys())):
        return dict.fromkeys([own], *given.values())
    given = {resolve(str(part), names, "key", f"The key of {target.name}"): value for part, value in given.items()}
    if not given or len(given) < len(names):
        raise ConfigError(f"The key of {target.name} is ({', '.join(names)}). Give a value for each, by name.")
    return given


def _as_stored(session: Session, table: str, given: dict[str, Any], state: LoadState) -> Iterator[dict[str, Any]]:
    """Each way to read a key. A part that is hashed may be its hash, or a value of the type that was declared."""
    hashed = [d.column_name for d in declarations(session) if d.table_name == table and d.stored_as != "clear"]
    types = state.options.get("types", {})
    parse_format = ParseFormat(state.date_order, state.decimal)

    def readings(name: str, value: Any) -> list[Any]:
        if not find(name, hashed):
            return [value]
        found = [value] if re.fullmatch("[0-9a-f]{64}", str(value)) else []
        if found and VARIABLE not in os.environ:
            return found
        found += [hash_as(value, parse_type(types[name]), parse_format)] if name in types else []
        return [*found, hash_as(value, None, ParseFormat())]

    for values in itertools.product(*itertools.starmap(readings, given.items())):
        yield dict(zip(given, values, strict=True))


def _rows(workspace: Workspace, target: Target, given: dict[str, Any], key: list[Column]) -> list[dict[str, Any]]:
    parts = tuple(target.columns[name] for name in given)
    keys = typed_key(workspace, dict(zip(parts, given.values(), strict=True)))
    own = [target.columns[name] for name in _OWN if name in target.columns]
    stored = target.snapshot(workspace, list(dict.fromkeys([*parts, *key, *own])), keys)
    select = sa.select(*(stored.c[column.name] for column in own), key_of(stored, key).label("key"))
    select = select.where(sa.exists().where(same(keys.select.subquery(), stored, parts)))
    order = (stored.c[name] for name in (FROM.name, KEY.name, AUDIT_KEY) if name in target.columns)
    rows: list[dict[str, Any]] = workspace.arrow(select.order_by(*order)).to_pylist()
    return rows


def _version(row: dict[str, Any]) -> str:
    """Its dates are left out, since they may be a source's values."""
    said = [f"Version with dw_key {row[KEY.name]}"] if row.get(KEY.name) is not None else []
    return ", ".join(said + [f"the placeholder {row.get(PLACEHOLDER)!r}"] * bool(row.get(PLACEHOLDER)))
