"""Unpacking a compressed file, or one file of a zip archive, into a private folder."""

import gzip
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa

from dwtools.core.errors import ConfigError, DataError
from dwtools.core.names import plural
from dwtools.core.temporary import TemporaryFolder

ZIP = ".zip"
_ALWAYS_ALLOWED = 2**30  # bytes
_MOST_TIMES = 200  # its own size that a file may unpack to, beyond that
_BLOCK = 2**20
_NAMES_SHOWN = 10


def _blocks(stream: Any) -> Iterator[bytes]:
    with stream:
        while block := stream.read(_BLOCK):
            yield bytes(block)


def _xz_blocks(path: Path) -> Iterator[bytes]:
    """Yield the content of each of a file's streams. `lzma.open` would pass over a later one that is damaged."""
    with path.open("rb") as file:
        rest = b""
        while rest := (rest or file.read(_BLOCK)):
            if not (rest := rest.lstrip(b"\0")):  # padding
                continue
            unpacker = lzma.LZMADecompressor()
            yield unpacker.decompress(rest, _BLOCK)
            while not unpacker.eof:
                more = file.read(_BLOCK) if unpacker.needs_input else b""
                if unpacker.needs_input and not more:
                    raise EOFError
                yield unpacker.decompress(more, _BLOCK)
            rest = unpacker.unused_data


_UNPACKERS: dict[str, Callable[[Path], Iterator[bytes]]] = {
    ".gz": lambda path: _blocks(gzip.GzipFile(path)),
    ".bz2": lambda path: _blocks(pa.input_stream(path, "bz2")),  # `bz2.open` has the same fault as `lzma.open`
    ".xz": _xz_blocks,
    ".zst": lambda path: _blocks(pa.input_stream(path, "zstd")),
}


def compression_of(name: str) -> str | None:
    """Return the suffix of a compressed file's name, or None if it has none."""
    suffix = Path(name).suffix.lower()
    return suffix if suffix in (*_UNPACKERS, ZIP) else None


def without_compression(name: str) -> str:
    return Path(name).stem if compression_of(name) else name


@contextmanager
def unpacked(path: Path, member: str | None, folder: Path) -> Iterator[Path]:
    """Give the file that a compressed one holds, in `folder` until the block ends. Any other is given as it is."""
    compression = compression_of(path.name)
    if compression is None:
        yield path
        return
    with TemporaryFolder.make(folder) as own:
        if compression == ZIP:
            yield _unzip(path, member, own)
        else:
            yield _copy(_UNPACKERS[compression](path), path, own / path.stem)


def _copy(blocks: Iterator[bytes], path: Path, copy: Path) -> Path:
    """Write what a compressed file holds to `copy`, and return that."""
    with copy.open("wb") as file:
        for block in _checked(blocks, path):
            _check_size(path, file.tell() + len(block))
            file.write(block)
    if not copy.stat().st_size:
        raise DataError(f"{path.name} holds an empty file, as a failed export would leave it. Export it again.")
    return copy


def _checked(blocks: Iterator[bytes], path: Path) -> Iterator[bytes]:
    try:
        yield from blocks
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile):
        raise _damaged(path) from None


def _damaged(path: Path) -> DataError:
    return DataError(f"{path.name} is not a whole {path.suffix} file. It is damaged or cut short: fetch it again.")


def _check_size(path: Path, size: int) -> None:
    if size > _ALWAYS_ALLOWED and size > _MOST_TIMES * path.stat().st_size:
        raise DataError(
            f"{path.name} unpacks to over 1 GB and over {_MOST_TIMES} times its size, which is all that dwtools "
            "unpacks. If you trust it, unpack it yourself."
        )


def _unzip(path: Path, member: str | None, folder: Path) -> Path:
    try:
        with zipfile.ZipFile(path) as archive:
            entry = _choose(path.name, archive, member)
            _check_size(path, entry.file_size)
            if entry.flag_bits & 1:
                raise DataError(f"{path.name} is protected by a password. Unpack it, or ask for one without.")
            return _copy(_blocks(archive.open(entry)), path, folder / _own_name(entry))
    except zipfile.BadZipFile:
        raise _damaged(path) from None
    except NotImplementedError:
        raise DataError(f"{path.name} is packed by a rare method, such as Deflate64. Unpack it.") from None


def _own_name(entry: zipfile.ZipInfo) -> str:
    """Return a member's name without its folders, so that it cannot lead out of ours."""
    return re.sub(r"[:\x00-\x1f]", "_", _place(entry).name)[-60:]


def _place(entry: zipfile.ZipInfo) -> PurePosixPath:
    return PurePosixPath(entry.filename.replace("\\", "/"))


def _choose(label: str, archive: zipfile.ZipFile, member: str | None) -> zipfile.ZipInfo:
    """Return the one file of an archive, or the one that `member` matches. Hidden files do not count."""
    entries = [entry for entry in archive.infolist() if _is_visible_file(entry)]
    if not entries:
        raise DataError(f"{label} holds no file, as a failed export would leave it. Export it again.")
    matching = [entry for entry in entries if member is None or _matches(entry, member.lower())]
    matching = [entry for entry in matching if entry.filename == member] or matching
    if len(matching) == 1:
        return matching[0]
    listed = matching or entries
    names = ", ".join(repr(entry.filename) for entry in listed[:_NAMES_SHOWN])
    found = plural(len(matching), "file") + (f" like {member!r}" if member else "")
    raise ConfigError(f"{label} holds {found}. Choose one with member=, from: {names}.", option="member")


def _is_visible_file(entry: zipfile.ZipInfo) -> bool:
    place = _place(entry)
    is_folder = entry.filename.endswith(("/", "\\")) or not place.name
    return not (is_folder or place.name.startswith(".") or "__MACOSX" in place.parts)


def _matches(entry: zipfile.ZipInfo, pattern: str) -> bool:
    names = (str(_place(entry)).lower(), _place(entry).name.lower())
    return pattern in names or any(fnmatchcase(name, pattern) for name in names)
