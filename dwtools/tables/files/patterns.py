"""The files that a pattern such as parts/*.csv matches, on this machine or on a server."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from dwtools.places import AnyPath

# Names that editors, systems and unfinished transfers use.
PASSED_OVER = re.compile(
    r"[.~#].*|.*~|.*\.(tmp|temp|part|partial|filepart|crdownload|swp|lock|lck)|_success|thumbs\.db|desktop\.ini",
    re.IGNORECASE | re.DOTALL,
)


def has_wildcard(name: str) -> bool:
    return "*" in name or "?" in name


def is_like(name: str, pattern: str) -> bool:
    return fnmatchcase(name.lower(), pattern.lower().replace("[", "[[]"))


def split_pattern(path: AnyPath) -> tuple[AnyPath, list[str]]:
    """Return the folder in which a pattern starts, and its names from there on. A plain path has none."""
    folder = path
    names: list[str] = []
    start: tuple[AnyPath, list[str]] = (path, [])
    while folder.parent != folder:
        names = [folder.name, *names]
        folder = folder.parent
        if has_wildcard(names[0]):
            start = (folder, names)
    return start


def matching(folder: AnyPath, names: Sequence[str]) -> Iterator[AnyPath]:
    """Yield the files that some names lead to, in any letter case. ** stands for any number of folders."""
    name, *rest = names
    if name == "**":
        yield from matching(folder, rest or ["*"])
    for path in sorted(folder.iterdir(), key=in_name_order):
        is_hidden = has_wildcard(name) and PASSED_OVER.fullmatch(path.name)
        if is_hidden or not is_like(path.name, name):
            continue
        if name == "**":
            yield from matching(path, names) if path.is_dir() and not path.is_symlink() else ()
        elif rest:
            yield from matching(path, rest) if path.is_dir() else ()
        elif not path.is_dir():
            yield path


def in_name_order(path: AnyPath) -> tuple[list[list[str | int]], str]:
    """Return a file's sort key. What precedes a dot comes first, so that visits.csv is before visits-2.csv."""
    pieces = (re.split(r"(\d+)", piece) for piece in path.name.casefold().split("."))
    return [[int(part) if i % 2 else part for i, part in enumerate(parts)] for parts in pieces], path.name
