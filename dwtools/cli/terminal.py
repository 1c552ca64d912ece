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
from dwtools.plans.locations import source
from dwtools.plans.parameters import from_command_line
from dwtools.profiling.result import DatabaseProfile, Profile
from dwtools.tables import connect

_WIDTH = 24


def open_source(spelled: str, options: Sequence[tuple[str, str]]) -> Any:
    """File options apply to the sides that are files. A path starts where the command was typed."""
    if "://" in spelled:  # it may hold a password, since no notebook will save it
        return connect(spelled)
    if Path(spelled).is_file() and not is_database_name(str(Path(spelled).absolute())):
        return source(
            str(Path(spelled).absolute()), **{name: from_command_line(name, text, None) for name, text in options}
        )
    return source(spelled)


def present(result: Result, as_json: bool, html: Path | None) -> None:
    show(result, _details(result), as_json, html)


def _details(result: Result) -> Iterator[str]:
    if isinstance(result, Diff):
        yield from (f"  {line}" for line in (*result.schema, *result.notes))
        changed = [
            (name, f"{c.changed:,} changed", c.explanation or "") for name, c in result.columns.items() if c.changed
        ]
        yield from _table(changed, last_is_whole=True)
        for row in result.first_rows[:10]:
            place = (
                ", ".join(f"{n} = {_value(v)}" for n, v in zip(result.key, row.key, strict=True))
                or f"line {row.line or '?'}"
            )
            cells = zip(result.columns, row.old, row.new, strict=True)
            yield f"  {row.change} {place}" + "".join(
                f"; {n}: {_value(a)} -> {_value(b)}" for n, a, b in cells if n in row.columns
            )
    elif isinstance(result, Profile):
        rows = [
            (c.name, c.type, f"{c.nulls:,}", f"{c.distinct:,}", _value(c.min), _value(c.max))
            for c in result.columns.values()
        ]
        yield from _table([("column", "type", "nulls", "distinct", "min", "max"), *rows])
        yield f"Candidate keys: {', '.join(' + '.join(key) for key in result.keys) or 'none'}"
        yield from (f"! {alert}" for alert in result.alerts)
    elif isinstance(result, Status):
        plainer = {} if _can_print(BARS) else str.maketrans(BARS, "_.-:=+*#")
        for block in blocks(result):
            yield from (
                line.translate(plainer) for line in ([block] if isinstance(block, str) else _table(block, True))
            )
    elif isinstance(result, DatabaseProfile):
        yield from (f"  {table}" for table in result.tables.values())
        yield from (
            f"  {k.table}.{k.column} -> {k.parent}.{k.parent_column}, {k.orphans:,} orphans"
            for k in result.foreign_keys
        )


def _can_print(text: str) -> bool:
    return b"?" not in text.encode(sys.stdout.encoding or "utf-8", "replace")


def _value(value: Any) -> str:
    return "NULL" if value is None else repr(value) if isinstance(value, str) else spell(value)


def _table(rows: Sequence[Sequence[str]], last_is_whole: bool = False) -> Iterator[str]:
    widths = [
        max(map(len, column)) if last_is_whole else min(max(map(len, column)), _WIDTH)
        for column in zip(*rows, strict=True)
    ]
    for row in rows:
        cells = (
            cell if len(cell) <= width else cell[: width - 3] + "..." for cell, width in zip(row, widths, strict=True)
        )
        yield "  " + "  ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True)).rstrip()
