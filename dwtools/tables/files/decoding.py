"""A text file's bytes as UTF-8."""

import gzip
import io
import shutil
from pathlib import Path

import chardet

from dwtools.core.errors import DataError

_BLOCK = 2**20
_CANDIDATES = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]


def decode(path: Path, encoding: str | None, folder: Path) -> tuple[Path, str]:
    """A private copy in UTF-8, which cannot change while it is read, and the encoding that the file had."""
    copy = folder / "decoded.txt"
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
        if encoding is None:
            telling = next((b for b in iter(lambda: file.read(_BLOCK), b"") if not b.isascii() or b"\0" in b), b"")
            found = chardet.detect(telling, max_bytes=_BLOCK, include_encodings=_CANDIDATES, compat_names=False)
            encoding = found["encoding"] or "utf-8"
            file.seek(0)
        try:
            with (
                io.TextIOWrapper(file, encoding, newline="") as text,
                copy.open("w", encoding="utf-8", newline="") as out,
            ):
                out.write(text.read(1).removeprefix("\ufeff"))
                shutil.copyfileobj(text, out, _BLOCK)
        except UnicodeError:
            raise DataError(
                f"{path.name} is not {encoding} text throughout. Name its encoding with encoding=."
            ) from None
    return copy, encoding
