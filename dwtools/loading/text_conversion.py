"""Columns that are turned to text.

Their stored values are then spelled as dwtools spells them, such as 1.50 where a file has 1.5.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core import types
from dwtools.core.errors import HaltError
from dwtools.core.names import ROW_ID
from dwtools.core.types import Column, Kind, Type
from dwtools.dialects import Expression, Raw, as_text, same
from dwtools.ledger.positions import FormerType
from dwtools.loading.batch import Batch
from dwtools.loading.conformed import Conformed
from dwtools.loading.extract_plan import Capabilities, ExtractPlan
from dwtools.loading.target import Target
from dwtools.tables.conversion.rows import convert
from dwtools.tables.conversion.text import ParseFormat
from dwtools.tables.staged import NUMBER, REASON, Staged

GIVEN = "dw__given"
STORED = "dw__stored"
_AGE = Column("dw__age", types.INTEGER)
_COPIES = "dw__copies"


def other_spellings(conformed: Conformed, text: Expression, type: Type, is_declared: bool = True) -> sa.FromClause:
    """Return each distinct text as GIVEN, beside its value's spelling as STORED in a type, where the two differ."""
    workspace = conformed.batch.workspace
    texts = workspace.keep(sa.select(text.label("t0")).where(text.is_not(None)).distinct(), numbered=True)
    raw = Raw(workspace.view(sa.select(texts.c.t0, texts.c.rowid)), (Column(STORED, types.UNKNOWN),))
    # Values are read as earlier files' were. If none of those showed a format, no stored value depends on it.
    parse_format = ParseFormat(conformed.parse_format.date_order or "dmy", conformed.parse_format.decimal or ".")
    staged = Staged(workspace, conformed.staged.label, raw, replace(conformed.staged.spelling, given=parse_format))
    if is_declared:
        typed = convert(staged, declared={STORED: type}).rows
    else:
        typed = convert(staged, stored={STORED: type}, key=[STORED] if conformed.batch.key else [], widens=False).rows
    stored = as_text(typed.c[STORED], type)
    select = sa.select(texts.c.t0.label(GIVEN), stored.label(STORED))
    return workspace.keep(select.where(typed.c[NUMBER] == texts.c.rowid, stored != texts.c.t0))


def turned_columns(extract: ExtractPlan, batch: Batch, target: Target) -> dict[str, FormerType]:
    """Return the columns that identify rows, and that this load or an earlier one has turned to text.

    Without a key, every column identifies a row.
    """
    if not target.rows:
        return {}
    known = extract.last.turned if extract.last else {}
    declared_before = extract.last.options.get("types", {}) if extract.last else {}
    turned = {}
    for column in batch.key or batch.columns:
        stored = target.columns.get(column.name)
        if stored is None or column.type != types.TEXT:
            continue
        if stored.type not in (types.TEXT, types.UNKNOWN) and extract.declared.get(column.name) == types.TEXT:
            was_declared = column.name in declared_before
            turned[column.name] = FormerType(
                type=str(stored.type), was_declared=was_declared, last_row=target.last_row_id()
            )
        elif column.name in known:
            turned[column.name] = known[column.name]
    return turned


def turned_spellings(conformed: Conformed, target: Target) -> dict[str, sa.FromClause]:
    """Return, for each of those columns, the batch's texts that it would have stored otherwise, if there are any."""
    found = {}
    for name, former in turned_columns(conformed.extract, conformed.batch, target).items():
        type = types.parse_type(former["type"])
        spellings = other_spellings(conformed, conformed.batch.rows.c[name], type, former["was_declared"])
        if conformed.batch.workspace.any(spellings):
            found[name] = spellings
    return found


def with_stored_spellings(rows: sa.FromClause, spellings: Mapping[str, sa.FromClause]) -> sa.FromClause:
    """Add to the rows each of these columns as it was spelled before it was turned, under its `as_stored` name."""
    select = sa.select(rows)
    joined = rows
    for name, texts in spellings.items():
        joined = joined.outerjoin(texts, texts.c[GIVEN] == rows.c[name])
        select = select.add_columns(func.coalesce(texts.c[STORED], rows.c[name]).label(as_stored(name)))
    return select.select_from(joined).subquery() if spellings else rows


@dataclass(frozen=True)
class Respelling:
    """How the rows of a table without a key pair off with those that it stored before some columns were turned."""

    spellings: Mapping[str, sa.FromClause]
    last_rows: Mapping[str, int]  # for each of those columns, the highest `dw_row` when it was turned

    @classmethod
    def of(cls, conformed: Conformed, target: Target) -> "Respelling | None":
        if not (spellings := turned_spellings(conformed, target)):
            return None
        turned = turned_columns(conformed.extract, conformed.batch, target)
        return cls(spellings, {name: turned[name]["last_row"] for name in spellings})

    @property
    def _conversions(self) -> list[int]:
        """The highest `dw_row` at each conversion to text, the latest first."""
        return sorted(set(self.last_rows.values()), reverse=True)

    def sides(
        self, new: sa.FromClause, old: sa.FromClause, columns: Sequence[Column], apart: str
    ) -> tuple[sa.FromClause, sa.FromClause, list[Column]]:
        """Return both sides with the columns by which they pair off, and those columns.

        A stored row's age is the number of conversions since it was stored. It has its source's spelling in all the
        other columns. A new row gets the lowest age at which a stored row is left for it, among those not set `apart`.
        """
        paired_on = [replace(c, name=as_stored(c.name)) if c.name in self.spellings else c for c in columns]
        paired_on.append(_AGE)
        is_from_before = (sa.case((old.c[ROW_ID] <= last_row, 1), else_=0) for last_row in self._conversions)
        conversions_since = sum(is_from_before, sa.literal(0))
        old = self._as_of_age(sa.select(old, conversions_since.label(_AGE.name)).subquery())
        alike = [old.c[column.name] for column in paired_on]
        stock = sa.select(*alike, func.count().label(_COPIES)).where(old.c[REASON].is_(None)).group_by(*alike)
        stored = stock.subquery()

        names = new.c.keys()
        new = sa.select(new, sa.literal(0).label(_AGE.name)).subquery()
        for _ in self._conversions:
            rows = self._as_of_age(new)
            alike = [rows.c[apart], *(rows.c[column.name] for column in paired_on)]
            copy = func.row_number().over(partition_by=alike, order_by=rows.c[NUMBER])
            is_left_over = copy > func.coalesce(stored.c[_COPIES], 0)
            age = rows.c[_AGE.name] + sa.case((is_left_over, 1), else_=0)
            select = sa.select(*(rows.c[name] for name in names), age.label(_AGE.name))
            new = select.select_from(rows.outerjoin(stored, same(rows, stored, paired_on))).subquery()
        return self._as_of_age(new), old, paired_on

    def _as_of_age(self, rows: sa.FromClause) -> sa.FromClause:
        """Add each turned column under its `as_stored` name, spelled as a stored row of that age would have it."""
        both = with_stored_spellings(rows, self.spellings)
        chosen = {}
        for name, last_row in self.last_rows.items():
            is_from_before = both.c[_AGE.name] > self._conversions.index(last_row)
            chosen[as_stored(name)] = sa.case((is_from_before, both.c[as_stored(name)]), else_=both.c[name])
        return sa.select(*(chosen.get(column.name, column).label(column.name) for column in both.c)).subquery()


def as_stored(name: str) -> str:
    return f"{STORED}_{name}"


def halt_for_turned_key(conformed: Conformed, target: Target, capabilities: Capabilities) -> None:
    """Halt if a key column is or was turned to text, and a stored row might therefore not be known again.

    The spelling cannot be guessed: 250.1 and 250.10 may be two codes.
    """
    batch = conformed.batch
    workspace = batch.workspace
    turned = turned_columns(conformed.extract, batch, target)
    # A later batch may bring any stored key, and only a whole number has one usual spelling.
    doubtful = [name for name in turned if _has_many_spellings(target.columns[name].type)]
    spellings = turned_spellings(conformed, target)
    if not doubtful and not spellings:
        return

    stored = _present_rows(conformed, target, capabilities.current_flag)
    is_doubted = [~sa.exists().where(same(batch.rows, stored, batch.key))]
    if not doubtful:
        known = _present_rows(conformed, target, capabilities.current_flag)
        unknown = sa.select(batch.rows).where(~sa.exists().where(same(known, batch.rows, batch.key)))
        rows = with_stored_spellings(workspace.keep(unknown), spellings)
        parts = ((c.name, as_stored(c.name) if c.name in spellings else c.name) for c in batch.key)
        is_doubted.append(sa.exists().where(*(stored.c[own].is_not_distinct_from(rows.c[new]) for own, new in parts)))
    if workspace.any(stored, *is_doubted):
        name = next(iter(doubtful or spellings))
        whole = 'Load all of the source once with missing="delete" and full=True, or else load'
        raise HaltError(
            f"{target.name} was not changed: {name!r} is in its key, and was stored as {turned[name]['type']}. As "
            f"text, stored keys may not be spelled as in {conformed.staged.label}, so their rows would be taken for "
            f"others. {'Load' if capabilities.keeps else whole} into a new table.",
            option="types",
        )


def _present_rows(conformed: Conformed, target: Target, current_flag: Column | None) -> sa.FromClause:
    """Return the keys of the stored rows or, in a table with history, of the current ones."""
    batch = conformed.batch
    if current_flag is None or current_flag.name not in target.columns:
        return target.snapshot(batch.workspace, batch.key, None)
    versions = target.snapshot(batch.workspace, [*batch.key, current_flag], None)
    return sa.select(versions).where(versions.c[current_flag.name]).subquery()


def _has_many_spellings(stored: Type) -> bool:
    is_whole_number = stored.kind in (Kind.INTEGER, Kind.DECIMAL) and not stored.scale
    return stored != types.TEXT and not is_whole_number
