"""What becomes of the rows that a table's own constraints refuse: a source's row is held, and a stored row stays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core.names import plural
from dwtools.core.notes import attention_note
from dwtools.dialects import Expression, Rows, same
from dwtools.dialects.constraints import ForeignKey, Refusal, foreign_keys, unique_rules
from dwtools.loading.batch import Batch
from dwtools.loading.changeset import Change, ChangeSet
from dwtools.loading.constraint_search import PLACE, Refused
from dwtools.loading.target import Target
from dwtools.tables.staged import NUMBER, REASON

_RULE = "dw__rule"
_COPIES = "dw__copies"


@dataclass(frozen=True)
class RefusedRows:
    """Some of a change's rows, each with the words for the rule that refuses it."""

    change: Change
    rows: sa.FromClause


def refused_rows(refused: Refused, target: Target) -> Iterator[RefusedRows]:
    """Yield the refused rows of the target itself. Those of other tables stand for no row of the source."""
    keys = foreign_keys(target.session, target.name)
    unique = unique_rules(target.session, target.name)
    for queue, places in refused.items():
        change = queue.change
        if change.table != target.name:
            continue
        workspace = change.rows.workspace
        rules = [_rule(refusal, change, keys, unique) for refusal in places.values()]
        listed = pa.table({PLACE: list(places), _RULE: rules})
        found = workspace.receive(listed.schema, listed.to_batches())
        select = sa.select(queue.rows, found.c[_RULE]).where(queue.rows.c[PLACE] == found.c[PLACE])
        yield RefusedRows(change, workspace.keep(select))


def _rule(refusal: Refusal, change: Change, keys: Sequence[ForeignKey], unique: Sequence[str]) -> str:
    """Return the words for a constraint. Where the engine does not say which it was, name all that it may have been."""
    if refusal.rule == "UNIQUE" and unique:
        named = [rule for rule in unique if (refusal.name or "") in rule]
        return str(replace(refusal, name=" or ".join(named or unique)))
    if refusal.rule != "FOREIGN KEY" or refusal.name:
        return str(refusal)
    table = change.table.name.casefold()
    names = []
    for key in keys:
        needs_parent = change.action != "delete" and key.table.casefold() == table
        has_children = change.action != "insert" and key.parent.casefold() == table
        if needs_parent or has_children:
            names.append(f"{key.table}.{', '.join(key.columns)} to {key.parent}")
    return str(replace(refusal, name=" or ".join(names) or None))


def source_rows(
    refused: RefusedRows, read: Batch, planned: ChangeSet, target: Target, has_history: bool, whole_keys: bool
) -> sa.FromClause | None:
    """Return the NUMBER of each row that was `read` and is to be held for a refusal, and its REASON.

    A key may have several rows. That is then the one with the refused values, or all of them if none has, or if
    `whole_keys` says so.
    """
    if read.key:
        found = _by_key(refused, read, planned, target, has_history, whole_keys)
    else:
        found = _by_value(refused, planned)
    if found is None:
        return None
    rows = found.subquery()
    reason = func.concat(f"{target.name} refused this row, by ", func.min(rows.c[_RULE]), ". Correct it, or the table.")
    return read.workspace.keep(sa.select(rows.c[NUMBER], reason.label(REASON)).group_by(rows.c[NUMBER]))


def _by_key(
    refused: RefusedRows, read: Batch, planned: ChangeSet, target: Target, has_history: bool, whole_keys: bool
) -> sa.SelectBase | None:
    key = read.key
    rows = _with_key(refused, read, target)
    if rows is None:
        return None

    def matching(good: sa.FromClause, names: Sequence[str]) -> sa.Select[tuple[object, ...]]:
        select = sa.select(good.c[NUMBER], rows.c[_RULE], *(good.c[column.name] for column in key))
        select = select.where(same(good, rows, names))
        if has_history:  # a key's other rows are in its history already
            return select.where(good.c[NUMBER].in_(sa.select(planned.touched.c[NUMBER])))
        return select

    names = [column.name for column in key]
    of_key = matching(read.good, names)
    if planned.made or (whole_keys and not has_history):
        return of_key
    exact = read.workspace.keep(matching(planned.batch.good, [*names, *_shared(refused.change, planned.batch)]))
    return sa.union_all(sa.select(exact), of_key.where(~sa.exists().where(same(exact, read.good, key))))


def _shared(change: Change, batch: Batch) -> list[str]:
    """Return the columns that a change writes just as the batch has them."""
    written = {(column.name, column.type) for column in change.rows.columns}
    return [column.name for column in batch.columns if (column.name, column.type) in written]


def _with_key(refused: RefusedRows, batch: Batch, target: Target) -> sa.FromClause | None:
    """Return the refused rows with the batch's key, or None if that cannot be found.

    A dimension's versions are changed by their surrogate keys, so their own keys must be looked up.
    """
    change = refused.change
    rows = refused.rows
    lacked = [column for column in batch.key if column.name not in rows.c]
    if not lacked:
        return rows
    if change.action == "insert" or not change.key or not all(column.name in target.columns for column in lacked):
        return None
    by = tuple(column for column in change.rows.columns if column.name in change.key)
    near = Rows(batch.workspace, sa.select(*(rows.c[column.name] for column in by)), by)
    stored = target.snapshot(batch.workspace, [*by, *lacked], near)
    select = sa.select(rows, *(stored.c[column.name] for column in lacked)).where(same(rows, stored, by))
    return batch.workspace.keep(select)


def _by_value(refused: RefusedRows, planned: ChangeSet) -> sa.SelectBase | None:
    """Select the batch's rows that are like the refused ones. Only so many copies are held as were refused."""
    names = _shared(refused.change, planned.batch)
    if not names or planned.made:
        return None
    values = [refused.rows.c[name] for name in names]
    counted = sa.select(*values, func.count().label(_COPIES), func.min(refused.rows.c[_RULE]).label(_RULE))
    alike = counted.group_by(*values).subquery()
    good = planned.batch.good
    from_last = func.row_number().over(partition_by=[good.c[name] for name in names], order_by=good.c[NUMBER].desc())
    select = sa.select(good.c[NUMBER], alike.c[_RULE], (from_last <= alike.c[_COPIES]).label("is_refused"))
    written = select.where(same(good, alike, names), good.c[NUMBER].in_(planned.written)).subquery()
    return sa.select(written).where(written.c.is_refused)


def absent_rows(refused: RefusedRows, planned: ChangeSet) -> RefusedRows | None:
    """Return the refused deletes of rows that the source lacks. Other deletes make way for a row, and cannot wait."""
    change = refused.change
    if change.action != "delete" or planned.lacking is None:
        return None
    lacking = planned.lacking.subquery()
    if not all(name in lacking.c for name in change.key):
        return None
    select = sa.select(refused.rows).where(sa.exists().where(same(lacking, refused.rows, change.key)))
    for other in planned.changes:
        if other.table == change.table and other.action == "insert":
            select = select.where(~_is_among(refused.rows, other.rows.select.subquery(), change.key))
    rows = change.rows.workspace.keep(select)
    return RefusedRows(change, rows) if change.rows.workspace.any(rows) else None


def _is_among(rows: sa.FromClause, others: sa.FromClause, key: Sequence[str]) -> Expression:
    return sa.exists().where(same(rows, others, key)) if all(name in others.c for name in key) else sa.false()


def without_deletes(planned: ChangeSet, staying: RefusedRows) -> ChangeSet:
    """Return a change set in which some absent rows stay, with a note that they need attention."""
    if planned.lacking is None:
        return planned
    workspace = planned.batch.workspace
    table = staying.change.table
    key = staying.change.key
    lacking = planned.lacking.subquery()
    changes = []
    spared = 0
    for change in planned.changes:
        if (change.action, change.table, change.key) != ("delete", table, key):
            changes.append(change)
            continue
        given = change.rows.select.subquery()
        count = workspace.count(lacking, _is_among(lacking, staying.rows, key), _is_among(lacking, given, key))
        rows = replace(change.rows, select=sa.select(given).where(~_is_among(given, staying.rows, key)))
        expected = None if change.expected is None else change.expected - count
        if expected != 0:
            changes.append(replace(change, rows=rows, expected=expected))
        spared += count
    if not spared:
        return planned
    rule = workspace.scalar(sa.select(func.min(staying.rows.c[_RULE])))
    note = attention_note(
        f"{table} still has {plural(spared, 'row')} that its source lacks: the delete was refused by {rule}. "
        'Remove what is in the way, or set missing="keep".'
    )
    planned = replace(
        planned,
        changes=tuple(changes),
        deleted=planned.deleted - spared,
        absent=max(planned.absent - spared, 0),
        lacking=sa.select(lacking).where(~_is_among(lacking, staying.rows, key)),
        spared=planned.spared + spared,
    )
    return planned.then([], notes=[note])
