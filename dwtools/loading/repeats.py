"""Without a key or a cursor, a row that is just like a stored one may be that row again, or a second of its kind."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import replace

import sqlalchemy as sa

from dwtools.core.errors import HaltError
from dwtools.core.names import plural
from dwtools.dialects import same
from dwtools.loading.batch import SUPERSEDED, Batch, replacing
from dwtools.loading.changeset import ACTION, ChangeSet
from dwtools.loading.conformed import Conformed
from dwtools.loading.suspense.ledger_rows import raw_values
from dwtools.loading.target import Target
from dwtools.tables.staged import NUMBER, Staged


def digest_of(staged: Staged) -> str:
    """Return a digest of a batch's rows, in any order, followed by one of its name."""
    total = staged.workspace.scalar(sa.select(sa.func.sum(sa.func.md5_number_lower(raw_values(staged)))))
    return f"{int(total or 0) % 2**64:016x} {hashlib.sha256(staged.label.encode()).hexdigest()[:8]}"


def remembered(digests: Sequence[str], digest: str | None) -> list[str]:
    """Return the digests with a batch's own as the last, if it has one."""
    others = [other for other in digests if other != digest]
    return [*others, digest] if digest else others


def without_holding_stored(batch: Batch, target: Target, was_held: sa.FromClause, turned: Collection[str]) -> Batch:
    """Return a delivery that is read again with no row held that it has stored.

    A retry would store that row a second time.
    """
    workspace = batch.workspace
    rows = batch.rows
    is_new_fault = batch.is_suspended & (rows.c[NUMBER] >= 0) & rows.c[NUMBER].not_in(sa.select(was_held.c[NUMBER]))
    if not workspace.any(rows, is_new_fault):
        return batch
    # A value that was not converted is NULL, and one in a turned column may be spelled otherwise.
    compared = [column for column in batch.columns if column.name not in turned]
    nulls = (sa.func.bool_or(rows.c[column.name].is_(None)) for column in compared)
    ((_, *has_null),) = workspace.fetch(sa.select(sa.func.count(), *nulls).where(is_new_fault))
    compared = [column for column, is_unknown in zip(compared, has_null, strict=True) if not is_unknown]
    stored = target.snapshot(workspace, batch.columns, None)
    is_stored = sa.exists().where(same(stored, rows, compared)).select_from(stored)
    superseded = rows.c[SUPERSEDED] | (is_new_fault & is_stored)
    return replace(batch, rows=workspace.keep(replacing(rows, SUPERSEDED, superseded)))


def are_new(conformed: Conformed, paired: ChangeSet, repeats: str | None) -> bool:
    """Return whether the rows that have `paired` off with stored ones are to be added too. Halt if in doubt."""
    last = conformed.extract.last
    digest = conformed.digest
    if not (last and digest) or conformed.extract.is_complete or repeats == "same":
        return False
    rows, name = digest.split()
    good = paired.batch.good
    inserted = sa.select(paired.touched.c[NUMBER]).where(paired.touched.c[ACTION] == "insert")
    is_alike = [good.c[NUMBER] >= 0, good.c[NUMBER].not_in(inserted)]
    may_be_read_again = not conformed.staged.is_arrival  # a drop folder reads each of its files once
    is_known = may_be_read_again and digest in last.batches
    if is_known:
        if conformed.was_held is None:
            return False
        is_alike.append(good.c[NUMBER].in_(sa.select(conformed.was_held.c[NUMBER])))
    alike = conformed.batch.workspace.count(good, *is_alike)
    if not alike:
        return False
    if repeats == "new":
        return True
    is_renamed = not is_known and any(other.startswith(rows) for other in last.batches)
    has_grown = not paired.absent and all(other.endswith(name) for other in last.batches)
    if may_be_read_again and (is_renamed or has_grown):
        return False
    raise HaltError(
        f"{paired.needs[0].table.name} was not changed: {conformed.staged.label} has {plural(alike, 'row')} just like "
        "stored ones, and no key tells whether they are the same. Name key=. Or, if batches overlap, set "
        'repeats="same", and if each brings only new rows, set repeats="new".',
        option=("key", "repeats"),
    )
