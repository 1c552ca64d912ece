"""CSV and TSV. Nothing is left to a sniffer: the dialect is settled first, and every field is read as text."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import sqlalchemy as sa

from dwtools.core import types
from dwtools.dialects import Workspace, cast
from dwtools.tables.conversion.text import STRINGS, matches
from dwtools.tables.files import grid
from dwtools.tables.files.csv.damage import ShortRows, mark_swallowing
from dwtools.tables.files.csv.dialect import USUAL_DELIMITERS, detect_dialect, is_wrapped, refuse_spaced_columns
from dwtools.tables.files.csv.splitting import Dialect, split
from dwtools.tables.files.decoding import contains, decode
from dwtools.tables.files.grid import Layout, Record
from dwtools.tables.files.layout.header import find_layout
from dwtools.tables.files.layout.trimming import trim
from dwtools.tables.files.misnamed import refuse_document
from dwtools.tables.files.options import FileOptions
from dwtools.tables.staged import LINE, REASON, RECORD, Staged

_BLOCK = 2**22
_TEXT_FORMULA = r'="([\w ./+-]*)"'  # how an export keeps a spreadsheet from taking a code for a number


def stage(workspace: Workspace, path: Path, options: FileOptions) -> Staged:
    copy, encoding = decode(path, options.encoding, workspace.folder)
    dialect, sample = detect_dialect(copy, path, options)
    if not options.delimiter:
        refuse_document(path.name, copy)
        refuse_spaced_columns(path.name, sample)
        if is_wrapped(sample):
            copy = _unwrapped(copy, path.name, dialect)
            dialect, sample = detect_dialect(copy, path, options)
    layout = find_layout(path.name, sample, options)
    table = _read_regular(workspace, copy, dialect, layout)
    if table is None:
        table = _read_irregular(workspace, copy, path.name, dialect, layout, sample, options)
    if _is_aligned(layout):
        table = _without_padding(workspace, table, len(layout.names))
    natives: list[str] = []
    if contains(copy, '="'):
        table, natives = _without_text_formulas(workspace, table, len(layout.names))
    staged = trim(workspace, path.name, table, layout, options, natives)

    spelling = grid.spelling_of(options, dialect.delimiter, _quotes_everything(sample, dialect, layout))
    separator = USUAL_DELIMITERS.get(dialect.delimiter, repr(dialect.delimiter))
    if dialect.spaced:
        separator += " and space"
    facts = {"format": "CSV", "encoding": encoding, "separator": separator}
    return replace(staged, spelling=spelling, facts=facts | staged.facts)


def header_line(
    workspace: Workspace, path: Path, encoding: str | None, is_header: Callable[[list[str]], bool]
) -> int | None:
    """Return the line of the first row that `is_header` accepts."""
    copy, _ = decode(path, encoding, workspace.folder)
    _, sample = detect_dialect(copy, path, FileOptions())
    return next((record.line for record in sample if is_header(grid.filled(record))), None)


def _unwrapped(copy: Path, label: str, dialect: Dialect) -> Path:
    """Return a file with the lines that another holds as its fields."""
    unwrapped = copy.with_name("unwrapped.txt")
    with unwrapped.open("w", encoding="utf-8", newline="") as file:
        for row in split(copy, label, dialect):
            file.write(f"{row.fields[0] or ''}\n" if len(row.fields) == 1 else row.text or "")
    return unwrapped


def _quotes_everything(sample: Sequence[Record], dialect: Dialect, layout: Layout) -> bool:
    quote = re.escape(dialect.quote or '"')
    field = f"{quote}([^{quote}]|{quote}{quote})*{quote}"
    all_quoted = re.compile(rf"{field}({re.escape(dialect.delimiter)}{field})*\s*")
    rows = (row for row in sample if row.line >= layout.header_line and grid.filled(row))
    return all(all_quoted.fullmatch(row.text or "") for row in rows)


def _is_aligned(layout: Layout) -> bool:
    """Return whether a query tool has padded the fields, as dashes beneath names with spaces around them show."""
    return bool(layout.underlining) and any(name and name != name.strip() for name in layout.heading[0].fields)


def _without_padding(workspace: Workspace, table: sa.FromClause, width: int) -> sa.FromClause:
    fields = (sa.func.nullif(sa.func.trim(table.c[f"t{i}"]), "").label(f"t{i}") for i in range(width))
    return workspace.view(sa.select(*fields, table.c[LINE], table.c[REASON], table.c[RECORD]))


def _without_text_formulas(workspace: Workspace, table: sa.FromClause, width: int) -> tuple[sa.FromClause, list[str]]:
    """Return the rows with `="02139"` as `02139`, and the native types. A column that has such values is text."""
    fields = [table.c[f"t{i}"] for i in range(width)]
    (found,) = workspace.fetch(sa.select(*(sa.func.bool_or(matches(field, _TEXT_FORMULA)) for field in fields)))
    if not any(found):
        return table, []
    plain = [
        sa.func.regexp_replace(field, f"^{_TEXT_FORMULA}$", r"\1").label(field.name) if has_formulas else field
        for field, has_formulas in zip(fields, found, strict=True)
    ]
    rows = workspace.view(sa.select(*plain, table.c[LINE], table.c[REASON], table.c[RECORD]))
    return rows, [STRINGS if has_formulas else "" for has_formulas in found]


def _read_regular(workspace: Workspace, copy: Path, dialect: Dialect, layout: Layout) -> sa.FromClause | None:
    """Read at full speed a file whose every line is one whole row, as most are. None if this one's are not.

    The workspace's reader passes over blank lines, empty extra fields and spaces beside quotes without a word.
    So the file's lines and bytes are counted here, and what was read must account for them all.
    """
    is_plain = len(dialect.delimiter) == 1 and (dialect.delimiter + dialect.quote).isascii()
    if dialect.spaced or dialect.escape or not is_plain:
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
    workspace: Workspace,
    copy: Path,
    label: str,
    dialect: Dialect,
    layout: Layout,
    sample: Sequence[Record],
    options: FileOptions,
) -> sa.FromClause:
    """Read any file, row by row, and mark the rows that are damaged."""
    width = len(layout.names)
    rows: Iterator[Record] = (row for row in split(copy, label, dialect) if row.line >= layout.first_row)
    if width > 1 and options.quote is None:
        rows = mark_swallowing(rows, dialect.delimiter, width)
    if width == 1 or options.short_rows == "pad":
        return grid.receive_records(workspace, label, layout, rows)
    short = ShortRows([row for row in sample if row.line >= layout.first_row], width)
    return short.excuse(workspace, grid.receive_records(workspace, label, layout, short.mark(rows)))
