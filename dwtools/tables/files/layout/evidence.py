"""What a file's cells show of themselves: which are values, which are names, and which stand for no value."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

from dwtools.tables.conversion import dates, numbers
from dwtools.tables.conversion.markers import NULL_MARKER
from dwtools.tables.conversion.text import Spelling
from dwtools.tables.files.grid import Record

CellKind = Literal["date", "number", "text"]

PERIOD = re.compile(r"\s*(19|20)\d\d(0[1-9]|1[0-2])?\s*")  # a year or a month, which may well name a column
_WITHHELD = r"unknown|missing|tbd|suppressed|withheld|redacted|unreliable|not (applicable|available|reported)|[<>] ?\d+"
_NO_VALUE = re.compile(rf"(?i){NULL_MARKER}|{_WITHHELD}|#.+|[-.?*]*")
_USUAL_NAME = re.compile(
    r"(?i)(.*[ _])?(id|name|date|code|type|number|description)s?"
    r"|address|age|amount|category|city|count|country|county|department|e-?mail|gender|key|label|month|phone|postcode"
    r"|price|quantity|region|role|sex|site|state|status|title|unit|value|ward|year|zip"
)


def cells_of(row: Record) -> dict[int, str]:
    """Return a row's fields that are not blank, trimmed, by their column."""
    return {i: field.strip() for i, field in enumerate(row.fields) if field and not field.isspace()}


def span(row: Record) -> int:
    """Return how many fields a row has, up to the last that is not blank."""
    return max(cells_of(row), default=-1) + 1


@lru_cache(maxsize=4096)
def kind_of(cell: str) -> CellKind:
    if dates.looks_like_date(cell.strip(), Spelling()):
        return "date"
    return "number" if numbers.LOOKS_LIKE.fullmatch(cell.strip()) else "text"


def is_value(field: str | None) -> bool:
    """Return whether a field looks like a number or a date."""
    return kind_of(field or "") != "text"


def is_no_value(cell: str) -> bool:
    """Return whether a cell only says that its value is absent or withheld."""
    return bool(_NO_VALUE.fullmatch(cell.strip()))


def values_in(rows: Sequence[Record], column: int) -> list[str]:
    """Return a column's cells, but for those that stand for no value."""
    fields = (row.fields[column] for row in rows if column < len(row.fields))
    return [field.strip() for field in fields if field and not is_no_value(field)]


def kind_of_column(rows: Sequence[Record], column: int) -> CellKind | None:
    """Return the kind of all a column's values, or None if it has several kinds or no value."""
    kinds = set(map(kind_of, set(values_in(rows, column))))
    return kinds.pop() if len(kinds) == 1 else None


def is_column_of_values(rows: Sequence[Record], column: int) -> bool:
    """Return whether a column has only numbers, or only dates."""
    return kind_of_column(rows, column) in ("date", "number")


def figures_in(rows: Sequence[Record], column: int) -> list[str]:
    """Return a column's values if all are numbers or dates, or are of one shape with digits, as £5 and £7.50 are."""
    values = values_in(rows, column)
    if all(map(is_value, values)):
        return values
    shape = shape_of(values[0])
    return values if len(values) > 1 and "9" in shape and all(shape_of(value) == shape for value in values) else []


def shape_of(cell: str) -> str:
    """Return a cell with 9 for each number in it, and a for each word."""
    return re.sub(r"\d[\d,.]*", "9", re.sub(r"[^\W\d]+", "a", cell))


def is_word_over(cell: str, figures: Sequence[str]) -> bool:
    """Return whether a cell is a word, and so none of a column's figures."""
    has_figure = cell[0].isdigit() or (re.search(r"\d\d", cell) and not re.search(r"[^\W\d]{5}", cell))
    return not is_no_value(cell) and not has_figure and shape_of(cell) != shape_of(figures[0])


def has_value(row: Record) -> bool:
    """Return whether a row has a number or a date that is not a period."""
    return any(is_value(cell) and not PERIOD.fullmatch(cell) for cell in cells_of(row).values())


def may_be_names(row: Record) -> bool:
    """Return whether a row has several cells, all different, and no number or date that is not a period."""
    cells = cells_of(row).values()
    return len(cells) == len(set(cells)) > 1 and not has_value(row)


def heads_figures(row: Record, others: Sequence[Record]) -> bool:
    """Return whether a row has a word in every column where other rows have figures, and there is such a column."""
    words = []
    for column, cell in cells_of(row).items():
        if not PERIOD.fullmatch(cell) and (figures := figures_in(others, column)):
            words.append(is_word_over(cell, figures))
    return bool(words) and all(words)


def share_of_usual_names(row: Record) -> float:
    """Return the share of a row's cells that are words such as `name` or `date`."""
    cells = cells_of(row).values()
    return sum(bool(_USUAL_NAME.fullmatch(cell.strip("#: "))) for cell in cells) / max(len(cells), 1)


def looks_like_names(row: Record, below: Sequence[Record]) -> bool:
    """Return whether a row gives some sign of naming the columns of the rows below it."""
    return may_be_names(row) and (heads_figures(row, below) or share_of_usual_names(row) > 0)
