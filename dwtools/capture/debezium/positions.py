"""An event's place in its source's log, in numbers that depend on nothing but the event."""

import json
import re
from collections.abc import Mapping
from typing import Any

_THREE_PART_LSN = re.compile(r"([0-9a-f]{8}):([0-9a-f]{8}):([0-9a-f]{4})", re.IGNORECASE)
_REDO_ADDRESS = re.compile(r"\s*(?:0x)?([0-9a-f]+)\.([0-9a-f]+)\.([0-9a-f]+)\s*", re.IGNORECASE)


def position_of(source: Mapping[str, Any], is_snapshot: bool) -> int | None:
    """A number under 2**124, or None if the event has no position that is known here. ValueError if it is faulty.

    It orders the changes to one row, which hold its lock in turn. It need not order those to different rows.
    """
    if "lsn" in source:
        lsn = source["lsn"]
        if lsn is None and is_snapshot:  # an incremental snapshot tells only where the stream was
            lsn = max((int(part) for part in json.loads(source.get("sequence") or "[]") if part), default=None)
        return None if lsn is None and is_snapshot else _packed((lsn, 64))
    if "file" in source and "pos" in source:
        if not source["file"] and is_snapshot:
            return None
        return _packed((source["file"].rpartition(".")[2], 32), (source["pos"], 56), (source.get("row") or 0, 32))
    if "scn" in source:
        if not source["scn"] and is_snapshot:
            return None
        address = _REDO_ADDRESS.fullmatch(source.get("rs_id") or "")  # several changes to a row can share an scn
        log, block, offset = _numbers(address) if address and not is_snapshot else (0, 0, 0)
        return _packed((source["scn"], 52), (log, 24), (block, 32), (offset, 16))
    if "commit_lsn" in source and "event_serial_no" in source:
        return _by_commit_and_change(source["commit_lsn"], source.get("change_lsn"), is_snapshot)
    return None


def commit_of(source: Mapping[str, Any], is_snapshot: bool, sent: int) -> tuple[int, int] | None:
    """Return where an event that has a position stands among the commits, and what orders it there.

    The first is shifted past the second, so that their sum orders all events. None if the event does not tell.
    """
    if "lsn" in source:
        if not source.get("sequence"):
            return None
        # The sequence has the last commit before the event's own. A change that was written before that commit, such
        # as an insert that waited for a delete, still comes after it.
        marks = [int(mark) for mark in (*json.loads(source["sequence"]), source["lsn"]) if mark]
        within = 0 if is_snapshot else source["lsn"]
        return _packed((max(marks), 61), (0, 61)), _packed((within, 61))
    if "file" in source and "pos" in source:
        # All the statements of a compressed transaction have one pos, and each counts its rows from 0.
        within = 0 if is_snapshot else sent
        return _packed((source["file"].rpartition(".")[2], 30), (source["pos"], 40), (0, 52)), _packed((within, 52))
    if "scn" in source:
        if not is_snapshot and not source.get("commit_scn"):
            return None
        if is_snapshot:
            return _packed((source["scn"], 50), (0, 72)), 0
        address = _REDO_ADDRESS.fullmatch(source.get("rs_id") or "")
        within = _packed(*zip(_numbers(address), (24, 32, 16), strict=True)) if address else int(source["scn"])
        return _packed((source["commit_scn"], 50), (0, 72)), within
    position = position_of(source, is_snapshot)  # it starts with the commit
    if position is None:
        return None
    within = position % 2**60
    return position - within, within


def is_ordered_by_clock(source: Mapping[str, Any]) -> bool:
    """Return whether `commit_of` goes by the connector's clock, on which two events can tie."""
    return "file" in source and "pos" in source


def _by_commit_and_change(commit: str | None, change: str | None, is_snapshot: bool) -> int | None:
    """The two have 160 bits, so the commit is cut to its log block, and the change's log file counted back from it.

    event_serial_no only puts the delete of a changed key before its create, as the envelope's steps do anyway.
    """
    if is_snapshot and not _THREE_PART_LSN.fullmatch(commit or ""):
        return None
    file, block, _ = _numbers(_THREE_PART_LSN.fullmatch(commit or ""))
    if is_snapshot:
        return _packed((file, 32), (block, 32), (0, 60))
    in_file, in_block, slot = _numbers(_THREE_PART_LSN.fullmatch(change or ""))
    return _packed((file, 32), (block, 32), (2**12 - 1 - (file - in_file), 12), (in_block, 32), (slot, 16))


def _numbers(parts: re.Match[str] | None) -> tuple[int, ...]:
    if parts is None:
        raise ValueError
    return tuple(int(part, 16) for part in parts.groups())


def _packed(*parts: tuple[Any, int]) -> int:
    packed = 0
    for part, bits in parts:
        if type(part) not in (int, str) or not 0 <= int(part) < 2**bits:
            raise ValueError
        packed = packed << bits | int(part)
    return packed
