"""Results as text for a terminal."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from dwtools.cli.shared import show
from dwtools.config.connections import is_database_name
from dwtools.diffing.result import Diff
from dwtools.display import Result, spell
from dwtools.monitoring.result import Status
from dwtools.monitoring.text import BARS, blocks
from dwtools.places import is_remote
from dwtools.plans.locations import source
from dwtools.plans.parameters import from_command_line
from dwtools.profiling.result import DatabaseProfile, Profile
from dwtools.tables import connect, read
from dwtools.tables.files.patterns import has_wildcard

_WIDTH = 24


def open_source(name: str, options: Sequence[tuple[str, str]]) -> Any:
    """Return the file, table or database that an argument names. A path starts where the command was typed.

    The options apply only to a file.
    """
    if "://" in name and not is_remote(name):  # it may hold a password, since no notebook will save it
        return connect(name)
    path = Path(name).absolute()
    file_options = {option: from_command_line(option, text, None) for option, text in options}
    if is_remote(name):
        return read(name, **file_options)
    if (path.is_file() and not is_database_name(str(path))) or (has_wildcard(name) and ":" not in name):
        return source(str(path), **file_options)
    return source(name)


def present(result: Result, as_json: bool, html: Path | None) -> None:
    show(result, _details(result), as_json, html)


def _details(result: Result) -> Iterator[str]:
    if isinstance(result, Diff):
        yield from _diff_lines(result)
    elif isinstance(result, Profile):
        yield from _profile_lines(result)
    elif isinstance(result, Status):
        yield from _status_lines(result)
    elif isinstance(result, DatabaseProfile):
        yield from _database_lines(result)


def _diff_lines(diff: Diff) -> Iterator[str]:
    yield from (f"  {line}" for line in (*diff.schema, *diff.notes))
    changed = [
        (name, f"{column.changed:,} changed", column.explanation or "")
        for name, column in diff.columns.items()
        if column.changed
    ]
    yield from _table(changed, shorten=False)
    for row in diff.first_rows[:10]:
        key = ", ".join(f"{name} = {_value(value)}" for name, value in zip(diff.key, row.key, strict=True))
        place = key or f"line {row.line or '?'}"
        parts = [f"  {row.change} {place}"]
        for name, old, new in zip(diff.columns, row.old, row.new, strict=True):
            if name in row.columns:
                parts.append(f"{name}: {_value(old)} -> {_value(new)}")
        yield "; ".join(parts)


def _profile_lines(profile: Profile) -> Iterator[str]:
    rows = [
        (column.name, column.type, f"{column.nulls:,}", f"{column.distinct:,}", _value(column.min), _value(column.max))
        for column in profile.columns.values()
    ]
    yield from _table([("column", "type", "nulls", "distinct", "min", "max"), *rows], shorten=True)
    keys = ", ".join(" + ".join(key) for key in profile.keys)
    yield f"Candidate keys: {keys or 'none'}"
    yield from (f"! {alert}" for alert in profile.alerts)


def _status_lines(status: Status) -> Iterator[str]:
    to_ascii = {} if _can_print(BARS) else str.maketrans(BARS, "_.-:=+*#")
    for block in blocks(status):
        lines = [block] if isinstance(block, str) else _table(block, shorten=False)
        for line in lines:
            yield line.translate(to_ascii)


def _database_lines(profile: DatabaseProfile) -> Iterator[str]:
    for table in profile.tables.values():
        yield f"  {table}"
    for key in profile.foreign_keys:
        yield f"  {key.table}.{key.column} -> {key.parent}.{key.parent_column}, {key.orphans:,} orphans"


def _can_print(text: str) -> bool:
    return b"?" not in text.encode(sys.stdout.encoding or "utf-8", "replace")


def _value(value: Any) -> str:
    if value is None:
        return "NULL"
    return repr(value) if isinstance(value, str) else spell(value)


def _table(rows: Sequence[Sequence[str]], shorten: bool) -> Iterator[str]:
    """Yield the rows in aligned columns. With `shorten`, long cells are cut to `_WIDTH`."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    if shorten:
        widths = [min(width, _WIDTH) for width in widths]
    for row in rows:
        cells = [_fitted(cell, width) for cell, width in zip(row, widths, strict=True)]
        yield "  " + "  ".join(cells).rstrip()


def _fitted(cell: str, width: int) -> str:
    return cell.ljust(width) if len(cell) <= width else cell[: width - 3] + "..."
