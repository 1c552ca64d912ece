"""Translating regular expressions from RE2, which DuckDB uses, to Trino's, which are Java's."""

import re

from dwtools.dialects.workspace import NotPortableError

_CLASSES = {"d": "0-9", "s": r"\t\n\f\r ", "w": "0-9A-Za-z_"}  # in RE2, only ASCII
_CONTROLS = {"t": "\t", "n": "\n", "r": "\r", "f": "\f", "v": "\v"}
_FOLDED = {"k": "\u212a", "s": "\u017f"}  # the Kelvin sign, and the long s
_ESCAPE = r"\\p\{[LMNPSZ][a-z]?\}|\\p[LMNPSZ]|\\x[0-9a-fA-F]{2}|\\x\{[0-9a-fA-F]{1,4}\}|\\."
_MEMBER = re.compile(rf"({_ESCAPE}|.)(?:-({_ESCAPE}|.))?", re.DOTALL)
_REPEAT = re.compile(r"(?:[*+?]|\{\d{1,3}(?:,\d{0,3})?\})\??")
_TOKEN = re.compile(rf"\[\^?\]?(?:\\.|[^\]\\])*\]|{_ESCAPE}|\(\?:|\(\?i\)|{_REPEAT.pattern}|.", re.DOTALL)
_PLAIN = {"^": r"\A", "$": r"\z", ".": r"[^\n]"} | {same: same for same in (r"\A", r"\z", "(", "(?:", ")", "|")}


def translated(pattern: str, whole: bool = False) -> str:
    """Return a pattern for Trino, or refuse one that may mean something else. With `whole`, it must match all text."""
    ignores_case = pattern.startswith("(?i)")
    parts = []
    may_repeat = False
    for token in _TOKEN.findall(pattern.removeprefix("(?i)")):
        if token == "(?i)":  # it may be said again
            _require(ignores_case and not may_repeat)
            continue
        is_repeat = bool(_REPEAT.fullmatch(token))
        if is_repeat:
            _require(may_repeat)
            parts.append(token)
        elif token in _PLAIN:
            parts.append(_PLAIN[token])
        elif token[0] == "[" and len(token) > 1:
            parts.append(_character_class(token, ignores_case))
        else:
            parts.append(_single(token, ignores_case))
        may_repeat = not is_repeat and token not in ("^", "$", r"\A", r"\z", "(", "(?:", "|")
    return rf"\A(?:{''.join(parts)})\z" if whole else "".join(parts)


def _character_class(token: str, ignores_case: bool) -> str:
    negation = "^" if token[1] == "^" else ""
    members = token[1 + len(negation) : -1]
    _require(bool(members) and "[:" not in members)
    spans = (_span(low, high, ignores_case) for low, high in _MEMBER.findall(members))
    return f"[{negation}{''.join(spans)}]"


def _single(token: str, ignores_case: bool) -> str:
    """Return one character or escape as a class, which can list both of a letter's cases."""
    _require(token not in ("[", "{", "\\"))
    if token in (r"\D", r"\S", r"\W"):
        return f"[^{_span(token.lower(), '', ignores_case)}]"
    return f"[{_span(token, '', ignores_case)}]"


def _span(low: str, high: str, ignores_case: bool) -> str:
    """Return the members of a class for a named set, a character, or a range of them."""
    if low.startswith("\\p"):
        _require(not high and not ignores_case)
        return rf"\p{{{low[2:].strip('{}')}}}"
    if low[0] == "\\" and low[1:] in _CLASSES:
        _require(not (ignores_case and low == r"\w") and not high)
        return _CLASSES[low[1]]
    first = _code(low)
    last = _code(high or low)
    _require(first <= last and not (ignores_case and last > 127))
    own = _spelled(first) + (f"-{_spelled(last)}" if high else "")
    letters = [chr(code) for code in range(first, last + 1) if chr(code).isalpha()] if ignores_case else []
    return own + "".join(letter.swapcase() + _FOLDED.get(letter.lower(), "") for letter in letters)


def _code(member: str) -> int:
    if len(member) == 1:
        return ord(member)
    if member[1] == "x" and len(member) > 2:
        return int(member[2:].strip("{}"), 16)
    _require(member[1] in _CONTROLS or (member[1].isascii() and not member[1].isalnum()))
    return ord(_CONTROLS.get(member[1], member[1]))


def _spelled(code: int) -> str:
    character = chr(code)
    return character if code > 127 or character.isalnum() else rf"\x{code:02x}"


def _require(holds: bool) -> None:
    if not holds:
        raise NotPortableError("a regular expression may mean something else there")
