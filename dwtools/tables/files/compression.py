"""Unpacking a compressed file, or the files of a zip archive, into a private folder."""

import gzip
import lzma
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import pyarrow as pa

from dwtools.core.errors import ConfigError, DataError
from dwtools.core.names import plural
from dwtools.core.temporary import TemporaryFolder
from dwtools.places.server import local_name
from dwtools.tables.files.control import control_names, is_control
from dwtools.tables.files.encryption import decrypted_blocks, is_encrypted, passphrase_in, without_encryption
from dwtools.tables.files.options import FileOptions
from dwtools.tables.files.patterns import has_wildcard, in_name_order

ZIP = ".zip"
_ALWAYS_ALLOWED = 2**30  # bytes
_MOST_TIMES = 200  # its own size that a file may unpack to, beyond that
_BLOCK = 2**20
_NAMES_SHOWN = 10
_HAS_PASSWORD = 1  # among an entry's flags
_Entries = list[zipfile.ZipInfo]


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
    suffix = Path(without_encryption(name)).suffix.lower()
    return suffix if suffix in (*_UNPACKERS, ZIP) else None


def without_compression(name: str) -> str:
    """Return a name without the suffixes of its encryption and its compression."""
    clear = without_encryption(name)
    return Path(clear).stem if compression_of(name) else clear


class Unpacked(NamedTuple):
    path: Path
    forms: list[Path]  # the file itself, and each of those that it was in
    controls: list[Path]  # its control files, from its zip archive


@contextmanager
def decrypted(path: Path, options: FileOptions, folder: Path) -> Iterator[Path]:
    """Give the file that an encrypted one holds, in `folder` until the block ends. Any other is given as it is."""
    if not is_encrypted(path.name):
        yield path
        return
    with TemporaryFolder.make(folder) as own:
        yield _copy(decrypted_blocks(path, passphrase_in(options.passphrase)), path, own / path.stem)


@contextmanager
def unpacked(path: Path, options: FileOptions, folder: Path) -> Iterator[list[Unpacked]]:
    """Give the files that a compressed one holds, in `folder` until the block ends. Any other is given as it is."""
    compression = compression_of(path.name)
    if compression is None:
        yield [Unpacked(path, [path], [])]
        return
    with TemporaryFolder.make(folder) as own:
        if compression == ZIP:
            yield _unzip(path, options, own)
        else:
            copy = _copy(_UNPACKERS[compression](path), path, own / path.stem)
            yield [Unpacked(copy, [copy, path], [])]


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


def check_workbook_size(path: Path) -> None:
    """Refuse a workbook that unpacks past the limit. Most are zip archives."""
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:  # its reader says what else is wrong
        _check_size(path, sum(entry.file_size for entry in archive.infolist()))


def _unzip(path: Path, options: FileOptions, folder: Path) -> list[Unpacked]:
    try:
        with zipfile.ZipFile(path) as archive:
            visible = [entry for entry in archive.infolist() if _is_visible_file(entry)]
            chosen = _choose(path.name, visible, options)
            _check_size(path, sum(entry.file_size for entry in chosen))
            if not any(entry.flag_bits & _HAS_PASSWORD for entry in chosen):
                return _extract(archive, path, chosen, visible, options, folder)
        with _unlocked(path, options) as archive:
            entries = {entry.header_offset: entry for entry in archive.infolist()}
            chosen, visible = ([entries[entry.header_offset] for entry in each] for each in (chosen, visible))
            return _extract(archive, path, chosen, visible, options, folder)
    except zipfile.BadZipFile:
        raise _damaged(path) from None
    except NotImplementedError:
        raise DataError(f"{path.name} is packed by a rare method, such as Deflate64. Unpack it.") from None


@contextmanager
def _unlocked(path: Path, options: FileOptions) -> Iterator[Any]:
    """Open an archive that has a password. `zipfile` knows only the old cipher, and not AES."""
    passphrase = passphrase_in(options.passphrase)
    if passphrase is None:
        raise DataError(
            f"{path.name} is protected by a password. Put that in an environment variable, and set "
            "passphrase='${ITS_NAME}'.",
            option="passphrase",
        )
    try:
        import pyzipper
    except ImportError:
        raise ConfigError(
            f'{path.name} needs pyzipper, which is not installed. Next: pip install "dwtools[zip]"'
        ) from None
    try:
        with pyzipper.AESZipFile(path) as archive:
            archive.setpassword(passphrase)
            yield archive
    except pyzipper.BadZipFile:
        raise _damaged(path) from None
    except RuntimeError:
        raise ConfigError(f"{options.passphrase} is not the password of {path.name}.", option="passphrase") from None


def _extract(
    archive: Any, path: Path, chosen: _Entries, visible: _Entries, options: FileOptions, folder: Path
) -> list[Unpacked]:
    def copy(entry: zipfile.ZipInfo) -> Path:
        own = Path(tempfile.mkdtemp(dir=folder)) / local_name(_place(entry).name)  # so no name can lead out
        return _copy(_blocks(archive.open(entry)), path, own)

    stating = {_place(entry): entry for entry in visible if 0 < entry.file_size <= _BLOCK and entry not in chosen}
    found = []
    for entry in chosen:
        places = (_place(entry).with_name(name) for name in control_names(_place(entry).name, options))
        member = copy(entry)
        found.append(Unpacked(member, [member, path], [copy(stating[place]) for place in places if place in stating]))
    return found


def _place(entry: zipfile.ZipInfo) -> PurePosixPath:
    return PurePosixPath(entry.filename.replace("\\", "/"))


def _choose(label: str, visible: _Entries, options: FileOptions) -> _Entries:
    """Return the one file of an archive, or those that `member` matches. Control files do not count."""
    member = options.member
    entries = [entry for entry in visible if not is_control(_place(entry).name, options)]
    if not entries:
        raise DataError(f"{label} holds no file, as a failed export would leave it. Export it again.")
    matching = [entry for entry in entries if member is None or _matches(entry, member.lower())]
    matching = [entry for entry in matching if entry.filename == member] or matching
    if len(matching) == 1 or (matching and has_wildcard(member or "")):
        return sorted(matching, key=lambda entry: in_name_order(Path(entry.filename.replace("/", " "))))
    listed = matching or entries
    names = ", ".join(repr(entry.filename) for entry in listed[:_NAMES_SHOWN])
    found = plural(len(matching), "file") + (f" like {member!r}" if member else "")
    raise ConfigError(
        f"{label} holds {found}. Choose one with member=, from: {names}. A pattern reads several as one table.",
        option="member",
    )


def _is_visible_file(entry: zipfile.ZipInfo) -> bool:
    place = _place(entry)
    is_folder = entry.filename.endswith(("/", "\\")) or not place.name
    return not (is_folder or place.name.startswith(".") or "__MACOSX" in place.parts)


def _matches(entry: zipfile.ZipInfo, pattern: str) -> bool:
    names = (str(_place(entry)).lower(), _place(entry).name.lower())
    return pattern in names or any(fnmatchcase(name, pattern) for name in names)
