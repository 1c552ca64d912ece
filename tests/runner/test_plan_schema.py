"""The plan's schema for editors, and its page in the manual."""

import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner
from jsonschema import Draft7Validator

from dwtools.cli import commands
from dwtools.config.yaml_file import read_yaml
from dwtools.kinds import KINDS
from dwtools.loading.kind import LoadKind
from dwtools.loading.merge_planner import MergePlanner
from dwtools.loading.options import LoadOptions
from dwtools.plans.entries import Entry, takes_of
from dwtools.runner.plan_schema import plan_schema
from tests.support.helpers import ROOT


@pytest.fixture(scope="module")
def schema():
    return plan_schema()


def faults(schema, path):
    return [error.message for error in Draft7Validator(schema).iter_errors({"warehouse": "w"} | read_yaml(path))]


def fields_of(schema, kind):
    refs = schema["definitions"][kind]["properties"]
    return {name: schema["definitions"][ref["$ref"].rpartition("/")[2]] for name, ref in refs.items()}


def test_every_plan_in_the_repository_and_the_manual_is_valid(schema, write):
    Draft7Validator.check_schema(schema)
    plans = [(path.name, path.read_text()) for path in (ROOT / "params/plan.yml", ROOT / "dwtools/demo/plan.yml")]
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for text in re.findall(r"(?ms)^```yaml[^\n]*\n(.*?)^```", page.read_text()):
            if re.search("(?m)^tables:", text):
                plans.append((page.name, text))
            elif re.match(r"\s*\S+:\s+\{?(kind|from):", text):  # entries alone
                plans.append((page.name, "tables:\n" + re.sub("(?m)^", "  ", text)))
    assert len(plans) > 10
    assert [(name, found) for name, text in plans if (found := faults(schema, write("plan.yml", text)))] == []


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("workers: 2", "worker: 2"),
        ("workers: 2", "workers: 0"),
        ("x-usual: {a: b}", "usual: {a: b}"),
        ("a: {from: f, key: 2024}", "a: {from: f, keys: id}"),
        ("a: {from: f, key: [a, b]}", "a: {from: f, key: {a: b}}"),
        ("a: {from: f, max_delete: 1.0}", "a: {from: f, max_delete: 50}"),
        ("a: {from: f, kind: scd, as_of: 2024-01-31}", "a: {from: f, kind: scd, as_of: 31/01/2024}"),
        ("a: {from: f, types: {a: text}}", "a: [from, f]"),
        ("a: {query: q}", "a: {key: id}"),
        ("a: {from: f, missing: keep}", "a: {from: f, missing: drop}"),
        ("a: {from: f, header: false}", "a: {from: f, dry_run: true}"),
        ("a: {from: f, kind: scd}", "a: {from: f, kind: sdc}"),
        ("a: {from: f, kind: scd, type1: v}", "a: {from: f, type1: v}"),
        ("a: {from: f, kind: scd, type4: [v]}", "a: {from: f, kind: fact, type4: [v]}"),
        ("a: {from: f, type1: v, changed_records: version}", "a: {from: f, type1: v, changed_records: overwrite}"),
        ("a: {from: f, type1: v}\nchanged_records: version", "a: {from: f, at: v}\nchanged_records: version"),
        ("a: {from: f, kind: replicate}", "a: {from: f, kind: replicate, cursor: c}"),
        ("a: {from: f, kind: junk_dimension, columns: c}", "a: {from: f, kind: junk_dimension}"),
        ("a: {kind: time_dimension}", "a: {kind: time_dimension, from: f}"),
        ("a: {from: f, verify: {columns: v}}", "a: {from: f, verify: {colums: v}}"),
        ("a: {from: f, codes: {c: icd, d: {system: icd}}}", "a: {from: f, codes: {c: {system: icd, mapp: m}}}"),
        (
            "a: {from: f, kind: fact, dimensions: {k: d}}",
            "a: {from: f, kind: fact, dimensions: {k: {table: d, onn: c}}}",
        ),
        ("a: {from: f, screens: s.json}", "a: {from: f, screens: [{type: sql, condition: c, acton: halt}]}"),
    ],
)
def test_a_faulty_plan_is_not_valid(schema, write, right, wrong):
    def plan(text):
        return write(
            "plan.yml", f"tables:\n  {text}" if text.startswith("a:") else f"{text}\ntables: {{a: {{from: f}}}}"
        )

    assert faults(schema, plan(right)) == []
    assert faults(schema, plan(wrong))


def test_every_field_is_described(schema):
    fields = [schema["properties"], *(fields_of(schema, kind) for kind in KINDS)]
    assert {name for each in fields for name, field in each.items() if not field.get("description")} == set()


def test_a_project_gets_the_schema_and_can_refresh_it(schema):
    assert CliRunner().invoke(commands, ["init"]).exit_code == 0
    file = (
        Path("params") / re.match(r"# yaml-language-server: \$schema=(\S+)\n", Path("params/plan.yml").read_text())[1]
    )
    assert json.loads(file.read_text()) == schema
    file.write_text("{}")
    assert CliRunner().invoke(commands, ["schema"]).output == "Wrote params/plan.schema.json.\n"
    assert json.loads(file.read_text()) == schema


def test_the_reference_is_complete(schema):
    """Each field has a row in the page's own tables, or in those of a page that its kind's row links to."""

    def named(text):
        return set(re.findall(r"`(\w+)`", "".join(re.findall(r"(?m)^\| (`.*?) \|", text))))

    def linked(text):
        return set().union(
            *(named((ROOT / "docs" / name).read_text()) for name in re.findall(r"\]\(([\w-]+\.md)", text))
        )

    page = (ROOT / "docs/plan.md").read_text()
    top, entry, kinds = (
        page.split(f"\n## {title}\n")[1].split("\n## ")[0] for title in ("Settings", "Entries", "Kinds")
    )
    assert named(top) == schema["properties"].keys()
    assert named(entry) == takes_of(Entry) - takes_of(LoadOptions)
    rows = dict(re.findall(r"(?m)^\| \[`(\w+)`(\].*)", kinds))
    assert rows.keys() == KINDS.keys()
    for kind, row in rows.items():
        assert fields_of(schema, kind).keys() - named(entry) - linked(entry) - linked(row) == set(), kind
        assert set(schema["definitions"][kind]["required"]) <= set(re.findall(r"`(\w+)`", row.split("|")[2])), kind


def test_a_kind_without_a_public_function_is_described_by_its_planner(monkeypatch):
    class Options(LoadOptions):
        function = "plain"

    class Planner(MergePlanner):
        """Loads as usual."""

    monkeypatch.setitem(KINDS, "plain", LoadKind(Options, Planner))
    assert plan_schema()["definitions"]["plain"]["description"] == "Loads as usual."
