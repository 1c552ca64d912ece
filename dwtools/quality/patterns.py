"""Translating Python's regular expressions, which GX uses, for DuckDB's RE2, whose classes know only ASCII."""

import re

_CLASSES = {"d": r"\p{Nd}", "w": r"\p{L}\p{N}_", "s": r"\t-\r\x1c-\x1f\x85\p{Z}"}
_TOKEN = re.compile(r"\[\^?\]?(?:\\.|[^\]\\])*\]|\\.|\$", re.DOTALL)


class _UntranslatableError(Exception):
    """RE2 has no way to say a part of the pattern."""


def for_re2(pattern: str) -> str | None:
    """Return a pattern that means in RE2 what this one does in Python, or None if there is none."""
    if re.search(r"\(\?[a-zA-Z]*[amx]", pattern):  # the flags ASCII, MULTILINE and VERBOSE
        return None
    try:
        return _TOKEN.sub(_translate_token, pattern)
    except _UntranslatableError:
        return None


def _translate_token(found: re.Match[str]) -> str:
    """Translate a class in brackets, an escape, or $, which in Python also matches before a last newline."""
    token = found[0]
    if token[0] == "[":
        return re.sub(r"\\(.)", _translate_escape_in_brackets, token, flags=re.DOTALL)
    if token == "$":
        return r"(?:\n?\z)"
    if token in (r"\b", r"\B"):
        raise _UntranslatableError
    letter = token[1]
    members = _CLASSES.get(letter.lower())
    if not members:
        return token
    return f"[^{members}]" if letter.isupper() else f"[{members}]"


def _translate_escape_in_brackets(found: re.Match[str]) -> str:
    if found[1] in "DWS":
        raise _UntranslatableError
    return _CLASSES.get(found[1], found[0])
