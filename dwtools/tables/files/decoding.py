"""A text file's bytes as UTF-8."""

import io
import re
import shutil
import zipfile
from pathlib import Path

from dwtools.core.encodings import detect_encoding
from dwtools.core.errors import DataError

_BLOCK = 2**20


def decode(path: Path, encoding: str | None, folder: Path) -> tuple[Path, str]:
    """Return a private copy in UTF-8, which cannot change while it is read, and the encoding that the file had."""
    copy = folder / "decoded.txt"
    with path.open("rb") as file:
        encoding = encoding or _detected(path, file)
        with io.TextIOWrapper(file, encoding, newline="") as text, copy.open("w", encoding="utf-8", newline="") as out:
            try:
                out.write(text.read(1).removeprefix("\ufeff"))
                shutil.copyfileobj(text, out, _BLOCK)
            except UnicodeError:
                if zipfile.is_zipfile(path):
                    raise DataError(
                        f"{path.name} is a zip file. End its name in .zip or, if it is a workbook, set format='excel'."
                    ) from None
                raise DataError(
                    f"{path.name}, line {_first_bad_line(text)}: this is not {encoding} text. If the file mixes "
                    "encodings, correct that line. If all of it is in another, name that with encoding=."
                ) from None
    _drop_end_mark(copy)
    return copy, encoding


def contains(copy: Path, pattern: str) -> bool:
    """Return whether a UTF-8 file has a line that matches a pattern."""
    wanted = re.compile(pattern.encode())
    with copy.open("rb") as file:
        while block := file.read(_BLOCK):
            if wanted.search(block + file.readline(_BLOCK)):
                return True
    return False


def _drop_end_mark(copy: Path) -> None:
    """Cut off the Ctrl-Z with which DOS and mainframe programs end a file."""
    with copy.open("r+b") as file:
        start = file.seek(max(copy.stat().st_size - 8, 0))
        if mark := re.search(rb"\x1a+[\r\n]*\Z", file.read()):
            file.truncate(start + mark.start())


def _detected(path: Path, file: io.BufferedIOBase) -> str:
    encoding, likelier = detect_encoding(file)
    if likelier and not zipfile.is_zipfile(path):
        raise DataError(
            f"{path.name} is not UTF-8, and its bytes do not prove which encoding it has. It looks most like "
            f"{likelier}. Save it as UTF-8, or name its encoding, as in encoding={likelier!r} or encoding={encoding!r}."
        )
    return encoding


def _first_bad_line(text: io.TextIOWrapper) -> int:
    text.seek(0)
    text.reconfigure(errors="replace")
    try:
        return next((number for number, line in enumerate(text, 1) if "\ufffd" in line), 1)
    except UnicodeError:  # UTF-16 without its mark
        return 1
