"""Fitting a restored ledger to its new place, so that loads go on from where they were."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dwtools.core.types import REAL
from dwtools.dialects import Session
from dwtools.governance.backup.manifest import SavedDatabase
from dwtools.ledger.aggregates import read_aggregates, write_aggregate
from dwtools.ledger.book import Ledger
from dwtools.ledger.schema import DIMENSIONS, LOADS, RUNS, WATERMARKS
from dwtools.loading.ownership import HOME, in_schema


@dataclass(frozen=True)
class Moves:
    """What is now elsewhere than when the backup was made."""

    databases: Mapping[str, tuple[SavedDatabase, Session]]  # by their old places
    old_root: Path
    new_root: Path


def rebind(ledger: Ledger, saved: SavedDatabase, moves: Moves) -> list[str]:
    """Returns what the operator should know."""
    notes = []
    with ledger.session.transaction():
        for row in ledger.rows(WATERMARKS):
            description, memory = json.loads(row["description"]), json.loads(row["memory"])
            _move_source(description, memory, saved, moves)
            values = {"description": json.dumps(description), "memory": json.dumps(memory)}
            ledger.update(WATERMARKS, values, table_name=row["table_name"])
            if description["capture"] == "log" and ledger.session.address.place != saved.place:
                notes.append(_slot_note(row["table_name"], memory))
        _retype(ledger)
        # Whatever was running at the backup's instant never ends here.
        ledger.update(LOADS, {"status": "killed"}, status="running")
        ledger.update(RUNS, {"status": "stopped"}, status="running")
    return notes


def _move_source(description: dict[str, Any], memory: dict[str, Any], saved: SavedDatabase, moves: Moves) -> None:
    places = description["places"]
    known = [saved.place] if HOME in places else list(_spelled_out(places, saved))
    if moved := next((moves.databases[place] for place in known if place in moves.databases), None):
        old, new = moved
        description["places"] = [new.address.place, *[HOME] * (HOME in places)]
        description["rows"] = in_schema(description["rows"], old.default_schema, new.default_schema())
        memory["columns"] = _stored(new, memory["columns"])
    else:  # a source that is a file of the project moves with it
        own = [Path(place).relative_to(moves.old_root) for place in known if Path(place).is_relative_to(moves.old_root)]
        description["places"] = list(dict.fromkeys([*(str(moves.new_root / path) for path in own), *known]))


def _spelled_out(places: list[str], saved: SavedDatabase) -> Iterator[str]:
    """A source's places, with those that were relative to the warehouse's file made absolute."""
    for place in places:
        is_relative = saved.is_file and "://" not in place
        yield os.path.normpath(Path(saved.place).parent / place) if is_relative else place


def _slot_note(table: str, memory: dict[str, Any]) -> str:
    """The old slot has moved on since the backup, and taking it would rob a warehouse that is still alive."""
    slot = (memory.get("bookmark") or {}).get("position", {}).get("slot")
    return (
        f"{table} follows its source's log. Its next load makes a new slot, and compares the whole table once. "
        f"If the old warehouse is gone, drop its slot {slot} with dw.drop_slot, or the source's disk will fill."
    )


def _stored(session: Session, types: Mapping[str, str]) -> dict[str, str]:
    return {name: str(session.stored_as(REAL)) if type == str(REAL) else type for name, type in types.items()}


def _retype(ledger: Ledger) -> None:
    session = ledger.session
    if session.stored_as(REAL) == REAL:
        return
    for row in ledger.rows(DIMENSIONS) if ledger.has(DIMENSIONS) else ():
        memory = json.loads(row["memory"])
        if columns := memory["design"].get("columns"):
            memory["design"]["columns"] = _stored(session, columns)
            ledger.update(DIMENSIONS, {"memory": json.dumps(memory)}, table_name=row["table_name"])
    for aggregate in read_aggregates(ledger):
        types = _stored(session, aggregate.types)
        by = [[*group[:-1], *_stored(session, {"": group[-1]}).values()] for group in aggregate.design["by"]]
        # Stale groups are noted as text, which would now be read as other numbers.
        rebuild = aggregate.rebuild or any(types[name] != aggregate.types[name] for name in aggregate.through)
        write_aggregate(ledger, replace(aggregate, types=types, design=aggregate.design | {"by": by}, rebuild=rebuild))
