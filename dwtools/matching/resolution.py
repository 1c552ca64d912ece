"""Which records are one entity: by a steward's word, then by exact rules, then by the odds."""

import math
from dataclasses import dataclass

import pyarrow as pa
import sqlalchemy as sa

from dwtools.core.names import plural
from dwtools.matching.clustering import Evidence, cluster
from dwtools.matching.decisions import DECISION, ONE, OTHER, SAME, Decisions, located
from dwtools.matching.exact import exact_links
from dwtools.matching.options import DedupeOptions, Role
from dwtools.matching.records import N, Records
from dwtools.matching.roles import find_roles
from dwtools.matching.scoring import gather

GROUP = "dw__group"  # the number of a cluster's first record
PROBABILITY = "dw_probability"
WHY = "dw_reason"
_SHOWN = 0.25  # the least probability that is worth a steward's time
_DOUBTFUL = pa.schema({ONE: pa.int64(), OTHER: pa.int64(), PROBABILITY: pa.float64(), WHY: pa.string()})


@dataclass(frozen=True)
class Resolution:
    records: Records
    groups: sa.FromClause  # N and GROUP of each record
    doubtful: sa.FromClause  # ONE, OTHER, PROBABILITY and WHY
    decisions: Decisions
    decided: sa.FromClause  # those, with the numbers of their records
    roles: dict[str, Role]
    compared: int  # pairs
    notes: tuple[str, ...]


def resolve_records(records: Records, options: DedupeOptions, decisions: Decisions) -> Resolution:
    workspace = records.workspace
    decided = located(records, decisions)
    exact = [exact_links(records, rule) for rule in options.exact]
    links = [link for found, _ in exact for link in found]
    said = workspace.fetch(sa.select(decided.c[ONE], decided.c[OTHER], decided.c[DECISION]).order_by(ONE, OTHER))
    known = [(one, other, word) for one, other, word in said if one and other]
    same, apart = ([(a, b) for a, b, word in known if (word == SAME) == wanted] for wanted in (True, False))

    roles = find_roles(records, options)
    evidence = gather(records, roles) if roles and records.count > 1 else Evidence()
    clusters, doubts = cluster(evidence, [*same, *links], apart, _bits(options.threshold), _bits(_SHOWN))

    firsts = clusters.firsts()
    rows = records.rows
    found = pa.table({N: list(firsts), GROUP: list(firsts.values())}, pa.schema({N: pa.int64(), GROUP: pa.int64()}))
    merged = workspace.receive(found.schema, found.to_batches())
    groups = sa.select(rows.c[N], sa.func.coalesce(merged.c[GROUP], rows.c[N]).label(GROUP))
    groups = groups.outerjoin_from(rows, merged, rows.c[N] == merged.c[N])
    pairs = [
        {ONE: pair.one, OTHER: pair.other, PROBABILITY: round(1 / (1 + 2**-pair.weight), 4), WHY: why}
        for pair, why in doubts
    ]
    doubtful = workspace.receive(_DOUBTFUL, pa.Table.from_pylist(pairs, _DOUBTFUL).to_batches())

    overruled = sum(clusters.root(one) != clusters.root(other) for one, other in same)
    notes = {
        "No column has a role to match by, and there is no exact rule. Give match= or exact=.": records.count > 1
        and not (roles or options.exact or options.match is False),
        f"{plural(overruled, 'decision')} of 'same' would join records that were decided to differ, and did not "
        "apply. Correct one of them.": overruled,
        f"{plural(len(said) - len(known), 'decision')} named a key that the source lacks.": len(said) - len(known),
    }
    told = (*(note for _, each in exact for note in each), *(note for note, applies in notes.items() if applies))
    return Resolution(records, workspace.keep(groups), doubtful, decisions, decided, roles, evidence.compared, told)


def _bits(probability: float) -> float:
    return math.log2(probability / (1 - probability))
