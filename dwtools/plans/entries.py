"""What a plan may say: its settings and its entries, and how each is read and checked."""

import re
from collections.abc import Mapping
from dataclasses import replace
from datetime import timedelta
from decimal import Decimal
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PlainValidator, field_validator

from dwtools.config.options import Names, Options, folded, to_span
from dwtools.config.project import in_project, is_there, project_root
from dwtools.config.scalars import TRUTHS, as_cell
from dwtools.config.source_location import SourceLocation
from dwtools.config.yaml_file import read_yaml
from dwtools.core.errors import ConfigError
from dwtools.core.names import plural, suggest
from dwtools.core.sensitive import Anywhere
from dwtools.dimensions.options import ScdOptions
from dwtools.kinds import KINDS
from dwtools.loading.options import DATABASE_OPTIONS, FILE_OPTIONS, LoadOptions
from dwtools.plans.parameters import OWN, given_at
from dwtools.quality.codes import Coding
from dwtools.quality.screens import Screen
from dwtools.reconciling.options import Narrowing
from dwtools.tables.database import WAIT
from dwtools.tables.files.formats import options_of_other_formats

_PARTLY_VERIFIABLE_KINDS = ("load", "scd", "code_system", "code_map", "fact")
# The plan's settings that an entry inherits, each with the option that it is about.
_INHERITED_SETTINGS = {"unresolved_codes": "codes", "unresolved_references": "screens"}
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
    span = to_span(given)
    return float(span) if isinstance(span, Decimal) else span / timedelta(seconds=1)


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


def read_document(
    path: str, warehouse: str | None, tables: Mapping[str, Any] | None
) -> tuple[Document, SourceLocation, str | None]:
    """Return a plan's settings, where they are written, and the file's own warehouse if `warehouse` replaces it.

    No file is read if both `warehouse` and `tables` are given.
    """
    given: dict[str, Any] = {}
    if warehouse is not None:
        given["warehouse"] = warehouse
    if tables is not None:
        given["tables"] = tables
    if warehouse is not None and tables is not None:
        location = replace(given_at(), name="The plan")
        return Document.check(location, given), location, None

    file = in_project(path)
    if not is_there(file):
        raise ConfigError(
            f"There is no plan {path} in {project_root()}. Draft one with: dwtools init --from URL", value=path
        )
    location = SourceLocation(file, "The plan", replaced=frozenset(given))
    with location.blamed():
        written = {name: value for name, value in folded(read_yaml(file)).items() if not name.startswith(OWN)}
    if tables is not None:
        written.pop("disabled", None)  # it names the file's tables
    file_warehouse = str(written.get("warehouse") or "") if warehouse else None
    return Document.check(location, written | given), location, file_warehouse


def _verify(given: Any) -> bool | Narrowing:
    if isinstance(given, dict):
        return Narrowing.check("verify", given)
    word = str(given).lower()
    if word == "keys":
        return Narrowing.check("verify", {})
    if word not in TRUTHS:
        raise ValueError("it should be true, false, keys, or name columns and transient columns")
    return TRUTHS[word]


class Entry(LoadOptions):
    """A kind's options, and the fields that only a plan has."""

    kind: str = Field("load", description="The function that loads the table. Its options are the other fields.")
    from_: str | None = Field(None, alias="from", description="A file, a folder, connection:table or file.py:function.")
    query: str | None = Field(None, description="SQL to run in the connection of from, or in the table's database.")
    changed_records: Literal["version", "overwrite"] | None = Field(None, description="version means kind: scd.")
    marts: Names = Field((), description="Connections, or schemas with a dot at the end, to copy a dimension to.")
    after: Names | None = Field(None, description="The plan's tables that it reads, where its SQL does not show that.")
    group: Names = Field((), description="Names that stand for the table in --select, --skip and disabled.")
    enabled: bool = Field(True, description="With false, no nightly run loads it.")
    verify: Annotated[
        bool | Narrowing, PlainValidator(_verify, json_schema_input_type=bool | Literal["keys"] | Narrowing)
    ] = Field(True, description="How much is compared with the source each night, and repaired.")

    @property
    def shown(self) -> dict[str, str]:
        """The options that were given, as text."""
        given = self.model_fields_set - {"from_", "query"}
        texts = {}
        for name in ("kind", *type(self).model_fields):
            if name in given:
                value = getattr(self, name)
                texts[name] = plural(len(value), "row") if name == "rows" and value else _as_text(value)
        return texts


@cache
def entry_of(options: type[LoadOptions]) -> type[Entry]:
    """Return the model of an entry of one kind: the kind's options, and the fields of `Entry`."""
    return Entry if options is LoadOptions else type(f"{options.__name__}Entry", (options, Entry), {})


def takes_of(options: type[LoadOptions]) -> set[str]:
    """Return the names of the fields that a model accepts, as a plan writes them."""
    return {options.model_fields[name].alias or name for name in options.accepted()}


def read_entry(location: SourceLocation, fields: Mapping[str, Any], settings: Settings) -> Entry:
    """Check one entry's fields, and return them with what they inherit from the plan's settings."""
    fields = _with_sql_as_query(folded(fields))
    fields = _with_kind(fields, settings)
    kind = fields.get("kind", "load")
    _refuse_options_of_other_kinds(kind, fields)
    fields = _with_rows_as_cells(fields)

    entry = entry_of(KINDS[kind].options).check(location, _inherited(settings, kind) | fields)
    entry = _with_sensitive_of_plan(entry, settings)

    _check_source(entry, kind)
    _check_dimension_fields(entry, kind)
    _check_partial_verification(entry, kind)
    return entry


def for_source(fields: Mapping[str, Any], source: str, is_table: bool) -> dict[str, Any]:
    """Return the fields of an entry that hold for any `source`, such as its key, its screens and `hashed`.

    Another source may be partial, so what permits deletes is left out, and what restrains them stays.
    """
    if not (fields.get("from") or fields.get("query")):  # its kind makes its own rows
        return {}
    left_out = {"query", "marts", "after"}
    replaced: dict[str, None] = {}
    if source != fields.get("from") or "query" in fields:
        left_out |= {"adopt", "repeats", "capture", "connector", "lookback", *DATABASE_OPTIONS}
        left_out |= set(FILE_OPTIONS) if is_table else options_of_other_formats(source)
        if str(fields.get("retracted")).lower().startswith("withdraw"):
            left_out.add("retracted")
        deletes = {name: fields[name] for name in ("missing", "max_delete") if name in fields}
        checked = LoadOptions.check("The plan's entry", deletes)
        if checked.missing == "delete" or (checked.missing is None and _deletes_by_default(fields)):
            replaced["missing"] = None
        if checked.max_delete > LoadOptions.model_fields["max_delete"].default:
            left_out.add("max_delete")
    return {name: value for name, value in fields.items() if name not in left_out} | replaced


def _deletes_by_default(fields: Mapping[str, Any]) -> bool:
    kind = KINDS.get(str(fields.get("kind")).lower())
    if kind is None or "missing" not in kind.options.accepted():
        return False
    return bool(kind.options.model_fields["missing"].default == "delete")


def _with_sql_as_query(fields: dict[str, Any]) -> dict[str, Any]:
    """Move a `from` that is SQL to `query`."""
    given = fields.get("from")
    if isinstance(given, str) and _SQL.match(given):
        if "query" in fields:
            raise ConfigError("from= is a query, and so is query=. Keep one.", option=("from", "query"))
        fields["query"] = fields.pop("from")
    return fields


def _with_kind(fields: dict[str, Any], settings: Settings) -> dict[str, Any]:
    """Put `kind` in lower case. If there is none, `changed_records: version` makes the entry a dimension."""
    if "kind" in fields:
        kind = str(fields["kind"]).lower()
        if kind not in KINDS:
            raise ConfigError(f"There is no kind {kind!r}. {suggest(kind, KINDS)}", value=kind)
        return fields | {"kind": kind}
    if str(fields.get("changed_records") or settings.changed_records).lower() == "version":
        return fields | {"kind": "scd"}
    return fields


def _refuse_options_of_other_kinds(kind: str, fields: Mapping[str, Any]) -> None:
    """Refuse options that belong to another kind of load, and name the simplest kinds that take most of them."""
    unknown = fields.keys() - takes_of(KINDS[kind].options) - takes_of(Entry)
    taken_by = {name: unknown & takes_of(other.options) for name, other in KINDS.items()}
    most = max(taken_by.values(), key=len)
    if not most:
        return
    fitting = [name for name, taken in taken_by.items() if taken == most]
    bases = [KINDS[name].options for name in fitting]
    simplest = [name for name in fitting if not any(base in KINDS[name].options.__mro__[1:] for base in bases)]
    choices = " or ".join(f"kind: {name}" for name in simplest)
    verb = "Use" if "kind" in fields else "Add"
    option = min(most)
    raise ConfigError(
        f"{option}= is an option of another kind of table. {verb} {choices}, or leave it out.", option=option
    )


def _with_rows_as_cells(fields: dict[str, Any]) -> dict[str, Any]:
    """Turn the YAML values of `rows` into cell values."""
    if not isinstance(fields.get("rows"), list):
        return fields
    rows = []
    for row in fields["rows"]:
        if isinstance(row, dict):
            rows.append({name: as_cell(value) for name, value in row.items()})
        else:
            rows.append(row)
    return fields | {"rows": rows}


def _inherited(settings: Settings, kind: str) -> dict[str, Any]:
    """Return the settings that the plan gives, and that mean something to this kind of load."""
    accepted = takes_of(KINDS[kind].options)
    return {
        setting: getattr(settings, setting)
        for setting, option in _INHERITED_SETTINGS.items()
        if setting in settings.model_fields_set and setting in accepted and option in accepted
    }


def _with_sensitive_of_plan(entry: Entry, settings: Settings) -> Entry:
    if not settings.sensitive:
        return entry
    names = dict.fromkeys((*entry.sensitive, *map(Anywhere, settings.sensitive)))
    return entry.model_copy(update={"sensitive": tuple(names)})


def _check_source(entry: Entry, kind: str) -> None:
    has_source = bool(entry.from_ or entry.query)
    if KINDS[kind].generate:
        if has_source:
            raise ConfigError(f"kind: {kind} makes its own rows. Leave out from= and query=.", option=("from", "query"))
    elif not has_source:
        raise ConfigError("it has no source. Add from, with a file or connection:table, or a query.")


def _check_dimension_fields(entry: Entry, kind: str) -> None:
    if entry.marts and kind == "load":
        raise ConfigError(
            "only a dimension is replicated to marts. Add kind: scd, or leave marts= out.", option="marts"
        )
    contradicting = "overwrite" if isinstance(entry, ScdOptions) else "version"
    if entry.changed_records == contradicting:
        raise ConfigError(f"changed_records: {entry.changed_records} contradicts kind: {kind}. Keep one.")


def _check_partial_verification(entry: Entry, kind: str) -> None:
    if not isinstance(entry.verify, Narrowing):
        return
    if entry.capture == "debezium" or kind not in _PARTLY_VERIFIABLE_KINDS:
        what = "events are" if entry.capture == "debezium" else f"kind: {kind} is"
        raise ConfigError(f"{what} verified in full or not at all. Set verify= to true or false.", option="verify")
    if entry.verify.transient and isinstance(entry, ScdOptions):
        raise ConfigError(
            "a dimension keeps no snapshot of transient columns. Name them as columns in verify=.", option="verify"
        )


def _as_text(value: Any, is_nested: bool = False) -> str:
    """Return an option's value as a report shows it."""
    if isinstance(value, Screen):
        return value.id
    if isinstance(value, Coding):
        return " to ".join(filter(None, [value.map, value.system]))
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        changed = {name: getattr(value, name) for name in fields if getattr(value, name) != fields[name].default}
        if isinstance(value, Narrowing) and not changed:
            return "keys"
        return _as_text(changed, is_nested)
    if isinstance(value, Mapping):
        text = ", ".join(f"{name}: {_as_text(item, True)}".removesuffix(": ") for name, item in value.items())
        return f"({text})" if is_nested else text
    if isinstance(value, tuple | list):
        return ", ".join(_as_text(item, True) for item in value)
    if isinstance(value, Decimal):
        return format(value, "f")
    return str(getattr(value, "label", value))
