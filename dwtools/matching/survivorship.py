"""Survivorship: one record for each cluster, with each value chosen by its column's rule, and where it came from."""

from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core.errors import ConfigError
from dwtools.core.names import find, plural, resolve
from dwtools.core.types import INTEGER, TEXT, TIMESTAMPTZ, Column, decimal
from dwtools.dialects import Expression, cast, latest, try_cast
from dwtools.matching.exact import normalized
from dwtools.matching.options import CLUSTER, SOURCE, DedupeOptions, Rule
from dwtools.matching.records import N, Records
from dwtools.matching.resolution import Resolution

ID = Column(CLUSTER, INTEGER)
NAME = Column("dw_column", TEXT)
RULE = Column("dw_rule", TEXT)
_ID = "dw__id"
_TIE = "dw__tie"  # a record's place in its cluster, by its source's priority first
_AGE = "dw__age"  # likewise, with the latest first


@dataclass(frozen=True)
class KeyedRows:
    """Rows that dedupe makes. The first `key` columns identify one."""

    rows: sa.FromClause
    columns: list[Column]
    key: int

    @property
    def in_order(self) -> sa.Select[Any]:
        values = [self.rows.c[column.name] for column in self.columns]
        return sa.select(*values).order_by(*values[: self.key])


@dataclass(frozen=True)
class Survivorship:
    clusters: KeyedRows
    survivors: KeyedRows
    origins: KeyedRows
    notes: tuple[str, ...]


def build_survivors(found: Resolution, ids: sa.FromClause, options: DedupeOptions) -> Survivorship:
    """Choose each cluster's values. `ids` has the N and the CLUSTER of each record."""
    records = found.records
    rules = _rules(records, options)
    source = _source(records, options)
    by_priority = [_rank(records.text(source), options.priority)] if source and options.priority else []
    by_age, age_notes = _newest(records, options.updated)
    ranked = _rank_records(found, ids, rules, by_priority, by_age)
    best = _choose_values(records, ranked, rules, options.cluster)

    rows = records.rows
    key = (rows.c[column.name] for column in records.key)
    clusters = sa.select(*key, ids.c[CLUSTER]).join_from(rows, ids, rows.c[N] == ids.c[N])
    return Survivorship(
        clusters=KeyedRows(records.workspace.view(clusters), [*records.key, ID], len(records.key)),
        survivors=KeyedRows(best, [Column(options.cluster, INTEGER), *records.attributes], 1),
        origins=_origins(records, best, options.cluster, rules, source),
        notes=(*_unknown_sources(records, source, options.priority), *age_notes),
    )


def _rank_records(
    found: Resolution,
    ids: sa.FromClause,
    rules: dict[str, Rule],
    by_priority: list[Expression],
    by_age: list[Expression],
) -> sa.FromClause:
    """Return the records with their places in their clusters, and with the worth and the merit of each value.

    The places break ties, so that where a rule cannot choose, all columns turn to the same record.
    """
    records = found.records
    rows = records.rows
    columns = records.attributes
    id = ids.c[CLUSTER]
    worth = [_worth(records, column, column.name in found.roles) for column in columns]
    by_fullness = [sum(worth[1:], worth[0]).desc()] if worth else []
    select = sa.select(
        rows,
        id.label(_ID),
        func.row_number().over(partition_by=id, order_by=[*by_priority, *by_age, *by_fullness, rows.c[N]]).label(_TIE),
        func.row_number().over(partition_by=id, order_by=[*by_age, *by_priority, *by_fullness, rows.c[N]]).label(_AGE),
        *(each.label(f"dw__worth{i}") for i, each in enumerate(worth)),
        *(_merit(records, c, rules[c.name], id).label(f"dw__merit{i}") for i, c in enumerate(columns)),
    )
    return select.select_from(rows.join(ids, rows.c[N] == ids.c[N])).subquery("ranked")


def _choose_values(records: Records, ranked: sa.FromClause, rules: dict[str, Rule], id_name: str) -> sa.FromClause:
    """Return a row for each cluster, with each column's best value and the number of the record that gave it."""
    chosen = []
    for i, column in enumerate(records.attributes):
        place = ranked.c[_AGE if rules[column.name] == "latest" else _TIE]
        value = ranked.c[column.name]
        order = func.row(ranked.c[f"dw__worth{i}"], ranked.c[f"dw__merit{i}"], -place)
        giver = latest(ranked.c[N], order, value.is_not(None))
        chosen += [latest(value, order).label(column.name), giver.label(f"dw__giver{i}")]
    return records.workspace.keep(sa.select(ranked.c[_ID].label(id_name), *chosen).group_by(ranked.c[_ID]))


def _rules(records: Records, options: DedupeOptions) -> dict[str, Rule]:
    """Return each attribute's survivorship rule. Refuse a column whose name the survivors' tables need."""
    names = [column.name for column in records.attributes]
    if taken := find(options.cluster, [column.name for column in records.columns if column.name != CLUSTER]):
        raise ConfigError(
            f"{records.label} has a column {taken!r} already. Give cluster= another name.",
            option="cluster",
            value=taken,
        )
    if taken := next((c.name for c in records.key if c.name.lower() in (CLUSTER, NAME.name, RULE.name)), None):
        raise ConfigError(
            f"The key of {records.label} is {taken!r}, a name that dw.dedupe uses. Rename it in a query.", value=taken
        )

    given = {resolve(name, names, "survive", records.label): rule for name, rule in options.survive.items()}
    return dict.fromkeys(names, _default_rule(options)) | given


def _default_rule(options: DedupeOptions) -> Rule:
    if options.priority:
        return "priority"
    return "latest" if options.updated else "frequent"


def _source(records: Records, options: DedupeOptions) -> Column | None:
    name = options.source_column or find(SOURCE, [column.name for column in records.columns])
    if options.priority and not name:
        raise ConfigError(
            f"priority= needs to know the source of each row of {records.label}. Name that column with source_column=.",
            option=("priority", "source_column"),
        )
    return records.column(name, "source_column") if name else None


def _newest(records: Records, updated: str | None) -> tuple[list[Expression], list[str]]:
    """Return the order that puts the latest row first, and any note.

    Text is read as a time or a number, or else 9/1/2020 would be later than 10/1/2020.
    """
    if not updated:
        return [], []
    column = records.column(updated, "updated")
    value = records.rows.c[column.name]
    if column.type != TEXT:
        return [value.desc().nulls_last()], []
    readings = [try_cast(value, TIMESTAMPTZ), try_cast(value, decimal(38, 9))]
    unread = records.workspace.count(records.rows, func.trim(value) != "", *(each.is_(None) for each in readings))
    note = f"In {plural(unread, 'row')}, {column.name} is no ISO time or number, and counts as oldest. See types=."
    return [each.desc().nulls_last() for each in readings], [note] if unread else []


def _rank(source: Expression, priority: tuple[str, ...]) -> Expression:
    return func.list_position(func.list_value(*map(str.lower, priority)), func.lower(source)).nulls_last()


def _unknown_sources(records: Records, source: Column | None, priority: tuple[str, ...]) -> tuple[str, ...]:
    """Return a note for each source in `priority` that no row has. It may have none tonight, so that is no error."""
    if not (source and priority and records.count):
        return ()
    text = func.lower(records.text(source))
    absent = [name for name in priority if not records.workspace.any(records.rows, text == name.lower())]
    return tuple(f"No row's {source.name} is {name!r}, which priority= names." for name in absent)


def _worth(records: Records, column: Column, has_role: bool) -> Expression:
    """Rank a value before any rule does: a real one, then a blank or (given a role) a placeholder, then NULL."""
    text = records.text(column)
    is_real = normalized(text).is_not(None) if has_role else func.trim(text) != ""
    return sa.case((text.is_(None), 0), (is_real, 2), else_=1)


def _merit(records: Records, column: Column, rule: Rule, id: Expression) -> Expression:
    """Return how good a value is by its column's rule. For "priority" and "latest", the record's place decides."""
    if rule == "frequent":
        return func.count().over(partition_by=[id, records.rows.c[column.name]])
    return func.length(func.trim(records.text(column))) if rule == "complete" else sa.literal(0)


def _origins(
    records: Records, best: sa.FromClause, id: str, rules: dict[str, Rule], source: Column | None
) -> KeyedRows:
    """Return a row for each surviving value, with its rule and the record that it came from."""
    lists: dict[str, list[Any]] = {
        NAME.name: [cast(name, TEXT) for name in rules] or [cast(None, TEXT)],
        RULE.name: [cast(rule, TEXT) for rule in rules.values()] or [cast(None, TEXT)],
        N: [best.c[f"dw__giver{i}"] for i in range(len(rules))] or [cast(None, INTEGER)],
    }
    parts = (func.unnest(func.list_value(*values)).label(name) for name, values in lists.items())
    long = sa.select(best.c[id].label(CLUSTER), *parts).subquery("long")
    rows = records.rows
    named = {SOURCE: records.text(source)} if source and not find(SOURCE, [c.name for c in records.key]) else {}
    select = sa.select(
        *(long.c[column.name] for column in (ID, NAME, RULE)),
        *(rows.c[column.name] for column in records.key),
        *(value.label(name) for name, value in named.items()),
    ).join_from(long, rows, long.c[N] == rows.c[N])
    return KeyedRows(
        records.workspace.view(select), [ID, NAME, *records.key, *(Column(n, TEXT) for n in named), RULE], 2
    )
