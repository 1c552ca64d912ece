"""`dw.bridge`."""

from collections.abc import Mapping, Sequence
from typing import Any

from dwtools.facts.bridge_planner import BridgeOptions, BridgePlanner
from dwtools.facts.lookup import Lookup
from dwtools.facts.result import FactResult, as_fact
from dwtools.loading.kind import LoadKind
from dwtools.tables import Table

BRIDGE = LoadKind(BridgeOptions, BridgePlanner)


def bridge(
    source: Any,
    target: Table,
    *,
    owner: str | Sequence[str],
    dimensions: Mapping[str, Lookup | Table],
    weight: str | None = None,
    valid: tuple[str, str] | None = None,
    **options: Any,
) -> FactResult:
    """Keep the groups of a multivalued dimension, such as each visit's diagnoses. A fact looks its group up by owner.

    Args:
        source: Anything that `dw.load` reads, with a row for each member of each owner that it has.
        target: A table in the database of the members' dimension. It is made if it does not exist.
        owner: The columns that identify whose group it is.
        dimensions: The name of the column of the members' keys, and their `dw.Lookup`.
        weight: The column of the members' weights, which are scaled to sum to one. By default they are equal.
        valid: The columns of the start of a membership and of its end, which is not included.
        options: `time_zone`, and those of `dw.load` that apply to a whole source.
    """
    given = {"owner": owner, "dimensions": dimensions, "weight": weight, "valid": valid}
    return as_fact(BRIDGE.load(source, target, given | options))
