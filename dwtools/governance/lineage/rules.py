"""What each kind of load makes of its input's columns. A column that no rule names is copied, if the input has it."""

from collections.abc import Callable
from typing import Any

from dwtools.core.names import is_ours
from dwtools.governance.lineage.column_flow import Columns, Making
from dwtools.governance.lineage.graph import MADE, Node, Origin, used
from dwtools.tables.column_flow import columns_in

_PERIOD = ("dw_valid_from", "dw_valid_to", "dw_is_current")
_CLOCK = [Origin(Node(MADE), how="the time of the load")]


def _copy(m: Making) -> None:
    """The input's columns under their own names."""


def _keyed(m: Making) -> None:
    m.set("dw_key", used(m.of(*(m.stored.dimension.key or m.stored.key)), "surrogate key"))


def _history(m: Making) -> None:
    design = m.stored.dimension.design
    key = m.stored.dimension.key
    kinds = {name: design.get("types", {}).get(name, "type2") for name in design.get("columns", ())}
    _keyed(m)
    m.set("dw_durable_key", m.of("dw_key"))
    dated = used(m.of(m.options.effective), "dates the version") or _CLOCK
    starts = m.steer("starts a version", *(name for name, kind in kinds.items() if kind in ("type2", "type6")))
    m.set(_PERIOD, [*dated, *starts, *m.steer("tells corrections", m.options.reason)])
    for name, kind in kinds.items():
        if kind in ("type3", "type6"):
            word = "previous" if kind == "type3" else "current"
            m.set(f"dw_{word}_{name}", used(m.of(name), f"{word} value"))
    minis = [name for name, kind in kinds.items() if kind == "type4"]
    mini_key = [Origin(Node(f"{m.table.name}_mini", "dw_key"), how="mini-dimension key")]
    m.set("dw_mini_key", mini_key)
    m.beside["_mini"] = {n.casefold(): used(m.of(n), "banded") if design["bands"].get(n) else m.of(n) for n in minis}
    m.beside["_mini"]["dw_key"] = used(m.of(*minis), "surrogate key")
    spans = [*dated, *m.steer("starts a period", *minis)]
    periods = dict.fromkeys(_PERIOD, spans)
    m.beside["_mini_history"] = {name: m.of(name) for name in key} | periods | {"dw_mini_key": mini_key}
    m.beside["_current"] = {name.casefold(): [Origin(Node(m.table.name, name))] for name in m.stored.columns}


def _code_system(m: Making) -> None:
    options = m.options
    own = {"code": m.given.of(options.code)}
    for name, named in (("display", options.display), ("parent", options.parent)):
        if name == "parent" and named == "prefix":
            own[name] = used(own["code"], "longest prefix")
        else:
            own[name] = m.given.of(named) if named else used(m.given.of(name), "copied, if it is there")
    m.columns |= own
    _history(m)


def _code_map(m: Making) -> None:
    m.columns |= {name: m.given.of(getattr(m.options, name)) for name in ("source_code", "target_code")}
    _history(m)


def _subset(m: Making) -> None:
    if m.options.where:
        names = columns_in(m.options.where)
        m.rows += m.given.unknown if names is None else m.steer("where", *names)


def _hierarchy(m: Making) -> None:
    if not (parent := m.options.parent):
        return
    key = m.stored.key
    shape = used(m.of(*key, parent), "place in the tree")
    steers = m.steer("place in the tree", *key, parent)
    levels = [name for name in m.stored.columns if name.startswith("dw_level_")]
    m.set(levels, [*used(m.of(m.options.label) or m.of(*key), "ancestor's label"), *steers])
    m.set(("dw_depth", "dw_is_leaf", "dw_root"), shape)
    m.beside["_closure"] = dict.fromkeys(("ancestor", "descendant", "distance", "is_top", "is_leaf"), shape)


def _accumulating(m: Making) -> None:
    m.columns |= {name.casefold(): m.of(name) for name in m.options.milestones}
    for name, pair in m.options.lag_columns.items():
        m.set(name, used(m.of(*pair), "lag"))


def _measures(m: Making) -> Columns:
    return {
        name.casefold(): used(m.of(measure.column) if measure.column else m.given.count, str(measure))
        for name, measure in m.options.measures.items()
    }


def _periodic(m: Making) -> None:
    measures = _measures(m)
    period = used(m.of(m.options.at), f"its {m.options.period}")
    m.rows += m.steer("groups", *m.options.by, m.options.at)
    m.set(("period_start", "period_end", "dw_as_of"), period)
    m.set("dw_transactions", used(m.given.count, "count(*)"))
    m.columns |= measures | {f"dw_own_{name}": origins for name, origins in measures.items()}


def _aggregate(m: Making) -> None:
    base = m.catalog.stored.get(m.given.tables[0])
    by = m.options.by
    m.columns = {}
    groups = {}
    own = [name.casefold() for name in base.columns] if base else []
    for name, item in by.items() if isinstance(by, dict) else [(None, item) for item in by]:
        through = [
            (reference, item[len(start) + 1 :])
            for reference in (base.references if base and item.casefold() not in own else ())
            for start in (reference.column_name, reference.dimension, reference.dimension.partition(".")[2])
            if item.casefold().startswith(start.casefold() + ".")
        ]
        origins = m.of(item) if base is None or item.casefold() in own else m.given.unknown
        origins = m.given.unknown if base is None and "." in item else origins
        for reference, item in through[:1]:
            how = f"looked up by {reference.column_name}"
            origins = [m.other(reference.dimension, item, how, "value"), *m.steer(how, reference.column_name)]
        groups[(name or item).casefold()] = origins
    m.rows += [o for origins in groups.values() for o in used(origins, "groups", "influence") if o.role != "unknown"]
    m.columns = groups | _measures(m)


def _bridge(m: Making) -> None:
    options = m.options
    reference = next(iter(m.stored.references), None)
    members = [*reference.on.values()] if reference else []
    group = [*used(m.of(*members, options.weight), "group key"), *m.steer("groups", *options.owner)]
    valid = used(m.of(*options.valid or ()), "dates the membership") or [Origin(Node(MADE), how="always")]
    m.beside["_owners"] = {name.casefold(): m.of(name) for name in options.owner} | {"dw_key": group}
    m.beside["_owners"] |= dict.fromkeys(_PERIOD, valid)
    m.set("dw_weight", [*used(m.of(options.weight) or m.given.count, "share"), *m.steer("groups", *options.owner)])
    m.set("dw_group_key", group)
    if reference:
        periods = [m.other(reference.dimension, name, "the member's version", "value") for name in _PERIOD[:2]]
        known = m.catalog.columns.get(periods[0].node.table, ())
        m.set(_PERIOD, [o for o in periods if o.node.column in known] or [Origin(Node(MADE), how="always")])


def _dedupe(m: Making) -> None:
    options = m.options
    key = m.stored.key
    names = [name for name in m.stored.read if not is_ours(name) and name.casefold() not in key]
    roles = options.match or {}
    matched = [] if options.match is False else [*names, *roles]  # any column may be found to have a role
    ignored = {name.casefold() for name, role in roles.items() if role == "ignore"}
    steering = [*(n for rule in options.exact for n in rule), *(n for n in matched if n.casefold() not in ignored)]
    matches = m.steer("matches rows", *steering)
    id = [*used(m.of(*key), "cluster id"), *matches]
    keys = {name: m.of(name) for name in key}
    source = options.source_column or ("dw_source" if "dw_source" in m.stored.read else None)
    picks = m.steer("picks the survivor", options.updated, source if options.priority else None)
    m.rows += matches
    m.columns |= {name.casefold(): [*used(m.of(name), "surviving value"), *picks] for name in names}
    m.set(options.cluster, id)
    m.beside["_clusters"] = keys | {"dw_cluster": id}
    m.beside["_retired"] = keys | {"dw_cluster": id, "dw_retired": id}
    m.beside["_origins"] = keys | {"dw_cluster": id} | ({"dw_source": m.of(source)} if source else {})
    m.beside["_decisions"] = {name + side: origins for name, origins in keys.items() for side in ("_1", "_2")}


def _consolidated(m: Making) -> None:
    source: Any = m.table.source
    m.set("dw_record", m.of(source.goal.key.name))
    for field in source.goal.references:
        parent = m.other(field.parent, source.stage.mapping.goals[field.parent].key.name, "crosswalk", "value")
        m.set(field.name, [*m.steer("crosswalk", field.name), parent])


RULES: dict[str, Callable[[Making], None]] = {
    **dict.fromkeys(("load", "fact", "replicate", "date_dimension", "time_dimension"), _copy),
    **dict.fromkeys(("scd", "static_dimension", "sheet_dimension", "rollup"), _history),
    **dict.fromkeys(("aggregate", "cube"), _aggregate),
    "code_system": _code_system,
    "code_map": _code_map,
    "junk_dimension": _keyed,
    "subset": _subset,
    "hierarchy": _hierarchy,
    "accumulating_snapshot": _accumulating,
    "periodic_snapshot": _periodic,
    "bridge": _bridge,
    "consolidate": _consolidated,
    "dedupe": _dedupe,
}
