"""The messages in a file or an iterable, each as JSON in bytes and with its place."""

import codecs
import gzip
import json
import os
import re
import tempfile
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from dwtools.capture.debezium.connect import to_json
from dwtools.core.address import hide_passwords
from dwtools.core.errors import ConfigError, DataError
from dwtools.tables.files import reading_file

_BLOCK = 2**20
_BETWEEN = re.compile(r"[\s,]*")


class _File:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        if "://" in os.fspath(path):
            raise ConfigError("A URL is not a file. To read events from a queue, pass its consumer.")
        self.path = Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (never raises)
        self.label = hide_passwords(self.path.name)

    def __iter__(self) -> Iterator[tuple[int, bytes]]:
        name = self.path.name.lower()
        with (
            reading_file(self.path, self.label, "events"),
            gzip.open(self.path) if name.endswith(".gz") else self.path.open("rb") as file,
        ):
            start = len(codecs.BOM_UTF8) if file.read(3) == codecs.BOM_UTF8 else 0
            file.seek(start)
            is_array = name.removesuffix(".gz").endswith(".json") and file.read(_BLOCK).lstrip()[:1] == b"["
            file.seek(start)
            yield from enumerate(self._elements(file) if is_array else file, 1)

    def _elements(self, file: Any) -> Iterator[bytes]:
        """Yield an array's elements, one at a time. Decoding as Latin-1 gives each byte back as it was."""
        decoder = json.JSONDecoder(parse_int=str, parse_float=str)
        text = file.read(_BLOCK).decode("latin-1").lstrip()
        at = 1
        while True:
            at = _BETWEEN.match(text, at).end()  # type: ignore[union-attr]
            if text[at : at + 1] == "]" and not (text[at + 1 :].strip() or file.read(_BLOCK).strip()):
                return
            try:
                end = decoder.raw_decode(text, at)[1]
            except (ValueError, RecursionError):
                if not (more := file.read(max(_BLOCK, len(text) - at))):
                    raise DataError(
                        f"{self.label} starts as a JSON array, but is not one. It may have been cut short: "
                        "fetch it again, or write one event on each line."
                    ) from None
                text = text[at:] + more.decode("latin-1")
                at = 0
            else:
                yield text[at:end].encode("latin-1")
                at = end


class _Items:
    label = "the events"

    def __init__(self, items: Iterable[Any]) -> None:
        self.items = items

    def __iter__(self) -> Iterator[tuple[int, bytes]]:
        return enumerate(map(_bytes_of, self.items), 1)


class _Spooled(_Items):
    """Items that can be taken only once. They are kept in a private file, so that every read has them all."""

    def __init__(self, items: Iterable[Any]) -> None:
        super().__init__(iter(items))
        self._spool: IO[bytes] = tempfile.TemporaryFile(prefix="dwtools-")  # noqa: SIM115
        weakref.finalize(self, self._spool.close)

    def __iter__(self) -> Iterator[tuple[int, bytes]]:
        spool = self._spool
        spool.seek(0, os.SEEK_END)
        for message in map(_bytes_of, self.items):
            spool.write(len(message).to_bytes(8) + message)
        spool.seek(0)
        return enumerate(self._read_back(), 1)

    def _read_back(self) -> Iterator[bytes]:
        while size := self._spool.read(8):
            yield self._spool.read(int.from_bytes(size))


def _bytes_of(item: Any) -> bytes:
    """Return an item as JSON in bytes. It may be a queue's message, which has that as its `value`."""
    if not isinstance(item, Mapping) and hasattr(item, "value"):
        item = item.value() if callable(item.value) else item.value
    if isinstance(item, bytes | bytearray | memoryview):
        return bytes(item)
    return (item if isinstance(item, str) else to_json(item)).encode(errors="surrogatepass")


def messages_of(source: Any) -> _File | _Items:
    if isinstance(source, str | os.PathLike):
        return _File(source)
    is_frame = hasattr(source, "columns")
    if is_frame or isinstance(source, Mapping | bytes | bytearray) or not isinstance(source, Iterable):
        raise ConfigError(
            f"Change events cannot be read from a {type(source).__name__}. Pass a path, or an iterable of events."
        )
    return _Items(source) if isinstance(source, Collection) else _Spooled(source)
