"""Installing and removing the triggers that keep a table's history in its own database."""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace

from dwtools.capture.feed import EVENT_COLUMNS
from dwtools.core import lock_names, types
from dwtools.core.errors import ConfigError, EngineError
from dwtools.core.names import suggest
from dwtools.core.types import Column, Kind, Limit
from dwtools.dialects import Session, TableName
from dwtools.dialects.sql import Verbatim
from dwtools.dialects.triggers import END, EVENT, FLAG, SEQUENCE, START, Changes, Field, Layer, State, layer_for
from dwtools.tables import DatabaseTable
from dwtools.tables.database import locate
from dwtools.tables.table import check_names

Tables = DatabaseTable | Sequence[DatabaseTable]

_LOCK_SECONDS = 10
_OWN_COLUMNS = {name.lower() for name in (START, END, FLAG, SEQUENCE, EVENT)}
_START_OVER = "Remove the layer, then rename the audit table to keep its history, or drop it, and install again."


def install_audit(tables: Tables) -> list[str]:
    """Give each table an audit layer, or bring its layer up to date. Returns the tables for which that took work."""
    listed = _database_tables(tables)
    for table in listed:  # so that one refusal changes none of them
        with table.database.session() as session:
            layer = _checked_layer(session, table)
            _refuse_untested(layer, table)
            _plan_install(session, layer, table.label)
    return [str(table.relation) for table in listed if _install(table)]


def remove_audit(tables: Tables, drop: bool = False) -> list[str]:
    """Drop each table's triggers and view, and with `drop` its history. Returns the tables that had any of those."""
    return [str(table.relation) for table in _database_tables(tables) if _remove(table, drop)]


def audit_sql(table: DatabaseTable) -> str:
    """Return what `install_audit` would run, as a script for the database's own client."""
    (table,) = _database_tables([table])
    with table.database.session() as session:
        layer = _checked_layer(session, table)
        changes = _plan_install(session, layer, table.label)
    if not (layer.is_tested or changes.is_new):
        raise ConfigError(f"{table.label} has an audit layer, and its script can only make a new one. Drop it first.")
    return layer.script([*layer.patience(_LOCK_SECONDS), *layer.install(changes)])


def layer_of(session: Session, table: TableName, columns: Sequence[Column]) -> Layer:
    """Return the layer that a table should have, as the table is now."""
    named = layer_for(session).locate(session, table)
    fields, key = named.describe(session, named.table, columns)
    return type(named)(named.table, fields, key)


def fault_in(session: Session, layer: Layer) -> str:
    """Return why the layer is not recording all of the table's changes, or "" if it is."""
    state = state_of(session, layer)
    if state is None or state.signature is None or layer.definition(session, layer.audit_table.name) is None:
        return "has no audit layer"
    found = layer.found_triggers(session)
    if found is not None and found != dict.fromkeys(layer.triggers, True):
        return "has audit triggers that are missing or disabled"
    if state.signature != layer.signature:
        return "has other columns than its audit layer records"
    return ""


def state_of(session: Session, layer: Layer) -> State | None:
    return None if layer.definition(session, layer.state_table.name) is None else layer.read_state(session)


@dataclass(frozen=True)
class _Existing:
    """Which of a layer's objects exist and are ours."""

    state: State | None
    history: list[Field] | None  # the audit table's columns
    has_view: bool
    foreign: list[TableName]  # objects of the user's that have a name we need


def _find_existing(session: Session, layer: Layer) -> _Existing:
    state = state_of(session, layer)
    history = None
    audit = layer.definition(session, layer.audit_table.name)
    view = layer.definition(session, layer.view_table.name)
    if state and audit == "":  # it exists, and is not a view
        columns = session.describe(layer.audit_table).columns
        fields, key = layer.describe(session, layer.audit_table, columns)
        if key == [SEQUENCE] and {field.name.lower() for field in fields} >= _OWN_COLUMNS:
            history = fields
    has_view = layer.stem in (view or "")
    foreign = []
    if audit is not None and not history:
        foreign.append(layer.audit_table)
    if view is not None and not has_view:
        foreign.append(layer.view_table)
    return _Existing(state, history, has_view, foreign)


def _database_tables(tables: Tables) -> list[DatabaseTable]:
    listed = list(tables) if isinstance(tables, list | tuple) else [tables]
    named = [table for table in listed if isinstance(table, DatabaseTable) and table.is_named]
    if len(named) < len(listed):
        raise ConfigError('Only a database table can have an audit layer. Pass one, as in db.table("visits").')
    for table in named:
        table.database.must_exist()
    return named


def _locate(session: Session, table: DatabaseTable) -> tuple[TableName, bool]:
    assert isinstance(table.relation, TableName)
    return locate(session, table.relation)


def _no_table(session: Session, table: DatabaseTable, name: TableName) -> ConfigError:
    hint = suggest(name.name, session.tables(name.schema))
    return ConfigError(f"{table.database.label} has no table {str(name)!r}. {hint}")


def _checked_layer(session: Session, table: DatabaseTable) -> Layer:
    """Return the layer that a table should have. Refuse a table that cannot have one."""
    name, exists = _locate(session, table)
    if not exists:
        raise _no_table(session, table, name)
    shape = session.describe(name)
    if shape.unwritable:
        raise ConfigError(f"{table.label} is {shape.unwritable}. Audit a table that has transactions.")
    check_names(table.label, [column.name for column in shape.columns])
    layer = layer_of(session, name, shape.columns)
    reserved = _OWN_COLUMNS | {column.name for column in EVENT_COLUMNS}
    if not layer.key:
        raise ConfigError(f"{table.label} has no primary key, by which the audit layer tells rows apart. Add one.")
    if clashes := [field.name for field in layer.fields if field.name.lower() in reserved]:
        raise ConfigError(f"{table.label} has a column {clashes[0]!r}, a name that the audit layer needs. Rename it.")
    if layer.max_name and layer.name_length(layer.audit_table.name) > layer.max_name:
        raise ConfigError(
            f"{table.label} has so long a name that {layer.audit_table.name!r} would pass the database's limit of "
            f"{layer.max_name}. Shorten it."
        )
    if obstacle := layer.obstacle(session):
        raise ConfigError(f"{table.label} {obstacle}")
    return layer


def _refuse_untested(layer: Layer, table: DatabaseTable) -> None:
    if not layer.is_tested:
        raise ConfigError(
            f"{table.label} is on an engine where the audit layer is untested, so dwtools will not change it. "
            "Have its administrator read and run the script from: dwtools audit sql"
        )


def _plan_install(session: Session, layer: Layer, label: str) -> Changes:
    """Return what an installation must change, given what exists already."""
    found = _find_existing(session, layer)
    if found.foreign:
        raise ConfigError(
            f"{label} needs the name {found.foreign[0].name!r} for its audit layer, but something that dwtools did "
            "not make has it. Rename that."
        )
    triggers = list(layer.found_triggers(session) or ())
    if found.history is None or found.state is None:
        return Changes(triggers=triggers)
    if found.state.key_digest != layer.key_digest:
        raise ConfigError(f"{label} has another primary key than {layer.audit_table.name} was kept by. {_START_OVER}")
    changes = _column_changes(layer, found.history, label)
    keeps_view = False
    if found.has_view and triggers:
        keeps_view = _view_only_grows(session, layer) and not changes.retyped and not changes.set_aside
    return replace(changes, keeps_view=keeps_view, triggers=triggers)


def _view_only_grows(session: Session, layer: Layer) -> bool:
    """Return whether the view's present columns are the first of those that it should have."""
    shown = [layer.fold(name) for name in _view_columns(session, layer)]
    return shown == [layer.fold(field.name) for field in layer.fields[: len(shown)]]


def _view_columns(session: Session, layer: Layer) -> list[str]:
    with suppress(EngineError):  # a view that no longer works is replaced
        return [column.name for column in session.describe(layer.view_table).columns]
    return []


def _column_changes(layer: Layer, history: Sequence[Field], label: str) -> Changes:
    """Return the changes that give the audit table the live table's columns.

    No history is lost: a column whose new type might not hold its old values is set aside under another name.
    """
    kept = {layer.fold(field.name): field for field in history}
    prefixes = _unused_prefixes(kept)
    added = []
    retyped = []
    set_aside = []
    for field in layer.fields:
        old = kept.get(layer.fold(field.name))
        if old is None:
            added.append(field)
        elif old.declared == field.declared or (not layer.retypes and _is_same_type(old.column, field.column)):
            continue
        elif layer.retypes and _keeps_every_value(field.column, old.column):
            retyped.append(field)
        elif field in layer.key:
            raise ConfigError(
                f"{label} has the key column {field.name!r} as {field.declared}, which may not hold its history "
                f"as {old.declared}. {_START_OVER}"
            )
        else:
            short_name = old.name.encode()[:48].decode(errors="ignore").rstrip()
            set_aside.append((old.name, next(prefixes) + short_name))
            added.append(field)
    return Changes(is_new=False, set_aside=set_aside, added=added, retyped=retyped)


def _unused_prefixes(names: Collection[str]) -> Iterator[str]:
    """Yield dw_was_1_, dw_was_2_ and so on, skipping any that one of the names starts with."""
    for number in itertools.count(1):
        prefix = f"dw_was_{number}_"
        if not any(name.startswith(prefix) for name in names):
            yield prefix


def _is_same_type(old: Column, new: Column) -> bool:
    return (old.type, old.limit) == (new.type, new.limit)


def _keeps_every_value(new: Column, old: Column) -> bool:
    """Return whether a column's new type can hold every value of its old one."""
    is_unsized = new.type == types.DECIMAL and old.type.kind in (Kind.INTEGER, Kind.DECIMAL)
    if not is_unsized and types.widen(new.type, old.type) != new.type:
        return False
    if new.native not in ("", old.native):
        return False
    return new.limit is None or _is_no_stricter(new.limit, old.limit or Limit())


def _is_no_stricter(new: Limit, old: Limit) -> bool:
    """Return whether the new limit is known to allow every value that the old one did."""
    if new == Limit() or new.charset not in (None, old.charset) or new.padded > old.padded:
        return False
    for new_size, old_size in ((new.length, old.length), (new.second_digits, old.second_digits)):
        if new_size is not None and (old_size is None or new_size < old_size):
            return False
    if not new.values:
        return True
    return old.values is not None and new.values[0] <= old.values[0] and new.values[1] >= old.values[1]


def _run(session: Session, layer: Layer, statements: Iterable[str]) -> None:
    """Run statements with a short wait for locks, since the table's writers queue behind them."""
    seconds = max(math.ceil(min(session.wait, _LOCK_SECONDS)), 1)
    with session.transaction() if layer.is_atomic else nullcontext():
        for statement in (*layer.patience(seconds), *statements):
            session.execute(Verbatim(statement))


def _install(table: DatabaseTable) -> bool:
    """Install or update one table's layer, and return whether anything had to change."""
    with (
        table.database.session(write=True) as session,
        session.lock(lock_names.audit_layer(_locate(session, table)[0])),
    ):
        layer = _checked_layer(session, table)
        changes = _plan_install(session, layer, table.label)
        is_recording = changes.keeps_view and not changes.added and not fault_in(session, layer)
        if is_recording and not session.scalar(Verbatim(layer.differs())):
            return False
        try:
            _run(session, layer, layer.install(changes))
        except BaseException as error:
            if not layer.is_atomic:
                with suppress(EngineError):  # what is left is unsealed, and the next installation replaces it
                    _undo(session, layer, changes)
            if isinstance(error, EngineError):
                raise EngineError(
                    f"The audit layer of {table.label} was not installed. {str(error).rstrip('.')}. "
                    "Fix that, or wait until the table is quiet, and install again."
                ) from None
            raise
    return True


def _undo(session: Session, layer: Layer, changes: Changes) -> None:
    """Drop what a failed installation left. A layer that is still sealed was not touched, and goes on recording."""
    _run(session, layer, layer.release())
    state = state_of(session, layer)
    if not (state and state.signature):
        made = [layer.drop_audit(), layer.drop_state()] if changes.is_new else []
        _run(session, layer, [*layer.drop_triggers(), layer.drop_view(), *made])


def _remove(table: DatabaseTable, drop: bool) -> bool:
    """Remove one table's layer, and return whether there was anything to remove."""
    with table.database.session(write=True) as session:
        name, exists = _locate(session, table)  # a table that was dropped may have left its layer
        layer = layer_for(session).locate(session, name)
        _refuse_untested(layer, table)
        with session.lock(lock_names.audit_layer(name)):
            found = _find_existing(session, layer)
            if not (exists or found.state):
                raise _no_table(session, table, name)
            is_installed = found.has_view or layer.found_triggers(session) or (found.state and found.state.signature)
            if not (is_installed or (drop and found.state)):
                return False
            _run(session, layer, _removal_statements(layer, found, drop))
    return True


def _removal_statements(layer: Layer, found: _Existing, drop: bool) -> list[str]:
    statements = list(layer.drop_triggers())
    if found.has_view:
        statements.append(layer.drop_view())
    if not found.history:
        return [*statements, layer.drop_state()]
    if drop:
        return [*statements, layer.drop_audit(), layer.drop_state()]
    return [*statements, layer.unseal()]
