"""Finding the rows among a report's others that are totals of the rows above them.

A label such as "Total protein" shows little, and nor does a sum, which small numbers often are by chance. So a labelled
row is only a candidate if it also lacks a cell that all others have, or is named as "Subtotal" and "North Total" are.
So are the labelled rows if their labels differ, and every one of them adds up. The file is a report if half its
candidates have both of those signs, or have a sum.
"""

from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core import types
from dwtools.dialects import Expression, cast
from dwtools.tables.conversion.text import contains, matches
from dwtools.tables.files.layout.file_rows import FileRows, as_number
from dwtools.tables.files.layout.footer import SPEAKS_OF_TOTAL, TOTAL, starts_with_total
from dwtools.tables.staged import LINE

_AROUND_GROUP = r"(?i)^\s*(sub-? ?)?(totals?|summe)( for| of)?[\s:-]*|[\s:-]*(totals?|summe)[\s:]*$"
_OUTRIGHT = r"(?i)(.* )?(sub-? ?totals?|grand totals?|zwischensumme)(( for|:).*)?\s*"
_NUMBER = r"\s*[-−(]?[$€£¥]?\d[\d.,:' ]*[-)]?\s*"
_LABEL_COLUMNS = 8
_MOST_SUMS = 20  # columns
_GLANCE = 5000  # lines within which a report shows its totals: from one of its ends, and from its first label


@dataclass(frozen=True)
class Subtotals:
    rows: sa.FromClause  # LINE and `label` of each
    are_sure: bool  # so they are left out. If not, they are held.


def find_subtotals(rows: FileRows) -> Subtotals | None:
    """Return a file's rows of totals, or None if it has none but perhaps a plain one at its end."""
    last_line = rows.workspace.scalar(sa.select(func.max(rows.line))) or 0
    is_near_an_end = (rows.line < _GLANCE) | (rows.line > last_line - _GLANCE)
    if not rows.any(sa.case((is_near_an_end, _may_have_label(rows)), else_=False)):
        return None
    first = rows.workspace.scalar(sa.select(func.min(rows.line)).where(*rows.where, _label(rows).is_not(None)))
    if first is None:
        return None
    limit = first + _GLANCE
    found = _subtotals(rows, rows.line < limit)
    if found and rows.any(rows.line >= limit):
        return _subtotals(rows, sa.true())
    return found


def _label(rows: FileRows) -> Expression:
    """Return the first of a row's leading cells that speaks of a total, or NULL."""
    leading = rows.fields[:_LABEL_COLUMNS]
    return sa.case((_may_have_label(rows), sa.case(*((matches(field, SPEAKS_OF_TOTAL), field) for field in leading))))


def _may_have_label(rows: FileRows) -> Expression:
    """Return a quick test that every labelled row meets."""
    return contains(func.concat(*rows.fields[:_LABEL_COLUMNS]), "(?i)tota|sum|gesamt")


def _subtotals(rows: FileRows, within: Expression) -> Subtotals | None:
    candidates = _candidates(rows, within)
    if candidates is None:
        return None
    signs = candidates.c
    has_several_groups = rows.workspace.scalar(sa.select(func.count(sa.distinct(signs.label)))) > 1
    is_clearly_named = signs.is_named if has_several_groups else matches(signs.label, _OUTRIGHT)
    is_shown = (signs.lacks_cell & is_clearly_named) | signs.has_sum
    select = sa.select(
        func.count(),
        func.count().filter(is_shown),
        func.count().filter(is_shown | signs.adds_up),
        func.bool_and(signs.adds_up & signs.lacks_cell) & func.bool_or(signs.has_sum) & func.bool_or(signs.is_named),
    )
    ((count, shown, fitting, are_sure),) = rows.workspace.fetch(select)
    if not shown or fitting * 2 < count or (count == 1 and _is_footer(rows, candidates)):
        return None
    return Subtotals(candidates, are_sure=count > 1 and are_sure)


def _is_footer(rows: FileRows, candidates: sa.FromClause) -> bool:
    """Return whether the one candidate is the file's last total, which `find_footer` deals with."""
    line = rows.workspace.scalar(sa.select(candidates.c[LINE]))
    starts_with_label = rows.any(rows.line == line, starts_with_total(rows))
    return starts_with_label and not rows.any(rows.line > line, _has_several_cells(rows))


def _candidates(rows: FileRows, within: Expression) -> sa.FromClause | None:
    """Return the candidates with their signs, or None if no labelled row has a number."""
    where = [*rows.where, within]
    label = _label(rows)
    is_labelled = label.is_not(None)
    with_numbers = _columns_where(rows, [func.bool_or(matches(f, _NUMBER)) for f in rows.fields], *where, is_labelled)
    if not with_numbers:
        return None
    are_filled = [func.bool_and(rows.is_filled(column)) for column in range(len(rows.fields))]
    always = _columns_where(rows, are_filled, *where, ~is_labelled, _has_several_cells(rows))

    numbers = {
        (column, mark): sa.case((matches(rows.fields[column], _NUMBER), as_number(rows.fields[column], mark)))
        for column in with_numbers[-_MOST_SUMS:]
        for mark in ".,"
    }
    is_named = _is_named(rows)
    may_lead = matches(label, TOTAL) | (func.trim(label) == rows.first_cell) | is_named
    marked = sa.select(
        rows.line,
        label.label("label"),
        is_named.label("is_named"),
        (may_lead & sa.or_(sa.false(), *(~rows.is_filled(column) for column in always))).label("lacks_cell"),
        func.sum(sa.case((is_labelled, 1), else_=0)).over(order_by=rows.line.desc()).label("part"),
        *(number.label(f"{column}{mark}") for (column, mark), number in numbers.items()),
    )
    summed = _with_sums(marked.where(*where).subquery(), with_numbers[-_MOST_SUMS:])
    has_several_sums = func.count(sa.distinct(summed.c.label)).filter(summed.c.has_sum).over() > 1
    all_add_up = func.bool_and(summed.c.adds_up).over() & has_several_sums
    labelled = sa.select(summed, all_add_up.label("all_add_up")).where(summed.c.label.is_not(None), summed.c.has_number)
    signs = labelled.subquery()
    return rows.workspace.keep(sa.select(signs).where(signs.c.lacks_cell | signs.c.is_named | signs.c.all_add_up))


def _is_named(rows: FileRows) -> Expression:
    """Return the test of whether a label says Subtotal, or names the group that stands above it in its column."""
    tests = [matches(_label(rows), _OUTRIGHT)]
    for field in rows.fields[:_LABEL_COLUMNS]:
        group = func.lower(func.regexp_replace(field, _AROUND_GROUP, "", "g"))
        last_above = func.arg_max(func.lower(func.trim(field)), rows.line).over(order_by=rows.line, rows=(None, -1))
        tests.append(matches(field, SPEAKS_OF_TOTAL) & (group == last_above))
    return func.coalesce(sa.or_(*tests), False)


def _has_several_cells(rows: FileRows) -> Expression:
    cells = (cast(rows.is_filled(column), types.INTEGER) for column in range(len(rows.fields)))
    return func.list_sum(func.list_value(*cells)) > 1


def _columns_where(rows: FileRows, tests: list[sa.Function[bool]], *where: Expression) -> list[int]:
    (found,) = rows.workspace.fetch(sa.select(*tests).where(*where))
    return [column for column, holds in enumerate(found) if holds]


def _with_sums(marked: sa.Subquery, columns: list[int]) -> sa.Subquery:
    """Add two signs. A sum is that of the rows since the last labelled one, or of all that are above.

    `has_sum`: one of its numbers is the sum of several rows.
    `adds_up`: each of its numbers is a sum, or is that of the row above, as a year would be.
    """
    is_data = marked.c.label.is_(None)
    windows: tuple[dict[str, Any], ...] = ({"partition_by": marked.c.part}, {"order_by": marked.c[LINE]})
    sums = []
    explained = []
    for column in columns:
        reasons: list[Expression] = [marked.c[f"{column}."].is_(None)]
        for stated in (marked.c[f"{column}{mark}"] for mark in ".,"):
            reasons.append(stated == func.lag(stated).over(order_by=marked.c[LINE]))
            for window in windows:
                summed = func.sum(sa.case((is_data, stated))).over(**window)
                is_sum = func.abs(summed - stated) <= func.abs(stated) * 1e-12
                reasons.append(is_sum)
                sums.append(is_sum & (func.count(sa.case((is_data & (stated != 0), 1))).over(**window) > 1))
        explained.append(sa.or_(*reasons))
    return sa.select(
        *(marked.c[name] for name in (LINE, "label", "is_named", "lacks_cell")),
        func.coalesce(*(marked.c[f"{column}."] for column in columns)).is_not(None).label("has_number"),
        func.coalesce(sa.or_(*sums), False).label("has_sum"),
        func.coalesce(sa.and_(*explained), False).label("adds_up"),
    ).subquery()
