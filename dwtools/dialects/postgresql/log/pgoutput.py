"""The messages of PostgreSQL's pgoutput plugin, in version 1 of its protocol."""

import struct
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from dwtools.dialects.logs.contract import UNSENT

_EPOCH = datetime(2000, 1, 1)
_BEGIN, _RELATION, _INSERT, _UPDATE, _DELETE, _TRUNCATE = b"BRIUDT"
_NEW, _TEXT, _NULL = b"Ntn"
_INT16 = struct.Struct("!H").unpack_from
_INT32 = struct.Struct("!I").unpack_from


class Begin(NamedTuple):
    """The start of a transaction. Transactions come whole, and in the order of their commits."""

    lsn: int  # where its commit record starts
    committed: datetime
    xid: int  # the low 32 bits


class Attribute(NamedTuple):
    name: str
    type: int
    modifier: int
    is_identity: bool


class Relation(NamedTuple):
    """A table's columns, as they were for the rows that follow."""

    oid: int
    attributes: list[Attribute]


class Row(NamedTuple):
    """An insert, an update or a delete."""

    oid: int
    old: list[Any] | None  # NULL outside the replica identity
    new: list[Any] | None


class Truncate(NamedTuple):
    oids: tuple[int, ...]


def parse(messages: Iterable[bytes]) -> Iterator[Begin | Relation | Row | Truncate]:
    """Parse messages, whose text is in the client's encoding.

    Commits, origins and types are not needed, and left out.
    """
    for data in messages:
        kind = data[0]
        if kind in (_INSERT, _UPDATE, _DELETE):
            # After the table's id come the old row, the new one or both, each after a byte that says which it is.
            old, at = (None, 5) if data[5] == _NEW else _values(data, 6)
            new = None if kind == _DELETE else _values(data, at + 1)[0]
            yield Row(_INT32(data, 1)[0], old, new)
        elif kind == _BEGIN:
            lsn, microseconds, xid = struct.unpack_from("!QqI", data, 1)
            yield Begin(lsn, _EPOCH + timedelta(microseconds=microseconds), xid)
        elif kind == _RELATION:
            yield _relation(data)
        elif kind == _TRUNCATE:
            yield Truncate(struct.unpack_from(f"!{_INT32(data, 1)[0]}I", data, 6))


def _values(data: bytes, at: int) -> tuple[list[Any], int]:
    """Return the values of the row that starts at a place in a message, and the place after it."""
    (count,) = _INT16(data, at)
    at = at + 2
    values: list[Any] = []
    for _ in range(count):
        if data[at] == _TEXT:
            start = at + 5
            at = start + _INT32(data, at + 1)[0]
            values.append(data[start:at].decode())
        else:
            values.append(None if data[at] == _NULL else UNSENT)  # an unchanged value that is stored out of line
            at += 1
    return values, at


def _relation(data: bytes) -> Relation:
    at = data.index(0, data.index(0, 5) + 1) + 2  # past the schema, the name and the kind of replica identity
    (count,) = _INT16(data, at)
    at = at + 2
    attributes = []
    for _ in range(count):
        end = data.index(0, at + 1)
        type, modifier = struct.unpack_from("!Ii", data, end + 1)
        attributes.append(Attribute(data[at + 1 : end].decode(), type, modifier, bool(data[at] & 1)))
        at = end + 9
    return Relation(_INT32(data, 1)[0], attributes)
