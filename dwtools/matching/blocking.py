"""Which pairs are worth comparing. Their number grows only in step with the rows, however common a value is."""

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.dialects import Expression, Workspace
from dwtools.matching.features import ID
from dwtools.matching.normalization import written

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


def candidates(workspace: Workspace, rows: sa.FromClause) -> sa.TableClause:
    """The pairs, as Splink takes them."""
    rules = [f"[{parts}]" for needs, parts in _RULES if all(field in rows.c for field in needs.split())]
    keys = [written(f"CASE WHEN list_count({rule}) = len({rule}) THEN hash({rule}) END") for rule in rules]
    keys += [written(f"hash(unnest(list_distinct({c.name})))") for c in rows.c if c.name.endswith("_list")]
    order = [*(rows.c[name] for name in _SORTED_BY if name in rows.c), rows.c[ID]]
    ranked = workspace.keep(sa.select(rows, func.row_number().over(order_by=order).label("place")))
    found = (_pairs(workspace, ranked, key) for key in keys or [sa.null()])
    pairs = sa.union_all(*map(sa.select, found)).subquery()
    return workspace.keep(sa.select(sa.literal("0").label("match_key"), *pairs.c).distinct())


def _pairs(workspace: Workspace, rows: sa.FromClause, key: Expression) -> sa.TableClause:
    """With the blocks laid end to end, each record is paired with those in the next few seats."""
    keyed = sa.select(rows.c[ID], rows.c.place, key.label("block")).subquery()
    seat = func.row_number().over(order_by=[keyed.c.block, keyed.c.place]).label("seat")
    size = func.count().over(partition_by=keyed.c.block).label("size")
    seated = workspace.keep(sa.select(keyed.c[ID], keyed.c.block, seat, size).where(keyed.c.block.is_not(None)))
    reach = sa.case((seated.c.size <= _WHOLE, seated.c.size - 1), else_=_NEIGHBOURS)
    ahead = func.unnest(func.generate_series(seated.c.seat + 1, seated.c.seat + reach)).label("seat")
    near = sa.select(seated.c[ID], seated.c.block, ahead).subquery()
    ends = near.c[ID], seated.c[ID]
    select = sa.select(func.least(*ends).label("join_key_l"), func.greatest(*ends).label("join_key_r"))
    return workspace.keep(select.where(near.c.seat == seated.c.seat, near.c.block == seated.c.block))
