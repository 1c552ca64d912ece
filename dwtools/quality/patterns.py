"""Python's regular expressions, which GX uses, for RE2, whose classes know only ASCII."""

import re

_CLASSES = {"d": r"\p{Nd}", "w": r"\p{L}\p{N}_", "s": r"\t-\r\x1c-\x1f\x85\p{Z}"}
_TOKEN = re.compile(r"\[\^?\]?(?:\\.|[^\]\\])*\]|\\.|\$", re.DOTALL)


def for_re2(pattern: str) -> str | None:
    """None if RE2 has no way to say it."""
    is_possible = not re.search(r"\(\?[a-zA-Z]*[amx]", pattern)

    def member(found: re.Match[str]) -> str:
        nonlocal is_possible
        is_possible &= found[1] not in "DWS"
        return _CLASSES.get(found[1], found[0])

    def token(found: re.Match[str]) -> str:
        nonlocal is_possible
        text = found[0]
        if text[0] == "[":
            return re.sub(r"\\(.)", member, text, flags=re.DOTALL)
        if text == "$":
            return r"(?:\n?\z)"
        is_possible &= text not in (r"\b", r"\B")
        members = _CLASSES.get(text[1].lower())
        return f"[{'^' * text[1].isupper()}{members}]" if members else text

    translated = _TOKEN.sub(token, pattern)
    return translated if is_possible else None
