"""Text that is not in its database's encoding.

A source's value that cannot be decoded travels as `UNDECODED` and its bytes in hex, in the text part of `Raw`. The mark
is in the value itself so that the row is held again whenever it is retried. It is ASCII, which any server can spell.
"""

import json
import re
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from dwtools.dialects.sql import Expression

UNDECODED = "~undecodable bytes: "
_ESCAPE = re.compile(r"\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|\\u[0-9a-f]{4}")  # in JSON


def decoded(data: bytes) -> str:
    """Return UTF-8 as text, or the marked bytes if they are not UTF-8."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return UNDECODED + data.hex()


def is_undecoded(text: Any) -> Expression:
    """Return the test, in a workspace, for a marked value."""
    return sa.func.left(text, len(UNDECODED)) == UNDECODED


def holds_undecoded(column: str) -> str:
    """Return the reason for which a row with a marked value cannot be used."""
    return f"Column {column!r} holds bytes that are not text in its database's encoding. Correct it."


def outside(codec: str) -> str:
    """Return a regular expression for one character that a single-byte encoding lacks."""
    known = bytes(range(128, 256)).decode(codec, errors="ignore")
    return f"[^\\x00-\\x7f{known}]"


def escaped(text: str, lacked: str) -> str:
    """Return text with JSON's escapes in place of the characters that match `lacked`."""
    return re.sub(lacked, lambda found: json.dumps(found[0]).strip('"'), text)


def escaped_rows(batch: pa.RecordBatch, lacked: str) -> pa.RecordBatch:
    def escape(text: str | None) -> str | None:
        return text and escaped(text, lacked)

    columns = [
        pa.array(map(escape, values.to_pylist()), values.type) if pa.types.is_string(values.type) else values
        for values in batch.columns
    ]
    return pa.record_batch(columns, batch.schema)


def unescaped(text: str, lacked: str) -> str:
    """Return text as it was before `escaped`."""

    def unescape(found: re.Match[str]) -> str:
        character: str = json.loads(f'"{found[0]}"')
        return character if re.match(lacked, character) else found[0]

    return _ESCAPE.sub(unescape, text)


def unassigned(codec: str) -> list[int]:
    """Return the bytes that stand for no character in a single-byte encoding."""
    return [byte for byte in range(256) if not bytes([byte]).decode(codec, errors="ignore")]
