"""The rows of several files or batches as one table. Their columns are matched by name."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

import sqlalchemy as sa

from dwtools.core import types
from dwtools.core.types import NUMBERS, UNKNOWN, Column, Kind, Type, widen
from dwtools.dialects import Expression, Raw, Workspace, cast
from dwtools.tables.conversion.text import FRACTIONS, MIXED, STRINGS, Spelling
from dwtools.tables.staged import FILE, LINE, REASON, RECORD, Staged
from dwtools.tables.table import check_names

_AT_ONCE = 32  # pieces that are in the workspace before they are joined
_PIECE = "dw__piece"
_PLACE = "dw__place"
_DETAILS = {LINE: types.INTEGER, REASON: types.TEXT, RECORD: types.TEXT, FILE: types.TEXT}


def union(workspace: Workspace, label: str, pieces: Iterable[Staged]) -> Staged | None:
    """Return the rows of all pieces in their order, or None if there is no piece. One that lacks a column has NULL."""
    waiting = iter(pieces)
    groups = []
    while True:
        with workspace.sweeping() as spare:
            some = list(itertools.islice(waiting, _AT_ONCE))
            if not some:
                break
            groups.append(_joined(workspace, label, some))
            spare(groups[-1].raw.table)
    if len(groups) > 1:
        return _joined(workspace, label, groups)
    return groups[0] if groups else None


def _joined(workspace: Workspace, label: str, pieces: Sequence[Staged]) -> Staged:
    alike: dict[str, list[Column]] = {}
    for piece in pieces:
        check_names(piece.label, piece.names)
        for column in piece.raw.columns:
            alike.setdefault(column.name.lower(), []).append(column)
    columns = [Column(each[0].name, _common_type(each), native=_common_native(each)) for each in alike.values()]
    rows = sa.union_all(*(_select(piece, number, columns) for number, piece in enumerate(pieces))).subquery()
    kept = (column for column in rows.c if column.name not in (_PIECE, _PLACE))
    table = workspace.keep(sa.select(*kept).order_by(rows.c[_PIECE], rows.c[_PLACE]), numbered=True)
    left_out = tuple(dict.fromkeys(cell for piece in pieces for cell in piece.left_out))
    return Staged(workspace, label, Raw(table, tuple(columns)), _common_spelling(pieces), left_out=left_out)


def _select(piece: Staged, number: int, columns: Sequence[Column]) -> sa.Select[tuple[object, ...]]:
    """Select a piece's rows in all the columns. A value that a cast could change goes as text."""
    places = {name.lower(): place for place, name in enumerate(piece.names)}
    parts: list[Expression] = []
    for i, column in enumerate(columns):
        place = places.get(column.name.lower())
        has_values = column.type not in (UNKNOWN, types.DECIMAL)
        value = text = None
        if place is not None and has_values and widen(column.type, piece.raw.columns[place].type) == column.type:
            value = None if piece.raw.columns[place].type == UNKNOWN else piece.part(f"v{place}")
            text = piece.part(f"t{place}")
        elif place is not None:
            text = piece.text(place)
        if has_values:
            parts.append(cast(sa.null() if value is None else value, column.type).label(f"v{i}"))
        parts.append(cast(sa.null() if text is None else text, types.TEXT).label(f"t{i}"))
    details = (piece.detail(name, type).label(name) for name, type in _DETAILS.items())
    order = (sa.literal(number).label(_PIECE), piece.raw.table.c.rowid.label(_PLACE))
    return sa.select(*parts, *details, *order).select_from(piece.raw.table)


def _common_type(columns: Sequence[Column]) -> Type:
    """Return the type that holds the values of all the columns."""
    common: Type | None = UNKNOWN
    for column in columns:
        common = common and widen(common, column.type)
    if common:
        return common
    kinds = {column.type.kind for column in columns} - {Kind.UNKNOWN}
    if not kinds <= NUMBERS:
        return types.TEXT
    return types.DECIMAL if Kind.DECIMAL in kinds else types.FLOAT


def _common_native(columns: Sequence[Column]) -> str:
    natives = {column.native for column in columns}
    if {STRINGS, FRACTIONS} <= natives:
        return MIXED
    return next((native for native in (MIXED, STRINGS, FRACTIONS) if native in natives), "")


def _common_spelling(pieces: Sequence[Staged]) -> Spelling:
    first = pieces[0].spelling
    is_one_delimiter = all(piece.spelling.delimiter == first.delimiter for piece in pieces)
    return replace(
        first,
        delimiter=first.delimiter if is_one_delimiter else None,
        quotes_everything=any(piece.spelling.quotes_everything for piece in pieces),
    )
