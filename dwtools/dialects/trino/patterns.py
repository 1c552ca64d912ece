"""Regular expressions of RE2, which the embedded workspace uses, respelled for Trino's, which are Java's."""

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
    """Only what is known to mean the same is let through. With `whole`, it must match all of the text."""
    ignores_case = pattern.startswith("(?i)")
    parts = []
    may_repeat = False
    for token in _TOKEN.findall(pattern.removeprefix("(?i)")):
        if token == "(?i)":  # it may be said again
            _require(ignores_case and not may_repeat)
            continue
        if is_repeat := bool(_REPEAT.fullmatch(token)):
            _require(may_repeat)
            parts.append(token)
        elif token in _PLAIN:
            parts.append(_PLAIN[token])
        elif token[0] == "[" and len(token) > 1:
            negation, members = ("^", token[2:-1]) if token[1] == "^" else ("", token[1:-1])
            _require(bool(members) and "[:" not in members)
            spans = (_span(low, high, ignores_case) for low, high in _MEMBER.findall(members))
            parts.append(f"[{negation}{''.join(spans)}]")
        else:
            _require(token not in ("[", "{", "\\"))
            is_negated = token in (r"\D", r"\S", r"\W")
            parts.append(f"[{'^' * is_negated}{_span(token.lower() if is_negated else token, '', ignores_case)}]")
        may_repeat = not is_repeat and token not in ("^", "$", r"\A", r"\z", "(", "(?:", "|")
    return rf"\A(?:{''.join(parts)})\z" if whole else "".join(parts)


def _span(low: str, high: str, ignores_case: bool) -> str:
    """Members of a class: a named set, a character, or a range of them."""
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
