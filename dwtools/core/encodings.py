"""The encoding of a text file that does not name one. Data files and YAML files are both read by this."""

import io

_BLOCK = 2**20
_CANDIDATES = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
_ASCII = bytes(range(128))


def detect_encoding(file: io.BufferedIOBase) -> str:
    """Return the encoding of an open file, and rewind it."""
    import chardet  # which is slow to import

    found = chardet.detect(_sample(file), max_bytes=2 * _BLOCK, include_encodings=_CANDIDATES, compat_names=False)
    file.seek(0)
    return found["encoding"] or "utf-8"


def _sample(file: io.BufferedIOBase) -> bytes:
    """Return the line with the most accents, from the first block that has any.

    Shown a whole block, chardet lets one stray byte outvote all its UTF-8.
    """
    while block := file.read(_BLOCK):
        if b"\0" in block:  # UTF-16 or UTF-32, which cannot be cut into lines
            return block
        if not block.isascii():
            lines = (block + file.readline(_BLOCK)).splitlines(keepends=True)
            return max(lines, key=lambda line: len(line.translate(None, _ASCII)))
    return b""
