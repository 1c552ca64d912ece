"""A program that prints an Access table as JSON: its columns' types, and then each row's values as text.

It calls mdbtools' library, since `mdb-export` changes values. That rounds floats and times, loses dates before 1900 and
after 4637, turns emoji into question marks, and prints empty text as NULL. So values are taken here as they are stored.
The library shows whether a value is NULL only for booleans, so each table is also read as if it had only those.
"""

import ctypes
import ctypes.util
import json
import os
import re
import struct
import sys
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

_BOOL, _BYTE, _INT, _LONG, _MONEY, _SINGLE, _DOUBLE, _DATE, _BINARY, _TEXT, _OLE, _MEMO = range(1, 13)
_GUID = 15
_NUMERIC = 16
_BIGINT = 19
_TABLE = 1
_PAGE = 4096
_VERSION_AT = 0x14  # in the file. It is 0 for Access 97, whose text is in a code page.
_Pointer = ctypes.c_void_p


class _Database(ctypes.Structure):
    """The start of the library's MdbHandle."""

    _fields_ = (
        *(("file", _Pointer), ("page_number", ctypes.c_uint32), ("row", ctypes.c_uint16), ("place", ctypes.c_uint)),
        ("page", ctypes.c_ubyte * _PAGE),
    )


class _Column(ctypes.Structure):
    """The start of its MdbColumn. `start` and `length` say where on the page the current row has its value."""

    _fields_ = (
        *(("table", _Pointer), ("name", ctypes.c_char * 257), ("type", ctypes.c_int), ("size", ctypes.c_int)),
        *(("bound", _Pointer * 3), ("filter_count", ctypes.c_uint), ("filters", _Pointer * 2)),
        *(("is_fixed", ctypes.c_ubyte), ("numbers", ctypes.c_int * 2)),
        *(("start", ctypes.c_int), ("length", ctypes.c_int)),
    )


class _Columns(ctypes.Structure):
    """GLib's GPtrArray."""

    _fields_ = (("items", ctypes.POINTER(ctypes.POINTER(_Column))), ("count", ctypes.c_uint))


_TYPES = {
    **dict.fromkeys((_BYTE, _INT, _LONG, _BIGINT), "integer"),
    **dict.fromkeys((_TEXT, _MEMO, _GUID), "text"),
    _BOOL: "boolean",
    _MONEY: "decimal(19,4)",
    _NUMERIC: "decimal",
    _SINGLE: "real",
    _DOUBLE: "float",
    _DATE: "timestamp",
}
_PACKED = {_BIGINT: "<q", _SINGLE: "<f", _DOUBLE: "<d"}


class _Table:
    """A table that is open at one of its rows."""

    def __init__(self, library: Any, path: str, name: str) -> None:
        self._library = library
        self._database = library.mdb_open(os.fsencode(path), 0) or sys.exit(1)
        self._table = _Pointer(library.mdb_read_table_by_name(self._database, name.encode(), _TABLE) or sys.exit(1))
        columns = library.mdb_read_columns(self._table).contents
        self.columns = [columns.items[i].contents for i in range(columns.count)]
        self._buffers: dict[int, Any] = {}
        with Path(path).open("rb") as file:
            self._has_code_page = file.read(_VERSION_AT + 1)[_VERSION_AT] == 0

    def bind(self, place: int, type: int) -> None:
        """Have the library read a column as if it were of a type."""
        self.columns[place].type = type
        self._buffers[place] = ctypes.create_string_buffer(4 * _PAGE)
        self._library.mdb_bind_column(self._table, place + 1, self._buffers[place], None)

    def next_row(self) -> bool:
        return bool(self._library.mdb_fetch_row(self._table))

    def printed(self, place: int) -> str:
        """Return a value as the library spells it."""
        return str(self._buffers[place].value.decode())

    def exact(self, place: int, type: int) -> str:
        column = self.columns[place]
        stored = ctypes.string_at(ctypes.addressof(self._database.contents.page) + column.start, column.length)
        if type in _PACKED:
            return repr(struct.unpack(_PACKED[type], stored)[0])
        if type == _DATE:
            return _timestamp(*struct.unpack("<d", stored))
        if type in (_TEXT, _MEMO):
            return self._text(self._long_value(column, stored) if type == _MEMO and stored else stored)
        return self.printed(place)

    def _long_value(self, column: _Column, pointer: bytes) -> bytes:
        size = ctypes.c_size_t()
        found = _Pointer(self._library.mdb_ole_read_full(self._database, ctypes.byref(column), ctypes.byref(size)))
        value = ctypes.string_at(found, size.value)
        ctypes.CDLL(None).free(found)
        stated = int.from_bytes(pointer[:4], "little") & 0x3FFFFFFF
        return value[:stated] if len(value) >= stated else sys.exit("a long value is cut short")

    def _text(self, stored: bytes) -> str:
        if not self._has_code_page:
            return _unicode(stored)
        text = ctypes.create_string_buffer(4 * len(stored) + 4)
        sizes = [ctypes.c_size_t(len(each)) for each in (stored, text)]
        length = self._library.mdb_unicode2ascii(self._database, stored, sizes[0], text, sizes[1])
        return text.raw[:length].decode()


def _unicode(stored: bytes) -> str:
    """Return UTF-16 text. After FF FE it is compressed: a zero byte switches between one byte a character and two."""
    if not stored.startswith(b"\xff\xfe"):
        return stored.decode("utf-16-le")
    runs = re.findall(rb"([^\0]*)(?:\0((?:[^\0].)*)\0?)?", stored[2:], re.DOTALL)
    return "".join(narrow.decode("latin-1") + wide.decode("utf-16-le") for narrow, wide in runs)


def _timestamp(days: float) -> str:
    """Return a count of days as a time, to the millisecond that Access keeps. Its fraction always counts forwards."""
    milliseconds = round(abs(days - int(days)) * 86_400_000)
    return str(datetime(1899, 12, 30) + timedelta(days=int(days), milliseconds=milliseconds))


def main(path: str, name: str) -> None:
    library = ctypes.CDLL(ctypes.util.find_library("mdb") or "libmdb.so.3")
    library.mdb_open.restype = ctypes.POINTER(_Database)
    library.mdb_read_table_by_name.restype = _Pointer
    library.mdb_read_columns.restype = ctypes.POINTER(_Columns)
    library.mdb_ole_read_full.restype = _Pointer
    values = _Table(library, path, name)
    marks = _Table(library, path, name)

    print(json.dumps({column.name.decode(): _TYPES.get(column.type) for column in values.columns}))
    types = {place: column.type for place, column in enumerate(values.columns) if column.type in _TYPES}
    for place, type in types.items():
        values.bind(place, {_MEMO: _OLE, _BIGINT: _MONEY}.get(type, type))  # each is stored as the other is
        marks.bind(place, _BOOL)

    def cell(place: int, type: int) -> str | None:
        is_set = marks.printed(place) == "1"
        if type == _BOOL:
            return json.dumps(is_set)
        return values.exact(place, type) if is_set else None

    while values.next_row() and marks.next_row():
        print(json.dumps([cell(place, type) for place, type in types.items()]))


if __name__ == "__main__":
    main(*sys.argv[1:])
