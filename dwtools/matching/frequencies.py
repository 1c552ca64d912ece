"""How likely two different entities are to share a value. A small table says little, so a prior belief is mixed in."""

from collections.abc import Sequence

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.dialects import Workspace
from dwtools.matching.normalization import with_columns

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
_DULLER = 5  # a field with this many times fewer values than another tells nothing apart
_SPELLINGS = 4  # of one value, the most that an entity is taken to have
_MOST_OWNERS = 8  # of a personal value. With more it is a switchboard's, or a placeholder.
_SPIKE = 20  # times the usual number of people with one birth date
_ENOUGH = 50  # birth dates, to show their range


def count_frequencies(workspace: Workspace, rows: sa.FromClause) -> tuple[sa.TableClause, dict[str, sa.TableClause]]:
    """Return the rows without values that too many share, and each field's value frequencies, in tf_FIELD."""
    variety = dict(_VARIETY)
    if "birth" in rows.c:
        variety["birth"] = _birth_days(workspace, rows)
    rows = with_columns(workspace, rows, _without_common_values(workspace, rows, variety["birth"]))
    owners = _owners(workspace, rows, [*_VARIETY, "domain"])
    totals = {field: _total(workspace, table) for field, table in owners.items()}
    counts = {
        f"{field}_owners": f"coalesce((SELECT owners FROM {owners[field].name} WHERE value = {field}), 0)"
        for field in ("given", "surname", "domain")
        if field in owners
    }
    if "given" in owners:
        both = sa.union_all(sa.select(owners["given"]), sa.select(owners["surname"])).subquery()  # they get swapped
        pooled = sa.select(both.c.value, func.max(both.c.owners).label("owners")).group_by(both.c.value)
        owners["given"] = owners["surname"] = workspace.keep(pooled)

    def shares(field: str) -> sa.TableClause:
        table = owners[field]
        share = func.least(table.c.owners / float(totals[field] + variety[field]), 1.0)
        return workspace.keep(sa.select(table.c.value.label(field), share.label(f"tf_{field}")))

    return with_columns(workspace, rows, counts), {field: shares(field) for field in owners if field in variety}


def _without_common_values(workspace: Workspace, rows: sa.FromClause, days: int) -> dict[str, str]:
    """Return the SQL that clears a personal value, or a birth date, which too many entities have."""
    cleared = {}
    for field, table in _owners(workspace, rows, [*_PERSONAL, "birth"]).items():
        most = _SPIKE * (1 + _total(workspace, table) // days) if field == "birth" else _MOST_OWNERS
        shared = f"{field} IN (SELECT value FROM {table.name} WHERE owners > {most})"
        for name in (field, *_PERSONAL.get(field, ("born",))):
            if name in rows.c:
                cleared[name] = f"CASE WHEN NOT {shared} THEN {name} END"
    return cleared


def _owners(workspace: Workspace, rows: sa.FromClause, fields: Sequence[str]) -> dict[str, sa.TableClause]:
    """Return each field's values, with about how many entities have each.

    Entities are counted, and not rows, since copies of a record must not make its own values seem common.
    """
    distinct = {n: workspace.scalar(sa.select(func.count(rows.c[n].distinct()))) for n in _TELLING if n in rows.c}
    varied = [name for name, count in distinct.items() if count * _DULLER >= max(distinct.values())]
    found = {}
    for field in (field for field in fields if field in rows.c):
        value = rows.c[field]
        telling = [rows.c[name] for name in varied if field not in (name, *_TELLING[name])]
        estimates = (func.count(each.distinct()) * func.count() / func.nullif(func.count(each), 0) for each in telling)
        # Placeholders come together, so that each would show the other to have one owner.
        floors = (func.count(each.distinct()) / _SPELLINGS for each in telling)
        estimate = func.greatest(func.least(func.count(), *estimates), *floors)
        owners = sa.cast(func.floor(estimate), sa.BigInteger).label("owners")
        found[field] = workspace.keep(sa.select(value.label("value"), owners).where(value.is_not(None)).group_by(value))
    return found


def _total(workspace: Workspace, owners: sa.FromClause) -> int:
    return int(workspace.scalar(sa.select(func.sum(owners.c.owners))) or 0)


def _birth_days(workspace: Workspace, rows: sa.FromClause) -> int:
    """Return over how many days the births spread. A school's pupils are born on fewer than a town's people."""
    quartiles = (func.quantile_disc(rows.c.born.distinct(), sa.literal_column(share)) for share in ("0.25", "0.75"))
    ((count, days),) = workspace.fetch(sa.select(func.count(rows.c.born.distinct()), func.date_diff("day", *quartiles)))
    return min(2 * int(days), _VARIETY["birth"]) if count >= _ENOUGH else _VARIETY["birth"]
