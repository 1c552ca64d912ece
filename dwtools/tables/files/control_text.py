"""What a control file or a trailer says, in whatever words its sender has for it."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import dropwhile, takewhile
from pathlib import Path
from typing import Any

from dwtools.core.encodings import detect_encoding
from dwtools.core.errors import DataError

_LONGEST = 2**20  # bytes
PLACES = 6  # to which totals are compared
HASHES = {32: "md5", 40: "sha1", 64: "sha256", 128: "sha512"}  # by their hex digits
DIGEST = re.compile(r"(?i)(?<![\w-])([0-9a-f]{32}|[0-9a-f]{40}|[0-9a-f]{64}|[0-9a-f]{128})(?![\w-])")
DIGEST_SUFFIXES = tuple(f".{name}" for name in HASHES.values())
_WHOLE = r"(\d{1,3}(?:[.,]\d{3})+|\d+)(?!\w|[.:/-]\d)"
_LABELLED = re.compile(rf"([A-Za-z][A-Za-z_ -]{{0,40}})[\"']?[ \t]*[=:|,> \t][ \t\"']*{_WHOLE}")
_BEFORE_LABEL = re.compile(rf"(?i)(?<![\w.:/-]){_WHOLE} (?:records|rows|lines)\b")
_OF_ROWS = re.compile(r"(?i)rec(ord)?s?(?![a-z])|record|row|line|(?<!ac)count(?!r|y)|cnt")
_OF_OTHERS = re.compile(
    r"(?i)col|field|header|trailer|err|reject|skip|fail|byte|char|len|size|file.?c|batch.?(c|id|n)|dup"
)
NO_TOTAL = re.compile(r"(?i)(version|size|time|date|elapsed|duration|format)\w*\W{1,5}[\d.]+")
_FILE_NAME = re.compile(r"(?i)[^\t\r\n|,;=:\"'*/\\<>]{1,255}?\.[a-z]\w{1,7}(?![\w.])")
ORACLE_LOADER = re.compile(r"(?is)\bload\s+data\b.*\binto\s+table\b")  # whose .ctl files state nothing
AMOUNT = re.compile(r"[-+(]?[$€£]?(\d+[.,]\d\d|\d{1,3}(,\d{3})+\.\d\d|\d{1,3}(\.\d{3})+,\d\d)[-)]?")
NUMBER = re.compile(r"[-+(]?[$€£]?\d[\d.,]*[-)]?")
_DAY = re.compile(r"(19|20)\d\d[01]\d[0-3]\d(\d{4,6})?")


def files_in(manifest: Path) -> list[list[str]]:
    """Return, for each file that a manifest lists, what its name may be. Words before it may be part of it or not."""
    listed = (name.split(" ") for name in _FILE_NAME.findall(text_of(manifest)))
    return [[" ".join(words[i:]) for i in range(len(words)) if words[i]] for words in listed]


def text_of(control: Path) -> str:
    if control.stat().st_size > _LONGEST:
        raise DataError(f"{control.name} is too large for a control file. If it is none, set control=False.")
    with control.open("rb") as file:
        encoding = detect_encoding(file).encoding
        return file.read().decode(encoding, "replace").removeprefix("\ufeff")


def part_about(copies: Sequence[Path], text: str, manifest: str) -> str:
    """Return the part of a manifest that is about one file."""
    names = "|".join(re.escape(copy.name) for copy in copies)
    own = re.compile(rf"(?i)(?<![\w.-])({names})(?![\w.])")
    if not own.search(text) and _FILE_NAME.search(text):
        raise DataError(f"{manifest} does not list {copies[0].name}. Fetch both again.")
    if len(set(_FILE_NAME.findall(text))) > 1:
        text = _object_about(own, text) or _lines_about(own, text)
    return own.sub("", text)


def _object_about(own: re.Pattern[str], text: str) -> str | None:
    """Return the JSON object that has a file's name as a value, or that stands under that name."""
    found = []

    def look(fields: dict[str, Any]) -> dict[str, Any]:
        if any(isinstance(value, str) and own.search(value) for value in fields.values()):
            found.append(fields)
        found.extend(value for name, value in fields.items() if own.search(name))
        return fields

    with suppress(ValueError, RecursionError):
        json.loads(text, object_hook=look, parse_float=str)
    return json.dumps(found[0]) if found else None


def _lines_about(own: re.Pattern[str], text: str) -> str:
    """Return a file's own paragraph, or else the lines or XML elements from its name up to the next file's."""
    paragraph = next(filter(own.search, re.split(r"\n\s*\n", text)))
    if len(_FILE_NAME.findall(paragraph)) == 1 and re.search(r"\d", own.sub("", paragraph)):
        return paragraph
    lines = re.split(r"[\r\n]|(?=<\w)", text)
    first, *rest = dropwhile(lambda line: not own.search(line), lines)
    return "\n".join([first, *takewhile(lambda line: not _FILE_NAME.search(line), rest)])


def words_in(text: str) -> list[str]:
    """Return the cells and words of a text. A comma separates them unless it is part of an amount."""
    words = [word.strip(",") for word in re.split(r"[\s|;=\"'<>~^]+|:(?!\d\d\b)|(?<!\d):", text)]
    return [part for word in words for part in ([word] if AMOUNT.fullmatch(word) else word.split(","))]


def counts_in(text: str) -> list[int]:
    """Return the numbers that are labelled as counts of rows, or else all that may be one."""
    labelled = _LABELLED.findall(re.sub(r"(?i)[ _(-]+(excl|incl|with|no)[a-z]*[ _-]header\w*\)?", "", text))
    numbers = [number for label, number in labelled if _OF_ROWS.search(label) and not _OF_OTHERS.search(label)]
    numbers += _BEFORE_LABEL.findall(text)
    if not numbers:
        rest = _LABELLED.sub(lambda found: "" if _OF_OTHERS.search(found[1]) else found[0], NO_TOTAL.sub("", text))
        words = [*words_in(rest), *re.split(r"[\s|;=:\"]+", rest)]
        numbers = [word for word in words if re.fullmatch(_WHOLE, word) and not _DAY.fullmatch(word)]
    return [int(re.sub("[.,]", "", number)) for number in numbers if len(number) < 19]


def _marks_of(text: str) -> str:
    """Return the decimal marks that a number may have. One that is not followed by three digits is one for sure."""
    sure = re.search(r"([.,])(\d{1,2}|\d{4,})\D*$", text)
    return sure[1] if sure else ".,"


def readings(word: str) -> set[Decimal]:
    sign = -1 if re.search("[-(]", word) else 1
    found = set()
    for mark in _marks_of(word):
        with suppress(ArithmeticError):
            found.add(round(sign * Decimal(re.sub(f"[^0-9{mark}]", "", word).replace(mark, ".")), PLACES))
    return found
