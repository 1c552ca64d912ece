"""The manual's examples run, its links lead somewhere, and its reference is complete and true."""

import doctest
import inspect
import re
import shlex
import typing

import pytest

import dwtools as dw
from dwtools.cli import commands
from dwtools.kinds import KINDS
from dwtools.ledger.schema import BY_NAME
from tests.support.helpers import ROOT, dwtools

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = (ROOT / "docs/api.md").read_text()
BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[] if page.name == "README.md" else pytest.mark.thorough)
        for page in PAGES
        if "```pycon" in page.read_text()
    ],
)
def test_examples(page, write):
    """A block with a title is a file, `pycon` is Python with its output, and `console` is a command with its output."""
    names, runner = {}, doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for language, title, text in BLOCK.findall(page.read_text()):
        if title:
            write(title, text)
        elif language == "pycon":
            examples = doctest.DocTestParser().get_doctest(text, names, page.name, None, 0)
            assert runner.run(examples, clear_globs=False).failed == 0
            names = examples.globs
        elif language == "console":
            command, output = text.split("\n", 1)
            assert output in dwtools(*shlex.split(command)[2:]).stdout


def test_links():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings], (page, anchor)


def test_every_option_is_in_the_manual():
    rows = "".join(re.findall(r"^\| (`.*?) \|", "".join(page.read_text() for page in PAGES), re.MULTILINE))
    assert {name for kind in KINDS.values() for name in kind.options.model_fields if f"`{name}`" not in rows} == set()


def test_the_readme_lists_every_page():
    listed = re.findall(r"\]\(docs/([\w-]+\.md)", PAGES[0].read_text().split("## Manual")[1])
    assert set(listed) == {page.name for page in PAGES[1:]}


def test_the_reference_has_every_public_name_with_its_real_arguments_and_result():
    rows = re.findall(r"^\| \[?`dw\.(\w+)(?:\((.*?)\))?`.*\|(.*)\|$", REFERENCE, re.MULTILINE)
    assert sorted(name for name, _, _ in rows) == sorted(dw.__all__)
    for name, call, gives in rows:
        public = result = getattr(dw, name)
        if call or inspect.isfunction(public):
            signature, shown = inspect.signature(public, eval_str=True), re.findall(r"(\w+)(=?)", call)
            bound = signature.bind(*(n for n, named in shown if not named), **{n: n for n, named in shown if named})
            assert list(bound.arguments) == list(bound.arguments.values()), name
            result = signature.return_annotation
        for attribute in re.findall(r"`\.(\w+)", gives):
            kinds = typing.get_args(result) or [result]
            assert any(attribute in [*dir(k), *getattr(k, "__dataclass_fields__", ())] for k in kinds), (
                name,
                attribute,
            )


def test_the_reference_has_every_command_with_its_options():
    def leaves(command, words):
        for name, below in getattr(command, "commands", {}).items():
            yield from leaves(below, f"{words} {name}")
        if not hasattr(command, "commands"):
            yield words, {option for each in command.params for option in each.opts if option.startswith("--")}

    rows = re.findall(r"^\| \[`(dwtools(?: [a-z-]+)+).*\|(.*)\|$", REFERENCE, re.MULTILINE)
    assert {words: set(re.findall(r"--[\w-]+", options)) for words, options in rows} == dict(
        leaves(commands, "dwtools")
    )


def test_every_table_of_the_ledger_is_described():
    page = (ROOT / "docs/ledger.md").read_text()
    assert [name for name in BY_NAME if f"| `{name}` |" not in page] == []
