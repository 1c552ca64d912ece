"""Which pairs are worth comparing. Their number grows only in step with the rows, however common a value is."""

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.conforming.matching.features import ID
from dwtools.conforming.matching.spelling import written
from dwtools.dialects import Workspace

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
    ranked = workspace.keep(sa.select(rows.c[ID], func.row_number().over(order_by=order).label("place")))
    found = []
    for key in keys or [sa.null()]:
        keyed = sa.select(rows.c[ID], key.label("block"), ranked.c.place).where(rows.c[ID] == ranked.c[ID]).subquery()
        members = func.list(keyed.c[ID]).aggregate_order_by(keyed.c.place).label("members")
        blocks = sa.select(members).where(keyed.c.block.is_not(None)).group_by(keyed.c.block).having(func.count() > 1)
        found.append(blocks)
    reach = f"CASE WHEN len(members) <= {_WHOLE} THEN {_WHOLE} ELSE {_NEIGHBOURS} END"
    windows = f"list_transform(members, lambda one, i: {{'one': one, 'others': members[i + 1 : i + {reach}]}})"
    each = sa.select(written(f"unnest({windows})").label("near")).select_from(sa.union(*found).subquery())
    ends = written("near.one").label("one"), written("unnest(near.others)").label("other")
    pairs = sa.select(*ends).select_from(each.subquery()).subquery()
    low, high = func.least(*pairs.c).label("join_key_l"), func.greatest(*pairs.c).label("join_key_r")
    return workspace.keep(sa.select(sa.literal("0").label("match_key"), low, high).distinct())
