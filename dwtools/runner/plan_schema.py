"""The plan's JSON Schema, for editors. Fields come from the option models, and their meaning from the docstrings."""

import inspect
import json
import re
from collections.abc import Callable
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
    """What a plan can write, where a model gives only what it keeps."""

    def str_schema(self, schema: Any) -> Schema:
        return super().str_schema(schema) | _TEXT

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def default_schema(self, schema: Any) -> Schema:
        found = self.generate_inner(schema["schema"])
        return found | ({"default": default} if isinstance(default := schema.get("default"), str | int | float) else {})

    def is_instance_schema(self, schema: Any) -> Schema:
        return dict(_TEXT)

    def date_schema(self, schema: Any) -> Schema:
        return {"type": "string", "pattern": r"^\d{4}-\d\d-\d\d"}

    datetime_schema = date_schema

    def function_before_schema(self, schema: Any) -> Schema:
        """A list or a mapping may have short forms too, which only the plan's reader can judge."""
        found = super().function_before_schema(schema)
        is_short = "json_schema_input_schema" not in schema and schema["schema"]["type"] in ("dict", "tuple", "union")
        return {"anyOf": [found, {}]} if is_short else found


def plan_schema() -> Schema:
    definitions: Schema = {}

    def of(annotation: Any, config: ConfigDict | None = None) -> Schema:
        adapter = TypeAdapter(annotation, config=config)
        found = adapter.json_schema(schema_generator=_Generator, ref_template="#/definitions/{model}")
        definitions.update(found.pop("$defs", {}))
        return found

    def shared(name: str, field: Schema) -> Schema:
        """Most kinds have most fields."""
        names = (f"{name}.{number}" for number in range(len(KINDS)))
        own = next(each for each in names if definitions.setdefault(each, field) == field)
        return {"$ref": f"#/definitions/{own}"}

    lookups = of(dict[str, str | Lookup], ConfigDict(arbitrary_types_allowed=True, extra="forbid"))
    _describe(definitions["Lookup"]["properties"], _arguments(Lookup))
    definitions["Lookup"] |= {"description": _summary(Lookup), "additionalProperties": False}
    own_forms = {  # of the options whose models hold objects, or numbers in a form of their own
        "dimensions": lookups,
        "screens": _screens(),
        "kind": {"enum": list(KINDS)},
        "types": {"additionalProperties": _TEXT},
        "header": {"anyOf": [{"type": "integer", "minimum": 0}, {"const": False}]},
        "max_delete": {"minimum": 0, "maximum": 1},
    }
    for kind, model in ((name, kind.options) for name, kind in KINDS.items()):
        whole = of(entry_of(model))
        left_out = {*(model.model_fields.keys() - model.accepted()), "dry_run"}
        left_out |= {"from", "query"} if KINDS[kind].generate else set()
        fields = {name: field for name, field in whole["properties"].items() if name not in left_out}
        fields |= {name: fields[name] | own for name, own in own_forms.items() if name in fields}
        _describe(fields, _meanings(model))
        definitions[kind] = {
            "description": _summary(getattr(dwtools, kind)),
            "properties": {name: shared(name, field) for name, field in fields.items()},
            "required": whole.get("required", []),
            "additionalProperties": False,
        } | ({} if KINDS[kind].generate else {"anyOf": [{"required": ["from"]}, {"required": ["query"]}]})
    definitions["Coding"] = {"anyOf": [_TEXT, definitions["Coding"]]}
    plan = of(Document)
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
    """Returns what to tell the user. The plan itself is never changed."""
    if not is_there(file := in_project(plan)):
        raise ConfigError(f"There is no plan {plan} in {project_root()}. Run this in the project's folder.")
    is_linked = LINE.strip() in decoded(file.read_bytes(), "replace")
    return [
        f"Wrote {shown(write_schema(file))}.",
        *[f"Start {shown(file)} with the line: {LINE.strip()}"] * (not is_linked),
    ]


def _has(name: str, value: str) -> Schema:
    return {"properties": {name: {"const": value}}, "required": [name]}


def _tables(default: str) -> Schema:
    def ref(kind: str) -> Schema:
        return {"$ref": f"#/definitions/{kind}"}

    other, word = ("scd", "version") if default == "load" else ("load", "overwrite")
    entry = {
        "if": {"required": ["kind"]},
        "then": {
            "properties": {"kind": {"enum": list(KINDS)}},
            "allOf": [{"if": _has("kind", kind), "then": ref(kind)} for kind in KINDS],
        },
        "else": {"if": _has("changed_records", word), "then": ref(other), "else": ref(default)},
    }
    return {"properties": {"tables": {"additionalProperties": entry}}}


def _screens() -> Schema:
    """A file, a suite or a list. The arguments of the types that GX runs are for GX to judge."""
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


def _summary(documented: Any) -> str:
    return (inspect.getdoc(documented) or "").split("\n\n")[0]


def _arguments(documented: Callable[..., Any]) -> dict[str, str]:
    """The section Args of a docstring."""
    found = re.findall(r"(?m)^    (\w+(?:, \w+)*): (.*(?:\n        .*)*)", inspect.getdoc(documented) or "")
    return {name: " ".join(text.split()) for names, text in found for name in names.split(", ")}


def _meanings(model: type[LoadOptions]) -> dict[str, str]:
    """A kind's own words come first, then those of the kinds that it is built on, and then any other's."""
    bases = [vars(base)["function"] for base in model.__mro__ if "function" in vars(base)]
    order = ["read", *reversed(KINDS), *reversed(bases)]
    return {name: text for function in order for name, text in _arguments(getattr(dwtools, function)).items()}


def _describe(fields: Schema, meanings: dict[str, str]) -> None:
    for name, field in fields.items():
        if "description" not in field and name in meanings:
            fields[name] = field | {"description": meanings[name]}
