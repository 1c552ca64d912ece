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
from dwtools.tables.files.documents.objects import (
    MAX_DEPTH,
    MAX_VALUES,
    TEXT,
    Object,
    flattened,
    receive_objects,
    spelled,
    too_deep,
    too_large,
)
from dwtools.tables.files.options import FileOptions
from dwtools.tables.known_fields import KnownFields
from dwtools.tables.staged import Staged

Place = tuple[str, ...]  # the names of the elements from the root to one of them
_INSTANCE = "{http://www.w3.org/2001/XMLSchema-instance}"
_NOT_DATA = {_INSTANCE + name for name in ("nil", "schemaLocation", "noNamespaceSchemaLocation")}
_MOST_PLACES = 10 * grid.MAX_COLUMNS


@dataclass
class _Outline:
    """Where a document has elements. A first reading finds this, and so where its records are."""

    counts: Counter[Place] = field(default_factory=Counter)
    repeated: set[Place] = field(default_factory=set)  # within one parent
    with_text: set[Place] = field(default_factory=set)
    with_attributes: set[Place] = field(default_factory=set)

    def children_of(self, parent: Place) -> list[Place]:
        return [place for place in self.counts if place[:-1] == parent]

    def is_empty(self, place: Place) -> bool:
        """Return whether an element is there, and could be a list of no records."""
        return place in self.counts and not self.children_of(place) and place not in self.with_text

    def is_record(self, place: Place) -> bool:
        """Return whether the root's only kind of child is a row, and no error message or wrapper around the rows."""
        children = self.children_of(place)
        has_fields = len(children) > 1 or (not children and place in self.with_attributes)
        repeated = self.repeated.intersection(children)
        has_rows = any(self.children_of(child) or child in self.with_attributes for child in repeated)
        return self.counts[place] > 1 or (has_fields and not has_rows)


def stage(workspace: Workspace, path: Path, options: FileOptions, known: KnownFields) -> Staged:
    outline = _outline(path)
    place = _place_of_records(path.name, outline, options)
    raw = receive_objects(workspace, path.name, _records(path, place, outline), options, known, has_types=False)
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
                f"{path.name}, line {error.position[0]}: this is not valid XML. If it was cut short, fetch it again. "
                "If it is not UTF-8, its first line must name its encoding."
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
            if element.text and not element.text.isspace():
                outline.with_text.add(place)
            if parent is not None:
                parent.remove(element)
            continue
        outline.counts[place] += 1
        if element.attrib:
            outline.with_attributes.add(place)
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
        children = outline.children_of(root)
        if outline.is_empty(root) and root not in outline.with_attributes:
            return (*root, "")
        if len(children) == 1 and outline.is_record(children[0]):
            return children[0]
        what = "does not show which of its elements are rows"
    else:
        given = tuple(name.rpartition(":")[2].removesuffix("?") for name in options.path_of_records)
        for place in (root + given, given):
            if place in outline.counts or outline.is_empty(place[:-1]):
                return place
        what = f"has no element at {options.records!r}"
    parents = {place[:-1] for place in outline.counts if len(place) > 2}
    likeliest = sorted(parents | outline.repeated, key=lambda place: (place not in outline.repeated, len(place), place))
    offered = " or ".join(spelled(place[1:]) for place in likeliest[:3])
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


def _value(element: Element, place: Place, outline: _Outline, is_listed: bool = False) -> Any:
    """Return an element as JSON would have it: its text, or else an object of its attributes, children and text.

    A repeated child is a list within a list. Elsewhere its first stands for it, so that a column means the same in
    every row, and `name[]` lists them all.
    """
    fields: dict[str, Any] = {}
    for name, value in element.items():
        if name not in _NOT_DATA:
            is_taken = (*place, _local(name)) in outline.counts or _local(name) in fields
            fields[f"@{name}" if is_taken else _local(name)] = value
    if not fields and not len(element):
        return element.text
    by_name: dict[str, list[Element]] = {}
    for child in element:
        by_name.setdefault(_local(child.tag), []).append(child)
    for name, children in by_name.items():
        inner = (*place, name)
        if len(children) == 1 or not is_listed:
            fields[name] = _value(children[0], inner, outline, is_listed)
        if len(children) > 1:
            fields[name if is_listed else f"{name}[]"] = [_value(child, inner, outline, True) for child in children]
    if any(text and text.strip() for text in (element.text, *(child.tail for child in element))):
        fields[TEXT] = _all_text(element)
    return fields


def _all_text(element: Element) -> str:
    own = element.text or ("\n" if _local(element.tag) == "br" else "")
    return own + "".join(_all_text(child) + (child.tail or "") for child in element)
