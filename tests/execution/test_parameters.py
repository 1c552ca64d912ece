"""How parameters reach a notebook, and how large a YAML file may grow."""

import re
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path

import nbformat
import pytest

import dwtools as dw
from dwtools.config.source_location import SourceLocation
from dwtools.config.yaml_file import read_yaml
from dwtools.plans.parameters import from_command_line, from_file
from dwtools.runner.run import run_notebook
from tests.support.helpers import dwtools

SPELLINGS = ["1.10", "007", "1e3", "no", "12:30", "2024-01-01", "2024-01-01 10:00:00", "7", "1.5", "-0.50", "NaN"]


def own_notebook(write, parameters, code):
    cells = [nbformat.v4.new_code_cell(parameters, metadata={"tags": ["parameters"]}), nbformat.v4.new_code_cell(code)]
    write("notebooks/own.ipynb", nbformat.writes(nbformat.v4.new_notebook(cells=cells)))


@pytest.mark.thorough
def test_every_kind_of_value_reaches_the_kernel(write):
    value = [
        ("a", ("b",), ()),
        {1: date(2024, 2, 29), (2, 3): datetime(2024, 1, 1, 2, 3, 4, 5, tzinfo=UTC), None: time(12, 30)},
        [timedelta(days=-1, microseconds=1), Decimal("1.10"), Path("a b/c.csv"), float("-inf"), 10**30, b"\0"],
        ['it\'s "so" \\n\n\r\0 {x} é 😀 \u2028', "%time", ""],
    ]
    own_notebook(write, "value = None", "import pathlib\npathlib.Path('got').write_text(ascii(value))")
    summary, _ = run_notebook("own", value=value)
    assert summary.ok
    assert Path("got").read_text() == ascii(value)


def test_a_value_that_cannot_be_passed_is_refused(write):
    own_notebook(write, "value = None", "value")
    with pytest.raises(dw.ConfigError, match="'value' holds a object"):
        run_notebook("own", value=[object()])


@pytest.mark.parametrize("default", [None, "", 0, 0.5, False])
def test_a_file_gives_what_the_command_line_gives(write, default):
    def outcome(read, *arguments):
        try:
            value = read(*arguments)
        except dw.ConfigError:
            return "refused"
        return type(value), repr(value)

    def in_file(text):
        return from_file(SourceLocation(write("own.yml", f"version: {text}")), {"version": default})["version"]

    for text in SPELLINGS:
        assert outcome(in_file, text) == outcome(from_command_line, "version", text, default), text


def test_numbers_in_a_list_keep_their_spelling(write):
    location = SourceLocation(write("own.yml", "versions: [1.10, 2]"))
    assert repr(from_file(location, {"versions": None})["versions"]) == "[1.10, 2]"
    assert repr(from_command_line("versions", "[1.10, 2]", None)) == "[1.10, 2]"
    assert from_file(location, {"versions": ["1.0"]})["versions"] == ["1.10", "2"]
    assert from_command_line("versions", "[1.10, 2]", ["1.0"]) == ["1.10", "2"]


@pytest.mark.thorough
def test_a_version_in_a_file_reaches_the_kernel_as_text(write):
    names = [f"p{number}" for number in range(7)]
    own_notebook(write, " = ".join([*names, "None"]), f"print([{', '.join(names)}], file=open('got', 'w'), flush=True)")
    write("params/own.yml", "\n".join(f"{name}: {text}" for name, text in zip(names, SPELLINGS, strict=False)))
    assert dwtools("run", "own").returncode == 0
    assert Path("got").read_text().strip() == repr(SPELLINGS[:7])


def nested(first, level):
    lines = [f"x-0: &a0 {first}"]
    lines += [f"x-{n}: &a{n} " + level.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 12)]
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param(nested("[a]", "[{}]"), "add more than 250,000 values", id="lists"),
        pytest.param(nested("{a: 1}", "{{<<: [{}]}}"), "add more than 250,000 values", id="merges"),
        pytest.param(f"x-0: &a {'a' * 50_000}\nx-1: [{'*a, ' * 600}]", "add more than 250,000 values", id="text"),
        pytest.param("x-0: &a [*a]", "inside itself", id="itself"),
        pytest.param("x-0: &a {<<: *a}", "inside itself", id="merged into itself"),
        pytest.param("x-0: " + "[" * 150 + "]" * 150, "more than 100 deep", id="deep"),
        pytest.param("x-0:\n" + "- " * 3000 + "a", "more than 100 deep", id="deeper than Python"),
    ],
)
def test_a_file_that_expands_too_far_is_refused(write, text, message):
    write("params/plan.yml", f"{text}\nwarehouse: w.duckdb\ntables: {{a: {{from: a.csv}}}}")
    with pytest.raises(dw.ConfigError, match=rf"params/plan.yml, line \d+: .*{re.escape(message)}"):
        dw.read_plan()
    write("params/connections.yml", text)
    with pytest.raises(dw.ConfigError, match=re.escape(message)):
        dw.connect("wh")


def test_many_tables_may_share_an_anchor(write):
    entries = "".join(f"t{number}: {{<<: *usual}}\n" for number in range(300))
    found = read_yaml(write("a.yml", f"usual: &usual {{key: [a, b, c], missing: delete}}\n{entries}"))
    assert found["t299"] == {"key": ["a", "b", "c"], "missing": "delete"}
