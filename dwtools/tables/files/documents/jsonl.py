"""JSON Lines. Numbers are kept as they are written, since a float would round them."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from dwtools.core.errors import DataError
from dwtools.core.names import find
from dwtools.dialects import Workspace
from dwtools.tables.files import grid
from dwtools.tables.files.decoding import decode
from dwtools.tables.files.documents.objects import (
    Number,
    Object,
    as_json,
    flattened,
    lacking,
    receive_objects,
)
from dwtools.tables.files.options import FileOptions
from dwtools.tables.known_fields import KnownFields
from dwtools.tables.staged import Staged


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a name is repeated")
    return found


_DECODER = json.JSONDecoder(parse_float=Number.of, parse_int=Number, parse_constant=Number, object_pairs_hook=_object)


def stage(workspace: Workspace, path: Path, options: FileOptions, known: KnownFields) -> Staged:
    copy, encoding = decode(path, options.encoding, workspace.folder)
    records = objects_in(copy, path.name)
    if options.records is None:
        records = _with_nested(records, [name for name in (*known.needed, *known.earlier) if "." in name])
        known = KnownFields()
    else:
        records = records_within(records, options.path_of_records)
    facts = {"format": "JSON Lines", "encoding": encoding}
    return stage_json(workspace, path.name, records, options, known, facts)


def stage_json(
    workspace: Workspace,
    label: str,
    records: Iterable[Object],
    options: FileOptions,
    known: KnownFields,
    facts: dict[str, str],
) -> Staged:
    spelling = grid.spelling_with_point(options)
    return Staged(workspace, label, receive_objects(workspace, label, records, options, known), spelling, facts)


def _with_nested(lines: Iterator[Object], names: Sequence[str]) -> Iterator[Object]:
    """Yield the lines with some nested fields, under their dotted names, beside their own."""
    for line in lines:
        nested = flattened(line.line, line.fields).fields if names else {}
        for name in names:
            if own := find(name, nested):
                line.fields.setdefault(own, nested[own])
        yield line


def objects_in(copy: Path, label: str) -> Iterator[Object]:
    """Yield the object on each line that is not blank."""
    has_objects = False
    with copy.open(encoding="utf-8") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            found = parse_object(line)
            if found is None:
                yield Object(number, {}, "The line is not one JSON object with distinct names. Correct it.", line)
            else:
                has_objects = True
                yield Object(number, found)
    if not has_objects:
        raise DataError(f"{label} has no line that is a JSON object. JSON Lines has one object on each line.")


def parse_object(line: str) -> dict[str, Any] | None:
    try:
        found = _DECODER.decode(line)
        if "\\u" in line or line.count("{") + line.count("[") > 200:
            as_json(found).encode()  # half of a surrogate pair is not text, and a value may nest too deeply
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None


def records_within(lines: Iterable[Object], path: Sequence[str]) -> Iterator[Object]:
    """Yield the records that a path leads to in each line's object, with dotted names."""
    for line in lines:
        if line.problem:
            yield line
        else:
            yield from _follow(line.line, line.fields, path)


def _follow(line: int, value: Any, path: Sequence[str]) -> Iterator[Object]:
    for item in value if isinstance(value, list) else [value]:
        if not path:
            yield flattened(line, item)
        elif isinstance(item, list):
            yield from _follow(line, item, path)
        elif isinstance(item, dict) and (inner := item.get(path[0].removesuffix("?"))) is not None:
            yield from _follow(line, inner, path[1:])
        elif not path[0].endswith("?"):
            yield lacking(line, path[0], as_json(item))
