"""Suites in every form that users bring, as flat entries. GX is not imported."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from dwtools.config.project import in_project
from dwtools.core.errors import ConfigError

FIELDS = ("id", "message", "severity", "enabled", "action", "retries")
_IGNORED = ("notes", "rendered_content", "result_format", "catch_exceptions", "batch_id", "expectation_context")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def entries(given: Any, parameters: Mapping[str, Any] = {}) -> Iterator[Any]:
    """Yield each expectation as one flat dict. Whatever is no suite, file, list or expectation is yielded as it is."""
    if isinstance(given, str | os.PathLike):
        yield from entries(_read(os.fspath(given)))
    elif isinstance(given, list | tuple):
        for each in given:
            yield from entries(each, parameters)
    elif isinstance(given, Mapping) and isinstance(given.get("expectations"), list):
        yield from entries(given["expectations"], given.get("suite_parameters") or {})
    elif isinstance(given, Mapping):
        yield {name: _with_parameter(value, parameters) for name, value in _flatten(given).items()}
    elif hasattr(given, "expectations"):
        yield from entries(list(given.expectations), getattr(given, "suite_parameters", None) or {})
    elif hasattr(given, "expectation_type") or hasattr(given, "to_json_dict"):
        yield from entries(getattr(given, "configuration", given).to_json_dict(), parameters)
    elif given is not None:
        yield given


def _read(name: str) -> Any:
    path = in_project(name)
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"The suite {name} cannot be read in {path.parent}: {error.strerror}.") from None
    except ValueError as error:
        line = f", line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise ConfigError(f"The suite {name}{line}: this is not valid JSON. Save it again from GX.") from None
    if not all(isinstance(each, dict) for each in (content if isinstance(content, list) else [content])):
        raise ConfigError(f"The suite {name} holds no expectations. Give a GX suite, or a list of screens.")
    return content


def _flatten(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return an expectation's kwargs and meta beside its other fields, under the names that a plan uses."""
    entry = {str(name): value for name, value in given.items()}
    nested = entry.pop("kwargs", None) or {}
    meta = entry.pop("meta", None) or {}
    if not isinstance(nested, Mapping) or not isinstance(meta, Mapping):
        raise ConfigError("A screen's kwargs and meta must each hold names and values.")
    entry = {**nested, **entry}
    if _UUID.fullmatch(str(entry.get("id"))):  # GX's own, which changes whenever a suite is saved afresh
        del entry["id"]
    entry |= _fields_in_meta(meta)
    if "exact_match" in entry and entry["exact_match"] is None:
        entry["exact_match"] = False
    for theirs, ours in (("expectation_type", "type"), ("description", "message")):
        value = entry.pop(theirs, None)
        entry[ours] = entry.get(ours) or value
    return {name: value for name, value in entry.items() if value is not None and name not in _IGNORED}


def _fields_in_meta(meta: Mapping[str, Any]) -> dict[str, Any]:
    """Return the screen's fields that an expectation's meta gives.

    A suite may use these names for something of its own, so only a mistaken action is refused.
    """
    fields = {name: meta[name] for name in FIELDS if isinstance(meta.get(name), str | int)}
    if str(fields.get("severity")).lower() not in ("critical", "warning", "info"):
        fields.pop("severity", None)
    if fields.get("action", "tag") not in ("tag", "suspend", "halt"):
        raise ConfigError("An expectation's meta has an action that is not tag, suspend or halt. Correct or rename it.")
    return fields


def _with_parameter(value: Any, parameters: Mapping[str, Any]) -> Any:
    """Return a value or, if it is GX's {"$PARAMETER": name}, that suite parameter."""
    if not (isinstance(value, Mapping) and "$PARAMETER" in value):
        return value
    name = str(value["$PARAMETER"])
    if name not in parameters:
        raise ConfigError(
            f"A screen uses the parameter {name!r}, which has no value. Add it to suite_parameters.", value=name
        )
    return parameters[name]
