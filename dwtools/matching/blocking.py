"""Blocking: the pairs that are worth comparing. They grow only in step with the rows, however common a value is."""

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.dialects import Expression, Workspace
from dwtools.matching.features import ID
from dwtools.matching.normalization import raw_sql

# Records that agree in all of a rule's parts form a block. A rule applies if the table has its first word's fields.
_RULES = [
    ("identifier", "identifier"),
    ("email", "email"),
    ("email", "left(email, 8)"),
    ("email", "right(mailbox, 5), left(domain, 2)"),
    ("email", "domain, left(mailbox, 2)"),
    ("phone", "phone"),
    ("address", "address"),
    ("company", "company"),
    ("birth", "birth"),
    ("given", "CASE WHEN given < surname THEN given || ' ' || surname ELSE surname || ' ' || given END"),
    ("given birth", "surname, left(birth, 4)"),
    ("given birth", "given, left(birth, 6)"),
    ("given birth", "left(given, 2), left(surname, 2), right(birth, 4)"),
    ("given city", "surname, city"),
    ("given city", "given, city"),
    ("given city", "surname, postcode"),
    ("given address", "left(surname, 3), left(street, 4)"),
    ("birth city", "birth, city"),
    ("birth city", "left(birth, 6), city"),
    ("address city", "house, postcode"),
    ("company city", "left(company, 4), city"),
]
_SORTED_BY = ("company", "surname", "given", "birth", "address", "email", "city")
_WHOLE = 16  # a block of up to this many is compared in full
_NEIGHBOURS = 4  # in a larger one, each record is compared with the next few, in the order of their values


def candidate_pairs(workspace: Workspace, rows: sa.FromClause) -> sa.TableClause:
    """Return the pairs of records that share a block, as Splink takes them."""
    rules = [f"[{parts}]" for needs, parts in _RULES if all(field in rows.c for field in needs.split())]
    keys = [raw_sql(f"CASE WHEN list_count({rule}) = len({rule}) THEN hash({rule}) END") for rule in rules]
    keys += [raw_sql(f"hash(unnest(list_distinct({c.name})))") for c in rows.c if c.name.endswith("_list")]
    order = [*(rows.c[name] for name in _SORTED_BY if name in rows.c), rows.c[ID]]
    ranked = workspace.keep(sa.select(rows, func.row_number().over(order_by=order).label("place")))
    found = (_pairs(workspace, ranked, key) for key in keys or [sa.null()])
    pairs = sa.union_all(*map(sa.select, found)).subquery()
    return workspace.keep(sa.select(sa.literal("0").label("match_key"), *pairs.c).distinct())


def _pairs(workspace: Workspace, rows: sa.FromClause, key: Expression) -> sa.TableClause:
    """Return the pairs that one blocking key gives.

    The records are sorted by block, and each is paired with those at the next few positions, if in its own block.
    """
    keyed = sa.select(rows.c[ID], rows.c.place, key.label("block")).subquery()
    position = func.row_number().over(order_by=[keyed.c.block, keyed.c.place]).label("seq")
    size = func.count().over(partition_by=keyed.c.block).label("size")
    blocks = workspace.keep(sa.select(keyed.c[ID], keyed.c.block, position, size).where(keyed.c.block.is_not(None)))
    reach = sa.case((blocks.c.size <= _WHOLE, blocks.c.size - 1), else_=_NEIGHBOURS)
    ahead = func.unnest(func.generate_series(blocks.c.seq + 1, blocks.c.seq + reach)).label("seq")
    near = sa.select(blocks.c[ID], blocks.c.block, ahead).subquery()
    ends = near.c[ID], blocks.c[ID]
    select = sa.select(func.least(*ends).label("join_key_l"), func.greatest(*ends).label("join_key_r"))
    return workspace.keep(select.where(near.c.seq == blocks.c.seq, near.c.block == blocks.c.block))
