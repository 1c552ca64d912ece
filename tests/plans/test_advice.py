"""Advice works when it is pasted into the place that it is for."""

import html
import re
import shlex
from pathlib import Path

import pytest

import dwtools as dw
from dwtools.config.yaml_file import read_yaml
from dwtools.mail.messages import about_run
from dwtools.plans.advice import in_command, in_parameters, in_plan, respelled
from tests.support.helpers import dwtools

MANY = "id,v\n" + "".join(f"{number},1\n" for number in range(200))


def advice_in(text):
    return re.findall(r"`(.+?)`", html.unescape(text))


def night():
    run = dw.start_run()
    run.load()
    return run.finish()


@pytest.mark.parametrize(
    ("options", "first", "second", "advice", "rows"),
    [
        ("key: id", "id,copay\n1,5\n", "id,copay\n1,5\n2,waived\n", "types: {copay: text}", 2),
        ("key: id", MANY, "id,v\n1,1\n", "missing: delete", None),
        ("key: id, missing: delete", MANY, "id,v\n1,1\n", "max_delete: 1.0", 1),
        ("key: id", None, "id,day\n1,01/02/2024\n", "date_order: dmy", 1),
        ("key: id", "id,v,fax\n1,1,f\n", "id,v\n1,1\n", "gone: fax", 1),
        ("key: id", "id,amount\n1,5\n", "id,usd\n1,7\n", "rename: {NEW NAME: amount}", 1),
    ],
    ids=["types", "missing", "max_delete", "date_order", "gone", "rename"],
)
@pytest.mark.thorough
def test_advice_is_pasted_into_the_plan(duck, write, options, first, second, advice, rows):
    def plan(*more):
        entry = ", ".join(["from: t.csv", options, *more])
        write("params/plan.yml", f"warehouse: {duck.url.database}\ntables:\n  t: {{{entry}}}")

    plan()
    if first:
        write("t.csv", first)
        assert night().ok
    write("t.csv", second if rows else MANY.removesuffix("199,1\n"))
    summary = night()
    assert not summary.ok
    for text in (summary._repr_html_(), about_run(summary, Path("page.html")).text):
        assert advice in advice_in(text)
    plan(advice.replace("NEW NAME", "usd"))
    assert night().ok
    assert len(duck.read("t")) == (rows or 199)


def test_a_held_rows_stored_reason_and_a_calls_advice_are_python(duck, write):
    write("params/plan.yml", f"warehouse: {duck.url.database}\ntables: {{t: {{from: t.csv, key: id}}}}")
    write("t.csv", "id,copay\n1,5\n")
    dw.plan_table("t").load()
    write("t.csv", "id,copay\n1,5\n2,waived\n")
    assert "`types: {copay: text}`" in dw.plan_table("t").load().first_held[0].reason
    assert "types={'copay': 'text'}" in duck.value("SELECT reason FROM dw_suspended")
    assert "types={'copay': 'text'}" in dw.load("t.csv", duck.table("t"), key="id").first_held[0].reason


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("decimal", ","),
        ("decimal", "."),
        ("quote", ""),
        ("header", False),
        ("footer", 0),
        ("error_cells", "null"),
        ("positions", {"code": [1, 7], "text": [9, None]}),
        ("types", {"007": "text", "a, b": "text", "it's {x}: #1": "date", "true": "text", "größe": "text"}),
    ],
)
def test_any_value_reads_back_in_both_styles_of_yaml(write, name, value):
    (advice,) = advice_in(respelled(f"Set {name}={value!r}.", in_plan))
    for text in (advice, f"{{{advice}}}"):
        assert read_yaml(write("a.yml", text)) == {name: value}


def test_each_place_has_its_syntax():
    message = "Set date_order='dmy' or adopt=True. It needs key=, and has WHERE site='a'."
    declared = ["file_options", "adopt"]
    for syntax, expected in [
        (in_plan, ["date_order: dmy", "-p adopt true"]),
        (in_parameters(declared, is_file=True), ["file_options: {date_order: dmy}", "-p adopt true"]),
        (in_parameters(declared, is_file=False), ["""-p file_options '{"date_order": "dmy"}'""", "-p adopt true"]),
    ]:
        assert advice_in(respelled(message, syntax)) == expected
        assert respelled(message, syntax).endswith("It needs key=, and has WHERE site='a'.")
    assert respelled("Set date_order='dmy'.", in_command) == "Set `-o date_order dmy`."


def test_a_refused_plan_is_advised_in_its_own_syntax(write):
    write("params/plan.yml", "warehouse: w.duckdb\ntables: {a: {from: a.csv, capture: audit}}")
    with pytest.raises(dw.ConfigError, match="`capture: audit` follows"):
        dw.read_plan()


@pytest.mark.thorough
@pytest.mark.closes_files
def test_advice_is_pasted_into_a_command_line(duck, write):
    write("t.csv", "id,day\n1,01/02/2024\n")
    for command in (["profile", "t.csv"], ["load", "t", "-p", "source", "t.csv", "-p", "warehouse", duck.url.database]):
        refused = dwtools(*command)
        assert refused.returncode == 2
        assert dwtools(*command, *shlex.split(advice_in(refused.stderr)[-1])).returncode == 0
    assert str(duck.read("t")[0][1]) == "2024-01-02"


def test_advice_for_one_load_is_no_field_of_the_plan():
    assert respelled("Then load once with gone='city'.", in_plan) == "Then load once with `-p gone city`."
