"""Control files and trailers: what a sender states of a file, and checking that against what was read."""

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from pathlib import Path

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core import types
from dwtools.core.encodings import detect_encoding
from dwtools.core.errors import ConfigError, DataError
from dwtools.core.names import plural, resolve
from dwtools.dialects import try_cast
from dwtools.tables.conversion.text import contains
from dwtools.tables.files.options import FileOptions
from dwtools.tables.staged import Staged

_SUFFIXES = (".control.json", ".ctl", ".cnt", ".md5", ".sha256")
_LONGEST = 2**20  # bytes
_HASHES = {32: "md5", 40: "sha1", 64: "sha256", 128: "sha512"}  # by their hex digits
_DIGEST = re.compile(r"(?i)(?<![\w-])([0-9a-f]{32}|[0-9a-f]{40}|[0-9a-f]{64}|[0-9a-f]{128})(?![\w-])")
_DIGEST_SUFFIXES = tuple(f".{name}" for name in _HASHES.values())
_WHOLE = r"(\d{1,3}(?:[.,]\d{3})+|\d+)(?!\w|[.:/-]\d)"
_LABELLED = re.compile(rf"([A-Za-z][A-Za-z_ -]{{0,40}})[\"']?[ \t]*[=:|,> \t][ \t\"']*{_WHOLE}")
_BEFORE_LABEL = re.compile(rf"(?i)(?<![\w.:/-]){_WHOLE} (?:records|rows|lines)\b")
_OF_ROWS = re.compile(r"(?i)rec(ord)?s?(?![a-z])|record|row|line|(?<!ac)count(?!r|y)|cnt")
_OF_OTHERS = re.compile(r"(?i)col|field|header|trailer|err|reject|skip|fail|byte|char|len|size|file.?c|batch|dup")
_NO_TOTAL = re.compile(r"(?i)(version|size|time|date|elapsed|duration|format)\w*\W{1,5}[\d.]+")
_FILE_NAME = re.compile(r"(?i)[^\s|,;=:\"'*/\\<>]+\.[a-z]\w{1,7}\b")
_ORACLE_LOADER = re.compile(r"(?is)\bload\s+data\b.*\binto\s+table\b")  # whose .ctl files state nothing
_AMOUNT = re.compile(r"[-+(]?[$€£]?(\d+[.,]\d\d|\d{1,3}(,\d{3})+\.\d\d|\d{1,3}(\.\d{3})+,\d\d)[-)]?")
_NUMBER = re.compile(r"[-+(]?[$€£]?\d[\d.,]*[-)]?")
_DAY = re.compile(r"(19|20)\d\d[01]\d[0-3]\d(\d{4,6})?")
_PLACES = 6  # to which totals are compared


def is_control(name: str, options: FileOptions) -> bool:
    """Return whether a name is that of a control file, and so of no data."""
    own = options.control.lower() if isinstance(options.control, str) else "/"
    return name.lower().endswith(_SUFFIXES) or name.lower() == own or (own[0] == "." and name.lower().endswith(own))


def manifest_of(options: FileOptions) -> str | None:
    """Return the name of the control file, if one is for several files."""
    return options.control if isinstance(options.control, str) and not options.control.startswith(".") else None


def files_in(manifest: Path) -> list[str]:
    return _FILE_NAME.findall(_text_of(manifest))


def control_names(name: str, options: FileOptions) -> list[str]:
    """Return the names that a file's control files may have: claims.csv.ctl and claims.ctl for claims.csv."""
    if options.control is False:
        return []
    if manifest := manifest_of(options):
        return [manifest]
    suffixes = [options.control] if isinstance(options.control, str) else _SUFFIXES
    stems = [name]
    while re.search(r"(?i).\.[a-z]\w{1,7}$", stems[-1]):
        stems.append(stems[-1].rpartition(".")[0])
    names = [stem + suffix for stem in stems for suffix in suffixes if stem == name or suffix != _SUFFIXES[0]]
    capitals = [stem + suffix.upper() for stem in stems for suffix in suffixes if suffix != _SUFFIXES[0]]
    return [*names, *capitals]


def check_stated(staged: Staged, controls: Sequence[Path], copies: Sequence[Path], options: FileOptions) -> None:
    """Refuse a file that is not as its control files and its trailer state. `copies` are its forms, packed or not."""
    if options.control and not controls:
        name = options.control if isinstance(options.control, str) else "such as " + staged.label + ".ctl"
        raise DataError(f"{staged.label} has no control file {name} beside it. Run again when that has come.")
    stated = {"its trailer": _words(staged.trailer)} if staged.trailer and options.control is not False else {}
    for control in controls:
        text = _text_of(control)
        if manifest_of(options):
            text = _part_about(copies, text, control.name)
        has_digest = _check_digests(staged.label, control.name, text, copies)
        if control.name.lower().endswith(_DIGEST_SUFFIXES) and has_digest:
            continue
        if control.name.endswith(_SUFFIXES[0]) and has_digest:  # ours, whose digest says it all
            stated |= {control.name: _words(text)} if options.control_totals else {}
            continue
        counts = [] if _ORACLE_LOADER.search(text) else _counts_in(text)
        _check_count(staged, control.name, counts, options)
        stated[control.name] = [] if _ORACLE_LOADER.search(text) else _words(_NO_TOTAL.sub("", text))
        is_only_a_signal = not text.strip() and not control.name.lower().endswith(_SUFFIXES)
        has_amount = any(map(_AMOUNT.fullmatch, stated[control.name]))
        if options.control and not (has_digest or counts or has_amount or is_only_a_signal):
            raise DataError(f"{control.name} states no count, total or checksum of {staged.label}. Fetch it again.")
    _check_totals(staged, stated, options)


def _text_of(control: Path) -> str:
    if control.stat().st_size > _LONGEST:
        raise DataError(f"{control.name} is too large for a control file. If it is none, set control=False.")
    with control.open("rb") as file:
        encoding = detect_encoding(file).encoding
        return file.read().decode(encoding, "replace").removeprefix("\ufeff")


def _part_about(copies: Sequence[Path], text: str, manifest: str) -> str:
    """Return a manifest's JSON object for a file, or else its lines from that file's name up to the next file's."""
    names = {copy.name.lower() for copy in copies}
    own = re.compile(rf"(?i)(?<![\w.-])({'|'.join(map(re.escape, names))})(?![\w.])")
    suffixes = tuple(copy.suffix.lower() for copy in copies)
    if objects := [found for found in re.findall(r"\{[^{}]*\}", text) if own.search(found)]:
        return own.sub("", objects[0])
    lines = text.splitlines()
    named = [i for i, line in enumerate(lines) if any(n.lower().endswith(suffixes) for n in _FILE_NAME.findall(line))]
    start = next((i for i, line in enumerate(lines) if own.search(line)), None)
    if start is None and named:
        raise DataError(f"{manifest} does not list {copies[0].name}. Fetch both again.")
    if start is None or len(named) < 2:
        return own.sub("", text)
    return own.sub("", "\n".join(lines[start : next((i for i in named if i > start), None)]))


def _words(text: str) -> list[str]:
    """Return the cells and words of a text. A comma separates them unless it is part of an amount."""
    words = [word.strip(",") for word in re.split(r"[\s|;=\"'<>~^]+|:(?!\d\d\b)|(?<!\d):", text)]
    return [part for word in words for part in ([word] if _AMOUNT.fullmatch(word) else word.split(","))]


def _check_digests(label: str, control: str, text: str, copies: Sequence[Path]) -> bool:
    """Refuse a file that has another checksum than is stated. Return whether one is."""
    digests = {digest.lower() for digest in _DIGEST.findall(text)}
    is_named = re.search(r"(?i)md5|sha-?\d|checksum|digest|hash\W{1,5}[0-9a-f]{32}", f"{control} {text}")
    if not digests or not is_named:
        return False
    for algorithm in {_HASHES[len(digest)] for digest in digests}:
        for copy in copies:
            with copy.open("rb") as file:
                if hashlib.file_digest(file, algorithm).hexdigest() in digests:
                    return True
    raise DataError(
        f"{label} has another checksum than {control} states. Fetch both again. If it was edited on purpose, remove "
        "the control file or set control=False.",
        option="control",
    )


def _counts_in(text: str) -> list[int]:
    """Return the numbers that are labelled as counts of rows, or else all that may be one."""
    labelled = _LABELLED.findall(text)
    numbers = [number for label, number in labelled if _OF_ROWS.search(label) and not _OF_OTHERS.search(label)]
    numbers += _BEFORE_LABEL.findall(text)
    if not numbers:
        rest = _LABELLED.sub(lambda found: "" if _OF_OTHERS.search(found[1]) else found[0], _NO_TOTAL.sub("", text))
        words = [*_words(rest), *re.split(r"[\s|;=:\"]+", rest)]
        numbers = [word for word in words if re.fullmatch(_WHOLE, word) and not _DAY.fullmatch(word)]
    return [int(re.sub("[.,]", "", number)) for number in numbers if len(number) < 19]


def _check_count(staged: Staged, control: str, counts: Sequence[int], options: FileOptions) -> None:
    rows = staged.workspace.count(staged.raw.table) if counts else 0
    if counts and rows + options.counts_header not in counts:
        raise DataError(
            f"{staged.label} has {plural(rows, 'row')}, and {control} states another number. Fetch both again. If its "
            "sender always counts the header too, set counts_header=True. If it states no count, set control=False.",
            option=("counts_header", "control"),
        )


def _check_totals(staged: Staged, stated: dict[str, list[str]], options: FileOptions) -> None:
    """Each column of `control_totals` must add up to a stated number. Without it, each amount must be a column's."""
    if options.control_totals is None:
        amounts = [(where, word) for where, words in stated.items() for word in words if _AMOUNT.fullmatch(word)]
        sums = set().union(*_sums(staged, staged.names)) if amounts else set()
        for where, word in amounts:
            if not sums & _readings(word) and Decimal(0) not in _readings(word):
                raise DataError(
                    f"No column of {staged.label} adds up to an amount that {where} states. Fetch it again. If that is "
                    "no column's total, list the columns that have one in control_totals=, or set control_totals=[].",
                    option="control_totals",
                )
        return
    names = [resolve(name, staged.names, "control_totals", staged.label) for name in options.control_totals]
    if names and not stated:
        raise ConfigError(
            f"{staged.label} has no trailer and no control file to state the total of {names[0]!r}. It may have been "
            "cut short. If its last row is its trailer, set footer=1.",
            option=("control_totals", "footer"),
        )
    words = [word for words in stated.values() for word in words if _NUMBER.fullmatch(word)]
    numbers = set().union(*map(_readings, words))
    implied = {Decimal(word) / 100 for word in words if re.fullmatch(r"[-+]?\d{3,}", word)}
    for name, sums in zip(names, _sums(staged, names), strict=True):
        if not sums & (numbers | implied):
            raise DataError(
                f"The column {name!r} of {staged.label} does not add up to what {' or '.join(stated)} states. "
                "Fetch it again.",
                option="control_totals",
            )


def _marks_of(text: str) -> str:
    """Return the decimal marks that a number may have. One that is not followed by three digits is one for sure."""
    sure = re.search(r"([.,])(\d{1,2}|\d{4,})\D*$", text)
    return sure[1] if sure else ".,"


def _readings(word: str) -> set[Decimal]:
    sign = -1 if re.search("[-(]", word) else 1
    found = set()
    for mark in _marks_of(word):
        with suppress(ArithmeticError):
            found.add(round(sign * Decimal(re.sub(f"[^0-9{mark}]", "", word).replace(mark, ".")), _PLACES))
    return found


def _sums(staged: Staged, names: Sequence[str]) -> list[set[Decimal]]:
    """Return each column's exact total, with a point and with a comma as its decimal mark."""
    totals = []
    for name in names:
        text = staged.text(staged.names.index(name))
        sign = sa.case((contains(text, "[-(−]"), -1), else_=1)
        for mark, other in (".,", ",."):
            digits = func.replace(func.regexp_replace(text, f"[^0-9{mark}]", "", "g"), mark, ".")
            is_other = contains(text, rf"\pL|\{other}(\d{{1,2}}|\d{{4,}})\D*$")
            totals.append(func.sum(sa.case((~is_other, sign * try_cast(digits, types.decimal(27, 9))))))
    (row,) = staged.workspace.fetch(sa.select(*totals).select_from(staged.raw.table)) if totals else [()]
    found = [round(Decimal(total or 0), _PLACES) if abs(total or 0) < 10**21 else Decimal("NaN") for total in row]
    return [{point, comma} - {Decimal(0)} or {Decimal(0)} for point, comma in zip(found[::2], found[1::2], strict=True)]
