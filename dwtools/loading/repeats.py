"""Without a key or a cursor, a row that is just like a stored one may be that row again, or a second of its kind."""

import hashlib
from collections.abc import Sequence

import sqlalchemy as sa

from dwtools.core.errors import HaltError
from dwtools.core.names import plural
from dwtools.loading.changes import ChangeSet
from dwtools.loading.intake import Intake
from dwtools.loading.suspense import raw_values
from dwtools.tables.staged import NUMBER, Staged

_REMEMBERED = 1000  # batches


def digest_of(staged: Staged) -> str:
    """Of a batch's rows, in any order, and then of its name."""
    total = staged.workspace.scalar(sa.select(sa.func.sum(sa.func.md5_number_lower(raw_values(staged)))))
    return f"{int(total or 0) % 2**64:016x} {hashlib.sha256(staged.label.encode()).hexdigest()[:8]}"


def remembered(digests: Sequence[str], digest: str | None) -> list[str]:
    return [*(other for other in digests if other != digest), *filter(None, [digest])][-_REMEMBERED:]


def are_new(intake: Intake, paired: ChangeSet, repeats: str | None) -> bool:
    """Whether the rows that have `paired` off with stored ones are to be added all the same. In doubt, it halts."""
    last, digest = intake.capture.last, intake.digest
    if not (last and digest) or intake.capture.is_complete or repeats == "same":
        return False
    may_be_read_again = not intake.staged.is_arrival  # a drop folder reads each of its files once
    if may_be_read_again and digest in last.batches:
        return False
    good, (rows, name) = paired.batch.good, digest.split()
    alike = intake.batch.workspace.count(good, good.c[NUMBER] >= 0, good.c[NUMBER].not_in(paired.written))
    if not alike:
        return False
    if repeats == "new":
        return True
    is_renamed = any(other.startswith(rows) for other in last.batches)
    has_grown = not paired.absent and all(other.endswith(name) for other in last.batches)
    if may_be_read_again and (is_renamed or has_grown):
        return False
    raise HaltError(
        f"{paired.needs[0].table.name} was not changed: {intake.staged.label} has {plural(alike, 'row')} just like "
        "stored ones, and no key tells whether they are the same. Name key=. Or, if batches overlap, set "
        'repeats="same", and if each brings only new rows, set repeats="new".'
    )
