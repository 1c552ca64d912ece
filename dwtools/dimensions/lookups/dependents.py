"""What a dimension's changes do to its placeholders, to its old keys and to the tables that point to it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import sqlalchemy as sa

from dwtools.dialects import TableName, same
from dwtools.dimensions.layout import FROM, KEY
from dwtools.dimensions.lookups.key_lookup import SINCE, UNTIL, spans
from dwtools.dimensions.lookups.members import Members
from dwtools.dimensions.lookups.pending_versions import PendingVersions, pending_versions
from dwtools.dimensions.lookups.rekeying import rekey
from dwtools.ledger.lookups import Reference
from dwtools.ledger.schema import REDIRECTS
from dwtools.loading.attempt import Attempt
from dwtools.loading.changeset import Change
from dwtools.loading.target import Target
from dwtools.tables.database import locate, table_name


def _redirects(attempt: Attempt, members: Members, pending: PendingVersions) -> list[Change]:
    """Return the changes to `dw_redirects`.

    Each key that goes leads to the version that now answers for its start, as do the keys that led to it.
    """
    workspace = members.workspace
    removed = pending.removed
    if not workspace.any(removed):
        return []
    found = spans(workspace, members.with_added(pending.versions), members.key)
    start = removed.c[FROM.name]
    moves = workspace.keep(
        sa.select(removed.c[KEY.name].label("old_key"), found.c[KEY.name].label("new_key")).where(
            same(removed, found, members.key), start.is_(None) | ((start >= found.c[SINCE]) & (start < found.c[UNTIL]))
        )
    )
    ours = {"table_name": members.name, "load_id": attempt.entry.load_id}
    changes = [Change("insert", REDIRECTS.name, REDIRECTS.rows(workspace, ours | dict(moves.c.items())))]
    if attempt.ledger.has(REDIRECTS):
        columns = REDIRECTS.pick("table_name", "old_key", "new_key")
        raw = attempt.ledger.session.stored(workspace, REDIRECTS.name, columns, None).table
        onward = sa.select(raw.c.v1.label("old_key"), moves.c.new_key).where(
            raw.c.v0 == members.name, raw.c.v2 == moves.c.old_key
        )
        rows = REDIRECTS.rows(workspace, ours | dict(workspace.keep(onward).c.items()))
        # A key that left a subset may have come back.
        back = REDIRECTS.rows(workspace, {"table_name": members.name, "old_key": pending.versions.c[KEY.name]})
        by = ("table_name", "old_key")
        changes = [Change("update", REDIRECTS.name, rows, by), Change("delete", REDIRECTS.name, back, by), *changes]
    return changes


def rekey_dependents(
    attempt: Attempt, members: Members, references: Sequence[Reference], keys: sa.FromClause | None
) -> tuple[list[Change], Counter[TableName]]:
    """Return the changes that re-key the rows which have some natural `keys`, or all, and each table's count."""
    session = attempt.ledger.session
    changes = []
    counts = Counter[TableName]()
    attempt.hold("rows", *(reference.table_name for reference in references))
    for reference in references:
        table = Target.open(session, *locate(session, table_name(reference.table_name)))
        if reference.column_name in table.columns:
            own = rekey(members, reference, table, keys)
            counts[table.name] += max((change.expected or 0 for change in own), default=0)
            changes += own
    return changes, Counter({name: count for name, count in counts.items() if count})


@dataclass(frozen=True)
class WithDependents:
    """A dimension's changes, together with those that they cause."""

    changes: list[Change]
    completed: int = 0  # inferred members whose rows have arrived
    removed: int = 0  # versions that are merged or removed
    rekeyed: Counter[TableName] = field(default_factory=Counter)


def plan_dependents(
    attempt: Attempt, members: Members, references: Sequence[Reference], changes: Sequence[Change], is_afresh: bool
) -> WithDependents:
    """Return a dimension's changes with the re-keying and the redirects that they need, in the order of applying.

    A table that starts afresh has lost the rows that its facts pointed to, so all of those facts are looked up again.
    """
    pending = pending_versions(members, changes)
    if is_afresh:
        members.expected = members.with_other_members(pending.keys, pending.versions)
        keys = None
    else:
        members.expected = pending.versions
        keys = pending.keys
    rekeying, rekeyed = rekey_dependents(attempt, members, references, keys)
    removed = members.workspace.count(pending.removed, pending.removed.c[KEY.name] >= 0)
    ordered = [*pending.changes, *rekeying, *pending.last, *_redirects(attempt, members, pending)]
    return WithDependents(ordered, pending.completed, removed, rekeyed)
