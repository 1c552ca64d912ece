"""Finding a CSV file's separator, quote and escape from its first rows."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from dwtools.core.errors import ConfigError, DataError
from dwtools.tables.files.csv.splitting import Dialect, split
from dwtools.tables.files.decoding import contains
from dwtools.tables.files.grid import Record, filled
from dwtools.tables.files.layout import evidence
from dwtools.tables.files.options import SAMPLE_ROWS, FileOptions

USUAL_DELIMITERS = {",": "comma", ";": "semicolon", "\t": "tab", "|": "bar"}
_RARE_DELIMITER = re.compile(r"[|^~]{2,4}|[\^~¦\x01\x1f]|(?<=\") (?=\")")  # the last is R's

_FirstRows = Callable[[Dialect], list[Record]]


def detect_dialect(copy: Path, path: Path, options: FileOptions) -> tuple[Dialect, list[Record]]:
    """Return the dialect of a file's UTF-8 copy, and its first rows as that splits them."""
    with copy.open(encoding="utf-8") as file:
        sep_line = re.fullmatch(r'"?sep=(.)"?\n', file.readline(10))  # Excel's way of naming the separator

    def first_rows(dialect: Dialect) -> list[Record]:
        rows = _sample(copy, path.name, dialect, options.sample_rows)
        return rows[1:] if sep_line else rows

    dialect = Dialect(",", '"' if options.quote is None else options.quote, options.escape or "")
    if stated := options.delimiter or (sep_line and sep_line[1]):
        dialect = replace(dialect, delimiter=stated)
        _check_distinct(path.name, dialect)
    else:
        _check_distinct(path.name, replace(dialect, delimiter="".join(USUAL_DELIMITERS)))
        usual = "\t" if {".tsv", ".tab"} & {suffix.lower() for suffix in path.suffixes} else ","
        dialect = _with_best_delimiter(dialect, first_rows, usual, min(options.header_lines, default=1))

    sample = first_rows(dialect)
    if len(dialect.delimiter) > 1 and not any(len(row.fields) > 1 or row.problem for row in sample):
        raise ConfigError(
            f"{path.name} does not have the {len(dialect.delimiter)} characters in delimiter= between its fields. "
            "Correct it, or leave it out.",
            option="delimiter",
        )
    found = replace(dialect, spaced=_is_spaced(dialect.delimiter, sample))
    if options.quote is None and _has_single_quotes(sample):
        found = replace(found, quote="'")
    if options.escape is None and _has_backslashes(copy, found):
        found = replace(found, escape="\\")
    return found, sample if found == dialect else first_rows(found)


def _check_distinct(label: str, dialect: Dialect) -> None:
    marks = [*set(dialect.delimiter), *dialect.quote, *dialect.escape, "\r", "\n"]
    if len(set(marks)) < len(marks):
        raise ConfigError(
            f"{label}: delimiter=, quote= and escape= must differ from each other and from a line break.",
            option=("delimiter", "quote", "escape"),
        )


def _sample(copy: Path, label: str, dialect: Dialect, count: int) -> list[Record]:
    sample = []
    try:
        for record in itertools.islice(split(copy, label, dialect), count):
            sample.append(record)
    except DataError as error:  # likely under the wrong separator. Under the right one it is raised again.
        line = sample[-1].line + 1 if sample else 1
        sample.append(Record(line, (), problem=str(error).split(": ", 1)[-1], text="?"))
    return sample


def _with_best_delimiter(dialect: Dialect, first_rows: _FirstRows, usual: str, first_line: int) -> Dialect:
    samples = {each: first_rows(replace(dialect, delimiter=each)) for each in USUAL_DELIMITERS}
    best = max(samples, key=lambda each: _rank(each, samples[each], usual, first_line))
    rows = [row for row in samples[best] if (row.text or "").strip() and row.line >= first_line]
    rare = _rare_delimiter(rows)
    if not rare:
        return replace(dialect, delimiter=best)
    share = _rank(rare, first_rows(replace(dialect, delimiter=rare)), usual, first_line)[0]
    # It must split the names, where a usual one does not, or does so only as a part of it.
    is_part_of_it = best in rare and all(best not in (row.text or "").replace(rare, "") for row in rows[:1])
    is_better = len(rows[0].fields) <= 1 and share > _rank(best, samples[best], usual, first_line)[0]
    return replace(dialect, delimiter=rare if share > 0.5 and (is_part_of_it or is_better) else best)


def _rare_delimiter(rows: Sequence[Record]) -> str | None:
    """Return the rare separator that most rows have, if one of them has it between words such as column names."""
    counts = Counter(each for row in rows for each in set(_RARE_DELIMITER.findall(row.text or "")))
    if not counts:
        return None
    ((rare, _),) = counts.most_common(1)
    cells = next(row.text or "" for row in rows if rare in (row.text or "")).split(rare)
    return rare if all(re.search(r"[^\W\d]", cell) for cell in cells[:2]) else None


def _rank(delimiter: str, sample: Sequence[Record], usual: str, first_line: int) -> tuple[float, bool, bool, int]:
    """Return how well a separator fits. The best splits the largest share of rows into one number of fields."""
    widths = [len(row.fields) for row in sample if (row.text or "").strip() and row.line >= first_line] or [0]
    counts = Counter(width for width in widths if width > 1)
    commonest = max(counts, key=lambda width: (counts[width], width), default=0)
    if widths[0] > 1:
        fitting = sum(1 < width <= max(widths[0], commonest) for width in widths)  # short rows are in order
    else:
        fitting = counts[commonest]
        if fitting * 2 < len(widths):  # it splits neither the first row nor half of them all
            return 0, False, delimiter == usual, 0
    return fitting / len(widths), widths[0] == commonest, delimiter in (usual, "\t"), commonest


def _is_spaced(delimiter: str, sample: Sequence[Record]) -> bool:
    """Return whether a space follows every separator of the first row, and over three quarters of them all."""
    unquoted = [re.sub(r'"[^"]*"', "x", row.text or "") for row in sample if len(row.fields) > 1]
    if not unquoted or delimiter + " " not in unquoted[0]:
        return False
    unspaced = [len(re.findall(rf"{re.escape(delimiter)}[^ \r\n]", text)) for text in unquoted]
    return unspaced[0] == 0 and sum(unspaced) * 4 < "".join(unquoted).count(delimiter)


def _has_single_quotes(sample: Sequence[Record]) -> bool:
    """Return whether every cell of the first row is between single quotes, and no double ones are around those."""
    first = next((row for row in sample if filled(row)), None)
    if first is None or '"' in (first.text or ""):
        return False
    return all(re.fullmatch("'[^']+'", cell) for cell in filled(first))


def _has_backslashes(copy: Path, dialect: Dialect) -> bool:
    """Return whether backslashes stand before quotes that would be out of place without them.

    Two backslashes could mean one or two, so a file that has those is left to `escape=`.
    """
    quote = re.escape(dialect.quote)
    if not quote or not contains(copy, rf"\\{quote}") or contains(copy, r"\\\\"):
        return False
    escaped = replace(dialect, escape="\\")
    with copy.open(encoding="utf-8", newline="") as file:
        lines = itertools.islice((line for line in file if f"\\{dialect.quote}" in line), SAMPLE_ROWS)
        outcomes = {(dialect.splits(line), escaped.splits(line)) for line in lines}
    return (False, True) in outcomes and (True, False) not in outcomes


# Files that seem to have one column


def is_wrapped(sample: Sequence[Record]) -> bool:
    """Return whether each row is one field that holds a whole row, as a spreadsheet saves what it failed to split."""
    rows = _lone_cells(sample)
    if len(rows) < 2 or not (rows[0].text or "").startswith('"'):
        return False
    for delimiter in USUAL_DELIMITERS:
        header, *below = (Record(row.line, filled(row)[0].split(delimiter)) for row in rows)
        is_prose = f"{delimiter} " in filled(rows[0])[0]
        is_even = all(len(row.fields) >= len(header.fields) for row in below)
        if is_even and not is_prose and (len(header.fields) > 2 or evidence.looks_like_names(header, below)):
            return True
    return False


def refuse_spaced_columns(label: str, sample: Sequence[Record]) -> None:
    """Refuse a file of one column whose lines are really several columns, with spaces between them."""
    lines = [(row.fields[0] or "").rstrip() for row in _lone_cells(sample)]
    if len(lines) < 2:
        return
    starts = [gap.end() for gap in re.finditer(r"(?<=\S) {2,}", lines[0])]
    lined_up = [start for start in starts if sum(" " in line[start - 2 : start] for line in lines) > 0.8 * len(lines)]
    if lined_up:
        raise DataError(
            f"{label} seems to have columns of fixed width. Give each its first and last character with positions=, "
            "and the line on which the data starts with first_row=. If it is one column, set delimiter=','.",
            option=("positions", "delimiter"),
        )
    header, *below = (Record(number, line.split()) for number, line in enumerate(lines))
    is_even = all(len(row.fields) == len(header.fields) > 2 for row in below)
    if is_even and evidence.may_be_names(header) and evidence.heads_figures(header, below):
        raise DataError(
            f"{label} seems to have spaces between its columns. Set delimiter=' ', or delimiter=',' if it is one "
            "column.",
            option="delimiter",
        )


def _lone_cells(sample: Sequence[Record]) -> list[Record]:
    """Return the rows that are not blank, if each has just one field."""
    rows = [row for row in sample if filled(row)]
    return rows if all(len(row.fields) == 1 for row in rows) else []
