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
    dialect, sample = _settle_dialect(copy, path, options)
    layout = grid.find_layout(path.name, sample, options)
    below = [r for r in sample if r.line >= layout.header_line and grid.filled(r)]
    table = _read_regular(workspace, copy, dialect, layout)
    if table is None:
        rows: Iterator[Record] = (
            record for record in _records(copy, path.name, dialect) if record.line >= layout.first_row
        )
        if len(layout.names) > 1:
            rows = _marking_pieces(rows, [r for r in sample if r.line >= layout.first_row], len(layout.names))
        table = grid.receive_records(workspace, path.name, layout, rows)
    staged = trim(workspace, path.name, table, layout, options)
    quoted = re.compile(rf'"([^"]|"")*"({re.escape(dialect.delimiter)}"([^"]|"")*")*\s*')
    spelling = grid.spelling_of(options, dialect.delimiter, all(quoted.fullmatch(r.text or "") for r in below))
    separator = _DELIMITERS.get(dialect.delimiter, dialect.delimiter) + (" and space" if dialect.spaced else "")
    facts = {"format": "CSV", "encoding": encoding, "separator": separator}
    return replace(staged, spelling=spelling, facts=facts | staged.facts)


def header_line(workspace: Workspace, path: Path, is_header: Callable[[list[str]], bool]) -> int | None:
    """The line of the first row that is such a header."""
    sample = _settle_dialect(decode(path, None, workspace.folder)[0], path, FileOptions())[1]
    return next((record.line for record in sample if is_header(grid.filled(record))), None)


def _settle_dialect(copy: Path, path: Path, options: FileOptions) -> tuple[_Dialect, list[Record]]:
    """The separator that splits the largest share of rows into one number of fields."""
    with copy.open(encoding="utf-8") as file:
        told = re.fullmatch(r'"?sep=(.)"?\n', file.readline(10))  # Excel's way of naming it
    usual = "\t" if {".tsv", ".tab"} & {suffix.lower() for suffix in path.suffixes} else ","
    candidates = [options.delimiter] if options.delimiter else [told[1]] if told else list(_DELIMITERS)
    ranked = []
    for delimiter in candidates:
        sample = _sample(copy, path.name, _Dialect(delimiter, options.quote), options)[bool(told) :]
        widths = [len(r.fields) for r in sample if (r.text or "").strip() and r.line >= (options.header or 1)] or [0]
        width, rows = max(((w, n) for w, n in Counter(widths).items() if w > 1), key=lambda x: x[::-1], default=(0, 0))
        if widths[0] > 1:
            rows = sum(1 < w <= max(widths[0], width) for w in widths)  # short rows are in order
        plausible = widths[0] > 1 or rows * 2 >= len(widths)
        rank = (
            (rows / len(widths), widths[0] == width, delimiter == usual or delimiter == "\t", width)
            if plausible
            else (0, 0, delimiter == usual, 0)
        )
        ranked.append((rank, delimiter, sample))
    _, delimiter, sample = max(ranked, key=lambda entry: entry[0])
    unquoted = [re.sub(r'"[^"]*"', "x", r.text or "") for r in sample if len(r.fields) > 1]
    bare = [len(re.findall(rf"{re.escape(delimiter)}[^ \r\n]", text)) for text in unquoted]
    if (
        unquoted
        and delimiter + " " in unquoted[0]
        and not bare[0]
        and sum(bare) * 4 < "".join(unquoted).count(delimiter)
    ):
        spaced = _Dialect(delimiter, options.quote, spaced=True)
        return spaced, _sample(copy, path.name, spaced, options)[bool(told) :]
    return _Dialect(delimiter, options.quote), sample


def _sample(copy: Path, label: str, dialect: _Dialect, options: FileOptions) -> list[Record]:
    sample = []
    try:
        for record in itertools.islice(_records(copy, label, dialect), (options.header or 0) + grid.SAMPLE_ROWS):
            sample.append(record)
    except DataError as error:  # likely under the wrong separator. Under the right one it is raised again.
        sample.append(Record(sample[-1].line + 1 if sample else 1, (), str(error).split(": ", 1)[-1], "?"))
    return sample


def _read_regular(workspace: Workspace, copy: Path, dialect: _Dialect, layout: Layout) -> sa.FromClause | None:
    """Read at full speed a file whose every line is one whole row, as most are. None if this one's are not.

    The workspace's reader passes over blank lines, empty extra fields and spaces beside quotes without a word.
    So the file's lines and bytes are counted here, and what was read must account for them all.
    """
    if dialect.spaced or not (dialect.delimiter + dialect.quote).isascii():
        return None
    breaks = last_line = size = 0
    with copy.open("rb") as file:
        if any(b"\r" in line[:-2] or line.count(b'"') % 2 for line in itertools.islice(file, layout.first_row - 1)):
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


def _marking_pieces(records: Iterable[Record], sample: Sequence[Record], width: int) -> Iterator[Record]:
    """Mark the short rows that are pieces of others, unless the file has a habit of leaving off empty last fields."""

    def is_short(record: Record) -> bool:
        return len(record.fields) < width and not record.problem

    def cause(run: Iterable[Record]) -> str | None:
        rows = [record for record in run if grid.filled(record)]
        is_lone = width > 2 and all(len(r.fields) == 1 and not grid.is_value(r.fields[0]) for r in rows)
        if not rows or is_lone or sum(len(r.fields) - 1 for r in rows) == width - 1:
            return "It may be part of a row that has a line break in a value. Put quotes around that value."
        is_cut = len(rows) == 1 and rows[0] != sample[0] and not (rows[0].text or "").endswith(("\r", "\n"))
        return "The file may have been cut short. Fetch it again, or complete the row." if is_cut else None

    is_habit = not all(cause(run) for short, run in itertools.groupby(sample, is_short) if short)
    for short, run in itertools.groupby(records, is_short):
        if is_habit or not short:
            yield from run
            continue
        rows = list(run)
        is_habit = not (why := cause(rows))
        for row in rows:
            problem = f"The row has {plural(len(row.fields), 'field')} and the header has {width}. {why}"
            yield row._replace(problem=problem) if why and grid.filled(row) else row


def _records(copy: Path, label: str, dialect: _Dialect) -> Iterator[Record]:
    """Every row with its line number, however ragged."""
    delimiter = re.escape(dialect.delimiter)
    quote = dialect.quote
    space = " ?" if dialect.spaced else ""
    empty = re.compile(rf"((?:^|{delimiter}){space}){re.escape(quote * 2)}(?=$|{delimiter}|\r)")
    taken: list[str] = []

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
    """Inside a quoted field, what looked like "" was one escaped quote."""
    return "" if field == _EMPTY else field.replace(_EMPTY, quote) or None
