"""The encoding of a text file that does not name one. Data files and YAML files are both read by this."""

import io
import re
from typing import NamedTuple

_BLOCK = 2**20
_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_WESTERN = "cp1252"
_OTHER_SCRIPTS = ["cp1251", "cp1253", "cp932"]  # Cyrillic, Greek and Japanese
# A table has too little prose to choose among these by, so a file is never read as one of them unasked.
_DOUBTFUL = [
    *("cp1250", "cp1254", "cp1255", "cp1256", "cp1257", "cp874", "cp850", "mac-roman"),
    *("cp866", "koi8-r", "cp949", "gb18030", "big5hkscs", "euc_jis_2004"),
]
_FAR_LIKELIER = 3
# chardet takes many Western names in capitals for other code pages, so its word counts only beside one of these signs.
_UNLIKE_WESTERN = re.compile(
    r"([^\x00-\x7f])(?!\1)[^\x00-\x7f]{3}"  # a run of four accents, other than one sign that is repeated
    r"|[^\W\d][£¤¥¨©¬¯±¶¸¹¿³¼¾†‡ˆ‰‹›˜‚„][^\W\d]"  # a symbol inside a word
    r"|[‚„†‡ˆ‰‹›˜ŠŒŽšœžŸ][^\x00-\x7f]|[ýþðÝÞÐƒ\ufffd]"  # a rare character
)
_UTF8_ACCENT = re.compile(rb"[\xc2-\xf4][\x80-\xbf]")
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

    candidates = [*_UNICODE, _WESTERN, *_OTHER_SCRIPTS, *_DOUBTFUL]
    ranked = chardet.detect_all(
        sample, ignore_threshold=True, max_bytes=2 * _BLOCK, include_encodings=candidates, compat_names=False
    )
    confidence = {found["encoding"]: found["confidence"] for found in ranked}
    best = ranked[0]["encoding"] or "utf-8"
    if best not in (*_OTHER_SCRIPTS, *_DOUBTFUL):
        return Detected(best)
    is_unlike_western = _UNLIKE_WESTERN.search(sample.decode(_WESTERN, "replace"))
    is_far_likelier = confidence[best] > _FAR_LIKELIER * confidence.get(_WESTERN, 0)
    if not (is_unlike_western and is_far_likelier):
        return Detected(_WESTERN)
    return Detected(best) if best in _OTHER_SCRIPTS else Detected(_WESTERN, best)


def _sample(file: io.BufferedIOBase) -> bytes:
    """Return the first line with accents in UTF-8, or else the one with the most accents in the first block with any.

    Shown a whole block, chardet lets one stray byte outvote all its UTF-8.
    """
    sample = b""
    while block := file.read(_BLOCK):
        if b"\0" in block:  # UTF-16 or UTF-32, which cannot be cut into lines
            return block
        if block.isascii():
            continue
        block += file.readline(_BLOCK)
        if sample and not _UTF8_ACCENT.search(block):
            continue
        lines = [line for line in block.splitlines(keepends=True) if not line.isascii()]
        for line in filter(_UTF8_ACCENT.search, lines):
            if line.decode("utf-8", "ignore").encode() == line:
                return line
        sample = sample or max(lines, key=lambda line: len(line.translate(None, _ASCII)))
    return sample
