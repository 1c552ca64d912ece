"""How likely two different entities are to share a value. A small table says little, so a prior belief is mixed in."""

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.conforming.matching.spelling import adding
from dwtools.dialects import Expression, Workspace

# Among how many equally likely values each is believed to be drawn, before the table is seen.
_VARIETY = {
    "given": 150,
    "surname": 1000,
    "birth": 20_000,
    "company": 20_000,
    "address": 20_000,
    "city": 20,
    "postcode": 200,
    "email": 1_000_000,
    "phone": 1_000_000,
    "identifier": 10_000_000,
}
# Fields that tell a value's owners apart, and the fields that each would only repeat.
_TELLING = {"whole": ("given", "surname"), "birth": (), "email": ("domain",), "identifier": (), "company": ()}
_PERSONAL = {"email": ("mailbox", "domain", "email_list"), "phone": ("phone_list",), "identifier": ("identifier_list",)}
_MOST_OWNERS = 8  # of a personal value. With more it is a switchboard's, or a placeholder.
_SPIKE = 20  # times the usual number of people with one birth date
_ENOUGH = 50  # birth dates, to show their range


def _owners(rows: sa.FromClause, field: str) -> sa.SelectBase:
    """Each value, and about how many entities have it. Copies of a record must not make its own values seem common."""
    telling = [rows.c[name] for name, repeats in _TELLING.items() if name in rows.c and field not in (name, *repeats)]
    estimates = (func.count(each.distinct()) * func.count() / func.nullif(func.count(each), 0) for each in telling)
    owners = sa.cast(func.floor(func.least(func.count(), *estimates)), sa.BigInteger).label("owners")
    return sa.select(rows.c[field].label("value"), owners).where(rows.c[field].is_not(None)).group_by(rows.c[field])


def weigh(workspace: Workspace, rows: sa.FromClause) -> tuple[sa.TableClause, dict[str, sa.TableClause]]:
    """The rows without the values that too many share, and for each field its values' frequencies, in tf_FIELD."""
    owners = {field: workspace.keep(_owners(rows, field)) for field in (*_VARIETY, "domain") if field in rows.c}
    totals = {field: int(workspace.scalar(sa.select(func.sum(table.c.owners))) or 0) for field, table in owners.items()}
    variety = _VARIETY | ({"birth": _days(workspace, rows)} if "birth" in rows.c else {})

    cleared: dict[str, str] = {}
    limits = dict.fromkeys(_PERSONAL, _MOST_OWNERS)
    limits["birth"] = _SPIKE * (1 + totals.get("birth", 0) // variety["birth"])
    for field in limits.keys() & owners.keys():
        shared = f"{field} IN (SELECT value FROM {owners[field].name} WHERE owners > {limits[field]})"
        names = (field, *_PERSONAL.get(field, ("born",)))
        cleared |= {name: f"CASE WHEN NOT {shared} THEN {name} END" for name in names if name in rows.c}
    for field in (field for field in ("given", "surname", "domain") if field in rows.c):
        cleared[f"{field}_owners"] = f"coalesce((SELECT owners FROM {owners[field].name} WHERE value = {field}), 0)"
    owners.pop("domain", None)
    if "given" in rows.c:
        both = sa.union_all(sa.select(owners["given"]), sa.select(owners["surname"])).subquery()  # they get swapped
        pooled = sa.select(both.c.value, func.max(both.c.owners).label("owners")).group_by(both.c.value)
        owners["given"] = owners["surname"] = workspace.keep(pooled)

    def share(field: str) -> Expression:
        return func.least(owners[field].c.owners / float(totals[field] + variety[field]), 1.0)

    tables = {
        field: workspace.keep(sa.select(table.c.value.label(field), share(field).label(f"tf_{field}")))
        for field, table in owners.items()
    }
    return adding(workspace, rows, cleared), tables


def _days(workspace: Workspace, rows: sa.FromClause) -> int:
    """A school's pupils are born on fewer days than a town's people."""
    quartiles = (func.quantile_disc(rows.c.born.distinct(), sa.literal_column(share)) for share in ("0.25", "0.75"))
    ((count, days),) = workspace.fetch(sa.select(func.count(rows.c.born.distinct()), func.date_diff("day", *quartiles)))
    return min(2 * int(days), _VARIETY["birth"]) if count >= _ENOUGH else _VARIETY["birth"]
