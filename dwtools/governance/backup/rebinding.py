"""Fitting a restored ledger to its new place, so that loads go on from where they were."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from dwtools.core.types import REAL
from dwtools.dialects import Session
from dwtools.governance.backup.manifest import SavedDatabase
from dwtools.ledger.aggregates import read_aggregates, write_aggregate
from dwtools.ledger.dimensions import read_dimension, write_dimension
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.positions import HOME, Position, move_position, read_positions, source_in_schema
from dwtools.ledger.schema import DIMENSIONS, LOADS, RUNS


@dataclass(frozen=True)
class Moves:
    """What is now elsewhere than when the backup was made."""

    databases: Mapping[str, tuple[SavedDatabase, Session]]  # by their old places
    old_root: Path
    new_root: Path


def rebind(ledger: Ledger, saved: SavedDatabase, moves: Moves) -> list[str]:
    """Fit a restored ledger to its new place, and return notes for the operator."""
    notes = []
    with ledger.session.transaction():
        for table, position in read_positions(ledger).items():
            move_position(ledger, table, position, _with_moved_source(position, saved, moves))
            if position.owner.capture == "log" and ledger.session.address.place != saved.place:
                notes.append(_slot_note(table, position))
        _retype(ledger)
        # Whatever was running at the backup's instant never ends here.
        ledger.update(LOADS, {"status": "killed"}, status="running")
        ledger.update(RUNS, {"status": "stopped"}, status="running")
    return notes


def _with_moved_source(position: Position, saved: SavedDatabase, moves: Moves) -> Position:
    """Return a table's position, with its source named by where that now is."""
    owner = position.owner
    is_home = HOME in owner.places
    known = [saved.place] if is_home else list(_absolute_places(owner.places, saved))
    if moved := next((moves.databases[place] for place in known if place in moves.databases), None):
        old, new = moved
        places = [new.address.place, HOME] if is_home else [new.address.place]
        source = source_in_schema(owner.source, old.default_schema, new.default_schema())
        state = replace(position.state, columns=_stored_types(new, position.state.columns))
        return replace(position, owner=replace(owner, places=places, source=source), state=state)
    # A source that is a file of the project moves with it.
    own = [Path(place).relative_to(moves.old_root) for place in known if Path(place).is_relative_to(moves.old_root)]
    places = list(dict.fromkeys([*(str(moves.new_root / path) for path in own), *known]))
    return replace(position, owner=replace(owner, places=places))


def _absolute_places(places: list[str], saved: SavedDatabase) -> Iterator[str]:
    """Yield a source's places, with those that were relative to the warehouse's file made absolute."""
    for place in places:
        is_relative = saved.is_file and "://" not in place
        yield os.path.normpath(Path(saved.place).parent / place) if is_relative else place


def _slot_note(table: str, position: Position) -> str:
    """Return the note on a table whose replication slot is not taken over.

    The old slot has moved on since the backup, and taking it would rob a warehouse that is still alive.
    """
    slot = (position.state.bookmark or {}).get("position", {}).get("slot")
    return (
        f"{table} follows its source's log. Its next load makes a new slot, and compares the whole table once. "
        f"If the old warehouse is gone, drop its slot {slot} with dw.drop_slot, or the source's disk will fill."
    )


def _stored_type(session: Session, type: str) -> str:
    """Return the name of the type in which the engine stores one. Only REAL differs."""
    return str(session.stored_as(REAL)) if type == str(REAL) else type


def _stored_types(session: Session, types: Mapping[str, str]) -> dict[str, str]:
    return {name: _stored_type(session, type) for name, type in types.items()}


def _retype(ledger: Ledger) -> None:
    """Correct the types that dimensions and aggregates have recorded, if the new engine has no REAL."""
    session = ledger.session
    if session.stored_as(REAL) == REAL:
        return
    for row in ledger.rows(DIMENSIONS) if ledger.has(DIMENSIONS) else ():
        dimension = read_dimension(ledger, row["table_name"])
        if columns := dimension.design.get("columns"):
            design = dimension.design | {"columns": _stored_types(session, columns)}
            write_dimension(ledger, row["table_name"], dimension, replace(dimension, design=design))
    for aggregate in read_aggregates(ledger):
        types = _stored_types(session, aggregate.types)
        by = [[*group[:-1], _stored_type(session, group[-1])] for group in aggregate.design["by"]]
        # Stale groups are noted as text, which would now be read as other numbers.
        rebuild = aggregate.rebuild or any(types[name] != aggregate.types[name] for name in aggregate.through)
        write_aggregate(ledger, replace(aggregate, types=types, design=aggregate.design | {"by": by}, rebuild=rebuild))
