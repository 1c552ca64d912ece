"""List an entry for each table that a plan loads. One written entry may stand for several tables."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from dwtools.config.options import folded
from dwtools.config.project import in_project
from dwtools.config.scalars import names_in
from dwtools.config.source_location import SourceLocation
from dwtools.mapping.options import ConsolidateOptions
from dwtools.mapping.steps import Step, steps_of
from dwtools.plans.entries import Document, read_entry
from dwtools.plans.locations import refuse_login, replica_name
from dwtools.plans.parameters import refuse_passwords


@dataclass(frozen=True)
class WrittenEntry:
    """One table's entry, before its fields are checked."""

    name: str
    fields: Mapping[str, Any]
    location: SourceLocation
    master: str | None = None  # the entry whose `marts` asks for this one
    step: Step | None = None  # of a mapping


def expand_entries(document: Document, plan_location: SourceLocation) -> list[WrittenEntry]:
    """Return the plan's entries, with those for a mapping's tables and for a dimension's replicas in marts."""
    entries: list[WrittenEntry] = []
    for name, written in document.tables.items():
        with plan_location.at("tables", name).blamed():
            refuse_login(name)
        location = plan_location.at("tables", name, about=f"table {name}")
        with location.blamed():
            fields = folded(written)
            mapped = _mapping_entries(name, fields, location, document) if is_mapping(fields) else []
        entries += mapped or with_replicas(name, fields, location)
    return entries


def is_mapping(fields: Mapping[str, Any]) -> bool:
    return str(fields.get("kind")).lower() == ConsolidateOptions.function


def with_replicas(name: str, fields: Mapping[str, Any], location: SourceLocation) -> Iterator[WrittenEntry]:
    """Yield an entry, and then one for its replica in each of its `marts`."""
    yield WrittenEntry(name, fields, location)
    for mart in names_in(fields.get("marts")):
        if isinstance(mart, str | int):  # the entry's own check refuses the rest
            replica = {"kind": "replicate", "from": name}
            yield WrittenEntry(replica_name(name, str(mart)), replica, location.at("marts"), master=name)


def _mapping_entries(
    name: str, fields: Mapping[str, Any], location: SourceLocation, document: Document
) -> list[WrittenEntry]:
    """Return an entry for each table that a mapping makes. Its own name is their group, unless one of them has it."""
    refuse_passwords({"from=": fields.get("from"), "sources=": fields.get("sources")})
    entry = read_entry(location, fields, document)
    assert isinstance(entry, ConsolidateOptions)
    steps = list(steps_of(in_project(entry.from_ or ""), entry, fields))
    is_name_taken = any(step.name.casefold() == name.casefold() for step in steps)
    group = entry.group if is_name_taken else (*entry.group, name)
    entries = []
    for step in steps:
        step_fields = step.given | {"kind": step.kind, "from": entry.from_, "group": group}
        entries.append(WrittenEntry(step.name, step_fields, location.at(about=f"table {step.name}"), step=step))
    return entries
