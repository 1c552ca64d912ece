"""Finding the rows among a report's others that are totals of the rows above them.

A label such as "Total protein" shows little. So a row must also give two of three signs: it adds up, it lacks a cell
that all others have, and its label says Subtotal or names a group, as in "North Total".
"""

from dataclasses import dataclass

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core import types
from dwtools.dialects import Expression, cast
from dwtools.tables.conversion.text import matches
from dwtools.tables.files.file_rows import FileRows, as_number
from dwtools.tables.files.footer import TOTAL
from dwtools.tables.staged import LINE

_WORD = r"((sub-? ?|zwischen)?(totals?|summe))"
_LABEL = rf"{TOTAL}|.* {_WORD}\s*:?\s*|\s*{_WORD}\b.*"
_AROUND_GROUP = rf"(?i)^\s*{_WORD}( for| of)?[\s:-]*|[\s:-]*{_WORD}[\s:]*$"
_OUTRIGHT = r"(?i).*\b(sub-? ?totals?|grand totals?|zwischensumme)\b.*"
_NUMBER = r"\s*[-−(]?[$€£¥]?\d[\d.,' ]*[-)]?\s*"
_LABEL_COLUMNS = 3
_MOST_SUMS = 20  # columns
_GLANCE = 5000  # lines after the first label, within which a report has shown its subtotals


@dataclass(frozen=True)
class Subtotals:
    lines: sa.FromClause
    are_sure: bool  # so they are left out. If not, they are held.


def find_subtotals(rows: FileRows) -> Subtotals | None:
    """Return a file's rows of totals, or None if it has none but perhaps a plain one at its end."""
    label = _label(rows)
    first = rows.workspace.scalar(sa.select(func.min(rows.line)).where(*rows.where, label.is_not(None)))
    if first is None:
        return None
    limit = first + _GLANCE
    found = _subtotals(rows, label, rows.line < limit)
    if found and rows.any(rows.line >= limit):
        return _subtotals(rows, label, sa.true())
    return found


def _label(rows: FileRows) -> Expression:
    """Return the first of a row's leading cells that speaks of a total, or NULL."""
    return sa.case(*((matches(field, _LABEL), field) for field in rows.fields[:_LABEL_COLUMNS]))


def _subtotals(rows: FileRows, label: Expression, within: Expression) -> Subtotals | None:
    signs = _signs(rows, label, within)
    if signs is None:
        return None
    workspace = rows.workspace
    score = _how_many([signs.c.adds_up, signs.c.lacks_cell, signs.c.is_named])
    has_long_label_and_sum = signs.c.adds_up & ~signs.c.is_plain
    if not workspace.any(signs, score >= 2) and workspace.count(signs, has_long_label_and_sum, signs.c.parts > 1) < 2:
        return None
    found = workspace.keep(sa.select(signs).where(sa.or_(score >= 2, has_long_label_and_sum)))
    select = sa.select(func.count(), func.bool_and(found.c.adds_up), func.bool_or(found.c.is_named))
    ((count, all_add_up, some_is_named),) = workspace.fetch(select)
    if count == 1 and _is_footer(rows, found):
        return None
    return Subtotals(found, are_sure=count > 1 and all_add_up and some_is_named)


def _is_footer(rows: FileRows, found: sa.FromClause) -> bool:
    """Return whether the one row that was found is the file's last total, which `find_footer` deals with."""
    ((line, is_plain),) = rows.workspace.fetch(sa.select(found.c[LINE], found.c.is_plain))
    starts_with_label = rows.any(rows.line == line, matches(rows.first_cell, TOTAL))
    return is_plain and starts_with_label and not rows.any(rows.line > line, _has_several_cells(rows))


def _signs(rows: FileRows, label: Expression, within: Expression) -> sa.FromClause | None:
    """Return the signs that each labelled row with a number gives, or None if there is no such row."""
    where = [*rows.where, within]
    is_labelled = label.is_not(None)
    with_numbers = _columns_where(rows, [func.bool_or(matches(f, _NUMBER)) for f in rows.fields], *where, is_labelled)
    if not with_numbers:
        return None
    are_filled = [func.bool_and(rows.is_filled(column)) for column in range(len(rows.fields))]
    always = _columns_where(rows, are_filled, *where, ~is_labelled, _has_several_cells(rows))

    leading = rows.fields[:_LABEL_COLUMNS]
    group = func.lower(func.regexp_replace(label, _AROUND_GROUP, "", "g"))
    groups = sa.union(*(sa.select(func.lower(func.trim(field))).where(*where, ~is_labelled) for field in leading))
    numbers = {
        f"number_{column}_{i}": sa.case((matches(rows.fields[column], _NUMBER), as_number(rows.fields[column], mark)))
        for column in with_numbers[-_MOST_SUMS:]
        for i, mark in enumerate(".,")
    }
    marked = sa.select(
        rows.line,
        is_labelled.label("is_labelled"),
        matches(label, TOTAL).label("is_plain"),
        func.coalesce(matches(label, _OUTRIGHT) | ((group != "") & group.in_(groups)), False).label("is_named"),
        sa.or_(sa.false(), *(~rows.is_filled(column) for column in always)).label("lacks_cell"),
        func.count().filter(is_labelled).over(order_by=rows.line.desc()).label("part"),
        *(number.label(name) for name, number in numbers.items()),
    )
    summed = _with_sums(marked.where(*where).subquery(), list(numbers))
    return rows.workspace.keep(sa.select(summed).where(summed.c.is_labelled, summed.c.has_number))


def _has_several_cells(rows: FileRows) -> Expression:
    return _how_many([rows.is_filled(column) for column in range(len(rows.fields))]) > 1


def _how_many(tests: list[Expression]) -> Expression:
    return func.list_sum(func.list_value(*(cast(test, types.INTEGER) for test in tests)))


def _columns_where(rows: FileRows, tests: list[sa.Function[bool]], *where: Expression) -> list[int]:
    (found,) = rows.workspace.fetch(sa.select(*tests).where(*where))
    return [column for column, holds in enumerate(found) if holds]


def _with_sums(marked: sa.Subquery, numbers: list[str]) -> sa.Subquery:
    """Add whether a row has the sum of those since the last labelled row, or of all that are above it."""
    is_data = ~marked.c.is_labelled
    are_equal = []
    for name in numbers:
        stated = marked.c[name]
        total = func.sum(stated).filter(is_data)
        for summed in (total.over(partition_by=marked.c.part), total.over(order_by=marked.c[LINE])):
            are_equal.append((stated != 0) & (func.abs(summed - stated) <= func.abs(stated) * 1e-12))
    is_zero = func.greatest(*(func.abs(marked.c[name]) for name in numbers)) == 0
    return sa.select(
        *(marked.c[name] for name in (LINE, "is_labelled", "is_plain", "is_named", "lacks_cell")),
        func.count().filter(is_data).over(partition_by=marked.c.part).label("parts"),
        func.coalesce(*(marked.c[name] for name in numbers)).is_not(None).label("has_number"),
        func.coalesce(sa.or_(*are_equal, is_zero & marked.c.is_named), False).label("adds_up"),
    ).subquery()
