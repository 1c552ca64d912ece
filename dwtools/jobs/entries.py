"""What a plan may say, and the checks of one entry."""

import re
from collections.abc import Mapping
from datetime import timedelta
from decimal import Decimal
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PlainValidator

from dwtools.config.options import Names, Options, to_span
from dwtools.core.errors import ConfigError
from dwtools.core.names import plural, suggest
from dwtools.core.sensitive import Anywhere
from dwtools.dimensions.options import ScdOptions
from dwtools.kinds import KINDS
from dwtools.loading.options import LoadOptions
from dwtools.quality.codes import Coding
from dwtools.quality.screens import Screen
from dwtools.reconciling.options import Narrowing

_NARROWABLE = ("load", "scd", "code_system", "code_map", "fact")
_QUALIFIES = {"unresolved_codes": "codes", "unresolved_references": "screens"}  # the option that a setting is about
_SQL = re.compile(r"(?is)(?:[\s(]|--[^\n]*\n|/\*.*?\*/)*+(?:select[\s*(].*\b(?:from|as)\b|with\s.*\bas\b.*\()")


class Settings(Options):
    """What holds for every table that does not say otherwise."""

    unresolved_codes: Literal["reject", "nav"] = "reject"
    unresolved_references: Literal["reject", "nav"] = "reject"
    changed_records: Literal["version", "overwrite"] = "overwrite"
    sensitive: Names = ()  # beside each table's own


def _seconds(given: Any) -> float:
    return float(span) if isinstance(span := to_span(given), Decimal) else span / timedelta(seconds=1)


class Document(Settings):
    warehouse: str
    snapshot: Names = ()
    workers: int = Field(2, ge=1, le=64)
    comparisons: int = Field(5, ge=1)
    retries: int = Field(3, ge=0)
    retry_wait: Annotated[float, PlainValidator(_seconds)] = 60.0
    disabled: Names = ()
    tables: dict[str, dict[str, Any]] = Field(min_length=1)


def _verify(given: Any) -> bool | Narrowing:
    if isinstance(given, dict) or given == "keys":
        return Narrowing.check("verify", given if isinstance(given, dict) else {})
    if str(given).lower() not in ("true", "false", "on", "off", "yes", "no"):
        raise ValueError("it should be true, false, keys, or name columns and transient columns")
    return str(given).lower() in ("true", "on", "yes")


class Entry(LoadOptions):
    """A kind's options, and the fields that only a plan has."""

    kind: str = "load"
    changed_records: Literal["version", "overwrite"] | None = None
    from_: str | None = Field(None, alias="from")
    query: str | None = None
    marts: Names = ()
    group: Names = ()
    enabled: bool = True
    verify: Annotated[bool | Narrowing, PlainValidator(_verify)] = True

    @property
    def shown(self) -> dict[str, str]:
        """The options that were given, as text."""
        given = self.model_fields_set - {"from_", "query"}
        values = {name: getattr(self, name) for name in ("kind", *type(self).model_fields) if name in given}
        return {name: plural(len(v), "row") if name == "rows" and v else _shown(v) for name, v in values.items()}


@cache
def _entry_of(options: type[LoadOptions]) -> type[Entry]:
    return Entry if options is LoadOptions else type(f"{options.__name__}Entry", (options, Entry), {})


def read_entry(subject: str, fields: Mapping[str, Any], settings: Settings) -> Entry:
    fields = _with_query(subject, dict(fields))
    if "kind" not in fields and (fields.get("changed_records") or settings.changed_records) == "version":
        fields["kind"] = "scd"
    name = str(fields.get("kind", "load"))
    if name not in KINDS:
        raise ConfigError(f"{subject}: there is no kind {name!r}. {suggest(name, KINDS)}")
    kind, takes = KINDS[name], _takes(KINDS[name].options)
    _refuse_foreign(subject, name, fields)
    inherited = [own for own in settings.model_fields_set & _QUALIFIES.keys() if {own, _QUALIFIES[own]} <= takes]
    entry = _entry_of(kind.options).check(subject, {own: getattr(settings, own) for own in inherited} | fields)
    if settings.sensitive:
        entry = entry.model_copy(
            update={"sensitive": tuple(dict.fromkeys((*entry.sensitive, *map(Anywhere, settings.sensitive))))}
        )
    if kind.generate and (entry.from_ or entry.query):
        raise ConfigError(f"{subject}: kind: {name} makes its own rows. Leave out from and query.")
    if not (kind.generate or entry.from_ or entry.query):
        raise ConfigError(f"{subject}: it has no source. Add from, with a file or connection:table, or a query.")
    if entry.marts and name == "load":
        raise ConfigError(f"{subject}: only a dimension is replicated to marts. Add kind: scd, or leave marts out.")
    if entry.changed_records == ("overwrite" if isinstance(entry, ScdOptions) else "version"):
        raise ConfigError(f"{subject}: changed_records: {entry.changed_records} contradicts kind: {name}. Keep one.")
    if isinstance(narrowed := entry.verify, Narrowing):
        if entry.capture == "debezium" or name not in _NARROWABLE:
            what = "events are" if entry.capture == "debezium" else f"kind: {name} is"
            raise ConfigError(f"{subject}: {what} verified in full or not at all. Set verify to true or false.")
        if narrowed.transient and isinstance(entry, ScdOptions):
            raise ConfigError(f"{subject}: a dimension keeps no snapshot of transient columns. Name them as columns.")
    return entry


def _with_query(subject: str, fields: dict[str, Any]) -> dict[str, Any]:
    """A `from` that is SQL, or that holds just a query, is a query."""
    given = fields.get("from")
    is_nested = isinstance(given, dict) and given.keys() == {"query"}
    if is_nested or (isinstance(given, str) and _SQL.match(given)):
        if "query" in fields:
            raise ConfigError(f"{subject}: from is a query, and so is query. Keep one.")
        fields["query"] = fields.pop("from")["query"] if is_nested else fields.pop("from")
    return fields


def _takes(options: type[LoadOptions]) -> set[str]:
    return {field.alias or name for name, field in options.model_fields.items()} - set(options.unsuited)


def _refuse_foreign(subject: str, kind: str, fields: Mapping[str, Any]) -> None:
    """Point from the options of another kind of load to that kind."""
    unknown = fields.keys() - _takes(KINDS[kind].options) - _takes(Entry)
    owned = {name: unknown & _takes(other.options) for name, other in KINDS.items()}
    if most := max(owned.values(), key=len):
        fitting = [name for name, own in owned.items() if own == most]
        bases = tuple(KINDS[name].options for name in fitting)
        plainest = [n for n in fitting if not any(base in KINDS[n].options.__mro__[1:] for base in bases)]
        step = " or ".join(f"kind: {name}" for name in plainest)
        step = f"Use {step}" if "kind" in fields else f"Add {step}"
        raise ConfigError(f"{subject}: {min(most)} is an option of another kind of table. {step}, or leave it out.")


def _shown(value: Any, is_inner: bool = False) -> str:
    if isinstance(value, Screen | Coding):
        return value.id if isinstance(value, Screen) else " to ".join(filter(None, [value.map, value.system]))
    if isinstance(value, BaseModel):
        parts = {n: getattr(value, n) for n, f in type(value).model_fields.items() if getattr(value, n) != f.default}
        return "keys" if isinstance(value, Narrowing) and not parts else _shown(parts, is_inner)
    if isinstance(value, Mapping):
        text = ", ".join(f"{name}: {_shown(item, True)}" for name, item in value.items())
        return f"({text})" if is_inner else text
    if isinstance(value, tuple | list):
        return ", ".join(_shown(item, True) for item in value)
    return str(getattr(value, "label", value))
