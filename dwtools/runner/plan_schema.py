"""The plan's JSON Schema, for editors. Fields come from the option models, and their meaning from the docstrings."""

import inspect
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

import dwtools
from dwtools.config.project import in_project, is_there, project_root, shown
from dwtools.config.yaml_file import decoded
from dwtools.core.errors import ConfigError
from dwtools.facts.lookup import Lookup
from dwtools.kinds import KINDS
from dwtools.loading.options import LoadOptions
from dwtools.plans.entries import Document, entry_of
from dwtools.plans.parameters import OWN
from dwtools.quality.catalog import FORMS
from dwtools.quality.suites import FIELDS

FILE = "plan.schema.json"  # beside the plan
LINE = f"# yaml-language-server: $schema={FILE}\n"
Schema = dict[str, Any]
_TEXT = {"type": ["string", "number"]}  # a name may be 2024


class _Generator(GenerateJsonSchema):
    """Describes what a plan may write, which is more than the types that a model keeps."""

    def str_schema(self, schema: Any) -> Schema:
        return super().str_schema(schema) | _TEXT

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def default_schema(self, schema: Any) -> Schema:
        found = self.generate_inner(schema["schema"])
        default = schema.get("default")
        if isinstance(default, str | int | float):
            return found | {"default": default}
        return dict(found)

    def is_instance_schema(self, schema: Any) -> Schema:
        return dict(_TEXT)

    def date_schema(self, schema: Any) -> Schema:
        return {"type": "string", "pattern": r"^\d{4}-\d\d-\d\d"}

    datetime_schema = date_schema

    def function_before_schema(self, schema: Any) -> Schema:
        """Allow anything for a list or a mapping, whose short forms only the plan's reader can judge."""
        found = super().function_before_schema(schema)
        is_short = "json_schema_input_schema" not in schema and schema["schema"]["type"] in ("dict", "tuple", "union")
        return {"anyOf": [found, {}]} if is_short else found


def plan_schema() -> Schema:
    definitions: Schema = {}
    own_forms = {  # of the options whose models hold objects, or numbers in a form of their own
        "dimensions": _lookups(definitions),
        "screens": _screens(),
        "kind": {"enum": list(KINDS)},
        "types": {"additionalProperties": _TEXT},
        "header": {"anyOf": [{"type": "integer", "minimum": 0}, {"const": False}]},
        "max_delete": {"minimum": 0, "maximum": 1},
    }
    for kind in KINDS:
        definitions[kind] = _entry(kind, own_forms, definitions)
    definitions["Coding"] = {"anyOf": [_TEXT, definitions["Coding"]]}
    plan = _generate(Document, definitions)
    return plan | {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": f"A plan for dwtools {dwtools.__version__}",
        "patternProperties": {f"^{OWN}": {"description": "Your own, to hold anchors."}},
        "if": _has("changed_records", "version"),
        "then": _tables(default="scd"),
        "else": _tables(default="load"),
        "definitions": definitions,
    }


def write_schema(plan: Path) -> Path:
    file = plan.with_name(FILE)
    file.write_text(json.dumps(plan_schema(), indent=1) + "\n", encoding="utf-8")
    return file


def refresh(plan: str) -> list[str]:
    """Write the schema beside a plan, and return what to tell the user. The plan itself is never changed."""
    file = in_project(plan)
    if not is_there(file):
        raise ConfigError(f"There is no plan {plan} in {project_root()}. Run this in the project's folder.")
    is_linked = LINE.strip() in decoded(file.read_bytes(), "replace")
    lines = [f"Wrote {shown(write_schema(file))}."]
    if not is_linked:
        lines.append(f"Start {shown(file)} with the line: {LINE.strip()}")
    return lines


def _generate(annotation: Any, definitions: Schema, config: ConfigDict | None = None) -> Schema:
    """Return the schema of a type, and add the models that it refers to to `definitions`."""
    adapter = TypeAdapter(annotation, config=config)
    schema = adapter.json_schema(schema_generator=_Generator, ref_template="#/definitions/{model}")
    definitions.update(schema.pop("$defs", {}))
    return schema


def _lookups(definitions: Schema) -> Schema:
    """Return the schema of a fact's `dimensions`."""
    schema = _generate(dict[str, str | Lookup], definitions, ConfigDict(arbitrary_types_allowed=True, extra="forbid"))
    _describe(definitions["Lookup"]["properties"], _arguments(Lookup))
    definitions["Lookup"] |= {"description": _summary(Lookup), "additionalProperties": False}
    return schema


def _entry(kind: str, own_forms: Mapping[str, Any], definitions: Schema) -> Schema:
    """Return the schema of a table's entry of one kind."""
    model = KINDS[kind].options
    has_source = not KINDS[kind].generate
    generated = _generate(entry_of(model), definitions)
    left_out = {*(model.model_fields.keys() - model.accepted()), "dry_run"}
    if not has_source:
        left_out |= {"from", "query"}
    fields = {name: field for name, field in generated["properties"].items() if name not in left_out}
    fields |= {name: fields[name] | form for name, form in own_forms.items() if name in fields}
    _describe(fields, _meanings(model))
    entry = {
        "description": _summary(_documented(kind)),
        "properties": {name: _shared(name, field, definitions) for name, field in fields.items()},
        "required": generated.get("required", []),
        "additionalProperties": False,
    }
    if has_source:
        entry["anyOf"] = [{"required": ["from"]}, {"required": ["query"]}]
    return entry


def _shared(name: str, field: Schema, definitions: Schema) -> Schema:
    """Return a reference to a field's definition. Most kinds have most fields, so equal ones are defined once."""
    number = 0
    while definitions.setdefault(f"{name}.{number}", field) != field:
        number += 1
    return _ref(f"{name}.{number}")


def _ref(definition: str) -> Schema:
    return {"$ref": f"#/definitions/{definition}"}


def _has(name: str, value: str) -> Schema:
    return {"properties": {name: {"const": value}}, "required": [name]}


def _tables(default: str) -> Schema:
    """Return the schema of `tables`. An entry's kind is its `kind`, or else follows from `changed_records`."""
    other, word = ("scd", "version") if default == "load" else ("load", "overwrite")
    entry = {
        "if": {"required": ["kind"]},
        "then": {
            "properties": {"kind": {"enum": list(KINDS)}},
            "allOf": [{"if": _has("kind", kind), "then": _ref(kind)} for kind in KINDS],
        },
        "else": {"if": _has("changed_records", word), "then": _ref(other), "else": _ref(default)},
    }
    return {"properties": {"tables": {"additionalProperties": entry}}}


def _screens() -> Schema:
    """Return the schema of `screens`: a file, a suite or a list. GX judges the arguments of the types that it runs."""
    by_type = [
        {
            "if": _has("type", name) | {"not": {"required": ["kwargs"]}},
            "then": {
                "properties": dict.fromkeys(
                    ["type", "meta", "description", *FIELDS, *form.required, *form.optional], True
                ),
                "additionalProperties": False,
            },
        }
        for name, form in FORMS.items()
        if form.is_compiled
    ]
    screen = {"properties": {"type": {"anyOf": [{"enum": list(FORMS)}, {"pattern": "^expect_"}]}}, "allOf": by_type}
    return {"type": ["string", "array", "object"], "items": screen}


def _documented(kind: str) -> Any:
    """Return what has the docstring of a kind of load: its public function or, if it has none, its planner."""
    return getattr(dwtools, kind, None) or KINDS[kind].planner


def _summary(documented: Any) -> str:
    return (inspect.getdoc(documented) or "").split("\n\n")[0]


def _arguments(documented: Callable[..., Any]) -> dict[str, str]:
    """Return the description of each argument in the section Args of a docstring."""
    found = re.findall(r"(?m)^    (\w+(?:, \w+)*): (.*(?:\n        .*)*)", inspect.getdoc(documented) or "")
    return {name: " ".join(text.split()) for names, text in found for name in names.split(", ")}


def _meanings(model: type[LoadOptions]) -> dict[str, str]:
    """Return the description of each option.

    A kind's own words come first, then those of the kinds that it is built on, and then any other's.
    """
    bases = [vars(base)["function"] for base in model.__mro__ if "function" in vars(base)]
    order = [dwtools.read, *map(_documented, [*reversed(KINDS), *reversed(bases)])]
    return {name: text for documented in order for name, text in _arguments(documented).items()}


def _describe(fields: Schema, meanings: dict[str, str]) -> None:
    for name, field in fields.items():
        if "description" not in field and name in meanings:
            fields[name] = field | {"description": meanings[name]}
