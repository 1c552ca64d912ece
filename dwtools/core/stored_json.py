"""Writing records as JSON that later releases read.

A field is stored only if it is annotated with a `Key`, and under that key. So a field may be renamed freely, while a
change to a key is a change to a stored format. `tests/ledger/test_stored_names.py` lists every key.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cache
from typing import Any, TypeVar, get_type_hints

Record = TypeVar("Record")


@dataclass(frozen=True)
class Key:
    """The JSON key of a dataclass's field, as in `row_count: Annotated[int, Key("rows")]`."""

    name: str


@cache
def keys_of(record_type: Any) -> dict[str, str]:
    """Return the JSON key of each stored field, by the field's name."""
    annotations = get_type_hints(record_type, include_extras=True)
    keys = {}
    for field in fields(record_type):
        for extra in getattr(annotations[field.name], "__metadata__", ()):
            if isinstance(extra, Key):
                keys[field.name] = extra.name
    return keys


def to_json(record: Any) -> dict[str, Any]:
    """Return a record's stored fields, under their keys."""
    record_type: Any = type(record)
    return {key: getattr(record, name) for name, key in keys_of(record_type).items()}


def from_json(record_type: type[Record], stored: Mapping[str, Any], **other_fields: Any) -> Record:
    """Return the record that was stored. A field whose key an earlier format lacked gets its default."""
    hashable_type: Any = record_type
    values = {name: stored[key] for name, key in keys_of(hashable_type).items() if key in stored}
    return record_type(**values, **other_fields)
