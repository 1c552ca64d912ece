"""Splitting the text of a CSV file into rows of fields, however ragged."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dwtools.core.errors import DataError
from dwtools.tables.files.grid import Record

_MAX_FIELD = 2**26
# Stand-ins for what Python's csv cannot read. Decoded text never holds these characters.
_EMPTY = "\udc80"  # for "", which it reads as it reads nothing
_SEPARATOR = "\udc81"  # for a separator of several characters
_ESCAPED_QUOTE = "\udc82"
_ESCAPED_ESCAPE = "\udc83"  # its own escapechar would also turn \\N into N


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quote: str
    escape: str = ""  # stands before a quote in a value. Without it, such a quote is doubled.
    spaced: bool = False  # a space follows every separator

    @property
    def one_character(self) -> str:
        """The separator, or its stand-in."""
        return self.delimiter if len(self.delimiter) == 1 else _SEPARATOR

    def without_escapes(self, line: str) -> str:
        if not self.escape or self.escape not in line:
            return line
        line = line.replace(self.escape * 2, _ESCAPED_ESCAPE)
        return line.replace(self.escape + self.quote, _ESCAPED_QUOTE) if self.quote else line

    def reader(self, lines: Iterator[str]) -> Any:
        if len(self.delimiter) > 1:
            lines = (line.replace(self.delimiter, _SEPARATOR) for line in lines)
        csv.field_size_limit(max(csv.field_size_limit(), _MAX_FIELD))
        return csv.reader(
            lines,
            delimiter=self.one_character,
            quotechar=self.quote or None,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            skipinitialspace=self.spaced,
            strict=True,
        )

    def splits(self, line: str) -> bool:
        """Return whether one line is a whole row with no quote out of place."""
        try:
            list(self.reader(iter([self.without_escapes(line)])))
        except csv.Error:
            return False
        return True


def split(copy: Path, label: str, dialect: Dialect) -> Iterator[Record]:
    """Yield every row of a UTF-8 file with its line number."""
    delimiter = re.escape(dialect.delimiter)
    quote = dialect.quote
    space = " ?" if dialect.spaced else ""
    empty = re.compile(rf"((?:^|{delimiter}){space}){re.escape(quote * 2)}(?=$|{delimiter}|\r)")
    taken: list[str] = []  # the lines of the row that is being read

    def lines(file: Iterator[str]) -> Iterator[str]:
        for line in file:
            taken.append(line)
            line = dialect.without_escapes(line)
            yield empty.sub(rf"\1{_EMPTY}", line) if quote and quote * 2 in line else line

    with copy.open(encoding="utf-8", newline="") as file:
        reader = dialect.reader(lines(file))
        while True:
            line = reader.line_num + 1
            problem = None
            taken.clear()
            try:
                fields = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                advice = _advice("".join(taken), dialect)
                if "field limit" in str(error) or len(taken) > 1:
                    # Where the next row starts is anyone's guess, so no part of the file is to be trusted.
                    raise DataError(
                        f"{label}, line {line}: a quote opens here and is not properly closed within "
                        f"{_MAX_FIELD:,} characters. {advice}"
                    ) from None
                fields = []
                problem = f"A quote is out of place. {advice}"
            text = "".join(taken)
            if len(dialect.delimiter) > 1 or dialect.escape or (quote and quote * 2 in text):
                yield Record(line, [_restore(field, dialect) for field in fields], problem, text)
            else:
                yield Record(line, [field or None for field in fields], problem, text)


def _advice(text: str, dialect: Dialect) -> str:
    if not dialect.escape and f"\\{dialect.quote}" in text:
        return r"Correct it, or set escape='\\' if a backslash stands before each quote and backslash in a value."
    return "Correct it, or set quote='' if quotes are ordinary characters."


def _restore(field: str, dialect: Dialect) -> str | None:
    """Return a field without stand-ins. Inside a quoted field, the one for "" was an escaped quote."""
    if field == _EMPTY:
        return ""
    field = field.replace(_EMPTY, dialect.quote).replace(_ESCAPED_QUOTE, dialect.quote)
    return field.replace(_ESCAPED_ESCAPE, dialect.escape).replace(_SEPARATOR, dialect.delimiter) or None
