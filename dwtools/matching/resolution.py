"""Which records are one entity: by a steward's word, then by exact rules, then by the odds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
import sqlalchemy as sa

from dwtools.core.names import plural
from dwtools.dialects import Workspace
from dwtools.matching.clustering import Clusters, Evidence, Link, Scored, cluster
from dwtools.matching.decisions import DECISION, ONE, OTHER, SAME, Decisions, with_record_numbers
from dwtools.matching.exact import exact_links
from dwtools.matching.options import DedupeOptions, Role
from dwtools.matching.records import N, Records
from dwtools.matching.roles import find_roles
from dwtools.matching.scoring import score_pairs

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


@dataclass(frozen=True)
class _DecidedLinks:
    """A steward's decisions, as links between the numbers of records."""

    same: list[Link]
    apart: list[Link]
    unknown: int  # how many name a key that the source lacks


def resolve_records(records: Records, options: DedupeOptions, decisions: Decisions) -> Resolution:
    """Put the records into groups, and find the pairs that a steward should review."""
    workspace = records.workspace
    decided = with_record_numbers(records, decisions)
    exact, notes = _apply_exact_rules(records, options.exact)
    links = _decided_links(workspace, decided)
    roles = find_roles(records, options)
    evidence = score_pairs(records, roles) if roles and records.count > 1 else Evidence()
    clusters, to_review = cluster(evidence, [*links.same, *exact], links.apart, _bits(options.threshold), _bits(_SHOWN))

    if records.count > 1 and not (roles or options.exact or options.match is False):
        notes.append("No column has a role to match by, and there is no exact rule. Give match= or exact=.")
    notes += _decision_notes(links, clusters)
    return Resolution(
        records=records,
        groups=_groups(records, clusters),
        doubtful=_doubtful(workspace, to_review),
        decisions=decisions,
        decided=decided,
        roles=roles,
        compared=evidence.compared,
        notes=tuple(notes),
    )


def _apply_exact_rules(records: Records, rules: Sequence[Sequence[str]]) -> tuple[list[Link], list[str]]:
    links = []
    notes = []
    for rule in rules:
        own_links, own_notes = exact_links(records, rule)
        links += own_links
        notes += own_notes
    return links, notes


def _decided_links(workspace: Workspace, decided: sa.FromClause) -> _DecidedLinks:
    rows = workspace.fetch(sa.select(decided.c[ONE], decided.c[OTHER], decided.c[DECISION]).order_by(ONE, OTHER))
    known = [(one, other, word) for one, other, word in rows if one and other]
    return _DecidedLinks(
        same=[(one, other) for one, other, word in known if word == SAME],
        apart=[(one, other) for one, other, word in known if word != SAME],
        unknown=len(rows) - len(known),
    )


def _decision_notes(links: _DecidedLinks, clusters: Clusters) -> list[str]:
    """Return notes on the decisions that had no effect."""
    notes = []
    if overruled := sum(clusters.root(one) != clusters.root(other) for one, other in links.same):
        notes.append(
            f"{plural(overruled, 'decision')} of 'same' would join records that were decided to differ, and did not "
            "apply. Correct one of them."
        )
    if links.unknown:
        notes.append(f"{plural(links.unknown, 'decision')} named a key that the source lacks.")
    return notes


def _groups(records: Records, clusters: Clusters) -> sa.FromClause:
    firsts = clusters.firsts()
    rows = records.rows
    found = pa.table({N: list(firsts), GROUP: list(firsts.values())}, pa.schema({N: pa.int64(), GROUP: pa.int64()}))
    merged = records.workspace.receive(found.schema, found.to_batches())
    groups = sa.select(rows.c[N], sa.func.coalesce(merged.c[GROUP], rows.c[N]).label(GROUP))
    return records.workspace.keep(groups.outerjoin_from(rows, merged, rows.c[N] == merged.c[N]))


def _doubtful(workspace: Workspace, to_review: Sequence[tuple[Scored, str]]) -> sa.FromClause:
    pairs = [
        {ONE: pair.one, OTHER: pair.other, PROBABILITY: round(1 / (1 + 2**-pair.weight), 4), WHY: why}
        for pair, why in to_review
    ]
    return workspace.receive(_DOUBTFUL, pa.Table.from_pylist(pairs, _DOUBTFUL).to_batches())


def _bits(probability: float) -> float:
    """Return a probability as a match weight, which is its odds in bits."""
    return math.log2(probability / (1 - probability))
