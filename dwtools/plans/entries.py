"""What a plan may say, and the checks of one entry."""

import re
from collections.abc import Mapping
from datetime import timedelta
from decimal import Decimal
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PlainValidator, field_validator

from dwtools.config.options import Names, Options, folded, to_span
from dwtools.config.scalars import TRUTHS, as_cell
from dwtools.config.source_location import SourceLocation
from dwtools.core.errors import ConfigError
from dwtools.core.names import plural, suggest
from dwtools.core.sensitive import Anywhere
from dwtools.dimensions.options import ScdOptions
from dwtools.kinds import KINDS
from dwtools.loading.options import LoadOptions
from dwtools.quality.codes import Coding
from dwtools.quality.screens import Screen
from dwtools.reconciling.options import Narrowing
from dwtools.tables.database import WAIT

_NARROWABLE = ("load", "scd", "code_system", "code_map", "fact")
_QUALIFIES = {"unresolved_codes": "codes", "unresolved_references": "screens"}  # the option that a setting is about
_SQL = re.compile(r"(?is)(?:[\s(]|--[^\n]*\n|/\*.*?\*/)*+(?:select[\s*(].*\b(?:from|as)\b|with\s.*\bas\b.*\()")


class Settings(Options):
    """What holds for every table that does not say otherwise."""

    unresolved_codes: Literal["reject", "nav"] = Field("reject", description="For each table that does not say.")
    unresolved_references: Literal["reject", "nav"] = Field("reject", description="For each table that does not say.")
    changed_records: Literal["version", "overwrite"] = Field(
        "overwrite", description="With version, each entry that names no kind is a dimension."
    )
    sensitive: Names = Field((), description="Columns that are masked in every table. Some table must have each.")


def _seconds(given: Any) -> float:
    return float(span) if isinstance(span := to_span(given), Decimal) else span / timedelta(seconds=1)


class Document(Settings):
    warehouse: str = Field(description="The database to load: a name in connections.yml, or a database file.")
    tables: dict[str, dict[str, Any]] = Field(description="An entry for each table, under its name.", min_length=1)
    snapshot: Names = Field((), description="Sources to read as of one instant, even if their writers must wait.")
    workers: int = Field(2, ge=1, le=64, description="How many tables are worked on at once.")
    comparisons: int = Field(5, ge=1, description="How many of the workers may be verifying at once.")
    retries: int = Field(3, ge=0, description="How often work is tried again after a transient error.")
    retry_wait: Annotated[float, PlainValidator(_seconds, json_schema_input_type=str | float)] = Field(
        60.0, description="The time between tries: seconds, or a duration such as 2 minutes."
    )
    wait: Annotated[float, PlainValidator(_seconds, json_schema_input_type=str | float)] = Field(
        WAIT, description="How long to wait for a lock or a file in use: seconds, or a duration such as 10 minutes."
    )
    disabled: Names = Field((), description="Tables or groups that no nightly run loads.")

    @field_validator("tables", mode="before", json_schema_input_type=dict[str, dict[str, Any]])
    @classmethod
    def _has_entries(cls, given: Any) -> Any:
        if not given or not isinstance(given, Mapping):
            raise ValueError("it should have a line for each table, such as visits: {from: 'ehr:visits', key: id}")
        return given


def _verify(given: Any) -> bool | Narrowing:
    if isinstance(given, dict) or str(given).lower() == "keys":
        return Narrowing.check("verify", given if isinstance(given, dict) else {})
    if str(given).lower() not in TRUTHS:
        raise ValueError("it should be true, false, keys, or name columns and transient columns")
    return TRUTHS[str(given).lower()]


class Entry(LoadOptions):
    """A kind's options, and the fields that only a plan has."""

    kind: str = Field("load", description="The function that loads the table. Its options are the other fields.")
    from_: str | None = Field(None, alias="from", description="A file, a folder, or connection:table.")
    query: str | None = Field(None, description="SQL to run in the connection of from, or in the table's database.")
    changed_records: Literal["version", "overwrite"] | None = Field(None, description="version means kind: scd.")
    marts: Names = Field((), description="Connections, or schemas with a dot at the end, to copy a dimension to.")
    group: Names = Field((), description="Names that stand for the table in --select, --skip and disabled.")
    enabled: bool = Field(True, description="With false, no nightly run loads it.")
    verify: Annotated[
        bool | Narrowing, PlainValidator(_verify, json_schema_input_type=bool | Literal["keys"] | Narrowing)
    ] = Field(True, description="How much is compared with the source each night, and repaired.")

    @property
    def shown(self) -> dict[str, str]:
        """The options that were given, as text."""
        given = self.model_fields_set - {"from_", "query"}
        values = {name: getattr(self, name) for name in ("kind", *type(self).model_fields) if name in given}
        return {name: plural(len(v), "row") if name == "rows" and v else _shown(v) for name, v in values.items()}


@cache
def entry_of(options: type[LoadOptions]) -> type[Entry]:
    return Entry if options is LoadOptions else type(f"{options.__name__}Entry", (options, Entry), {})


def read_entry(location: SourceLocation, fields: Mapping[str, Any], settings: Settings) -> Entry:
    fields = _with_query(folded(fields))
    if "kind" not in fields and str(fields.get("changed_records") or settings.changed_records).lower() == "version":
        fields["kind"] = "scd"
    if (name := str(fields.get("kind", "load")).lower()) not in KINDS:
        raise ConfigError(f"There is no kind {name!r}. {suggest(name, KINDS)}", value=name)
    kind = KINDS[name]
    takes = takes_of(KINDS[name].options)
    _refuse_foreign(name, fields)
    fields |= {"kind": name} if "kind" in fields else {}
    if isinstance(rows := fields.get("rows"), list):
        fields["rows"] = [{n: as_cell(v) for n, v in row.items()} if isinstance(row, dict) else row for row in rows]
    inherited = [own for own in settings.model_fields_set & _QUALIFIES.keys() if {own, _QUALIFIES[own]} <= takes]
    entry = entry_of(kind.options).check(location, {own: getattr(settings, own) for own in inherited} | fields)
    if settings.sensitive:
        entry = entry.model_copy(
            update={"sensitive": tuple(dict.fromkeys((*entry.sensitive, *map(Anywhere, settings.sensitive))))}
        )
    if kind.generate and (entry.from_ or entry.query):
        raise ConfigError(f"kind: {name} makes its own rows. Leave out from= and query=.", option=("from", "query"))
    if not (kind.generate or entry.from_ or entry.query):
        raise ConfigError("it has no source. Add from, with a file or connection:table, or a query.")
    if entry.marts and name == "load":
        raise ConfigError(
            "only a dimension is replicated to marts. Add kind: scd, or leave marts= out.", option="marts"
        )
    if entry.changed_records == ("overwrite" if isinstance(entry, ScdOptions) else "version"):
        raise ConfigError(f"changed_records: {entry.changed_records} contradicts kind: {name}. Keep one.")
    if isinstance(narrowed := entry.verify, Narrowing):
        if entry.capture == "debezium" or name not in _NARROWABLE:
            what = "events are" if entry.capture == "debezium" else f"kind: {name} is"
            raise ConfigError(f"{what} verified in full or not at all. Set verify= to true or false.", option="verify")
        if narrowed.transient and isinstance(entry, ScdOptions):
            raise ConfigError(
                "a dimension keeps no snapshot of transient columns. Name them as columns in verify=.", option="verify"
            )
    return entry


def _with_query(fields: dict[str, Any]) -> dict[str, Any]:
    """A `from` that is SQL is a query."""
    if isinstance(given := fields.get("from"), str) and _SQL.match(given):
        if "query" in fields:
            raise ConfigError("from= is a query, and so is query=. Keep one.", option=("from", "query"))
        fields["query"] = fields.pop("from")
    return fields


def takes_of(options: type[LoadOptions]) -> set[str]:
    return {options.model_fields[name].alias or name for name in options.accepted()}


def _refuse_foreign(kind: str, fields: Mapping[str, Any]) -> None:
    """Point from the options of another kind of load to that kind."""
    unknown = fields.keys() - takes_of(KINDS[kind].options) - takes_of(Entry)
    owned = {name: unknown & takes_of(other.options) for name, other in KINDS.items()}
    if most := max(owned.values(), key=len):
        fitting = [name for name, own in owned.items() if own == most]
        bases = tuple(KINDS[name].options for name in fitting)
        plainest = [n for n in fitting if not any(base in KINDS[n].options.__mro__[1:] for base in bases)]
        step = " or ".join(f"kind: {name}" for name in plainest)
        step = f"Use {step}" if "kind" in fields else f"Add {step}"
        raise ConfigError(
            f"{min(most)}= is an option of another kind of table. {step}, or leave it out.", option=min(most)
        )


def _shown(value: Any, is_inner: bool = False) -> str:
    if isinstance(value, Screen | Coding):
        return value.id if isinstance(value, Screen) else " to ".join(filter(None, [value.map, value.system]))
    if isinstance(value, BaseModel):
        parts = {n: getattr(value, n) for n, f in type(value).model_fields.items() if getattr(value, n) != f.default}
        return "keys" if isinstance(value, Narrowing) and not parts else _shown(parts, is_inner)
    if isinstance(value, Mapping):
        text = ", ".join(f"{name}: {_shown(item, True)}".removesuffix(": ") for name, item in value.items())
        return f"({text})" if is_inner else text
    if isinstance(value, tuple | list):
        return ", ".join(_shown(item, True) for item in value)
    return format(value, "f") if isinstance(value, Decimal) else str(getattr(value, "label", value))
