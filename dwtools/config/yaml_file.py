"""Reading a YAML file. Errors cite a line but never quote it, since it may hold a password."""

import io
import re
from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from dwtools.config.aliases import MOST_DEPTH, ExpansionError, check_expansion
from dwtools.config.project import shown
from dwtools.config.scalars import TRUTHS, spelled
from dwtools.core.encodings import detect_encoding
from dwtools.core.errors import ConfigError

Keys = tuple[str | int, ...]  # the way to a value, through names and positions
_Pairs = dict[str, tuple[Node, Node]]  # the nodes of each name and its value, by that name

_TAG = "tag:yaml.org,2002:"
_INTEGER = re.compile(r"0|-?[1-9]\d*")  # 007, +44 and 12E4 may be codes, and an option that wants a number reads text
_FRACTION = re.compile(r"-?(0|[1-9]\d*)?\.\d+([eE][-+]\d\d?)?")
# YAML takes these characters, which web pages and word processors put in, as part of a name or a value.
_STARTS_CURLY = re.compile("[“„”‘‚’]")
_HARD_SPACE_IN_LAYOUT = re.compile(r"(?m)^ *(- +)*(-|\w+:)?\xa0")  # in an indent, or after a dash or a name's colon

_CURLY_QUOTES = "it has curly quotes, which YAML does not read as quotes. Put straight quotes (') around the text"
_HARD_SPACE = "it has a non-breaking or other special space. Type a plain space, or quote text that is to hold it"
_TAB = "it has a tab. Indent and separate with spaces, and quote text that is to hold a tab"
_BACKSLASH = "between double quotes, a backslash starts an escape. Use single quotes, or / in a path"
_EQUALS = "write an option as name: value, with a colon and a space in place of ="  # messages spell it as Python does


class Parsed(NamedTuple):
    content: dict[str, Any]
    lines: dict[Keys, int]


class _RefusedError(Exception):
    """What is wrong at a node, or on a line that is counted from 0."""

    def __init__(self, at: Node | int, why: str) -> None:
        self.line = (at if isinstance(at, int) else at.start_mark.line) + 1
        self.why = why


def read_yaml(path: Path) -> dict[str, Any]:
    """Return a file of names and values. Names are text as written, and numbers and dates keep their spelling."""
    return deepcopy(parsed(path).content)


def parsed(path: Path) -> Parsed:
    """Return a file's content, which the caller must not change, and the line of each value."""
    try:
        return _parse(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"{path.name} cannot be read in {path.parent}: {error.strerror}.") from None
    except _RefusedError as error:
        refusal = ConfigError(f"{shown(path)}, line {error.line}: {error.why}.")
        refusal.cites_line = True
        raise refusal from None


def decoded(content: bytes, errors: str = "strict") -> str:
    """Return a file's text, without a byte order mark and with a line feed at the end of each line."""
    file = io.BytesIO(content)
    encoding, likelier = detect_encoding(file)
    if likelier and errors == "strict":
        encoding = "utf-8"  # which fails on the line to name
    try:
        return io.TextIOWrapper(file, encoding, errors).read().removeprefix("\ufeff")
    except UnicodeError as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0))
        raise _RefusedError(line, "this is not text in a known encoding. Save the file as UTF-8") from None


@lru_cache(maxsize=32)
def _parse(content: bytes) -> Parsed:
    text = decoded(content)
    if hard_space := _HARD_SPACE_IN_LAYOUT.search(text):
        raise _RefusedError(text.count("\n", 0, hard_space.start()), _HARD_SPACE)
    document = _only_document(text)
    if document is None:
        return Parsed({}, {(): 1})
    lines: dict[Keys, int] = {(): document.start_mark.line + 1}
    return Parsed(_value(document, (), lines), lines)


def _only_document(text: str) -> MappingNode | None:
    """Return the tree of a file's one document, or None if the file is empty."""
    reader = YAML(typ="safe", pure=True)
    reader.composer.warn_double_anchors = False
    try:
        documents = [node for node in reader.compose_all(text) if node.tag != _TAG + "null"]
        for document in documents:
            check_expansion(document)
    except ExpansionError as error:
        raise _RefusedError(error.node, error.why) from None
    except RecursionError:
        raise _RefusedError(0, f"values are nested more than {MOST_DEPTH} deep. Nest fewer") from None
    except YAMLError as error:
        raise _explained(error, text) from None
    if not documents:
        return None
    if len(documents) > 1:
        raise _RefusedError(documents[1], "a second document starts here. Take out the --- above it")
    if not isinstance(documents[0], MappingNode):
        raise _RefusedError(documents[0], "the file must hold lines of the form 'name: value'")
    return documents[0]


def _explained(error: YAMLError, text: str) -> _RefusedError:
    """Return the library's error in words that name its likely cause, and that quote nothing."""
    problem = str(getattr(error, "problem", ""))
    context = str(getattr(error, "context", ""))
    if not (mark := getattr(error, "problem_mark", None)):
        line = text.count("\n", 0, getattr(error, "position", 0))
        return _RefusedError(line, "it holds a control character. Take that out, and save the file as UTF-8")
    if repr("\t") in problem:
        return _RefusedError(mark.line, _TAB)
    if "escape" in problem:
        return _RefusedError(mark.line, _BACKSLASH)
    if "alias" in problem:
        return _RefusedError(mark.line, "no anchor (&) above has this name. If it is text that starts with *, quote it")
    if re.search("flow (mapping|sequence)|quoted scalar|simple key", context):
        mark = getattr(error, "context_mark", mark)
    written = text.split("\n")[mark.line]
    if re.search(r"(^|[{,])\s*\w+ ?=", written):
        return _RefusedError(mark.line, _EQUALS)
    if re.search("[“„”‘‚]", written):  # but not the one that is also an apostrophe
        return _RefusedError(mark.line, _CURLY_QUOTES)
    if "\xa0" in written:
        return _RefusedError(mark.line, _HARD_SPACE)
    return _RefusedError(
        mark.line,
        "this is not valid YAML. Check its indent, put a space after a name's colon, close its brackets and quotes, "
        "and quote a value that holds ': ' or brackets, or starts with punctuation",
    )


def _value(node: Node, keys: Keys, lines: dict[Keys, int]) -> Any:
    """Return the value of the node at `keys`, and add the line of each of its parts to `lines`."""
    if not str(node.tag).startswith(_TAG):
        raise _RefusedError(node, "a value that starts with ! is a tag, and there is none. If it is text, quote it")
    if isinstance(node, ScalarNode):
        return _scalar(node, is_in_list=isinstance(keys[-1], int))
    if isinstance(node, SequenceNode):
        items = []
        for position, item in enumerate(node.value):
            lines[(*keys, position)] = item.start_mark.line + 1
            items.append(_value(item, (*keys, position), lines))
        return items
    values = {}
    for name, (key, value) in _pairs(node).items():
        lines[(*keys, name)] = key.start_mark.line + 1
        values[name] = _value(value, (*keys, name), lines)
    return values


def _pairs(node: Node) -> _Pairs:
    """Return a mapping's pairs, with those that `<<` merges in."""
    own: _Pairs = {}
    merged: _Pairs = {}
    for key, value in node.value:
        for part in (key, value):
            if isinstance(part, ScalarNode):
                _refuse_misread(part)  # now, since the next name may be the rest of a value in curly quotes
        if key.tag == _TAG + "merge":
            merged |= {name: pair for name, pair in _merged_pairs(key, value).items() if name not in merged}
            continue
        if not isinstance(key, ScalarNode):
            raise _RefusedError(key, "a name is in brackets. Quote it")
        if getattr(node, "flow_style", False) and not value.value:
            _refuse_name_without_value(key, value)
        if key.value in own:
            first, _ = own[key.value]
            raise _RefusedError(key, f"this name appears twice, first on line {first.start_mark.line + 1}")
        own[key.value] = (key, value)
    return merged | own


def _merged_pairs(key: Node, value: Node) -> _Pairs:
    """Return the pairs that `<<` brings in from one mapping or several. The first to have a name wins."""
    merged: _Pairs = {}
    for other in value.value if isinstance(value, SequenceNode) else [value]:
        if not isinstance(other, MappingNode):
            raise _RefusedError(key, "<< takes the anchor of other names and values, as in <<: *usual")
        merged |= {name: pair for name, pair in _pairs(other).items() if name not in merged}
    return merged


def _refuse_name_without_value(key: ScalarNode, value: Node) -> None:
    """Refuse a name between braces that YAML gives a null, since it is likely a piece of something else."""
    if re.match(r"\w+ ?=", key.value):
        raise _RefusedError(key, _EQUALS)
    if value.tag == _TAG + "null":
        raise _RefusedError(
            key,
            "between braces, a comma ends a value, and one name is left without any. Write a list as [a, b], "
            "quote text that holds a comma, and put a space and a value after each colon",
        )


def _refuse_misread(node: ScalarNode) -> None:
    """Refuse a name or a value that YAML reads without complaint, but not as its writer sees it."""
    text = node.value
    if node.style == '"' and re.search("[\a\b\f\v]", text):
        raise _RefusedError(node, _BACKSLASH)
    if node.style:  # it is quoted, or a block of text
        return
    if _STARTS_CURLY.match(text):
        raise _RefusedError(node, _CURLY_QUOTES)
    if "\xa0" in text or text != text.strip():
        raise _RefusedError(node, _HARD_SPACE)


def _scalar(node: ScalarNode, is_in_list: bool) -> Any:
    """Return a single value. It is a number only if that loses nothing of how it was written."""
    kind = str(node.tag).removeprefix(_TAG)
    _refuse_misread(node)
    text = node.value
    if kind == "null":
        return None
    if kind == "bool":
        return TRUTHS.get(text.lower(), text)
    if kind == "int" and _INTEGER.fullmatch(text):
        return int(text)
    if kind == "float" and _FRACTION.fullmatch(text):
        return float(text) if str(float(text)) == text else spelled(text)
    is_list = not is_in_list and "," in text and not node.style
    return spelled(text) if is_list or kind == "timestamp" else text
