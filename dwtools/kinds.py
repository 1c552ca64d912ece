"""Every kind of load, by the name of its function, which is also its `kind` in a plan.

List a new kind here, and plans and `dw.reconcile` know it too.
"""

from dwtools.dimensions.hierarchies.hierarchy import HIERARCHY
from dwtools.dimensions.scd import SCD
from dwtools.dimensions.special.calendar import DATE_DIMENSION
from dwtools.dimensions.special.derived import JUNK, ROLLUP
from dwtools.dimensions.special.replicas import REPLICATE, SUBSET
from dwtools.dimensions.special.sheets import SHEET, STATIC
from dwtools.dimensions.special.time_of_day import TIME_DIMENSION
from dwtools.facts.accumulating import ACCUMULATING
from dwtools.facts.aggregates.aggregate import AGGREGATE, CUBE
from dwtools.facts.bridge import BRIDGE
from dwtools.facts.fact import FACT
from dwtools.facts.periodic import PERIODIC
from dwtools.loading.kind import LOAD, LoadKind
from dwtools.mapping.steps import CONSOLIDATE
from dwtools.matching.dedupe import DEDUPE
from dwtools.terminology.repository import CODE_MAP, CODE_SYSTEM

KINDS: dict[str, LoadKind] = {
    kind.options.function: kind
    for kind in (
        LOAD,
        SCD,
        CODE_SYSTEM,
        CODE_MAP,
        BRIDGE,
        STATIC,
        SHEET,
        ROLLUP,
        JUNK,
        SUBSET,
        REPLICATE,
        ACCUMULATING,
        PERIODIC,
        TIME_DIMENSION,
        DATE_DIMENSION,
        FACT,
        HIERARCHY,
        AGGREGATE,
        CUBE,
        CONSOLIDATE,
        DEDUPE,
    )
}
