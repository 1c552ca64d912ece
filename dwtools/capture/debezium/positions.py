"""An event's place in its source's log, in numbers that depend on nothing but the event.

Each database's log is known by the fields of the event's `source`.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

_THREE_PART_LSN = re.compile(r"([0-9a-f]{8}):([0-9a-f]{8}):([0-9a-f]{4})", re.IGNORECASE)
_REDO_ADDRESS = re.compile(r"\s*(?:0x)?([0-9a-f]+)\.([0-9a-f]+)\.([0-9a-f]+)\s*", re.IGNORECASE)


def position_of(source: Mapping[str, Any], is_snapshot: bool) -> int | None:
    """Return where an event was written in the log, as a number under 2**124, or None if it does not tell.

    It orders the changes to one row, which hold its lock in turn. It need not order those to different rows.
    A faulty position raises ValueError.
    """
    if "lsn" in source:
        return _postgresql_position(source, is_snapshot)
    if _is_from_binlog(source):
        return _binlog_position(source, is_snapshot)
    if "scn" in source:
        return _oracle_position(source, is_snapshot)
    if "commit_lsn" in source and "event_serial_no" in source:
        return _sqlserver_position(source, is_snapshot)
    return None


def commit_of(source: Mapping[str, Any], is_snapshot: bool, sent: int) -> tuple[int, int] | None:
    """Return where an event that has a position stands among the commits, and what orders it there.

    The first is shifted past the second, so that their sum orders all events. None if the event does not tell.
    """
    if "lsn" in source:
        return _postgresql_commit(source, is_snapshot)
    if _is_from_binlog(source):
        return _binlog_commit(source, is_snapshot, sent)
    if "scn" in source:
        return _oracle_commit(source, is_snapshot)
    position = position_of(source, is_snapshot)  # SQL Server's, which starts with the commit
    if position is None:
        return None
    within = position % 2**60
    return position - within, within


def is_ordered_by_clock(source: Mapping[str, Any]) -> bool:
    """Return whether `commit_of` goes by the connector's clock, on which two events can tie."""
    return _is_from_binlog(source)


# PostgreSQL


def _postgresql_position(source: Mapping[str, Any], is_snapshot: bool) -> int | None:
    lsn = source["lsn"]
    if lsn is None and is_snapshot:  # an incremental snapshot tells only where the stream was
        marks = [int(mark) for mark in json.loads(source.get("sequence") or "[]") if mark]
        if not marks:
            return None
        lsn = max(marks)
    return _packed((lsn, 64))


def _postgresql_commit(source: Mapping[str, Any], is_snapshot: bool) -> tuple[int, int] | None:
    """Go by `sequence`, which has the last commit before the event's own.

    A change that was written before that commit, such as an insert that waited for a delete, still comes after it.
    """
    if not source.get("sequence"):
        return None
    marks = [int(mark) for mark in (*json.loads(source["sequence"]), source["lsn"]) if mark]
    within = 0 if is_snapshot else source["lsn"]
    return _packed((max(marks), 61), (0, 61)), _packed((within, 61))


# MySQL and MariaDB


def _is_from_binlog(source: Mapping[str, Any]) -> bool:
    return "file" in source and "pos" in source


def _binlog_file_number(source: Mapping[str, Any]) -> Any:
    return source["file"].rpartition(".")[2]


def _binlog_position(source: Mapping[str, Any], is_snapshot: bool) -> int | None:
    if not source["file"] and is_snapshot:
        return None
    return _packed((_binlog_file_number(source), 32), (source["pos"], 56), (source.get("row") or 0, 32))


def _binlog_commit(source: Mapping[str, Any], is_snapshot: bool, sent: int) -> tuple[int, int]:
    """Order the events at one `pos` by when they were sent.

    All the statements of a compressed transaction have one `pos`, and each counts its rows from 0.
    """
    within = 0 if is_snapshot else sent
    return _packed((_binlog_file_number(source), 30), (source["pos"], 40), (0, 52)), _packed((within, 52))


# Oracle


def _oracle_position(source: Mapping[str, Any], is_snapshot: bool) -> int | None:
    """Go by `scn`, and then by the redo address, since several changes to a row can share an `scn`."""
    if not source["scn"] and is_snapshot:
        return None
    address = _REDO_ADDRESS.fullmatch(source.get("rs_id") or "")
    log, block, offset = _hex_groups(address) if address and not is_snapshot else (0, 0, 0)
    return _packed((source["scn"], 52), (log, 24), (block, 32), (offset, 16))


def _oracle_commit(source: Mapping[str, Any], is_snapshot: bool) -> tuple[int, int] | None:
    if is_snapshot:
        return _packed((source["scn"], 50), (0, 72)), 0
    if not source.get("commit_scn"):
        return None
    if address := _REDO_ADDRESS.fullmatch(source.get("rs_id") or ""):
        log, block, offset = _hex_groups(address)
        within = _packed((log, 24), (block, 32), (offset, 16))
    else:
        within = int(source["scn"])
    return _packed((source["commit_scn"], 50), (0, 72)), within


# SQL Server


def _sqlserver_position(source: Mapping[str, Any], is_snapshot: bool) -> int | None:
    """Go by `commit_lsn`, and then by `change_lsn`.

    The two have 160 bits, so the commit is cut to its log block, and the change's log file is counted back from it.
    `event_serial_no` only puts the delete of a changed key before its create, as an event's step does anyway.
    """
    commit = _THREE_PART_LSN.fullmatch(source["commit_lsn"] or "")
    if is_snapshot and not commit:
        return None
    file, block, _ = _hex_groups(commit)
    if is_snapshot:
        return _packed((file, 32), (block, 32), (0, 60))
    change_file, change_block, slot = _hex_groups(_THREE_PART_LSN.fullmatch(source.get("change_lsn") or ""))
    files_back = file - change_file
    return _packed((file, 32), (block, 32), (2**12 - 1 - files_back, 12), (change_block, 32), (slot, 16))


# Numbers


def _hex_groups(parts: re.Match[str] | None) -> tuple[int, ...]:
    if parts is None:
        raise ValueError
    return tuple(int(part, 16) for part in parts.groups())


def _packed(*parts: tuple[Any, int]) -> int:
    """Return one number from pairs of a value and its width in bits, the most significant first."""
    packed = 0
    for part, bits in parts:
        if type(part) not in (int, str) or not 0 <= int(part) < 2**bits:
            raise ValueError
        packed = packed << bits | int(part)
    return packed
