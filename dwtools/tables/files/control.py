"""Control files and trailers: what a sender states of a file, and checking that against what was read."""

import hashlib
import re
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core import types
from dwtools.core.errors import ConfigError, DataError
from dwtools.core.names import plural, resolve
from dwtools.dialects import try_cast
from dwtools.tables.conversion.text import contains
from dwtools.tables.files.control_text import (
    AMOUNT,
    DIGEST,
    DIGEST_SUFFIXES,
    HASHES,
    NO_TOTAL,
    NUMBER,
    ORACLE_LOADER,
    PLACES,
    counts_in,
    part_about,
    readings,
    text_of,
    words_in,
)
from dwtools.tables.files.options import FileOptions
from dwtools.tables.staged import Staged

_OURS = ".control.json"
_SUFFIXES = (_OURS, ".ctl", ".cnt", ".md5", ".sha256")


def is_control(name: str, options: FileOptions) -> bool:
    """Return whether a name is that of a control file, and so of no data."""
    own = options.control.lower() if isinstance(options.control, str) else "/"
    return name.lower().endswith(_SUFFIXES) or name.lower() == own or (own[0] == "." and name.lower().endswith(own))


def manifest_of(options: FileOptions) -> str | None:
    """Return the name of the control file, if one is for several files."""
    return options.control if isinstance(options.control, str) and not options.control.startswith(".") else None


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
    names = [stem + suffix for stem in stems for suffix in suffixes if stem == name or suffix != _OURS]
    capitals = [stem + suffix.upper() for stem in stems for suffix in suffixes if suffix != _OURS]
    return [*names, *capitals]


def check_stated(staged: Staged, controls: Sequence[Path], copies: Sequence[Path], options: FileOptions) -> None:
    """Refuse a file that is not as its control files and its trailer state. `copies` are its forms, packed or not."""
    if options.control and not controls:
        name = options.control if isinstance(options.control, str) else "such as " + staged.label + ".ctl"
        raise DataError(f"{staged.label} has no control file {name} beside it. Run again when that has come.")
    stated = {"its trailer": words_in(staged.trailer)} if staged.trailer and options.control is not False else {}
    for control in controls:
        text = text_of(control)
        if manifest_of(options):
            text = part_about(copies, text, control.name)
        has_digest = _check_digests(staged.label, control.name, text, copies)
        if control.name.lower().endswith(DIGEST_SUFFIXES) and has_digest:
            continue
        if control.name.endswith(_OURS) and has_digest:  # its digest says it all
            stated |= {control.name: words_in(text)} if options.control_totals else {}
            continue
        statement = "" if ORACLE_LOADER.search(text) else text
        counts = counts_in(statement)
        _check_count(staged, control.name, counts, options)
        stated[control.name] = words_in(NO_TOTAL.sub("", statement))
        is_only_a_signal = not text.strip() and not control.name.lower().endswith(_SUFFIXES)
        has_amount = any(map(AMOUNT.fullmatch, stated[control.name]))
        if options.control and not (has_digest or counts or has_amount or is_only_a_signal):
            raise DataError(f"{control.name} states no count, total or checksum of {staged.label}. Fetch it again.")
    _check_totals(staged, stated, options)


def _check_digests(label: str, control: str, text: str, copies: Sequence[Path]) -> bool:
    """Refuse a file that has another checksum than is stated. Return whether one is."""
    digests = {digest.lower() for digest in DIGEST.findall(text)}
    is_named = re.search(r"(?i)md5|sha-?\d|checksum|digest|hash\W{1,5}[0-9a-f]{32}", f"{control} {text}")
    if not digests or not is_named:
        return False
    for algorithm in {HASHES[len(digest)] for digest in digests}:
        for copy in copies:
            with copy.open("rb") as file:
                if hashlib.file_digest(file, algorithm).hexdigest() in digests:
                    return True
    raise DataError(
        f"{label} has another checksum than {control} states. Fetch both again. If it was edited on purpose, remove "
        "the control file or set control=False.",
        option="control",
    )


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
        amounts = [(where, word) for where, words in stated.items() for word in words if AMOUNT.fullmatch(word)]
        sums = set().union(*_sums(staged, staged.names)) if amounts else set()
        for where, word in amounts:
            if not sums & readings(word) and Decimal(0) not in readings(word):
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
    words = [word for words in stated.values() for word in words if NUMBER.fullmatch(word)]
    numbers = set().union(*map(readings, words))
    implied = {Decimal(word) / 100 for word in words if re.fullmatch(r"[-+]?\d{3,}", word)}
    for name, sums in zip(names, _sums(staged, names), strict=True):
        if not sums & (numbers | implied):
            raise DataError(
                f"The column {name!r} of {staged.label} does not add up to what {' or '.join(stated)} states. "
                "Fetch it again.",
                option="control_totals",
            )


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
    found = [round(Decimal(total or 0), PLACES) if abs(total or 0) < 10**21 else Decimal("NaN") for total in row]
    return [{point, comma} - {Decimal(0)} or {Decimal(0)} for point, comma in zip(found[::2], found[1::2], strict=True)]
