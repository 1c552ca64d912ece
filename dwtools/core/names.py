"""Matching the names that users type to the names that exist."""

import difflib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from dwtools.core.errors import ConfigError
from dwtools.core.progress import in_unattended_notebook

KEY_PREFIX = "cp__"
CURSOR_NAME = "x__timestamp"
AUDIT_KEY = "dw_audit_key"
SOURCE_PREFIX = "dw_source_"  # of a column with what the source had, where a load puts another value
DERIVED_PREFIXES = ("dw_previous_", "dw_current_")  # of the columns that repeat another version's value
PLACEHOLDER = "dw_placeholder"  # set in a dimension's rows that facts needed, and that its source has not sent
ROW_ID = "dw_row"  # tells apart the rows of a table that has no key
_unlisted = ContextVar("unlisted", default=False)


@contextmanager
def unlisted(when: bool = True) -> Iterator[None]:
    """Within the block, errors list no columns: a file without a header has values for names."""
    token = _unlisted.set(when or _unlisted.get())
    try:
        yield
    finally:
        _unlisted.reset(token)


def suggest(name: str, known: Iterable[str], private: bool = False) -> str:
    """Return a sentence that points from a wrong name to the right one. `private` names are not listed."""
    by_fold = {k.casefold(): k for k in known}
    if close := difflib.get_close_matches(name.casefold(), by_fold, n=1):
        return f"Did you mean {by_fold[close[0]]!r}?"
    if private:
        return "Check its spelling, and that the source, if it is a file, has a header."
    names = list(by_fold.values())
    if not names:
        return "There are none."
    if len(names) > 20:
        names = [*names[:20], "..."]
    return f"Choose from: {', '.join(names)}."


def find(name: str, known: Iterable[str]) -> str | None:
    """Return the known name that `name` means: itself, or the only one that differs in letter case alone."""
    matches = [k for k in known if k.casefold() == name.casefold()]
    if name in matches:
        return name
    if len(matches) > 1:
        raise ConfigError(
            f"{name!r} could mean {' or '.join(map(repr, matches))}. Spell it with the exact case.", value=name
        )
    return matches[0] if matches else None


def resolve(name: str, columns: Iterable[str], option: str, owner: str) -> str:
    """Return the column of `owner` that an option names, or raise an error that suggests one."""
    known = list(columns)
    found = find(name, known)
    if found is None:
        hint = suggest(name, known, private=_unlisted.get() or in_unattended_notebook())
        raise ConfigError(f"{owner} has no column {name!r}, which {option}= names. {hint}", option=option, value=name)
    return found


def is_ours(name: str) -> bool:
    """Whether dwtools added this column or table. Comparisons ignore those."""
    return name.lower().startswith("dw_")


def distinct(names: Sequence[str]) -> list[str]:
    """Return the names made distinct. Those that repeat, in any letter case, become name, name_2, name_3."""
    taken = {name.lower() for name in names}
    seen = set()
    found = []
    for name in names:
        if name.lower() in seen:
            name = next(new for n in itertools.count(2) if (new := f"{name}_{n}").lower() not in taken)
        taken.add(name.lower())
        seen.add(name.lower())
        found.append(name)
    return found


def refuse_taken(names: list[str]) -> None:
    """Raise a `ValueError`, for an option's validator, if a new column cannot have one of these names."""
    for name, free in zip(names, distinct(names), strict=True):
        if not name or is_ours(name) or name != free:
            raise ValueError(f"the name {name!r} is empty, repeats another, or starts with dw_. Choose another")


def spell_key(key: Mapping[str, object]) -> str:
    return ", ".join(f"{name} = {'NULL' if value is None else value}" for name, value in key.items())


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
