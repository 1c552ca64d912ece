"""The encoding of a text file that does not name one. Data files and YAML files are both read by this."""

import io
import re
from typing import NamedTuple

_BLOCK = 2**20
_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_WESTERN = "cp1252"
# A table has too little prose to choose among these by, so a file is never read as one of them unasked.
_OTHER_CODE_PAGES = [
    *("cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"),
    *("cp932", "cp949", "gb18030", "big5hkscs", "cp850", "mac-roman"),
]
_FAR_LIKELIER = 3
# chardet takes many Western names in capitals for other code pages. But those have neither a run of four accents, other
# than one sign that is repeated, nor one of these symbols inside a word.
_UNLIKE_WESTERN = re.compile(r"([^\x00-\x7f])(?!\1)[^\x00-\x7f]{3}|[^\W\d][£¤¥¨©¬¯±¶¸¹¿³¼¾†‡ˆ‰‹›˜‚„\ufffd][^\W\d]")
_ASCII = bytes(range(128))


class Detected(NamedTuple):
    encoding: str
    likelier: str | None = None  # a code page that fits far better


def detect_encoding(file: io.BufferedIOBase) -> Detected:
    """Return the encoding of an open file, and rewind it."""
    sample = _sample(file)
    file.seek(0)
    if not sample:
        return Detected("utf-8")

    import chardet  # which is slow to import

    candidates = [*_UNICODE, _WESTERN, *_OTHER_CODE_PAGES]
    ranked = chardet.detect_all(
        sample, ignore_threshold=True, max_bytes=2 * _BLOCK, include_encodings=candidates, compat_names=False
    )
    confidence = {found["encoding"]: found["confidence"] for found in ranked}
    best = ranked[0]["encoding"] or "utf-8"
    if best not in _OTHER_CODE_PAGES:
        return Detected(best)
    is_unlike_western = _UNLIKE_WESTERN.search(sample.decode(_WESTERN, "replace"))
    is_far_likelier = confidence[best] > _FAR_LIKELIER * confidence.get(_WESTERN, 0)
    return Detected(_WESTERN, best if is_unlike_western and is_far_likelier else None)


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
