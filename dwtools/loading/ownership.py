"""Which load a table belongs to."""

import hashlib
import os
import re
from collections.abc import Collection, Sequence
from typing import Literal

from dwtools.core.errors import ConfigError, OwnershipError
from dwtools.core.names import AUDIT_KEY
from dwtools.dialects import Query
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.lookups import read_references
from dwtools.ledger.positions import EVENTS_SOURCE, FILE_SOURCE, HOME, Owner, Position, query_source, table_source
from dwtools.loading.target import Target
from dwtools.tables.table import Reading


def describe(
    reading: Reading,
    target: Target,
    kind: str,
    key: Sequence[str],
    cursor: str | None,
    capture: str | None,
    keeps: Literal["history", "members"] | None,
) -> Owner:
    """Describe a load as the owner of its table."""
    places = []
    source = EVENTS_SOURCE if capture else FILE_SOURCE
    if reading.remote:
        session, relation = reading.remote
        here = target.session.address
        there = session.address
        places = [there.place]
        if there.place == here.place:
            if relation == target.name:
                raise ConfigError(f"{relation} cannot be loaded from itself. Name another table.")
            places.append(HOME)
        elif there.path and here.path and there.path.anchor == here.path.anchor:  # so the project can be moved
            places.append(os.path.relpath(there.path, here.path.parent))
        schema = session.default_schema()
        if isinstance(relation, Query):  # a digest, since SQL may hold values. Its layout is no part of it.
            sql = re.sub(r"""('[^']*'|"[^"]*"|--.*\n)|\s+""", lambda found: found[1] or " ", relation.sql)
            source = query_source(hashlib.sha256(sql.encode()).hexdigest()[:16], schema)
        else:
            source = table_source(relation.schema or schema, relation.name)
    return Owner(
        kind=kind,
        places=places,
        source=source,
        key=sorted(column.casefold() for column in key),
        cursor=cursor and cursor.casefold(),
        capture=capture,
        keeps=keeps,
    )


def claim(target: Target, position: Position | None, owner: Owner, adopt: bool) -> Position | None:
    """Return the position to go on from, or None to start afresh. Refuse a table that has another load's rows."""
    if AUDIT_KEY not in target.columns:  # the table that the ledger knew has been dropped
        position = None
    difference = _difference(position, owner)
    if position and target.rows and (keeps := position.owner.keeps):
        was = position.owner.kind
        now = owner.kind
        both_keep_history = keeps == "history" and owner.keeps == "history"
        if was != now and not both_keep_history:
            raise ConfigError(
                f"{target.name} is a dimension, whose {keeps} dw.{now} would destroy. Load it with dw.{was}."
            )
    if difference and target.rows and not adopt:
        raise OwnershipError(
            f"{target.name} {difference}. Load into another table, or pass adopt=True to make this load its owner "
            "(dry_run=True shows what that would change).",
            option="adopt",
        )
    return None if difference else position


def refuse_stale_keys(ledger: Ledger, target: Target, given: Collection[str], kind: str) -> None:
    """Refuse to let a load that looks nothing up take over a table, if that would leave its keys to go stale."""
    for reference in read_references(ledger, table_name=str(target.name)):
        if (name := reference.column_name) in target.columns and name not in given:
            raise ConfigError(
                f"{target.name}.{name} points to {reference.dimension}, and dw.{kind} would not keep it right. "
                f"Load the table with dw.{reference.kind}, or drop that column first."
            )


def _difference(position: Position | None, wanted: Owner) -> str | None:
    """Return why the table is not this load's, or None if it is."""
    if position is None:
        return "holds rows that dwtools did not load"
    bound = position.owner
    if bound.kind != wanted.kind:
        return f"was loaded by dw.{bound.kind}, not by dw.{wanted.kind}"
    if bound.source != wanted.source or (bound.places and not set(bound.places) & set(wanted.places)):
        return f"was loaded from {_source(bound)}, not from {_source(wanted)}"
    if bound.key != wanted.key:
        return f"was loaded with {_key(bound)}, not with {_key(wanted)}"
    return None


def _source(owner: Owner) -> str:
    return " in ".join([owner.source, *owner.places[:1]])


def _key(owner: Owner) -> str:
    return f"the key ({', '.join(owner.key)})" if owner.key else "no key"
