"""XML, streamed. Its records are the root's children, or the elements that `records=` leads to."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError

from dwtools.core.errors import DataError
from dwtools.dialects import Workspace
from dwtools.tables.files import grid
from dwtools.tables.files.objects import (
    MAX_DEPTH,
    MAX_VALUES,
    TEXT,
    Object,
    flattened,
    receive_objects,
    too_deep,
    too_large,
)
from dwtools.tables.files.options import FileOptions
from dwtools.tables.staged import Staged

Place = tuple[str, ...]  # the names of the elements from the root to one of them
_INSTANCE = "{http://www.w3.org/2001/XMLSchema-instance}"  # whose attributes, such as nil, are not data
_MOST_PLACES = 10 * grid.MAX_COLUMNS


@dataclass
class _Outline:
    """Where a document has elements. A first reading finds this, so that every record gets the same columns."""

    counts: Counter[Place] = field(default_factory=Counter)
    repeated: set[Place] = field(default_factory=set)  # within one parent, so they are lists


def stage(workspace: Workspace, path: Path, options: FileOptions) -> Staged:
    outline = _outline(path)
    place = _place_of_records(path.name, outline, options)
    raw = receive_objects(workspace, path.name, _records(path, place, outline), options, has_types=False)
    return Staged(workspace, path.name, raw, grid.spelling_of(options), {"format": "XML", "records": ".".join(place)})


def _walk(path: Path) -> Iterator[tuple[str, Place, Element, Element | None]]:
    """Yield the start and the end of each element, with its place and its parent."""
    from defusedxml import DefusedXmlException
    from defusedxml.ElementTree import iterparse

    parents: list[Element] = []
    place: Place = ()
    with path.open("rb") as file:
        try:
            for event, element in iterparse(file, ("start", "end")):
                if event == "start":
                    place = (*place, _local(element.tag))
                    if len(place) > MAX_DEPTH:
                        raise too_deep(path.name)
                    yield event, place, element, parents[-1] if parents else None
                    parents.append(element)
                else:
                    parents.pop()
                    yield event, place, element, parents[-1] if parents else None
                    place = place[:-1]
        except DefusedXmlException:
            raise DataError(f"{path.name} declares entities, which dwtools never expands. Remove them.") from None
        except ParseError as error:
            raise DataError(
                f"{path.name}, line {error.position[0]}: this is not valid XML. If it was cut short, fetch it again."
            ) from None
        except (ValueError, LookupError):
            raise DataError(f"{path.name} names an encoding that cannot be read as XML. Save it as UTF-8.") from None


def _local(name: str) -> str:
    """Return a name without its namespace."""
    return name.rpartition("}")[2]


def _outline(path: Path) -> _Outline:
    outline = _Outline()
    children: list[set[str]] = [set()]  # of each element that is open
    for event, place, element, parent in _walk(path):
        if event == "end":
            children.pop()
            if parent is not None:
                parent.remove(element)
            continue
        outline.counts[place] += 1
        if place[-1] in children[-1]:
            outline.repeated.add(place)
        children[-1].add(place[-1])
        children.append(set())
        if len(outline.counts) > _MOST_PLACES:
            raise DataError(f"{path.name} has over {_MOST_PLACES:,} kinds of element, which is all that dwtools reads.")
    return outline


def _place_of_records(label: str, outline: _Outline, options: FileOptions) -> Place:
    """Return the place that `records=` names, with or without the root, or else that of the root's like children."""
    root = next(iter(outline.counts))
    if options.records is None:
        children = [place for place in outline.counts if len(place) == 2]
        is_wrapper = any(outline.counts[child] == 1 for child in children) and bool(outline.repeated)
        if len(children) == 1 and not is_wrapper:
            return children[0]
        what = "does not show which of its elements are rows"
    else:
        given = tuple(name.rpartition(":")[2] for name in options.path_of_records)
        for place in (root + given, given):
            if place in outline.counts:
                return place
        what = f"has no element at {options.records!r}"
    likeliest = sorted(outline.repeated or outline.counts.keys() - {root}, key=lambda place: (len(place), place))[:3]
    offered = " or ".join(f"records={'.'.join(place[1:])!r}" for place in likeliest)
    advice = f"Name them, as in {offered}." if likeliest else "If its export failed, export it again."
    raise DataError(f"{label} {what}. {advice} If all of it is one row, set records='.'.", option="records")


def _records(path: Path, wanted: Place, outline: _Outline) -> Iterator[Object]:
    """Yield the records, numbered from 1."""
    number = 0
    size = 0  # of the record that is open
    for event, place, element, parent in _walk(path):
        if event == "start":
            continue
        if len(place) > len(wanted) and place[: len(wanted)] == wanted:
            size += 1
            if size > MAX_VALUES:
                raise too_large(path.name)
            continue
        if place == wanted:
            number += 1
            size = 0
            value = _value(element, place, outline)
            yield flattened(number, value if isinstance(value, dict) else {TEXT: value})
        if parent is not None:
            parent.remove(element)


def _value(element: Element, place: Place, outline: _Outline) -> Any:
    """Return an element as JSON would have it: its text, or else an object of its attributes, children and text."""
    fields: dict[str, Any] = {}
    for name, value in element.items():
        if not name.startswith(_INSTANCE):
            is_taken = (*place, _local(name)) in outline.counts or _local(name) in fields
            fields[f"@{name}" if is_taken else _local(name)] = value
    if not fields and not len(element):
        return element.text
    for child in element:
        name = _local(child.tag)
        value = _value(child, (*place, name), outline)
        if (*place, name) in outline.repeated:
            fields.setdefault(name, []).append(value)
        else:
            fields[name] = value
    if any(text and text.strip() for text in (element.text, *(child.tail for child in element))):
        fields[TEXT] = "".join(element.itertext())
    return fields
