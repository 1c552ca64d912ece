"""The manual's examples run, and its links lead somewhere."""

import doctest
import re
import shlex

import pytest
from conftest import ROOT, dwtools

from dwtools.kinds import KINDS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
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
