"""Matching the names that users type to the names that exist."""

import difflib
from collections.abc import Iterable

from dwtools.core.errors import ConfigError

AUDIT_KEY = "dw_audit_key"
ROW_ID = "dw_row"  # tells apart the rows of a table that has no key


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that points from a wrong name to the right one."""
    by_fold = {k.casefold(): k for k in known}
    if close := difflib.get_close_matches(name.casefold(), by_fold, n=1):
        return f"Did you mean {by_fold[close[0]]!r}?"
    names = list(by_fold.values())
    return f"Choose from: {', '.join(names[:20])}{', ...' if len(names) > 20 else ''}." if names else "There are none."


def find(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` means: itself, or the only one that differs in letter case alone."""
    matches = [k for k in known if k.casefold() == name.casefold()]
    if name in matches:
        return name
    if len(matches) > 1:
        raise ConfigError(f"{name!r} could mean {' or '.join(map(repr, matches))}. Spell it with the exact case.")
    return matches[0] if matches else None


def resolve(name: str, columns: Iterable[str], option: str, owner: str) -> str:
    """The column of `owner` that an option names."""
    known = list(columns)
    found = find(name, known)
    if found is None:
        raise ConfigError(f"{owner} has no column {name!r}, which {option}= names. {suggest(name, known)}")
    return found


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
