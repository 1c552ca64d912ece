"""A program that prints an Access table as JSON: its columns' types, and then each row's values as text.

It calls mdbtools' library, since `mdb-export` changes values. That rounds floats and times, loses dates before 1900 and
after 4637, and prints empty text as NULL. The library converts a value by its column's type. So a column is given
another type of the same size, whose text shows every bit. Read as a boolean, it shows whether it is NULL.
"""

import ctypes
import ctypes.util
import json
import struct
import sys
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from typing import Any

_BOOL, _BYTE, _INT, _LONG, _MONEY, _SINGLE, _DOUBLE, _DATE, _BINARY, _TEXT, _OLE, _MEMO = range(1, 13)
_GUID = 15
_NUMERIC = 16
_BIGINT = 19
_TABLE = 1
_ROOM = 2**22  # bytes for each value


class _Column(ctypes.Structure):
    """The start of the library's MdbColumn."""

    _fields_ = (("table", ctypes.c_void_p), ("name", ctypes.c_char * 257), ("type", ctypes.c_int))


class _Columns(ctypes.Structure):
    """GLib's GPtrArray."""

    _fields_ = (("items", ctypes.POINTER(ctypes.POINTER(_Column))), ("count", ctypes.c_uint))


def _bits(money: str) -> int:
    return int(money.replace(".", ""))


def _double(money: str) -> float:
    value: float = struct.unpack("<d", struct.pack("<q", _bits(money)))[0]
    return value


def _single(long: str) -> str:
    return repr(struct.unpack("<f", struct.pack("<i", int(long)))[0])


def _timestamp(money: str) -> str:
    """Return a count of days as a time, to the millisecond that Access keeps. Its fraction always counts forwards."""
    days = _double(money)
    milliseconds = round(abs(days - int(days)) * 86_400_000)
    return str(datetime(1899, 12, 30) + timedelta(days=int(days), milliseconds=milliseconds))


# For each of Access's types: ours, the one to read it as, and how to spell what that gives.
_TYPES: dict[int, tuple[str, int, Callable[[str], str]]] = {
    _BOOL: ("boolean", _BOOL, lambda text: "true" if text == "1" else "false"),
    **{type: ("integer", type, str) for type in (_BYTE, _INT, _LONG)},
    **{type: ("text", type, str) for type in (_TEXT, _MEMO, _GUID)},
    _BIGINT: ("integer", _MONEY, lambda text: str(_bits(text))),
    _MONEY: ("decimal(19,4)", _MONEY, str),
    _NUMERIC: ("decimal", _NUMERIC, str),
    _SINGLE: ("real", _LONG, _single),
    _DOUBLE: ("float", _MONEY, lambda text: repr(_double(text))),
    _DATE: ("timestamp", _MONEY, _timestamp),
}


def _open(library: Any, path: str, name: str) -> tuple[ctypes.c_void_p, list[Any]]:
    database = ctypes.c_void_p(library.mdb_open(path.encode(errors="surrogateescape"), 0) or sys.exit(1))
    library.mdb_set_bind_size(database, ctypes.c_size_t(_ROOM))
    table = ctypes.c_void_p(library.mdb_read_table_by_name(database, name.encode(), _TABLE) or sys.exit(1))
    columns = library.mdb_read_columns(table).contents
    return table, [columns.items[i].contents for i in range(columns.count)]


def _rows(library: Any, table: ctypes.c_void_p, places: list[int]) -> Iterator[list[str]]:
    buffers = [ctypes.create_string_buffer(_ROOM) for _ in places]
    for place, buffer in zip(places, buffers, strict=True):
        library.mdb_bind_column(table, place + 1, buffer, None)
    while library.mdb_fetch_row(table):
        values = [buffer.value for buffer in buffers]
        if any(len(value) > _ROOM - 8 for value in values):
            sys.exit("a value is too long")
        yield [value.decode() for value in values]


def main(path: str, name: str) -> None:
    library = ctypes.CDLL(ctypes.util.find_library("mdb") or "libmdb.so.3")
    library.mdb_open.restype = ctypes.c_void_p
    library.mdb_read_table_by_name.restype = ctypes.c_void_p
    library.mdb_read_columns.restype = ctypes.POINTER(_Columns)
    values, columns = _open(library, path, name)
    marks, as_booleans = _open(library, path, name)

    types = {place: _TYPES[column.type] for place, column in enumerate(columns) if column.type in _TYPES}
    print(json.dumps({c.name.decode(): types[i][0] if i in types else None for i, c in enumerate(columns)}))
    for place, (_, read_as, _) in types.items():
        columns[place].type = read_as
        as_booleans[place].type = _BOOL
    for texts, filled in zip(_rows(library, values, list(types)), _rows(library, marks, list(types)), strict=True):
        cells = zip(texts, filled, types.values(), strict=True)
        print(
            json.dumps(
                [spell(text) if mark == "1" or type == _BOOL else None for text, mark, (_, type, spell) in cells]
            )
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
