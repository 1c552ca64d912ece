"""CSV and TSV. Nothing is left to a sniffer: the dialect is settled first, and every field is read as text."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import sqlalchemy as sa

from dwtools.core import types
from dwtools.core.errors import DataError
from dwtools.core.names import plural
from dwtools.dialects import Workspace, cast
from dwtools.tables.files import grid
from dwtools.tables.files.decoding import decode
from dwtools.tables.files.grid import Layout, Record
from dwtools.tables.files.header import find_layout
from dwtools.tables.files.options import FileOptions
from dwtools.tables.files.trimming import trim
from dwtools.tables.staged import LINE, REASON, RECORD, Staged

_DELIMITERS = {",": "comma", ";": "semicolon", "\t": "tab", "|": "bar"}
_MAX_FIELD = 2**26
_BLOCK = 2**22
_EMPTY = "\udc80"  # stands in for "", which Python's csv reads as it reads nothing. Decoded text never holds it.


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    quote: str
    spaced: bool = False  # a space follows every separator


def stage(workspace: Workspace, path: Path, options: FileOptions) -> Staged:
    copy, encoding = decode(path, options.encoding, workspace.folder)
    dialect, sample = _detect_dialect(copy, path, options)
    layout = find_layout(path.name, sample, options)
    table = _read_regular(workspace, copy, dialect, layout)
    if table is None:
        table = _read_irregular(workspace, copy, path.name, dialect, layout, sample)
    staged = trim(workspace, path.name, table, layout, options)

    spelling = grid.spelling_of(options, dialect.delimiter, _quotes_everything(sample, dialect, layout))
    separator = _DELIMITERS.get(dialect.delimiter, dialect.delimiter)
    if dialect.spaced:
        separator += " and space"
    facts = {"format": "CSV", "encoding": encoding, "separator": separator}
    return replace(staged, spelling=spelling, facts=facts | staged.facts)


def header_line(
    workspace: Workspace, path: Path, encoding: str | None, is_header: Callable[[list[str]], bool]
) -> int | None:
    """Return the line of the first row that `is_header` accepts."""
    copy, _ = decode(path, encoding, workspace.folder)
    _, sample = _detect_dialect(copy, path, FileOptions())
    return next((record.line for record in sample if is_header(grid.filled(record))), None)


def _detect_dialect(copy: Path, path: Path, options: FileOptions) -> tuple[_Dialect, list[Record]]:
    """Return the file's dialect, and its first rows as that splits them."""
    with copy.open(encoding="utf-8") as file:
        sep_line = re.fullmatch(r'"?sep=(.)"?\n', file.readline(10))  # Excel's way of naming the separator

    def first_rows(dialect: _Dialect) -> list[Record]:
        rows = _sample(copy, path.name, dialect, options)
        return rows[1:] if sep_line else rows

    if options.delimiter:
        candidates = [options.delimiter]
    elif sep_line:
        candidates = [sep_line[1]]
    else:
        candidates = list(_DELIMITERS)
    usual = "\t" if {".tsv", ".tab"} & {suffix.lower() for suffix in path.suffixes} else ","
    samples = {each: first_rows(_Dialect(each, options.quote)) for each in candidates}
    delimiter = max(candidates, key=lambda each: _rank(each, samples[each], usual, options.header or 1))

    if _is_spaced(delimiter, samples[delimiter]):
        spaced = _Dialect(delimiter, options.quote, spaced=True)
        return spaced, first_rows(spaced)
    return _Dialect(delimiter, options.quote), samples[delimiter]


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


def _quotes_everything(sample: Sequence[Record], dialect: _Dialect, layout: Layout) -> bool:
    all_quoted = re.compile(rf'"([^"]|"")*"({re.escape(dialect.delimiter)}"([^"]|"")*")*\s*')
    rows = (row for row in sample if row.line >= layout.header_line and grid.filled(row))
    return all(all_quoted.fullmatch(row.text or "") for row in rows)


def _sample(copy: Path, label: str, dialect: _Dialect, options: FileOptions) -> list[Record]:
    sample = []
    try:
        for record in itertools.islice(_records(copy, label, dialect), (options.header or 0) + grid.SAMPLE_ROWS):
            sample.append(record)
    except DataError as error:  # likely under the wrong separator. Under the right one it is raised again.
        line = sample[-1].line + 1 if sample else 1
        sample.append(Record(line, (), problem=str(error).split(": ", 1)[-1], text="?"))
    return sample


def _read_regular(workspace: Workspace, copy: Path, dialect: _Dialect, layout: Layout) -> sa.FromClause | None:
    """Read at full speed a file whose every line is one whole row, as most are. None if this one's are not.

    The workspace's reader passes over blank lines, empty extra fields and spaces beside quotes without a word.
    So the file's lines and bytes are counted here, and what was read must account for them all.
    """
    if dialect.spaced or not (dialect.delimiter + dialect.quote).isascii():
        return None
    breaks = 0
    last_line = 0  # that is not blank
    size = 0  # in bytes, without line breaks and quotes
    with copy.open("rb") as file:
        for line in itertools.islice(file, layout.first_row - 1):
            if b"\r" in line[:-2] or line.count(b'"') % 2:  # the lines above the data would be miscounted
                return None
        while block := file.read(_BLOCK):
            if content := block.rstrip(b"\r\n"):
                last_line = breaks + content.count(b"\n") + 1
            breaks += block.count(b"\n")
            size += len(block.translate(None, b"\r\n" + dialect.quote.encode()))
    width = len(layout.names)
    table = workspace.read_csv(copy, dialect.delimiter, dialect.quote, width, layout.first_row - 1)
    if table is None:
        return None
    fields = [table.c[f"t{i}"] for i in range(width)]
    unquoted = sa.func.strlen(sa.func.replace(sa.func.concat(*fields), dialect.quote, ""))
    if workspace.fetch(sa.select(sa.func.count(), sa.func.sum(unquoted + (width - 1)))) != [(last_line, size)]:
        return None
    nothing = cast(sa.null(), types.TEXT)
    details = [(table.c.rowid + layout.first_row).label(LINE), nothing.label(REASON), nothing.label(RECORD)]
    return workspace.view(sa.select(*fields, *details))


def _read_irregular(
    workspace: Workspace, copy: Path, label: str, dialect: _Dialect, layout: Layout, sample: Sequence[Record]
) -> sa.FromClause:
    """Read any file, row by row, and mark the rows that are damaged."""
    rows: Iterator[Record] = (row for row in _records(copy, label, dialect) if row.line >= layout.first_row)
    if len(layout.names) > 1:
        first_rows = [row for row in sample if row.line >= layout.first_row]
        rows = _mark_short_rows(rows, first_rows, len(layout.names))
    return grid.receive_records(workspace, label, layout, rows)


def _mark_short_rows(records: Iterable[Record], sample: Sequence[Record], width: int) -> Iterator[Record]:
    """Mark the short rows that are pieces of others, unless the file is one that leaves off empty last fields.

    It is taken for such a file as soon as a short row has no other explanation.
    """

    def is_short(record: Record) -> bool:
        return len(record.fields) < width and not record.problem

    short_runs = (run for short, run in itertools.groupby(sample, is_short) if short)
    omits_last_fields = any(_why_short(run, sample, width) is None for run in short_runs)
    for short, run in itertools.groupby(records, is_short):
        if omits_last_fields or not short:
            yield from run
            continue
        rows = list(run)
        why = _why_short(rows, sample, width)
        omits_last_fields = why is None
        for row in rows:
            problem = f"The row has {plural(len(row.fields), 'field')} and the header has {width}. {why}"
            yield row._replace(problem=problem) if why and grid.filled(row) else row


def _why_short(run: Iterable[Record], sample: Sequence[Record], width: int) -> str | None:
    """Return the damage that would explain a run of short rows, or None if none would."""
    rows = [record for record in run if grid.filled(record)]
    are_lone_words = width > 2 and all(len(row.fields) == 1 and not grid.is_value(row.fields[0]) for row in rows)
    make_one_row = sum(len(row.fields) - 1 for row in rows) == width - 1
    if not rows or are_lone_words or make_one_row:
        return "It may be part of a row that has a line break in a value. Put quotes around that value."
    if len(rows) == 1 and rows[0] != sample[0] and not (rows[0].text or "").endswith(("\r", "\n")):
        return "The file may have been cut short. Fetch it again, or complete the row."
    return None


def _records(copy: Path, label: str, dialect: _Dialect) -> Iterator[Record]:
    """Yield every row with its line number, however ragged."""
    delimiter = re.escape(dialect.delimiter)
    quote = dialect.quote
    space = " ?" if dialect.spaced else ""
    empty = re.compile(rf"((?:^|{delimiter}){space}){re.escape(quote * 2)}(?=$|{delimiter}|\r)")
    taken: list[str] = []  # the lines of the row that is being read

    def lines(file: Iterator[str]) -> Iterator[str]:
        for line in file:
            taken.append(line)
            yield empty.sub(rf"\1{_EMPTY}", line) if quote and quote * 2 in line else line

    csv.field_size_limit(max(csv.field_size_limit(), _MAX_FIELD))
    with copy.open(encoding="utf-8", newline="") as file:
        reader = csv.reader(
            lines(file),
            delimiter=dialect.delimiter,
            quotechar=quote or None,
            quoting=csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE,
            skipinitialspace=dialect.spaced,
            strict=True,
        )
        while True:
            line = reader.line_num + 1
            problem = None
            taken.clear()
            try:
                fields = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                if "field limit" in str(error) or len(taken) > 1:
                    # Where the next row starts is anyone's guess, so no part of the file is to be trusted.
                    raise DataError(
                        f"{label}, line {line}: a quote opens here and is not properly closed within "
                        f"{_MAX_FIELD:,} characters. Correct it, or set quote='' if quotes are ordinary characters."
                    ) from None
                fields = []
                problem = "A quote is out of place. Correct it, or set quote='' if quotes are ordinary characters."
            text = "".join(taken)
            if quote and quote * 2 in text:
                yield Record(line, [_restore(f, quote) for f in fields], problem, text)
            else:
                yield Record(line, [f or None for f in fields], problem, text)


def _restore(field: str, quote: str) -> str | None:
    """Return a field without the stand-in for "". Inside a quoted field, that was one escaped quote."""
    return "" if field == _EMPTY else field.replace(_EMPTY, quote) or None
