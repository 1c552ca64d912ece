"""The columns that a project declares sensitive, wherever in its plans it does so."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from dwtools.config.project import project_root
from dwtools.config.scalars import names_in
from dwtools.config.yaml_file import read_yaml
from dwtools.core.errors import ConfigError
from dwtools.core.sensitive import Sensitive

_PLAN = "plan.yml"


def declared(root: Path | None = None) -> Sensitive:
    """Return what the files in `params/` declare. If the plan cannot be read, every column is sensitive."""
    found = Sensitive()
    documents = _documents(root)
    entries = [entry for document in documents for entry in _entries(document or {}).values()]
    for fields in (*filter(None, documents), *entries):
        found |= [*_names(fields.get("sensitive")), *_names(fields.get("hashed"))]
    for document in filter(None, documents):
        found |= list(_followers(_entries(document), found))
    return Sensitive(found.names, None in documents)


def declared_for_all(root: Path | None = None) -> Sensitive:
    """Return just the names at the top of a plan, which no table need have."""
    plans = (document for document in _documents(root) if document and "tables" in document)
    return Sensitive() | [name for plan in plans for name in _names(plan.get("sensitive"))]


def _documents(root: Path | None) -> list[dict[str, Any] | None]:
    paths = sorted(((root or project_root()) / "params").glob("*.y*ml"))
    return [_read(path, _content(path)) for path in paths if path.name != "connections.yml"]


def _content(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None


@lru_cache(maxsize=64)
def _read(path: Path, content: bytes | None) -> dict[str, Any] | None:
    """Return a file's fields, or None if it may declare columns and cannot be read. `content` is the cache's key."""
    if content is not None and not re.search(rb"(?i)sensitive|hashed|\0", content):
        return {}
    try:
        return _lowered(read_yaml(path))
    except ConfigError:
        return None if path.name == _PLAN or content is not None else {}


def _entries(document: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    tables = document.get("tables")
    pairs = tables.items() if isinstance(tables, Mapping) else ()
    return {str(name).casefold(): _lowered(entry) for name, entry in pairs if isinstance(entry, Mapping)}


def _lowered(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name.lower(): value for name, value in fields.items()}


def _names(given: Any) -> list[str]:
    return list(map(str, names_in(given)))


def _followers(entries: Mapping[str, Mapping[str, Any]], found: Sensitive) -> Iterator[str]:
    """Yield the columns that hold a sensitive key under another name: a lookup's `on`, and a hierarchy's `parent`."""

    def has_sensitive_key(entry: Mapping[str, Any]) -> bool:
        if "key" in entry:
            return any(name in found for name in _names(entry["key"]))
        return bool(entry.get("sensitive") or entry.get("hashed"))  # its primary key may be among those

    for entry in entries.values():
        if has_sensitive_key(entry):
            yield from _names(entry.get("parent"))
        lookups = entry.get("dimensions")
        for lookup in lookups.values() if isinstance(lookups, Mapping) else ():
            on = _lowered(lookup).get("on") if isinstance(lookup, Mapping) else None
            if isinstance(on, Mapping):
                yield from (str(own) for own, part in on.items() if part in found)
            elif on and has_sensitive_key(entries.get(str(_lowered(lookup).get("table")).casefold(), {})):
                yield from _names(on)
