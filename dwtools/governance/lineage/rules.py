"""What each kind of load makes of its input's columns. A column that no rule names is copied, if the input has it."""

from collections.abc import Callable
from typing import Any

from dwtools.core.names import is_ours
from dwtools.governance.lineage.catalog import Stored
from dwtools.governance.lineage.column_flow import ColumnFlow, Columns
from dwtools.governance.lineage.graph import MADE, Node, Origin, derived
from dwtools.tables.column_flow import columns_in

_PERIOD = ("dw_valid_from", "dw_valid_to", "dw_is_current")
_CLOCK = [Origin(Node(MADE), how="the time of the load")]


def _copy(flow: ColumnFlow) -> None:
    """Leave the input's columns under their own names."""


def _keyed(flow: ColumnFlow) -> None:
    flow.set("dw_key", derived(flow.origins_of(*(flow.stored.dimension.key or flow.stored.key)), "surrogate key"))


def _history(flow: ColumnFlow) -> None:
    design = flow.stored.dimension.design
    kinds = {name: design.get("types", {}).get(name, "type2") for name in design.get("columns", ())}
    _keyed(flow)
    flow.set("dw_durable_key", flow.origins_of("dw_key"))
    dated = derived(flow.origins_of(flow.options.effective), "dates the version") or _CLOCK
    starts = flow.influences("starts a version", *(name for name, kind in kinds.items() if kind in ("type2", "type6")))
    flow.set(_PERIOD, [*dated, *starts, *flow.influences("tells corrections", flow.options.reason)])
    for name, kind in kinds.items():
        if kind in ("type3", "type6"):
            word = "previous" if kind == "type3" else "current"
            flow.set(f"dw_{word}_{name}", derived(flow.origins_of(name), f"{word} value"))
    _mini_dimension(flow, [name for name, kind in kinds.items() if kind == "type4"], dated)
    flow.beside["_current"] = {name.casefold(): [Origin(Node(flow.table.name, name))] for name in flow.stored.columns}


def _mini_dimension(flow: ColumnFlow, names: list[str], dated: list[Origin]) -> None:
    mini_key = [Origin(Node(f"{flow.table.name}_mini", "dw_key"), how="mini-dimension key")]
    flow.set("dw_mini_key", mini_key)

    mini: Columns = {}
    for name in names:
        is_banded = flow.stored.dimension.design["bands"].get(name)
        mini[name.casefold()] = derived(flow.origins_of(name), "banded") if is_banded else flow.origins_of(name)
    mini["dw_key"] = derived(flow.origins_of(*names), "surrogate key")
    flow.beside["_mini"] = mini

    history = {name: flow.origins_of(name) for name in flow.stored.dimension.key}
    period = [*dated, *flow.influences("starts a period", *names)]
    history |= dict.fromkeys(_PERIOD, period)
    history["dw_mini_key"] = mini_key
    flow.beside["_mini_history"] = history


def _code_system(flow: ColumnFlow) -> None:
    options = flow.options
    own = {"code": flow.given.origins_of(options.code)}
    for name, named in (("display", options.display), ("parent", options.parent)):
        if name == "parent" and named == "prefix":
            own[name] = derived(own["code"], "longest prefix")
        else:
            own[name] = (
                flow.given.origins_of(named)
                if named
                else derived(flow.given.origins_of(name), "copied, if it is there")
            )
    flow.columns |= own
    _history(flow)


def _code_map(flow: ColumnFlow) -> None:
    flow.columns |= {
        name: flow.given.origins_of(getattr(flow.options, name)) for name in ("source_code", "target_code")
    }
    _history(flow)


def _subset(flow: ColumnFlow) -> None:
    if flow.options.where:
        names = columns_in(flow.options.where)
        flow.rows += flow.given.unknown if names is None else flow.influences("where", *names)


def _hierarchy(flow: ColumnFlow) -> None:
    parent = flow.options.parent
    if not parent:
        return
    key = flow.stored.key
    shape = derived(flow.origins_of(*key, parent), "place in the tree")
    placing = flow.influences("place in the tree", *key, parent)
    levels = [name for name in flow.stored.columns if name.startswith("dw_level_")]
    label = flow.origins_of(flow.options.label) or flow.origins_of(*key)
    flow.set(levels, [*derived(label, "ancestor's label"), *placing])
    flow.set(("dw_depth", "dw_is_leaf", "dw_root"), shape)
    flow.beside["_closure"] = dict.fromkeys(("ancestor", "descendant", "distance", "is_top", "is_leaf"), shape)


def _accumulating(flow: ColumnFlow) -> None:
    flow.columns |= {name.casefold(): flow.origins_of(name) for name in flow.options.milestones}
    for name, pair in flow.options.lag_columns.items():
        flow.set(name, derived(flow.origins_of(*pair), "lag"))


def _measures(flow: ColumnFlow) -> Columns:
    return {
        name.casefold(): derived(flow.origins_of(measure.column) if measure.column else flow.given.count, str(measure))
        for name, measure in flow.options.measures.items()
    }


def _periodic(flow: ColumnFlow) -> None:
    measures = _measures(flow)
    period = derived(flow.origins_of(flow.options.at), f"its {flow.options.period}")
    flow.rows += flow.influences("groups", *flow.options.by, flow.options.at)
    flow.set(("period_start", "period_end", "dw_as_of"), period)
    flow.set("dw_transactions", derived(flow.given.count, "count(*)"))
    flow.columns |= measures | {f"dw_own_{name}": origins for name, origins in measures.items()}


def _aggregate(flow: ColumnFlow) -> None:
    base = flow.catalog.stored.get(flow.given.tables[0])
    by = flow.options.by
    named = by.items() if isinstance(by, dict) else [(None, item) for item in by]
    flow.columns = {}
    groups = {}
    for name, item in named:
        column, origins = _group(flow, base, item)
        groups[(name or column).casefold()] = origins
    for origins in groups.values():
        flow.rows += [origin for origin in derived(origins, "groups", "influence") if origin.role != "unknown"]
    flow.columns = groups | _measures(flow)


def _group(flow: ColumnFlow, base: Stored | None, item: str) -> tuple[str, list[Origin]]:
    """Return the name and the origins of an item of `by`: a column of the base, or `dimension.column`."""
    if base is None:
        return item, flow.given.unknown if "." in item else flow.origins_of(item)
    if item.casefold() in map(str.casefold, base.columns):
        return item, flow.origins_of(item)
    for reference in base.references:
        for prefix in (reference.column_name, reference.dimension, reference.dimension.partition(".")[2]):
            if item.casefold().startswith(prefix.casefold() + "."):
                column = item[len(prefix) + 1 :]
                how = f"looked up by {reference.column_name}"
                value = flow.foreign_column(reference.dimension, column, how, "value")
                return column, [value, *flow.influences(how, reference.column_name)]
    return item, flow.given.unknown


def _bridge(flow: ColumnFlow) -> None:
    options = flow.options
    reference = next(iter(flow.stored.references), None)
    members = [*reference.on.values()] if reference else []
    grouping = flow.influences("groups", *options.owner)
    group = [*derived(flow.origins_of(*members, options.weight), "group key"), *grouping]
    always = [Origin(Node(MADE), how="always")]
    valid = derived(flow.origins_of(*options.valid or ()), "dates the membership") or always
    flow.beside["_owners"] = {name.casefold(): flow.origins_of(name) for name in options.owner} | {"dw_key": group}
    flow.beside["_owners"] |= dict.fromkeys(_PERIOD, valid)
    weight = flow.origins_of(options.weight) or flow.given.count
    flow.set("dw_weight", [*derived(weight, "share"), *grouping])
    flow.set("dw_group_key", group)
    if reference:
        periods = [
            flow.foreign_column(reference.dimension, name, "the member's version", "value") for name in _PERIOD[:2]
        ]
        known = flow.catalog.columns.get(periods[0].node.table, ())
        flow.set(_PERIOD, [origin for origin in periods if origin.node.column in known] or always)


def _dedupe(flow: ColumnFlow) -> None:
    options = flow.options
    key = flow.stored.key
    names = [name for name in flow.stored.read if not is_ours(name) and name.casefold() not in key]
    roles = options.match or {}
    matched = [] if options.match is False else [*names, *roles]  # any column may be found to have a role
    ignored = {name.casefold() for name, role in roles.items() if role == "ignore"}
    compared = [name for rule in options.exact for name in rule]
    compared += [name for name in matched if name.casefold() not in ignored]
    matches = flow.influences("matches rows", *compared)
    cluster_id = [*derived(flow.origins_of(*key), "cluster id"), *matches]
    keys = {name: flow.origins_of(name) for name in key}
    source = options.source_column or ("dw_source" if "dw_source" in flow.stored.read else None)
    picks = flow.influences("picks the survivor", options.updated, source if options.priority else None)
    flow.rows += matches
    flow.columns |= {name.casefold(): [*derived(flow.origins_of(name), "surviving value"), *picks] for name in names}
    flow.set(options.cluster, cluster_id)
    flow.beside["_clusters"] = keys | {"dw_cluster": cluster_id}
    flow.beside["_retired"] = keys | {"dw_cluster": cluster_id, "dw_retired": cluster_id}
    flow.beside["_origins"] = keys | {"dw_cluster": cluster_id}
    if source:
        flow.beside["_origins"]["dw_source"] = flow.origins_of(source)
    flow.beside["_decisions"] = {name + side: origins for name, origins in keys.items() for side in ("_1", "_2")}


def _consolidated(flow: ColumnFlow) -> None:
    source: Any = flow.table.source
    flow.set("dw_record", flow.origins_of(source.target_table.key.name))
    for field in source.target_table.references:
        parent = flow.foreign_column(
            field.parent, source.stage.mapping.target_tables[field.parent].key.name, "crosswalk", "value"
        )
        flow.set(field.name, [*flow.influences("crosswalk", field.name), parent])


RULES: dict[str, Callable[[ColumnFlow], None]] = {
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
