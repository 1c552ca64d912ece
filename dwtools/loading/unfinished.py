"""Refusing a text file that is only part of what its sender has to write. Other formats show that by themselves."""

import re
from collections.abc import Collection
from contextlib import suppress

from dwtools.core.errors import ConfigError, DataError
from dwtools.places import AnyPath, RemotePath
from dwtools.tables import File, Table
from dwtools.tables.files import reading_file
from dwtools.tables.files.writers import ends_with_line, open_for_writing
from dwtools.tables.table import Reshaped

_TEXT_FORMATS = ("csv", "fixed", "jsonl")
_GLANCE = 65_536  # bytes


def is_plain_text(file: File) -> bool:
    return file.format in _TEXT_FORMATS and not file.folder and not file.is_compressed


def refuse_open_file(source: Table, missing: str | None) -> None:
    """Refuse a file that is open for writing. A log of whole lines may be read, if no row goes for being absent."""
    while isinstance(source, Reshaped):
        source = source.source
    if not isinstance(source, File) or isinstance(source.path, RemotePath):
        return
    with suppress(ConfigError):  # reading it will say that it has no files
        files = {file.path: file for file in source.files() if is_plain_text(file)}
        for path in open_for_writing(files):
            _refuse_unless_log(files[path], missing)


def _refuse_unless_log(source: File, missing: str | None) -> None:
    with reading_file(source.path, source.label, source.format):
        has_whole_lines = ends_with_line(source.path, source.path.stat().st_size)
    if missing == "keep" and has_whole_lines and not source.is_arrival:
        return
    raise DataError(f"{source.label} is still open for writing, so it may lack rows. Run again when it is closed.")


def is_rest_of(file: File, earlier: AnyPath, columns: Collection[str]) -> bool:
    """Return whether a file starts where an earlier one stopped, as when a sender opens its name again to append."""
    if not is_plain_text(file) or file.format == "jsonl" or not earlier.is_file():
        return False
    lines = _lines_at(file.path, 0)
    if not lines:
        return False
    if file.format == "csv" and file.options.header != 0:
        return not _has_header(lines, columns)
    size = earlier.stat().st_size
    if not size or ends_with_line(earlier, size):
        return False
    *whole, cut = _lines_at(earlier, max(size - _GLANCE, 0))
    if not whole:
        return False
    usual = _width(file, whole[-1])
    if _width(file, cut + lines[0]) != usual:
        return False
    return _width(file, lines[0]) < usual or _width(file, cut) < usual


def _lines_at(path: AnyPath, start: int) -> list[bytes]:
    """Return some lines of a file. Their ASCII characters are the same whatever its encoding."""
    with path.open("rb") as file:
        file.seek(start)
        return file.read(_GLANCE).replace(b"\0", b"").splitlines()


def _has_header(lines: list[bytes], columns: Collection[str]) -> bool:
    """Return whether some line has at least half the words of the columns' names."""
    named = [name for name in columns if name.isascii() and not re.fullmatch(r"column_\d+", name)]
    wanted = _words(" ".join(named).encode())
    return any(2 * len(wanted & _words(line)) >= len(wanted) for line in lines)


def _words(text: bytes) -> set[bytes]:
    return set(re.findall(rb"[a-z]+", text.lower()))


def _width(file: File, line: bytes) -> int:
    """Return a line's length in a file of fixed width, or else its number of delimiters."""
    if file.format == "fixed":
        return len(line)
    return sum(line.count(delimiter.encode()) for delimiter in file.options.delimiter or ",;\t|")
