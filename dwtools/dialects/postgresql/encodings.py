"""PostgreSQL databases that are not in UTF8, where one value that cannot be converted would fail its statement."""

from dataclasses import replace
from functools import cache

import sqlalchemy as sa

from dwtools.core.types import Kind
from dwtools.dialects.encodings import UNDECODED, outside, unassigned
from dwtools.dialects.rows import Rows
from dwtools.dialects.sql import Expression

# Python's names for the server's single-byte encodings.
_CODECS = {
    **{f"LATIN{n}": f"iso8859-{part}" for n, part in enumerate((1, 2, 3, 4, 9, 10, 13, 14, 15, 16), start=1)},
    **{f"ISO_8859_{part}": f"iso8859-{part}" for part in (5, 6, 7, 8)},
    **{f"WIN{page}": f"cp{page}" for page in (866, 874, *range(1250, 1259))},
    "KOI8R": "koi8-r",
    "KOI8U": "koi8-u",
}
# Well-formed UTF-8, byte by byte, as in section 4 of RFC 3629.
_TAIL = r"[\x80-\xbf]"
_UTF8 = (
    rf"^(?:[\x01-\x7f]|[\xc2-\xdf]{_TAIL}"
    rf"|(?:\xe0[\xa0-\xbf]|[\xe1-\xec\xee\xef]{_TAIL}|\xed[\x80-\x9f]){_TAIL}"
    rf"|(?:\xf0[\x90-\xbf]|[\xf1-\xf3]{_TAIL}|\xf4[\x80-\x8f]){_TAIL}{_TAIL})*$"
)


@cache
def _sendable_pattern(encoding: str) -> str | None:
    """Return what all of a value must match to reach a client as UTF-8, or None if every value does."""
    if encoding == "SQL_ASCII":  # it stores any bytes, and sends them as they are
        return _UTF8
    if encoding in _CODECS and (gaps := unassigned(_CODECS[encoding])):
        return "^[^" + "".join(f"\\x{byte:x}" for byte in gaps) + "]*$"
    return None


def may_hold_undecodable(encoding: str) -> bool:
    return _sendable_pattern(encoding) is not None


def is_sendable(text: Expression, encoding: str) -> Expression | None:
    """Return the test of whether the server can send a value, or None if it can send all."""
    if (pattern := _sendable_pattern(encoding)) is None:
        return None
    return text.collate("C").op("~", is_comparison=True)(sa.literal_column(f"'{pattern}'"))


def sendable(text: Expression, encoding: str) -> Expression:
    """Return text as it is or, if the server could not send it, as marked bytes."""
    if (test := is_sendable(text, encoding)) is None:
        return text
    stored = sa.func.convert_to(text, sa.literal_column(f"'{encoding}'"))
    marked = sa.func.concat(sa.literal_column(f"'{UNDECODED}'"), sa.func.encode(stored, sa.literal_column("'hex'")))
    return sa.case((~test, marked), else_=text)


@cache
def lacked_characters(encoding: str) -> str | None:
    return outside(_CODECS[encoding]) if encoding in _CODECS else None


def storable_keys(keys: Rows, encoding: str) -> Rows:
    """Return the keys that the database could hold. It has no row with any other, and would refuse to look for one."""
    if (lacked := lacked_characters(encoding)) is None:
        return keys
    given = keys.select.subquery()
    texts = [part for part, column in zip(given.c, keys.columns, strict=True) if column.type.kind is Kind.TEXT]
    tests = [text.is_(None) | ~sa.func.regexp_matches(text, lacked) for text in texts]
    return replace(keys, select=sa.select(given).where(*tests))
