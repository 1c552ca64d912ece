"""JSON Lines. Numbers are kept as they are written, since a float would round them."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from dwtools.core import types
from dwtools.core.errors import DataError
from dwtools.core.types import Column
from dwtools.dialects import Raw, Workspace
from dwtools.tables.conversion.text import STRINGS, ParseFormat
from dwtools.tables.files import grid
from dwtools.tables.files.decoding import decode
from dwtools.tables.files.options import FileOptions
from dwtools.tables.staged import Staged


class _Number(str):
    """A JSON number, as it was written."""

    __slots__ = ()


def _number(text: str) -> _Number:
    """Return a number with a sign in its exponent, since 12e3 alone would be taken for a code."""
    has_unsigned_exponent = text.lower().partition("e")[2].isdigit()
    return _Number(text.lower().replace("e", "e+") if has_unsigned_exponent else text)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a name is repeated")
    return found


_DECODER = json.JSONDecoder(parse_float=_number, parse_int=_Number, parse_constant=_Number, object_pairs_hook=_object)


def _as_json(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{_as_json(name)}:{_as_json(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_as_json, value)) + "]"
    return value if isinstance(value, _Number) else json.dumps(value, ensure_ascii=False)


def _objects(copy: Path) -> Iterator[tuple[int, str, dict[str, Any] | None]]:
    """Yield the number, the text and the object of each line that is not blank. A bad line's object is None."""
    with copy.open(encoding="utf-8") as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                try:
                    found = _DECODER.decode(line)
                    if "\\u" in line:
                        _as_json(found).encode()  # half of a surrogate pair is not text
                except (ValueError, RecursionError):
                    found = None
                yield number, line, found if isinstance(found, dict) else None


def stage(workspace: Workspace, path: Path, options: FileOptions) -> Staged:
    copy, encoding = decode(path, options.encoding, workspace.folder)
    has_strings = _survey_fields(copy, path.name, options)

    def records() -> Iterator[grid.Record]:
        for number, line, found in _objects(copy):
            if found is None:
                yield grid.Record(number, (), "The line is not one JSON object with distinct names. Correct it.", line)
            else:
                values = map(found.get, has_strings)
                yield grid.Record(number, [v if v is None or isinstance(v, str) else _as_json(v) for v in values])

    table = grid.receive_records(workspace, path.name, grid.Layout(tuple(has_strings), 0, 1), records())
    columns = tuple(
        Column(name or f"column_{i + 1}", types.UNKNOWN, native=STRINGS if is_text else "")
        for i, (name, is_text) in enumerate(has_strings.items())
    )
    spelling = replace(grid.spelling_of(options), given=ParseFormat(options.date_order, "."))
    return Staged(workspace, path.name, Raw(table, columns), spelling, {"format": "JSON Lines", "encoding": encoding})


def _survey_fields(copy: Path, label: str, options: FileOptions) -> dict[str, bool]:
    """Return every field name in the file, each with whether some value of it is a JSON string."""
    has_strings: dict[str, bool] = {}
    for _, _, found in _objects(copy):
        for name, value in (found or {}).items():
            has_strings[name] = has_strings.get(name) or (type(value) is str and value not in options.nulls_of(name))
        if len(has_strings) > grid.MAX_COLUMNS:
            raise DataError(f"{label} has over {grid.MAX_COLUMNS:,} field names, which is all that dwtools reads.")
    if not has_strings:
        raise DataError(f"{label} has no line that is a JSON object. JSON Lines has one object on each line.")
    return has_strings
